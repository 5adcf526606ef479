"""The four kinds of static projection. Each is a linear map from one population to another, with a delay.

*Static* means that the weights do not learn. A projection's *ends* are its source and target populations.

Neurons are numbered in C order, so a dense or sparse projection flattens its ends as torch does. A projection
knows its ends only by name, so its methods take the shapes of those populations, as `source` and `target`.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy import sparse

from spikerig.support.arrays import (
    MAX_NEURONS,
    Array,
    Parameter,
    Shape,
    as_count,
    as_finite,
    as_weights,
    frozen,
    is_whole,
    per_neuron,
)
from spikerig.support.errors import InputError, UnsupportedError

MAX_DELAY = 4096
_MAX_EXPONENT = 23  # at any larger exponent, even a weight of 1 overflows the chip's 24 bits
_MAX_GEOMETRY = 2**15  # of a convolution's stride, padding and dilation


@dataclass(frozen=True, eq=False)
class Projection(ABC):
    """What `source` emits at step t reaches `target` at t + `delay`, times `weight * 2**exponent`.

    Attributes:
        source: The name of the population that sends.
        target: The name of the population that receives.
        weight: The weights, laid out as each kind says. They are held read-only, as int16 if that loses nothing.
        delay: The number of steps that delivery takes. With 0, it happens within the step.
        exponent: The power of two by which the chip scales the weights. It is usually 0 in a float network.
    """

    source: str
    target: str
    weight: Parameter
    _: KW_ONLY
    delay: int = 0
    exponent: int = 0

    def __post_init__(self) -> None:
        self._set(weight=as_weights(self.weight, f"The weight of {self}"))
        self._set(delay=as_count(self.delay, f"The delay of {self}", most=MAX_DELAY))
        self._set(exponent=as_count(self.exponent, f"The exponent of {self}", most=_MAX_EXPONENT))

    def __str__(self) -> str:
        return f"{self.source} -> {self.target}"

    @property
    def extreme_weights(self) -> Array:
        """The furthest from zero that each weight can get during a run."""
        return np.asarray(self.weight)

    @property
    def longest_delay(self) -> int:
        """The number of steps that the slowest synapse takes."""
        return self.delay

    def by_delay(self) -> list[Projection]:
        """Return projections that together do what this one does, and in each of which all synapses share a delay."""
        return [self]

    @abstractmethod
    def fits(self, source: Shape, target: Shape) -> bool:
        """Tell whether the weights join populations of these shapes."""

    @abstractmethod
    def matrix(self, source: Shape, target: Shape) -> sparse.csr_array:
        """Return the weights, without the exponent, as a (target size, source size) matrix."""

    @abstractmethod
    def apply(self, x: Array, target: Shape) -> Array:
        """Return `W x`, without the exponent, as (samples, *target). `x` is (samples, *source) in float64."""

    @abstractmethod
    def sum_by_target(self, values: Array, target: Shape) -> Array:
        """Sum `values`, which are shaped like the weights, over the synapses into each neuron.

        The result broadcasts to `target`. A convolution counts its whole kernel, even where that lies in the padding.
        """

    def n_synapses(self, source: Shape, target: Shape) -> int:
        """Count the synapses, whether or not their weight is zero."""
        return int(self.weight.size)

    def _set(self, **values: object) -> None:
        """Put checked values in place of the given ones, while the frozen dataclass is being made."""
        vars(self).update(values)


@dataclass(frozen=True, eq=False)
class Dense(Projection):
    """All to all, with `weight[target neuron, source neuron]`.

    Example:
        >>> Dense("in", "hidden", np.ones((128, 784)))
    """

    def fits(self, source: Shape, target: Shape) -> bool:
        return bool(self.weight.shape == (math.prod(target), math.prod(source)))

    def matrix(self, source: Shape, target: Shape) -> sparse.csr_array:
        return sparse.csr_array(self.weight)

    def apply(self, x: Array, target: Shape) -> Array:
        n_samples = len(x)
        sums = x.reshape(n_samples, -1) @ self.weight.T
        return np.reshape(sums, (n_samples, *target))

    def sum_by_target(self, values: Array, target: Shape) -> Array:
        return np.reshape(values.sum(axis=1), target)


@dataclass(frozen=True, eq=False)
class OneToOne(Projection):
    """Neuron i to neuron i, with one weight or an array that broadcasts to the target's shape."""

    weight: Parameter = 1

    def fits(self, source: Shape, target: Shape) -> bool:
        if math.prod(source) != math.prod(target) or self.weight.ndim > len(target):
            return False
        last_axes_first = zip(reversed(self.weight.shape), reversed(target), strict=False)
        return all(weight_size in (1, target_size) for weight_size, target_size in last_axes_first)

    def matrix(self, source: Shape, target: Shape) -> sparse.csr_array:
        return sparse.diags_array(per_neuron(self.weight, target), format="csr", dtype=self.weight.dtype)

    def apply(self, x: Array, target: Shape) -> Array:
        return np.asarray(x.reshape(len(x), *target) * self.weight)

    def sum_by_target(self, values: Array, target: Shape) -> Array:
        return values

    def n_synapses(self, source: Shape, target: Shape) -> int:
        return math.prod(target)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sparse(Projection):
    """Synapse k joins source neuron `pre[k]` to target neuron `post[k]`. No pair may come twice.

    The synapses are kept sorted by `post`, and then by `pre`.

    Example:
        >>> Sparse("in", "hidden", [0.5, -1.0], pre=[0, 3], post=[1, 1])
    """

    pre: Array
    post: Array

    def __post_init__(self) -> None:
        super().__post_init__()
        pre = as_finite(self.pre, f"The indices of {self}")
        post = as_finite(self.post, f"The indices of {self}")
        if not (pre.ndim == 1 and pre.shape == post.shape == self.weight.shape):
            raise InputError(f"{self} needs one pre index, one post index and one weight for each synapse.")
        if not (_are_neuron_numbers(pre) and _are_neuron_numbers(post)):
            raise InputError(f"The indices of {self} must be neuron numbers.")

        pair_numbers = post.astype(np.int64) * MAX_NEURONS + pre.astype(np.int64)
        distinct_pairs, order = np.unique(pair_numbers, return_index=True)
        if len(distinct_pairs) < len(pair_numbers):
            raise InputError(f"{self} joins a pair of neurons twice: add the two weights.")
        self._set(pre=frozen(pre[order].astype(np.int32)))
        self._set(post=frozen(post[order].astype(np.int32)))
        self._set(weight=frozen(self.weight[order]))

    @classmethod
    def from_matrix(
        cls, source: str, target: str, matrix: Array | sparse.sparray, *, delay: int = 0, exponent: int = 0
    ) -> Sparse:
        """Make a projection from the non-zero entries of `matrix`, which is (target size, source size)."""
        post, pre, weight = sparse.find(matrix)
        return cls(source, target, weight, pre=pre, post=post, delay=delay, exponent=exponent)

    def fits(self, source: Shape, target: Shape) -> bool:
        return bool(self.pre.max(initial=0) < math.prod(source) and self.post.max(initial=0) < math.prod(target))

    def matrix(self, source: Shape, target: Shape) -> sparse.csr_array:
        shape = (math.prod(target), math.prod(source))
        return sparse.csr_array((self.weight, (self.post, self.pre)), shape=shape)

    def apply(self, x: Array, target: Shape) -> Array:
        sent = x.reshape(len(x), -1)[:, self.pre] * self.weight
        return np.stack([self.sum_by_target(sample, target) for sample in sent])

    def sum_by_target(self, values: Array, target: Shape) -> Array:
        return np.bincount(self.post, values, math.prod(target)).reshape(target)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Projection):
    """A 2-D cross-correlation over (C, H, W) with zero padding, laid out as torch's `conv2d`.

    Attributes:
        weight: The kernels, as (output channels, input channels / groups, height, width).
        stride: The distance between the places at which the kernel is applied, as (rows, columns) or one number.
        padding: The number of zeros on each side of the source, in the same form.
        dilation: The distance between the pixels that the kernel reads, in the same form.
        groups: The number of blocks into which the channels are split. Each output block sees one input block.
    """

    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(stride=_as_pair(self.stride, f"The stride of {self}", least=1))
        self._set(padding=_as_pair(self.padding, f"The padding of {self}", least=0))
        self._set(dilation=_as_pair(self.dilation, f"The dilation of {self}", least=1))
        self._set(groups=as_count(self.groups, f"The groups of {self}", least=1))
        if self.weight.ndim != 4 or not self.weight.size or len(self.weight) % self.groups != 0:
            raise InputError(f"The weight of {self} must be (out, in / groups, height, width).")

    @classmethod
    def padded(cls, name: str, weight: Array, stride: Any, padding: Any, dilation: Any, groups: int) -> Conv:
        """Make a convolution for an importer, which will give it its ends later. Until then, errors call it `name`.

        The other arguments are the fields, but `padding` may also be "same" or "valid", as in torch and NIR.
        """
        if isinstance(padding, str):
            padding = _same_padding(weight, dilation) if padding == "same" else 0
        return cls("its input", name, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)

    def output_shape(self, source: Shape) -> Shape:
        """Return the shape that this convolution makes of `source`."""
        _, height, width = source
        return (len(self.weight), self._output_length(height, axis=0), self._output_length(width, axis=1))

    def fits(self, source: Shape, target: Shape) -> bool:
        n_channels = self.weight.shape[1] * self.groups
        return len(source) == 3 and source[0] == n_channels and target == self.output_shape(source)

    def taps(self, source: Shape) -> Array:
        """Return the pixel of `source` that each position of the kernel reads, as (output pixels, kernel positions).

        Pixels are numbered row by row within one channel. A position that lies in the padding reads -1.
        """
        _, height, width = source
        rows = self._places_read(height, axis=0)
        columns = self._places_read(width, axis=1)
        # Both are spread over four axes: output row, output column, kernel row and kernel column.
        row = rows[:, None, :, None]
        column = columns[None, :, None, :]
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixels = np.where(is_inside, row * width + column, -1)
        return pixels.reshape(len(rows) * len(columns), -1).astype(np.int32)

    def matrix(self, source: Shape, target: Shape) -> sparse.csr_array:
        n_outputs, group_inputs = self.weight.shape[:2]  # in channels
        taps = self.taps(source)  # the source pixel that each kernel position reads, for each output pixel
        n_pixels, n_positions = taps.shape
        channel_size = math.prod(source[1:])

        # List the synapses of one output channel, in the order of the matrix's rows.
        is_synapse = np.broadcast_to(taps[:, None] >= 0, (n_pixels, group_inputs, n_positions))
        pixel, channel, position = np.nonzero(is_synapse)
        pre_in_group = (channel * channel_size + taps[pixel, position]).astype(np.int32)

        # Every output channel has that same pattern, shifted to its group's input channels.
        group = np.arange(n_outputs) // (n_outputs // self.groups)
        group_start = (group * group_inputs * channel_size).astype(np.int32)
        pre = group_start[:, None] + pre_in_group
        weights = self.weight.reshape(n_outputs, group_inputs, -1)[:, channel, position]

        row_lengths = np.tile(np.bincount(pixel, minlength=n_pixels), n_outputs)
        row_starts = np.concatenate([[0], row_lengths.cumsum()])
        row_starts = row_starts.astype(sparse.get_index_dtype(maxval=row_starts[-1]))
        shape = (math.prod(target), math.prod(source))
        return sparse.csr_array((weights.ravel(), pre.ravel(), row_starts), shape=shape)

    def apply(self, x: Array, target: Shape) -> Array:
        n_samples, n_channels = x.shape[:2]
        pixels = x.reshape(n_samples, n_channels, -1)
        padded = np.pad(pixels, [(0, 0), (0, 0), (0, 1)])  # a tap of -1 reads this last pixel, which is zero
        taps = self.taps(x.shape[1:])
        patches = padded[:, :, taps].reshape(n_samples, self.groups, -1, *taps.shape)
        kernels = self.weight.reshape(self.groups, -1, self.weight.shape[1], taps.shape[1])
        # The axes are: sample, group, input channel, output channel, output pixel and kernel position (tap).
        sums = np.einsum("sgipt,goit->sgop", patches, kernels, optimize=True)
        return np.reshape(sums, (n_samples, *target))

    def sum_by_target(self, values: Array, target: Shape) -> Array:
        return np.reshape(values.sum(axis=(1, 2, 3)), (-1, 1, 1))

    def n_synapses(self, source: Shape, target: Shape) -> int:
        n_channel_pairs: int = math.prod(self.weight.shape[:2])
        n_taps_inside = int((self.taps(source) >= 0).sum())
        return n_channel_pairs * n_taps_inside

    def _output_length(self, length: int, axis: int) -> int:
        """Count the places at which the kernel fits along the source's rows (axis 0) or its columns (axis 1)."""
        kernel_length: int = self.weight.shape[2 + axis]
        span = self.dilation[axis] * (kernel_length - 1) + 1
        padded_length = length + 2 * self.padding[axis]
        return (padded_length - span) // self.stride[axis] + 1

    def _places_read(self, length: int, axis: int) -> Array:
        """Return the source's index along one axis, for each (output index, kernel index). It may be in the padding."""
        starts = np.arange(self._output_length(length, axis)) * self.stride[axis] - self.padding[axis]
        offsets = np.arange(self.weight.shape[2 + axis]) * self.dilation[axis]
        return np.asarray(starts[:, None] + offsets)


def _are_neuron_numbers(indices: Array) -> bool:
    return is_whole(indices) and bool(((indices >= 0) & (indices < MAX_NEURONS)).all())


def _as_pair(value: Any, what: str, least: int) -> tuple[int, ...]:
    """Return one whole number, or two, as (rows, columns). `what` names the value in an error."""
    return tuple(as_count(number, what, least, _MAX_GEOMETRY) for number in np.broadcast_to(value, 2))


def _same_padding(weight: Array, dilation: Any) -> Array:
    """Return the padding on each side with which a convolution of stride 1 keeps the height and the width."""
    on_both_sides = np.multiply(dilation, np.subtract(weight.shape[2:], 1))
    if (on_both_sides % 2).any():
        raise UnsupportedError("padding='same' is lopsided with an even kernel.")
    return np.asarray(on_both_sides // 2)
