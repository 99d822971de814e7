"""The files that a run writes: whether it may, and that no other run does."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from staysharp import plugins
from staysharp.apps.run.settings import STANDARD, Settings
from staysharp.errors import OptionError, StateError


def require_writable(path: Path, *, overwrite: bool, option: str = "--output") -> None:
    """Refuse a destination now, not after hours of work."""
    target = _target(path)
    if target.is_symlink() or (target.exists() and not target.is_file()):
        raise OptionError(f"{path} is not a regular file. Name a file to write.")
    if path.exists() and not overwrite:
        raise OptionError(f"{path} exists already. Choose another {option}, or pass --overwrite.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise OptionError(f"Cannot write {path}: its folder is missing or read-only.")


def require_distinct(read: Iterable[Path | None], written: Iterable[Path]) -> None:
    taken = set(map(_target, filter(None, read)))
    for path in written:
        if _target(path) in taken:
            raise OptionError(
                f"{path} is named twice. All that a run reads and writes must be different files."
            )
        taken.add(_target(path))


def code_files(*names: str) -> list[Path]:
    """The files of those names that have the form `file.py:name`."""
    return [Path(name.rpartition(":")[0]).expanduser() for name in filter(plugins.is_reference, names)]


def check_destinations(settings: Settings, *, overwrite: bool) -> None:
    require_distinct(_read(settings), (path for _, path in _written(settings)))
    for option, path in _written(settings):
        require_writable(
            path, overwrite=overwrite or path in (settings.record, settings.state), option=option
        )


@contextmanager
def holding_destinations(settings: Settings) -> Iterator[None]:
    """Keep other runs away from the rows and the state."""
    with ExitStack() as stack:
        for option, path in _written(settings):
            if option != "--report":
                stack.enter_context(locked(path))
        yield


@contextmanager
def locked(path: Path) -> Iterator[None]:
    target = path.resolve()
    marker = target.with_name(f".{target.name}.lock")
    try:
        held = FileLock(marker, timeout=0).acquire()
    except Timeout:
        raise StateError(f"Another run is using {path}.") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows does not remove an open file
                marker.unlink()


def _target(path: Path) -> Path:
    """Where links lead, which is to a link if they form a loop. There, `Path.resolve` raises before Python 3.13."""
    return Path(os.path.realpath(path))


def _written(settings: Settings) -> list[tuple[str, Path]]:
    named = [
        ("--state", settings.state),
        ("--output", settings.output),
        ("--output", settings.record),
        ("--report", settings.report),
    ]
    return [(option, path) for option, path in named if path and (option, path) != ("--output", STANDARD)]


def _read(settings: Settings) -> list[Path | None]:
    code = code_files(settings.model, settings.method, settings.reset or "")
    named = [
        settings.weights,
        settings.labels,
        settings.reference,
        settings.source_data,
        settings.overrides.get("class_names"),
    ]
    return [*settings.inputs, *code, *named]
