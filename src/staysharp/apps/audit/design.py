"""A sample of a run's rows, in two strata: the answers that adapting changed, and the others."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from staysharp.domains import Array

LEAST_CHANGED, MOST_CHANGED, PER_SHARE = 0.3, 0.8, 6
RARE = 0.02
GOLDEN = (math.sqrt(5) - 1) / 2
Indices = NDArray[np.intp]


class Answers(NamedTuple):
    """Both models' classes and confidences, for each row of a run or of a random part of it."""

    adapted: Indices
    confidence: Array
    frozen: Indices
    frozen_confidence: Array


class Pick(NamedTuple):
    place: int
    """Among the `Answers`."""
    adapted: int
    frozen: int
    weight: float
    """1 / the chance that it was picked."""
    controls: list[float]
    """What is known of it without a label. Each has the mean 0 over its stratum."""


@dataclass(frozen=True)
class Design:
    """Of the run's `rows`, both answers were known for `same` + `changed`. Any start of `picks` is a sample too."""

    rows: int
    same: int
    changed: int
    picks: list[Pick]


def draw(answers: Answers, rows: int, count: int, random: np.random.Generator) -> Design:
    """If a share p of the answers changed, those get 6p of the picks, but from 30% to 80%.

    Only they tell about the gain, whose interval shrinks by about √(p / their share of the picks). The others
    are needed for accuracy and recall.
    """
    differs = answers.adapted != answers.frozen
    same, changed = np.flatnonzero(~differs), np.flatnonzero(differs)
    count = min(count, len(differs))
    wanted = round(count * np.clip(PER_SHARE * differs.mean(), LEAST_CHANGED, MOST_CHANGED))
    of_changed = max(min(wanted, len(changed)), count - len(same))
    strata = ((changed, of_changed), (same, count - of_changed))
    placed = [
        ((place + 0.5) / size, pick)
        for members, size in strata
        if size
        for place, pick in enumerate(_within(answers, members, size, random))
    ]
    return Design(rows, len(same), len(changed), [pick for _, pick in sorted(placed)])


def _within(answers: Answers, members: Indices, count: int, random: np.random.Generator) -> list[Pick]:
    """Systematic sampling along thirds of confidence, then classes. Rare classes and doubt raise a row's chance."""
    adapted, frozen = answers.adapted[members], answers.frozen[members]
    confidence, frozen_confidence = answers.confidence[members], answers.frozen_confidence[members]
    classes = max(answers.adapted.max(), answers.frozen.max()) + 1
    own, other = (
        np.bincount(each, minlength=classes) / len(each) + RARE for each in (answers.adapted, answers.frozen)
    )
    overuse = other[frozen] / own[frozen]  # a shift drives the frozen model into a few classes
    controls = np.column_stack([_ranks(each) for each in (confidence, frozen_confidence, overuse)])
    sizes = own[adapted] ** -0.5 * (1 - controls[:, 0]) if adapted[0] == frozen[0] else np.ones(len(members))
    chances = _chances(sizes, count)
    order = np.lexsort((confidence, adapted, np.floor(3 * (controls[:, 0] + 0.5))))
    points = random.random() + np.arange(count)
    chosen = order[np.searchsorted(chances[order].cumsum()[:-1], points, "right")]
    spread = np.argsort((random.random() + GOLDEN * np.arange(count)) % 1)
    return [
        Pick(
            int(members[at]), int(adapted[at]), int(frozen[at]), 1 / float(chances[at]), controls[at].tolist()
        )
        for at in chosen[spread]
    ]


def _ranks(values: Array) -> Array:
    """From −½ to ½, with ties alike. Ranks do not need a model's confidence to be calibrated."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse] / len(values) - 0.5


def _chances(sizes: Array, count: int) -> Array:
    """In proportion to `sizes` as far as none exceeds 1, with the sum `count`."""
    chances = sizes * count / sizes.sum()
    while chances.max() > 1:
        free = chances < 1
        chances[~free] = 1
        chances[free] = sizes[free] * (count - (~free).sum()) / max(sizes[free].sum(), 1e-12)
    return chances
