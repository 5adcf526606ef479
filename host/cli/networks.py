"""Load the network that a command names, and quantise it as `--chip` and `--bits` ask."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from spikerig.models.ir.network import Network
    from spikerig.models.ir.readout import Readout
    from spikerig.sim.signals import Inputs

_DEFAULT_CHIP = "loihi2"
_DEFAULT_BITS = 8


def read_network(
    path: Path,
    dt: float | None = None,
    input_range: tuple[float, float] | None = None,
    chip: str | None = None,
    bits: int | None = None,
    *,
    reset: str | None = None,
    source: str | None = None,
    readout: str | None = None,
    beside: Path | None = None,
) -> Network:
    """Load a file or a run's folder. Most arguments are the values of the options with the same names.

    `beside` is another network that the command reads with the same options. Options that describe a NIR graph are
    refused for any other file, unless that other network is one.
    """
    from spikerig.host.interchange import load
    from spikerig.host.learning.runs import Run

    if beside and _is_nir(beside) and not _is_nir(path):
        input_range = reset = source = None
    if path.is_dir() and not (input_range or reset or source):
        return with_readout(Run.open(path).network(chip, bits), readout)
    net = load(path, dt, reset=reset, source=source, input_range=input_range)
    return quantize_if_asked(with_readout(net, readout), chip, bits)


def with_readout(net: Network, readout: str | None) -> Network:
    """Apply `--readout` to `net`, which refuses a rule that does not exist."""
    if readout is None:
        return net
    return replace(net, readout=cast("Readout", readout))


def _is_nir(path: Path) -> bool:
    return path.suffix.lower() == ".nir"


def quantize_if_asked(net: Network, chip: str | None, bits: int | None, data: Inputs | None = None) -> Network:
    """Apply `--chip` and `--bits` to `net`, and calibrate on any `data`.

    Without `bits`, an integer network is only checked against the chip.
    """
    from spikerig.models.quantization import check_chip
    from spikerig.sim.calibration import quantize

    if net.integer and bits is None:
        check_chip(net, chip or _DEFAULT_CHIP)
        return net
    if chip is None and bits is None:
        return net
    return quantize(net, chip or _DEFAULT_CHIP, _DEFAULT_BITS if bits is None else bits, data=data)
