"""Frozen dataclasses that can be part of an adapter's state. `docs/state-format.md` lists them."""

from collections.abc import Callable

RECORDS: dict[str, type] = {}


def record[T: type](name: str) -> Callable[[T], T]:
    """Let state files hold this class under `name`. They can build no other."""

    def register(kind: T) -> T:
        RECORDS[name] = kind
        return kind

    return register
