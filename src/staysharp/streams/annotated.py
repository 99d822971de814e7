"""A folder of images with labels, masks or boxes, as a stream. A batch's labels are the images' numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from staysharp.errors import InputError, OptionError
from staysharp.streams.annotations import Annotations, read_annotations, wanted
from staysharp.streams.datasets import Files, unlabelled_folder
from staysharp.streams.images import full_size, read_image
from staysharp.streams.protocols import open_protocol
from staysharp.streams.request import Request
from staysharp.streams.sources import generated_from
from staysharp.streams.stream import Stream
from staysharp.tasks.findings import View

STREAMS = ("continual", "clean", "gradual", "mixed", "recurring")
OPTIONS = {"labels", "severity", "corruptions", "order", "laps", "sort", "subset"}


@dataclass
class _Truth:
    folder: Path
    names: Sequence[str]
    annotations: Annotations
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)

    def __call__(self, number: int) -> tuple[Any, View]:
        name = self.names[number]
        if name not in self.sizes:
            self.sizes[name] = full_size(read_image(self.folder / name, 1))
        return self.annotations.truth(name, self.sizes[name]), View.of(self.sizes[name])


def open_annotated(request: Request, given: set[str]) -> Stream:
    """Of the images that have labels. `given` names the options that were set."""
    classifier, task = request.classifier, request.classifier.meaning.name
    if request.name not in STREAMS:
        raise OptionError(f"The {request.name} stream cannot serve task={task!r}. Use {', '.join(STREAMS)}.")
    if unfit := given - OPTIONS:
        raise OptionError(f"The option {min(unfit)} cannot serve task={task!r}.")
    if request.labels is None:
        raise InputError(
            f"A stream for a {task} model is a folder of images, and bench's {wanted(classifier)}."
        )
    names = [file.as_posix() for file in unlabelled_folder(request.path, classifier).files]
    annotations = read_annotations(Path(request.labels).expanduser(), names, classifier)
    names = [name for name in names if name in annotations.entries]
    images = Files(request.path, list(map(Path, names)), np.arange(len(names)), classifier.preprocessing)
    stream = open_protocol(request, generated_from(request, images, "annotated images"))
    stream.truth = _Truth(request.path, names, annotations)
    stream.truth(0)
    stream.description["notes"] = annotations.notes
    return stream
