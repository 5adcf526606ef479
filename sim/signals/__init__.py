"""A network's input: checked against its ports, and encoded once for every backend.

A *port* is an input population. *Inputs* are what a user gives. *Signals* are what populations emit, which for a port
is its input after the offset and the scale. A signal that is the same at every step, as a still picture is, holds only
one step in memory. Backends ask `is_constant` to save work on such a signal.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from spikerig.models.ir.network import Network
from spikerig.models.neurons import Input
from spikerig.support.arrays import Array, as_finite, is_whole
from spikerig.support.errors import InputError
from spikerig.support.text import counted

# What a user passes: one array, or one for each port by name.
Inputs: TypeAlias = ArrayLike | Mapping[str, ArrayLike]
# What populations emit, by name, as (samples, steps, *shape).
Signals: TypeAlias = dict[str, Array]

_VALUES_AT_ONCE = 2**14  # larger float64 copies would each need fresh pages from the system, which is slow
_FIRST_STEPS = 64  # compared first, since input that varies at all nearly always varies this early
_BYTE_MAX = 255
_RANDOM_STEPS = 100  # the length of random input, for a network that does not state its `steps`
_FAINT = 0.01  # input is faint if it stays within this share of the largest magnitude that its port takes
_ENOUGH_VALUES = 16  # with fewer, faint input may be chance


def signal_dtype(net: Network, name: str) -> DTypeLike:
    """Return the type in which a population's activity is passed around and recorded."""
    if net[name].emits_spikes:
        return np.uint8
    return np.int32 if net.integer else np.float64


def is_constant(x: Array) -> bool:
    """Tell whether an array of (samples, steps, ...) is one step that NumPy's broadcasting repeats."""
    return bool(x.strides[1] == 0)


def distinct_steps(x: Array) -> Array:
    """Return an array of (samples, steps, ...) as it is or, if it is constant, with only its first step."""
    return x[:, :1] if is_constant(x) else x


def repeated(x: Array, n_steps: int) -> Array:
    """Return a read-only view in which an array of (samples, 1, ...) is constant for `n_steps`."""
    shape = (len(x), n_steps, *x.shape[2:])
    if not x.flags.c_contiguous or x.dtype.kind not in "biuf":
        return np.broadcast_to(x, shape)
    view = np.ndarray(shape, x.dtype, x, strides=(x.strides[0], 0, *x.strides[2:]))  # this is several times quicker
    view.flags.writeable = False
    return view


def extent(signals: Mapping[str, Array]) -> tuple[int, int]:
    """Return the number of samples and of steps."""
    n_samples, n_steps = next(iter(signals.values())).shape[:2]
    return n_samples, n_steps


def describe_axes(shape: Sequence[int], has_steps: bool, lengths: Array | None = None) -> str:
    """Say how an array's axes are read, as in "200 samples of 100 steps of 140 values".

    The first axis of `shape` counts the samples. If `has_steps`, the second is time.
    `lengths` are the samples' own numbers of steps, if the array is padded.
    """
    n_samples, *rest = shape
    n_steps = rest.pop(0) if has_steps else None
    sizes = "x".join(map(str, rest))
    if lengths is not None and lengths.min() < lengths.max():
        return f"{counted(n_samples, 'sample')} of {lengths.min():,} to {lengths.max():,} steps of {sizes} values"
    if n_steps is not None:
        return f"{counted(n_samples, 'sample')} of {counted(n_steps, 'step')} of {sizes} values"
    if len(rest) > 1:
        return f"{counted(n_samples, 'still picture')} of {sizes}"
    return f"{counted(n_samples, 'still sample')} of {sizes} values"


def by_port(net: Network, inputs: Inputs) -> dict[str, Array]:
    """Name each array of `inputs` after its port. One bare array is for a network that has only one port."""
    named = inputs if isinstance(inputs, Mapping) else {next(iter(net.inputs)): inputs}
    if named.keys() != net.inputs.keys():
        raise InputError(f"The network takes one array for each of its inputs, by name: {', '.join(net.inputs)}.")
    try:
        return {name: np.asarray(named[name]) for name in net.inputs}
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"The input is not an array: {error}") from None


def encode(net: Network, inputs: Inputs) -> Signals:
    """Check the shape and the range of `inputs`, and return what the network's ports emit."""
    arrays = shaped(net, inputs)
    encoded = {name: encode_port(net, name, x) for name, x in arrays.items()}
    check_units(net, arrays)
    return encoded


def check_units(net: Network, arrays: Mapping[str, Array]) -> None:
    """Refuse input that is in other units than its port, such as pixels from 0 to 1 in a port for 0 to 255.

    Such input is within the port's range, but never leaves the hundredth of it that is nearest to zero.
    `arrays` must be the whole input, since one piece of it may well be dark or quiet.
    """
    for name, port in net.inputs.items():
        if port.kind == "spikes" or port.counts:
            continue
        x = distinct_steps(arrays[name])
        if _is_faint(x, port) and _suggests_wrong_units(x, port, net.integer):
            if _takes_pixels(port) and x.max() <= 1:
                cause = f"Pixels from 0 to 1 must be multiplied by {port.high:g}."
            else:
                cause = "It is probably in other units than the network was made for: scale it to that range."
            raise InputError(
                f"The input '{name}' takes values from {port.low:g} to {port.high:g}, "
                f"but has only {x.min():g} to {x.max():g}, which is almost none of that range. {cause}"
            )


def is_dark_step(port: Input, high: float) -> bool:
    """Tell whether `check_units` might refuse a single step whose greatest value is `high`, if it has fractions."""
    return _takes_pixels(port) and high <= _FAINT * port.high


def _is_faint(x: Array, port: Input) -> bool:
    """Tell whether many values, not all alike, are all near zero. The scan stops at the first sample that is not."""
    if x.size < _ENOUGH_VALUES or x.dtype.kind not in "biuf":
        return False
    near_zero = _FAINT * max(abs(port.low), abs(port.high))
    if abs(x.item(x.size // 2)) > near_zero:  # one value nearly always settles it
        return False
    is_near_zero = all(-near_zero <= sample.min() and sample.max() <= near_zero for sample in x)
    return is_near_zero and bool(x.min() < x.max())


def _suggests_wrong_units(x: Array, port: Input, integer: bool) -> bool:
    """Tell whether faint input shows a mistake, and not just a generous range or a quiet moment."""
    has_fractions = not all(is_whole(sample) for sample in x)
    if _takes_pixels(port) and has_fractions:
        return True
    if x.shape[:2] == (1, 1):  # one step of a closed loop, or one dark picture
        return False
    if port.is_identity:  # the network takes the values as they are, unless it has to round them
        return integer and has_fractions
    return True


def _takes_pixels(port: Input) -> bool:
    return port.low == 0 and port.high in (2**8 - 1, 2**16 - 1)


def shaped(net: Network, inputs: Inputs) -> dict[str, Array]:
    """View each port's input as (samples, steps, *shape), without reading it."""
    arrays = {name: _with_steps(net, name, x) for name, x in by_port(net, inputs).items()}
    if len({x.shape[:2] for x in arrays.values()}) > 1:
        raise InputError("The inputs differ in their number of samples or steps.")
    return arrays


def random_inputs(net: Network, n_samples: int, seed: int) -> dict[str, Array]:
    """Draw `n_samples` samples from the ports' declared ranges, for a check that has no data."""
    rng = np.random.default_rng(seed)
    n_steps = net.steps or _RANDOM_STEPS
    inputs = {}
    for name, port in net.inputs.items():
        draws = rng.random((n_samples, n_steps, *port.shape))
        if port.rate.any():
            inputs[name] = (draws < port.rate).astype(np.uint8)
        elif port.kind == "spikes":
            rates = np.linspace(0.1, 0.6, n_samples)  # each sample is busier than the one before
            inputs[name] = np.stack([sample < rate for sample, rate in zip(draws, rates, strict=True)], dtype=np.uint8)
        else:
            values = port.low + draws * (port.high - port.low)
            inputs[name] = values.clip(port.low, port.high)
    return inputs


def digest(signals: Mapping[str, Array]) -> str:
    """Return a SHA-256 of the encoded input."""
    sha = hashlib.sha256()
    for name in sorted(signals):
        sha.update(repr(signals[name].shape).encode())
        for sample in signals[name]:
            sha.update(sample.tobytes())
    return sha.hexdigest()


def _with_steps(net: Network, name: str, x: Array) -> Array:
    """Check the shape of one port's input. Still samples are repeated for the network's steps."""
    shape = net[name].shape
    if net.steps and x.shape[1:] == shape:
        x = repeated(x[:, None], net.steps)
    if x.shape[2:] != shape:
        sizes = ", ".join(map(str, shape))
        still = f" or (samples, {sizes})" if net.steps else ""
        raise InputError(f"The input '{name}' must have shape (samples, steps, {sizes}){still}, not {x.shape}.")
    if not x.size:
        raise InputError(f"The input '{name}' is empty: its shape is {x.shape}.")
    return x


def encode_port(net: Network, name: str, x: Array) -> Array:
    """Check the range of `x`, which is (samples, steps, *shape) for the port `name`, and return the port's signal."""
    port = net.inputs[name]
    values = x[:, :1] if _repeats_its_first_step(x) else x
    _check_range(name, port, as_finite(values, f"The input '{name}'"))
    encoded = np.empty(values.shape, signal_dtype(net, name))
    samples_at_once = max(_VALUES_AT_ONCE // values[0].size, 1)
    for first in range(0, len(values), samples_at_once):
        samples = slice(first, first + samples_at_once)
        chunk = np.ascontiguousarray(values[samples])  # arithmetic on transposed pictures is several times slower
        encoded[samples] = chunk if port.emits_spikes else port.encode(chunk, net.integer)
    if values.shape[1] == 1:
        return repeated(encoded, x.shape[1])
    encoded.flags.writeable = False
    return encoded


def _repeats_its_first_step(x: Array) -> bool:
    if is_constant(x):
        return True
    begins_constant = all((sample[:_FIRST_STEPS] == sample[0]).all() for sample in x)
    return begins_constant and (x.shape[1] <= _FIRST_STEPS or all((sample == sample[0]).all() for sample in x))


def _check_range(name: str, port: Input, values: Array) -> None:
    if values.dtype == np.uint8 and port.low <= 0 and port.high >= _BYTE_MAX:
        return
    low = values.min()
    high = values.max()
    if port.emits_spikes and not (low >= 0 and high <= 1 and is_whole(values)):
        raise InputError(f"The input '{name}' takes spikes, 0 or 1, but has other values, from {low:g} to {high:g}.")
    if float(low) < port.low or float(high) > port.high:
        raise InputError(
            f"The input '{name}' takes values from {port.low:g} to {port.high:g}, but has {low:g} to {high:g}."
        )
