"""The weights in a file, matched to the layers of a network."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from staysharp.errors import ModelError
from staysharp.zoo import weight_files
from staysharp.zoo.classifier import Classifier

WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net")
PREFIXES = ("module.", "model.")
NORMALIZATION_KEYS = (("mu", "sigma"), ("normalize.mean", "normalize.std"))  # as RobustBench stores them
LOSS = re.compile(r"(loss|criteri)[^.]*\.", re.IGNORECASE)
AUXILIARY_HEAD = re.compile(
    r"(AuxLogits|aux[12]|aux_classifier)\."
)  # torchvision's, which only training uses


class Checkpoint:
    """The tensors of a file, and what is known of their training.

    Args:
        path: A safetensors file or a PyTorch pickle.
        size: The height and width that the user wants to run the weights at.
    """

    def __init__(self, path: Path, size: tuple[int, int] | None = None) -> None:
        self.path, self.size = path, size
        content = weight_files.read(path)
        arguments = content.get("args") if isinstance(content, Mapping) and "arch" in content else None
        self.timm_arguments: dict[str, Any] = getattr(arguments, "__dict__", {})
        for wrapper in WRAPPERS:
            if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
                content = content[wrapper]
        entries = content.items() if isinstance(content, Mapping) else ()
        self.tensors = {
            str(key).replace("_orig_mod.", ""): value for key, value in entries if isinstance(value, Tensor)
        }
        if not self.tensors:
            raise ModelError(f"{path} holds no state_dict, at its top or under {', '.join(WRAPPERS)}.")

    def named_as(self, module: nn.Module) -> dict[str, Tensor]:
        """The tensors under the keys of `module`, without those that only training uses."""
        own = {key.replace("_orig_mod.", ""): key for key in module.state_dict()}
        prefix = self._prefix(own)
        stored: dict[str, Tensor] = {}
        for key in sorted(self.tensors, key=lambda key: not key.startswith(prefix)):
            name = key.removeprefix(prefix)
            while name not in own and name.startswith(PREFIXES):
                name = name.partition(".")[2]
            if own.get(name, name) in stored:  # such as a wrapper's head, after the network's own
                stored[f"a second {name}"] = self.tensors[key]
            else:
                stored[own.get(name, name)] = self.tensors[key]
        spare = _only_for_training(stored, set(own.values()))
        return {key: value for key, value in stored.items() if key not in spare}

    def other_shapes(self, module: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
        """The module's tensor and the file's, for each key at which their shapes differ."""
        own, stored = module.state_dict(), self.named_as(module)
        return {
            key: (own[key], stored[key])
            for key in own
            if key in stored and own[key].shape != stored[key].shape
        }

    def load_into(self, classifier: Classifier) -> None:
        """Set every weight, and the mean and deviation if the file has them; or name the keys that differ."""
        own, stored = classifier.module.state_dict(), self.named_as(classifier.module)
        for keys in NORMALIZATION_KEYS:
            if all(key in stored and key not in own for key in keys):
                mean, std = (tuple(stored.pop(key).flatten().tolist()) for key in keys)
                classifier.preprocessing = replace(classifier.preprocessing, mean=mean, std=std)
        self.refuse_if_any(
            missing=[key for key, value in own.items() if key not in stored and isinstance(value, Tensor)],
            unexpected=[key for key in stored if key not in own],
            reshaped=self.other_shapes(classifier.module),
        )
        classifier.module.load_state_dict(stored, strict=False)

    def refuse_if_any(
        self, missing: Iterable[str], unexpected: Iterable[str], reshaped: Iterable[str]
    ) -> None:
        differences = {
            "missing": [key for key in missing if not key.endswith("num_batches_tracked")],
            "unexpected": list(unexpected),
            "of another shape": list(reshaped),
        }
        if found := [_listed(kind, keys) for kind, keys in differences.items() if keys]:
            raise ModelError(f"{self.path} is for another architecture. Its keys: {'; '.join(found)}.")

    def _prefix(self, own: Collection[str]) -> str:
        """The prefix under which the file has most of the keys in `own`."""
        votes = Counter(
            key[:start]
            for key in self.tensors
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
            if key[start:] in own
        )
        needed = sum(not key.endswith("num_batches_tracked") for key in own)
        if len(whole := [repr(prefix) for prefix, count in votes.items() if count >= needed]) > 1:
            raise ModelError(
                f"{self.path} holds several networks, under the prefixes {', '.join(whole[:3])}. "
                "Save the state_dict() of the one to use."
            )
        return max(votes, key=votes.__getitem__, default="")


def _only_for_training(stored: Mapping[str, Tensor], own: Collection[str]) -> set[str]:
    """The keys of a loss or an auxiliary head. Any other spare key may be a layer that changes the answer.

    A loss is known by its name, or by holding nothing but one weight for each class.
    """
    heads = [stored[key] for key in stored if key in own and stored[key].ndim > 1]
    owners = Counter(key.partition(".")[0] for key in stored)
    return {
        key
        for key, value in stored.items()
        if key not in own
        and (
            LOSS.search(key)
            or AUXILIARY_HEAD.match(key)
            or (
                key.endswith(("weight", "weights"))
                and owners[key.partition(".")[0]] == 1
                and any(value.shape == head.shape[:1] for head in heads[-1:])
            )
        )
    }


def _listed(kind: str, keys: list[str]) -> str:
    return f"{len(keys)} {kind} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
