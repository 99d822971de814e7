"""The one door to the user's model: run it with chosen weights and statistics."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from staysharp.errors import InputError, ModelError, OptionError, look_up
from staysharp.model import lean
from staysharp.model.clone import clone
from staysharp.model.corrections import AtPoints, Corrections
from staysharp.model.filters import sampling
from staysharp.model.folding import LEAST_FOLDED, Folding
from staysharp.model.inputs import PIXELS, Pairing
from staysharp.model.inputs import Inputs as Inputs
from staysharp.model.norms import BatchNorms, Moments
from staysharp.model.outputs import concatenated, logits_of, map_tensors, marked, take_rows, tensors_in
from staysharp.model.precision import is_quantized, uses_bfloat16
from staysharp.model.probe import Anatomy, alike, examine, features_at, noise_like
from staysharp.model.sharing import shared
from staysharp.model.weights import Weights
from staysharp.parameters import parameters_of
from staysharp.runtimes import RUNTIMES
from staysharp.runtimes.compiled import Predictor, Subject
from staysharp.tasks import TASKS, Task, declared

CHUNK = 2**23
"""With fixed statistics a CPU takes as many images at once as keep the largest activation to this size."""


@dataclass(frozen=True)
class Pass:
    """The result of one forward pass."""

    output: Any
    logits: Tensor
    features: Tensor
    """The classifier's input, one vector per image."""
    moments: Moments
    """What the BatchNorm layers normalized with."""
    patches: Mapping[int, Tensor] = field(default_factory=dict)
    """Where asked for, a sample of what each of `Weights.filters` saw."""

    @cached_property
    def probabilities(self) -> Tensor:
        return self.logits.softmax(1)


class Network:
    """Runs a private copy of a model, by the fastest route that gives the model's own results.

    The first batch settles the route. Each shortcut (channels-last, folding, chunks) is tried on two
    synthetic images and dropped if the output changes, so a model that defeats one still runs correctly.

    With a compiled `runtime`, every pass with fixed corrections, stored statistics and no hooks goes to a graph.
    Those passes may come from several threads at once. The others run in PyTorch and must take turns, as must the
    first at each image size, which checks the graph against PyTorch.
    """

    def __init__(
        self, model: nn.Module, trains: str, precision: str, runtime: str = "torch", task: str | None = None
    ) -> None:
        look_up("runtime", runtime, RUNTIMES)
        self.declared_task = declared(model, task)
        self.model, self._trains, self._precision, self.runtime = model, trains, precision, runtime
        self.parameters = parameters_of(model.forward)
        """Those of the model's `forward`."""
        self.input_name, self._pairing = next(iter(self.parameters), ""), Pairing()
        first = next((t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()), None)
        first = torch.empty(0) if first is None else first
        self.device, self.dtype = first.device, torch.promote_types(first.dtype, torch.float32)
        self._working = clone(model).to(self.dtype)
        like = first.new_empty(0, dtype=self.dtype)
        self.weights: Weights | Corrections = (
            Corrections(self._working, like)
            if trains == "corrections"
            else Weights(self._working, trains, like)
        )
        self.norms = BatchNorms(self._working)
        self._frozen_convolutions = trains != "everything"
        self._lossy = precision != "float32"
        roundable = self.dtype == torch.float32 and not is_quantized(model)
        self._wants_bfloat16 = roundable and uses_bfloat16(precision, self.device)
        self._allow_rounding(TASKS[self.declared_task or Task.name])
        self._compared: tuple[Tensor | None, bool] = None, False
        self._anatomy: Anatomy | None = None
        self._compiled: Predictor | None = None
        if runtime != "torch":
            self._require_compilable()
            self._compiled = Predictor(runtime, self._wants_bfloat16)

    @property
    def anatomy(self) -> Anatomy:
        assert self._anatomy is not None, "call meet() first"
        return self._anatomy

    @property
    def is_met(self) -> bool:
        return self._anatomy is not None

    @property
    def task(self) -> Task:
        return self.anatomy.task

    @property
    def corrections(self) -> Corrections:
        assert isinstance(self.weights, Corrections), 'only a network that trains "corrections" has them'
        return self.weights

    @property
    def working(self) -> nn.Module:
        """The copy that runs. Hook it for the length of a pass only."""
        return self._working

    @property
    def precision(self) -> str:
        """What predictions compute in."""
        rounds = self._wants_bfloat16 if self._compiled is None else self._compiled.bfloat16
        return "bfloat16" if rounds else str(self.dtype).removeprefix("torch.")

    def run(
        self,
        inputs: Inputs,
        weights: Tensor | None = None,
        moments: Moments | None = None,
        batch_share: float | Sequence[float] = 0.0,
        *,
        at_points: AtPoints | None = None,
        patches: bool = False,
        whole: bool = False,
    ) -> Pass:
        """One forward pass; by default, that of the frozen model.

        Args:
            inputs: The batch.
            weights: Values for the trainable weights. The pass has a graph if they require gradients.
            moments: Fixed BatchNorm statistics.
            batch_share: How far the batch's own statistics replace those, overall or layer by layer.
            at_points: What takes the place of a correction's scales and shifts. It sees the whole batch.
            patches: Whether to sample the input of the trained convolutions.
            whole: Whether hooks must see the batch in one piece.
        """
        weights = self.weights.source if weights is None else weights
        moments = self.norms.stored if moments is None else moments
        if self._compiled is not None:
            hooked = weights.requires_grad or at_points or patches or whole
            if not (hooked or batch_share) and moments is self.norms.stored:
                return self.predict(inputs, [weights], [0] * len(inputs))
            if not isinstance(self.weights, Corrections):
                raise needs_pytorch("This method", self.runtime)
        return self._eager(inputs, weights, moments, batch_share, at_points, patches, whole)

    def predict(self, inputs: Inputs, corrections: Sequence[Tensor], routes: Sequence[int]) -> Pass:
        """One pass in which each row gets `corrections[route]`. Several need `corrects_by_row`."""
        if self._compiled is None:
            return self._eager_by_row(inputs, corrections, routes)
        predict = self._compiled.for_inputs(inputs, self._subject)
        return self._pass(*predict(inputs, corrections, routes), self.norms.stored)

    def _eager(
        self,
        inputs: Inputs,
        weights: Tensor,
        moments: Moments,
        batch_share: float | Sequence[float] = 0.0,
        at_points: AtPoints | None = None,
        patches: bool = False,
        whole: bool = False,
    ) -> Pass:
        self.weights.use(weights)
        self.norms.current = self.norms.normalizing(moments, batch_share)
        self.norms.current.instead = at_points
        if isinstance(self.weights, Corrections):
            self.weights.at_points = at_points
        fixed = not (weights.requires_grad or any(self.norms.current.batch_shares) or at_points)
        frozen = fixed and moments is self.norms.stored and self._is_source(weights)
        folds = fixed and self._compiled is None and (frozen or len(inputs) >= self._least_folded)
        self._folding.begin(None if not folds else () if frozen else (weights, *moments))
        size = len(inputs)
        if fixed and not whole and self.device.type == "cpu" and self.separable(inputs):
            size = max(1, int(CHUNK / (self.anatomy.growth * inputs.images[0].numel())))
        with self._context(weights), sampling(self.weights.filters if patches else {}) as seen:
            pieces = [self._call(inputs[at : at + size]) for at in range(0, len(inputs), size)]
        if not self._folding.held():
            return self._eager(inputs, weights, moments, batch_share, whole=whole)
        output, features = pieces[0] if len(pieces) == 1 else concatenated(pieces)
        return self._pass(output, features, self.norms.used(moments), seen)

    def _pass(
        self,
        output: Any,
        features: Tensor | None,
        moments: Moments,
        patches: Mapping[int, Tensor] | None = None,
    ) -> Pass:
        # A class that the model masks with −∞ would make every entropy NaN.
        logits = self.task.logits(output).to(self.dtype).nan_to_num(torch.nan, torch.inf, -1e4)
        if logits.shape[1] != self.anatomy.classes:
            raise InputError(
                f"The model had {self.anatomy.classes} classes, and now has {logits.shape[1]}. Make a new adapter."
            )
        features = features_at(None, logits) if features is None else features
        return Pass(output, logits, features.to(self.dtype), moments, patches or {})

    def _is_source(self, weights: Tensor) -> bool:
        """A loaded copy of the source must round alike. Comparing is a wait on a GPU, so it is done once."""
        if self._compared[0] is not weights:
            self._compared = weights, weights is self.weights.source or weights.equal(self.weights.source)
        return self._compared[1]

    def _allow_rounding(self, task: Task | type[Task]) -> None:
        self._wants_bfloat16 &= task.rounds or self._precision == "bfloat16"

    def run_by_row(self, inputs: Inputs, corrections: Tensor, counts: Sequence[int]) -> Pass:
        """One forward pass in which each of `corrections` serves the next `counts` rows."""
        with self.corrections.by_row(corrections, counts) as at_points:
            return self._eager(inputs, self.weights.source, self.norms.stored, at_points=at_points)

    def _eager_by_row(self, inputs: Inputs, corrections: Sequence[Tensor], routes: Sequence[int]) -> Pass:
        used, counts = torch.tensor(routes).unique(return_counts=True)
        vectors = [corrections[route] for route in used.tolist()]
        if all(vector is vectors[0] for vector in vectors):
            return self._eager(inputs, vectors[0], self.norms.stored)
        order = torch.tensor(routes).argsort(stable=True)
        result = self.run_by_row(inputs[order], torch.stack(vectors), counts.tolist())
        rows = take_rows((result.output, result.logits, result.features), order.argsort(), len(order))
        return Pass(*rows, result.moments)  # type: ignore[call-arg]

    def corrects_by_row(self, inputs: Inputs) -> bool:
        return self._by_row and self.separable(inputs)

    def separable(self, inputs: Inputs) -> bool:
        """Whether outputs for parts of this batch join to that for the whole. Further arguments may change that."""
        return self._separable and not (inputs.args or inputs.kwargs)

    def paired(self, inputs: Inputs) -> Inputs:
        """The caller's batch, knowing where the model takes its images and which arguments go with them."""
        if inputs.keyword is None and not inputs.args and PIXELS in list(self.parameters)[1:]:
            inputs = replace(inputs, keyword=PIXELS)

        def logits(trial: Inputs) -> Tensor:
            images = trial.images.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
            with torch.no_grad():
                return logits_of(trial.given_to(clone(self.model).to(self.dtype), images))

        return self._pairing(inputs, logits) if inputs.args or inputs.kwargs else inputs

    def meet(self, inputs: Inputs) -> None:
        """Examine the model, once, on input shaped like this."""
        if self._anatomy is not None:
            return
        self._working = clone(self.model).to(self.dtype)  # an earlier attempt may have stopped halfway
        self.weights.rebind(self._working)
        self.norms = BatchNorms(self._working)
        try:
            self._choose_route(inputs.showing(noise_like(inputs.images, 2).to(self.device)))
        except BaseException:
            self._anatomy = None
            raise

    def export(self, weights: Tensor, moments: Moments | None) -> nn.Module:
        model = clone(self.model, copy_weights=True)
        self.weights.write(weights, model)
        if moments is not None and self.norms.layers:
            for attribute, values in zip(("running_mean", "running_var"), moments, strict=True):
                for name, piece in zip(self.norms.names, values.split(self.norms.sizes), strict=True):
                    stored = getattr(model.get_submodule(name), attribute)
                    stored.copy_(piece.view_as(stored))
        return model

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Network:
        """A network for the model on another device or in another dtype."""
        return Network(
            clone(self.model)._apply(convert), self._trains, self._precision, self.runtime, self.declared_task
        )

    def training(self, trains: str, runtime: str | None = None) -> Network:
        """A network for the same model that trains another set of weights, or predicts in another runtime."""
        return Network(self.model, trains, self._precision, runtime or self.runtime, self.declared_task)

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.model, self._trains, self._precision, self.runtime, self.declared_task)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the source weights, which is the same on any device and under any wrapper."""
        digest = hashlib.sha256()
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            if tensor.is_floating_point():
                digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def _require_compilable(self) -> None:
        if self._trains not in ("nothing", "corrections"):
            raise needs_pytorch(f"A method that trains {self._trains!r}", self.runtime)
        if self.device.type != "cpu" or self.dtype != torch.float32:
            raise ModelError(
                f"runtime={self.runtime!r} runs on the CPU in at most float32, but the model is {self.dtype} on "
                f"{self.device}. Call model.cpu().float(), or use runtime='torch'."
            )
        if (self.runtime, self._precision) == ("onnxruntime", "bfloat16"):
            raise OptionError("ONNX Runtime has no bfloat16 on a CPU. Leave out precision, or use OpenVINO.")

    def _subject(self) -> Subject:
        def exact(inputs: Inputs, corrections: Sequence[Tensor], routes: Sequence[int]) -> tuple[Any, Tensor]:
            self._bfloat16 = False
            try:
                result = self._eager_by_row(inputs, corrections, routes)
            finally:
                self._bfloat16 = self._wants_bfloat16
            return result.output, result.features

        head = next((path for path, m in self._working.named_modules() if m is self.anatomy.head), None)
        corrections = self.weights if isinstance(self.weights, Corrections) else None
        return Subject(
            self.model,
            self.fingerprint,
            head,
            self.weights.source,
            corrections,
            self._separable,
            self._by_row,
            exact,
        )

    def _choose_route(self, probe: Inputs) -> None:
        self._channels_last = self._separable = self._by_row = self._bfloat16 = False
        self._least_folded = 0
        self._shared = shared((self.fingerprint, self.device, self.dtype))
        self._features: Tensor | None = None
        anatomy = examine(
            self._working, self.norms, probe.images, lambda: self._call(probe)[0], self.declared_task
        )
        self._anatomy = anatomy
        self._allow_rounding(anatomy.task)
        if anatomy.head is not None:
            anatomy.head.forward = partial(self._classify, anatomy.head.forward)
        self._folding = Folding(self.norms, {}, self._shared)
        # Other statistics than the stored ones, which may be neutral and would hide a wrong fold.
        mean, variance = self.norms.stored
        moved = Moments(mean - 0.1 * variance.sqrt(), 1.3 * variance)

        def output(rows: Inputs = probe) -> Any:
            return self._eager(rows, self.weights.source, moved).output

        whole = output()

        def same_output(run: Callable[[], Any] = output) -> bool:
            try:
                return alike(tensors_in(whole), tensors_in(run()))
            except RuntimeError, ValueError, TypeError:  # such as a `view` that needs the default layout
                return False

        def one_by_one() -> Any:
            outputs = [output(probe[at : at + 1]) for at in range(2)]
            together = concatenated(outputs)
            return map_tensors(lambda _, tensor: tensor, whole, together)  # lists must match `whole`

        convolutions = [layer for layer in self._working.modules() if isinstance(layer, nn.Conv2d)]
        if convolutions and probe.images.ndim == 4:
            self._channels_last = True
            self._channels_last = same_output()
        for layer in self._working.modules():
            if isinstance(layer, nn.GroupNorm):
                layer.register_forward_pre_hook(_default_layout_if_first)
        frozen = set(self._working.modules()) - set(self.weights.filters.values())
        if self._channels_last and self._frozen_convolutions:
            for path, layer in self._working.named_modules():
                weight = layer._parameters.get("weight")
                if isinstance(layer, nn.Conv2d) and layer in frozen and weight is not None:
                    laid_out = partial(weight.data.to, memory_format=torch.channels_last)
                    weight.data = self._shared.made((path, weight.shape), laid_out)
        if anatomy.convolutions:
            constant = frozen if self._frozen_convolutions else ()
            self._folding = Folding(self.norms, dict(anatomy.convolutions), self._shared, constant)
            if not same_output():
                self._folding.give_up()
        self._separable = same_output(one_by_one)
        if self._separable and isinstance(self.weights, Corrections):
            pair = torch.stack([self.weights.source, 0.9 * self.weights.source + 0.01])
            apart = (self._eager(probe[at : at + 1], pair[at], self.norms.stored).output for at in range(2))
            whole = concatenated([*apart])
            self._by_row = same_output(lambda: self.run_by_row(probe, pair, [1, 1]).output)
        if self._frozen_convolutions and self.weights.sizes:
            lean.forget_inputs(frozen, CHUNK)
        self._bfloat16, self._least_folded = self._wants_bfloat16, LEAST_FOLDED

    def _context(self, weights: Tensor) -> AbstractContextManager[Any]:
        if not weights.requires_grad:
            return torch.no_grad()
        return lean.packing(lossy=self._lossy) if self._frozen_convolutions else nullcontext()

    def _call(self, inputs: Inputs) -> tuple[Any, Tensor | None]:
        layout = torch.channels_last if self._channels_last else torch.contiguous_format
        # Always a copy, since a model may change its input in place.
        images = inputs.images.to(self.dtype, memory_format=layout, copy=True)
        with torch.autocast(self.device.type, torch.bfloat16) if self._bfloat16 else nullcontext():
            output = marked(inputs.given_to(self._working, images))
        features, self._features = self._features, None
        return output, features if features is not None and len(features) == len(images) else None

    def _classify(self, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        """Note the features, and compute the logits in full precision: rounding them flips labels."""
        x = input.to(self.dtype)
        self._features = features_at(self.anatomy.head, x)
        with torch.autocast(self.device.type, enabled=False) if self._bfloat16 else nullcontext():
            return forward(x)


def needs_pytorch(method: str, runtime: str) -> OptionError:
    return OptionError(
        f"{method} changes the network as it predicts, which runtime={runtime!r} cannot. Use runtime='torch', or "
        "one of the methods 'auto', 'source', 'lame' and 't3a'."
    )


def _default_layout_if_first(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """PyTorch 2.9 crashes in the backward pass of a channels-last GroupNorm whose input needs no gradient."""
    return tuple(x.contiguous() if torch.is_grad_enabled() and not x.requires_grad else x for x in inputs)
