"""Sorts runs into those that can be compared, and names them by what sets them apart."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from staysharp.bench.results import Measured, Run, pairing


@dataclass(frozen=True)
class Experiment:
    """Runs that differ only in their seed: one row of a table."""

    label: str
    runs: list[Run]

    @property
    def frozen(self) -> bool:
        return self.runs[0].frozen

    @property
    def too_short(self) -> bool:
        return all(run.too_short for run in self.runs)


@dataclass(frozen=True)
class Comparison:
    """Experiments that saw the same stream through the same model."""

    title: str
    setting: str  # a sentence on what they share
    experiments: list[Experiment]

    @property
    def metric(self) -> str:
        return self.experiments[0].runs[0].metric

    @property
    def has_classes(self) -> bool:
        """Whether each image has one."""
        return not isinstance(self.experiments[0].runs[0].score, Measured)

    @property
    def usual_seed(self) -> int:
        """The lowest of the seeds that most experiments have."""
        counts = Counter(run.seed for each in self.experiments for run in each.runs)
        return max(sorted(counts), key=counts.__getitem__)

    @property
    def caveat(self) -> str:
        """Names the experiments whose scores say nothing about them. Empty if there are none."""
        labels = "; ".join(each.label for each in self.experiments if each.too_short)
        return (
            labels
            and f"The stream was too short to adapt to, so these scores do not show learning: {labels}."
        )


def compare(runs: Sequence[Run]) -> list[Comparison]:
    """One comparison for each stream, dataset, model and set of stream options."""
    groups = _group(runs, lambda run: [run.stream, run.generated, _conditions(run)])
    return [_comparison(group, [other[0] for other in groups]) for group in groups]


def _comparison(runs: list[Run], all_streams: list[Run]) -> Comparison:
    first = runs[0]
    siblings = [_conditions(run) for run in all_streams if run.stream == first.stream]
    title = _name(first.stream, _unshared(_conditions(first), siblings))

    rows = _group(runs, lambda run: [run.method, run.reset, run.method_options, _hashes(run)])
    rows.sort(key=lambda row: _order(row[0]))
    firsts = [row[0] for row in rows]
    experiments = [Experiment(_label(row[0], firsts), row) for row in rows]

    own = _unshared(first.method_options, [run.method_options for run in firsts])
    shared = {name: value for name, value in first.method_options.items() if name not in own}
    setting = f"{_pairs(_conditions(first) | shared)}."
    if first.generated:
        title += " with generated corruptions"
        setting += " Generated corruptions are not the official files, and their frost is approximate."
    setting += "".join(f" {note}" for note in first.config.get("stream", {}).get("notes", ()))
    return Comparison(title, setting, experiments)


def _label(run: Run, rows: list[Run]) -> str:
    """The method and reset, with the options that not every row has."""
    twins = [
        _hashes(other)
        for other in rows
        if (other.method, other.reset, other.method_options) == (run.method, run.reset, run.method_options)
    ]
    obvious = run.reset == run.method or (run.reset == "none" and not run.trainable_parameters)
    name = run.method if obvious else pairing(run.method, run.reset)
    options = _unshared(run.method_options, [other.method_options for other in rows])
    return _name(name, options | _unshared(_hashes(run), twins))


def _conditions(run: Run) -> dict[str, Any]:
    return {"model": run.model, "data": run.data, **run.stream_options}


def _hashes(run: Run) -> dict[str, str]:
    """These tell apart runs whose plugin or source data changed under the same name."""
    return {f"{name} hash": value[:8] for name, value in run.config.get("fingerprints", {}).items()}


def _order(run: Run) -> tuple[Any, ...]:
    """A sort key that puts baselines first, and swept numbers in numerical order."""
    options = [
        (name, value, "") if isinstance(value, int | float) else (name, 0, str(value))
        for name, value in sorted(run.method_options.items())
    ]
    learns = run.trainable_parameters > 0
    return not run.frozen, learns, run.method, run.reset != "none", run.reset, options


def _group(runs: Sequence[Run], key: Callable[[Run], Any]) -> list[list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(json.dumps(key(run), sort_keys=True), []).append(run)
    return list(groups.values())


def _unshared(options: Mapping[str, Any], peers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        name: value
        for name, value in options.items()
        if any(name not in peer or peer[name] != value for peer in peers)
    }


def _name(name: str, options: Mapping[str, Any]) -> str:
    return f"{name} ({_pairs(options)})" if options else name


def _pairs(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())
