"""Where the rows go, and how much of them is known to be there."""

import os
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from staysharp.atomic import replacing
from staysharp.errors import OptionError
from staysharp.predict.rows import JsonLines, Row
from staysharp.predict.settings import STANDARD


@dataclass
class Extent:
    """The first `size` bytes of an output. The checksum does not depend on the order of the records."""

    size: int = 0
    checksum: int = 0

    def add(self, record: bytes) -> None:
        self.size, self.checksum = self.size + len(record), self.checksum + zlib.crc32(record)


def measure(path: Path, layout: JsonLines, limit: int | None = None) -> Extent:
    """The whole records in a file, up to `limit` bytes."""
    extent = Extent()
    if path.is_file():
        with path.open("rb") as file:
            for record in layout.records(file):
                if limit is not None and extent.size >= limit:
                    break
                extent.add(record)
    return extent


@dataclass(frozen=True)
class Writer:
    file: BinaryIO
    layout: JsonLines
    extent: Extent

    def write(self, rows: Iterable[Row]) -> None:
        self.add(map(self.layout.record, rows))

    def add(self, records: Iterable[bytes]) -> None:
        for record in records:
            self.file.write(record)
            self.extent.add(record)
        self.file.flush()


@contextmanager
def appending(path: Path, layout: JsonLines, extent: Extent) -> Iterator[Writer]:
    """Go on after `extent`, which follows what is written. Whatever lies beyond it now is dropped."""
    if path == STANDARD:
        writer = Writer(sys.stdout.buffer, layout, extent)
        writer.add([layout.header()])
        yield writer
        return
    with path.open("ab") as file:
        file.truncate(extent.size)
        writer = Writer(file, layout, extent)
        writer.add([] if extent.size else [layout.header()])
        yield writer


def sync(path: Path) -> None:
    if path != STANDARD and path.exists():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def publish(partial: Path, path: Path, layout: JsonLines, order: NDArray[np.int64] | None) -> None:
    """Give the finished rows their name, with the nth of them moved to row `order[n]`."""
    if order is None:
        sync(partial)
        partial.replace(path.resolve())
        return
    with partial.open("rb") as file, replacing(path) as scratch, scratch.open("wb") as ordered:
        ordered.write(file.read(len(layout.header())))
        offsets = array("q", [file.tell()])
        for record in layout.records(file):
            offsets.append(offsets[-1] + len(record))
        for index in order.argsort():
            file.seek(offsets[index])
            ordered.write(file.read(offsets[index + 1] - offsets[index]))
    partial.unlink()


def require_writable(path: Path, *, overwrite: bool, option: str = "--output") -> None:
    """Refuse a destination now, not after hours of work."""
    if path.exists() and not path.is_file():
        raise OptionError(f"{path} is not a regular file. Name a file to write.")
    if path.exists() and not overwrite:
        raise OptionError(f"{path} exists already. Choose another {option}, or pass --overwrite.")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OptionError(f"Cannot write {path}: its folder is missing or read-only.")
