"""When a domain's correction is updated, for which class mix, and which samples must wait for that."""

from dataclasses import replace

from staysharp.domains import BLOCK, Array, Values, budget, judge
from staysharp.domains.bank import Domain
from staysharp.domains.review import SETTLED_GAP

STEP = BLOCK // 2
"""Images per update. More steps count for more than quieter ones."""
IDLE_BYTES = 1_500_000
"""Of the latest samples, this much is always kept, for the first review after a shift."""


def is_due(domain: Domain, rate: float) -> bool:
    return domain.unused >= STEP and domain.recent is not None and _affordable(domain, rate)


def other_mix(domain: Domain) -> Array | None:
    """The predicted class mix, where the expected one does not hold."""
    if domain.recent is None or not (domain.choice == "early" or domain.mix_changed()):
        return None
    return judge.class_mix(domain.recent.mean(0), len(domain.recent))


def on_hold(domain: Domain) -> Domain:
    """Keep the correction, and ask the judge whether the classes have changed or it has collapsed."""
    review_at = min(domain.review_at, domain.age + SETTLED_GAP * domain.skewed)
    return replace(domain, unused=0, review_at=review_at, evidence=domain.evidence.kept(0))


def averaged(domain: Domain, correction: Values, *, in_full: bool, cost: float) -> Domain:
    """With a correction for `STEP` more images, each of which took `cost` passes.

    The mean covers the later half of the images, and at least enough to even out the classes.
    """
    total = domain.measured + STEP
    share = STEP / min(total, max((1.5 if in_full else 3) * BLOCK, total / 2))
    return replace(
        domain.blended(correction, STEP, share), unused=domain.unused - STEP, work=domain.work + STEP * cost
    )


def samples_wanted(domain: Domain, rate: float, image_bytes: int) -> int:
    """How many of its latest samples a domain keeps: those that the next review or update will use."""
    for_review = BLOCK - max(0, domain.review_at - domain.age)
    for_update = STEP if _affordable(domain, rate, later=STEP) else 0
    return min(BLOCK, max(for_review, for_update, IDLE_BYTES // image_bytes))


def _affordable(domain: Domain, rate: float, later: int = 0) -> bool:
    adapting = domain.choice != "frozen" and domain.shares is not None  # only a judge of classes sets those
    return adapting and budget.left(domain, rate, later) >= STEP * budget.LEARNING_COST
