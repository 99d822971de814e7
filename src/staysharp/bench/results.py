"""The stored form of a benchmark's results.

DIR/bench.json                  marks the directory, and holds the format's version
DIR/runs/NAME/trace.jsonl       one `Row` per batch, appended as the run goes
DIR/runs/NAME/features.f32      batch-mean features of the rows marked `sampled`, little-endian float32
DIR/runs/NAME/run.json          a `Run`; written last, so only a complete run has one
"""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from staysharp.atomic import replacing
from staysharp.errors import StateError

FORMAT = 1
MARKER, RUNS = "bench.json", "runs"
RECORD, TRACE, FEATURES = "run.json", "trace.jsonl", "features.f32"


@dataclass(frozen=True)
class Row:
    """What happened on one batch."""

    batch: int
    domain: str
    segment: int  # rises by one at each true boundary
    images: int
    correct: int
    updated: bool = False
    reset: bool = False
    reset_before: bool = False  # the reset came before this batch's prediction, not after its update
    signals: dict[str, float] = field(default_factory=dict)  # only those computed on this batch; finite
    severity: float | None = None
    sampled: bool = False  # its mean features are stored

    @property
    def reset_takes_effect(self) -> int:
        """The first batch predicted after this row's reset."""
        return self.batch if self.reset_before else self.batch + 1


@dataclass(frozen=True)
class Score:
    """How many of some images were classified correctly."""

    images: int
    correct: int

    @property
    def accuracy(self) -> float:
        """In percent."""
        return 100 * self.correct / self.images


@dataclass(frozen=True)
class Detection:
    """A trigger's resets, compared with the stream's true boundaries."""

    boundaries: int
    hits: int
    false_alarms: int
    mean_delay: float | None  # in batches, over the hits


@dataclass(frozen=True)
class Run:
    """A complete run. Runs that differ only in `seed` are repeats of one experiment."""

    folder: Path
    method: str
    reset: str  # the policy in force: "periodic" for rdumb, "none" for plain tent
    stream: str
    seed: int
    model: str  # "name@fingerprint", so that other weights never look the same
    data: str  # likewise
    generated: bool  # the corruptions were made here, not read from official files
    method_options: dict[str, Any]  # those given to the method, policy and optimizer
    stream_options: dict[str, Any]  # those given to the stream, and the batch size
    config: dict[str, Any]  # in full: job, fingerprints, adapter, stream, versions, machine
    score: Score
    domains: dict[str, Score]  # in order of first appearance
    batches: int
    resets: int
    detection: Detection | None  # None where the boundaries are unknown
    calibration_error: float  # expected calibration error, in percent
    adapter_seconds: float
    total_seconds: float
    peak_memory_mb: float | None  # None where the system cannot tell
    trainable_parameters: int
    stored_parameters: int

    @property
    def accuracy(self) -> float:
        """In percent, over all images."""
        return self.score.accuracy

    @property
    def images_per_s(self) -> float:
        """The adapter's speed, without the time spent waiting for images."""
        return self.score.images / self.adapter_seconds

    def trace(self) -> Iterator[Row]:
        """Read the rows lazily: a long run has over 100,000."""
        count = 0
        for row in read_trace(self.folder):
            count += 1
            yield row
        if count != self.batches:
            raise StateError(f"{self.folder / TRACE} is damaged: it has {count} of {self.batches} batches.")

    def features(self) -> tuple[list[Row], NDArray[np.float32]]:
        """An evenly spaced sample of batches, and a matrix with each one's mean features. May be empty."""
        rows = [row for row in self.trace() if row.sampled]
        if not rows:
            return rows, np.empty((0, 0), np.float32)
        values = np.fromfile(self.folder / FEATURES, dtype="<f4")
        if not values.size or values.size % len(rows):
            raise StateError(f"{self.folder / FEATURES} is damaged: it does not match the trace.")
        return rows, values.reshape(len(rows), -1)

    def write(self) -> None:
        """Mark the run as complete. Its trace must be on disk already."""
        record = asdict(self)
        del record["folder"]
        _write_json(self.folder / RECORD, record)


class TraceWriter:
    """Appends to a run's trace, after dropping whatever was written past `position`."""

    def __init__(self, folder: Path, position: tuple[int, int] = (0, 0)) -> None:
        paths = folder / TRACE, folder / FEATURES
        for path, size in zip(paths, position, strict=True):
            path.touch()
            if path.stat().st_size < size:
                raise StateError(f"{path} is shorter than its checkpoint says.")
            os.truncate(path, size)
        self._rows, self._features = (path.open("ab") for path in paths)

    def append(self, row: Row, features: NDArray[np.float32] | None = None) -> None:
        """Add a batch. `features` go with the rows marked `sampled`."""
        self._rows.write(json.dumps(vars(row), separators=(",", ":")).encode() + b"\n")
        if features is not None:
            self._features.write(features.astype("<f4").tobytes())

    def sync(self) -> tuple[int, int]:
        """Put everything on disk, and return the position to resume from."""
        for file in self._rows, self._features:
            file.flush()
            os.fsync(file.fileno())
        return self._rows.tell(), self._features.tell()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._rows, self._features:
            pass


def claim_directory(directory: Path) -> None:
    """Make `directory` ready for runs. Refuse one where they would overwrite something else."""
    taken = [name for name in ("summary.csv", "domains.csv", RUNS) if (directory / name).exists()]
    if (directory / MARKER).exists():
        _read_json(directory / MARKER)
    elif taken:
        raise StateError(f"{directory / taken[0]} was not written by staysharp bench. Choose another output.")
    else:
        directory.mkdir(parents=True, exist_ok=True)
        _write_json(directory / MARKER, {})
    (directory / RUNS).mkdir(exist_ok=True)


def is_complete(folder: Path) -> bool:
    """Whether the run in `folder` reached the end of its stream."""
    return (folder / RECORD).exists()


def read_runs(directory: Path) -> list[Run]:
    """Every complete run in a results directory, by stream, method, reset and seed."""
    runs = [read_run(folder) for folder in _run_folders(directory) if is_complete(folder)]
    return sorted(runs, key=lambda run: (run.stream, run.method, run.reset, run.seed, run.folder.name))


def unfinished_runs(directory: Path) -> list[str]:
    """The names of runs that were started and are still going, were stopped, or failed."""
    return [folder.name for folder in _run_folders(directory) if not is_complete(folder)]


def read_run(folder: Path) -> Run:
    """The complete run in `folder`."""
    record = _read_json(folder / RECORD)
    try:
        record["score"] = Score(**record["score"])
        record["domains"] = {name: Score(**score) for name, score in record["domains"].items()}
        record["detection"] = record["detection"] and Detection(**record["detection"])
        return Run(folder=folder, **record)
    except (KeyError, TypeError) as error:
        raise StateError(f"{folder / RECORD} is damaged: {error}") from error


def read_trace(folder: Path) -> Iterator[Row]:
    """The rows written so far in `folder`."""
    with (folder / TRACE).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield Row(**json.loads(line))
            except (ValueError, TypeError) as error:
                raise StateError(f"{folder / TRACE} is damaged at line {number}.") from error


def _run_folders(directory: Path) -> list[Path]:
    if not (directory / MARKER).is_file():
        raise StateError(f"{directory} holds no results of staysharp bench.")
    _read_json(directory / MARKER)
    return sorted(folder for folder in (directory / RUNS).glob("[!.]*") if folder.is_dir())


def _write_json(path: Path, record: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, **record}, indent=1) + "\n", encoding="utf-8")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = record.pop("format") > FORMAT
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StateError(f"{path} is damaged, or was not written by staysharp bench.") from error
    if newer:
        raise StateError(f"{path} has a newer format than this version of staysharp reads. Upgrade it.")
    return record
