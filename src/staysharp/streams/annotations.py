"""The truth about pictures that have no one class: PNG masks, COCO JSON, YOLO text files, or a table of labels."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image

from staysharp.errors import InputError
from staysharp.streams.datasets import map_labels
from staysharp.streams.folders import SUFFIXES, scan_folder
from staysharp.streams.images import open_regular
from staysharp.streams.labels import caseless
from staysharp.streams.tables import Record, classes_in, read_table, text_lines
from staysharp.tasks import Detection, Multilabel, Segmentation
from staysharp.tasks.findings import UNLABELLED
from staysharp.zoo import Classifier
from staysharp.zoo.loading import read_names

LARGEST_JSON = 2**30
CHECKED = 16
"""Masks that are read at the start."""
NAMES_FILE = "classes.txt"
COCO_NUMBERS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
"""Of its 80 classes, in YOLO's order."""
PLACEHOLDERS = {"n/a", "__background__", "background"}
COLUMNS = {
    "file": ("image", "filename", "file name", "path", "image name"),
    "labels": ("label", "tags", "classes", "class"),
}


@dataclass
class Annotations:
    """Each labelled image's entry, by its name. `truth` has the form that its task's `Findings` state."""

    path: Path
    entries: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def read(self, images: Sequence[str], classifier: Classifier) -> None:
        raise NotImplementedError

    def truth(self, name: str, size: tuple[int, int]) -> Any:
        """For an upright picture of this width and height. Raises `InputError` if it cannot be that picture's."""
        return self.entries[name]

    def _matched[T](self, images: Sequence[str], given: Iterable[tuple[str, T]]) -> dict[str, T]:
        """By the end of the path, whatever the case and the extension."""
        by_stem = defaultdict[str, list[tuple[tuple[str, ...], str, T]]](list)
        for name, value in given:
            by_stem[_parts(name)[0]].append((_parts(name), name, value))
        matched, takers = {}, dict[str, str]()
        for image in images:
            own = _parts(image)
            fits = [each for each in by_stem[own[0]] if each[0][: len(own)] == own[: len(each[0])]]
            fits = [x for x in fits if x[1] == image] or [x for x in fits if x[0] == own] or fits
            if len(fits) > 1:
                raise InputError(f"{self.path}: {fits[0][1]!r} and {fits[1][1]!r} both fit {image!r}.")
            for _, name, value in fits:
                if takers.setdefault(name, image) != image:
                    raise InputError(f"{self.path}: {name!r} fits both {takers[name]!r} and {image!r}.")
                matched[image] = value
        if not matched:
            raise InputError(f"{self.path} labels none of the images, such as {images[0]!r}.")
        return matched

    def _files(self, suffix: str) -> Iterator[tuple[str, Path]]:
        files = scan_folder(self.path, is_other=bool)
        for file in (file for kind in files for file in kind if file.suffix.lower() == suffix):
            yield file.with_suffix("").as_posix(), self.path / file


class MaskFolder(Annotations):
    def read(self, images: Sequence[str], classifier: Classifier) -> None:
        self.entries = self._matched(images, self._files(".png"))
        first = [
            np.unique(np.array(self._load(path))).tolist() for path in islice(self.entries.values(), CHECKED)
        ]
        if classifier.class_count == 2 and {UNLABELLED} == set().union(*first) - {0}:
            self.notes.append(
                f"{UNLABELLED} in a mask is unlabelled. If it is the foreground, save that as 1."
            )

    def truth(self, name: str, size: tuple[int, int]) -> Any:
        mask = self._load(self.entries[name])
        _require_proportions(self.entries[name], mask.size, size)
        return np.array(mask.resize(size, Image.Resampling.NEAREST), dtype=np.int32)

    def _load(self, path: Path) -> Image.Image:
        try:
            with open_regular(path) as file:
                mask = Image.open(file, formats=["PNG"])
                values = np.atleast_3d(np.array(mask))[..., : 1 if mask.mode == "LA" else 3]
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{path} is not a whole PNG file.") from error
        if (values != values[..., :1]).any():
            raise InputError(f"{path} holds colours. A mask holds class numbers, in grey or with a palette.")
        return Image.fromarray(values[..., 0].astype(np.int32))


class CocoFile(Annotations):
    """Categories go by name, since their numbers are the file's own."""

    image_ids: dict[str, Any]
    category_ids: dict[int, Any]
    """By the model's class."""

    def read(self, images: Sequence[str], classifier: Classifier) -> None:
        if self.path.stat().st_size > LARGEST_JSON:
            raise InputError(f"{self.path} is larger than the limit of 1 GiB.")
        try:
            with open_regular(self.path) as file:
                self._take(json.load(file), images, classifier)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
            raise InputError(
                f"{self.path} is not COCO JSON with images, annotations and categories "
                f"({type(error).__name__}: {error})."
            ) from error

    def truth(self, name: str, size: tuple[int, int]) -> Any:
        stated, boxes = self.entries[name]
        _require_proportions(f"{name} in {self.path}", stated, size)
        return boxes

    def _take(self, coco: Any, images: Sequence[str], classifier: Classifier) -> None:
        listed = self._matched(images, ((str(each["file_name"]), each) for each in coco["images"]))
        self.image_ids = {name: each["id"] for name, each in listed.items()}
        self.entries = {name: ((int(x["width"]), int(x["height"])), []) for name, x in listed.items()}
        by_id = {listed[name]["id"]: entry for name, entry in self.entries.items()}
        own = [each for each in coco["annotations"] if each["image_id"] in by_id]
        names = {each["id"]: str(each["name"]) for each in coco["categories"]}
        used = {each["category_id"] for each in own}
        indices = map_labels(self.path, [names[each] for each in used], classifier)
        known = {caseless(name): index for index, name in enumerate(classifier.class_names or ())}
        self.category_ids = {known[caseless(x)]: at for at, x in names.items() if caseless(x) in known}
        self.category_ids |= {indices[names[each]]: each for each in used}
        for each in own:
            (width, height), boxes = by_id[each["image_id"]]
            x, y, across, down = map(float, each["bbox"])
            corners = x / width, y / height, (x + across) / width, (y + down) / height
            boxes.append([indices[names[each["category_id"]]], *corners, bool(each.get("iscrowd"))])


class YoloFolder(Annotations):
    """A line for each box: class, centre and sides. An image without a file holds no object."""

    def read(self, images: Sequence[str], classifier: Classifier) -> None:
        files = self._matched(images, (each for each in self._files(".txt") if each[1].name != NAMES_FILE))
        indices = self._numbering(classifier)
        self.entries = {name: list(_yolo(files[name], indices)) if name in files else [] for name in images}
        if lacking := len(images) - len(files):
            self.notes.append(f"Images without a file in {self.path}, which count as empty: {lacking}.")

    def _numbering(self, classifier: Classifier) -> Sequence[int]:
        """The model's class for each of YOLO's numbers."""
        places = (folder / NAMES_FILE for folder in (self.path, *self.path.resolve().parents[:2]))
        if listing := next(filter(Path.is_file, places), None):
            own = read_names(listing)
            self.notes.append(f"YOLO's classes are named by {listing}.")
            return list(map(map_labels(listing, own, classifier).__getitem__, own))
        names = list(map(caseless, classifier.class_names or ()))
        if len(names) == 91 and (names[1], names[90]) == ("person", "toothbrush"):
            self.notes.append(
                "YOLO's numbers are read as COCO's 80 classes, which the model numbers 1 to 90."
            )
            return COCO_NUMBERS
        if PLACEHOLDERS & set(names) or (not names and classifier.class_count in (0, 91)):
            raise InputError(
                f"{classifier.name} may number its classes with gaps or a background, which YOLO does not. Name "
                f"YOLO's classes in {self.path / NAMES_FILE}, one on each line, and the model's in --class-names."
            )
        self.notes.append(f"There is no {NAMES_FILE}, so YOLO's numbers are read as the model's own.")
        return range(classifier.class_count)


class LabelTable(Annotations):
    """The columns file and labels. A file may have several rows, and a cell several labels or none."""

    def read(self, images: Sequence[str], classifier: Classifier) -> None:
        records, names = read_table(self.path, COLUMNS), classifier.class_names or ()
        single = [
            Record(each.path, each.line, {"file": each["file"], "label": label})
            for each in records
            for label in _split(each["labels"], names)
        ]
        given = {each["file"]: set[int]() for each in records if each["file"]}
        for each, index in zip(single, classes_in(single, "label", classifier), strict=True):
            if not each["file"]:
                raise each.refusal("it names no file.")
            given[each["file"]].add(index)
        self.entries = self._matched(images, given.items())


_FORMATS: Mapping[str, tuple[type[Annotations] | None, type[Annotations] | None, str]] = {
    Multilabel.name: (None, LabelTable, "a table with the columns file and labels"),
    Segmentation.name: (MaskFolder, None, "a folder of PNG masks"),
    Detection.name: (YoloFolder, CocoFile, "a COCO JSON file or a folder of YOLO text files"),
}
"""For a folder, for a file, and in words."""


def wanted(classifier: Classifier) -> str:
    return f"--labels with {_FORMATS[classifier.meaning.name][2]}"


def read_annotations(path: Path, images: Sequence[str], classifier: Classifier) -> Annotations:
    """For the images of a folder, which are named by their paths inside it."""
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    for_folder, for_file, _ = _FORMATS[classifier.meaning.name]
    if (kind := for_folder if path.is_dir() else for_file) is None:
        raise InputError(f"A {classifier.meaning.name} model takes {wanted(classifier)}, not {path}.")
    annotations = kind(path)
    annotations.read(images, classifier)
    return annotations


def _parts(name: str) -> tuple[str, ...]:
    """From the last, without an image's extension."""
    path = PurePosixPath(caseless(name).replace("\\", "/"))
    return (path.with_suffix("") if path.suffix in SUFFIXES else path).parts[::-1] or ("",)


def _require_proportions(what: object, stated: Sequence[int], size: Sequence[int]) -> None:
    if not math.isclose(stated[0] * size[1], stated[1] * size[0], rel_tol=0.02):
        sizes = (" × ".join(map(str, each)) for each in (stated, size))
        raise InputError("{} is {}, but the upright picture is {}.".format(what, *sizes))


def _split(cell: str, names: Sequence[str]) -> list[str]:
    """At semicolons, bars and commas, unless that would cut a class's name."""
    parts = (part.strip() for part in re.split(r"[;|]", cell))
    labels = (label for part in parts for label in ([part] if part in names else part.split(",")))
    return list(filter(None, map(str.strip, labels)))


def _yolo(path: Path, indices: Sequence[int]) -> Iterator[list[float]]:
    for line, text in enumerate(text_lines(path), 1):
        if not text.strip():
            continue
        try:
            label, x, y, across, down = map(float, text.split())
            if not (label.is_integer() and all(-0.01 <= value <= 1.01 for value in (x, y, across, down))):
                raise ValueError
        except ValueError:
            raise InputError(
                f"{path}, line {line}: a box is its class's number, then its centre and sides from 0 to 1."
            ) from None
        if not 0 <= label < len(indices):
            raise InputError(
                f"{path}, line {line}: class {label:g} is not one of the {len(indices)} from 0. "
                f"Name the classes in {NAMES_FILE}, one on each line."
            )
        yield [indices[int(label)], x - across / 2, y - down / 2, x + across / 2, y + down / 2, False]
