"""Take an integer network back to floats, so that it can learn and be rounded again."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.support.errors import UnsupportedError


def float_form(net: Network) -> Network:
    """Divide each population's numbers by its gain. The result differs only in that it truncates and rounds nothing."""
    if not net.integer:
        return net
    populations = dict(net.populations)
    emitted_gains = dict.fromkeys(net.populations, 1.0)
    for name, neurons in net.neurons.items():
        form = neurons.integer_form()
        if form is None:
            raise UnsupportedError(f"'{name}' is of the kind {type(neurons).__name__}, which has no integer form.")
        populations[name] = form.rescaled(np.asarray(1 / neurons.gain)).with_fields(gain=1.0).neurons
        if not neurons.emits_spikes:
            emitted_gains[name] = neurons.gain

    projections = []
    for projection in net.projections:
        unit = 2.0**projection.exponent * emitted_gains[projection.source] / net.neurons[projection.target].gain
        projections.append(replace(projection, weight=projection.weight * unit, exponent=0))
    return replace(net, populations=populations, projections=projections, integer=False)
