"""A t-SNE map of a run's batch-mean features."""

import math

import numpy as np
from numpy.typing import NDArray

from staysharp.bench.results import Row, Run
from staysharp.errors import import_extra

MOST_POINTS = 600
_FEWEST_POINTS = 5


def feature_map(run: Run) -> tuple[list[Row], NDArray[np.float32]] | None:
    """Evenly spaced batches and their places in the plane, or None if too few have distinct features."""
    rows, features = run.features()
    usable = np.flatnonzero(np.isfinite(features).all(axis=1))
    usable = usable[:: math.ceil(len(usable) / MOST_POINTS) or 1]
    features = features[usable]
    if features.shape[1] < 2 or len(np.unique(features, axis=0)) < _FEWEST_POINTS:
        return None
    tsne = import_extra("sklearn.manifold", "report").TSNE(
        perplexity=min(30, (len(usable) - 1) / 3), max_iter=500, random_state=0
    )
    return [rows[index] for index in usable], tsne.fit_transform(features)
