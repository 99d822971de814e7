"""The severities that hold a frozen model at a CCC difficulty, measured when needed and kept on disk."""

import copy
import hashlib
import json
import os
import warnings
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from staysharp.atomic import replacing
from staysharp.errors import StateError
from staysharp.model.outputs import logits_of
from staysharp.streams.datasets import Arrays, Files, Steps, degrade
from staysharp.streams.stream import chunk_size, seeded
from staysharp.zoo import Classifier

VERSION = 1  # of the stored files, the search, and the corruptions that it measures
_PROBE_IMAGES = 96
_CLEAN_IMAGES = 384
_PROBES = 4
_RESNET50_CLEAN, _RESNET50_CHANCE = 76.13, 0.1


def target_accuracy(baseline: float, clean: float, classes: int) -> float:
    """The accuracy that lies between chance and `clean` as `baseline` does for ResNet-50, in percent."""
    if not baseline:
        return 0.0
    chance = 100 / classes
    return chance + (clean - chance) * (baseline - _RESNET50_CHANCE) / (_RESNET50_CLEAN - _RESNET50_CHANCE)


def cache_folder() -> Path:
    if chosen := os.environ.get("STAYSHARP_CACHE"):
        return Path(chosen).expanduser()
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or Path.home() / ".cache"
    return Path(base) / "staysharp"


class Calibration:
    """Each measurement depends only on the model, the data and its own name, never on a stream's seed or on
    other measurements having been cached. Each has its own file, so concurrent workers need no lock.
    """

    def __init__(
        self, classifier: Classifier, clean: Arrays | Files, baseline: int, device: torch.device
    ) -> None:
        self._classifier, self._clean, self._baseline, self._device = classifier, clean, baseline, device
        self._known: dict[str, float] = {}

    def target(self) -> float:
        """The frozen accuracy that the walk aims for, in percent."""
        return target_accuracy(self._baseline, self._clean_accuracy(), len(np.unique(self._clean.labels)))

    def severities(self, first: str, second: str, share: float) -> tuple[float, float]:
        """Severities that meet the target, with `share` of their sum in the second, up to 5 each."""
        if share == 1:  # the next leg's start
            return 0.0, self.severities(second, first, 0)[0]
        most = 10.0 if share else 5.0

        def steps(total: float) -> Steps:
            later = min(5.0, max(total * share, total - 5))
            return [(first, min(5.0, total - later)), (second, later)]

        name = f"{self._baseline}-{first}" + (f"-{second}-{share}" if share else "")
        total = self._remember(name, lambda: self._search(name, steps, most)) if self._baseline else most
        (_, earlier), (_, later) = steps(total)
        return earlier, later

    def _search(self, name: str, steps: Callable[[float], Steps], most: float) -> float:
        """Halve the range of total severity a few times, and interpolate within what is left."""
        target = self.target()
        images, labels = self._sample(name, _PROBE_IMAGES)
        low, above = 0.0, self._clean_accuracy() - target
        high, below = most, None
        for _ in range(_PROBES):
            middle = (low + high) / 2
            excess = self._accuracy(degrade(images, steps(middle), seeded(name, "noise")), labels) - target
            if excess > 0:
                low, above = middle, excess
            else:
                high, below = middle, excess
        if below is None or above <= 0:  # the target is out of reach, or the model is no better than chance
            return high
        return low + (high - low) * above / (above - below)

    def _clean_accuracy(self) -> float:
        return self._remember("clean", lambda: self._accuracy(*self._sample("clean", _CLEAN_IMAGES)))

    def _sample(self, name: str, count: int) -> tuple[Tensor, Tensor]:
        available = len(self._clean.labels)
        indices = seeded(name, "sample").choice(available, min(count, available), replace=False)
        return self._clean.load(indices).to(self._device), torch.from_numpy(self._clean.labels[indices])

    @torch.no_grad()
    def _accuracy(self, images: Tensor, labels: Tensor) -> float:
        preprocessing = self._classifier.preprocessing
        dtype = next(self._module.parameters(), torch.zeros(())).dtype
        predictions = [
            logits_of(self._module(preprocessing.normalize(part).to(dtype))).argmax(1).cpu()
            for part in images.split(min(96, chunk_size(preprocessing.size)))
        ]
        return 100 * int((torch.cat(predictions) == labels).sum()) / len(labels)

    @cached_property
    def _module(self) -> nn.Module:
        module = self._classifier.module
        if self._device.type == "cpu" and not module.training:
            return module
        return copy.deepcopy(module).to(self._device).eval()

    @cached_property
    def _folder(self) -> Path:
        model = (self._classifier.name, self._classifier.fingerprint(), self._classifier.preprocessing)
        code = (version("staysharp"), version("torch"), version("numpy"), self._device.type)
        key = hashlib.sha256(ascii((model, code, self._clean.fingerprint())).encode()).hexdigest()
        return cache_folder() / f"ccc-v{VERSION}" / key[:24]

    def _remember(self, name: str, measure: Callable[[], float]) -> float:
        if name not in self._known:
            file = self._folder / f"{name}.json"
            value = _read(file)
            if value is None:
                value = measure()
                _write(file, value)
            self._known[name] = value
        return self._known[name]


def _read(file: Path) -> float | None:
    """The stored value, or None if it is absent or damaged."""
    try:
        stored = json.loads(file.read_bytes())
        is_newer, value = stored["version"] > VERSION, float(stored["value"])
    except OSError, ValueError, KeyError, TypeError:
        return None
    if is_newer:
        raise StateError(f"{file} was written by a newer staysharp. Upgrade, or delete it.")
    return value if 0 <= value <= 100 else None


def _write(file: Path, value: float) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as scratch:
            scratch.write_text(json.dumps({"version": VERSION, "value": value}))
    except OSError as error:
        message = f"Calibration cannot be kept in {cache_folder()} ({error.strerror}). Set STAYSHARP_CACHE."
        warnings.warn(message, stacklevel=1)
