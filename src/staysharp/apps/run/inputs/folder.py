"""A folder of images."""

import io
import os
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from staysharp.apps.run.frames import Cursor, Frame, Source, stamp
from staysharp.errors import StaysharpError
from staysharp.streams.images import read_image
from staysharp.streams.labels import class_indices
from staysharp.zoo import Classifier, Preprocessing

DECODE_CHUNK = 64


class Folder(Source):
    """Takes `files` in their order, or in a seeded random one. It packs their names into one string."""

    total: int

    def __init__(
        self,
        path: Path,
        files: Sequence[Path],
        shuffle_seed: int | None = None,
        threads: int = 1,
        bit_depth: int | None = None,
    ) -> None:
        super().__init__(total=len(files))
        if shuffle_seed is not None:
            self.order = np.random.default_rng(shuffle_seed).permutation(len(files))
        self._path, self._threads, self._bit_depth = path, threads, bit_depth
        self._labels: dict[str, int] = {}
        names, self._offsets = io.BytesIO(), array("q", [0])
        for file in files:
            names.write(os.fsencode("/".join(file.parts)))
            self._offsets.append(names.tell())
        self._names = names.getvalue()

    def find_labels(self, classifier: Classifier) -> None:
        """Take each file's class from the top-level folder that it lies in, or note why that fails."""
        outside = (name for name in self._listing() if "/" not in name)
        loose = next((name for name in outside if os.path.isfile(self._path / name)), None)  # noqa: PTH113
        folders = dict.fromkeys(name.partition("/")[0] for name in self._listing() if "/" in name)
        if folders and loose:
            self.unscored = f"{loose!r} is not in a class folder."
        elif folders:
            try:
                self._labels, self.unscored = class_indices(list(folders), classifier), ""
            except StaysharpError as error:
                self.unscored = str(error)

    def identity(self) -> str:
        return "" if self.order is None else f"{self.total} shuffled"

    def begins_with(self, cursor: Cursor) -> bool:
        stamps = (stamp(self._path / name, name) for name in self._listing(0, cursor.rows))
        return Cursor().advance(stamps) == cursor

    def unloaded(self) -> Iterator[Frame]:
        return map(self._frame, self._listing())

    def frames(self, preprocessing: Preprocessing, start: int = 0) -> Iterator[Frame]:
        def read(name: str) -> Frame:
            return replace(self._frame(name), stamp=stamp(self._path / name, name)).loaded(
                preprocessing, self.region
            )

        share = max(
            1, DECODE_CHUNK // self._threads
        )  # handing over each file would cost as much as a small one

        def read_share(first: int) -> list[Frame]:
            return list(map(read, self._listing(first, first + share)))

        with ThreadPoolExecutor(self._threads) as pool:
            for first in range(start, self.total, share * self._threads):
                for frames in pool.map(read_share, range(first, first + share * self._threads, share)):
                    yield from frames

    def _frame(self, name: str) -> Frame:
        load = partial(read_image, self._path / name, bit_depth=self._bit_depth)
        return Frame(name, load, label=self._labels.get(name.partition("/")[0]))

    def _listing(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        for row in (range(self.total) if self.order is None else self.order)[start:stop]:
            yield os.fsdecode(self._names[self._offsets[row] : self._offsets[row + 1]])
