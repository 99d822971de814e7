"""From a sweep to its jobs: which option goes to which part, and every combination of their values."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch

from staysharp.bench import catalog
from staysharp.bench.job import Job
from staysharp.bench.sweep import Entry, Sweep
from staysharp.errors import OptionError, look_up
from staysharp.plugins import is_reference

MAX_JOBS = 10_000

_JOB_FIELDS = {
    **dict.fromkeys(("data", "model", "weights", "source_data", "optimizer", "precision", "device"), str),
    **dict.fromkeys(("seed", "batch_size"), int),
}
_LISTS = {
    "corruptions",
    "domain_names",
    "class_shares",
    "betas",
    "batches",
    "size",
    "mean",
    "std",
}  # one value is a list here
_CORRUPTION_SETS = ("standard", "extra", "3dcc")
_LENGTHS = {("stream", "images_per_domain"), ("stream", "images")}  # two ways to say one thing
_SCALED = _LENGTHS | {("method", "every"), ("reset", "every"), ("reset", "batches")}
_SCALED |= {("stream", "mix_every"), ("stream", "fade_in"), ("stream", "fade_out")}

Parts = dict[str, tuple[str, frozenset[str]]]  # part -> its name, and the options that it takes
Layer = tuple[str | None, Mapping[str, Any]]  # the part that these options were written for, if any


def expand(sweep: Sweep) -> list[Job]:
    """Every job of the sweep, once. An option that no job takes is refused."""
    jobs: dict[str, Job] = {}
    used: set[tuple[int, str]] = set()  # id of a layer's options, key
    offered: set[str] = set()
    all_layers: dict[int, Mapping[str, Any]] = {}
    combinations = 0
    for stream, method in itertools.product(sweep.streams, sweep.methods):
        for reset in method.resets or sweep.resets or [Entry(catalog.own_reset(method.name))]:
            layers: list[Layer] = [
                (None, sweep.defaults),
                ("stream", stream.options),
                ("method", method.options),
                ("reset", reset.options),
                (None, sweep.overrides),
            ]
            all_layers |= {id(options): options for _, options in layers}
            for optimizer in _optimizers(method.name, layers):
                parts = _parts(method.name, reset.name, stream.name, optimizer)
                offered.update(*(taken for _, taken in parts.values()))
                for settings in _combinations(parts, layers, used):
                    if (combinations := combinations + 1) > MAX_JOBS:
                        raise OptionError(f"This sweep has more than {MAX_JOBS:,} jobs, which is the limit.")
                    job = _job(parts, settings, sweep.scale)
                    jobs.setdefault(json.dumps(asdict(job), sort_keys=True), job)

    for identity, options in all_layers.items():
        for key in options:
            excused = sweep.narrowed and options is not sweep.overrides and catalog.is_known(key)
            if (identity, key) not in used and not excused:
                _refuse(key, offered)
    if sweep.scale != 1 and not any(name in job.of(part) for job in jobs.values() for part, name in _LENGTHS):
        raise OptionError("--scale needs a length to scale. Give --images-per-domain, or use a preset.")
    return list(jobs.values())


def _refuse(key: str, offered: set[str]) -> None:
    if catalog.is_known(key):
        raise OptionError(f"No method, reset, optimizer or stream in this sweep takes the option {key!r}.")
    look_up("option", key, dict.fromkeys(sorted(offered - {key})))


def _optimizers(method: str, layers: list[Layer]) -> list[str | None]:
    """The optimizers are settled first, as they decide which further options there are."""
    given = [options["optimizer"] for _, options in layers if "optimizer" in options]
    if not given or not (is_reference(method) or "lr" in catalog.method_options(method)):
        return [None]
    return [_checked("optimizer", name).lower() for name in _values("optimizer", given[-1])]


def _parts(method: str, reset: str, stream: str, optimizer: str | None) -> Parts:
    parts = {
        "job": ("", frozenset(_JOB_FIELDS.keys() - {"optimizer"})),
        "model": ("", catalog.MODEL_OPTIONS),
        "method": (method, catalog.method_options(method)),
        "reset": (reset, catalog.reset_options(reset, method)),
        "stream": (stream, catalog.stream_options(stream)),
    }
    if optimizer:  # the rate is then the optimizer's, though it can still be written as `tent.lr`
        parts["optimizer"] = (optimizer, catalog.optimizer_options(optimizer))
    return parts


def _targets(key: str, written_for: str | None, parts: Parts) -> list[tuple[str, str]]:
    """Who gets an option: the part that its prefix names or it was written for, else all that take it."""
    prefix, _, option = key.rpartition(".")
    takers = [part for part, (_, taken) in parts.items() if option in taken]
    if prefix:
        takers = [part for part in takers if prefix in (parts[part][0], parts[part][0].rpartition(":")[2])]
    elif written_for in takers:
        takers = [written_for]
    rate_moves = option == "lr" and "optimizer" in parts
    return [("optimizer" if rate_moves and part == "method" else part, option) for part in takers]


def _combinations(
    parts: Parts, layers: list[Layer], used: set[tuple[int, str]]
) -> Iterator[dict[tuple[str, str], Any]]:
    sources: dict[tuple[str, str], tuple[int, str]] = {}  # target -> the layer and key that set it last
    for index, (written_for, options) in enumerate(layers):
        for key in sorted(options, key=lambda key: "." in key):  # `dss.k` beats `k`
            targets = _targets(key, written_for, parts)
            if _LENGTHS.intersection(targets):
                sources = {target: source for target, source in sources.items() if target not in _LENGTHS}
            sources |= dict.fromkeys(targets, (index, key))
            if targets or (key == "optimizer" and "optimizer" in parts):
                used.add((id(options), key))
    axes = {source: _values(source[1], layers[source[0]][1][source[1]]) for source in sources.values()}
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        yield {target: chosen[source] for target, source in sources.items()}


def _values(key: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        return [value]
    name = key.rpartition(".")[2]
    is_one = name in _LISTS and not any(
        isinstance(item, list) or (name == "corruptions" and item in _CORRUPTION_SETS) for item in value
    )
    return [value] if is_one else value


def _checked(name: str, value: Any) -> Any:
    kind = _JOB_FIELDS.get(name)
    if kind is str and not isinstance(value, str):
        raise OptionError(f"{name} must be text, not {value!r}.")
    least = 1 if name == "batch_size" else 0
    if kind is int and not (type(value) is int and least <= value < 2**63):
        raise OptionError(f"{name} must be a whole number from {least} up, not {value!r}.")
    try:
        json.dumps(value, allow_nan=False)
    except TypeError, ValueError:
        raise OptionError(
            f"{name} must be a finite number, text, true, false or a list, not {value}."
        ) from None
    return value


def _scaled(value: Any, scale: float) -> Any:
    if isinstance(value, list):
        return [_scaled(item, scale) for item in value]
    return max(1, math.floor(value * scale + 0.5)) if type(value) is int and value > 0 else value


def _job(parts: Parts, settings: dict[tuple[str, str], Any], scale: float) -> Job:
    options: dict[str, dict[str, Any]] = {}
    for (part, name), value in settings.items():
        _checked(name, value)
        if name == "corruptions" and isinstance(value, str) and value not in _CORRUPTION_SETS:
            value = [value]
        options.setdefault(part, {})[name] = _scaled(value, scale) if (part, name) in _SCALED else value
    fields = options.pop("job", {})
    for required in ("data", "model"):
        if required not in fields:
            raise OptionError(f"Give --{required}, or set {required} in the sweep file.")
    fields.setdefault("batch_size", 0)
    if fields.get("device", "auto") == "auto":
        fields["device"] = "cuda" if torch.cuda.is_available() else "cpu"
    fields |= {part: parts[part][0] for part in ("method", "reset", "stream", "optimizer") if part in parts}
    return Job(**fields, options=options)
