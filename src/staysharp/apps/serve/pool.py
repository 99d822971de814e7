"""The workers of a server: one in its own process, or several on Ray."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch

import staysharp
from staysharp.apps.serve.settings import RefusalError, Settings
from staysharp.apps.serve.worker import Worker
from staysharp.cluster import joined_ray
from staysharp.errors import OptionError, StaysharpError

Call = Callable[..., Awaitable[Any]]
"""Takes the name of one of a worker's methods, and its arguments."""


class Host:
    """Builds its worker at the first call, so that errors reach the caller and a restart needs no help."""

    def __init__(self, settings: Settings, index: int = 0, threads: int | None = None) -> None:
        self._arguments = settings, index, threads
        self._started: asyncio.Task[Worker] | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        started = self._started = self._started or asyncio.create_task(self._start())
        try:
            worker = await asyncio.shield(started)
        except Exception:
            self._started = None
            raise
        return await getattr(worker, method)(*arguments)

    async def _start(self) -> Worker:
        staysharp.tune_process()
        worker = Worker(*self._arguments)
        await worker.start()
        return worker


@contextmanager
def opened(
    settings: Settings, workers: int | None, address: str | None, cpus: int | None
) -> Iterator[list[Call]]:
    if not (workers or address):
        yield [Host(settings, threads=cpus).call]
        return
    cpus = cpus or (1 if address else max(1, torch.get_num_threads() // (workers or 1)))
    os.environ.setdefault("RAY_worker_niceness", "0")  # at its usual 15, a learner could hardly yield
    with joined_ray(address, (workers or 1) * cpus) as ray:
        workers, resources = workers or sum(node["Alive"] for node in ray.nodes()), ray.cluster_resources()
        if workers * cpus > resources.get("CPU", 0):
            raise OptionError(f"The cluster lacks the {workers * cpus} CPUs for {workers} workers.")
        gpus = min(1, resources.get("GPU", 0) / workers) if settings.device.type == "cuda" else 0
        remote = ray.remote(
            num_cpus=cpus,
            num_gpus=gpus,
            max_restarts=-1,
            max_concurrency=2 * settings.max_queue + 16,
            scheduling_strategy="SPREAD",
        )(Host)
        yield [partial(_on_ray, ray, remote.remote(settings, index, cpus)) for index in range(workers)]


async def _on_ray(ray: ModuleType, actor: Any, *call: Any) -> Any:
    """A call is never repeated, since its frame may be what ended the worker."""
    try:
        return await actor.call.remote(*call)
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, StaysharpError | OSError) else error) from None
    except ray.exceptions.RayActorError:
        raise RefusalError(503, "This stream's worker is restarting.") from None
