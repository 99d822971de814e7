"""Resets from a loss that has fallen too far."""

import math
from dataclasses import dataclass

from staysharp.parts.base import require_number, state
from staysharp.parts.policies.base import Policy
from staysharp.parts.step import Step


@dataclass(eq=False)
class Recovery(Policy):
    """SAR's: reset when the average loss falls below `floor`, by default 0.2·ln C / ln 1000."""

    floor: float | None = None
    average: float | None = state()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.floor is not None:
            require_number("recovery", self.floor)

    def after(self, step: Step) -> bool:
        if "loss" in step.signals:
            loss = float(step.signals["loss"])
            self.average = loss if self.average is None else 0.9 * self.average + 0.1 * loss
        floor = 0.2 * math.log(step.classes, 1000) if self.floor is None else self.floor
        return self.average is not None and self.average < floor
