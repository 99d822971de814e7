"""Keep an image classifier accurate while its input drifts: `adapter = staysharp.adapt(model)`."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from staysharp import errors as errors
    from staysharp import resets as resets
    from staysharp.core.adapter import Adapter as Adapter
    from staysharp.core.factory import adapt as adapt
    from staysharp.core.factory import calibrate as calibrate
    from staysharp.methods import METHODS as METHODS
    from staysharp.methods import Recipe as Recipe
    from staysharp.monitor.health import Health as Health
    from staysharp.monitor.reference import Reference as Reference
    from staysharp.process import tune_process as tune_process
    from staysharp.resets import RESETS as RESETS

__version__ = "0.1.0"
__all__ = [
    "METHODS",
    "RESETS",
    "Adapter",
    "Health",
    "Recipe",
    "Reference",
    "adapt",
    "calibrate",
    "errors",
    "resets",
    "tune_process",
]

# Names load on first use, so that `staysharp --help` does not wait for PyTorch.
_HOMES = {
    "METHODS": "methods",
    "RESETS": "resets",
    "Adapter": "core.adapter",
    "Health": "monitor.health",
    "Recipe": "methods",
    "Reference": "monitor.reference",
    "adapt": "core.factory",
    "calibrate": "core.factory",
    "tune_process": "process",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
