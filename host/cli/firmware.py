"""`spikerig firmware`: build the image that makes a microcontroller board a target on a serial port."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from spikerig.host.cli.destinations import check_output, destination
from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import Json
from spikerig.host.cli.output import command


def firmware(
    board: Annotated[str, Option(help="The board: stm32f405, or microbit for the first micro:bit.")],
    out: Annotated[Path, destination("The image to flash: a .bin file, or a .hex file.")],
    net: Annotated[
        Path | None,
        Argument(help="A .snn file or a run to build into the image, if it is too big to be sent to the board's RAM."),
    ] = None,
    baud: Annotated[int | None, Option(help="The speed of the serial line. Default: 115200.")] = None,
    as_json: Json = False,
) -> None:
    """Build a board's firmware. Flash it once, and the board runs any network that fits, as serial:PORT."""
    with command(as_json) as output:
        from spikerig.targets.board import image
        from spikerig.targets.board.boards import find_board

        chosen = find_board(board)
        network = read_network(net) if net else None
        check_output(out, None, [net])
        n_bytes = image.write(out, chosen, network, baud)

        free_ram = chosen.ram - chosen.firmware_ram
        output.data = {"board": chosen.name, "out": out, "flash": n_bytes, "free_ram": free_ram}
        built_in = f", with {net} built in" if net else ""
        output.say(f"Wrote the firmware for {chosen.name} to {out}{built_in}.")
        output.say(f"It takes {n_bytes:,} bytes of flash, and leaves {free_ram:,} bytes of RAM for networks.")
        output.say(chosen.how_to_flash)
        option = f"?baud={baud}" if baud else ""
        output.say(f"Then qualify the board: spikerig conform --suite 'serial:PORT{option}'")
        output.say("This firmware has run only under QEMU, and never on a real board.", "yellow")
