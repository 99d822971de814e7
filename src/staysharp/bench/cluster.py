"""Runs attempts on Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

import staysharp
from staysharp.bench.schedule import Attempt, Outcome
from staysharp.cluster import joined_ray

RETRIES = 3  # after a lost worker


class RayPool:
    """Each attempt is a Ray task. Ray reruns one whose worker is lost, and it finds its checkpoint."""

    def __init__(self, ray: ModuleType, cpus: int, gpus: float) -> None:
        self._ray, self._cpus = ray, cpus
        self._remote = ray.remote(num_cpus=cpus, max_retries=RETRIES)(_work)
        # PyTorch keeps a GPU's memory until its process ends, so such a worker serves one job.
        self._remote_gpu = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=RETRIES, max_calls=1)(_work)
        self._running: dict[Any, Attempt] = {}

    def submit(self, attempt: Attempt) -> None:
        remote = self._remote_gpu if attempt.task.job.device.startswith("cuda") else self._remote
        self._running[remote.remote(attempt, self._cpus)] = attempt

    def next_outcome(self) -> Outcome:
        (finished,), _ = self._ray.wait(list(self._running))
        attempt = self._running.pop(finished)
        try:
            return self._ray.get(finished)
        except self._ray.exceptions.RayError as error:
            return Outcome(attempt.task, "failed", f"Ray could not finish it: {error}")


def _work(attempt: Attempt, threads: int) -> Outcome:
    staysharp.tune_process()
    torch.set_num_threads(threads)
    return attempt()


@contextmanager
def ray_pool(workers: int | None, address: str | None, cpus: int | None, gpus: float) -> Iterator[RayPool]:
    """Join the cluster at `address`, or else start a local Ray with room for `workers` jobs."""
    cpus = cpus or (max(1, torch.get_num_threads() // workers) if workers else 1)
    with joined_ray(address, (workers or 1) * cpus) as ray:
        yield RayPool(ray, cpus, gpus)
