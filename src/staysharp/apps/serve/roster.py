"""The streams of a worker: which are in memory, and when they are loaded, saved and evicted."""

import asyncio
import logging
import time
from itertools import count
from weakref import WeakValueDictionary

from staysharp.apps.serve.learner import Learner
from staysharp.apps.serve.settings import RefusalError, Settings
from staysharp.apps.serve.states import StateFolder
from staysharp.apps.serve.stream import Stream
from staysharp.apps.serve.threads import Threads
from staysharp.core.fleet import Fleet
from staysharp.errors import StateError
from staysharp.process import return_memory

logger = logging.getLogger("staysharp")
MOST_SAVED = 10_000
TIDY_EVERY = 16
"""Each load leaves gaps in the heap that the next cannot use, so they go back after this many."""


class Roster:
    def __init__(self, fleet: Fleet, learner: Learner, settings: Settings, worker: int) -> None:
        self.streams: dict[str, Stream] = {}
        self._fleet, self._learner, self._settings = fleet, learner, settings
        self._folder = StateFolder(settings.state_dir) if settings.state_dir else None
        self._claim = self._folder and self._folder.join(worker)
        self._loader, self._saver = Threads("load"), Threads("save")
        self._loads = count(1)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def turn(self, name: str) -> asyncio.Lock:
        """Hold it to `find` the stream, which is not evicted meanwhile."""
        return self._turns.setdefault(name, asyncio.Lock())

    async def find(self, name: str, *, create: bool = False) -> Stream:
        if name not in self.streams:
            self._require_room(create)
            stream = await self._loader.run(self._loaded, name, create)
            if not self._learner.admits(stream):
                await self._loader.run(stream.member.shed)
            self._require_room(True)
            self.streams[name] = stream
            self._learner.enrol(stream)
        return self.streams[name]

    async def keep(self) -> None:
        """Save what has changed, and evict what is idle."""
        settings, saved = self._settings, time.monotonic()
        while self._folder:
            await asyncio.sleep(min(1, settings.save_every, settings.idle_after))
            if due := time.monotonic() - saved >= settings.save_every:
                saved = time.monotonic()
            for stream in list(self.streams.values()):
                if due or (self._is_idle(stream) and not stream.state_error):
                    await self._save(stream)
                if self._is_idle(stream) and not (stream.unsaved and stream.saves):
                    self._learner.forget(self.streams.pop(stream.name))

    async def close(self) -> list[str]:
        """The stream that is still learning comes last, as its save must wait."""
        streams = sorted(self.streams.values(), key=lambda stream: stream is self._learner.busy_with)
        for stream in streams:
            await self._save(stream)
        self._loader.shutdown()
        self._saver.shutdown()
        if self._claim:
            self._claim.release()
        return [
            f"Stream {each.name}: {each.state_error}" for each in streams if each.state_error and each.saves
        ]

    def _require_room(self, wanted: bool) -> None:
        if wanted and len(self.streams) >= self._settings.max_streams:
            raise RefusalError(503, f"The limit is {self._settings.max_streams} streams (--max-streams).")

    def _is_idle(self, stream: Stream) -> bool:
        in_use = self.turn(stream.name).locked() or stream.labelling.locked()
        learning = stream.waiting or stream is self._learner.busy_with
        return not (in_use or learning) and time.monotonic() - stream.used >= self._settings.idle_after

    def _loaded(self, name: str, create: bool) -> Stream:
        folder = self._folder
        if not (folder and (stamp := folder.stamp(name))):
            if not create:
                raise RefusalError(404, f"There is no stream called {name}.")
            if folder and folder.count() >= MOST_SAVED:
                raise RefusalError(503, f"The limit is {MOST_SAVED} saved streams. Delete some states.")
            return Stream(name, self._fleet.new_member())
        stream = Stream(name, self._fleet.new_member(), stamp=stamp)
        try:
            if stream.member.load(folder.file(name)):
                raise StateError(f"{folder.file(name)} holds another program's data as well.")
        except Exception as error:  # whatever the file holds, it is not ours to replace
            stream.member = self._fleet.new_member()
            _leave_alone(stream, str(error))
        if next(self._loads) % TIDY_EVERY == 0:
            return_memory()
        return stream

    async def _save(self, stream: Stream) -> None:
        if not (self._folder and stream.unsaved and stream.saves):
            return
        stream.unsaved, failed = False, True
        try:
            await self._saver.run(_write, stream, self._folder)
            failed = False
        except Exception as error:  # the other streams must still be saved
            _complain(stream, f"Its state cannot be saved: {getattr(error, 'strerror', None) or error}.")
        finally:
            stream.unsaved |= failed


def _write(stream: Stream, folder: StateFolder) -> None:
    file = folder.file(stream.name)
    if folder.stamp(stream.name) in (None, stream.stamp):
        stream.member.save(file)
        stream.stamp, stream.state_error = folder.stamp(stream.name), None
    else:
        _leave_alone(stream, f"{file} was changed by another program.")


def _leave_alone(stream: Stream, cause: str) -> None:
    stream.saves = False
    _complain(stream, f"{cause} It is left as it is, and this stream's state is not saved.")


def _complain(stream: Stream, message: str) -> None:
    if message != stream.state_error:
        logger.warning("Stream %s: %s", stream.name, message)
    stream.state_error = message
