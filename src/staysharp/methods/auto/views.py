"""Test images as training would have shown them.

Stored statistics describe augmented images. Measured on plain ones, even clean input seems shifted, and the new
statistics cost several points. So the statistics of small images are measured on padded crops, the usual training
recipe. Large images train on resized crops, but resizing changes the very noise or blur that is to be measured.
A reference describes plain images, and needs none of this.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from staysharp.model.measuring import Measurement
from staysharp.model.network import Inputs
from staysharp.parts.base import Part, state
from staysharp.parts.step import Step
from staysharp.sizes import is_imagenet_size

ENOUGH_VOTES = 1.5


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
        plain, cropped = (each.mean_gaps + each.variance_gaps + 1e-9 for _, each in pairs)
        lead = float((plain / cropped).log().mean().nan_to_num())
        self.votes += lead + math.copysign(0.25, lead)  # the constant ends a tie after six reviews
        return pairs[self.votes > 0]

    def _possible(self, inputs: Inputs) -> bool:
        return self.enabled and inputs.images.ndim == 4 and not is_imagenet_size(inputs.images.shape[2:])

    def _cropped(self, step: Step, inputs: Inputs) -> Inputs:
        return inputs.showing(as_in_training(inputs.images.to(step.network.dtype), step.generator))


def as_in_training(images: Tensor, generator: torch.Generator) -> Tensor:
    """Pad by an eighth with black, which in photographs lies two deviations below the mean, and crop at random.

    Taking black from the images needs no knowledge of their normalization, and follows a change of contrast.
    """
    count, _, height, width = images.shape
    margin = min(height, width) // 8
    deviation, mean = torch.std_mean(images, (0, 2, 3), keepdim=True)
    padded = (mean - 2 * deviation).repeat(count, 1, height + 2 * margin, width + 2 * margin)
    padded[:, :, margin : margin + height, margin : margin + width] = images
    corners = torch.randint(2 * margin + 1, (count, 2), generator=generator).tolist()
    return torch.stack(
        [x[:, y0 : y0 + height, x0 : x0 + width] for x, (y0, x0) in zip(padded, corners, strict=True)]
    )
