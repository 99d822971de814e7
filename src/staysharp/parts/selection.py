"""Which images teach, and with what weight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.parts.base import Part, by_classes, require_number, state
from staysharp.parts.losses import entropy
from staysharp.parts.step import Step


def reliability_margin(classes: int) -> float:
    """E₀ = 0.4 ln C."""
    return 0.4 * math.log(classes)


def redundancy_margin(classes: int) -> float:
    """ETA's ε: the published values, and beyond them a fixed multiple of 1/√C, a confident image's cosine."""
    nearest = min(max(classes, 10), 1000)
    return by_classes(nearest, {10: 0.4, 100: 0.1, 1000: 0.05}) * math.sqrt(nearest / classes)


def mean_over(chosen: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Importances that average `weights` × loss over the chosen images."""
    return torch.where(chosen, weights / chosen.sum().clamp(min=1), 0)


@dataclass(eq=False)
class Selection(Part):
    """Every image alike, in batches of at least `least`; the base of all other selections."""

    least: int = 1
    uses_the_batch: ClassVar[bool] = True
    """False if lessons come from a memory, so that predicting needs no graph."""

    def weigh(self, step: Step) -> Tensor | None:
        """Each image's factor in the summed loss, zero for those left out; or `None` to skip the update."""
        size = len(step.images)
        return step.live.logits.new_full((size,), 1 / size) if size >= self.least else None

    def lessons(self, step: Step) -> Iterator[Step]:
        """The steps to learn from, with their `importance` set."""
        importance = self.weigh(step)
        step.signals["selected"] = 0 if importance is None else importance.count_nonzero()
        if importance is not None:
            step.importance = importance
            yield step


@dataclass(eq=False)
class Reliable(Selection):
    """SAR's: entropy below E₀. An empty choice is not a skipped step."""

    def weigh(self, step: Step) -> Tensor | None:
        return mean_over(entropy(step.live.logits.detach()) < reliability_margin(step.classes))


@dataclass(eq=False)
class NonRedundant(Selection):
    """ETA's: reliable images whose prediction is unlike the recent average, weighted by exp(E₀ − H)."""

    margin: float | None = None
    average: Tensor | None = state()

    def __post_init__(self) -> None:
        if self.margin is not None:
            require_number("redundancy_margin", self.margin)

    def weigh(self, step: Step) -> Tensor | None:
        logits = step.live.logits.detach()
        p, slack = logits.softmax(1), reliability_margin(step.classes) - entropy(logits)
        chosen = slack > 0
        if self.average is not None:
            margin = redundancy_margin(step.classes) if self.margin is None else self.margin
            chosen &= functional.cosine_similarity(self.average[None], p).abs() < margin
        if not chosen.any():
            return None
        mean = mean_over(chosen).to(p.dtype) @ p
        self.average = mean if self.average is None else self.average.lerp(mean, 0.1)
        return mean_over(chosen, slack.exp())


@dataclass(eq=False)
class Diverse(Selection):
    """ROID's: images at least as unlike the class average as the mean, by exp(diversity·certainty / τ)."""

    temperature: float = 1 / 3
    average: Tensor | None = state()

    def weigh(self, step: Step) -> Tensor | None:
        logits = step.live.logits.detach()
        p = logits.softmax(1)
        average = torch.full_like(p[0], 1 / step.classes) if self.average is None else self.average
        self.average = average.lerp(p.mean(0), 0.1)
        scores = torch.stack([1 - functional.cosine_similarity(average[None], p), -entropy(logits)])
        low, high = scores.aminmax(dim=1, keepdim=True)
        if (low == high).any():
            return None
        diversity, certainty = (scores - low) / (high - low)
        weights = (diversity * certainty / self.temperature).exp() / len(p)
        return weights.where(diversity >= diversity.mean(), 0)


@dataclass(eq=False)
class ShapeReliant(Selection):
    """DeYO's: confident images whose confidence drops by more than `drop` when their tiles are shuffled."""

    drop: float = 0.2
    tiles: int = 4

    def __post_init__(self) -> None:
        require_number("drop", self.drop, -1, 1)

    def weigh(self, step: Step) -> Tensor | None:
        logits = step.live.logits.detach()
        entropies = entropy(logits)
        rows = (entropies < 0.5 * math.log(step.classes)).nonzero()[:, 0]
        if not len(rows):
            return None
        shuffled = shuffle_tiles(step.images[rows], self.tiles, step.generator)
        after = step.run(shuffled, weights=step.student.weights, rows=rows).probabilities
        confidence, predicted = logits[rows].softmax(1).max(1)
        drops = torch.full_like(entropies, -torch.inf)
        drops[rows] = confidence - after.gather(1, predicted[:, None])[:, 0]
        chosen = drops > self.drop
        weights = (reliability_margin(step.classes) - entropies).exp() + drops.exp()
        return mean_over(chosen, weights) if chosen.any() else None


def shuffle_tiles(images: Tensor, tiles: int, generator: torch.Generator) -> Tensor:
    """Cut each image into a grid and shuffle it. Sides that do not divide are resized there and back."""
    count, channels, *size = images.shape
    height, width = (max(1, side // tiles) for side in size)

    def resized(x: Tensor, shape: list[int]) -> Tensor:
        return x if list(x.shape[2:]) == shape else functional.interpolate(x.float(), shape, mode="bilinear")

    grid = resized(images, [height * tiles, width * tiles]).reshape(
        count, channels, tiles, height, tiles, width
    )
    pieces = grid.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    order = torch.rand(count, tiles * tiles, generator=generator).argsort(1)
    pieces = pieces[torch.arange(count)[:, None], order].unflatten(1, (tiles, tiles))
    return resized(pieces.permute(0, 3, 1, 4, 2, 5).reshape(count, channels, tiles * height, -1), size)
