"""The kernel that takes a layer through one step of a closed loop.

`run_layer` copies a layer's state into the cache and back. That pays over many steps, but takes several times as long
as one step. Here the state stays where it is. A *table* has a row for each parameter, and columns for the neurons.
"""

from __future__ import annotations

import numpy as np

from spikerig.sim.engine.layer_kernel import step_block
from spikerig.sim.engine.neurons import Rule
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel


def in_blocks(state: Array, table: Array) -> Array:
    """Cut a layer's `state` of (rows, size) into (blocks, rows, columns), with the type and columns of its `table`."""
    n_rows, size = state.shape
    n_columns = table.shape[1]
    padded = np.pad(state, [(0, 0), (0, -size % n_columns)])
    return np.ascontiguousarray(padded.reshape(n_rows, -1, n_columns).swapaxes(0, 1), table.dtype)


@kernel(_nrt=False)
def step_layer(rule: Rule, table: Array, blocks: Array, drive: Array, out: Array) -> None:
    """Update the state in `blocks` by one step of `drive`, and fill `out` with what the layer emits."""
    n_columns = table.shape[1]
    for block in range(len(blocks)):
        first = block * n_columns
        step_block(rule, table, blocks[block], 0, drive, out, first, min(n_columns, len(out) - first))
