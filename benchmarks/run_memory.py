"""Peak memory of `staysharp run --state --report` as its input grows, with a model too small to hide anything.

It counts anonymous memory on Linux, since the pages of PyTorch's libraries come and go with the file cache.

Usage: python benchmarks/run_memory.py [--images 10000 100000] [--inputs folder tar npy stdin]
"""

import argparse
import io
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from staysharp.zoo import Classifier, Preprocessing

INPUTS = {"folder": "folder", "tar": "images.tar", "npy": "images.npy", "stdin": "-"}


def tiny() -> Classifier:
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10)
    return Classifier(nn.Sequential(*layers), Preprocessing((8, 8)))


def files(images: np.ndarray) -> Iterator[tuple[str, bytes]]:
    for index, image in enumerate(images):
        content = io.BytesIO()
        Image.fromarray(image).save(content, "BMP")
        yield f"frame_{index}.bmp", content.getvalue()


def write_inputs(folder: Path, count: int) -> None:
    images = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)
    images[np.arange(count) // 1000 % 2 == 1] //= 4
    np.save(folder / "images.npy", images)
    (folder / "folder").mkdir()
    with tarfile.open(folder / "images.tar", "w") as archive, (folder / "list").open("w") as listing:
        for name, content in files(images):
            (folder / "folder" / name).write_bytes(content)
            print(f"folder/{name}", file=listing)
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))


def peak_megabytes(folder: Path, kind: str) -> float:
    command = [
        sys.executable,
        "-m",
        "staysharp",
        "run",
        INPUTS[kind],
        "--model",
        f"{Path(__file__).resolve()}:tiny",
    ]
    command += f"--device cpu --output {kind}.csv --state {kind}.state --report {kind}.html".split()
    with (folder / "list").open() as listing:
        process = subprocess.Popen(command, cwd=folder, stdin=listing, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(found[1]) if found else 0)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"The run on {kind} failed.")
    return peak / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    args = parser.parse_args()
    for count in args.images:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_inputs(folder, count)
            for kind in args.inputs:
                peak, page = peak_megabytes(folder, kind), (folder / f"{kind}.html").stat().st_size / 2**20
                print(
                    f"{kind:<8}{count:>9,} images{peak:8.1f} MiB at peak, a page of {page:.2f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
