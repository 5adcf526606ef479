import json
import shutil

import numpy as np
import pytest
import torch

import spikerig
from spikerig.host import cade, evolution, training
from spikerig.host.data import load_data
from spikerig.host.runs import Run


def test_the_reported_accuracy_is_the_exported_networks_and_the_torch_models(run_folder, cli):
    run, (x, y) = Run.open(run_folder), load_data("digits").test
    assert run.record.test_accuracy > 0.85
    assert (
        cli("deploy", run_folder / "model.snn", "--target", "engine", "--data", "digits").data["accuracy"]
        == run.record.test_accuracy
    )
    assert (run.model()(torch.tensor(x)).argmax(1).numpy() == y).mean() == run.record.test_accuracy
    assert run.model().integer_network() == run.network()


def test_torch_the_engine_and_lava_agree_on_a_trained_run(run_folder, cli):
    answer = cli("conform", run_folder, "--against", "torch,lava", "--data", "digits")
    assert answer.code == 0
    assert [(r["verdict"], r["neurons_compared"]) for r in answer.data["results"]] == [
        ("spike-exact", answer.data["neurons"])
    ] * 2


def test_a_finished_run_is_replaced_only_when_told_to(run_folder, cli, tmp_path):
    out = shutil.copytree(run_folder, tmp_path / "run")
    (out / "my notes.txt").write_text("keep me")
    before = (out / "model.snn").read_bytes()
    train = ("train", "--data", "digits", "--model", "sew-tiny", "--width", 4, "--epochs", 1, "--out", out)
    for command in (
        train,
        ("evolve", run_folder, "--out", out),
        ("export", run_folder, "--bits", 4, "--out", out / "model.snn"),
    ):
        answer = cli(*command)
        assert (answer.code, "finished run" in answer.stderr) == (2, True)
    assert (out / "model.snn").read_bytes() == before
    assert cli(*train, "--overwrite").code == 0
    first = (out / "model.snn").read_bytes()
    assert cli(*train, "--overwrite").code == 0
    assert before != first == (out / "model.snn").read_bytes()  # the same seed gives the same network
    assert (out / "my notes.txt").read_text() == "keep me"


def test_the_test_split_is_scored_only_after_all_choices_are_made(run_folder, cli, tmp_path, monkeypatch):
    sizes, score = [], training.score
    for module in (training, evolution):
        monkeypatch.setattr(module, "score", lambda net, split: sizes.append(len(split.y)) or score(net, split))
    cli(
        "train",
        "--data",
        "digits",
        "--model",
        "sew-tiny",
        "--width",
        4,
        "--epochs",
        2,
        "--out",
        tmp_path / "a",
    )
    assert sizes == [144, 144, 359]
    sizes.clear()
    cli("evolve", run_folder, "--generations", 2, "--out", tmp_path / "b")
    assert sizes[: 6 * 3] == [144] * 18
    assert sorted(sizes[18:]) == [144, 359, 359]


def test_evolving_gives_a_run_like_any_other(run_folder, cli, tmp_path):
    answer = cli("evolve", run_folder, "--bits", 3, "--generations", 6, "--out", tmp_path / "a").data
    net = spikerig.load(tmp_path / "a")
    assert answer["validation_accuracy_after"] > answer["validation_accuracy_before"]
    assert max(np.abs(p.weight).max() for p in net.projections) == 3
    assert (
        cli("deploy", tmp_path / "a", "--target", "engine", "--data", "digits").data["accuracy"]
        == answer["test_accuracy_after"]
    )
    again = cli("evolve", tmp_path / "a", "--generations", 1, "--out", tmp_path / "b").data
    assert again["test_accuracy_before"] == answer["test_accuracy_after"]
    assert cli("conform", tmp_path / "b", "--against", "torch").code == 0


def test_spikingjellys_frame_folders_train(cli, tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 60), ("test", 10)):
        for label in (0, 1):  # only the order of the frames tells the classes apart
            (folder := tmp_path / "data" / split / str(label)).mkdir(parents=True)
            for i in range(count):
                frames = rng.poisson(0.1, (4, 2, 6, 8)).astype(float)
                frames[3 * label] += rng.poisson(1.5, (2, 6, 8))
                np.savez(folder / f"{i}.npz", frames=frames)
    options = ("--model", "sew-tiny", "--width", 8, "--neuron", "lif", "--epochs", 12, "--batch-size", 16)
    assert cli("train", "--data", tmp_path / "data", *options, "--out", tmp_path / "run").data["test_accuracy"] >= 0.9
    assert cli("conform", tmp_path / "run", "--against", "torch,onnx", "--data", tmp_path / "data").code == 0
    np.savez(folder.parent.parent / "train" / "0" / "new.npz", frames=frames)
    assert "validation split is lost" in cli("evolve", tmp_path / "run", "--out", tmp_path / "evolved").stderr


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda run: (run / "run.json").unlink(), "not a finished run"),
        (lambda run: (run / "run.json").write_text("{"), "damaged"),
        (lambda run: (run / "run.json").write_text(json.dumps({"version": 9})), "version 9"),
        (lambda run: torch.save({}, run / "checkpoints" / "000.safetensors"), "000.safetensors is damaged"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "at least 4 members"),
    ],
)
def test_a_damaged_run_is_refused_with_its_cause(damage, cause, run_folder, cli, tmp_path):
    damage(shutil.copytree(run_folder, tmp_path / "run"))
    answer = cli("evolve", tmp_path / "run", "--out", tmp_path / "evolved")
    assert (answer.code, cause in answer.stderr) == (2, True)
    assert not (tmp_path / "evolved").exists()


def test_augmenting_moves_and_mirrors_whole_images():
    torch.manual_seed(0)
    x = torch.zeros(200, 2, 5, 7)
    x[:, :, 2, 2] = 1
    places = training._augment(x, shift=1, flip=True).nonzero()
    assert len(places) == 400
    assert {tuple(place[2:].tolist()) for place in places} == {
        (row, column) for row in (1, 2, 3) for column in (1, 2, 3, 4, 5)
    }


def test_cade_finds_a_minimum_and_never_rescores_a_parent():
    rng, calls = np.random.default_rng(0), []

    def fitness(x):
        calls.append(x)
        return -float(((x - 3) ** 2).sum())

    members = list(rng.normal(0, 4, (20, 5)))
    history = cade.evolve(members, fitness, cade.Schedule(150), rng)
    assert len(calls) == 20 * 151
    assert (np.diff([generation.scores for generation in history], axis=0) >= 0).all()
    np.testing.assert_allclose(members[0], 3, atol=0.01)


def test_the_schedule_is_a_half_cosine_and_a_trial_always_changes_a_coordinate():
    schedule = cade.Schedule(10, mutation=(0.9, 0.1), crossover=(0, 0))
    assert [schedule.at(t)[0] for t in (0, 5, 10)] == pytest.approx([0.9, 0.5, 0.1])
    members = list(np.random.default_rng(0).normal(size=(4, 50)))
    assert (cade._trial(members, 0, *schedule.at(0), np.random.default_rng(0)) != members[0]).sum() == 1
