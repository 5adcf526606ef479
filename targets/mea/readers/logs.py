"""Gather what an experiment's log says was heard and done.

A *train* is a series of stimulation pulses. Time around each pulse is *blanked*: what the recorder hears then is logged
as an artefact, and not as a spike.
"""

from __future__ import annotations

import math
import os
from array import array
from typing import NamedTuple

import numpy as np

from spikerig.support.arrays import Array
from spikerig.support.notices import notify
from spikerig.targets.mea.dose import EARLY_S, Span, blanked
from spikerig.targets.mea.intervals import Intervals
from spikerig.targets.mea.log import Record, read_log, reading
from spikerig.targets.mea.pulses import Pulse, Train
from spikerig.targets.mea.readers.trains import Mark, SpikeTrains, Stimulus, split_by_channel


class LogContents(NamedTuple):
    """A log's `header`, its `spikes` with the stimuli and the marks, and the records of its `trials`."""

    header: Record
    spikes: SpikeTrains
    trials: list[Record]


def read_contents(path: str | os.PathLike[str]) -> LogContents:
    """Read the whole log at `path`, which may have been cut short."""
    with reading(path):
        header, records = read_log(path)
        gatherer = _Gatherer(header)
        for record in records:
            gatherer.add(record)
        return LogContents(header, gatherer.spike_trains(), gatherer.trials)


class _Onset(NamedTuple):
    """One pulse of a train: its `time`, its `stimuli` on each channel, and the time that it `blanks`."""

    time: float
    stimuli: list[Stimulus]
    blanks: Span


class _Gatherer:
    """Takes a log's records one at a time."""

    def __init__(self, header: Record) -> None:
        self.trials: list[Record] = []
        self._header = header
        self._names = [str(name) for name in header["electrodes"]]
        self._times = array("d")
        self._electrodes = array("i")
        self._artefacts = array("d")
        self._onsets: list[_Onset] = []
        self._marks: list[Mark] = []
        self._last_spike = -math.inf
        self._known_times = [float(header["time"])]  # at which the rig was recording

    def add(self, record: Record) -> None:
        match record["kind"]:
            case "spikes":
                if len(record["times"]) != len(record["electrodes"]):
                    raise ValueError("a record has more or fewer times than electrodes")
                self._times.extend(record["times"])
                self._electrodes.extend(record["electrodes"])
                self._last_spike = max([self._last_spike, *record["times"]])
            case "artefacts":
                self._artefacts.extend(record["times"])
            case "train":
                self._add_train(record)
            case "stopped":  # the pulses that were still to come were never given
                self._onsets = [onset for onset in self._onsets if onset.time <= record["time"]]
            case "disarmed":
                notify(f"The rig was disarmed at {record['time']:,.2f} s. The reason was: {record['reason']}")
            case "mark":
                self._marks.append(Mark(float(record["time"]), str(record["label"]), dict(record["values"])))
            case "trial":
                self.trials.append({key: record[key] for key in ("start", "stop", "pattern")})
            case "end" if "loop" in self._header:
                self._known_times.append(self._header["time"] + record["ticks"] * self._header["loop"]["tick"])
        match record["kind"]:
            case "trial" | "listen" | "probe":
                self._known_times.append(float(record["stop"]))
            case "train" | "stopped" | "mark" | "loop_end" | "disarmed" | "end" if "time" in record:
                self._known_times.append(float(record["time"]))

    def spike_trains(self) -> SpikeTrains:
        """Return all that was gathered."""
        times = np.frombuffer(self._times)
        electrodes = np.frombuffer(self._electrodes, np.intc)
        if len(electrodes) and not 0 <= electrodes.min() <= electrodes.max() < len(self._names):
            raise ValueError("a spike is on an electrode that the header does not have")
        known = list(self._known_times)
        for heard in (times, np.frombuffer(self._artefacts)):
            if len(heard):
                known += [heard.min(), heard.max()]
        onsets = sorted(self._onsets, key=lambda onset: onset.time)
        return SpikeTrains(
            format="Log of spikerig",
            trains=split_by_channel(times, electrodes, len(self._names)),
            names=self._names,
            known_times=(min(known), max(known)),
            invalid=self._blanked_stretches(),
            stimuli=[stimulus for onset in onsets for stimulus in onset.stimuli],
            marks=sorted(self._marks, key=lambda mark: mark.time),
        )

    def _add_train(self, record: Record) -> None:
        rig = self._header["rig"]
        start = record["time"]
        train = Train(record["channels"], Pulse(**record["pulse"]), record["count"], record["period_us"])
        # Blanking begins `EARLY_S` before a pulse, to allow for error between the rig's clock and the recorder's.
        # But a closed loop fires in answer to spikes that it has just logged, and those must stay valid. So the blanked
        # time starts no earlier than the last logged spike, which that error can put up to `EARLY_S` after the pulse.
        heard_until = min(self._last_spike, start + EARLY_S)
        spans = blanked(train, start, rig["timing"]["blank"])
        for time, span in zip(train.onsets(start), spans, strict=True):
            stimuli = [Stimulus(time, channel, rig["wiring"][str(channel)], train.pulse) for channel in train.channels]
            self._onsets.append(_Onset(time, stimuli, Span(max(span.start, heard_until), span.stop)))

    def _blanked_stretches(self) -> Array:
        """Return a row of start and stop for each blanked stretch.

        The rig blanks for longer when the stimulator lags. The log shows that only by the times of its artefacts.
        """
        blanks = Intervals([onset.blanks for onset in self._onsets])
        artefacts = np.array(self._artefacts)
        # Extend each stretch to the last artefact that came after it began, and before the next one did.
        last_begun = np.searchsorted(blanks.starts, artefacts, "right") - 1
        has_stretch = last_begun >= 0
        np.maximum.at(blanks.stops, last_begun[has_stretch], artefacts[has_stretch])
        return np.column_stack([blanks.starts, blanks.stops])
