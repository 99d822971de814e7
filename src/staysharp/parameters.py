"""Reading the parameters of a user's function."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Its annotations may name what only a type checker imports, so they are not evaluated strictly."""
    return dict(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)
