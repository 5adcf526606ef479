"""Watch a torch module run, and repeat what it does as operations on a `Builder`.

A tensor that depends on the model's input is *tracked*, and has a twin of *tags* that say what each element is.

- An operation that only moves elements, such as `permute` or `cat`, is applied to the tags too. So the tracer follows
  any way of reshaping, joining, repeating or looping over time.
- An operation that computes, such as `conv2d`, has a *handler*. The handler reads the tags to learn which signal it is
  given, and makes the signal of the result. Or it does the same work with other operations, which are traced.
- The result of any other operation is refused by name, if it ever reaches a neuron or the output.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from spikerig.models.importers.builder import Builder, Signal
from spikerig.models.importers.history import History
from spikerig.models.importers.moments import Timeline
from spikerig.models.importers.tags import CONSTANT, LayoutError, RefusedValueError, Tags, Value
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, UnsupportedError

# Operations go by torch's names without their outer underscores, so "add" stands for `add`, `add_` and `__add__`.
# These only move elements.
_MOVES = {
    *("broadcast_to", "expand", "expand_as", "repeat", "repeat_interleave", "tile"),
    *("cat", "concat", "concatenate", "hstack", "stack", "vstack"),
    *("chunk", "getitem", "index_select", "narrow", "select", "split", "tensor_split", "unbind"),
    *("clone", "contiguous", "data", "detach", "requires_grad"),
    *("flatten", "ravel", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view", "view_as"),
    *("flip", "moveaxis", "movedim", "permute", "roll", "swapaxes", "swapdims", "t", "T", "mT", "transpose"),
    *("channel_shuffle", "pixel_shuffle", "pixel_unshuffle"),
}
# These change the type or the device.
_CASTS = {"as_tensor", "cpu", "double", "to", "type", "type_as"}
# These take values out of torch, to where tags cannot follow.
_ESCAPES = {"array", "float", "int", "item", "numpy", "tolist"}
# These let the model take another path for another input.
_DECISIONS = {"allclose", "bool", "equal", "index", "is_nonzero"}
# These make a tensor from the shape or the type of a tracked one, and not from its values.
_CONSTRUCTORS = {
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_full", "new_ones", "new_zeros"),
    *("fill", "zero"),
}
# These can end a sum or a mean over the steps.
_REDUCTIONS = {"add", "iadd", "radd", "mean", "sum"}

# Takes the tracer and an operation's own arguments. Returns what the result holds, or a tracked tensor that equals it.
Handler = Callable[..., Value | Tensor]


class Tracer(Tags, TorchFunctionMode):
    """A context manager inside which torch passes every operation to `__torch_function__`.

    Attributes:
        module_names: The stack of running modules, with the innermost last. The caller pushes and pops the names.
        is_paused: While this is set, torch runs unwatched.
        escapes: The modules that have taken values out of torch.
        scalings: For each signal that is another one times a factor, that other signal and the factor.
        logits: For each result of a softmax over the last axis, its input.
        is_total: For each tensor that comes from a reduction over the steps, whether that is a sum and not a mean.
    """

    def __init__(self, builder: Builder, history: History, timeline: Timeline, handlers: Mapping[str, Handler]) -> None:
        """Trace a run into `builder`. `handlers` has the operations that compute, by name."""
        Tags.__init__(self, builder, history, timeline)
        TorchFunctionMode.__init__(self)
        self.module_names = ["model"]
        self.is_paused = False
        self.escapes: set[str] = set()
        self.scalings: dict[Signal, tuple[Signal, Array]] = {}
        self.logits: Any = WeakTensorKeyDictionary()
        self.is_total: Any = WeakTensorKeyDictionary()
        self._handlers = handlers

    @property
    def module_name(self) -> str:
        """The name of the innermost module that is running. New signals are named after it."""
        return self.module_names[-1]

    @contextmanager
    def paused(self, is_paused: bool = True) -> Iterator[None]:
        """Let torch run unwatched inside, or with False, watch it again."""
        before = self.is_paused
        self.is_paused = is_paused
        try:
            yield
        finally:
            self.is_paused = before

    def constant(self, x: Any) -> Array:
        """Return a number or a tensor as an array, and refuse one that depends on the input."""
        if self.is_tracked(x):
            self.raise_if_refused(x)
            raise UnsupportedError("a weight or a divisor depends on the input")
        return np.asarray(x.detach().numpy() if isinstance(x, Tensor) else x, float)

    def scale(self, value: Value, factor: Any = 1, shift: Any = 0) -> Value:
        """Return `value * factor + shift`. The constants may differ between neurons, but not steps or samples."""
        row_factor = self._constant_row(factor, value.signal)
        row_shift = self._constant_row(shift, value.signal)
        if row_shift.any() and self.timeline.has_partial_sum(value.moments):
            raise UnsupportedError("a constant is added to a sum over only some of the steps")
        scaled = self.once(self.builder.scale, value.signal, row_factor, row_shift)
        if scaled is not value.signal and not row_shift.any():
            self.scalings[scaled] = (value.signal, row_factor)
        return Value(scaled, value.moments)

    def require_single_steps(self, value: Value) -> None:
        """Refuse a sum or a mean over steps. A network works step by step, so only linear operations can follow one."""
        if self.timeline.is_reduced(value.moments):
            raise UnsupportedError("only linear operations can follow a sum over the steps")

    def require_no_maximum(self, value: Value) -> Value:
        """Return `value`, but refuse a maximum over steps, which only the readout rule can take."""
        if (self.timeline.time_of(value.moments) == self.timeline.maximum).any():
            raise UnsupportedError("nothing can be computed from a maximum over the steps: return the maximum itself")
        return value

    def read_last_axes(self, x: Tensor, n_axes: int) -> Value:
        """Return what the tensor `x` holds, for a layer that works on exactly its last `n_axes` axes."""
        return self.require_no_maximum(self.read(x, tuple(x.shape[-n_axes:])))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation in torch's place, and tag its result."""
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        tracked = [argument for argument in tree_leaves((args, kwargs)) if self.is_tracked(argument)]
        if not tracked:
            return func(*args, **kwargs)

        full_name = getattr(func, "__name__", str(func))
        name = func.__self__.__name__ if full_name == "__get__" else full_name.strip("_")
        totals = [self.is_total[operand] for operand in tracked if operand in self.is_total]
        result = self._follow(name, func, args, kwargs, tracked)
        self._note_total(name, args, args[0] if name == "setitem" else result, totals)
        return result

    def _note_total(self, name: str, args: Any, result: Any, operand_totals: list[bool]) -> None:
        """Fill `is_total` for the result of an operation. A sum becomes a mean when it is divided by the steps."""
        if operand_totals:
            is_total = all(operand_totals) and not _divides_by(self.timeline.n_steps, name, args)
        elif name in _REDUCTIONS and self.is_tracked(result) and self.is_mean_over_steps(result):
            is_total = name != "mean"
        else:
            return
        for leaf in filter(self.is_tracked, tree_leaves(result)):
            self.is_total[leaf] = is_total

    def _follow(self, name: str, func: Any, args: Any, kwargs: Any, tracked: list[Tensor]) -> Any:
        """Run an operation on `tracked` tensors, in the way that its `name` calls for."""
        full_name = getattr(func, "__name__", str(func))
        if name in self._handlers:
            return self._compute(name, func, args, kwargs)
        if name in _MOVES:
            return self._move(func, args, kwargs)
        if name in ("setitem", "copy"):
            return self._assign(func, args, kwargs)
        if full_name == "float" or name in _CASTS:
            return self._cast(func, args, kwargs)
        if name in _DECISIONS and full_name != "bool":
            raise UnsupportedError("it decides what to do from the values of its input, which a network cannot")

        result = func(*args, **kwargs)
        if name in _CONSTRUCTORS:
            self.twins.pop(result, None)
        elif name in _ESCAPES and not isinstance(result, Tensor):
            self.escapes.add(self.module_name)
        elif any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # and not a shape, say
            self._refuse_result(result, self._refusal(name, tracked))
        if name in ("softmax", "log_softmax") and kwargs.get("dim", args[-1]) in (-1, result.ndim - 1):
            self.logits[result] = tracked[0]
        return result

    def _compute(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operation that has a handler. The handler goes first, since the operation may work in place."""
        meaning: Value | Tensor | RefusedValueError
        try:
            meaning = self._handlers[name](self, *args, **kwargs)
        except RefusedValueError as refusal:
            meaning = refusal
        except InputError as error:
            meaning = RefusedValueError(self.module_name, error)
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            # If the mistake is the model's own, torch raises it below, in its own words.
            cause = LayoutError(f"'{name}' cannot be followed with these arguments ({error})")
            meaning = RefusedValueError(self.module_name, cause)

        result = func(*args, **kwargs)
        if isinstance(meaning, RefusedValueError):
            self._refuse_result(result, meaning)
            return result
        values, *indices = tree_leaves(result)
        if isinstance(meaning, Tensor):
            self.twins[values] = self.twin(meaning).view(values.shape)
        elif meaning.moments.numel() * meaning.signal.size == values.numel():
            self.write(values, meaning)
        else:
            self.refuse(values, RefusedValueError(self.module_name, LayoutError("it broadcasts a layer")))
        if indices:
            self._refuse_result(indices, self._refusal(f"arg{name}", []))
        return result

    def _move(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and any(self.is_tracked(index) for index in tree_leaves(args[1:])):
            self._refuse_result(result, self._refusal("indexing by activity", []))
        elif func is not Tensor.requires_grad_:
            tag_args, tag_kwargs = tree_map_only(Tensor, self._twin_or_index, (args, kwargs))
            tags = func(*tag_args, **tag_kwargs)
            for tensor, twin in zip(tree_leaves(result), tree_leaves(tags), strict=True):
                if twin.numel() and twin.max() != CONSTANT:  # a part of a tensor may be all constants
                    self.twins[tensor] = twin
        return result

    def _assign(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Follow `target[index] = source` or `target.copy_(source)`."""
        result = func(*args, **kwargs)
        target, index, source = args if func is Tensor.__setitem__ else (args[0], ..., args[1])
        if any(self.is_tracked(part) for part in tree_leaves(index)):
            self._refuse_result(target, self._refusal("indexing by activity", []))
        else:
            tags = self.twin(target)
            tags[index] = self.twin(source).clone() if isinstance(source, Tensor) else CONSTANT
            self.twins[target] = tags
        return result

    def _cast(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and self.is_tracked(args[0]):
            if result.is_floating_point():
                self.twins[result] = self.twins[args[0]]
            else:
                self._refuse_result(result, self._refusal("conversion to integers", [args[0]]))
        return result

    def _refusal(self, name: str, operands: list[Tensor]) -> RefusedValueError:
        """Refuse the operation `name`, unless an operand was refused already. The first cause is the true one."""
        try:
            for operand in operands:
                self.raise_if_refused(operand)
        except RefusedValueError as earlier:
            return earlier
        cause = UnsupportedError(f"the operation '{name}' has no exact form in a network's neurons and projections")
        return RefusedValueError(self.module_name, cause)

    def _refuse_result(self, result: Any, refusal: RefusedValueError) -> None:
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.refuse(leaf, refusal)

    def _constant_row(self, x: Any, signal: Signal) -> Array:
        """Return the part of a constant that applies to one row of `signal`. Every row must get the same part."""
        constant = self.constant(x)
        parts = constant.reshape(-1, *constant.shape[-len(signal.shape) :])
        if not np.allclose(parts, parts[0], rtol=1e-12, atol=0):
            raise UnsupportedError("a constant differs from one step or sample to another, as noise does")
        row = np.asarray(parts[0])
        return np.asarray(row.flat[0]) if (row == row.flat[0]).all() else row

    def _twin_or_index(self, x: Tensor) -> Tensor:
        """Return what stands for the argument `x` when an operation is applied to tags. Indices stay as they are."""
        return self.twin(x) if self.is_tracked(x) or x.is_floating_point() else x


def _divides_by(divisor: int, name: str, args: Any) -> bool:
    """Tell whether the operation `name` divides by `divisor`, or multiplies by its inverse."""
    numbers = [float(each) for each in args if isinstance(each, Real) or (isinstance(each, Tensor) and not each.ndim)]
    if "div" in name:
        return divisor in numbers
    return "mul" in name and any(math.isclose(number * divisor, 1) for number in numbers)
