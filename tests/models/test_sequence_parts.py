"""Leaky integrators, late resets, start voltages, delays for each synapse and readout rules, against hand results."""

import numpy as np
import pytest

import spikerig
from spikerig import LIF, Delayed, Input, InputError, Integrator, Network, OneToOne, UnsupportedError
from spikerig.models.ir import readout, snn
from spikerig.sim.backend import Backend


def one_population(neurons, weight=1, **options):
    return Network({"in": Input(1), "out": neurons}, [OneToOne("in", "out", weight)], "out", **options)


def output(net, spikes):
    return spikerig.run(net, np.reshape(spikes, (1, -1, 1)), "reference").output.ravel().tolist()


def delayed_network():
    projection = Delayed.from_dense("in", "out", [[1, 10]], delays=[[3, 1]])
    return Network({"in": Input(2), "out": spikerig.Graded(1)}, [projection], "out")


def test_an_integrator_emits_its_voltage():
    net = one_population(Integrator(1, voltage_decay=0.5, current_decay=0.5, start_voltage=4))
    assert output(net, [1, 0, 0]) == [3, 2, 1.25]


def test_an_integer_integrator_is_bounded_by_its_leak_or_by_saturation():
    leaky = one_population(Integrator(1, voltage_decay=0.75), weight=-100, integer=True)
    assert tuple(leaky.ranges["out"]) == (-400, 0)
    assert min(output(leaky, np.ones(50))) == -397  # truncation keeps it from the bound
    endless = one_population(Integrator(1), integer=True)
    assert endless.ranges["out"].high == 2**23 - 1


@pytest.mark.parametrize(("reset_delay", "spikes"), [(False, [1, 1, 1, 1]), (True, [1, 0, 1, 0])])
def test_a_late_subtraction_does_not_decay(reset_delay, spikes):
    neuron = LIF(1, voltage_decay=0.5, reset="subtract", reset_delay=reset_delay)
    assert output(one_population(neuron, weight=1.125), [1, 1, 1, 1]) == spikes


def test_a_neuron_starts_at_its_start_voltage():
    assert output(one_population(LIF(1, threshold=2.5, start_voltage=2)), [1, 1, 1, 1]) == [1, 0, 0, 1]


def test_each_synapse_takes_its_own_delay():
    net = delayed_network()
    x = np.zeros((1, 5, 2))
    x[0, 0] = 1
    assert spikerig.run(net, x, "reference").output.ravel().tolist() == [0, 10, 0, 1, 0]
    assert (net.projections[0].delay, net.projections[0].longest_delay) == (1, 3)


def test_delays_stay_with_their_synapses_when_those_are_sorted():
    projection = Delayed("a", "b", [1, 2, 3], pre=[2, 0, 1], post=[1, 1, 0], delays=[0, 5, 9])
    assert dict(zip(projection.weight.tolist(), projection.delays.tolist(), strict=True)) == {1: 0, 2: 5, 3: 9}


@pytest.mark.parametrize("delays", [[-1], [0.5], [4097], [1, 2]])
def test_bad_delays_are_refused(delays):
    with pytest.raises(InputError, match="delay"):
        Delayed("a", "b", [1], pre=[0], post=[0], delays=delays)


@pytest.mark.parametrize(("rule", "answer"), [("sum", [0]), ("max", [1]), ("last", [2]), ("each", [[1, 0, 2]])])
def test_readout_rules(rule, answer):
    emitted = np.array([[[3, 5, 0], [3, 0, 0], [3, 0, 4]]])
    assert readout.answers(emitted, rule).tolist() == answer


@pytest.mark.parametrize(
    "net",
    [
        one_population(Integrator(1)),
        one_population(LIF(1, start_voltage=0.5)),
        one_population(LIF(1, reset="subtract", reset_delay=True)),
        one_population(LIF(1), readout="max"),
        delayed_network(),
    ],
)
def test_only_new_parts_need_the_second_format(net, tmp_path):
    net.save(tmp_path / "a.snn")
    again = spikerig.load(tmp_path / "a.snn")
    assert (again, again.readout) == (net, net.readout)
    assert snn.format_version(net) == 2
    assert snn.format_version(one_population(LIF(1))) == 1


def test_a_plug_in_that_declares_nothing_is_not_given_a_later_field():
    class Old(Backend):
        name = "old"

        def run(self, net, signals, record, voltages):
            raise AssertionError("It must not run.")

    with pytest.raises(UnsupportedError, match="'out' has a start_voltage, which old has not declared"):
        Old().check(one_population(LIF(1, start_voltage=0.5)))
