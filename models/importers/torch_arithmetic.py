"""The tracer's handlers for arithmetic on tensors: sums, products, and reductions over steps or neurons.

A handler takes the tracer, and then the operation's arguments under torch's own names. It returns the `Value` that the
result holds, or refuses with a clause that says why.

A `Value` is a *signal* (one layer's values, as a linear function of what populations emit) and its *moments* (the
sample and the time of each copy of that layer in the tensor). A tensor is *tracked* if it depends on the model's input.

A network never sums over time: it gives a value at each step. So a mean over the steps keeps its signal, and only
changes its time to `Timeline.mean`. A sum over the steps is that mean, times their number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from spikerig.models.importers.builder import Signal
from spikerig.models.importers.tags import LayoutError, Value
from spikerig.models.importers.torch_layers import avg_pool2d
from spikerig.models.importers.tracer import Handler, Tracer
from spikerig.support.arrays import MAX_NEURONS, Shape
from spikerig.support.errors import UnsupportedError

_MAX_TERMS = 128  # a sum of more projections than this has been growing with each step of a loop
Axes = int | Sequence[int] | None


def _add(tracer: Tracer, input: Any, other: Any, alpha: float = 1) -> Value | Tensor:
    return _weighted_sum(tracer, input, 1, other, alpha)


def _sub(tracer: Tracer, input: Any, other: Any, alpha: float = 1) -> Value | Tensor:
    return _weighted_sum(tracer, input, 1, other, -alpha)


def _rsub(tracer: Tracer, input: Any, other: Any) -> Value | Tensor:
    return _weighted_sum(tracer, input, -1, other, 1)


def _weighted_sum(tracer: Tracer, left: Any, left_weight: float, right: Any, right_weight: float) -> Value | Tensor:
    """Return `left_weight * left + right_weight * right`, where one side may be a constant."""
    if not tracer.is_tracked(right):
        return _scale(tracer, left, left_weight, right_weight * right)
    if not tracer.is_tracked(left):
        return _scale(tracer, right, right_weight, left_weight * left)

    a, b = _read_operands(tracer, left, right)
    a = tracer.scale(a, left_weight)
    b = tracer.scale(b, right_weight)
    for earlier, addend in ((a, b), (b, a)):
        accumulated = _running_total(tracer, earlier, addend) or _leaky_total(tracer, earlier, addend)
        if accumulated:
            return accumulated
    terms, moments = _at_one_time(tracer, a, b)
    if sum(len(signal.terms) for signal in terms) > _MAX_TERMS:
        raise UnsupportedError("it keeps a state of its own from step to step, other than `decay * state + input`")
    return Value(tracer.once(tracer.builder.total, tracer.module_name, terms), moments)


def _scale(tracer: Tracer, x: Tensor, factor: Any, shift: Any = 0) -> Value | Tensor:
    """Return `x * factor + shift`, even if the steps or the samples come after the neurons in `x`."""
    constants = [torch.as_tensor(tracer.constant(constant)) for constant in (factor, shift)]
    shape = torch.broadcast_shapes(x.shape, *(constant.shape for constant in constants))
    if shape != x.shape:
        x = _traced(tracer, torch.broadcast_to, x, shape)
    order = _moment_axes_first(tracer, x)
    if order == sorted(order):
        return _scale_rows(tracer, _read_linear(tracer, x), *constants)
    moved = _traced(tracer, torch.permute, x, order)
    moved_constants = [constant.expand(shape).permute(order) for constant in constants]
    scaled = _scale_rows(tracer, _read_linear(tracer, moved), *moved_constants)
    result = torch.empty(moved.shape)
    tracer.write(result, scaled)
    return _traced(tracer, torch.permute, result, np.argsort(order).tolist())


def _scale_rows(tracer: Tracer, value: Value, factor: Tensor, shift: Tensor) -> Value:
    if value.signal.size == 1:  # the last axis of a constant may then be that of the samples
        return tracer.scale(value, factor.reshape(-1, *value.signal.shape), shift.reshape(-1, *value.signal.shape))
    return tracer.scale(value, factor, shift)


def _traced(tracer: Tracer, operation: Any, *arguments: Any) -> Tensor:
    with tracer:
        result: Tensor = operation(*arguments)
    return result


def with_neurons_last(tracer: Tracer, x: Tensor) -> Tensor:
    """Return `x` with its axes of steps and samples first, as the tracer reads them."""
    return _traced(tracer, torch.permute, x, _moment_axes_first(tracer, x))


def _moment_axes_first(tracer: Tracer, x: Tensor) -> list[int]:
    """Order the axes of `x` so that those of steps and samples come first."""
    moment_axes = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and not _is_neuron_axis(tracer, x, axis)]
    if not any(_is_neuron_axis(tracer, x, axis) for axis in range(max(moment_axes, default=0))):
        return list(range(x.ndim))
    return moment_axes + [axis for axis in range(x.ndim) if axis not in moment_axes]


def _is_neuron_axis(tracer: Tracer, x: Tensor, axis: int) -> bool:
    """Tell whether the neuron changes along an axis of `x`. Along the others, only the step or the sample does."""
    tags = tracer.twin(x)
    corner: list[Any] = [-1] * x.ndim
    corner[axis] = slice(None)
    neurons = tags[tuple(corner)] % MAX_NEURONS
    return bool((neurons != neurons[0]).any())


def _read_linear(tracer: Tracer, x: Tensor, row_shape: Shape | None = None) -> Value:
    return tracer.require_no_maximum(tracer.read(x, row_shape))


def _only_time(tracer: Tracer, value: Value) -> int | None:
    times = tracer.timeline.time_of(value.moments).unique()
    return int(times) if len(times) == 1 else None


def _running_total(tracer: Tracer, total: Value, addend: Value) -> Value | None:
    """Return `total + addend` if this is a loop that adds one signal's steps up in order. Otherwise return None."""
    timeline = tracer.timeline
    step = _only_time(tracer, addend)
    if not step or step >= timeline.n_steps or _only_time(tracer, total) != timeline.sum_of_first(step):
        return None
    if not _is_same_layer(tracer, total.signal, addend.signal, step):
        return None
    n_summed = step + 1
    if n_summed < timeline.n_steps:
        return _at_time(tracer, addend, timeline.sum_of_first(n_summed))
    return tracer.scale(_at_time(tracer, addend, timeline.mean), timeline.n_steps)


def _leaky_total(tracer: Tracer, faded: Value, addend: Value) -> Value | None:
    """Return `faded + addend` if this is a loop that computes `state = decay * state + x`. Otherwise return None."""
    step = _only_time(tracer, addend)
    if not step or step >= tracer.timeline.n_steps or _only_time(tracer, faded) != step - 1:
        return None
    if faded.signal not in tracer.scalings:
        return None
    state, decay = tracer.scalings[faded.signal]
    if (decay < 0).any() or (decay > 1).any():
        return None
    if step == 1 and not _is_same_layer(tracer, state, addend.signal, step):
        return None
    filtered = tracer.once(tracer.history.filtered, f"{addend.signal.name}.filter", addend.signal, decay)
    return Value(filtered, addend.moments) if step == 1 or state is filtered else None


def _is_same_layer(tracer: Tracer, earlier: Signal, later: Signal, step: int) -> bool:
    """Tell whether the signal that a layer has at `step` also stands for the one that it had at the first step."""
    if earlier is later or step != 1:
        return earlier is later
    try:
        _, corrections = tracer.history.settle({0: earlier, 1: later})
    except UnsupportedError:
        return False
    return not corrections


def _mul(tracer: Tracer, input: Any, other: Any) -> Value | Tensor:
    if not tracer.is_tracked(input):
        return _scale(tracer, other, input)
    if not tracer.is_tracked(other):
        return _scale(tracer, input, other)
    a, b = _read_operands(tracer, input, other)
    tracer.require_single_steps(a)
    factors, moments = _at_one_time(tracer, a, b)
    return Value(tracer.once(tracer.builder.multiply, tracer.module_name, *factors), moments)


def _div(tracer: Tracer, input: Any, other: Any) -> Value | Tensor:
    return _mul(tracer, input, 1 / tracer.constant(other))


def _neg(tracer: Tracer, input: Tensor) -> Value | Tensor:
    return _mul(tracer, input, -1)


def _read_operands(tracer: Tracer, left: Tensor, right: Tensor) -> tuple[Value, Value]:
    """Read the two sides of an elementwise operation, after broadcasting them to one shape."""
    shape = torch.broadcast_shapes(left.shape, right.shape)
    left, right = (_traced(tracer, torch.broadcast_to, x, shape) for x in (left, right))
    a = _read_linear(tracer, left)
    b = _read_linear(tracer, right, tuple(shape[a.moments.ndim :]))
    if (tracer.timeline.sample_of(a.moments) != tracer.timeline.sample_of(b.moments)).any():
        raise LayoutError("it combines different samples")
    return a, b


def _at_one_time(tracer: Tracer, a: Value, b: Value) -> tuple[list[Signal], Tensor]:
    """Return both signals as seen from the later one's time, and the moments of that time."""
    timeline = tracer.timeline
    a_time = timeline.time_of(a.moments)
    b_time = timeline.time_of(b.moments)
    a_time = torch.where(a_time == timeline.always, b_time, a_time)  # a still side takes the other's time
    b_time = torch.where(b_time == timeline.always, a_time, b_time)
    time = torch.maximum(a_time, b_time)
    leads = (a_time - b_time).unique()
    has_partial_sum = timeline.has_partial_sum(a.moments) or timeline.has_partial_sum(b.moments)
    if len(leads) > 1 or has_partial_sum or (leads.any() and (time >= timeline.n_steps).any()):
        raise LayoutError("it combines steps in a way that is neither a delay nor a sum over all of them")
    lead = int(leads)
    signals = [tracer.delayed(a.signal, max(-lead, 0)), tracer.delayed(b.signal, max(lead, 0))]
    return signals, timeline.at(time, timeline.sample_of(a.moments))


def _mean(tracer: Tracer, input: Tensor, dim: Axes = None, keepdim: bool = False, **options: Any) -> Tensor:
    axes = _axes(input, options.get("axis", dim))
    total = _sum(tracer, input, axes)
    return _traced(tracer, torch.div, total, math.prod(input.shape[axis] for axis in axes))


def _sum(tracer: Tracer, input: Tensor, dim: Axes = None, keepdim: bool = False, **options: Any) -> Tensor:
    """Sum over neurons first, and then over steps or over stacked layers."""
    axes = _axes(input, options.get("axis", dim))
    neuron_axes = [axis for axis in axes if _is_neuron_axis(tracer, input, axis)]
    x = _sum_neurons(tracer, input, neuron_axes) if neuron_axes else input
    for axis in axes:
        if x.shape[axis] == 1 and tracer.timeline.n_steps > 1:
            continue
        value = _over_steps(tracer, x, axis, tracer.timeline.mean)
        if value is None:
            with tracer:
                x = reduce(torch.add, x.split(1, axis))
        else:
            x = x.sum(axis, keepdim=True)
            tracer.write(x, tracer.scale(value, tracer.timeline.n_steps))
    return x


def _sum_neurons(tracer: Tracer, x: Tensor, axes: list[int]) -> Tensor:
    result = x.sum(axes, keepdim=True)
    value = _read_linear(tracer, x)
    shape = value.signal.shape
    if len(shape) == 3 and axes == [x.ndim - 2, x.ndim - 1]:
        tracer.write(result, avg_pool2d(tracer, x, shape[1:], divisor_override=1))
        return result
    summed_shape = tuple(result.shape[-len(shape) :])
    tracer.write(result, Value(tracer.once(_summed, tracer, value.signal, summed_shape), value.moments))
    return result


def _summed(tracer: Tracer, x: Signal, shape: Shape) -> Signal:
    """Sum `x` over the axes that have a length of 1 in `shape`."""
    targets = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), x.shape).ravel()
    matrix = sparse.csr_array((np.ones(x.size), (targets, np.arange(x.size))))
    return tracer.builder.sparse(tracer.module_name, x, matrix)


def _max(tracer: Tracer, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Value:
    axes = [] if isinstance(dim, Tensor) else _axes(input, options.get("axis", dim))
    value = _over_steps(tracer, input, axes[0], tracer.timeline.maximum) if len(axes) == 1 else None
    if value is None:
        tracer.raise_if_refused(input)
        raise UnsupportedError("it takes a maximum over something other than all the steps, or a pooling window")
    return value


def _over_steps(tracer: Tracer, x: Tensor, axis: int, time: int) -> Value | None:
    """If `axis` runs through all steps, return the value of `x` without that axis, at `time`. Otherwise None."""
    if x.shape[axis] != tracer.timeline.n_steps or _is_neuron_axis(tracer, x, axis):
        return None
    value = _read_linear(tracer, _traced(tracer, torch.movedim, x, axis, 0))
    if not value.moments.ndim or not tracer.timeline.is_every_step(value.moments):
        return None
    return _at_time(tracer, Value(value.signal, value.moments[0]), time)


def _axes(x: Tensor, dim: Axes) -> list[int]:
    given = np.arange(x.ndim) if dim is None else np.ravel(dim)
    return sorted(int(axis) % x.ndim for axis in given)


def _at_time(tracer: Tracer, value: Value, time: int) -> Value:
    return Value(value.signal, tracer.timeline.at(time, tracer.timeline.sample_of(value.moments)))


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("add", "iadd", "radd"), _add),
    **dict.fromkeys(("sub", "isub", "subtract"), _sub),
    **dict.fromkeys(("mul", "imul", "rmul", "multiply"), _mul),
    **dict.fromkeys(("div", "divide", "idiv", "itruediv", "truediv", "true_divide"), _div),
    **dict.fromkeys(("max", "amax"), _max),
    "rsub": _rsub,
    "neg": _neg,
    "mean": _mean,
    "sum": _sum,
}
