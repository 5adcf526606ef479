"""Integer convolutions on oneDNN, where its dense 8-bit products outrun the event-driven kernel."""

from __future__ import annotations

import platform
import sys
import threading
from functools import cache

import numpy as np
from llvmlite.binding import get_host_cpu_features
from threadpoolctl import threadpool_limits

from spikerig.models.arrays import Array
from spikerig.models.network import Network
from spikerig.models.projections import Conv

_NARROW = 32  # input channels
_features = cache(get_host_cpu_features)
_this_thread = threading.local()


def has_vnni() -> bool:
    """Tell whether the CPU has x86's 8-bit dot product."""
    return bool(_features().get("avx512vnni") or _features().get("avxvnni"))


def is_available() -> bool:
    """Tell whether this is an x86 CPU for which oneDNN has 8-bit kernels."""
    return platform.machine() in ("x86_64", "AMD64") and sys.platform != "darwin" and bool(_features().get("avx2"))


def suits(net: Network, conv: Conv) -> bool:
    """Tell whether oneDNN is exact and faster. Without VNNI, it is faster only on narrow layers."""
    return _is_exact(net, conv) and _is_common(conv) and (has_vnni() or conv.weight.shape[1] <= _NARROW)


def _is_common(conv: Conv) -> bool:
    """Keep to the shapes that every ResNet has. On a strided 1x1 of 8 channels, oneDNN's threads give wrong sums."""
    n_out, n_in, *kernel = conv.weight.shape
    is_plain = kernel == [3, 3] and conv.padding == conv.dilation == (1, 1) and conv.stride in ((1, 1), (2, 2))
    return is_plain and n_out % 16 == n_in % 16 == 0


def _is_exact(net: Network, conv: Conv) -> bool:
    """Tell whether oneDNN gives exact sums on any CPU.

    Without VNNI it adds pairs of products in 16 bits, which inputs up to 127 cannot overflow. Its result is
    float32, which holds every sum that an integer network is proven to stay within.
    """
    if not (net.integer and conv.groups == 1):
        return False
    low, high = net.ranges[conv.source]
    return bool(low >= 0 and high <= 127 and conv.weight.min() >= -128 and conv.weight.max() <= 127)


class Convolution:
    """Gives the (rows, target size) float32 drive that (rows, source size) bytes cause."""

    def __init__(self, net: Network, conv: Conv) -> None:
        import torch

        channels, height, width = net[conv.source].shape
        self.image, self.geometry = (
            (-1, height, width, channels),
            (conv.stride, conv.padding, conv.dilation, 1),
        )
        self.scales = torch.full((len(conv.weight),), 2.0**conv.exponent, dtype=torch.float32)
        self.zeros = torch.zeros(len(conv.weight), dtype=torch.int64)
        weight = torch.from_numpy(conv.weight.astype(np.int8))
        self.weight = torch.ops.onednn.qconv_prepack(
            weight, self.scales, 1.0, 0, *self.geometry, [1, channels, height, width]
        )

    def __call__(self, x: Array) -> Array:
        import torch

        if threading.current_thread().name.startswith("spikerig") and not hasattr(_this_thread, "limit"):
            torch.get_num_threads()  # lets torch make its own setting for this thread first
            _this_thread.limit = threadpool_limits(1, "openmp")  # the engine's threads already fill the cores
        images = torch.from_numpy(x.reshape(self.image)).permute(0, 3, 1, 2)
        weights = self.weight, self.scales, self.zeros, None
        drive = torch.ops.onednn.qconv2d_pointwise(
            images, 1.0, 0, *weights, *self.geometry, 1.0, 0, torch.float32, "none", [], ""
        )
        return np.ascontiguousarray(drive.permute(0, 2, 3, 1).numpy()).reshape(len(x), -1)
