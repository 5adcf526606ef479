"""A stand-in for Intel's extension to Lava. It runs in Lava's environment, where `test_loihi.py` installs it.

Its chip computes with Lava's fixed-point Python models, and holds a program to what Intel's public code shows:

- The chip's models have no tag, so a run configuration with a tag passes them over (lava, `run_configs.py`).
- Graded output arrives as 24 bits without a sign (lava, `networks/gradedvecnetwork.py`).
- A reset interval is a power of two (lava-dl, `netx/mnist/run.ipynb`).
- A process has one threshold and one of each decay (lava, `proc/lif/process.py`).
- A delay is at most 62 (lava-dl, `netx/utils.py`).
- The host reaches synapses only, through an adapter as wide as they are. An image's adapter feeds a Conv, and has
  16 bits (lava-dl, `netx/pilotnet_snn/utils.py`).
"""

import numpy as np
from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.nc.model import AbstractNcProcessModel
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU, Loihi2NeuroCore
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from lava.magma.runtime.runtime import Runtime
from lava.proc.conv.process import Conv


class Adapter(AbstractProcess):
    """Carries messages between the host and the chip. A width of 0 bits means spikes."""

    def __init__(self, shape, num_message_bits=0):
        super().__init__(bits=num_message_bits)
        self.inp = InPort(shape)
        self.out = OutPort(shape)


class PyToNxAdapter(Adapter):
    pass


class PyToN3ConvAdapter(Adapter):
    pass


class NxToPyAdapter(Adapter):
    pass


@requires(CPU)
class AdapterModel(PyLoihiProcessModel):
    inp = LavaPyType(PyInPort.VEC_DENSE, np.int32)
    out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)

    def run_spk(self):
        values = self.inp.recv().astype(np.int32)
        bits = self.proc_params["bits"]
        self.out.send(self.carry(values, bits) if bits else (values != 0).astype(np.int32))

    def carry(self, values, bits):
        """Keep the low `bits` of each value, with their sign."""
        spare = 32 - bits
        return (values << spare) >> spare


@implements(proc=PyToNxAdapter, protocol=LoihiProtocol)
class ToChipModel(AdapterModel):
    pass


@implements(proc=PyToN3ConvAdapter, protocol=LoihiProtocol)
class ToConvModel(AdapterModel):
    pass


@implements(proc=NxToPyAdapter, protocol=LoihiProtocol)
class ToHostModel(AdapterModel):
    def carry(self, values, bits):
        """Keep 24 bits, and lose the sign."""
        return values & (2**24 - 1)


def add_chip_models(module, *python_models):
    """Define, among the globals of `module`, a model for a neuron core that computes as each Python model does."""
    for model in python_models:
        name = f"Nc{model.__name__}"
        fields = {"__module__": module["__name__"], "tags": [], "required_resources": [CPU, Loihi2NeuroCore]}
        module[name] = type(name, (model, AbstractNcProcessModel), fields)


def is_on_chip(process):
    return issubclass(process.model_class, AbstractNcProcessModel)


def check_process(process):
    """Refuse arguments that the simulator takes and the chip does not."""
    interval = process.proc_params.get("reset_interval", 1)
    assert int(interval).bit_count() == 1, f"a reset interval of {interval} is not a power of two"
    for name in ("du", "dv", "vth", "delta_i", "delta_v"):
        assert not hasattr(process, name) or np.size(getattr(process, name).init) == 1, f"{name} is an array"
    if hasattr(process, "delays"):
        longest_delay = process.a_buff.shape[1] - 1
        assert longest_delay <= 62, "a delay is longer than 62"


def check_wire(sender, receiver):
    """Refuse a wire between the host and the chip that lacks the right adapter."""
    if isinstance(sender, PyToNxAdapter | PyToN3ConvAdapter):
        bits = sender.proc_params["bits"]
        assert is_on_chip(receiver), f"{type(receiver).__name__} is not on the chip"
        assert hasattr(receiver, "num_message_bits"), "an adapter must feed synapses"
        assert receiver.num_message_bits.init == bits, "an adapter and its synapses differ in width"
        assert isinstance(sender, PyToN3ConvAdapter) == isinstance(receiver, Conv), "this is the wrong adapter"
        assert bits in (0, 16) or not isinstance(receiver, Conv), "an image has 16 bits"
    elif not isinstance(receiver, NxToPyAdapter):
        assert is_on_chip(sender) == is_on_chip(receiver), "the host and the chip are joined without an adapter"


def initialize(runtime, *args, lavas_initialize=Runtime.initialize, **kwargs):
    """Check a compiled program as it is loaded."""
    for process in runtime._executable.process_list:
        check_process(process)
        for port in process.out_ports.members:
            for destination in port.get_dst_ports():
                check_wire(process, destination.process)
    lavas_initialize(runtime, *args, **kwargs)


if __name__ == "lava.proc.embedded_io.spike":  # Lava runs this file again, under another name, to look for models
    Runtime.initialize = initialize
