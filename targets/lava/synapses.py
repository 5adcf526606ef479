"""Choose the stock Lava process for a static projection, and put its weights in Lava's units and order.

Lava has three ways to store synapses: Conv, Dense and Sparse. The last two have forms with a delay for each synapse.
An integer weight is stored as a mantissa of 8 bits and a sign, times a power of two that the whole process shares.
A projection is *static* if it does not learn. Its *grid* says how its weights are split into mantissas and that power.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, Projection, Sparse
from spikerig.support.arrays import Array
from spikerig.targets.lava.groups import Group, keeps_channels_whole
from spikerig.targets.lava.kinds import map_neurons
from spikerig.targets.lava.layout import lava_dtype, lava_order, lava_shape

GRADED_BITS = 24  # the width of a message that carries a value
IMAGE_BITS = 16  # the width of a value that the host sends to a Conv
WEIGHT_EXP_MAX = 7
_MANTISSA_MAX = 255
_CONV_SIZE_MAX = 127  # Lava's Conv holds its kernel size, stride, padding and dilation in 8 signed bits
_SMALL_MATRIX = 4096  # up to this many entries, Lava's Dense is faster than its Sparse

Storage = Literal["Conv", "Dense", "Sparse"]
_WITH_DELAYS = {"Dense": "DelayDense", "Sparse": "DelaySparse"}


class Grid(NamedTuple):
    """How Lava holds the integer weights of one projection.

    Attributes:
        right_shift: The number of low bits that are zero in every weight, and are dropped.
        left_shift: The number of zero bits that are then appended to make the mantissa.
        weight_exp: The power of two by which Lava multiplies each mantissa.

    For example, take the weights 4 and -12, with an exponent of 0, into graded units. Both end in two zero bits, so
    `right_shift` is 2. Mixed signs need even mantissas, so `left_shift` is 1. Lava stores 2 and -6, and `weight_exp`
    is 1.
    """

    right_shift: int
    left_shift: int
    weight_exp: int

    def mantissas(self, weight: Array) -> Array:
        """Return the numbers that Lava stores for `weight`."""
        return (weight.astype(np.int32) >> self.right_shift) << self.left_shift


class Bundle(NamedTuple):
    """The synapses of one Lava process, unless the populations at its ends are split into groups.

    Attributes:
        projection: The synapses and their weights.
        extra_delays: Set only if the synapses differ in delay. It has the same synapses as `projection`, but in
            place of each weight it holds the steps that the synapse takes beyond `projection.delay`.
    """

    projection: Projection
    extra_delays: Sparse | None = None


class Block(NamedTuple):
    """The synapses from one group of neurons to another, with the "kind" and the "args" of their `process`."""

    source: Group
    target: Group
    process: dict[str, Any]


def incoming(net: Network, target: str) -> list[Projection]:
    """List the projections into the population `target`, and the synapses that carry out its reset."""
    return [*net.incoming[target], *map_neurons(net, target).own_synapses]


def bundles(net: Network, target: str) -> Iterator[Bundle]:
    """Group the static synapses into the population `target`, with one group for each Lava process.

    Sparse projections from one source are merged, since a Lava process can have a delay for each synapse.
    A projection that has only zeros is left out.
    """

    def merge_key(projection: Projection) -> tuple[str, int, type]:
        return projection.source, projection.exponent, type(projection)

    static = [projection for projection in incoming(net, target) if not isinstance(projection, STDP)]
    nonzero = [projection for projection in static if projection.weight.any()]
    for _, group in itertools.groupby(nonzero, merge_key):
        parts = list(group)
        if merged := _merge(
            net, [part for part in parts if isinstance(part, Sparse) and not isinstance(part, Delayed)]
        ):
            yield merged
        else:
            yield from map(_unmerged, parts)


def storage(net: Network, projection: Projection, delay: int, grouped: bool = True) -> Storage:
    """Say how Lava stores `projection` if its synapses wait `delay` steps. Only a Conv shares weights.

    `grouped` says whether the populations are split into the groups that the chip needs.
    """
    if isinstance(projection, Conv) and not delay and _kernel(net, projection) is not None:
        ends = (projection.source, projection.target)
        if not grouped or all(keeps_channels_whole(net, end) for end in ends):
            return "Conv"
    n_entries = net[projection.source].size * net[projection.target].size
    is_mostly_full = isinstance(projection, Delayed) and 2 * len(projection.weight) > n_entries
    is_dense = n_entries <= _SMALL_MATRIX or is_mostly_full or isinstance(projection, Dense | STDP)
    return "Dense" if is_dense else "Sparse"


def blocks(
    net: Network, bundle: Bundle, delay: int, sources: Sequence[Group], targets: Sequence[Group]
) -> Iterator[Block]:
    """Yield a process for each pair of groups that `bundle` joins. Its synapses wait `delay` steps."""
    projection = bundle.projection
    is_split = len(sources) * len(targets) > 1
    kind = storage(net, projection, delay, is_split)
    common: dict[str, Any] = {"num_message_bits": message_bits(net, projection.source, kind)}
    if kind == "Conv":
        assert isinstance(projection, Conv)
        yield from _conv_blocks(common | _conv_args(net, projection), sources, targets)
        return

    weights, common["weight_exp"] = _stored_weights(net, projection)
    if is_split and net.integer and weights.min() < 0 < weights.max():
        common["sign_mode"] = "MIXED"  # in a block that happens to be all negative, Lava would clip -256 to -255
    delays = _delay_matrix(net, bundle, weights, delay)
    for target in targets:
        rows = _rows(weights, target)
        delay_rows = _rows(delays, target)
        for source in sources:
            block = _columns(rows, source)
            if block.nnz:
                yield Block(source, target, _matrix_process(kind, common, block, _columns(delay_rows, source)))


def message_bits(net: Network, source: str, kind: Storage) -> int:
    """Return the bits in each message that a process of this `kind` receives from `source`. A spike counts as 0."""
    if net[source].emits_spikes:
        return 0
    return IMAGE_BITS if kind == "Conv" and source in net.inputs else GRADED_BITS


def find_grid(net: Network, projection: Projection) -> Grid | None:
    """Express the integer weights of `projection` as Lava's mantissas and exponent. None means that they do not fit."""
    lowest = int(projection.weight.min(initial=0))
    highest = int(projection.weight.max(initial=0))
    used_bits = int(np.bitwise_or.reduce(projection.weight, axis=None, initial=0))
    lowest_used_bit = used_bits & -used_bits
    right_shift = max(lowest_used_bit.bit_length() - 1, 0)

    # The power of two by which the shortened weights must be multiplied, in units of the target's synaptic input.
    input_shift = int(math.log2(map_neurons(net, projection.target).input_unit))
    exponent = projection.exponent + right_shift - input_shift

    # With both signs in one process, Lava keeps only even mantissas, and the lowest is -256.
    has_both_signs = lowest < 0 < highest
    least_left_shift = 1 if has_both_signs else 0
    mantissa_min = -_MANTISSA_MAX - 1 if has_both_signs else -_MANTISSA_MAX
    left_shift = max(least_left_shift, exponent - WEIGHT_EXP_MAX)

    lowest_mantissa = (lowest >> right_shift) << left_shift
    highest_mantissa = (highest >> right_shift) << left_shift
    fits = exponent >= 0 and lowest_mantissa >= mantissa_min and highest_mantissa <= _MANTISSA_MAX
    if fits or used_bits == 0:
        return Grid(right_shift, left_shift, exponent - left_shift)
    return None


def _unmerged(projection: Projection) -> Bundle:
    if not isinstance(projection, Delayed):
        return Bundle(projection)
    delays = Sparse(projection.source, projection.target, projection.delays, pre=projection.pre, post=projection.post)
    return Bundle(projection, delays)


def _merge(net: Network, parts: list[Sparse]) -> Bundle | None:
    """Make one bundle of several projections, unless two share a synapse or their weights have no common grid."""
    if len(parts) < 2:
        return None
    pre = np.concatenate([part.pre for part in parts])
    post = np.concatenate([part.post for part in parts])
    weight = np.concatenate([part.weight for part in parts])
    n_distinct_synapses = np.unique([pre, post], axis=1).shape[1]
    if n_distinct_synapses < len(pre):
        return None
    merged = replace(parts[0], pre=pre, post=post, weight=weight)
    if net.integer and find_grid(net, merged) is None:
        return None
    delays = np.concatenate([np.full(len(part.weight), part.delay - merged.delay) for part in parts])
    # A Sparse reorders its synapses, so the delays need the original `pre` and `post`, not those of `merged`.
    return Bundle(merged, replace(merged, pre=pre, post=post, weight=delays))


def _matrix(net: Network, projection: Projection) -> sparse.csr_array:
    """Return the weights as a (target, source) matrix, with both populations in Lava's order."""
    source_shape = net[projection.source].shape
    target_shape = net[projection.target].shape
    matrix = projection.matrix(source_shape, target_shape)
    return matrix[lava_order(target_shape)][:, lava_order(source_shape)]


def _stored_weights(net: Network, projection: Projection) -> tuple[sparse.csr_array, int]:
    """Return the matrix that Lava stores, and the power of two by which Lava multiplies it."""
    matrix = _matrix(net, projection)
    grid = find_grid(net, projection) if net.integer else None
    if grid:
        matrix.data = grid.mantissas(matrix.data)
        weight_exp = grid.weight_exp
    else:
        matrix.data = matrix.data * 2.0**projection.exponent
        weight_exp = 0
    matrix.eliminate_zeros()
    matrix.sort_indices()
    return matrix, weight_exp


def _delay_matrix(net: Network, bundle: Bundle, weights: sparse.csr_array, delay: int) -> sparse.csr_array:
    """Return the steps that each synapse waits. DelaySparse would turn one number into a full matrix, which is huge."""
    if not delay and not bundle.extra_delays:
        return sparse.csr_array(weights.shape, dtype=np.int64)
    is_synapse = (weights != 0).astype(np.int64)
    delays = is_synapse * delay
    if bundle.extra_delays:
        delays = delays + is_synapse * _matrix(net, bundle.extra_delays)
    delays.eliminate_zeros()
    return delays


def _rows(matrix: sparse.csr_array, target: Group) -> sparse.csr_array:
    return matrix if target.neurons is None else matrix[target.neurons]


def _columns(matrix: sparse.csr_array, source: Group) -> sparse.csr_array:
    return matrix if source.neurons is None else matrix[:, source.neurons].sorted_indices()


def _matrix_process(
    kind: Storage, common: dict[str, Any], weights: sparse.csr_array, delays: sparse.csr_array
) -> dict[str, Any]:
    args = common | {"weights": weights.toarray() if kind == "Dense" else weights}
    if not delays.nnz:
        return {"kind": kind, "args": args}
    args["delays"] = delays.toarray() if kind == "Dense" else delays
    return {"kind": _WITH_DELAYS[kind], "args": args}


def _conv_blocks(args: dict[str, Any], sources: Sequence[Group], targets: Sequence[Group]) -> Iterator[Block]:
    """Cut the Conv that has these `args` by channel."""
    for source, target in itertools.product(sources, targets):
        kernel = args["weight"]  # as (out, W, H, in)
        if target.channels is not None:
            kernel = kernel[target.channels]
        if source.channels is not None:
            kernel = np.ascontiguousarray(kernel[..., source.channels])
        if kernel.any():
            yield Block(
                source, target, {"kind": "Conv", "args": args | {"weight": kernel, "input_shape": source.shape}}
            )


def _conv_args(net: Network, conv: Conv) -> dict[str, Any]:
    return {
        "stride": lava_shape(conv.stride),
        "padding": lava_shape(conv.padding),
        "dilation": lava_shape(conv.dilation),
        "weight": _kernel(net, conv),
    }


def _kernel(net: Network, conv: Conv) -> Array | None:
    """Return the kernel in the form that Lava's Conv takes, or None if that process cannot hold it."""
    largest_size = max(*conv.weight.shape[2:], *conv.stride, *conv.padding, *conv.dilation)
    if conv.groups > 1 or largest_size > _CONV_SIZE_MAX:
        return None
    weight = _integer_kernel(net, conv) if net.integer else conv.weight * 2.0**conv.exponent
    if weight is None:
        return None
    in_lava_axes = weight.transpose(0, 3, 2, 1)  # from (out, in, H, W) to (out, W, H, in)
    flipped = in_lava_axes[:, ::-1, ::-1]  # Lava convolves where torch correlates
    return np.ascontiguousarray(flipped, lava_dtype(net.integer))


def _integer_kernel(net: Network, conv: Conv) -> Array | None:
    """Return an integer network's kernel in Lava's units, or None if Lava's Conv cannot hold it.

    Lava's Conv has no exponent, so the weights must fit as mantissas even after the exponent is multiplied in.
    """
    grid = find_grid(net, conv)
    if grid is None or _is_too_wide_for_an_image(net, conv.source):
        return None
    weight: Array = grid.mantissas(conv.weight) * 2.0**grid.weight_exp
    if np.abs(weight).max() > _MANTISSA_MAX:
        return None
    has_both_signs = weight.min() < 0 < weight.max()
    if has_both_signs and (weight % 2).any():
        return None
    return weight


def _is_too_wide_for_an_image(net: Network, source: str) -> bool:
    return source in net.inputs and net.ranges[source].magnitude >= 2 ** (IMAGE_BITS - 1)
