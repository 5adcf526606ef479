"""Run a plan for the host: `python main.py PLAN_FOLDER SOCKET_DESCRIPTOR simulator|chip`.

This program is the *worker*. The *host* is spikerig, which started it, and `protocol.py` says what the two send each
other. A *plan* is a network as a list of Lava processes, each of which the simulator runs as a child of the worker.

The worker ends when any of those children ends. It also ends when its standard input closes, which happens even if
the host is killed.
"""

import math
import multiprocessing
import multiprocessing.connection
import os
import resource
import shutil
import signal
import socket
import sys
import threading
import traceback
from multiprocessing import resource_tracker
from typing import Any, NoReturn

import numpy as np
from convolution import speed_up_conv  # type: ignore[import-not-found]
from delays import speed_up_delays  # type: ignore[import-not-found]
from protocol import CAUSE, HEADER, REST, RUN_WITH_VOLTAGES, WEIGHTS

_OPEN_FILES_IF_UNLIMITED = 10_240
_VALUE_BYTES = 8  # every value travels as a float64
_CHANNEL_MESSAGES = 4  # Lava's default of 64 messages a channel would outgrow a container's shared memory


def main(folder: str, descriptor: int, on_chip: bool) -> NoReturn:
    """Serve the host until either side ends.

    Args:
        folder: Where the plan is. It is removed when the host has gone.
        descriptor: The file descriptor of the socket to the host.
        on_chip: Whether to run on a Loihi 2, instead of Lava's simulator.
    """
    # Every process shares this tracker. It ignores SIGTERM, and unlinks the shared memory once they are gone.
    resource_tracker.ensure_running()
    _allow_many_open_files()
    threading.Thread(target=_watch_host, args=(folder,), daemon=True).start()
    try:
        channel = socket.socket(fileno=descriptor).makefile("rwb")
        server = _Server(folder, channel, on_chip)
        threading.Thread(target=_watch_lava, args=(multiprocessing.active_children(),), daemon=True).start()
        server.serve()
    except Exception as error:  # noqa: BLE001 - the host reports whatever it was
        traceback.print_exc()
        _end(f"{type(error).__name__}: {error}")
    _watch_host(folder)


class _Server:
    """The network, compiled between Lava's stock injectors and extractors, and the channel to the host."""

    def __init__(self, folder: str, channel: Any, on_chip: bool) -> None:
        from circuit.network import SpikingNetwork  # first, since it patches Lava for Python 3.11 and later

        # isort: split
        from lava.magma.core.model.py.ports import PyOutPort
        from lava.magma.core.model.py.type import LavaPyType
        from lava.proc.io.extractor import Extractor, PyLoihiExtractorModel
        from lava.proc.io.injector import Injector, PyLoihiInjectorModel

        class IntegerInjectorModel(PyLoihiInjectorModel):
            out_port = LavaPyType(PyOutPort.VEC_DENSE, np.int32)  # Lava's own sends only floats

        speed_up_conv()
        speed_up_delays()
        self.channel = channel
        self.net = SpikingNetwork(folder, on_chip)
        self.injectors = []
        for port in self.net.inputs.values():
            injector = Injector(port.shape, buffer_size=2)
            injector.out_port.connect(port)
            self.injectors.append(injector)
        self.extractors = {}
        for name, port in self.net.outputs.items():
            self.extractors[name] = Extractor(port.shape, buffer_size=2)
            port.connect(self.extractors[name].in_port)
        models = {
            Injector: IntegerInjectorModel if self.net.plan["integer"] else PyLoihiInjectorModel,
            Extractor: PyLoihiExtractorModel,
        }
        self.net.start(models, compile_config={"pypy_channel_size": _CHANNEL_MESSAGES})

    def serve(self) -> None:
        """Answer requests until the host closes the channel."""
        net = self.net
        with_voltage = [port["name"] for port in net.plan["outputs"] if port["has_voltage"]]
        learners = [net.parts[learner["name"]] for learner in net.plan["learners"]]
        while header := self.channel.read(HEADER.size):
            command, n_steps = HEADER.unpack(header)
            if command == REST:
                net.rest()
            elif command == WEIGHTS:
                self._send([learner.weights.get() for learner in learners])
            else:
                self._run(n_steps, probed=with_voltage if command == RUN_WITH_VOLTAGES else [])

    def _run(self, n_steps: int, probed: list[str]) -> None:
        """Exchange `n_steps` steps with the host. Each answer ends with the voltages of the `probed` outputs."""
        from lava.magma.core.run_conditions import RunSteps

        net = self.net
        names = [port["name"] for port in net.plan["outputs"]]
        # A variable can be read only between runs, so voltages take a run for each step.
        reads_voltages = bool(probed) or len(self.extractors) < len(names)
        for length in [1] * n_steps if reads_voltages else [n_steps]:
            for span in net.spans(length):
                net.run(RunSteps(span, blocking=False))
                for step in range(span):
                    sent = self._step_ports()
                    if step == span - 1:
                        net.wait()
                    activity = [sent[name] if name in sent else net.voltage(name) for name in names]
                    self._send(activity + [net.voltage(name) for name in probed])

    def _step_ports(self) -> dict[str, Any]:
        """Pass one step of the host's input to Lava, and return what each output port sends in that step."""
        for injector in self.injectors:
            injector.send(self._receive(injector.out_port.shape))
        return {name: self.net.signed(extractor.receive()) for name, extractor in self.extractors.items()}

    def _receive(self, shape: tuple[int, ...]) -> Any:
        data = self.channel.read(_VALUE_BYTES * math.prod(shape))
        return np.frombuffer(data).reshape(shape)

    def _send(self, arrays: list[Any]) -> None:
        self.channel.write(b"".join(array.tobytes() for array in arrays))
        self.channel.flush()


def _allow_many_open_files() -> None:
    """Each of Lava's processes takes about 10 descriptors, which soon passes the usual soft limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = _OPEN_FILES_IF_UNLIMITED if hard_limit == resource.RLIM_INFINITY else hard_limit
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def _watch_lava(children: list[Any]) -> NoReturn:
    """End the worker as soon as one of Lava's processes ends, since the others would wait for it for ever."""
    ended = multiprocessing.connection.wait([child.sentinel for child in children])
    for child in children:
        if failure := getattr(child, "exception", None):
            error, its_traceback = failure
            print(its_traceback, file=sys.stderr)
            _end(f"{type(error).__name__}: {error}")
    child = next(child for child in children if child.sentinel in ended)
    multiprocessing.Process.join(child, 1)
    code = child.exitcode or 0
    ending = signal.Signals(-code).name if code < 0 else f"status {code}"
    _end(f"one of its processes ended with {ending}")


def _watch_host(folder: str) -> NoReturn:
    """Wait until standard input closes. Then remove the plan, since a host that was killed cannot."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    _end("the host has gone")


def _end(cause: str) -> NoReturn:
    """Write `cause` to the log on one line, and end this process and all of Lava's."""
    print(CAUSE + " ".join(cause.split()), file=sys.stderr, flush=True)
    try:
        children = multiprocessing.active_children()
        for child in children:
            child.kill()
        for child in children:
            multiprocessing.Process.join(child)  # Lava's own join would block on a half-read pipe
    finally:
        os.killpg(0, signal.SIGTERM)  # 0 is the worker's own group
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), on_chip=sys.argv[3] == "chip")
