"""The domain bank as a reset policy."""

from dataclasses import dataclass

from staysharp.domains.bank import Bank
from staysharp.parts.base import require_number, state
from staysharp.parts.policies import Policy
from staysharp.parts.step import Step


@dataclass(eq=False)
class Domains(Policy):
    """At a shift, return to a known domain, or begin a new one part of the way back to the source.

    Args:
        capacity: How many domains to remember. The one that was left longest ago goes first.
        lanes: How many may be interleaved.
    """

    capacity: int
    lanes: int
    bank: Bank = state(Bank(), on_reset="keep")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("domains", self.capacity, whole=True)
        require_number("lanes", self.lanes, 1, whole=True)

    def routes(self, step: Step) -> list[int] | None:
        """Each row's place among the domains that play, or `None` if they are several and cannot serve this batch."""
        mixture = self.bank.mixture
        if mixture is None:
            return [0] * len(step.images)
        if not step.network.corrects_by_row(step.inputs):
            return None
        return step.once("routes", lambda: mixture.route(step.glance.signatures))

    def before(self, step: Step) -> bool:
        if not step.samples:
            return False
        lanes = self.lanes if step.network.corrects_by_row(step.inputs) else 1
        self.bank, jump = self.bank.see(step.glance.signatures[step.samples], self.capacity, lanes)
        if jump is None:
            return False
        step.signals.update(shift=jump.distance, shift_threshold=jump.threshold)
        return step.once("domain changed", lambda: jump.is_shift)

    def source_share(self, step: Step) -> float:
        return self.bank.playing[0].novelty
