"""Run a copy of a torch model on the CPU and in float64, whatever types and devices its code asks for.

In float64, a rounding tie cannot pass for a fault of the import.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_NARROWINGS = (Tensor.float, Tensor.half, Tensor.bfloat16)


def evaluation_copy(model: nn.Module) -> nn.Module:
    """Copy `model`, in evaluation mode, with all of its floating-point tensors in float64 on the CPU."""
    # `deepcopy` takes what to put in the place of objects, by their ids. Tensors are replaced, since state that an
    # earlier call left may belong to an autograd graph. Modules are, since some libraries copy theirs inexactly.
    replacements: dict[int, Any] = {}
    for module in model.modules():
        replacements[id(module)] = object.__new__(type(module))
        for tensor in tree_leaves(vars(module)):
            if isinstance(tensor, Tensor):
                replacements[id(tensor)] = _wide_copy(tensor)
    for module in model.modules():
        vars(replacements[id(module)]).update(copy.deepcopy(vars(module), replacements))
    result: nn.Module = replacements[id(model)]
    result.eval()
    return result


def _wide_copy(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    values = tensor.detach().to("cpu", dtype, copy=True)
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


@contextmanager
def in_float64() -> Iterator[None]:
    """Make torch compute in float64 on the CPU, without gradients, and leave its random numbers as they were."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), _Widening():
            yield
    finally:
        torch.set_default_dtype(default)


class _Widening(TorchFunctionMode):
    """Replaces every request for a narrower float, or for another device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NARROWINGS:
            return args[0].double()
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to:
            args = ["cpu" if isinstance(argument, str) else argument for argument in args]
        wide_args = [_widened(argument) for argument in args]
        wide_kwargs = {name: "cpu" if name == "device" else _widened(value) for name, value in (kwargs or {}).items()}
        return func(*wide_args, **wide_kwargs)


def _widened(argument: Any) -> Any:
    if argument is torch.FloatTensor or (isinstance(argument, torch.dtype) and argument.is_floating_point):
        return torch.float64
    if isinstance(argument, torch.device):
        return torch.device("cpu")
    return argument
