"""All that is read from a batch's pixels without the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType

import numpy as np

from staysharp.domains import Array, Values
from staysharp.domains.signatures import signatures

SIDE = 16


@dataclass
class Glance:
    """Has a row for each image. Its signatures are computed from the `pixels` when first asked for."""

    extremes: Array
    """The lowest value, the highest, and the widest range within a channel."""
    thumbnails: Array
    """Images × channels × at most `SIDE` × `SIDE` means; or no channels, if the batch is not of pictures."""
    pixels: Array | None = None
    known: Array | None = None

    @classmethod
    def of(cls, pixels: Array) -> Glance:
        with np.errstate(all="ignore"):  # a frame may hold anything
            return cls(extremes(pixels), thumbnails(pixels), pixels)

    @property
    def signatures(self) -> Array:
        if self.known is None:
            self.known = signatures(self.pixels)
        return self.known

    def __len__(self) -> int:
        return len(self.extremes)

    def __getitem__(self, rows: Sequence[int]) -> Glance:
        """Those of these ascending rows."""
        if len(rows) == len(self):
            return self
        return Glance(*(None if each is None else each[list(rows)] for each in vars(self).values()))  # type: ignore[arg-type]


def extremes(images: Values, xp: ModuleType = np) -> Values:
    planes = images.reshape(len(images), images.shape[1] if images.ndim == 4 else 1, -1)
    low, high = xp.amin(planes, 2), xp.amax(planes, 2)
    return xp.stack([xp.amin(low, 1), xp.amax(high, 1), xp.amax(high - low, 1)], 1)


def thumbnails(images: Values, xp: ModuleType = np) -> Values:
    """Cells share no pixel, so their noise is independent.

    Rows are summed rather than multiplied by a matrix, since a product that large would wake the threads of
    NumPy's BLAS, which then spin against the model's.
    """
    if images.ndim != 4:
        return images.reshape(len(images), -1)[:, :0, None, None]
    count, channels, height, width = images.shape
    down = _cells(height)
    if height % down.shape[1] == 0:
        bands = images.reshape(count, channels, down.shape[1], -1, width).mean(3)
    else:
        bands = xp.stack(
            [images[:, :, rows[0] : rows[-1] + 1].mean(2) for rows in map(np.flatnonzero, down.T)], 2
        )
    return bands @ _placed(width, xp, images.device)


@lru_cache(maxsize=32)
def _cells(length: int) -> Values:
    """The matrix that averages `length` pixels into an even number of cells, or one."""
    count = max(1, min(SIDE, length // 2 * 2))
    members = np.eye(count, dtype=np.float32)[np.arange(length) * count // length]
    return members / members.sum(0)


@lru_cache(maxsize=32)
def _placed(length: int, xp: ModuleType, device: object) -> Values:
    return xp.asarray(_cells(length), device=device)
