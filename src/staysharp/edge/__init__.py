"""Runs a folder that `staysharp export` wrote, with NumPy and ONNX Runtime alone. See `docs/edge.md`."""

from staysharp.edge.adapter import Adapter, load

__all__ = ["Adapter", "load"]
