"""Logits in and out of whatever structure a model returns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from staysharp.errors import ModelError


def logits_of(output: Any) -> Tensor:
    """The tensor itself, the first item of a tuple, or `logits` of a dict or an object."""
    if isinstance(output, Mapping):
        logits = output.get("logits")
    elif isinstance(output, tuple | list):
        logits = output[0] if output else None
    else:
        logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ModelError(
            f"The model returned a {type(output).__name__} without logits. It must classify: return a "
            "tensor, a tuple that starts with one, or a dict with 'logits'. Detection is not supported."
        )
    return logits


def require_class_scores(logits: Tensor, images: int) -> None:
    if logits.ndim != 2 or len(logits) != images or not logits.is_floating_point():
        raise ModelError(
            f"The model returned {logits.dtype} of shape {tuple(logits.shape)} for {images} images, not "
            "batch × classes scores. Segmentation, detection and regression are not supported."
        )
    if logits.shape[1] < 2:
        raise ModelError(
            "The model returns one logit per image. For two classes, wrap it to return "
            "torch.cat([torch.zeros_like(logit), logit], dim=1)."
        )


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Rebuild `first` with `function` applied to each tensor and its counterparts in `others`."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, tuple | list):
        items = [map_tensors(function, *group) for group in zip(first, *others, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    if isinstance(first, dict):
        twin = copy.copy(first)
        for key, value in first.items():
            twin[key] = map_tensors(function, value, *(other[key] for other in others))
        return twin
    if not isinstance(first, type) and (is_dataclass(first) or hasattr(first, "logits")):
        twin = copy.copy(first)
        vars(twin).update(map_tensors(function, vars(first), *map(vars, others)))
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

    def take(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (size,):
            return tensor
        return tensor[rows.to(tensor.device) if isinstance(rows, Tensor) else rows]

    return map_tensors(take, structure)


def join_rows(structures: Sequence[Any], groups: Sequence[Sequence[int]]) -> Any:
    """Undo `take_rows`, for groups that cover a batch and tensors that all have a row for each image."""
    order = torch.tensor([row for rows in groups for row in rows]).argsort()
    return map_tensors(lambda *tensors: torch.cat(tensors)[order.to(tensors[0].device)], *structures)
