"""lava-dl's `.net` files: small ones that the tests write, and two of Intel's with their recorded spikes."""

from pathlib import Path

import h5py
import numpy as np
import pytest

import spikerig
from spikerig import InputError, Notice, UnsupportedError
from spikerig.models.formats import lava_dl_file

PUBLISHED = Path(__file__).parents[3] / "shared" / "data" / "published" / "lava_dl"
CUBA = {"type": b"CUBA", "iDecay": 1024, "vDecay": 512, "vThMant": 80, "refDelay": 1, "gradedSpike": False}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write layers to a file and load it. That happens in this process, which saves starting one for each file."""
    monkeypatch.setattr(lava_dl_file, "read_apart", lambda read, path: read(path))

    def write_and_load(*layers, **options):
        with h5py.File(tmp_path / "network.net", "w") as file:
            for i, fields in enumerate(layers):
                file.update({f"layer/{i}/{key}": value for key, value in fields.items()})
        return spikerig.load(tmp_path / "network.net", **options)

    return write_and_load


def layer(kind, shape, neuron=CUBA, **fields):
    return {"type": [kind.encode()], "shape": shape, **fields} | {f"neuron/{key}": neuron[key] for key in neuron}


def weights(*shape):
    return 2.0 * np.random.default_rng(sum(shape)).integers(-20, 50, shape)


def spikes(*shape):
    return (np.random.default_rng(0).random((25, *shape)) < 0.4).astype(float)


def cuba(drive, bias=0, recurrent=None):
    """The spikes of `CUBA` neurons for a drive of (steps, *shape), by the equations in Lava's units."""
    current = voltage = fired = np.zeros(drive.shape[1:])
    train = []
    for received in drive:
        feedback = 0 if recurrent is None else recurrent @ fired
        current = np.trunc(current * (4096 - 1024) / 4096) + 64 * (received + feedback)
        voltage = np.trunc(voltage * (4096 - 512) / 4096) + current + 64 * bias
        fired = voltage > 64 * 80
        voltage = np.where(fired, 0, voltage)
        train.append(fired)
    return np.array(train, float)


def delayed(train, delays):
    """Delay each channel of (steps, channels, ...), as SLAYER does to what a layer sends."""
    result = np.zeros_like(train)
    for channel, delay in enumerate(delays):
        result[delay:, channel] = train[: len(train) - delay, channel]
    return result


def assert_gives(net, x, expected):
    assert net.integer
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(spikerig.run(net, x[None], "reference").output[0], expected)


@pytest.mark.parametrize("bias", [np.zeros(3), np.array([30, -4, 11])])
def test_a_dense_layer_delays_what_it_sends(bias, load):
    x = spikes(3)
    net = load(layer("dense", [3], weight=weights(3, 3), bias=bias, delay=[0.0, 5.0, 2.0]))
    assert_gives(net, x, delayed(cuba(x @ weights(3, 3).T, bias), [0, 5, 2]))


def test_a_recurrent_layer_and_a_layer_with_no_neurons(load):
    x = spikes(4)
    recurrent = layer("dense_rec", [3], weight=weights(3, 4), weight_rec=weights(3, 3) - 40)
    net = load(recurrent, layer("dense", [2], neuron={}, weight=weights(2, 3)))
    hidden = cuba(x @ weights(3, 4).T, recurrent=weights(3, 3) - 40)
    assert_gives(net, x, 64 * np.cumsum(hidden @ weights(2, 3).T, axis=0))
    assert net.readout == "last"


def test_input_keeps_its_fractions_if_its_range_has_one(load):
    x = np.random.default_rng(0).integers(0, 64, (25, 4)) / 64
    first = layer("dense_rec", [3], weight=weights(3, 4), weight_rec=weights(3, 3) - 40, bias=[3, -4, 11])
    expected = cuba(x @ weights(3, 4).T, np.array([3, -4, 11]), recurrent=weights(3, 3) - 40)
    with pytest.warns(Notice, match="rounded to multiples of 0.015625"):
        assert_gives(load(first, input_range=(0, 1.01)), x, expected)
    with pytest.warns(Notice, match="rounded to whole numbers"):
        coarse = load(first, input_range=(0, 1))
    assert (spikerig.run(coarse, x[None], "reference").output[0] != expected).any()


def test_a_convolution_a_pool_a_flatten_and_an_average(load):
    x = spikes(1, 5, 6)
    kernel = weights(2, 1, 1, 2)
    net = load(
        layer("input", [1, 5, 6], neuron={}),
        layer("conv", [2, 5, 3], weight=kernel, stride=[1, 2], padding=[0, 0], bias=[5, -3], delay=[1, 3]),
        layer("pool", [2, 3, 2], weight=np.full((1, 1, 2, 2), 20), stride=[2, 2], padding=[0, 0]),
        layer("flatten", [12, 1, 1], neuron={}),
        layer("dense", [4, 1, 1], weight=weights(4, 12) - 20),
        layer("average", [2], neuron={}),
    )
    sums = np.einsum("tyxk,ck->tcyx", x.reshape(25, 5, 3, 2), kernel[:, 0, 0])
    first = delayed(cuba(sums, np.reshape([5, -3], (2, 1, 1))), [1, 3])
    padded = np.pad(first, [(0, 0), (0, 0), (0, 1), (0, 1)])
    pooled = cuba(20 * padded.reshape(25, 2, 3, 2, 2, 2).sum(axis=(3, 5)))
    last = cuba(pooled.reshape(25, 12) @ (weights(4, 12) - 20).T)
    assert_gives(net, x, last.reshape(25, 2, 2).sum(axis=2))


@pytest.mark.parametrize("weight", [40, -40])
def test_an_input_layer_scales_its_values(weight, load):
    x = np.tile([0.0, 0.25, 2.0], (25, 1))
    net = load(layer("input", [3], weight=[weight], bias=[16.0]), input_range=(0, 2))
    assert_gives(net, x, cuba(weight * x + 16))


def test_what_is_assumed_is_said(load):
    with pytest.warns(Notice, match=r"taken to have the shape \(1, 8, 8\)"):
        load(layer("conv", [2, 4, 4], weight=weights(2, 1, 3, 3), stride=[2, 2], padding=[1, 1]))
    with pytest.warns(Notice, match="fractions"):
        load(layer("dense", [1], weight=[[0.5, 3.7]]))


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (layer("dense", [2], CUBA | {"type": b"SDNN"}), "neurons are of the type 'SDNN'"),
        (layer("dense_comp", [2]), "of the type 'dense_comp'"),
        (layer("concat", [2]), "of the type 'concat'"),
        (layer("dense", [2], CUBA | {"gradedSpike": True}), "graded spikes"),
        (layer("dense", [2], CUBA | {"refDelay": 3}), "refractory period"),
        (layer("dense", [2], CUBA | {"weight_exp": [1, 0]}), "weight exponent"),
        (layer("pool", [1, 1, 1], weight=np.ones((1, 1, 3, 3)), stride=[2, 2]), "stride"),
    ],
)
def test_what_has_no_exact_form_is_refused_by_name(refused, cause, load):
    with pytest.raises(UnsupportedError, match=f"layer 1: .*{cause}"):
        load(layer("dense", [2], weight=np.eye(2)), refused)


@pytest.mark.parametrize("value", [None, b"x", -1, 0, 2.0**70, np.nan, np.zeros(0), [1, 2], np.ones((2,) * 6)])
@pytest.mark.filterwarnings("ignore::spikerig.Notice")
def test_any_value_in_any_field_is_read_or_refused(value, load):
    layers = [
        layer("conv", [2, 2, 2], weight=weights(2, 1, 1, 1), stride=1, padding=0, groups=1, delay=[0, 1]),
        layer("pool", [2, 1, 1], weight=np.ones((1, 1, 2, 2)), stride=2),
        layer("dense", [2], weight=np.eye(2), delay=[1, 2]),
    ]
    load(*layers)
    n_refused = 0
    for i, fields in enumerate(layers):
        for key in fields:
            changed = {name: old for name, old in fields.items() if name != key}
            changed |= {} if value is None else {key: value}
            try:
                load(*layers[:i], changed, *layers[i + 1 :])
            except InputError:
                n_refused += 1
    assert n_refused > 10


def test_a_file_that_is_damaged_too_large_or_linked_is_refused(tmp_path):
    path = tmp_path / "network.net"
    with h5py.File(path, "w") as file:
        file.create_dataset("layer/0/weight", (2**20, 2**20), "f4", chunks=True)
    with pytest.raises(InputError, match="limit of 2 GB"):
        spikerig.load(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="truncated, or is not a lava-dl network"):
        spikerig.load(path)
    with h5py.File(path, "w") as file:
        file["layer"] = h5py.ExternalLink("other.net", "/layer")
    with pytest.raises(InputError, match="links elsewhere"):
        spikerig.load(path)


def published(name):
    if not PUBLISHED.is_dir():
        pytest.skip("lava-dl's networks are not here")
    return spikerig.load(PUBLISHED / f"{name}.net", input_range=(-1, 1)), np.load(PUBLISHED / f"{name}_truth.npz")


@pytest.mark.parametrize("target", ["engine", "lava"])
def test_intels_tiny_network_gives_its_recorded_spikes(target):
    net, truth = published("tiny")
    image = (truth["input_bias"].T - 34) / 36  # the record holds it after the input layer's weight and bias
    recording = spikerig.run(net, np.broadcast_to(image, (1, 15, 3, 16, 16)), target, record="all")
    for name, key in zip(net.neurons, ["input", "layer1", "output"], strict=True):
        recorded = np.moveaxis(truth[key], -1, 1)
        np.testing.assert_array_equal(recording[name], recorded[:, 1:])  # Intel's own test drops that step too


@pytest.mark.parametrize("target", ["engine", "lava"])
def test_intels_pilotnet_gives_its_recorded_spikes(target):
    net, truth = published("pilotnet_lif")
    image = (truth["image"].T - 36) / 40
    recording = spikerig.run(net, image[None], target, record="all")
    keys = ["input", *(f"conv-{i}" for i in range(5)), "fc-0", "fc-1", "fc-2"]
    for start, (name, key) in enumerate(zip(net.spiking, keys, strict=True)):  # each layer starts a step later
        np.testing.assert_array_equal(recording[name][0], truth[key].T[start : start + 16])
    with h5py.File(PUBLISHED / "pilotnet_lif.net") as file:
        steering = 64 * np.cumsum(file["layer/10/weight"][()] @ truth["fc-2"][:, 8:24])
    np.testing.assert_array_equal(recording.output.ravel(), steering)
