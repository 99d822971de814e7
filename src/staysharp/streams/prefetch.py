"""Reading ahead, so that decoding overlaps the model's work."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_END: Any = object()


def prefetch[T](iterable: Iterable[T], depth: int = 2) -> Generator[T]:
    """Yield the same items, while one background thread makes up to `depth` of the next.

    An error arrives where its item would have. Closing the result stops the thread and closes the source.
    """
    source = iter(iterable)
    thread = ThreadPoolExecutor(1, thread_name_prefix="staysharp-prefetch")
    try:
        ahead = deque(thread.submit(next, source, _END) for _ in range(depth))
        while (item := ahead.popleft().result()) is not _END:
            ahead.append(thread.submit(next, source, _END))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
        if isinstance(source, Generator):
            source.close()
