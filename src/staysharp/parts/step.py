"""One batch on its way through the parts."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from staysharp.domains import Array
from staysharp.domains.glance import Glance
from staysharp.model.network import Inputs, Network, Pass
from staysharp.parts.base import Part, state
from staysharp.parts.batches import glance_at
from staysharp.parts.deployment import Ahead, Lane
from staysharp.parts.screen import Normalization
from staysharp.sizes import is_imagenet_size

if TYPE_CHECKING:
    from staysharp.parts.statistics import Statistics


@dataclass(eq=False)
class Student(Part):
    """The weights that learn, and the place in the stream."""

    weights: Tensor = state(on_reset="restore")
    batches: int = state(0, on_reset="keep")
    seed: int = state(0, on_reset="keep")
    small: bool | None = state(on_reset="keep")

    def start(self, network: Network) -> None:
        self.weights = network.weights.source

    def trained(self) -> int:
        return self.weights.numel()


@dataclass(eq=False)
class Step:
    """What parts can see and do during one batch. Passes are run when first asked for, and only once."""

    network: Network
    student: Student
    statistics: Statistics
    inputs: Inputs
    normalization: Normalization | None = None
    learning: bool = True
    """Whether passes of the student carry a graph."""
    from_memory: bool = False
    """Whether these are remembered images rather than the batch to predict."""
    label: str = ""
    """Tells the random draws of several lessons in one batch apart."""
    signals: dict[str, float | Tensor] = field(default_factory=dict)
    """Figures to publish in `last_step.signals`."""
    seen: Glance | None = None
    samples: Sequence[int] = ()
    """The rows that count as independent images."""
    ahead: Ahead | None = None
    fetched: list[tuple[Tensor, Array]] = field(default_factory=list)
    compared: list[tuple[Array, Array]] = field(default_factory=list)
    """Adapted and frozen logits of the same recent samples, where a part has had to compute both."""
    unchecked: list[Tensor] | None = None
    """If given, flags that must all hold for the step to stand, which are read once it is over."""
    importance: Tensor = field(init=False)
    """Each image's weight in the loss, once selected."""
    gradient: Tensor | None = field(default=None, init=False)
    """The gradient of the method's loss without penalties, once computed."""
    updated: bool = field(default=False, init=False)
    """Whether anything that predicts has been moved by learning."""
    trained: dict[str, tuple[Part, Tensor]] = field(default_factory=dict, init=False)
    _done: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def images(self) -> Tensor:
        return self.inputs.images

    @cached_property
    def glance(self) -> Glance:
        return self.seen or glance_at(self.images)

    @property
    def classes(self) -> int:
        return self.network.anatomy.classes

    @property
    def small(self) -> bool:
        """Whether the task is like CIFAR rather than ImageNet, which decides published defaults."""
        if self.student.small is None:
            self.student.small = not is_imagenet_size(self.images.shape[2:]) and self.classes <= 200
        return self.student.small

    @cached_property
    def weights(self) -> Tensor:
        """The student's weights before this batch's update."""
        return self.trainable(self.student, "weights")

    @cached_property
    def live(self) -> Pass:
        """The student on this batch."""
        return self.run(weights=self.weights)

    @cached_property
    def anchor(self) -> Pass:
        """The source weights on this batch, with the method's statistics."""
        return self.run(weights=self.network.weights.source)

    @cached_property
    def frozen(self) -> Pass:
        """The source model on this batch, with its stored statistics."""
        untouched = self.statistics.stored and not self.network.weights.sizes
        return self.live if untouched else self.network.run(self.inputs)

    @cached_property
    def generator(self) -> torch.Generator:
        """A CPU generator that depends only on the seed and the place in the stream."""
        key = f"{self.student.seed} {self.student.batches} {self.label}".encode()
        return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:8]))

    def device_generator(self) -> torch.Generator:
        """A fresh generator on the network's device, for large draws."""
        seed = int(torch.randint(2**62, (), generator=self.generator))
        return torch.Generator(self.network.device).manual_seed(seed)

    def run(self, images: Tensor | None = None, *, weights: Tensor, rows: Tensor | None = None) -> Pass:
        """A pass with the method's statistics, on this batch or on `images` that stand for its `rows`."""
        inputs = self.inputs if rows is None else self.inputs[rows]
        return self.statistics.run(self, inputs if images is None else inputs.showing(images), weights)

    def trainable(self, part: Part, name: str) -> Tensor:
        """The state `name` of `part`, as a tensor that this step's update will move."""
        value = getattr(part, name)
        if not self.learning:
            return value
        key = f"{type(part).__name__}.{name}"
        return self.trained.setdefault(key, (part, value.detach().requires_grad_()))[1]

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Share a result between parts for the length of this step."""
        if key not in self._done:
            self._done[key] = compute()
        return self._done[key]

    def holds(self, flag: Tensor) -> bool:
        """Reading a GPU's flag is a wait, so it may be taken on trust. See `unchecked`."""
        if self.unchecked is None:
            return bool(flag)
        self.unchecked.append(flag)
        return True

    def on_host(self, tensor: Tensor) -> Array:
        """As an array. Each copy from a GPU is a wait, so a step makes it once."""
        known = next((array for other, array in self.fetched if other is tensor), None)
        if known is None:
            self.fetched.append((tensor, known := tensor.detach().float().cpu().numpy()))
        return known

    def summary(self, probabilities: Tensor) -> Array:
        """For each image, the mean probability of each class over its places."""
        if not any(other is probabilities for other, _ in self.fetched):
            summary = self.network.task.summary(probabilities.detach())
            self.fetched.append((probabilities, summary.float().cpu().numpy()))
        return self.on_host(probabilities)

    def answered(self, rows: Sequence[Lane]) -> Pass | None:
        """The pass that was made ahead, if it stands for one with these lanes."""
        if self.ahead is None or (self.ahead.lane and not all(map(self.ahead.lane.same, rows))):
            return None
        return self.ahead.result

    def lesson(self, inputs: Inputs, label: str) -> Step:
        """A step on remembered images, as `held.recall` gives them, with the student's present weights."""
        return replace(
            self, inputs=inputs, learning=True, from_memory=True, label=label, seen=None, ahead=None
        )
