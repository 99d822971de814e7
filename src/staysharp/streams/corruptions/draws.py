"""Seeded random tensors, made on the device that uses them."""

import torch
from torch import Tensor


class Draws:
    """Draws from a CPU generator, or from one on `device` that it seeds, so no noise crosses the bus."""

    def __init__(self, generator: torch.Generator, device: torch.device) -> None:
        if device.type != "cpu":
            seed = int(torch.randint(2**62, (), generator=generator))
            generator = torch.Generator(device).manual_seed(seed)
        self._generator = generator
        self._device = device

    def normal(self, mean: float, deviation: float, *shape: int) -> Tensor:
        return self._empty(shape, torch.float32).normal_(mean, deviation, generator=self._generator)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self._empty(shape, torch.float32).uniform_(low, high, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Integers from `low` to `high - 1`."""
        return self._empty(shape, torch.int64).random_(low, high, generator=self._generator)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)
