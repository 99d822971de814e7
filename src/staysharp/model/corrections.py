"""A correction: a scale and a shift for each channel at some points of a network, as one flat vector.

The points are the BatchNorm layers or, in a network without any, the plain convolutions and linear layers before
the head. The vector holds every scale, then every shift, then a few of the network's own weights: those of its
other normalization layers, and its first filters.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from staysharp.model.norms import Moments, affine_map, has_stored_statistics, install
from staysharp.model.weights import Weights

AtPoints = Callable[[int, Tensor], Tensor]
"""Takes the place of the correction: from a point's number and its values, channels second, to its output."""
_PLAIN = (nn.Linear.forward, nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)


def affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x·scale + shift along the second axis. BatchNorm's kernel does it in one pass, in the precision of `scale`."""
    zeros = torch.zeros_like(scale)
    return torch.native_batch_norm(x, scale, shift, zeros, zeros, False, 0.0, 1.0)[0]


class Corrections:
    """Maps a correction to a private copy of a model, as `Weights` does a vector of weights.

    In that copy each BatchNorm layer is left with neutral statistics, and computes x·weight + bias.
    """

    def __init__(self, model: nn.Module, like: Tensor) -> None:
        layers: dict[str, Any] = dict(model.named_modules())
        norms = [path for path, layer in layers.items() if has_stored_statistics(layer)]
        weighted = [
            path
            for path, layer in layers.items()
            if type(layer).forward in _PLAIN and layer._parameters.get("weight") is not None
        ]
        self.named: dict[str, float] = {} if norms else getattr(model, "correction_points", {})
        """Points that the model names itself, with their strengths. Those are only aligned, and take no steps."""
        self.paths, self.batch_norms = norms or list(self.named) or weighted[:-1] or weighted, bool(norms)
        self.own = Weights(model, "first filters and other norms", like)
        pieces = [_at_source(layers[path]) for path in self.paths]
        scale, shift, *stored = (torch.cat([like, *(piece[n] for piece in pieces)]) for n in range(4))
        self.stored = Moments(*stored)
        """What the BatchNorm layers were trained with, or else zeros."""
        self.widths = [len(piece[0]) for piece in pieces]
        self.spans = [slice(*ends) for ends in pairwise(accumulate(self.widths, initial=0))]
        self.source = torch.cat([scale, shift, self.own.source])
        self.sizes = [*self.widths, *self.widths, *self.own.sizes]
        self.at_points: AtPoints | None = None
        self.rebind(model)

    @property
    def filters(self) -> dict[int, nn.Conv2d]:
        return self.own.filters

    def split(self, vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scales, the shifts and the network's own weights."""
        channels = sum(self.widths)
        return vector[..., :channels], vector[..., channels : 2 * channels], vector[..., 2 * channels :]

    def by_point(self, scales: Tensor, shifts: Tensor) -> list[tuple[Tensor, Tensor]]:
        return (
            list(zip(scales.split(self.widths), shifts.split(self.widths), strict=True))
            if self.widths
            else []
        )

    def by_channel(self, values: Sequence[float]) -> Tensor:
        """Each point's value, once for each of its channels."""
        return torch.tensor(values).repeat_interleave(torch.tensor(self.widths)).to(self.source)

    def only_at(self, vector: Tensor, points: Sequence[float]) -> Tensor:
        """The frozen model's correction, with the scales and shifts of `vector` at the points that are not 0."""
        chosen = self.by_channel(points) != 0
        return vector.where(torch.cat([chosen, chosen, chosen.new_zeros(len(self.own.source))]), self.source)

    def rebind(self, model: nn.Module) -> None:
        """Make `use` act on this copy of the model."""
        self.own.rebind(model)
        self._layers: list[Any] = [model.get_submodule(path) for path in self.paths]
        for index, layer in enumerate(self._layers):
            if self.batch_norms:
                layer.running_mean = torch.zeros_like(layer.running_mean)
                layer.running_var = torch.full_like(layer.running_var, 1 - getattr(layer, "eps", 1e-5))
            else:
                layer.register_forward_hook(partial(self._after, index))
        self._installed: Tensor | None = None
        self.use(self.source)

    def use(self, vector: Tensor) -> None:
        if vector is self._installed and not vector.requires_grad:
            return
        self._installed = None
        scales, shifts, own = self.split(vector)
        self.own.use(own)
        self._maps = self.by_point(scales.detach(), shifts.detach())
        if self.batch_norms:
            for layer, (scale, shift) in zip(self._layers, self._maps, strict=True):
                install(layer, "weight", scale)
                install(layer, "bias", shift)
        self._installed = vector

    @contextmanager
    def by_row(self, vectors: Tensor, counts: Sequence[int]) -> Iterator[AtPoints]:
        """For a pass in which each of `vectors` corrects the next `counts` rows."""
        scales, shifts, own = self.split(vectors)
        owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(vectors.device)

        def at_points(index: int, x: Tensor) -> Tensor:
            rows = x.unflatten(0, (len(owners), -1))
            shape = (len(owners), 1, -1, *[1] * (x.ndim - 2))
            scale, shift = (
                each[:, self.spans[index]].to(x.dtype)[owners].view(shape) for each in (scales, shifts)
            )
            return torch.addcmul(shift, rows, scale).flatten(0, 1)

        def in_groups(
            forward: Callable[..., Tensor], weights: dict[str, Tensor], layer: Any, x: Tensor
        ) -> Tensor:
            outputs = []
            for group, rows in enumerate(x.split([count * len(x) // len(owners) for count in counts])):
                for name, values in weights.items():
                    install(layer, name, values[group])
                outputs.append(forward(rows))
            return torch.cat(outputs)

        with ExitStack() as undo:
            for layer, weights in self.own.by_layer(own).items():
                undo.callback(setattr, layer, "forward", layer.forward)
                layer.forward = partial(in_groups, layer.forward, weights, layer)
            undo.callback(setattr, self, "_installed", None)
            yield at_points

    def write(self, vector: Tensor, model: nn.Module) -> None:
        """Fold `vector` into the weights and biases of another copy of the model. A layer without them gets them."""
        if vector.equal(self.source):
            return
        scales, shifts, own = self.split(vector)
        self.own.write(own, model)
        for path, span in zip(self.paths, self.spans, strict=True):
            layer: Any = model.get_submodule(path)
            scale, shift = scales[span], shifts[span]
            if self.batch_norms:
                like, (mean, variance) = layer.running_mean, (each[span] for each in self.stored)
                weight, bias = scale * (variance + getattr(layer, "eps", 1e-5)).sqrt(), shift + mean * scale
            else:
                like, weight = layer.weight, layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1))
                bias = shift if layer.bias is None else shift + layer.bias * scale
            install(layer, "weight", nn.Parameter(weight.to(like), requires_grad=False))
            install(layer, "bias", nn.Parameter(bias.to(like, copy=True), requires_grad=False))

    def _after(self, index: int, layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor | None:
        if self.at_points is None and self._installed is self.source:
            return None
        x = output.reshape(-1, output.shape[-1]) if isinstance(layer, nn.Linear) else output
        y = affine(x, *self._maps[index]) if self.at_points is None else self.at_points(index, x)
        return y.view_as(output)


def _at_source(layer: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A point's scale and shift in the frozen model, and its stored mean and variance."""
    if not has_stored_statistics(layer):
        zeros = layer.weight.new_zeros(len(layer.weight))
        return zeros + 1, zeros, zeros, zeros
    mean, variance = layer.running_mean.flatten(), layer.running_var.flatten()
    weight, bias = (getattr(layer, name, None) for name in ("weight", "bias"))
    return *affine_map(mean, variance, weight, bias, getattr(layer, "eps", 1e-5)), mean, variance
