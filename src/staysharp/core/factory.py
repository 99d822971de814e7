"""`adapt` and `calibrate`: from a model and options to an adapter, or to a reference for one."""

import copy
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from staysharp.core.adapter import Adapter, own_modes
from staysharp.core.engine import Engine
from staysharp.errors import ModelError, OptionError, look_up
from staysharp.methods import METHODS, Method, Recipe
from staysharp.model.clone import clone
from staysharp.model.network import Network, needs_pytorch
from staysharp.model.precision import PRECISIONS
from staysharp.model.watch import Watch
from staysharp.monitor.calibration import calibrated
from staysharp.monitor.monitor import Monitor
from staysharp.monitor.reference import Reference, as_reference
from staysharp.parameters import parameters_of
from staysharp.parts.base import require_number
from staysharp.parts.screen import Normalization, Screen
from staysharp.parts.updates import MakeOptimizer
from staysharp.resets import RESETS, Policy
from staysharp.runtimes import RUNTIMES
from staysharp.tasks import Detection, Multilabel
from staysharp.tasks.zero_shot import Prompted, is_zero_shot


def adapt(
    model: nn.Module,
    method: str | Method = "auto",
    *,
    task: str | None = None,
    reset: str | Policy | type[Policy] | None = None,
    optimizer: MakeOptimizer | None = None,
    reference: Reference | str | os.PathLike[str] | None = None,
    source_data: Iterable[Any] | None = None,
    seed: int = 0,
    precision: str = "auto",
    runtime: str = "torch",
    normalization: tuple[Any, Any] | None = None,
    repeat_tolerance: float | None = 0.15,
    **options: Any,
) -> Adapter:
    """Wrap a classifier so that it adapts to the images that it is given. `model` is never changed.

    Args:
        model: Returns logits as a tensor, the first item of a tuple, or `logits` in a dict or an object.
        method: A name in `METHODS`, or your own function that returns a `Recipe`.
        task: "multilabel", or another of `tasks.TASKS`, where the model's output does not tell.
        reset: A name in `RESETS`, or a policy. It replaces the method's own.
        optimizer: A function from parameters to an optimizer. It replaces the method's own.
        reference: What `calibrate` made with this model, or its file. `auto` aligns to it, and `health` uses it.
        source_data: Batches of clean images, or of (images, labels), for the methods that need them. `auto`
            calibrates a reference from them.
        seed: Seeds the adapter's own random draws.
        precision: "auto", "float32" or "bfloat16".
        runtime: What predicts: "torch", "openvino" or "onnxruntime". Learning is always PyTorch's.
        normalization: The mean and deviation that the images were normalized with, for methods that augment.
        repeat_tolerance: How little a frame may differ from the last one learned from, noise aside, to count as a
            repeat, which teaches nothing. `None` learns from repeated and blank frames too.
        **options: The method's own options, such as `lr`, or `auto`'s `class_shares`.

    Raises:
        OptionError: A name or an option is unknown or out of range, or source data is missing.
        ModelError: The method cannot adapt this model.
        StateError: The reference is damaged, or was made with another model.
    """
    if not isinstance(model, nn.Module):
        raise ModelError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    look_up("precision", precision, PRECISIONS)
    require_number("seed", seed, -(2**63), whole=True)
    make = look_up("method", method, METHODS) if isinstance(method, str) else method
    name = method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)
    look_up("runtime", runtime, RUNTIMES)
    reference = as_reference(reference)
    task = task or (
        reference.task if reference and reference.task in (Multilabel.name, Detection.name) else None
    )
    model = Prompted(model) if is_zero_shot(model) else model
    with torch.inference_mode(False):
        recipe = _recipe(name, make, options, reference)
        if runtime != "torch" and not recipe.compiles:
            raise needs_pytorch(repr(name), runtime)
        if reset is not None:
            recipe.reset = _policy(reset)
        if optimizer is not None:
            recipe.update.use(optimizer)
        network, watch = Network(clone(model), recipe.trains, precision, runtime, task), Watch(model)
    screen = Screen(repeat_tolerance if recipe.adapts else None)
    engine = Engine(
        name, network, recipe, screen, Monitor(reference), _normalization(normalization, network.model)
    )
    with own_modes(network.device):
        engine.prepare(seed, source_data)
    return Adapter(engine, name, watch)


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    task: str | None = None,
    precision: str = "auto",
    normalization: tuple[Any, Any] | None = None,
) -> Reference:
    """Record what clean input looks like to a model, in one pass, for `adapt(model, reference=...)`.

    Args:
        model: As for `adapt`. It is never changed.
        batches: Normalized clean images, or (images, labels): 200 to 2,000 in all, prepared as in deployment and
            with its usual class mix. Only the first 10,000 are read.
        task, precision, normalization: As for `adapt`.

    Raises:
        InputError: There are too few images, or they or their labels cannot be used.
    """
    if batches is None:
        raise OptionError("calibrate needs batches of clean images, or of (images, labels).")
    engine = adapt(model, task=task, precision=precision, normalization=normalization)._engine
    with own_modes(engine.network.device):
        return calibrated(engine.source(batches))


def _recipe(name: str, make: Method, options: dict[str, Any], reference: Reference | None) -> Recipe:
    if not callable(make):
        raise OptionError(f"method must be a name or a function that returns a Recipe, not {make!r}.")
    parameters = parameters_of(make)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option, value in options.items():
            default = look_up(f"option of {name!r}", option, parameters)
            if default.annotation is bool and not isinstance(value, bool):
                raise OptionError(f"{option} must be true or false, not {value!r}.")
    recipe = make(**options, **({"reference": reference} if reference and "reference" in parameters else {}))
    if not isinstance(recipe, Recipe):
        raise OptionError(f"The method {name!r} returned a {type(recipe).__name__}, not a Recipe.")
    return copy.deepcopy(recipe)  # parts hold state, so adapters must not share them


def _policy(reset: str | Policy | type[Policy]) -> Policy:
    policy = look_up("reset policy", reset, RESETS) if isinstance(reset, str) else reset
    policy = policy() if isinstance(policy, type) else copy.deepcopy(policy)
    if not isinstance(policy, Policy):
        raise OptionError(f"reset must be a name or a staysharp.resets.Policy, not {reset!r}.")
    return policy


def _normalization(given: tuple[Any, Any] | None, model: nn.Module) -> Normalization | None:
    metadata = getattr(model, "pretrained_cfg", None) or {}  # timm's
    if given is None and not ("mean" in metadata and "std" in metadata):
        return None
    try:
        mean, deviation = (
            tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
            for values in given or (metadata["mean"], metadata["std"])
        )
        if min(deviation) > 0 and mean:
            return mean, deviation
    except TypeError, ValueError:
        pass
    raise OptionError(f"normalization must be (mean, deviation) with a positive deviation, not {given!r}.")
