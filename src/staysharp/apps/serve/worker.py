"""One model and the streams that it owns, in the server's process or in a Ray actor."""

import asyncio
import logging
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from staysharp.apps import wording
from staysharp.apps.adapters import findings_for
from staysharp.apps.serve.frames import as_json, decoded, found_as_json
from staysharp.apps.serve.learner import Learner
from staysharp.apps.serve.roster import Roster
from staysharp.apps.serve.settings import RefusalError, Settings
from staysharp.apps.serve.stream import Answered, Stream
from staysharp.apps.serve.threads import Threads
from staysharp.core.fleet import Answer, Fleet
from staysharp.model.network import Pass
from staysharp.tasks.findings import View

Json = dict[str, Any]
Outcome = tuple[Json, Pass | None] | RefusalError
"""An answer, and what the learner needs of its pass."""
OVERHEAD = 4000
"""Bytes of a kept frame beside its numbers."""


class Worker:
    """All its bookkeeping is on the event loop, and all that takes time is in threads.

    A stream has one frame in service at a time, which keeps its order and gives it one row of a batch however
    much it sends. A batch is whatever has arrived while the last one ran.
    """

    def __init__(self, settings: Settings, index: int = 0, threads: int | None = None) -> None:
        threads = threads or torch.get_num_threads()
        self._settings, self._classifier = settings, settings.classifier()
        self._findings = findings_for(self._classifier, settings.top_k, settings.threshold)
        self._fleet = Fleet(settings.adapter(self._classifier))
        self._learner = Learner(self._as_batch, max(1, threads // 4))
        self._roster = Roster(self._fleet, self._learner, settings, index)
        self._predictor, self._reporter = Threads("predict", width=threads), Threads("report")
        self._decoders = Threads("decode", 2 + threads // 2)
        self._queue: asyncio.Queue[tuple[Stream, Tensor, View, asyncio.Future[Outcome]]] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Examine and compile the model, so that the first frame need not wait for that."""
        blank = torch.zeros(3, *self._classifier.preprocessing.size, dtype=torch.uint8)
        member = self._fleet.new_member()
        # The predictor comes first, since a runtime's threads inherit the priority of the one that starts them.
        [answer] = await self._predictor.run(lambda: self._fleet.predict([member], self._as_batch([blank])))
        if self._settings.runtime != "torch":  # PyTorch's idle threads would spin against the runtime's
            await self._predictor.run(torch.set_num_threads, 1)
        kept = self._fleet.kept(answer)
        await self._learner.thread.run(lambda: member.observe(self._as_batch([blank]), [kept]))
        numbers = [blank, kept.logits, kept.features] if kept else [blank]
        self._learner.frame_bytes = OVERHEAD + sum(each.nbytes for each in numbers)
        self._most_recent = self._settings.recent_bytes // (OVERHEAD + blank.nbytes)
        self._tasks = [*map(asyncio.create_task, (self._answer(), self._learner.run(), self._roster.keep()))]

    async def predict(self, name: str, upload: bytes) -> Json:
        settings, classifier = self._settings, self._classifier
        async with self._roster.turn(name):
            pixels, view = await self._decoders.run(decoded, upload, classifier.preprocessing, settings)
            stream = await self._roster.find(name, create=True)
            answered: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
            self._queue.put_nowait((stream, pixels, view, answered))
            if isinstance(outcome := await answered, RefusalError):
                raise outcome
            fields, kept = outcome
            stream.frames, stream.used = stream.frames + 1, time.monotonic()
            self._learner.offer(stream, Answered(pixels, kept, stream.used))
            return fields if self._findings else {"id": self._remembered(stream, pixels)} | fields

    async def labels(self, name: str, labels: Mapping[str, int | str]) -> Json:
        """It answers once they are learned. Each id takes one label."""
        if self._findings:
            task = self._classifier.meaning.name
            raise RefusalError(
                400, f"Labels are one class for each image, so they cannot serve task={task!r}."
            )
        indices = {key: self._class_index(label) for key, label in labels.items()}
        async with self._roster.turn(name):
            stream = await self._roster.find(name)
        known = {key: stream.recent.pop(key) for key in indices if key in stream.recent}
        if known:
            await self._learner.teach(stream, list(known.values()), [indices[key] for key in known])
        return {"learned": len(known), "unknown": [key for key in indices if key not in known]}

    async def health(self, name: str) -> Json:
        async with self._roster.turn(name):
            stream = await self._roster.find(name)
        return await self._reporter.run(self._described, stream)

    async def overview(self) -> list[Json]:
        """The health of the streams in memory, without their class rates."""
        streams = list(self._roster.streams.values())
        return await self._reporter.run(lambda: [self._described(s) | {"class_rates": None} for s in streams])

    async def close(self) -> list[str]:
        """Save every state. Return the reasons why any could not be."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        failures = await self._roster.close()
        for threads in (self._decoders, self._predictor, self._reporter, self._learner.thread):
            threads.shutdown(cancel_futures=True)
        return failures

    async def _answer(self) -> None:
        while True:
            batch = [await self._queue.get()]
            while len(batch) < self._settings.batch_size and not self._queue.empty():
                batch.append(self._queue.get_nowait())
            streams, pixels, views, futures = zip(*batch, strict=True)
            outcomes = await self._predictor.run(self._predicted, streams, pixels, views)
            for future, outcome in zip(futures, outcomes, strict=True):
                if not future.done():
                    future.set_result(outcome)

    def _predicted(
        self, streams: Sequence[Stream], pixels: Sequence[Tensor], views: Sequence[View]
    ) -> list[Outcome]:
        """A batch that fails is repeated frame by frame, so that only the frame at fault is refused."""
        try:
            answers = self._fleet.predict([stream.member for stream in streams], self._as_batch(pixels))
            return list(
                zip(
                    map(self._fields, answers, views, strict=True),
                    map(self._fleet.kept, answers),
                    strict=True,
                )
            )
        except Exception as error:
            if len(streams) > 1:
                return [
                    self._predicted([s], [p], [v])[0] for s, p, v in zip(streams, pixels, views, strict=True)
                ]
            if isinstance(error, RefusalError):
                return [error]
            logging.getLogger("staysharp").exception("The model failed on a frame of %s.", streams[0].name)
            return [RefusalError(500, f"The model failed: {error}")]

    def _fields(self, answer: Answer, view: View) -> Json:
        if self._findings:
            return found_as_json(answer, self._findings, view)
        return as_json(answer, self._classifier.class_names, self._settings.top_k)

    def _as_batch(self, pixels: Sequence[Tensor]) -> Tensor:
        return self._classifier.preprocessing.normalize(torch.stack(list(pixels)).to(self._settings.device))

    def _remembered(self, stream: Stream, pixels: Tensor) -> str:
        """Keep a frame under a new id, at the cost of the stream that has the most."""
        key = uuid.uuid4().hex
        stream.recent[key] = pixels
        kept = [each.recent for each in self._roster.streams.values()]
        if sum(map(len, kept)) > self._most_recent:
            fullest = max(kept, key=len)
            del fullest[next(iter(fullest))]
        return key

    def _class_index(self, label: int | str) -> int:
        names, count = self._classifier.class_names or [], self._classifier.class_count
        if isinstance(label, str) and names.count(label) == 1:
            return names.index(label)
        if isinstance(label, int) and 0 <= label < count:
            return label
        raise RefusalError(
            400,
            f"The label {label!r:.80} is neither an index from 0 to {count - 1} nor the name of one class.",
        )

    def _described(self, stream: Stream) -> Json:
        health, names = stream.member.health(), self._classifier.class_names
        alerts = tuple(replace(alert, message=wording.named(alert, names)) for alert in health.alerts)
        counts = {"name": stream.name, "frames": stream.frames, "observed": stream.observed}
        own = {"idle_seconds": round(time.monotonic() - stream.used, 1), "state_error": stream.state_error}
        return counts | own | replace(health, alerts=alerts).as_dict()
