"""Generated CCC: an endless walk in which one corruption fades as the next grows.

It follows Press et al., "RDumb" (NeurIPS 2023), with a coarser search. Every leg of the walk has the same
number of cells, so that any batch can be found without calibrating the legs before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from staysharp.errors import InputError
from staysharp.sizes import is_imagenet_size
from staysharp.streams.calibration import Calibration
from staysharp.streams.corruptions import STANDARD
from staysharp.streams.datasets import Arrays, Files, Integers, degrade
from staysharp.streams.request import CCC_IMAGES, DIFFICULTIES, Request
from staysharp.streams.sources import Source
from staysharp.streams.stream import Chunk, Stream, chunk_size, seeded

POOLS = {
    "easy": [name for name in STANDARD if name != "brightness"],
    "medium": [name for name in STANDARD if name not in ("brightness", "jpeg_compression")],
    "hard": ["gaussian_noise", "shot_noise", "impulse_noise", "contrast"],
}
# The cells of a leg whose severities are calibrated; the last is the next leg's first. Those between are
# interpolated. One corruption alone may be too weak for the target, so the walk leaves the ends quickly.
# Hard seeks the lowest accuracy, from (5, 0) through (5, 5) to (0, 5) in the published steps of a quarter.
KNOTS = {"easy": (0, 2, 10, 18, 20), "medium": (0, 2, 10, 18, 20), "hard": (0, 20, 40)}


@dataclass(frozen=True)
class Walk:
    """The one segment of a generated CCC stream. A cell is `speed` images at one pair of severities."""

    clean: Arrays | Files
    calibration: Calibration
    difficulty: str
    speed: int
    count: int
    seed: int
    device: torch.device
    severity: None = None

    def chunks(self, offset: int) -> Iterator[Chunk]:
        step = chunk_size(self.clean.preprocessing.size)
        first_cell = offset // self.speed
        cells = range(first_cell, -(-self.count // self.speed))
        for cell, (steps, dominant) in zip(cells, self.cells(first_cell), strict=False):
            drawn = self._draw(cell)
            skipped, wanted = max(0, offset - cell * self.speed), self.count - cell * self.speed
            for first in range(skipped - skipped % step, min(self.speed, wanted), step):
                indices = drawn[first : first + step]
                random = seeded(self.seed, "images", cell, first)
                images = self.clean.load(indices)
                if is_imagenet_size(images.shape[2:]):
                    images = _crop_and_flip(images, random)
                images = degrade(images.to(self.device), steps, random)
                chunk = Chunk(images, torch.from_numpy(self.clean.labels[indices]), [dominant] * len(indices))
                yield chunk.part(max(0, skipped - first), wanted - first)

    def cells(self, start: int) -> Iterator[tuple[list[tuple[str, float]], str]]:
        """From cell `start` on: the two corruptions with their severities, and the dominant one."""
        knots = KNOTS[self.difficulty]
        length = knots[-1]
        leg, cell = divmod(start, length)
        for pair in islice(self._pairs(), leg, None):
            for position in range(cell, length):
                near = [max(k for k in knots if k <= position), min(k for k in knots if k >= position)]
                ends = [self.calibration.severities(*pair, share=knot / length) for knot in near]
                severities = [float(np.interp(position, near, values)) for values in zip(*ends, strict=True)]
                yield list(zip(pair, severities, strict=True)), pair[2 * position >= length]
            cell = 0

    def _pairs(self) -> Iterator[tuple[str, str]]:
        pool, random = POOLS[self.difficulty], seeded(self.seed, "pairs")
        second = int(random.integers(len(pool)))
        while True:
            first, second = second, (second + int(random.integers(1, len(pool)))) % len(pool)
            yield pool[first], pool[second]

    def _draw(self, cell: int) -> Integers:
        """A cell's pictures. None repeats until all have been shown."""
        random, available = seeded(self.seed, "cell", cell), len(self.clean.labels)
        sizes = [min(available, self.speed - first) for first in range(0, self.speed, available)]
        return np.concatenate([random.choice(available, size, replace=False) for size in sizes])


def open_walk(request: Request, source: Source) -> Stream:
    if source.clean is None or not source.generates:
        raise InputError(f"ccc needs CCC's shards or clean images, but {request.data} is {source.layout}.")
    difficulty, speed = request.difficulty or "medium", request.speed or 1000
    calibration = Calibration(request.classifier, source.clean, DIFFICULTIES[difficulty], request.device)
    count = request.ccc_length or CCC_IMAGES
    walk = Walk(source.clean, calibration, difficulty, speed, count, request.seed, request.device)
    facts = {"layout": source.layout, "generated": True, "order": "walk"}
    return request.stream([walk], facts | {"difficulty": difficulty, "speed": speed}, has_boundaries=False)


def _crop_and_flip(images: Tensor, random: np.random.Generator) -> Tensor:
    """CCC's augmentation: 8 to 100% of the area at an aspect from 3/4 to 4/3, mirrored at even odds."""
    size = np.array(images.shape[2:])
    crops = []
    for image in images:
        shape = size + 1
        while (shape > size).any():
            area, stretch = random.uniform(0.08, 1), (4 / 3) ** random.uniform(-0.5, 0.5)
            shape = np.ceil(size * area**0.5 * (1 / stretch, stretch)).astype(int)
        top, left = random.integers(size - shape + 1)
        crop = image[None, :, top : top + shape[0], left : left + shape[1]]
        crop = functional.interpolate(crop, size.tolist(), mode="bilinear", antialias=True)
        crops.append(crop.flip(3) if random.random() < 0.5 else crop)
    return torch.cat(crops)
