"""The peak memory of one job, in a process that has run others."""

import ctypes
import gc
import re
from contextlib import suppress
from pathlib import Path

import torch

from staysharp.parts.updates import PLAIN_SGD, trial


class PeakMemory:
    """How far memory has risen above its level when this was made: the GPU's tensors, or else the process."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._start: int | None = None
        trial(PLAIN_SGD)  # its imports are not a job's cost
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(self._device)
            self._start = self._peak()
        elif self._device.type == "cpu":
            with suppress(OSError, AttributeError, TypeError):  # needs Linux with glibc
                ctypes.CDLL(None).malloc_trim(0)  # or this job would reuse earlier jobs' pages unseen
                Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark; see proc(5)
                self._start = self._peak()

    def megabytes(self) -> float | None:
        """The highest rise so far, or None where the system cannot tell."""
        return None if self._start is None else (self._peak() - self._start) / 1e6

    def _peak(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())[0])
