"""When to re-initialize, and what to go back to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from staysharp.errors import OptionError
from staysharp.parts.base import Part, require_number, state
from staysharp.parts.losses import entropy
from staysharp.parts.step import Step


@dataclass(eq=False)
class Policy(Part):
    """A trigger and a restore rule. Override `before` to watch the input, or `after` to watch the learning.

    Args:
        restore: "source" for a full reset, or the share of the way back to the source, from 0 to 1.
    """

    restore: str | float = field(default="source", kw_only=True)
    rules: ClassVar[tuple[str, ...]] = ("source",)

    def __post_init__(self) -> None:
        if not isinstance(self.restore, str):
            require_number("restore", self.restore, 0, 1)
        elif self.restore not in self.rules:
            raise OptionError(f"restore must be {', '.join(self.rules)} or a number, not {self.restore!r}.")

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def before(self, step: Step) -> bool:
        """Whether to reset before this batch is predicted."""
        return False

    def after(self, step: Step) -> bool:
        """Whether to reset now that this batch has been learned from."""
        return False

    def source_share(self, step: Step) -> float | Tensor:
        """λ in θ ← λθ₀ + (1 − λ)θ, for all weights or for each."""
        return 1.0 if isinstance(self.restore, str) else self.restore

    def restarted(self, step: Step) -> None:
        """Called once the reset is done."""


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


@dataclass(eq=False)
class DSS(Policy):
    """Reset when the frozen model's mean feature turns unusually far from that of the batch before.

    DSS = 1 − cos(E v(t), E v(t−1)), and the trigger is DSS > k·MovingAverage(DSS) (equations 4 and 5).
    The paper gives no window: the average is over the `window` values before this one, needs three of them,
    and is kept across resets. Each batch costs one more forward pass.

    Chakrabarty, Sreenivas and Biswas, "A Simple Signal for Domain Shift", ICCV Workshops 2023.
    """

    k: float = 3.0
    window: int = 10
    previous: Tensor | None = state(on_reset="keep")
    history: list[float] = state([], on_reset="keep")

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("k", self.k)
        require_number("window", self.window, 1, whole=True)

    def before(self, step: Step) -> bool:
        previous, self.previous = self.previous, step.frozen.features.mean(0)
        if previous is None:
            return False
        # 1 − cos as half a squared distance, which stays exact for close vectors.
        now, then = functional.normalize(torch.stack([self.previous, previous]))
        signal = step.signals["dss"] = float((now - then).square().sum() / 2)
        history, self.history = self.history, [*self.history, signal][-self.window :]
        if len(history) < min(3, self.window):
            return False
        threshold = step.signals["dss_threshold"] = self.k * fmean(history)
        return signal > threshold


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
            self.flips.append(label_flips(step.live.probabilities.detach(), before))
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


@dataclass(eq=False)
class Recovery(Policy):
    """SAR's: reset when the average loss falls below `floor`, by default 0.2·ln C / ln 1000."""

    floor: float | None = None
    average: float | None = state()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.floor is not None:
            require_number("recovery", self.floor)

    def after(self, step: Step) -> bool:
        if "loss" in step.signals:
            loss = float(step.signals["loss"])
            self.average = loss if self.average is None else 0.9 * self.average + 0.1 * loss
        floor = 0.2 * math.log(step.classes, 1000) if self.floor is None else self.floor
        return self.average is not None and self.average < floor
