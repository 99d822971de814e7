"""The default recipe on a runtime, against the frozen model in OpenVINO and in eager PyTorch, in one run.

    python benchmarks/runtimes.py PHOTOS --models timm:resnet18.tv_in1k --runtime openvino --images 2500

"Learning" covers the whole shifted stream with all its reviews and updates. "Settled" covers the images that follow
it, with whatever learning falls on them. Neither holds the first call's compiling, which is shown apart. The frozen
model in OpenVINO gets the quickest of several configurations. Run it on a quiet machine.
"""

import argparse
import ctypes
import gc
import platform
import statistics
import time
from functools import partial

import numpy as np
import psutil
import torch

import staysharp
from staysharp import streams, zoo
from staysharp.model.inputs import Inputs
from staysharp.runtimes import RUNTIMES, open_vino
from staysharp.runtimes.graph import Program

MODELS = (
    "timm:resnet18.tv_in1k,timm:resnet50.tv_in1k,timm:mobilenetv3_large_100.ra_in1k,"
    "timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k"
)


def shifted(data, classifier, count):
    """`count` noisy images as bytes. They come round again if the data has fewer."""
    options = {"corruptions": ["speckle_noise"], "images_per_domain": count}
    pixels = torch.cat([b.images for b in streams.open_stream("continual", data, classifier, **options)])
    return pixels[torch.arange(count) % len(pixels)]


def batches(pixels, classifier, size):
    """Normalized 128 at a time, so that the threads which do so have gone to sleep for nearly every call."""
    for block in pixels.split(128):
        yield from classifier.preprocessing.normalize(block).contiguous().split(size)


def speed(step, stream):
    """Images per second inside `step`."""
    images = seconds = 0
    for batch in stream:
        started = time.perf_counter()
        step(batch)
        images, seconds = images + len(batch), seconds + time.perf_counter() - started
    return images / seconds


def steady_speed(step, batch, seconds=0.4):
    """The median over at least three calls, after one to warm up."""
    step(batch)
    speeds, end = [], time.perf_counter() + seconds
    while len(speeds) < 3 or time.perf_counter() < end:
        speeds.append(speed(step, [batch]))
    return statistics.median(speeds)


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
        speeds.append(steady_speed(whole if hint == "LATENCY" else in_streams, batch.numpy()))
    return max(speeds)


def compare(name, arguments):
    classifier = zoo.load(name)
    model = classifier.module
    pixels = shifted(arguments.data, classifier, arguments.images + arguments.settled)
    pair = next(batches(pixels, classifier, 2))
    graph = Program(model, Inputs(pair), None, None).graph(pair, {}, ["images"])
    adapter = staysharp.adapt(model, runtime=arguments.runtime)
    wait = len(pair) / speed(adapter.predict, [pair])
    print(f"{name}: {adapter.precision}, {torch.get_num_threads()} threads, first call {wait:.1f} s")
    for size in map(int, arguments.batch_sizes.split(",")):
        batch = next(batches(pixels, classifier, size))
        eager, frozen = steady_speed(torch.no_grad()(model), batch), in_openvino(graph, batch)
        adapter.reset()
        print(
            f"  batches of {size}: frozen, {frozen:.0f} images/s in OpenVINO and {eager:.0f} in eager PyTorch"
        )
        for phase, part in (
            ("learning", pixels[: arguments.images]),
            ("settled", pixels[arguments.images :]),
        ):
            ours = speed(adapter, batches(part, classifier, size))
            state = "adapted" if adapter.last_step.signals.get("adapted") else "frozen"
            print(
                f"    {phase:9}{ours:6.0f} images/s{ours / frozen:6.2f} of OpenVINO{ours / eager:6.2f} of eager; "
                f"ends {state}",
                flush=True,
            )


def memory(arguments):
    """Resident memory for each further adapter, whose frames are waiting for a review."""
    classifier = zoo.load(arguments.memory_model)
    pixels, adapters, sizes = shifted(arguments.data, classifier, arguments.waiting), [], []
    for count in (2, arguments.adapters):
        for _ in range(count):
            adapters.append(staysharp.adapt(classifier.module, runtime=arguments.runtime))
            speed(adapters[-1], batches(pixels, classifier, 1))
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # what a review has freed belongs to no adapter
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    each = (sizes[1] - sizes[0]) / arguments.adapters
    print(
        f"{arguments.memory_model} after {arguments.waiting} frames each: {sizes[0]:.0f} MB with two adapters, "
        f"{each:.1f} MB for each further one, so {sizes[0] + 198 * each:.0f} MB for 200",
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
    parser.add_argument("--settled", type=int, default=512, help="how many images follow those")
    parser.add_argument("--batch-sizes", default="1,16")
    parser.add_argument("--memory-model", default="timm:resnet18.tv_in1k")
    parser.add_argument("--adapters", type=int, default=8, help="how many further ones; 0 leaves memory out")
    parser.add_argument("--waiting", type=int, default=63, help="how many frames each of them is given")
    arguments = parser.parse_args()
    if arguments.adapters:
        memory(arguments)
    for name in filter(None, arguments.models.split(",")):
        compare(name, arguments)


if __name__ == "__main__":
    main()
