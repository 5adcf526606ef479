"""Fuzz the firmware's frame parser, sessions and network loader, built for this machine with sanitisers.

As a script, it runs libFuzzer, which needs clang, and passes on its options. The tests use a quick loop of mutations.
"""

import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import boards
import numpy as np

from spikerig.targets.board import compiler, program
from spikerig.targets.serial import protocol
from spikerig.targets.serial.protocol import Command, Frame, Kind

SANITISERS = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_FILES = ["runtime/spikerig.c", "firmware/check.c", "firmware/frames.c", "firmware/service.c"]


def build(executable, command):
    sources = [Path(__file__).with_suffix(".c"), *(compiler.SOURCES / name for name in _FILES)]
    compiler.run([*command, *SANITISERS, *compiler.INCLUDES, *sources, "-o", executable])
    return executable


def record(kind, payload):
    return struct.pack("<BH", kind, len(payload)) + payload


def session(data, n_populations):
    """Return the records of a whole session that stores the packed network `data`, and runs it."""
    requests = [
        bytes([Command.STORE]) + struct.pack("<I", at) + data[at : at + 1000] for at in range(0, len(data), 1000)
    ]
    requests += [bytes([Command.SURVEY]), bytes([Command.OPEN, 0, 3, 0, 0, 0]) + b"\3" * n_populations]
    requests += [bytes([Command.FEED, 255]), bytes([Command.FEED])] * 8 + [bytes([Command.FEED]) + b"\1" * 900]
    requests += [bytes([Command.TIMING])]
    hello = record(Kind.HELLO, protocol.HELLO.pack(1, 1024, 5000))
    stray = record(0, Frame(Kind.PING, 1, 1, b"\1" * 300).encode())
    return hello + stray + b"".join(record(Kind.CALL, request) for request in requests)


def small_programs():
    """Yield packed networks of every family that fit the fuzzed board."""
    for seed in range(150):
        net = boards.FAMILIES[seed % len(boards.FAMILIES)](np.random.default_rng(seed))
        if net.integer and program.pack(net).board_ram(is_built_in=False) <= 8192:
            yield program.pack(net)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        for number, packed in enumerate(small_programs()):
            (corpus / str(number)).write_bytes(session(packed.data, len(packed.net.populations)))
        fuzzer = build(Path(folder, "fuzzer"), ["clang", "-fsanitize=fuzzer"])
        sys.exit(subprocess.run([fuzzer, corpus, "-timeout=10", *sys.argv[1:]], check=False).returncode)
