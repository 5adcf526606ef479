"""Compile a projection between two stages into a function that adds its effect to a drive.

A *stage* is a population, or a cycle of them, that runs through many steps before the next stage does. A *drive* is the
target neurons' weighted input. A *frame* is one step of one sample.

The kernel follows from the projection's type and shape. Each kernel takes all frames at once, and its integer sums are
exact on any CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy import sparse

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection
from spikerig.sim.engine import depthwise, layout
from spikerig.sim.engine.gather import Gather
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError
from spikerig.support.jit import kernel

_MOST_TARGETS = 2**32  # so that they can be numbered in 32 bits

# Adds the effect of (frames, source size) activity to a (frames, target size) drive.
Synapses: TypeAlias = Callable[[Array, Array], None]


def compile_projection(net: Network, projection: Projection) -> Synapses:
    """Lay out the weights of a projection of `net` for the kernel that suits it. The caller sees to its one delay."""
    source = net[projection.source]
    target = net[projection.target]
    weight_dtype = np.int32 if net.integer else np.float64

    if isinstance(projection, OneToOne) and projection.weight.size == 1 and source.shape == target.shape:
        return partial(_scale, weight_dtype(projection.weight.item() * 2**projection.exponent))
    if isinstance(projection, Dense):
        return Gather.of_dense(net, projection)
    if isinstance(projection, Conv) and projection.groups == 1:
        return Gather.of_conv(net, projection)
    if isinstance(projection, Conv) and depthwise.suits(projection):
        weights, taps = depthwise.lay_out(net, projection)
        return partial(_depthwise, (weights * 2.0**projection.exponent).astype(weight_dtype), taps)

    synapses = layout.list_synapses(net, projection)
    return partial(_scatter, *_by_source(net, synapses, source.size))


def compile_with_delays(net: Network, projection: Projection) -> Synapses:
    """Compile a projection whose synapses differ in their delays. Each adds to the frame in which it arrives.

    So the function takes the steps of one sample, and a drive that has `projection.longest_delay` more of them.
    """
    synapses = layout.list_synapses(net, projection)
    places_ahead = synapses.delay.astype(np.int64) * net[projection.target].size + synapses.post
    return partial(_scatter, *_by_source(net, synapses._replace(post=places_ahead), net[projection.source].size))


def _by_source(net: Network, synapses: layout.SynapseList, n_sources: int) -> tuple[Array, Array, Array]:
    """Return where each source neuron's synapses start, and each synapse's target and weight."""
    shape = (n_sources, int(synapses.post.max(initial=0)) + 1)
    if shape[1] > _MOST_TARGETS:
        raise UnsupportedError(f"A population's size times its longest delay may be up to {_MOST_TARGETS:,}.")
    matrix = sparse.csr_array((synapses.weight, (synapses.pre, synapses.post)), shape=shape)
    weights = matrix.data.astype(np.int32 if net.integer else np.float64)
    return matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), weights


@kernel()
def _scale(weight: float, activity: Array, drive: Array) -> None:
    """Each neuron drives its counterpart, through the same weight."""
    for frame in range(len(activity)):
        for i in range(activity.shape[1]):
            drive[frame, i] += weight * activity[frame, i]


@kernel()
def _depthwise(weights: Array, taps: Array, activity: Array, drive: Array) -> None:
    """Each channel of an image drives only its counterpart, through the `weights` and `taps` of `depthwise.lay_out`."""
    n_pixels, n_taps = taps.shape
    channels = drive.shape[1] // n_pixels
    all_taps = taps.reshape(-1)
    for frame in range(len(activity)):
        depthwise.convolve(drive[frame], n_pixels, channels, activity[frame], all_taps, n_taps, weights)


@kernel()
def _scatter(starts: Array, targets: Array, weights: Array, activity: Array, drive: Array) -> None:
    """Each active neuron drives the targets of its synapses, which are listed from `starts[neuron]` on.

    A target is counted from the start of the frame, and lies in a later frame if its synapse has a delay.
    """
    all_frames = drive.reshape(-1)
    for frame in range(len(activity)):
        from_this_frame = all_frames[frame * drive.shape[1] :]
        for neuron in range(activity.shape[1]):
            value = activity[frame, neuron]
            if value != 0:
                for synapse in range(starts[neuron], starts[neuron + 1]):
                    from_this_frame[targets[synapse]] += weights[synapse] * value
