"""The GPU's kernels for `triton_neuron.py`, in Triton.

An array is (steps, rows, channels), where a row is one pixel of one sample. `x` may have only one step, if it is
constant in time. A *tile* is a few rows by a few channels, which one program takes through all the steps in its
registers. The first axis of a launch's grid runs over the rows, and the second over the channels.

Triton reads a parameter's annotation, and takes any but `tl.constexpr` for a value that is known only at run time.
"""

from __future__ import annotations

import math

import triton
import triton.language as tl

from spikerig.models.kernels.training_neuron import ATAN_ALPHA, SIGMOID_ALPHA, THRESHOLD

TILE_ROWS = 16
TILE_CHANNELS = 64

# A kernel may read only those globals that are marked as constant.
_TILE_ROWS = tl.constexpr(TILE_ROWS)
_TILE_CHANNELS = tl.constexpr(TILE_CHANNELS)
_THRESHOLD = tl.constexpr(THRESHOLD)
_ATAN_ALPHA = tl.constexpr(ATAN_ALPHA)
_SIGMOID_ALPHA = tl.constexpr(SIGMOID_ALPHA)
_PI = tl.constexpr(math.pi)


@triton.jit
def forward(
    x: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    shortcut: tl.tensor,
    out: tl.tensor,
    n_rows: int,
    n_channels: int,
    x_stride: int,
    stride: int,
    decay: float,
    n_steps: tl.constexpr,
    gives_rate: tl.constexpr,
) -> None:
    """Fill `out` with the spikes for the drive `x * scale + shift`, plus the `shortcut` unless that is None.

    `stride` is the distance between steps. `x_stride` is the same for `x`, or 0 if `x` is constant.
    With `gives_rate`, `out` has one step, for the mean of the spikes.
    """
    offsets, is_inside = _tile(tl.program_id(0), n_rows, n_channels)
    x_offsets = offsets
    scale = _load_channels(scales, n_channels)
    shift = _load_channels(shifts, n_channels)
    kept = tl.zeros((_TILE_ROWS, _TILE_CHANNELS), tl.float32)
    n_spikes = tl.zeros_like(kept)
    for _ in tl.static_range(n_steps):
        voltage = kept + (_load(x + x_offsets, is_inside) * scale + shift)
        kept = voltage * _kept_share(voltage, decay)
        spikes = (voltage >= _THRESHOLD).to(tl.float32)
        x_offsets += x_stride
        if gives_rate:
            n_spikes += spikes
        else:
            _emit(spikes, shortcut, out, offsets, is_inside)
            offsets += stride
    if gives_rate:
        _emit(n_spikes / n_steps, shortcut, out, offsets, is_inside)


@triton.jit
def _emit(values: tl.tensor, shortcut: tl.tensor, out: tl.tensor, offsets: tl.tensor, is_inside: tl.tensor) -> None:
    if shortcut is not None:
        values += _load(shortcut + offsets, is_inside)
    tl.store(out + offsets, values, mask=is_inside)


@triton.jit
def backward(
    x: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    grad_out: tl.tensor,
    grad_drive: tl.tensor,
    sums: tl.tensor,
    n_rows: int,
    n_channels: int,
    stride: int,
    spike_size: float,
    decay: float,
    n_steps: tl.constexpr,
    is_constant: tl.constexpr,
    uses_sigmoid: tl.constexpr,
    gives_rate: tl.constexpr,
) -> None:
    """Fill in `grad_drive`, which is shaped like `x`, and `sums`, which is (programs, 2, channels).

    Each program takes many tiles. Its two sums over them are those of `grad_drive` and of `grad_drive * x`.
    `spike_size` is what a spike adds to the output: 1, or 1 / steps in a rate.
    """
    scale = _load_channels(scales, n_channels)
    shift = _load_channels(shifts, n_channels)
    zeros = tl.zeros((_TILE_ROWS, _TILE_CHANNELS), tl.float32)
    grad_shift = zeros
    grad_scale = zeros
    for tile_number in range(tl.program_id(0), tl.cdiv(n_rows, _TILE_ROWS), tl.num_programs(0)):
        offsets, is_inside = _tile(tile_number, n_rows, n_channels)
        _, grad_sum, weighted_sum = _from_this_step_on(
            x + offsets,
            grad_out + offsets,
            grad_drive + offsets,
            is_inside,
            scale,
            shift,
            zeros,
            stride,
            spike_size,
            decay,
            n_steps,
            is_constant,
            uses_sigmoid,
            gives_rate,
        )
        if is_constant:  # a constant drive collects every step's gradient
            tl.store(grad_drive + offsets, grad_sum, mask=is_inside)
        grad_shift += grad_sum
        grad_scale += weighted_sum

    channels = _channels()
    own_sums = sums + tl.program_id(0) * 2 * n_channels + channels
    tl.store(own_sums, tl.sum(grad_shift, axis=0), mask=channels < n_channels)
    tl.store(own_sums + n_channels, tl.sum(grad_scale, axis=0), mask=channels < n_channels)


@triton.jit
def through_batch_norm(
    x: tl.tensor,
    grad: tl.tensor,
    scales: tl.tensor,
    means: tl.tensor,
    grad_shifts: tl.tensor,
    slopes: tl.tensor,
    n_rows: int,
    n_channels: int,
) -> None:
    """Turn `grad` from the gradient of a batch norm's output into that of its input `x`. The steps count as rows here.

    The batch's mean and variance depend on `x` too, which takes a straight line in `x` off the gradient.
    """
    offsets, is_inside = _tile(tl.program_id(0), n_rows, n_channels)
    centred = _load(x + offsets, is_inside) - _load_channels(means, n_channels)
    line = (_load_channels(grad_shifts, n_channels) + centred * _load_channels(slopes, n_channels)) / n_rows
    grad_x = (_load(grad + offsets, is_inside) - line) * _load_channels(scales, n_channels)
    tl.store(grad + offsets, grad_x, mask=is_inside)


@triton.jit
def _from_this_step_on(
    x: tl.tensor,
    grad_out: tl.tensor,
    grad_drive: tl.tensor,
    is_inside: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    kept: tl.tensor,
    stride: int,
    spike_size: float,
    decay: float,
    n_steps_left: tl.constexpr,
    is_constant: tl.constexpr,
    uses_sigmoid: tl.constexpr,
    gives_rate: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Charge the neurons on the way into the recursion, and find their gradients on the way out.

    The compiler unrolls it, so no voltage is ever stored. The pointers are at this step, and `kept` is what remains of
    the last step's voltage. It returns the gradient of this step's drive, the sum of such gradients from this step on,
    and their sum weighted by `x`.
    """
    value = _load(x, is_inside)
    voltage = kept + (value * scale + shift)
    grad = _load(grad_out, is_inside) * spike_size * _surrogate_slope(voltage, uses_sigmoid)
    grad_sum = tl.zeros_like(grad)
    weighted_sum = tl.zeros_like(grad)
    if n_steps_left > 1:
        kept_share = _kept_share(voltage, decay)
        grad_next, grad_sum, weighted_sum = _from_this_step_on(
            x if is_constant else x + stride,
            grad_out if gives_rate else grad_out + stride,
            grad_drive + stride,
            is_inside,
            scale,
            shift,
            voltage * kept_share,
            stride,
            spike_size,
            decay,
            n_steps_left - 1,
            is_constant,
            uses_sigmoid,
            gives_rate,
        )
        grad += grad_next * kept_share
    if not is_constant:
        tl.store(grad_drive, grad, mask=is_inside)
    return grad, grad_sum + grad, weighted_sum + grad * value


@triton.jit
def _kept_share(voltage: tl.tensor, decay: float) -> tl.tensor:
    """Return the share of a voltage that reaches the next step. A spike resets it to zero."""
    return tl.where(voltage >= _THRESHOLD, 0.0, decay)


@triton.jit
def _surrogate_slope(voltage: tl.tensor, uses_sigmoid: tl.constexpr) -> tl.tensor:
    """Return what stands in for the derivative of a spike with respect to the voltage."""
    excess = voltage - _THRESHOLD
    if uses_sigmoid:
        sigmoid = tl.sigmoid(excess * _SIGMOID_ALPHA)
        slope = sigmoid * (1 - sigmoid) * _SIGMOID_ALPHA
    else:
        z = excess * (_PI * _ATAN_ALPHA / 2)
        slope = 1 / (1 + z * z) * (_ATAN_ALPHA / 2)
    return slope


@triton.jit
def _tile(number: int, n_rows: int, n_channels: int) -> tuple[tl.tensor, tl.tensor]:
    """Return where each neuron of a tile is within a step, and whether it lies inside the array."""
    rows = tl.cast(number, tl.int64) * _TILE_ROWS + tl.arange(0, _TILE_ROWS)[:, None]
    channels = _channels()[None, :]
    return rows * n_channels + channels, (rows < n_rows) & (channels < n_channels)


@triton.jit
def _channels() -> tl.tensor:
    return tl.program_id(1) * _TILE_CHANNELS + tl.arange(0, _TILE_CHANNELS)


@triton.jit
def _load_channels(values: tl.tensor, n_channels: int) -> tl.tensor:
    """Load one number for each of this program's channels, as a row that broadcasts over a tile."""
    channels = _channels()
    return _load(values + channels, channels < n_channels)[None, :]


@triton.jit
def _load(pointers: tl.tensor, is_inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=is_inside, other=0).to(tl.float32)
