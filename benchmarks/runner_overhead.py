"""How much longer `staysharp bench` takes than a bare Tent loop on batches that are already made.

    python benchmarks/runner_overhead.py --data cifar10_test.npz --model cifar10-resnet20 \\
        --weights cifar10_resnet20.safetensors --images-per-domain 640
    python benchmarks/runner_overhead.py --data imagenet --model timm:resnet50.tv_in1k --images-per-domain 64

The runner's time is that of a whole job: loading the model, opening the stream, generating the 15
corruptions, scoring, traces, checkpoints and the tables. The bare loop's is only its calls of the adapter.
The target is under 15%.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import staysharp
from staysharp.bench.assembly import load_model, make_adapter, open_job_stream
from staysharp.bench.grid import expand
from staysharp.bench.launch import run_sweep
from staysharp.bench.plan import plan
from staysharp.bench.sweep import read_sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--weights")
    parser.add_argument("--images-per-domain", type=int, default=640)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    settings = {key: value for key, value in vars(parser.parse_args()).items() if value is not None}
    repeats = settings.pop("repeats")

    staysharp.tune_process()
    sweep = read_sweep(None, settings | {"method": "tent", "device": "cpu"})
    (task,) = plan(expand(sweep))
    classifier = load_model(task.job)
    stream = open_job_stream(task.job, classifier)
    ready = [classifier.preprocessing.normalize(batch.images) for batch in stream.batches()]

    def bare(batches: list[torch.Tensor]) -> float:
        adapter = make_adapter(task.job, classifier, stream, None)
        start = time.perf_counter()
        for images in batches:
            adapter(images)
        return time.perf_counter() - start

    def runner() -> float:
        with tempfile.TemporaryDirectory() as directory:
            start = time.perf_counter()
            (outcome,) = run_sweep(sweep, [task], Path(directory))
            if outcome.status != "done":
                raise SystemExit(outcome.error)
            return time.perf_counter() - start

    bare(ready[:1])  # warm up
    times = [(bare(ready), runner()) for _ in range(repeats)]  # in turn, so that both meet the same load
    loop, whole = (statistics.median(column) for column in zip(*times, strict=True))
    images = sum(map(len, ready))
    print(f"{settings['model']}, {images} images, {torch.get_num_threads()} threads, median of {repeats}")
    print(f"bare loop {loop:8.2f} s {images / loop:8.1f} images/s")
    print(f"runner    {whole:8.2f} s {images / whole:8.1f} images/s")
    print(f"overhead  {100 * (whole / loop - 1):8.1f}%")


if __name__ == "__main__":
    main()
