"""What `Adapter.health` returns. See `docs/health.md`."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

AlertKind = Literal["shifted", "not_helping", "class_rate", "collapsed", "covered", "stuck"]


class Estimate(float):
    """A number, with the 90% interval from `low` to `high`."""

    low: float
    high: float

    def __new__(cls, value: float, low: float, high: float) -> Self:
        estimate = super().__new__(cls, value)
        estimate.low, estimate.high = float(low), float(high)
        return estimate

    @property
    def value(self) -> float:
        return float(self)

    def as_dict(self) -> dict[str, float]:
        return {"value": self.value, "low": self.low, "high": self.high}

    def __reduce__(self) -> tuple[Any, ...]:
        return Estimate, (self.value, self.low, self.high)

    def __repr__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True)
class Alert:
    kind: AlertKind
    message: str
    next_step: str
    class_index: int | None = None
    """The class that it is about, which `message` calls "class N"."""

    def __str__(self) -> str:
        return f"{self.message} {self.next_step}"


@dataclass(frozen=True)
class Health:
    """How the last `images` have gone. Shares run from 0 to 1, and a figure without evidence is `None`."""

    images: int = 0
    """At most 1,024, without blank and repeated frames."""
    accuracy: Estimate | None = None
    frozen_accuracy: Estimate | None = None
    gain: Estimate | None = None
    """The first less the second."""
    adapted: float = 0.0
    """The share of the images that anything but the frozen model answered."""
    changed: float | None = None
    """The share whose answer differs from the frozen model's, going by a sample."""
    class_rates: tuple[float, ...] = ()
    """The share of each class among the answers."""
    labels: int = 0
    """How many labels the estimates rest on."""
    fallen_back: bool = False
    """Whether labels have shown that adapting loses, so that the frozen model answers."""
    alerts: tuple[Alert, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        """As JSON values."""
        estimates = {name: each.as_dict() for name, each in vars(self).items() if isinstance(each, Estimate)}
        lists = {"class_rates": list(self.class_rates), "alerts": [*map(asdict, self.alerts)]}
        return vars(self) | estimates | lists
