"""With samples, quantising comes closer to the float network on other samples."""

import numpy as np
import pytest

import spikerig
from spikerig import LIF, Conv, Delayed, Dense, Graded, Input, InputError, Integrator, Network, Sparse
from spikerig.models.quantization import calibration, samples

RNG = np.random.default_rng(0)
# The inputs are noisy copies of a few spike trains, so they are as redundant as real ones.
TRAINS = RNG.random((96, 48, 8)) < 0.5 * RNG.random((96, 1, 8))
SPIKES = (TRAINS.repeat(8, axis=2) & (RNG.random((96, 48, 64)) < 0.95)).astype(np.uint8)
SEEN, UNSEEN = SPIKES[:64], SPIKES[64:]
WEIGHTS = RNG.laplace(0.02, 0.08, (24, 64))
PRUNED = WEIGHTS * (RNG.random(WEIGHTS.shape) < 0.6)


def layer(*projections, source=64, shape=24):
    return Network({"in": Input(source), "h": LIF(shape, voltage_decay=0.9)}, projections, "h")


def shaped(net, x):
    return x.reshape(*x.shape[:2], *net["in"].shape)


def error(net, on_chip, x=UNSEEN):
    neurons = on_chip[net.output]
    before = spikerig.run(net, shaped(net, x)).scores
    after = spikerig.run(on_chip, shaped(net, x)).scores / (1.0 if neurons.emits_spikes else neurons.gain)
    return np.linalg.norm(after - before) / np.linalg.norm(before)


LAYERS = {
    "dense": layer(Dense("in", "h", WEIGHTS)),
    "pruned": layer(Dense("in", "h", PRUNED)),
    "sparse": layer(Sparse.from_matrix("in", "h", PRUNED)),
    "delayed": layer(Delayed.from_dense("in", "h", PRUNED, RNG.integers(0, 4, PRUNED.shape))),
    "recurrent": layer(Dense("in", "h", WEIGHTS), Dense("h", "h", RNG.normal(0, 0.1, (24, 24)), delay=1)),
    "convolutional": layer(Conv("in", "h", RNG.laplace(0.03, 0.1, (6, 4, 3, 3))), source=(4, 4, 4), shape=(6, 2, 2)),
}


@pytest.mark.parametrize("case", LAYERS)
def test_samples_lower_the_error_on_others(case):
    net = LAYERS[case]
    calibrated = spikerig.quantize(net, bits=2, data=shaped(net, SEEN))
    assert error(net, calibrated) < 0.85 * error(net, spikerig.quantize(net, bits=2))
    assert max(np.abs(projection.weight).max() for projection in calibrated.projections) == 1
    assert calibrated.total_synapses < 1.05 * net.total_synapses


def test_pruned_synapses_stay_pruned():
    on_chip = spikerig.quantize(LAYERS["pruned"], bits=3, data=SEEN)
    assert not any(on_chip.matrix(projection).toarray()[PRUNED == 0].any() for projection in on_chip.projections)


def test_a_calibration_that_is_worse_on_the_held_out_samples_is_dropped(monkeypatch):
    net = LAYERS["dense"]
    coarse = spikerig.quantize(net, bits=3)
    monkeypatch.setattr(calibration._Calibrator, "integer_network", lambda _: coarse)
    assert spikerig.quantize(net, data=SEEN) == spikerig.quantize(net)


def test_a_readouts_range_comes_from_the_samples():
    readout = Integrator(24, voltage_decay=1 - 2**-8, current_decay=0.875)
    net = Network({"in": Input(64), "h": readout}, [Dense("in", "h", WEIGHTS - 0.02)], "h")
    plain = spikerig.quantize(net)
    calibrated = spikerig.quantize(net, data=SEEN)
    assert calibrated["h"].gain > 2 * plain["h"].gain
    assert error(net, calibrated) < 0.25 * error(net, plain)


def test_an_input_that_uses_little_of_its_range_gets_more_bits():
    net = Network({"in": Input(64, kind="values", low=-50, high=50), "h": Graded(24)}, [Dense("in", "h", WEIGHTS)], "h")
    x = RNG.normal(0, 1, (32, 4, 64))
    assert error(net, spikerig.quantize(net, data=x[:16]), x[16:]) < 0.3 * error(net, spikerig.quantize(net), x[16:])


@pytest.mark.parametrize(("data", "cause"), [(SEEN[:3], "at least 4 samples"), (0 * SEEN, "silent")])
def test_samples_that_show_nothing_are_reported(data, cause):
    with pytest.warns(spikerig.Notice, match=cause):
        assert spikerig.quantize(LAYERS["dense"], data=data) == spikerig.quantize(LAYERS["dense"])


def test_samples_of_another_shape_are_refused():
    with pytest.raises(InputError, match="must have shape"):
        spikerig.quantize(LAYERS["dense"], data=SEEN[..., :5])


def test_the_parts_share_no_sample_and_are_bounded():
    numbered = np.broadcast_to(np.arange(5000)[:, None, None], (5000, 10, 64))
    parts = samples.Samples({"in": numbered}, simulate=None).split(LAYERS["dense"])
    drawn = np.concatenate([part.inputs["in"][:, 0, 0] for part in parts])
    assert len(drawn) == len(set(drawn)) == 1024
    assert drawn.max() > 4000
