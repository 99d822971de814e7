"""The streams by name, and the choice of a reader for the data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from staysharp.errors import InputError, OptionError, look_up
from staysharp.streams.annotated import open_annotated
from staysharp.streams.datasets import open_clean
from staysharp.streams.listing import holds_list, open_list
from staysharp.streams.protocols import open_protocol
from staysharp.streams.request import Request
from staysharp.streams.shards import holds_shards, open_shards
from staysharp.streams.sources import open_source
from staysharp.streams.stream import Stream, seeded
from staysharp.streams.walk import open_walk
from staysharp.zoo import Classifier

_PICTURES = {"image_list", "subset", "domain_names", "class_mix", "mix_every"}
_VIDEO = {"dwell", "pan", "sensor_noise", "shuffle_frames", "fade_in", "fade_out"}
_CONTINUAL = {"severity", "corruptions", "order"} | _PICTURES | _VIDEO
_OPTIONS: dict[str, set[str]] = {
    "continual": _CONTINUAL,
    "gradual": _CONTINUAL - {"severity"},
    "mixed": _CONTINUAL - {"order"},
    "correlated": _CONTINUAL | {"delta", "pooled"},
    "recurring": _CONTINUAL | {"laps"},
    "clean": {"sort"} | _PICTURES | _VIDEO,
    "as-is": set(),
    "ccc": {"difficulty", "speed", "images"},
}
STREAMS = tuple(_OPTIONS)


def stream_options(name: str) -> set[str]:
    """The options that the stream called `name` takes."""
    return look_up("stream", name, _OPTIONS) | {"labels"}


def open_stream(
    name: str,
    data: str | Path,
    classifier: Classifier,
    *,
    batch_size: int = 64,
    seed: int = 0,
    images_per_domain: int | None = None,
    device: str | torch.device = "cpu",
    **options: Any,
) -> Stream:
    """Open a stream, and check all of its data that can be checked without decoding it.

    Args:
        name: One of `STREAMS`.
        data: A benchmark's official folder, the URL of CCC shards, clean images to corrupt (an npz file or
            class folders), a folder of such sets as natural domains, or for `as-is` a CSV.
        classifier: Fixes the size of the images and the meaning of the labels. `ccc` is calibrated to it.
        images_per_domain: By default the protocol's count, or all that there are if that is fewer.
        device: Where corruptions are computed and images delivered.
        options: Those of `stream_options(name)`. None stands for the default.
    """
    allowed = stream_options(name)
    given = {option: value for option, value in options.items() if value is not None}
    if unknown := sorted(set(given) - allowed):
        takes = ", ".join(sorted(_OPTIONS[name])) or "none"
        raise OptionError(f"The {name} stream has no option {unknown[0]!r}. It takes: {takes}.")
    request = Request(
        name, str(data), classifier, batch_size, seed, images_per_domain, torch.device(device), **given
    )
    if not classifier.meaning.whole_images:
        return open_annotated(request, set(given))
    if request.labels:
        raise OptionError(
            f"--labels holds masks, boxes or several labels for each image, but {classifier.name} gives one "
            "class. See --task."
        )
    if holds_shards(request):
        if name != "ccc":
            raise InputError(f"{data} is taken to hold CCC's shards, which only the ccc stream reads.")
        return open_shards(request)
    if holds_list(request):
        if name != "as-is":
            raise InputError(f"{data} is a list of images, which only the as-is stream reads.")
        return open_list(request)
    if name == "as-is":
        raise InputError(f"as-is needs a .csv file with the columns file and label, not {data}.")
    source = open_source(request)
    return open_walk(request, source) if name == "ccc" else open_protocol(request, source)


def source_batches(
    path: str | Path, classifier: Classifier, batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Normalized clean images and their labels, in a fixed shuffled order. Batches are read lazily."""
    clean = open_clean(Path(path).expanduser(), classifier)
    order = seeded("source").permutation(len(clean.labels))
    groups = (order[first : first + batch_size] for first in range(0, len(order), batch_size))
    normalize = classifier.preprocessing.normalize
    return ((normalize(clean.load(group)), torch.from_numpy(clean.labels[group])) for group in groups)
