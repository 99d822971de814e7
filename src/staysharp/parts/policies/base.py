"""What every reset policy has: a trigger and a restore rule."""

from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from staysharp.errors import OptionError
from staysharp.parts.base import Part, require_number
from staysharp.parts.step import Step


@dataclass(eq=False)
class Policy(Part):
    """A trigger and a restore rule. Override `before` to watch the input, or `after` to watch the learning.

    Args:
        restore: "source" for a full reset, or the share of the way back to the source, from 0 to 1.
    """

    restore: str | float = field(default="source", kw_only=True)
    rules: ClassVar[tuple[str, ...]] = ("source",)
    needs_classes: ClassVar[bool] = False
    """Whether it works only where each image has one class."""

    def __post_init__(self) -> None:
        if not isinstance(self.restore, str):
            require_number("restore", self.restore, 0, 1)
        elif self.restore not in self.rules:
            raise OptionError(f"restore must be {', '.join(self.rules)} or a number, not {self.restore!r}.")

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def before(self, step: Step) -> bool:
        """Whether to reset before this batch is predicted."""
        return False

    def after(self, step: Step) -> bool:
        """Whether to reset now that this batch has been learned from."""
        return False

    def source_share(self, step: Step) -> float | Tensor:
        """λ in θ ← λθ₀ + (1 − λ)θ, for all weights or for each."""
        return 1.0 if isinstance(self.restore, str) else self.restore

    def restarted(self, step: Step) -> None:
        """Called once the reset is done."""
