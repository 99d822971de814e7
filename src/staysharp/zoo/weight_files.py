"""Reading a file of weights. Nothing in it is ever run."""

import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from staysharp.errors import ModelError

# What training scripts save beside the weights: scores, arguments, paths and dates.
RECORDS = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
    "types.SimpleNamespace",
    "builtins.bytes",
    "builtins.range",
)
OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


class Record:
    """Stands in for each of `RECORDS`, so that not even their own code sees the file's bytes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read(path: Path) -> object:
    """The content of a safetensors file, or of a PyTorch pickle that holds no code."""
    if not path.is_file():
        raise ModelError(f"There is no weights file {path}.")
    stand_ins: list[Any] = [(Record, name) for name in RECORDS]
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser
        code = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if code:
            raise ModelError(
                f"{path} is a pickle that would run code ({code[1]}). Save only the model's state_dict()."
            ) from error
        with path.open("rb") as file:
            if OLD_FORMAT in file.read(32):
                raise ModelError(
                    f"{path} has the format from before PyTorch 1.6, which PyTorch no longer reads safely. If you "
                    "trust it, convert it: torch.save(torch.load(OLD, weights_only=False), NEW)."
                ) from error
        raise ModelError(
            f"{path} is damaged, or is not a .safetensors file or a saved state_dict."
        ) from error
