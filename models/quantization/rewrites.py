"""Rewrite a float network, without changing a spike, into one that the chip's stock neurons can run.

A *filter* is an integrator with one time constant that drives other neurons. The chip has no neuron that sends its
voltage, but a LIF's synaptic current is such a filter. Each kind's `IntegerForm` says what applies to it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import MAX_DELAY, OneToOne, Projection
from spikerig.models.neurons.integer_form import Filter
from spikerig.models.quantization.outliers import for_each_weight, has_shared_weights


class _Bypass(NamedTuple):
    """Projections that lead past a filter to its target, and the filter as the target's current must apply it."""

    projections: list[Projection]
    filter: Filter


def shift_resets_to_zero(net: Network) -> Network:
    """Measure each voltage from its reset, in the populations whose reset voltage is not zero."""
    populations = dict(net.populations)
    for name, neurons in net.neurons.items():
        if form := neurons.integer_form():
            populations[name] = form.with_zero_reset().neurons
    return net if populations == net.populations else replace(net, populations=populations)


def raise_negative_thresholds(net: Network, keep: Collection[str] = ()) -> Network:
    """Shift up the voltages of neurons whose threshold is below zero, which the chip's cannot be.

    Their resets must be to zero or by subtraction. The populations that `keep` names stay as they are.
    """
    for name, neurons in net.neurons.items():
        form = neurons.integer_form()
        raised = form.with_raised_threshold() if form and name not in keep else None
        if raised is None:
            continue
        populations = {**net.populations, name: raised.neurons}
        synapses = [OneToOne(name, name, synapse.weight, delay=synapse.delay) for synapse in raised.feedback]
        net = replace(net, populations=populations, projections=[*net.projections, *synapses])
    return net


def fold_filters(net: Network, keep: Collection[str] = ()) -> Network:
    """Replace the filters through which all of a population's input comes by that population's own current.

    The populations that `keep` names stay as they are.
    """
    for name in reversed(net.neurons):
        if name in net.populations and name not in keep:
            net = _fold_into(net, name, keep) or net
    return net


def _fold_into(net: Network, name: str, keep: Collection[str]) -> Network | None:
    """Fold the filters that drive the population `name`, or return None if that would change the network."""
    filters = {projection.source for projection in net.incoming[name]}
    if not filters or not filters.isdisjoint([net.output, *keep]):
        return None
    bypasses = []
    for projection in net.incoming[name]:
        bypass = _bypass(net, projection)
        if bypass is None:
            return None
        bypasses.append(bypass)

    decay = bypasses[0].filter.decay
    if any((bypass.filter.decay != decay).any() for bypass in bypasses):
        return None
    bias = np.asarray(sum(bypass.filter.bias for bypass in bypasses))
    form = net.neurons[name].integer_form()
    filtering = form.with_input_filter(Filter(decay, bias)) if form else None
    if filtering is None:
        return None

    populations = {other: population for other, population in net.populations.items() if other not in filters}
    populations[name] = filtering.neurons
    projections = [each for each in net.projections if each.target != name and each.target not in filters]
    for bypass in bypasses:
        projections += bypass.projections
    return replace(net, populations=populations, projections=projections)


def _bypass(net: Network, outgoing: Projection) -> _Bypass | None:
    """Lead past the source of `outgoing`, if that is a filter that drives nothing else."""
    name = outgoing.source
    form = net.neurons[name].integer_form() if name in net.neurons else None
    found = form.as_filter() if form else None
    if found is None or sum(projection.source == name for projection in net.projections) > 1:
        return None
    incoming = net.incoming[name]
    if any(isinstance(each, STDP) or each.longest_delay + outgoing.longest_delay > MAX_DELAY for each in incoming):
        return None
    return _past_filter_after_weights(net, outgoing, found) or _past_filter_before_weights(net, outgoing, found)


def _past_filter_after_weights(net: Network, outgoing: Projection, found: Filter) -> _Bypass | None:
    """Handle a filter for each neuron of the target, which it drives one to one."""
    shape = net[outgoing.target].shape
    incoming = net.incoming[outgoing.source]
    if not isinstance(outgoing, OneToOne) or net[outgoing.source].shape != shape:
        return None
    if outgoing.delay and found.bias.any():
        return None  # the target's own bias cannot wait for the delay
    factor = outgoing.weight * 2.0**outgoing.exponent
    if np.ptp(factor) and any(has_shared_weights(projection) for projection in incoming):
        return None

    projections = []
    for projection in incoming:
        weight = projection.weight * for_each_weight(projection, factor, shape)
        delay = projection.delay + outgoing.delay
        projections.append(replace(projection, target=outgoing.target, weight=weight, delay=delay))
    return _Bypass(projections, Filter(found.decay, found.bias * factor))


def _past_filter_before_weights(net: Network, outgoing: Projection, found: Filter) -> _Bypass | None:
    """Handle a filter for each neuron of a source. If the filters are all alike, they commute with the weights."""
    if np.ptp(found.decay) or found.bias.any():
        return None
    projections = []
    for projection in net.incoming[outgoing.source]:
        is_same_shape = net[projection.source].shape == net[projection.target].shape
        if not isinstance(projection, OneToOne) or np.ptp(projection.weight) or not is_same_shape:
            return None
        weight = outgoing.weight * (projection.weight.flat[0] * 2.0**projection.exponent)
        delay = projection.delay + outgoing.delay
        projections.append(replace(outgoing, source=projection.source, weight=weight, delay=delay))
    return _Bypass(projections, Filter(np.asarray(found.decay.flat[0]), np.zeros(())))
