"""The public `quantize`, which lends the engine to `models/quantization/` so that it can calibrate on samples."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from spikerig.models import quantization
from spikerig.models.ir.network import Network
from spikerig.models.quantization.calibration import calibrate
from spikerig.models.quantization.samples import Samples
from spikerig.sim.backend import find_backend
from spikerig.sim.signals import Inputs, Signals, check_units, encode_port, shaped
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError


def quantize(
    net: Network,
    chip: str = "loihi2",
    bits: int = 8,
    *,
    data: Inputs | None = None,
    input_bits: int | None = None,
    clip: Mapping[str, float] | None = None,
) -> Network:
    """Return the integer network that runs `net` on a chip. `docs/quantising.md` says what may change in it.

    Args:
        net: A float network.
        chip: "loihi2", or "loihi1", which sends only spikes.
        bits: The width of a signed weight, from 2 to 8.
        data: Typical input, as for `spikerig.run`, on which the rounding is calibrated. It needs no labels. A few
            hundred samples are enough, and at most 1,024 are used.
        input_bits: An input of values is rounded to `2**input_bits` levels. More levels leave less room for the first
            layer's weights, so by default the two errors are balanced.
        clip: For any population, by name, the float weight that maps to the largest integer one. Each weight into
            that population is then clipped there, and rounded to the nearest integer.

    Raises:
        UnsupportedError: Rounding would ruin a layer, or a population's kind has no integer form. The message names it.

    Example:
        >>> on_chip = quantize(net, bits=4, data=x_train)
    """
    if data is None:
        return quantization.quantize(net, chip, bits, input_bits=input_bits, clip=clip)
    inputs = shaped(net, data)
    check_units(net, inputs)
    return calibrate(net, chip, bits, input_bits, clip, Samples(inputs, _simulate))


def _simulate(net: Network, inputs: Mapping[str, Array], record: Collection[str]) -> Signals:
    """Run `net` on the engine, or on the reference if it has a kind that the engine lacks."""
    signals = {name: encode_port(net, name, x) for name, x in inputs.items()}
    backend = find_backend("engine")
    try:
        backend.check(net)
    except UnsupportedError:
        backend = find_backend("reference")
    return signals | dict(backend.run(net, signals, list(record), voltages=False).activity)
