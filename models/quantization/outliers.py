"""Rewrite a float layer, without changing its spikes, so that a few large numbers do not set its gain.

The *gain* is the number of integer units in one float unit, and the layer's largest weight or parameter limits it.
An *outlier* is a weight above its projection's *fence*, which is 8 times the median size of the weights that are
not zero. At a gain that lets an outlier fit, most of the other weights would round to almost nothing.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.quantization.layer import Layer, Origin
from spikerig.models.quantization.rounding import largest_magnitude, thinned
from spikerig.support.arrays import Array, Shape, per_neuron

_FENCE_IN_MEDIANS = 8  # 1 in 10 million Gaussian weights lies beyond the fence, and 4 in 1000 Laplacian ones
_FAR_IN_FENCES = 4  # a far outlier is more than this many times the lowest fence
_MEDIAN_SAMPLE = 100_003  # the most weights from which a median is estimated
# A neuron is rescaled unless its size, relative to the median neuron's, is between these.
_LEAST_ORDINARY_SIZE = 0.25
_LARGEST_ORDINARY_SIZE = 2


def lowest_fence(layer: Layer) -> float:
    """Return the lowest fence among the incoming projections, each multiplied by its largest input in float units."""
    fences = [_fence(projection) * layer.largest_drive(projection) for projection in layer.incoming]
    return min((fence for fence in fences if fence > 0), default=np.inf)


def has_far_outliers(layer: Layer) -> bool:
    """Tell whether a weight of any incoming projection is far beyond the layer's lowest fence."""
    far = _FAR_IN_FENCES * lowest_fence(layer)
    return any(
        largest_magnitude(projection.weight) * layer.largest_drive(projection) > far for projection in layer.incoming
    )


def split_outliers(layer: Layer) -> Layer:
    """Move a layer's outliers into projections of their own, each of which can then have its own exponent.

    Each weight stays in one projection. Outliers share a projection as long as the smallest still uses half of the
    bits: with 8 bits, it must be above 1/16 of the largest. Without outliers, the result is `layer` itself.
    """
    incoming: list[Projection] = []
    outliers: list[Projection] = []
    origins: list[Origin] = []
    for index, projection in enumerate(layer.incoming):
        sizes = np.abs(projection.weight.astype(float))
        is_outlier = sizes > _fence(projection)
        if isinstance(projection, STDP) or not is_outlier.any():
            incoming.append(projection)
            continue
        incoming.append(keep_only(projection, ~is_outlier))

        remaining = is_outlier
        while remaining.any():
            least_size = sizes[remaining].max() / 2 ** (layer.bits // 2)
            group = remaining & (sizes > least_size)
            outliers.append(dense_to_sparse(keep_only(projection, group)))
            origins.append(Origin(index, group))
            remaining = remaining & ~group
    if not outliers:
        return layer
    return replace(layer, incoming=incoming, outliers=outliers, origins=origins)


def rescale_neurons(layer: Layer) -> Layer:
    """Bring each spiking neuron that is far larger or smaller than the rest to their size, by a power of two.

    Its weights, biases, threshold and reset are all multiplied, which changes its voltage and none of its spikes.
    Neurons that share a convolution's kernel share the factor. A layer with nothing to rescale is returned itself.
    """
    if not layer.form.neurons.emits_spikes:
        return layer
    if any(isinstance(projection, STDP) for projection in layer.incoming):
        return layer
    if not any(projection.weight.any() for projection in layer.incoming):
        return layer

    sizes = _neuron_sizes(layer)
    if any(isinstance(projection, Conv) for projection in layer.incoming):
        sizes = sizes.max(axis=(1, 2), keepdims=True)
    median = np.quantile(sizes[sizes > 0], 0.5, method="lower")
    relative_sizes = np.where(sizes > 0, sizes / median, 1)
    is_ordinary = (relative_sizes >= _LEAST_ORDINARY_SIZE) & (relative_sizes <= _LARGEST_ORDINARY_SIZE)
    if is_ordinary.all():
        return layer

    factor = np.where(is_ordinary, 1, 2 ** -np.rint(np.log2(relative_sizes)))
    form = layer.form.rescaled(factor)
    incoming = [
        replace(projection, weight=projection.weight * for_each_weight(projection, factor, layer.shape))
        for projection in layer.incoming
    ]
    return replace(layer, form=form, incoming=incoming)


def has_shared_weights(projection: Projection) -> bool:
    """Tell whether the neurons of a channel share the projection's weights, as they do a convolution's."""
    return isinstance(projection, Conv)


def for_each_weight(projection: Projection, values: Array, target: Shape) -> Array:
    """Give each weight the value of the neuron that it reaches. A kernel's weight gets the largest of its channel.

    Args:
        projection: The projection to whose weights the result broadcasts.
        values: A value for each neuron, in any array that broadcasts to `target`.
        target: The shape of the projection's target.
    """
    if isinstance(projection, OneToOne):
        return values
    if isinstance(projection, Conv):
        by_channel = np.broadcast_to(values, target).max(axis=(1, 2))
        return np.reshape(by_channel, (-1, 1, 1, 1))
    flat = per_neuron(values, target)
    return flat[projection.post] if isinstance(projection, Sparse) else flat[:, None]


def _fence(projection: Projection) -> float:
    """Return the size above which one of the projection's weights is an outlier."""
    nonzero = projection.weight[projection.weight != 0]
    if not nonzero.size:
        return np.inf
    sizes = np.abs(thinned(nonzero, _MEDIAN_SAMPLE).astype(float))
    return _FENCE_IN_MEDIANS * float(np.quantile(sizes, 0.5, method="lower"))


def _neuron_sizes(layer: Layer) -> Array:
    """Return the size of each neuron's usual weight, or more if one of its parameters would overflow a register."""
    sizes = _geometric_mean_weights(layer)
    # What a usual weight becomes on the chip, if a weight at the fence becomes the largest integer.
    usual_integer_weight = 2 ** (layer.bits - 1 + layer.form.weight_exponent) / _FENCE_IN_MEDIANS
    parameters = layer.form.neurons.parameters
    for name, capacity in layer.form.registers.items():
        share_of_register = np.abs(parameters[name]) / capacity
        sizes = np.maximum(sizes, share_of_register * usual_integer_weight)
    return sizes


def _geometric_mean_weights(layer: Layer) -> Array:
    """Return the geometric mean size of each neuron's weights that are not zero, or 0 if it has none."""
    log_sums = np.zeros(layer.shape)
    counts = np.zeros(layer.shape)
    for projection in layer.incoming:
        sizes = np.abs(projection.weight * layer.unit_drive(projection))
        logarithms = np.log(np.where(sizes > 0, sizes, 1))
        log_sums += projection.sum_by_target(logarithms, layer.shape)
        counts += projection.sum_by_target(np.where(sizes > 0, 1.0, 0.0), layer.shape)
    means = np.exp(log_sums / np.maximum(counts, 1))
    return np.where(counts > 0, means, 0)


def keep_only(projection: Projection, chosen: Array) -> Projection:
    """Return the projection with only the weights at which the mask `chosen` is true."""
    if not isinstance(projection, Sparse):
        return replace(projection, weight=np.where(chosen, projection.weight, 0))
    by_synapse = ["weight", "pre", "post"]
    if isinstance(projection, Delayed):
        by_synapse.append("delays")
    return replace(projection, **{name: getattr(projection, name)[chosen] for name in by_synapse})


def dense_to_sparse(projection: Projection) -> Projection:
    """Drop the zeros of a dense projection, and leave any other as it is."""
    if not isinstance(projection, Dense):
        return projection
    return Sparse.from_matrix(
        projection.source, projection.target, projection.weight, delay=projection.delay, exponent=projection.exponent
    )
