"""The suite's tasks: for each, the images that a model is trained on, and others that it is scored on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from staysharp.atomic import replacing
from staysharp.streams.calibration import cache_folder
from staysharp.streams.labels import imagenet_wnids
from staysharp.zoo import Preprocessing

CACHE = cache_folder() / "deployment-v1"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PACS_CLASSES = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]


@dataclass(frozen=True)
class Task:
    """`read(data, preprocessing)` gives pools of (images, labels) by name, which share no image.

    Models and references are made from the pool "source", and streams from the others.
    """

    name: str
    classes: int
    preprocessing: Preprocessing
    read: Callable

    def pool(self, data: Path, name: str) -> Path:
        path = CACHE / "pools" / self.name / f"{name}.npz"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            for pool, (images, labels) in self.read(data, self.preprocessing).items():
                with replacing(path.with_stem(pool)) as scratch, scratch.open("wb") as file:
                    np.savez(file, images=images, labels=labels)
        return path


def arrays(path):
    with np.load(path) as file:
        return file["images"], file["labels"]


def prepared(pictures, preprocessing):
    return np.stack([preprocessing.prepare(picture.convert("RGB")).permute(1, 2, 0) for picture in pictures])


def split(images, labels, source):
    order = np.random.default_rng(0).permutation(len(labels))
    parts = {"source": order[:source], "clean": order[source:]}
    return {name: (images[rows], labels[rows]) for name, rows in parts.items()}


def photos(data, preprocessing, *, folder, classes, source):
    files, names = sorted((data / folder).glob("*/*")), classes()
    labels = np.array([names.index(file.parent.name) for file in files])
    return split(prepared(map(Image.open, files), preprocessing), labels, source)


def cifar(data, _preprocessing, *, name):
    return {"source": arrays(data / f"{name}_train2000.npz"), "clean": arrays(data / f"{name}_test.npz")}


def defects(data, preprocessing, *, good, defective):
    """Three CIFAR-10 classes stand for good parts, and a fourth for defects: 3% of the source images."""
    pools = {}
    for name, (images, labels) in cifar(data, preprocessing, name="cifar10").items():
        negatives, positives = np.flatnonzero(np.isin(labels, good)), np.flatnonzero(labels == defective)
        kept = positives[: round(len(negatives) * 3 / 97)] if name == "source" else positives
        rows = np.sort(np.concatenate([negatives, kept]))
        pools[name] = images[rows], (labels[rows] == defective).astype(np.int64)
    return pools


def digits(data, preprocessing, *, own, other):
    def read(name):
        images, labels = arrays(data / f"{name}.npz")
        if name.startswith("usps"):  # its digits fill the frame; a margin of two pixels is half of MNIST's
            images = np.pad(images, [(0, 0), (2, 2), (2, 2)])
        return prepared(map(Image.fromarray, images), preprocessing), labels

    return split(*read(own), 3000) | {"other": read(other)}


def square(side, mean=Preprocessing.mean, std=Preprocessing.std):
    return Preprocessing((side, side), mean, std, crop=1)


CIFAR10 = square(32, (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010))
CIFAR100 = square(32, (0.5070, 0.4865, 0.4409), (0.2673, 0.2564, 0.2761))
GREY = square(24, (0.2,) * 3, (0.3,) * 3)
TASKS = {
    task.name: task
    for task in [
        Task("cifar10", 10, CIFAR10, partial(cifar, name="cifar10")),
        Task("cifar100", 100, CIFAR100, partial(cifar, name="cifar100")),
        Task("ships", 2, CIFAR10, partial(defects, good=[0, 1, 9], defective=8)),
        Task("frogs", 2, CIFAR10, partial(defects, good=[3, 4, 5], defective=6)),
        Task("mnist", 10, GREY, partial(digits, own="mnist", other="usps_train")),
        Task("usps", 10, GREY, partial(digits, own="usps_train", other="mnist")),
        Task(
            "pacs", 7, square(96), partial(photos, folder="pacs/photo", classes=PACS_CLASSES.copy, source=900)
        ),
        Task(
            "imagenet",
            1000,
            square(128),
            partial(photos, folder="imagenet", classes=imagenet_wnids, source=500),
        ),
    ]
}
