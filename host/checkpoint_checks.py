"""Check that an imported checkpoint is the model that was trained: by its batch norms, and on labelled data.

Several *variants* of ResNet have the same state-dict keys, so weights can load without complaint into the wrong one.
The variants are a ReLU ResNet, a Spiking ResNet, and a SEW (spike-element-wise) ResNet with each *join*. The join is
how a block combines its branch with its shortcut: "add", "and" or "iand".

To tell them apart, the weights are run as each variant. Its *misfit* is the relative distance between the means that
its batch norms then see and the running means that they stored in training. 0 is a perfect fit.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from scipy import stats

from spikerig.models.architectures.sew.config import JOINS
from spikerig.models.importers.batch_statistics import RELU, SPIKING, VARIANTS, misfit, noise_batches
from spikerig.models.importers.checkpoints import Checkpoint
from spikerig.models.importers.rebuilt_sew import RebuiltSew, has_official_layout
from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

if TYPE_CHECKING:
    from spikerig.host.data.datasets import Split

_GOOD_FIT = 0.33  # the misfit below which a variant explains the batch norms
_CLEARLY_WORSE = 1.5  # the requested variant is refused if its misfit is more than this many times the best
_MAX_IMAGE_VALUES = 2**19  # pixels x channels, summed over the images on which the batch norms are checked
_MIN_IMAGES = 2
_SIGNIFICANCE = 0.01  # a score with a p-value above this could come from guessing
_LOW_SCORE = 0.25  # a low accuracy is less than this share of the way from chance to perfection


class Score(NamedTuple):
    """A network's answers on labelled samples, by its readout rule.

    Attributes:
        value: The share of right answers or, for real targets, R².
        samples: The number of samples.
        chance: The probability that a guess is right. It is None for real targets.
    """

    value: float
    samples: int
    chance: float | None

    @property
    def is_guessing(self) -> bool:
        """Whether the accuracy is both low and not significantly above chance. Real targets are not judged."""
        if self.chance is None:
            return False
        is_low = self.value < self.chance + (1 - self.chance) * _LOW_SCORE
        n_correct = round(self.value * self.samples)
        p_value = stats.binom.sf(n_correct - 1, self.samples, self.chance)  # of guessing at least as many
        return is_low and bool(p_value > _SIGNIFICANCE)


def score_on(net: Network, samples: Split) -> Score:
    """Run `net` on the engine, and compare its answers with the labels of `samples`."""
    from spikerig.host.data.answers import score_split

    chance = None if samples.is_regression else 1 / net[net.output].size
    return Score(score_split(net, samples).value, len(samples.y), chance)


def check_variant(
    model: RebuiltSew, join: str, checkpoint: Checkpoint, path: Path, net: Network, images: Array | None
) -> bool:
    """Refuse a checkpoint that is not of a SEW ResNet with this join. Return whether its batch norms confirm it.

    Args:
        model: The SEW ResNet that was rebuilt from the checkpoint.
        join: The join with which it was rebuilt.
        checkpoint: The file's contents.
        path: The file, for errors.
        net: The network that was imported from `model`.
        images: A batch as the model takes it. If it is None, noise stands in for it.
    """
    if checkpoint.join:
        return False  # the file states its join, so there is nothing to infer
    architecture = checkpoint.architecture or ""
    if re.match(r"spiking_resnet\d", architecture):
        raise InputError(
            f"{path} holds a Spiking ResNet ({architecture}), and not a SEW one: give --model file.py:factory."
        )

    # Keys that are named as in the SEW paper's official code already show a SEW ResNet, so only the join is open.
    candidates = JOINS if has_official_layout(checkpoint.state) else VARIANTS
    batches = _test_batches(net, images)
    misfits = {}
    for variant in candidates:
        misfits[variant] = min(misfit(model, variant, batch, net.steps or 1) for batch in batches)
    best = min(misfits, key=lambda variant: misfits[variant])

    best_fits_well = misfits[best] < _GOOD_FIT
    if best_fits_well and misfits[join] > _CLEARLY_WORSE * misfits[best]:
        raise _wrong_variant_error(path, join, best, misfits, on_noise=images is None)
    is_confirmed = best_fits_well and best == join
    claims_relu = re.match(r"resnet\d", architecture) and not checkpoint.steps
    if claims_relu and not is_confirmed:
        raise InputError(f"{path} holds a ReLU ResNet ({architecture}), which has no spiking neurons to import.")
    return is_confirmed


def _test_batches(net: Network, images: Array | None) -> list[torch.Tensor]:
    """Return the batches on which to measure the misfit. Frames in time count as separate images."""
    (port,) = net.inputs.values()
    if images is None:
        return noise_batches(port.shape)
    n_images = max(_MAX_IMAGE_VALUES // port.size, _MIN_IMAGES)
    stills = images.reshape(-1, *port.shape)
    return [torch.tensor(stills[:n_images])]


def _wrong_variant_error(path: Path, join: str, best: str, misfits: Mapping[str, float], on_noise: bool) -> InputError:
    if best == RELU:
        found = "a ReLU ResNet"
        advice = "It has no spiking neurons to import."
    elif best == SPIKING:
        found = "a Spiking ResNet, which adds its shortcut before the neuron"
        advice = "For that, give --model file.py:factory."
    else:
        found = f"the join '{best}'"
        advice = f"Give --join {best}, and check --neuron and --steps."
    if on_noise:
        advice += " This was measured on noise: --data measures it on your images."
    return InputError(
        f"{path} was not trained as a SEW ResNet with the join '{join}': its batch norms' means are "
        f"{misfits[join]:.0%} off for that, and {misfits[best]:.0%} for {found}. {advice}"
    )
