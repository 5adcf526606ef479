"""Integrators, delays and every reset are quantised, and take a form that stock Lava runs."""

from dataclasses import replace

import numpy as np
import pytest

import spikerig
from spikerig import LIF, Conv, Delayed, Dense, Input, Integrator, Network, OneToOne, UnsupportedError
from spikerig.models.chips import STATE_MAX
from spikerig.models.quantization import quantize_uniformly
from spikerig.models.quantization.rewrites import fold_filters, raise_negative_thresholds, shift_resets_to_zero
from spikerig.targets.lava import plan

RNG = np.random.default_rng(0)
SPIKES = RNG.random((3, 100, 50)) < 0.2
WEIGHTS = RNG.normal(0.02, 0.1, (30, 50))
RECURRENT = RNG.normal(0, 0.05, (30, 30))
DECAYS = RNG.uniform(0.7, 0.95, 30)
WAYS = {
    "by default": spikerig.quantize,
    "with a clip": lambda net: spikerig.quantize(net, clip={"h": 0.4}),
    "uniformly": lambda net: quantize_uniformly(net, 8, None, None),
}


def layer(neurons, weights=WEIGHTS, **fields):
    return Network({"in": Input(50), "h": neurons}, [Dense("in", "h", weights)], "h", **fields)


def output(net, x=SPIKES):
    emitted = spikerig.run(net, x, "reference").output
    return emitted.astype(float) if net[net.output].emits_spikes else emitted / net[net.output].gain


def error(net, on_chip):
    """Return the relative error of the output. Spikes are counted over ten steps, so that one may be a little late."""
    before, after = (output(each).reshape(3, 10, 10, -1).sum(axis=2) for each in (net, on_chip))
    return np.linalg.norm(after - before) / np.linalg.norm(before)


READOUTS = {
    "leaky": Integrator(30, voltage_decay=0.9, voltage_bias=0.1),
    "with a current": Integrator(30, voltage_decay=DECAYS, current_decay=0.5, current_bias=-0.1, start_voltage=3),
    "a running sum": Integrator(30),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", READOUTS)
def test_a_readout_follows_the_float_one_and_cannot_saturate(case, way):
    net = layer(READOUTS[case], steps=100, readout="max")
    on_chip = WAYS[way](net)
    assert error(net, on_chip) < 0.02
    assert on_chip.readout == "max"
    assert not plan.obstacles(on_chip)
    worst_input_of_each = np.repeat((WEIGHTS > 0)[:, None], 100, axis=1)
    assert spikerig.run(on_chip, worst_input_of_each, "reference").output.max() <= STATE_MAX - 64


def test_a_readout_with_no_leak_needs_the_length_of_a_sample():
    net = layer(Integrator(30))
    with pytest.raises(UnsupportedError, match=r"'h'.*does not leak.*steps"):
        spikerig.quantize(net)
    with pytest.warns(spikerig.Notice, match="longer than these 100 steps"):
        on_chip = spikerig.quantize(net, data=np.concatenate([SPIKES, ~SPIKES]))
    assert on_chip.steps is None
    assert error(net, on_chip) < 0.02


def adaptive(decay, strength):
    populations = {"in": Input(50), "h": LIF(30, voltage_decay=0.9), "trace": Integrator(30, voltage_decay=decay)}
    projections = [Dense("in", "h", WEIGHTS), OneToOne("h", "trace"), OneToOne("trace", "h", -strength, delay=1)]
    return Network(populations, projections, "h")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("decay", "strength"), [(0.8, 0.2), (0.99, 0.02)])
def test_adaptation_keeps_its_strength(decay, strength, way):
    net = adaptive(decay, strength)
    n_spikes = output(net).sum()
    assert n_spikes < 0.8 * output(adaptive(decay, 0)).sum()
    assert output(WAYS[way](net)).sum() == pytest.approx(n_spikes, rel=0.015)


def test_an_integrator_with_no_leak_cannot_drive_others():
    with pytest.raises(UnsupportedError, match=r"'trace'.*does not leak"):
        spikerig.quantize(replace(adaptive(1, 0.01), steps=100))


def test_split_outliers_keep_their_delays():
    weights = WEIGHTS.copy()
    weights[0, :2] = 50, -400
    delays = RNG.integers(0, 20, weights.shape)
    populations = {"in": Input(50), "h": LIF(30, voltage_decay=0.9)}
    on_chip = spikerig.quantize(Network(populations, [Delayed.from_dense("in", "h", weights, delays)], "h"))
    assert len(on_chip.projections) > 1
    assert on_chip.total_synapses == weights.size
    for projection in on_chip.projections:
        assert np.array_equal(projection.delay + projection.delays, delays[projection.post, projection.pre])


def subtracting(**fields):
    return layer(LIF(30, **{"voltage_decay": 0.9, "reset": "subtract", "voltage_bias": 0.03} | fields))


RESETS = {
    "late": subtracting(reset_delay=True),
    "at once": subtracting(voltage_decay=0.7, threshold=0.5),
    "inclusive": subtracting(inclusive=True),
    "to a reset voltage": layer(LIF(30, voltage_decay=0.9, current_decay=0.5, reset_voltage=-0.5)),
    "from a start": subtracting(reset_delay=True, start_voltage=0.8),
    "with a decay and a threshold for each neuron": subtracting(voltage_decay=DECAYS, threshold=DECAYS),
    "with a current": subtracting(current_decay=0.6, threshold=2, reset_delay=True),
    "with a current, at once": subtracting(current_decay=0.6, voltage_decay=0.7),
    "with no leak": subtracting(voltage_decay=1, inclusive=True),
    "with hardly a leak": subtracting(voltage_decay=4095 / 4096),
    "to its start": layer(
        LIF(30, voltage_decay=0.9, threshold=-64, reset_voltage=-65, start_voltage=-65, voltage_bias=-6.5)
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", RESETS)
def test_a_reset_takes_a_stock_form_with_the_same_spikes(case, way):
    net = RESETS[case]
    on_chip = WAYS[way](net)
    assert not plan.obstacles(on_chip)
    assert output(net).sum() > 1000
    assert output(on_chip).sum() == pytest.approx(output(net).sum(), rel=0.01)
    assert error(net, on_chip) < 0.12


@pytest.mark.parametrize("chip", ["loihi1", "loihi2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_late_reset_becomes_an_inhibition_that_equals_the_threshold(chip, bits):
    on_chip = spikerig.quantize(RESETS["late"], chip, bits)
    feedback = [projection for projection in on_chip.projections if projection.source == "h"]
    assert on_chip["h"].reset == "value"
    assert {projection.delay for projection in feedback} == {1}
    assert sum(each.weight.item() << each.exponent for each in feedback) == -on_chip["h"].threshold


def test_subtraction_stays_where_its_rewrite_would_ruin_the_gain():
    on_chip = spikerig.quantize(RESETS["with hardly a leak"], "loihi1")
    assert on_chip["h"].reset == "subtract"
    assert np.abs(on_chip.projections[0].weight).max() == 127


@pytest.mark.parametrize("inclusive", [False, True])
def test_subtraction_keeps_its_ties(inclusive):
    net = layer(LIF(30, reset="subtract", inclusive=inclusive), np.rint(WEIGHTS * 8) / 8)
    assert np.array_equal(output(spikerig.quantize(net)), output(net))


def test_tiny_weights_leave_the_threshold_small_enough_for_lava_to_subtract():
    assert not plan.obstacles(spikerig.quantize(layer(LIF(30, reset="subtract"), np.abs(WEIGHTS) / 100)))


def test_a_full_current_leaves_room_for_lava_to_subtract():
    populations = {"in": Input(50, kind="values", low=-20, high=20), "h": LIF(30, reset="subtract")}
    net = Network(populations, [Dense("in", "h", WEIGHTS)], "h")
    for input_bits in range(4, 9):
        assert not plan.obstacles(spikerig.quantize(net, input_bits=input_bits))


def test_a_start_and_a_reset_that_are_equal_shift_to_zero():
    net = RESETS["to its start"]
    shifted = shift_resets_to_zero(net)
    assert not shifted["h"].start_voltage.any()
    assert not shifted["h"].reset_voltage.any()
    assert np.array_equal(output(shifted), output(net))


LEARNED_THRESHOLDS = np.r_[-0.3, -0.02, 0, np.linspace(0.5, 1, 27)]
BELOW_ZERO = {
    "to zero": {},
    "to zero, at a tie, with a current": {"inclusive": True, "current_decay": 0.5},
    "to a value over the threshold": {"reset_voltage": 0.6},
    "subtracting": {"reset": "subtract"},
    "subtracting late": {"reset": "subtract", "reset_delay": True},
    "subtracting late, with a current": {"reset": "subtract", "reset_delay": True, "current_decay": 0.5},
}


@pytest.mark.parametrize("case", BELOW_ZERO)
def test_thresholds_below_zero_are_raised_without_changing_a_spike(case):
    neurons = LIF(30, threshold=LEARNED_THRESHOLDS, voltage_decay=0.8, voltage_bias=-0.2, **BELOW_ZERO[case])
    net = layer(neurons, 3 * (WEIGHTS - WEIGHTS.mean(axis=1, keepdims=True)))
    assert output(net)[..., :3].std(axis=(0, 1)).all()
    raised = raise_negative_thresholds(shift_resets_to_zero(net))
    assert np.array_equal(output(raised), output(net))
    on_chip = spikerig.quantize(net)
    assert not plan.obstacles(on_chip)
    assert error(net, on_chip) < 0.15


def filtered(filters, projections, **fields):
    populations = {"in": Input(50), **filters, "h": LIF(30, voltage_decay=0.8, current_bias=0.05, **fields)}
    return Network(populations, projections, "h")


AFTER_WEIGHTS = [Dense("in", "f", WEIGHTS, delay=1), Dense("h", "f", RECURRENT, delay=1), OneToOne("f", "h", DECAYS)]
BEFORE_WEIGHTS = [OneToOne("in", "f", 0.5), Dense("f", "h", WEIGHTS, delay=2)]
FEEDBACK = [OneToOne("h", "g", delay=1), Dense("g", "h", RECURRENT)]
FOLDED = {
    "after the weights": filtered({"f": Integrator(30, voltage_decay=DECAYS, voltage_bias=-0.1)}, AFTER_WEIGHTS),
    "in a current": filtered({"f": Integrator(30, voltage_decay=0, current_decay=0.6)}, AFTER_WEIGHTS),
    "before the weights": filtered({"f": Integrator(50, voltage_decay=0.7)}, BEFORE_WEIGHTS),
    "two that are alike": filtered(
        {"f": Integrator(50, voltage_decay=0.7), "g": Integrator(30, voltage_decay=0.7)}, BEFORE_WEIGHTS + FEEDBACK
    ),
}
NOT_FOLDED = {
    "into a current": filtered({"f": Integrator(50, voltage_decay=0.7)}, BEFORE_WEIGHTS, current_decay=0.5),
    "with a start": filtered({"f": Integrator(30, voltage_decay=0.7, start_voltage=1)}, AFTER_WEIGHTS),
    "beside other input": filtered(
        {"f": Integrator(50, voltage_decay=0.7)}, [*BEFORE_WEIGHTS, Dense("in", "h", WEIGHTS)]
    ),
    "two that differ": filtered(
        {"f": Integrator(50, voltage_decay=0.7), "g": Integrator(30, voltage_decay=0.9)}, BEFORE_WEIGHTS + FEEDBACK
    ),
}


@pytest.mark.parametrize("case", FOLDED)
def test_a_filter_folds_into_the_current_of_its_target(case):
    net = FOLDED[case]
    assert np.array_equal(output(fold_filters(net)), output(net))
    on_chip = spikerig.quantize(net)
    assert list(on_chip.neurons) == ["h"]
    assert not plan.obstacles(on_chip)


def test_a_filter_folds_behind_a_convolution():
    populations = {"in": Input((2, 5, 5)), "f": Integrator((3, 3, 3), voltage_decay=0.5), "h": LIF((3, 3, 3))}
    kernels = RNG.normal(0.1, 0.2, (3, 2, 3, 3))
    net = Network(populations, [Conv("in", "f", kernels), OneToOne("f", "h", 0.7)], "h")
    x = SPIKES.reshape(3, 100, 2, 5, 5)
    assert "f" not in fold_filters(net).populations
    assert np.array_equal(output(fold_filters(net), x), output(net, x))


@pytest.mark.parametrize("case", NOT_FOLDED)
def test_a_filter_that_cannot_fold_is_quantised_as_it_is(case):
    net = NOT_FOLDED[case]
    on_chip = spikerig.quantize(net)
    assert on_chip.populations.keys() == net.populations.keys()
    assert output(on_chip).sum() == pytest.approx(output(net).sum(), rel=0.015)


@pytest.mark.parametrize("net", [RESETS["late"], FOLDED["after the weights"]], ids=["inhibition", "filter"])
def test_conform_compares_a_rewritten_network_with_its_original(net):
    report = spikerig.conform(spikerig.quantize(net), SPIKES, "reference", original=net)
    assert report.conforms
    assert all(loss.own < 0.2 for loss in report.quantization)
