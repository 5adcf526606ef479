"""The wire format: frames, the handshake and the commands' numbers. `docs/serial.md` specifies it."""

from __future__ import annotations

import struct
import zlib
from enum import IntEnum
from typing import NamedTuple

from cobs import cobs

VERSION = 1
MIN_PAYLOAD, MAX_PAYLOAD = 64, 1024  # at one bad byte in 10,000, nine of ten full frames still arrive
MAX_MESSAGE = 2**28

HEADER = struct.Struct("<BII")  # kind, session, sequence number
HELLO = struct.Struct("<BHH")  # version, largest payload, watchdog in ms
WELCOME = struct.Struct("<BIHHII")  # version, boot ID, largest payload, watchdog in ms, largest message, commands
BOOT = struct.Struct("<I")

_CRC_BYTES = 4
_MAX_ENCODED = cobs.max_encoded_length(HEADER.size + MAX_PAYLOAD + _CRC_BYTES)


class Kind(IntEnum):
    """What a frame is. The agent's kinds have the top bit set, so that neither end answers its own echo."""

    HELLO = 0x01
    PART = 0x02
    CALL = 0x03
    NEXT = 0x04
    PING = 0x05
    BYE = 0x06
    WELCOME = 0x81
    MORE = 0x82
    DONE = 0x83
    BUSY = 0x84
    NAK = 0x85
    REFUSED = 0x86


class Command(IntEnum):
    """A request's first byte."""

    FIND = 1
    LOAD = 2
    RUN = 3
    CONNECT = 4
    STEP = 5
    RESET = 6
    DISCONNECT = 7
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


class Frame(NamedTuple):
    """What travels between two zero bytes."""

    kind: int
    session: int
    sequence: int
    payload: bytes = b""

    def encode(self) -> bytes:
        """Return the bytes on the wire. The leading zero cuts off whatever noise came before."""
        body = HEADER.pack(self.kind, self.session, self.sequence) + self.payload
        return b"\0%b\0" % cobs.encode(body + zlib.crc32(body).to_bytes(_CRC_BYTES, "little"))


class Parser:
    """Finds the frames in a stream of any bytes, however it is split, in bounded memory."""

    def __init__(self) -> None:
        self.pending = b""

    def feed(self, data: bytes) -> list[Frame | None]:
        """Return the frames that `data` completes, with None for each damaged one."""
        *whole, rest = (self.pending + data).split(b"\0")
        self.pending = rest[: _MAX_ENCODED + 1]  # enough to know that it is too long
        return [_decode(encoded) for encoded in whole if encoded]


def following(sequence: int) -> int:
    """Return the next sequence number."""
    return (sequence + 1) % 2**32


def text(data: bytes) -> str:
    """Read the other end's words as one line that is safe to print."""
    return "".join(c if c.isprintable() else " " for c in data[:2000].decode(errors="replace"))


def _decode(encoded: bytes) -> Frame | None:
    if len(encoded) > _MAX_ENCODED:
        return None
    try:
        decoded = cobs.decode(encoded)
    except cobs.DecodeError:
        return None
    body, crc = decoded[:-_CRC_BYTES], decoded[-_CRC_BYTES:]
    if len(body) < HEADER.size or zlib.crc32(body) != int.from_bytes(crc, "little"):
        return None
    kind, session, sequence = HEADER.unpack_from(body)
    return Frame(kind, session, sequence, body[HEADER.size :])
