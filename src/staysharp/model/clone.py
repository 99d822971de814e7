"""A private copy of a module's structure that shares its weights."""

import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from staysharp.errors import ModelError


def clone(model: nn.Module, *, copy_weights: bool = False) -> nn.Module:
    """Copy `model` in evaluation mode, with frozen parameters and without parallel or compiled wrappers.

    Only modules, tensors and what can hold them are copied. Any other attribute is shared, so a lock or an
    open file that `copy.deepcopy` would reject does no harm.
    """
    copies: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if id(value) not in copies:
            copies[id(value)] = convert(value)
        return copies[id(value)]

    def convert(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return convert_module(value)
        if isinstance(value, nn.Parameter):
            own = copy_weights or value.is_inference()  # autograd refuses inference tensors
            return nn.Parameter(value.detach().clone() if own else value.detach(), requires_grad=False)
        if isinstance(value, Tensor):
            return value.detach().clone()
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, visit(value.__self__))
        if isinstance(value, partial):
            return partial(visit(value.func), *visit(value.args), **visit(value.keywords))
        if type(value) in (list, tuple, set):
            return type(value)(visit(item) for item in value)
        if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = visit(item)
            return twin
        return value

    def convert_module(module: nn.Module) -> nn.Module:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            return visit(module.module)
        if "_orig_mod" in module._modules:  # torch.compile
            return visit(module._modules["_orig_mod"])
        if isinstance(module, torch.jit.ScriptModule):
            raise ModelError("A TorchScript model cannot be adapted. Pass the module that it was made from.")
        twin = copies[id(module)] = object.__new__(type(module))
        vars(twin).update({key: visit(item) for key, item in vars(module).items()}, training=False)
        vars(twin).pop("_compiled_call_impl", None)
        return twin

    return visit(model)
