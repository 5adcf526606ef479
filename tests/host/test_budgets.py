"""`evolve` under a limit on operations, flash or cores, and on a target that differs from the engine."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import spikerig
from spikerig import LIF, Conv, Delayed, Dense, Graded, Input, Network, OneToOne, Trace
from spikerig.host.data.datasets import load_data
from spikerig.host.learning import cade, evolution, fitness
from spikerig.host.learning.budget import N_SAMPLES_COUNTED
from spikerig.host.learning.pruning.channels import channel_groups, keep_channels
from spikerig.host.learning.pruning.weights import SparseFit
from spikerig.host.learning.responses import fit_response
from spikerig.host.learning.runs import Run
from spikerig.host.learning.scoring import score
from spikerig.targets.lava import energy

BRIEFLY = ("--generations", 1, "--members", 4)


@pytest.fixture(scope="module")
def counted_samples():
    _, validation = load_data("digits").hold_out(0)
    return validation.x[:N_SAMPLES_COUNTED]


@pytest.fixture(scope="module")
def operations(run_folder, counted_samples):
    return energy.measure(spikerig.load(run_folder), counted_samples).synaptic_operations


@pytest.fixture
def flawed_chip(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("flawed_chip").FlawedChip


def rival(answer, name):
    return next(each for each in answer["rivals"] if each["name"] == name)


@pytest.mark.parametrize("bits", [8, 4])
def test_half_the_operations_keep_most_of_the_accuracy(run_folder, operations, counted_samples, cli, tmp_path, bits):
    limit = operations / 2
    answer = cli("evolve", run_folder, *BRIEFLY, "--bits", bits, "--max-operations", limit, "--out", tmp_path).data
    run = Run.open(tmp_path)
    assert 0.9 * limit < answer["synaptic_operations"] <= limit
    assert answer["synaptic_operations"] == pytest.approx(
        energy.measure(run.network(), counted_samples).synaptic_operations
    )
    assert answer["test_accuracy_after"] > Run.open(run_folder).info.test_accuracy - 0.1
    assert run.model().integer_network() == run.network()

    uniform = rival(answer, "Uniform pruning, with compensation")
    assert answer["validation_accuracy_after"] >= uniform["validation_accuracy"]
    assert uniform["test_accuracy"] > rival(answer, "Uniform pruning, without compensation")["test_accuracy"]
    assert answer["search_baseline"].startswith("Uniform pruning")
    assert answer["search_gain"] == rival(answer, answer["search_baseline"])["gain"]


def test_a_limit_that_is_met_already_prunes_nothing(run_folder, operations, cli, tmp_path):
    answer = cli("evolve", run_folder, *BRIEFLY, "--max-operations", 2 * operations, "--out", tmp_path).data
    assert answer["synaptic_operations"] > 0.8 * operations
    assert answer["validation_accuracy_after"] >= Run.open(run_folder).info.validation_accuracy


def test_a_limit_out_of_reach_is_refused_and_leaves_the_folder_free(run_folder, operations, cli, tmp_path):
    evolve = ("evolve", run_folder, *BRIEFLY, "--out", tmp_path)
    refusals = {
        ("--max-operations", 10): "cannot be met",
        ("--max-flash", 1000): "cannot be met",
        ("--max-operations", operations / 12): "no run was saved",
        ("--max-operations", operations / 2, "--search", "weights"): "Only --search layers prunes",
    }
    for options, words in refusals.items():
        answer = cli(*evolve, *options)
        assert (answer.code, words in answer.data["error"]) == (1, True), answer.data
        assert not (tmp_path / "run.json").exists()
    assert cli(*evolve, "--max-cores", 0).code == 2


def test_a_limit_on_flash_narrows_the_network(run_folder, cli, tmp_path):
    before = cli("inspect", run_folder, "--chip", "stm32f405").data
    limit = before["flash"] - before["network_bytes"] // 5
    answer = cli("evolve", run_folder, *BRIEFLY, "--max-flash", limit, "--out", tmp_path).data
    after = cli("inspect", tmp_path, "--chip", "stm32f405").data
    assert after["flash"] == answer["flash"] <= limit
    assert after["neurons"] < before["neurons"]
    assert answer["test_accuracy_after"] > Run.open(run_folder).info.test_accuracy - 0.1
    assert cli("deploy", tmp_path, "--data", "digits").data["accuracy"] == answer["test_accuracy_after"]


def test_a_limit_on_cores_narrows_the_layer_that_needs_them(cli, tmp_path):
    """Each of these neurons has a threshold of its own, and so takes a core."""
    x, y = load_data("digits").train
    rng = np.random.default_rng(0)
    populations = {
        "in": Input((1, 8, 8), kind="values", high=16, offset=5, scale=1 / 16),
        "hidden": LIF(60, threshold=np.linspace(1, 3, 60)),
    }
    projections = [Dense("in", "hidden", rng.normal(0, 0.4, (60, 64)))]
    counts = spikerig.run(Network(populations, projections, "hidden", steps=8), x).scores
    head = Dense("hidden", "out", np.linalg.lstsq(counts, np.eye(10)[y])[0].T)
    Network({**populations, "out": Graded(10)}, [*projections, head], "out", steps=8).save(tmp_path / "net.snn")

    evolve = ("evolve", tmp_path / "net.snn", "--data", "digits", *BRIEFLY)
    answer = cli(*evolve, "--max-cores", 30, "--out", tmp_path / "run").data
    assert cli("inspect", tmp_path / "run").data["cores"] == answer["cores"] <= 30
    assert answer["test_accuracy_after"] > 0.7


def test_pruning_resumes_as_if_unbroken(run_folder, operations, cli, tmp_path, monkeypatch):
    evolve = ("evolve", run_folder / "float.snn", "--data", "digits", "--generations", 2, "--members", 4)
    evolve += ("--max-operations", operations / 2, "--out")
    whole = cli(*evolve, tmp_path / "whole").data
    save = fitness.Judge.save

    def save_and_stop(judge):
        save(judge)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fitness.Judge, "save", save_and_stop)
        assert cli(*evolve, tmp_path / "broken").code == 130
    resumed = cli(*evolve, tmp_path / "broken")
    assert "Resuming" in resumed.stderr
    assert resumed.data | {"run": whole["run"]} == whole


def test_a_sparse_fit_moves_a_weight_to_the_cheaper_of_two_inputs_that_agree():
    covariance = np.array([[1.01, 1, 0], [1, 1.01, 0], [0, 0, 1]])
    pruned = SparseFit(covariance).prune(np.ones((1, 3)), input_costs=np.array([2.0, 1.0, 1.0]), share=0.55)
    assert pruned[0] == pytest.approx([0, 2, 1], abs=0.05)


def test_removing_channels_is_the_same_as_silencing_them():
    rng = np.random.default_rng(0)

    def network(first_alive, second_alive):
        populations = {
            "in": Input((2, 3, 3)),
            "conv": LIF((4, 3, 3), threshold=np.where(first_alive, 1, 1e9)[:, None, None]),
            "join": Graded((4, 3, 3)),
            "pool": Graded((4, 1, 1)),
            "cycle": LIF(5, threshold=np.where(second_alive, 1, 1e9)),
            "out": Graded(2),
        }
        return Network(populations, projections, "out")

    projections = [
        Conv("in", "conv", rng.normal(0.1, 1, (4, 2, 3, 3)), padding=1),
        OneToOne("conv", "join", rng.uniform(1, 2, (4, 1, 1))),
        Conv("join", "pool", np.ones((4, 1, 3, 3)), groups=4),
        Dense("pool", "cycle", rng.normal(0.1, 0.1, (5, 4))),
        Dense("join", "cycle", rng.normal(0, 0.1, (5, 36))),
        Delayed.from_dense("cycle", "cycle", rng.normal(0, 1, (5, 5)), rng.integers(1, 4, (5, 5))),
        Dense("cycle", "out", rng.normal(0, 1, (2, 5))),
    ]
    whole = network([True] * 4, [True] * 5)
    assert channel_groups(whole) == {"conv": "conv", "join": "conv", "pool": "conv", "cycle": "cycle"}
    kept = dict.fromkeys(["conv", "join", "pool"], np.array([0, 2])) | {"cycle": np.array([1, 2, 4])}
    x = rng.random((3, 20, 2, 3, 3)) < 0.3
    silenced = spikerig.run(network([1, 0, 1, 0], [0, 1, 1, 0, 1]), x).output
    assert silenced.any()
    assert spikerig.run(keep_channels(whole, kept), x).output == pytest.approx(silenced)


def test_a_response_is_found_from_spikes_alone():
    rng = np.random.default_rng(0)
    weight = rng.normal(0, 0.15, (4, 30))
    weight += 0.05 - weight.mean(axis=1, keepdims=True)  # so that each neuron fires at some inputs, and not at all
    gain = np.array([0.6, 1, 1.7, 1])
    offset = np.array([0, 0.1, -0.1, -1e9])  # the last neuron is dead

    def network(weight, bias):
        return Network({"in": Input(30), "h": LIF(4, voltage_bias=bias)}, [Dense("in", "h", weight)], "h")

    x = (rng.random((400, 1, 30)) < 0.3).repeat(4, axis=1).astype(np.uint8)
    spikes = spikerig.run(network(weight * gain[:, None], offset), x).output
    response = fit_response(network(weight, 0), "h", {"in": x, "h": spikes})
    assert response.gain == pytest.approx(gain, rel=0.05)
    assert response.offset == pytest.approx([0, 0.1, -0.1, 0], abs=0.03)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_flawed_target_is_corrected_for_and_scored_on(run_folder, flawed_chip, tmp_path, bits):
    chip = flawed_chip(gain_spread=0.5, dead_share=0.05)
    source = Run.open(run_folder)
    test = load_data("digits").test
    uncorrected = score(source.network(), test, chip).accuracy
    loss = source.info.test_accuracy - uncorrected
    assert loss > 0.15

    run = spikerig.evolve(source, tmp_path, target=chip, bits=bits, generations=1, members=4)
    assert run.info.test_accuracy == score(run.network(), test, chip).accuracy
    assert run.info.test_accuracy > uncorrected + 2 / 3 * loss


def test_a_target_that_shows_only_its_output_is_searched_by_that(run_folder, flawed_chip, tmp_path):
    class Sealed(flawed_chip):
        def run(self, net, signals, record, voltages):
            return Trace(super().run(net, signals, [net.output], voltages).activity, {})

    plan = evolution.Plan(members=4)
    outcome = evolution.evolve(Run.open(run_folder), tmp_path, cade.Settings(3), plan, backend=Sealed(gain_spread=0.5))
    assert outcome.engine_accuracy > outcome.rivals[0].test_accuracy
    assert outcome.fitness.loss < outcome.run.info.evolution[0]["best_loss"]
