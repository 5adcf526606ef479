"""Measure how much quantising changed each population's activity.

A population's *gain* is the factor by which its values in the integer network exceed those in the float one.
Quantising may merge a population of values into its target, so only those that both networks have are compared.
Voltages never are, since it may also rewrite a neuron into one that has the same spikes and other voltages.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import OneToOne
from spikerig.models.passes import isolate
from spikerig.sim.conformance.agreement import activity_gain
from spikerig.sim.conformance.alone import as_signal
from spikerig.sim.conformance.verdicts import Loss
from spikerig.sim.engine import Engine
from spikerig.sim.signals import Signals
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError


@dataclass
class _Sums:
    """Sums of absolute values over one population's neurons, steps and samples, in the float network's units."""

    float_activity: float = 0.0
    own_change: float = 0.0  # when the integer population is given the float network's input to it
    total_change: float = 0.0  # when the whole integer network runs


class QuantizationLosses:
    """Compares the integer network `net` with the float one, `original`, that it was quantised from."""

    def __init__(self, original: Network, net: Network) -> None:
        names = [name for name in net.neurons if name in original.neurons]
        keeps_shapes = all(net[name].shape == original[name].shape for name in names)
        if not keeps_shapes or not set(original.spiking) <= set(net.spiking):
            raise InputError("The float network is not the one that this network was quantised from.")
        self.original = original
        self._net = net
        self._sums = {name: _Sums() for name in names}
        self._gains = {name: activity_gain(net, name) for name in names}

    def add(self, floats: Signals, integers: Signals) -> None:
        """Count some samples, given all that the float network and the integer one emitted on them."""
        floats_as_integers = dict(integers)  # the inputs, and any population that is new, keep their signals
        for name, gain in self._gains.items():
            floats_as_integers[name] = as_signal(self._net, name, np.rint(floats[name] * gain))
        for name, gain in self._gains.items():
            alone = self._run_alone(name, floats_as_integers)
            sums = self._sums[name]
            sums.float_activity += float(np.abs(floats[name]).sum())
            sums.own_change += float(np.abs(alone / gain - floats[name]).sum())
            sums.total_change += float(np.abs(integers[name] / gain - floats[name]).sum())

    def shares(self) -> list[Loss]:
        """Return each population's changes as shares of its activity in the float network."""
        losses = []
        for name, sums in self._sums.items():
            activity = max(sums.float_activity, 1)
            losses.append(Loss(name, own=sums.own_change / activity, total=sums.total_change / activity))
        return losses

    def _run_alone(self, name: str, known: Signals) -> Array:
        """Run one integer population on what its sources emit in `known`.

        A neuron's projection onto itself may stand for its reset, so that still carries the neuron's own spikes.
        """
        part, drivers = isolate(self._net, name)
        projections = []
        for projection in part.projections:
            is_onto_itself = isinstance(projection, OneToOne) and drivers[projection.source] == name
            projections.append(replace(projection, source=name) if is_onto_itself else projection)
        signals = {port: known[source] for port, source in drivers.items()}
        return Engine().run(replace(part, projections=projections), signals, [name], voltages=False).activity[name]
