"""The boards that have a port, and what a network takes of each one's flash and RAM.

The firmware keeps a fixed share of both memories for itself, and the linker holds it to that share. So the figures here
are exact, and need no build. A network is either *sent* over the serial line into RAM, or *built in* to the image.
"""

from __future__ import annotations

from dataclasses import dataclass

from spikerig.models.ir.network import Network
from spikerig.support.errors import UnsupportedError, check_choice
from spikerig.targets.board import program

_KIB = 1024
OPEN_REQUEST_BYTES = 6  # the request that opens a stream has these, and one more for each population


@dataclass(frozen=True)
class Board:
    """A microcontroller board. Sizes are in bytes.

    Attributes:
        name: What `--board` calls it, and the name of its port in `ports/`.
        cpu: The compiler's name for its processor.
        flash_start: The address of its flash.
        flash: The size of its flash.
        ram: The size of the RAM that begins at 0x20000000.
        firmware_ram: The RAM that the firmware keeps for its stack and its buffers.
        message_bytes: The longest request or reply that the firmware takes.
        bauds: The speeds that its port offers. The first is the default.
        qemu_machine: QEMU's name for the board.
        qemu_instruction_ns: The nanoseconds that an instruction counts for under QEMU. It is a power of two.
        how_to_flash: A sentence for the user.
        firmware_flash: The flash that the firmware keeps for its code.
    """

    name: str
    cpu: str
    flash_start: int
    flash: int
    ram: int
    firmware_ram: int
    message_bytes: int
    bauds: tuple[int, ...]
    qemu_machine: str
    qemu_instruction_ns: int
    how_to_flash: str
    firmware_flash: int = 16 * _KIB


BOARDS = {
    "stm32f405": Board(
        "stm32f405",
        cpu="cortex_m4",
        flash_start=0x0800_0000,
        flash=1024 * _KIB,
        ram=128 * _KIB,  # the chip's other 64 KiB lie at another address, and are left unused
        firmware_ram=5 * _KIB,
        message_bytes=1024,
        bauds=(115_200, 230_400, 460_800, 921_600),
        qemu_machine="netduinoplus2",
        qemu_instruction_ns=8,
        how_to_flash=(
            "Reset the board with BOOT0 high, and run: dfu-util -a 0 -s 0x08000000 -D FILE.bin\n"
            "Then reset it with BOOT0 low. Wire a 3.3 V serial adapter: its RX to PB6, its TX to PB7, and ground."
        ),
    ),
    "microbit": Board(
        "microbit",
        cpu="cortex_m0",
        flash_start=0,
        flash=256 * _KIB,
        ram=16 * _KIB,
        firmware_ram=2560,
        message_bytes=256,
        bauds=(115_200,),
        qemu_machine="microbit",
        qemu_instruction_ns=64,
        how_to_flash="Copy the .hex file to the drive MICROBIT. It is for the first micro:bit, not for version 2.",
    ),
}


def find_board(name: str) -> Board:
    """Return the board called `name`, or refuse the name and list the known ones."""
    check_choice("board", name, BOARDS)
    return BOARDS[name]


@dataclass(frozen=True)
class BoardFit:
    """What a network takes of a board, in bytes. The sizes are 0 if the network cannot be packed at all.

    Attributes:
        board: The board's name.
        network_bytes: The size of the packed network.
        state_bytes: The size of its state.
        flash: The flash in use if the network is built in, with the firmware's share.
        ram: The RAM in use if the network is built in, with the firmware's share.
        ram_if_sent: The RAM in use if the network is sent.
        can_be_sent: Whether it runs with no new image.
        obstacles: Why it cannot run even if it is built in, as clauses.
    """

    board: str
    network_bytes: int = 0
    state_bytes: int = 0
    flash: int = 0
    ram: int = 0
    ram_if_sent: int = 0
    can_be_sent: bool = False
    obstacles: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        """Whether the network runs on the board, sent or built in."""
        return not self.obstacles


def fit(net: Network, board: Board) -> BoardFit:
    """Work out the flash and the RAM that `net` takes on `board`."""
    if reasons := program.obstacles(net):
        return BoardFit(board.name, obstacles=tuple(reasons))
    packed = program.pack(net)
    flash = board.firmware_flash + len(packed.data)
    ram = board.firmware_ram + packed.board_ram(is_built_in=True)
    ram_if_sent = board.firmware_ram + packed.board_ram(is_built_in=False)

    reasons = population_obstacles(net, board.message_bytes)
    if flash > board.flash:
        reasons.append(f"it needs {flash:,} bytes of flash, and {board.name} has {board.flash:,}")
    if ram > board.ram:
        reasons.append(f"it needs {ram:,} bytes of RAM, and {board.name} has {board.ram:,}")
    can_be_sent = not reasons and ram_if_sent <= board.ram
    return BoardFit(
        board.name, len(packed.data), packed.state_bytes, flash, ram, ram_if_sent, can_be_sent, tuple(reasons)
    )


def check_fits(net: Network, board: Board) -> None:
    """Refuse a network that cannot run on `board`, even if it is built in."""
    if reasons := fit(net, board).obstacles:
        raise UnsupportedError(f"This network cannot run on {board.name}: {reasons[0]}.")


def population_obstacles(net: Network, message_bytes: int) -> list[str]:
    """Return an obstacle if `net` has more populations than a request of `message_bytes` can list."""
    most = message_bytes - OPEN_REQUEST_BYTES
    if len(net.populations) > most:
        return [f"it has {len(net.populations):,} populations, and the firmware takes {most:,}"]
    return []
