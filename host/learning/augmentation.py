"""Random changes to a batch, made on the device that holds it."""

from __future__ import annotations

import torch
from torch import Tensor

from spikerig.host.learning.recipe import Recipe

_ALIKE = 8  # images that share a draw of AutoAugment's policy, so that each operation works on a batch


def augment(x: Tensor, y: Tensor, recipe: Recipe, n_classes: int) -> tuple[Tensor, Tensor]:
    """Return the changed samples and their targets: class numbers or, after Mixup, probabilities."""
    x = shift_and_flip(x, recipe.shift or 0, bool(recipe.flip))
    if recipe.autoaugment:
        from torchvision.transforms import v2

        policy = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10, fill=128)
        x = torch.cat([policy(group) for group in x.split(_ALIKE)])
    if recipe.mixup:
        share = float(torch.distributions.Beta(recipe.mixup, recipe.mixup).sample())
        x, y = (z.float().roll(1, 0).lerp(z.float(), share) for z in (x, torch.nn.functional.one_hot(y, n_classes)))
    return x, y


def shift_and_flip(x: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each sample by up to `shift` pixels, repeating its edge, and mirror half of them."""
    if not shift and not flip:
        return x
    lead = (len(x), *[1] * (x.ndim - 1))
    for axis in (-2, -1):
        n = x.shape[axis]
        places = torch.arange(n, device=x.device).view(n, *[1] * (-axis - 1))
        places = (places + torch.randint(-shift, shift + 1, lead, device=x.device)).clamp(0, n - 1)
        if flip and axis == -1:
            places = torch.where(torch.rand(lead, device=x.device) < 0.5, places, n - 1 - places)
        x = x.gather(axis, places.expand(x.shape))
    return x
