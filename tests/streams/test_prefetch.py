import itertools
import threading

import pytest

from staysharp.streams.prefetch import prefetch


def test_items_then_the_error_arrive_in_order():
    def source():
        yield from (None, 1, 2)
        raise KeyError("late")

    items = prefetch(source())
    assert list(itertools.islice(items, 3)) == [None, 1, 2]
    with pytest.raises(KeyError, match="late"):
        next(items)
    assert list(prefetch(range(5), depth=1)) == [0, 1, 2, 3, 4]


def test_it_works_ahead_by_its_depth_and_stops_when_closed():
    made, ahead = [], threading.Event()

    def source():
        try:
            for item in itertools.count():
                made.append(item)
                if item == 2:
                    ahead.set()
                yield item
        finally:
            made.append("closed")

    items = prefetch(source(), depth=2)
    assert next(items) == 0
    assert ahead.wait(30)
    items.close()
    assert made == [0, 1, 2, "closed"]
