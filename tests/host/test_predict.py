"""`predict` on a user's files, and `deploy` on data that goes through a network's encoder."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image
from recordings import pitch_network, tone, write_nmnist, write_sound, write_tones

import spikerig
from spikerig import Dense, Input, InputError, Integrator, Network, Notice
from spikerig.host.data import provenance
from spikerig.host.data.answers import run_samples, score_split
from spikerig.host.data.datasets import load_data
from spikerig.host.data.groups import Grouping
from spikerig.host.data.sequences import load_for, load_sequences
from spikerig.models.encoders import Resize, Signal
from spikerig.models.ir import readout
from spikerig.sim import streaming


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pitch_network().save("net.snn")


def echo(port, **settings):
    """A network whose output is its input."""
    populations = {"in": port, "out": Integrator(port.size, voltage_decay=0.0)}
    return Network(populations, [Dense("in", "out", np.eye(port.size))], "out", **settings)


def test_one_label_whatever_the_rate_the_channels_or_the_format(cli, tmp_path):
    files = []
    for pitch in (2500, 300):
        stereo = np.stack([tone(pitch, rate=44100)] * 2, axis=1)
        files.append(write_sound(tmp_path / f"{pitch}.wav", tone(pitch)))
        files.append(write_sound(tmp_path / f"{pitch}-stereo.wav", stereo, 44100))
        files.append(write_sound(tmp_path / f"{pitch}.flac", stereo, 44100))
    answer = cli("predict", "net.snn", *files).data
    assert answer["labels"] == ["high"] * 3 + ["low"] * 3
    assert answer["files"] == list(map(str, files))
    np.testing.assert_allclose(answer["scores"][1:3], [answer["scores"][0]] * 2, atol=1)


@pytest.mark.parametrize("rule", ["sum", "max", "last", "each"])
@pytest.mark.parametrize("piece", [streaming.PIECE, 1000])
def test_each_clip_is_read_over_its_own_steps(rule, piece, monkeypatch):
    net = echo(Input(2, kind="values", low=-9, high=9), readout=rule)
    x = np.random.default_rng(0).uniform(-9, -1, (5, 100, 2))
    lengths = np.array([100, 3, 70, 90, 4])
    expected = [readout.scores(x[None, index, :length], rule)[0] for index, length in enumerate(lengths)]
    monkeypatch.setattr(streaming, "PIECE", piece)
    for scores, alone in zip(run_samples(net, x, lengths, "reference"), expected, strict=True):
        np.testing.assert_allclose(scores, alone)


def test_training_deploy_and_predict_agree_beside_a_long_clip(cli, tmp_path):
    write_tones(tmp_path / "d/train")
    write_tones(tmp_path / "d/test", ["flo"])
    write_sound(tmp_path / "d/test/low/wrong.wav", np.concatenate([np.zeros(40_000), tone(2500, 5)]))
    write_sound(tmp_path / "d/test/high/short.wav", tone(2500, 0.02))  # padding would make it "low"
    in_training = score_split(pitch_network(), load_sequences("d").test)
    assert in_training.value == 5 / 6
    predicted = spikerig.predict("net.snn", "d/test")
    np.testing.assert_array_equal(predicted.scores, in_training.scores)
    assert predicted.labels == ["high"] * 3 + ["low", "low", "high"]  # the last is heard to its end
    for options in ([], ["--out", "recording.npz"]):
        answer = cli("deploy", "net.snn", "--data", "d", *options).data
        assert (answer["target"], answer["readout"], answer["accuracy"]) == ("engine", "sum", 5 / 6)
        assert answer["axes"] == "6 samples of 10 to 633 steps of 32 values"
    assert cli("inspect", "net.snn", "--data", "d").data["axes"] == answer["axes"]
    report = cli("conform", "net.snn", "--data", "d", "--against", "reference").data
    assert [stage["accuracy"] for stage in report["scores"]] == [5 / 6] * 2


def test_a_file_that_was_trained_with_groups_is_not_scored_on_what_it_saw(cli, tmp_path):
    write_tones(tmp_path / "d/train")
    write_tones(tmp_path / "d/test", takes=[2])
    data = load_sequences("d", grouping=Grouping("_(.+)_", ["cy"]))
    landmarks = [f"{mark:016x}" for mark in data.train.fingerprints()]
    spikerig.export(pitch_network(), "grouped.snn", trained_on=" ".join([data.digest(), *landmarks]))
    assert "accuracy" not in cli("deploy", "grouped.snn", "--data", "d").data
    answer = cli("deploy", "grouped.snn", "--data", "d", "--group", "_(.+)_", "--test-group", "cy").data
    assert (answer["samples"], answer["accuracy"]) == (6, 1)


def test_a_run_that_was_trained_with_groups_is_scored_on_the_speaker_left_out(tmp_path, monkeypatch):
    write_tones(tmp_path / "d/train")
    write_tones(tmp_path / "d/test", takes=[2])
    data = load_sequences("d", grouping=Grouping("_(.+)_", ["cy"]))
    training = provenance._TrainingData(data.digest(), fingerprints=data.train.fingerprints())
    monkeypatch.setattr(provenance, "_training_data_of", lambda source: training)
    selection = provenance.select_samples("d", pitch_network(), tmp_path, None)
    assert sorted(selection.split.fingerprints()) == sorted(data.test.fingerprints())


def test_labels_for_each_step(cli):
    x = np.eye(2, dtype=np.uint8)[[[0, 1, 1, 0]] * 3]
    np.savez("d.npz", x_test=x, y_test=[[0, 1, 0, -1]] * 3)
    echo(Input(2), classes=["0", "1"]).save("net.snn")
    assert "--readout each" in cli("deploy", "net.snn", "--data", "d.npz").data["error"]
    assert cli("deploy", "net.snn", "--data", "d.npz", "--readout", "each").data["accuracy"] == 2 / 3
    np.save("one.npy", x[0])
    assert cli("predict", "net.snn", "one.npy", "--readout", "each").data["labels"] == [["0", "1", "1", "0"]]


def test_real_values_come_in_the_float_networks_units(cli):
    x = np.random.default_rng(0).uniform(-2, 2, (10, 30, 2))
    encoder = Signal(step_shape=(2,), low=-2, high=2)
    net = echo(Input(2, kind="values", low=-2, high=2), readout="each", encoder=encoder)
    spikerig.quantize(net).save("net.snn")
    np.savez("d.npz", x_test=x, y_test=x)
    assert 0.999 < cli("deploy", "net.snn", "--data", "d.npz").data["r_squared"] < 1
    x[0, 0] = 50
    np.save("one.npy", x[0])
    answer = cli("predict", "net.snn", "one.npy").data
    assert answer["labels"] is None
    np.testing.assert_allclose(answer["scores"][0], x[0].clip(-2, 2), atol=0.05)


def test_events_for_a_network_without_an_encoder(cli, tmp_path):
    echo(Input((2, 1, 2))).save("net.snn")
    path = write_nmnist(tmp_path / "a.bin", [(1, 0, 0, 1), (1, 0, 500, 1), (1, 0, 1000, 1), (0, 0, 2500, 0)])
    assert "--step-ms" in cli("predict", "net.snn", path).data["error"]
    answer = cli("predict", "net.snn", path, "--step-ms", 1).data
    assert (answer["labels"], answer["scores"]) == ([3], [[1, 0, 0, 2]])


@pytest.mark.parametrize("encoder", [None, Resize(channels=1, height=2, width=3)])
def test_pictures_in_any_mode_are_read_upright(encoder):
    net = echo(Input((1, 2, 3), kind="values", high=255), steps=1, encoder=encoder)
    pixels = np.array([[0, 50, 100], [150, 200, 255]], np.uint8)
    grey = Image.fromarray(pixels)
    grey.convert("RGB").save("colour.png")
    Image.fromarray(pixels.astype(np.uint16) * 257).save("deep.png")
    Image.merge("LA", [Image.new("L", (3, 2)), Image.fromarray(255 - pixels)]).save("alpha.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save("turned.jpg", exif=exif, quality=100)
    found = spikerig.predict(net, ["colour.png", "deep.png", "alpha.png", "turned.jpg"], "reference")
    np.testing.assert_allclose(found.scores, [pixels.ravel()] * 4, atol=2)


def test_pictures_are_resized_as_in_training(tmp_path):
    for index in range(10):
        (tmp_path / "d" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(20 + index, 30, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"d/{index % 2}/{index}.png")
    stills = load_data("d", size=4)
    rows = load_sequences("d", encoder=replace(stills.encoder, by_rows=True))
    for data, shape, steps in ((stills, stills.encoder.shape, 1), (rows, (12,), None)):
        net = echo(Input(shape, kind="values", high=255), steps=steps, encoder=data.encoder)
        predicted = spikerig.predict(net, "d", "reference").scores.tolist()
        assert all(row in predicted for row in score_split(net, data.test, "reference").scores.tolist())
        np.testing.assert_array_equal(load_for(net, "d").test.x, data.test.x)


def test_white_is_the_top_of_another_range():
    Image.new("L", (1, 1), 51).save("a.png")
    with pytest.warns(Notice, match="white as 16"):
        found = spikerig.predict(echo(Input((1, 1, 1), kind="values", high=16), steps=1), "a.png", "reference")
    np.testing.assert_allclose(found.scores, [[3.2]])


def test_the_wrong_kind_of_file_is_told_what_the_network_takes(cli, tmp_path):
    for name in ("a", "b"):
        (tmp_path / "d" / name).mkdir(parents=True)
        Image.new("L", (4, 4)).save(f"d/{name}/cat.jpg")
    (tmp_path / "notes.txt").write_text("")
    for words in (["predict", "d/a/cat.jpg"], ["predict", "d"], ["predict", "notes.txt"], ["deploy", "--data", "d"]):
        answer = cli(words[0], "net.snn", *words[1:])
        assert answer.code == 2
        assert "takes sounds (.wav, .flac" in answer.data["error"]
    with pytest.raises(InputError, match="takes pictures"):
        spikerig.predict(echo(Input((1, 2, 2), kind="values"), steps=1), write_sound(tmp_path / "a.wav", tone(300)))


def test_a_sound_that_lacks_the_upper_bands_gets_a_notice(cli, tmp_path):
    path = write_sound(tmp_path / "a.wav", tone(300, rate=4000), 4000)
    assert "nothing above 2,000 Hz" in cli("predict", "net.snn", path).data["notices"][0]


def test_the_table_needs_neither_torch_nor_scipys_signal(tmp_path):
    write_sound(tmp_path / "a.wav", tone(2500))
    script = """
import sys
from spikerig.host.cli import app
app(["predict", "net.snn", "a.wav"], standalone_mode=False)
assert not {"torch", "scipy.signal", "sklearn"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "a.wav high high:" in " ".join(done.stdout.split())
    assert "by the sum over the steps" in done.stdout
