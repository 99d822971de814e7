"""Each task's images. Models and references are made from the pool "source", which shares none with the others."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data import ImageNetInfo

from staysharp.streams.annotations import COCO_NUMBERS
from staysharp.zoo import Preprocessing

CAMVID_CLASSES = "sky building pole road pavement tree sign fence car pedestrian bicyclist".split()  # noqa: SIM905
UNLABELLED = len(CAMVID_CLASSES)
VEHICLES = [0, 1, 8, 9]

MOSAIC = Preprocessing((64, 64), (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010), crop=1)
DRIVE = Preprocessing((240, 320), crop=1, squash=True)
SCENE = Preprocessing((384, 512), crop=1, squash=True)
PHOTO = Preprocessing((224, 224), crop=1, resample=Image.Resampling.BICUBIC, squash=True)


class Pool(NamedTuple):
    images: torch.Tensor
    """RGB uint8 NCHW, in the order of the stream."""
    truth: torch.Tensor | list
    """For each image: its class, a 0 or 1 for each label, a mask, or rows of (class, x₁, y₁, x₂, y₂) from 0 to 1."""

    def part(self, rows):
        return Pool(self.images[rows], self.truth[rows])


def _prepared(files, preprocessing):
    return torch.stack([preprocessing.prepare(Image.open(file).convert("RGB")) for file in files])


def mosaics(data):
    """Four CIFAR-10 images each, labelled with the classes among them. The skewed pools hold only vehicles."""
    random = np.random.default_rng(0)

    def tiled(name, rows, count, classes=range(10)):
        with np.load(data / f"cifar10_{name}.npz") as file:
            images, labels = file["images"][rows], file["labels"][rows]
        tiles = random.choice(np.flatnonzero(np.isin(labels, classes)), (count, 2, 2))
        pixels = images[tiles].transpose(0, 5, 1, 3, 2, 4).reshape(count, 3, 64, 64)
        return Pool(torch.from_numpy(pixels), torch.eye(10)[labels[tiles].reshape(count, 4)].amax(1))

    pools = {"source": tiled("train2000", slice(None), 4096)}
    for half, rows in [("tune", slice(2000)), ("report", slice(2000, None))]:
        pools |= {half: tiled("test", rows, 300), f"{half}-skewed": tiled("test", rows, 300, VEHICLES)}
    return pools


def camvid(data):
    """Two day drives to train on, a third in two halves, and the drive at dusk."""

    def drives(*names):
        files = [file for name in names for file in sorted((data / "camvid" / name / "images").iterdir())]
        masks = [np.array(Image.open(file.parents[1] / "masks" / f"{file.stem}.png")) for file in files]
        return Pool(_prepared(files, DRIVE), torch.from_numpy(np.stack(masks)))

    day3 = drives("day3")
    halves = {"tune": day3.part(slice(75)), "report": day3.part(slice(75, None))}
    return {"source": drives("day1", "day2"), "day3": day3, "dusk": drives("dusk"), **halves}


def coco(data):
    """The 128 validation photos are too few to divide, so the halves differ only in their corruptions."""

    def boxes(path):
        rows = torch.tensor([*map(float, path.read_text().split() if path.exists() else [])]).view(-1, 5)
        classes, centres, sizes = rows.split([1, 2, 2], 1)
        return torch.cat(
            [torch.tensor(COCO_NUMBERS)[classes.long()], centres - sizes / 2, centres + sizes / 2], 1
        )

    def photos(name):
        files = sorted((data / "coco" / "images" / name).iterdir())
        truth = [boxes(data / "coco" / "labels" / name / f"{file.stem}.txt") for file in files]
        return Pool(_prepared(files, SCENE), truth)

    return {"source": photos("train2017")} | dict.fromkeys(["tune", "report"], photos("val2017"))


def imagenet_classes(data):
    """The 200 classes that have the most photos, from WordNet id to name."""
    counts = Counter(file.parent.name for file in sorted((data / "imagenet").glob("*/*")))
    describe = ImageNetInfo("imagenet-1k").label_name_to_description
    return {wnid: describe(wnid).partition(",")[0] for wnid, _ in sorted(counts.most_common(200))}


def imagenet(data):
    wnids = list(imagenet_classes(data))
    files = [file for wnid in wnids for file in sorted((data / "imagenet" / wnid).iterdir())]
    files = [files[row] for row in np.random.default_rng(0).permutation(len(files))[:800]]
    pool = Pool(_prepared(files, PHOTO), torch.tensor([wnids.index(file.parent.name) for file in files]))
    parts = {"source": slice(200), "tune": slice(200, 500), "report": slice(500, None)}
    return {name: pool.part(rows) for name, rows in parts.items()}
