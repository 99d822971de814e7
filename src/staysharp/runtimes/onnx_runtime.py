"""A graph in ONNX Runtime. This module needs NumPy alone."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from staysharp.errors import import_extra
from staysharp.runtimes import IMAGES, Floats


def load() -> ModuleType:
    """Import ONNX Runtime so that it makes no uploader and no device identifier."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = import_extra("onnxruntime", "onnxruntime")
    onnxruntime.disable_telemetry_events()  # all that can be done if the caller has started it already
    return onnxruntime


class Session:
    """Runs in float32, and may be called from several threads. With 0 `threads` it takes one for each core.

    A graph that runs `rarely` gives its working memory back after each call.
    """

    def __init__(self, graph: bytes | Path, threads: int = 0, *, rarely: bool = False) -> None:
        onnxruntime = load()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4  # errors are raised anyway
        options.enable_cpu_mem_arena = options.enable_mem_pattern = not rarely
        options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores between calls
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._names = [port.name for port in self._session.get_inputs() if port.name != IMAGES]

    def __call__(self, images: Floats, values: Mapping[str, Floats]) -> list[Floats]:
        return self._session.run(None, {name: values[name] for name in self._names} | {IMAGES: images})
