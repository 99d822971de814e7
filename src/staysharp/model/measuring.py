"""One pass over a sample that aligns each point in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from staysharp.domains import alignment, gaps
from staysharp.domains.alignment import EPSILON, Statistics
from staysharp.model.corrections import affine
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import batch_normalized

PARTIAL = 0.4


@dataclass(frozen=True)
class Measurement:
    result: Pass
    correction: Tensor
    """With which the frozen model gives these logits."""
    mean_gaps: Tensor
    """For each point that has a target, the mean of (m − μ)²/σ² once the points before it are corrected."""
    variance_gaps: Tensor
    """Likewise of log²(s²/σ²)."""

    @property
    def early_gap(self) -> float:
        """The variance gap in the first third of the points, which see the domain and little of the classes."""
        return gaps.early(self.variance_gaps, torch)

    @property
    def late_gap(self) -> float:
        """The mean gap and half the variance gap, in the last third of the points."""
        both = self.mean_gaps + self.variance_gaps / 2
        return float(both[-max(1, len(both) // 3) :].mean().nan_to_num())


def strengths(network: Network, *, early: bool = False) -> list[float]:
    """For each point, how much of the way to go. `early` leaves out the second half.

    A network that normalizes each image itself has not been trained to bear a full alignment, except at its
    first layer, which sees only pixels.
    """
    corrections = network.corrections
    inner = PARTIAL if corrections.own.sizes and not corrections.batch_norms else 1.0
    each = [*corrections.named.values()] or [
        inner if index else 1.0 for index in range(len(corrections.paths))
    ]
    half = max(1, len(each) // 2)
    return [0.0 if early and index >= half else strength for index, strength in enumerate(each)]


def measure(
    network: Network,
    inputs: Inputs,
    target: Statistics,
    strengths: Sequence[float],
    learned: Tensor | None = None,
    *,
    watch: bool = False,
) -> Measurement:
    """Align the sample's own statistics to `target`, add what has been `learned`, and go on to the next point.

    Gradients reach `learned`, through the statistics too. To `watch` gives gaps for the points of no strength too.
    """
    corrections, source = network.corrections, network.weights.source
    learned = torch.zeros_like(source) if learned is None else learned
    (scale, shift, weights), (gain, offset, change) = corrections.split(source), corrections.split(learned)
    strength = corrections.by_channel(strengths)
    gain, offset = (values * (strength > 0) for values in (gain, offset))
    after = alignment.chained(alignment.learned(target, gain, offset), (scale, shift))
    in_full = alignment.chained(((target.variance + EPSILON).sqrt(), target.mean), after)
    after_at, in_full_at = corrections.by_point(*after), corrections.by_point(*in_full)
    seen: dict[int, Statistics] = {}

    def at_points(index: int, x: Tensor) -> Tensor:
        if not (strengths[index] or watch) or x.numel() == x.shape[1]:
            return affine(x, *after_at[index])
        if strengths[index] == 1:
            y, *moments = batch_normalized(x, *in_full_at[index], EPSILON, with_graph=True)
            seen[index] = Statistics(*moments)
            return y
        own = seen[index] = Statistics(*batch_normalized(x, None, None, EPSILON, with_graph=True)[1:])
        partly = alignment.aligned(own, target.part(corrections.spans[index]), strengths[index])
        return affine(x, *alignment.chained(partly, after_at[index]))

    vector = torch.cat([scale, shift, weights + change])
    result = network.run(inputs, vector, at_points=at_points, patches=learned.requires_grad)
    parts = [seen.get(index) or target.part(span) for index, span in enumerate(corrections.spans)]
    own = Statistics(*map(torch.cat, zip(*parts, strict=True)))
    correction = torch.cat(
        [*alignment.chained(alignment.aligned(own, target, strength), after), weights + change]
    )
    apart = gaps.by_channel(own, target, torch)
    means = [piece.mean(1) for index, piece in enumerate(apart.split(corrections.widths, 1)) if index in seen]
    return Measurement(result, correction.detach(), *(torch.stack(means, 1) if means else apart[:, :0]))
