"""Each task's streams, in two halves. Rules are chosen on `tune`, and only `report` is published."""

from typing import NamedTuple

import torch

from staysharp.streams.corruptions import EXTRA, STANDARD, corrupt
from tasks.pools import Pool

REFERENCE_IMAGES = 256
SHIFTS = {
    "tune": [(name, severity) for name in EXTRA for severity in (1, 3, 5)],
    "report": [(name, 5) for name in (*STANDARD, "darkness")],
}
NATURAL = {"tune": [], "report": ["day3", "dusk"]}


class Stream(NamedTuple):
    pool: str
    corruption: str | None = None
    severity: int = 0

    @property
    def name(self):
        return f"{self.pool}/{self.corruption}-{self.severity}" if self.corruption else self.pool

    def made(self, pools) -> Pool:
        images, truth = pools[self.pool]
        if self.corruption:
            images = corrupt(
                images, self.corruption, self.severity, generator=torch.Generator().manual_seed(0)
            )
        return Pool(images, truth)


def streams(pools, half) -> list[Stream]:
    """Each of the half's pools, clean and under each of its corruptions, and the whole drives as they are."""
    own = [Stream(name, *shift) for name in pools if name.startswith(half) for shift in [(), *SHIFTS[half]]]
    return own + [Stream(name) for name in NATURAL[half] if name in pools]


def reference_images(pools) -> torch.Tensor:
    """Spread evenly over the source images."""
    images = pools["source"].images
    return images[:: -(-len(images) // REFERENCE_IMAGES)]
