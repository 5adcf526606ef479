"""The `serial` target: it runs a network on what is at the far end of a port: `spikerig serve`, or a board's firmware.

From the bottom up, `port` wraps pyserial, `protocol` and `line` carry frames, and `client` and `agent` are the two
ends of a session. The *agent* is the far end. `arrays` encodes *signals*, the (samples, steps, *shape) arrays that
populations emit, and `networks` answers this module's requests at the far end. A *lease* is a share in a port's one
session. An *obstacle* is a reason why a target cannot run a network. A board has commands of its own, which
`board_driver` sends. See `docs/serial.md`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from spikerig.models.ir import snn
from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Link, Trace
from spikerig.sim.signals import Inputs, Signals, extent
from spikerig.support import progress
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import InputError, TargetError
from spikerig.targets.board.kinds import LATER_FIELDS
from spikerig.targets.serial import arrays, board_driver, protocol
from spikerig.targets.serial.client import Client, Lease
from spikerig.targets.serial.line import Address
from spikerig.targets.serial.networks import FOUND, LATENCY_BYTES
from spikerig.targets.serial.protocol import VERSION, Command

_MAX_CHUNK_BYTES = 2**25  # of the samples in one request


class Serial(Backend):
    """Runs on the agent at `address`: a port or a pyserial URL, with options such as `?baud=921600`.

    The port is opened on first use, and stays open while this object or one of its links lives.

    Example:
        >>> board = Serial("/dev/ttyUSB0?baud=921600")
        >>> recording = spikerig.run(net, inputs, target=board)
    """

    name = "serial"
    kinds = snn.KINDS  # a network travels as its file. The far end then says what its backend cannot run.
    later_fields = LATER_FIELDS  # an agent that does not know them refuses the file, whose version is then 2

    def __init__(self, address: str | None = None) -> None:
        self._address = None if address is None else Address.parse(address)
        self._lease: Lease | None = None

    def missing(self) -> str | None:
        try:
            self._client()
        except TargetError as error:
            return str(error)
        return None

    def check(self, net: Network) -> None:
        """Refuse a kind of population or projection that a network's file cannot hold, before opening the port."""
        self.refuse(self.undeclared_kinds(net))
        super().check(net)

    def describe_version(self) -> str:
        """The protocol tells what the far end is, but not the version of its software."""
        return f"{self._client().target}, over version {VERSION} of the serial protocol"

    def obstacles(self, net: Network) -> list[str]:
        return self.undeclared_kinds(net) or _obstacles(self._client(), net)

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        client = self._client()
        if _is_board(client):
            return self._run_on_board(client, net, signals, record, voltages)
        n_samples, n_steps = extent(signals)
        sample_bytes = arrays.Batch(1, n_steps, record, voltages).n_bytes(net)
        chunk_bytes = min(_MAX_CHUNK_BYTES, client.max_message - 1)
        chunk_size = max(chunk_bytes // sample_bytes, 1)
        traces = []
        with client.lock:
            self.refuse(_load(client, net))
            for start in progress.track(range(0, n_samples, chunk_size), f"Running on {client.target}, over the link"):
                chunk = {name: signal[start : start + chunk_size] for name, signal in signals.items()}
                traces.append(_run_chunk(client, net, chunk, record, voltages))
        return Trace(
            _concatenate([trace.activity for trace in traces]),
            _concatenate([trace.voltages for trace in traces]),
            _concatenate([trace.weights for trace in traces]),
        )

    def connect(self, net: Network) -> SerialLink | SerialBoardLink:
        client = self._client()
        with client.lock:
            self.refuse(_obstacles(client, net))
            if _has_open_loop(client):
                raise InputError("An agent runs one closed loop at a time: close the other first.")
            link_class = SerialBoardLink if _is_board(client) else SerialLink
            return link_class(net, _take_lease(client.address))

    def _run_on_board(
        self, client: Client, net: Network, signals: Signals, record: Sequence[str], voltages: bool
    ) -> Trace:
        with client.lock:
            if _has_open_loop(client):
                raise InputError("A board has the state of one network only: close the closed loop before a batch.")
            trace, cost = board_driver.run(client, net, signals, record, voltages)
        if cost:
            self.step_cost = cost.plus(self.step_cost)
        return trace

    def _client(self) -> Client:
        """Return the session. `run` needs no state from earlier calls, so a lost session can be replaced."""
        if self._address is None:
            raise InputError("Name the agent's port, as in serial:/dev/ttyUSB0 or serial:COM3.")
        if self._lease is None or self._lease.client.lost:
            self._lease = _take_lease(self._address)
        return self._lease.client


class SerialLink(Link):
    """A closed loop with `net`, which the agent behind `lease` has loaded. `steps` runs many in one round trip."""

    def __init__(self, net: Network, lease: Lease) -> None:
        super().__init__(net)
        self._lease = lease
        self.client = lease.client
        self._inputs = arrays.input_formats(net)
        self._output = arrays.RowFormat.of(net, net.output)
        self.client.call(Command.CONNECT, bytes.fromhex(net.digest) + self.latency.to_bytes(LATENCY_BYTES, "little"))
        _open_links.add(self)

    def steps(self, x: Inputs) -> Array:
        """Feed `x`, which is (steps, *shape), and return what `step` would have for each step."""
        self._check_open()
        signals = arrays.encode_steps(self.net, x)
        _, n_steps = extent(signals)
        return self._call_step(self._pack(signals), (n_steps,))

    def close(self) -> None:
        super().close()
        if self in _open_links:
            _open_links.remove(self)
            with contextlib.suppress(TargetError):  # an agent that is lost has closed its end, or soon will
                self.client.call(Command.DISCONNECT)
            self._lease.release()

    def _step(self, signals: Signals) -> Array:
        return self._call_step(self._pack(signals))

    def _reset(self) -> None:
        self.client.call(Command.RESET)

    def _pack(self, signals: Signals) -> bytes:
        return b"".join([row.pack(signals[name]) for name, row in self._inputs.items()])

    def _call_step(self, request: bytes, leading_shape: Shape = ()) -> Array:
        reply = self.client.call(Command.STEP, request)
        try:
            return self._output.unpack(reply, leading_shape)
        except InputError as error:
            raise _bad_reply(error) from None


class SerialBoardLink(board_driver.BoardLink):
    """A closed loop with `net` on the board behind `lease`."""

    def __init__(self, net: Network, lease: Lease) -> None:
        super().__init__(net, lease.client)
        self._lease = lease
        self.client = lease.client
        _open_links.add(self)

    def close(self) -> None:
        super().close()
        _open_links.discard(self)
        self._lease.release()


_open_links = weakref.WeakSet[SerialLink | SerialBoardLink]()


def _has_open_loop(client: Client) -> bool:
    return any(link.client is client for link in _open_links)


def _take_lease(address: Address) -> Lease:
    return Lease(address, [Command.LOAD, Command.STORE], otherwise="runs no networks")


def _is_board(client: Client) -> bool:
    return not client.offers(Command.LOAD)


def _obstacles(client: Client, net: Network) -> list[str]:
    return board_driver.obstacles(client, net) if _is_board(client) else _load(client, net)


def _load(client: Client, net: Network) -> list[str]:
    """Send a network, unless the agent has it already, and return what its target cannot run."""
    digest = bytes.fromhex(net.digest)
    reply = client.call(Command.FIND, digest)
    if not reply.startswith(FOUND):
        reply = client.call(Command.LOAD, digest + snn.to_bytes(net))
    obstacles = reply[len(FOUND) :].splitlines()
    return [protocol.printable(obstacle) for obstacle in obstacles]


def _run_chunk(client: Client, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
    reply = client.call(Command.RUN, arrays.pack_run(net, signals, record, voltages))
    n_samples, n_steps = extent(signals)
    try:
        return arrays.unpack_trace(net, arrays.Batch(n_samples, n_steps, record, voltages), reply)
    except InputError as error:
        raise _bad_reply(error) from None


def _concatenate(chunks: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Join the chunks' arrays of each name, along the axis of samples."""
    joined = {}
    for name in chunks[0]:
        joined[name] = np.concatenate([chunk[name] for chunk in chunks])
    return joined


def _bad_reply(error: InputError) -> TargetError:
    """A reply that cannot be read is the target's fault, not the user's."""
    return TargetError(f"The agent's reply does not follow the protocol. {error}")
