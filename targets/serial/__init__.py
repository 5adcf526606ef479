"""The `serial` target: whatever `spikerig serve` runs at the far end of a port. See `docs/serial.md`."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from spikerig.models import snn
from spikerig.models.arrays import Array
from spikerig.models.errors import InputError, TargetError, UnsupportedError
from spikerig.models.network import Network
from spikerig.sim import progress
from spikerig.sim.backend import Backend, Link, Trace
from spikerig.sim.signals import Inputs, Signals, by_port, encode, extent
from spikerig.targets.serial import arrays, protocol
from spikerig.targets.serial.client import Client
from spikerig.targets.serial.line import Address
from spikerig.targets.serial.protocol import Command

T = TypeVar("T")

_CHUNK = 2**25  # bytes of samples in one request


class Serial(Backend):
    """Runs on the agent at `address`: a port or a pyserial URL, with options such as `?baud=921600`.

    The port is opened on first use, and stays open while this object or one of its links lives.
    """

    name = "serial"

    def __init__(self, address: str | None = None) -> None:
        self._address = None if address is None else Address.parse(address)
        self._agent: _Agent | None = None

    def missing(self) -> str | None:
        try:
            self._reach()
        except TargetError as error:
            return str(error)
        return None

    def obstacles(self, net: Network) -> list[str]:
        return self._reach().load(net)

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        agent, (n_samples, n_steps) = self._reach(), extent(signals)
        a_sample = arrays.Batch(1, n_steps, record, voltages).n_bytes(net)
        size, parts = max(min(_CHUNK, agent.client.max_message - 1) // a_sample, 1), []
        with agent.lock:
            self.refuse(agent.load(net))
            for i in progress.track(range(0, n_samples, size), f"Running on {agent.client.target}, over the link"):
                chunk = {name: x[i : i + size] for name, x in signals.items()}
                reply = agent.client.call(Command.RUN, arrays.pack_run(net, chunk, record, voltages))
                batch = arrays.Batch(*extent(chunk), record, voltages)
                parts.append(_from_agent(arrays.unpack_trace, net, batch, reply))
        fields = zip(*parts, strict=True)
        return Trace(*({name: np.concatenate([part[name] for part in field]) for name in field[0]} for field in fields))

    def connect(self, net: Network) -> SerialLink:
        with (agent := self._reach()).lock:
            self.refuse(agent.load(net))
            return SerialLink(net, agent)

    def _reach(self) -> _Agent:
        """A batch leaves no state at the far end, so a new one may start a new session after a loss."""
        if self._address is None:
            raise InputError("Name the agent's port, as in serial:/dev/ttyUSB0 or serial:COM3.")
        with _opening:
            agent = _agents.get(self._address.url)
            if agent is None or agent.client.lost:
                agent = _agents[self._address.url] = _Agent(Client(self._address))
        self._agent = agent
        return agent


class SerialLink(Link):
    """A closed loop with the far end. `steps` runs many in one round trip."""

    def __init__(self, net: Network, agent: _Agent) -> None:
        super().__init__(net)
        self._ports, self._output = arrays.ports(net), arrays.Rows.of(net, net.output)
        if not agent.client.offers(Command.STEP):
            raise UnsupportedError(f"{agent.client.target} runs whole batches only, and cannot step in a closed loop.")
        if agent.links:
            raise InputError("An agent runs one closed loop at a time: close the other first.")
        agent.client.call(Command.CONNECT, bytes.fromhex(net.digest) + self.latency.to_bytes(4, "little"))
        agent.links.add(self)
        self.client = agent.client
        self._agent: _Agent | None = agent

    def steps(self, x: Inputs) -> Array:
        """Feed (steps, *shape), and return what `step` would have for each."""
        self._check_open()
        named = by_port(self.net, x)
        for name, array in named.items():
            if array.shape[1:] != (shape := self.net[name].shape):
                raise InputError(f"Each step of '{name}' has shape {shape}, not {array.shape[1:]}.")
        signals = encode(self.net, {name: array[None] for name, array in named.items()})
        return self._advance(signals, extent(signals)[1])

    def close(self) -> None:
        super().close()
        agent, self._agent = self._agent, None
        if agent:
            with contextlib.suppress(TargetError):  # an agent that is lost has closed its end, or soon will
                self.client.call(Command.DISCONNECT)
            agent.links.discard(self)

    def _step(self, signals: Signals) -> Array:
        return self._advance(signals)

    def _reset(self) -> None:
        self.client.call(Command.RESET)

    def _advance(self, signals: Signals, *n_steps: int) -> Array:
        request = b"".join([rows.pack(signals[name]) for name, rows in self._ports.items()])
        return _from_agent(self._output.unpack, self.client.call(Command.STEP, request), *n_steps)


class _Agent:
    """A port has one session, which all its users in this process share. It ends when the last is gone."""

    def __init__(self, client: Client) -> None:
        self.client, self.lock, self.links = client, threading.RLock(), weakref.WeakSet[SerialLink]()
        weakref.finalize(self, client.close)
        if not client.offers(Command.LOAD):
            client.close()
            raise TargetError(f"The agent on {client.address.url} serves {client.target}, which runs no networks.")

    def load(self, net: Network) -> list[str]:
        """Send a network, unless the agent has it already, and return what its target cannot run."""
        digest = bytes.fromhex(net.digest)
        with self.lock:
            if (reply := self.client.call(Command.FIND, digest))[:1] != b"\1":
                reply = self.client.call(Command.LOAD, digest + snn.to_bytes(net))
        return [protocol.text(line) for line in reply[1:].splitlines()]


_agents: weakref.WeakValueDictionary[str, _Agent] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def _from_agent(unpack: Callable[..., T], *arguments: object) -> T:
    """A reply that cannot be read is the target's fault, not the user's."""
    try:
        return unpack(*arguments)
    except InputError as error:
        raise TargetError(f"The agent's reply does not follow the protocol. {error}") from None
