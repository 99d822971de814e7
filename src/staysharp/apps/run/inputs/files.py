"""Files that are named one by one: videos, archives, arrays and single images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from staysharp.apps.run.frames import Cursor, Frame, Source, stamp
from staysharp.apps.run.inputs import arrays, tars, videos
from staysharp.apps.run.ranges import Ranges
from staysharp.errors import InputError, import_extra
from staysharp.streams.datasets import Integers
from staysharp.streams.images import open_regular, read_image
from staysharp.zoo import Classifier

Reader = Callable[[Path, int | None], Iterator[Frame]]
"""Takes a file and `--bit-depth`, and yields frames with no name, or with a name inside the file.

Raises `InputError` where it must stop.
"""


def reader_of(path: Path) -> Reader | None:
    """The reader for a file that holds many pictures, by its extension."""
    kinds = (videos, tars, arrays)
    return next((kind.read for kind in kinds if path.name.lower().endswith(kind.SUFFIXES)), None)


class Files(Source):
    """The frames of each file in turn. Where a file cannot be read any further, one more frame says why."""

    def __init__(self, folder: Path, files: Sequence[Path], bit_depth: int | None = None) -> None:
        super().__init__(unscored="only a folder of class folders has labels, or a video with --labels.")
        self._folder, self._files, self._bit_depth = folder, files, bit_depth
        self._labels: dict[Path, Integers] = {}
        self._ranges: Ranges | None = None
        readers = set(map(reader_of, files))
        if videos.read in readers:
            import_extra("av", "video")
            self.columns = ("frame", "time")
        elif arrays.read in readers:
            self.columns = ("frame",)

    def identity(self) -> str:
        return str(Cursor().advance(stamp(self._folder / file, str(file)) for file in self._files).checksum)

    def find_labels(self, classifier: Classifier) -> None:
        """Take them from npz files, if every file is one that has them."""
        found = {}
        for file in self._files:
            if (labels := arrays.labels_in(self._folder / file, classifier)) is None:
                self.unscored = f"{str(file)!r} is neither class folders nor an npz file with 'labels'."
                return
            found[file] = labels
        self._labels, self.unscored = found, ""

    def read_labels(self, path: Path, classifier: Classifier) -> Ranges:
        """Take them from a file of frame ranges."""
        self._ranges = Ranges(path, [file.as_posix() for file in self._files], classifier)
        self.notes, self.unscored = self.notes + self._ranges.notes, ""
        return self._ranges

    def unloaded(self) -> Iterator[Frame]:
        return chain.from_iterable(map(self._read, self._files))

    def _read(self, file: Path) -> Iterator[Frame]:
        path, name, reader = self._folder / file, file.as_posix(), reader_of(file)
        if reader is None:
            yield Frame(name, partial(read_image, path, bit_depth=self._bit_depth))
            return
        prefix = f"{name}/" if len(self._files) > 1 else ""
        empty, labels = True, map(int, self._labels.get(file, ()))
        try:
            open_regular(path).close()
            for frame in reader(path, self._bit_depth):
                empty, label = False, next(labels, None)
                if self._ranges and frame.number is not None:
                    label = self._ranges.label(name, frame.number)
                if not (frame.number or 0) % self.stride:
                    yield replace(frame, name=prefix + frame.name if frame.name else name, label=label)
            if empty:
                raise InputError("it holds no images")
        except (InputError, OSError) as error:
            yield Frame(name, error=getattr(error, "strerror", None) or str(error))
