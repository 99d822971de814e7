"""The default recipe on a runtime, against the frozen model in OpenVINO and in eager PyTorch, in one run.

    python benchmarks/runtimes.py PHOTOS --models timm:resnet18.tv_in1k --runtime openvino --batch-sizes 1

A model gets one shifted stream, in which the batch sizes take turns. Reviews and updates do the same work at any of
them, so each size is charged its own time for an image, and all the learning. With one size that is the plain total.
The first call's compiling is shown apart. The frozen model gets its quickest call, in OpenVINO in the quickest of
several configurations. Run it on a quiet machine.
"""

import argparse
import gc
import math
import time
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import psutil
import torch

import staysharp
from staysharp import streams, zoo
from staysharp.domains import budget
from staysharp.domains.bank import Domain
from staysharp.model.inputs import Inputs
from staysharp.process import return_memory
from staysharp.runtimes import RUNTIMES, open_vino
from staysharp.runtimes.graph import Program

MODELS = (
    "timm:resnet18.tv_in1k,timm:resnet50.tv_in1k,timm:mobilenetv3_large_100.ra_in1k,"
    "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
)
TURN, SETTLED_AGE = 96, 50_000
"""Images at one batch size, and the age of a domain that counts as settled."""
PIXELS = {}


class Call(NamedTuple):
    size: int
    images: int
    seconds: float
    learned: bool
    waiting: int


def shifted(data, classifier, count):
    """`count` noisy images as bytes, made once for models of one size. They come round again if there are fewer."""
    key = classifier.preprocessing.size, count
    if key not in PIXELS:
        stream = streams.open_stream(
            "continual", data, classifier, corruptions=["speckle_noise"], batch_size=64
        )
        pixels = torch.cat([batch.images for batch in islice(stream, math.ceil(count / 64))])
        PIXELS[key] = pixels[torch.arange(count) % len(pixels)]
    return PIXELS[key]


def timed(step, batch):
    started = time.perf_counter()
    step(batch)
    return time.perf_counter() - started


def best_speed(step, batch, seconds=0.4):
    """Images per second in the quickest of at least three calls."""
    times = []
    while len(times) < 3 or sum(times) < seconds:
        times.append(timed(step, batch))
    return len(batch) / min(times)


def in_openvino(graph, batch):
    """The frozen model's best speed: on the whole batch, or on parts of it in parallel streams."""
    openvino, speeds = open_vino.load(), []
    core = openvino.Core()
    model = core.read_model(graph)
    parts = [(rows, "THROUGHPUT") for rows in (1, 4) if rows < len(batch) and len(batch) % rows == 0]
    for rows, hint in [(len(batch), "LATENCY"), *parts]:
        model.reshape([rows, *batch.shape[1:]])
        settings = {"PERFORMANCE_HINT": hint, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        compiled = core.compile_model(model, "CPU", settings)
        request, queue = compiled.create_infer_request(), openvino.AsyncInferQueue(compiled)

        def in_streams(images, queue=queue, rows=rows):
            for part in np.split(images, len(images) // rows):
                queue.start_async(part, share_inputs=True)
            queue.wait_all()

        whole = partial(request.infer, share_inputs=True)
        speeds.append(best_speed(whole if hint == "LATENCY" else in_streams, batch.numpy()))
    return max(speeds)


def played(adapter, pixels, classifier, sizes):
    """A turn is normalized at once, so that the threads which do so have gone to sleep for nearly every call."""
    calls = []
    for block, size in zip(pixels.split(TURN), cycle(sizes)):
        for batch in classifier.preprocessing.normalize(block).contiguous().split(size):
            seconds, step = timed(adapter, batch), adapter.last_step
            learned, waiting = step.updated or "divergence" in step.signals, adapter._engine.recipe.readout
            calls.append(Call(size, len(batch), seconds, learned, waiting.waiting_bytes()))
    return calls


def settled_share(images):
    """What the budget gives an image of a settled domain, as a share of what it gives each of the first `images`."""
    first, before, after = (budget.left(Domain(age=age), 1) for age in (images, SETTLED_AGE, SETTLED_AGE + 1))
    return (after - before) / (first / images)


def compare(name, arguments):
    classifier, sizes = zoo.load(name), [int(size) for size in arguments.batch_sizes.split(",")]
    model, pixels = classifier.module, shifted(arguments.data, classifier, arguments.images)
    sample = classifier.preprocessing.normalize(pixels[: max(2, *sizes)]).contiguous()
    adapter = staysharp.adapt(model, runtime=arguments.runtime)
    wait = timed(adapter.predict, sample[:2])
    print(f"{name}: {adapter.precision}, {torch.get_num_threads()} threads, first call {wait:.1f} s")
    calls = played(adapter, pixels, classifier, sizes)
    plain = {size: [call for call in calls if call.size == size and not call.learned] for size in sizes}
    if not all(plain.values()):
        raise SystemExit("A batch size had no call without learning. Use more images, or smaller batches.")
    each = {size: sum(c.seconds for c in own) / sum(c.images for c in own) for size, own in plain.items()}
    learning = sum(call.seconds - call.images * each[call.size] for call in calls if call.learned)
    waiting = np.average([call.waiting for call in calls], weights=[call.images for call in calls]) / 1e6
    state = "adapted" if adapter.last_step.signals.get("adapted") else "frozen"
    print(f"  learning took {learning:.1f} s; {waiting:.1f} MB of frames waited on average; ends {state}")
    graph = Program(model, Inputs(sample[:2]), None, None).graph(sample[:2], {}, ["images"])
    for size in sizes:
        frozen = {"OpenVINO": in_openvino(graph, sample[:size])}
        if size == 1:
            frozen["eager PyTorch"] = best_speed(torch.no_grad()(model), sample[:1])
        print(
            f"  batches of {size}; frozen:", ", ".join(f"{v:.0f} images/s in {k}" for k, v in frozen.items())
        )
        for phase, share in [
            ("with all learning", 1),
            ("between updates", 0),
            (f"projected to {SETTLED_AGE:,} images", settled_share(len(pixels))),
        ]:
            ours = 1 / (each[size] + share * learning / len(pixels))
            ratios = (f"{ours / speed:6.2f} of {rival}" for rival, speed in frozen.items())
            print(f"    {phase:27}{ours:6.0f} images/s", *ratios, flush=True)


def memory(arguments):
    """Resident memory for each further adapter. By default that is at its worst: one frame before a full review."""
    classifier = zoo.load(arguments.memory_model)
    pixels, adapters, sizes = shifted(arguments.data, classifier, arguments.waiting), [], []
    for count in (0, 2, arguments.adapters):
        for _ in range(count):
            adapters.append(staysharp.adapt(classifier.module, runtime=arguments.runtime))
            waiting = played(adapters[-1], pixels, classifier, [1])[-1].waiting / 1e6
        gc.collect()
        return_memory()  # what a review has freed belongs to no adapter
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    each = (sizes[2] - sizes[1]) / arguments.adapters
    print(
        f"{arguments.memory_model} after {arguments.waiting} frames each: {sizes[1]:.0f} MB with two adapters, "
        f"{sizes[0]:.0f} before them; "
        f"{each:.1f} MB for each further one, of which {waiting:.1f} are waiting frames; "
        f"so {sizes[1] + 198 * each:.0f} MB for 200",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="clean labelled photos in class folders")
    parser.add_argument("--models", default=MODELS, help="empty to measure memory alone")
    parser.add_argument("--runtime", default="openvino", choices=RUNTIMES)
    parser.add_argument("--images", type=int, default=2500)
    parser.add_argument("--batch-sizes", default="1,16")
    parser.add_argument("--memory-model", default="timm:resnet18.tv_in1k")
    parser.add_argument("--adapters", type=int, default=5, help="how many further ones; 0 leaves memory out")
    parser.add_argument("--waiting", type=int, default=63, help="how many frames each of them is given")
    arguments = parser.parse_args()
    if arguments.adapters:
        memory(arguments)
    staysharp.tune_process()  # as on the command line, and for the frozen model too
    for name in filter(None, arguments.models.split(",")):
        compare(name, arguments)


if __name__ == "__main__":
    main()
