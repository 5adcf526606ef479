"""The shortcuts of the kernel that runs cycles: its line of refractory neurons, and bundles with one weight."""

import numpy as np
import pytest

import spikerig
from spikerig import LIF, Input, Network, Sparse
from spikerig.sim import engine
from spikerig.sim.engine import Engine, FastPaths, teams
from spikerig.sim.engine.program import Program

SIZE = 1100  # two blocks of 512, a mask of 64, and 12 more
N_INPUTS = 4
UNIT = 64  # all weights and thresholds are multiples of this, as an integer network needs


def cycle(integer=False, weights_differ=True, **fields):
    """Return a busy cycle with a queue. If the `weights_differ`, they do so only among the synapses of odd neurons."""
    rng = np.random.default_rng(0)
    pre, post = np.nonzero(rng.random((SIZE, SIZE)) < 20 / SIZE)
    weights = rng.integers(-3, 3, SIZE)[pre]
    if weights_differ:
        weights += (pre % 2) * rng.integers(0, 2, len(pre))
    projections = [
        Sparse.from_matrix("in", "cycle", UNIT * rng.integers(0, 9, (SIZE, N_INPUTS))),
        Sparse("cycle", "cycle", UNIT * weights, pre=pre, post=post, delay=3),
    ]
    lif = LIF(SIZE, **{"threshold": 10 * UNIT, "voltage_decay": 0.5} | fields)
    return Network({"in": Input(N_INPUTS), "cycle": lif}, projections, "cycle", integer=integer)


def assert_equals_the_reference(net, target="engine"):
    """The weights are whole, so the order of a sum does not matter, and even float voltages must be identical."""
    x = np.random.default_rng(1).random((1, 45, N_INPUTS)) < 0.5
    expected = spikerig.run(net, x, "reference", voltages=True)
    actual = spikerig.run(net, x, target, voltages=True)
    assert expected.counts().max() > 1
    np.testing.assert_array_equal(actual.output, expected.output)
    np.testing.assert_array_equal(actual.voltages["cycle"], expected.voltages["cycle"])


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("refractory", [1, 7])
@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({}, id="plain"),
        pytest.param({"voltage_decay": 0}, id="forgetting at once"),
        pytest.param({"reset": "subtract", "voltage_decay": 1}, id="held over the threshold"),
        pytest.param({"voltage_bias": 40 * UNIT}, id="all in line at once"),
        pytest.param({"threshold": UNIT * (np.arange(SIZE) % 23)}, id="own thresholds"),
    ],
)
def test_refractory_neurons_are_held_and_freed_as_on_the_reference(fields, refractory, integer, monkeypatch):
    monkeypatch.setattr(engine, "_PIECE", 1)
    monkeypatch.setattr(engine.paths, "LEAST_SPAN", 5)
    assert_equals_the_reference(cycle(integer, refractory=refractory, **fields))


@pytest.mark.skipif(not engine.threads.CAN_YIELD, reason="there are no teams here")
@pytest.mark.parametrize("span", [3, 11])
def test_a_team_that_disbands_keeps_its_refractory_neurons_in_order(span, monkeypatch):
    monkeypatch.setattr(engine, "_PIECE", 1)
    monkeypatch.setattr(engine, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(engine.paths, "LEAST_SPAN", span)
    monkeypatch.setattr(teams, "_FAIR_PART", 9)
    monkeypatch.setattr(teams, "_FIRST_CREDIT", 0)
    assert_equals_the_reference(cycle(refractory=7), Engine.with_fast_paths(FastPaths(forced_team_size=2)))


@pytest.mark.parametrize("weights_differ", [False, True])
def test_a_bundle_is_delivered_alike_with_one_weight_or_many(weights_differ):
    net = cycle(weights_differ=weights_differ)
    synapses = Program(net).circuit.code.synapses
    waiting = synapses.common_weights[synapses.waits > 0]
    assert np.isfinite(waiting).any()
    assert np.isnan(waiting).any() == weights_differ
    assert_equals_the_reference(net)
