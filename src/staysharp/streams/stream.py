"""A stream is a row of segments, each cut into batches of its own.

Segments produce chunks whose content depends only on the seed and the chunk's position. So a stream can
start anywhere, and its images do not depend on the batch size.
"""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from staysharp.errors import OptionError
from staysharp.tasks.findings import View


@dataclass(frozen=True)
class Batch:
    """Consecutive images of one segment. Only `images` may reach a method.

    Attributes:
        images: uint8 NCHW at the model's size, on the stream's device.
        labels: int64, on the CPU. With a class mask they are positions in the mask.
        domain: The corruption's bare name, "clean", "mixed", or the segment named in a CSV.
        segment: Starts at 0 and rises by one at each true boundary.
        sample_domains: Each image's corruption, where they are mixed.
        severity: From 0 to 5, where the segment has a single one.
    """

    images: Tensor
    labels: Tensor
    domain: str
    segment: int
    sample_domains: list[str] | None = None
    severity: float | None = None


class Chunk(NamedTuple):
    """Any number of consecutive images, with the label and domain of each."""

    images: Tensor
    labels: Tensor
    domains: list[str]

    def part(self, start: int, stop: int | None = None) -> Chunk:
        return Chunk(self.images[start:stop], self.labels[start:stop], self.domains[start:stop])


class Segment(Protocol):
    """The images between two true boundaries."""

    @property
    def count(self) -> int: ...

    @property
    def severity(self) -> float | None: ...

    def chunks(self, offset: int) -> Iterator[Chunk]:
        """The images from number `offset` to the end."""


@dataclass(eq=False, repr=False)
class Stream:
    """What `open_stream` returns. Its length counts batches.

    Attributes:
        class_mask: The model's outputs that the data's classes stand for, or None for all of them.
        truth: For labels, masks or boxes: those of the image with a batch's label, and that image's view.
    """

    segments: Sequence[Segment]
    batch_size: int
    device: torch.device
    description: dict[str, Any]
    class_mask: list[int] | None = None
    has_boundaries: bool = True
    is_mixed: bool = False
    truth: Callable[[int], tuple[Any, View]] | None = None

    def __post_init__(self) -> None:
        lengths = (-(-segment.count // self.batch_size) for segment in self.segments)
        self._starts = list(accumulate(lengths, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def boundaries(self) -> list[int] | None:
        """The first batch of each segment but the first, or None if shifts are unknown or gradual."""
        return self._starts[1:-1] if self.has_boundaries else None

    def describe(self) -> dict[str, Any]:
        """Everything needed to tell whether two runs saw the same stream, as JSON values."""
        images = sum(segment.count for segment in self.segments)
        return {**self.description, "images": images, "batch_size": self.batch_size, "batches": len(self)}

    def batches(self, start: int = 0) -> Iterator[Batch]:
        """The batches from number `start` on, without producing the earlier ones."""
        if not 0 <= start <= len(self):
            raise OptionError(f"A stream of {len(self)} batches cannot start at batch {start}.")
        for index in range(bisect_right(self._starts, start) - 1, len(self.segments)):
            segment = self.segments[index]
            offset = max(0, start - self._starts[index]) * self.batch_size
            for images, labels, domains in _regroup(segment.chunks(offset), self.batch_size):
                yield Batch(
                    images=images.to(self.device),
                    labels=labels,
                    domain="mixed" if self.is_mixed else Counter(domains).most_common(1)[0][0],
                    segment=index,
                    sample_domains=domains if self.is_mixed else None,
                    severity=segment.severity,
                )


def seeded(*key: object) -> np.random.Generator:
    """A generator that depends on `key` alone: a seed, a purpose and a position."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()))


def chunk_size(size: tuple[int, int]) -> int:
    """Enough images to spread the cost of a call, and few enough to stay small."""
    return min(256, max(16, 2**18 // (size[0] * size[1])))


def _regroup(chunks: Iterator[Chunk], size: int) -> Iterator[Chunk]:
    parts: list[Chunk] = []
    missing = size
    for chunk in chunks:
        while chunk.domains:
            parts.append(chunk.part(0, missing))
            chunk = chunk.part(missing)
            missing -= len(parts[-1].domains)
            if not missing:
                yield _join(parts)
                parts, missing = [], size
    if parts:
        yield _join(parts)


def _join(parts: list[Chunk]) -> Chunk:
    images, labels, domains = zip(*parts, strict=True)
    return Chunk(torch.cat(images), torch.cat(labels), [name for names in domains for name in names])
