"""Predictors: one forward pass of the frozen model, with a fixed correction for each row."""

from typing import Any

import numpy as np

Floats = np.ndarray[Any, np.dtype[np.float32]]
IMAGES = "images"
"""The name of a graph's first input."""
RUNTIMES = {
    "torch": "PyTorch, on any device",
    "openvino": "a graph compiled by OpenVINO, on a CPU",
    "onnxruntime": "a graph compiled by ONNX Runtime, on a CPU",
}
