"""Build a board's firmware image: the code, and after it the place where a network may be built in."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from string import Template

from spikerig.models.ir.network import Network
from spikerig.support import progress
from spikerig.support.errors import InputError, TargetError
from spikerig.support.file_kinds import FIRMWARE_BINARY, FIRMWARE_HEX
from spikerig.support.files import check_writable, write_bytes
from spikerig.targets.board import compiler, program
from spikerig.targets.board.boards import Board, check_fits
from spikerig.targets.board.compiler import SOURCES

_KIND_OF_SUFFIX = {".bin": FIRMWARE_BINARY, ".hex": FIRMWARE_HEX}
_ERASED = b"\xff"  # what flash holds where nothing is written
_NO_NETWORK = bytes(program.WORD_BYTES)  # overwrites the start of any network from an earlier image


def missing() -> str | None:
    """Say why firmware cannot be built on this machine, and how to mend that. None means that it can."""
    return None if compiler.zig() else f"Building firmware needs Zig's C compiler: {compiler.HOW_TO_GET_ZIG}."


def build(board: Board, net: Network | None = None, baud: int | None = None) -> bytes:
    """Return the bytes to put at the start of the board's flash.

    Args:
        board: The board.
        net: A network to build in, which then needs RAM only for its state. One that does not fit is refused first.
        baud: The speed of the serial line. The default is the board's.
    """
    if baud is not None and baud not in board.bauds:
        raise InputError(f"{board.name} offers these speeds: {', '.join(map(str, board.bauds))}, and not {baud}.")
    if net:
        check_fits(net, board)
    runtime = SOURCES / "runtime" / "spikerig.c"
    code = link(board, [runtime, *sorted((SOURCES / "firmware").glob("*.c"))], baud)
    return code.ljust(board.firmware_flash, _ERASED) + (program.pack(net).data if net else _NO_NETWORK)


def write(path: Path, board: Board, net: Network | None = None, baud: int | None = None) -> int:
    """Write the image that `build` makes to a `.bin` or a `.hex` file, and return the bytes of flash that it covers."""
    kind = _KIND_OF_SUFFIX.get(path.suffix.lower())
    if kind is None:
        raise InputError(f"A firmware image is a .bin or a .hex file, not {path.name}.")
    check_writable(path, kind)
    image = build(board, net, baud)
    write_bytes(path, _as_intel_hex(image, board) if kind is FIRMWARE_HEX else image, kind)
    return len(image)


def link(board: Board, sources: Sequence[Path], baud: int | None = None) -> bytes:
    """Compile `sources`, one of which defines `agent_run`, with the board's port. Return the code's bytes."""
    zig = compiler.zig()
    if zig is None:
        raise TargetError(missing())
    ports = SOURCES / "ports"
    options = [*compile_options(board), f"-DBAUD={baud or board.bauds[0]}", f"-DMESSAGE_BYTES={board.message_bytes}"]
    files = [*sources, ports / "cortex_m.c", ports / f"{board.name}.c"]

    def compile_to(binary: Path) -> None:
        progress.say(f"Compiling the firmware for {board.name}.")
        script = binary.with_suffix(".ld")
        script.write_text(Template((ports / "cortex_m.ld").read_text("utf-8")).substitute(asdict(board)), "utf-8")
        elf = binary.with_suffix(".elf")
        linking: list[str | Path] = ["-T", script, "-Wl,--gc-sections", "-Wl,--entry=reset_handler"]
        compiler.run([*zig, "cc", *options, *compiler.INCLUDES, *files, *linking, "-o", elf])
        compiler.run([*zig, "objcopy", "-O", "binary", elf, binary])

    settings = (board, options, compiler.zig_version(), [source.read_bytes() for source in sources])
    return compiler.cached(f"{board.name}.bin", settings, compile_to).read_bytes()


def compile_options(board: Board) -> list[str]:
    """Return the options with which Zig compiles C for `board`."""
    processor = ["-target", "thumb-freestanding-eabi", f"-mcpu={board.cpu}"]
    return [*processor, *compiler.STRICT, "-O2", "-fomit-frame-pointer", "-ffunction-sections"]


def _as_intel_hex(image: bytes, board: Board) -> bytes:
    try:
        from intelhex import IntelHex
    except ImportError:
        raise TargetError(f"Writing a .hex file needs the package intelhex: {compiler.HOW_TO_GET_ZIG}.") from None
    records = IntelHex()
    records.frombytes(image, offset=board.flash_start)
    text = io.StringIO()
    records.write_hex_file(text)
    return text.getvalue().encode("ascii")
