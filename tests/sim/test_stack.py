"""The engine's stack, on the shapes that imported models have. Every layer must equal the reference."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import fuzzing
import numpy as np
import pytest
import torch
from networks import images, sew
from spikingjelly.activation_based import functional, neuron
from spikingjelly.activation_based.model import sew_resnet
from torch_models import calibrated

import spikerig
from spikerig import LIF, Conv, Dense, Graded, Input, Network
from spikerig.sim import engine
from spikerig.sim.engine import Engine, FastPaths, describe_paths
from spikerig.sim.signals import random_inputs


def stacked(net, n_steps):
    return [choice.population for choice in describe_paths(net, n_steps) if choice.path == "stack"]


def assert_equals_the_reference(net, x):
    expected = spikerig.run(net, x, "reference", record="all")
    assert all(expected[name].any() for name in net.spiking)
    for dot_products, lookups in itertools.product([True, False], repeat=2):
        target = Engine.with_fast_paths(FastPaths(dot_products=dot_products, lookups=lookups))
        actual = spikerig.run(net, x, target, record="all")
        for name in net.neurons:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def test_spikingjellys_own_resnet_is_one_stack_from_its_stem_to_its_head():
    torch.manual_seed(0)
    module = sew_resnet.sew_resnet18(cnf="ADD", spiking_neuron=neuron.IFNode, num_classes=5)
    functional.set_step_mode(module, "m")
    x = torch.rand(3, 3, 37, 23)
    net = spikerig.quantize(spikerig.from_torch(calibrated(module, x, 5), x[:1], steps=5))
    assert stacked(net, 5) == list(net.neurons)
    assert_equals_the_reference(net, x[:1].numpy())


@pytest.mark.parametrize("seed", range(4))
def test_one_network_runs_any_number_of_steps_of_still_or_moving_input(seed):
    net = fuzzing.imported(np.random.default_rng(seed))
    x = random_inputs(net, 2, seed)["in"]
    assert "pooled" in stacked(net, 70)
    for n_steps in (70, 3, 4, 5, 33):
        assert_equals_the_reference(net, x[:, :n_steps])
        assert_equals_the_reference(net, np.repeat(x[:, :1], n_steps, axis=1))


def test_a_run_that_is_too_long_to_hold_has_no_stack_and_the_same_spikes(monkeypatch):
    net = sew().integer_network()
    n_neurons = sum(population.size for population in net.populations.values())
    monkeypatch.setattr(engine.paths, "_MOST_STACKED_NEURON_STEPS", 40 * n_neurons)
    monkeypatch.setattr(engine, "_PIECE", 1)
    x = images((2, 7, 10), 41)[None]
    assert stacked(net, 40)
    assert not stacked(net, 41)
    assert_equals_the_reference(net, x[:, :40])
    assert_equals_the_reference(net, x)


@pytest.mark.parametrize(("high", "is_stacked"), [(2**15 - 1, True), (2**15, False)])
def test_input_at_the_edge_of_16_bits_is_exact(high, is_stacked):
    populations = {
        "in": Input((3, 3, 3), kind="values", low=-high, high=high),
        "sums": Graded((2, 3, 3)),
        "signs": LIF((2, 3, 3), threshold=0, voltage_decay=0),
    }
    weight = np.reshape([1, 1, 1, 1, -1, 0], (2, 3, 1, 1))
    net = Network(populations, [Conv("in", name, weight) for name in ("sums", "signs")], "sums", integer=True)
    assert bool(stacked(net, 4)) == is_stacked
    assert_equals_the_reference(net, np.random.default_rng(0).choice([-high, high], (2, 4, 3, 3, 3)))


@pytest.mark.parametrize(("n_outputs", "last"), [(128, "out"), (129, "b")])
def test_a_dense_layer_is_stacked_only_while_its_weights_fit_the_cache(n_outputs, last):
    rng = np.random.default_rng(0)
    shape = (4, 16, 16)
    populations = {"in": Input(shape), "a": LIF(shape), "b": LIF(shape), "out": Graded(n_outputs)}
    projections = [
        Conv("in", "a", np.ones((4, 4, 1, 1))),
        Conv("a", "b", np.ones((4, 4, 1, 1))),
        Dense("b", "out", rng.integers(100, 128, (n_outputs, 1024))),  # its sums pass 16 bits
    ]
    net = Network(populations, projections, "out", integer=True)
    assert stacked(net, 4)[-1] == last
    assert_equals_the_reference(net, rng.integers(0, 2, (2, 4, *shape)))


def after_a_copy(conv, shape, high):
    """Return a network in which `conv` reads a layer that repeats the input, and whether it takes lookups."""
    port = Input(shape, kind="values", high=high)
    populations = {"in": port, "copy": Graded(shape), "out": Graded(conv.output_shape(shape))}
    copy = Conv("in", "copy", np.eye(shape[0])[..., None, None])
    net = Network(populations, [copy, conv], "out", integer=True)
    return net, "looks up" in describe_paths(net, 4, fast_paths=FastPaths(dot_products=False))[-1].reason


@pytest.mark.parametrize(
    ("weight_shape", "high", "geometry"),
    [
        ((16, 16, 3, 3), 1, {"padding": 1}),
        ((1, 1, 3, 3), 1, {"padding": (0, 2)}),
        ((5, 9, 2, 4), 1, {"padding": (2, 1), "exponent": 3}),
        ((17, 15, 3, 3), 2, {"padding": 2, "dilation": (2, 1)}),
        ((32, 6, 5, 5), 3, {"padding": 2, "stride": (1, 2)}),
        ((31, 4, 5, 5), 3, {"padding": 2, "stride": 2}),
    ],
)
def test_lookups_are_exact_for_any_channels_values_and_geometry(weight_shape, high, geometry):
    rng = np.random.default_rng(0)
    shape = (weight_shape[1], 11, 13)
    net, takes_lookups = after_a_copy(Conv("copy", "out", rng.integers(-99, 99, weight_shape), **geometry), shape, high)
    assert takes_lookups
    x = rng.integers(0, high + 1, (2, 3, *shape))
    x[0, 0] = high
    assert_equals_the_reference(net, x)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("n_channels", "fits_16_bits"), [(28, True), (29, False)])
def test_lookups_are_taken_only_while_their_sums_fit_16_bits(n_channels, fits_16_bits, sign):
    shape = (n_channels, 6, 6)
    conv = Conv("copy", "out", np.full((2, n_channels, 3, 3), sign * 127), padding=1)
    net, takes_lookups = after_a_copy(conv, shape, high=1)
    assert takes_lookups == fits_16_bits
    assert_equals_the_reference(net, np.ones((1, 4, *shape)))


@pytest.mark.parametrize("n_shares", [1, 3, 8])
def test_the_number_of_threads_that_share_an_image_changes_no_spike(n_shares, monkeypatch):
    monkeypatch.setattr(engine, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(engine.threads, "N_PER_SAMPLE", n_shares)
    shape = (3, 19, 14)
    net = sew(model="sew18", shape=shape, width=20, steps=5).integer_network()
    with ThreadPoolExecutor(n_shares) as pool:
        monkeypatch.setattr(engine, "_recruit", lambda work: [pool.submit(work) for _ in range(n_shares - 1)])
        for image in images(shape, 3):
            assert_equals_the_reference(net, image[None])


@pytest.mark.parametrize("integer", [False, True])
def test_a_depthwise_convolution_outside_a_stack_is_exact(integer):
    rng = np.random.default_rng(0)
    weight = rng.integers(-300, 300, (5, 1, 3, 2))
    conv = Conv("in", "out", weight, stride=(2, 1), padding=(2, 1), dilation=(1, 2), groups=5, exponent=2)
    port = Input((5, 7, 6), kind="values", low=-9, high=9)
    net = Network({"in": port, "out": Graded(conv.output_shape(port.shape))}, [conv], "out", integer=integer)
    assert_equals_the_reference(net, rng.integers(-9, 10, (2, 3, *port.shape)))


def test_helpers_leave_when_the_calls_stop_and_come_back_with_the_next(monkeypatch):
    monkeypatch.setattr(engine, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(engine, "_N_HELPERS", 1)
    helpers = []
    monkeypatch.setattr(engine, "_recruit", lambda work: helpers.append(engine._helper_pool(0).submit(work)))
    net = sew(width=16).integer_network()
    x = images((2, 7, 10), 1)
    expected = spikerig.run(net, x, "reference").output
    for n_calls in (1, 2, 3):
        np.testing.assert_array_equal(spikerig.run(net, x).output, expected)
        assert len(helpers) == n_calls
        helpers[-1].result(timeout=300)
