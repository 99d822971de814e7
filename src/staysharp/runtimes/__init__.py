"""Predictors: one forward pass of the frozen model, with a fixed correction for each row."""

RUNTIMES = {
    "torch": "PyTorch, on any device",
    "openvino": "a graph compiled by OpenVINO, on a CPU",
    "onnxruntime": "a graph compiled by ONNX Runtime, on a CPU",
}
