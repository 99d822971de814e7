"""How gradients move the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from staysharp.errors import OptionError
from staysharp.model.network import Network
from staysharp.model.outputs import map_tensors
from staysharp.model.top import is_transformer
from staysharp.parts.base import Part, require_number, state
from staysharp.parts.losses import entropy
from staysharp.parts.selection import mean_over, reliability_margin
from staysharp.parts.step import Step

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]


def adam(lr: float) -> MakeOptimizer:
    return partial(Adam, lr=lr)


def sgd(lr: float, *, nesterov: bool = False) -> MakeOptimizer:
    return partial(SGD, lr=lr, momentum=0.9, nesterov=nesterov)


def trial(make: MakeOptimizer) -> Optimizer:
    """An optimizer with nothing to train. A process's first takes a second or two to import much of PyTorch."""
    return make([nn.Parameter(torch.zeros(1))])


ADAM, PLAIN_SGD = adam(1e-3), sgd(2.5e-4)


@dataclass(eq=False)
class Update(Part):
    """One optimizer step.

    Args:
        small: The optimizer for tasks like CIFAR: sides of at most 64 pixels, and at most 200 classes.
        large: The optimizer for all others.
        lr: A learning rate in place of the optimizer's own.
    """

    small: MakeOptimizer = ADAM
    large: MakeOptimizer = PLAIN_SGD
    lr: float | None = None
    optimizers: dict[str, Any] = state({})

    def __post_init__(self) -> None:
        if self.lr is not None:
            require_number("lr", self.lr)

    def use(self, make: MakeOptimizer) -> None:
        """Take the caller's optimizer for every task."""
        if not callable(make) or not isinstance(trial(make), Optimizer):
            raise OptionError(
                "optimizer must be a function from parameters to an optimizer, such as "
                "functools.partial(torch.optim.SGD, lr=2.5e-4, momentum=0.9)."
            )
        self.small = self.large = make

    def maker(self, step: Step) -> MakeOptimizer:
        return self.small if step.small else self.large

    def gradients(self, step: Step, loss: Tensor) -> list[Tensor]:
        """The gradient for each of `step.trained`; that of the student's weights comes first."""
        leaves = [leaf for _, leaf in step.trained.values()]
        return list(torch.autograd.grad(loss, leaves, materialize_grads=True))

    def apply(self, step: Step, gradients: Sequence[Tensor], rate: float = 1.0) -> bool:
        """Move the trained tensors, unless a gradient is not finite."""
        if not all(step.holds(gradient.isfinite().all()) for gradient in gradients):
            return False
        for (key, (part, leaf)), gradient in zip(step.trained.items(), gradients, strict=True):
            moved, self.optimizers[key] = self.stepped(step, leaf, gradient, self.optimizers.get(key), rate)
            setattr(part, key.rpartition(".")[2], moved)
        return True

    def stepped(
        self, step: Step, value: Tensor, gradient: Tensor, memory: dict[str, Any] | None, rate: float
    ) -> tuple[Tensor, dict[str, Any]]:
        """A tensor and its optimizer's state after one step, at `rate` times the learning rate.

        The optimizer works on copies and lives for this call alone, so that a step can be rolled back.
        """
        parameter = nn.Parameter(value.detach().clone())
        parameter.grad = gradient
        optimizer = self.maker(step)([parameter])
        if memory is not None:
            optimizer.load_state_dict(map_tensors(torch.clone, memory))
        group = optimizer.param_groups[0]
        lr = group["lr"] if self.lr is None else self.lr
        group["lr"] = lr * rate
        optimizer.step()
        group["lr"] = lr
        return parameter.detach(), optimizer.state_dict()

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        return settings | {task: _Described(settings[task]) for task in ("small", "large")}


@dataclass
class _Described:
    """An optimizer's name and the options that decide its results."""

    make: MakeOptimizer

    def describe(self) -> dict[str, Any]:
        optimizer = trial(self.make)
        routes = ("foreach", "fused", "capturable", "differentiable")
        options = {key: value for key, value in optimizer.defaults.items() if key not in routes}
        return {"optimizer": type(optimizer).__name__, **options}


@dataclass(eq=False)
class BatchScaled(Update):
    """DeYO's: on large tasks the rate for B images is 1e-3·B/64 for a transformer, else 2.5e-4·min(1, B/32).

    Both are doubled for one image. The caller's own rate or optimizer is taken as it is.
    """

    _transformer = False

    def start(self, network: Network) -> None:
        self._transformer = is_transformer(network.model)

    def apply(self, step: Step, gradients: Sequence[Tensor], rate: float = 1.0) -> bool:
        if not step.small and self.lr is None and self.small is not self.large:
            size = len(step.images)
            rate *= (4 * size / 64 if self._transformer else min(1, size / 32)) * (2 if size == 1 else 1)
        return super().apply(step, gradients, rate)


@dataclass(eq=False)
class SharpnessAware(Update):
    """SAR's: step with the gradient of the still reliable images' entropy, taken `radius` uphill."""

    radius: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("radius", self.radius)

    def gradients(self, step: Step, loss: Tensor) -> list[Tensor]:
        del step.signals["loss"]
        reliable = step.importance > 0
        if reliable.any():
            [uphill] = super().gradients(step, loss)
            moved = (step.weights.detach() + self.radius * uphill / (uphill.norm() + 1e-12)).requires_grad_()
            entropies = entropy(step.run(weights=moved).logits)
            reliable &= entropies < reliability_margin(step.classes)
            if reliable.any():
                second = (entropies * mean_over(reliable)).sum()
                step.signals["loss"] = second.detach()
                return list(torch.autograd.grad(second, moved))
        return [torch.zeros_like(step.weights)]  # momentum still moves the weights
