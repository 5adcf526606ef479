"""What a long run keeps as it goes: enough to resume after a kill, and scalars for TensorBoard."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from spikerig.host.learning import cluster
from spikerig.host.runs import check_vacant
from spikerig.models.errors import InputError
from spikerig.models.files import check_version, write_bytes
from spikerig.sim import progress

VERSION = 1
SAVE_EVERY = 20.0  # seconds


class Journal:
    """The unfinished run in `folder`. `saved` is what the same settings left there, or None."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], overwrite: bool) -> None:
        self.path, self._events = folder / "unfinished", folder / "tensorboard"
        self._header = json.loads(json.dumps({"version": VERSION, **settings}))
        self._began = self._last_saved = time.time()
        self.saved = cluster.from_first(lambda: self._open(folder, overwrite))

    @property
    def is_due(self) -> bool:
        """Whether enough work has been done since the last save to be worth another."""
        return time.time() - self._last_saved >= SAVE_EVERY

    def save(self, state: bytes) -> None:
        """Replace the saved state, atomically."""
        if not cluster.rank():
            write_bytes(self.path, json.dumps(self._header).encode() + b"\n" + state)
        self._last_saved = time.time()

    def log(self, prefix: str, step: int, scalars: Mapping[str, float]) -> None:
        """Append scalars to this process's event file."""
        if cluster.rank():
            return
        values = [Summary.Value(tag=f"{prefix}/{name}", simple_value=x) for name, x in scalars.items()]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        self._events.mkdir(parents=True, exist_ok=True)
        with (self._events / f"events.out.tfevents.{self._began:.3f}").open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())

    def close(self) -> None:
        """Remove the saved state, once the run is finished."""
        self.path.unlink(missing_ok=True)

    def _open(self, folder: Path, overwrite: bool) -> bytes | None:
        check_vacant(folder, overwrite)
        line, _, state = self.path.read_bytes().partition(b"\n") if self.path.exists() else (b"", b"", b"")
        if line and not (other := self._difference(line)):
            progress.say(f"Resuming the unfinished run in {folder}.")
            return state
        if line and not overwrite:
            raise InputError(
                f"{folder} holds an unfinished run with {other}: repeat its command to resume it, or pass --overwrite."
            )
        for events in self._events.glob("events.out.tfevents.*") if overwrite else ():
            events.unlink()
        return None

    def _difference(self, line: bytes) -> str | None:
        try:
            check_version(header := json.loads(line), VERSION, self.path)
        except ValueError:
            return "a damaged or newer header"
        return next((f"other {key}" for key in self._header | header if header.get(key) != self._header.get(key)), None)
