"""The share of the default's running time that its health takes, when it is read after every 64 images.

python benchmarks/health_cost.py PHOTOS --model timm:resnet18.tv_in1k
"""

import time
from collections import Counter
from functools import wraps
from itertools import islice

from options import data_and_model

import staysharp
from staysharp import streams, zoo
from staysharp.monitor.monitor import Monitor

SECONDS = Counter()


def timed(function):
    @wraps(function)
    def call(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        SECONDS["health"] += time.perf_counter() - started
        return result

    return call


def main():
    parser = data_and_model(__doc__, "timm:resnet18.tv_in1k")
    parser.add_argument("--images", type=int, default=1024)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 1])
    arguments = parser.parse_args()
    staysharp.tune_process()
    classifier = zoo.load(arguments.model, arguments.weights)
    reference = staysharp.calibrate(
        classifier.module, islice(streams.source_batches(arguments.data, classifier, 32), 1)
    )
    stream = streams.open_stream(
        "continual",
        arguments.data,
        classifier,
        corruptions=["speckle_noise"],
        images_per_domain=arguments.images,
    )
    blocks = [batch.images for batch in stream.batches()]
    for name in ("see", "answered", "health"):
        setattr(Monitor, name, timed(getattr(Monitor, name)))
    for size in arguments.batch_sizes:
        adapter = staysharp.adapt(classifier.module, reference=reference, gate=False)
        SECONDS.clear()
        for block in blocks:
            batches, started = classifier.preprocessing.normalize(block).split(size), time.perf_counter()
            for batch in batches:
                adapter(batch)
            adapter.health()
            SECONDS["all"] += time.perf_counter() - started
        print(f"{arguments.model}, batches of {size}: {SECONDS['health'] / SECONDS['all']:.1%}", flush=True)


if __name__ == "__main__":
    main()
