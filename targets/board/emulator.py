"""Run a firmware image under QEMU, with the board's serial line on a terminal device.

QEMU is started by a small *keeper*, `keeper.py`, which ends it as soon as this process closes a pipe. The system closes
that pipe however this process ends, so even a kill leaves nothing running.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from spikerig.support.versions import ask_program
from spikerig.targets.board.boards import Board

_QEMU = "qemu-system-arm"
_KEEPER = Path(__file__).with_name("keeper.py")


def missing() -> str | None:
    """Say why QEMU cannot be used on this machine, and how to get it. None means that it can."""
    if sys.platform == "win32":
        return "The emulated boards need pseudo-terminals, which Windows lacks: use WSL."
    if not shutil.which(_QEMU):
        return f"{_QEMU} is not installed. Get it by: sudo apt install qemu-system-arm, or on macOS: brew install qemu"
    return None


def describe_version() -> str:
    """Return what QEMU says of its version."""
    return ask_program(_QEMU, "--version")


class Emulator:
    """An emulated `board` that runs `image`. It ends when it is closed or collected.

    Args:
        board: The board.
        image: The content of its flash.
        line: The open file descriptor of a terminal in raw mode, which becomes the board's serial line.

    Attributes:
        close: Call it to end QEMU. A second call does nothing.
    """

    def __init__(self, board: Board, image: bytes, line: int) -> None:
        # These files have no names, so none can be left behind.
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        with tempfile.TemporaryFile() as flash:
            flash.write(image)
            flash.flush()
            keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", _KEEPER, *_command(board, flash.fileno(), line)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._messages,
                pass_fds=(flash.fileno(), line),
                process_group=0,  # Ctrl-C is for this process, which then ends its session in good order
            )
        self.close = weakref.finalize(self, _end, keeper, self._messages, os.getpid())

    def messages(self) -> str:
        """Return what QEMU has printed, which is usually why it has stopped."""
        self._messages.seek(0)
        return self._messages.read().decode(errors="replace").strip()


@contextlib.contextmanager
def pseudo_terminal() -> Iterator[tuple[int, str]]:
    """Open a raw pseudo-terminal. Yield the descriptor for an emulator's `line`, and the name of the host's port."""
    import tty  # which Windows lacks

    board_end, host_end = os.openpty()
    try:
        tty.setraw(host_end)
        yield board_end, os.ttyname(host_end)
    finally:
        os.close(board_end)
        os.close(host_end)


def _command(board: Board, flash: int, line: int) -> list[str]:
    # With -icount, the board's clocks advance by 2^shift nanoseconds at each instruction.
    shift = board.qemu_instruction_ns.bit_length() - 1
    return [
        _QEMU,
        *("-machine", board.qemu_machine, "-nodefaults", "-display", "none"),
        *("-icount", f"shift={shift}"),
        *("-kernel", f"/dev/fd/{flash}"),
        *("-add-fd", f"fd={line},set=1", "-chardev", "pipe,id=line,path=/dev/fdset/1", "-serial", "chardev:line"),
    ]


def _end(keeper: subprocess.Popen[bytes], messages: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        keeper.communicate(b"\n")  # closing the pipe would not be enough while a fork holds it too
    messages.close()
