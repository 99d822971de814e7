"""Gets every task done, here or on Ray, whatever becomes of the others."""

import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from filelock import Timeout

from staysharp.bench.job import Task
from staysharp.bench.results import is_complete
from staysharp.bench.runner import Watcher, run_task
from staysharp.errors import StaysharpError


@dataclass(frozen=True)
class Outcome:
    """What became of a task. It is "busy" while another command is running it."""

    task: Task
    status: Literal["done", "reused", "failed", "busy"]
    error: str = ""


@dataclass(frozen=True)
class Attempt:
    """A call that runs a task in any process, and reports failure as a value."""

    task: Task
    directory: Path
    checkpoint_seconds: float
    wait: bool

    def __call__(self, watch: Watcher | None = None) -> Outcome:
        try:
            run_task(
                self.task,
                self.directory,
                checkpoint_seconds=self.checkpoint_seconds,
                wait=self.wait,
                watch=watch,
            )
        except (StaysharpError, OSError) as error:
            busy = isinstance(error, Timeout) and not self.wait
            return Outcome(self.task, "busy" if busy else "failed", str(error))
        except Exception as error:  # in a user's method, say: keep what is needed to find it
            place = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
            return Outcome(self.task, "failed", cause)
        return Outcome(self.task, "done")


class Pool(Protocol):
    """Somewhere to run attempts."""

    def submit(self, attempt: Attempt) -> None: ...

    def next_outcome(self) -> Outcome:
        """Wait until one of the submitted attempts ends."""


class ThisProcess:
    """Runs attempts one after another."""

    def __init__(self, watch: Watcher | None = None) -> None:
        self._watch = watch
        self._queue: deque[Attempt] = deque()

    def submit(self, attempt: Attempt) -> None:
        self._queue.append(attempt)

    def next_outcome(self) -> Outcome:
        return self._queue.popleft()(self._watch)


def execute(
    tasks: Sequence[Task], directory: Path, pool: Pool, checkpoint_seconds: float
) -> Iterator[Outcome]:
    """Yield each task's final outcome as it comes. The tasks' guides must be among them."""
    followers: dict[str, list[Task]] = {}
    running = 0

    def submit(task: Task, wait: bool = False) -> None:
        nonlocal running
        running += 1
        pool.submit(Attempt(task, directory, checkpoint_seconds, wait))

    complete = {task.name for task in tasks if is_complete(task.folder(directory))}
    for task in tasks:
        if task.name in complete:
            yield Outcome(task, "reused")
        elif task.guide and task.guide.name not in complete:
            followers.setdefault(task.guide.name, []).append(task)
        else:
            submit(task)

    while running:
        outcome = pool.next_outcome()
        running -= 1
        if outcome.status == "busy":  # come back to it after the rest, in case that command has died
            submit(outcome.task, wait=True)
            continue
        yield outcome
        for follower in followers.pop(outcome.task.name, []):
            if outcome.status == "done":
                submit(follower)
            else:
                yield Outcome(follower, "failed", "The run whose resets it replays failed.")
