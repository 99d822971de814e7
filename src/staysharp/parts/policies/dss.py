"""Resets from a domain shift signal."""

from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.parts.base import require_number, state
from staysharp.parts.policies.base import Policy
from staysharp.parts.step import Step


@dataclass(eq=False)
class DSS(Policy):
    """Reset when the frozen model's mean feature turns unusually far from that of the batch before.

    DSS = 1 − cos(E v(t), E v(t−1)), and the trigger is DSS > k·MovingAverage(DSS) (equations 4 and 5).
    The paper gives no window: the average is over the `window` values before this one, needs three of them,
    and is kept across resets. Each batch costs one more forward pass.

    Chakrabarty, Sreenivas and Biswas, "A Simple Signal for Domain Shift", ICCV Workshops 2023.
    """

    k: float = 3.0
    window: int = 10
    previous: Tensor | None = state(on_reset="keep")
    history: list[float] = state([], on_reset="keep")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("k", self.k)
        require_number("window", self.window, 1, whole=True)

    def before(self, step: Step) -> bool:
        previous, self.previous = self.previous, step.frozen.features.mean(0)
        if previous is None:
            return False
        # 1 − cos as half a squared distance, which stays exact for close vectors.
        now, then = functional.normalize(torch.stack([self.previous, previous]))
        signal = step.signals["dss"] = float((now - then).square().sum() / 2)
        history, self.history = self.history, [*self.history, signal][-self.window :]
        if len(history) < min(3, self.window):
            return False
        threshold = step.signals["dss_threshold"] = self.k * fmean(history)
        return signal > threshold
