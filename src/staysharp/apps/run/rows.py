"""What became of each frame, and how that is written as CSV or JSON Lines."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from staysharp.apps.run.frames import Frame
from staysharp.spreadsheet import as_text

GUESS = ("class_index", "class_name", "confidence")


class Guess(NamedTuple):
    class_index: int
    confidence: float


class Finding(NamedTuple):
    """Labels, a mask or boxes."""

    cells: Mapping[str, Any]
    change: float | None
    """The share in which it differs from the frozen model's, where that is known."""
    drawn: Callable[[], dict[str, Any]]
    """Each model's picture and caption."""


@dataclass(frozen=True)
class Row:
    """It has `guesses`, the likeliest first, or a `finding`, or an `error`. `frozen` is there where it is known."""

    frame: Frame
    guesses: Sequence[Guess] = ()
    reset: bool = False
    error: str = ""
    frozen: Guess | None = None
    adapted: bool = False
    skipped: bool = False
    sampled: bool = True
    """Whether it is of the even sample in which every row has `frozen`."""
    shadowing: Sequence[Guess] | None = None
    """The frozen model's guesses, if they are given in place of the adapter's."""
    finding: Finding | None = None

    @property
    def given(self) -> Sequence[Guess]:
        return self.guesses if self.shadowing is None else self.shadowing

    @property
    def change(self) -> float | None:
        """The share of its answer that differs from the frozen model's, where that is known."""
        if self.guesses and self.frozen:
            return int(self.frozen.class_index != self.guesses[0].class_index)
        return self.finding.change if self.finding else None

    @property
    def changed(self) -> bool:
        return bool(self.change)


@dataclass(frozen=True)
class JsonLines:
    """One object per row. `extras` are the source's own columns."""

    class_names: Sequence[str] | None
    extras: Sequence[str]
    top_k: int
    shadow: bool = False
    brief: bool = False
    """Whether it lacks the columns from `adapted` on, as the rows of earlier versions do."""
    columns: Sequence[str] = ()
    """Those of a finding, which take the place of guesses: the answer's, and then any other model's."""

    def header(self) -> bytes:
        return b""

    def record(self, row: Row) -> bytes:
        top = {"top": list(map(self._guess, row.given))} if self.top_k > 1 else {}
        return f"{json.dumps(self._fields(row) | top | self._comparison(row))}\n".encode()

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """The whole records of a file, its header included, but not a last one that was cut short."""
        return (line for line in lines if line.endswith(b"\n"))

    def is_about(self, record: bytes, frame: Frame) -> bool:
        """Whether the record has this frame's `file`."""
        return record.startswith(json.dumps({"file": frame.name}).removesuffix("}").encode())

    def _fields(self, row: Row) -> dict[str, Any]:
        frame = row.frame
        extras = {"frame": frame.number, "time": None if frame.time is None else round(frame.time, 6)}
        answer = _found(row, self.columns[:1]) or self._guess(next(iter(row.given), None))
        outcome = answer | {"reset": row.reset, "error": row.error or None}
        return {"file": frame.name} | outcome | {name: extras[name] for name in self.extras}

    def _comparison(self, row: Row) -> dict[str, Any]:
        fields = {"adapted": row.adapted and not self.shadow, "skipped": row.skipped}
        if self.columns:
            return fields | _found(row, self.columns[1:])
        beside = {"frozen": row.frozen} | ({"adapted": next(iter(row.guesses), None)} if self.shadow else {})
        guesses = {
            f"{model}_{k}": v for model, guess in beside.items() for k, v in self._guess(guess).items()
        }
        return {} if self.brief else fields | guesses

    def _guess(self, guess: Guess | None) -> dict[str, Any]:
        if guess is None:
            return dict.fromkeys(GUESS)
        index, confidence = guess
        name = self.class_names[index] if self.class_names else None
        return dict(zip(GUESS, (index, name, round(confidence, 6)), strict=True))


class Csv(JsonLines):
    """The same fields as cells, with three more for each further guess."""

    def header(self) -> bytes:
        further = [f"{name}_{rank}" for rank in range(2, self.top_k + 1) for name in GUESS]
        empty = Row(Frame(""))
        return _line([*self._fields(empty), *further, *self._comparison(empty)])

    def record(self, row: Row) -> bytes:
        guesses: Sequence[Guess | None] = row.given[1:] or [None] * (self.top_k - 1)
        further = [value for guess in guesses for value in self._guess(guess).values()]
        return _line([*self._fields(row).values(), *further, *self._comparison(row).values()])

    def records(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        record = b""
        for line in super().records(lines):
            record += line
            if record.count(b'"') % 2 == 0:  # else the line ended inside a quoted cell
                yield record
                record = b""

    def is_about(self, record: bytes, frame: Frame) -> bool:
        return record.startswith(_line([frame.name, ""]).removesuffix(b"\r\n"))


FORMATS = {"csv": Csv, "jsonl": JsonLines}


def _found(row: Row, columns: Sequence[str]) -> dict[str, Any]:
    return {name: row.finding.cells.get(name) if row.finding else None for name in columns}


def _line(values: Iterable[Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerow(map(_cell, values))
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float):
        return f"{value:.6f}"
    return int(value) if isinstance(value, bool) else value
