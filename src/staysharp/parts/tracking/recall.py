"""Remembering what was learned on each domain."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from staysharp.parts.base import require_number, state
from staysharp.parts.step import Step
from staysharp.parts.tracking.estimate import Estimate
from staysharp.parts.tracking.pixels import LEAST_DISTANCE, Pixels, distances

HALF_RESET_DISTANCE = 4.0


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

    def source_share(self, step: Step) -> float | Tensor:
        distance = float(step.signals["shift"])
        return distance**2 / (distance**2 + HALF_RESET_DISTANCE**2)

    def restarted(self, step: Step) -> None:
        self.estimate.hasten()
        if not self.bank or self.domain is None:
            return
        distance, index = distances(self.domain, torch.stack([entry["domain"] for entry in self.bank])).min(0)
        if distance < LEAST_DISTANCE:
            entry = self.bank.pop(int(index))
            step.student.weights, step.signals["recalled"] = entry["student"], 1.0
            vars(self.estimate).update(entry["estimate"])

    def leaving(self, step: Step) -> None:
        if self.capacity and self.estimate.active and not self.estimate.shallow:
            names = ("count", "weights", "moments", "shallow", "warrant", "collapse", "leeway")
            kept = {name: getattr(self.estimate, name) for name in names}
            entry = {"domain": self.domain, "student": step.student.weights, "estimate": kept}
            self.bank = [*self.bank, entry][-self.capacity :]
