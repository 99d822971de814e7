"""Remembering what was learned on each domain."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from staysharp.parts.base import require_number, state
from staysharp.parts.step import Step
from staysharp.parts.tracking.estimate import Estimate
from staysharp.parts.tracking.pixels import LEAST_DISTANCE, Pixels, distances

HALF_RESET_DISTANCE = 5.0
CLASS_DISTANCE = 4.0
"""A change of classes can move the pixels this far."""
COMMON_SHARE = 0.5
"""Much of what one domain teaches serves the next, so learning starts this far towards the mean of all."""


@dataclass(eq=False)
class Recall(Pixels):
    """Reset on a shift, the more fully the larger it is; or return to the state of a domain seen before.

    Args:
        capacity: How many domains to remember. The one that was left longest ago goes first.
    """

    estimate: Estimate = field(default_factory=Estimate)
    capacity: int = 32
    bank: list[dict[str, Any]] = state([], on_reset="keep")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("capacity", self.capacity, whole=True)

    def least_distance(self) -> float:
        return CLASS_DISTANCE if self.estimate.held else LEAST_DISTANCE

    def source_share(self, step: Step) -> float | Tensor:
        distance = float(step.signals["shift"])
        return distance**2 / (distance**2 + HALF_RESET_DISTANCE**2)

    def restarted(self, step: Step) -> None:
        self.estimate.hasten()
        if not self.bank or self.domain is None:
            return
        if step.network.norms.layers:  # without them no review would stop it on clean input
            source = step.network.weights.source
            learned = torch.stack([entry["student"] for entry in self.bank])
            self.estimate.outset = outset = source.lerp(learned.mean(0), COMMON_SHARE)
            step.student.weights = step.student.weights + self.source_share(step) * (outset - source)
        distance, index = distances(self.domain, torch.stack([entry["domain"] for entry in self.bank])).min(0)
        if distance < LEAST_DISTANCE:
            entry = self.bank.pop(int(index))
            step.student.weights = entry["student"]
            step.signals.update(recalled=1.0, restored=0.0)
            vars(self.estimate).update(entry["estimate"])

    def leaving(self, step: Step) -> None:
        if self.capacity and self.estimate.active and not self.estimate.shallow:
            names = ("count", "weights", "moments", "shallow", "proven", "warrant", "collapse", "leeway")
            kept = {name: getattr(self.estimate, name) for name in names}
            entry = {"domain": self.domain, "student": step.student.weights, "estimate": kept}
            self.bank = [*self.bank, entry][-self.capacity :]
