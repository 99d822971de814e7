"""Folding fixed BatchNorm statistics into the convolution before them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from staysharp.model.norms import BatchNorms, Moments, affine_map


class Folding:
    """Lets convolutions do the work of the BatchNorm layer that alone reads their output."""

    def __init__(self, norms: BatchNorms, convolutions: dict[int, Any]) -> None:
        self._norms = norms
        self._convolutions = convolutions
        self._folded: dict[int, tuple[Tensor, Tensor]] = {}
        self._folded_from: tuple[Tensor, ...] = ()
        self._waiting: dict[int, Tensor] = {}
        self._active = False
        self._strayed = False
        for index, convolution in convolutions.items():
            convolution.forward = partial(self._convolve, index, convolution.forward)

    def begin(self, weights: Tensor, moments: Moments, *, active: bool) -> None:
        """Start a pass. Weights and moments are never changed in place, so identity tells what is stale."""
        self._active, self._strayed = active, False
        self._waiting.clear()
        if active:
            self._norms.current.absorbed = self._absorbed
            if list(map(id, self._folded_from)) != [id(weights), *map(id, moments)]:
                self._folded.clear()
                self._folded_from = (weights, *moments)

    def held(self) -> bool:
        """Whether each folded output went to its own layer. If not, the pass is void and folding ends."""
        if self._strayed or self._waiting:
            self._convolutions.clear()
            return False
        return True

    def give_up(self) -> None:
        self._convolutions.clear()

    def _convolve(self, index: int, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if not self._active or index not in self._convolutions:
            return forward(input)
        if index not in self._folded:
            self._folded[index] = self._fold(index, input.device.type)
        self._strayed |= index in self._waiting
        output = self._waiting[index] = self._convolutions[index]._conv_forward(input, *self._folded[index])
        return output

    def _absorbed(self, index: int, x: Tensor) -> bool:
        if self._waiting.get(index) is not x:
            return False
        del self._waiting[index]
        return True

    def _fold(self, index: int, device: str) -> tuple[Tensor, Tensor]:
        convolution, layer, now = self._convolutions[index], self._norms.layers[index], self._norms.current
        mean = now.means[index] if convolution.bias is None else now.means[index] - convolution.bias
        scale, shift = affine_map(mean, now.variances[index], layer.weight, layer.bias, layer.eps)
        weight = convolution.weight * scale.view(-1, 1, 1, 1)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        return weight.to(dtype), shift.to(dtype)
