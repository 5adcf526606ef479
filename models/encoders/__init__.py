"""The encoders that a network can carry, with one module for each kind of data."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from spikerig.models.encoders.base import Encoder
from spikerig.models.encoders.events import EventBins
from spikerig.models.encoders.log_mel import LogMel
from spikerig.models.encoders.pictures import Resize
from spikerig.models.encoders.signals import Delta, Signal
from spikerig.support.errors import InputError

# The encoders that a file can hold, by the name that it stores.
ENCODERS: dict[str, type[Encoder]] = {kind.__name__: kind for kind in (Resize, LogMel, Signal, Delta, EventBins)}

__all__ = ["ENCODERS", "Delta", "Encoder", "EventBins", "LogMel", "Resize", "Signal", "from_dict", "to_dict"]


def to_dict(encoder: Encoder) -> dict[str, Any]:
    """Return an encoder's name and fields, for JSON."""
    return {"type": type(encoder).__name__, **asdict(encoder)}


def from_dict(entry: Mapping[str, Any]) -> Encoder:
    """Make the encoder that `to_dict` described."""
    try:
        fields = dict(entry)
        return ENCODERS[fields.pop("type")](**fields)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        raise InputError(f"This is no encoder that this version of spikerig knows: {entry!r:.200}") from None
