"""The errors that users can act on. The command line prints them as one line, without a traceback."""

import difflib
import importlib
from collections.abc import Mapping
from types import ModuleType


class StaysharpError(ValueError):
    """Something that the caller passed cannot be used. The message names the cause."""


class ModelError(StaysharpError):
    """The model cannot be loaded or adapted."""


class InputError(StaysharpError):
    """A batch, a file or a dataset cannot be used."""


class OptionError(StaysharpError):
    """An option is unknown, missing or out of range."""


class StateError(StaysharpError):
    """A stored file is damaged, belongs to something else, or has a newer format."""


class MissingExtraError(StaysharpError, ImportError):
    """An optional dependency is not installed."""


def look_up[T](kind: str, name: str, known: Mapping[str, T]) -> T:
    """Return `known[name]`, or refuse with the closest valid names."""
    if name in known:
        return known[name]
    choices = difflib.get_close_matches(name, list(known)) or list(known)
    hint = f" Try: {', '.join(choices)}." if choices else ""
    raise OptionError(f"There is no {kind} called {name!r}.{hint}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or refuse with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'{error.name} is not installed. In your clone of staysharp, run: pip install ".[{extra}]"'
        ) from error
