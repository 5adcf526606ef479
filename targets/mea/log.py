"""The log of an experiment: one JSON object a line, only ever appended to. See `docs/mea-loop.md`.

The first line is the header. Each later one is a *record*, whose "kind" says what happened. A *train* of pulses is
logged before it is sent. If it then proves too late to send, a "withheld" record follows, and cancels it.

The header describes the rig. A *bare* log is one that was started without that, and then given to `Rig.arm`. The rig
describes itself there in an "armed" record, which `read_log` moves into the header.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, Self, TypeAlias

from spikerig.support.errors import InputError
from spikerig.support.files import check_version, existing_file
from spikerig.targets.mea.pulses import Train

FORMAT = "spikerig-mea-log"
VERSION = 1
Record: TypeAlias = dict[str, Any]

_OPENING = f'{{"format":"{FORMAT}"'.encode()  # how every log begins
_encode = json.JSONEncoder(separators=(",", ":"), default=str).encode


class Log:
    """A new log. Each record is handed to the operating system at once, so a killed process loses none.

    Args:
        path: A file that does not exist yet.
        header: Further fields for the first line.

    Attributes:
        counts: How many records of each kind have been written.
    """

    def __init__(self, path: str | os.PathLike[str], **header: Any) -> None:
        self.path = Path(path)
        check_new(self.path)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self.path.open("xb")
        self.counts = Counter[str]()
        self._has_rig = _describes_rig(header)
        self._append({"format": FORMAT, "version": VERSION, "started": _date_and_time()} | header)

    def write(self, kind: str, **fields: Any) -> None:
        """Append a record of this `kind`, with these `fields`."""
        self._append({"kind": kind} | fields)
        self.counts[kind] += 1

    def describe_rig(self, description: Record) -> None:
        """Append the `description` of the rig that is being armed, unless the log has one."""
        if not self._has_rig:
            self.write("armed", started=_date_and_time(), **description)
            self._has_rig = True

    def write_train(self, time: float, train: Train) -> None:
        """Append a `train` that is about to be sent, at the rig's `time`."""
        self.write("train", time=time, **asdict(train))

    def write_withheld(self, time: float) -> None:
        """Take back the train that was just appended with this `time`, since it was not sent."""
        self.write("withheld", time=time)

    def write_stopped(self, time: float) -> None:
        """Note that the trains which were playing at `time` were cut short."""
        self.write_after_failure("stopped", time=time)

    def write_disarmed(self, time: float, reason: str) -> None:
        """Note why the rig was disarmed at `time`. Only the first reason is kept, since the others follow from it."""
        if not self.counts["disarmed"]:
            self.write_after_failure("disarmed", time=time, reason=reason)

    def write_after_failure(self, kind: str, **fields: Any) -> None:
        """Append a record if that is still possible, so that a full disk or a closed log does not hide the failure."""
        with suppress(OSError, ValueError):
            self.write(kind, **fields)

    def close(self) -> None:
        """Put the log on disk."""
        with self._file:
            os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _append(self, record: Record) -> None:
        self._file.write(_encode(record).encode() + b"\n")
        self._file.flush()


def check_new(path: Path) -> None:
    """Refuse a `path` that exists, so that an experiment's data is never written over."""
    if path.exists():
        raise InputError(f"{path} exists, and an experiment's data is never replaced: name a new file.")


def read_log(path: str | os.PathLike[str]) -> tuple[Record, Iterator[Record]]:
    """Return the header of the log at `path`, and its records as they are read.

    A train that was withheld is left out, and so is a last line that a kill cut short.
    """
    path = existing_file(path)
    with path.open("rb") as file:
        is_log = file.read(len(_OPENING)) == _OPENING
    records = _records(path)
    header = next(records, None) if is_log else None
    if header is None:
        raise InputError(f"{path} is not a log that `spikerig mea` wrote.")
    check_version(header, VERSION, path)
    if not _describes_rig(header):
        header = _completed(header, path)
        records = (record for record in records if record["kind"] != "armed")
    return header, _without_withheld_trains(records)


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Use this around code that reads records. A missing or mistyped field becomes an error that names `path`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        header, _ = read_log(path)
        if not _describes_rig(header):
            raise InputError(
                f"{path} does not describe its rig, so its electrodes and blanking are unknown. That is so if no rig "
                "was armed with it, if `spikerig serve` wrote it, or if release 0.1.0 wrote it from Python. "
                "`read_log` still gives its records."
            ) from None
        raise InputError(f"{path} is damaged, or is not the log of an experiment or a loop ({error!r}).") from None


def _date_and_time() -> str:
    return datetime.now().astimezone().isoformat()


def _describes_rig(header: Record) -> bool:
    return isinstance(header.get("rig"), dict) and "electrodes" in header


def _completed(header: Record, path: Path) -> Record:
    """Return the `header` of a bare log with its rig's description, as the header of a protocol."""
    with suppress(InputError):  # a damaged line is reported when the caller reaches it
        for record in _records(path):
            if record.get("kind") == "armed":
                del record["kind"]
                settings = {key: value for key, value in header.items() if key not in ("format", "version", "started")}
                return header | record | {"protocol": {"name": "", "settings": settings, "is_bare": True}}
    return header


def _without_withheld_trains(records: Iterator[Record]) -> Iterator[Record]:
    train = None  # held back until the next record shows whether it was sent
    for record in records:
        if train and record["kind"] != "withheld":
            yield train
        if record["kind"] == "train":
            train = record
        else:
            train = None
            yield record
    if train:
        yield train


def _records(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):  # the writer was killed in the middle of it
                return
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            is_header = number == 1
            if not isinstance(record, dict) or not (is_header or "kind" in record):
                raise InputError(f"Line {number:,} of {path} is damaged.")
            yield record
