"""Tensors as Numba's kernels take them."""

from __future__ import annotations

import math
import weakref
from functools import lru_cache

import numpy as np
import torch

from spikerig.models.arrays import Array, aligned


def empty(*shape: int) -> torch.Tensor:
    """Return a float32 tensor in memory that an earlier step has finished with. New pages are slow to fill."""
    spare = _spare(math.prod(shape))
    memory = spare.pop() if spare else aligned((math.prod(shape),), np.float32)
    weakref.finalize(array := memory.reshape(shape), spare.append, memory).atexit = False
    return torch.from_numpy(array)


def release() -> None:
    """Give the spare memory back."""
    _spare.cache_clear()


@lru_cache(maxsize=64)
def _spare(size: int) -> list[Array]:
    return []


def rows(x: torch.Tensor, axis: int = 1) -> Array:
    """View a contiguous tensor as a matrix, whose rows hold all that is from `axis` on."""
    return x.detach().numpy().reshape(math.prod(x.shape[:axis]), -1)
