import pickle
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from networks import chain, spikes

import spikerig
from spikerig import LIF, Graded, Input, InputError, Network, OneToOne, Recording, Sparse
from spikerig.sim import backend, engine
from spikerig.sim.engine import Engine
from spikerig.sim.engine.packing import Packer
from spikerig.sim.recording.events import PackedSpikes


@pytest.fixture
def always_packed(monkeypatch):
    monkeypatch.setattr(backend, "_LONG_RUN_STEPS", 1)
    monkeypatch.setattr(backend, "_LARGE_ARRAY_BYTES", 1)


def is_packed(recording, name):
    return isinstance(recording._stored(name), PackedSpikes)


def clocks(size, period):
    """Neurons that each fire once in `period` steps, at their own phase."""
    phases = np.arange(size) % period
    lif = LIF(size, threshold=period - 0.5, voltage_decay=1, voltage_bias=1, start_voltage=phases)
    return Network({"in": Input(1), "clocks": lif}, [Sparse("in", "clocks", [1], pre=[0], post=[0])], "clocks")


@pytest.mark.parametrize("rate", [0, 0.01, 1 / 32, 0.3, 1])
@pytest.mark.parametrize(("shape", "span"), [((5, 23, 2, 7, 3), 23), ((5, 23, 67), 4), ((5, 9, 1), 2)])
def test_packed_spikes_are_the_array_that_they_were_made_of(shape, span, rate, tmp_path):
    array = (np.random.default_rng(0).random(shape) < rate).astype(np.uint8)
    packed = PackedSpikes(shape)
    for samples in slice(2, 5), slice(0, 2):
        packer = Packer(packed, samples, span)
        for first in range(0, shape[1], span):
            steps = slice(first, min(first + span, shape[1]))
            packer.zeros(steps)[...] += array[samples, steps]
            packer.pack(steps)

    assert packed.n_spikes == array.sum()
    np.testing.assert_array_equal(packed.array(), array, strict=True)
    np.testing.assert_array_equal(packed.events(), array.reshape(*shape[:2], -1).nonzero())
    np.testing.assert_array_equal(packed.counts(), array.sum(axis=1, dtype=np.int64), strict=True)
    with (tmp_path / "spikes.npy").open("wb") as file:
        packed.save(file)
    np.testing.assert_array_equal(np.load(tmp_path / "spikes.npy"), array, strict=True)


def test_a_long_sparse_run_never_holds_its_array(tmp_path):
    net = clocks(10_000, period=1000)
    x = np.zeros((1, 8000, 1), np.uint8)
    spikerig.run(net, x[:, :2000])  # compiling takes memory too
    tracemalloc.start()
    recording = spikerig.run(net, x)
    _, steps, neurons = recording.events()
    assert (recording.counts() == 8).all()
    assert recording.predictions.tolist() == [0]
    assert "clocks" in recording
    assert "80,000 packed spikes" in repr(recording)
    recording.save(tmp_path / "y.npz")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < 30e6  # the array has 80 MB
    assert ((steps + neurons) % 1000 == 999).all()
    np.testing.assert_array_equal(Recording.load(tmp_path / "y.npz").events(), recording.events())


@pytest.mark.parametrize("readout", ["sum", "max", "last", "each"])
@pytest.mark.parametrize("piece", [1, 2**20], ids=["in spans", "whole"])
def test_a_packed_recording_gives_all_that_a_plain_one_does(always_packed, readout, piece, monkeypatch, tmp_path):
    monkeypatch.setattr(engine, "_PIECE", piece)
    net = replace(chain(), readout=readout)
    x = spikes(net, 5, 70)
    plain = spikerig.run(net, x, "reference", record="all", voltages=True)
    packed = pickle.loads(pickle.dumps(spikerig.run(net, x, record="all", voltages=True)))
    packed.save(tmp_path / "y.npz")
    assert list(packed) == list(plain)
    assert all(is_packed(packed, name) for name in plain)
    assert not any(is_packed(plain, name) for name in plain)

    for recording in packed, Recording.load(tmp_path / "y.npz"):
        for name in "output", "hidden":
            np.testing.assert_array_equal(recording.events(name), plain.events(name), strict=True)
            np.testing.assert_array_equal(recording.counts(name), plain.counts(name), strict=True)
        np.testing.assert_array_equal(recording.scores, plain.scores, strict=True)
        np.testing.assert_array_equal(recording.predictions, plain.predictions, strict=True)
        for name, array in recording.items():
            np.testing.assert_array_equal(array, plain[name], strict=True)
            np.testing.assert_allclose(recording.voltages[name], plain.voltages[name], atol=1e-12)
    assert spikerig.conform(net, x, spikerig.run(net, x, record="all")).conforms


def test_an_indexed_array_is_the_recordings_own(always_packed):
    net = chain()
    recording = spikerig.run(net, spikes(net))
    assert recording.counts().any()
    recording.output[...] = 0
    assert recording["out"] is recording.activity["out"]
    assert not recording.counts().any()
    assert len(recording.events().steps) == 0


def test_only_recorded_spikes_have_events(always_packed):
    net = Network({"in": Input(2), "twice": Graded(2)}, [OneToOne("in", "twice", 2)], "twice")
    recording = spikerig.run(net, spikes(net))
    for method in recording.events, recording.counts:
        with pytest.raises(InputError, match="'twice' emitted values other than 0 and 1"):
            method("twice")
        with pytest.raises(KeyError, match="'other' was not recorded"):
            method("other")


def test_an_engine_with_its_own_run_is_not_bypassed(always_packed):
    class Inverted(Engine):
        def run(self, *arguments):
            trace = super().run(*arguments)
            trace.activity["out"] ^= 1
            return trace

    net = chain()
    x = spikes(net)
    np.testing.assert_array_equal(spikerig.run(net, x, Inverted()).output, 1 - spikerig.run(net, x).output)


def test_memory_is_checked_for_the_packed_spikes_and_later_for_their_array(monkeypatch):
    monkeypatch.setattr("spikerig.support.arrays._SURE_TO_FIT", 0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=3e6))
    net = clocks(10_000, period=1000)
    x = np.zeros((1, 3000, 1), np.uint8)
    with pytest.raises(InputError, match="Recording this takes"):
        spikerig.run(net, x)
    with pytest.raises(InputError, match="Recording this takes"):
        spikerig.conform(net, x[:, :2000], "reference")

    recording = spikerig.run(net, x[:, :2000])
    with pytest.raises(InputError, match=r"events\(\) or counts\(\)"):
        recording["clocks"]
    assert len(recording.events().steps) == 20_000
