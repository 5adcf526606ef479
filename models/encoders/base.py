"""What every encoder provides. An *encoder* turns a picture, a sound or events into a network's input."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """The settings of an encoder. Its fields are plain numbers, strings and tuples, so a `.snn` file can hold them."""
