"""The passes over one block that a review chooses between."""

from dataclasses import dataclass
from functools import cached_property

import torch

from staysharp.model.network import Inputs, Pass
from staysharp.model.norms import Moments
from staysharp.parts.step import Step
from staysharp.parts.tracking.blocks import BLOCK
from staysharp.parts.tracking.estimate import shallow_layers
from staysharp.parts.tracking.lessons import Lessons


@dataclass
class Candidates:
    """A block under the stored statistics, under `measured` ones, and under those in the early layers only.

    Each pass is run, and paid for, when first asked for.
    """

    step: Step
    lessons: Lessons
    inputs: Inputs
    measured: Pass

    @property
    def in_views(self) -> bool:
        return self.lessons.estimate.takes_views(self.inputs.images)

    @cached_property
    def frozen(self) -> Pass:
        return self._run(None)

    @cached_property
    def half(self) -> Pass:
        norms = self.step.network.norms
        early = sum(norms.sizes[: shallow_layers(self.step.network)])
        pairs = zip(self.measured.moments, norms.stored, strict=True)
        return self._run(Moments(*(torch.cat([new[:early], old[early:]]) for new, old in pairs)))

    @cached_property
    def full(self) -> Pass:
        return self._run(self.measured.moments) if self.in_views else self.measured

    def _run(self, moments: Moments | None) -> Pass:
        self.lessons.blocks.spend(BLOCK)
        return self.step.network.run(self.inputs, moments=moments)
