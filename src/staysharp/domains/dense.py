"""The judge for outputs with many places: masks, boxes and sets of labels.

Their confidence rises under any alignment, even one that does harm, and what a scene holds acts as a class mix.
So only the early layers are aligned, and the late ones, which are left alone, are the witness.
"""

from dataclasses import replace

from staysharp.domains import BLOCK, LEAST_BLOCK, Values
from staysharp.domains.bank import Domain
from staysharp.domains.review import outdated

PIXELS, FEWEST = 600_000, 8
"""A review takes images with this many pixels in all, from `FEWEST` to a block."""
LEAST_FALL, LARGEST_RATIO, STORED = 0.08, 0.6, 2.5
CLEAR_SHIFT = 0.25
"""An early gap that scenes alone do not give."""
TRUSTED = 0.4
LEAST_SHARE, LONGEST_GAP = 0.25, 8 * BLOCK


def sample_size(pixels: int) -> int:
    return min(BLOCK, max(FEWEST, round(PIXELS / pixels)))


def is_due(domain: Domain, pixels: int) -> bool:
    return domain.age >= max(min(LEAST_BLOCK, sample_size(pixels) // 2), domain.review_at)


def could_gain(frozen: float) -> bool:
    return frozen > LEAST_FALL / 2


def gains(domain: Domain, frozen: float, aligned: float, early: float, *, stored: bool) -> bool:
    """Whether early alignment takes the late layers' gap from G to G′ ≤ 0.6·G, with G − G′ ≥ 0.08.

    Half that fall will do after a `CLEAR_SHIFT` of the early layers, or to keep a correction. `stored` statistics
    may describe another dataset, so against them it must be 2.5 times as large.
    """
    readily = early > CLEAR_SHIFT or (domain.choice != "frozen" and domain.stale < 0.5)
    least = LEAST_FALL * (STORED if stored else 1) / (2 if readily else 1)
    return aligned <= LARGEST_RATIO * frozen and frozen - aligned >= least


def trust(frozen: float, aligned: float, early: float) -> float:
    """The share of a correction that is used, since that of a mild shift is much the scene's: max(G − G′, g) / 0.4."""
    return min(1, max(frozen - aligned, early) / TRUSTED)


def reviewed(domain: Domain, correction: Values | None, gap: float, images: int) -> Domain:
    """With the review's correction averaged in, or frozen without one. Reviews come at ages that grow fourfold."""
    domain = replace(domain, review_at=domain.age + min(3 * domain.age, LONGEST_GAP))
    if correction is None:
        return replace(domain, choice="frozen", correction=None, gap=0.0, measured=0, stale=0.0)
    measured = 0 if domain.choice == "frozen" or outdated(gap, domain.gap) else domain.measured
    share = max(LEAST_SHARE, images / (images + measured))
    return replace(domain, choice="early", gap=gap, measured=measured).blended(correction, images, share)
