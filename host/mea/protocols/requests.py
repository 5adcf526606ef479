"""What a protocol asks for, checked where it enters: trains of pulses, and the marks that go into its log.

A *mark* is a labelled moment, such as the start of a block of trials. Whether a train is safe is for the safety layer
to say, when it is played.
"""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from numbers import Integral
from typing import Any

import numpy as np

from spikerig.support.errors import InputError
from spikerig.targets.mea.log import Record
from spikerig.targets.mea.pulses import Pulse, Train


def make_train(channels: int | Iterable[int], pulse: Pulse, count: int, hz: float | None) -> Train:
    """Return `count` repeats of `pulse` at the rate `hz`, on one channel or several."""
    listed = list(channels) if isinstance(channels, Iterable) and not isinstance(channels, str) else [channels]
    if not all(map(_is_integer, listed)):
        raise InputError(f"A train goes to the numbers of the stimulator's channels, not to {reprlib.repr(channels)}.")
    if not _is_integer(count):
        raise InputError(f"A train has a whole number of pulses, not {count!r}.")
    if not isinstance(pulse, Pulse):
        raise InputError(f'A pulse is written as in Pulse(-2, "uA", width_us=200), not as {reprlib.repr(pulse)}.')
    numbers = tuple(int(channel) for channel in listed)
    if count <= 1:
        return Train(numbers, pulse, int(count))
    if hz is None or not 0 < hz < math.inf:
        raise InputError(f"A train of {count:,} pulses needs a positive rate, such as hz=20.")
    return Train(numbers, pulse, int(count), period_us=1e6 / float(hz))


def as_trains(answer: object) -> list[Train]:
    """Return the trains in the `answer` of a loop's function, and refuse anything else.

    A number is not taken for a channel, or else a function that returned 0 or False for "nothing" would stimulate.
    """
    if answer is None:
        return []
    trains: list[Any] = list(answer) if isinstance(answer, list | tuple) else [answer]
    if not all(isinstance(train, Train) and isinstance(train.pulse, Pulse) for train in trains):
        raise InputError(
            f"The loop's function returned {reprlib.repr(answer)}. "
            "It must return None, a train such as tick.train(0), or a list of trains."
        )
    return trains


def describe_trains(trains: Iterable[Train]) -> list[Record]:
    """Return the `trains` that a loop's function asked for, as its log has them."""
    return [as_plain(asdict(train), "A train") for train in trains]


def make_mark(time: float, label: str, values: Mapping[str, Any]) -> Record:
    """Return the fields of a mark's record in the log."""
    if not isinstance(label, str) or not label:
        raise InputError(f'A mark needs a label, such as "probe", not {label!r}.')
    return {"time": time, "label": label, "values": as_plain(values, f"The mark {label!r}")}


def as_plain(values: Mapping[str, Any], owner: str) -> Record:
    """Return `values` as a log will give them back. `owner` begins the error if JSON cannot hold them."""
    try:
        plain: Record = json.loads(json.dumps(dict(values), default=_from_numpy))
    except (TypeError, ValueError) as error:
        raise InputError(f"{owner} can hold only numbers, strings, lists and dictionaries: {error}.") from None
    return plain


def _from_numpy(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
