"""Labels for video, as ranges of frames."""

import hashlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from staysharp.errors import InputError
from staysharp.streams.labels import caseless
from staysharp.streams.tables import Record, classes_in, read_table
from staysharp.zoo import Classifier

COLUMNS = {
    "file": ("video", "clip", "filename", "file name", "path"),
    "first": ("first frame", "start", "start frame", "frame start", "from", "from frame"),
    "last": ("last frame", "end", "end frame", "frame end", "to", "to frame"),
    "label": ("class", "class name", "class index"),
}


class Range(NamedTuple):
    first: int
    last: int
    label: int
    line: int


class Ranges:
    """The label file's ranges for each of `files`, which are named as in the rows. Both ends are included."""

    def __init__(self, path: Path, files: Sequence[str], classifier: Classifier) -> None:
        records = [each for each in read_table(path, COLUMNS, ["file"], needs_header=False) if each["label"]]
        found, named = defaultdict[str, list[Range]](list), cache(lambda name: _named(name, files))
        others: list[Record] = []
        for record, label in zip(records, classes_in(records, "label", classifier), strict=True):
            first, last = record.whole_number("first"), record.whole_number("last")
            if last < first:
                raise record.refusal(f"the range ends at frame {last}, before it begins at {first}.")
            meant = named(record["file"])
            if len(meant) > 1:
                raise record.refusal(
                    f"it could be about {meant[0]} or {meant[1]}. Say which in the column file."
                )
            if meant:
                found[meant[0]].append(Range(first, last, label, record.line))
            else:
                others.append(record)
        stray = (
            f"line {others[0].line} is about {others[0]['file']!r}"
            if others
            else "it has no row with a label"
        )
        if not found:
            raise InputError(f"{path} labels no frame of the input: {stray}.")
        self.notes = [f"Rows of {path} for other files: {len(others)}; {stray}."] if others else []
        self._ranges = {file: _disjoint(path, ranges) for file, ranges in sorted(found.items())}

    def label(self, file: str, frame: int) -> int | None:
        ranges = self._ranges.get(file, [])
        place = bisect_right(ranges, frame, key=lambda each: each.first)
        return ranges[place - 1].label if place and frame <= ranges[place - 1].last else None

    def fingerprint(self) -> str:
        """Of the labels, however the file is saved."""
        labels = {file: [each[:3] for each in ranges] for file, ranges in self._ranges.items()}
        return hashlib.sha256(ascii(labels).encode()).hexdigest()[:16]


def _named(name: str, files: Sequence[str]) -> list[str]:
    """The files that a cell may mean. Case, the extension and leading folders may differ."""
    if not name or name in files:
        return [name] if name else list(files)
    typed = PurePosixPath(caseless(name).replace("\\", "/")).parts[::-1]

    def fits(path: PurePosixPath) -> bool:
        endings = (path.parts[::-1], path.with_suffix("").parts[::-1])
        return any(ending[: len(typed)] == typed[: len(ending)] for ending in endings)

    return [file for file in files if fits(PurePosixPath(caseless(file)))]


def _disjoint(path: Path, ranges: list[Range]) -> list[Range]:
    """In order, with each range cut back to the frames that the earlier ones leave."""
    kept: list[Range] = []
    for each in sorted(ranges):
        if kept and each.first <= kept[-1].last and each.label != kept[-1].label:
            raise InputError(
                f"{path}, line {each.line}: frame {each.first} has another class on line {kept[-1].line}. "
                "A range includes its last frame."
            )
        if not kept or each.last > kept[-1].last:
            kept.append(each._replace(first=max(each.first, kept[-1].last + 1)) if kept else each)
    return kept
