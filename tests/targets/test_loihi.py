"""No chip is here. A stand-in for Intel's extension lets the chip's path run on Lava's Python models."""

import networks
import numpy as np
import pytest

import spikerig
from spikerig import LIF, Dense, Input, Network, UnsupportedError
from spikerig.targets.lava import Lava
from spikerig.targets.loihi import Loihi

ADAPTERS = """
import numpy as np
from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

class PyToNxAdapter(AbstractProcess):
    def __init__(self, shape, num_message_bits):
        super().__init__(bits=num_message_bits)
        self.inp, self.out = InPort(shape), OutPort(shape)

NxToPyAdapter = PyToN3ConvAdapter = PyToNxAdapter

@implements(proc=PyToNxAdapter, protocol=LoihiProtocol)
@requires(CPU)
class Model(PyLoihiProcessModel):
    inp = LavaPyType(PyInPort.VEC_DENSE, np.int32)
    out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)

    def run_spk(self):
        x = self.inp.recv()
        self.out.send(x if self.proc_params["bits"] else (x != 0).astype(np.int32))
"""


@pytest.fixture(scope="module")
def loihi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    files = {
        "utils/loihi2_profiler.py": "",
        "proc/embedded_io/spike.py": ADAPTERS,
        "magma/core/model/c/model.py": "class CLoihiProcessModel: pass",
        "magma/core/model/nc/model.py": "class AbstractNcProcessModel: pass",
    }
    for name, text in files.items():
        (folder / "lava" / name).parent.mkdir(parents=True)
        (folder / "lava" / name).write_text(text)
    (folder / "python").write_text(f'#!/bin/sh\nshift\nPYTHONPATH="{folder}" exec "{Lava().python()}" "$@"\n')
    (folder / "python").chmod(0o755)
    return Loihi(folder / "python")


def test_without_the_extension_it_says_what_is_missing(cli, tmp_path):
    spikerig.quantize(networks.chain()).save(tmp_path / "n.snn")
    np.save(tmp_path / "x.npy", networks.spikes(networks.chain()))
    for options in [], ["--lava-python", Lava().python()]:
        answer = cli("deploy", tmp_path / "n.snn", "--input", tmp_path / "x.npy", "--target", "loihi", *options)
        assert (answer.code, "lava-loihi" in answer.stderr) == (3, True)


def test_a_sew_net_runs_through_the_adapters(loihi):
    net = spikerig.quantize(networks.sew(shape=(2, 5, 4)).float_network(), bits=5, input_bits=6)
    assert spikerig.conform(net, networks.images((2, 5, 4), 2), loihi).conforms


def test_a_closed_loop_with_a_constant_current(loihi):
    net = spikerig.quantize(networks.chain(current_decay=0.5, current_bias=0.1))
    (x,) = networks.spikes(net, 1)
    with spikerig.connect(net, loihi) as chip, spikerig.connect(net) as engine:
        answers = np.array([(chip.step(frame), engine.step(frame)) for frame in x])
    assert answers.any()
    assert np.array_equal(answers[:, 0], answers[:, 1])


def test_what_the_chip_cannot_hold_is_refused(loihi):
    wide = Network(
        {"in": Input(200), "out": LIF(1, threshold=64)}, [Dense("in", "out", np.full((1, 200), 127), exponent=7)], "out"
    )
    with pytest.raises(UnsupportedError, match="quantise"):
        spikerig.run(wide, np.ones((1, 2, 200)), loihi)
    wide = Network(wide.populations, wide.projections, "out", integer=True)
    with pytest.raises(UnsupportedError, match=r"on this input.*overflows"):
        spikerig.run(wide, np.ones((1, 2, 200)), loihi)
    with pytest.raises(UnsupportedError, match=r"on some inputs.*overflows"):
        spikerig.connect(wide, loihi)
    huge = Network({"in": Input(1), "out": LIF(2**21, threshold=64)}, [], "out", integer=True)
    with pytest.raises(UnsupportedError, match="chips"):
        spikerig.run(huge, np.ones((1, 1, 1)), loihi)
