"""Divide `--input` or `--data` into samples that the quantiser calibrates on, and others that measure the result."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spikerig.host.cli.samples import read_samples
from spikerig.support.errors import InputError
from spikerig.support.text import counted

if TYPE_CHECKING:
    from spikerig.models.ir.network import Network
    from spikerig.sim.signals import Inputs
    from spikerig.support.arrays import Array

_MOST_SAMPLES = 1000  # of a data set, for each of the two purposes
_FEWEST_TO_DIVIDE = 10
_HELD_OUT_SHARE = 0.2


class Calibration(NamedTuple):
    """The samples for quantising.

    Attributes:
        fitted: Those to calibrate on, if any.
        measured: Those on which to compare the integer network with the float one, if any.
        description: Which samples these are, in words.
        lengths: The number of steps of each measured sample, if they differ and are padded.
    """

    fitted: Inputs | None = None
    measured: Inputs | None = None
    description: str = ""
    lengths: Array | None = None

    @property
    def measures_what_it_fits(self) -> bool:
        """Whether there were too few samples to keep any apart."""
        return self.fitted is not None and self.fitted is self.measured


def calibration_samples(net: Network, input_file: Path | None, data: str | None) -> Calibration:
    """Read the value of `--input` or `--data` for `net`. A data set's test split is never calibrated on."""
    if input_file and data:
        raise InputError("Give --input or --data, not both.")
    if data:
        return _from_data(net, data)
    if input_file:
        return _from_file(net, input_file)
    return Calibration()


def _from_data(net: Network, name: str) -> Calibration:
    from spikerig.host.data.sequences import read_for

    data = read_for(net, name)
    if _is_only_a_test_split(Path(name)):
        test = data.test.at_most(_MOST_SAMPLES)
        description = f"{name} has only a test split, so the quantiser was not calibrated."
        return Calibration(None, test.padded(), description, test.lengths)
    if not data.has_test_split and len(data.train.y) < _FEWEST_TO_DIVIDE:
        return _undivided(data.train.padded(), len(data.train.y), name)._replace(lengths=data.train.lengths)

    others = "its test split" if data.has_test_split else "the fifth of it that is held out"
    divided = data.divided()
    fitted = divided.train.at_most(_MOST_SAMPLES).padded()
    test = divided.test.at_most(_MOST_SAMPLES)
    description = f"Calibrated on {counted(len(fitted), 'training sample')} of {name}, and measured on {others}."
    return Calibration(fitted, test.padded(), description, test.lengths)


def _is_only_a_test_split(path: Path) -> bool:
    if path.suffix.lower() != ".npz" or not path.is_file():
        return False
    with zipfile.ZipFile(path) as file:
        names = file.namelist()
    return "x_test.npy" in names and "x_train.npy" not in names


def _from_file(net: Network, path: Path) -> Calibration:
    import numpy as np

    from spikerig.sim.signals import by_port

    samples = read_samples(net, path, None, None, source=path)
    arrays = by_port(net, samples.inputs or {})
    n_samples = len(next(iter(arrays.values())))
    if n_samples < _FEWEST_TO_DIVIDE:
        return _undivided(arrays, n_samples, str(path))

    n_held_out = round(n_samples * _HELD_OUT_SHARE)
    is_held_out = np.random.default_rng(0).permutation(n_samples) < n_held_out
    fitted = {port: array[~is_held_out] for port, array in arrays.items()}
    measured = {port: array[is_held_out] for port, array in arrays.items()}
    division = f"Calibrated on {n_samples - n_held_out:,} of them, and measured on the other {n_held_out:,}."
    return Calibration(fitted, measured, f"{samples.description} {division}")


def _undivided(samples: Inputs, n_samples: int, origin: str) -> Calibration:
    description = f"Calibrated on {counted(n_samples, 'sample')} of {origin}, which is too few to hold any out."
    return Calibration(samples, samples, description)
