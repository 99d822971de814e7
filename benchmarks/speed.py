"""Speed and added memory of the adapter against the loops that people run today, each in its own process.

    python benchmarks/speed.py PHOTOS --model timm:resnet50.tv_in1k --cases plain:tent,tent,plain:source,auto

A case is a method, or `METHOD+RESET`. `plain:source`, `plain:tent` and `plain:eta` are eager float32 PyTorch in
the default layout and allocator; `allocator:` gives those loops `tune_process()`. `CASE*N` times N batches of
that case. Every batch holds distinct noisy images.
Run it on a quiet machine; with `--device cuda`, memory is the GPU's.
"""

import argparse
import json
import math
import resource
import statistics
import subprocess
import sys
import time

import torch
from options import data_and_model

import staysharp
from staysharp import streams, zoo
from staysharp.model.outputs import logits_of
from staysharp.parts.selection import redundancy_margin


def plain_loop(model, method):
    if method == "source":
        return torch.no_grad()(model)
    model.requires_grad_(False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().track_running_stats = False
            layer.running_mean = layer.running_var = None
        if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.GroupNorm | torch.nn.LayerNorm):
            layer.requires_grad_(True)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 2.5e-4, 0.9)

    average = None

    def step(images):
        nonlocal average
        logits = logits_of(model(images))
        losses = -(logits.softmax(1) * logits.log_softmax(1)).sum(1)
        if method == "eta":
            slack, p = 0.4 * math.log(logits.shape[1]) - losses.detach(), logits.detach().softmax(1)
            chosen = slack > 0
            if average is not None:
                chosen &= torch.cosine_similarity(average[None], p) < redundancy_margin(logits.shape[1])
            if not chosen.any():
                return
            average = p[chosen].mean(0) if average is None else average.lerp(p[chosen].mean(0), 0.1)
            losses = (losses * slack.exp())[chosen]
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_megabytes(device):
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1e-6 if sys.platform == "darwin" else 1024e-6
    )


def measure(arguments):
    classifier = zoo.load(arguments.model, arguments.weights)
    model, size, device = classifier.module.to(arguments.device), arguments.batch_size, arguments.device
    stream = streams.open_stream(
        "continual",
        arguments.data,
        classifier,
        batch_size=size,
        corruptions=["speckle_noise"],
        images_per_domain=size * (arguments.batches + arguments.warm_up),
    )
    batches = [batch.images for batch in stream.batches()]
    baseline, _, name = arguments.case.rpartition(":")
    if baseline and name not in ("source", "tent", "eta"):
        sys.exit(f"There is no plain loop for {name}.")
    if baseline != "plain":
        staysharp.tune_process()
    before = peak_megabytes(device)
    method, _, reset = name.partition("+")
    source = (
        streams.source_batches(arguments.source_data, classifier, size) if arguments.source_data else None
    )
    step = (
        plain_loop(model, name)
        if baseline in ("plain", "allocator")
        else staysharp.adapt(model, method, reset=reset or None, source_data=source)
    )
    seconds = []
    for pixels in batches:
        images = classifier.preprocessing.normalize(pixels.to(device)).contiguous()
        started = time.perf_counter()
        step(images)
        if device.startswith("cuda"):
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    timed = sorted(seconds[arguments.warm_up :])
    return {
        "speed": size / statistics.fmean(timed),
        "median": 1e3 * statistics.median(timed),
        "p99": 1e3 * timed[int(0.99 * len(timed))],
        "memory": peak_megabytes(device) - before,
    }


def matrix_peak(device):
    """The best of five float32 products, in GFLOP/s."""
    matrix, seconds = torch.ones(3000, 3000, device=device), []
    for _ in range(5):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - started)
    return 2 * 3000**3 / min(seconds) / 1e9


def main():
    parser = data_and_model(__doc__, "timm:resnet50.tv_in1k")
    parser.add_argument("--source-data")
    parser.add_argument("--cases", default="plain:tent,allocator:tent,tent", help="ratios are to the first")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        print(json.dumps(measure(arguments)))
        return
    peak = matrix_peak(arguments.device)
    print(f"{arguments.model}, batches of {arguments.batch_size}, matrix-multiply peak {peak:.0f} GFLOP/s")
    print(f"{'':18}{'images/s':>9}{'ratio':>7}{'added MB':>10}{'ratio':>7}{'median ms':>11}{'p99 ms':>9}")
    first = None
    for case in arguments.cases.split(","):
        name, _, batches = case.partition("*")
        command = [sys.executable, *sys.argv, "--case", name, "--batches", batches or str(arguments.batches)]
        result = json.loads(subprocess.check_output(command))
        first = first or result
        print(
            f"{case:18}{result['speed']:9.1f}{result['speed'] / first['speed']:7.2f}{result['memory']:10.0f}"
            f"{result['memory'] / max(first['memory'], 1):7.2f}{result['median']:11.1f}{result['p99']:9.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
