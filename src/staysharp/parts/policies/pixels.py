"""Noticing a shift in the pixels themselves."""

from dataclasses import dataclass

from staysharp.domains.detection import Detector
from staysharp.parts.base import require_number, state
from staysharp.parts.policies.base import Policy
from staysharp.parts.step import Step


@dataclass(eq=False)
class Pixels(Policy):
    """DSS's rule, on a signal that needs no forward pass and sees little of the classes. See `Detector`."""

    k: float = 3.0
    detector: Detector = state(Detector(), on_reset="keep")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("k", self.k)

    def before(self, step: Step) -> bool:
        self.detector, jump = self.detector.see(step.glance.signatures, self.k)
        if jump is not None:
            step.signals.update(shift=jump.distance, shift_threshold=jump.threshold)
        return jump is not None and jump.is_shift
