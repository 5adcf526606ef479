"""The agent's service for networks: it takes a network as data, and runs it on a backend at the far end.

A network is named by the SHA-256 hash of its file, so a host can ask whether it must send it at all.
The *agent* is the far end of the serial link, and the *host* the near end. An *obstacle* is a reason why the backend
cannot run a network. A *closed loop* runs a network a step at a time, and keeps its state between requests.
`docs/serial.md` gives the body of each command.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Link
from spikerig.sim.signals import Signals
from spikerig.support.errors import InputError, UnsupportedError
from spikerig.targets.serial import arrays
from spikerig.targets.serial.agent import Service
from spikerig.targets.serial.protocol import MAX_MESSAGE, Command

MAX_STATE = 2**26  # values in neurons and delay lines. A limit is needed, since a tiny file can declare any number.
FOUND = b"\1"  # begins the reply to FIND or LOAD if the agent has the network. Its obstacles follow, one a line.
NOT_FOUND = b"\0"
LATENCY_BYTES = 4  # in a CONNECT, after the hash
_HASH_BYTES = hashlib.sha256().digest_size


class NetworkService(Service):
    """Holds the last network that it was sent, across sessions, and at most one closed loop.

    Args:
        backend: What runs the networks.
        max_message: The limit on the bytes that one request and its reply may take in memory.
    """

    def __init__(self, backend: Backend, max_message: int = MAX_MESSAGE) -> None:
        self.name = backend.name
        self._backend = backend
        self._max_message = max_message
        self._net: Network | None = None
        self._hash = b""
        self._obstacles: list[str] = []
        self._loop: _ClosedLoop | None = None
        self.commands = {
            Command.FIND: self._find,
            Command.LOAD: self._load,
            Command.RUN: self._run,
            Command.CONNECT: self._connect,
            Command.STEP: self._step,
            Command.RESET: self._reset,
            Command.DISCONNECT: self._disconnect,
        }

    def release(self) -> None:
        loop = self._loop
        self._loop = None
        if loop:
            loop.link.close()

    def _find(self, body: bytes) -> bytes:
        if not self._net or body != self._hash:
            return NOT_FOUND
        return FOUND + "\n".join(self._obstacles).encode()

    def _load(self, body: bytes) -> bytes:
        claimed_hash = body[:_HASH_BYTES]
        file = body[_HASH_BYTES:]
        if hashlib.sha256(file).digest() != claimed_hash:
            raise InputError("The network does not match its hash.")
        net = Network.from_bytes(file, "The network")
        self._obstacles = _size_obstacles(net) or self._backend.all_obstacles(net)
        self._net = net
        self._hash = claimed_hash
        return self._find(claimed_hash)

    def _run(self, body: bytes) -> bytes:
        net = self._requested_network(body)
        batch, signals = arrays.unpack_run(net, body, self._max_message)
        trace = self._backend.run(net, signals, batch.record, batch.voltages)
        return arrays.pack_trace(net, batch, trace)

    def _connect(self, body: bytes) -> bytes:
        net = self._requested_network(body)
        self.release()
        self._loop = _ClosedLoop(self._backend.connect(net))
        if body[_HASH_BYTES:] != self._loop.link.latency.to_bytes(LATENCY_BYTES, "little"):
            self.release()
            raise UnsupportedError("The two ends disagree on the network's latency: use one release on both.")
        return b""

    def _step(self, body: bytes) -> bytes:
        """Every step is checked before the first is run, so that a refusal leaves the state as it was."""
        loop = self._open_loop()
        n_steps, spare_bytes = divmod(len(body), loop.input_bytes)
        if spare_bytes or n_steps == 0 or n_steps * loop.memory_bytes >= self._max_message:
            raise InputError("A request must hold a whole number of steps: at least one, and within the limit.")
        signals = loop.unpack(body, n_steps)
        try:
            return loop.advance(signals, n_steps)
        except BaseException:  # no one knows how many of the steps were run
            self.release()
            raise

    def _reset(self, body: bytes) -> bytes:
        self._open_loop().link.reset()
        return b""

    def _disconnect(self, body: bytes) -> bytes:
        self.release()
        return b""

    def _requested_network(self, body: bytes) -> Network:
        """Return the network whose hash begins a request, if the target can run it."""
        if not self._net or body[:_HASH_BYTES] != self._hash:
            raise InputError("That network is not the one that is loaded.")
        self._backend.refuse(self._obstacles)
        return self._net

    def _open_loop(self) -> _ClosedLoop:
        if not self._loop:
            raise InputError("No closed loop is open.")
        return self._loop


class _ClosedLoop:
    """An open `link`, with the formats of its input and its output.

    Attributes:
        input_bytes: The length of one step of all the inputs, on the wire.
        memory_bytes: A bound on what one step takes in memory, where each bit of input becomes a byte.
    """

    def __init__(self, link: Link) -> None:
        self.link = link
        self._inputs = arrays.input_formats(link.net)
        self._output = arrays.RowFormat.of(link.net, link.net.output)
        self.input_bytes = sum(row.n_bytes for row in self._inputs.values())
        self.memory_bytes = max(self._output.n_bytes, 8 * self.input_bytes)

    def unpack(self, body: bytes, n_steps: int) -> Signals:
        """Decode a STEP request, which holds all the steps of one input, and then those of the next."""
        signals = {}
        start = 0
        for name, row in self._inputs.items():
            stop = start + n_steps * row.n_bytes
            signals[name] = row.unpack(body[start:stop], (1, n_steps))
            if not row.is_bits:
                arrays.check_values(self.link.net, name, signals[name])
            start = stop
        return signals

    def advance(self, signals: Signals, n_steps: int) -> bytes:
        """Run the steps, and return their outputs. The host has encoded the inputs, so `Link.step` is bypassed."""
        if n_steps == 1:
            return self._output.pack(self.link._step(signals))
        outputs = []
        for t in range(n_steps):
            one_step = {name: signal[:, t : t + 1] for name, signal in signals.items()}
            outputs.append(self._output.pack(self.link._step(one_step)))
        return b"".join(outputs)


def _size_obstacles(net: Network) -> list[str]:
    longest_delay: dict[str, int] = defaultdict(int)
    for projection in net.projections:
        longest_delay[projection.source] = max(longest_delay[projection.source], projection.longest_delay)
    n_values = sum(population.size * (1 + longest_delay[name]) for name, population in net.populations.items())
    if n_values > MAX_STATE:
        return [f"its neurons and delay lines hold {n_values:,} values, and an agent takes {MAX_STATE:,}"]
    return []
