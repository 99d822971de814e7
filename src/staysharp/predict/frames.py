"""The input of a run, as frames: one per picture, readable or not."""

import random
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from staysharp.errors import InputError, StaysharpError
from staysharp.streams.folders import scan_folder
from staysharp.streams.images import UnreadableImageError, read_image
from staysharp.streams.labels import class_indices
from staysharp.zoo import Classifier, Preprocessing

DECODE_CHUNK = 64


@dataclass(frozen=True)
class Frame:
    """`position` is the frame's row in the output. It has either `pixels` (uint8 CHW) or an `error`."""

    position: int
    name: str
    pixels: Tensor | None = None
    error: str = ""


class Folder:
    """The images under a folder, in natural order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files, self.other_files = scan_folder(path)
        if not self.files:
            raise InputError(f"There are no images in {path}.")

    def labels(self, classifier: Classifier) -> tuple[list[int] | None, str]:
        """Each file's class, from the top-level folder that it lies in; or None and the reason."""
        loose = [file for file in self.files if len(file.parts) == 1]
        if len(loose) == len(self.files):
            return None, "the images are not in class folders."
        if loose:
            return None, f"{str(loose[0])!r} is not in a class folder."
        names = [file.parts[0] for file in self.files]
        try:
            indices = class_indices(names, classifier)
        except StaysharpError as error:
            return None, str(error)
        return [indices[name] for name in names], ""

    def frames(
        self, preprocessing: Preprocessing, shuffle_seed: int | None = None, threads: int = 1
    ) -> Iterator[Frame]:
        """Decode the files in natural order, or in a seeded random one."""
        order = list(range(len(self.files)))
        if shuffle_seed is not None:
            random.Random(shuffle_seed).shuffle(order)

        def read(position: int) -> Frame:
            file = self.files[position]
            try:
                image = read_image(self.path / file, at_least=max(preprocessing.resized))
            except UnreadableImageError as error:
                return Frame(position, file.as_posix(), error=error.cause)
            return Frame(position, file.as_posix(), preprocessing.prepare(image))

        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(order), DECODE_CHUNK):
                yield from pool.map(read, order[start : start + DECODE_CHUNK])


def in_batches(frames: Iterable[Frame], batch_size: int) -> Iterator[Sequence[Frame]]:
    """Group frames so that each group but the last has `batch_size` readable ones.

    An unreadable file thus takes no picture's place, and changes no other prediction.
    """
    batch: list[Frame] = []
    readable = 0
    for frame in frames:
        batch.append(frame)
        readable += frame.pixels is not None
        if readable == batch_size:
            yield batch
            batch, readable = [], 0
    if batch:
        yield batch
