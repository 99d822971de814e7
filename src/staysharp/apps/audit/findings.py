"""What the labels of a sample say about the whole run.

Intervals come from a Bayesian bootstrap for a finite population. A labelled row stands for a random number of rows,
with the mean w, its weight, and the variance w·(w − 1). Half a row of each outcome, Jeffreys's prior, stands for what
the sample may have missed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staysharp.apps.audit.design import Design
from staysharp.domains import Array
from staysharp.monitor.health import Estimate

DRAWS, PRIOR, RIDGE = 2000, 0.5, 1.0
NONE = 1e-9


class Recall(NamedTuple):
    labels: int
    adapted: Estimate
    frozen: Estimate


@dataclass(frozen=True)
class Findings:
    """Shares run from 0 to 1. A figure is None if a stratum that it needs has no label."""

    accuracy: Estimate | None
    frozen_accuracy: Estimate | None
    gain: Estimate | None
    recalls: dict[int, Recall]


def findings(design: Design, labels: Sequence[int | None], *, by_class: bool = True) -> Findings:
    """`labels` go with the design's picks. Those that are there share the weight of their stratum."""
    random, pool = np.random.default_rng(0), design.same + design.changed
    known = [(pick, label) for pick, label in zip(design.picks, labels, strict=True) if label is not None]
    answers = np.array([(pick.adapted, pick.frozen) for pick, _ in known]).reshape(-1, 2)
    truth, weights = np.array([label for _, label in known]), np.array([pick.weight for pick, _ in known])
    controls, right = np.array([pick.controls for pick, _ in known]), answers == truth[:, None]
    differs, sizes = answers[:, 0] != answers[:, 1], np.array([design.same, design.changed])
    shares = _drawn(np.full(2, design.rows / pool), random, np.maximum(sizes, NONE)) * sizes
    shares /= shares.sum(1, keepdims=True)
    parts, complete = [], []
    outcomes = ([[1, 1], [0, 0]], [[1, 0], [0, 1]])
    for rows, size, unseen in zip((~differs, differs), sizes, outcomes, strict=True):
        complete.append(rows.any() or not size)
        if rows.any():
            weights[rows] *= size * design.rows / pool / weights[rows].sum()
            parts.append(_means(right[rows], controls[rows], weights[rows], np.array(unseen), random))
        else:
            parts.append(np.zeros((DRAWS + 1, 2)))
    own, frozen = (shares[:, :1] * parts[0] + shares[:, 1:] * parts[1]).T
    gain = _estimate(own - frozen) if complete[1] else None
    if not all(complete):
        return Findings(None, None, gain, {})
    recalls = {
        label: Recall(
            int((truth == label).sum()), *(_recall(label, each, truth, weights, random) for each in answers.T)
        )
        for label in (np.unique(truth).tolist() if by_class else ())
    }
    return Findings(_estimate(own), _estimate(frozen), gain, recalls)


def _means(
    right: Array, controls: Array, weights: Array, unseen: Array, random: np.random.Generator
) -> Array:
    """Draws of both models' accuracy in a stratum: the weighted mean of right − β·controls.

    Each row's β is a ridge regression on the other rows, so that the fit does not flatter the interval.
    """
    inputs = np.column_stack([np.ones(len(controls)), controls])
    squares, products = inputs[:, :, None] * inputs[:, None], inputs[:, :, None] * right[:, None]
    ridge = np.diag([NONE, *[RIDGE] * controls.shape[1]])
    slopes = np.linalg.solve(squares.sum(0) - squares + ridge, products.sum(0) - products)[:, 1:]
    unlabelled = max(0, 1 - len(weights) / weights.sum())
    values = np.concatenate([right - unlabelled * np.einsum("nc,ncm->nm", controls, slopes), unseen])
    counts = np.column_stack([_drawn(weights, random), *(_missed(weights, random) for _ in unseen)])
    return (counts @ values / counts.sum(1, keepdims=True)).clip(0, 1)


def _recall(
    label: int, answers: Array, truth: Array, weights: Array, random: np.random.Generator
) -> Estimate:
    """A missed image of the class would weigh as much as the rows among which it would hide."""
    found, lost = (
        _drawn(weights[rows & (truth == label)], random).sum(1)
        + _missed(weights[rows] if rows.any() else weights, random)
        for rows in (answers == label, answers != label)
    )
    return _estimate(found / (found + lost))


def _drawn(weights: Array, random: np.random.Generator, rows: Array | int = 1) -> Array:
    """The weights, then draws of each, as the mean over so many `rows`."""
    scale = np.maximum(weights - 1, NONE) / rows
    return np.vstack([weights, random.gamma(weights / scale, scale, (DRAWS, len(weights)))])


def _missed(weights: Array, random: np.random.Generator) -> Array:
    return np.append(0, random.gamma(PRIOR, max(float(weights @ weights / weights.sum()) - 1, NONE), DRAWS))


def _estimate(draws: Array) -> Estimate:
    """The first draw is the estimate itself."""
    low, high = np.quantile(draws[1:], [0.05, 0.95])
    return Estimate(draws[0], min(low, draws[0]), max(high, draws[0]))
