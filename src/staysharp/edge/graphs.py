"""An exported model's two passes: with a fixed correction, and aligning each point in turn."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from staysharp.domains import Array, gaps
from staysharp.domains.alignment import Statistics, aligned, chained
from staysharp.edge.folder import MEASURING, PREDICTING, Description
from staysharp.runtimes import Floats, onnx_runtime


class Measurement(NamedTuple):
    logits: Floats
    exact: bool
    """Whether the correction gives those logits, as it does unless the sample was measured in pieces."""
    correction: Floats
    gaps: Array
    """For each point, the mean gap of its channels' means, and below it that of their variances."""


class Graphs:
    def __init__(self, folder: Path, model: Description, threads: int) -> None:
        self.model = model
        self._predicting = onnx_runtime.Session(folder / PREDICTING, threads)
        self._measuring = onnx_runtime.Session(folder / MEASURING, threads, rarely=True)
        self._widths = np.array([point["channels"] for point in model.points])
        self._strength, self._early = (
            np.repeat([point[key] for point in model.points], self._widths) for key in ("strength", "early")
        )

    def predict(self, images: Floats, correction: Floats | None = None) -> tuple[Floats, Floats]:
        """The logits and the head's input; by default, the frozen model's."""
        values = {"correction": self.model.source if correction is None else correction}
        rows = self.model.rows[PREDICTING]
        pieces = [self._predicting(images[at : at + rows], values) for at in range(0, len(images), rows)]
        logits, features = map(np.concatenate, zip(*pieces, strict=True))
        return logits, features

    def measure(self, images: Floats, target: Statistics) -> Measurement:
        """To bound memory, equal pieces of the sample are aligned apart, and their moments pooled.

        The first images fill up the last piece.
        """
        most, values = self.model.rows[MEASURING], {"target": np.stack(target)}
        count = math.ceil(len(images) / most)
        size = math.ceil(len(images) / count) if self.model.any_batch else most
        pieces = np.resize(np.arange(len(images)), (count, size))
        outputs = zip(*(self._measuring(images[rows], values) for rows in pieces), strict=True)
        logits, means, variances = map(np.stack, outputs)
        own = Statistics(means.mean(0), variances.mean(0) + means.var(0))
        scale, shift = np.split(self.model.source, 2)
        correction = np.concatenate(chained(aligned(own, target, self._strength), (scale, shift)))
        starts = self._widths.cumsum() - self._widths
        by_point = np.add.reduceat(gaps.by_channel(own, target), starts, 1) / self._widths
        return Measurement(
            np.concatenate(logits)[: len(images)],
            exact=size == len(images),
            correction=correction.astype(np.float32),
            gaps=by_point[:, [point["strength"] > 0 for point in self.model.points]],
        )

    def early(self, correction: Floats) -> Floats:
        """That correction at the early points, and the frozen model's at the others."""
        return np.where(np.tile(self._early, 2), correction, self.model.source)
