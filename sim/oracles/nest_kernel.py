"""Build one component of a network in NEST's kernel, simulate it, and read back what it did.

A *component* is one population, or one cycle of them.

One step is one millisecond in NEST. The samples follow each other, one *period* apart, and the voltages are set back
to rest between them. In NEST a projection takes at least one step, so each population runs some steps behind the
inputs: its `timing.start`. So step t of a population, in sample s, happens at NEST's time

    s * period + _LEAD + timing.start[name] + t

This module knows no kind of neuron. `nest.py` describes each population to it as `NestNeurons`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Projection
from spikerig.models.passes import Timing, retime
from spikerig.sim.backend import Trace
from spikerig.sim.oracles.synapses import list_synapses
from spikerig.sim.signals import Signals, extent
from spikerig.support.arrays import Array, per_neuron

OUT_OF_REACH = 1e300  # a threshold at which a neuron never fires
_KICK = 1e302  # a weight that makes a neuron fire even with that threshold
_BIAS_LATENCY = 2  # steps, which is enough for a bias to act through a synaptic current
_LEAD = _BIAS_LATENCY + 1  # NEST's time at step 0 of an input. The 1 is because NEST takes no spike at time 0.
_KICK_MARGIN = 3  # steps, which are left for spikes to arrive, both before the kick and after it

# NEST does not look for Ctrl-C as it runs, so it runs in slices, whose length adapts to take about this long.
_SLICE_SECONDS = 0.25
_FIRST_SLICE_STEPS = 16
_MAX_SLICE_STEPS = 1024  # since a quiet network can turn busy


@dataclass(frozen=True)
class NestNeurons:
    """A population in NEST's terms. Each array broadcasts to the population's shape.

    Attributes:
        model: The name of NEST's neuron model.
        settings: The model's parameters, by NEST's names.
        biases: The drive that stands for the biases and the start voltage: in a sample's first step, in its second,
            and in every later one.
        current_gain: For a model with a synaptic current, the voltage that a unit of it adds in one step.
        refractory: The number of steps after a spike in which a neuron cannot fire.
    """

    model: str
    settings: Mapping[str, Array | float]
    biases: tuple[Array, Array, Array]
    current_gain: Array | None = None
    refractory: int = 0

    @property
    def has_current(self) -> bool:
        """Whether a spike reaches the voltage through a synaptic current, which takes one more step."""
        return self.current_gain is not None


def timing_in_nest(net: Network, neurons: Mapping[str, NestNeurons]) -> Timing:
    """Retime `net`. A spike takes one step to arrive and, if any of the `neurons` have a current, another to act."""
    has_currents = any(population.has_current for population in neurons.values())
    return retime(net, least=2 if has_currents else 1)


class Kernel:
    """One component in NEST's one global kernel, which this resets.

    Args:
        net: The component, whose inputs stand for everything that drives it.
        neurons: Each of its populations of neurons, by name.
        signals: What its inputs emit. If it has plastic projections, that must be a single sample.
    """

    def __init__(self, net: Network, neurons: Mapping[str, NestNeurons], signals: Signals) -> None:
        self.nest = _import_nest()
        self.net = net
        self.neurons = neurons
        self.signals = signals
        self.n_samples, self.n_steps = extent(signals)
        self.timing = timing_in_nest(net, neurons)
        self.now = 0  # NEST's time, which is slow to ask NEST for
        self.slice_steps = _FIRST_SLICE_STEPS

        latencies = [self.timing.latency(each) + each.longest_delay - each.delay for each in net.projections]
        longest_latency = max([_BIAS_LATENCY, *latencies])
        last_start = max(self.timing.start.values())
        self.period = _LEAD + last_start + self.n_steps + longest_latency + 1  # so that every spike has arrived
        self.nest.ResetKernel()
        self.nest.set(resolution=1.0, min_delay=1.0, max_delay=float(longest_latency))

        # NEST's nodes for each population, and those that send through each plastic projection.
        self.nodes = {name: self._create_generators(values, first_time=_LEAD) for name, values in signals.items()}
        for name in net.neurons:
            self.nodes[name] = self._create_neurons(name)
        self.plastic_sources = {
            name: self._connect_plastic(projection)
            for name, projection in net.plastic.items()
            if projection.weight.size
        }
        for projection in net.projections:
            if not isinstance(projection, STDP):
                self._connect_static(projection)
        for name in net.neurons:
            self._connect_bias(name)

    def run(self, trace: Trace) -> None:
        """Simulate every sample, and fill in the arrays of `trace`."""
        spikes = {name: array for name, array in trace.activity.items() if self.net[name].emits_spikes}
        # A population that emits values has them as its voltage.
        voltages = {name: array for name, array in trace.activity.items() if name not in spikes} | trace.voltages
        recorders = {name: self.nest.Create("spike_recorder") for name in spikes}
        meters = {name: self.nest.Create("multimeter", {"record_from": ["V_m"], "interval": 1.0}) for name in voltages}
        for name, recorder in recorders.items():
            self.nest.Connect(self.nodes[name], recorder)
        for name, meter in meters.items():
            self.nest.Connect(meter, self.nodes[name])

        for sample in range(self.n_samples):
            if self.plastic_sources:
                self._simulate_to_last_spikes()
            self._simulate_until((sample + 1) * self.period)
            for name in self.net.neurons:
                self.nodes[name].set(V_m=0.0)

        for name, recorder in recorders.items():
            self._store(spikes[name], name, recorder.events, np.ones(recorder.n_events))
        for name, meter in meters.items():
            events = meter.events
            self._store(voltages[name], name, events, np.asarray(events["V_m"]))
        if self.plastic_sources:
            self._apply_pending_potentiation()
            for name in self.plastic_sources:
                trace.weights[name][0] = self._read_weights(self.net.plastic[name])

    def _create_generators(self, values: Array, first_time: int) -> Any:
        """Make a spike generator for each neuron of `values`, which are (samples, steps, *shape).

        A generator fires wherever its value is not zero, with that value as the spike's weight. Step 0 of the first
        sample is at `first_time`.
        """
        sample_starts = first_time + self.period * np.arange(self.n_samples)
        times = (sample_starts[:, None] + np.arange(self.n_steps)).ravel().astype(float)
        settings: list[dict[str, Array]] = []
        for series in values.reshape(len(times), -1).T.astype(float):
            fires = series != 0
            settings.append({"spike_times": times[fires], "spike_weights": series[fires]} if fires.any() else {})
        generators = self.nest.Create("spike_generator", len(settings))
        generators.set(settings)
        return generators

    def _create_neurons(self, name: str) -> Any:
        population = self.net[name]
        settings = {}
        for key, setting in self.neurons[name].settings.items():
            values = np.asarray(setting)
            settings[key] = values.item() if values.size == 1 else per_neuron(values, population.shape).tolist()
        return self.nest.Create(self.neurons[name].model, population.size, settings)

    def _connect_static(self, projection: Projection) -> None:
        listed = list_synapses(self.net, projection)
        sources = self.nodes[projection.source]
        latencies = self.timing.latency(projection) + listed.delay - projection.delay
        self._connect(sources, listed.pre, projection.target, listed.post, listed.weight, latencies)

    def _connect_bias(self, name: str) -> None:
        """Send the biases as spikes, which is exact where NEST's constant current is not."""
        # One generator fires in each sample's first step, one in its second, and one in all later steps.
        fires = np.minimum(np.arange(self.n_steps), 2)[:, None] == np.arange(3)
        first_time = _LEAD + self.timing.start[name] - _BIAS_LATENCY
        generators = self._create_generators(np.broadcast_to(fires, (self.n_samples, *fires.shape)), first_time)

        weights = np.stack([per_neuron(bias, self.net[name].shape) for bias in self.neurons[name].biases])
        generator, neuron = np.nonzero(weights)
        self._connect(generators, generator, name, neuron, weights[generator, neuron], _BIAS_LATENCY)

    def _connect(
        self, sources: Any, pre: Array, target: str, post: Array, weights: Array, latency: Array | int
    ) -> None:
        """Make a spike of `sources[pre[k]]` add `weights[k]` to the voltage of neuron `post[k]`, `latency` steps on."""
        if not weights.size:
            return
        delay = latency
        current_gain = self.neurons[target].current_gain
        if current_gain is not None:
            weights = weights / per_neuron(current_gain, self.net[target].shape)[post]
            delay = latency - 1
        self._create_synapses("static_synapse", _ids(sources, pre), _ids(self.nodes[target], post), weights, delay)

    def _connect_plastic(self, projection: STDP) -> Any:
        """Join two populations by NEST's `stdp_synapse`, and return the nodes that send through it."""
        sources = self.nodes[projection.source]
        targets = self.nodes[projection.target]
        if projection.source in self.signals:
            # A generator cannot send through a plastic synapse, so a parrot repeats its spikes, one step later.
            sources = self.nest.Create("parrot_neuron", len(sources))
            first_time = _LEAD + self.timing.start[projection.target] - 1
            generators = self._create_generators(self.signals[projection.source], first_time)
            self.nest.Connect(generators, sources, "one_to_one")

        scale = 2.0**projection.exponent
        rule = {
            "lambda": projection.rate,
            "alpha": projection.alpha,
            "mu_plus": projection.mu,
            "mu_minus": projection.mu,
            "tau_plus": projection.tau,
            "Wmax": projection.limit * scale,
            "weight": projection.limit * scale,  # the default, which must have the sign of Wmax
        }
        model = _synapse_model(projection)
        targets.set(tau_minus=projection.tau)
        self.nest.CopyModel("stdp_synapse", model, rule)
        weights = _never_zero(projection.weight * scale, projection.sign)
        source_ids = _ids(sources, projection.pre)
        target_ids = _ids(targets, projection.post)
        self._create_synapses(model, source_ids, target_ids, weights, projection.delay)
        return sources

    def _create_synapses(
        self, model: str, source_ids: Array, target_ids: Array, weights: Array, delay: Array | int
    ) -> None:
        synapses = {"synapse_model": model, "weight": weights, "delay": np.full(len(weights), delay, float)}
        self.nest.Connect(source_ids, target_ids, "one_to_one", synapses)

    def _simulate_until(self, end_time: int) -> None:
        """Advance NEST's time to `end_time`, in slices between which Python can act on Ctrl-C."""
        with self.nest.RunManager():
            while self.now < end_time:
                n_steps = min(end_time - self.now, self.slice_steps)
                started = time.perf_counter()
                self.nest.Run(float(n_steps))
                seconds = time.perf_counter() - started
                self.now += n_steps

                steps_that_fit = int(n_steps * _SLICE_SECONDS / max(seconds, 1e-9))
                self.slice_steps = max(1, min(steps_that_fit, 4 * self.slice_steps, _MAX_SLICE_STEPS))

    def _simulate_to_last_spikes(self) -> None:
        """Run each population to its last step, and then stop it firing, or STDP would learn from later spikes."""
        start = self.timing.start
        for name in sorted(self.net.spiking, key=lambda name: start[name]):
            self._simulate_until(_LEAD + start[name] + self.n_steps - 1)
            self.nodes[name].set(V_th=OUT_OF_REACH)

    def _apply_pending_potentiation(self) -> None:
        """NEST updates a weight only as its source fires, so make every source fire once, with depression off."""
        longest_refractory = max(neurons.refractory for neurons in self.neurons.values())
        kick_time = self.now + longest_refractory + _KICK_MARGIN
        kick = self.nest.Create("spike_generator", params={"spike_times": [float(kick_time)]})
        for name, sources in self.plastic_sources.items():
            projection = self.net.plastic[name]
            synapses = self.nest.GetConnections(synapse_model=_synapse_model(projection))
            weights = _never_zero(np.atleast_1d(synapses.weight), projection.sign)
            synapses.set([{"alpha": 0.0, "weight": weight} for weight in weights.tolist()])
            self.nest.Connect(kick, sources, syn_spec={"weight": _KICK, "delay": 1.0})
        self._simulate_until(kick_time + _KICK_MARGIN)

    def _read_weights(self, projection: STDP) -> Array:
        """Return the learned weights in the projection's own order, which is by target and then by source."""
        synapses = self.nest.GetConnections(synapse_model=_synapse_model(projection))
        found = synapses.get(["source", "target", "weight"])
        order = np.lexsort((np.atleast_1d(found["source"]), np.atleast_1d(found["target"])))
        return np.asarray(np.atleast_1d(found["weight"])[order] / 2.0**projection.exponent)

    def _store(self, array: Array, name: str, events: dict[str, Any], values: Array) -> None:
        """Write the `values` of a population's recorded `events` into `array`, which is (samples, steps, *shape)."""
        own_time = np.rint(events["times"]).astype(int) - _LEAD - self.timing.start[name]
        sample, step = np.divmod(own_time, self.period)
        neuron = np.asarray(events["senders"], int) - self.nodes[name][0].global_id
        in_sample = (sample >= 0) & (step < self.n_steps)
        neuron_index = np.unravel_index(neuron[in_sample], array.shape[2:])
        array[sample[in_sample], step[in_sample], *neuron_index] = values[in_sample]


@cache
def _import_nest() -> Any:
    os.environ["PYNEST_QUIET"] = "1"  # its banner would go to stdout
    import nest

    nest.verbosity = nest.VerbosityLevel.ERROR
    return nest


def _ids(nodes: Any, indices: Array) -> Array:
    """Return NEST's ids of some of `nodes`, which were created together."""
    return np.asarray(indices.astype(np.int64) + nodes[0].global_id)


def _synapse_model(projection: STDP) -> str:
    """Name the projection's own copy of `stdp_synapse`, by which its synapses are found again."""
    return f"stdp_synapse:{projection.name}"


def _never_zero(weights: Array, sign: int) -> Array:
    """Make zero weights tiny, with the given `sign`. NEST takes zero as positive, and refuses it if `Wmax` < 0."""
    return np.asarray(sign * np.maximum(np.abs(weights), np.finfo(float).tiny))
