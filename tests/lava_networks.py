"""Networks and a comparison that the tests of `lava` and of `loihi` share."""

import numpy as np

import spikerig
from spikerig import LIF, Delayed, Dense, Input, Integrator, Network


def weights(*shape, seed=0):
    return np.random.default_rng(seed).integers(-70, 128, shape)


def side_by_side(populations, integer=True):
    """Populations that the same spikes drive, so that one run of Lava checks them all."""
    matrix = weights(4, 6) if integer else weights(4, 6) / 128
    projections = [Dense("in", name, matrix, exponent=7 if integer else 0) for name in populations]
    return Network({"in": Input(6), **populations}, projections, next(iter(populations)), integer=integer)


def assert_as_the_reference(net, x, target="lava"):
    """Compare all activity and all voltages: exactly in an integer network, and up to rounding in a float one."""
    ours = spikerig.run(net, x, "reference", record="all", voltages=True)
    lavas = spikerig.run(net, x, target, record="all", voltages=True)
    tolerance = {"rtol": 0, "atol": 0 if net.integer else 1e-9}
    for name in net.neurons:
        assert len(np.unique(ours[name])) > 1, name
        np.testing.assert_allclose(lavas[name], ours[name], err_msg=name, **tolerance)
    for name in net.with_voltage:
        np.testing.assert_allclose(lavas.voltages[name], ours.voltages[name], err_msg=name, **tolerance)


def recurrent_with_a_readout():
    """Two groups of neurons and two of integrators, with delays up to the chip's longest."""
    rng = np.random.default_rng(1)
    hidden = LIF(5, threshold=25_600, voltage_decay=[0.5, 0.875, 0.5, 0.875, 0.875], start_voltage=20_000)
    out = Integrator(3, voltage_decay=[0.75, 1, 0.75], current_decay=0.5, voltage_bias=-33, start_voltage=[5, 0, -900])
    delays = rng.integers(0, 63, (5, 6))
    delays[0, :2] = 0, 62
    projections = [
        Delayed.from_dense("in", "hidden", weights(5, 6), delays, exponent=7),
        Delayed.from_dense("hidden", "hidden", weights(5, 5, seed=2), rng.integers(1, 63, (5, 5)), exponent=7),
        Dense("hidden", "out", weights(3, 5, seed=3) - 30, exponent=7),
    ]
    return Network({"in": Input(6), "hidden": hidden, "out": out}, projections, "out", integer=True)
