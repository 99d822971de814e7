"""Learning in the background: whose frames are observed next, and who may hold how many."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from torch import Tensor

from staysharp.apps.serve.settings import MEGA
from staysharp.apps.serve.stream import Answered, Stream
from staysharp.apps.serve.threads import Threads
from staysharp.domains import LEAST_BLOCK
from staysharp.process import return_memory

logger = logging.getLogger("staysharp")
WAITING_BYTES, HELD_BYTES = 32 * MEGA, 80 * MEGA
"""Over all streams: of the frames that wait to be observed, and of those that adapters hold."""
PATIENCE = 2.0
"""Seconds that a frame waits for its block to fill."""
LONGEST_TURN = 600.0
"""Seconds after which a stream goes to the end of the line in any case."""
HEAVY = 0.5
"""A block that takes this many seconds has left much memory free."""
NICENESS = 6
"""Against a busy thread, Linux then gives the learner a fifth of a core."""


class Learner:
    """Observes one block of one stream at a time, in rotation. Frames that find no room go unobserved.

    An adapter that has met a shift gathers several blocks. Those first in line may, until their weights next move.
    The others hold no frame from one block to the next, but one full block is enough for a first correction.
    """

    def __init__(self, as_batch: Callable[[Sequence[Tensor]], Tensor], width: int) -> None:
        self.thread = Threads("learn", width=width, niceness=NICENESS)
        self.busy_with: Stream | None = None
        self.frame_bytes = 1
        self._as_batch, self._waiting, self._arrived = as_batch, 0, asyncio.Event()
        self._rotation: dict[Stream, None] = {}
        self._line: dict[Stream, float] = {}
        """With the time since which each has been allowed to hold its frames."""
        self._littered = False
        """Whether loading or learning has left memory free, which goes back at the next pause."""

    def admits(self, stream: Stream) -> bool:
        """Whether the pool has room for the frames in its loaded state."""
        return sum(each.member.held_bytes for each in (stream, *self._line)) <= HELD_BYTES

    def enrol(self, stream: Stream) -> None:
        self._rotation[stream], self._line[stream] = None, time.monotonic()
        self._littered = True

    def offer(self, stream: Stream, frame: Answered) -> None:
        """Room is made at the cost of the stream whose turn is furthest off."""
        self._waiting += len(stream.waiting) < LEAST_BLOCK
        stream.waiting.append(frame)
        if self._waiting > self._room:
            next(each for each in reversed(self._rotation) if each.waiting).waiting.popleft()
            self._waiting -= 1
        if len(stream.waiting) == LEAST_BLOCK or self._waiting == self._room:
            self._arrived.set()

    def forget(self, stream: Stream) -> None:
        self._waiting -= len(stream.waiting)
        del self._rotation[stream], self._line[stream]

    async def teach(self, stream: Stream, pixels: Sequence[Tensor], labels: Sequence[int]) -> None:
        async with stream.labelling:  # so that one stream's labels cannot fill the thread's queue
            await self.thread.run(lambda: stream.member.learn(self._as_batch(pixels), labels))
        stream.unsaved, stream.used = True, time.monotonic()

    async def run(self) -> None:
        while True:
            self.busy_with = stream = next(filter(self._is_ready, self._rotation), None)
            if stream is None:
                self._arrived.clear()
                try:
                    await asyncio.wait_for(self._arrived.wait(), PATIENCE / 4)
                except TimeoutError:
                    if self._littered:
                        self._littered = False
                        await self.thread.run(return_memory)
                continue
            try:
                await self._observe(stream)
            except Exception:  # the adapter has rolled back, and the other streams must go on
                logger.exception("Stream %s could not learn from some frames.", stream.name)

    @property
    def _room(self) -> int:
        return max(LEAST_BLOCK, WAITING_BYTES // self.frame_bytes)

    def _is_ready(self, stream: Stream) -> bool:
        """A full pool is emptied early, which is less efficient but loses no frame."""
        if not stream.waiting:
            return False
        overdue = time.monotonic() - stream.waiting[0].time > PATIENCE
        return overdue or len(stream.waiting) == LEAST_BLOCK or self._waiting >= self._room

    async def _observe(self, stream: Stream) -> None:
        pixels, passes, _ = zip(*stream.waiting, strict=True)
        stream.waiting.clear()
        self._waiting -= len(pixels)
        self._rotation[stream] = self._rotation.pop(stream)
        stream.unsaved, began = True, time.monotonic()  # also if the server stops before the block is done
        moved = await self.thread.run(lambda: stream.member.observe(self._as_batch(pixels), passes))
        stream.observed, stream.unsaved = stream.observed + len(pixels), True
        self._littered |= time.monotonic() - began > HEAVY
        for each in self._beyond_the_pool(stream, moved):
            await self.thread.run(each.member.shed)

    def _beyond_the_pool(self, observed: Stream, moved: bool) -> list[Stream]:
        """Those that must shed frames. A stream whose weights have `moved` has had its turn."""
        line, now = self._line, time.monotonic()
        for stream, since in list(line.items()):
            if (stream is observed and moved) or now - since > LONGEST_TURN:
                del line[stream]
                line[stream] = now
        beyond, total = [], 0
        for stream in sorted(line, key=lambda each: not each.member.gathers):
            held = stream.member.held_bytes
            if total and total + held > HELD_BYTES:
                line[stream] = now
                beyond += [stream] if held else []
            total += held
        return beyond
