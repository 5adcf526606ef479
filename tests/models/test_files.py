"""Writes replace only their own kind of file, and a damaged network never loads as another."""

import os
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
from networks import chain, spikes

import spikerig
from spikerig import LIF, Dense, Input, InputError, Network, UnsupportedError


def test_no_flipped_bit_loads_as_another_network(tmp_path):
    path = tmp_path / "net.snn"
    Network({"in": Input(2), "out": LIF(2)}, [Dense("in", "out", [[0.5, 1], [2, 3]])], "out").save(path)
    whole = path.read_bytes()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        with pytest.raises(InputError):
            spikerig.load(path)


def test_a_class_named_like_a_blank_checksum_survives(tmp_path):
    net = Network({"in": Input(1), "out": LIF(1)}, [], "out", classes=["0" * 64])
    net.save(tmp_path / "net.snn")
    assert spikerig.load(tmp_path / "net.snn").classes == net.classes


def test_a_subclass_is_not_saved_as_a_file_that_cannot_load(tmp_path):
    class Adaptive(LIF):
        pass

    with pytest.raises(UnsupportedError, match="'out', whose kind is Adaptive"):
        Network({"in": Input(1), "out": Adaptive(1)}, [], "out").save(tmp_path / "net.snn")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_write_goes_through_a_symbolic_link(tmp_path, target_exists):
    if target_exists:
        chain(delay=3).save(tmp_path / "real.snn")
    (tmp_path / "link.snn").symlink_to("real.snn")
    chain().save(tmp_path / "link.snn")
    assert (tmp_path / "link.snn").is_symlink()
    assert spikerig.load(tmp_path / "real.snn") == chain()


def test_a_replaced_file_keeps_its_mode(tmp_path):
    path = tmp_path / "net.snn"
    chain().save(path)
    path.chmod(0o600)
    chain(delay=3).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.fixture
def deploy(cli, tmp_path):
    chain().save(tmp_path / "net.snn")
    np.save(tmp_path / "x.npy", spikes(chain()))
    return lambda out: cli(
        "deploy", tmp_path / "net.snn", "--target", "engine", "--input", tmp_path / "x.npy", "--out", out
    )


def test_a_write_to_a_pipe_reaches_its_reader(deploy, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    copy = tmp_path / "copy.npz"
    reader = threading.Thread(target=lambda: copy.write_bytes(pipe.read_bytes()), daemon=True)
    reader.start()
    assert deploy(pipe).code == 0
    assert pipe.is_fifo()
    reader.join()
    np.testing.assert_array_equal(np.load(copy)["output"], spikerig.run(chain(), spikes(chain())).output)


@pytest.mark.parametrize("suffix", [".snn", ".onnx", ".nir"])
def test_an_export_replaces_an_earlier_one_but_nothing_else(tmp_path, suffix):
    path = tmp_path / f"net{suffix}"
    for _ in range(2):
        spikerig.export(chain(), path, dt=0.001)
    path.write_text("My notes.")
    with pytest.raises(InputError, match="exists, and is not"):
        spikerig.export(chain(), path, dt=0.001)
    assert path.read_text() == "My notes."


def test_no_command_puts_its_output_over_another_kind_of_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain().save("net.snn")
    np.save("x.npy", spikes(chain()))
    np.save("llr.npy", np.full((1, 2), 5.0))
    Path("g.uai").write_text("MARKOV 1 2 1 1 0 2 0.3 0.7")
    Path("code.alist").write_text("2 1\n1 2\n1 1\n2\n1\n1\n1 2\n")
    Path("t.csv").write_text("a,b\n" + "1,x\n2,y\n" * 5)
    chain(delay=2).save("theirs.snn")
    np.savez("theirs.npz", output=np.ones(3))
    np.save("theirs.npy", np.ones(3))
    Path("theirs.csv").write_text("mouse,weight\n1,20\n")
    Path("theirs.html").write_text("<!doctype html><p>My page")
    theirs = {path: path.read_bytes() for path in Path().glob("theirs.*")}
    commands = [
        ["deploy", "net.snn", "--target", "engine", "--input", "x.npy", "--out"],
        ["conform", "net.snn", "--against", "ours0.npz", "--input", "x.npy", "--junit"],
        ["conform", "net.snn", "--against", "ours0.npz", "--input", "x.npy", "--report"],
        ["infer", "g.uai", "--out"],
        ["decode", "code.alist", "--llr", "llr.npy", "--out"],
        ["features", "t.csv", "--label", "b", "--out"],
        ["features", "t.csv", "--label", "b", "--report"],
    ]
    for number, words in enumerate(commands):
        for path, content in theirs.items():
            assert cli(*words, path).code == 2, (words, path)
            assert path.read_bytes() == content
        suffix = ".csv" if words[0] == "features" else ".npz"
        for _ in range(2):
            assert cli(*words, f"ours{number}{suffix}").code == 0, words
