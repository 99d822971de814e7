"""Many streams on one model: their frames share a forward pass, and each learns from its own afterwards."""

import copy
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from staysharp.core.adapter import Adapter, own_modes
from staysharp.domains.bank import Bank
from staysharp.domains.updates import IDLE_BYTES
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.outputs import join_rows, tensors_in
from staysharp.monitor.health import Health
from staysharp.parts import held
from staysharp.parts.batches import glance_at
from staysharp.parts.deployment import answer, rows_of


class Answer(NamedTuple):
    """To one image."""

    result: Pass
    adapted: bool


class Member:
    """A stream's adapter, and what other threads may read of it without waiting while it learns."""

    def __init__(self, adapter: Adapter, learning: threading.Lock, shares_passes: bool) -> None:
        self._adapter, self._learning, self._shares_passes = adapter, learning, shares_passes
        self._publish()
        self.camera = self._monitor.logbook.camera
        """Has seen every frame that was answered, whereas the adapter may be shown only some."""

    def observe(self, images: Tensor, answers: Sequence[Answer]) -> bool:
        """Learn from consecutive frames that `Fleet.predict` has answered. Return whether that made an update."""
        answered = joined([each.result for each in answers]) if self._shares_passes else None
        with self._changing():
            report = self._adapter._engine.step(Inputs(images), learn=True, answered=answered)[1]
        return report.updated

    def learn(self, images: Tensor, labels: Sequence[int]) -> None:
        with self._changing():
            self._adapter.learn(images, labels)

    def shed(self) -> None:
        """Keep no more waiting images than a settled adapter does. Its next update then comes later."""
        with self._adapter._transaction(keep=True):
            state = self._adapter._engine.state
            banks = {key: _shed(value) for key, value in self.snapshot.items() if isinstance(value, Bank)}
            state.restore(self.snapshot | banks)
            self._publish()

    def health(self) -> Health:
        monitor = copy.copy(self._monitor)
        monitor.logbook = replace(monitor.logbook, camera=self.camera)
        return monitor.health(judges=self.deployment is not None)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._adapter.save(path)

    def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """As `Adapter.load`. It does not wait for another member's learning."""
        metadata = self._adapter.load(path)
        self._publish()
        self.camera = self._monitor.logbook.camera
        return metadata

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._learning, self._adapter._transaction(keep=True):
            yield
            self._publish()

    def _publish(self) -> None:
        engine = self._adapter._engine
        self.deployment, self.snapshot = engine.deployment(), engine.state.snapshot()
        self._monitor = copy.copy(engine.monitor)
        self.surplus_bytes = max(0, engine.recipe.readout.waiting_bytes() - IDLE_BYTES)
        """Of the images that it holds for its next review or update, beyond what `shed` leaves."""


class Fleet:
    """Its members take turns at one network for learning. One thread at a time may `predict` beside them.

    A method that needs a pass of its own for each stream answers with a copy of the member's latest state.
    """

    def __init__(self, fresh: Adapter) -> None:
        self._fresh, self._learning = fresh, threading.Lock()
        self._network = fresh._engine.network.training(fresh._engine.recipe.trains)
        deployment = fresh._engine.deployment()
        self.shares_passes = deployment is not None and deployment.complete
        self._answerer = self._copy(self._network)

    def new_member(self) -> Member:
        return Member(self._copy(self._fresh._engine.network), self._learning, self.shares_passes)

    def prepare_learning(self, images: Tensor) -> None:
        """Examine and compile the learners' network, for the calling thread's number of threads."""
        with self._learning:
            self._fresh.predict(images)

    def predict(self, members: Sequence[Member], images: Tensor) -> list[Answer]:
        """Answer each image as its member would."""
        network, inputs, glance = self._network, Inputs(images), glance_at(images)
        for row, member in enumerate(members):
            member.camera = member.camera.see(glance.thumbnails[row : row + 1])
        if not self.shares_passes:
            return [self._alone(member, inputs[row : row + 1]) for row, member in enumerate(members)]
        lanes = []
        for row, member in enumerate(members):
            assert member.deployment is not None
            lanes += member.deployment.by_row(images[row : row + 1])
        with own_modes(network.device), torch.no_grad():
            network.meet(inputs)
            if network.corrects_by_row(inputs) or (
                network.separable(inputs) and all(map(lanes[0].same, lanes))
            ):
                result = answer(network, inputs, lanes)
                results = [rows_of(result, torch.tensor([row])) for row in range(len(lanes))]
            else:
                results = [answer(network, inputs[row : row + 1], [lane]) for row, lane in enumerate(lanes)]
        return [Answer(result, lane.adapted) for result, lane in zip(results, lanes, strict=True)]

    def _alone(self, member: Member, inputs: Inputs) -> Answer:
        engine = self._answerer._engine
        with self._answerer._transaction(keep=False):
            engine.state.restore(member.snapshot)
            output, report = engine.step(inputs, learn=False)
        assert report.probabilities is not None
        logits = report.probabilities.log()
        return Answer(Pass(output, logits, logits, self._network.norms.stored), report.adapted[0])

    def _copy(self, network: Network) -> Adapter:
        engine = self._fresh._engine
        shared = [self._fresh._watch, engine.monitor.reference, *tensors_in(engine.state.initial)]
        return copy.deepcopy(self._fresh, {id(each): each for each in shared} | {id(engine.network): network})


def joined(passes: Sequence[Pass]) -> Pass:
    """The inverse of `parts.deployment.rows_of`, for passes of one image each."""
    parts = [(each.output, each.logits, each.features) for each in passes]
    return Pass(*join_rows(parts, [range(len(passes))]), passes[0].moments)  # type: ignore[call-arg]


def _shed(bank: Bank) -> Bank:
    playing = []
    for domain in bank.playing:
        most = IDLE_BYTES // len(bank.playing) // max(1, held.size(held.kept(domain.sample, 1)))
        playing.append(replace(domain, sample=held.kept(domain.sample, most), unused=min(domain.unused, most)))
    return replace(bank, playing=tuple(playing))
