"""A model as an ONNX graph, with further inputs for what happens at the points of a correction."""

import hashlib
import io
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from staysharp.errors import ModelError
from staysharp.model.clone import clone
from staysharp.model.corrections import Corrections
from staysharp.model.inputs import Inputs
from staysharp.model.norms import BatchNorms
from staysharp.model.outputs import logits_of, map_tensors, tensors_in
from staysharp.runtimes import IMAGES

Values = Mapping[str, Tensor]
"""A graph's inputs beside the images, by name."""
AtPoint = Callable[[Values, int, Tensor, int], Tensor]
"""From those, a point's number, its input and the axis of its channels, to its output."""
OPSET = 18
_EXPORTING = threading.Lock()  # the exporter keeps its settings in globals
_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"} | {
    f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains", "dlpack")
}


def scale_and_shift(values: Values, index: int, x: Tensor, _axis: int) -> Tensor:
    return x * values[f"scale{index}"] + values[f"shift{index}"]


class Program:
    """A private float32 copy of a model, as a function of images and named values.

    Args:
        call: The further arguments of every call, which become constants.
        head: The path of the layer that classifies.
        at_point: What happens at the points. Without it the model is the frozen one. With it, the network's own
            weights in a correction are the values `own0`, `own1` and so on.
    """

    def __init__(self, model: nn.Module, call: Inputs, head: str | None, at_point: AtPoint | None) -> None:
        self._model, self._call, self._at_point = clone(model).float(), call, at_point
        self._values: Values = {}
        self._taken: Tensor | None = None
        self.corrections = None if at_point is None else Corrections(self._model, torch.empty(0))
        if self.corrections is not None and self.corrections.batch_norms:
            norms = BatchNorms(self._model)
            norms.current.instead = lambda index, x: self._point(index, 1, x)
            # Finding that out reads the activations, which a graph cannot.
            norms._only_normalizes = dict.fromkeys(range(len(norms.layers)), False)
        elif self.corrections is not None:
            for index, layer in enumerate(map(self._model.get_submodule, self.corrections.paths)):
                point = partial(self._point, index, -1 if isinstance(layer, nn.Linear) else 1)
                layer.register_forward_hook(lambda _layer, _x, y, point=point: point(y))
        if head is not None:
            layer = self._model.get_submodule(head)
            layer.forward = partial(self._classify, layer.forward)

    def __call__(self, images: Tensor, values: Values) -> tuple[Any, Tensor]:
        """The model's output, and the head's input. The logits stand in if that has no row for each image."""
        self._values, self._taken = values, None
        if self.corrections is not None:
            own = self.corrections.own
            own.put([values[f"own{index}"] for index in range(len(own.sizes))])
        with torch.no_grad():
            output = self._call.given_to(self._model, images.clone())  # a model may change its input
        taken = self._taken
        return output, taken if taken is not None and len(taken) == len(images) else logits_of(output)

    def watched(self, images: Tensor, values: Values) -> tuple[Any, str]:
        """The result of a call, and a hash of its operations and its result, which tells one program from another.

        Raises:
            ModelError: Python reads a value that depends on the inputs, which a graph would hold fixed.
        """
        with _Watching([images, *values.values()]) as watching:
            result = self(images, values)
        for tensor in tensors_in(result):
            watching.digest.update(tensor.numpy().tobytes())
        return result, watching.digest.hexdigest()

    def graph(self, images: Tensor, values: Values, by_row: Collection[str]) -> bytes:
        """Trace a call. The graph returns the result's tensors in order, and takes only the values that it uses.

        Args:
            by_row: The inputs whose first dimension is free. A value may have one row, or one for each image.
        """

        def flat(images: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            # The exporter has just switched its log on, and would print the whole graph on a failure.
            torch._C._jit_set_onnx_log_enabled(False)
            return tuple(tensors_in(self(images, dict(zip(values, tensors, strict=True)))))

        module, file = nn.Module().eval(), io.BytesIO()
        module.forward = flat
        with _EXPORTING, warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module,
                (images, *values.values()),
                file,  # type: ignore[arg-type]
                input_names=[IMAGES, *values],
                dynamic_axes={name: {0: "batch" if name == IMAGES else "rows"} for name in by_row},
                opset_version=OPSET,
                dynamo=False,  # tracing is several times quicker, and callers wait for it
            )
        return file.getvalue()

    def _point(self, index: int, axis: int, x: Tensor) -> Tensor:
        assert self._at_point is not None
        return self._at_point(self._values, index, x, axis)

    def _classify(self, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        self._taken = input
        return forward(input)


class _Watching(TorchFunctionMode):
    """Hashes each operation, and follows which tensors depend on the given ones."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.digest = hashlib.sha256()
        self._dependent = {tensor.untyped_storage().data_ptr(): tensor for tensor in inputs}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), (args, kwargs)
        self.digest.update(repr((name, map_tensors(lambda tensor: tensor.shape, given))).encode())
        depends = any(t.untyped_storage().data_ptr() in self._dependent for t in tensors_in(given))
        if depends and name in _READS:
            raise ModelError(
                f"its Python code reads a value that depends on the images (with {name}), as a branch on the "
                "data does, and a graph would keep the value of one example"
            )
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(args[0] if name == "__setitem__" else result) if depends else ():
            self._dependent[tensor.untyped_storage().data_ptr()] = tensor  # held, so no address is reused
        return result
