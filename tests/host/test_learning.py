import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import spikerig
from spikerig.host.data.datasets import load_data
from spikerig.host.learning import augmentation, families, fitness, journal, scoring
from spikerig.host.learning.families import Sew
from spikerig.host.learning.losses import Loss
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.robustness import CORRUPTIONS
from spikerig.host.learning.runs import Run
from spikerig.host.learning.trainer import Trainer
from spikerig.models.architectures.sew.config import SewConfig


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two tiny sets of colour images, with 3 and with 2 classes."""
    rng, paths = np.random.default_rng(0), []
    for n_classes in (3, 2):
        y = np.arange(100) % n_classes
        x = (rng.integers(0, 150, (100, 8, 8, 3)) + 100 * np.eye(3)[y][:, None, None]).astype(np.uint8)
        paths.append(tmp_path_factory.mktemp("photos") / "set.npz")
        np.savez(paths[-1], x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:])
    return paths


def test_the_reported_accuracy_is_the_exported_networks_and_the_torch_models(run_folder, cli):
    run, (x, y) = Run.open(run_folder), load_data("digits").test
    assert run.info.test_accuracy > 0.85
    assert (
        cli("deploy", run_folder / "model.snn", "--target", "engine", "--data", "digits").data["accuracy"]
        == run.info.test_accuracy
    )
    assert (run.model()(torch.tensor(x)).argmax(1).numpy() == y).mean() == run.info.test_accuracy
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


@pytest.mark.parametrize("bits", [8, 4])
def test_no_choice_depends_on_the_test_split(cli, tmp_path, photos, bits):
    arrays, nets = dict(np.load(photos[0])), []
    for name, labels in ("true", arrays["y_test"]), ("false", np.roll(arrays["y_test"], 1)):
        np.savez(data := tmp_path / f"{name}.npz", **arrays | {"y_test": labels})
        cli("train", "--data", data, "--model", "sew-tiny", "--width", 4, "--epochs", 2, "--out", tmp_path / name)
        cli("evolve", tmp_path / name, "--bits", bits, "--generations", 2, "--overwrite", "--out", tmp_path / name)
        nets.append(spikerig.load(tmp_path / name))
        assert Run.open(tmp_path / name).info.evolution
    assert nets[0] == nets[1]


def test_evolving_gives_a_run_like_any_other(run_folder, cli, tmp_path):
    answer = cli("evolve", run_folder, "--bits", 3, "--generations", 6, "--out", tmp_path / "a").data
    net = spikerig.load(tmp_path / "a")
    assert answer["validation_accuracy_after"] > answer["validation_accuracy_before"]
    assert max(np.abs(p.weight).max() for p in net.projections) == 3
    assert (
        cli("deploy", tmp_path / "a", "--target", "engine", "--data", "digits").data["accuracy"]
        == answer["test_accuracy_after"]
    )
    again = cli("evolve", tmp_path / "a", "--search", "weights", "--generations", 1, "--out", tmp_path / "b").data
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
    places = augmentation.shift_and_flip(x, shift=1, flip=True).nonzero()
    assert len(places) == 400
    assert {tuple(place[2:].tolist()) for place in places} == {
        (row, column) for row in (1, 2, 3) for column in (1, 2, 3, 4, 5)
    }


@pytest.mark.parametrize("population", ["epochs", "time-ratios", "parts", "finetune"])
def test_each_of_the_papers_populations_comes_from_one_command(cli, tmp_path, photos, population):
    options = ["--population", population, "--members", 4, "--epochs", 4, "--time-weights", "1,2", "--steps", 2]
    options += ["--pretrain", photos[1], "--finetune-epochs", 1, "--autoaugment"] * (population == "finetune")
    answer = cli("train", "--data", photos[0], "--model", "sew-tiny", "--width", 4, *options, "--out", tmp_path / "a")
    assert answer.code == 0, answer.stderr
    run = Run.open(tmp_path / "a")
    assert len({path.read_bytes() for path in run.checkpoints()}) == 4
    assert len(run.info.training) == (4 if population == "epochs" else 8)
    assert run.model(run.checkpoints()[-1]).integer_network() == run.network()
    assert cli("evolve", tmp_path / "a", "--generations", 1, "--out", tmp_path / "b").code == 0


def test_fine_tuning_a_run_keeps_its_validation_split(run_folder, cli, tmp_path):
    options = ("--pretrain", run_folder, "--bits", 3, "--epochs", 2, "--seed", 5)
    assert cli("train", "--data", "digits", *options, "--out", tmp_path).data["test_accuracy"] > 0.9
    assert Run.open(tmp_path).info.seed == Run.open(run_folder).info.seed != 5
    assert max(np.abs(p.weight).max() for p in spikerig.load(tmp_path).projections) == 3


def test_options_come_from_the_line_then_the_file_then_the_preset(cli, tmp_path, photos):
    text = f"data = '{photos[0]}'\nepochs = 9\n[train]\nmodel = 'sew-tiny'\nwidth = 4\nbatch-size = 16\nflip = false\n"
    (config := tmp_path / "a.toml").write_text(
        text + "members = 4\ntime_weights = [1, 1, 2, 3]\n[evolve]\nmutation = [0.5, 0.1]"
    )
    assert cli("train", "--config", config, "--preset", "paper", "--epochs", 4, "--out", tmp_path / "a").code == 0
    record = Run.open(tmp_path / "a").info
    assert (record.config.width, record.config.neuron, record.config.surrogate) == (4, "lif", "sigmoid")
    keys = ("epochs", "batch_size", "flip", "optimizer", "mixup", "time_weights")
    assert [record.settings["training"][key] for key in keys] == [4, 16, False, "sgd", 0.2, [1, 1, 2, 3]]
    for line, cause in ("epoch = 3", "Is it 'epochs'"), ("epochs = 2.5", "--epochs"), ("epochs = ", "TOML"):
        config.write_text(line)
        answer = cli("train", "--config", config, "--data", "digits", "--out", tmp_path / "b")
        assert (answer.code, cause in answer.data["error"]) == (2, True)


def kill_at(monkeypatch, owner, name, call, error=KeyboardInterrupt):
    calls, original = itertools.count(1), getattr(owner, name)

    def killed(*args):
        if next(calls) == call:
            raise error
        return original(*args)

    monkeypatch.setattr(owner, name, killed)
    monkeypatch.setattr(journal, "SAVE_EVERY", 0)


@pytest.mark.parametrize(("population", "kills"), [("last", (5, 11)), ("parts", (18, 13))])
def test_training_resumes_as_if_unbroken(cli, tmp_path, photos, monkeypatch, population, kills):
    options = (
        "--data",
        photos[0],
        "--model",
        "sew-tiny",
        "--width",
        4,
        "--epochs",
        2,
        "--batch-size",
        8,
        "--members",
        4,
    )
    train = ("train", *options, "--population", population, "--mixup", 0.2, "--shift", 1, "--out")
    cli(*train, tmp_path / "whole")
    for call in kills:
        with monkeypatch.context() as patch:
            kill_at(patch, Trainer, "train_step", call)
            assert cli(*train, tmp_path / "broken").code == 130
    assert "unfinished run with other settings" in cli(*train, tmp_path / "broken", "--seed", 1).stderr
    assert "Resuming" in cli(*train, tmp_path / "broken").stderr
    for file in ("model.snn", "weights.safetensors", "checkpoints/000.safetensors"):
        assert (tmp_path / "whole" / file).read_bytes() == (tmp_path / "broken" / file).read_bytes()
    assert not (tmp_path / "broken" / "unfinished").exists()
    logged = EventAccumulator(str(tmp_path / "broken" / "tensorboard")).Reload().Scalars("training/loss")
    assert [x.value for x in logged] == pytest.approx(
        [x["loss"] for x in Run.open(tmp_path / "whole").info.training[:2]]
    )


@pytest.mark.parametrize(
    ("options", "n_quick"),
    [({}, 40), ({"bits": 4}, 35), ({"population": "epochs"}, 10), ({"time_weights": (1, 1, 2)}, 40)],
)
def test_the_quick_epochs_take_one_time_step_but_no_member_does(tmp_path, photos, monkeypatch, options, n_quick):
    time_steps = []
    loss = Loss.__call__

    def counting_loss(self, output, batch):
        time_steps.append(len(output))
        return loss(self, output, batch)

    monkeypatch.setattr(Loss, "__call__", counting_loss)
    shape = {"model": "sew-tiny", "width": 4, "steps": 3}
    run = spikerig.train(photos[0], tmp_path, **shape, epochs=5, quick_epochs=4, batch_size=7, members=4, **options)
    assert time_steps == [1] * n_quick + [3] * (50 - n_quick)
    assert run.network().steps == 3


@pytest.mark.parametrize("call", [4, 13])
def test_quick_epochs_resume_as_if_unbroken(cli, tmp_path, photos, monkeypatch, call):
    train = ("train", "--data", photos[0], "--model", "sew-tiny", "--width", 4, "--batch-size", 8)
    train += ("--epochs", 3, "--quick-epochs", 1, "--out")
    cli(*train, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(journal, "SAVE_EVERY", 0)
        kill_at(patch, Trainer, "train_step", call)
        assert cli(*train, tmp_path / "broken").code == 130
    assert "Resuming" in cli(*train, tmp_path / "broken").stderr
    assert spikerig.load(tmp_path / "whole") == spikerig.load(tmp_path / "broken")


@pytest.mark.parametrize(
    ("settings", "join", "expected"),
    [
        ({}, "add", 40),
        ({"quick_epochs": 0}, "add", 0),
        ({"epochs": 10}, "add", None),
        ({"optimizer": "sgd"}, "add", None),
        ({"pretrain": "a run"}, "add", None),
        ({}, "iand", None),
    ],
)
def test_most_epochs_of_a_long_run_are_quick_by_default(settings, join, expected):
    recipe = Recipe(**{"epochs": 50} | settings)
    assert Sew(SewConfig(join=join)).recipe_for(load_data("digits"), recipe).quick_epochs == expected


def test_a_run_that_began_before_quick_epochs_were_the_default_resumes_without_them(cli, tmp_path, photos, monkeypatch):
    train = ("train", "--data", photos[0], "--model", "sew-tiny", "--width", 4, "--batch-size", 8, "--epochs", 3)
    cli(*train, "--out", tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(journal, "SAVE_EVERY", 0)
        kill_at(patch, Trainer, "train_step", 4)
        assert cli(*train, "--out", tmp_path / "broken").code == 130
    monkeypatch.setattr(families, "_MIN_STEPS_FOR_QUICK_EPOCHS", 0)
    assert "Resuming" in cli(*train, "--out", tmp_path / "broken").stderr
    cli(*train, "--out", tmp_path / "quick")
    assert spikerig.load(tmp_path / "broken") == spikerig.load(tmp_path / "whole") != spikerig.load(tmp_path / "quick")


def test_validating_less_often_changes_only_the_history(tmp_path, photos):
    options = {"model": "sew-tiny", "width": 4, "epochs": 5, "population": "parts", "members": 4}
    every = spikerig.train(photos[0], tmp_path / "a", **options)
    some = spikerig.train(photos[0], tmp_path / "b", **options, validate_every=2)
    assert some.network() == every.network()
    assert [row["epoch"] for row in every.info.training] == list(range(1, 10))
    assert [row["epoch"] for row in some.info.training] == [2, 4, 5, 6, 7, 8, 9]
    assert some.info.training[1]["loss"] == every.info.training[3]["loss"]


def test_quick_epochs_are_refused_where_they_cannot_apply(run_folder, cli, tmp_path):
    frames = tmp_path / "frames.npz"
    np.savez(frames, x=np.random.default_rng(0).random((40, 3, 2, 6, 6)), y=np.arange(40) % 2)
    refusals = {
        ("--data", "digits", "--epochs", 1): "quick epochs",
        ("--data", "digits", "--model", "rsnn"): "only for SEW ResNets",
        ("--data", "digits", "--pretrain", run_folder): "random weights",
        ("--data", "digits", "--pretrain", run_folder / "float.snn"): "random weights",
        ("--data", frames): "still pictures",
    }
    for options, words in refusals.items():
        answer = cli("train", *options, "--quick-epochs", 1, "--out", tmp_path / "run")
        assert (answer.code, words in answer.stderr) == (2, True), answer.stderr


@pytest.mark.parametrize("bits", [8, 4])
def test_evolving_resumes_as_if_unbroken(run_folder, cli, tmp_path, monkeypatch, bits):
    evolve = ("evolve", run_folder, "--bits", bits, "--generations", 3, "--algorithm", "shade", "--out")
    whole = cli(*evolve, tmp_path / "whole").data
    kill_at(monkeypatch, fitness, "score", 22)  # the second attempt must not need that many
    assert cli(*evolve, tmp_path / "broken").code == 130
    kill_at(monkeypatch, fitness, "score", 30 if bits == 4 else 6)
    assert cli(*evolve, tmp_path / "broken").data | {"run": whole["run"]} == whole
    assert spikerig.load(tmp_path / "whole") == spikerig.load(tmp_path / "broken")


@pytest.mark.parametrize("fault", ["nan", "disk", "memory"])
def test_a_fault_leaves_the_last_good_state(cli, tmp_path, photos, monkeypatch, fault):
    train = ("train", "--data", photos[0], "--model", "sew-tiny", "--width", 4, "--epochs", 2, "--out", tmp_path)
    with monkeypatch.context() as patch:
        if fault == "nan":
            loss = Loss.__call__
            factors = itertools.chain([1] * 8, [np.nan], itertools.repeat(1))
            patch.setattr(Loss, "__call__", lambda *args: loss(*args) * next(factors))
        elif fault == "disk":
            kill_at(patch, os, "fsync", 3, OSError(errno.ENOSPC, "No space left on device"))
        else:
            kill_at(patch, Trainer, "train_step", 4, torch.OutOfMemoryError("CUDA out of memory."))
        answer = cli(*train)
    assert (
        answer.code,
        {"nan": "no longer numbers", "disk": "No space", "memory": "memory"}[fault] in answer.stderr,
    ) == (2, True)
    resumed = cli(*train)
    assert (resumed.code, "Resuming" in resumed.stderr) == (0, True)


def test_a_batch_that_cannot_fit_is_refused_at_once(cli, tmp_path):
    options = ("--model", "sew18", "--steps", 1024, "--batch-size", 100_000)
    assert "lower --batch-size" in cli("train", "--data", "digits", *options, "--out", tmp_path).stderr


def test_two_processes_train_and_evolve_as_one_does(cli, torchrun, tmp_path):
    options = ("--data", "digits", "--model", "sew-tiny", "--width", 8, "--epochs", 3)
    assert torchrun("train", *options, "--out", tmp_path / "a")["test_accuracy"] > 0.85
    evolve = ("evolve", tmp_path / "a", "--generations", 2, "--out")
    two, one = torchrun(*evolve, tmp_path / "two"), cli(*evolve, tmp_path / "one").data
    assert two | {"run": one["run"]} == one
    assert spikerig.load(tmp_path / "two") == spikerig.load(tmp_path / "one")


def test_an_imported_network_evolves_on_another_backend(run_folder, cli, tmp_path):
    evolve = ("evolve", run_folder / "float.snn", "--bits", 3, "--generations", 1, "--members", 4, "--samples", 40)
    assert "needs --data" in cli(*evolve, "--out", tmp_path / "a").stderr
    here = cli(*evolve, "--data", "digits", "--out", tmp_path / "a", "--report", tmp_path / "a.html").data
    assert here["validation_accuracy_after"] >= here["validation_accuracy_before"]
    assert cli(*evolve, "--data", "digits", "--target", "cuda:cpu", "--out", tmp_path / "b").code == 0
    assert spikerig.load(tmp_path / "a") == spikerig.load(tmp_path / "b")
    assert "Plain rounding" in (tmp_path / "a.html").read_text()
    assert cli("evolve", tmp_path / "a", "--generations", 1, "--out", tmp_path / "c").code == 0


def test_a_search_that_finds_nothing_returns_what_it_began_with(run_folder, cli, tmp_path, monkeypatch):
    """A fitness that prefers the worst networks must not get one past the last check."""
    monkeypatch.setattr(scoring.Score, "loss", property(lambda self: self.accuracy))
    options = ("--mutation", 2, 2, "--generations", 6)
    answer = cli("evolve", run_folder, *options, "--out", tmp_path).data
    assert Run.open(tmp_path).info.evolution[-1]["mean_accuracy"] < answer["validation_accuracy_before"]
    assert (spikerig.load(tmp_path), answer["within_noise"]) == (spikerig.load(run_folder), True)


def test_robustness_reads_cifar_cs_layout(run_folder, cli, tmp_path):
    x, y = load_data("digits").test
    clean = (x[:50].transpose(0, 2, 3, 1) * (255 / 16)).round().astype(np.uint8)
    np.save(tmp_path / "labels.npy", np.tile(y[:50], 5))
    for name in CORRUPTIONS:  # only the worst fog hides the digits
        np.save(tmp_path / f"{name}.npy", np.concatenate([*[clean] * 4, clean * (name != "fog")]))
    data = cli("robustness", run_folder, "--data", tmp_path, "--base", run_folder).data
    assert (data["comparable"], data["mce"], data["samples"]) == (True, 1, 50)
    assert data["errors"]["fog"][4] > 0.7 > 0.2 > data["errors"]["fog"][3] == data["errors"]["snow"][4]
    (tmp_path / "snow.npy").unlink()
    assert "snow.npy is missing" in cli("robustness", run_folder, "--data", tmp_path).stderr


def test_reproduce_cade_puts_our_figures_beside_the_papers(cli, tmp_path, photos):
    options = ("--width", 4, "--epochs", 1, "--generations", 1, "--seeds", 2, "--tables", "iii,iv,vii")
    rows = cli("reproduce", "cade", "--data", photos[0], *options, "--out", tmp_path).data["rows"]
    assert {row["name"]: row["paper"] for row in rows}.items() >= {("SHADE", 0.11), ("parts", 0.01)}
    assert all(len(row["ours"]) == 2 for row in rows)
    assert "Table IV" in (tmp_path / "report.html").read_text()


def test_generated_corruptions_are_repeatable_and_marked(run_folder, cli):
    pytest.importorskip("imagecorruptions", exc_type=ImportError, reason="its OpenCV needs libGL")
    first, second = (cli("robustness", run_folder, "--data", "digits", "--limit", 8).data for _ in range(2))
    assert (first == second, first["comparable"], np.shape(list(first["errors"].values()))) == (True, False, (15, 5))
    assert first["errors"]["contrast"][4] > 0.5
