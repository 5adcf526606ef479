"""The part of `spikerig inspect` that shows what a network takes of a microcontroller board."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

from spikerig.host.cli.output import Output

if TYPE_CHECKING:
    from spikerig.models.ir.network import Network
    from spikerig.targets.board.boards import Board


def show_board_fit(output: Output, net: Network, board: Board) -> None:
    """Show the flash and the RAM that `net` takes on `board`, and whether it is sent or must be built in."""
    from spikerig.targets.board.boards import fit

    needs = fit(net, board)
    output.data |= {"chip": board.name, "fits": needs.fits, **asdict(needs)}
    if needs.network_bytes:
        rows = [
            ("The network", needs.network_bytes, needs.state_bytes),
            ("In all, if it is built in", needs.flash, needs.ram),
            ("In all, if it is sent", board.firmware_flash, needs.ram_if_sent),
            (f"What {board.name} has", board.flash, board.ram),
        ]
        output.table(["Bytes", ">Flash", ">RAM"], rows)
    if needs.can_be_sent:
        output.say(f"{board.name}: fits, and can be sent to a board that has the firmware.", "green")
    elif needs.fits:
        output.say(f"{board.name}: fits, if it is built in by: spikerig firmware NET --board {board.name}", "green")
    else:
        output.say(f"{board.name}: cannot run.", "yellow")
        for obstacle in needs.obstacles:
            output.say(f"  {obstacle}")
