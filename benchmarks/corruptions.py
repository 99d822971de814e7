"""Compare the generated corruptions with measurements of the generator that made CIFAR-C.

    OMP_NUM_THREADS=1 python benchmarks/corruptions.py reference/corruptions.csv data

The CSV has the columns data, corruption, severity, frozen_accuracy, mean_abs_change and images_per_s. The
folder holds cifar10_test.npz and cifar100_test.npz, and the two ResNets' weights under models/.
"""

import argparse
import csv
import functools
import time
from pathlib import Path

import numpy as np
import torch

import staysharp
from staysharp import zoo
from staysharp.streams.corruptions import EXTRA, STANDARD, corrupt, jpeg_round_trip

MODELS = {"cifar10": "resnet20", "cifar100": "resnet32"}
BATCH = 64


@functools.cache
def test_set(folder, data, count):
    with np.load(folder / f"{data}_test.npz") as file:
        images, labels = torch.from_numpy(file["images"][:count]), torch.from_numpy(file["labels"][:count])
    return images.permute(0, 3, 1, 2).contiguous(), labels


@torch.inference_mode()
def accuracy(folder, data, images, labels):
    classifier = zoo.load(f"{data}-{MODELS[data]}", folder / f"models/{data}_{MODELS[data]}.safetensors")
    model = classifier.module.to(memory_format=torch.channels_last)
    logits = torch.cat([model(classifier.preprocessing.normalize(batch)) for batch in images.split(BATCH)])
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def timed(function, images):
    """The function's result over batches, and its seconds for each image once its tables are cached."""
    function(images[:1])
    start = time.perf_counter()
    batches = [function(batch) for batch in images.split(BATCH)]
    seconds = time.perf_counter() - start
    return torch.cat(batches), seconds / len(images)


def corruption(name, severity):
    generator = torch.Generator().manual_seed(0)
    return functools.partial(corrupt, name=name, severity=severity, generator=generator)


def compare(options):
    with options.reference.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["corruption"] in options.only]
    seconds = {}
    print(f"{'ours / original':30}{'accuracy':>22}{'mean change':>16}{'images/s':>18}")
    for row in rows:
        data, name, severity = row["data"], row["corruption"], int(row["severity"])
        images, labels = test_set(options.data, data, options.images)
        corrupted, each = timed(corruption(name, severity), images)
        change = (corrupted.float() - images).abs().mean().item()
        score = float("nan") if options.no_accuracy else accuracy(options.data, data, corrupted, labels)
        expected, speed = float(row["frozen_accuracy"]), float(row["images_per_s"])
        missed = abs(score - expected) > (6 if name == "frost" else 3)
        print(
            f"{data:9}{name:19}{severity:2}{score:7.2f} /{expected:6.2f} {score - expected:+6.2f}"
            f"{change:8.2f} /{row['mean_abs_change']:>6}{1 / each:10.0f} /{speed:6.0f}{'  MISSED' * missed}",
            flush=True,
        )
        if name in STANDARD:
            seconds.setdefault((data, severity), []).append((each, 1 / speed))
    for (data, severity), pairs in seconds.items():
        ours, original = np.mean(pairs, axis=0)
        print(
            f"{data}, severity {severity}, {len(pairs)} standard corruptions together: "
            f"{1 / ours:.0f} images/s against {1 / original:.0f}, {original / ours:.1f} times as fast"
        )


def time_large(options):
    images, _ = test_set(options.data, "cifar10", options.large)
    images = torch.nn.functional.interpolate(images, size=224, mode="bilinear").contiguous()
    print("\nMilliseconds for each 224 x 224 image, at severities 1 to 5")
    for name in options.only:
        cells = [f"{1000 * timed(corruption(name, level), images)[1]:7.2f}" for level in range(1, 6)]
        print(f"{name:19}{''.join(cells)}", flush=True)
    print(f"{'closing JPEG':19}{1000 * timed(jpeg_round_trip, images)[1]:7.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reference", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=2000, help="CIFAR images for each row")
    parser.add_argument("--large", type=int, default=64, help="images to time at 224 x 224; 0 for none")
    parser.add_argument("--only", nargs="+", default=STANDARD + EXTRA, metavar="CORRUPTION")
    parser.add_argument("--no-accuracy", action="store_true", help="skip the models, which take most time")
    options = parser.parse_args()
    staysharp.tune_process()
    compare(options)
    if options.large:
        time_large(options)


if __name__ == "__main__":
    main()
