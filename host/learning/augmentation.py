"""Data augmentation: random changes to pictures, which keep a model from overfitting its training set.

A batch of pictures is (samples, C, H, W), or (samples, steps, C, H, W) if each sample is a sequence of frames.
The changes are made on the device that holds the batch, and draw on torch's global random numbers.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from spikerig.host.data.datasets import Dataset
from spikerig.host.learning.recipe import Recipe
from spikerig.support.errors import InputError

# By default, a picture is shifted by up to a twelfth of its shorter side. Shifts slow learning down, so they pay only
# in a run that is long enough to overfit.
_SIDE_PER_SHIFT = 12
_MIN_EPOCHS_TO_SHIFT = 20
_AUTOAUGMENT_GROUP = 8  # pictures that share a draw of the policy, so that each operation works on a batch
_MAX_AUTOAUGMENT_GROUPS = 16  # a GPU takes as long for a small group as for a large one
_GREY = 128  # what AutoAugment fills in where it has moved a picture away


def with_picture_settings(recipe: Recipe, data: Dataset) -> Recipe:
    """Return `recipe` with its `shift` and `flip` chosen for `data`. Refuse augmentation that does not fit it."""
    height, width = data.train.x.shape[-2:]
    shorter_side = min(height, width)
    shift = recipe.shift
    if shift is None:
        shift = shorter_side // _SIDE_PER_SHIFT if recipe.epochs >= _MIN_EPOCHS_TO_SHIFT else 0
    if shift >= shorter_side:
        raise InputError(f"A shift of {shift} would move a {width}x{height} image out of sight.")
    if recipe.autoaugment and not _has_byte_images(data):
        raise InputError("AutoAugment takes grey or colour images of bytes, from 0 to 255: pass --no-autoaugment.")
    if recipe.teacher and not _has_byte_images(data):
        raise InputError("A teacher takes grey or colour images of bytes, from 0 to 255: leave --teacher out.")
    flip = data.mirrors if recipe.flip is None else recipe.flip
    return replace(recipe, shift=shift, flip=flip)


def augment_pictures(pictures: Tensor, recipe: Recipe) -> Tensor:
    """Return a batch of `pictures` with the random changes that `recipe` asks for."""
    pictures = shift_and_flip(pictures, recipe.shift or 0, bool(recipe.flip))
    if recipe.autoaugment:
        from torchvision.transforms import v2

        policy = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10, fill=_GREY)
        group_size = max(_AUTOAUGMENT_GROUP, len(pictures) // _MAX_AUTOAUGMENT_GROUPS)
        pictures = torch.cat([policy(group) for group in pictures.split(group_size)])
    return pictures


def shift_and_flip(pictures: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each picture by up to `shift` pixels each way, with edge padding. With `flip`, mirror half of them."""
    if not shift and not flip:
        return pictures
    height, width = pictures.shape[-2:]
    device = pictures.device
    one_per_picture = (len(pictures),) + (1,) * (pictures.ndim - 1)

    def shifted(positions: Tensor) -> Tensor:
        """Return the row or column that each position is read from, in each picture."""
        offsets = torch.randint(-shift, shift + 1, one_per_picture, device=device)
        return (positions + offsets).clamp(0, len(positions) - 1)

    rows = shifted(torch.arange(height, device=device)[:, None])
    columns = shifted(torch.arange(width, device=device))
    if flip:
        stays = torch.rand(one_per_picture, device=device) < 0.5
        columns = torch.where(stays, columns, width - 1 - columns)
    pictures = pictures.gather(-2, rows.expand(pictures.shape))
    return pictures.gather(-1, columns.expand(pictures.shape))


def _has_byte_images(data: Dataset) -> bool:
    """Tell whether the samples are still images, grey or in colour, whose pixels are bytes that go up to 255."""
    x = data.train.x
    is_grey_or_colour = x.ndim == 4 and x.shape[1] in (1, 3)
    return is_grey_or_colour and x.itemsize == 1 and data.port().high == 255
