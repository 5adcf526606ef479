"""Every parser of ours, with valid inputs to start from. Given any bytes, each must succeed or raise InputError.

`python tests/parsers.py NAME -max_total_time=120` fuzzes one with atheris, as `make fuzz-parsers` does for all.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    import atheris

    instrumented = atheris.instrument_imports(include=["spikerig"], exclude=["spikerig.sim.engine"])
else:
    instrumented = contextlib.nullcontext()

with instrumented:
    import h5py
    import numpy as np

    from spikerig import LIF, STDP, Conv, Graded, Input, InputError, Network, OneToOne, Recording, quantize
    from spikerig.host.data.tables import read_table
    from spikerig.models.formats import lava_dl
    from spikerig.models.formats.graph_files import read_alist, read_uai
    from spikerig.models.ir import snn
    from spikerig.targets.mea.recordings import read_spikes
    from spikerig.targets.mea.rigfile import read_rig
    from spikerig.targets.serial import protocol


def networks(_):
    populations = {"in": Input((1, 2, 2), kind="values"), "a": LIF((2, 2, 2), voltage_decay=0.5), "b": Graded(8)}
    projections = [Conv("in", "a", np.full((2, 1, 1, 1), 0.3)), OneToOne("a", "b", delay=1)]
    projections.append(STDP("a", "a", [0.1], pre=[0], post=[1], limit=1))
    net = Network(populations, projections, "b", steps=2, classes=list("abcdefgh"))
    return [snn.to_bytes(net), snn.to_bytes(quantize(net))]


def recordings(path):
    activity = {"out": np.eye(3, dtype=np.uint8)[None]}
    Recording(activity, "out", {"out": np.ones((1, 3, 3))}, "engine", ("a", "b")).save(path)
    np.savez(plain := io.BytesIO(), **activity)
    return [path.read_bytes(), plain.getvalue()]


def eglen_file(_):
    with h5py.File(eglen := io.BytesIO(), "w") as file:
        file.update({"spikes": [1.25, 0.5, 2.5], "sCount": [1, 2], "names": [b"A1_11", b"B2_12"]})
    return [eglen.getvalue()]


def lava_dl_file(_):
    neuron = {"type": b"CUBA", "iDecay": 1024, "vDecay": 128, "vThMant": 80}
    layers = [
        {"type": [b"input"], "shape": [1, 2, 2]},
        {"type": [b"conv"], "shape": [2, 2, 2], "weight": np.full((2, 1, 1, 1), 64), "stride": 1, "delay": [0, 3]},
        {"type": [b"dense"], "shape": [2], "weight": np.eye(2, 8), "bias": [1, -2]},
    ]
    with h5py.File(net := io.BytesIO(), "w") as file:
        for i, layer in enumerate(layers):
            file.update({f"layer/{i}/{key}": value for key, value in layer.items()})
        file.update({f"layer/{i}/neuron/{key}": value for i in (1, 2) for key, value in neuron.items()})
    return [net.getvalue()]


def frames(_):
    return [b"".join(protocol.Frame(kind, 7, 1, b"\0payload").encode() for kind in protocol.Kind)]


# For each: what makes its valid inputs, and what reads a file.
PARSERS = {
    "snn": (networks, Network.read),
    "uai": (lambda _: [b"MARKOV\n3\n2 2 2\n2\n1 0\n3 0 1 2\n2 0.3 0.7\n8 1 2 3 4 0 1e-3 1 1\n"], read_uai),
    "alist": (lambda _: [b"3 2\n2 2\n1 2 1\n2 2\n1 0\n1 2\n2 0\n1 2\n2 3\n"], read_alist),
    "frames": (frames, lambda path: protocol.Parser().feed(path.read_bytes())),
    "rig": (lambda _: [(Path(__file__).parent.parent / "examples" / "rig.toml").read_bytes()], read_rig),
    "recording": (recordings, Recording.load),
    "axion": (lambda _: [b"Investigator,A,Time (s),Electrode\n,,0.5,B2_12\n,,1.25,A1_11\n"], read_spikes),
    "hdf5": (eglen_file, read_spikes),
    "lava_dl": (lava_dl_file, lava_dl.read),
    "table": (lambda _: [b'Title\na;b;kind\n1,5;2;x\n-3;1.000,5;"y"\n'], lambda path: read_table(path, "kind")),
}


def parse(name, path, data):
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        PARSERS[name][1](path)


if __name__ == "__main__":
    name, *flags = sys.argv[1:]
    with tempfile.TemporaryDirectory() as corpus, tempfile.TemporaryDirectory() as scratch:
        for i, seed in enumerate(PARSERS[name][0](Path(scratch, "input"))):
            Path(corpus, str(i)).write_bytes(seed)
        atheris.Setup(
            [sys.argv[0], corpus, "-timeout=10", *flags], lambda data: parse(name, Path(scratch, "input"), data)
        )
        atheris.Fuzz()
