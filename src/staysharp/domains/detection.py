"""DSS's rule on the images' signatures: a shift is a jump much larger than the usual one between blocks."""

from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

import numpy as np

from staysharp.domains import BLOCK, LEAST_BLOCK, Array
from staysharp.domains.signatures import SIZE, distance, regularized, spread
from staysharp.records import record

NOISE_MULTIPLE = 4
HISTORY = 10


def sampling_limit(count: float, other: float) -> float:
    """A distance that samples of these sizes from one domain seldom reach: 4 times the mean of Hotelling's T²."""
    variance = 1 / count + 1 / other
    return NOISE_MULTIPLE * SIZE * variance / (1 - (SIZE + 1) * variance / 4)


class Jump(NamedTuple):
    """How far the latest `images` lie from the domain so far."""

    distance: float
    threshold: float
    images: int

    @property
    def is_shift(self) -> bool:
        return self.distance > self.threshold


@record("detector")
@dataclass(frozen=True)
class Detector:
    """Follows the spread of one domain's signatures, and starts anew at a shift.

    Of the images since the last block, it takes the latest n that make n·(their distance from the domain) largest,
    and waits until n ≥ 16. They are a shift if that distance exceeds both `sampling_limit` and k·m·(64/n + 64/N),
    for a domain of N images, where m is the median of half the distances between consecutive blocks. The second
    term covers classes that come in runs.
    """

    domain: Array | None = None
    images: float = 0
    pending: Array = field(default_factory=lambda: np.empty((0, SIZE)))
    previous: Array | None = None
    history: tuple[float, ...] = ()

    def see(self, values: Array, k: float = 3.0) -> tuple[Detector, Jump | None]:
        """Take more signatures. There is a jump to report at each shift, and after each block without one."""
        pending = np.vstack([self.pending, values])
        if len(pending) < LEAST_BLOCK:
            return replace(self, pending=pending), None
        if self.domain is None:
            return Detector(spread(pending), len(pending), previous=spread(pending)), None
        sums = (pending[::-1] - self.domain[0]).cumsum(0)
        squares = (sums * np.linalg.solve(regularized(self.domain[1:]), sums.T).T).sum(1)
        scores = squares / np.arange(1, len(pending) + 1)
        if 2 * scores.max() < NOISE_MULTIPLE * SIZE and len(pending) < min(BLOCK, self.images):
            return replace(self, pending=pending), None  # `distance` is at most twice a score over its count
        count = LEAST_BLOCK + int(scores[LEAST_BLOCK - 1 :].argmax())
        latest, size = spread(pending[-count:]), min(count, BLOCK)
        usual = median(self.history or [0]) * (BLOCK / size + BLOCK / self.images)
        threshold = max(sampling_limit(size, self.images), k * usual)
        jump = Jump(distance(latest, self.domain), threshold, count)
        too_recent = scores.max() > max(scores[count - 1], NOISE_MULTIPLE * SIZE) and len(pending) < 2 * BLOCK
        if jump.is_shift and not too_recent:
            return self._followed(latest, count, latest, count), jump
        if too_recent or len(pending) < min(BLOCK, self.images):
            return replace(self, pending=pending), None
        block, images = spread(pending), self.images + len(pending)
        domain = self.domain + (block - self.domain) * len(pending) / images
        return self._followed(domain, images, block, len(pending)), jump

    def _followed(self, domain: Array, images: float, block: Array, count: int) -> Detector:
        step = 0 if self.previous is None else distance(block, self.previous) / 2 * min(1, count / BLOCK)
        return Detector(domain, images, previous=block, history=(*self.history, step)[-HISTORY:])
