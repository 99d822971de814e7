"""The output of a run: one CSV row per input."""

import csv
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from staysharp.atomic import replacing
from staysharp.errors import OptionError
from staysharp.spreadsheet import as_text

COLUMNS = ("file", "class_index", "class_name", "confidence", "reset", "error")


@dataclass(frozen=True)
class Row:
    """What became of one frame. `frozen_index` is the frozen model's class, where it was asked for."""

    position: int
    file: str
    class_index: int | None = None
    confidence: float | None = None
    reset: bool = False
    error: str = ""
    frozen_index: int | None = None


class RowWriter:
    """Writes rows by position, holding back any that come early."""

    def __init__(self, file: TextIO, class_names: Sequence[str] | None) -> None:
        self._csv = csv.writer(file)
        self._class_names = class_names
        self._early: dict[int, Row] = {}
        self._written = 0
        self._csv.writerow(COLUMNS)

    def add(self, row: Row) -> None:
        self._early[row.position] = row
        while self._written in self._early:
            self._write(self._early.pop(self._written))
            self._written += 1

    def _write(self, row: Row) -> None:
        name = self._class_names[row.class_index] if self._class_names and row.class_index is not None else ""
        confidence = "" if row.confidence is None else f"{row.confidence:.6f}"
        self._csv.writerow(
            (
                as_text(row.file),
                row.class_index,
                as_text(name),
                confidence,
                int(row.reset),
                as_text(row.error),
            )
        )


@contextmanager
def writing_rows(path: Path, class_names: Sequence[str] | None) -> Iterator[RowWriter]:
    """Yield a writer whose file appears at `path` only if the block succeeds."""
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        yield RowWriter(file, class_names)


def require_writable(path: Path, *, overwrite: bool) -> None:
    """Refuse a destination now, not after hours of work."""
    if path.exists() and not path.is_file():
        raise OptionError(f"{path} is not a regular file. Name a file to write.")
    if path.exists() and not overwrite:
        raise OptionError(f"{path} exists already. Choose another --output, or pass --overwrite.")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OptionError(f"Cannot write {path}: its folder is missing or read-only.")
