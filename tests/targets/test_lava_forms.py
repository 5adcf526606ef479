"""Integrators, synaptic delays, start voltages, other resets and groups of neurons, on stock Lava processes."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from lava_networks import assert_as_the_reference, recurrent_with_a_readout, side_by_side, weights
from networks import spikes

import spikerig
from spikerig import LIF, Conv, Delayed, Dense, Input, Integrator, Network, OneToOne, UnsupportedError
from spikerig.models.chips import CHIPS
from spikerig.targets import lava
from spikerig.targets.lava import plan
from spikerig.targets.lava.energy import measure
from spikerig.targets.lava.fit import fit


def kinds_in(net):
    return [process["kind"] for process in plan.lower(net, [net.output], None).processes]


def with_a_grouped_output():
    return side_by_side({"out": LIF(4, threshold=[12_800, 6400, 12_800, 640], current_decay=0.5, current_bias=-640)})


def run_exported(net, x, folder, python, on_chip=False):
    """Run one sample through the program in an exported folder's README."""
    spikerig.export(net, folder / "my_net")
    np.save(folder / "x.npy", x)
    example = re.search(r"```python\n(.*?)```", (folder / "my_net" / "README.md").read_text(), re.DOTALL)[1]
    (folder / "program.py").write_text(example.replace("SpikingNetwork()", f"SpikingNetwork(on_chip={on_chip})"))
    subprocess.run([python, "-E", "program.py"], cwd=folder, check=True, timeout=300)
    return np.load(folder / "output.npy")


def test_a_recurrent_network_with_delays_groups_and_a_readout_is_exact_on_several_samples():
    net = recurrent_with_a_readout()
    assert lava.Lava().caveats(net) == []
    assert_as_the_reference(net, spikes(net, 2, 75))


def test_a_closed_loop_answers_with_the_readouts_voltage():
    net = recurrent_with_a_readout()
    with spikerig.connect(net, "lava") as remote, spikerig.connect(net, "reference") as local:
        for sample in spikes(net, 2, 8):
            for frame in sample:
                np.testing.assert_array_equal(remote.step(frame), local.step(frame))
            remote.reset()
            local.reset()


@pytest.mark.parametrize("net", [recurrent_with_a_readout(), with_a_grouped_output()])
def test_an_exported_folder_gives_a_voltage_or_grouped_spikes_in_the_networks_order(net, tmp_path):
    x = spikes(net, 1)
    output = run_exported(net, x[0], tmp_path, lava.Lava().python())
    np.testing.assert_array_equal(output, spikerig.run(net, x, "reference").output[0])


def test_a_streaming_readout_saturates_and_never_fires():
    populations = {"up": Integrator(4, voltage_bias=2**18, current_decay=0.875), "down": Integrator(4, voltage_decay=0)}
    net = replace(side_by_side(populations), steps=30)
    x = spikes(net, 2, 30)
    assert plan.can_stream(net)
    assert spikerig.run(net, x, "reference").output.max() == 2**23 - 1
    assert_as_the_reference(net, x)
    assert "the chip keeps 1/4096" in plan.obstacles(net, on_chip=True)[0]


def test_a_sparse_projection_with_many_delays_is_one_process():
    each = np.arange(70)
    projection = Delayed("in", "out", np.arange(70) % 5, pre=each, post=each[::-1], delays=each % 20, exponent=7)
    net = Network({"in": Input(70), "out": LIF(70, threshold=192)}, [projection], "out", integer=True, steps=25)
    assert kinds_in(net) == ["LIF", "DelaySparse"]
    assert_as_the_reference(net, spikes(net, 2, 25))


def test_integer_resets():
    thresholds = np.array([640, 6400, 40_000, 19_200])
    subtract = {"reset": "subtract", "threshold": thresholds}
    populations = {
        "plain": LIF(4, **subtract, start_voltage=1),
        "late": LIF(4, **subtract, reset_delay=True, voltage_decay=3687 / 4096, voltage_bias=77),
        "never": LIF(
            4, reset="subtract", threshold=0, voltage_decay=0.75, current_decay=1229 / 4096, voltage_bias=-9e3
        ),
        "value": LIF(4, threshold=12_800, voltage_decay=0.5, reset_voltage=[-128, 385, 0, -70_016]),
    }
    net = side_by_side(populations)
    assert plan.obstacles(net, on_chip=True) == []
    assert_as_the_reference(net, spikes(net, 2))


def test_float_resets_and_a_float_readout():
    leaky = {"voltage_decay": 0.9, "current_decay": 0.6}
    populations = {
        "late": LIF(4, reset="subtract", reset_delay=True, threshold=[1, 2, 3, 4], **leaky),
        "at_once": LIF(4, reset="subtract", threshold=2, start_voltage=0.7, **leaky),
        "value": LIF(4, reset_voltage=-0.4, **leaky),
        "readout": Integrator(4, current_bias=0.1, **leaky),
    }
    net = side_by_side(populations, integer=False)
    assert_as_the_reference(net, spikes(net, 2))


def test_a_tie_fires_only_an_inclusive_neuron_that_subtracts():
    populations = {
        "in": Input(1),
        "strict": LIF(1, reset="subtract"),
        "equal": LIF(1, reset="subtract", inclusive=True),
    }
    net = Network(populations, [OneToOne("in", "strict", 0.5), OneToOne("in", "equal", 0.5)], "equal")
    assert_as_the_reference(net, np.ones((1, 6, 1)))


def refractory_layers(output):
    neurons = LIF(5, threshold=12_800, voltage_decay=0.875, refractory=1, voltage_bias=-50)
    projections = [
        Dense("in", "first", weights(5, 6), exponent=7),
        Dense("first", "first", weights(5, 5, seed=2) - 40, delay=1, exponent=7),
        Dense("first", "second", weights(5, 5, seed=3), exponent=7),
        Dense("second", "sum", weights(2, 5), exponent=7),
    ]
    populations = {"in": Input(6), "first": neurons, "second": neurons, "sum": Integrator(2)}
    return Network(populations, projections, output, integer=True)


def test_a_refractory_period_of_one_step_is_exact_in_a_cycle():
    net = refractory_layers("second")
    assert_as_the_reference(net, spikes(net, 2, 25, rate=0.6))
    estimate = fit(net, CHIPS["loihi2"])
    assert (estimate.fits, estimate.cores) == (True, 5)


def test_a_refractory_period_keeps_the_latency_of_a_closed_loop_unless_it_is_the_outputs():
    net = refractory_layers("sum")
    with spikerig.connect(net, "lava") as remote, spikerig.connect(net, "reference") as local:
        answers = np.array([(remote.step(frame), local.step(frame)) for frame in spikes(net, 1, 12, rate=0.6)[0]])
    assert answers.any()
    np.testing.assert_array_equal(answers[:, 0], answers[:, 1])
    with pytest.raises(UnsupportedError, match="a step late"):
        spikerig.connect(refractory_layers("second"), "lava")


def test_channels_that_differ_stay_convolutions_even_across_stages(monkeypatch):
    monkeypatch.setattr(lava, "_STAGE_PROJECTIONS", 1)
    thresholds = np.reshape([12_800, 32_000, 12_800], (3, 1, 1))
    populations = {"in": Input((2, 3, 4)), "a": LIF((3, 3, 4), threshold=thresholds), "b": LIF((1, 2, 3), threshold=64)}
    first = Conv("in", "a", weights(3, 2, 3, 3), padding=1, exponent=7)
    net = Network(populations, [first, Conv("a", "b", weights(1, 3, 2, 2) - 30, exponent=7)], "b", integer=True)
    assert sorted(kinds_in(net)) == ["Conv"] * 4 + ["LIF"] * 3
    assert_as_the_reference(net, spikes(net, 1, 10))


def test_a_group_whose_weights_are_all_negative_keeps_the_lowest_one():
    populations = {"in": Input(2), "out": LIF(2, threshold=[64, 128])}
    net = Network(populations, [Dense("in", "out", [[-128, -1], [127, 1]], exponent=7)], "out", integer=True)
    assert_as_the_reference(net, spikes(net, 1, 6))


def test_each_group_takes_cores_of_its_own(tmp_path):
    def layer(n_groups):
        out = LIF(1000, threshold=64, voltage_decay=1 - np.arange(1000) % n_groups / 4096)
        return Network({"in": Input(1000), "out": out}, [OneToOne("in", "out", exponent=7)], "out", integer=True)

    assert [fit(layer(n), CHIPS["loihi2"]).cores for n in (1, 7, 128, 129)] == [1, 7, 128, 129]
    assert fit(layer(128), CHIPS["loihi2"]).fits
    assert kinds_in(layer(128)).count("LIF") == 128
    assert "one process, with a value for each neuron" in lava.Lava().caveats(layer(128))[0]
    with pytest.raises(UnsupportedError, match=r"'out' has 129 combinations.*fewer values"):
        spikerig.export(layer(129), tmp_path / "net")


def test_a_subtraction_counts_as_synaptic_work_and_needs_loihi_2():
    out = LIF(1, threshold=64 * 300, reset="subtract")
    net = Network({"in": Input(1), "out": out}, [OneToOne("in", "out", 100, exponent=7)], "out", integer=True)
    cost = measure(net, np.reshape([1, 1, 0], (1, 3, 1)))
    assert (cost.spikes, cost.synaptic_operations, cost.populations[0].peak_sum) == (1, 4, 300)
    assert fit(net, CHIPS["loihi2"]).fits
    assert "programmable neurons" in fit(net, CHIPS["loihi1"]).obstacles[0]


@pytest.mark.parametrize(
    ("neurons", "cause"),
    [
        (LIF(4, threshold=640, reset="subtract", current_decay=0.5), "subtraction.*with a synaptic current"),
        (LIF(4, threshold=640, reset="subtract", voltage_decay=0.75), "subtraction.*not a multiple of 64"),
        (LIF(4, threshold=640, refractory=1, current_decay=0.5), "refractory period.*no synaptic current"),
        (LIF(4, threshold=640, reset_voltage=7), "other than zero.*not a multiple of 64"),
        (LIF(4, threshold=640, reset="subtract", refractory=1), "only with a reset to zero"),
    ],
)
def test_a_reset_with_no_exact_form_is_refused(neurons, cause):
    with pytest.raises(UnsupportedError, match=cause):
        spikerig.run(side_by_side({"h": neurons}), np.ones((1, 2, 6)), "lava")


def test_an_integrator_between_layers_is_refused_even_where_a_stage_would_end(monkeypatch):
    monkeypatch.setattr(lava, "_STAGE_PROJECTIONS", 1)
    populations = {"in": Input(1), "filter": Integrator(1, voltage_decay=0.5), "out": LIF(1)}
    net = Network(populations, [OneToOne("in", "filter"), OneToOne("filter", "out")], "out")
    with pytest.raises(UnsupportedError, match="'filter' is an integrator that feeds 'out'"):
        spikerig.run(net, np.ones((1, 2, 1)), "lava")


def test_the_slowest_synapse_is_held_to_the_chips_longest_delay():
    projection = Delayed.from_dense("in", "out", [[1.0, 1.0]], [[0, 63]])
    net = Network({"in": Input(2), "out": LIF(1)}, [projection], "out")
    assert plan.obstacles(net) == ["in -> out needs a delay of 63, and Loihi's longest is 62"]
