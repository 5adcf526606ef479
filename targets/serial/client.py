"""The host's end of the serial link.

A `Client` holds one session with the *agent* at the far end. A request travels as checksummed *frames*, by
stop-and-wait: each frame is resent until its answer comes. So each request is run exactly once and answered, or else
the session is lost. A `Lease` shares that session among all the users of one port.
"""

from __future__ import annotations

import contextlib
import math
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Sequence

from spikerig.support import progress
from spikerig.support.errors import InputError, TargetError, UnsupportedError
from spikerig.targets.serial import protocol
from spikerig.targets.serial.line import Address, Line
from spikerig.targets.serial.protocol import Command, Frame, Kind, Status, Welcome

# The wait before a frame is sent again, besides its time on the wire. It doubles from the first to the longest.
_FIRST_WAIT_S = 0.02
_LONGEST_WAIT_S = 0.25
_PATIENCE_KEPT = 0.95  # the share of the added wait that is kept after each answer
_QUICK_RESENDS = 4  # immediate resends after a damaged frame or a NAK. They are few, so that noise causes no flood.
_OVERHEAD_BYTES = 32  # the headers, checksums and zeros of a frame and of its answer
_BYE_TIMEOUT_S = 0.5
_PINGS_PER_WATCHDOG = 5
_MIN_FRAMES_FOR_PROGRESS = 64
_ERROR_OF_STATUS: dict[int, type[Exception]] = {Status.UNSUPPORTED: UnsupportedError, Status.BAD_REQUEST: InputError}


class Client:
    """A session with the agent at `address`. While the caller has nothing to ask, a thread pings the agent.

    Args:
        address: The agent's port.
        watchdog: The seconds of silence after which both ends give up, if that is less than the address's timeout.

    Attributes:
        target: The name of what the agent serves.
        max_message: The limit on the bytes of a request, and of a reply.
        lost: Why the session is over, once it is. It never resumes, since the agent's state went with it.
        lock: Hold it to keep other threads' calls from coming between two of yours.
        resent: How many frames had to be sent again.
    """

    def __init__(self, address: Address, watchdog: float = math.inf) -> None:
        self.address = address
        self.watchdog = address.timeout  # until the agent's welcome gives the agreed value
        self.lost: str | None = None
        self.lock = threading.RLock()
        self.resent = 0
        self._closed = threading.Event()
        self._session = 0  # which stands for none
        self._sequence = 0
        self._patience_s = 0.0  # added to each wait, on a line that has proved slower than its speed says
        self._line = Line(address)
        try:
            self._open_session(min(watchdog, address.timeout))
        except BaseException:
            self._line.close()
            raise
        threading.Thread(target=self._keep_alive, name="spikerig-ping", daemon=True).start()

    def offers(self, command: Command) -> bool:
        """Tell whether the agent knows `command`."""
        return bool(self._terms.commands & (1 << command))

    def call(self, command: Command, body: bytes = b"") -> bytes:
        """Run `command` on the agent, exactly once, with this request's `body`. Return the body of the reply."""
        if len(body) >= self.max_message:
            raise UnsupportedError(
                f"The agent on {self.address.url} takes {self.max_message:,} bytes at once, not {len(body):,}."
            )
        with self.lock:
            if self.lost:
                raise TargetError(self.lost)
            try:
                first_answer = self._send_request(b"%c%b" % (command, body))
                reply = self._receive_reply(first_answer)
            except BaseException as error:  # Ctrl-C too: no one knows any more whether the request ran
                self.close(str(error) if isinstance(error, TargetError) else "The link was interrupted.")
                raise
        status = reply[0]
        if status != Status.OK:
            error_type = _ERROR_OF_STATUS.get(status, TargetError)
            raise error_type(f"On {self.address.url}: {protocol.printable(reply[1:])}")
        return reply[1:]

    def close(self, reason: str = "The link is closed.") -> None:
        """End the session, so that the agent stops at once. If it does not hear, its watchdog stops it.

        Later calls raise a `TargetError` that gives the `reason`.
        """
        with self.lock:
            if self.lost:
                return
            self.lost = reason
            self._closed.set()
            with contextlib.closing(self._line), contextlib.suppress(TargetError):
                self._exchange(Kind.BYE, timeout_s=_BYE_TIMEOUT_S)

    def _open_session(self, watchdog: float) -> None:
        self._sequence = secrets.randbits(32)  # so that no earlier host's welcome is taken for ours
        hello = protocol.HELLO.pack(protocol.VERSION, self.address.max_payload, round(watchdog * 1000))
        welcome = self._exchange(Kind.HELLO, hello)
        their_version = int.from_bytes(welcome.payload[:1])
        if their_version != protocol.VERSION:
            raise TargetError(
                f"The agent on {self.address.url} speaks version {their_version} of the "
                f"protocol, and this spikerig speaks {protocol.VERSION}: upgrade the older one."
            )
        if welcome.kind != Kind.WELCOME or len(welcome.payload) < protocol.WELCOME.size:
            raise self._protocol_error()
        terms = Welcome(*protocol.WELCOME.unpack_from(welcome.payload))
        if not protocol.MIN_PAYLOAD <= terms.max_payload <= protocol.MAX_PAYLOAD or terms.watchdog_ms == 0:
            raise self._protocol_error()

        self._terms: Welcome = terms
        self.target: str = protocol.printable(welcome.payload[protocol.WELCOME.size :])
        self.max_message: int = min(terms.max_message, protocol.MAX_MESSAGE)
        self.watchdog = terms.watchdog_ms / 1000
        self._session = welcome.session
        self._sequence = 0

    def _send_request(self, request: bytes) -> Frame:
        """Send a request in as many frames as it takes, and return the answer to the last."""
        size = self._terms.max_payload
        starts = range(0, len(request), size)
        part_starts = starts[:-1]
        is_long = len(part_starts) >= _MIN_FRAMES_FOR_PROGRESS
        for start in progress.track(part_starts, "Sending") if is_long else part_starts:
            self._exchange(Kind.PART, request[start : start + size])
        return self._exchange(Kind.CALL, request[starts[-1] :])

    def _receive_reply(self, frame: Frame) -> bytes:
        """Return the whole reply that begins with `frame`."""
        reply = bytearray(frame.payload)
        while frame.kind == Kind.MORE and frame.payload and len(reply) <= self.max_message:
            frame = self._exchange(Kind.NEXT)
            reply += frame.payload
        if frame.kind != Kind.DONE or not reply:
            raise self._protocol_error()
        return bytes(reply)

    def _exchange(self, kind: Kind, payload: bytes = b"", timeout_s: float | None = None) -> Frame:
        """Send one frame until its answer comes. The agent knows a repeat by its number, and does not run it."""
        self._sequence = protocol.next_sequence(self._sequence)
        frame = Frame(kind, self._session, self._sequence, payload)
        line = self._line
        line.send(frame)
        sent_at = time.monotonic()
        heard_at = sent_at
        wait_s = _FIRST_WAIT_S
        quick_resends_left = _QUICK_RESENDS
        while True:
            received = line.receive()
            now = time.monotonic()
            saw_damage = False
            for answer in received:
                if answer is None or answer.kind == Kind.NAK:
                    saw_damage = True
                elif answer.kind == Kind.BUSY:
                    if _is_worth_waiting(answer, frame):
                        sent_at = now
                        heard_at = now
                        wait_s = _LONGEST_WAIT_S
                elif _is_answer(answer, frame):
                    self._answered_at = now
                    self._patience_s *= _PATIENCE_KEPT
                    if answer.kind == Kind.REFUSED:
                        raise self._refusal_error(answer)
                    return answer
                elif answer.kind in (Kind.MORE, Kind.DONE):
                    # This answers a resend of an earlier frame. Ours was queued behind that one, so restart the timer.
                    sent_at = now
                    self._grow_patient()
            if now - heard_at > (timeout_s or self.watchdog):
                raise self._silence_error()

            on_wire_s = self.address.seconds(len(payload) + len(line.parser.pending) + _OVERHEAD_BYTES)
            if now - sent_at > wait_s + on_wire_s + self._patience_s:
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
            elif saw_damage and quick_resends_left:
                quick_resends_left -= 1
            else:
                continue  # it is too early to send the frame again
            line.send(frame)
            sent_at = now
            self.resent += 1

    def _grow_patient(self) -> None:
        """Wait longer from now on, since a resend was needless. A slow agent would fall ever further behind them."""
        self._patience_s = min(2 * self._patience_s + _FIRST_WAIT_S, self.watchdog / _PINGS_PER_WATCHDOG)

    def _keep_alive(self) -> None:
        interval_s = self.watchdog / _PINGS_PER_WATCHDOG
        while not self._closed.wait(interval_s):
            with self.lock:
                try:
                    if not self.lost and time.monotonic() - self._answered_at >= interval_s / 2:
                        self._exchange(Kind.PING)
                except TargetError as error:
                    self.close(str(error))  # the next call raises it

    def _refusal_error(self, refusal: Frame) -> TargetError:
        boot_id = refusal.payload[: protocol.BOOT.size]
        if self._session and boot_id != protocol.BOOT.pack(self._terms.boot_id):
            return TargetError(f"The agent on {self.address.url} has restarted, and its state is lost: run again.")
        reason = protocol.printable(refusal.payload[protocol.BOOT.size :])
        return TargetError(f"The agent on {self.address.url} ended the session: {reason}.")

    def _silence_error(self) -> TargetError:
        url = self.address.url
        if self._session:
            return TargetError(f"The agent on {url} has not answered for {self.watchdog:g} s: check it and the cable.")
        baud = self.address.baud
        return TargetError(
            f"No agent answers on {url} at {baud} baud: start `spikerig serve` at the far end, "
            "or flash a board with an image from `spikerig firmware`."
        )

    def _protocol_error(self) -> TargetError:
        return TargetError(f"The agent on {self.address.url} does not follow the protocol in docs/serial.md.")


def _is_answer(answer: Frame, frame: Frame) -> bool:
    """Tell whether `answer` is the agent's answer to `frame`."""
    if answer.kind < Kind.WELCOME or answer.sequence != frame.sequence:
        return False
    return answer.session == frame.session or (frame.kind == Kind.HELLO and answer.kind == Kind.WELCOME)


def _is_worth_waiting(busy: Frame, frame: Frame) -> bool:
    """Tell whether an agent that says that it is `busy` should get more time to answer `frame`."""
    if frame.kind == Kind.HELLO:  # it still works for an earlier host, and will hear the hello afterwards
        return True
    return frame.kind != Kind.BYE and busy.session == frame.session


class Lease:
    """A counted reference to a port's one session. The session ends when its last lease is released or collected.

    Args:
        address: The agent's port. It is opened unless another lease has it open.
        commands: The agent must offer one of these.
        otherwise: What the error says of an agent's target without any of them, such as "is not a rig".
        watchdog: As for `Client`. It counts only if the session is new.

    Attributes:
        client: The shared session.
        release: Call it to give up the lease. A second call does nothing.
    """

    def __init__(
        self, address: Address, commands: Sequence[Command], otherwise: str, watchdog: float = math.inf
    ) -> None:
        with _leases_lock:
            self.client = _open_client(address.url) or Client(address, watchdog)
            _n_leases[self.client] += 1
        self.release = weakref.finalize(self, _release, self.client)
        if not any(map(self.client.offers, commands)):
            self.release()
            raise TargetError(f"The agent on {address.url} serves {self.client.target}, which {otherwise}.")


# A port can be opened only once, so the process as a whole keeps count of who uses each session.
_n_leases = Counter[Client]()
_leases_lock = threading.RLock()


def _open_client(url: str) -> Client | None:
    for client in list(_n_leases):  # a copy, since the garbage collector may release a lease meanwhile
        if client.address.url == url and not client.lost:
            return client
    return None


def _release(client: Client) -> None:
    with _leases_lock:
        _n_leases[client] -= 1
        if _n_leases[client] == 0:
            del _n_leases[client]
            client.close()
