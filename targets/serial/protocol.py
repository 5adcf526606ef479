"""The wire format of the serial link. `docs/serial.md` specifies it.

The *host* sends requests, and the *agent* at the far end answers them. A request or a reply is a *message*, and
travels as one or more *frames*. A frame is a header, a payload and a CRC-32. It is encoded with COBS (consistent
overhead byte stuffing), which removes every zero byte, so that zeros can mark where frames begin and end.
"""

from __future__ import annotations

import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

from cobs import cobs

VERSION = 1
# All three are in bytes.
MIN_PAYLOAD = 64
MAX_PAYLOAD = 1024  # at one bad byte in 10,000, nine of ten full frames still arrive
MAX_MESSAGE = 2**28

HEADER = struct.Struct("<BII")  # kind, session, sequence number
HELLO = struct.Struct("<BHH")  # version, largest payload, watchdog in ms
WELCOME = struct.Struct("<BIHHII")  # the fields of `Welcome`
BOOT = struct.Struct("<I")  # the agent's boot ID, with which a REFUSED frame begins

_CRC_BYTES = 4
_MAX_ENCODED = cobs.max_encoded_length(HEADER.size + MAX_PAYLOAD + _CRC_BYTES)
_MAX_TEXT_BYTES = 2000


class Kind(IntEnum):
    """What a frame is. The agent's kinds have the top bit set, so that neither end answers its own echo."""

    # From the host.
    HELLO = 0x01  # asks for a new session
    PART = 0x02  # a part of a request, with more to come
    CALL = 0x03  # the last part of a request, which the agent then runs
    NEXT = 0x04  # asks for the next part of the reply
    PING = 0x05  # keeps the session alive
    BYE = 0x06  # ends the session
    # From the agent.
    WELCOME = 0x81  # opens a session
    MORE = 0x82  # a part of a reply, with more to come
    DONE = 0x83  # the last part of a reply, or a plain acknowledgement
    BUSY = 0x84  # the request is still running
    NAK = 0x85  # negative acknowledgement: a damaged frame came
    REFUSED = 0x86  # the session is over


class Command(IntEnum):
    """A request's first byte."""

    # For an agent that runs networks.
    FIND = 1
    LOAD = 2
    RUN = 3
    CONNECT = 4
    STEP = 5
    RESET = 6
    DISCONNECT = 7
    # For a board, which takes a packed network.
    SURVEY = 8
    STORE = 9
    OPEN = 10
    FEED = 11
    TIMING = 12
    # For an agent that serves an MEA rig.
    DESCRIBE = 16
    ARM = 17
    STIMULATE = 18
    STOP = 19
    READ = 20


class Status(IntEnum):
    """A reply's first byte. After any but OK, the rest is text for a person."""

    OK = 0
    UNSUPPORTED = 1
    BAD_REQUEST = 2
    FAILED = 3


class Welcome(NamedTuple):
    """The terms of a session, with which a WELCOME frame begins. The name of the agent's target follows them."""

    version: int
    boot_id: int  # drawn when the agent starts, so that a host can tell that it has restarted
    max_payload: int
    watchdog_ms: int  # the silence after which the agent ends the session
    max_message: int
    commands: int  # bit n is set if the agent knows command n


class Frame(NamedTuple):
    """What travels between two zero bytes. An answer has the `sequence` number of the frame that it answers."""

    kind: int
    session: int
    sequence: int
    payload: bytes = b""

    def encode(self) -> bytes:
        """Return the bytes on the wire. The leading zero cuts off whatever noise came before."""
        body = HEADER.pack(self.kind, self.session, self.sequence) + self.payload
        crc = zlib.crc32(body).to_bytes(_CRC_BYTES, "little")
        stuffed: bytes = cobs.encode(body + crc)
        return b"\0" + stuffed + b"\0"


class Parser:
    """Finds the frames in a stream of any bytes, however it is split, in bounded memory.

    Attributes:
        pending: The start of a frame whose end has not come yet.
    """

    def __init__(self) -> None:
        self.pending = b""

    def feed(self, data: bytes) -> list[Frame | None]:
        """Return the frames that `data` completes, with None for each damaged one."""
        *complete, rest = (self.pending + data).split(b"\0")
        self.pending = rest[: _MAX_ENCODED + 1]  # enough to know that it is too long
        return [_decode(encoded) for encoded in complete if encoded]


def next_sequence(sequence: int) -> int:
    """Return the sequence number that follows `sequence`. They wrap round at 32 bits."""
    return (sequence + 1) % 2**32


def printable(data: bytes) -> str:
    """Turn text from the other end into one line that is safe to print."""
    decoded = data[:_MAX_TEXT_BYTES].decode(errors="replace")
    return "".join(character if character.isprintable() else " " for character in decoded)


def _decode(encoded: bytes) -> Frame | None:
    """Return the frame that lay between two zeros, or None if it is damaged."""
    if len(encoded) > _MAX_ENCODED:
        return None
    try:
        decoded = cobs.decode(encoded)
    except cobs.DecodeError:
        return None
    body = decoded[:-_CRC_BYTES]
    crc = int.from_bytes(decoded[-_CRC_BYTES:], "little")
    if len(body) < HEADER.size or zlib.crc32(body) != crc:
        return None
    kind, session, sequence = HEADER.unpack_from(body)
    return Frame(kind, session, sequence, body[HEADER.size :])
