import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import chain, images, random_network, sew, spikes
from numba.core.codegen import get_host_cpu_features

import spikerig
from spikerig import LIF, Conv, Dense, Graded, Input, InputError, Network, OneToOne, Recording, Sparse, TargetError
from spikerig.sim import engine
from spikerig.sim.engine import Engine, FastPaths, describe_paths, teams
from spikerig.sim.signals import random_inputs


def populations_on(path, net, **options):
    return [choice.population for choice in describe_paths(net, **options) if choice.path == path]


def test_each_population_has_a_path_and_a_reason_that_follows_the_run():
    net = sew().integer_network()
    choices = describe_paths(net)
    assert [choice.population for choice in choices] == list(net.neurons)
    assert all(choice.reason.endswith(".") for choice in choices)
    assert choices[0].path == "stack"
    for options, cause in [({"voltages": True}, "records no voltages"), ({"n_steps": 10**6}, "a run of at most")]:
        assert not populations_on("stack", net, **options)
        assert cause in describe_paths(net, **options)[0].reason


def test_a_fast_path_that_is_switched_off_is_not_chosen():
    net = sew(width=16).integer_network()
    assert ("dot products" in str(describe_paths(net))) == engine.dots.IS_AVAILABLE
    assert "dot products" not in str(describe_paths(net, fast_paths=FastPaths(dot_products=False)))
    assert "looks up" in str(describe_paths(net, fast_paths=FastPaths(dot_products=False)))
    assert "looks up" not in str(describe_paths(net, fast_paths=FastPaths(dot_products=False, lookups=False)))

    projections = [Dense("in", "slow", np.ones((3, 2))), OneToOne("slow", "slow", 0.5, delay=1), OneToOne("slow", "h")]
    net = Network({"in": Input(2), "slow": Graded(3), "h": LIF(3)}, projections, "h")
    assert populations_on("filter", net) == ["slow"]
    assert populations_on("filter", net, fast_paths=FastPaths(filters=False)) == []


@pytest.mark.parametrize(("size", "fan_out", "pays"), [(4000, 80, False), (4000, 256, True), (100_000, 1, True)])
def test_a_team_is_chosen_only_where_it_pays(size, fan_out, pays, monkeypatch):
    monkeypatch.setattr(engine.paths.config, "NUMBA_NUM_THREADS", 2)
    pre, offset = np.divmod(np.arange(size * fan_out), fan_out)
    synapses = Sparse("h", "h", np.ones(len(pre)), pre=pre, post=(pre + offset) % size, delay=1)
    net = Network({"in": Input(1), "h": LIF(size)}, [synapses], "h")
    assert ("2 threads" in describe_paths(net)[0].reason) == (pays and engine.threads.CAN_YIELD)
    assert "threads" not in describe_paths(net, fast_paths=FastPaths(teams=False))[0].reason


def test_a_kind_without_a_kernel_is_refused_by_name():
    class Adaptive(LIF):
        pass

    net = Network({"in": Input(2), "h": Adaptive(2)}, [OneToOne("in", "h")], "h")
    with pytest.raises(spikerig.UnsupportedError, match="'h' is of the kind Adaptive"):
        describe_paths(net)


def test_a_program_is_freed_with_its_network():
    net = sew().integer_network()
    spikerig.run(net, images((2, 7, 10)))
    (key,) = [key for key in engine._programs if key.network_id == id(net)]
    del net
    gc.collect()
    assert key not in engine._programs


@pytest.mark.parametrize(
    ("channels", "high", "fill"),
    [
        (3, 1, None),
        (20, 5, None),
        (70, 255, None),
        (200, 1, 127),
        (128, 3, -128),
        (48, 127, 127),
        (16, 255, 127),
    ],
)
def test_integer_convolutions_are_exact_past_16_bits(channels, high, fill):
    rng = np.random.default_rng(0)
    weight = (
        rng.integers(-20, 21, (channels, channels, 3, 2)) if fill is None else np.full((channels, channels, 3, 3), fill)
    )
    x = rng.integers(0, high + 1, (2, 2, channels, 4, 5))
    x[0, 0] = high
    x[1, 1] *= rng.random(x.shape[2:]) < 0.1  # few and small values are repeated, not multiplied
    x[1, 1] = x[1, 1].clip(0, 1)
    geometry = {"padding": (1, 0), "stride": (2, 1)} if fill is None else {"padding": 1}
    conv = Conv("in", "out", weight, **geometry)
    populations = {
        "in": Input(x.shape[2:], kind="values", high=high),
        "out": Graded(conv.output_shape(x.shape[2:])),
    }
    expected = torch.conv2d(torch.tensor(x).flatten(0, 1), torch.tensor(weight), **geometry)
    output = spikerig.run(Network(populations, [conv], "out", integer=True), x).output
    np.testing.assert_array_equal(output.reshape(expected.shape), expected)


@pytest.mark.parametrize("n", [258, 259, 516, 518])
@pytest.mark.parametrize("low", [0, -1])
def test_sums_at_the_edge_of_16_bits_are_exact(n, low):
    """258 weights of 127 just fit. With signed input, the negative weights add to the same sum."""
    weight = np.array([np.full(n, 127), np.full(n, -127), np.resize([127, -127], n)])
    x = np.array([[np.ones(n), np.resize([1, low], n), np.resize([low, 1], n)]])
    for row in weight:
        populations = {"in": Input(n, kind="values", low=low, high=1), "out": Graded(1)}
        net = Network(populations, [spikerig.Dense("in", "out", row[None])], "out", integer=True)
        np.testing.assert_array_equal(spikerig.run(net, x).output[..., 0], x @ row)


@pytest.mark.parametrize(
    ("model", "join", "width", "shape"),
    [("sew34", "add", 16, (2, 7, 10)), ("sew-small", "iand", 40, (3, 16, 16)), ("sew50", "add", 5, (1, 9, 4))],
)
@pytest.mark.parametrize(("is_constant", "neuron"), [(True, "if"), (True, "lif"), (False, "lif")])
def test_the_stack_gives_the_spikes_that_its_layers_do_one_by_one(model, join, width, shape, is_constant, neuron):
    net = sew(join, neuron, model, shape, width=width).integer_network()
    x = images(shape, 9) if is_constant else images(shape, 9).reshape(3, 3, *shape)
    assert populations_on("stack", net) == list(net.neurons)
    assert spikerig.conform(net, x, spikerig.run(net, x, record="all", voltages=True), voltages=True).conforms


@pytest.mark.parametrize("without", [(), ("avx512",), ("avx512", "avxvnni"), ("avx",)], ids=str)
def test_dot_products_are_exact_with_each_instruction_set_that_this_cpu_has(without):
    """Numba compiles for the features that it is told of, so a new CPU also tests the code for older ones."""
    features = [f"-{f[1:]}" if f[1:].startswith(without) else f for f in get_host_cpu_features().split(",")]
    environment = os.environ | {"NUMBA_CPU_FEATURES": ",".join(features)}
    subprocess.run([sys.executable, Path(__file__).with_name("dot_products.py")], env=environment, check=True)


@pytest.mark.skipif(not engine.dots.IS_AVAILABLE, reason="dot products need AVX2")
@pytest.mark.parametrize("feature", ["avxvnni", "avx512vnni"])
def test_dot_products_are_exact_with_stand_ins_for_newer_instructions(feature):
    program = f"import emulated_vnni; emulated_vnni.install({feature!r}); import dot_products"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)


def test_threads_that_share_one_image_are_right_on_every_call(monkeypatch):
    monkeypatch.setattr(engine, "_WORTH_A_THREAD", 1)
    net, x = sew(width=16, shape=(2, 12, 16), steps=4).integer_network(), images((2, 12, 16), 10)
    expected = spikerig.run(net, x, "onnx").output
    assert all((spikerig.run(net, x[i % 10][None]).output == expected[i % 10]).all() for i in range(500))


@pytest.mark.parametrize(("n_filters", "size", "threshold"), [(1, 70, 1), (2, 700, 1), (3, 70, np.linspace(1, 2, 70))])
def test_leaky_graded_units_are_further_synaptic_currents(n_filters, size, threshold):
    rng = np.random.default_rng(0)
    populations = {
        "in": Input(5),
        "lif": LIF(size, threshold=threshold, voltage_decay=0.9, voltage_bias=0.12, refractory=3),
    }
    projections = [Sparse.from_matrix("in", "lif", rng.random((size, 5)), delay=delay) for delay in (0, 4)]
    for i in range(n_filters):
        populations[name := f"current{i}"] = Graded(size)
        weights = rng.normal(0, 0.15, (size, size)) * (rng.random((size, size)) < (5 if n_filters == 1 else 20) / size)
        projections += [
            Sparse.from_matrix("lif", name, weights, delay=1 + 2 * i),
            OneToOne(name, name, 0.5 + i / 9, delay=1),
        ]
        projections.append(OneToOne(name, "lif", 0.7))
    net = Network(populations, projections, "lif")
    assert len(populations_on("filter", net)) == n_filters
    assert populations_on("circuit", net) == ["lif"]
    assert spikerig.conform(net, spikes(net, 2, 80, rate=0.02), "brian2", voltages=True).conforms


@pytest.mark.parametrize("fair", [0, 9], ids=["idle", "busy"])
@pytest.mark.parametrize("fan_out", [3, 30], ids=["ring", "queue"])
@pytest.mark.parametrize("is_circuit", [True, False])
def test_threads_that_share_one_sample_change_no_bit_of_it(monkeypatch, fair, fan_out, is_circuit):
    rng, sizes = np.random.default_rng(0), {"in": 5, "a": 1203, "slow": 1203, "b": 900, "few": 20}

    def wired(source, target, mean, delay):
        shape = (sizes[target], sizes[source])
        weights = rng.normal(mean, 0.3, shape) * (rng.random(shape) < fan_out / 1000)
        return Sparse.from_matrix(source, target, weights, delay=delay)

    lifs = {
        "a": LIF(1203, threshold=rng.uniform(1, 2, 1203), voltage_decay=0.9, voltage_bias=0.15, refractory=3),
        "b": LIF(900, voltage_decay=0.9, current_decay=0.5, voltage_bias=0.11, reset="subtract"),
        "few": LIF(20, voltage_bias=0.1, refractory=2),
    }
    projections = [wired("a", "slow", -0.1, 3), wired("a", "b", 0, 0), wired("b", "a", 0, 2), wired("b", "few", 0, 1)]
    projections += [wired("few", "a", 0, 1), OneToOne("slow", "slow", 0.8, delay=1), OneToOne("slow", "a", 0.7)]
    given = rng.random((1203, 5))
    projections.append(Sparse.from_matrix("in", "a", given) if is_circuit else Dense("in", "a", given))
    net = Network({"in": Input(5), "slow": Graded(1203), **lifs}, projections, "a")
    x, n_threads, advance = spikes(net, 1, 100, rate=0.05), [], teams.Team.advance
    alone = spikerig.run(net, np.repeat(x, 2, axis=0), record="all", voltages=True)

    monkeypatch.setattr(teams, "_FAIR_PART", fair)
    monkeypatch.setattr(teams, "_FIRST_CREDIT", 0)
    monkeypatch.setattr(teams.Team, "advance", lambda team, *a: (n_threads.append(len(team.shares)), advance(team, *a)))
    monkeypatch.setattr(engine, "_PIECE", 1)
    shared = spikerig.run(net, x, Engine.with_fast_paths(FastPaths(forced_team_size=3)), record="all", voltages=True)
    assert n_threads == ([3, 1, 1, 1] if fair else [3, 3, 3, 3])
    assert all(alone[name].any() and np.array_equal(shared[name][0], alone[name][0]) for name in net.neurons)
    assert all(np.array_equal(shared.voltages[name][0], alone.voltages[name][0]) for name in lifs)


def test_a_cpu_without_vector_extensions_gives_the_same_spikes(tmp_path):
    net, x = sew(width=20).integer_network(), images((2, 7, 10))
    net.save(tmp_path / "net.snn")
    np.save(tmp_path / "x.npy", x)
    environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    command = "deploy net.snn --target engine --input x.npy --out y.npz"
    subprocess.run([sys.executable, "-m", "spikerig", *command.split()], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["output"], spikerig.run(net, x).output)


@pytest.mark.parametrize("seed", range(12))
def test_a_sample_depends_on_neither_its_batch_nor_earlier_calls_nor_chunks(seed, monkeypatch):
    net = random_network(seed)
    x = random_inputs(net, 5, seed)["in"]
    whole = spikerig.run(net, x, record="all", voltages=True)
    monkeypatch.setattr(engine, "_PIECE", 1)
    monkeypatch.setattr(engine.paths, "LEAST_SPAN", 3)
    for i in (3, 0):
        alone = spikerig.run(net, x[i : i + 1], record="all", voltages=True)
        for part, reference in ((alone, whole), (alone.voltages, whole.voltages)):
            for name, values in part.items():
                np.testing.assert_array_equal(values[0], reference[name][i])


@pytest.mark.parametrize("seed", range(12))
def test_stepping_gives_the_batch_late_by_the_latency(seed):
    net = random_network(seed)
    x = random_inputs(net, 2, seed)["in"][:, :25]
    with spikerig.connect(net) as link:
        for sample, expected in zip(x, spikerig.run(net, x).output, strict=True):
            answers = np.array([link.step(frame) for frame in sample])
            assert not answers[: link.latency].any()
            np.testing.assert_array_equal(answers[link.latency :], expected[: 25 - link.latency])
            link.reset()
    with pytest.raises(TargetError, match="closed"):
        link.step(x[0, 0])


def test_a_still_image_is_that_image_at_every_step():
    net, x = sew().integer_network(), images((2, 7, 10))
    frames = np.repeat(x[:, None], 3, axis=1)
    frames[0, 1] = 0  # so that the batch is not constant in time
    np.testing.assert_array_equal(spikerig.run(net, frames).output[1:], spikerig.run(net, x).output[1:])


def test_threads_may_share_a_network():
    net, x = sew(width=16).integer_network(), images((2, 7, 10), 40)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda _: spikerig.run(net, x).output, range(8)))
    assert all((output == outputs[0]).all() for output in outputs)


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        (np.zeros((2, 6)), {}, r"shape \(samples, steps, 6\), not \(2, 6\)"),
        (np.zeros((0, 3, 6)), {}, "empty"),
        (np.full((1, 3, 6), 0.5), {}, "takes spikes"),
        (np.full((1, 3, 6), np.nan), {}, "NaN"),
        ({"x": np.zeros((1, 3, 6))}, {}, "by name: in"),
        (np.zeros((1, 3, 6)), {"record": ["hiden"]}, "no population 'hiden'"),
        (np.zeros((1, 3, 6)), {"target": "loihi3"}, "no target 'loihi3'"),
        (np.broadcast_to(np.zeros(6), (100, 10**10, 6)), {}, "GB"),
    ],
)
def test_bad_input_is_refused_with_its_cause(inputs, options, cause):
    with pytest.raises(InputError, match=cause):
        spikerig.run(chain(), inputs, **options)


def test_values_outside_the_declared_range_are_refused():
    with pytest.raises(InputError, match="from 0 to 255, but has -1 to"):
        spikerig.run(sew().integer_network(), images((2, 7, 10)) - 1.0)


def test_a_recording_file_is_plain_arrays_and_remembers_its_origin(tmp_path):
    net = chain()
    recording = spikerig.run(net, spikes(net), record="all")
    recording.save(tmp_path / "y.npz")
    assert sorted(np.load(tmp_path / "y.npz")) == ["hidden", "out", "output"]
    loaded = Recording.load(tmp_path / "y.npz")
    assert loaded.hashes == recording.hashes
    assert loaded.hashes[0] == net.digest
    np.testing.assert_array_equal(loaded.output, recording["out"])
