"""The state file: safetensors, with the structure of the state as JSON. See `docs/state-format.md`."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from staysharp.atomic import replacing
from staysharp.errors import StateError
from staysharp.model.norms import Moments
from staysharp.records import RECORDS

FORMAT, VERSION = "staysharp-state", 5
LAYOUT = "layout"
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "Moments": Moments._make}


def flatten(content: Any) -> dict[str, Tensor]:
    """Each distinct tensor under the path where it first occurs, and everything else as JSON in `layout`."""
    tensors: dict[str, Tensor] = {}
    names: dict[int, str] = {}
    records = {kind: name for name, kind in RECORDS.items()}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            if names.setdefault(id(value), path) == path:
                tensors[path] = value.detach().clone(memory_format=torch.contiguous_format)
            return {"tensor": names[id(value)]}
        if isinstance(value, np.ndarray):
            tensors[path] = torch.from_numpy(value.copy())
            return {"array": path}
        if type(value) in records:
            return {"record": [records[type(value)], encode(vars(value), path)]}
        if isinstance(value, dict):
            return {"dict": [[key, encode(item, f"{path}.{key}".lstrip("."))] for key, item in value.items()]}
        if type(value).__name__ in _SEQUENCES:
            return {type(value).__name__: [encode(item, f"{path}.{i}") for i, item in enumerate(value)]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise StateError(f"{path} is a {type(value).__name__}, which cannot be saved as state.")

    layout = json.dumps({"version": VERSION, "content": encode(content, "")}).encode()
    return tensors | {LAYOUT: torch.frombuffer(bytearray(layout), dtype=torch.uint8)}


def unflatten(tensors: Mapping[str, Tensor]) -> Any:
    """The content as it was written, and its `version`."""
    own = {name: tensor.clone() for name, tensor in tensors.items()}

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        [(kind, body)] = node.items()
        if kind == "tensor":
            return own[body]
        if kind == "array":
            return own[body].cpu().numpy()
        if kind == "record":
            return RECORDS[body[0]](**decode(body[1]))
        if kind == "dict":
            return {key: decode(item) for key, item in body}
        return _SEQUENCES[kind](decode(item) for item in body)

    layout = json.loads(own[LAYOUT].cpu().numpy().tobytes())
    _require_known(layout["version"], "The state")
    return decode(layout["content"]) | {"version": layout["version"]}


def write(path: str | os.PathLike[str], content: Any) -> None:
    tensors = {name: tensor.cpu() for name, tensor in flatten(content).items()}
    header = {"format": FORMAT, "version": str(VERSION), "sha256": _checksum(tensors)}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, header))


def read(path: str | os.PathLike[str]) -> Any:
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT or not header.get("version", "").isdigit():
                raise StateError(f"{path} is not a staysharp state file, or its header is damaged.")
            _require_known(int(header["version"]), str(path))
        # All in one read, since `safe_open` opens the path twice and a save may replace the file in between.
        data = Path(path).read_bytes()
        tensors = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise StateError(f"{path} is damaged, or is not a staysharp state file ({error}).") from error
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
    if _checksum(tensors) != header.get("sha256"):
        raise StateError(f"{path} is damaged: its contents do not match its checksum.")
    return unflatten(tensors)


def _require_known(version: int, what: str) -> None:
    if version > VERSION:
        raise StateError(
            f"{what} has a newer format ({version}) than this staysharp reads ({VERSION}). Upgrade."
        )


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
