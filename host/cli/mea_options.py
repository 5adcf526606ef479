"""The arguments and options that several `mea` commands share, and the session with a rig that they describe.

A *rig* is a stimulator and a recorder that are wired to a multi-electrode array (MEA), or an emulation of them.
A *session* is one use of a rig, with one log.
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from spikerig.host.cli.destinations import destination

if TYPE_CHECKING:
    from spikerig.host.mea.session import Session

RigName = Annotated[
    str, Argument(metavar="[RIG]", help="A rig file, or a built-in rig: emulator, or dead-culture (no live cells).")
]
Arm = Annotated[bool, Option("--arm", help="Allow stimulation through real hardware.")]
NewLog = Annotated[Path | None, destination("A new file for the log. Default: mea-DATE-TIME.jsonl, here.")]
RealTime = Annotated[
    bool, Option("--real-time", help="Use the wall clock, not simulated time, even if the rig has no hardware.")
]
LogFile = Annotated[Path, Argument(help="The log of mea calibrate, run or loop, or of your own protocol.")]


def make_session(rig: str, log: Path | None, arm: bool, real_time: bool, seed: int) -> Session:
    """Describe a session from the options with these names. No device is opened yet."""
    from spikerig.host.mea.session import Session
    from spikerig.targets.mea.rigfile import read_rig

    if log is None:
        # The random digits keep apart two sessions that start in the same second.
        log = Path(f"mea-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.jsonl")
    return Session(read_rig(rig), log, arm, real_time, seed)
