"""The choice between plain images and padded crops, on PyTorch. See `domains.views`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from staysharp.domains.views import ENOUGH_VOTES, as_in_training, vote
from staysharp.model.measuring import Measurement
from staysharp.model.network import Inputs
from staysharp.parts.base import Part, state
from staysharp.parts.step import Step
from staysharp.sizes import is_imagenet_size


@dataclass(eq=False)
class Views(Part):
    """Chooses plain images or padded crops, by which have come closer to the stored statistics."""

    enabled: bool = True
    votes: float = state(0.0, on_reset="keep")

    def __call__(self, step: Step, inputs: Inputs) -> Inputs:
        return self._cropped(step, inputs) if self.votes > 0 and self._possible(inputs) else inputs

    def undecided(self, inputs: Inputs) -> bool:
        return abs(self.votes) < ENOUGH_VOTES and self._possible(inputs)

    def vote(
        self, step: Step, inputs: Inputs, measure: Callable[[Inputs], Measurement]
    ) -> tuple[Inputs, Measurement]:
        """Measure both views, and return the one that leads so far."""
        pairs = [(view, measure(view)) for view in (inputs, self._cropped(step, inputs))]
        plain, cropped = (each.mean_gaps + each.variance_gaps for _, each in pairs)
        self.votes += vote(plain, cropped, torch)
        return pairs[self.votes > 0]

    def _possible(self, inputs: Inputs) -> bool:
        return self.enabled and inputs.images.ndim == 4 and not is_imagenet_size(inputs.images.shape[2:])

    def _cropped(self, step: Step, inputs: Inputs) -> Inputs:
        integers = partial(torch.randint, generator=step.generator)
        return inputs.showing(as_in_training(inputs.images.to(step.network.dtype), integers, torch))
