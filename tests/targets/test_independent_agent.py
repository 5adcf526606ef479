"""The host against an agent that was written from release 0.1.0's `docs/serial.md`, and uses none of spikerig.

The agent is strict: anything that this page does not allow is a fault. Its target is an AND gate, whatever it loads.
"""

import contextlib
import hashlib
import os
import select
import struct
import threading
import zlib

import numpy as np
from cobs import cobs
from null_modem import Cable

import spikerig
from spikerig import LIF, Dense, Input, Network

HELLO, PART, CALL, NEXT, PING, BYE = range(1, 7)
WELCOME, MORE, DONE = range(0x81, 0x84)
FIND, LOAD, RUN, CONNECT, STEP, RESET, DISCONNECT = range(1, 8)
PAYLOAD_BYTES = 64


class AndGate:
    """The commands. A row of input or of output is one byte."""

    def __init__(self):
        self.loaded = None
        self.commands_run = set()

    def call(self, command, body):
        self.commands_run.add(command)
        if command == FIND:
            assert len(body) == 32
            return bytes([body == self.loaded])
        if command == LOAD:
            assert hashlib.sha256(body[32:]).digest() == body[:32]
            self.loaded = body[:32]
            return b"\1"
        if command == RUN:
            digest, n_samples, n_steps, voltages, n_letters = struct.unpack_from("<32sIIBI", body)
            names, is_still, rows = body[45 : 45 + n_letters], body[45 + n_letters], body[46 + n_letters :]
            assert (digest, voltages, names, is_still, len(rows)) == (self.loaded, 0, b"and", 0, n_samples * n_steps)
            return b"\1" + bytes(row == 3 for row in rows)
        if command == CONNECT:
            digest, self.latency = struct.unpack("<32sI", body)
            assert digest == self.loaded
            self.late = bytes(self.latency)
            return b""
        if command == STEP:
            outputs = self.late + bytes(row == 3 for row in body)
            self.late = outputs[len(body) :]
            return outputs[: len(body)]
        assert command in (RESET, DISCONNECT)
        assert body == b""
        self.late = bytes(self.latency)
        return b""


class Sessions:
    """The rules of a session that apply on a clean line."""

    def __init__(self, target):
        self.target = target
        self.number = 100
        self.last_frame = None

    def answer(self, frame):
        if frame != self.last_frame:
            self.last_frame = frame
            self.last_answer = self.act(*struct.unpack_from("<BII", frame), frame[9:])
        return self.last_answer

    def act(self, kind, session, sequence, payload):
        if kind == HELLO:
            version, _, watchdog_ms = struct.unpack("<BHH", payload)
            assert (version, session) == (1, 0)
            self.number += 1
            self.sequence = 0
            self.request = b""
            terms = struct.pack("<BIHHII", 1, 100, PAYLOAD_BYTES, watchdog_ms, 2**16, 0b11111110)
            return struct.pack("<BII", WELCOME, self.number, sequence) + terms + b"gate"
        assert (session, sequence) == (self.number, self.sequence + 1)
        assert len(payload) <= (PAYLOAD_BYTES if kind in (PART, CALL) else 0)
        self.sequence = sequence
        self.request += payload
        if kind == CALL:
            self.reply = b"\0" + self.target.call(self.request[0], self.request[1:])
            self.request = b""
        if kind in (CALL, NEXT):
            part, self.reply = self.reply[:PAYLOAD_BYTES], self.reply[PAYLOAD_BYTES:]
            return struct.pack("<BII", MORE if self.reply else DONE, session, sequence) + part
        assert kind in (PART, PING, BYE)
        return struct.pack("<BII", DONE, session, sequence)


@contextlib.contextmanager
def serving(target, port):
    line = os.open(port, os.O_RDWR | os.O_NOCTTY)
    sessions = Sessions(target)
    stopping = threading.Event()

    def serve():
        unfinished = b""
        while not stopping.is_set():
            if select.select([line], [], [], 0.02)[0]:
                *pieces, unfinished = (unfinished + os.read(line, 4096)).split(b"\0")
                for piece in filter(None, pieces):
                    frame = cobs.decode(piece)
                    assert frame[-4:] == struct.pack("<I", zlib.crc32(frame[:-4]))
                    answer = sessions.answer(frame[:-4])
                    os.write(line, b"\0" + cobs.encode(answer + struct.pack("<I", zlib.crc32(answer))) + b"\0")

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
        os.close(line)


def test_the_host_runs_a_batch_and_a_closed_loop_on_it():
    populations = {"in": Input(2), "and": LIF(1, threshold=1.5, voltage_decay=0)}
    net = spikerig.quantize(Network(populations, [Dense("in", "and", [[1, 1]])], "and"))
    x = np.random.default_rng(0).integers(0, 2, (3, 50, 2))
    gate = AndGate()
    with Cable() as cable, serving(gate, cable.agent):
        target = f"serial:{cable.host}?timeout=20"
        batch = spikerig.run(net, x, target).output
        with spikerig.connect(net, target) as link:
            link.step([1, 1])
            link.reset()
            looped = link.steps(x[0])
    expected = x.all(axis=2, keepdims=True)
    np.testing.assert_array_equal(batch, expected)
    np.testing.assert_array_equal(looped, [[0], *expected[0, :-1]])
    assert gate.commands_run == set(range(FIND, DISCONNECT + 1))
