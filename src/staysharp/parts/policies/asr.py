"""Adaptive and selective reset, from the concentration of predictions."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from staysharp.parts.base import require_number, state
from staysharp.parts.losses import entropy
from staysharp.parts.policies.base import Policy
from staysharp.parts.step import Step


@dataclass(eq=False)
class ASR(Policy):
    """Reset the upper layers when predictions concentrate, and pull towards what earlier runs learned.

    With e the entropy of softmax(mean logits) and φ the share of images on which the anchor disagrees:
    while e ≥ ē, ē ← μē + (1 − μ)e with μ = 1 − μ₀ + μ₀φ, from ē = ln(α₀C). Otherwise all but the first
    max(r₀ − r₁(ē − e), 0) of the trained tensors return to the source. The mean squared gradient and mean
    weights of each run between resets feed averages F̄ and θ̄, for a penalty λ₀φ² Σ F̄ (θ − θ̄)².

    The defaults are the authors' for ResNet-50 in batches of 64; none are published for CIFAR. Departures from
    their code (YonseiML/asr): the penalty's gradient is in closed form, θ₀ is never overwritten, and with ROID
    the live weights are restored rather than the ensembling target.
    """

    alpha0: float = 0.5
    mu0: float = 0.15
    lambda0: float = 5.0
    r0: float = 0.5
    r1: float = 20.0
    restore: str | float = field(default="layers", kw_only=True)
    rules = ("layers", "source")
    threshold: float | None = state()
    shortfall: float = state(0.0)
    sums: Tensor | None = state()
    age: int = state(0)
    averages: Tensor | None = state(on_reset="keep")
    strength: float = state(0.0, on_reset="keep")
    needs_classes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("alpha0", self.alpha0, 1e-12, 1)
        for name, high in (("mu0", 1), ("r0", 1), ("lambda0", math.inf), ("r1", math.inf)):
            require_number(name, getattr(self, name), 0, high)

    def pull(self, step: Step) -> Tensor | None:
        if self.averages is None:
            return None
        information, centre = self.averages
        return 2 * self.strength * information * (step.student.weights - centre)

    def after(self, step: Step) -> bool:
        weights, logits = step.weights.detach(), step.live.logits.detach()
        squared = torch.zeros_like(weights) if step.gradient is None else step.gradient.square()
        self.sums = torch.stack([squared, weights]) + (0 if self.sums is None else self.sums)
        self.age += 1
        spread = float(entropy(logits.mean(0)))
        disagreement = float((step.anchor.logits.argmax(1) != logits.argmax(1)).float().mean())
        self.strength = self.lambda0 * disagreement**2
        threshold = math.log(self.alpha0 * step.classes) if self.threshold is None else self.threshold
        step.signals.update(asr=spread, asr_threshold=threshold)
        if spread >= threshold:
            self.threshold = threshold + self.mu0 * (1 - disagreement) * (spread - threshold)
            return False
        means = self.sums / self.age
        self.averages = means if self.averages is None else self.averages.lerp(means, 0.1)
        self.shortfall = threshold - spread
        return True

    def source_share(self, step: Step) -> float | Tensor:
        if self.restore != "layers":
            return super().source_share(step)
        sizes = step.network.weights.sizes
        kept = math.ceil(max(self.r0 - self.r1 * self.shortfall, 0) * len(sizes))
        share = torch.ones_like(step.student.weights)
        share[: sum(sizes[:kept])] = 0
        return share
