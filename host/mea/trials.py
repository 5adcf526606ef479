"""Trials: a pattern of pulses goes to a culture, and the spikes that it evokes are counted."""

from __future__ import annotations

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from spikerig.models.arrays import Array, as_finite, is_whole
from spikerig.models.errors import InputError
from spikerig.models.files import atomic_write, check_version
from spikerig.sim.recording import read_npz
from spikerig.targets.mea.log import Log, Record
from spikerig.targets.mea.rig import Rig
from spikerig.targets.mea.rigfile import Timing

VERSION = 1
_BINS = 4  # in a window: early and late spikes say different things


@dataclass(frozen=True)
class Trials:
    """One row for each trial: its class, the pulses that it gave, and the spikes that it counted.

    A gate's class is 2 * x1 + x2. Counts run over the electrodes, once for each bin of time.
    """

    classes: Array
    stimuli: Array
    counts: Array

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, rows: slice) -> Trials:
        return Trials(self.classes[rows], self.stimuli[rows], self.counts[rows])


class Subject(ABC):
    """A culture that takes patterns. A pattern is (slots, channels), and says where a pulse goes in each slot."""

    def __init__(self, electrodes: Sequence[str], n_channels: int, timing: Timing) -> None:
        self.electrodes, self.n_channels, self.timing = tuple(electrodes), n_channels, timing
        self.slot_s = 2 * timing.blank

    @abstractmethod
    def present(self, pattern: Array) -> Array:
        """Run one trial, and return its counts."""

    def _n_windows(self, pattern: Array) -> int:
        return 1 + math.ceil(round((len(pattern) - 1) * self.slot_s / self.timing.window, 9))

    def _count(self, pattern: Array, since_start: Array, electrodes: Array) -> Array:
        bins, n_bins = np.floor(since_start / self.timing.window * _BINS), self._n_windows(pattern) * _BINS
        # Blank every slot, with a pulse or without, or else the blanking itself would give the stimulus away.
        is_blanked = (since_start < len(pattern) * self.slot_s) & (since_start % self.slot_s < self.timing.blank)
        kept, size = (bins >= 0) & (bins < n_bins) & ~is_blanked, len(self.electrodes)
        return np.bincount((bins * size + electrodes)[kept].astype(int), minlength=n_bins * size)


class LiveSubject(Subject):
    """The culture on an armed rig."""

    def __init__(self, rig: Rig, log: Log) -> None:
        super().__init__(rig.source.electrodes, len(rig.channels), rig.file.timing)
        self._rig, self._log, self._rested_at = rig, log, rig.clock.now()

    def present(self, pattern: Array) -> Array:
        rig = self._rig
        start = self._give(pattern[0], self._rested_at)
        for i, slot in enumerate(pattern[1:], 1):
            self._give(slot, start + i * self.slot_s)
        stop = start + self._n_windows(pattern) * self.timing.window
        if stop > rig.source.end:
            raise InputError("The rig's recording ends before the experiment does: ask for fewer trials.")
        rig.wait_until(stop)
        rig.confirm()  # so that a lost recorder cannot pass for a silent culture
        times, electrodes, _ = rig.read()
        self._log.write("trial", start=start, stop=stop, pattern=pattern.astype(int).tolist())
        self._rested_at = stop + self.timing.interval - self.timing.window
        return self._count(pattern, times - start, electrodes)

    def _give(self, slot: Array, when: float) -> float:
        rig = self._rig
        channels = [channel for channel, is_on in zip(rig.channels, slot, strict=True) if is_on]
        rig.wait_until(when)
        rig.clock.wait_until(rig.stimulator.ready_at(channels))
        return rig.fire(channels) if channels else rig.clock.now()


class LogEndedError(InputError):
    """A log holds no further trial."""


class LoggedSubject(Subject):
    """The culture as a log has it. Each response is counted again from the logged spikes."""

    def __init__(self, header: Record, records: Iterator[Record]) -> None:
        rig = header["rig"]
        super().__init__(header["electrodes"], len(rig["wiring"]), Timing.model_construct(**rig["timing"]))
        self._records, self.n_trials = records, 0

    def present(self, pattern: Array) -> Array:
        times, electrodes = [], []
        for record in self._records:
            if record["kind"] == "spikes":
                times += record["times"]
                electrodes += record["electrodes"]
            elif record["kind"] == "trial":
                if not np.array_equal(record["pattern"], pattern):
                    raise InputError(f"Trial {self.n_trials:,} of the log has another stimulus than its experiment.")
                self.n_trials += 1
                return self._count(pattern, np.array(times) - record["start"], np.array(electrodes))
        raise LogEndedError(f"The log ends after {self.n_trials:,} trials, before its first calibration does.")


def read_trials(path: str | os.PathLike[str]) -> tuple[Trials, str]:
    """Read a gate's trials from an .npz file. Also return what it says of the rig that they were made on."""
    arrays = read_npz(path)
    if not {"s", "r"} <= arrays.keys():
        raise InputError(f"{path} must hold the arrays s (trials, 2) of input bits and r (trials, electrodes).")
    check_version({"version": arrays["version"].tolist() if "version" in arrays else VERSION}, VERSION, path)
    bits, stimuli, counts = (as_finite(arrays.get(key, arrays["s"]), f"'{key}' in {path}") for key in "sor")
    if bits.shape[1:] != (2,) or not np.isin(bits, (0, 1)).all():
        raise InputError(f"'s' in {path} must be (trials, 2), and hold only 0 and 1.")
    if any(x.ndim != 2 or len(x) != len(bits) or not x.size for x in (stimuli, counts)):
        raise InputError(f"'o' and 'r' in {path} must each have one row for each of the {len(bits):,} trials.")
    if not is_whole(counts) or counts.min() < 0:
        raise InputError(f"'r' in {path} must hold counts of spikes.")
    return Trials(bits.astype(int) @ [2, 1], stimuli, counts), str(arrays.get("rig", ""))


def write_trials(path: str | os.PathLike[str], trials: Trials, rig: str) -> None:
    """Write what `read_trials` reads."""
    bits = np.stack(np.divmod(trials.classes, 2), axis=1)
    with atomic_write(path) as file:
        np.savez_compressed(file, version=VERSION, s=bits, o=trials.stimuli, r=trials.counts, rig=rig)
