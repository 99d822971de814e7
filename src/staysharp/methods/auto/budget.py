"""The budget, as a setting."""

from dataclasses import dataclass

from staysharp.parts.base import Part, require_number


@dataclass(eq=False)
class Budget(Part):
    """See `domains.budget.left`."""

    rate: float

    def __post_init__(self) -> None:
        require_number("budget", self.rate)
