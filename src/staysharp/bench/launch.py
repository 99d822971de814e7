"""Runs a checked sweep into a results directory."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from staysharp.bench.cluster import ray_pool
from staysharp.bench.job import Task
from staysharp.bench.results import claim_directory, is_complete
from staysharp.bench.runner import Watcher
from staysharp.bench.schedule import Outcome, Pool, ThisProcess, execute
from staysharp.bench.sweep import Sweep
from staysharp.bench.tables import write_tables


def run_sweep(
    sweep: Sweep, tasks: Sequence[Task], directory: Path, watch: Watcher | None = None
) -> Iterator[Outcome]:
    """Yield each task's outcome, and keep the tables up to date. `watch` follows jobs in this process."""
    claim_directory(directory)
    write_tables(directory)
    pool: AbstractContextManager[Pool] = nullcontext(ThisProcess(watch))
    if (sweep.workers or sweep.address) and not all(is_complete(task.folder(directory)) for task in tasks):
        pool = ray_pool(sweep.workers, sweep.address, sweep.cpus_per_job, sweep.gpus_per_job)
    due = 0.0
    with pool as opened:
        for outcome in execute(tasks, directory, opened, sweep.checkpoint_seconds):
            if outcome.status == "done" and (start := time.monotonic()) >= due:
                write_tables(directory)
                due = start + 20 * (time.monotonic() - start)  # thousands of short jobs must not wait on it
            yield outcome
    write_tables(directory)
