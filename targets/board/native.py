"""The target `c`: the C runtime, compiled for this machine and called in this process.

It runs the same C as an exported library or a board, on the same packed network, and shares no code with the engine.
Requests reach the firmware's *service*, which answers a board's commands, by a plain call instead of a serial line.
"""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.sim.backend import Backend, Link, Trace
from spikerig.sim.signals import Signals
from spikerig.support.arrays import check_free_memory
from spikerig.support.errors import TargetError
from spikerig.support.versions import ask_program, describe_packages
from spikerig.targets.board import compiler, program
from spikerig.targets.board.compiler import SOURCES
from spikerig.targets.board.kinds import KINDS, LATER_FIELDS
from spikerig.targets.serial import board_driver
from spikerig.targets.serial.protocol import Command, Status, printable

_MESSAGE_BYTES = 2**18  # small enough that Ctrl-C is soon heard, and large enough that a call costs nothing
_FILES = ("runtime/spikerig.c", "firmware/check.c", "firmware/service.c")


class Native(Backend):
    """Runs static integer networks in C. `CC` and `CFLAGS` in the environment choose the compiler and add options."""

    name = "c"
    kinds = KINDS | {STDP}  # `obstacles` refuses STDP, with the reason
    later_fields = LATER_FIELDS

    def missing(self) -> str | None:
        if compiler.host_compiler():
            return None
        return f"The target c needs a C compiler: {compiler.HOW_TO_GET_ZIG}."

    def describe_version(self) -> str:
        compiler_version = ask_program(*(compiler.host_compiler() or ["cc"]), "--version")
        return f"{describe_packages('spikerig')}, compiled by {compiler_version}"

    def obstacles(self, net: Network) -> list[str]:
        return program.obstacles(net)

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        trace, _ = board_driver.run(_Service(net), net, signals, record, voltages)
        return trace

    def connect(self, net: Network) -> Link:
        return board_driver.BoardLink(net, _Service(net))


class _BoardDescription(ctypes.Structure):
    """The `board_description` of `firmware/port.h`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("ticks_per_second", ctypes.c_uint32),
        ("boot_id", ctypes.c_uint32),
        ("ram", ctypes.c_void_p),
        ("n_ram_words", ctypes.c_uint32),
        ("flash", ctypes.c_void_p),
        ("n_flash_words", ctypes.c_uint32),
    )


class _Service:
    """The service of a board that has `net` built in, and exactly the RAM that this needs."""

    target = "c"
    max_message = _MESSAGE_BYTES

    def __init__(self, net: Network) -> None:
        packed = program.pack(net)
        ram_bytes = packed.board_ram(is_built_in=True)
        check_free_memory(ram_bytes, "This network's state", "shorten its delays")
        self._library = _library(tuple(compiler.host_compiler() or ()), os.environ.get("CFLAGS", ""))
        self._flash = np.frombuffer(packed.data, np.uint32).copy()
        self._ram = np.empty(ram_bytes // program.WORD_BYTES, np.uint32)
        self._board = _BoardDescription(
            ram=self._ram.ctypes.data,
            n_ram_words=len(self._ram),
            flash=self._flash.ctypes.data,
            n_flash_words=len(self._flash),
        )
        # A `board_service` begins with a pointer to its board. The rest starts at zero, which gives it no clock.
        self._memory = (ctypes.c_void_p * self._library.service_size())(ctypes.addressof(self._board))
        self._reply = ctypes.create_string_buffer(self.max_message)

    def call(self, command: Command, body: bytes = b"") -> bytes:
        request = b"%c%b" % (command, body)
        length = self._library.service_call(self._memory, request, len(request), self._reply, self.max_message)
        reply = ctypes.string_at(self._reply, length)
        if reply[0] != Status.OK:
            raise TargetError(f"The C runtime failed: {printable(reply[1:])}")
        return reply[1:]


@cache
def _library(command: tuple[str, ...], flags: str) -> ctypes.CDLL:
    """Compile the runtime and the service with the compiler `command` and the user's `flags`, and load them."""
    options = [*compiler.STRICT, "-O2", "-shared", "-fPIC", *shlex.split(flags)]

    def compile_to(library: Path) -> None:
        compiler.run([*command, *options, *compiler.INCLUDES, *(SOURCES / name for name in _FILES), "-o", library])

    path = compiler.cached("runtime.so", (command, options, platform.machine()), compile_to)
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise TargetError(f"The compiled C runtime cannot be loaded ({error}): is CC for this machine?") from None
