"""Keeping less for the backward pass when only normalization layers learn.

Autograd keeps the input of every convolution and pooling layer and the output of every ReLU. With frozen
convolutions only the shape of the first and the sign of the second matter. Small tensors are left alone,
since packing them costs more time than their memory is worth.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

from staysharp.process import make_room

LARGE = 2**20
"""Tensors of more elements than this are packed."""

Packed = Tensor | Callable[[], Tensor]
_SHAPE_ONLY = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MaxPool2d, nn.AvgPool2d)


def forget_inputs(modules: Iterable[nn.Module], chunk: int) -> None:
    """Make the convolutions, which must be frozen, and the pooling layers among `modules` keep only a shape.

    In passes without a graph they make room on the heap, unless the input is within a `chunk` of elements.
    """
    for module in modules:
        if type(module) in _SHAPE_ONLY:
            module.forward = partial(_keeping_shapes, chunk, module.forward)


def packing(*, lossy: bool) -> saved_tensors_hooks:
    """A context that keeps large ReLU outputs as bits and, if `lossy`, other activations in bfloat16."""

    def pack(tensor: Tensor) -> Packed:
        node: Any = tensor.grad_fn
        if node is None or tensor.numel() <= LARGE:
            return tensor.detach()
        _announce(tensor)
        # A ReLU saves its output before any later layer can, and is the only one that needs just its sign.
        if node.name() == "ReluBackward0" and "packed" not in node.metadata:
            node.metadata["packed"] = True
            return _signs(tensor.detach())
        if lossy and tensor.dtype == torch.float32:
            return tensor.detach().bfloat16().float
        return tensor.detach()

    return saved_tensors_hooks(pack, _unpack)


def _unpack(packed: Packed) -> Tensor:
    tensor = packed if isinstance(packed, Tensor) else packed()
    _announce(tensor)
    return tensor


def _announce(tensor: Tensor) -> None:
    if tensor.is_cpu:
        make_room(tensor.nbytes)


def _keeping_shapes(chunk: int, forward: Callable[..., Any], input: Tensor) -> Any:
    if not input.requires_grad and input.numel() > chunk:
        _announce(input)
    if not input.requires_grad or input.numel() <= LARGE:
        return forward(input)
    with saved_tensors_hooks(partial(_shape, input.shape[-2:].numel()), _unpack):
        return forward(input)


def _shape(places: int, tensor: Tensor) -> Packed:
    if tensor.dtype == torch.int64 and places <= 2**15:  # where in its plane each maximum lay
        return tensor.short().long
    if not tensor.requires_grad:
        return tensor
    return partial(
        torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def _signs(tensor: Tensor) -> Packed:
    if tensor.numel() % 8:
        return partial(tensor.bool().to, tensor.dtype)
    signs = tensor.bool()  # dense, in the tensor's own memory order
    shape, stride, dtype = signs.shape, signs.stride(), tensor.dtype
    # The product gathers the low bits of eight bytes into the top byte.
    words = signs.as_strided((signs.numel(),), (1,)).view(torch.int64)
    bits = words.mul_(0x0102040810204080).bitwise_right_shift_(56).to(torch.uint8)
    return lambda: functional.embedding(bits.int(), _bit_table(dtype, bits.device)).as_strided(shape, stride)


@cache
def _bit_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(256)[:, None] >> torch.arange(8) & 1).to(device, dtype)
