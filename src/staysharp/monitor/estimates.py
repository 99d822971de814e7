"""Accuracy, and the gain over the frozen model, from confidence and from labels."""

import math
from dataclasses import dataclass

import numpy as np

from staysharp.domains import Array, judge
from staysharp.monitor.health import Estimate

OFFSET, MARGIN_WEIGHT, SPREAD_WEIGHT = 0.45, 1.25, 1.6
OFFSETS = (-1.1, 0.7)
"""The range over which that rule was fitted. Beyond it, the excess adds to the error instead."""
ACCURACY_ERROR, GAIN_ERROR = 0.22, 0.16
"""Scales of Student's t with 3 degrees of freedom: for the logit of accuracy, and the gain per changed answer."""
FROZEN_WEIGHT = 0.2
UNJUDGED = 2.5
"""For a method that adapts whatever comes, that weight and the gain's error are so many times larger."""
Z = 1.645


@dataclass(frozen=True)
class Confidence:
    """How a model's confidence goes with its accuracy, as a labelled reference shows."""

    temperature: float
    """At which the mean confidence equals the accuracy, over clean and degraded images."""
    margin: float
    """The mean on clean images, as is `spread`."""
    spread: float
    """The distance of the head's features from their clean mean."""

    def offset(self, margin: float, spread: float) -> float:
        """What a stream adds to the logit of its mean confidence: 0.45 + 1.25·ln(M/M₀) − 1.6·ln(S/S₀).

        Shifted input is confident beyond its accuracy, most where margins are narrow for the size of the features.
        """
        ratios = np.log(np.clip([margin / self.margin, spread / self.spread], 0.1, 10))
        return OFFSET + float(ratios @ [MARGIN_WEIGHT, -SPREAD_WEIGHT])


def logit(p: Array) -> Array:
    p = np.clip(p, 1e-3, 1 - 1e-3)
    return np.log(p / (1 - p))


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def beliefs(adapted: Array, frozen: Array, temperature: float, doubt: float) -> Array:
    """For each image, the probabilities that the adapted and the frozen answer are right, going by both logits."""
    joint = judge.softmax((adapted + doubt * FROZEN_WEIGHT * (frozen - adapted)) / temperature)
    return np.take_along_axis(joint, np.stack([adapted.argmax(1), frozen.argmax(1)], 1), 1)


def accuracy(
    confidences: Array, offset: float | None, labelled: Array, right: Array, samples: int
) -> Estimate:
    """Image i is right with the probability σ(logit c_i + δ), and labels are evidence on δ.

    So it does not matter if they were chosen by confidence. Before them, the logit of accuracy lies around that of
    the mean confidence plus `offset`; without one, any accuracy is as likely.

    Args:
        confidences: Those of the stream's images, of which `samples` are independent.
        labelled: Those of the labelled images, which are `right` or not.
    """
    deltas = np.linspace(-12, 12, 961)[:, None]
    typical = np.quantile(confidences, (np.arange(64) + 0.5) / 64)
    levels = sigmoid(logit(typical) + deltas).mean(1)
    log_prior, values = np.zeros(len(levels)), np.log(levels / (1 - levels))
    if offset is not None:
        fitted = float(np.clip(offset, *OFFSETS))
        error = ACCURACY_ERROR + abs(offset - fitted) / 2
        log_prior = _student((values - logit(confidences.mean(keepdims=True)) - fitted) / error)
    log_prior += np.log(np.gradient(levels if offset is None else values))
    odds = (logit(labelled) + deltas) * np.where(right, 1, -1)
    value, low, high = _quantiles(levels, log_prior - np.logaddexp(0, -odds).sum(1))
    return _widened(value, low, high, value * (1 - value) / samples, 0)


def gain(
    changed: float,
    pairs: float,
    expected: float | None,
    differences: Array,
    residuals: Array,
    doubt: float = 1,
) -> Estimate:
    """The share of answers that are `changed`, out of so many `pairs`, times the gain g on each of those.

    Before labels g lies around `expected`, or anywhere from −1 to 1. On a labelled image with a changed answer, the
    `differences` are 1 if the adapted answer is right and −1 if the frozen one is. The `residuals` are the same less
    what was expected of that image.
    """
    grid, count = np.linspace(-1, 1, 401), len(differences)
    log_density = (
        np.zeros(len(grid)) if expected is None else _student((grid - expected) / (doubt * GAIN_ERROR))
    )
    if count:
        seen = differences.mean() if expected is None else expected + residuals.mean()
        variance = (count * float(differences.var()) + 2) / (count + 2) / count
        log_density = log_density - (grid - seen) ** 2 / (2 * variance)
    value, low, high = _quantiles(grid, log_density)
    smoothed = (changed * pairs + 1) / (pairs + 2)
    variance = smoothed * (1 - smoothed) / pairs * (value**2 + GAIN_ERROR**2)
    return _widened(changed * value, changed * low, changed * high, variance, -1)


def less(total: Estimate, part: Estimate) -> Estimate:
    """Their errors add as if they were independent."""
    value = min(1, max(0, total - part))
    below, above = (
        math.hypot(total - total.low, part.high - part),
        math.hypot(total.high - total, part - part.low),
    )
    return Estimate(value, max(0, value - below), min(1, value + above))


def _student(x: Array) -> Array:
    return -2 * np.log1p(x * x / 3)


def _quantiles(values: Array, log_mass: Array) -> list[float]:
    mass = np.exp(log_mass - log_mass.max())
    return np.interp([0.5, 0.05, 0.95], (mass.cumsum() - mass / 2) / mass.sum(), values).tolist()


def _widened(value: float, low: float, high: float, variance: float, least: float) -> Estimate:
    below, above = (math.hypot(side, Z * math.sqrt(variance)) for side in (value - low, high - value))
    return Estimate(value, max(least, value - below), min(1, value + above))
