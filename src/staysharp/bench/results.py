"""The stored form of a benchmark's results.

DIR/bench.json                  marks the directory, and holds the format's version
DIR/runs/NAME/trace.jsonl       one `Row` per batch, appended as the run goes
DIR/runs/NAME/features.f32      batch-mean features of the rows marked `sampled`, little-endian float32
DIR/runs/NAME/predictions.bin   one record of `predictions.layout` per image
DIR/runs/NAME/evidence.jsonl    in its place for labels, masks and boxes: each image's domain and evidence
DIR/runs/NAME/run.json          a `Run`; written last, so only a complete run has one

A run that was begun in format 1 has no predictions, and so no scores by class. Format 3 added `Measured`.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from staysharp.atomic import replacing
from staysharp.bench.predictions import Predictions, read_predictions
from staysharp.class_metrics import ClassScore, balanced_accuracy, macro_f1
from staysharp.errors import StateError

FORMAT = 3
MARKER, RUNS = "bench.json", "runs"
SUMMARY, DOMAINS, CLASSES = "summary.csv", "domains.csv", "classes.csv"
RECORD, TRACE, FEATURES, PREDICTIONS = "run.json", "trace.jsonl", "features.f32", "predictions.bin"
EVIDENCE = "evidence.jsonl"
SHORT_STREAM = 128  # images; on more, a method that has not adapted has declined to


IMPLIED_RESET = "domains"  # it is part of `auto`, and no other method can be given it


def pairing(method: str, reset: str) -> str:
    return method if reset == IMPLIED_RESET else f"{method}+{reset}"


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

    @property
    def figures(self) -> dict[str, float]:
        """By the name of their column."""
        return {"accuracy": self.accuracy}


@dataclass(frozen=True)
class Measured(Score):
    """For labels, masks or boxes: their `metrics` by name, of which the first stands in for accuracy."""

    metrics: dict[str, float]

    @property
    def accuracy(self) -> float:
        return next(iter(self.metrics.values()))

    @property
    def figures(self) -> dict[str, float]:
        return self.metrics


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
    calibration_error: float | None  # expected calibration error, in percent
    adapter_seconds: float
    total_seconds: float
    peak_memory_mb: float | None  # None where the system cannot tell
    trainable_parameters: int
    stored_parameters: int
    precision: str | None = None  # "float32" or "bfloat16", as it ran; None where that was not recorded
    class_names: list[str] | None = None  # by label, and distinct; an output's index where it has no name
    classes: dict[int, ClassScore] | None = None  # None for a run without predictions

    @property
    def frozen(self) -> bool:
        return self.method == "source"

    @property
    def accuracy(self) -> float:
        """In percent, over all images."""
        return self.score.accuracy

    @property
    def metric(self) -> str:
        """What `accuracy` stands for, as a heading."""
        return next(iter(self.score.metrics)) if isinstance(self.score, Measured) else "Accuracy"

    @property
    def balanced_accuracy(self) -> float | None:
        return balanced_accuracy(self.classes.values()) if self.classes else None

    @property
    def macro_f1(self) -> float | None:
        return macro_f1(self.classes.values()) if self.classes else None

    @property
    def lowest_recall(self) -> float | None:
        recalls = (each.recall for each in (self.classes or {}).values())
        return min((recall for recall in recalls if recall is not None), default=None)

    @property
    def too_short(self) -> bool:
        """Whether the method learns, but a short stream ended before that reached any prediction."""
        if not self.trainable_parameters or self.score.images >= SHORT_STREAM:
            return False
        rows = list(self.trace())
        return not any(row.updated for row in rows[:-1]) and not any(
            row.signals.get("adapted") for row in rows
        )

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

    def predictions(self) -> Predictions:
        """Each image's `label`, `prediction` and `confidence`, in the stream's order and mapped from disk."""
        if self.class_names is None or self.classes is None:
            raise StateError(
                f"This run was stored without its predictions. To redo it, delete {self.folder}."
            )
        return read_predictions(self.folder / PREDICTIONS, len(self.class_names), self.score.images)

    def write(self) -> None:
        """Mark the run as complete. Its trace must be on disk already."""
        record = asdict(self)
        del record["folder"]
        _write_json(self.folder / RECORD, record)


class TraceWriter:
    """Appends to a run's trace, features and predictions, after dropping whatever lies past `position` in each.

    A position from format 1 has no place for the predictions, and then none are kept.
    """

    def __init__(
        self, folder: Path, position: Sequence[int] = (0, 0, 0), by_image: str = PREDICTIONS
    ) -> None:
        sizes = dict(zip((TRACE, FEATURES, by_image), position, strict=False))
        for name, size in sizes.items():
            path = folder / name
            path.touch()
            if path.stat().st_size < size:
                raise StateError(f"{path} is shorter than its checkpoint says.")
            os.truncate(path, size)
        self._closing = ExitStack()
        self._files = {name: self._closing.enter_context((folder / name).open("ab")) for name in sizes}
        self.keeps_predictions = PREDICTIONS in sizes

    def append(self, row: Row, features: NDArray[np.float32] | None = None) -> None:
        """Add a batch. `features` go with the rows marked `sampled`."""
        self._files[TRACE].write(json.dumps(vars(row), separators=(",", ":")).encode() + b"\n")
        if features is not None:
            self._files[FEATURES].write(features.astype("<f4").tobytes())

    def append_predictions(self, predictions: Predictions) -> None:
        if self.keeps_predictions:
            self._files[PREDICTIONS].write(predictions.tobytes())

    def append_evidence(self, domain: str, evidence: Any) -> None:
        self._files[EVIDENCE].write(json.dumps([domain, evidence], separators=(",", ":")).encode() + b"\n")

    def sync(self) -> list[int]:
        """Put everything on disk, and return the position to resume from."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        return [file.tell() for file in self._files.values()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()


def claim_directory(directory: Path) -> None:
    """Make `directory` ready for runs. Refuse one where they would overwrite something else."""
    taken = [name for name in (SUMMARY, DOMAINS, RUNS, CLASSES) if (directory / name).exists()]
    version = _read_json(directory / MARKER)["format"] if (directory / MARKER).exists() else None
    if version != FORMAT:
        if foreign := [name for name in taken if version is None or (version, name) == (1, CLASSES)]:
            raise StateError(
                f"{directory / foreign[0]} was not written by staysharp bench. Move it, or choose another output."
            )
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
        record["score"] = _score(record["score"])
        record["domains"] = {name: _score(score) for name, score in record["domains"].items()}
        record["detection"] = record["detection"] and Detection(**record["detection"])
        if record.pop("format") == 1:
            record["precision"] = record["method_options"].get("precision")
        elif record["classes"]:
            record["classes"] = {int(index): ClassScore(*score) for index, score in record["classes"].items()}
        return Run(folder=folder, **record)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StateError(f"{folder / RECORD} is damaged: {error}") from error


def read_trace(folder: Path) -> Iterator[Row]:
    """The rows written so far in `folder`."""
    with (folder / TRACE).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield Row(**json.loads(line))
            except (ValueError, TypeError) as error:
                raise StateError(f"{folder / TRACE} is damaged at line {number}.") from error


def _score(values: dict[str, Any]) -> Score:
    return (Measured if "metrics" in values else Score)(**values)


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
        newer = record["format"] > FORMAT
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StateError(f"{path} is damaged, or was not written by staysharp bench.") from error
    if newer:
        raise StateError(f"{path} has a newer format than this version of staysharp reads. Upgrade it.")
    return record
