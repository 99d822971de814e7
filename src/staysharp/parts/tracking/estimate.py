"""The weights and statistics that predict, and the lessons that revise them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.parts.base import require_number, state
from staysharp.parts.objectives import Objective
from staysharp.parts.selection import NonRedundant
from staysharp.parts.statistics import Statistics
from staysharp.parts.step import Step
from staysharp.parts.tracking.blocks import BLOCK, Blocks
from staysharp.parts.tracking.views import as_in_training
from staysharp.parts.updates import MakeOptimizer, Update, sgd

HORIZON = 4 * BLOCK
"""About how many measured images the estimate describes."""
SKEW, GROSS_SKEW = 0.04, 0.25
"""Classes are skewed if two images agree in class this much more often than they would in a fair mix."""
OUTDATED = 0.25
"""The squared log ratio of variances beyond which old and new statistics must not be averaged."""
LESSON_COST, MEASURING_COST, LONGEST_GAP = 2.6, 1.2, 24 * BLOCK


def concentration(probabilities: Tensor) -> float:
    """The chance that two different images of the batch have the same class."""
    count = len(probabilities)
    return float(probabilities.sum(0).square().sum() - probabilities.square().sum()) / (count * (count - 1))


def layer_means(values: Tensor, sizes: list[int]) -> Tensor:
    """One mean per BatchNorm layer, of one value per channel."""
    return torch.stack([piece.mean() for piece in values.split(sizes)])


def gaps(moments: Moments, network: Network) -> tuple[Tensor, Tensor]:
    """Per layer, the squared distance from the stored statistics: of the mean, and of the log variance."""
    stored, sizes = network.norms.stored, network.norms.sizes
    variance = stored.variance + 1e-5
    means, variances = (
        (moments.mean - stored.mean).square() / variance,
        ((moments.variance + 1e-5) / variance).log(),
    )
    return layer_means(means, sizes), layer_means(variances.square(), sizes)


@dataclass(eq=False)
class Estimate(Statistics):
    """A running mean of measured statistics, and the same mean of the weights that measured them.

    Statistics go stale as soon as the weights move. Averaging both alike cancels that, to first order, so a
    lesson's own forward pass keeps them up to date. With nothing measured, the frozen model predicts.
    """

    count: Tensor = state(torch.tensor(0.0), on_reset="restore")
    weights: Tensor = state(on_reset="restore")
    moments: Moments | None = state(on_reset="keep")
    shallow: bool = state(False, on_reset="keep")
    """Whether only the first half of the layers adapt, because the classes are skewed."""
    votes: float = state(0.0, on_reset="keep")
    """Evidence that views as in training, rather than plain images, match the stored statistics."""

    def start(self, network: Network) -> None:
        self.weights = network.weights.source

    @property
    def active(self) -> bool:
        return bool(self.count >= 1)

    def run(self, step: Step, inputs: Inputs, weights: Tensor) -> Pass:
        if not step.from_memory:
            return super().run(step, inputs, weights)
        result = step.network.run(
            inputs, weights, batch_share=self._shares(step.network), moments_have_graph=True
        )
        moments = Moments(*(values.detach() for values in result.moments))
        if self.outdated(moments, step.network):
            self.drop()
        self.add(weights.detach(), moments)
        return result

    def settled(self) -> Moments | None:
        return self.moments if self.active else None

    def deployed(self, student: Tensor, source: Tensor) -> Tensor:
        return self.weights if self.active else source

    def view(self, step: Step, block: Tensor) -> Tensor:
        return as_in_training(block, step.generator) if self.votes > 0 else block

    def add(self, weights: Tensor, moments: Moments) -> None:
        if self.active and self.moments is not None:
            share = BLOCK / min(float(self.count) + BLOCK, HORIZON)
            weights = self.weights.lerp(weights, share)
            moments = Moments(*(old.lerp(new, share) for old, new in zip(self.moments, moments, strict=True)))
        self.weights, self.moments, self.count = weights, moments, (self.count + BLOCK).clamp(max=HORIZON)

    def outdated(self, moments: Moments, network: Network) -> bool:
        """Whether the first layer's input, which no learned weight affects, has changed much in scale."""
        if self.moments is None or not network.norms.layers:
            return False
        new, old = (each.variance[: network.norms.sizes[0]] + 1e-5 for each in (moments, self.moments))
        return float((new / old).log().square().mean()) > OUTDATED

    def drop(self) -> None:
        self.count = torch.zeros_like(self.count)

    def _shares(self, network: Network) -> list[float]:
        layers = len(network.norms.sizes)
        return [float(not self.shallow or index < shallow_layers(network)) for index in range(layers)]


def shallow_layers(network: Network) -> int:
    return (len(network.norms.sizes) + 1) // 2


@dataclass(eq=False)
class Lessons(NonRedundant):
    """Learn from a block now and then: often after a shift, then ever more rarely, within the budget.

    Skewed classes teach nothing. They still serve to measure the early layers, where only those adapt.
    """

    blocks: Blocks = field(default_factory=Blocks)
    estimate: Estimate = field(default_factory=Estimate)
    recent: Tensor | None = state(on_reset="keep")
    """The probabilities given to the last `BLOCK` images, before any correction."""
    fair: Tensor | None = state(on_reset="keep")
    """Probabilities under a block's own statistics, which bring back the class mix of training."""
    due: int = state(0)
    uses_the_batch = False

    def note(self, probabilities: Tensor) -> None:
        earlier = [] if self.recent is None else [self.recent]
        self.recent = torch.cat([*earlier, probabilities])[-max(BLOCK, len(probabilities)) :]

    def skewed(self, probabilities: Tensor | None) -> bool:
        if probabilities is None or len(probabilities) < 2:
            return False
        if self.fair is None:  # nothing tells the class mix of training, so only a gross skew counts
            return concentration(probabilities) > 1 / probabilities.shape[1] + GROSS_SKEW
        return concentration(probabilities) > concentration(self.fair) + SKEW

    def lessons(self, step: Step) -> Iterator[Step]:
        block, estimate = self.blocks(step), self.estimate
        ungated = not step.network.norms.layers
        if block is None or self.blocks.age < self.due or not (estimate.active or ungated):
            return
        cost = MEASURING_COST if estimate.shallow else LESSON_COST
        if not self.blocks.affords(cost) or (self.skewed(self.recent) and not estimate.shallow):
            return
        self.blocks.spend(cost)
        self.due = self.blocks.age + min(int(0.3 * self.blocks.age), LONGEST_GAP)
        lesson = step.lesson(estimate.view(step, block), "lesson")
        if estimate.shallow:
            lesson.run(weights=step.network.weights.source)
            return
        importance = self.weigh(lesson)
        if ungated:  # then nothing but the selected images teaches
            step.signals["selected"] = 0 if importance is None else importance.count_nonzero()
        if importance is not None or not ungated:
            lesson.importance = lesson.live.logits.new_zeros(BLOCK) if importance is None else importance
            yield lesson


@dataclass(eq=False)
class Alignment(Objective):
    """Bring every BatchNorm layer's input back to its stored statistics. Collapse would leave them."""

    weight: float = 50.0

    def __post_init__(self) -> None:
        require_number("alignment", self.weight)

    def loss(self, step: Step) -> Tensor:
        if not step.network.norms.layers:
            return step.weights.new_zeros(())
        means, variances = gaps(step.live.moments, step.network)
        return self.weight * (means + variances / 2).mean()


@dataclass(eq=False)
class AnchoredUpdate(Update):
    """Takes large steps only where stored statistics hold the weights in place, and SGD elsewhere."""

    def maker(self, step: Step) -> MakeOptimizer:
        callers_own = self.small is self.large
        return super().maker(step) if step.network.norms.layers or callers_own else sgd(1e-3)
