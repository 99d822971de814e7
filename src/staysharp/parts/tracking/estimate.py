"""The weights and statistics that predict."""

from dataclasses import dataclass

import torch
from torch import Tensor

from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.parts.base import state
from staysharp.parts.statistics import Statistics
from staysharp.parts.step import Step
from staysharp.parts.tracking.blocks import BLOCK
from staysharp.parts.tracking.views import as_in_training, has_training_view

YOUNG, LONGEST_COUNT = 2 * BLOCK, 48 * BLOCK
LEARNING_HORIZON, SKEWED_HORIZON = 3 * BLOCK // 2, 4 * BLOCK
"""The estimate describes the later half of the images measured in a domain, and at least this many.
A longer mean would lag behind the lessons; on skewed classes a shorter one would follow the classes.
"""
OUTDATED = 0.25
"""The squared log ratio of variances beyond which old and new statistics must not be averaged."""


@dataclass(eq=False)
class Estimate(Statistics):
    """A running mean of measured statistics, and the same mean of the weights that measured them.

    Statistics go stale as soon as the weights move. Averaging both alike cancels that, to first order, so a
    lesson's own forward pass keeps them up to date. With nothing measured, the frozen model predicts.
    """

    count: Tensor = state(torch.tensor(0.0), on_reset="restore")
    weights: Tensor = state(on_reset="restore")
    moments: Moments | None = state(on_reset="keep")
    outset: Tensor | None = state(on_reset="keep")
    """The weights that learning starts from in a new domain, once other domains have taught any."""
    reach: float = state(1.0, on_reset="keep")
    """How much of the way from the frozen model to this estimate the predictions go."""
    shallow: bool = state(False, on_reset="keep")
    """Whether only the first half of the layers adapt, because the classes may be skewed."""
    proven: bool = state(False, on_reset="keep")
    """Whether it has learned, and then predicted a fair mix. A skew that follows is not the shift's doing."""
    held: bool = state(False, on_reset="keep")
    """Whether such a skew goes on. What was learned on fair classes then serves better than anything new."""
    doubt: int = state(0, on_reset="keep")
    """How many more comparisons must find the classes fair, since one found them skewed."""
    warrant: float | None = state(on_reset="keep")
    """The size of the shift when adapting every layer last won a comparison."""
    collapse: float = state(0.0, on_reset="keep")
    """The skew of the frozen model's predictions at that comparison."""
    leeway: float = state(0.0)
    """The skew that its shift may leave in any prediction."""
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
            inputs, weights, batch_share=self._shares(step.network), moments_have_graph=True, patches=True
        )
        moments = Moments(*(values.detach() for values in result.moments))
        if self.outdated(moments, step.network):
            self.drop()
        self.add(weights.detach(), moments, len(inputs))
        return result

    def settled(self) -> Moments | None:
        return self.moments if self.active else None

    def deployed(self, student: Tensor, network: Network) -> tuple[Tensor, Moments | None]:
        if not self.active:
            return network.weights.source, None
        if self.reach == 1 or self.moments is None:
            return self.weights, self.moments
        moments = _between(network.norms.stored, self.moments, self.reach)
        return network.weights.source.lerp(self.weights, self.reach), moments

    def takes_views(self, block: Tensor) -> bool:
        return self.votes > 0 and has_training_view(block)

    def view(self, step: Step, block: Tensor) -> Tensor:
        return as_in_training(block, step.generator) if self.takes_views(block) else block

    def add(self, weights: Tensor, moments: Moments, images: int) -> None:
        count = (self.count + images).clamp(max=LONGEST_COUNT)
        if self.active and self.moments is not None:
            horizon = SKEWED_HORIZON if self.shallow else LEARNING_HORIZON
            share = images / min(float(count), max(horizon, float(count) / 2))
            weights = self.weights.lerp(weights, share)
            moments = _between(self.moments, moments, share)
        self.weights, self.moments, self.count = weights, moments, count

    def refresh(self, source: Tensor, moments: Moments, restored: float) -> None:
        """Take in a block that was measured under the `source` weights, without diluting what has been learned.

        The statistics follow as far as a reset has just `restored` the weights.
        """
        if not self.shallow:
            self.moments = _between(self.moments or moments, moments, restored)
        elif self.count <= SKEWED_HORIZON:
            self.add(source, moments, BLOCK)

    def outdated(self, moments: Moments, network: Network) -> bool:
        """Whether the first layer's input, which no learned weight affects, has changed much in scale."""
        if self.moments is None or not network.norms.layers:
            return False
        new, old = (each.variance[: network.norms.sizes[0]] + 1e-5 for each in (moments, self.moments))
        return float((new / old).log().square().mean()) > OUTDATED

    def hasten(self) -> None:
        """Let the next images count as they would in a young domain."""
        self.count = self.count.clamp(max=YOUNG)

    def drop(self) -> None:
        self.count, self.proven = torch.zeros_like(self.count), False

    def _shares(self, network: Network) -> list[float]:
        layers = len(network.norms.sizes)
        return [float(not self.shallow or index < shallow_layers(network)) for index in range(layers)]


def shallow_layers(network: Network) -> int:
    return (len(network.norms.sizes) + 1) // 2


def _between(start: Moments, end: Moments, share: float) -> Moments:
    return Moments(*(old.lerp(new, share) for old, new in zip(start, end, strict=True)))
