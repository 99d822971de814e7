"""A reference from an even sample of whatever a run can read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import staysharp
from staysharp.apps.run.frames import Frame, Source, in_batches
from staysharp.apps.wording import class_name
from staysharp.errors import InputError
from staysharp.monitor.reference import Reference
from staysharp.zoo import Classifier, Preprocessing

MOST_LISTED = 10
CAN_ESTIMATE = "runs with this reference estimate their accuracy"
CANNOT_ESTIMATE = (
    "runs with this reference cannot estimate accuracy. That takes class folders, or an npz with labels"
)


def spread(total: int, count: int, seed: int) -> set[int]:
    """One position at random from each of `count` equal stretches. A fixed step could fall in with a cycle."""
    if total <= count:
        return set(range(total))
    edges = np.arange(count + 1) * total // count
    return set(np.random.default_rng(seed).integers(edges[:-1], edges[1:]).tolist())


@dataclass
class Sample:
    """Counts its source in one pass and reads it in another, so that it holds one batch at a time."""

    source: Source
    count: int
    seed: int
    total: int = 0
    taken: int = 0
    unreadable: int = 0
    first_error: str = ""

    def __post_init__(self) -> None:
        self.total = self.source.total or sum(not frame.error for frame in self.source.unloaded())

    def frames(self, preprocessing: Preprocessing) -> Iterator[Frame]:
        """The chosen frames, loaded. The next readable one stands in for one that is not."""
        chosen, position, owed = spread(self.total, self.count, self.seed), 0, 0
        for frame in self.source.unloaded():
            if not frame.error:
                owed, position = owed + (position in chosen), position + 1
                if not owed:
                    continue
                frame = frame.loaded(preprocessing, self.source.region)
            if frame.error:
                self.unreadable += 1
                self.first_error = self.first_error or f"{frame.title!r}: {frame.error}"
            else:
                owed, self.taken = owed - 1, self.taken + 1
                yield frame
        if not self.taken:
            raise InputError("No image could be read.")

    @property
    def skipped(self) -> str:
        return f"{self.unreadable} skipped, such as {self.first_error}"


def calibrate(
    sample: Sample,
    classifier: Classifier,
    device: torch.device,
    precision: str,
    batch_size: int,
    advance: Callable[[int], None],
) -> Reference:
    """`advance` is told the size of each batch that is done."""
    preprocessing = classifier.preprocessing

    def batches() -> Iterator[tuple[Tensor, Tensor | None]]:
        for batch in in_batches(sample.frames(preprocessing), batch_size):
            pixels = torch.stack([frame.pixels for frame in batch if frame.pixels is not None])
            labels = None if sample.source.unscored else torch.tensor([frame.label for frame in batch])
            yield preprocessing.normalize(pixels.to(device)), labels
            advance(len(batch))

    normalization = preprocessing.mean, preprocessing.std
    try:
        return staysharp.calibrate(
            classifier.module.to(device),
            batches(),
            task=classifier.task,
            precision=precision,
            normalization=normalization,
        )
    except InputError as error:
        if not sample.unreadable:
            raise
        raise InputError(f"{error} Unreadable: {sample.skipped}.") from error


def lines(reference: Reference, sample: Sample, classifier: Classifier) -> list[tuple[str, str]]:
    """Headings and values that say what the reference was made from."""
    source, names = sample.source, classifier.class_names
    if not classifier.meaning.whole_images:
        return [
            ("Images", f"{reference.images:,} of {sample.total:,}"),
            ("Task", reference.task),
            *_notes(sample),
        ]
    unused = f"not used, so the model's predictions stand in: {source.unscored}"
    found = [
        ("Images", f"{reference.images:,} of {sample.total:,}"),
        ("Labels", "used" if reference.labelled else unused),
        ("Estimates", CAN_ESTIMATE if reference.confidence else CANNOT_ESTIMATE),
    ]
    if absent := [class_name(at, names) for at in np.flatnonzero(reference.counts == 0).tolist()]:
        listed = ", ".join(map(repr, absent[:MOST_LISTED])) + (", ..." if len(absent) > MOST_LISTED else "")
        how = "have no images" if reference.labelled else "were never predicted"
        found.append(("Classes", f"{len(absent)} of {len(reference.counts)} {how}: {listed}"))
    return found + _notes(sample)


def _notes(sample: Sample) -> list[tuple[str, str]]:
    skipped = [("Unreadable", sample.skipped)] if sample.unreadable else []
    return skipped + [("Note", note) for note in sample.source.notes]
