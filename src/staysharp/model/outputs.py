"""Logits in and out of whatever structure a model returns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from staysharp.errors import ModelError

KEYS = ("logits", "out", "logits_per_image")


class ByImage(list[Any]):
    """An output with an item for each image, whose tensors differ in length."""


def marked(output: Any) -> Any:
    """A list of detections as `ByImage`, and any other output as it is."""
    listed = type(output) is list and output and all(isinstance(x, Mapping) and "boxes" in x for x in output)
    return ByImage(output) if listed else output


def logits_of(output: Any) -> Tensor:
    """The tensor itself, the first item of a tuple, one of `KEYS` in a dict, or an object's `logits`."""
    if isinstance(output, Mapping):
        logits = next((output[key] for key in KEYS if key in output), None)
    elif isinstance(output, tuple | list):
        logits = output[0] if output else None
    else:
        logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ModelError(
            f"The model returned a {type(output).__name__} without logits. It must return a tensor, a tuple that "
            "starts with one, a dict with 'logits' or 'out', or a list of dicts with 'boxes'."
        )
    return logits


def map_tensors(function: Callable[..., Any], first: Any, *others: Any, leaf: Any = Tensor) -> Any:
    """Rebuild `first` with `function` applied to each tensor, or other `leaf`, and its counterparts in `others`."""
    if isinstance(first, leaf):
        return function(first, *others)
    if isinstance(first, tuple | list):
        items = [map_tensors(function, *group, leaf=leaf) for group in zip(first, *others, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if isinstance(first, dict):
        twin = copy.copy(first)
        for key, value in first.items():
            twin[key] = map_tensors(function, value, *(other[key] for other in others), leaf=leaf)
        return twin
    if not isinstance(first, type) and (is_dataclass(first) or hasattr(first, "logits")):
        twin = copy.copy(first)
        vars(twin).update(map_tensors(function, vars(first), *map(vars, others), leaf=leaf))
        return twin
    return first


def tensors_in(structure: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, structure)
    return found


def with_logits(output: Any, logits: Tensor) -> Any:
    old = logits_of(output)
    return map_tensors(lambda tensor: logits if tensor is old else tensor, output)


def take_rows(structure: Any, rows: Tensor | slice, size: int) -> Any:
    """Index every tensor that has one row for each of `size` images."""

    def take(part: Tensor | ByImage) -> Any:
        if isinstance(part, ByImage):
            return ByImage(part[row] for row in torch.arange(size)[rows].tolist())
        if part.shape[:1] != (size,):
            return part
        return part[rows.to(part.device) if isinstance(rows, Tensor) else rows]

    return map_tensors(take, structure, leaf=Tensor | ByImage)


def concatenated(structures: Sequence[Any]) -> Any:
    """The outputs for consecutive parts of a batch, as that for the whole."""

    def join(*parts: Any) -> Any:
        return ByImage(chain(*parts)) if isinstance(parts[0], ByImage) else torch.cat(parts)

    return map_tensors(join, *structures, leaf=Tensor | ByImage)


def join_rows(structures: Sequence[Any], groups: Sequence[Sequence[int]]) -> Any:
    """Undo `take_rows`, for groups that cover a batch and tensors that all have a row for each image."""
    order = torch.tensor([row for rows in groups for row in rows]).argsort()
    return take_rows(concatenated(structures), order, len(order))
