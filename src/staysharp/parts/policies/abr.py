"""Adaptive and balanced re-initialization, from label flips."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from staysharp.parts.base import require_number, state
from staysharp.parts.policies.base import Policy
from staysharp.parts.step import Step


def label_flips(now: Tensor, before: Tensor) -> Tensor:
    """The terms of ABR's equation 1, from two models' probabilities: 𝕀(flip)·c_t·(c_t − c_{t−1})."""
    confidence, predicted = now.max(1)
    gain = confidence - before.gather(1, predicted[:, None])[:, 0]
    return (predicted != before.argmax(1)) * confidence * gain


@dataclass(eq=False)
class ABR(Policy):
    """Re-initialize when label flips rise from their minimum, the more fully the further they have risen.

    LF_raw comes from `label_flips` (equation 1) and LF ← α·LF + (1 − α)·LF_raw (2). The trigger is
    (LF − LF_min)/Δt > β/√Δt, with Δt the time since the minimum (3–5). Then θ ← λθ₀ + (1 − λ)θ with
    λ = LF/(LF + LF_min) (6, 7), and the trajectory starts anew.

    The paper does not say how far apart the two models are. One update flips next to no labels, so with
    `interval=1`, the rule as printed, the signal is noise and fires every few batches. By default the models
    are 25 batches apart, time counts comparisons, and LF_raw is the mean term over the last `probes` batches.
    c_{t−1} is the earlier model's probability for the newly predicted class.

    Wang et al., "Adaptive and Balanced Re-initialization for Long-timescale Continual Test-time Domain
    Adaptation", arXiv 2602.06328.
    """

    interval: int = 25
    probes: int = 4
    alpha: float = 0.5
    beta: float = 2e-6
    restore: str | float = field(default="shrink", kw_only=True)
    rules = ("shrink", "source")
    earlier: Tensor | None = state()
    age: int = state(0)
    flips: list[Tensor] = state([])
    smoothed: float | None = state()
    minimum: float | None = state()
    since_minimum: int = state(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("interval", self.interval, 1, whole=True)
        require_number("probes", self.probes, 1, whole=True)
        require_number("alpha", self.alpha, 0, 1)
        require_number("beta", self.beta)

    def after(self, step: Step) -> bool:
        if self.earlier is None:
            self.earlier = step.weights.detach()
            return False
        self.age += 1
        if self.age > self.interval - self.probes:
            before = step.run(weights=self.earlier).probabilities
            terms = label_flips(step.live.probabilities.detach(), before)
            self.flips.append(terms.reshape(len(terms), -1).mean(1))
        if self.age < self.interval:
            return False
        terms = torch.cat(self.flips)
        self.earlier, self.age, self.flips = step.weights.detach(), 0, []
        return self.observe(float(terms.sum() if self.interval == 1 else terms.mean()), step.signals)

    def observe(self, raw: float, signals: dict[str, float | Tensor]) -> bool:
        """Equations 2 to 5, for the next value of LF_raw."""
        smoothed = raw if self.smoothed is None else self.alpha * self.smoothed + (1 - self.alpha) * raw
        self.smoothed, self.since_minimum = smoothed, self.since_minimum + 1
        if self.minimum is None or smoothed <= self.minimum:
            self.minimum, self.since_minimum = smoothed, 0
        threshold = self.minimum + self.beta * math.sqrt(self.since_minimum)
        signals.update(label_flip=smoothed, label_flip_threshold=threshold)
        return smoothed > threshold

    def source_share(self, step: Step) -> float | Tensor:
        if self.restore == "shrink" and self.smoothed and self.minimum is not None:
            return self.smoothed / (self.smoothed + self.minimum)
        return super().source_share(step)
