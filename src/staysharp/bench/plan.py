"""Checks every job before any runs, by building it, and names it by what it will use."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import torch

from staysharp.apps.adapters import calibrates, fingerprint_reference, first_images
from staysharp.bench.assembly import load_model, make_adapter, open_job_stream, source_images
from staysharp.bench.fingerprints import fingerprint, fingerprint_listed
from staysharp.bench.job import SOURCE_FROM_STREAM, Job, Task
from staysharp.errors import OptionError, StaysharpError
from staysharp.monitor.calibration import LEAST_IMAGES
from staysharp.plugins import is_reference
from staysharp.streams import Stream
from staysharp.zoo import Classifier

TRIAL_IMAGES = LEAST_IMAGES  # of source data, which in full can take a method minutes


def plan(jobs: Sequence[Job]) -> list[Task]:
    """One task for each distinct job, and for each job that another replays."""
    planner = _Planner()
    by_stream = sorted(range(len(jobs)), key=lambda index: _stream_key(jobs[index]))  # to open each once
    planned = {index: planner.task(jobs[index]) for index in by_stream}
    tasks: dict[str, Task] = {}
    for _, task in sorted(planned.items()):
        for needed in filter(None, (task.guide, task)):
            tasks.setdefault(needed.name, needed)
    return list(tasks.values())


def _key(*settings: Any) -> str:
    return json.dumps(settings, sort_keys=True)


def _model_key(job: Job) -> str:
    return _key(job.model, job.weights, job.of("model"))


def _stream_key(job: Job) -> str:
    return _key(_model_key(job), job.stream, job.data, job.batch_size, job.seed, job.of("stream"))


class _Planner:
    def __init__(self) -> None:
        self._fingerprint = cache(fingerprint)
        self._fingerprint_reference = cache(fingerprint_reference)
        self._latest: dict[str, tuple[str, Any]] = {}
        self._reads_source: dict[str, bool] = {}

    def task(self, job: Job) -> Task:
        if job.source_data == SOURCE_FROM_STREAM and calibrates(job.method):  # a reference needs clean images
            job = replace(job, source_data=None)
        model_key = _model_key(job)
        classifier = self._reuse("model", model_key, lambda: load_model(job))
        job = replace(job, batch_size=job.batch_size or classifier.batch_size)
        local, stream_key = replace(job, device="cpu"), _stream_key(job)  # the GPUs may be on other machines
        stream = self._reuse("stream", stream_key, lambda: open_job_stream(local, classifier))
        if stream.truth:
            classifier.findings().require_scoring()

        stream_traits = stream.class_mask, stream.boundaries() is None
        adapter_settings = asdict(replace(local, seed=0, options=job.options | {"stream": {}}))
        adapter_key = _key(adapter_settings, stream_traits)
        if adapter_key not in self._reads_source:
            self._reads_source[adapter_key] = _try_adapter(local, classifier, stream)
        if not self._reads_source[adapter_key]:  # so that source data for one method does not rerun the rest
            job = replace(job, source_data=None)

        listed = self._reuse("listed", stream_key, lambda: fingerprint_listed(stream))
        files = {} if listed else {"data": job.data}
        if "image_list" in job.of("stream"):
            files["image_list"] = job.of("stream")["image_list"]
        files |= {name: path for (_, name), path in job.files().items() if name != "reference"}
        if job.source_data not in (None, SOURCE_FROM_STREAM):
            files["source_data"] = str(job.source_data)
        for part in ("method", "reset", "model"):
            if is_reference(reference := getattr(job, part)):
                files[f"{part}_code"] = reference.rpartition(":")[0]
        fingerprints = {name: self._fingerprint(place) for name, place in files.items()}
        if listed:
            fingerprints["data"] = listed
        if job.reference:
            fingerprints["reference"] = self._fingerprint_reference(job.reference)
        fingerprints["weights"] = self._reuse("weights", model_key, classifier.fingerprint)
        return Task(job, fingerprints, self.task(_guide(job)) if job.reset == "replay" else None)

    def _reuse[T](self, kind: str, key: str, make: Callable[[], T]) -> T:
        """Keeps only the latest of each kind, as models and streams are large."""
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest[kind] = key, make()
        return self._latest[kind][1]


def _guide(job: Job) -> Job:
    options = {name: value for name, value in job.of("reset").items() if name != "offset"}
    return replace(job, reset="abr", options=job.options | {"reset": options | {"restore": "source"}})


def _try_adapter(job: Job, classifier: Classifier, stream: Stream) -> bool:
    """Build the job's adapter on a few source images, and return whether it asked for them."""
    asked = False

    def few_images() -> Iterator[Any]:
        nonlocal asked
        asked = True
        if job.source_data == SOURCE_FROM_STREAM:  # a ccc stream would calibrate itself first
            shape = (TRIAL_IMAGES, classifier.preprocessing.channels, *classifier.preprocessing.size)
            yield torch.randn(shape, generator=torch.Generator().manual_seed(0))
        else:
            yield from first_images(source_images(job, classifier, stream) or (), TRIAL_IMAGES)

    try:
        make_adapter(job, classifier, stream, few_images() if job.source_data else None)
    except StaysharpError as error:
        raise type(error)(f"{job.title}: {error}") from error
    except Exception as error:  # an option of the wrong type, or a fault in a plugin
        raise OptionError(f"Cannot set up {job}: {type(error).__name__}: {error}") from error
    return asked
