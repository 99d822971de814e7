"""How far a domain's statistics lie from their targets."""

from types import ModuleType

import numpy as np

from staysharp.domains import Values
from staysharp.domains.alignment import EPSILON, Statistics


def by_channel(own: Statistics, target: Statistics, xp: ModuleType = np) -> Values:
    """(m − μ)²/σ², and below it ln²(s²/σ²)."""
    variance = target.variance + EPSILON
    return xp.stack(
        [(own.mean - target.mean) ** 2 / variance, xp.log((own.variance + EPSILON) / variance) ** 2]
    )


def early(by_point: Values, xp: ModuleType = np) -> float:
    """The mean over the first third of the points, which see the domain and little of the classes."""
    return float(xp.nan_to_num(by_point[: max(1, len(by_point) // 3)].mean()))
