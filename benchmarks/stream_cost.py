"""What each stream costs to produce, as a share of running Tent on it. `ccc` starts from an empty cache.

python benchmarks/stream_cost.py cifar10_test.npz --model cifar10-resnet20 --weights resnet20.safetensors
"""

import argparse
import os
import tempfile
import time
from itertools import islice
from pathlib import Path

import staysharp
from staysharp import streams, zoo


def tent_seconds_per_image(data, classifier, steps):
    adapter = staysharp.adapt(classifier.module, "tent")
    stream = streams.open_stream("continual", data, classifier)
    warm_up, *batches = (classifier.preprocessing.normalize(b.images) for b in islice(stream, steps + 1))
    adapter(warm_up)
    start = time.perf_counter()
    for images in batches:
        adapter(images)
    return (time.perf_counter() - start) / sum(map(len, batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="clean images: an npz file or class folders")
    parser.add_argument("--model", required=True)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--images-per-domain", type=int, default=3333, help="each stream is 15 times this")
    parser.add_argument("--tent-steps", type=int, default=20)
    parser.add_argument("--streams", default="continual,mixed,ccc")
    arguments = parser.parse_args()

    staysharp.tune_process()
    classifier = zoo.load(arguments.model, arguments.weights)
    tent = tent_seconds_per_image(arguments.data, classifier, arguments.tent_steps)
    print(f"{'tent':<18}{1 / tent:>8,.1f} images/s")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["STAYSHARP_CACHE"] = cache
        for name in arguments.streams.split(","):
            for label in ("ccc, cold cache", "ccc, warm cache") if name == "ccc" else (name,):
                start = time.perf_counter()
                stream = streams.open_stream(
                    name, arguments.data, classifier, images_per_domain=arguments.images_per_domain
                )
                images = sum(len(batch.labels) for batch in stream)
                seconds = (time.perf_counter() - start) / images
                print(f"{label:<18}{1 / seconds:>8,.1f} images/s{seconds / tent:>8.1%} of Tent")


if __name__ == "__main__":
    main()
