"""Random networks on every backend, and on every path of the engine. `make fuzz` runs many more."""

import os
from collections import Counter

import fuzzing
import numpy as np
import pytest
from networks import random_network

import spikerig
from spikerig import Recording
from spikerig.sim import backend, engine, streaming, suite
from spikerig.sim.engine import Engine, FastPaths, teams
from spikerig.sim.signals import random_inputs

N_NETWORKS = int(os.environ.get("SPIKERIG_FUZZ", "30"))


def for_lava(rng):
    return fuzzing.maybe_quantised(random_network(int(rng.integers(2**32)), stock_lava=True), rng)


def temporal_for_lava(rng):
    return fuzzing.temporal(rng, stock_lava=True)


def plastic_on_chip(rng):
    return fuzzing.plastic(rng, on_chip=True)


# The families that each backend takes turns on. Only Lava has the chip's rule of learning.
FAMILIES = {
    "brian2": [*[fuzzing.mixed, fuzzing.temporal] * 4, fuzzing.gates, fuzzing.residual, fuzzing.plastic],
    "nest": [*[fuzzing.mixed, fuzzing.temporal] * 4, fuzzing.gates, fuzzing.residual, fuzzing.plastic],
    "onnx": [*[fuzzing.mixed, fuzzing.temporal] * 4, fuzzing.gates, fuzzing.residual],
    "lava": [*[for_lava] * 3, temporal_for_lava, plastic_on_chip, temporal_for_lava],
}


def draw_input(net, rng, least_steps=1):
    """Draw a few samples, which by chance are still pictures."""
    x = random_inputs(net, rng.integers(1, 4), rng.integers(2**32))["in"][:, : rng.integers(least_steps, 30)]
    return np.broadcast_to(x[:, :1], x.shape) if rng.random() < 0.2 else x


@pytest.mark.parametrize("name", FAMILIES)
def test_every_backend_agrees_with_the_engine(name, needs):
    target = backend.find_backend(needs(name))
    n_networks = max(N_NETWORKS // 10, 6) if name == "lava" else N_NETWORKS
    verdicts = Counter()
    n_learned = 0
    later_parts = set()
    for seed in range(10 * n_networks):
        rng = np.random.default_rng(seed)
        net = FAMILIES[name][verdicts.total() % len(FAMILIES[name])](rng)
        (result,) = spikerig.conform(net, draw_input(net, rng), target, voltages=True).results
        if result.verdict in ("silent", "skipped"):  # neither counts as one of the networks
            continue
        assert result.passed, f"seed {seed}: {result}"
        verdicts[f"{'integer' if net.integer else 'float'} {result.verdict}"] += 1
        n_learned += 1 if result.weights_compared else 0
        later_parts |= fuzzing.later_parts(net)
        if verdicts.total() == n_networks:
            break
    assert verdicts.total() == n_networks
    assert n_learned or name == "onnx"
    assert later_parts == {"Integrator", "Delayed", "reset_delay", "start_voltage"} or name == "lava"
    print(f"\n{name}: {dict(verdicts)}, of which {n_learned} learn")


def in_one_batch(net, x, patch):
    return spikerig.run(net, x, record="all")


def with_voltages(net, x, patch):
    return spikerig.run(net, x, record="all", voltages=True)


def in_pieces(net, x, patch):
    patch.setattr(streaming, "PIECE", 1)
    whole = Recording({}, net.output)
    for samples, steps, trace in spikerig.stream(net, x, record="all", voltages=True):
        for arrays, part in ((whole.activity, trace.activity), (whole.voltages, trace.voltages)):
            for name, values in part.items():
                arrays.setdefault(name, np.zeros((*x.shape[:2], *values.shape[2:])))[samples, steps] = values
        for name, values in trace.weights.items():
            whole.weights.setdefault(name, np.zeros((len(x), values.shape[1])))[samples] = values
    return whole


def in_a_closed_loop(net, x, patch):
    outputs = []
    with spikerig.connect(net) as link:
        for sample in x:
            answers = [link.step(frame) for frame in [*sample, *[sample[-1]] * link.latency]]
            outputs.append(answers[link.latency :])
            link.reset()
    # A run with voltages takes the same paths as a loop, so even floats are the same to the last bit.
    np.testing.assert_array_equal(outputs, spikerig.run(net, x, voltages=True).output, strict=True)
    return Recording({net.output: np.array(outputs)}, net.output)


def packed(net, x, patch):
    """Pack every population's spikes, however short the run, in pieces of a few steps."""
    patch.setattr(backend, "_LONG_RUN_STEPS", 1)
    patch.setattr(backend, "_LARGE_ARRAY_BYTES", 1)
    patch.setattr(engine, "_PIECE", 1)
    patch.setattr(engine.paths, "LEAST_SPAN", 5)
    recording = spikerig.run(net, x, record="all", voltages=True)
    for name in net.spiking:
        events = recording.events(name)
        counts = recording.counts(name)
        np.testing.assert_array_equal(events, recording[name].reshape(*x.shape[:2], -1).nonzero())
        np.testing.assert_array_equal(counts, recording[name].sum(axis=1))
    return recording


def without_fast_paths(net, x, patch):
    plain = Engine.with_fast_paths(FastPaths(dot_products=False, lookups=False, filters=False, teams=False))
    return spikerig.run(net, x, plain, record="all")


def without_dot_products(net, x, patch):
    """Even a CPU with VNNI then takes lookups."""
    return spikerig.run(net, x, Engine.with_fast_paths(FastPaths(dot_products=False)), record="all")


def on_threads(net, x, patch, fair_part=0):
    """Run one sample at a time on a team of threads. If they never get their `fair_part`, the team disbands."""
    patch.setattr(teams, "_FAIR_PART", fair_part)
    patch.setattr(teams, "_FIRST_CREDIT", 0)
    patch.setattr(engine, "_WORTH_A_THREAD", 1)
    in_a_team = Engine.with_fast_paths(FastPaths(forced_team_size=2))
    runs = [spikerig.run(net, sample[None], in_a_team, record="all") for sample in x]
    return Recording({name: np.concatenate([run[name] for run in runs]) for name in net.neurons}, net.output)


def on_busy_threads(net, x, patch):
    patch.setattr(engine, "_PIECE", 1)
    patch.setattr(engine.paths, "LEAST_SPAN", 4)
    return on_threads(net, x, patch, fair_part=9)


WAYS_TO_RUN = [
    in_one_batch,
    with_voltages,
    in_pieces,
    in_a_closed_loop,
    packed,
    without_fast_paths,
    without_dot_products,
    on_threads,
    on_busy_threads,
]
STACK = {"stack", "gather in a stack", "join in a stack", "sum that fires in a stack", "dot products", "lookups"}
STACK_OF_IMPORTS = {
    "depthwise in a stack",
    "stack in float64",
    "large values in a stack",
    "common frames",
    "events with values",
}
LAYERS = {"layer", "delay line", "gather in 16 bits", "gather in float", "scatter"}
CYCLES = {"circuit", "cycle among layers", "ring", "queue", "filter", "fused filters", "team", "disbanded team"}


def assert_same(actual, expected, context):
    """Compare without `conform`, whose own run would take only one of the engine's paths."""
    for part in ("activity", "voltages", "weights"):
        for name, values in getattr(actual, part).items():
            message = f"{context}: the {part} of '{name}'"
            np.testing.assert_allclose(values, getattr(expected, part)[name], rtol=1e-12, atol=1e-9, err_msg=message)


@pytest.mark.parametrize(
    ("family", "oracle", "paths"),
    [
        pytest.param(fuzzing.mixed, "brian2", LAYERS, id="mixed"),
        pytest.param(fuzzing.temporal, "brian2", set(), id="temporal"),
        pytest.param(fuzzing.residual, "onnx", STACK | {"join", "scale", "depthwise"}, id="residual"),
        pytest.param(fuzzing.imported, "onnx", STACK_OF_IMPORTS, id="imported"),
        pytest.param(fuzzing.recurrent, "brian2", CYCLES, id="recurrent"),
        pytest.param(fuzzing.gates, "brian2", {"skipping quiet steps"}, id="gates"),
        pytest.param(fuzzing.plastic, "brian2", {"float STDP", "circuit", "cycle among layers"}, id="plastic"),
        pytest.param(plastic_on_chip, "lava", {"chip's STDP"}, id="plastic on the chip"),
    ],
)
def test_every_path_of_the_engine_is_reached_and_agrees_with_the_reference_and_an_oracle(
    family, oracle, paths, monkeypatch
):
    """Each network runs in every way. A path counts only if a network that fired went down it."""
    wanted = paths | {"carried state", "packed spikes"}
    if not fuzzing.has_dot_products():
        wanted -= {"dot products"}
    if not engine.threads.CAN_YIELD:
        wanted -= {"team", "disbanded team"}
    n_networks = max(N_NETWORKS // (100 if oracle == "lava" else 10), 1)
    running = fuzzing.watch_engine(monkeypatch)
    reached = Counter()
    n_checked = 0
    for seed in range(10**6, 10**6 + 3 * n_networks + 40):
        rng = np.random.default_rng(seed)
        net = family(rng)
        x = draw_input(net, rng, least_steps=12)
        by_reference = spikerig.run(net, x, "reference", record="all", voltages=True)
        if not all(by_reference[name].any() for name in net.spiking):
            continue
        by_oracle = spikerig.run(net, x, oracle, record="all", voltages=True)
        running.clear()
        for way in WAYS_TO_RUN:
            with monkeypatch.context() as patch:
                actual = way(net, x, patch)
            assert_same(actual, by_reference, f"seed {seed}, {way.__name__}, against the reference")
            assert_same(actual, by_oracle, f"seed {seed}, {way.__name__}, against {oracle}")
        reached.update(running)
        n_checked += 1
        if n_checked >= n_networks and wanted <= reached.keys():
            break
    assert wanted - reached.keys() == set()
    print(f"\n{n_checked} networks on {oracle}: {dict(reached)}")


def test_the_suites_written_answers_reach_the_engines_kernels(monkeypatch):
    paths = fuzzing.watch_engine(monkeypatch)
    for case in suite.cases():
        np.testing.assert_array_equal(spikerig.run(case.net, case.inputs).output, case.output, case.rule)
    wanted = {"stack", "circuit", "cycle among layers", "layer", "ring", "queue", "filter", "float STDP"}
    assert wanted <= paths
    assert "dot products" in paths or not fuzzing.has_dot_products()


def test_conform_checks_the_spikes_of_the_stack_even_with_voltages(monkeypatch):
    paths = fuzzing.watch_engine(monkeypatch)
    rng = np.random.default_rng(0)
    net = fuzzing.residual(rng)
    assert spikerig.conform(net, draw_input(net, rng, least_steps=12), "onnx", voltages=True).conforms
    assert "stack" in paths
