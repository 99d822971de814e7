"""A finished run, found again through its record: its model, its rows and its pictures."""

import csv
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, chdir
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from staysharp.apps.adapters import AdapterSettings
from staysharp.apps.run.frames import Frame, Region
from staysharp.apps.run.inputs import open_source
from staysharp.apps.run.inputs.folder import Folder
from staysharp.apps.run.job import RECORD_FORMAT
from staysharp.apps.run.rows import Guess
from staysharp.errors import InputError, StateError
from staysharp.spreadsheet import as_text
from staysharp.tasks.findings import FINDINGS
from staysharp.zoo import Classifier

Cells = Mapping[str, Any]


class PastRun:
    def __init__(self, predictions: Path, device: torch.device) -> None:
        self.path, record = predictions, Path(f"{predictions}.run.json")
        if not predictions.is_file():
            raise InputError(f"There is no file {predictions}.")
        if not record.is_file():
            raise InputError(f"There is no {record}, which a finished run leaves beside its output.")
        try:
            self._record = json.loads(record.read_text("utf-8"))
            if self._record["format"] > RECORD_FORMAT:
                raise StateError(f"{record} has a newer format than this staysharp reads. Upgrade.")
            self._given, self._ended = self._record["settings"], record.stat().st_mtime
            known = {
                each.name: self._given[each.name]
                for each in fields(AdapterSettings)
                if each.name in self._given
            }
            known |= {name: Path(known[name]) for name in ("weights", "source_data") if known.get(name)}
            self.settings = replace(AdapterSettings(**known), device=device)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise StateError(f"{record} is damaged ({error}).") from error
        if (task := self._record.get("task")) in FINDINGS:
            raise InputError(
                f"audit takes one class for each image, so it cannot serve task={task!r}. To measure this model, "
                "label some images and give them to staysharp run with --labels and --compare-frozen."
            )
        if self.settings.runtime != "torch":
            self.settings = replace(self.settings, device=torch.device("cpu"))
        self.newer: Path | None = None
        """A file that was read again, and has been modified since the run."""

    def at_home(self) -> AbstractContextManager[None]:
        """In the folder that the run's relative paths start from, if that is still there."""
        folder = Path(self._record.get("directory", "."))
        return chdir(folder if folder.is_dir() else ".")

    @cached_property
    def classifier(self) -> Classifier:
        with self.at_home():
            classifier = self.settings.classifier()
        if classifier.fingerprint() != self._record["fingerprint"]:
            raise StateError(
                f"The weights of {self.settings.model} are no longer those that made {self.path}."
            )
        return classifier

    @cached_property
    def checksum(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def answers(self) -> Iterator[tuple[int, Guess, Guess | None]]:
        """The place of each row that has an answer, with the adapted one, and the frozen one where it is given."""
        prefix, count = "adapted_" if self._given.get("shadow") else "", 0
        try:
            for count, cells in enumerate(self._rows(), 1):
                if own := _guess(cells, prefix):
                    frozen = _guess(cells, "frozen_") if "frozen_class_index" in cells else None
                    yield count - 1, own, frozen
        except (ValueError, KeyError, TypeError, csv.Error) as error:
            raise InputError(
                f"{self.path} is not as the run wrote it, after row {count} ({error})."
            ) from error
        if count != self._record["images"] + self._record["unreadable"]:
            raise InputError(f"{self.path} has gained or lost rows since the run.")

    def pictures(self, places: Collection[int]) -> Iterator[tuple[int, Frame]]:
        """The frames of these rows, not yet loaded. In a folder they go by name, so that files may be added."""
        if not places:
            return
        self.require_files()
        inputs = list(map(Path, self._given["inputs"]))
        source = open_source(inputs, self._given.get("bit_depth"))
        source.stride, by_name = self._given.get("stride", 1), isinstance(source, Folder)
        wanted = {
            cells["file"] if by_name else place: (place, cells["file"], _number(cells))
            for place, cells in enumerate(self._rows())
            if place in places
        }
        for position, frame in enumerate(source.unloaded()):
            name = self._written(frame.name)
            if found := wanted.get(key := name if by_name else position):
                place, file, number = found
                # The record has the paths of named files resolved, and the rows have them as typed.
                same = Path(frame.name) in inputs or _same_end(name, file)
                if frame.error or frame.number != number or not same:
                    raise _changed(file)
                files = [inputs[0] / frame.name] if by_name else inputs
                self.newer = self.newer or next((f for f in files if f.stat().st_mtime > self._ended), None)
                yield place, frame if by_name else replace(frame, name=file)
                del wanted[key]
                if not wanted:
                    return
        raise _changed(next(iter(wanted.values()))[1])

    def require_files(self) -> None:
        if self._given.get("address") or self._given["inputs"] == ["-"]:
            raise InputError(
                f"{self.path} came from a camera or from standard input, whose pictures cannot be read again. "
                "Record a video or keep the images in a folder, run on that, and audit that run."
            )

    def loaded(self, frame: Frame) -> Frame:
        """As the model saw it."""
        frame = frame.loaded(self.classifier.preprocessing, self._region)
        if frame.error:
            raise InputError(f"{frame.title!r} can no longer be read: {frame.error}.")
        return frame

    def whole(self, frame: Frame, side: int) -> Image.Image:
        """Before any resizing, for a person to look at."""
        assert frame.load is not None
        return self._region.cut(frame.load(0)) if self._region else frame.load(side)

    def batch(self, frames: Collection[Frame]) -> torch.Tensor:
        pixels = torch.stack([frame.pixels for frame in frames if frame.pixels is not None])
        return self.classifier.preprocessing.normalize(pixels.to(self.settings.device))

    @property
    def _region(self) -> Region | None:
        return Region(*self._given["roi"]) if self._given.get("roi") else None

    def _rows(self) -> Iterator[Cells]:
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            yield from csv.DictReader(file) if self._given["format"] == "csv" else map(json.loads, file)

    def _written(self, name: str) -> str:
        return (
            as_text(name).encode(errors="backslashreplace").decode()
            if self._given["format"] == "csv"
            else name
        )


def _changed(file: str) -> InputError:
    return InputError(f"The input has changed since the run: {file!r} is not as it was.")


def _guess(cells: Cells, prefix: str) -> Guess | None:
    index = cells[f"{prefix}class_index"]
    return None if index in (None, "") else Guess(int(index), float(cells[f"{prefix}confidence"]))


def _same_end(name: str, other: str) -> bool:
    return Path(name).name.lstrip("'") == Path(other).name.lstrip("'")


def _number(cells: Cells) -> int | None:
    return None if cells.get("frame") in (None, "") else int(cells["frame"])
