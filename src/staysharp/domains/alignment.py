"""From a domain's statistics to the scale and shift that bring them to a target's. All is per channel."""

from typing import NamedTuple

from staysharp.domains import Values

EPSILON = 1e-5


class Statistics(NamedTuple):
    mean: Values
    variance: Values

    def part(self, channels: slice) -> Statistics:
        return Statistics(self.mean[channels], self.variance[channels])


def mixed(by_class: Statistics, shares: Values) -> Statistics:
    """The statistics of a class mix π: μ = Σ π_c μ_c and σ² = Σ π_c (σ_c² + (μ_c − μ)²)."""
    mean = shares @ by_class.mean
    return Statistics(mean, shares @ (by_class.variance + (by_class.mean - mean) ** 2))


def aligned(own: Statistics, target: Statistics, strength: Values) -> tuple[Values, Values]:
    """a and b such that a·x + b has the mean m + w(μ − m) and the deviation s·(σ/s)^w, for the strength w."""
    scale = ((target.variance + EPSILON) / (own.variance + EPSILON)) ** (strength / 2)
    return scale, own.mean + strength * (target.mean - own.mean) - scale * own.mean


def learned(target: Statistics, gain: Values, offset: Values) -> tuple[Values, Values]:
    """a and b such that a·x + b = μ + (1 + gain)(x − μ) + offset·σ."""
    return 1 + gain, offset * (target.variance + EPSILON) ** 0.5 - gain * target.mean


def chained(*maps: tuple[Values, Values]) -> tuple[Values, Values]:
    """One scale and shift that does what these do in turn."""
    scale, shift = maps[0]
    for a, b in maps[1:]:
        scale, shift = a * scale, a * shift + b
    return scale, shift
