"""A spiking network as one Lava Process, built of stock processes from `plan.json` and `plan.npz`.

It needs lava-nc 0.10 on NumPy 1. On Python 3.11 or 3.12, import it before anything else from Lava.

The plan lists the processes, each with the "kind" of stock process and its "args", and the wires between them.
The network runs as a pipeline: every connection takes a step, so each layer starts later than the layer that feeds it.
Each sample must find a layer at rest when it arrives there. A plan ensures that in one of two ways:

- Streaming. The plan's "steps" is the length of one sample, and its "period" is that length rounded up to a power of
  two. A new sample enters every "period" steps, and each layer resets itself just as the sample arrives. With "steps"
  of 3 and a "period" of 4, samples enter at Lava's steps 0 to 2, 4 to 6 and so on. Steps 3 and 7 are idle.
- One sample at a time. "steps" and "period" are both None, and the caller calls `rest()` between samples. Nothing
  resets a layer as the sample arrives, so a bias would charge the layer while it waits. Such a variable is therefore
  *late*: it stays zero until the layer needs it. Lava sets variables only between runs, so `spans()` splits the run.
  A voltage that does not start at zero is late too.

A layer whose neurons differ in threshold or decay is several processes, called its *groups*.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy.sparse import csr_matrix

if int(np.__version__.split(".")[0]) >= 2:
    raise ImportError(f"Lava gives wrong spikes on NumPy 2, and this is {np.__version__}: install 'numpy<2'.")


def _hashable_encoders(cls: Any = None, /, _dataclass: Any = dataclasses.dataclass, **options: Any) -> Any:
    """Stand in for `dataclass`, and make Lava's `*Encoder` classes hashable.

    Lava uses them as the defaults of dataclass fields, and from Python 3.11 on such a default must be hashable.
    """
    if cls is not None and cls.__name__.endswith("Encoder"):
        options["unsafe_hash"] = True
    return _dataclass(cls, **options)


with mock.patch("dataclasses.dataclass", _hashable_encoders):
    import lava.magma.compiler.var_model  # noqa: F401

from lava.magma.core.decorator import implements, requires
from lava.magma.core.learning.learning_rule import Loihi2FLearningRule
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.model.sub.model import AbstractSubProcessModel
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU
from lava.magma.core.run_configs import Loihi2HwCfg, Loihi2SimCfg
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from lava.proc.atrlif.process import ATRLIF
from lava.proc.conv.process import Conv
from lava.proc.dense.models import PyLearningDenseModelBitApproximate
from lava.proc.dense.process import DelayDense, Dense, LearningDense
from lava.proc.graded.process import GradedReluVec, GradedVec
from lava.proc.io.source import PySendModelFixed, RingBuffer
from lava.proc.lif.process import LIF, LIFRefractory, LIFReset
from lava.proc.sparse.process import DelaySparse, Sparse
from lava.utils.weightutils import SignMode

VERSION = 3
_NEURONS = (LIF, LIFReset, LIFRefractory, ATRLIF, GradedVec, GradedReluVec)
_SYNAPSES = (Conv, Dense, DelayDense, Sparse, DelaySparse)
_PROCESS_CLASSES = {kind.__name__: kind for kind in (*_NEURONS, *_SYNAPSES, RingBuffer)}
# The variables in which the stock processes remember anything from one step to the next.
_STATE_VARIABLES = ("u", "i", "v", "a_buff", "a_buf", "refractory_period_end", "x1", "y1")
_GRADED_BITS = 24  # the width of a message that carries a value; a spike has a width of 0


class _LateVariable(NamedTuple):
    """A Lava variable that is zero at rest, and is set to `value` just before `step`, counted from rest."""

    step: int
    variable: Any
    value: Any


class RestartingModel(PyLearningDenseModelBitApproximate):
    """Lava's model of learning, whose random numbers start afresh when a variable is set, as between samples."""

    def on_var_update(self) -> None:
        self._init_randoms()


class Route(AbstractProcess):
    """Moves spikes, on the host and within one step, between a layer's order and that of one of its groups.

    It takes the flat indices `take` of its input, and puts them at the flat indices `put` of its output.
    """

    def __init__(self, in_shape: Any, out_shape: Any, take: Any = slice(None), put: Any = slice(None)) -> None:
        super().__init__(take=take, put=put)
        self.s_in = InPort(in_shape)
        self.s_out = OutPort(out_shape)


@implements(proc=Route, protocol=LoihiProtocol)
@requires(CPU)
class RouteModel(PyLoihiProcessModel):
    s_in = LavaPyType(PyInPort.VEC_DENSE, np.int32)
    s_out = LavaPyType(PyOutPort.VEC_DENSE, np.int32)

    def run_spk(self) -> None:
        spikes = np.zeros(self.s_out.shape, np.int32)
        spikes.flat[self.proc_params["put"]] = self.s_in.recv().flat[self.proc_params["take"]]
        self.s_out.send(spikes)


class SpikingNetwork(AbstractProcess):
    """The network. `s_in` and `s_out` are its first ports; `inputs` and `outputs` hold all of them, by name.

    A port's axes are the population's, reversed: an image (C, H, W) is (W, H, C) here, as Lava's Conv has it.
    What enters at step t shows in `s_out` at step t + `latency`.
    A network whose output is a voltage has no `s_out`: call `voltage()` after each step instead.

    Args:
        folder: Where `plan.json` and `plan.npz` are.
        on_chip: Whether to build for a Loihi 2, with Intel's adapters between the host and the chip.
    """

    def __init__(self, folder: str | Path = Path(__file__).parent, on_chip: bool = False) -> None:
        super().__init__()
        self.folder = Path(folder)
        self.on_chip = on_chip
        self.plan = json.loads((self.folder / "plan.json").read_text(encoding="utf-8"))
        if self.plan["version"] != VERSION:
            raise ValueError(f"The plan has version {self.plan['version']}, but this file builds {VERSION}.")
        if on_chip and not self.plan["integer"]:
            raise ValueError("The chip computes in integers: quantise the network, and export it again.")
        self.inputs = {port["name"]: InPort(tuple(port["shape"])) for port in self.plan["inputs"]}
        senders = [port for port in self.plan["outputs"] if not port["emits_voltage"]]
        self.outputs = {port["name"]: OutPort(tuple(port["shape"])) for port in senders}
        self._add_ports("s_in", self.inputs)
        self._add_ports("s_out", self.outputs)
        self.latency: int = self.plan["outputs"][0]["start"]
        self.select_tag = "fixed_pt" if self.plan["integer"] else "floating_pt"
        self.models = {LearningDense: RestartingModel}  # for the simulator's `exception_proc_model_map`
        self.parts: dict[str, Any] = {}  # the stock processes, once Lava has compiled this one
        self.adapters: list[Any] = []  # Intel's adapters, and the routes to the output ports
        self._groups: dict[str, list[tuple[Any, Any]]] = {}  # each output's processes, with their neurons' indices
        self._late: list[_LateVariable] = []
        self._now = 0  # the steps since the network was at rest
        self._has_run = False

    def start(self, models: dict[Any, Any] | None = None, compile_config: dict[str, Any] | None = None) -> None:
        """Compile the network and whatever is connected to it, and create their runtime.

        `models` gives the model to use for any of your own kinds of process. `compile_config` goes to Lava.
        """
        models = {Route: RouteModel} | (models or {})
        if self.on_chip:
            # No `select_tag` here: with one, Lava would choose the simulator's models instead of the chip's.
            config = Loihi2HwCfg(exception_proc_model_map={RingBuffer: PySendModelFixed} | models)
        else:
            config = Loihi2SimCfg(select_tag=self.select_tag, exception_proc_model_map=self.models | models)
        executable = self.compile(config, compile_config)
        if self.on_chip:
            for name, part in self.parts.items():
                if not isinstance(part, RingBuffer):
                    _check_on_chip(name, part)
        self.create_runtime(executable=executable)

    def encode(self, x: Any, name: str | None = None) -> Any:
        """Turn (..., *shape) values into what the port `name` takes, with the leading axes last, as in RingBuffer."""
        has_steps = np.ndim(x) > len(self._input(name)["shape"])
        has_idle_steps = self.plan["steps"] != self.plan["period"]
        if has_idle_steps and has_steps and len(x) > self.plan["steps"]:
            raise ValueError(
                f"A sample of {self.plan['steps']} steps starts every {self.plan['period']} steps: "
                "use encode_samples and decode_samples, as README.md shows."
            )
        return self._encode(x, name)

    def encode_samples(self, x: Any, name: str | None = None) -> Any:
        """Encode samples that are joined end to end as (total steps, *shape), and put the idle steps between them."""
        times = self._times(len(x))
        encoded = self._encode(x, name)
        spread = np.zeros((*encoded.shape[:-1], times[-1] + 1), encoded.dtype)
        spread[..., times] = encoded
        return spread

    def decode_samples(self, recorded: Any, n_steps: int) -> Any:
        """Drop the latency and the idle steps from a record of the output, and return (n_steps, *shape).

        `recorded` has the steps last, as a RingBuffer does. `n_steps` is the total over all samples: the length of the
        array that `encode_samples` was given.
        """
        return self.signed(recorded).T[self._times(n_steps) + self.latency]

    def voltage(self, name: str | None = None) -> Any:
        """Read the voltages of the output `name`, or of the first one, in Lava's axes. Call it between two runs."""
        port = next(port for port in self.plan["outputs"] if name in (None, port["name"]))
        voltages = np.zeros(port["shape"])
        for process, neurons in self._groups[port["name"]]:
            voltages.flat[slice(None) if neurons is None else neurons] = process.v.get().ravel()
        return voltages

    def signed(self, output: Any) -> Any:
        """Restore the sign of what an output port sent. The chip's adapter delivers 24 bits without one."""
        if not self.on_chip:
            return output
        spare_bits = 32 - _GRADED_BITS
        sign_extended = (output.astype(np.int32) << spare_bits) >> spare_bits
        return sign_extended.astype(output.dtype)

    def spans(self, n_steps: int) -> Iterator[int]:
        """Split `n_steps` into shorter runs, yield the length of each, and set the late variables between them.

        Only a plan without a "period" needs this. Run each span before asking for the next:

            for span in net.spans(n_steps):
                net.run(RunSteps(span))

        From rest, with one variable that is late until step 2, `spans(10)` yields 2, sets the variable, and yields 8.
        """
        end = self._now + n_steps
        pauses = sorted({late.step for late in self._late if self._now < late.step < end})
        for stop in [*pauses, end]:
            # Before the very first run, each variable of step 0 still has the value that it was built with.
            for late in self._late:
                if late.step == self._now and self._has_run:
                    late.variable.set(late.value)
            yield stop - self._now
            self._now = stop
            self._has_run = True

    def rest(self) -> None:
        """Bring a network without a `period` back to rest, between two runs."""
        if self._now == 0:
            return
        variables = []
        for part in self.parts.values():
            variables += [getattr(part, name) for name in _STATE_VARIABLES if hasattr(part, name)]
        variables += [late.variable for late in self._late]
        for variable in variables:
            variable.set(np.zeros(variable.shape))
        self._now = 0

    def build(self) -> None:
        """Make the stock processes and wire them up. Lava calls this, through the model, when it compiles."""
        entries = {entry["name"]: entry for entry in self.plan["processes"]}
        with np.load(self.folder / "plan.npz") as arrays:
            for name, entry in entries.items():
                self.parts[name] = self._make(entry, arrays)
            for port in self.plan["outputs"]:
                groups = [(self.parts[group["name"]], _load(group["neurons"], arrays)) for group in port["groups"]]
                self._groups[port["name"]] = groups
        for source, target in self.plan["wires"]:
            self._wire(source, target, entries)
        for learner in self.plan["learners"]:  # a learning rule needs the spikes of the synapses' target too
            _connect(self.parts[learner["target"]].s_out, self.parts[learner["name"]].s_in_bap)
        for entry in self.plan["outputs"]:
            if not entry["emits_voltage"]:
                self._wire_output(entry)

    def _add_ports(self, prefix: str, ports: dict[str, Any]) -> None:
        """Lava finds a process's ports among its attributes, so name them `s_in`, `s_in1`, `s_in2` and so on."""
        for index, port in enumerate(ports.values()):
            attribute = prefix if index == 0 else f"{prefix}{index}"
            setattr(self, attribute, port)

    def _make(self, entry: dict[str, Any], arrays: Any) -> Any:
        """Make one process, and note which of its variables must be set at which step of a sample."""
        args = {key: _load(value, arrays) for key, value in entry["args"].items()}
        if "sign_mode" in args:
            args["sign_mode"] = SignMode[args["sign_mode"]]
        initial_args = dict(args)
        late = entry.get("late")
        if late and late["step"] > 0:
            initial_args |= {variable: np.zeros_like(args[variable]) for variable in late["vars"]}

        if "rule" in entry:
            part = _make_learner(entry["rule"], **initial_args)
        elif entry["kind"] == "Route":
            part = Route(**args)
        else:
            part = _PROCESS_CLASSES[entry["kind"]](**initial_args)

        if late:
            self._late += [_LateVariable(late["step"], getattr(part, name), args[name]) for name in late["vars"]]
        if "preload" in entry:  # the input that waits in the synapses before the first step
            part.a_buff.init = _load(entry["preload"], arrays)
            self._late.append(_LateVariable(0, part.a_buff, part.a_buff.init))
        return part

    def _wire(self, source: str, target: str, entries: dict[str, Any]) -> None:
        """Connect two of the plan's `entries`, or an input to one. The host reaches the chip through an adapter."""
        sender = self.inputs[source] if source in self.inputs else _find_port(self.parts[source], "s_out", "a_out")
        receiver = _find_port(self.parts[target], "a_in", "s_in")
        is_from_host = source in self.inputs or entries[source]["kind"] == "RingBuffer"
        if self.on_chip and is_from_host:
            kind = "PyToN3ConvAdapter" if entries[target]["kind"] == "Conv" else "PyToNxAdapter"
            message_bits = entries[target]["args"].get("num_message_bits", 0)
            receiver = self._adapt(kind, message_bits, receiver)
        _connect(sender, receiver)

    def _wire_output(self, entry: dict[str, Any]) -> None:
        """Connect the processes of an output to its port, where Lava adds up what they send."""
        for process, neurons in self._groups[entry["name"]]:
            port = self.outputs[entry["name"]]
            if neurons is not None:
                route = Route(process.s_out.shape, port.shape, put=neurons)
                route.s_out.connect(port)
                self.adapters.append(route)
                port = route.s_in
            if self.on_chip:
                # Two kinds of neuron have a port. LIF neurons have a voltage and spike, and graded units do neither.
                sends_spikes = entry["has_voltage"]
                port = self._adapt("NxToPyAdapter", 0 if sends_spikes else _GRADED_BITS, port)
            process.s_out.connect(port)

    def _adapt(self, kind: str, message_bits: int, receiver: Any) -> Any:
        """Put one of Intel's adapters in front of `receiver`, and return the adapter's own input."""
        from lava.proc.embedded_io import spike

        adapter = getattr(spike, kind)(shape=receiver.shape, num_message_bits=message_bits)
        adapter.out.connect(receiver)
        self.adapters.append(adapter)
        return adapter.inp

    def _input(self, name: str | None) -> Any:
        """Return the plan's entry for the input port `name`, or for the first one."""
        return next(port for port in self.plan["inputs"] if name in (None, port["name"]))

    def _encode(self, x: Any, name: str | None) -> Any:
        port = self._input(name)
        encoded = (np.asarray(x) - np.array(port["offset"])) * np.array(port["scale"])
        if self.plan["integer"]:
            encoded = np.rint(encoded).astype(np.int32)
        return encoded.T

    def _times(self, n_steps: int) -> Any:
        """Return the step of Lava at which each input step enters. `n_steps` is the total over all samples."""
        if not self.plan["period"]:
            return np.arange(n_steps)
        sample, step = np.divmod(np.arange(n_steps), self.plan["steps"])
        return sample * self.plan["period"] + step


@implements(proc=SpikingNetwork, protocol=LoihiProtocol)
class SpikingNetworkModel(AbstractSubProcessModel):
    """Expands into the stock processes, whose models the run configuration picks."""

    def __init__(self, proc: SpikingNetwork) -> None:
        proc.build()
        # Lava finds a model's processes among its attributes.
        for index, part in enumerate([*proc.parts.values(), *proc.adapters]):
            setattr(self, f"part{index}", part)


def _check_on_chip(name: str, process: Any) -> None:
    """Refuse a compiled process that the chip would not run. Lava falls back to the host's CPU without a word."""
    from lava.magma.core.model.nc.model import AbstractNcProcessModel

    model = process.model_class
    if issubclass(model, AbstractSubProcessModel):
        for inner in process.procs.members:
            _check_on_chip(name, inner)
    elif not issubclass(model, AbstractNcProcessModel):
        raise RuntimeError(
            f"'{name}' would run on the host as {model.__name__}, not on the chip: "
            f"Intel's extension has no model of {type(process).__name__} for a neuron core."
        )


def _make_learner(rule: dict[str, Any], excitatory: bool, **args: Any) -> Any:
    sign_mode = SignMode.EXCITATORY if excitatory else SignMode.INHIBITORY
    return LearningDense(learning_rule=Loihi2FLearningRule(**rule), sign_mode=sign_mode, **args)


def _connect(sender: Any, receiver: Any) -> None:
    """Connect two ports. Dense and Sparse have flat ports, so a reshape may be needed."""
    if sender.shape != receiver.shape:
        sender = sender.reshape(receiver.shape)
    sender.connect(receiver)


def _find_port(part: Any, *names: str) -> Any:
    """Return the first of these ports that a process has. Neurons and synapses name theirs differently."""
    return next(getattr(part, name) for name in names if hasattr(part, name))


def _load(value: Any, arrays: Any) -> Any:
    """Turn a value of `plan.json` into an argument for Lava. An object refers to `arrays`, which is `plan.npz`."""
    if isinstance(value, list):
        return tuple(value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    data_key, indices_key, indptr_key = value["csr"]
    return csr_matrix((arrays[data_key], arrays[indices_key], arrays[indptr_key]), shape=value["shape"])
