"""Data sets of sounds, events and signals, and splits that keep groups apart."""

import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from recordings import tone, tonic_events, write_nmnist, write_sound, write_tones

from spikerig import InputError, Notice
from spikerig.host.data import events
from spikerig.host.data.datasets import load_data
from spikerig.host.data.groups import Grouping
from spikerig.host.data.sequences import FrontEnd, load_sequences
from spikerig.models.encoders import Delta, EventBins, LogMel

SPEAKER = "_(.+)_"
X = np.random.default_rng(0).normal(size=(20, 12, 3))
Y = np.arange(20) % 2
EVENTS = [(0, 1, 100, 1), (3, 2, 70_000, 0), (33, 33, 300_000, 1)]  # x, y, t and p


@pytest.fixture
def load_npz(tmp_path):
    def load(front_end=None, grouping=None, **arrays):
        np.savez(tmp_path / "d.npz", **arrays)
        return load_sequences(str(tmp_path / "d.npz"), front_end, grouping)

    return load


def test_sounds_of_any_length_rate_and_channels(tmp_path):
    write_tones(tmp_path / "train")
    write_sound(tmp_path / "test/low/a.flac", np.stack([tone(300, 1.6, 44100)] * 2, axis=1), 44100)
    write_sound(tmp_path / "test/high/b.WAV", tone(2500, 0.016, 16000), 16000, subtype="PCM_24")
    (tmp_path / "test/high/._b.wav").write_bytes(b"left by macOS")
    (tmp_path / "test/high/notes.txt").write_text("not a sound")
    data = load_sequences(str(tmp_path))
    assert data.encoder == LogMel(high_hz=3800)
    assert data.axes == "20 samples of 15 to 19 steps of 32 values"
    assert (data.port().low, data.port().high) == (0, 255)
    x, y, lengths = data.test.batch(np.arange(2))
    assert (x.shape, y.tolist(), lengths.tolist()) == ((2, 108, 32), [0, 1], [9, 108])
    assert not x[0, 9:].any()
    assert x[1, 50].argmax() < 8 < 24 < x[0, 0].argmax()


def test_one_long_clip_costs_only_its_own_memory(tmp_path):
    write_tones(tmp_path, takes=range(10))
    write_sound(tmp_path / "low/long.wav", tone(300, 120))
    tracemalloc.start()
    data = load_sequences(str(tmp_path))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 101 * 7508 * 32 / 10
    for split in (data.train, data.test):
        batches = [split.batch(indices) for indices in split.similar_lengths()]
        assert sum(batch.x.size for batch in batches) <= 1.5 * 32 * split.lengths.sum()
        assert sum(len(batch.y) for batch in batches) == len(split.y)


@pytest.mark.parametrize(
    ("values", "message"), [(np.zeros(0), "is empty"), (np.array([0, np.nan]), "NaN"), (None, "cannot be read")]
)
def test_a_bad_sound_is_named(tmp_path, values, message):
    bad = write_tones(tmp_path) / "low/bad.wav"
    if values is None:
        bad.write_bytes(b"RIFF and nothing more")
    else:
        write_sound(bad, values, subtype="FLOAT")
    with pytest.raises(InputError, match=f"bad.wav.*{message}"):
        load_sequences(str(tmp_path))


def test_stray_files_do_not_decide_the_kind_and_unreadable_ones_get_a_notice(tmp_path):
    write_tones(tmp_path)
    (tmp_path / "low/spectrum.png").write_bytes(b"")
    (tmp_path / "low/memo.m4a").write_bytes(b"")
    (tmp_path / "best_train.h5").write_bytes(b"")
    with pytest.warns(Notice, match=r"end in \.m4a cannot be read"):
        assert load_sequences(str(tmp_path)).classes == ["high", "low"]


def test_the_model_decides_between_pictures_and_sequences(tmp_path, load_npz):
    assert load_npz(x=X, y=Y).axes == "16 samples of 12 steps of 3 values"
    assert load_data(str(tmp_path / "d.npz")).axes == "16 still pictures of 1x12x3"
    np.testing.assert_array_equal(load_sequences("digits").test.x, load_data("digits").test.x[:, 0])
    with pytest.raises(InputError, match="holds sounds, but this model takes pictures: use --model rsnn"):
        load_data(str(write_tones(tmp_path / "tones")))


def test_steps_beyond_a_length_have_no_label_and_no_input(load_npz):
    lengths = np.arange(20) % 3 + 10
    y = np.tile(np.arange(12) % 3 - 1, (20, 1))
    data = load_npz(x_train=X, y_train=y, lengths_train=lengths, x_test=X[:, :5], y_test=y[:, :5])
    assert data.classes == ["0", "1"]
    assert data.train.labels_each_step
    assert data.train.y[0].tolist() == [-1, 0, 1] * 3 + [-1] * 3
    assert not data.train.x[0, 10:].any()
    assert data.train.batch(np.array([0, 1])).y.shape == (2, 11)
    assert data.test.lengths.tolist() == [5] * 20


@pytest.mark.parametrize(
    ("labels", "shape"),
    [
        ({"y": X[:, 0, 0]}, (1,)),
        ({"y": X[:, 0]}, (3,)),
        ({"y": X[..., 0]}, (12, 1)),
        ({"y": X}, (12, 3)),
        ({"targets": Y}, (1,)),
    ],
)
def test_real_targets(load_npz, labels, shape):
    data = load_npz(x=X, **labels)
    assert data.train.is_regression
    assert (data.train.y.shape[1:], data.n_outputs, data.classes) == (shape, shape[-1], ())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": np.eye(2)[Y]}, "argmax"),
        ({"y": Y - 1}, "whole numbers from 0"),
        ({"y": np.full((20, 12), -1)}, "nothing is labelled"),
        ({"y": X[:, :5]}, "needs targets of shape"),
        ({"y": Y, "lengths": Y}, "from 1 to 12"),
        ({"y": Y, "front_end": FrontEnd(step_ms=5)}, "--step-ms does not apply"),
        ({"y": Y, "grouping": Grouping("patient")}, "no array 'patient'"),
        ({"y": Y, "who": Y, "grouping": Grouping("who")}, "nothing to learn from"),
        ({"y": Y, "who": Y, "grouping": Grouping("who", ["7"])}, "no group '7'. There are: 0, 1"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(load_npz, arrays, message):
    with pytest.raises(InputError, match=message):
        load_npz(x=X, **arrays)


def test_channels_in_different_units_all_survive_8_bits(load_npz):
    data = load_npz(x=X * [1e-3, 1, 1e4] + [0, 500, 0], y=Y)
    port = data.port().integer_form(8).port
    assert (port.encode(data.train.x, integer=True).std(axis=(0, 1)) > 20).all()


def test_the_encoder_learns_nothing_from_the_test_split(load_npz):
    with pytest.warns(Notice, match="were clipped"):
        data = load_npz(x_train=X, y_train=Y, x_test=100 * X, y_test=Y)
    np.testing.assert_array_equal(data.train.x, X.astype(np.float32))
    assert data.test.x.max() == data.port().high == np.float32(X.max())


def test_spikes_get_a_spike_port_and_delta_doubles_the_channels(load_npz):
    assert load_npz(x=X > 0, y=Y).port().emits_spikes
    data = load_npz(FrontEnd(delta=True), x=X, y=Y)
    assert isinstance(data.encoder, Delta)
    assert data.port().shape == (6,)


def test_every_format_gives_the_same_events(tmp_path):
    table = tonic_events(EVENTS)
    write_nmnist(tmp_path / "a.bin", EVENTS)
    np.save(tmp_path / "b.npy", table)
    np.savez(tmp_path / "c.npz", events=table)
    np.savez(tmp_path / "d.npz", x=table["x"], y=table["y"], t=table["t"] * 1.0, p=2 * table["p"] - 1)
    for path in tmp_path.iterdir():
        times, (p, y, x), _ = events.read_events(path)
        assert list(zip(x, y, times, p, strict=True)) == EVENTS, path


@pytest.mark.parametrize("suffix", [".aedat4", ".raw", ".dat", ".es"])
def test_camera_files(tmp_path, suffix, monkeypatch):
    faery = pytest.importorskip("faery")
    table = np.array([(t, x, y, p) for x, y, t, p in EVENTS], faery.EVENTS_DTYPE)
    path = tmp_path / f"a{suffix}"
    faery.events_stream_from_array(table, dimensions=(64, 48)).to_file(path)
    times, (p, y, x), sensor = events.read_events(path)
    assert list(zip(x, y, times - times[0] + 100, p, strict=True)) == EVENTS
    assert sensor == (2, 48, 64)

    path.write_bytes(b"")
    with pytest.raises(InputError, match="event camera's file"):
        events.read_events(path)
    monkeypatch.setitem(sys.modules, "faery", None)
    with pytest.raises(InputError, match=r"spikerig\[cameras\]"):
        events.read_events(path)


def test_a_damaged_camera_header_gives_a_plain_error(tmp_path, monkeypatch):
    faery = pytest.importorskip("faery")
    monkeypatch.setenv("RUST_BACKTRACE", "0")
    path = tmp_path / "a.aedat4"
    faery.events_stream_from_array(np.zeros(1, faery.EVENTS_DTYPE), dimensions=(4, 4)).to_file(path)
    content = bytearray(path.read_bytes())
    content[19] = 0xFF  # in the offset of the header's table, which makes faery panic
    path.write_bytes(content)
    with pytest.raises(InputError, match="cannot be read"):
        events.read_events(path)


def test_nmnists_clock_wraps_round(tmp_path):
    path = write_nmnist(tmp_path / "a.bin", [(1, 1, 8000, 0), (0, 240, 0, 0), (1, 1, 5, 0)])
    assert events.read_events(path).times.tolist() == [8000, 8197]


def test_seconds_and_truncated_files_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", t=[0.001, 0.002], x=[1, 2])
    with pytest.raises(InputError, match="whole microseconds"):
        events.read_events(tmp_path / "a.npz")
    (tmp_path / "a.bin").write_bytes(bytes(7))
    with pytest.raises(InputError, match="truncated"):
        events.read_events(tmp_path / "a.bin")


def test_a_large_sensor_is_pooled_and_a_hot_pixel_sets_no_range(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(10):
        rows = rng.integers([1280, 720, 640_000, 2], size=(3000, 4))
        rows[:1500, :2] = (1279, 719)
        (tmp_path / str(index % 2)).mkdir(exist_ok=True)
        np.save(tmp_path / f"{index % 2}/{index}.npy", tonic_events(rows))
    data = load_sequences(str(tmp_path))
    assert data.encoder == EventBins(sensor=(2, 720, 1280), step_us=10_000, pool=32, most=2)
    assert data.axes == "8 samples of 72 steps of 2x23x40 values"


def test_shds_layout_with_a_speaker_held_out(tmp_path):
    for name, speakers in (("shd_train.h5", [0, 0, 1, 1, 2, 2]), ("shd_test.h5", [2, 2, 3, 3])):
        with h5py.File(tmp_path / name, "w") as file:
            times = file.create_dataset("spikes/times", len(speakers), h5py.vlen_dtype(np.float16))
            units = file.create_dataset("spikes/units", len(speakers), h5py.vlen_dtype(np.uint16))
            for index, speaker in enumerate(speakers):
                times[index] = [0, 0.5, 0.75]
                units[index] = [5 * speaker, 699, 12]
            file["labels"] = np.arange(len(speakers)) % 2
            file["extra/speaker"] = speakers
            file["extra/keys"] = [b"null", b"eins"]
    data = load_sequences(str(tmp_path), grouping=Grouping("speaker", test=["2"]))
    assert data.classes == ["null", "eins"]
    assert data.train.groups.tolist() == list("001133")
    assert data.test.x.shape == (4, 84, 140)
    assert np.argwhere(data.test.x[0]).tolist() == [[0, 2], [50, 139], [75, 2]]


def test_no_speaker_is_on_two_sides_even_if_the_folders_share_them(tmp_path):
    write_tones(tmp_path / "train")
    write_tones(tmp_path / "test", takes=[2])
    with pytest.warns(Notice, match="share groups .ann, bob, cy, di, ed., so they were pooled"):
        data = load_sequences(str(tmp_path), grouping=Grouping(SPEAKER))
    assert (len(data.train.y), len(data.test.y)) == (24, 6)
    for seed in range(5):
        kept, validation = data.hold_out(seed)
        sides = [set(data.train.groups[kept]), set(validation.groups), set(data.test.groups)]
        assert [len(side) for side in sides] == [3, 1, 1]
        assert len(set.union(*sides)) == 5


def test_folders_that_share_no_speaker_stay_as_they_are(tmp_path):
    write_tones(tmp_path / "train", ["ann", "bob"])
    write_tones(tmp_path / "test", ["cy", "di"])
    assert set(load_sequences(str(tmp_path), grouping=Grouping(SPEAKER)).test.groups) == {"cy", "di"}
    assert set(load_sequences(str(tmp_path), grouping=Grouping(SPEAKER, "ann")).test.groups) == {"ann"}
    with pytest.raises(InputError, match=r"finds no group in 'high_ann_0\.wav'"):
        load_sequences(str(tmp_path), grouping=Grouping("speaker"))


def test_patients_with_one_class_each_are_held_out_from_every_class(tmp_path):
    patients = np.arange(100) // 5
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).random((100, 6, 6)), y=patients % 2, patient=patients)
    data = load_data(str(tmp_path / "d.npz"), grouping=Grouping("patient"))
    assert np.bincount(data.test.y).tolist() == [10, 10]
    assert not set(data.test.groups) & set(data.train.groups)
