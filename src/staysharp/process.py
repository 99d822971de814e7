"""Settings for the whole process, which a library must not change unasked."""

import ctypes
import mmap
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_LEAST_SIZE = 2**24
"""Gaps are left alone while tensors have fewer bytes than this."""


class _Usage(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


class _Heap:
    """Keeps the heap's resident size near the most that was ever in use.

    glibc looks for an aligned block with room to spare, so a freed tensor's place is too small for the next of
    the same size, and one pass leaves gigabytes of gaps. They go back to the kernel when they would raise the
    peak, and return as huge pages, whose faults cost little.
    """

    def __init__(self, libc: ctypes.CDLL) -> None:
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        libc.mallinfo2.restype, libc.malloc.restype, libc.sbrk.restype = _Usage, pointer, pointer
        libc.malloc.argtypes = libc.malloc_trim.argtypes = libc.sbrk.argtypes = [size]
        libc.free.argtypes, libc.madvise.argtypes = [pointer], [pointer, size, ctypes.c_int]
        self._libc, self._start, self._ceiling = libc, libc.sbrk(0), 0

    def make_room(self, size: int) -> None:
        libc = self._libc
        self._advise(self._start, libc.sbrk(0), mmap.MADV_HUGEPAGE)
        if _resident() + size <= self._ceiling:
            return
        libc.malloc_trim(2**62)  # the gaps, but not the top: a heap that grows again has small pages
        top = libc.mallinfo2().keepcost - mmap.PAGESIZE
        if top > size and (owned := libc.malloc(top)):
            self._advise(owned, owned + top, mmap.MADV_DONTNEED)
            libc.free(owned)
        self._ceiling = max(self._ceiling, _resident() + size)

    def _advise(self, start: int, end: int, advice: int) -> None:
        """Advise on the whole pages between two addresses."""
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        self._libc.madvise(start, max(0, end - start), advice)


_heap: _Heap | None = None


def tune_process() -> None:
    """Keep freed memory for the next batch.

    glibc hands each large block back to the kernel, so every batch pays again for the page faults of its
    activations: a quarter to a half of a step on a CPU. After this call the process holds on to its peak memory.
    With transparent huge pages and glibc 2.33, adapters also keep the heap's gaps from raising that peak. Nothing
    changes under another C library, or with `THP_MEM_ALLOC_ENABLE=1`, PyTorch's own remedy.
    """
    global _heap
    if platform.libc_ver()[0] == "glibc" and os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        has_huge_pages = _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text()
        if _heap is None and has_huge_pages and hasattr(libc, "mallinfo2"):
            _heap = _Heap(libc)


def make_room(size: int) -> None:
    """Announce that a few tensors of `size` bytes are about to be made. Only a tuned process takes note."""
    if _heap is not None and size >= _LEAST_SIZE:
        _heap.make_room(2 * size)


def return_memory() -> None:
    """Give the kernel back what is free, which glibc keeps in a tuned process."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _resident() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
