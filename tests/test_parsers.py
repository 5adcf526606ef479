import json

import numpy as np
import pytest
import safetensors.numpy
from parsers import PARSERS, networks

from spikerig import InputError
from spikerig.models.ir.network import Network


def damaged(data, rng):
    data, at = bytearray(data), rng.integers(len(data))
    changes = [rng.bytes(1), b"", b"9" * 20, b"-", b"\n", data[at : at + 8] * 2]
    data[at : at + rng.choice([1, 1, 1, 4, len(data)])] = changes[rng.integers(len(changes))]
    return bytes(data)


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_read_or_refused(name, tmp_path):
    (make, read), path, rng, refused = PARSERS[name], tmp_path / "input", np.random.default_rng(0), 0
    n_tries = 8 if name in ("hdf5", "lava_dl") else 150  # each of those takes a process
    for valid in make(path):
        path.write_bytes(valid)
        read(path)
        for _ in range(n_tries):
            path.write_bytes(damaged(valid, rng))
            try:
                result = read(path)
                refused += name == "frames" and None in result
            except InputError:
                refused += 1
    assert refused > n_tries // 15


def test_a_file_on_which_hdf5_loops_is_refused(tmp_path):
    (make, read), path = PARSERS["hdf5"], tmp_path / "input"
    data = bytearray(make(path)[0])
    at = data.index(b"GCOL") + 16
    data[at : at + 16] = bytes(16)  # an object of the heap that has no size
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        read(path)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


@pytest.mark.parametrize("value", [None, -1, 2**70, 1e308, "x", [], [1, 2], {}, True])
def test_any_value_anywhere_in_a_networks_header_is_read_or_refused(value):
    data, refused = networks(None)[1], 0
    header = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["spikerig"])
    for node, key in list(places(header)):
        node[key], before = value, node[key]
        try:
            Network.from_bytes(safetensors.numpy.save(safetensors.numpy.load(data), {"spikerig": json.dumps(header)}))
        except InputError:
            refused += 1
        node[key] = before
    assert refused > 10
