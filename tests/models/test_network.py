import dataclasses
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
from networks import chain, random_network

import spikerig
from spikerig import LIF, Conv, Dense, Graded, Input, InputError, Network, OneToOne, Sparse
from spikerig.models.ir import snn


def pair(projection=None, out=None, **options):
    return Network({"in": Input(2), "out": out or LIF(2)}, [projection or OneToOne("in", "out")], "out", **options)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Dense("in", "out", [[np.nan, 0]]), "in -> out holds NaN"),
        (lambda: pair(Dense("in", "out", np.ones((3, 2)))), "cannot join shape"),
        (lambda: pair(OneToOne("nowhere", "out")), "no population 'nowhere'"),
        (lambda: pair(OneToOne("out", "in")), "ends at an input"),
        (lambda: pair(OneToOne("out", "out")), "cycle out -> out has no delay"),
        (lambda: OneToOne("in", "out", delay=-1), "delay of in -> out"),
        (lambda: Sparse("in", "out", [1, 2], pre=[0, 0], post=[1, 1]), "twice"),
        (lambda: pair(Sparse("in", "out", [1], pre=[2], post=[1])), "cannot join"),
        (lambda: LIF(2, voltage_decay=1.5), "voltage_decay"),
        (lambda: LIF(2, threshold=[1, 2, 3]), "does not broadcast"),
        (lambda: LIF((10**6, 10**6)), "at most"),
        (lambda: Input(2, high=5), "kind='values'"),
        (lambda: pair(classes=["only one"]), "1 classes cannot name 2"),
        (lambda: pair(OneToOne("in", "out", 0.5), integer=True), "whole 16-bit"),
        (lambda: pair(out=LIF(2, voltage_decay=0.3), integer=True), "multiple of 1/4096"),
        (lambda: pair(out=LIF(2, inclusive=True), integer=True), "fire on '>'"),
        (lambda: pair(OneToOne("in", "out", 128, exponent=16), integer=True), "current of 'out' can reach"),
        (
            lambda: pair(OneToOne("in", "out", 9000), LIF(2, current_decay=4095 / 4096), integer=True),
            "current of",
        ),
        (lambda: pair(OneToOne("out", "out", delay=1), Graded(2), integer=True), "no proven bound"),
    ],
)
def test_an_invalid_network_is_refused_with_its_cause(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_a_misspelt_parameter_is_an_error():
    with pytest.raises(TypeError, match="bias"):
        LIF(2, bias=1)


def test_a_network_cannot_be_changed_even_through_the_array_it_was_made_of():
    weights = np.full((2, 2), 0.5)
    net = pair(Dense("in", "out", weights))
    weights[0, 0] = 9
    assert net.projections[0].weight[0, 0] == 0.5
    with pytest.raises(ValueError, match="read-only"):
        net.projections[0].weight[0, 0] = 9
    with pytest.raises(dataclasses.FrozenInstanceError):
        net.output = "in"


def test_a_convolution_as_a_matrix_is_torchs():
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(6, 2, 2, 3)), rng.normal(size=(4, 7, 9))
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    conv = Conv("a", "b", weight, **geometry)
    expected = torch.conv2d(torch.tensor(x), torch.tensor(weight), **geometry).numpy()
    matrix = conv.matrix(x.shape, expected.shape)
    assert conv.output_shape(x.shape) == expected.shape
    assert matrix.nnz == conv.n_synapses(x.shape, expected.shape)
    np.testing.assert_allclose(matrix @ x.ravel(), expected.ravel())


@pytest.mark.parametrize("seed", range(8))
def test_a_file_gives_the_network_back(seed, tmp_path):
    net = dataclasses.replace(random_network(seed), steps=7)
    net.save(tmp_path / "new" / "net.snn")
    loaded = spikerig.load(tmp_path / "new" / "net.snn")
    x = np.random.default_rng(0).integers(0, 2, (2, *net["in"].shape))
    assert loaded == net == pickle.loads(pickle.dumps(net))
    np.testing.assert_array_equal(spikerig.run(loaded, x).output, spikerig.run(net, x).output)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["net.snn"]


def test_equal_networks_give_equal_bytes_however_they_were_written():
    net = chain(threshold=2)
    populations = {name: net[name] for name in reversed(net.populations)} | {"out": LIF(4, threshold=[2.0] * 4)}
    assert snn.to_bytes(Network(populations, net.projections[::-1], "out")) == snn.to_bytes(net)
    assert chain(threshold=3) != net


def rewritten(data, header=None, poison=False):
    tensors = {key: x.copy() for key, x in safetensors.numpy.load(data).items()}
    old = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["spikerig"])
    if poison:
        tensors["projections/0/weight"][0, 0] = np.nan
    return safetensors.numpy.save(tensors, {"spikerig": json.dumps(old | (header or {}))})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-9], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: pickle.dumps({"a": 1}), "not a .snn file"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "holds no network"),
        (lambda data: rewritten(data, {"version": 3}), "version 3.*upgrade"),
        (lambda data: rewritten(data, {"populations": 3}), "damaged header"),
        (lambda data: rewritten(data, poison=True), "NaN"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(damage, cause, tmp_path):
    (tmp_path / "bad.snn").write_bytes(damage(snn.to_bytes(chain())))
    with pytest.raises(InputError, match=f"bad.snn.*{cause}"):
        spikerig.load(tmp_path / "bad.snn")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    chain().save(tmp_path / "net.snn")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        chain(seed=1).save(tmp_path / "net.snn")
    assert spikerig.load(tmp_path / "net.snn") == chain()
    assert len(list(tmp_path.iterdir())) == 1
