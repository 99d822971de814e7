"""Resets that look at neither the input nor the learning."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from staysharp.parts.base import require_number, state
from staysharp.parts.policies.base import Policy
from staysharp.parts.step import Step


@dataclass(eq=False)
class Never(Policy):
    """No resets."""

    @property
    def name(self) -> str:
        return "none"


@dataclass(eq=False)
class Periodic(Policy):
    """RDumb's rule: reset after every `every` batches, learned from or not."""

    every: int = 1000
    age: int = state(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("every", self.every, 1, whole=True)

    def after(self, step: Step) -> bool:
        self.age += 1
        return self.age >= self.every


@dataclass(eq=False)
class Random(Policy):
    """Reset after each batch with probability 1 / `every`."""

    every: float = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("every", self.every, 1)

    def after(self, step: Step) -> bool:
        return float(torch.rand((), generator=step.generator)) < 1 / self.every


@dataclass(eq=False)
class At(Policy):
    """Reset just before each of these batches, counted from 0."""

    batches: Sequence[int] = ()
    passed: int = state(0, on_reset="keep")

    def __post_init__(self) -> None:
        super().__post_init__()
        for batch in self.batches:
            require_number("Each of batches", batch, whole=True)
        self.batches = sorted(self.batches)

    def before(self, step: Step) -> bool:
        before = self.passed  # a batch that was screened out hands its reset to the next
        while self.passed < len(self.batches) and self.batches[self.passed] <= step.student.batches:
            self.passed += 1
        return self.passed > before
