"""Small models and data for the stream tests."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from staysharp.zoo import Classifier, Preprocessing


class Nearest(nn.Module):
    """Picks the closest of some pictures, by a few pixels only, so that corruptions mislead it."""

    def __init__(self, pictures):
        super().__init__()
        self.register_buffer("pictures", pictures)
        self.seen = 0

    def forward(self, images):
        self.seen += len(images)
        return -torch.cdist(images[:, :, :2, :2].flatten(1), self.pictures[:, :, :2, :2].flatten(1))


def patterns(classes=4, side=16):
    return np.random.default_rng(0).integers(120, 136, (classes, side, side, 3), dtype=np.uint8)


def model(classes=4, side=16, names=None):
    """A classifier that is always right on `patterns`."""
    preprocessing = Preprocessing(size=(side, side))
    pictures = torch.from_numpy(patterns(classes, 16)).permute(0, 3, 1, 2)
    return Classifier(Nearest(preprocessing.normalize(pictures)).eval(), preprocessing, names, "toy")


def numbered(count, classes=4, side=16):
    """Labelled patterns whose last pixel tells them apart."""
    labels = np.arange(count) % classes
    images = patterns(classes, side)[labels]
    images[:, -1, -1, :2] = np.stack(np.divmod(np.arange(count), 256), axis=1)
    return images, labels


def numbers(batches):
    """Which of the `numbered` images these batches hold."""
    corners = torch.cat([batch.images[:, :2, -1, -1] for batch in batches]).long()
    return (corners[:, 0] * 256 + corners[:, 1]).tolist()


def write_npz(folder, count=40, side=16, **arrays):
    images, labels = numbered(count, side=side)
    np.savez(folder / "clean.npz", **{"images": images, "labels": labels, **arrays})
    return folder / "clean.npz"


def write_grey(file: Path, level, side=16):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (side, side), (level,) * 3).save(file)


def greys(batches):
    return [level for batch in batches for level in batch.images[:, 0, 0, 0].tolist()]


def labels_of(batches):
    return [label for batch in batches for label in batch.labels.tolist()]


def pixels(batches):
    return torch.cat([batch.images for batch in batches])


def contents(batches):
    return [
        (b.images.numpy().tobytes(), b.labels.tolist(), b.domain, b.segment, b.sample_domains, b.severity)
        for b in batches
    ]
