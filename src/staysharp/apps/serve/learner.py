"""Learning in the background: whose frames are observed next, and who may hold how many."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch import Tensor

from staysharp.apps.serve.settings import MEGA
from staysharp.apps.serve.stream import Answered, Stream
from staysharp.apps.serve.threads import Threads
from staysharp.domains import LEAST_BLOCK

logger = logging.getLogger("staysharp")
WAITING_BYTES, GATHERED_BYTES = 32 * MEGA, 48 * MEGA
"""Over all streams: of the frames that wait to be observed, and of the surplus that adapters hold."""
PATIENCE = 2.0
"""Seconds that a frame waits for its block to fill."""
LONGEST_TURN = 600.0
NICENESS = 6
"""Against a busy thread, Linux then gives the learner a fifth of a core."""


class Learner:
    """Observes one block of one stream at a time, in rotation. Frames that find no room go unobserved.

    An adapter that has met a shift gathers many frames. Those first in line may, until their next update. The others
    keep only a few, which is enough for a first correction.
    """

    def __init__(self, as_batch: Callable[[Sequence[Tensor]], Tensor], width: int) -> None:
        self.thread = Threads("learn", width=width, niceness=NICENESS)
        self.busy_with: Stream | None = None
        self.frame_bytes = 1
        self._as_batch, self._waiting, self._arrived = as_batch, 0, asyncio.Event()
        self._rotation: dict[Stream, None] = {}
        self._gathering: dict[Stream, float] = {}
        """In line, with the time since which each has kept all its frames."""

    def admits(self, stream: Stream) -> bool:
        """Whether the pool has room for the frames in its loaded state."""
        return sum(each.member.surplus_bytes for each in (stream, *self._gathering)) <= GATHERED_BYTES

    def enrol(self, stream: Stream) -> None:
        self._rotation[stream] = None
        if stream.member.surplus_bytes:
            self._gathering[stream] = time.monotonic()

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
        self._rotation.pop(stream, None)
        self._gathering.pop(stream, None)

    async def teach(self, stream: Stream, pixels: Sequence[Tensor], labels: Sequence[int]) -> None:
        async with stream.labelling:  # so that one stream's labels cannot fill the thread's queue
            await self.thread.run(lambda: stream.member.learn(self._as_batch(pixels), labels))
        stream.unsaved = True

    async def run(self) -> None:
        while True:
            self.busy_with = stream = next(filter(self._is_ready, self._rotation), None)
            if stream is None:
                self._arrived.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(PATIENCE / 4):
                        await self._arrived.wait()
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
        pixels, answers, _ = zip(*stream.waiting, strict=True)
        stream.waiting.clear()
        self._waiting -= len(pixels)
        self._rotation[stream] = self._rotation.pop(stream)
        stream.unsaved = True  # also if the server stops before the block is done
        updated = await self.thread.run(lambda: stream.member.observe(self._as_batch(pixels), answers))
        stream.observed, stream.unsaved = stream.observed + len(pixels), True
        for each in self._beyond_the_pool(stream, updated):
            await self.thread.run(each.member.shed)

    def _beyond_the_pool(self, observed: Stream, updated: bool) -> list[Stream]:
        line, now = self._gathering, time.monotonic()
        line.setdefault(observed, now)
        for stream, since in list(line.items()):
            if not stream.member.surplus_bytes and stream is observed:
                del line[stream]
            elif (stream is observed and updated) or now - since > LONGEST_TURN:
                del line[stream]
                line[stream] = now
        beyond, total = [], 0
        for stream in line:
            surplus = stream.member.surplus_bytes
            if total and total + surplus > GATHERED_BYTES:
                line[stream] = now
                beyond += [stream] if surplus else []
            total += surplus
        return beyond
