"""Methods, resets, optimizers and streams by name, and the options that each takes."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch

from staysharp import streams, zoo
from staysharp.apps.adapters import find_method
from staysharp.bench.results import IMPLIED_RESET
from staysharp.errors import look_up
from staysharp.methods import METHODS
from staysharp.parameters import parameters_of
from staysharp.plugins import is_reference, load_reference
from staysharp.resets import ABR, RESETS, At, Policy

OWN = "own"  # the reset of a user's method whose recipe cannot be made without its options
_BENCH_RESETS = {"oracle": At, "at": At, "replay": At}
_OPTIMIZERS = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and name != "Optimizer"
}


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    parameters = parameters_of(function).values()
    return frozenset(p.name for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD))


MODEL_OPTIONS = _keywords(zoo.load) - {"name", "weights"}
ADAPTER_OPTIONS = frozenset({"repeat_tolerance"})  # `adapt` takes these for every method


def find_reset(name: str) -> Any:
    """A policy class, or what a user's file defines: a class, a function that makes a policy, or a policy."""
    return load_reference(name) if is_reference(name) else look_up("reset", name, RESETS | _BENCH_RESETS)


def find_optimizer(name: str) -> Callable[..., torch.optim.Optimizer]:
    return look_up("optimizer", name, _OPTIMIZERS)


@cache
def _own_policy(method: str) -> Policy | None:
    make = find_method(method)
    try:
        return make().reset
    except Exception:  # if its options do not mend this, `adapt` reports it
        return None


def own_reset(method: str) -> str:
    """The name of the policy that comes with a method."""
    policy = _own_policy(method)
    return OWN if policy is None else policy.name


def method_options(name: str) -> frozenset[str]:
    """A user's method with `**options` is taken to pass them on to a built-in one."""
    method = find_method(name)
    passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters_of(method).values())
    return ADAPTER_OPTIONS.union(*map(_keywords, [method, *METHODS.values()] if passes_on else [method]))


def reset_options(name: str, method: str = "source") -> frozenset[str]:
    """`method` matters where it brings a policy of the user's own."""
    if name in ("none", OWN):
        return frozenset()
    if name == "oracle":
        return _keywords(At) - {"batches"}
    if name == "replay":
        return _keywords(ABR) - {"restore"} | {"offset"}
    if name == IMPLIED_RESET:  # it is part of its method, which takes its options
        return frozenset()
    policy = type(_own_policy(method)) if name == own_reset(method) else find_reset(name)
    return _keywords(policy) if callable(policy) else frozenset()


def optimizer_options(name: str) -> frozenset[str]:
    return _keywords(find_optimizer(name)) - {"params"}


def stream_options(name: str) -> frozenset[str]:
    return frozenset(streams.stream_options(name) | (set() if name == "as-is" else {"images_per_domain"}))


def is_known(key: str) -> bool:
    """Whether anything built in takes the option, which may have a prefix as in `dss.k`."""
    prefix, _, option = key.rpartition(".")
    kinds: list[tuple[Iterable[str], Callable[[str], frozenset[str]]]] = [
        (METHODS, method_options),
        (RESETS | _BENCH_RESETS, reset_options),
        (_OPTIMIZERS, optimizer_options),
        (streams.STREAMS, stream_options),
    ]
    return key == "optimizer" or any(
        option in options(name) for names, options in kinds for name in names if prefix in ("", name)
    )
