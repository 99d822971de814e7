"""The trainable weights of a network as one flat vector.

A student, a teacher, the source and the model of a while ago are then four vectors for one network.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from staysharp.errors import look_up
from staysharp.model.filters import first_filters
from staysharp.model.norms import affine_names, has_stored_statistics, install
from staysharp.model.top import named_top, top

Place = tuple[str, str]
"""The path of a module, and the name of a tensor in it."""

LOWER_NORMS = ("lower norms", "lower norms by name")
"""A state file from before version 4 holds the second set, and goes on training it."""


def _norms(model: nn.Module) -> list[Place]:
    return [(path, name) for path, module in model.named_modules() for name in affine_names(module)]


def _norms_below(find_top: Callable[[nn.Module], set[nn.Module]], model: nn.Module) -> list[Place]:
    norms, frozen = _norms(model), find_top(model)
    return [place for place in norms if model.get_submodule(place[0]) not in frozen] or norms


def _norms_and_first_filters(model: nn.Module) -> list[Place]:
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    norms = _norms(model)
    filters = [(path, "weight") for path in first_filters(model)] if norms else []
    return sorted(norms + filters, key=lambda place: order[place[0]])


def _first_filters_and_other_norms(model: nn.Module) -> list[Place]:
    """What a correction holds beside its scales and shifts, which stand for the BatchNorm layers."""
    places = _norms_and_first_filters(model)
    return [place for place in places if not has_stored_statistics(model.get_submodule(place[0]))]


def _everything(model: nn.Module) -> list[Place]:
    places = []
    for path, module in model.named_modules():
        own = [name for name, tensor in module.named_parameters(recurse=False) if tensor.is_floating_point()]
        places += [(path, name) for name in dict.fromkeys([*own, *affine_names(module)])]
    return places


TRAINS: dict[str, Callable[[nn.Module], list[Place]]] = {
    "nothing": lambda _model: [],
    "norms": _norms,
    "lower norms": partial(_norms_below, top),
    "lower norms by name": partial(_norms_below, named_top),
    "norms and first filters": _norms_and_first_filters,
    "first filters and other norms": _first_filters_and_other_norms,
    "everything": _everything,
}


class Weights:
    """Maps a flat vector to the tensors of a model that a method trains, from input to output."""

    def __init__(self, model: nn.Module, trains: str, like: Tensor) -> None:
        tied: dict[int, list[Place]] = {}
        for path, name in look_up("set of weights", trains, TRAINS)(model):
            tied.setdefault(id(getattr(model.get_submodule(path), name)), []).append((path, name))
        self._places = list(tied.values())
        self.rebind(model)
        tensors = [getattr(*group[0]) for group in self._homes]
        self.shapes = [tensor.shape for tensor in tensors]
        self.sizes = [tensor.numel() for tensor in tensors]
        self.source = torch.cat([like.new_empty(0), *(tensor.flatten() for tensor in tensors)])

    @cached_property
    def in_filters(self) -> Tensor:
        """Which numbers of the vector belong to `filters`."""
        mask = torch.zeros_like(self.source, dtype=torch.bool)
        for index in self.filters:
            mask.split(self.sizes)[index].fill_(True)
        return mask

    def rebind(self, model: nn.Module) -> None:
        """Make `use` act on this copy of the model."""
        self._homes = [[(model.get_submodule(path), name) for path, name in group] for group in self._places]
        self.filters = {
            index: module
            for index, ((module, name), *_) in enumerate(self._homes)
            if isinstance(module, nn.Conv2d) and name == "weight"
        }
        """The convolutions whose weight is trained, by its place among the tensors."""
        self._installed: Tensor | None = None

    def use(self, vector: Tensor) -> None:
        """Make the model compute with `vector`; gradients flow back to it."""
        if vector is self._installed and not vector.requires_grad:
            return
        self.put(self._split(vector))
        self._installed = vector

    def put(self, tensors: Sequence[Tensor]) -> None:
        """Likewise with a tensor for each of `shapes`."""
        self._installed = None
        for homes, tensor in zip(self._homes, tensors, strict=True):
            for module, name in homes:
                install(module, name, tensor)

    def by_layer(self, vectors: Tensor) -> dict[nn.Module, dict[str, Tensor]]:
        """Each layer's tensors by name, with a row for each of `vectors`."""
        layers: dict[nn.Module, dict[str, Tensor]] = {}
        pieces = vectors.split(self.sizes, 1) if self.sizes else ()
        for homes, piece, shape in zip(self._homes, pieces, self.shapes, strict=True):
            for module, name in homes:
                layers.setdefault(module, {})[name] = piece.unflatten(1, shape)
        return layers

    def write(self, vector: Tensor, model: nn.Module) -> None:
        """Copy `vector` into another copy of the model."""
        for places, tensor in zip(self._places, self._split(vector), strict=True):
            getattr(model.get_submodule(places[0][0]), places[0][1]).copy_(tensor)

    def _split(self, vector: Tensor) -> list[Tensor]:
        pieces = zip(vector.split(self.sizes), self.shapes, strict=True) if self.sizes else ()
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in pieces]
