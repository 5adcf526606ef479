"""Integrators, late resets, start voltages and synaptic delays, on each path of the engine that can meet them."""

from dataclasses import replace

import numpy as np
import pytest

import spikerig
from spikerig import LIF, Conv, Delayed, Dense, Graded, Input, Integrator, Network, OneToOne
from spikerig.models.chips import STATE_MAX
from spikerig.sim import engine, streaming
from spikerig.sim.engine import Engine, FastPaths, describe_paths, teams
from spikerig.sim.engine.paths import choose_paths

N_INPUTS = 70
SIZE = 150  # more than one row of packed weights, and no multiple of any vector


class Parts:
    """Draws neurons and weights that fire about as much in a float network as in an integer one."""

    def __init__(self, integer):
        self.rng = np.random.default_rng(0)
        self.integer = integer

    def amounts(self, low, high, shape=()):
        values = self.rng.uniform(low, high, shape)
        return np.rint(values * 256) if self.integer else values

    def decays(self, shape=()):
        return self.rng.integers(2000, 4000, shape) / 4096

    def lif(self, shape=SIZE, **fields):
        drawn = {
            "threshold": self.amounts(0.8, 1.2, shape),
            "voltage_decay": self.decays(shape),
            "voltage_bias": self.amounts(0.05, 0.1),
            "start_voltage": self.amounts(-1, 2, shape),
        }
        return LIF(shape, **drawn | fields)

    def late_lif(self, shape=SIZE, **fields):
        return self.lif(shape, reset="subtract", reset_delay=True, **fields)

    def integrator(self, shape):
        biases = {"voltage_bias": self.amounts(-0.1, 0.1, shape), "current_bias": self.amounts(-0.1, 0.1)}
        start = self.amounts(-1, 1, shape)
        return Integrator(shape, voltage_decay=self.decays(shape), current_decay=0.25, start_voltage=start, **biases)

    def weights(self, n_targets=SIZE, n_sources=SIZE):
        return self.amounts(-0.25, 0.25, (n_targets, n_sources))

    def network(self, neurons, projections):
        """Drive the first of `neurons` from the input. The last is the output."""
        first, *_, last = [*neurons, *neurons]
        feed = Dense("in", first, self.weights(neurons[first].size, N_INPUTS))
        return Network({"in": Input(N_INPUTS), **neurons}, [feed, *projections], last, integer=self.integer)


def recurrent_with_readout(parts):
    neurons = {"h": parts.late_lif(current_decay=0.5), "out": parts.integrator(20)}
    as_trained = parts.weights().astype(np.float32)
    return parts.network(neurons, [Dense("h", "h", as_trained, delay=1), Dense("h", "out", parts.weights(20))])


def integrator_between_layers(parts):
    neurons = {"a": parts.late_lif(), "filter": parts.integrator(SIZE), "b": parts.lif(30, refractory=2)}
    mixing = np.eye(30, SIZE) - np.eye(30, SIZE, 40)
    return parts.network(neurons, [Dense("a", "filter", parts.weights()), Dense("filter", "b", mixing, delay=2)])


def adaptation(parts, shape=SIZE, delay=1):
    neurons = {"h": parts.lif(shape, voltage_bias=parts.amounts(0.5, 0.6)), "slow": parts.integrator(shape)}
    tiring = OneToOne("slow", "h", -parts.rng.integers(0, 3, shape), delay=delay)
    return parts.network(neurons, [OneToOne("h", "slow", parts.amounts(0.1, 0.2)), tiring])


def slow_adaptation_of_an_image(parts):
    return adaptation(parts, shape=(3, 4, 5), delay=3)


def delay_for_each_synapse(parts):
    delays = parts.rng.integers(1, 63, (SIZE, SIZE))
    onward = Delayed.from_dense("h", "out", parts.weights(20), delays[:20] - 1, exponent=1)
    neurons = {"h": parts.lif(), "out": parts.integrator(20)}
    return parts.network(neurons, [Delayed.from_dense("h", "h", parts.weights(), delays), onward])


def delay_for_each_source(parts):
    delays = 1 + np.arange(SIZE) % 62
    return parts.network({"h": parts.late_lif()}, [Delayed.from_dense("h", "h", parts.weights(), delays)])


def delays_from_zero_within_a_cycle(parts):
    onward = Delayed.from_dense("a", "b", parts.weights(), np.arange(SIZE) % 3)
    back = Delayed.from_dense("b", "a", parts.weights(), np.full(SIZE, 2))
    return parts.network({"a": parts.lif(), "b": parts.lif()}, [onward, back])


def self_inhibition(parts, **fields):
    shape = (3, 4, 5)
    neurons = {"h": parts.lif(shape, current_decay=0.75, **fields)}
    coarse = OneToOne("h", "h", -parts.amounts(0.1, 0.2, (3, 1, 1)), delay=1, exponent=2)
    return parts.network(neurons, [coarse, OneToOne("h", "h", -parts.amounts(0.1, 0.2, 5), delay=1)])


def self_inhibition_while_refractory(parts):
    return self_inhibition(parts, refractory=2)


def self_inhibition_and_a_late_reset(parts):
    return self_inhibition(parts, reset="subtract", reset_delay=True)


def four_populations(parts):
    neurons = {name: parts.lif(40) for name in "abcd"}
    projections = [Dense(a, b, parts.weights(40, 40), delay=1) for a in neurons for b in neurons]
    return parts.network(neurons, projections)


def two_exponents(parts):
    projections = [Dense("h", "h", parts.weights(), delay=1, exponent=exponent) for exponent in (0, 1)]
    return parts.network({"h": parts.lif()}, [*projections, Dense("h", "h", 2 * parts.weights() + 1, delay=4)])


def large_enough_for_a_team(parts):
    neurons = {"h": parts.late_lif(600), "slow": parts.integrator(600)}
    projections = [Dense("h", "h", parts.weights(600, 600), delay=delay) for delay in (1, 3)]
    projections += [OneToOne("h", "slow", parts.amounts(0.1, 0.2)), OneToOne("slow", "h", -1, delay=1)]
    return parts.network(neurons, projections)


def small_circuit(parts):
    populations = {"in": Input(20), "h": parts.late_lif(20), "out": parts.integrator(3)}
    projections = [
        Dense("in", "h", parts.weights(20, 20)),
        Delayed.from_dense("h", "h", parts.weights(20, 20), parts.rng.integers(1, 5, (20, 20))),
        Delayed.from_dense("h", "out", parts.weights(3, 20), parts.rng.integers(0, 5, (3, 20))),
    ]
    return Network(populations, projections, "out", integer=parts.integer)


FAMILIES = [
    recurrent_with_readout,
    integrator_between_layers,
    adaptation,
    slow_adaptation_of_an_image,
    delay_for_each_synapse,
    delay_for_each_source,
    delays_from_zero_within_a_cycle,
    self_inhibition,
    self_inhibition_while_refractory,
    self_inhibition_and_a_late_reset,
    four_populations,
    two_exponents,
    small_circuit,
]


def draw_spikes(net, n_samples=2, n_steps=80):
    return (np.random.default_rng(1).random((n_samples, n_steps, *net["in"].shape)) < 0.2).astype(np.uint8)


def assert_same(actual, expected, net):
    tolerance = 0 if net.integer else 1e-9
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_matches_the_reference(net, x, target="engine"):
    expected = spikerig.run(net, x, "reference", record="all", voltages=True)
    actual = spikerig.run(net, x, target, record="all", voltages=True)
    for name in net.neurons:
        assert expected[name].min() < expected[name].max()
        assert_same(actual[name], expected[name], net)
    for name in net.with_voltage:
        assert_same(actual.voltages[name], expected.voltages[name], net)
    return expected


@pytest.mark.parametrize("integer", [False, True], ids=["float", "integer"])
@pytest.mark.parametrize("family", FAMILIES)
def test_batches_streams_and_closed_loops_match_the_reference(family, integer, monkeypatch):
    net = family(Parts(integer))
    x = draw_spikes(net)
    assert_matches_the_reference(net, x)
    whole = spikerig.run(net, x).output

    with spikerig.connect(net) as link:
        for sample, expected in zip(x, whole, strict=True):
            answers = np.array([link.step(frame) for frame in sample])
            np.testing.assert_array_equal(answers[link.latency :], expected[: len(sample) - link.latency])
            link.reset()

    monkeypatch.setattr(streaming, "PIECE", 5000)
    pieces = list(spikerig.stream(net, x))
    assert len(pieces) > len(x)
    for samples, steps, trace in pieces:
        np.testing.assert_array_equal(trace.activity[net.output], whole[samples, steps])


@pytest.mark.parametrize("target", ["engine", "cuda:cpu"])
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_network_without_cycles_is_exact_in_integers(target, is_constant):
    parts = Parts(integer=True)
    net = integrator_between_layers(parts)
    skip = Delayed.from_dense("in", "b", parts.weights(30, N_INPUTS), parts.rng.integers(2, 99, (30, N_INPUTS)))
    net = replace(net, projections=[*net.projections, skip])
    x = draw_spikes(net)
    assert_matches_the_reference(net, np.broadcast_to(x[:, :1], x.shape) if is_constant else x, target)


@pytest.mark.parametrize("target", ["engine", "cuda:cpu"])
def test_a_voltage_saturates_only_after_its_late_reset(target):
    populations = {
        "in": Input(1, kind="values", low=-STATE_MAX, high=STATE_MAX),
        "h": LIF(1, threshold=STATE_MAX - 2, voltage_bias=3, reset="subtract", reset_delay=True),
        "sum": Integrator(1),
    }
    net = Network(populations, [OneToOne("in", "h"), OneToOne("in", "sum")], "sum", integer=True)
    x = np.array([STATE_MAX, STATE_MAX, STATE_MAX - 6, -STATE_MAX, -STATE_MAX, -STATE_MAX]).reshape(1, -1, 1)
    expected = assert_matches_the_reference(net, x, target)
    assert expected.output.ravel().tolist() == [STATE_MAX, STATE_MAX, STATE_MAX, 0, -STATE_MAX, -STATE_MAX]


@pytest.mark.parametrize(
    "neurons",
    [
        LIF((4, 5, 5), threshold=9, start_voltage=7),
        LIF((4, 5, 5), threshold=9, reset="subtract", reset_delay=True),
        Integrator((4, 5, 5), voltage_decay=0.5),
    ],
    ids=["start", "late", "integrator"],
)
def test_a_stack_leaves_out_what_it_cannot_compute(neurons):
    populations = {"in": Input((4, 5, 5)), "a": LIF((4, 5, 5), threshold=9), "b": neurons, "c": Graded((4, 5, 5))}
    weight = np.random.default_rng(0).integers(0, 2, (4, 4, 3, 3))
    projections = [Conv("in", "a", weight, padding=1), Conv("a", "b", weight, padding=1), OneToOne("b", "c")]
    net = Network(populations, projections, "c", integer=True)
    x = draw_spikes(net, n_steps=8)
    np.testing.assert_array_equal(spikerig.run(net, x).output, spikerig.run(net, x, "reference").output)


def test_a_neuron_that_starts_over_its_threshold_fires_in_a_quiet_network():
    net = Network({"in": Input(1), "h": LIF(1, start_voltage=2)}, [OneToOne("in", "h")], "h")
    assert spikerig.run(net, np.zeros((1, 5, 1))).output.ravel().tolist() == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("fair_part", [0, 9], ids=["idle", "busy"])
def test_a_team_changes_no_bit_of_what_is_sent_in_bulk(fair_part, monkeypatch):
    net = large_enough_for_a_team(Parts(integer=False))
    x = draw_spikes(net, n_samples=1)
    assert_matches_the_reference(net, x)
    alone = spikerig.run(net, x, record="all", voltages=True)
    monkeypatch.setattr(teams, "_FAIR_PART", fair_part)
    monkeypatch.setattr(teams, "_FIRST_CREDIT", 0)
    monkeypatch.setattr(engine, "_PIECE", 1)
    shared = spikerig.run(net, x, Engine.with_fast_paths(FastPaths(forced_team_size=2)), record="all", voltages=True)
    np.testing.assert_array_equal(shared.output, alone.output)
    np.testing.assert_array_equal(shared.voltages["h"], alone.voltages["h"])


def test_each_form_takes_its_fast_path():
    parts = Parts(integer=True)
    assert [choice.path for choice in describe_paths(self_inhibition(parts))] == ["layer"]
    assert len(choose_paths(four_populations(parts)).stages[0].group.in_bulk) == 16
    assert [str(each) for each in choose_paths(adaptation(parts)).stages[0].group.in_bulk] == ["slow -> h"]
    assert choose_paths(delay_for_each_synapse(parts)).stages[0].group.has_ring
    assert not choose_paths(delay_for_each_source(parts)).stages[0].group.has_ring
