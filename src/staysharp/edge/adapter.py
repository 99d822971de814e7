"""One step without PyTorch: screen, route each image, review, predict, update."""

import os
import threading
from copy import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from staysharp.domains import BLOCK, judge
from staysharp.domains.bank import DOMAINS, LANES, Bank
from staysharp.domains.glance import Glance
from staysharp.edge import batches
from staysharp.edge.folder import Description
from staysharp.edge.graphs import Graphs
from staysharp.edge.learner import Learner
from staysharp.errors import MissingExtraError
from staysharp.monitor.health import Health
from staysharp.monitor.logbook import Logbook
from staysharp.parts.base import require_number
from staysharp.parts.screen import Screen
from staysharp.runtimes import Floats


def load(folder: str | os.PathLike[str], *, threads: int = 0, seed: int = 0) -> Adapter:
    """An adapter for the model in an exported folder. With 0 `threads` it takes one for each core.

    Raises:
        StateError: The folder is no export, is damaged, or has a newer format.
    """
    require_number("threads", threads, whole=True)
    require_number("seed", seed, whole=True)
    path = Path(folder)
    try:
        return Adapter(Graphs(path, Description.load(path), threads), seed)
    except MissingExtraError as error:
        raise MissingExtraError(
            f"ONNX Runtime is not installed. Run: pip install -r {path / 'requirements.txt'}"
        ) from error


@dataclass
class _State:
    learner: Learner
    screen: Screen = field(default_factory=Screen)
    bank: Bank = field(default_factory=Bank)
    logbook: Logbook = field(default_factory=Logbook)


class Adapter:
    """Call it on each batch of one stream, in order. Calls from several threads take turns."""

    _state: _State

    def __init__(self, graphs: Graphs, seed: int = 0) -> None:
        self._graphs, self._model, self._seed, self._lock = graphs, graphs.model, seed, threading.Lock()
        self.class_names, self.preprocessing = self._model.class_names, self._model.preprocessing
        self.reset()

    def __call__(self, images: np.ndarray) -> Floats:
        """The logits of uint8 or normalized images, which it also adapts to. A broken image gets NaN.

        A call that fails leaves the adapter as it was.
        """
        images = batches.checked(images, self.preprocessing)
        logits = np.empty((len(images), self._model.classes), np.float32)
        with self._lock, np.errstate(all="ignore"):  # a frame may hold anything
            state = _State(**{name: copy(part) for name, part in vars(self._state).items()})
            for at in range(0, len(images), BLOCK):
                block = batches.normalized(images[at : at + BLOCK], self.preprocessing)
                logits[at : at + BLOCK] = self._step(state, block)
            self._state = state
        return logits

    def frozen(self, images: np.ndarray) -> Floats:
        """The logits of the model as it was exported. Nothing is learned."""
        images = batches.normalized(batches.checked(images, self.preprocessing), self.preprocessing)
        return self._graphs.predict(images)[0] if len(images) else self(images)

    @property
    def adapted(self) -> bool:
        """Whether anything but the frozen model answers now."""
        return any(domain.adapted for domain in self._state.bank.playing)

    def health(self) -> Health:
        return self._state.logbook.health(self._model.reference, judges=True, fallen_back=False)

    def reset(self) -> None:
        """Forget the stream."""
        with self._lock:
            self._state = _State(Learner(self._graphs, self._seed))

    def _step(self, state: _State, images: np.ndarray) -> Floats:
        reference, glance = self._model.reference, Glance.of(images)
        levels = self.preprocessing["mean"], self.preprocessing["std"]
        sound, fresh, samples = map(np.array, state.screen(images, glance, levels))
        if samples.any():
            state.bank = state.bank.see(glance.signatures[samples], DOMAINS, LANES)[0]
        mixture, domains = state.bank.mixture, list(state.bank.playing)
        routes = np.array(mixture.route(glance.signatures) if mixture else [0] * len(images))
        book = replace(state.logbook, camera=state.logbook.camera.see(glance.thumbnails))
        logits = np.full((len(images), self._model.classes), np.nan, np.float32)
        features = np.zeros((len(images), len(reference.features) if reference else 0), np.float32)
        adapted = np.zeros(len(images), bool)
        for index in np.unique(routes[sound]).tolist():
            rows, domain = sound & (routes == index), domains[index]
            if (rows & samples).any():
                domain, compared = state.learner.reviewed(domain, _rows(images, rows & samples))
                book = book.compared(*compared, reference) if compared else book
            logits[rows], taken = self._graphs.predict(
                _rows(images, rows), domain.deployed(self._model.source)
            )
            if taken.shape[1] == features.shape[1]:
                features[rows] = taken
            adapted[rows] = domain.adapted
            if (rows & samples).any():
                finite = np.isfinite(logits[rows & samples]).all()
                probabilities = judge.softmax(logits[rows & samples])
                domain = state.learner.updated(domain, probabilities) if finite else domains[index]
            domains[index] = domain
        fresh &= np.isfinite(logits).all(1)
        if fresh.any():
            chosen: np.ndarray = np.flatnonzero(samples[fresh])
            book = book.answered(logits[fresh], features[fresh], adapted[fresh], chosen, reference)
        if (samples := samples & fresh).any():
            book = book.glanced(glance.signatures[samples], logits[samples])
        state.bank, state.logbook = replace(state.bank, playing=tuple(domains)), book
        return logits


def _rows(images: Floats, chosen: np.ndarray) -> Floats:
    return images if chosen.all() else images[chosen]
