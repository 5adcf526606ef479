"""NeuroBench's measures of a model's cost, for any network. `docs/fit.md` gives their definitions.

NeuroBench sees a torch model as layers with weights, which it calls *connections*, and layers of *activations*. It
does not count the *wiring* between them, such as pooling and the sum of a residual block. In a `Network`, wiring is
made of projections and populations too, so this module recognises those and leaves them out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network, bits_of
from spikerig.models.ir.projections import Conv, OneToOne, Projection, Sparse
from spikerig.models.neurons import Neuron
from spikerig.sim.signals import Inputs, encode_port
from spikerig.sim.streaming import Job
from spikerig.support.arrays import Array
from spikerig.targets.lava.energy import operations_through

_NUMBER_BYTES = 4  # a float32, as in torch, or the 32 bits that hold one of the chip's 24-bit numbers
_DELAY_BYTES = 2
# A neuron needs each of these states only if it uses the field beside it.
_OPTIONAL_STATES = {"current": "current_decay", "voltage": "voltage_decay", "refractory_steps_left": "refractory"}
_DERIVED_STATES = ("fired",)  # it can be read from the voltage


@dataclass(frozen=True)
class Metrics:
    """NeuroBench's measures of one network. Those that need input are None without it.

    Attributes:
        footprint: The bytes of the weights, the neurons' parameters, and the state of one sample.
        connection_sparsity: The share of the weights that are zero. It is None if there are no connections.
        activation_sparsity: The share of the neurons' outputs that are zero, over all steps and samples.
        effective_acs: The accumulates of one sample, in which a spike meets a weight that is not zero.
        effective_macs: The multiply-accumulates of one sample, in which any other value but zero meets such a weight.
        dense_operations: The operations of one sample if no weight and no activation were zero.
    """

    footprint: int
    connection_sparsity: float | None
    activation_sparsity: float | None = None
    effective_acs: float | None = None
    effective_macs: float | None = None
    dense_operations: int | None = None


def measure_metrics(net: Network, inputs: Inputs | None = None) -> Metrics:
    """Measure `net`. With `inputs`, which are given as for `spikerig.run`, also run it and measure its activity."""
    connections = [projection for projection in net.projections if not _is_wiring(projection)]
    layers = {name: neurons for name, neurons in net.neurons.items() if not _is_junction(net, name)}
    footprint = _footprint(net, layers)
    n_weights = sum(_n_weights(net, projection) for projection in connections)
    n_used = sum(int(np.count_nonzero(projection.weight)) for projection in connections)
    connection_sparsity = 1 - n_used / n_weights if n_weights else None
    if inputs is None:
        return Metrics(footprint, connection_sparsity)

    job = Job(net, inputs, record="all")
    parts = [part for projection in connections for part in projection.by_delay()]
    traffic = {part.source: _Traffic(job.n_steps) for part in parts}
    for part in parts:
        traffic[part.source].arrivals[part.delay] = np.zeros((2, net[part.source].size))
    activations = [name for name, neurons in layers.items() if _is_activation(neurons)]
    n_active = 0
    for first_step, emitted in _run(job):
        n_active += sum(int(np.count_nonzero(emitted[name])) for name in activations)
        for name, sent in traffic.items():
            sent.add(emitted[name], first_step, net[name].emits_spikes)

    n_outputs = job.n_samples * job.n_steps * sum(net[name].size for name in activations)
    n_acs = 0.0
    n_macs = 0.0
    for part in parts:
        spikes, values = traffic[part.source].arrivals[part.delay]
        n_acs += _operations(net, part, spikes)
        n_macs += _operations(net, part, values)
    return Metrics(
        footprint,
        connection_sparsity,
        activation_sparsity=1 - n_active / n_outputs if n_outputs else None,
        effective_acs=n_acs / job.n_samples,
        effective_macs=n_macs / job.n_samples,
        dense_operations=job.n_steps * sum(_n_dense_synapses(net, projection) for projection in connections),
    )


class _Traffic:
    """Counts what each neuron of one population sends, in samples of `n_steps`.

    Attributes:
        arrivals: For each delay, the counts of what arrives before its sample ends, as (2, neurons). The first row
            counts spikes, and the second other values.
    """

    def __init__(self, n_steps: int) -> None:
        self._n_steps = n_steps
        self.arrivals: dict[int, Array] = {}

    def add(self, emitted: Array, first_step: int, are_spikes: bool) -> None:
        """Count what was `emitted` from `first_step` on, as (samples, steps, *shape)."""
        emitted = emitted.reshape(*emitted.shape[:2], -1)
        if are_spikes:
            self._count(0, emitted, first_step)
            return
        # NeuroBench takes a layer's input at one step for spikes if it has only the values -1, 0 and 1.
        is_sent = emitted != 0
        is_ternary = (~is_sent | (np.abs(emitted) == 1)).all(axis=2, keepdims=True)
        self._count(0, is_sent & is_ternary, first_step)
        self._count(1, is_sent & ~is_ternary, first_step)

    def _count(self, row: int, is_sent: Array, first_step: int) -> None:
        total = is_sent.sum(axis=(0, 1), dtype=np.int32)
        for delay, counts in self.arrivals.items():
            too_late = is_sent[:, max(self._n_steps - delay - first_step, 0) :]
            counts[row] += total - too_late.sum(axis=(0, 1), dtype=np.int32)


def _run(job: Job) -> Iterator[tuple[int, dict[str, Array]]]:
    """Run a job in pieces. Yield each piece's first step, and what every population emitted, the inputs included."""
    for samples, steps, trace in job:
        ports = {name: encode_port(job.net, name, x[samples, steps]) for name, x in job.inputs.items()}
        yield steps.start, ports | trace.activity


def _operations(net: Network, projection: Projection, n_sent: Array) -> float:
    if not n_sent.any():
        return 0.0
    if isinstance(projection, Sparse):  # this kind is quick to count, and may have weights that learn
        return float(n_sent[projection.pre[projection.weight != 0]].sum())
    return operations_through(net, projection, n_sent.reshape(net[projection.source].shape))


def _is_wiring(projection: Projection) -> bool:
    """Tell whether a projection only passes values on, selects some of them, or pools them."""
    if isinstance(projection, OneToOne):
        return True
    if isinstance(projection, Conv):
        return projection.weight.shape[1] == 1 and _has_one_weight(projection)
    if type(projection) is Sparse:
        has_one_source_each = len(np.unique(projection.post)) == len(projection.post)
        return has_one_source_each and _has_one_weight(projection)
    return False


def _has_one_weight(projection: Projection) -> bool:
    return bool(projection.weight.size and projection.weight.min() == projection.weight.max())


def _is_junction(net: Network, name: str) -> bool:
    """Tell whether a population is part of the wiring: it remembers nothing, and only wiring leads to it."""
    incoming = net.incoming[name]
    return bool(incoming) and not _n_states(net.neurons[name]) and all(map(_is_wiring, incoming))


def _is_activation(neurons: Neuron) -> bool:
    """NeuroBench counts the outputs of spiking neurons and of rectifiers, but not those of a plain sum."""
    return neurons.emits_spikes or getattr(neurons, "rectify", False)


def _n_dense_synapses(net: Network, projection: Projection) -> int:
    """Count the synapses, where a sparse projection stands for a whole matrix."""
    if isinstance(projection, Sparse):
        return net[projection.source].size * net[projection.target].size
    return net.n_synapses(projection)


def _n_weights(net: Network, projection: Projection) -> int:
    """Count the weights, where a convolution has only those of its kernels."""
    return _n_dense_synapses(net, projection) if isinstance(projection, Sparse) else int(projection.weight.size)


def _footprint(net: Network, layers: Mapping[str, Neuron]) -> int:
    n_numbers = 0
    for neurons in layers.values():
        n_numbers += sum(values.size for values in neurons.parameters.values() if values.any())
        n_numbers += neurons.size * _n_states(neurons)
    longest_delays: dict[str, int] = {}
    for projection in net.projections:
        longest_delays[projection.source] = max(longest_delays.get(projection.source, 0), projection.longest_delay)
    n_numbers += sum(net[source].size * delay for source, delay in longest_delays.items())
    return n_numbers * _NUMBER_BYTES + sum(_synapse_bytes(net, projection) for projection in net.projections)


def _n_states(neurons: Neuron) -> int:
    """Count the numbers that each neuron must remember from one step to the next."""
    n_states = 0
    for state in neurons.state_names:
        is_used = np.any(getattr(neurons, _OPTIONAL_STATES.get(state, ""), True))
        if is_used and state not in _DERIVED_STATES:
            n_states += 1
    return n_states


def _synapse_bytes(net: Network, projection: Projection) -> int:
    if _is_wiring(projection) and _has_one_weight(projection):
        return 0
    n_bytes = math.ceil(bits_of(projection) / 8) if net.integer else _NUMBER_BYTES
    if isinstance(projection, Sparse):
        n_bytes += 2 * _NUMBER_BYTES  # the numbers of its two neurons
    if isinstance(projection, Delayed):
        n_bytes += _DELAY_BYTES
    return n_bytes * int(projection.weight.size)
