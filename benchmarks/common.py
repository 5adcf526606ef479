"""Images and models for the benchmarks, which need no download."""

import numpy as np
import torch
from sklearn.datasets import load_sample_images

from spikerig import Input
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.models.architectures.sew.model import SewResNet

N_CLASSES = 100


def photographs(n: int, shape: tuple[int, ...] = (3, 32, 32), seed: int = 0, shrink: int = 4) -> np.ndarray:
    """Return `n` random crops of scikit-learn's two photographs, whose sides are first divided by `shrink`."""
    photos = np.stack(load_sample_images().images)[:, ::shrink, ::shrink].transpose(0, 3, 1, 2)
    n_photos, _, photo_height, photo_width = photos.shape
    channels, height, width = shape
    choices = [n_photos, photo_height - height, photo_width - width]
    crops = []
    for photo, top, left in np.random.default_rng(seed).integers(0, choices, (n, 3)):
        crops.append(photos[photo, :channels, top : top + height, left : left + width])
    return np.stack(crops)


def random_model(name: str) -> SewResNet:
    """Return the SEW model `name`, untrained. Its batch norms have seen photographs, so that every layer fires."""
    torch.manual_seed(0)
    port = Input((3, 32, 32), kind="values", high=255, offset=120, scale=1 / 68)
    model = SewResNet(SewConfig(name), port, [str(i) for i in range(N_CLASSES)])
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # so that one batch sets the running statistics
            torch.nn.init.ones_(module.weight)
    with torch.no_grad():
        model(torch.tensor(photographs(16, seed=1)))
    return model.eval()
