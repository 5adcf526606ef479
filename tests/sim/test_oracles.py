"""What the oracles promise besides their spikes: they are independent, see faults, and refuse unknown kinds."""

from dataclasses import replace

import numpy as np
import pytest
from networks import chain, spikes

import spikerig
from spikerig import LIF, Delayed, Dense, Input, Integrator, Network
from spikerig.sim import suite
from spikerig.sim.conformance.temporal_cases import temporal_cases
from spikerig.sim.oracles import nest_kernel
from spikerig.sim.oracles.brian2 import Brian2
from spikerig.sim.oracles.nest import Nest
from spikerig.sim.reference import Reference


class OtherLIF(LIF):
    pass


@pytest.mark.parametrize("oracle", [Brian2(), Nest()], ids=["brian2", "nest"])
def test_a_kind_that_is_not_in_the_table_is_neither_run_nor_replayed(oracle):
    net = Network({"in": Input(1), "h": OtherLIF(1)}, [Dense("in", "h", [[1]])], "h")
    (reason,) = oracle.obstacles(net)
    assert "'h' is of the kind OtherLIF" in reason
    assert oracle.replay(net, {"in": np.ones((1, 2, 1)), "h": np.ones((1, 2, 1))}) is None


def test_nest_stops_for_ctrl_c_within_a_sample_and_can_run_again(needs, monkeypatch):
    needs("nest")
    net = chain(voltage_decay=0.9)
    x = spikes(net, n_samples=1, n_steps=3000)

    class ClockThatPressesCtrlC:
        @staticmethod
        def perf_counter():
            if nest_kernel._import_nest().biological_time > 0:
                raise KeyboardInterrupt
            return 0.0

    with monkeypatch.context() as patch:
        patch.setattr(nest_kernel, "time", ClockThatPressesCtrlC)
        with pytest.raises(KeyboardInterrupt):
            spikerig.run(net, x, "nest")
    assert nest_kernel._import_nest().biological_time < 100
    np.testing.assert_array_equal(spikerig.run(net, x, "nest").output, spikerig.run(net, x).output)


def delayed_readout(integer):
    """Graded values and spikes, each through a delay for each synapse, into a leaky integrator."""
    rng = np.random.default_rng(0)
    populations = {
        "in": Input(4, kind="values", low=0, high=3),
        "h": LIF(6, threshold=900, voltage_decay=0.75, reset="subtract", reset_delay=True, start_voltage=500),
        "out": Integrator(5, voltage_decay=0.75, current_decay=0.5, start_voltage=-300),
    }
    projections = [
        Delayed.from_dense("in", "h", rng.integers(1, 200, (6, 4)), rng.integers(0, 5, (6, 4))),
        Delayed.from_dense("h", "out", rng.integers(50, 200, (5, 6)), rng.integers(0, 5, (5, 6))),
    ]
    return Network(populations, projections, "out", integer=integer), rng.integers(0, 4, (2, 15, 4))


@pytest.mark.parametrize("integer", [False, True], ids=["float", "integer"])
@pytest.mark.parametrize("oracle", [Brian2, Nest])
def test_a_sample_of_neurons_keeps_the_delay_of_each_synapse(oracle, integer, needs, monkeypatch):
    needs(oracle.name)
    monkeypatch.setattr(oracle, "max_synapses", 20)
    (result,) = spikerig.conform(*delayed_readout(integer), oracle(), voltages=True).results
    assert result.verdict == "sampled", result


@pytest.mark.parametrize("name", ["brian2", "nest"])
def test_the_oracles_do_not_split_delays_as_the_reference_does(name, needs, monkeypatch):
    net, x = delayed_readout(integer=False)
    net = replace(net, populations={**net.populations, "h": replace(net["h"], reset="value", reset_delay=False)})
    expected = spikerig.run(net, x, "reference").output
    monkeypatch.delattr(Delayed, "by_delay")  # what it inherits would give every synapse the shortest delay
    np.testing.assert_allclose(spikerig.run(net, x, needs(name)).output, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("h", {"reset_delay": False}),
        ("h", {"start_voltage": 400}),
        ("out", {"start_voltage": -280}),
        ("out", {"voltage_decay": 0.75 - 1 / 128}),
    ],
)
def test_nests_replay_is_tight_enough_to_see_a_fault(name, fault, needs):
    needs("nest")
    net, x = delayed_readout(integer=True)

    class FaultyNest(Nest):
        def replay(self, part, known):
            if name in part.neurons:
                part = replace(part, populations={**part.populations, name: replace(part[name], **fault)})
            return super().replay(part, known)

    assert spikerig.conform(net, x, Nest()).results[0].verdict == "bounded"
    (result,) = spikerig.conform(net, x, FaultyNest()).results
    assert (result.verdict, result.first_mismatch.population) == ("mismatch", name)


@pytest.mark.parametrize("integer", [False, True], ids=["float", "integer"])
def test_one_wrong_delay_is_traced_to_its_population(integer):
    net, x = delayed_readout(integer)
    into_hidden, into_output = net.projections
    delays = into_hidden.delays.copy()
    delays[0] += 1
    faulty = replace(net, projections=[replace(into_hidden, delays=delays), into_output])
    elsewhere = spikerig.run(faulty, x, "reference", record="all", voltages=True)
    (result,) = spikerig.conform(net, x, elsewhere, voltages=True).results
    assert (result.first_mismatch.neuron, result.diagnosis.at_fault) == (0, ["h"])


def test_what_nest_keeps_of_a_start_voltage_after_a_reset_is_no_mismatch(needs):
    starts = np.linspace(1.1, 1.9, 20)
    neurons = LIF(20, current_decay=0.37, start_voltage=starts)
    net = Network({"in": Input(1), "h": neurons}, [Dense("in", "h", np.ones((20, 1)))], "h")
    assert spikerig.conform(net, np.zeros((1, 6, 1)), needs("nest"), voltages=True).conforms


def test_a_backend_that_has_not_declared_a_part_declines_its_cases_by_name():
    class Older(spikerig.Backend):
        name = "older"

        def run(self, net, signals, record, voltages):
            return Reference().run(net, signals, record, voltages)

    report = suite.qualify(Older())
    assert report.conforms
    assert report.partial
    assert len(report.notes) == len(list(temporal_cases()))
    for part in "kind Integrator", "kind Delayed", "a reset_delay", "a start_voltage":
        assert f"{part}, which older has not declared" in str(report)
