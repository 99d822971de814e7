"""The order in which a segment shows its images. Each function returns a permutation of their positions."""

from collections.abc import Callable

import numpy as np

from staysharp.streams.datasets import Integers

Order = Callable[[Integers, np.random.Generator], Integers]

_SMALLEST_SLOT = 10
_ATTEMPTS = 10


def shuffled(labels: Integers, random: np.random.Generator) -> Integers:
    return random.permutation(len(labels))


def by_class(labels: Integers, random: np.random.Generator) -> Integers:
    """One class after another, each shuffled."""
    order = shuffled(labels, random)
    return order[np.argsort(labels[order], kind="stable")]


def dirichlet(labels: Integers, random: np.random.Generator, *, delta: float) -> Integers:
    """Deal each class over as many time slots as there are classes, and play each slot as runs of one class.

    Smaller `delta` gives longer runs. A deal that leaves a slot nearly empty is repeated, but only a few
    times, since small sets never succeed.
    """
    order = by_class(labels, random)
    counts = np.unique(labels, return_counts=True)[1]
    for _ in range(_ATTEMPTS):
        slots = _deal(counts, random, delta)
        if np.bincount(slots, minlength=len(counts)).min() >= _SMALLEST_SLOT:
            break
    runs, run_of_image = np.unique(labels[order] * len(counts) + slots, return_inverse=True)
    return order[np.lexsort((random.permutation(len(runs))[run_of_image], slots))]


def _deal(counts: Integers, random: np.random.Generator, delta: float) -> Integers:
    """The slot of each image, for images sorted by class."""
    held = np.zeros(len(counts), dtype=np.int64)
    capacity = counts.mean()
    slots = []
    for count in counts:
        # Drawing over the open slots equals zeroing the full ones, and cannot leave every share at zero.
        free = np.flatnonzero(held < capacity)
        shares = random.dirichlet(np.full(len(free), delta))
        cuts = np.floor(np.cumsum(shares)[:-1] * count + 1e-9).astype(np.int64)
        dealt = np.diff(cuts, prepend=0, append=count)
        held[free] += dealt
        slots.append(np.repeat(free, dealt))
    return np.concatenate(slots)
