"""Settings for the whole process, which a library must not change unasked."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_process() -> None:
    """Keep freed memory for the next batch.

    glibc hands each large block back to the kernel, so every batch pays again for the page faults of its
    activations: a quarter to a half of a step on a CPU. After this call the process holds on to its peak
    memory, and the heap's gaps add to it. Nothing changes where the C library is not glibc, or where the process
    was started with `THP_MEM_ALLOC_ENABLE=1`, PyTorch's own remedy, which is a little slower and much leaner.
    """
    if platform.libc_ver()[0] == "glibc" and os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
