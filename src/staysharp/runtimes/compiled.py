"""The predictor on a compiled graph, which all adapters of a model share."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from staysharp.errors import InputError, ModelError, OptionError, StaysharpError, import_extra
from staysharp.model.corrections import Corrections
from staysharp.model.inputs import Inputs
from staysharp.model.outputs import map_tensors, tensors_in
from staysharp.model.probe import alike, features_at, noise_like
from staysharp.model.sharing import shared
from staysharp.runtimes import IMAGES, Floats, onnx_runtime, open_vino
from staysharp.runtimes.graph import Program, Values, scale_and_shift
from staysharp.runtimes.layout import Layout

MOST_GRAPHS = 8
"""For one adapter. Each takes seconds to make, and holds a copy of the weights."""
PIECE, MOST_ROWS = 4 * 3 * 224 * 224, 16
"""A batch runs in pieces of about this many numbers, which stay in the cache, and its last images one by one."""
TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 5e-2
"""How far an output may lie from PyTorch's, as a share of its largest value, in float32 and in bfloat16."""

Session = Callable[[Floats, Mapping[str, Floats]], list[Floats]]
Predict = Callable[[Inputs, Sequence[Tensor], Sequence[int]], tuple[Any, Tensor]]
"""The output and the features of a batch in which each row gets `corrections[route]`."""
_COMPILING = threading.Lock()


@dataclass(frozen=True)
class Subject:
    """What is to be compiled."""

    model: nn.Module
    fingerprint: str
    head: str | None
    source: Tensor
    """The frozen model's correction."""
    corrections: Corrections | None
    separable: bool
    by_row: bool
    exact: Predict
    """PyTorch's answer in float32."""


@dataclass(frozen=True)
class Graph:
    session: Session
    layout: Layout
    rows: int
    """It takes this many images, or one."""
    by_row: bool
    """Whether those may differ in their scales and shifts."""


class Predictor:
    """Compiles a graph for each input size and set of further arguments, or finds the one that another has made."""

    def __init__(self, runtime: str, bfloat16: bool) -> None:
        self._runtime, self.bfloat16 = runtime, bfloat16 and runtime == "openvino"
        (open_vino if runtime == "openvino" else onnx_runtime).load()
        import_extra("onnx", runtime)  # PyTorch's exporter needs it
        self._calls: dict[Hashable, _Call] = {}

    def for_inputs(self, inputs: Inputs, subject: Callable[[], Subject]) -> Predict:
        for value in (*inputs.args, *inputs.kwargs.values()):
            if not isinstance(value, bool | int | float | str | None):
                raise OptionError(
                    f"With runtime={self._runtime!r} the model's further arguments can be numbers, text or None, "
                    f"but not a {type(value).__name__}. Leave it out, or use runtime='torch'."
                )
        key = inputs.images.shape[1:], inputs.keyword, repr((inputs.args, inputs.kwargs))
        if key not in self._calls:
            if len(self._calls) >= MOST_GRAPHS:
                raise InputError(
                    f"runtime={self._runtime!r} compiles the model for each image size and set of further "
                    f"arguments, and has done so {MOST_GRAPHS} times. Resize the images, or use runtime='torch'."
                )
            self._calls[key] = self._prepared(subject(), inputs)
        return self._calls[key]

    def _prepared(self, subject: Subject, inputs: Inputs) -> _Call:
        probe = replace(inputs, images=noise_like(inputs.images, 2))
        try:
            if not subject.separable:
                raise ModelError("its output for a batch is not that for each image alone, row by row")
            layout, by_row = _layout(subject, probe)
            at_point = None if subject.corrections is None else scale_and_shift
            program = Program(subject.model, probe, subject.head, at_point)
            template, operations = program.watched(probe.images, _values(layout, [subject.source]))
            threads = torch.get_num_threads()
            home = shared((subject.fingerprint, operations, self._runtime, self.bfloat16, threads))
            call = _Call(subject, map_tensors(lambda _: torch.empty(0), template), home)
            with _COMPILING:
                call.graph = home.made("graph", lambda: self._compiled(call, program, layout, by_row, probe))
        except torch.OutOfMemoryError, MemoryError:
            raise
        except Exception as error:  # exporters and runtimes raise classes of their own
            if isinstance(error, StaysharpError) and not isinstance(error, ModelError):
                raise
            cause = " ".join(str(error).split())[:500].rstrip(".")
            raise ModelError(
                f"{type(subject.model).__name__} cannot run on {self._runtime!r}: {cause}. Use runtime='torch'."
            ) from error
        return call

    def _compiled(self, call: _Call, program: Program, layout: Layout, by_row: bool, probe: Inputs) -> Graph:
        """A graph that gives PyTorch's answers, at both of its batch sizes and with other corrections."""
        rows = min(MOST_ROWS, max(1, PIECE // probe.images[0].numel()))
        trial = replace(probe, images=noise_like(probe.images, rows + 1))
        corrections = _perturbed(call.subject)
        routes = [row % 2 * by_row for row in range(len(trial))]
        expected = tensors_in(call.subject.exact(trial, corrections, routes))

        def checked(graph: bytes, rows: int, bfloat16: bool) -> Graph:
            made = call.graph = Graph(self._session(graph, rows, bfloat16), layout, rows, by_row)
            actual = tensors_in(call(trial, corrections, routes))
            if not alike(expected, actual, ROUNDED_TOLERANCE if bfloat16 else TOLERANCE):
                if not bfloat16 or not alike(expected, actual, 1.0):
                    raise ModelError(
                        "its compiled output differs from PyTorch's, as when an operation is converted wrongly or "
                        "the code depends on the batch's size"
                    )
                checked(graph, rows, False)  # rounding is to blame only if float32 is right
            return made

        def traced(images: int, free: Sequence[str]) -> bytes:
            values = _values(layout, corrections[: images if by_row else 1])
            return program.graph(probe.images[:images], values, free)

        graph = traced(2, [IMAGES, *(layout.at_points if by_row else ())])
        try:
            return checked(graph, rows, self.bfloat16)
        except Exception:  # a trace holds `len(x)` fixed
            return checked(traced(1, ()), 1, self.bfloat16)

    def _session(self, graph: bytes, rows: int, bfloat16: bool) -> Session:
        if self._runtime == "openvino":
            return open_vino.Session(graph, torch.get_num_threads(), sorted({1, rows}), bfloat16)
        return onnx_runtime.Session(graph, torch.get_num_threads())


class _Call:
    """A graph with one network's output structure."""

    graph: Graph

    def __init__(self, subject: Subject, template: Any, home: object) -> None:
        self.subject, self._template = subject, template
        self._home = home  # a graph is shared for as long as this is held
        self._head = None if subject.head is None else subject.model.get_submodule(subject.head)
        self._latest: tuple[Tensor | None, Mapping[str, Floats]] = None, {}

    def __call__(
        self, inputs: Inputs, corrections: Sequence[Tensor], routes: Sequence[int]
    ) -> tuple[Any, Tensor]:
        graph, pieces, at = self.graph, [], 0
        images = inputs.images.detach().float().numpy()
        while at < len(images):
            piece = [corrections[route] for route in routes[at : at + graph.rows]]
            if len(piece) < graph.rows or not self._go_together(piece):
                piece = piece[:1]
            pieces.append(graph.session(images[at : at + len(piece)], self._values(piece)))
            at += len(piece)
        arrays = iter(pieces[0] if len(pieces) == 1 else map(np.concatenate, zip(*pieces, strict=True)))
        output, taken = map_tensors(lambda _: torch.from_numpy(next(arrays)), self._template)
        return output, features_at(self._head, taken)

    def _go_together(self, piece: Sequence[Tensor]) -> bool:
        others = [vector for vector in piece if vector is not piece[0]]
        if not others or self.subject.corrections is None:
            return True
        first, *owns = (self.subject.corrections.split(vector)[2] for vector in (piece[0], *others))
        return self.graph.by_row and all(map(first.equal, owns))

    def _values(self, piece: Sequence[Tensor]) -> Mapping[str, Floats]:
        """Corrections are never changed in place, so identity tells that one is the latest."""
        if any(vector is not piece[0] for vector in piece):
            return self.graph.layout.values(np.stack([vector.numpy() for vector in piece]))
        latest = self._latest
        if latest[0] is not piece[0]:
            latest = self._latest = piece[0], self.graph.layout.values(piece[0].numpy()[None])
        return latest[1]


def _layout(subject: Subject, probe: Inputs) -> tuple[Layout, bool]:
    """The layout for the points that the model reaches, and whether each of them has a row for each image."""
    corrections = subject.corrections
    if corrections is None:
        return Layout(), False
    channels, lengths = sum(corrections.widths), set()
    spans = (slice(*ends) for ends in pairwise(accumulate(corrections.own.sizes, initial=2 * channels)))
    own = zip(spans, map(tuple, corrections.own.shapes), strict=True)
    layout = Layout(own={f"own{index}": place for index, place in enumerate(own)})

    def note(_values: Values, index: int, x: Tensor, axis: int) -> Tensor:
        at, shape = corrections.spans[index], [1] * max(1, x.ndim - 1)
        shape[min(axis, 0)] = x.shape[axis]
        layout.at_points[f"scale{index}"] = at, tuple(shape)
        layout.at_points[f"shift{index}"] = slice(channels + at.start, channels + at.stop), tuple(shape)
        lengths.add(len(x))
        return x

    Program(subject.model, probe, None, note)(probe.images, _values(layout, [subject.source]))
    return layout, subject.by_row and lengths == {len(probe)}


def _values(layout: Layout, corrections: Sequence[Tensor]) -> Values:
    arrays = layout.values(torch.stack(list(corrections)).numpy())
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _perturbed(subject: Subject) -> list[Tensor]:
    """Two corrections near the frozen model's, with the same own weights."""
    if subject.corrections is None:
        return [subject.source] * 2
    noise = torch.randn(2, len(subject.source), generator=torch.Generator().manual_seed(0))
    subject.corrections.split(noise)[2][1] = subject.corrections.split(noise)[2][0]
    return list(subject.source + noise * (0.03 * subject.source.abs() + 0.001))
