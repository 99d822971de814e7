"""The folder of saved states."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from staysharp.errors import StateError

HANDOVER = 30
"""Seconds that a worker waits for its predecessor to end."""


@dataclass(frozen=True)
class StateFolder:
    path: Path

    def claim(self) -> FileLock:
        """For one server. It lasts while the lock is held."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._locked(".server.lock", 0)
        for unfinished in self.path.glob(f".{'[0-9a-f]' * 32}.partial"):
            unfinished.unlink(missing_ok=True)
        return lock

    def join(self, worker: int) -> FileLock:
        """For one worker of the server that has claimed it."""
        if not self.path.is_dir():
            raise StateError(f"A worker cannot see {self.path}. Every node needs that folder at that path.")
        return self._locked(f".worker-{worker}.lock", HANDOVER)

    def file(self, stream: str) -> Path:
        """The hash keeps names apart where the file system ignores case."""
        readable = "".join(letter if letter.isalnum() else "-" for letter in stream.lower())
        return self.path / f"{readable}-{hashlib.sha256(stream.encode()).hexdigest()[:16]}.safetensors"

    def count(self) -> int:
        return sum(1 for _ in self.path.glob("*.safetensors"))

    def stamp(self, stream: str) -> tuple[int, int] | None:
        """Changes when its file does. `None` if there is none."""
        try:
            status = self.file(stream).stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns

    def _locked(self, name: str, seconds: float) -> FileLock:
        lock = FileLock(self.path / name, timeout=seconds, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise StateError(f"Another server is using {self.path}. Give each its own --state-dir.") from None
        return lock
