"""Commands say how they read their data, and score a network on all that it has not seen and on nothing else."""

import shutil

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import spikerig
from spikerig.host.cli import app
from spikerig.host.learning.robustness import CORRUPTIONS
from spikerig.host.learning.runs import Run

SMALL = ("--model", "sew-tiny", "--width", 4, "--epochs", 1, "--members", 4)


def pictures(n_samples, seed, brightest=256):
    labels = np.arange(n_samples) % 2
    noise = np.random.default_rng(seed).integers(0, brightest - 100, (n_samples, 6, 7))
    return (noise + 100 * labels[:, None, None]).astype(np.uint8), labels


def save_folder(folder, x, labels, prefix=""):
    for i, (picture, label) in enumerate(zip(x, labels, strict=True)):
        (folder / "ab"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / "ab"[label] / f"{prefix}{i:02}.png")
    return folder


@pytest.fixture(scope="module")
def home(cli, tmp_path_factory):
    """A folder of 50 pictures, a run that was trained on it, its export, and 30 pictures that it has not seen."""
    folder = tmp_path_factory.mktemp("home")
    save_folder(folder / "known", *pictures(50, seed=0))
    save_folder(folder / "new", *pictures(30, seed=1))
    assert cli("train", "--data", folder / "known", *SMALL, "--out", folder / "run").code == 0
    assert cli("export", folder / "run", "--out", folder / "exported.snn").code == 0
    shutil.copy(folder / "run" / "model.snn", folder / "copied.snn")
    return folder


def deploy(cli, net, data):
    return cli("deploy", net, "--target", "engine", "--data", data).data


def text_of(*words):
    return CliRunner().invoke(app, list(map(str, words))).stdout


@pytest.mark.parametrize("net", ["run", "run/model.snn", "exported.snn", "copied.snn"])
def test_new_data_is_scored_whole_and_the_training_data_only_on_its_held_out_fifth(cli, home, tmp_path, net):
    new = deploy(cli, home / net, home / "new")
    assert new["samples"] == 30
    assert new["scored"] == "whole"
    known = deploy(cli, home / net, shutil.copytree(home / "known", tmp_path / "moved"))
    assert known["samples"] == 10
    assert known["scored"] == "held_out"
    assert known["accuracy"] == Run.open(home / "run").info.test_accuracy


def test_the_text_says_which_samples_were_scored(home):
    words = ("deploy", home / "run", "--target", "engine", "--data")
    assert "30 still pictures of 1x6x7. The network was not trained on this data" in text_of(*words, home / "new")
    assert "only the fifth that was held out" in text_of(*words, home / "known")


def test_a_few_pictures_and_a_file_without_a_split_are_scored_whole(cli, home, tmp_path):
    x, labels = pictures(20, seed=2)
    np.savez(tmp_path / "new.npz", x=x, y=labels)
    assert deploy(cli, home / "run", tmp_path / "new.npz")["samples"] == 20
    assert deploy(cli, home / "run", save_folder(tmp_path / "few", x[:3], labels[:3]))["samples"] == 3


def test_training_data_that_has_grown_is_never_scored_on_what_was_trained_on(cli, home, tmp_path):
    grown = shutil.copytree(home / "known", tmp_path / "grown")
    save_folder(grown, *pictures(7, seed=3), prefix="0-later")
    assert cli("evolve", home / "run", "--generations", 1, "--out", tmp_path / "evolved").code == 0
    assert (
        cli("train", "--data", home / "new", "--pretrain", home / "run", *SMALL, "--out", tmp_path / "tuned").code == 0
    )
    for run in (home / "run", tmp_path / "evolved", tmp_path / "tuned"):
        assert deploy(cli, run, grown)["samples"] == 10 + 7
    exported = deploy(cli, home / "exported.snn", grown)
    assert len(exported["predictions"]) == 57
    assert "accuracy" not in exported


def test_a_file_that_does_not_name_its_training_data_is_judged_by_its_port(cli, home, tmp_path):
    spikerig.load(home / "run").save(tmp_path / "plain.snn")
    darker = save_folder(tmp_path / "darker", *pictures(30, seed=4, brightest=200))
    assert deploy(cli, tmp_path / "plain.snn", darker)["samples"] == 30
    assert deploy(cli, tmp_path / "plain.snn", home / "known")["samples"] == 10


def test_train_and_evolve_say_how_they_read_the_axes(cli, tmp_path):
    spikes = np.random.default_rng(0).integers(0, 2, (25, 6, 14), np.uint8)
    np.savez(tmp_path / "flat.npz", x=spikes, y=np.arange(25) % 2)
    said = text_of("train", "--data", tmp_path / "flat.npz", *SMALL, "--out", tmp_path / "a")
    assert "20 still pictures of 1x6x14" in said
    assert "If they are 6 steps in time, use --model rsnn" in said
    np.savez(tmp_path / "frames.npz", x=spikes[:, :, None, None], y=np.arange(25) % 2)
    trained = cli("train", "--data", tmp_path / "frames.npz", *SMALL, "--out", tmp_path / "b")
    evolved = cli("evolve", tmp_path / "b", "--generations", 1, "--out", tmp_path / "c")
    assert trained.data["axes"] == evolved.data["axes"] == "20 samples of 6 steps of 1x1x14 values"


def test_robustness_says_how_it_read_the_axes_and_refuses_pixels_from_0_to_1(cli, home, tmp_path):
    x, labels = pictures(5 * 4, seed=5)
    np.save(tmp_path / "labels.npy", labels)
    for name in CORRUPTIONS:
        np.save(tmp_path / f"{name}.npy", x[..., None])
    assert cli("robustness", home / "run", "--data", tmp_path).data["axes"] == "4 still pictures of 1x6x7"
    for name in CORRUPTIONS:
        np.save(tmp_path / f"{name}.npy", x[..., None] / 255)
    assert "pixels from 0 to 1" in cli("robustness", home / "run", "--data", tmp_path).stderr


@pytest.mark.parametrize("command", ["deploy", "robustness", "evolve", "train"])
def test_data_from_0_to_1_is_refused_by_a_port_for_0_to_255(cli, home, tmp_path, command):
    x, labels = pictures(30, seed=6)
    np.savez(tmp_path / "data.npz", x_train=x[:20], y_train=labels[:20], x_test=x[20:] / 255, y_test=labels[20:])
    words = {
        "deploy": (home / "run", "--target", "engine"),
        "robustness": (home / "run", "--limit", 2),
        "evolve": (home / "run" / "float.snn", "--generations", 1, "--out", tmp_path / "out"),
        "train": (*SMALL, "--out", tmp_path / "out"),
    }
    answer = cli(command, *words[command], "--data", tmp_path / "data.npz")
    assert answer.code == 2
    assert "almost none of that range" in answer.stderr
    assert not (tmp_path / "out").exists()
