"""Every kind of input becomes frames: one per picture, readable or not."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from staysharp.errors import InputError
from staysharp.streams.images import UnreadableImageError, full_size
from staysharp.tasks.findings import View
from staysharp.zoo import Classifier, Preprocessing

LARGEST_MEMBER = 2**28
"""Bytes of one member of an archive, or of one image of an array."""
MOST_UNREADABLE = 10_000
"""Unreadable frames that may wait for one batch to fill."""


class Region(NamedTuple):
    """A rectangle of the upright picture, in pixels from its top left corner."""

    x: int
    y: int
    width: int
    height: int

    def cut(self, image: Image.Image) -> Image.Image:
        right, bottom = self.x + self.width, self.y + self.height
        if right > image.width or bottom > image.height:
            raise InputError(
                f"--roi {','.join(map(str, self))} reaches outside the picture, which is {image.width} wide "
                f"and {image.height} high"
            )
        return image.crop((self.x, self.y, right, bottom))


@dataclass(frozen=True)
class Frame:
    """A reader gives it `load` or an `error`. Once `loaded`, it has `pixels` (uint8 CHW) or an `error`."""

    name: str
    load: Callable[[int], Image.Image] | None = None
    """Takes the shortest side that is needed, or 0 for the full size, and returns the RGB picture."""
    pixels: Tensor | None = None
    error: str = ""
    number: int | None = None
    time: float | None = None
    label: int | None = None
    stamp: str = ""
    urgent: bool = False
    """Whether its answer must not wait for further input."""
    view: View | None = None

    def loaded(self, preprocessing: Preprocessing, region: Region | None = None) -> Frame:
        if self.load is None:
            return self
        try:
            image = self.load(0 if region else max(preprocessing.resized))
            pixels = preprocessing.prepare(region.cut(image) if region else image)
            return replace(self, load=None, pixels=pixels, view=View.of(full_size(image), region))
        except InputError as error:
            cause = error.cause if isinstance(error, UnreadableImageError) else str(error)
            return replace(self, load=None, error=cause)

    @property
    def title(self) -> str:
        number = "" if self.number is None else f", frame {self.number}"
        return self.name + number + ("" if self.time is None else f" at {self.time:.2f} s")


@dataclass
class Cursor:
    """How many frames have been answered, and a checksum of their stamps."""

    rows: int = 0
    checksum: int = 0

    def advance(self, stamps: Iterable[str]) -> Cursor:
        for each in stamps:
            self.rows, self.checksum = self.rows + 1, zlib.crc32(ascii(each).encode(), self.checksum)
        return self


@dataclass
class Source:
    """The input of a run."""

    total: int | None = None
    columns: tuple[str, ...] = ()
    """Which of `frame` and `time` its rows have."""
    order: NDArray[np.int64] | None = None
    """The row of each frame in the output, if that is not the order in which they come."""
    unscored: str = "the images are not in class folders."
    """Why its frames have no labels, if they have none."""
    notes: list[str] = field(default_factory=list)
    region: Region | None = None
    """The part of each picture that the model sees."""
    stride: int = 1
    """Of numbered frames, only the multiples of this are given."""

    def opened(self) -> AbstractContextManager[None]:
        """Surrounds the use of `frames`."""
        return nullcontext()

    def losses(self) -> tuple[int, int]:
        """How many frames were dropped, and connections made again, since the last call."""
        return 0, 0

    def identity(self) -> str:
        """Tells this input from another at the same place, as far as `begins_with` does not."""
        return ""

    def begins_with(self, cursor: Cursor) -> bool:
        """Whether the frames that were answered before are the first of this input."""
        return True

    def find_labels(self, classifier: Classifier) -> None:
        """Give the frames their labels and clear `unscored`, where the input has any."""

    def unloaded(self) -> Iterator[Frame]:
        """Every frame from the first, on each call. One can be loaded until the next is asked for."""
        raise NotImplementedError

    def frames(self, preprocessing: Preprocessing, start: int = 0) -> Iterator[Frame]:
        """The loaded frames, without the first `start`."""
        return (frame.loaded(preprocessing, self.region) for frame in islice(self.unloaded(), start, None))


def stamp(path: Path, name: str) -> str:
    """Changes when the file does, without reading it."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return name
    return f"{name} {status.st_size} {status.st_mtime_ns}"


def in_batches(frames: Iterable[Frame], batch_size: int) -> Iterator[Sequence[Frame]]:
    """Group frames by `batch_size` readable ones, so that an unreadable file changes no other prediction."""
    batch: list[Frame] = []
    readable = 0
    for frame in frames:
        batch.append(frame)
        readable += frame.pixels is not None
        if readable == batch_size or frame.urgent or len(batch) - readable == MOST_UNREADABLE:
            yield batch
            batch, readable = [], 0
    if batch:
        yield batch
