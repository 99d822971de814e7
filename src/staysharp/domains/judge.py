"""One sequential test, without labels, between the frozen model and two alignments of it.

The *full* alignment brings every layer to the statistics of the expected class mix. That undoes a shift, and also
erases a label shift, by inventing the classes that are missing. The *early* one stops half way, where layers still
see little of the classes, so its predictions show the stream's own mix.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from staysharp.domains import BLOCK, Array, Values
from staysharp.records import record

Choice = Literal["frozen", "early", "full"]
CHOICES: tuple[Choice, ...] = ("frozen", "early", "full")

TEMPERATURE = 2.0
"""Softens predictions, so that confident images still count."""
LABEL_SHIFT = 0.12
"""D₀: about the `label_shift` beyond which full alignment does more harm than good."""
MANY = 25
"""From this many classes on, only how concentrated a mix is matters to its statistics, not how many are absent."""
LEAST_GAP, LARGE_GAP = 0.01, 0.1
"""Mean squared log ratios of the early layers' variances: what a clean block reaches, and a shift of some size."""
KNOWN_MIX = 0.3
"""How far a known class mix lowers the bar for taking narrow predictions for a collapse."""
MEMORY = 4 * BLOCK


def softmax(logits: Array) -> Array:
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def temperature_for(logits: Array, accuracy: float) -> float:
    """The T at which mean max softmax(logits / T) = `accuracy`, by bisection of ln T from −12 to 12."""
    logarithm = 0.0
    for halvings in range(1, 17):
        too_sure = softmax(logits / math.exp(logarithm)).max(1).mean() >= accuracy
        logarithm += (12 if too_sure else -12) / 2**halvings
    return math.exp(logarithm)


def margin(logits: Array) -> Array:
    """Each image's highest logit less its second."""
    top = np.partition(logits, -2, axis=1)
    return top[:, -1] - top[:, -2]


def nuclear(softened: Values, shares: Values) -> Values:
    """Each image's part of Σ_c √π_c·‖q_c‖, a bound on the nuclear norm, where q_c holds the probabilities of class c.

    Its mean is near 1 when predictions are both sure and spread over the classes as π is. Unlike confidence, it
    falls when a model collapses onto few classes.
    """
    count, classes = softened.shape
    squares = softened * softened
    parts = squares / (squares.sum(0) + 1e-12) ** 0.5 * (classes * shares) ** 0.5
    return parts.sum(1) * math.sqrt(count / min(count, classes))


def class_mix(mean: Array, count: float) -> Array:
    """The shares of classes seen in `count` images, moved towards equal ones as far as sampling explains the rest."""
    deviation = mean - 1 / len(mean)
    noise = (1 - mean @ mean) / max(1, count - 1)
    kept = np.clip(1 - noise / (deviation @ deviation + 1e-12), 0, count / (count + 1))
    return 1 / len(mean) + kept * deviation


def label_shift(probabilities: Array, shares: Array) -> tuple[float, float]:
    """How far the mean prediction p̄ lies from the class mix π, and how much narrower it is: √C·(‖p̄‖² − ‖π‖²).

    The first is the larger of ½Σ_c (p̄_c − π_c)²/√π_c and the size of the second. C and
    1/π_c count up to `MANY`. Both come from pairs of different images, so that sampling adds no bias.
    """
    count, gaps = len(probabilities), probabilities - shares
    squares = (gaps.sum(0) ** 2 - (gaps * gaps).sum(0)) / max(1, count * (count - 1))
    narrowing = float(squares.sum() + 2 * gaps.mean(0) @ shares) * min(len(shares), MANY) ** 0.5
    return max(float(squares @ np.maximum(shares, 1 / MANY) ** -0.5) / 2, abs(narrowing)), narrowing


class Verdict(NamedTuple):
    choice: Choice
    settled: bool
    """Whether more evidence is unlikely to change it."""
    skewed: bool = False
    """Whether the class mix differs from the expected one."""


@record("evidence")
@dataclass(frozen=True)
class Evidence:
    """The means and mean squares of some paired differences, over about the last `MEMORY` images."""

    count: float = 0
    moments: Array = field(default_factory=lambda: np.zeros((2, 7)))

    def plus(self, frozen: Array, early: Array, full: Array, shares: Array) -> Evidence:
        """With a block's logits under each candidate, for the expected class mix `shares`."""
        before, half, after = (
            nuclear(softmax(logits / TEMPERATURE), shares) for logits in (frozen, early, full)
        )
        margins = margin(full) - margin(early), margin(early) - margin(frozen)
        differences = after - before, half - before, after - half
        columns = np.broadcast_arrays(*label_shift(softmax(early), shares), *margins, *differences)
        moments = np.stack([np.mean(columns, 1), np.square(columns).mean(1)])
        count = min(self.count, MEMORY - BLOCK) + len(full)
        return Evidence(count, self.moments + (moments - self.moments) * len(full) / count)

    def kept(self, share: float) -> Evidence:
        return Evidence(share * min(self.count, BLOCK / 2), self.moments)

    def verdict(self, gap: float, *, known_mix: bool = False) -> Verdict:
        """Which candidate should predict, where the early layers' variances lie `gap` from their targets.

        Each difference counts as its mean over its deviation, whose standard error is e = 1/√n. The size of the
        shift enters as s = 0.1·ln(gap / 0.1), within ±0.2.

        1. The class mix is the expected one if spreading the predictions keeps their margins, as it does when it
           undoes a collapse, or if there is little to spread. With D the `label_shift` of the early predictions:
           margin(full) − max(margin(early), margin(frozen)) + 0.35·max(ln(2.5·D₀/D), 0) + max(s, 0) > e.
           Predictions that are broader than expected never count as a collapse: a rare class may have grown.
        2. Under a label shift, early alignment needs margin(early) − margin(frozen) + min(s, 0) > 32e/n.
        3. Otherwise the candidate is full alignment, or early if that leads it in `nuclear` by over 2e. It needs
           nuclear(candidate) − nuclear(frozen) + min(s, 0)/2 > e/2.
        """
        mean, squares = self.moments
        skew, narrowing = mean[:2].tolist()
        effects = mean[2:] / np.sqrt(np.maximum(squares - mean * mean, 0)[2:] + 1e-12)
        spreading, early_margin, full_gain, early_gain, full_lead = effects.tolist()
        error, size = self.count**-0.5, float(np.clip(0.1 * math.log(gap / LARGE_GAP), -0.2, 0.2))
        slack = (
            0.35 * max(0, math.log(2.5 * LABEL_SHIFT / max(skew, 1e-3)))
            + max(size, 0)
            + KNOWN_MIX * known_mix
        )
        kept = spreading + min(early_margin, 0)
        fair = kept + slack - error if narrowing > -LABEL_SHIFT else -1
        if fair < 0:
            lead = early_margin + min(size, 0) - error * BLOCK / 2 / self.count
            return Verdict("early" if lead > 0 else "frozen", min(abs(lead), -fair) > 2 * error, skewed=True)
        candidate: Choice = "early" if full_lead < -2 * error else "full"
        lead = (full_gain if candidate == "full" else early_gain) + (min(size, 0) - error) / 2
        return Verdict(
            candidate if lead > 0 else "frozen", min(abs(lead), fair) > error and self.count >= BLOCK / 2
        )
