"""A sweep as the user wrote it: a TOML file or a preset, and the command line's settings over it."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from staysharp.bench.job import SOURCE_FROM_STREAM
from staysharp.errors import OptionError, look_up
from staysharp.plugins import is_reference

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
MAX_FILE_BYTES = 1_000_000

_AXES = ("method", "reset", "stream")
_PAIR = re.compile(r"(\w+|.*?\.py:\w+)\s*\+(.+)")  # a plugin's folder may hold a plus too
_SINGULAR = {"methods": "method", "resets": "reset", "streams": "stream", "seeds": "seed"}
_PATHS = ("data", "weights", "source_data", "reference", "image_list", "labels", "class_names", "output")
_CONTROLS: dict[str, tuple[type, float | None]] = {  # type, and the number that it must exceed
    "output": (str, None),
    "address": (str, None),
    "scale": (float, 0),
    "workers": (int, 0),
    "cpus_per_job": (int, 0),
    "gpus_per_job": (float, 0),
    "checkpoint_seconds": (float, 0),
}


@dataclass(frozen=True)
class Entry:
    """A method, reset or stream, with the options that hold for it alone."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    resets: list[Entry] | None = None  # a method's own axis of resets
    paired: bool = False  # written as method+reset, so that no other axis of resets applies


@dataclass(frozen=True)
class Sweep:
    """The three axes, and the options that `grid.expand` crosses with them."""

    methods: list[Entry]
    resets: list[Entry]  # if empty, each method keeps its own
    streams: list[Entry]
    defaults: dict[str, Any]  # from the file: below an entry's options
    overrides: dict[str, Any]  # from the command line: above them
    narrowed: bool  # the command line replaced an axis of the file, whose options may now be idle
    output: str | None = None
    address: str | None = None
    scale: float = 1
    workers: int | None = None
    cpus_per_job: int | None = None
    gpus_per_job: float = 1
    checkpoint_seconds: float = 60


def read_sweep(file: Path | None, overrides: Mapping[str, Any]) -> Sweep:
    """Combine a sweep file, if any, with the command line's settings, which have the same names and win."""
    written = _tidy(_read_toml(file), file.parent) if file else {}
    given = _tidy(overrides, Path())
    if "model" in given:
        written.pop("weights", None)
    if given.keys() & {"workers", "address"}:
        written = {key: value for key, value in written.items() if key not in ("workers", "address")}
    listed, chosen = ({axis: layer.pop(axis, []) for axis in _AXES} for layer in (written, given))
    methods = _choose(listed["method"], chosen["method"])
    if not methods:
        raise OptionError("Name the methods to run, such as --method source,abr,tent+dss.")
    if chosen["reset"]:
        methods = [entry if entry.paired else replace(entry, resets=None) for entry in methods]
    controls = {name: layer.pop(name) for layer in (written, given) for name in _CONTROLS if name in layer}
    for name, value in controls.items():
        _check_control(name, value)
    if "workers" in controls and "address" in controls:
        raise OptionError("--workers starts a local Ray and --address joins a cluster. Give one of them.")
    if controls.get("gpus_per_job", 1) > 1:
        raise OptionError("A job runs on one GPU, so gpus_per_job can be at most 1.")
    return Sweep(
        methods=methods,
        resets=_choose(listed["reset"], chosen["reset"]),
        streams=_choose(listed["stream"], chosen["stream"]) or [Entry("continual")],
        defaults=written,
        overrides=given,
        narrowed=any(listed[axis] and chosen[axis] for axis in _AXES),
        **controls,
    )


def preset(name: str) -> Path:
    """The sweep file of one of the papers' experiments."""
    return look_up("preset", name, PRESETS)


def _read_toml(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        content = opened.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise OptionError(f"{file} is too large for a sweep file: the limit is 1 MB.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise OptionError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise OptionError(f"{file} is not valid TOML: {error}") from error


def _tidy(table: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """One spelling for each key, axes as entries, paths absolute, and `[dss] k = 2` as `dss.k`."""
    tidy: dict[str, Any] = {}
    for spelling, value in table.items():
        owner, dot, name = spelling.rpartition(".")
        key = owner + dot + _SINGULAR.get(name, name.replace("-", "_"))
        if value == []:
            raise OptionError(f"{spelling} is an empty list, so there would be nothing to run.")
        if key in _AXES:
            items = (
                value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
            )
            found = {key: [_entry(key, item, base) for item in items]}
        elif isinstance(value, dict):
            found = _tidy({f"{spelling}.{inner}": item for inner, item in value.items()}, base)
        else:
            found = {key: _locate(key.rpartition(".")[2], value, base)}
        if twice := found.keys() & tidy.keys():
            raise OptionError(f"{min(twice)} is given twice.")
        tidy |= found
    return tidy


def _locate(key: str, value: Any, base: Path) -> Any:
    if isinstance(value, list):
        return [_locate(key, item, base) for item in value]
    if key in _PATHS and not (isinstance(value, str) and value):
        raise OptionError(f"{key} must be a path in quotes, not {value!r}.")
    if not isinstance(value, str) or "://" in value or (key, value) == ("source_data", SOURCE_FROM_STREAM):
        return value
    return (
        str((base / Path(value).expanduser()).absolute()) if key in _PATHS or is_reference(value) else value
    )


def _entry(axis: str, item: Any, base: Path) -> Entry:
    table = dict(item) if isinstance(item, dict) else {"name": item}
    name = table.pop("name", None)
    if not isinstance(name, str) or not name.strip():
        raise OptionError(f'Each {axis} is a name, or a table such as {{ name = "...", ... }}, not {item!r}.')
    options = _tidy(table, base)
    resets = options.pop("reset", None) if axis == "method" else None
    if misplaced := options.keys() & {*_AXES, *_CONTROLS}:
        raise OptionError(
            f"{min(misplaced)} cannot be set for the {axis} {name} alone. Move it to the top of the file."
        )
    if axis == "method" and (pair := _PAIR.fullmatch(name.strip())):
        first, second = pair.groups()
        if resets:
            raise OptionError(f"{name} names its reset already, so it cannot have a list of them.")
        return Entry(_locate(axis, first, base), options, [_entry("reset", second, base)], paired=True)
    return Entry(_locate(axis, name.strip(), base), options, resets)


def _choose(listed: list[Entry], chosen: list[Entry]) -> list[Entry]:
    """The command line's entries, each with the options that the file has for that name."""
    entries = []
    for choice in chosen:
        namesakes = [entry for entry in listed if entry.name == choice.name]
        if not choice.paired:
            entries += [entry for entry in namesakes if not entry.paired] or [choice]
            continue
        assert choice.resets
        exact = [e for e in namesakes if e.paired and e.resets == choice.resets]
        open_ended = [
            replace(entry, resets=_choose(entry.resets or [], choice.resets), paired=True)
            for entry in namesakes
            if not entry.paired
        ]
        entries += exact or open_ended or [choice]
    return entries or listed


def _check_control(name: str, value: Any) -> None:
    kind, floor = _CONTROLS[name]
    right_type = type(value) is kind or (kind is float and type(value) is int)
    if not right_type or (floor is not None and not floor < value < float("inf")):
        wanted = {str: "one text in quotes", int: "one whole number above 0", float: "one number above 0"}
        raise OptionError(f"{name} must be {wanted[kind]}, not {value!r}.")
