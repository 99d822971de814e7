"""The module that stands where the user's model stood."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from staysharp.core import migrations, storage
from staysharp.core.engine import Engine
from staysharp.core.state import describe, differences, moved
from staysharp.core.step_report import StepReport, merged
from staysharp.errors import InputError, StateError
from staysharp.model.inputs import PIXELS, Inputs, image_keyword
from staysharp.model.outputs import concatenated, marked, tensors_in
from staysharp.model.watch import Watch
from staysharp.model.weights import LOWER_NORMS
from staysharp.monitor.health import Health
from staysharp.parts.batches import by_size, is_list_of_images, shape_advice
from staysharp.tasks import Detection


@contextmanager
def own_modes(device: torch.device) -> Iterator[None]:
    """Undo the caller's `no_grad`, `inference_mode` and `autocast`."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield


class Adapter(nn.Module):
    """Predicts like the model that it wraps, and learns from what it sees. Made by `staysharp.adapt`.

    A call either completes or changes nothing, and calls from several threads take turns.
    """

    def __init__(self, engine: Engine, method: str, watch: Watch) -> None:
        super().__init__()
        self.method = method
        self._engine, self._watch = engine, watch
        self._lock, self._thread = threading.RLock(), threading.local()
        self.eval()

    @property
    def last_step(self) -> StepReport:
        """What happened during this thread's latest call."""
        return vars(self._thread).setdefault("report", StepReport())

    def forward(self, images: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        """Predict a batch of normalized images, then learn from it. Further arguments go to the model."""
        with self._transaction(keep=True):
            output, self._thread.report = self._step(images, args, kwargs, learn=True)
            return output

    def predict(self, images: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        """Predict a batch and change nothing."""
        with self._transaction(keep=False):
            return self._step(images, args, kwargs, learn=False)[0]

    def learn(self, images: Any, labels: Any, /, *args: Any, **kwargs: Any) -> None:
        """Take the class indices of a few normalized images, however long ago they came. See `docs/health.md`.

        They tighten `health`, can make the adapter fall back to the frozen model, and improve `auto`'s answers.
        """
        with self._transaction(keep=True):
            self._engine.teach(Inputs(images, args, kwargs), labels)

    def health(self) -> Health:
        """Estimates and alerts for about the last 1,000 images."""
        with self._lock:
            return self._engine.health()

    def reset(self) -> None:
        """Forget everything, as if newly made."""
        with self._lock:
            self._engine.state.restore(self._engine.state.initial)
            self._thread.report = StepReport()

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, str] | None = None) -> None:
        """Write all state to one file, atomically. `load` gives `metadata` back."""
        with self._lock:
            storage.write(path, self._content() | {"metadata": dict(metadata or {})})

    def load(self, path: str | os.PathLike[str]) -> dict[str, str]:
        """Go on exactly where an adapter that was made the same way stopped.

        Raises:
            StateError: The file is damaged, has a newer format, or is from another model or recipe.
        """
        with self._transaction(keep=True):
            content = storage.read(path)
            self._adopt(content, str(path))
            return content["metadata"]

    def export(self) -> nn.Module:
        """An independent copy of the model in evaluation mode, with the learned weights and recent statistics."""
        with self._transaction(keep=True), torch.no_grad():
            if self._engine.monitor.fallen_back:
                return self._engine.network.export(self._engine.network.weights.source, None)
            model = self._engine.network.export(*self._engine.settled())
            self._engine.recipe.readout.write(self._engine.network, model)
            return model

    @property
    def precision(self) -> str:
        """What the passes compute in on the present device: "float32", "bfloat16", or a double model's "float64"."""
        return self._engine.network.precision

    @property
    def task(self) -> str | None:
        """What the model's outputs mean. It is `None` before the first call, unless it was named."""
        network = self._engine.network
        return network.task.name if network.is_met else network.declared_task

    @property
    def reset_name(self) -> str:
        return self._engine.recipe.reset.name

    def describe(self) -> dict[str, Any]:
        """Every setting of the recipe and its policy, as JSON values."""
        return {
            "method": self.method,
            **describe(self._engine.recipe.settings() | {"screen": self._engine.screen}),
        }

    def parameter_counts(self) -> tuple[int, int]:
        """How many numbers are trained, and how many are held: the model's and all state."""
        with self._lock:
            engine = self._engine
            held = {
                t.data_ptr(): t.numel() for t in tensors_in([engine.state.snapshot(), engine.state.initial])
            }
            trained = sum(part.trained() for part in engine.state.parts)
            return trained, sum(p.numel() for p in self.parameters()) + sum(held.values())

    def extra_repr(self) -> str:
        return (
            f"{type(self._engine.network.model).__name__}, method={self.method!r}, reset={self.reset_name!r}"
        )

    def _step(
        self, images: Any, args: tuple[Any, ...], kwargs: dict[str, Any], learn: bool
    ) -> tuple[Any, StepReport]:
        if self._engine.network.declared_task == Detection.name and is_list_of_images(images):
            outputs, reports = zip(
                *(self._step(each, args, kwargs, learn) for each in by_size(images)), strict=True
            )
            return concatenated([marked(output) for output in outputs]), merged(reports)
        keyword = None
        if images is None or (PIXELS in kwargs and not torch.as_tensor(images).is_floating_point()):
            first = self._engine.network.input_name
            keyword, args = image_keyword(kwargs, first), args if images is None else (images, *args)
            images = kwargs.pop(keyword or "", None)
            keyword = None if keyword == first else keyword
        try:
            return self._engine.step(Inputs(images, args, kwargs, keyword=keyword), learn)
        except (RuntimeError, AssertionError, ValueError) as error:
            advice = shape_advice(images) if isinstance(images, Tensor) else None
            if advice is None or isinstance(error, InputError | torch.OutOfMemoryError):
                raise
            raise InputError(f"{advice} The model said: {error}") from error

    @contextmanager
    def _transaction(self, *, keep: bool) -> Iterator[None]:
        with self._lock, own_modes(self._engine.network.device):
            state, done = self._engine.state, False
            before = state.snapshot()
            try:
                with self._watch.checking():
                    yield
                done = keep
            finally:
                if not done:
                    state.restore(before)

    def _content(self) -> dict[str, Any]:
        self._watch.check()
        state = self._engine.state
        identity = {"model": self._engine.network.fingerprint, "recipe": self.describe()}
        return identity | {"now": state.snapshot(), "initial": state.initial}

    def _adopt(self, content: dict[str, Any], origin: str) -> None:
        network, state = self._engine.network, self._engine.state
        if content["model"] != network.fingerprint:
            raise StateError(f"{origin} was saved from another model: the source weights differ.")
        migrations.upgrade(content, network)
        recipe, trains = self._engine.recipe, content["recipe"]["trains"]
        other_layers = trains != recipe.trains and {trains, recipe.trains} == set(LOWER_NORMS)
        own = self.describe() | ({"trains": trains} if other_layers else {})
        difference = next(differences(content["recipe"], own), None)
        if difference is not None:
            raise StateError(f"{origin} was saved from another recipe: {difference}.")
        now, initial = moved([content["now"], content["initial"]], network.device, network.dtype)
        if other_layers:
            self._engine.network, recipe.trains = network.training(trains), trains
        state.restore(state.initial | now)
        state.initial = state.initial | initial
        self._thread.report = StepReport()

    # The model is no submodule, so that nothing done to the adapter (train, load_state_dict) can reach the
    # weights that it shares with the caller. These overrides give the rest of nn.Module's behaviour.

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self._engine.network.model.named_parameters(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._lock, torch.inference_mode(False):
            state = self._engine.state
            network = self._engine.network = self._engine.network.converted(fn)
            now, state.initial = moved([state.snapshot(), state.initial], network.device, network.dtype)
            state.restore(now)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with self._lock:
            destination.update({prefix + name: t for name, t in storage.flatten(self._content()).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        _metadata: Any,
        _strict: bool,
        missing: list[str],
        *_: Any,
    ) -> None:
        if prefix + storage.LAYOUT not in state_dict:
            missing.append(prefix + storage.LAYOUT)
            return
        own = {name.removeprefix(prefix): t for name, t in state_dict.items() if name.startswith(prefix)}
        with self._transaction(keep=True):
            self._adopt(storage.unflatten(own), "The state dict")

    def __getstate__(self) -> dict[str, Any]:
        self._watch.check()
        return super().__getstate__() | {"_lock": None, "_thread": self.last_step}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_lock": threading.RLock(), "_thread": threading.local()})
        self._thread.report = state["_thread"]
