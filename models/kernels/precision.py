"""Say where computing in fewer bits is quicker, and keep torch from it where the numbers must be the chip's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from spikerig.support.llvm import cpu_has


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether `device` multiplies in bfloat16 by itself. Where torch emulates that, it is many times slower."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return cpu_has("avx512bf16")


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Within this context, float32 tensors on `device` are computed with all their bits.

    It turns off a caller's autocast to bfloat16 and, on a GPU, the TF32 format in which cuDNN convolves by default.
    Their mantissas have 8 and 11 bits, which would disturb weights that are already quantised for the chip.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            cudnn = torch.backends.cudnn
            # `flags` would reset these three if they were not passed.
            without_tf32 = cudnn.flags(
                enabled=cudnn.enabled, benchmark=cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False
            )
            stack.enter_context(without_tf32)
        yield
