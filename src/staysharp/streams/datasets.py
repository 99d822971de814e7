"""Labelled images that can be loaded in any order: arrays, files, and corrupted copies of either."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from staysharp.errors import InputError
from staysharp.sizes import is_imagenet_size
from staysharp.streams.corruptions import corrupt, jpeg_round_trip
from staysharp.streams.folders import find_images
from staysharp.streams.images import read_image
from staysharp.streams.labels import class_indices
from staysharp.zoo import Classifier, Preprocessing

Integers = NDArray[np.int64]
Steps = Sequence[tuple[str, float]]  # corruptions and their severities, applied in turn


class ImageSet(Protocol):
    @property
    def labels(self) -> Integers: ...

    def load(self, indices: Integers, random: np.random.Generator) -> Tensor:
        """These images as uint8 NCHW at the model's size."""


@dataclass(frozen=True)
class Arrays:
    """Images held as one uint8 NHWC array, in memory or mapped from disk."""

    images: NDArray[np.uint8]
    labels: Integers
    preprocessing: Preprocessing

    def load(self, indices: Integers, random: np.random.Generator | None = None) -> Tensor:
        images = self.images[indices]
        if images.shape[1:3] == tuple(self.preprocessing.size):
            return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
        return torch.stack([self.preprocessing.prepare(Image.fromarray(image)) for image in images])

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes())
        digest.update(np.ascontiguousarray(self.images).data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Files:
    """Image files under one folder, decoded when asked for."""

    folder: Path
    files: Sequence[Path]
    labels: Integers
    preprocessing: Preprocessing

    def load(self, indices: Integers, random: np.random.Generator | None = None) -> Tensor:
        return decode((self.folder / self.files[index] for index in indices), self.preprocessing)

    def fingerprint(self) -> str:
        """A hash of the labels, names and sizes. Reading every file would take too long."""
        listing = [(file.as_posix(), (self.folder / file).stat().st_size) for file in self.files]
        return hashlib.sha256(self.labels.tobytes() + ascii(listing).encode()).hexdigest()


@dataclass(frozen=True)
class Corrupted:
    """A clean set, corrupted afresh whenever it is loaded."""

    clean: Arrays | Files
    steps: Steps
    device: torch.device

    @property
    def labels(self) -> Integers:
        return self.clean.labels

    def load(self, indices: Integers, random: np.random.Generator) -> Tensor:
        return degrade(self.clean.load(indices).to(self.device), self.steps, random)


def by_name(images: ImageSet) -> Integers:
    """The pictures by file name, whatever their class folder. Those without names stay in their order."""
    if isinstance(images, Corrupted):
        return by_name(images.clean)
    if isinstance(images, Files):
        return np.argsort([file.name for file in images.files], kind="stable")
    return np.arange(len(images.labels))


def decode(sources: Iterable[Path | BinaryIO], preprocessing: Preprocessing) -> Tensor:
    """Read image files as uint8 NCHW at the model's size."""
    side = max(preprocessing.resized)
    return torch.stack([preprocessing.prepare(read_image(source, side)) for source in sources])


def degrade(images: Tensor, steps: Steps, random: np.random.Generator) -> Tensor:
    """Apply each corruption, and then the JPEG step with which ImageNet-C and CCC were saved."""
    generator = torch.Generator().manual_seed(int(random.integers(2**63)))
    for name, severity in steps:
        images = corrupt(images, name, severity, generator=generator)
    return jpeg_round_trip(images) if is_imagenet_size(images.shape[2:]) else images


def open_clean(path: Path, classifier: Classifier) -> Arrays | Files:
    """An npz file, or a folder with one folder per class. For a model that gives no one class, any folder."""
    if not classifier.meaning.whole_images:
        return unlabelled_folder(path, classifier)
    if path.is_dir():
        files = find_images(path)
        return Files(path, files, folder_labels(path, files, classifier), classifier.preprocessing)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    return _open_npz(path, classifier)


def unlabelled_folder(path: Path, classifier: Classifier) -> Files:
    """Each image's label is its number."""
    if not (files := find_images(path)):
        raise InputError(f"There are no images in {path}.")
    return Files(path, files, np.arange(len(files)), classifier.preprocessing)


def folder_labels(folder: Path, files: Sequence[Path], classifier: Classifier) -> Integers:
    """The class that each file's top folder names."""
    if not files:
        raise InputError(f"There are no images in {folder}.")
    if loose := next((file for file in files if len(file.parts) < 2), None):
        raise InputError(f"{folder / loose} has no label, since it is not in a class folder.")
    names = [file.parts[0] for file in files]
    indices = map_labels(folder, names, classifier)
    return np.array([indices[name] for name in names], dtype=np.int64)


def map_labels(where: Path, names: Sequence[str], classifier: Classifier) -> dict[str, int]:
    """`class_indices`, with a refusal that says which data it is about."""
    try:
        return class_indices(names, classifier)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def check_images(where: Path, images: NDArray[np.generic]) -> None:
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] != 3 or not images.size:
        raise InputError(
            f"{where}: images must be uint8 of shape (N, height, width, 3), "
            f"not {images.dtype} {images.shape}."
        )


def checked_labels(where: Path, labels: NDArray[np.generic], classes: int, owner: str) -> Integers:
    """Labels as int64, if each is one of `owner`'s `classes`."""
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not labels.size:
        raise InputError(f"{where}: labels must be a row of integers, not {labels.dtype} {labels.shape}.")
    values = np.array(labels, dtype=np.int64)
    if values.min() < 0 or values.max() >= classes:
        raise InputError(
            f"{where}: labels run from {values.min()} to {values.max()}, but {owner} has {classes} classes."
        )
    return values


@contextmanager
def reading_npz(path: Path) -> Iterator[Any]:
    """The open archive. Whatever is wrong with an array in it becomes an `InputError`."""
    try:
        with np.load(path) as archive:
            yield archive
    except InputError:
        raise
    except (KeyError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be used: {str(error).strip(chr(34))}") from error


def npz_labels(path: Path, archive: Any, images: int, classifier: Classifier) -> Integers:
    """The archive's `labels` as the model's outputs, by way of its `classes` if it names them."""
    labels = archive["labels"]
    names = archive["classes"].astype(str).ravel().tolist() if "classes" in archive else None
    if names and classifier.class_names and names != classifier.class_names:
        indices = map_labels(path, names, classifier)
        labels = checked_labels(path, labels, len(names), "its class list")
        labels = np.array([indices[name] for name in names])[labels]
    elif names and len(names) != classifier.class_count:
        raise InputError(
            f"{path} lists {len(names)} classes, but {classifier.name} has {classifier.class_count}."
        )
    if len(checked := checked_labels(path, labels, classifier.class_count, classifier.name)) != images:
        raise InputError(f"{path} has {images} images but {len(checked)} labels.")
    return checked


def _open_npz(path: Path, classifier: Classifier) -> Arrays:
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a whole npz file. Unpack other archives, and pass their folder.")
    with reading_npz(path) as archive:
        if missing := [key for key in ("images", "labels") if key not in archive]:
            raise KeyError(f"it has no array called {missing[0]!r}")
        images = archive["images"]
        if images.dtype == np.uint8 and images.ndim >= 3 and images.shape[3:] in ((), (1,)):  # grey
            images = np.broadcast_to(images.reshape(*images.shape[:3], 1), (*images.shape[:3], 3))
        check_images(path, images)
        return Arrays(images, npz_labels(path, archive, len(images), classifier), classifier.preprocessing)
