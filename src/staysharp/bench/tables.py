"""`summary.csv`, `domains.csv` and `classes.csv`, which are rebuilt from all the complete runs in a directory."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from staysharp.atomic import replacing
from staysharp.bench.results import CLASSES, DOMAINS, SUMMARY, Run, Score, read_runs
from staysharp.spreadsheet import as_text
from staysharp.tasks.findings import FINDINGS

_KEYS = ["method", "reset", "stream", "seed"]
_HEADLINE = [
    *("images", "accuracy", "resets", "images_per_s", "calibration_error", "peak_memory_mb"),
    *("balanced_accuracy", "macro_f1", "too_short"),
]
_DETAIL = [
    *("boundaries", "hits", "false_alarms", "mean_delay", "trainable_parameters", "stored_parameters"),
    *("adapter_seconds", "total_seconds", "precision", "model", "data", "generated", "run"),
]
_METRICS = [name for kind in FINDINGS.values() for name in kind.metrics]
_BY_DOMAIN = ["domain", "images", "accuracy"]
_BY_CLASS = ["class", "images", "recall", "precision"]


def write_tables(directory: Path) -> list[Run]:
    """Rebuild the tables, and return the runs in them."""
    with FileLock(directory / ".tables.lock"):  # so that the last writer has seen every run
        runs = read_runs(directory)
        rows = [_summary(run) for run in runs]
        metrics = [name for name in _METRICS if any(name in row for row in rows)]
        options = list(dict.fromkeys(name for run in runs for name in _options(run)))
        _write(directory / SUMMARY, _KEYS + _HEADLINE[:2] + metrics + _HEADLINE[2:] + options + _DETAIL, rows)
        is_named = len({tuple(row[key] for key in _KEYS) for row in rows}) == len(rows)  # by its keys alone
        identity = [] if is_named else [*options, "model", "data", "run"]
        for name, columns, parts in (DOMAINS, _BY_DOMAIN + metrics, _domains), (CLASSES, _BY_CLASS, _classes):
            split = (row | part for run, row in zip(runs, rows, strict=True) for part in parts(run))
            _write(directory / name, _KEYS + columns + identity, split)
    return runs


def _options(run: Run) -> dict[str, Any]:
    options = run.method_options | run.stream_options
    taken = _KEYS + _HEADLINE + _DETAIL + _BY_DOMAIN + _BY_CLASS  # such as ccc's length, `images`
    return {f"option_{name}" if name in taken else name: value for name, value in options.items()}


def _summary(run: Run) -> dict[str, Any]:
    found = vars(run.detection) if run.detection else {}
    known = found | {"images": run.score.images, "run": run.folder.name}
    columns = _KEYS + _HEADLINE + _DETAIL
    values = {name: _rounded(known.get(name, getattr(run, name, None))) for name in columns}
    return _options(run) | values | _figures(run.score)


def _figures(score: Score) -> dict[str, Any]:
    return {"accuracy": None} | {name: _rounded(value) for name, value in score.figures.items()}


def _domains(run: Run) -> Iterator[dict[str, Any]]:
    return ({"domain": name, "images": score.images} | _figures(score) for name, score in run.domains.items())


def _classes(run: Run) -> Iterator[dict[str, Any]]:
    if run.classes and run.class_names:
        for index, score in run.classes.items():
            values = run.class_names[index], score.images, _rounded(score.recall), _rounded(score.precision)
            yield dict(zip(_BY_CLASS, values, strict=True))


def _rounded(value: Any) -> Any:
    return round(value, 4) if isinstance(value, float) else value


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return as_text(value) if isinstance(value, str) else value


def _write(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
