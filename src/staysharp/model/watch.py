"""Noticing that the caller has changed the weights that an adapter shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from staysharp.errors import ModelError

CHANGED = (
    "The model's weights have changed since adapt(model), as by training or load_state_dict, and "
    "this adapter shares most of them. Make a new adapter."
)


class Watch:
    """Reads PyTorch's count of each parameter's in-place changes, and a few values, since `.data` evades the count."""

    def __init__(self, model: nn.Module | None = None) -> None:
        homes: list[Any] = [
            (module._parameters, name, tensor)
            for module in (() if model is None else model.modules())
            for name, tensor in module._parameters.items()
            if tensor is not None and tensor.numel() and not tensor.is_inference()  # those are copied
        ]
        self._dicts, self._names, self._parameters = ([home[n] for home in homes] for n in range(3))
        self._tensors = [tensor.detach() for tensor in self._parameters]
        self._corners = [torch.atleast_1d(t[(0,) * (t.ndim - 1)])[:4] for t in self._tensors]
        self._versions = [tensor._version for tensor in self._tensors]
        if homes:
            self._sample, self._sums = _joined(self._corners), self._summed()

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Refuse before the block if that takes no wait. A GPU's values are read after it, when they have arrived."""
        if not self._tensors:
            yield
            return
        differs = (_joined(self._corners) != self._sample).any()
        if self._changed() or (not differs.is_cuda and differs):
            raise ModelError(CHANGED)
        if not differs.is_cuda:
            yield
            return
        answer, arrived = (
            differs.to("cpu", non_blocking=True),
            torch.cuda.current_stream(differs.device).record_event(),
        )
        yield
        arrived.synchronize()
        if answer:
            raise ModelError(CHANGED)

    def check(self) -> None:
        with self.checking():
            pass

    def _changed(self) -> bool:
        # Every call pays for these loops, so they run in C.
        if not all(
            map(is_, map(dict.get, self._dicts, self._names, strict=True), self._parameters, strict=True)
        ):
            return True
        versions = list(map(attrgetter("_version"), self._tensors))
        if versions != self._versions and not torch.equal(self._summed(), self._sums):
            return True
        self._versions = versions  # the same values may be written again, as by a clamp in `forward`
        return False

    def _summed(self) -> Tensor:
        """Sums that no order of addition can change: of the bits, in each of the first dimension's rows."""
        rows = (torch.atleast_2d(tensor.float()).flatten(1).view(torch.int32) for tensor in self._tensors)
        return torch.cat([bits.sum(1) for bits in rows])

    def __reduce__(self) -> tuple[type[Watch], tuple[()]]:
        return Watch, ()  # a copy of an adapter has weights of its own


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors).nan_to_num()
