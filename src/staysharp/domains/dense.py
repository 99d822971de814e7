"""The judge for outputs with many places: masks, boxes and sets of labels.

Their confidence rises under any alignment, even one that does harm, and what a scene holds acts as a class mix.
So only the early layers are aligned, and the late ones, which are left alone, are the witness.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from staysharp.domains import BLOCK, LEAST_BLOCK, Values
from staysharp.domains.bank import Domain
from staysharp.domains.review import outdated

PIXELS, FEWEST, MOST = 600_000, 8, BLOCK // 2
"""A review takes images with this many pixels in all, within these counts."""
LEAST_FALL, LARGEST_RATIO, STORED, TRUSTED = 0.08, 0.6, 2.5, 0.4
CLEAR_SHIFT = 0.25
"""An early gap that scenes alone do not give."""
LEAST_SHARE, LONGEST_GAP = 0.25, 8 * BLOCK


def sample_size(pixels: int) -> int:
    return min(MOST, max(FEWEST, round(PIXELS / pixels)))


def is_due(domain: Domain, pixels: int) -> bool:
    return domain.age >= max(min(LEAST_BLOCK, sample_size(pixels) // 2), domain.review_at)


def could_gain(frozen: float, images: int) -> bool:
    return frozen > LEAST_FALL * _noise(images) / 2


class Gaps(NamedTuple):
    """Of a sample: the late layers' gap G when frozen, G′ after early alignment, and the early layers' gap g."""

    frozen: float
    aligned: float
    early: float
    images: int

    def gains(self, domain: Domain, *, stored: bool) -> bool:
        """Whether G′ ≤ 0.6·G and G − G′ ≥ 0.08·e, where e = min(1, √(8/n)) for n images.

        Half that fall will do after a `CLEAR_SHIFT`, or to keep a correction. `stored` statistics may describe
        another dataset, so against them it must be 2.5 times as large.
        """
        readily = self.early > CLEAR_SHIFT or (domain.choice != "frozen" and domain.stale < 0.5)
        least = LEAST_FALL * _noise(self.images) * (STORED if stored else 1) / (2 if readily else 1)
        return self.aligned <= LARGEST_RATIO * self.frozen and self.frozen - self.aligned >= least

    def trust(self) -> float:
        """The share of the correction to use, max(G − G′, g) / (0.4·e), since a mild one is much the scenes' own."""
        return min(1, max(self.frozen - self.aligned, self.early) / (TRUSTED * _noise(self.images)))


def reviewed(domain: Domain, correction: Values | None, gap: float, images: int) -> Domain:
    """With the review's correction averaged in, or frozen without one. Reviews come at ages that grow fourfold."""
    domain = replace(domain, review_at=domain.age + min(3 * domain.age, LONGEST_GAP))
    if correction is None:
        return replace(domain, choice="frozen", correction=None, gap=0.0, measured=0, stale=0.0)
    measured = 0 if domain.choice == "frozen" or outdated(gap, domain.gap) else domain.measured
    share = max(LEAST_SHARE, images / (images + measured))
    return replace(domain, choice="early", gap=gap, measured=measured).blended(correction, images, share)


def _noise(images: int) -> float:
    return min(1, math.sqrt(FEWEST / images))
