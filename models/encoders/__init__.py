"""The encoders that a network can carry, with one module for each."""

from spikerig.models.encoders.base import Encoder

# The encoders that a file can hold, by the name that it stores.
ENCODERS: dict[str, type[Encoder]] = {}

__all__ = ["ENCODERS", "Encoder"]
