"""Count what a network does on given input, and estimate the energy that a chip would spend on it.

An *inference* is the run of one sample. A *graded* unit sends a number at each step, instead of a spike.
A *synaptic operation* is one spike, binary or graded, that passes through one weight other than zero.
The *accumulator* is the 16-bit register in which a chip sums what a neuron receives in one step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spikerig.models import chips
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Projection
from spikerig.models.neurons import Graded
from spikerig.models.passes import isolate
from spikerig.sim.engine import Engine
from spikerig.sim.signals import Inputs, Signals, encode, extent
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.targets.lava import synapses
from spikerig.targets.lava.kinds import map_neurons
from spikerig.targets.lava.refractory import without_refractory_periods

_UPDATES_PER_BATCH = 2**24  # neurons x steps x samples in a batch, whose outputs are all in memory at once


@dataclass(frozen=True)
class Work:
    """What one population does in an inference, as a mean over the samples.

    Attributes:
        population: Its name.
        spikes: The spikes that it sends, if it is a spiking population.
        graded_values: The values other than zero that it sends, if it is not. A readout's voltage is not sent.
        synaptic_operations: The operations of the synapses that end at it.
        peak_sum: The greatest magnitude in any of its accumulators, in any sample. A float network has none.
    """

    population: str
    spikes: float
    graded_values: float
    synaptic_operations: float
    peak_sum: int | None


@dataclass(frozen=True)
class Cost:
    """What the whole network does in an inference, as a mean over the samples.

    Attributes:
        spikes: The sum over the populations.
        graded_values: The sum over the populations.
        synaptic_operations: The sum over the populations.
        neuron_updates: The number of neurons times the number of steps.
        estimated_energy: A lower and an upper bound in joules: with every neuron inactive, and with every one active.
        accumulator_overflows: The populations whose accumulators would overflow on a chip.
        populations: The work of each population.
    """

    spikes: float
    graded_values: float
    synaptic_operations: float
    neuron_updates: int
    estimated_energy: tuple[float, float]
    accumulator_overflows: Sequence[str]
    populations: Sequence[Work]


def measure(net: Network, inputs: Inputs) -> Cost:
    """Run `net` on the engine with `inputs`, given as for `spikerig.run`, and count its work."""
    return count(net, encode(net, inputs))


def count(net: Network, signals: Signals) -> Cost:
    """Do as `measure` does, on input that is encoded already."""
    net = without_refractory_periods(net)
    n_samples, n_steps = extent(signals)
    tallies = [_Tally(net, name, n_samples) for name in net.neurons]
    for activity in _activity_in_batches(net, signals):
        for tally in tallies:
            tally.add(activity)
    return _total([tally.work() for tally in tallies], _n_updates(net, n_steps))


def synaptic_operations(net: Network, inputs: Inputs) -> float:
    """Return only the synaptic operations of an inference, which takes far less time than `measure`."""
    net = without_refractory_periods(net)
    signals = encode(net, inputs)
    n_samples, _ = extent(signals)
    total = 0.0
    for activity in _activity_in_batches(net, signals):
        total += sum(_operations_into(net, name, activity) for name in net.neurons)
    return total / n_samples


def operations_through(net: Network, projection: Projection, n_sent: Array) -> float:
    """Count the operations of a projection, if each neuron of its source sends `n_sent` spikes or values."""
    n_synapses = projection.weight != 0
    target = net[projection.target].shape
    if isinstance(projection, Conv):
        # Only the total matters, so one kernel stands for all those of a group.
        n_synapses = n_synapses.reshape(projection.groups, -1, *n_synapses.shape[1:]).sum(axis=1)
        target = (projection.groups, *target[1:])
    counter = replace(projection, weight=n_synapses)
    return float(counter.apply(n_sent[None], target).sum())


def _n_updates(net: Network, n_steps: int) -> int:
    return n_steps * sum(neurons.size for neurons in net.neurons.values())


def _activity_in_batches(net: Network, signals: Signals) -> Iterator[Signals]:
    """Run `net` on the engine, and yield what every population and port emits in each batch of samples."""
    n_samples, n_steps = extent(signals)
    batch_size = max(_UPDATES_PER_BATCH // _n_updates(net, n_steps), 1)
    engine = Engine()
    for first in progress.track(range(0, n_samples, batch_size), "Counting"):
        batch = {name: values[first : first + batch_size] for name, values in signals.items()}
        yield batch | engine.run(net, batch, list(net.neurons), voltages=False).activity


def _operations_into(net: Network, name: str, activity: Signals) -> float:
    """Count the operations of the synapses into the population `name`, over all the samples of `activity`.

    A synapse that learns is taken at its greatest weight.
    """
    _, n_steps = extent(activity)
    total = 0.0
    for projection in synapses.incoming(net, name):
        if isinstance(projection, STDP):
            projection = projection.static(projection.extreme_weights)
        for part in projection.by_delay():
            in_time = activity[part.source][:, : max(n_steps - part.delay, 0)]  # what is sent later never arrives
            n_sent = (in_time != 0).sum(axis=(0, 1), dtype=np.int32).astype(float)
            total += operations_through(net, part, n_sent)
    return total


class _Tally:
    """Adds up the work of the population `name`, batch by batch, as a mean over `n_samples`."""

    def __init__(self, net: Network, name: str, n_samples: int) -> None:
        self._net = net
        self._name = name
        self._n_samples = n_samples
        self._accumulator = _Probe(net, name) if net.integer else None
        self._messages = 0.0
        self._operations = 0.0
        self._peak_sum = 0

    def add(self, activity: Signals) -> None:
        """Count one batch, given what every population and port emitted in it."""
        self._messages += np.count_nonzero(activity[self._name]) / self._n_samples
        self._operations += _operations_into(self._net, self._name, activity) / self._n_samples
        if self._accumulator:
            largest_sum = np.abs(self._accumulator.run(activity)).max()
            in_chip_units = int(largest_sum / map_neurons(self._net, self._name).input_unit)
            self._peak_sum = max(self._peak_sum, in_chip_units)

    def work(self) -> Work:
        """Return what has been counted."""
        emits_spikes = self._net[self._name].emits_spikes
        has_targets = any(projection.source == self._name for projection in self._net.projections)
        is_only_read = map_neurons(self._net, self._name).emits_voltage and not has_targets
        return Work(
            population=self._name,
            spikes=self._messages if emits_spikes else 0.0,
            graded_values=0.0 if emits_spikes or is_only_read else self._messages,
            synaptic_operations=self._operations,
            peak_sum=self._peak_sum if self._accumulator else None,
        )


class _Probe:
    """Computes the synaptic sum that each neuron of the population `name` receives at each step.

    The probe is a small network that has the population's incoming synapses. Graded units replace the neurons, and
    emit the sum unchanged.

    A synapse that learns is taken at its greatest weight.
    """

    def __init__(self, net: Network, name: str) -> None:
        part, self._source_of_port = isolate(_with_own_synapses(net, name), name)
        projections = []
        for projection in part.projections:
            if isinstance(projection, STDP):
                projection = projection.static(projection.extreme_weights)
            projections.append(projection)
        bias = map_neurons(net, name).synaptic_bias
        self._net = Network({**part.populations, name: Graded(net[name].shape, bias=bias)}, projections, name)

    def run(self, activity: Signals) -> Array:
        """Return the sums as (samples, steps, *shape), given what every population and port emitted."""
        signals = {port: activity[source] for port, source in self._source_of_port.items()}
        output = self._net.output
        return Engine().run(self._net, signals, [output], voltages=False).activity[output]


def _with_own_synapses(net: Network, name: str) -> Network:
    """Add the synapses that carry out the reset of the population `name` on Lava. The result is not to be run."""
    own_synapses = map_neurons(net, name).own_synapses
    if not own_synapses:
        return net
    return replace(net, projections=[*net.projections, *own_synapses], integer=False)


def _total(populations: Sequence[Work], n_updates: int) -> Cost:
    operations = sum(work.synaptic_operations for work in populations)
    synaptic_energy = operations * chips.SYNAPTIC_OPERATION_ENERGY
    inactive_update_energy, active_update_energy = chips.NEURON_UPDATE_ENERGY
    least_energy = synaptic_energy + n_updates * inactive_update_energy
    most_energy = synaptic_energy + n_updates * active_update_energy
    overflows = [work.population for work in populations if work.peak_sum and work.peak_sum > chips.ACCUMULATOR_MAX]
    return Cost(
        spikes=sum(work.spikes for work in populations),
        graded_values=sum(work.graded_values for work in populations),
        synaptic_operations=operations,
        neuron_updates=n_updates,
        estimated_energy=(least_energy, most_energy),
        accumulator_overflows=overflows,
        populations=populations,
    )
