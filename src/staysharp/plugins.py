"""Users' own code, named as `file.py:name`: a model factory, a method or a reset policy."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

from staysharp.errors import OptionError, look_up


def is_reference(text: str) -> bool:
    """Whether `text` has the form `file.py:name`."""
    return text.rpartition(":")[0].endswith(".py")


def load_reference(text: str) -> Any:
    """Run the file once, with its folder importable as for a script, and return the named object."""
    file, _, name = text.rpartition(":")
    path = Path(file).expanduser().resolve()
    key = f"_staysharp_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if key not in sys.modules:
        spec = importlib.util.spec_from_file_location(key, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise OptionError(f"There is no file {file}.")
        sys.path.append(str(path.parent))
        sys.modules[key] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[key])
        except Exception as error:
            del sys.modules[key]
            raise OptionError(f"{file} failed to run: {type(error).__name__}: {error}") from error
    names = {key: value for key, value in vars(sys.modules[key]).items() if not key.startswith("__")}
    return look_up(f"definition in {file}", name, names)
