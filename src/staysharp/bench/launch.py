"""Runs a checked sweep into a results directory."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from staysharp.bench.cluster import ray_pool
from staysharp.bench.job import Task
from staysharp.bench.results import claim_directory, is_complete
from staysharp.bench.schedule import Outcome, Pool, ThisProcess, execute
from staysharp.bench.sweep import Sweep
from staysharp.bench.tables import write_tables


def run_sweep(sweep: Sweep, tasks: Sequence[Task], directory: Path) -> Iterator[Outcome]:
    """Yield each task's outcome. The tables cover every complete run by then."""
    claim_directory(directory)
    write_tables(directory)
    pool: AbstractContextManager[Pool] = nullcontext(ThisProcess())
    if (sweep.workers or sweep.address) and not all(is_complete(task.folder(directory)) for task in tasks):
        pool = ray_pool(sweep.workers, sweep.address, sweep.cpus_per_job, sweep.gpus_per_job)
    with pool as opened:
        for outcome in execute(tasks, directory, opened, sweep.checkpoint_seconds):
            if outcome.status == "done":
                write_tables(directory)
            yield outcome
    write_tables(directory)  # another command may have finished some, and been stopped before it could
