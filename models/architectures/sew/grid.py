"""Choose the grid of each layer of a SEW ResNet: the values to which its weights are rounded for the chip.

A grid is given by its *clip*, the clipping limit: its values are evenly spaced from -clip to +clip. The quantiser may
change a clip that it is asked for, since the thresholds and biases must fit the chip too. So the model is quantised
once, and the clips that were really used are read off the result. Quantising with these clips later gives the same
grid, even after training has moved the weights.
"""

from __future__ import annotations

from collections.abc import Sequence

from spikerig.models import chips
from spikerig.models.architectures.sew.config import INPUT_BITS
from spikerig.models.architectures.sew.lowering import HEAD, PORT, weight_into
from spikerig.models.architectures.trainable import MAX_COARSE_BITS, Clips, largest_weight
from spikerig.models.ir.network import Network
from spikerig.models.quantization import quantize_uniformly
from spikerig.models.quantization.rounding import fitted_clip, least_squares_clip


def choose_clips(floats: Network, layer_names: Sequence[str], bits: int, wanted: Clips | None) -> Clips:
    """Return the clip of each layer and of the head.

    Args:
        floats: The model's float network.
        layer_names: The names of its layers.
        bits: The bits of each weight.
        wanted: The clips to ask the quantiser for, if any. At 5 bits or fewer, they are worked out afresh.
    """
    weight_max = largest_weight(bits)
    if bits <= MAX_COARSE_BITS:
        wanted = _least_error_clips(floats, [*layer_names, HEAD], weight_max)
    chip = quantize_uniformly(floats, bits, INPUT_BITS, wanted)

    # A population's gain is its number of integer units for one float unit. The clip is the largest integer weight,
    # converted back to float: weight_max * 2**exponent * (the source's gain) / (the target's gain).
    input_gain = float(chip.inputs[PORT].scale.max() / floats.inputs[PORT].scale.max())
    clips = {}
    for name in layer_names:
        (projection,) = floats.incoming[name]
        source_gain = input_gain if projection.source == PORT else 1
        delivered = weight_max * (2**chips.WEIGHT_EXPONENT * source_gain)
        clips[name] = delivered / chip.neurons[name].gain
    clips[HEAD] = weight_max / chip.neurons[HEAD].gain
    return clips


def _least_error_clips(floats: Network, names: Sequence[str], weight_max: int) -> Clips:
    """Return the clips that give the least squared rounding error. A layer whose weights are all zero gets none."""
    clips = {}
    for name in names:
        weight = weight_into(floats, name)
        if weight.any():
            clips[name] = fitted_clip(least_squares_clip(weight, weight_max), floats.neurons[name], weight_max)
    return clips
