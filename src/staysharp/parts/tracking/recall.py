"""Noticing a shift in the pixels themselves, and remembering what was learned on each domain."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.parts.base import require_number, state
from staysharp.parts.policies import Policy
from staysharp.parts.step import Step
from staysharp.parts.tracking.blocks import Blocks
from staysharp.parts.tracking.estimate import Estimate

LEAST_DISTANCE, HALF_RESET_DISTANCE = 0.8, 4.0
"""Squared distances between domains, in units of the spread of their images."""
DETAIL = 96


def signatures(images: Tensor) -> Tensor:
    """Per image: its brightness, and the logarithms of its contrast, colour and detail at several scales."""
    x = images if images.ndim == 4 else images.reshape(len(images), 1, 1, -1)
    top, left = (max(0, (side - DETAIL) // 16 * 8) for side in x.shape[2:])
    x = x[:, :, top : top + DETAIL, left : left + DETAIL]
    grey = x.mean(1, keepdim=True)
    colour, coarse = x - grey, functional.avg_pool2d(grey, 2, ceil_mode=True)
    across, down = grey.diff(dim=3), grey.diff(dim=2)
    brightness = grey.mean((1, 2, 3), keepdim=True)
    bands = [
        *(grey - brightness, colour, colour.diff(dim=3), across, down, across.square(), across.abs().sqrt()),
        *(across.diff(dim=3), down.diff(dim=2), across.diff(dim=2), coarse.diff(dim=3), coarse.diff(dim=2)),
    ]
    energies = torch.stack([band.abs().mean((1, 2, 3)) for band in bands], 1).nan_to_num()
    return torch.cat([brightness.flatten(1), (energies + 1e-3).log()], 1)


def spread(values: Tensor) -> Tensor:
    """The mean in the first row, and the covariance below it."""
    return torch.cat([values.mean(0, keepdim=True), values.T.cov()])


def distances(one: Tensor, others: Tensor) -> Tensor:
    """Squared Mahalanobis distances between spreads, under the mean of each pair's covariances."""
    covariance = (one[1:] + others[:, 1:]) / 2 + 1e-4 * torch.eye(one.shape[1], device=one.device)
    difference = one[0] - others[:, 0]
    return (difference * torch.linalg.solve(covariance, difference[:, :, None])[:, :, 0]).sum(1)


class Followed(NamedTuple):
    distance: float
    threshold: float
    shifted: bool
    domain: Tensor
    length: int
    history: list[float]


def follow(domain: Tensor, length: int, history: list[float], now: Tensor, k: float = 3.0) -> Followed:
    """Compare a block's spread with that of the `length` before it, and then join it to them or start anew."""
    distance = float(distances(now, domain[None]))
    threshold = max(LEAST_DISTANCE, k * median(history or [0]))
    shifted = distance > threshold
    length = 1 if shifted else length + 1
    return Followed(
        distance, threshold, shifted, domain.lerp(now, 1 / length), length, [*history[-9:], distance]
    )


@dataclass(eq=False)
class Recall(Policy):
    """Reset on a shift, the more fully the larger it is; or return to the state of a domain seen before.

    The trigger is DSS's rule, on a signal that needs no forward pass and sees little of the classes: a block's
    distance from the domain so far must exceed `k` times its recent median.

    Args:
        capacity: How many domains to remember. The one that was left longest ago goes first.
    """

    blocks: Blocks = field(default_factory=Blocks)
    estimate: Estimate = field(default_factory=Estimate)
    k: float = 3.0
    capacity: int = 32
    domain: Tensor | None = state(on_reset="keep")
    length: int = state(1)
    history: list[float] = state([], on_reset="keep")
    bank: list[dict[str, Any]] = state([], on_reset="keep")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("capacity", self.capacity, whole=True)

    def before(self, step: Step) -> bool:
        block = self.blocks(step)
        if block is None:
            return False
        now = spread(signatures(block))
        if self.domain is None:
            self.domain = now
            return False
        seen = follow(self.domain, self.length, self.history, now, self.k)
        step.signals.update(shift=seen.distance, shift_threshold=seen.threshold)
        if seen.shifted:
            self._remember(step)
        self.domain, self.length, self.history = seen.domain, seen.length, seen.history
        return seen.shifted

    def source_share(self, step: Step) -> float | Tensor:
        distance = float(step.signals["shift"])
        return distance**2 / (distance**2 + HALF_RESET_DISTANCE**2)

    def restarted(self, step: Step) -> None:
        if not self.bank or self.domain is None:
            return
        distance, index = distances(self.domain, torch.stack([entry["domain"] for entry in self.bank])).min(0)
        if distance < LEAST_DISTANCE:
            entry = self.bank.pop(int(index))
            step.student.weights, step.signals["recalled"] = entry["student"], 1.0
            vars(self.estimate).update(entry["estimate"])

    def _remember(self, step: Step) -> None:
        if self.capacity and self.estimate.active and not self.estimate.shallow:
            kept = {name: getattr(self.estimate, name) for name in ("count", "weights", "moments", "shallow")}
            entry = {"domain": self.domain, "student": step.student.weights, "estimate": kept}
            self.bank = [*self.bank, entry][-self.capacity :]
