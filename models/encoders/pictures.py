"""The encoder for pictures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from spikerig.models.encoders.base import Encoder
from spikerig.support.arrays import Array, Shape, as_count, as_shape
from spikerig.support.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

PILLOW_MODES = {1: "L", 3: "RGB"}  # by the number of channels


@dataclass(frozen=True, kw_only=True)
class Resize(Encoder):
    """Turns a picture of any size and mode into bytes of (channels, height, width).

    Attributes:
        channels: 1 for grey, or 3 for colour.
        height: The result's height in pixels.
        width: Its width.
        by_rows: Whether the picture is a sequence, with one row of every channel at each step.
    """

    takes = "pictures"

    channels: int
    height: int
    width: int
    by_rows: bool = False

    def __post_init__(self) -> None:
        self._set(
            channels=as_count(self.channels, "A picture's number of channels", 1),
            height=as_count(self.height, "A picture's height", 1),
            width=as_count(self.width, "A picture's width", 1),
            by_rows=bool(self.by_rows),
        )
        if self.channels not in PILLOW_MODES:
            raise InputError(f"Images have 1 or 3 channels, but the network takes shape {self.picture_shape}.")
        as_shape(self.picture_shape)

    @classmethod
    def to(cls, shape: Shape) -> Resize:
        """Return the encoder for a network whose input has `shape`."""
        if len(shape) != 3:
            raise InputError(f"Images have 1 or 3 channels, but the network takes shape {shape}.")
        channels, height, width = shape
        return cls(channels=channels, height=height, width=width)

    @property
    def picture_shape(self) -> Shape:
        """The (channels, height, width) that pictures are resized to."""
        return (self.channels, self.height, self.width)

    @property
    def shape(self) -> Shape:
        return (self.channels * self.width,) if self.by_rows else self.picture_shape

    @property
    def value_range(self) -> tuple[float, float]:
        return 0, 255

    def describe(self) -> str:
        colours = "red, green and blue planes" if self.channels == 3 else "grey (0.299 R + 0.587 G + 0.114 B)"
        rows = " Give one row of each plane at each step, from the top down." if self.by_rows else ""
        return (
            f"Turn the picture upright, put it on white, and convert it to {colours} from 0 to 255. "
            f"Stretch all of it to {self.width}x{self.height} pixels with Pillow's bicubic filter.{rows}"
        )

    def encode(self, picture: Image) -> Array:
        """Return the pixels of an upright picture that has 8 or 16 bits."""
        from PIL import Image

        if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            background = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(background, picture.convert("RGBA"))
        picture = picture.convert(PILLOW_MODES[self.channels]).resize((self.width, self.height))
        return self.laid_out(np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1))

    def laid_out(self, pixels: Array) -> Array:
        """Return pixels of (..., channels, height, width) as they are or, with `by_rows`, as a row for each step."""
        if not self.by_rows:
            return pixels
        return pixels.swapaxes(-3, -2).reshape(*pixels.shape[:-3], self.height, *self.shape)
