"""Putting a domain before the judge."""

import math
from dataclasses import replace
from typing import Protocol

import numpy as np

from staysharp.domains import BLOCK, LEAST_BLOCK, Array, Values, budget, judge
from staysharp.domains.bank import LONGEST_REVIEW_GAP, Domain
from staysharp.domains.judge import Choice, Verdict

SETTLED_GAP = 8 * BLOCK
OUTDATED = math.log(4)
"""A correction that was made for a gap this many times larger or smaller is replaced whole."""
DOUBTFUL_MARGIN = 1.0


class Trial(Protocol):
    """A sample that has been aligned in full, without what has been learned, so that learning cannot flatter it."""

    logits: Array
    gap: float
    passes: float
    """How many forward passes over the sample it has taken so far."""

    @property
    def images(self) -> int: ...

    def correction(self, choice: Choice) -> Values | None: ...

    def predicted(self, choice: Choice) -> Array:
        """The sample's logits under a candidate."""

    def overruled(self, verdict: Verdict) -> Verdict:
        """As the domain's labels have it, if it has any."""


def is_due(domain: Domain, rate: float) -> bool:
    """From a domain's fifth block on, a review waits for the budget."""
    overdrawn = (
        budget.left(domain, rate) < 0 and 4 * BLOCK < domain.age < domain.review_at + LONGEST_REVIEW_GAP
    )
    return domain.age >= max(LEAST_BLOCK, domain.review_at) and not overdrawn


def expected_mix(known: Array | None, aligned: Array, *, stored: bool) -> Array:
    """Where none is known: equal shares, unless `stored` statistics clearly bring back another mix of training."""
    if known is not None:
        return known
    probabilities, equal = judge.softmax(aligned), np.full(aligned.shape[1], 1 / aligned.shape[1])
    if stored and judge.label_shift(probabilities, equal)[0] > judge.LABEL_SHIFT:
        return judge.class_mix(probabilities.mean(0), len(aligned))
    return equal


def reviewed(
    domain: Domain, trial: Trial, shares: Array, *, known_mix: bool, gate: bool = True, stand_in: bool = False
) -> Domain:
    """The domain after a review, for the expected class mix `shares`.

    Args:
        known_mix: Whether the user has given that mix.
        gate: False aligns always and in full.
        stand_in: Whether the targets are the stream's own.
    """
    if not np.isfinite(trial.logits).all():
        return replace(domain, review_at=domain.age + BLOCK)
    residue = judge.label_shift(judge.softmax(trial.logits), shares)[0]
    evidence, earlier, gap = domain.evidence, domain.gap, trial.gap
    if not gate:
        verdict = Verdict("full", settled=True)
    elif gap > judge.LEAST_GAP * (1 + BLOCK / trial.images) / 2:
        frozen, early, full = (np.nan_to_num(trial.predicted(choice)) for choice in judge.CHOICES)
        evidence = evidence.plus(frozen, early, full, shares)
        verdict = evidence.verdict(gap, known_mix=known_mix)
    else:
        verdict = _without_a_gap(trial.logits, residue, stand_in)
    verdict = trial.overruled(verdict)

    work, review_at = domain.work + trial.passes * trial.images, _next_review(domain.age, verdict)
    domain = replace(
        domain, evidence=evidence, gap=gap, skewed=verdict.skewed, work=work, review_at=review_at
    )
    if verdict.skewed and domain.choice == "full" and domain.stale < 0.5 and domain.mix_changed():
        return replace(domain, stale=0.0)  # only the classes have changed: what was learned still holds
    if outdated(gap, earlier):
        domain = replace(domain, stale=1.0)
    following = _following(domain, verdict, trial.correction(verdict.choice), trial.images)
    return replace(following, shares=shares, residue=residue)


def outdated(gap: float, earlier: float) -> bool:
    return abs(math.log((gap + judge.LEAST_GAP) / (earlier + judge.LEAST_GAP))) > OUTDATED


def in_doubt(margins: Array) -> bool:
    """Whether the model is unsure of most of these images."""
    return bool(np.median(margins) < DOUBTFUL_MARGIN)


def _without_a_gap(logits: Array, skew: float, stand_in: bool) -> Verdict:
    """Stay frozen. But a stand-in may be shifted itself, so learn where most of a fair block is in doubt."""
    enough = len(logits) >= BLOCK / 2
    if not stand_in or not in_doubt(judge.margin(logits)):
        return Verdict("frozen", settled=enough)
    return Verdict("full" if enough and skew < judge.LABEL_SHIFT else "frozen", settled=False)


def _next_review(age: int, verdict: Verdict) -> int:
    """At doubling ages, and rarely once settled."""
    if not verdict.settled:
        return max(BLOCK, age + min(age, LONGEST_REVIEW_GAP))
    wait = LONGEST_REVIEW_GAP if verdict.choice == "full" else max(SETTLED_GAP, 7 * age)
    return age + min(wait, LONGEST_REVIEW_GAP)


def _following(domain: Domain, verdict: Verdict, fresh: Values | None, images: int) -> Domain:
    """The `fresh` correction replaces the domain's if that is of another kind, or has collapsed on fair classes."""
    if fresh is None:
        return replace(domain, choice="frozen", correction=None, measured=0, stale=0.0)
    collapsed = verdict.choice == "full" and domain.mix_changed()
    if verdict.choice != domain.choice or collapsed:
        learned = None if collapsed and domain.choice == "full" else domain.learned
        return replace(domain, choice=verdict.choice, learned=learned, measured=0, recent=None).blended(
            fresh, images, 1
        )
    share = images / (images + domain.measured) if domain.measured < BLOCK else 0
    return domain.blended(fresh, round(images * max(share, domain.stale)), share)
