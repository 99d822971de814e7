"""Finding normalization layers, and choosing the statistics that BatchNorm layers use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_NORMS = (_BatchNorm, _InstanceNorm, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class Moments(NamedTuple):
    """Mean and variance of every channel of every BatchNorm layer, end to end in the model's order."""

    mean: Tensor
    variance: Tensor

    def pooled(self, other: Moments, share: float | Tensor) -> Moments:
        """The moments of a mixture that takes `share` of its images from `other`."""
        spread = share * (1 - share) * (other.mean - self.mean).square()
        return Moments(self.mean.lerp(other.mean, share), self.variance.lerp(other.variance, share) + spread)


def has_stored_statistics(module: nn.Module) -> bool:
    """True for BatchNorm of any kind, including the frozen ones that subclass nothing."""
    stored = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    return all(isinstance(tensor, Tensor) for tensor in stored) and not isinstance(module, _InstanceNorm)


def affine_names(module: nn.Module) -> list[str]:
    """The names of the module's own scale and shift, or nothing if it is not a normalization layer."""
    if has_stored_statistics(module):
        return [name for name in ("weight", "bias") if isinstance(getattr(module, name, None), Tensor)]
    own = dict(module.named_parameters(recurse=False))
    home_made = "norm" in type(module).__name__.lower() and all(p.squeeze().ndim <= 1 for p in own.values())
    return list(own) if isinstance(module, _NORMS) or home_made else []


@dataclass
class Normalizing:
    """What the BatchNorm layers do in one forward pass, and what they saw."""

    means: Sequence[Tensor]
    variances: Sequence[Tensor]
    batch_shares: Sequence[float]
    """Per layer: 0 uses the moments above, 1 the batch's, and anything between blends them."""
    used: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    absorbed: Callable[[int, Tensor], bool] = lambda _index, _x: False
    """Whether the convolution before a layer has already done its work."""
    instead: Callable[[int, Tensor], Tensor] | None = None
    """What takes the place of every layer's own arithmetic."""


class BatchNorms:
    """Takes over the BatchNorm layers of a private model. The layers keep their names and extra steps."""

    def __init__(self, model: nn.Module) -> None:
        named = {name: layer for name, layer in model.named_modules() if has_stored_statistics(layer)}
        self.names = list(named)
        self.layers: list[Any] = list(named.values())
        self.sizes = [layer.running_mean.numel() for layer in self.layers]
        empty = next(model.parameters(), torch.empty(0)).new_empty(0)
        self.stored = Moments(
            torch.cat([empty, *(layer.running_mean.flatten() for layer in self.layers)]),
            torch.cat([empty, *(layer.running_var.flatten() for layer in self.layers)]),
        )
        self.current = self.normalizing(self.stored, 0.0)
        self.foldable: set[int] = set()
        self._only_normalizes: dict[int, bool] = {}
        for index, layer in enumerate(self.layers):
            if type(layer) in _PLAIN:
                layer.forward = partial(self._plain, index)
            elif isinstance(layer, _BatchNorm):
                vars(layer)["forward"] = partial(self._subclass, index, layer.forward)
            else:
                layer.forward = partial(self._frozen, index, layer.forward)
            if isinstance(layer, _BatchNorm):
                self.foldable.add(index)

    def normalizing(self, moments: Moments, batch_share: float | Sequence[float]) -> Normalizing:
        shares = batch_share if isinstance(batch_share, Sequence) else [batch_share] * len(self.layers)
        if not self.layers:
            return Normalizing((), (), ())
        return Normalizing(moments.mean.split(self.sizes), moments.variance.split(self.sizes), shares)

    def used(self, given: Moments) -> Moments:
        """The moments that the last pass normalized with."""
        now = self.current
        if not now.used:
            return given
        pairs = [now.used.get(i, pair) for i, pair in enumerate(zip(now.means, now.variances, strict=True))]
        with torch.no_grad():
            return Moments(*map(torch.cat, zip(*pairs, strict=True)))

    def epsilon(self, index: int) -> float:
        return getattr(self.layers[index], "eps", 1e-5)

    def _normalize(self, index: int, x: Tensor) -> Tensor:
        now, layer, eps = self.current, self.layers[index], self.epsilon(index)
        if now.instead is not None:
            return now.instead(index, x)
        if now.absorbed(index, x):
            return x
        weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
        mean, variance, share = now.means[index], now.variances[index], now.batch_shares[index]
        if share == 0 or x.numel() == len(mean):  # one value per channel has no spread
            return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]
        if share == 1:
            y, mean, variance = batch_normalized(x, weight, bias, eps, with_graph=False)
            now.used[index] = mean, variance
            return y
        axes, shape = [0, *range(2, x.ndim)], (-1, *[1] * (x.ndim - 2))
        wide = x.to(mean.dtype)
        batch_mean = wide.mean(axes)
        batch_variance = (wide - batch_mean.view(shape)).square().mean(axes)
        mean, variance = now.used[index] = mean.lerp(batch_mean, share), variance.lerp(batch_variance, share)
        scale, shift = affine_map(mean, variance, weight, bias, eps)
        return torch.addcmul(shift.view(shape), wide, scale.view(shape)).to(x.dtype)

    def _plain(self, index: int, input: Tensor) -> Tensor:
        return self._normalize(index, input)

    def _subclass(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _Redirect(partial(self._normalize, index)):
            return forward(*args, **kwargs)

    def _frozen(self, index: int, forward: Callable[..., Any], x: Tensor) -> Any:
        """Normalize here, then run the layer with neutral values for whatever else it does, if it does anything."""
        layer, y = self.layers[index], self._normalize(index, x)
        if self._only_normalizes.get(index):
            return y
        neutral = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1 - self.epsilon(index)}
        kept = {name: getattr(layer, name) for name in neutral if getattr(layer, name, None) is not None}
        try:
            for name, tensor in kept.items():
                install(layer, name, torch.full_like(tensor, neutral[name]))
            before = None if index in self._only_normalizes else y.clone()
            output = forward(y)
            if before is not None and before.min() < 0:  # or else a ReLU would not show
                same = isinstance(output, Tensor) and output.shape == y.shape
                self._only_normalizes[index] = (
                    same
                    and "Frozen" in type(layer).__name__
                    and not any(layer.children())
                    and output.allclose(before, 1e-3)
                )
            return output
        finally:
            for name, tensor in kept.items():
                install(layer, name, tensor)


def batch_normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, with_graph: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """BatchNorm with the batch's own statistics; and that mean and variance, `with_graph` if a loss needs them."""
    y, mean, inverse_deviation = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
    variance = inverse_deviation.pow(-2).sub_(eps).clamp_(min=0)
    if with_graph and x.requires_grad:
        mean, variance = _MomentsOf.apply(x, mean, variance)
    return y, mean, variance


def affine_map(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """BatchNorm with fixed statistics as `x * scale + shift`."""
    scale = (variance + eps).rsqrt() if weight is None else weight * (variance + eps).rsqrt()
    return scale, -mean * scale if bias is None else bias - mean * scale


def install(module: Any, name: str, tensor: Tensor) -> None:
    """Put any tensor, even one with a graph, in the place of a parameter or buffer."""
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


class _MomentsOf(torch.autograd.Function):
    """Gives the mean and variance that BatchNorm has already computed their gradient with respect to `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, mean)
        return mean.clone(), variance.clone()

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_variance: Tensor) -> tuple[Tensor, None, None]:
        x, mean = ctx.saved_tensors
        count, shape = x.numel() / len(mean), (-1, *[1] * (x.ndim - 2))
        slope = 2 * of_variance / count
        return torch.addcmul((of_mean / count - slope * mean).view(shape), x, slope.view(shape)), None, None


class _Redirect(TorchFunctionMode):
    """Sends a subclass's call of `batch_norm` to `normalize`."""

    def __init__(self, normalize: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.normalize = normalize

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.normalize(args[0]) if func is functional.batch_norm else func(*args, **(kwargs or {}))
