"""A session on a rig: the consent to stimulate, and the log that must be open before the rig is armed.

A *rig* is a stimulator and a recorder. To *arm* it is to allow it to stimulate.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spikerig.targets.mea.log import Log, check_new
from spikerig.targets.mea.rig import Rig, open_rig
from spikerig.targets.mea.rigfile import RigFile
from spikerig.targets.mea.safety import LimitError, UnsafeError


@dataclass(frozen=True)
class Session:
    """One use of a rig. Making it touches no hardware.

    Attributes:
        rig: The rig's description.
        log: A new file for the log.
        arm: The user's consent to stimulate, which real hardware needs.
        real_time: Whether a rig without hardware runs by the wall clock too.
        seed: The random seed of the emulator's culture.
    """

    rig: RigFile
    log: Path
    arm: bool = False
    real_time: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.rig.has_hardware and not self.arm:
            raise UnsafeError("This would stimulate through real hardware. Run `mea check` first, then add --arm.")
        check_new(self.log)

    @property
    def fingerprint(self) -> str:
        """The settings that a calibration depends on, as JSON. A stored calibration must have the same ones."""
        settings = self.rig.model_dump(
            mode="json", include={"wiring": True, "pulse": True, "timing": {"blank", "window"}}
        )
        source = self.rig.source.model_dump(mode="json", include={"driver", "electrodes", "dead"})
        seed = self.seed if self.rig.source.driver == "emulator" else None
        return json.dumps(settings | source | {"seed": seed})

    def open(self) -> AbstractContextManager[Rig]:
        """Connect to the rig, unarmed."""
        return open_rig(self.rig, self.real_time, self.seed)

    @contextmanager
    def armed(self, rig: Rig, **header: Any) -> Iterator[Log]:
        """Start the log, with these further fields in its `header`, and arm the open `rig`.

        However the block ends, stimulation stops before the log does.
        """
        log = Log(self.log, **rig.describe(), **header)
        with log, rig.stimulator:
            rig.arm(log)
            try:
                yield log
            except LimitError as error:
                log.write_disarmed(rig.clock.now(), str(error))
                raise
