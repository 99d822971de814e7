"""Many streams on one model: their frames share a forward pass, and each learns from its own afterwards."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from staysharp.core.adapter import Adapter, own_modes
from staysharp.model.network import Inputs, Pass
from staysharp.model.outputs import join_rows, tensors_in
from staysharp.monitor.health import Health
from staysharp.parts.deployment import Lane, answer


class Member:
    """A stream's adapter, and what other threads may read of it without waiting while it learns."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.publish()

    def publish(self) -> None:
        """Call it after each use of the adapter."""
        with self.adapter._lock:
            engine = self.adapter._engine
            self.deployment, self._monitor = engine.deployment(), copy.copy(engine.monitor)
            self.waiting_bytes = engine.recipe.readout.waiting_bytes()
            """Of the images that it holds for its next review or update."""

    def observe(self, images: Tensor, answered: Pass) -> None:
        """Learn from consecutive frames that `Fleet.predict` has answered. See `joined`."""
        with self.adapter._transaction(keep=True):
            self.adapter._engine.step(Inputs(images), learn=True, answered=answered)
        self.publish()

    def health(self) -> Health:
        return self._monitor.health(judges=self.deployment is not None)


class Fleet:
    """Its members take turns at one network for learning. One thread at a time may `predict` beside them."""

    def __init__(self, fresh: Adapter) -> None:
        self._fresh = fresh
        network = fresh._engine.network
        self._network = network.training(fresh._engine.recipe.trains)
        deployment = fresh._engine.deployment()
        self.shares_passes = deployment is not None and deployment.complete
        """If not, the method needs a pass of its own for each stream: call the member's adapter."""

    def new_member(self) -> Member:
        engine = self._fresh._engine
        shared = [engine.network, self._fresh._watch, *tensors_in(engine.state.initial)]
        with self._fresh._lock:
            adapter = copy.deepcopy(self._fresh, {id(each): each for each in shared})
        adapter._lock = self._fresh._lock
        return Member(adapter)

    def predict(self, members: Sequence[Member], images: Tensor) -> tuple[Pass, list[bool]]:
        """Answer each image as its member would, and say which were adapted."""
        network, inputs, rows = self._network, Inputs(images), list[Lane]()
        for row, member in enumerate(members):
            assert member.deployment is not None
            rows += member.deployment.by_row(images[row : row + 1])
        with own_modes(network.device), torch.no_grad():
            network.meet(inputs)
            if network.corrects_by_row(inputs) or all(map(rows[0].same, rows)):
                result = answer(network, inputs, rows)
            else:
                result = joined(
                    [answer(network, inputs[row : row + 1], [lane]) for row, lane in enumerate(rows)]
                )
        return result, [lane.adapted for lane in rows]


def joined(passes: Sequence[Pass]) -> Pass:
    """The inverse of `parts.deployment.rows_of`, for passes of one image each."""
    parts = [(each.output, each.logits, each.features) for each in passes]
    return Pass(*join_rows(parts, [range(len(passes))]), passes[0].moments)  # type: ignore[call-arg]
