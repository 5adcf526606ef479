import tracemalloc

import numba
import numpy as np
import pytest
from networks import chain, spikes
from PIL import Image

import spikerig
from spikerig import LIF, Dense, Graded, Input, InputError, Network, OneToOne, Recording
from spikerig.host.data.datasets import load_data
from spikerig.models.architectures.pool import configure, pool
from spikerig.sim import streaming
from spikerig.support import files
from spikerig.support.numpy_files import read_arrays


def save(job, path):
    for _ in job.saved(path):
        pass


@pytest.mark.parametrize("piece", [3000, 30_000], ids=["steps", "samples"])
@pytest.mark.parametrize(
    "net", [chain(delay=2, current_decay=0.5), pool(6, configure(neurons=20), plastic=True)], ids=repr
)
def test_a_recording_made_in_pieces_is_the_whole_one(tmp_path, monkeypatch, net, piece):
    monkeypatch.setattr(streaming, "PIECE", piece)
    x = spikes(net, 9, 70)
    assert len(list(spikerig.stream(net, x, record="all", voltages=True))) > 2
    save(streaming.Job(net, x, record="all", voltages=True), tmp_path / "pieces.npz")
    (whole := spikerig.run(net, x, record="all", voltages=True)).save(tmp_path / "whole.npz")
    np.testing.assert_equal(dict(np.load(tmp_path / "pieces.npz")), dict(np.load(tmp_path / "whole.npz")))
    assert Recording.load(tmp_path / "pieces.npz").hashes == whole.hashes


@pytest.mark.parametrize("rule", ["sum", "max", "last", "each"])
def test_a_file_made_in_pieces_keeps_the_readout_rule(tmp_path, monkeypatch, rule):
    monkeypatch.setattr(streaming, "PIECE", 300)
    populations = {"in": Input(6), "out": spikerig.Integrator(3, voltage_decay=0.5, voltage_bias=-4)}
    net = Network(populations, [Dense("in", "out", np.eye(3, 6))], "out", readout=rule)
    x = spikes(net, 2, 70)
    expected = spikerig.run(net, x).scores
    save(streaming.Job(net, x), tmp_path / "y.npz")
    np.testing.assert_array_equal(Recording.load(tmp_path / "y.npz").scores, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_ten_times_the_recording_takes_no_more_memory(tmp_path, monkeypatch, axis):
    monkeypatch.setattr(streaming, "PIECE", 2**20)
    net, peaks = Network({"in": Input(1), "out": LIF(1000)}, [Dense("in", "out", np.ones((1000, 1)))], "out"), []
    for scale in (1, 1, 10):
        x = np.ones([(40 * scale, 100, 1), (1, 4000 * scale, 1)][axis], np.uint8)
        tracemalloc.start()
        save(streaming.Job(net, x), tmp_path / "y.npz")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 5e6 < 20e6  # where the recording grows by 36 MB


def test_a_recording_that_would_fill_the_disk_is_refused_at_once(tmp_path):
    net = Network({"in": Input(1), "out": LIF(10**6)}, [], "out", steps=10**9)
    with pytest.raises(InputError, match="GB are free there"):
        save(streaming.Job(net, np.ones((1, 1))), tmp_path / "y.npz")


def test_large_data_is_paged_from_disk(tmp_path, monkeypatch):
    x = np.asfortranarray(np.random.default_rng(0).integers(0, 255, (20, 6, 5, 3), np.uint8))
    np.savez_compressed(tmp_path / "d.npz", x=x, y=np.arange(20) % 2)
    np.save(tmp_path / "x.npy", x)
    for i, image in enumerate(x):
        (folder := tmp_path / "images" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{i}.png")

    def read():
        return [
            read_arrays(tmp_path / "x.npy"),
            *(load_data(str(tmp_path / name)).train.x for name in ("d.npz", "images")),
        ]

    in_memory = read()
    monkeypatch.setattr(files, "MAX_IN_MEMORY_BYTES", 100)
    for paged, expected in zip(read(), in_memory, strict=True):
        assert isinstance(paged.base, np.memmap)
        assert np.array_equal(paged, expected)


@pytest.mark.parametrize("is_recurrent", [False, True])
@pytest.mark.parametrize("in_pieces", [False, True])
def test_long_delay_lines_do_not_multiply_with_the_samples(is_recurrent, in_pieces):
    populations = {"in": Input(1), "wide": LIF(4000, threshold=0.5), "out": LIF(1)}
    projections = [Dense("in", "wide", np.ones((4000, 1))), Dense("wide", "out", np.ones((1, 4000)), delay=4096)]
    if is_recurrent:
        projections.append(OneToOne("wide", "wide", delay=4096))
    net = Network(populations, projections, "out")
    x = np.ones((40, 4, 1), np.uint8)
    spikerig.run(net, x[:1])
    tracemalloc.start()
    if in_pieces:
        list(spikerig.stream(net, x))
    else:
        spikerig.run(net, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    one_sample = 4000 * 4096 * 12 if is_recurrent else 0
    assert peak < 64e6 + numba.config.NUMBA_NUM_THREADS * one_sample


def test_delay_lines_that_cannot_fit_are_refused_at_once():
    populations = {"in": Input(1), "wide": Graded(2**24), "out": Graded(2**24)}
    net = Network(populations, [OneToOne("wide", "out", delay=4096)], "out")
    with pytest.raises(InputError, match="delay lines takes"), spikerig.connect(net):
        pass
