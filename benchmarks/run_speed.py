"""`staysharp run` on a folder of JPEGs, against the library on the same images already in memory.

    python benchmarks/run_speed.py PHOTOS --model timm:resnet18.tv_in1k --images 100 --width 4000

The files are the clean labelled images with speckle noise, enlarged to `--width` if that is given, and repeated
as often as needed. "Loop" leaves out the command's start-up. Run it on a quiet machine.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from options import data_and_model
from PIL import Image

import staysharp
from staysharp import streams, zoo
from staysharp.streams.images import read_image


def write_files(folder, classifier, arguments):
    distinct = min(arguments.images, arguments.distinct)
    stream = streams.open_stream(
        "continual", arguments.data, classifier, corruptions=["speckle_noise"], images_per_domain=distinct
    )
    for index, pixels in enumerate(torch.cat([batch.images for batch in stream.batches()])):
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        size = (arguments.width, arguments.width * 3 // 4) if arguments.width else image.size
        image.resize(size).save(folder / f"{index}.jpg", quality=90)
    for index in range(distinct, arguments.images):
        shutil.copy(folder / f"{index % distinct}.jpg", folder / f"{index}.jpg")


def library_seconds(folder, classifier, arguments):
    prepare, side = classifier.preprocessing.prepare, max(classifier.preprocessing.resized)
    pixels = torch.stack([prepare(read_image(folder / f"{i}.jpg", side)) for i in range(arguments.images)])
    batches = classifier.preprocessing.normalize(pixels).split(64)
    adapter = staysharp.adapt(classifier.module, arguments.method)
    started = time.perf_counter()
    for images in batches:
        adapter(images)
    return time.perf_counter() - started


def command_seconds(folder, arguments):
    output = folder.parent / "predictions.csv"
    command = [sys.executable, "-m", "staysharp", "run", folder, "--output", output, "--device", "cpu"]
    command += ["--model", arguments.model, "--method", arguments.method]
    command += ["--weights", arguments.weights] if arguments.weights else []
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    whole = time.perf_counter() - started
    [record] = folder.parent.glob("*.json")
    return json.loads(record.read_text())["seconds"], whole


def main():
    parser = data_and_model(__doc__, "timm:resnet18.tv_in1k")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--distinct", type=int, default=2000)
    parser.add_argument("--width", type=int)
    arguments = parser.parse_args()
    staysharp.tune_process()
    classifier = zoo.load(arguments.model, arguments.weights)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "images")
        folder.mkdir()
        write_files(folder, classifier, arguments)
        library = library_seconds(folder, classifier, arguments)
        loop, whole = command_seconds(folder, arguments)
    print(
        f"{arguments.model}, {arguments.images} files: library {arguments.images / library:.1f} images/s, "
        f"loop {library / loop:.0%} of that, start-up {whole - loop:.1f} s"
    )


if __name__ == "__main__":
    main()
