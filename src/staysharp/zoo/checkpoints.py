"""Weights from a file. Nothing in the file is ever run."""

import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from staysharp.errors import ModelError
from staysharp.zoo.classifier import Classifier

WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
PREFIXES = ("module.", "_orig_mod.", "model.")
NORMALIZATION_KEYS = (("mu", "sigma"), ("normalize.mean", "normalize.std"))  # as RobustBench stores them


class Checkpoint:
    """The tensors of a safetensors file, or of a PyTorch pickle that holds no code."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = _read(path)
        for wrapper in WRAPPERS:
            if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
                content = content[wrapper]
        entries = content.items() if isinstance(content, Mapping) else ()
        self.tensors = {str(key): value for key, value in entries if isinstance(value, Tensor)}
        if not self.tensors:
            raise ModelError(f"{path} holds no state_dict, at its top or under {', '.join(WRAPPERS)}.")

    def class_count(self, module: nn.Module) -> int | None:
        """How many outputs the file gives the last layer of `module`, if that is not what it has now."""
        own = module.state_dict()
        head = [key for key, value in own.items() if value.ndim > 1][-1]
        stored = self._named_as(own).get(head)
        if stored is None or stored.shape == own[head].shape or stored.shape[1:] != own[head].shape[1:]:
            return None
        return len(stored)

    def load_into(self, classifier: Classifier) -> None:
        """Set every weight, and the mean and deviation if the file has them; or name the keys that differ."""
        own = classifier.module.state_dict()
        stored = self._named_as(own)
        for keys in NORMALIZATION_KEYS:
            if all(key in stored and key not in own for key in keys):
                mean, std = (tuple(stored.pop(key).flatten().tolist()) for key in keys)
                classifier.preprocessing = replace(classifier.preprocessing, mean=mean, std=std)
        differences = {
            "missing": [
                key
                for key, value in own.items()
                if key not in stored and isinstance(value, Tensor) and not key.endswith("num_batches_tracked")
            ],
            "unexpected": [key for key in stored if key not in own],
            "of another shape": [key for key in own if key in stored and stored[key].shape != own[key].shape],
        }
        if found := [_listed(kind, keys) for kind, keys in differences.items() if keys]:
            raise ModelError(f"{self.path} is for another architecture. Its keys: {'; '.join(found)}.")
        classifier.module.load_state_dict(stored, strict=False)

    def _named_as(self, own: Collection[str]) -> dict[str, Tensor]:
        """The tensors, without the prefixes that training wrappers add."""
        renamed = {}
        for key, value in self.tensors.items():
            while key not in own and key.startswith(PREFIXES):
                key = key.partition(".")[2]
            renamed[key] = value
        return renamed


def _read(path: Path) -> object:
    if not path.is_file():
        raise ModelError(f"There is no weights file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser
        code = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if code:
            raise ModelError(
                f"{path} is a pickle that would run code ({code[1]}). Save only the model's state_dict()."
            ) from error
        raise ModelError(
            f"{path} is damaged, or is not a .safetensors file or a saved state_dict."
        ) from error


def _listed(kind: str, keys: list[str]) -> str:
    return f"{len(keys)} {kind} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
