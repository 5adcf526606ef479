"""Choose the grid of each population of a recurrent model: the values to which its weights are rounded for the chip.

A grid is given by its *clip*, the float weight that becomes the largest integer one. A population's *gain* is its
number of integer units in one float unit. If the worst-case current does not fit the chip, the quantiser lowers the
gain by as much as the weights of the moment need. Such a grid would move with every step of training. So each clip is
made wide enough that the gain need not be lowered, even after the weights have grown a little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from spikerig.models.architectures.recurrent.config import input_bits
from spikerig.models.architectures.recurrent.lowering import PORT
from spikerig.models.architectures.trainable import MAX_COARSE_BITS, Clips, Grid, largest_weight
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.quantization import quantize_uniformly
from spikerig.models.quantization.rounding import fitted_clip, least_squares_clip

_ROOM_TO_GROW = 1.1  # the factor by which the weights may still grow without changing their grid
_WIDENING = 1.2
_MOST_WIDENINGS = 60


def to_integers(floats: Network, bits: int, clip: Clips | None) -> Network:
    """Return the integer network of a model's float network."""
    return quantize_uniformly(floats, bits, input_bits(floats.inputs[PORT]), clip)


def choose_clips(floats: Network, bits: int) -> Clips:
    """Return the clip of each population of a model's float network."""
    weight_max = largest_weight(bits)
    wanted = {}
    for name in floats.neurons:
        weights = np.concatenate([projection.weight.ravel() for projection in floats.incoming[name]])
        is_coarse = bits <= MAX_COARSE_BITS
        wanted[name] = least_squares_clip(weights, weight_max) if is_coarse else float(np.abs(weights).max())

    grown = replace(floats, projections=[replace(p, weight=p.weight * _ROOM_TO_GROW) for p in floats.projections])
    for _ in range(_MOST_WIDENINGS):
        clips = {name: fitted_clip(clip, floats.neurons[name], weight_max) for name, clip in wanted.items()}
        chip = to_integers(grown, bits, clips)
        too_narrow = []
        for name, clip in clips.items():
            finest = min(_weight_step(floats, chip, projection) for projection in chip.incoming[name])
            if not math.isclose(finest * weight_max, clip, rel_tol=1e-6):
                too_narrow.append(name)
        if not too_narrow:
            break
        for name in too_narrow:
            wanted[name] *= _WIDENING
    return clips


def grid_between(floats: Network, chip: Network, source: str, targets: Sequence[str], bits: int, like: Tensor) -> Grid:
    """Return the grid of the weights from a `source` into the neurons of some `targets`, in the integer network `chip`.

    Its steps are a column, with the type and the device of the tensor `like`.
    """
    steps = []
    for target in targets:
        projection = next(each for each in chip.incoming[target] if each.source == source)
        steps += [_weight_step(floats, chip, projection)] * chip[target].size
    return Grid(like.new_tensor(steps)[:, None], largest_weight(bits))


def input_gain(floats: Network, chip: Network) -> float:
    """Return the number of integer units that the port of the integer network `chip` emits for one float unit."""
    return float(chip.inputs[PORT].scale.max() / floats.inputs[PORT].scale.max())


def _weight_step(floats: Network, chip: Network, projection: Projection) -> float:
    """Return the float weight for which a weight of 1 stands, in a projection of the integer network `chip`."""
    source_gain = input_gain(floats, chip) if projection.source == PORT else 1.0
    return float(2.0**projection.exponent * source_gain / chip.neurons[projection.target].gain)
