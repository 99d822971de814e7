"""PEA's readout: give the output of each block the mean and covariance that it had on source images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from staysharp.errors import ModelError
from staysharp.model.blocks import find_blocks
from staysharp.model.edits import Site, edited, run_edited
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.parts.base import require_number, state
from staysharp.parts.losses import entropy
from staysharp.parts.readouts import Prediction, Readout
from staysharp.parts.source import SourceData
from staysharp.parts.step import Step

SOURCE_IMAGES = 10_000
PUBLISHED_BATCH = 64
RIDGE = 1e-5
SMOOTHING = 0.2
"""The rate of the averages that jumps in entropy and in a block's mean are measured against."""

Gaussian = tuple[Tensor, Tensor]
"""By group of channels, a mean (groups × 1 × size) and a covariance (groups × size × size)."""


def grouped(x: Tensor, size: int) -> Tensor:
    """From … × channels to groups × places × size. Zeros fill the last group."""
    spare = -x.shape[-1] % size
    rows = x.reshape(-1, x.shape[-1])
    return (functional.pad(rows, (0, spare)) if spare else rows).unflatten(1, (-1, size)).transpose(0, 1)


def gaussian(x: Tensor, size: int) -> Gaussian:
    mean = x.flatten(0, -2).mean(0)
    centred = grouped(x - mean, size)
    return grouped(mean, size), centred.mT @ centred / centred.shape[1]


def pooled(first: Gaussian, second: Gaussian, share: float) -> Gaussian:
    """The mean and covariance of a mixture that takes `share` from `second`."""
    gap = second[0] - first[0]
    return first[0] + share * gap, first[1].lerp(second[1], share) + share * (1 - share) * gap.mT @ gap


def power(covariance: Tensor, exponent: float) -> Tensor:
    """(Σ + εI)^exponent, or NaN after an overflow."""
    if not covariance.isfinite().all():
        return covariance * torch.nan
    # Single precision can fail to converge on the repeated eigenvalues that dead channels give.
    values, vectors = torch.linalg.eigh(covariance.cpu().double())
    return ((vectors * (values.clamp(min=0) + RIDGE).pow(exponent)[:, None]) @ vectors.mT).to(covariance)


def mapped(matrix: Tensor, shift: Tensor, x: Tensor) -> Tensor:
    """x·matrix + shift, in each group of channels."""
    y = torch.baddbmm(shift.to(x), grouped(x, matrix.shape[-1]), matrix.to(x))
    return y.transpose(0, 1).flatten(1)[:, : x.shape[-1]].reshape(x.shape)


@dataclass(eq=False)
class BlockAlignment(Readout):
    """F ← (1 − w)F + w((F − μ_t)Σ_t^−½Σ_s^½ + μ_s) after each block, where a first pass has measured w."""

    rate: float = 0.02
    group_size: int | None = None
    entropy_jump: float | None = None
    blocks: list[dict[str, Any]] = state([], on_reset="keep")
    """Where each block is, and its statistics on the source."""
    targets: dict[int, tuple[Gaussian, int, float]] = state({})
    """By block: its statistics on the stream, the images since their restart, and the mean's usual move."""
    maps: dict[int, tuple[Tensor, Tensor]] = state({})
    """By block, the latest alignment as a matrix and a shift."""
    usual_entropy: float | None = state()
    learns = edits_layers = True

    def __post_init__(self) -> None:
        require_number("rate", self.rate, 0, 1)
        if self.group_size is not None:
            require_number("group_size", self.group_size, 1, whole=True)
        if self.entropy_jump is not None:
            require_number("entropy_jump", self.entropy_jump)

    def prepare(self, source: SourceData) -> None:
        totals: dict[int, Gaussian] = {}
        batch: dict[int, Gaussian] = {}
        seen = 0

        def measure(index: int, x: Tensor) -> Tensor:
            size = self.group_size or (768 if x.ndim == 3 else 32)
            batch[index] = gaussian(x, min(size, x.shape[-1]))
            return x

        for step, _ in source.steps(SOURCE_IMAGES):
            self.blocks = self.blocks or self._find(step)
            self._run(step.network, step.inputs, measure)
            seen += len(step.images)
            share = len(step.images) / seen
            totals = {index: pooled(totals.get(index, new), new, share) for index, new in batch.items()}
        for index, (mean, covariance) in totals.items():
            variance = covariance.diagonal(dim1=1, dim2=2).flatten().clone()
            self.blocks[index] |= {"mean": mean, "variance": variance, "root": power(covariance, 0.5)}

    def predict(self, step: Step) -> Prediction:
        shares, before = self._shares(step), dict(self.targets)
        self.maps = {}

        def align(index: int, x: Tensor) -> Tensor:
            block, share = self.blocks[index], shares[index]
            if share < 1e-3:
                return x
            self.targets[index] = self._follow(
                before.get(index), x, block["root"].shape[-1], len(step.images)
            )
            mean, covariance = self.targets[index][0]
            matrix = power(covariance, -0.5) @ block["root"]
            identity = torch.eye(matrix.shape[-1]).to(matrix)
            self.maps[index] = identity.lerp(matrix, share), share * (block["mean"] - mean @ matrix)
            return mapped(*self.maps[index], x)

        result = self._run(step.network, step.inputs, align)
        self._watch_entropy(step, float(entropy(result.logits).mean()))
        return Prediction.of(result)

    def steady(self, network: Network, inputs: Inputs, weights: Tensor, moments: Moments | None) -> Pass:
        return self._run(network, inputs, lambda i, x: mapped(*self.maps[i], x) if i in self.maps else x)

    def write(self, network: Network, model: nn.Module) -> None:
        for index, (matrix, shift) in self.maps.items():
            path, axis = self.blocks[index]["site"]
            module = model.get_submodule(path)
            module.register_buffer("alignment_matrix", matrix.clone())
            module.register_buffer("alignment_shift", shift.clone())
            module.register_forward_hook(partial(_exported_alignment, axis))

    def _run(self, network: Network, inputs: Inputs, edit: Callable[[int, Tensor], Tensor]) -> Pass:
        edits = {Site(*block["site"]): partial(edit, index) for index, block in enumerate(self.blocks)}
        return run_edited(network, inputs, edits)

    @staticmethod
    def _find(step: Step) -> list[dict[str, Any]]:
        blocks = find_blocks(step.network, step.inputs)
        if len(blocks) < 2:
            raise ModelError(
                "'pea' weighs a network's blocks or normalization layers against each other, but "
                f"{type(step.network.model).__name__} has fewer than two. Try 'neo'."
            )
        return [{"site": tuple(block.site), "class_token": block.class_token} for block in blocks]

    def _shares(self, step: Step) -> list[float]:
        """w: each block's ‖mean gap‖ + ‖variance gap‖ in the frozen model, scaled to span [0, 1]."""
        gaps = step.network.weights.source.new_zeros(len(self.blocks))

        def measure(index: int, x: Tensor) -> Tensor:
            block, width = self.blocks[index], x.shape[-1]
            rows = x[:, 0] if block["class_token"] and x.ndim == 3 else x.flatten(0, -2)
            mean = rows.mean(0)
            variance = (rows - mean).square_().mean(0)
            gaps[index] = mean.dist(block["mean"].flatten()[:width]) + variance.dist(
                block["variance"][:width]
            )
            return x

        self._run(step.network, step.inputs, measure)
        return ((gaps - gaps.min()) / (gaps.max() - gaps.min()).clamp(min=1e-20)).tolist()

    def _follow(
        self, target: tuple[Gaussian, int, float] | None, x: Tensor, size: int, images: int
    ) -> tuple[Gaussian, int, float]:
        batch = gaussian(x, size)
        if target is None:
            return batch, images, 0.0
        average, seen, usual = target
        move = float((batch[0] - average[0]).abs().sum()) / x.shape[-1]
        usual += SMOOTHING * (move - usual)
        if seen < PUBLISHED_BATCH:
            return pooled(average, batch, images / (seen + images)), seen + images, usual
        if move > (4 if x.ndim == 3 else 2.5) * usual:
            return batch, images, usual
        return pooled(average, batch, self.rate), seen + images, usual

    def _watch_entropy(self, step: Step, now: float) -> None:
        published = 0.5 if step.small and step.network.norms.layers else 1.0
        jump = published if self.entropy_jump is None else self.entropy_jump
        # The mean entropy of a small batch is noisier by this factor.
        jump *= max(1, PUBLISHED_BATCH / len(step.images)) ** 0.5
        if self.usual_entropy is not None and now > self.usual_entropy + jump:
            self.targets, self.usual_entropy = {}, None
        usual = now if self.usual_entropy is None else self.usual_entropy
        self.usual_entropy = usual + SMOOTHING * (now - usual)


def _exported_alignment(axis: int, block: Any, _inputs: Any, output: Any) -> Any:
    return edited(output, axis, partial(mapped, block.alignment_matrix, block.alignment_shift))
