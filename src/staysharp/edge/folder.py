"""What an exported folder says of its model, and the files that hold that."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from staysharp.errors import StateError
from staysharp.monitor.estimates import Confidence
from staysharp.monitor.reference import Reference
from staysharp.runtimes import Floats

FORMAT, VERSION = "staysharp-export", 1
DESCRIPTION, ARRAYS = "model.json", "statistics.npz"
PREDICTING, MEASURING, WEIGHTS = "predict.onnx", "measure.onnx", "weights.bin"


@dataclass(frozen=True, eq=False)
class Description:
    """Arrays have a value for each channel of each point, end to end."""

    name: str
    class_names: list[str] | None
    classes: int
    preprocessing: dict[str, Any]
    points: list[dict[str, Any]]
    """Each one's `path`, `channels` and `strength` of alignment, and whether it is `early`."""
    rows: dict[str, int]
    """The most images in a call of each graph."""
    any_batch: bool
    """Whether the graphs take fewer too."""
    class_shares: list[float] | None
    source: Floats
    """The frozen model's correction: the scales, then the shifts."""
    target: Floats
    """The means, and below them the variances, of clean input with the expected class mix."""
    reference: Reference | None

    def save(self, folder: Path) -> None:
        """Comes last, since it lists the folder's other files with their checksums."""
        arrays: dict[str, Any] = {}

        def plain(values: dict[str, Any]) -> dict[str, Any]:
            arrays.update({name: each for name, each in values.items() if isinstance(each, np.ndarray)})
            return {name: each for name, each in values.items() if name not in arrays}

        facts = plain(vars(self)) | {"reference": self.reference and plain(asdict(self.reference))}
        np.savez(folder / ARRAYS, **arrays)
        header = {"format": FORMAT, "version": VERSION, "files": checksums(folder)}
        (folder / DESCRIPTION).write_text(json.dumps(facts | header, indent=1), "utf-8")

    @classmethod
    def load(cls, folder: Path) -> Description:
        """Raises `StateError` for a folder that is no export, is damaged, or has a newer format."""
        facts, files = read(folder)
        for name in (ARRAYS, PREDICTING, MEASURING, WEIGHTS):
            if not (folder / name).is_file() or _checksum(folder / name) != files.get(name):
                raise StateError(f"{folder / name} is missing or damaged. Copy the whole folder again.")
        with np.load(folder / ARRAYS) as file:
            arrays = dict(file)
        own = {name: arrays.pop(name) for name in ("source", "target")}
        try:
            if reference := facts.pop("reference"):
                confidence = reference.pop("confidence")
                reference = Reference(
                    **reference, **arrays, confidence=confidence and Confidence(**confidence)
                )
            return cls(**facts, **own, reference=reference)
        except (KeyError, TypeError) as error:
            raise StateError(
                f"{folder / DESCRIPTION} is damaged ({error}). Export the model again."
            ) from error


def read(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The description's facts, and the checksum of each file that was exported."""
    try:
        facts = json.loads((folder / DESCRIPTION).read_bytes())
        ours, newer = facts.pop("format") == FORMAT, facts.pop("version") > VERSION
        files = {} if newer else dict(facts.pop("files"))
    except FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError:
        ours = False
    if not ours:
        raise StateError(
            f"{folder} is not a folder that staysharp export wrote, or its {DESCRIPTION} is damaged."
        )
    if newer:
        raise StateError(f"{folder} has a newer format than this staysharp reads. Import the copy inside it.")
    return facts, files


def checksums(folder: Path) -> dict[str, str]:
    """Of all files but the description and Python's caches."""
    files = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return {
        path.as_posix(): _checksum(folder / path)
        for path in files
        if path != Path(DESCRIPTION) and (path.parent.name, path.suffix) != ("__pycache__", ".pyc")
    }


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
