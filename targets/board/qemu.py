"""The targets `qemu` and `qemu:microbit`: a board's firmware under QEMU, reached through pyserial like any other port.

The image is the one that `spikerig firmware` writes. A small network is sent to it. A larger one is built into it,
since starting QEMU again is quicker than its serial line.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Link, StepCost, Trace
from spikerig.sim.signals import Signals
from spikerig.support.errors import TargetError
from spikerig.support.versions import describe_packages
from spikerig.targets.board import emulator, image
from spikerig.targets.board.boards import Board, find_board, fit
from spikerig.targets.board.native import Native
from spikerig.targets.serial import board_driver
from spikerig.targets.serial.client import Client
from spikerig.targets.serial.line import Address
from spikerig.targets.serial.protocol import Command

_TIMEOUT_S = 10.0  # the longest that the firmware grants, since an emulator is slow on a busy machine
_SECONDS_FOR_A_BYTE = 0.004  # QEMU has been seen to take a quarter of this on a busy machine
_MOST_BYTES_SENT = 8192
_NANOSECONDS = 1e9  # in a second


class Qemu(Backend):
    """Runs on an emulated `board`, which starts on first use and ends with this object."""

    name = "qemu"
    kinds = Native.kinds
    later_fields = Native.later_fields

    def __init__(self, board: str = "stm32f405") -> None:
        self.board = find_board(board)
        self._running: EmulatedBoard | None = None

    def missing(self) -> str | None:
        return emulator.missing() or image.missing()

    def describe_version(self) -> str:
        return f"{describe_packages('spikerig', 'ziglang')}, on {emulator.describe_version()}"

    def obstacles(self, net: Network) -> list[str]:
        return list(fit(net, self.board).obstacles)

    def caveats(self, net: Network) -> list[str]:
        return [f"The {self.board.name} was emulated, which says nothing of a real board's clock or pins."]

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        running = self._running
        if running is None or running.client.lost or self._to_build_in(net) not in (None, running.built_in):
            if running:
                running.close()
            running = self._running = self._start(net)
        try:
            trace, cost = board_driver.run(running, net, signals, record, voltages)
        except BaseException:
            self._running = None
            running.close()
            raise
        if cost:
            self.step_cost = self._in_instructions(cost).plus(self.step_cost)
        return trace

    def connect(self, net: Network) -> Link:
        return _EmulatedLink(net, self._start(net))

    def _start(self, net: Network) -> EmulatedBoard:
        return EmulatedBoard(self.board, self._to_build_in(net))

    def _to_build_in(self, net: Network) -> Network | None:
        """Return `net` if it must be in the image, and None if it is sent."""
        needs = fit(net, self.board)
        return None if needs.can_be_sent and needs.network_bytes <= _MOST_BYTES_SENT else net

    def _in_instructions(self, cost: StepCost) -> StepCost:
        per_second = _NANOSECONDS / self.board.qemu_instruction_ns
        return StepCost(cost.n_steps, cost.total * per_second, cost.longest * per_second, "instructions")


class _EmulatedAddress(Address):
    """The port of an emulated board, whose line has no fixed speed.

    The host sends a frame again if the answer is later than the line's speed explains. A slow QEMU would have to read
    each of those copies too, and would fall ever further behind.
    """

    def seconds(self, n_bytes: int) -> float:
        return n_bytes * _SECONDS_FOR_A_BYTE


class EmulatedBoard:
    """An emulated `board` whose image has the network `built_in`, if any, and a session with it."""

    def __init__(self, board: Board, built_in: Network | None) -> None:
        self.built_in = built_in
        flash = image.build(board, built_in)
        with emulator.pseudo_terminal() as (line, port):
            running = emulator.Emulator(board, flash, line)
            try:
                self.client = Client(_EmulatedAddress(port, timeout=_TIMEOUT_S))
            except BaseException as error:
                said = running.messages()
                running.close()
                if isinstance(error, TargetError):
                    raise TargetError(f"The emulated {board.name} does not answer. {said}".strip()) from None
                raise
        self.target = self.client.target
        self.max_message = self.client.max_message
        self.close = weakref.finalize(self, _close, self.client, running)

    def call(self, command: Command, body: bytes = b"") -> bytes:
        """Run `command` on the board, and return the body of its reply."""
        return self.client.call(command, body)


class _EmulatedLink(board_driver.BoardLink):
    """A closed loop with an emulated board of its own."""

    def __init__(self, net: Network, running: EmulatedBoard) -> None:
        self._running = running
        try:
            super().__init__(net, running)
        except BaseException:
            running.close()
            raise

    def close(self) -> None:
        super().close()
        self._running.close()


def _close(client: Client, running: emulator.Emulator) -> None:
    try:
        client.close()
    finally:
        running.close()
