"""The two graphs of an exported folder, which share one file of weights."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from staysharp.domains.alignment import Statistics, aligned, chained
from staysharp.errors import import_extra
from staysharp.model.inputs import Inputs
from staysharp.model.network import Network
from staysharp.model.probe import features_at
from staysharp.runtimes.graph import Program, Values

LEAST_SHARED = 1024
"""Bytes. Smaller constants, such as shapes, stay in their graph."""
ALIGNMENT = 64


class Predicting(Program):
    """From images and a `correction` of scales and shifts, to logits and features."""

    def __init__(self, network: Network, call: Inputs) -> None:
        self._network, own = network, network.corrections.own
        head = next((path for path, m in network.working.named_modules() if m is network.anatomy.head), None)
        super().__init__(network.model, call, head, self._at)
        pieces = zip(own.source.split(own.sizes) if own.sizes else (), own.shapes, strict=True)
        self._own = {f"own{index}": piece.view(shape).clone() for index, (piece, shape) in enumerate(pieces)}

    def __call__(self, images: Tensor, values: Values) -> Any:
        output, taken = super().__call__(images, {**values, **self._own})
        logits = self._network.task.logits(output).clamp(min=-1e4)  # a class may be masked with −∞
        return logits, features_at(self._network.anatomy.head, taken)

    def _at(self, values: Values, index: int, x: Tensor, axis: int) -> Tensor:
        corrections = self._network.corrections
        at, channels = corrections.spans[index], sum(corrections.widths)
        scale, shift = (values["correction"][at.start + k : at.stop + k] for k in (0, channels))
        return _affine(x, axis, scale, shift)


class Measuring(Predicting):
    """Aligns each point to the `target` on the batch's own statistics. Returns logits, means and variances."""

    def __init__(self, network: Network, call: Inputs, strengths: Sequence[float]) -> None:
        super().__init__(network, call)
        corrections, self._strengths = network.corrections, strengths
        self._source = corrections.by_point(*corrections.split(corrections.source)[:2])
        self.seen: dict[int, Statistics] = {}
        """By point, of the latest call."""

    def __call__(self, images: Tensor, values: Values) -> Any:
        logits = super().__call__(images, values)[0]
        target, spans = Statistics(*values["target"]), self._network.corrections.spans
        parts = [self.seen.get(index) or target.part(span) for index, span in enumerate(spans)]
        return logits, *map(torch.cat, zip(*parts, strict=True))

    def _at(self, values: Values, index: int, x: Tensor, axis: int) -> Tensor:
        mean = _mean(x, axis)
        own = self.seen[index] = Statistics(mean, _mean((x - _along(mean, x, axis)).square(), axis))
        target = Statistics(*values["target"][:, self._network.corrections.spans[index]])
        return _affine(x, axis, *chained(aligned(own, target, self._strengths[index]), self._source[index]))


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """The length is spelled out, since adaptive pooling is converted only where shapes can be inferred."""
    return values.view(len(values), *[1] * (x.ndim - 2)) if axis == 1 else values


def _affine(x: Tensor, axis: int, scale: Tensor, shift: Tensor) -> Tensor:
    return x * _along(scale, x, axis) + _along(shift, x, axis)


def _mean(x: Tensor, axis: int) -> Tensor:
    """By channel. ONNX Runtime is quick only over neighbouring axes."""
    if axis == 1:
        return (x.flatten(2).mean(2) if x.ndim > 2 else x).mean(0)
    return x.flatten(0, -2).mean(0)


def save(graphs: Mapping[Path, bytes], weights: Path) -> None:
    """Write the graphs, and beside them each large constant once, as ONNX's external data."""
    onnx, offsets = import_extra("onnx", "onnxruntime"), {}
    with weights.open("wb") as file:
        for path, graph in graphs.items():
            model = onnx.load_from_string(graph)
            constants = (node.attribute[0].t for node in model.graph.node if node.op_type == "Constant")
            for tensor in (*model.graph.initializer, *constants):
                if len(data := tensor.raw_data) < LEAST_SHARED:
                    continue
                if (key := hashlib.sha256(data).digest()) not in offsets:
                    offsets[key] = file.tell()
                    file.write(data + bytes(-len(data) % ALIGNMENT))
                onnx.external_data_helper.set_external_data(tensor, weights.name, offsets[key], len(data))
                tensor.ClearField("raw_data")
            path.write_bytes(model.SerializeToString())
