"""A tiny model, its pictures, and ways to watch `staysharp run`."""

import csv
import io
import multiprocessing
import os
import resource
import sys
import tarfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from staysharp import cli

COMMON = "--model mine.py:colours --batch-size 4 --device cpu"
COMPARISON = ["adapted", "skipped", "frozen_class_index", "frozen_class_name", "frozen_confidence"]
# Its logits are the picture's normalized mean red, green and blue, times four.
PLUGIN = """
from torch import nn
import staysharp
from staysharp.zoo import Classifier, Preprocessing

def colours():
    head = nn.Linear(3, 3, bias=False)
    nn.init.eye_(head.weight).data *= 4
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    return Classifier(module, Preprocessing((4, 4), (0, 0, 0), (1, 1, 1)), ["red", "green", "blue"])

def before_second():
    return staysharp.resets.At([1])

def frozen():
    return staysharp.METHODS["source"]()
"""


def paint(name, channel, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 60, (4, 4, 3), dtype=np.uint8)
    pixels[..., channel] += 150
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name, "PNG")


def rows(path="predictions.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def column(name):
    return [row[name] for row in rows()]


def drifting(count, shifts=()):
    """Noise that changes between bright and dim at each of `shifts`."""
    images = np.random.default_rng(0).integers(0, 256, (count, 4, 4, 3), dtype=np.uint8)
    images[np.searchsorted(shifts, range(count), "right") % 2 == 1] //= 8
    return images


def tinted(count=30):
    """Image i is of class i % 3, under a purple light in which the frozen model calls green ones red."""
    images = np.random.default_rng(0).integers(0, 9, (count, 4, 4, 3), dtype=np.uint8)
    images[range(count), ..., np.arange(count) % 3] += 80
    return images + np.uint8([120, 0, 100])


def pack(name, members, mode="w"):
    with tarfile.open(name, mode) as archive:
        for path, content in members.items():
            header = tarfile.TarInfo(path)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def film(name, images, codec="png", pixels="rgb24", prepare=lambda stream: None, **options):
    import av

    with av.open(name, "w", options=options) as container:
        stream = container.add_stream(codec, rate=4)
        encoder = stream.codec_context
        (encoder.height, encoder.width), encoder.pix_fmt = images[0].shape[:2], pixels
        prepare(stream)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


@contextmanager
def before_call(owner, name, call, action):
    """Do something just before this call of a function."""
    real, calls = getattr(owner, name), []

    def stand_in(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            action()
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, stand_in)
        yield


def interrupting(owner, name, call, error=KeyboardInterrupt):
    """Ctrl-C, or another error, just before this call of a function."""

    def stop():
        raise error

    return before_call(owner, name, call, stop)


def class_folders(count):
    """Bitmaps in `classes` whose names, sizes and times are always the same."""
    for index in range(count):
        path = Path("classes", ("red", "green")[index % 2], f"{index}.bmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (np.arange(48).reshape(4, 4, 3) * (7 + 2 * index) + 31 * index) % 100
        pixels[..., index % 2] += 150
        Image.fromarray(pixels.astype(np.uint8)).save(path)
        os.utime(path, (0, 0))
    return "".join(f"{path}\n" for path in sorted(Path("classes").rglob("*.bmp"))).encode()


def start(arguments, stdin=os.devnull, stdout=os.devnull, file_size=None, spare_memory=None):
    """The command as a process of its own, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["staysharp.cli", "staysharp.apps.run.opening", "torch._dynamo", "pytest"])
    process = context.Process(
        target=_main, args=(arguments, stdin, stdout, file_size, spare_memory), daemon=True
    )
    process.start()
    return process


def status_of(process):
    process.join(120)
    return process.exitcode


def _main(arguments, stdin, stdout, file_size, spare_memory):
    sys.argv = f"staysharp run {COMMON} {arguments}".split()
    sys.stdin, sys.stdout = Path(stdin).open(), Path(stdout).open("w")  # noqa: SIM115
    sys.stderr = Path("stderr.txt").open("w", buffering=1)  # noqa: SIM115
    if file_size:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    if spare_memory:
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + spare_memory,) * 2)
    cli.main()
