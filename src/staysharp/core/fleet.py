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
from staysharp.domains.budget import RATE
from staysharp.domains.updates import IDLE_BYTES, samples_wanted
from staysharp.model.network import Inputs, Network, Pass
from staysharp.model.norms import Moments
from staysharp.model.outputs import tensors_in
from staysharp.monitor.health import Health
from staysharp.parts.batches import glance_at
from staysharp.parts.deployment import Lane, answer, rows_of


class Answer(NamedTuple):
    """To one image."""

    result: Pass
    adapted: bool
    confidences: Tensor
    """As `last_step.probabilities` gives them."""


class Member:
    """A stream's adapter, and what other threads may read of it without waiting while it learns."""

    def __init__(self, adapter: Adapter, learning: threading.Lock) -> None:
        self._adapter, self._learning = adapter, learning
        self._publish()
        self.camera = self._monitor.logbook.camera
        """Has seen every frame that was answered, whereas the adapter may be shown only some."""

    def observe(self, images: Tensor, passes: Sequence[Pass | None]) -> bool:
        """Learn from answered frames, given what `Fleet.kept` left of each. Return whether its weights moved."""
        engine, known = self._adapter._engine, [each for each in passes if each is not None]
        with self._changing():
            before = engine.student.weights
            report = engine.step(Inputs(images), learn=True, answered=_joined(known) if known else None)[1]
            return report.updated or not before.equal(engine.student.weights)

    def learn(self, images: Tensor, labels: Sequence[int]) -> None:
        with self._changing():
            self._adapter.learn(images, labels)

    def shed(self) -> None:
        """Drop the images that it holds for its next review or update, which then comes later."""
        with self._adapter._transaction(keep=True):
            banks = {key: _emptied(value) for key, value in self.snapshot.items() if isinstance(value, Bank)}
            self._adapter._engine.state.restore(self.snapshot | banks)
            self._publish()

    def health(self) -> Health:
        monitor = copy.copy(self._monitor)
        monitor.logbook = replace(monitor.logbook, camera=self.camera)
        return monitor.health(judges=self.deployment is not None)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._adapter.save(path)

    def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """As `Adapter.load`. It does not wait for another member's learning."""
        state = self._adapter._engine.state
        common = state.initial
        metadata = self._adapter.load(path)
        state.initial |= {key: value for key, value in common.items() if _equal(value, state.initial[key])}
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
        self.held_bytes = engine.recipe.readout.waiting_bytes()
        """Of the images that `shed` drops."""
        playing = (each for bank in self.snapshot.values() if isinstance(bank, Bank) for each in bank.playing)
        self.gathers = any(samples_wanted(each, RATE, IDLE_BYTES + 1) for each in playing)
        """Whether a review or update is near. Otherwise it holds images only in case of a shift."""


class Fleet:
    """Its members take turns at one network for learning. One thread at a time may `predict` beside them.

    Their network is PyTorch's whatever the runtime, since calls of a compiled graph wait for each other.
    A method that needs a pass of its own for each stream answers with a copy of the member's latest state.
    """

    def __init__(self, fresh: Adapter) -> None:
        engine = fresh._engine
        self._fresh, self._learning = fresh, threading.Lock()
        self._network = engine.network.training(engine.recipe.trains)
        self._learners_network = engine.network.training(engine.recipe.trains, "torch")
        deployment = engine.deployment()
        self._shares_passes = deployment is not None and deployment.complete
        self._answerer = self._copy(self._network)

    def new_member(self) -> Member:
        return Member(self._copy(self._learners_network), self._learning)

    def predict(self, members: Sequence[Member], images: Tensor) -> list[Answer]:
        """Answer each image as its member would."""
        inputs, glance = Inputs(images), glance_at(images)
        if self._shares_passes:
            lanes = []
            for row, member in enumerate(members):
                assert member.deployment is not None
                lanes += member.deployment.by_row(images[row : row + 1], glance[[row]])
            answers = self._together(lanes, inputs)
        else:
            answers = [self._alone(member, inputs[row : row + 1]) for row, member in enumerate(members)]
        for row, member in enumerate(members):
            member.camera = member.camera.see(glance.thumbnails[row : row + 1])
        return answers

    def kept(self, given: Answer) -> Pass | None:
        """What `Member.observe` needs of an answer. One place with their mean probabilities stands for all."""
        if not self._shares_passes:
            return None
        task, result, logits = self._network.task, given.result, given.result.logits
        if not task.whole_images:
            mean = task.summary(result.probabilities).clamp(min=1e-30)
            logits = mean.log().view(*mean.shape, *[1] * (logits.ndim - 2))
        return _bare(logits, result.features, result.moments)

    def _together(self, lanes: Sequence[Lane], inputs: Inputs) -> list[Answer]:
        network = self._network
        with own_modes(network.device), torch.no_grad():
            network.meet(inputs)
            if network.corrects_by_row(inputs) or (
                network.separable(inputs) and all(map(lanes[0].same, lanes))
            ):
                result = answer(network, inputs, lanes)
                results = [rows_of(result, torch.tensor([row])) for row in range(len(lanes))]
            else:
                results = [answer(network, inputs[row : row + 1], [lane]) for row, lane in enumerate(lanes)]
        return [
            Answer(result, lane.adapted, network.task.confidences(result.probabilities))
            for result, lane in zip(results, lanes, strict=True)
        ]

    def _alone(self, member: Member, inputs: Inputs) -> Answer:
        engine = self._answerer._engine
        with self._answerer._transaction(keep=False):
            engine.state.restore(member.snapshot)
            output, report = engine.step(inputs, learn=False)
        assert report.probabilities is not None
        logits = report.probabilities.log()
        return Answer(
            Pass(output, logits, logits, self._network.norms.stored), report.adapted[0], report.probabilities
        )

    def _copy(self, network: Network) -> Adapter:
        engine = self._fresh._engine
        shared = [self._fresh._watch, engine.monitor.reference, *tensors_in(engine.state.initial)]
        return copy.deepcopy(self._fresh, {id(each): each for each in shared} | {id(engine.network): network})


def _joined(passes: Sequence[Pass]) -> Pass:
    logits, features = torch.cat([p.logits for p in passes]), torch.cat([p.features for p in passes])
    return _bare(logits, features, passes[0].moments)


def _bare(logits: Tensor, features: Tensor, moments: Moments) -> Pass:
    """Its output is a stand-in with a score for each place, which every task can write back."""
    return Pass(logits[:, 0], logits, features, moments)


def _equal(one: object, other: object) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.equal(other)


def _emptied(bank: Bank) -> Bank:
    return replace(bank, playing=tuple(replace(domain, sample=(), unused=0) for domain in bank.playing))
