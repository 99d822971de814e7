"""Paths of images, one per line, from a writer that may be waiting for each answer."""

import codecs
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from staysharp.apps.run.frames import Cursor, Frame, Source, stamp
from staysharp.apps.run.inputs.files import reader_of
from staysharp.errors import InputError
from staysharp.streams.images import read_image
from staysharp.zoo import Preprocessing

CHUNK = 2**20  # more than a pipe holds, so a shorter read means that nothing else is waiting
LONGEST_LINE = 2**15


class Lines(Source):
    """It can be read only once, so `begins_with` uses up the lines that `frames` is to leave out."""

    def __init__(self, file: Any, bit_depth: int | None = None) -> None:
        super().__init__(unscored="paths on standard input have no labels.")
        self._file, self._bit_depth = file, bit_depth
        self._rest = self._arriving()

    def identity(self) -> str:
        return self._opening

    def begins_with(self, cursor: Cursor) -> bool:
        return Cursor().advance(frame.stamp for frame in islice(self._rest, cursor.rows)) == cursor

    def unloaded(self) -> Iterator[Frame]:
        """Waits for the end of the input, and keeps its paths."""
        return iter(self._all)

    def frames(self, preprocessing: Preprocessing, start: int = 0) -> Iterator[Frame]:
        return (frame.loaded(preprocessing, self.region) for frame in self._rest)

    @cached_property
    def _all(self) -> list[Frame]:
        return list(self._rest)

    @cached_property
    def _opening(self) -> str:
        first = list(islice(self._rest, 1))
        self._rest = chain(first, self._rest)
        return first[0].stamp if first else ""

    def _arriving(self) -> Iterator[Frame]:
        unfinished = b""
        while True:
            try:
                chunk = self._file.read1(CHUNK)
            except KeyboardInterrupt:  # how a person ends a stream that has no end
                return
            *lines, unfinished = re.split(rb"[\r\n]", unfinished + (chunk or b"\n"))
            if b"\0" in chunk or len(unfinished) > LONGEST_LINE:
                raise InputError("Standard input must hold paths of images, one per line, in UTF-8.")
            names = [_meant(os.fsdecode(line.removeprefix(codecs.BOM_UTF8))) for line in lines]
            names = list(filter(None, names))
            for count, name in enumerate(names, 1):
                yield replace(self._frame(name), urgent=count == len(names) and len(chunk) < CHUNK)
            if not chunk:
                return

    def _frame(self, name: str) -> Frame:
        path = Path(name)
        frame = Frame(name, stamp=stamp(path, name))
        if reader_of(path):
            return replace(
                frame, error="not an image: name a video, an archive or an array on the command line"
            )
        return replace(frame, load=partial(read_image, path, bit_depth=self._bit_depth))


def _meant(line: str) -> str:
    """The path without the spaces and quotes that came with copying it, unless they are part of its name."""
    name = line.strip()
    if len(name) > 1 and name[0] == name[-1] == '"':
        name = name[1:-1].replace('""', '"').strip()
    elif len(name) > 1 and name[0] == name[-1] == "'":
        name = name[1:-1].replace("'\\''", "'")
    return line if name != line and os.path.lexists(line) else name
