"""Runs attempts on Ray. Nothing else imports Ray, and this only when a pool is opened."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch

import staysharp
from staysharp.bench.schedule import Attempt, Outcome
from staysharp.errors import OptionError, import_extra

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
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: use the loopback address
    ray = import_extra("ray", "ray")
    try:
        if address is None:
            assert workers is not None
            cpus = cpus or max(1, torch.get_num_threads() // workers)
            # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
            # asks cloud metadata services where it is running. It has no setting to leave that out.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init("local", num_cpus=workers * cpus, include_dashboard=False, logging_level="error")
        else:
            try:
                ray.init(address, logging_level="error")
            except (ConnectionError, ValueError) as error:
                raise OptionError(f"Cannot join a Ray cluster at {address}: {error}") from error
        yield RayPool(ray, cpus or 1, gpus)
    finally:
        ray.shutdown()
