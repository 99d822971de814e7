"""Runs one job to the end of its stream, from its checkpoint if it has one."""

import json
import math
import platform
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from staysharp.apps.adapters import fingerprint_reference
from staysharp.bench import results
from staysharp.bench.assembly import load_model, make_adapter, open_job_stream, source_images
from staysharp.bench.job import Task
from staysharp.bench.memory import PeakMemory
from staysharp.bench.metrics import Tally, score_trigger
from staysharp.bench.results import Row, Run, TraceWriter
from staysharp.bench.scorers import FindingScorer, Scorer
from staysharp.core.adapter import Adapter
from staysharp.errors import InputError, StateError
from staysharp.streams import Batch, Stream
from staysharp.streams.prefetch import prefetch
from staysharp.zoo import Classifier

CHECKPOINT = "checkpoint.safetensors"
FEATURE_SAMPLES = 600

Watcher = Callable[[int, int], None]  # is told the batches done, and their total


@dataclass
class Progress:
    """What a checkpoint holds beside the adapter's state. Its size does not depend on the stream's length."""

    batches: int = 0
    position: Sequence[int] = (0, 0, 0)  # in the files of `TraceWriter`
    adapter_seconds: float = 0.0
    total_seconds: float = 0.0
    peak_memory_mb: float | None = None
    tally: Tally = field(default_factory=Tally)


def run_task(
    task: Task, directory: Path, *, checkpoint_seconds: float, wait: bool, watch: Watcher | None
) -> None:
    """Complete the task's run in `directory`.

    While another process has the run, wait for it, or without `wait` raise `filelock.Timeout`.
    """
    if not (directory / results.MARKER).exists():
        raise StateError(f"{platform.node()} cannot see {directory}. Workers need a shared file system.")
    folder = task.folder(directory)
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock", timeout=-1 if wait else 0):
        if not results.is_complete(folder):
            for litter in folder.glob(".*.partial"):
                litter.unlink()
            _run(task, directory, checkpoint_seconds, watch).write()
        (folder / CHECKPOINT).unlink(missing_ok=True)


def _run(task: Task, directory: Path, checkpoint_seconds: float, watch: Watcher | None) -> Run:
    job, folder = task.job, task.folder(directory)
    memory, started = PeakMemory(job.device), time.perf_counter()
    classifier = load_model(job)
    if classifier.fingerprint() != task.fingerprints["weights"]:
        raise StateError(f"The weights of {job.model} are not those that the sweep began with.")
    if job.reference and fingerprint_reference(job.reference) != task.fingerprints["reference"]:
        raise StateError(f"{job.reference} is not the reference that the sweep began with.")
    stream = open_job_stream(job, classifier)
    guide = _resets(task.guide.folder(directory)) if task.guide else []
    adapter = make_adapter(job, classifier, stream, source_images(job, classifier, stream), guide)
    progress = _resume(adapter, folder)
    started -= progress.total_seconds

    def settle(trace: TraceWriter) -> None:
        progress.position = trace.sync()
        progress.total_seconds = time.perf_counter() - started
        if (peak := memory.megabytes()) is not None:
            progress.peak_memory_mb = max(peak, progress.peak_memory_mb or 0.0)

    stride = math.ceil(len(stream) / FEATURE_SAMPLES)
    batches = _batches(stream, progress.batches, classifier, job.device)
    scorer = FindingScorer(classifier, stream, folder) if stream.truth else Scorer(classifier, stream, folder)
    with TraceWriter(folder, progress.position, scorer.file) as trace, closing(batches):
        saved = time.perf_counter()
        for batch, images in batches:
            _step(adapter, batch, images, progress, trace, scorer, sample=progress.batches % stride == 0)
            if watch:
                watch(progress.batches, len(stream))
            if time.perf_counter() - saved >= checkpoint_seconds:
                settle(trace)
                metadata = {"format": str(results.FORMAT), "progress": json.dumps(asdict(progress))}
                adapter.save(folder / CHECKPOINT, metadata=metadata)
                saved = time.perf_counter()
        settle(trace)
    if progress.batches < len(stream):
        raise InputError(f"{job.data} ended after {progress.batches} of {len(stream)} batches.")
    return scorer.completed(_record(task, folder, adapter, stream, progress), trace)


def _batches(
    stream: Stream, start: int, classifier: Classifier, device: str
) -> Generator[tuple[Batch, Tensor]]:
    """Batches with their normalized images.

    They are made ahead only on a CPU. An accelerator queues the work of all threads as one, so there the next
    batch's corruptions would be timed with the method.
    """
    normalize = classifier.preprocessing.normalize
    batches = ((batch, normalize(batch.images.to(device))) for batch in stream.batches(start))
    return prefetch(batches) if torch.device(device).type == "cpu" else batches


def _clock(device: torch.device) -> float:
    """The time, once the device has done all that is queued on it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def _step(
    adapter: Adapter,
    batch: Batch,
    images: Tensor,
    progress: Progress,
    trace: TraceWriter,
    scorer: Scorer,
    *,
    sample: bool,
) -> None:
    before = _clock(images.device)
    output = adapter(images)
    progress.adapter_seconds += _clock(images.device) - before

    step = adapter.last_step
    assert step.probabilities is not None  # no batch of a stream is empty
    features = step.mean_features if sample else None
    row = Row(
        batch=progress.batches,
        domain=batch.domain,
        segment=batch.segment,
        images=len(images),
        correct=scorer.add(output, step.probabilities, batch, progress.tally, trace),
        updated=step.updated,
        reset=step.reset,
        reset_before=step.reset_before,
        signals={name: float(value) for name, value in step.signals.items() if math.isfinite(value)},
        severity=batch.severity,
        sampled=features is not None,
    )
    trace.append(row, None if features is None else features.cpu().numpy())
    progress.batches += 1


def _resume(adapter: Adapter, folder: Path) -> Progress:
    if not (folder / CHECKPOINT).exists():
        return Progress()
    try:
        metadata = adapter.load(folder / CHECKPOINT)
        if int(metadata.get("format", 1)) > results.FORMAT:
            raise StateError("The checkpoint has a newer format than this version of staysharp reads.")
        stored = json.loads(metadata["progress"])
        return Progress(**stored | {"tally": Tally(**stored["tally"])})
    except (ValueError, KeyError, TypeError) as error:
        raise StateError(f"Cannot resume: {error} To start this run again, delete {folder}.") from error


def _resets(folder: Path) -> list[int]:
    return [row.reset_takes_effect for row in results.read_trace(folder) if row.reset]


def _record(task: Task, folder: Path, adapter: Adapter, stream: Stream, progress: Progress) -> Run:
    job, described, boundaries = task.job, stream.describe(), stream.boundaries()
    resets = _resets(folder)
    trainable, stored = adapter.parameter_counts()
    return Run(
        folder=folder,
        method=job.label("method"),
        reset=job.label("reset"),
        stream=job.stream,
        seed=job.seed,
        model=f"{job.label('model')}@{task.fingerprints['weights'][:8]}",
        data=f"{Path(job.data).name}@{task.fingerprints['data'][:8]}",
        generated=described["generated"],
        method_options=job.method_side(),
        stream_options=job.stream_side(),
        config={
            "job": asdict(job),
            "fingerprints": task.fingerprints,
            "adapter": adapter.describe(),
            "stream": described,
            **_environment(job.device),
        },
        score=progress.tally.score,
        domains=progress.tally.domains,
        batches=progress.batches,
        resets=len(resets),
        detection=None if boundaries is None else score_trigger(resets, boundaries),
        calibration_error=progress.tally.calibration_error,
        adapter_seconds=progress.adapter_seconds,
        total_seconds=progress.total_seconds,
        peak_memory_mb=progress.peak_memory_mb,
        trainable_parameters=trainable,
        stored_parameters=stored,
        precision=adapter.precision,
    )


def _environment(device: str) -> dict[str, Any]:
    packages = {name: version(name) for name in ("staysharp", "torch", "torchvision", "numpy", "pillow")}
    return {
        "versions": {"python": platform.python_version(), **packages},
        "machine": {
            "platform": platform.platform(),
            "cpu": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "device": torch.cuda.get_device_name(device) if device.startswith("cuda") else device,
        },
    }
