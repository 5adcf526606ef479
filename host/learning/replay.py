"""Replay a forward and backward pass on a GPU as a CUDA graph.

Python takes longer to launch a small model's kernels than the GPU takes to run them. A *CUDA graph* is a record of
those launches, which one call repeats. It always reads and writes the same memory, so each batch is copied there.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from spikerig.host.learning.batches import Batch

_N_PLAIN_PASSES = 2  # in which the libraries compile and choose their kernels, which a graph cannot record


class Replay:
    """Calls `backpropagate` for the first few batches, and replays it for all later ones.

    Args:
        backpropagate: Takes a batch, gives the parameters new gradients, and returns the loss. It must launch the same
            kernels for each batch, and read no value from the GPU.
    """

    def __init__(self, backpropagate: Callable[[Batch], Tensor]) -> None:
        self._backpropagate = backpropagate
        self._n_passes = 0
        self._stream = torch.cuda.Stream()  # a graph cannot be recorded on the default stream
        self._graph = torch.cuda.CUDAGraph()
        self._batch: Batch
        self._loss: Tensor

    def __call__(self, batch: Batch) -> Tensor:
        """Do what `backpropagate` does. The next call overwrites the loss and the gradients."""
        self._n_passes += 1
        if self._n_passes <= _N_PLAIN_PASSES:
            return self._run_plainly(batch)
        if self._n_passes == _N_PLAIN_PASSES + 1:
            self._record(batch)
        for recorded, given in zip(self._batch, batch, strict=True):
            if recorded is not None and given is not None:
                recorded.copy_(given)
        self._graph.replay()
        return self._loss

    def _run_plainly(self, batch: Batch) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = self._backpropagate(batch)
        torch.cuda.synchronize()
        return loss

    def _record(self, batch: Batch) -> None:
        """Record the launches of one pass. Nothing runs yet."""
        self._batch = Batch._make(None if tensor is None else tensor.clone() for tensor in batch)
        with torch.cuda.graph(self._graph, stream=self._stream):
            self._loss = self._backpropagate(self._batch)
