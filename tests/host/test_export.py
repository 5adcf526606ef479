"""What `spikerig export` calibrates on, and what it says and checks when it quantises."""

from dataclasses import replace
from unittest import mock

import nir
import numpy as np
import pytest
from networks import chain, spikes

import spikerig
from spikerig.sim import calibration

NET = chain(voltage_decay=0.9)
X = spikes(NET, n_samples=50)
Y = np.arange(50) % 4


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NET.save("net.snn")
    np.save("x.npy", X)


def test_without_samples_the_agreement_is_on_random_input(cli):
    data = cli("export", "net.snn", "--bits", 8, "--readout", "max", "--out", "q.snn").data
    assert (data["calibrated"], data["agreement"]["measured_on"], data["agreement"]["readout"]) == (
        False,
        "random",
        "max",
    )
    assert spikerig.load("q.snn") == spikerig.quantize(replace(NET, readout="max"))


def test_the_training_split_calibrates_and_the_test_split_measures(cli, monkeypatch):
    spy = mock.Mock(wraps=calibration.quantize)
    monkeypatch.setattr(calibration, "quantize", spy)
    np.savez("d.npz", x_train=X[:30], y_train=Y[:30], x_test=X[30:], y_test=Y[30:])
    found = cli("export", "net.snn", "--bits", 3, "--data", "d.npz", "--out", "q.snn").data["agreement"]
    written = spikerig.load("q.snn")
    np.testing.assert_array_equal(spy.call_args.kwargs["data"], X[:30])
    answers = [spikerig.run(net, X[30:]).output.sum(axis=1).argmax(axis=1) for net in (NET, written)]
    assert (found["samples"], found["same"], found["measured_on"]) == (20, np.equal(*answers).sum(), "given")


def test_a_test_split_alone_is_not_calibrated_on(cli):
    np.savez("d.npz", x_test=X, y_test=Y)
    data = cli("export", "net.snn", "--bits", 8, "--data", "d.npz", "--out", "q.snn").data
    assert (data["calibrated"], data["agreement"]["samples"]) == (False, 50)


@pytest.mark.parametrize(("n_samples", "n_measured", "origin"), [(50, 10, "given"), (4, 4, "calibration")])
def test_some_input_is_held_out_if_there_is_enough(n_samples, n_measured, origin, cli):
    np.save("x.npy", X[:n_samples])
    found = cli("export", "net.snn", "--bits", 8, "--input", "x.npy", "--out", "q.snn").data["agreement"]
    assert (found["samples"], found["measured_on"]) == (n_measured, origin)


@pytest.mark.parametrize(("bits", "minimum", "code"), [(8, 0.5, 0), (3, 1, 1)])
def test_too_little_agreement_writes_nothing(bits, minimum, code, cli, tmp_path):
    options = ("--readout", "each", "--input", "x.npy", "--min-agreement", minimum)
    assert cli("export", "net.snn", "--bits", bits, *options, "--out", "q.snn").code == code
    assert (tmp_path / "q.snn").exists() == (code == 0)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("net.snn --tau 3", "not a checkpoint, so leave out --tau"),
        ("net.snn --source norse", "only a NIR graph"),
        ("net.snn --input x.npy", "Nothing is quantised"),
        ("net.snn --min-agreement 0.9", "Nothing is quantised"),
        ("net.snn --bits 8 --min-agreement 95", "from 0 to 1"),
        ("net.snn --readout mean", "no readout 'mean'"),
        ("integer.snn --chip loihi2 --min-agreement 0.9", "quantised already"),
    ],
)
def test_options_that_do_not_apply_are_refused(words, cause, cli):
    spikerig.quantize(NET).save("integer.snn")
    answer = cli("export", *words.split(), "--out", "q.snn")
    assert (answer.code, cause in answer.stderr) == (2, True), answer.stderr


def test_a_command_says_how_it_read_a_graph(cli):
    one = np.ones(1)
    nir.write("a.nir", nir.NIRGraph.from_list(nir.Linear(np.eye(1)), nir.IF(one, one)))
    (notice,) = cli("export", "a.nir", "--source", "sinabs", "--out", "a.snn").data["notices"]
    assert "a step of 1 s; a reset by subtraction" in notice
