"""Tensors that are derived from a model's weights, kept once for all of its adapters."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary


class Shared(dict[Hashable, Any]):
    """Lives as long as any network that uses it. Its tensors are never changed in place, so threads need no lock."""

    def made[T](self, key: Hashable, make: Callable[[], T]) -> T:
        return self[key] if key in self else self.setdefault(key, make())


_BY_MODEL: WeakValueDictionary[Hashable, Shared] = WeakValueDictionary()


def shared(identity: Hashable) -> Shared:
    return _BY_MODEL.setdefault(identity, Shared())
