"""Spare Lava's DelayDense and DelaySparse models from sorting their weights by delay anew at every step.

Each model stacks one matrix for each delay, and multiplies the stack by its input. The stack never changes, so here
Lava's own method makes it once, and it is kept as a sparse matrix.
"""

from typing import Any

from scipy.sparse import csr_matrix


def speed_up_delays() -> None:
    """Patch Lava, so that all delayed synapses that this interpreter starts keep their stack."""
    from lava.proc.dense.models import AbstractPyDelayDenseModel
    from lava.proc.sparse.models import AbstractPyDelaySparseModel

    AbstractPyDelayDenseModel.calc_act = _sums_by_delay
    AbstractPyDelaySparseModel.calc_act = _sums_by_delay


def _sums_by_delay(model: Any, received: Any) -> Any:
    """Return what `received` adds to each neuron after each delay, as (neurons, delays)."""
    n_neurons, n_delays = model.a_buff.shape
    if not hasattr(model, "stack"):
        model.stack = csr_matrix(model.get_delay_wgts_mat(model.weights, model.delays, n_delays - 1))
    return model.stack.dot(received).reshape(n_delays, n_neurons).T
