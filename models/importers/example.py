"""The example batch on which a torch module is traced, and the input port that it suggests.

A *port* is a network's input population. It declares whether the input is spikes, or values within some range.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from spikerig.models.neurons import Input
from spikerig.support.arrays import Array, Shape, as_count, as_finite, is_whole
from spikerig.support.errors import InputError

_MAX_STEPS = 4096
_PIXEL_MAX = 255
_MAX_COLOURS = 3  # in four axes, an axis 1 that is no longer than this is never taken for time
_VALUES_PER_PIECE = 2**16  # of input at one step. A trace keeps every layer's tensors, so it takes few samples
_SAMPLES_PER_PIECE = (2, 32)  # the least and the most
_RANGE_MARGIN = 1.25  # a guessed range leaves this much room for values that the example lacks


@dataclass(frozen=True)
class Example:
    """A batch of input.

    Attributes:
        values: Frames as (samples, steps, *shape), or still input as (samples, *shape).
        n_steps: The number of steps for which each sample runs.
        has_time_axis: Whether the values are frames.
    """

    values: Array
    n_steps: int
    has_time_axis: bool

    @property
    def shape(self) -> Shape:
        """The shape of one sample at one step."""
        return self.values.shape[2:] if self.has_time_axis else self.values.shape[1:]

    def first_piece(self) -> Example:
        """Return as many of the first samples as can be traced at once."""
        n_samples = np.clip(_VALUES_PER_PIECE // math.prod(self.shape), *_SAMPLES_PER_PIECE)
        return replace(self, values=self.values[:n_samples])


def readings_of(batch: Any, steps: int | None) -> list[Example]:
    """Check a tensor or an array, and return the ways in which its axes can be read, with the likeliest first.

    Axis 1 is time if `steps` allows that. This is likely in (N, T, F) and (N, T, C, H, W), and less so in four axes.
    A still reading has `n_steps` of 0 if `steps` is not given, since the model may loop over time itself.
    """
    if isinstance(batch, Tensor):
        batch = batch.detach().cpu().double().numpy()
    values = as_finite(batch, "The example")
    if values.ndim < 2 or not values.size:
        raise InputError(f"The example must be a batch of images or of frames in time, not shape {values.shape}.")

    n_frames = values.shape[1]
    frames = Example(values, n_frames, has_time_axis=True)
    if values.ndim >= 5:
        if steps not in (None, n_frames):
            raise InputError(
                f"Frames are (samples, steps, C, H, W), so {values.shape} has {n_frames} steps, not {steps}."
            )
        return [frames]
    still = Example(values, 0 if steps is None else as_count(steps, "steps", 1, _MAX_STEPS), has_time_axis=False)
    if values.ndim == 2 or steps not in (None, n_frames):
        return [still]
    if values.ndim == 3:
        return [frames, still]
    return [still, frames] if n_frames > _MAX_COLOURS else [still]


def port_for(example: Example, input_range: tuple[float, float] | None, mean: ArrayLike, std: ArrayLike) -> Input:
    """Return an input port that takes the example, and emits `(x - mean) / std`.

    Args:
        example: The example. If it is binary and nothing else is asked for, the port takes spikes.
        input_range: The least and the greatest value that the port takes. Without it, they are guessed.
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
    """
    per_channel = (-1,) + (1,) * (len(example.shape) - 1)
    means = np.reshape(mean, per_channel)
    deviations = np.reshape(std, per_channel)
    if (deviations <= 0).any():
        raise InputError("std must be positive.")

    values = example.values
    normalises = means.any() or (deviations != 1).any()
    is_binary = is_whole(values) and values.min() == 0 and values.max() == 1
    if is_binary and not normalises and not input_range:
        return Input(example.shape)

    counts = example.has_time_axis and is_whole(values)  # whole numbers in frames are taken for counts of events
    low, high = input_range or _guess_range(values, counts)
    return Input(example.shape, kind="values", low=low, high=high, offset=means, scale=1 / deviations, counts=counts)


def _guess_range(values: Array, are_counts: bool) -> tuple[float, float]:
    """Return 0 to 1 or 0 to 255 if the values suggest it. Otherwise go to a power of two, with room to spare."""
    low = float(values.min())
    high = float(values.max())
    if low >= 0 and high <= 1:
        return 0, 1
    fills_a_byte = low >= 0 and _PIXEL_MAX // 2 < high <= _PIXEL_MAX
    if fills_a_byte and is_whole(values) and not are_counts:
        return 0, _PIXEL_MAX
    bound = 2.0 ** math.ceil(math.log2(_RANGE_MARGIN * max(-low, high, 1)))
    return (-bound, bound) if low < 0 else (0, bound)
