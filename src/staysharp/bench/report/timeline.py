"""One run's trace, reduced to what a plot can show. Its size does not depend on the run's length."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from staysharp.bench.results import Measured, Run

BINS = 400
MOST_BANDS = 1000
_STEADY_IMAGES = 500  # accuracy on fewer is mostly noise
_FEWEST_POINTS = 60
MOST_DISTINCT_BANDS = 64  # more are too narrow to tell apart, so accuracy shows only the trend across them


@dataclass(frozen=True)
class Band:
    """Consecutive batches of one domain."""

    domain: str
    start: int
    stop: int


@dataclass(frozen=True)
class Timeline:
    batches: int
    window: int  # batches behind each point of `accuracy`, at most
    accuracy: NDArray[np.float64]  # rows of (batch, percent)
    bands: list[Band]
    resets: NDArray[np.int64]  # rows of (batch, number of resets that this mark stands for)
    signals: dict[str, NDArray[np.float64]]  # rows of (batch, value, threshold or NaN)


def read_timeline(run: Run, signals: set[str]) -> Timeline:
    """Read the trace once, keeping the named signals and any other that comes with a threshold."""
    counts, domains, resets = [], [], []
    values = defaultdict(list)
    for row in run.trace():
        score = run.domains.get(row.domain, run.score)
        correct = row.images * score.accuracy / 100 if isinstance(score, Measured) else row.correct
        counts.append((row.images, correct))
        domains.append(row.domain)
        if row.reset:
            resets.append(row.batch)
        for name, value in row.signals.items():
            threshold = row.signals.get(f"{name}_threshold", math.nan)
            if name in signals or not math.isnan(threshold):
                values[name].append((row.batch, value, threshold))

    batches, bands = len(counts), _bands(domains)
    steady = math.ceil(_STEADY_IMAGES * batches / run.score.images)
    distinct = len(bands) <= MOST_DISTINCT_BANDS
    points = BINS if distinct else _FEWEST_POINTS
    window = max(math.ceil(batches / points), min(steady, batches // _FEWEST_POINTS))
    spans = [(band.start, band.stop) for band in bands] if distinct else [(0, batches)]
    _, first, merged = np.unique(_bin(np.array(resets), batches), return_index=True, return_counts=True)
    return Timeline(
        batches=batches,
        window=window,
        accuracy=_accuracy(np.array(counts), spans, window),
        bands=bands,
        resets=np.column_stack([np.array(resets, np.int64)[first], merged]),
        signals={name: _extremes(np.array(rows), batches) for name, rows in values.items()},
    )


def _bin(positions: NDArray[np.float64], batches: int) -> NDArray[np.float64]:
    return positions * BINS // batches


def _bands(domains: list[str]) -> list[Band]:
    """The exact bands or, if there are too many, those of evenly spaced batches."""
    changes = sum(1 for _ in groupby(domains))
    stride = 1 if changes <= MOST_BANDS else math.ceil(len(domains) / MOST_BANDS)
    starts = [next(run) for _, run in groupby(range(0, len(domains), stride), domains.__getitem__)]
    stops = [*starts[1:], len(domains)]
    return [Band(domains[start], start, stop) for start, stop in zip(starts, stops, strict=True)]


def _accuracy(counts: NDArray[np.float64], spans: list[tuple[int, int]], window: int) -> NDArray[np.float64]:
    """Accuracy over windows, which do not cross from span to span."""
    starts = np.concatenate(
        [
            np.linspace(start, stop, math.ceil((stop - start) / window), endpoint=False, dtype=np.int64)
            for start, stop in spans
        ]
    )
    images, correct = np.add.reduceat(counts, starts).T
    middles = (starts + np.append(starts[1:], len(counts)) - 1) / 2
    return np.column_stack([middles, 100 * correct / images])


def _extremes(rows: NDArray[np.float64], batches: int) -> NDArray[np.float64]:
    """Keep each bin's lowest value, its highest, and the one furthest above its threshold."""
    if len(rows) <= 3 * BINS:
        return rows
    kept = set()
    starts = np.unique(_bin(rows[:, 0], batches), return_index=True)[1]
    for start, part in zip(starts, np.split(rows, starts[1:]), strict=True):
        _, values, thresholds = part.T
        excess = np.nan_to_num(values - thresholds, nan=-np.inf)
        kept |= {start + values.argmin(), start + values.argmax(), start + excess.argmax()}
    return rows[sorted(kept)]
