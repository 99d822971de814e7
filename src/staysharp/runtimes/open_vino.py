"""A graph in OpenVINO. This module needs NumPy alone."""

import importlib
import sys
import threading
from collections.abc import Mapping, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from staysharp.errors import import_extra
from staysharp.runtimes import IMAGES, Floats

_CONVERTER = "openvino.tools.ovc"


def load() -> ModuleType:
    """Import OpenVINO without its converter, whose import writes a client identifier and sends a usage event."""
    if "openvino" in sys.modules:
        return import_extra("openvino", "openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        openvino = import_extra("openvino", "openvino")
    finally:
        sys.modules.pop(_CONVERTER, None)
    vars(openvino).setdefault("__getattr__", _on_request)
    return openvino


def _on_request(name: str) -> Any:
    """Keep `openvino.convert_model` working for a caller who asks for it."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


class Session:
    """Calls from several threads take turns.

    The graph is compiled for each of a few batch `sizes`, since OpenVINO fuses a scale, a shift and what follows
    them into one kernel only where every shape is fixed. With `bfloat16`, all that follows the graph's last output,
    which is the head's input, stays in float32.
    """

    def __init__(self, graph: bytes, threads: int, sizes: Sequence[int], bfloat16: bool) -> None:
        openvino = load()
        core = openvino.Core()
        model = core.read_model(graph)
        settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
        self._requests = {}
        for size in sizes:
            fixed = _with_rows(model, size)
            parts = zip(_cut(fixed), ("bf16", "f32"), strict=True) if bfloat16 else [(fixed, "f32")]
            self._requests[size] = _Request(
                [
                    core.compile_model(part, "CPU", settings | {"INFERENCE_PRECISION_HINT": precision})
                    for part, precision in parts
                ]
            )
        self._lock = threading.Lock()

    def __call__(self, images: Floats, values: Mapping[str, Floats]) -> list[Floats]:
        """`values` are read again only if they are another mapping than last time."""
        with self._lock:
            return self._requests[len(images)](images, values)


class _Request:
    """Compiled models that each read the outputs of the one before, and the memory of their inputs."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._chain = [model.create_infer_request() for model in models]
        for earlier, later in pairwise(self._chain):
            later.set_input_tensors(dict(enumerate(earlier.output_tensors)))
        self._inputs = {port.any_name: self._chain[0].get_tensor(port).data for port in models[0].inputs}
        self._images = self._inputs.pop(IMAGES)
        self._values: Mapping[str, Floats] | None = None

    def __call__(self, images: Floats, values: Mapping[str, Floats]) -> list[Floats]:
        if values is not self._values:
            self._values = None
            for name, memory in self._inputs.items():
                memory[...] = values[name]
            self._values = values
        np.copyto(self._images, images)
        for request in self._chain[:-1]:
            request.infer(share_outputs=True)
        return list(self._chain[-1].infer().values())


def _with_rows(model: Any, size: int) -> Any:
    fixed, passes = model.clone(), importlib.import_module("openvino.passes")
    shapes = {port.any_name: port.partial_shape for port in fixed.inputs if port.partial_shape.is_dynamic}
    fixed.reshape(
        {name: [size, *(d.get_length() for d in list(shape)[1:])] for name, shape in shapes.items()}
    )
    folding = passes.Manager()
    folding.register_pass(passes.ConstantFolding())
    folding.run_passes(fixed)
    return fixed


def _cut(model: Any) -> tuple[Any, Any]:
    """The model in two parts, of which the second has all that depends on its last output."""
    openvino, results = load(), model.get_results()
    start, late = results[-1].input_value(0), {node.get_name(): node for node in results}
    for node in model.get_ordered_ops():
        if any(source == start or source.get_node().get_name() in late for source in node.input_values()):
            late[node.get_name()] = node
    crossing: dict[Any, Any] = {}
    for port in [port for node in late.values() for port in node.inputs()]:
        source = port.get_source_output()
        if source.get_node().get_name() not in late and source.get_node().get_type_name() != "Constant":
            stand_in = openvino.op.Parameter(source.get_element_type(), source.get_partial_shape())
            port.replace_source_output(crossing.setdefault(source, stand_in).output(0))
    return (
        openvino.Model(list(crossing), model.get_parameters()),
        openvino.Model(results, list(crossing.values())),
    )
