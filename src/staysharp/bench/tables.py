"""`summary.csv` and `domains.csv`, which are rebuilt from all the complete runs in a directory."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from staysharp.atomic import replacing
from staysharp.bench.results import Run, read_runs
from staysharp.spreadsheet import as_text

_KEYS = ["method", "reset", "stream", "seed"]
_HEADLINE = ["images", "accuracy", "resets", "images_per_s", "calibration_error", "peak_memory_mb"]
_DETAIL = [
    *("boundaries", "hits", "false_alarms", "mean_delay", "trainable_parameters", "stored_parameters"),
    *("adapter_seconds", "total_seconds", "model", "data", "generated", "run"),
]


def write_tables(directory: Path) -> list[Run]:
    """Rebuild both tables, and return the runs in them."""
    with FileLock(directory / ".tables.lock"):  # so that the last writer has seen every run
        runs = read_runs(directory)
        rows = [_summary(run) for run in runs]
        options = list(dict.fromkeys(name for run in runs for name in _options(run)))
        _write(directory / "summary.csv", _KEYS + _HEADLINE + options + _DETAIL, rows)
        domains = [
            row | {"domain": domain, "images": score.images, "accuracy": round(score.accuracy, 4)}
            for run, row in zip(runs, rows, strict=True)
            for domain, score in run.domains.items()
        ]
        columns = [*_KEYS, "domain", "images", "accuracy"]
        if len({tuple(row[key] for key in _KEYS) for row in rows}) < len(rows):  # they do not name one run
            columns += [*options, "model", "data", "run"]
        _write(directory / "domains.csv", columns, domains)
    return runs


def _options(run: Run) -> dict[str, Any]:
    options = run.method_options | run.stream_options
    taken = _KEYS + _HEADLINE + _DETAIL + ["domain"]  # such as ccc's length, `images`
    return {f"option_{name}" if name in taken else name: value for name, value in options.items()}


def _summary(run: Run) -> dict[str, Any]:
    measured = {
        **vars(run),
        **(vars(run.detection) if run.detection else {}),
        "images": run.score.images,
        "accuracy": run.accuracy,
        "images_per_s": run.images_per_s,
        "run": run.folder.name,
    }
    cells = {name: measured.get(name) for name in _KEYS + _HEADLINE + _DETAIL}
    return _options(run) | {name: round(x, 4) if isinstance(x, float) else x for name, x in cells.items()}


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return as_text(value) if isinstance(value, str) else value


def _write(path: Path, columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
