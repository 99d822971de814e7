"""Threads that the event loop hands work to."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch


class Threads(ThreadPoolExecutor):
    """Each of `count` threads gives PyTorch `width` of its own. On Linux they yield the cores by `niceness`."""

    def __init__(self, name: str, count: int = 1, width: int = 1, niceness: int = 0) -> None:
        super().__init__(count, name, _begin, (width, niceness))

    async def run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(function, *arguments))


def _begin(width: int, niceness: int) -> None:
    torch.get_num_threads()  # a thread's first use of PyTorch would overwrite what is set here
    torch.set_num_threads(width)
    if sys.platform == "linux":  # elsewhere it would apply to the whole process
        os.nice(niceness)
