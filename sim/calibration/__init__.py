"""The public `quantize`, which lends the engine to `models/quantization/` so that it can calibrate on samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from spikerig.models import quantization
from spikerig.models.ir.network import Network
from spikerig.sim.signals import Inputs, extent, shaped


def quantize(
    net: Network,
    chip: str = "loihi2",
    bits: int = 8,
    *,
    data: Inputs | None = None,
    input_bits: int | None = None,
    clip: Mapping[str, float] | None = None,
) -> Network:
    """Return the integer network that runs `net` on a chip."""
    if data is None:
        return quantization.quantize(net, chip, bits, input_bits=input_bits, clip=clip)
    _, n_steps = extent(shaped(net, data))
    rounded = quantization.quantize(replace(net, steps=n_steps), chip, bits, input_bits=input_bits, clip=clip)
    return replace(rounded, steps=net.steps)
