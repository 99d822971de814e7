"""What clean input looks like to a model, by class, and the file that holds it. See `docs/reference.md`."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from staysharp.atomic import replacing
from staysharp.domains import Array, judge
from staysharp.domains.alignment import Statistics, mixed
from staysharp.errors import OptionError, StateError
from staysharp.monitor.alerts import Baseline
from staysharp.monitor.estimates import Confidence

FORMAT, VERSION = "staysharp-reference", 2
_ARRAYS = ("counts", "mean", "variance", "class_means", "class_variances", "features", "signatures")
"""Version 1 lacks the last two."""
LEAST_EFFECTIVE = 24
"""A reference describes a class mix if it is worth this many images of it: 1 / Σ (π_c² / n_c)."""


@dataclass(frozen=True, eq=False, repr=False)
class Reference:
    """The mean and variance of each channel at a model's correction points. Made by `staysharp.calibrate`.

    Attributes:
        model: A hash of the weights that it was made with.
        points: Each point's path in the model, and its number of channels.
        labelled: Whether the classes were given, rather than predicted by the model.
        counts: The images of each class.
        class_means: Classes × channels, or no rows for a model with too many classes.
        features: The mean input of the head.
        signatures: The spread of the images' signatures, and `limit` how far a class mix can move it.
        confidence: What `health` needs to estimate accuracy. It takes labels.
    """

    model: str
    points: dict[str, int]
    labelled: bool
    counts: NDArray[np.int64]
    mean: NDArray[np.float32]
    variance: NDArray[np.float32]
    class_means: NDArray[np.float32]
    class_variances: NDArray[np.float32]
    features: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    signatures: Array = field(default_factory=lambda: np.empty(0))
    limit: float | None = None
    confidence: Confidence | None = None
    task: str = "classification"

    @property
    def images(self) -> int:
        return int(self.counts.sum())

    @property
    def baseline(self) -> Baseline | None:
        return None if self.limit is None else Baseline(self.signatures, self.images, self.limit)

    def shares(self) -> Array:
        return judge.class_mix(self.counts / self.images, self.images)

    def for_mix(self, shares: Array) -> Statistics | None:
        """Clean statistics for any class mix, if it has enough images of those classes."""
        if not len(self.class_means) or (shares**2 / np.maximum(self.counts, 1)).sum() > 1 / LEAST_EFFECTIVE:
            return None
        return mixed(Statistics(self.class_means, self.class_variances), shares.astype(np.float32))

    def require_model(self, fingerprint: str, widths: Sequence[int] | None = None) -> None:
        if self.model != fingerprint or widths not in (None, list(self.points.values())):
            raise StateError(
                "The reference was made with another model: the weights differ. Calibrate this one."
            )

    def __repr__(self) -> str:
        return f"Reference(images={self.images}, classes={len(self.counts)}, labelled={self.labelled})"

    def __deepcopy__(self, _memo: dict[int, Any]) -> Reference:
        return self  # it never changes, so all adapters share it

    def describe(self) -> dict[str, Any]:
        return {"images": self.images, "labelled": self.labelled}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to one safetensors file, atomically. It holds no image."""
        import safetensors.numpy  # here, since an exported folder runs without it

        arrays = {name: np.ascontiguousarray(getattr(self, name)) for name in _ARRAYS}
        plain = {name: getattr(self, name) for name in ("model", "points", "labelled", "limit", "task")}
        facts = json.dumps(plain | {"confidence": self.confidence and asdict(self.confidence)})
        header = {
            "format": FORMAT,
            "version": str(VERSION),
            "facts": facts,
            "sha256": _checksum(facts, arrays),
        }
        with replacing(path) as scratch:
            scratch.write_bytes(safetensors.numpy.save(arrays, header))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Reference:
        """Raises `StateError` for a file that is missing, damaged, no reference, or of a newer format."""
        import safetensors

        if not Path(path).is_file():
            raise StateError(f"There is no reference {path}. Make one with calibrate.")
        try:
            with safetensors.safe_open(os.fspath(path), "numpy") as file:
                header = file.metadata() or {}
                if header.get("format") != FORMAT or not header.get("version", "").isdecimal():
                    raise StateError(f"{path} is not a staysharp reference. Make one with calibrate.")
                if int(header["version"]) > VERSION:
                    raise StateError(f"{path} has a newer format than this staysharp reads. Upgrade.")
                names = _ARRAYS if int(header["version"]) > 1 else _ARRAYS[:-2]
                arrays = {name: file.get_tensor(name) for name in names}
        except safetensors.SafetensorError as error:
            raise StateError(f"{path} is damaged, or is not a staysharp reference ({error}).") from error
        if _checksum(header.get("facts", ""), arrays) != header.get("sha256"):
            raise StateError(f"{path} is damaged: its contents do not match its checksum.")
        facts = json.loads(header["facts"])
        confidence = facts.pop("confidence", None)
        return cls(**facts, **arrays, confidence=confidence and Confidence(**confidence))


def as_reference(given: Any) -> Reference | None:
    """From the option `reference`."""
    if isinstance(given, str | os.PathLike):
        return Reference.load(given)
    if not isinstance(given, Reference | None):
        raise OptionError(
            f"reference must be what calibrate returned, or its file, not a {type(given).__name__}."
        )
    return given


def _checksum(facts: str, arrays: dict[str, Any]) -> str:
    digest = hashlib.sha256(facts.encode())
    for name in arrays:
        digest.update(
            f"{name} {arrays[name].dtype} {list(arrays[name].shape)}".encode() + arrays[name].tobytes()
        )
    return digest.hexdigest()
