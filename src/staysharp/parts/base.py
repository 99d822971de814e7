"""What all parts share: settings, declared state, and the hooks that a step calls."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

from staysharp.errors import OptionError

if TYPE_CHECKING:
    from torch import Tensor

    from staysharp.model.network import Network
    from staysharp.parts.source import SourceData
    from staysharp.parts.step import Step

OnReset = Literal["clear", "keep", "restore"]


def state(initial: Any = None, *, on_reset: OnReset = "clear") -> Any:
    """Declare a field of a part as state. Reset, rollback, saving and device moves follow from this.

    State is made of tensors, arrays, numbers, text, `None`, lists, tuples and dicts. Replace a tensor; never change
    it in place, because snapshots share it.

    Args:
        initial: Its first value.
        on_reset: What an automatic reset does: "clear" returns to the first value, "keep" does nothing, and
            "restore" treats it as network weights, which follow the policy's restore rule.
    """
    return field(
        init=False,
        repr=False,
        default_factory=lambda: copy.deepcopy(initial),
        metadata={"on_reset": on_reset},
    )


@dataclass(eq=False)
class Part:
    """A piece of a method. Ordinary fields are its settings; fields made by `state` are its memory."""

    def start(self, network: Network) -> None:
        """Called once, to check the model and to set first values that depend on it."""

    def prepare(self, source: SourceData) -> None:
        """Called once after `start`, to learn from source data."""

    def pull(self, step: Step) -> Tensor | None:
        """The gradient of this part's penalty on the weights, if it has one."""
        return None

    def updated(self, step: Step) -> None:
        """Called after each optimizer step."""

    def finish(self, step: Step) -> None:
        """Called at the end of each batch, before the policy looks back on it."""

    def restored(self, step: Step, share: float) -> None:
        """Called after an automatic reset has moved the weights this share of the way back, on average."""

    def trained(self) -> int:
        """How many numbers of this part's state the optimizer moves."""
        return 0

    def settings(self) -> dict[str, Any]:
        return {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.init}

    def declared(self) -> dict[str, OnReset]:
        return {spec.name: spec.metadata["on_reset"] for spec in fields(self) if "on_reset" in spec.metadata}

    def inner(self, path: str = "") -> Iterator[tuple[str, Part]]:
        """Every part that this one is made of, at any depth, with its path."""
        for name, value in self.settings().items():
            listed = isinstance(value, list | tuple)
            for key, item in [(f"{name}.{i}", v) for i, v in enumerate(value)] if listed else [(name, value)]:
                if isinstance(item, Part):
                    yield path + key, item
                    yield from item.inner(f"{path}{key}.")


def require_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, whole: bool = False
) -> None:
    kind = int if whole else int | float
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise OptionError(f"{name} must be a {'whole ' if whole else ''}number {span}, not {value!r}.")


def by_classes(classes: int, published: Mapping[int, float]) -> float:
    """Interpolate, log against log, between values published for some class counts; level beyond them."""
    points = sorted(published.items())
    for (fewer, low), (more, high) in pairwise(points):
        if fewer <= classes < more:
            return low * (high / low) ** (math.log(classes / fewer) / math.log(more / fewer))
    return points[0][1] if classes < points[0][0] else points[-1][1]
