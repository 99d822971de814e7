"""Which pictures a segment shows, and in what order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from staysharp.streams.datasets import Integers
from staysharp.streams.mixes import Decks, Mixes, apportion
from staysharp.streams.orders import Order
from staysharp.streams.stream import seeded


class Scenes(NamedTuple):
    """For each picture in turn: which of the segment's domains it is from, its number there, and its label."""

    domains: Integers
    pictures: Integers
    labels: Integers


@dataclass(frozen=True)
class Subset:
    """The `chosen` pictures of each domain, once each."""

    chosen: Sequence[Integers]
    order: Order

    def scenes(self, labels: Sequence[Integers], key: tuple[int, int]) -> Scenes:
        return _arrange(self.chosen, labels, self.order, seeded(*key, "order"))


@dataclass(frozen=True)
class Dealt:
    """`counts` pictures of each domain, by class mix.

    Attributes:
        turns: The turn of the mixes with which each domain starts.
        every: The number of pictures after which the next turn comes.
        takes_first: Whether a class's pictures are dealt in the data's order, and not the seed's.
    """

    counts: Sequence[int]
    order: Order
    mixes: Mixes
    turns: Sequence[int]
    every: int
    takes_first: bool

    def scenes(self, labels: Sequence[Integers], key: tuple[int, int]) -> Scenes:
        decks = [
            Decks(
                row,
                np.arange(len(row)) if self.takes_first else seeded(key[0], "decks").permutation(len(row)),
            )
            for row in labels
        ]
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in self.counts])
        owners = np.repeat(np.arange(len(decks)), self.counts)[np.argsort(times, kind="stable")]
        stretches = []
        for change, first in enumerate(range(0, len(owners), self.every)):
            random = seeded(*key, "mix", change)
            totals = np.bincount(owners[first : first + self.every], minlength=len(decks))
            chosen = [
                deck.deal(apportion(self.mixes.shares(turn + change), int(total), random))
                for deck, turn, total in zip(decks, self.turns, totals, strict=True)
            ]
            stretches.append(_arrange(chosen, labels, self.order, random))
        return Scenes(*map(np.concatenate, zip(*stretches, strict=True)))


def _arrange(
    chosen: Sequence[Integers], labels: Sequence[Integers], order: Order, random: np.random.Generator
) -> Scenes:
    domains = np.repeat(np.arange(len(chosen)), [len(pictures) for pictures in chosen])
    shown = np.concatenate([row[pictures] for row, pictures in zip(labels, chosen, strict=True)])
    places = order(shown, random)
    return Scenes(domains[places], np.concatenate(chosen)[places], shown[places])
