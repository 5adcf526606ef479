"""Find the columns of a table that has a row for each spike, and the unit of its times."""

from __future__ import annotations

import csv
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from spikerig.support.delimited import DELIMITERS, HEAD_ROWS, LONGEST_HEAD_LINE
from spikerig.support.errors import InputError
from spikerig.support.notices import notify

_UNITS = {
    1.0: ("s", "sec", "secs", "second", "seconds"),
    1e3: ("ms", "msec", "millisecond", "milliseconds"),
    1e6: ("us", "\N{GREEK SMALL LETTER MU}s", "usec", "microsecond", "microseconds"),
    1e9: ("ns", "nanosecond", "nanoseconds"),
    1 / 60: ("min", "minute", "minutes"),
}
_TICKS_PER_SECOND = {name: ticks for ticks, names in _UNITS.items() for name in names}
_SAMPLING_RATE = re.compile(r"(?P<number>\d+\.?\d*) ?(?P<kilo>k?)hz")

# These match a title in lower case, with all but its letters and digits removed.
_TIME_TITLE = re.compile(
    rf"(spike|spk|peak)?(t|ts|times?|timestamps?|samples?|sampleindex|frames?|frameno)"
    rf"(in)?(?P<unit>{'|'.join(_TICKS_PER_SECOND)}|samples|frames)?"
)
_LABEL = r"(label|name|id|number|no|index|idx)?"
_CHANNEL_TITLES = [  # in order of preference
    re.compile(r"(electrode|channel)(label|name)"),
    re.compile(rf"(electrodes?|elec){_LABEL}"),
    re.compile(rf"(channels?|chan|ch){_LABEL}"),
    re.compile(rf"(spike)?(units?|neurons?|cells?|clusters?|senders?){_LABEL}"),
]
_WELL_TITLES = [re.compile(r"well(label|name)"), re.compile(rf"well{_LABEL}")]
_TRIAL_TITLE = re.compile(rf"(trial|sweep|segment|recording|session|plate){_LABEL}")
_BRACKETED = re.compile(r"[(\[]([^()\[\]]*)[)\]]\s*$")
_SPACED_TITLE = re.compile(r"[^\s#(\[]+(?:\s*[(\[][^()\[\]]*[)\]])?")  # a word, with any unit in brackets after it


@dataclass(frozen=True)
class Header:
    """Where a table keeps what.

    Attributes:
        titles: The header's cells.
        time: The index of the column of times.
        channel: The index of the column that names each spike's channel.
        well: The index of the column of wells, if there is one.
        unit: The unit that the title of the times states, which may be unknown or empty.
    """

    titles: Sequence[str]
    time: int
    channel: int
    well: int | None = None
    unit: str = ""


def ticks_per_second(unit: str) -> float | None:
    """Return how many of `unit` make a second, or None if it is unknown. A rate such as "20 kHz" means samples."""
    unit = unit.strip().casefold()
    rate = _SAMPLING_RATE.fullmatch(unit)
    if not rate:
        return _TICKS_PER_SECOND.get(unit)
    hertz = float(rate["number"]) * (1000 if rate["kilo"] else 1)
    return hertz if 0 < hertz < math.inf else None


def find_header(file: TextIO) -> Header | None:
    """Find the first line near the top of `file` that has a column of times and one of channels."""
    for _ in range(HEAD_ROWS):
        line = file.readline(LONGEST_HEAD_LINE)
        for delimiter in DELIMITERS:
            header = as_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if header:
                return header
    return None


def spaced_header(line: str) -> Header | None:
    """Read a `line` such as "# time (s) channel", whose titles only spaces keep apart."""
    return as_header(_SPACED_TITLE.findall(line))


def as_header(titles: Sequence[str]) -> Header | None:
    """Return what the `titles` mean, or None unless they have a time and a channel."""
    plain = [unicodedata.normalize("NFKC", title) for title in titles]  # brackets may be full-width ones
    words = [re.sub(r"[\W_]", "", _BRACKETED.sub("", title).casefold()) for title in plain]
    times = _matching([_TIME_TITLE], words)
    channels = _matching(_CHANNEL_TITLES, words)
    if not times or not channels:
        return None

    # Where a table has the time twice, as in samples and in seconds, take the one whose unit is known.
    units = {column: _stated_unit(plain[column], words[column]) for column in times}
    times = [column for column in times if ticks_per_second(units[column])] or times
    if len(times) > 1 and len({ticks_per_second(units[column]) for column in times}) < len(times):
        raise InputError(f"It has several columns of times ({_listed(titles, times)}): keep one.")
    channel, *others = channels
    if any(words[other] == words[channel] for other in others):
        raise InputError(f"It has several columns called '{titles[channel]}': keep one.")

    if others:
        notify(f"Spikes are grouped by the column '{titles[channel]}', and not by {_listed(titles, others)}.")
    trials = _matching([_TRIAL_TITLE], words)
    if trials:
        notify(f"The column {_listed(titles, trials)} is not read, so all times are taken to be on one clock.")
    wells = _matching(_WELL_TITLES, words)
    return Header(titles, times[0], channel, wells[0] if wells else None, units[times[0]])


def _matching(patterns: Sequence[re.Pattern[str]], words: Sequence[str]) -> list[int]:
    """Return the indices of the `words` that match, with those that match an earlier pattern first."""
    found = [index for pattern in patterns for index, word in enumerate(words) if pattern.fullmatch(word)]
    return list(dict.fromkeys(found))


def _stated_unit(title: str, word: str) -> str:
    """Return the unit in a title such as "Time (ms)" or "time_ms". The plural "times" states none."""
    bracketed = _BRACKETED.search(title)
    if bracketed:
        return bracketed[1].strip()
    if re.search(r"sample|frame", word):
        return "samples"
    last_word = re.split(r"[\W_]+", title.strip().casefold())[-1]
    if last_word in _TICKS_PER_SECOND:
        return last_word
    match = _TIME_TITLE.fullmatch(word)
    joined = match["unit"] if match else None  # as in "timeMs"
    return joined if joined and joined != "s" else ""


def _listed(titles: Sequence[str], columns: Sequence[int]) -> str:
    return " or ".join(f"'{titles[column]}'" for column in columns)
