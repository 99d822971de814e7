"""Where a graph's inputs lie in a correction. This module needs NumPy alone."""

from dataclasses import dataclass, field

from staysharp.runtimes import Floats

Place = tuple[slice, tuple[int, ...]]
"""A part of the vector, and the shape in which the graph takes it."""


@dataclass(frozen=True)
class Layout:
    at_points: dict[str, Place] = field(default_factory=dict)
    """The scales and shifts. Their shapes leave out the first dimension, which has a row for each correction."""
    own: dict[str, Place] = field(default_factory=dict)
    """The network's own weights, which all images of a call share."""

    def values(self, corrections: Floats) -> dict[str, Floats]:
        """The graph's inputs for one correction in each row."""
        rows = {name: corrections[:, at].reshape(-1, *shape) for name, (at, shape) in self.at_points.items()}
        return rows | {name: corrections[0, at].reshape(shape) for name, (at, shape) in self.own.items()}
