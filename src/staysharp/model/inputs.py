"""A batch with the model's further arguments, and which of those belong to single images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from staysharp.model.outputs import map_tensors
from staysharp.model.probe import alike

Column = Tensor | np.ndarray | list[Any]
"""An argument that can have an item for each image: a tensor, an array, or a list of numbers or text."""
PIXELS = "pixel_values"
"""What Hugging Face models call the images."""


@dataclass(frozen=True)
class Inputs:
    """A batch of images with the model's further arguments. Indexing cuts those that are per image."""

    images: Tensor
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    per_image: frozenset[str] = frozenset()
    """The places, as in `columns`, of the arguments that have an item for each image."""
    keyword: str | None = None
    """The name under which the model takes the images, unless they come first."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Tensor | slice) -> Inputs:
        def cut(place: str, column: Column) -> Column:
            return _rows_of(column, rows) if place in self.per_image else column

        return replace(self.mapped(cut), images=_rows_of(self.images, rows))

    def showing(self, images: Tensor) -> Inputs:
        """Other views of these images, with their arguments. Those are repeated or cut to fit another count."""
        same = self if len(images) == len(self) else self[torch.arange(len(images)) % len(self)]
        return replace(same, images=images)

    def to(self, device: torch.device | str, *, copy: bool = False) -> Inputs:
        images, args, kwargs = map_tensors(
            lambda tensor: tensor.detach().to(device, copy=copy), (self.images, self.args, dict(self.kwargs))
        )
        return replace(self, images=images, args=args, kwargs=kwargs)

    def columns(self) -> dict[str, Column]:
        """By place: the argument's position or name, and the column's number within it."""
        found: dict[str, Column] = {}
        self.mapped(found.setdefault)
        return found

    def mapped(self, function: Callable[[str, Any], Any]) -> Inputs:
        """With `function(place, column)` for each column among the arguments."""

        def within(name: object, value: Any) -> Any:
            listed = isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)
            if listed or (isinstance(value, np.ndarray) and value.ndim):
                return function(f"{name}.0", value)
            numbers = count()
            return map_tensors(lambda t: function(f"{name}.{next(numbers)}", t) if t.ndim else t, value)

        args = tuple(within(*pair) for pair in enumerate(self.args))
        return replace(self, args=args, kwargs={name: within(name, v) for name, v in self.kwargs.items()})

    def given_to(self, model: Callable[..., Any], images: Tensor) -> Any:
        """The model's output for `images` with these arguments."""
        if self.keyword is None:
            return model(images, *self.args, **self.kwargs)
        return model(*self.args, **{self.keyword: images}, **self.kwargs)


def _rows_of(column: Any, rows: Tensor | slice) -> Any:
    if isinstance(rows, slice):
        return column[rows]
    if isinstance(column, Tensor):
        return column[rows.to(column.device)]
    chosen = torch.arange(len(column))[rows.cpu()].tolist()
    return [column[row] for row in chosen] if isinstance(column, list) else column[chosen]


def image_keyword(kwargs: Mapping[str, Any], first_parameter: str) -> str | None:
    """Which keyword holds the images, for a model whose wrapper may hide its parameters' names."""
    floating = [name for name, v in kwargs.items() if isinstance(v, Tensor) and v.is_floating_point()]
    pictures = [name for name in floating if kwargs[name].ndim >= 4]
    if PIXELS in kwargs:
        return PIXELS
    if first_parameter in floating or len(pictures) != 1:
        return first_parameter if first_parameter in kwargs else None
    return pictures[0]


class Pairing:
    """Tells per-image arguments from shared ones whose length happens to be the batch's.

    An argument as long as the batch is per image, unless an earlier call showed otherwise, or the model gives
    its answers for a part of the batch only if that argument stays whole.
    """

    def __init__(self) -> None:
        self._tried: set[str] = set()
        self._shared: dict[str, int] = {}
        """The length of each argument that is known to be shared."""

    def __call__(self, inputs: Inputs, logits: Callable[[Inputs], Tensor]) -> Inputs:
        lengths = {place: len(column) for place, column in inputs.columns().items()}
        self._shared |= {place: length for place, length in lengths.items() if length != len(inputs)}
        fitting = frozenset(place for place, length in lengths.items() if self._shared.get(place) != length)
        inputs, untried = replace(inputs, per_image=fitting), sorted(fitting - self._tried)
        if untried and len(inputs):
            shared = _kept_whole(inputs, untried, logits)
            self._tried.update(set(untried) - shared)
            self._shared |= dict.fromkeys(shared, len(inputs))
            inputs = replace(inputs, per_image=fitting - shared)
        return inputs


def _kept_whole(inputs: Inputs, places: list[str], logits: Callable[[Inputs], Tensor]) -> set[str]:
    """The fewest `places`, up to three, to leave uncut so that parts of the batch get the whole's logits.

    If none do, as when a model mixes its images, the fewest with which they get logits of the right shape.
    """
    inputs = replace(inputs, images=inputs.images.nan_to_num(0, 0, 0).clamp(-255, 255))
    whole, fitting = logits(inputs), []
    parts = [(-1 - torch.arange(size)) % len(inputs) for size in (2, 3)]
    expected = [whole[rows] for rows in parts]
    for shared in (set(some) for size in range(4) for some in combinations(places, size)):
        trial = replace(inputs, per_image=inputs.per_image - shared)
        try:
            answers = [logits(trial[rows]) for rows in parts]
        except RuntimeError, ValueError, IndexError, AssertionError:
            continue
        if alike(expected, answers):
            return shared
        if [a.shape for a in answers] == [e.shape for e in expected]:
            fitting.append(shared)
    return fitting[0] if fitting else set()
