"""The data of a *group*: populations that run step by step together, with their neurons numbered as one.

Each population is a *member* of the group. A neuron's *drive* is the weighted sum of all that reaches it in one step.

In a group, a synapse costs nothing until its source fires. Each neuron's current is stored with the next step's decay
already applied, so a spike adds its weight straight to the current. A delayed spike waits in one of two ways:

- In a *queue*. A neuron's synapses come in *bundles*, one for each number of steps that they wait. The spike puts
  each bundle on the list of those that are due in a later step.
- In a *ring*, which holds every neuron's drive for each of the coming steps. The spike adds its weights there at once.

Both have `depth` slots, and step t uses the slot `t % depth`.

`groups.py` compiles this data, and `group_kernel.py` runs it.
"""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from spikerig.sim.engine.bulk_kernel import Bulk, BulkScratch
from spikerig.sim.engine.simd import SCAN_WIDTH
from spikerig.sim.engine.structs import Index
from spikerig.sim.engine.threads import CACHE_LINE
from spikerig.support.arrays import Array, Shape, aligned

NOT_RECORDED = -1  # in place of a column
_FLOAT_BYTES = 8
_LINE_BYTES = CACHE_LINE * _FLOAT_BYTES
_BUNDLE_NUMBER_BYTES = 4


class Role(IntEnum):
    """What a member of a group does in each step."""

    SPIKING = 0  # integrates its current, and fires
    GRADED = 1  # emits its drive plus a bias. An input is one of these.
    FILTER = 2  # leaks, and feeds the next spiking member one to one, as a further synaptic current does
    INTEGRATING = 3  # integrates its current, and emits its voltage


class Member(NamedTuple):
    """One population of a group, whose neurons are numbered from `first` up to `stop`."""

    role: Role
    first: Index
    stop: Index
    column: Index  # its first column in `GroupCode.table`
    varies: bool  # whether it has a column for each neuron. Otherwise it has one block of equal columns.
    drives_spiking: bool  # whether it has synapses straight onto members with a voltage
    has_listed_synapses: bool  # whether it has any that are not sent in bulk
    # From its `Rule`.
    rectify: bool
    has_current: bool
    subtracts: bool
    refractory: int
    resets_late: bool
    # For a spiking member.
    n_filters: int  # the members just before it that are its filters
    is_shared: bool = False  # whether other threads run other slices of the population
    # For a filter.
    filter_decay: float = 0.0  # the share of its value that it keeps in each step
    filter_gain: float = 0.0  # the weight with which its value is added to the spiking member's current


class Synapses(NamedTuple):
    """A group's static synapses that are not sent in bulk, listed by source neuron and then by bundle.

    With a ring, each neuron has one bundle, and a target is `delay * size + neuron`.
    """

    first_bundle: Array  # neuron i has the bundles from first_bundle[i] up to first_bundle[i + 1]
    waits: Array  # the steps that each bundle waits in the queue
    first_synapse: Array  # bundle b has the synapses from first_synapse[b] up to first_synapse[b + 1]
    targets: Array
    weights: Array
    common_weights: Array  # with a queue, the weight that all of a bundle's synapses have, or NaN if they differ
    depth: int  # one more than the longest wait
    has_ring: bool


class GroupCode(NamedTuple):
    """All of a group that does not change from run to run."""

    members: Array  # a structured array of `Member`, in the order in which a step updates them
    table: Array  # the members' tables of parameters, side by side
    synapses: Synapses
    bulk: Bulk
    size: int
    integer: bool
    skips_quiet_steps: bool  # whether a step with no input and no spike on its way only decays the voltages

    @property
    def ring_length(self) -> int:
        """The length of one sample's ring, which is 0 if the group has a queue."""
        return self.synapses.depth * self.size if self.synapses.has_ring else 0

    @property
    def queue_length(self) -> int:
        """The most bundles that can be due in one step."""
        return int(np.count_nonzero(self.synapses.waits))

    @property
    def delay_bytes(self) -> int:
        """The memory that one sample's ring or queue takes."""
        queue_bytes = self.synapses.depth * self.queue_length * (_BUNDLE_NUMBER_BYTES + _FLOAT_BYTES)
        return self.ring_length * _FLOAT_BYTES + queue_bytes


class GroupState(NamedTuple):
    """The state of a batch. Each array but the scratch has the samples as its first axis."""

    voltages: Array
    currents: Array
    late_resets: Array  # what a spike of the step before takes off the voltage, as a negative number
    # Refractory neurons wait in line, so that a step touches only those whose time is up.
    free_from: Array  # the first step in which each neuron is no longer refractory
    held_voltages: Array  # the true voltage of each refractory neuron, whose place in `voltages` has no meaning
    held: Array  # each member's line: a circular list, from the member's `first` up to its `stop`
    first_held: Array  # for each member, where its line begins, counted from its `first`
    n_held: Array  # for each member
    # The spikes on their way.
    ring: Array
    n_due: Array  # for each slot of the queue
    due_bundles: Array
    due_values: Array  # what the source of each of those bundles emitted
    # Scratch for one step, which the samples share.
    active: Array  # lists the neurons of one member that emit anything
    emitted: Array  # what each graded neuron emits
    fired: Array  # whether each neuron fired, for learning
    bulk_scratch: BulkScratch

    @classmethod
    def at_rest(cls, code: GroupCode, start_voltages: Array, n_samples: int) -> GroupState:
        """Return the state from which `n_samples` samples start."""
        per_neuron = (n_samples, code.size)
        queue = (n_samples, code.synapses.depth, code.queue_length)
        voltages, currents, late_resets = _aligned_zeros(code, 3 * n_samples).reshape(3, *per_neuron)
        voltages[...] = start_voltages
        return cls(
            voltages=voltages,
            currents=currents,
            late_resets=late_resets,
            free_from=np.zeros(per_neuron, np.int64),
            held_voltages=np.zeros(per_neuron),
            held=np.zeros(per_neuron, np.uint32),
            first_held=_zeros_apart((n_samples, len(code.members)), np.uint64),
            n_held=_zeros_apart((n_samples, len(code.members)), np.uint64),
            ring=np.zeros((n_samples, code.ring_length)),
            n_due=_zeros_apart((n_samples, code.synapses.depth), np.uint64),
            due_bundles=np.empty(queue, np.uint32),
            due_values=np.empty(queue),
            active=_zeros_apart((code.size + SCAN_WIDTH,), np.uint32),
            emitted=_zeros_apart((code.size,), np.float64),
            fired=_zeros_apart((code.size,), np.uint8),
            bulk_scratch=BulkScratch.allocate(),
        )


def _zeros_apart(shape: Shape, dtype: DTypeLike) -> Array:
    """Return zeros on cache lines of their own, for a small array that is written at every step.

    NumPy hands out small arrays side by side. Two threads that write to one cache line slow each other down. So the
    zeros have a line of unused bytes on each side.
    """
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, np.zeros(n_bytes + 2 * _LINE_BYTES, np.uint8), _LINE_BYTES)


def _aligned_zeros(code: GroupCode, n_samples: int) -> Array:
    """Return a zero for each neuron. The largest member starts a cache line, so that no vector straddles two."""
    largest = (code.members["stop"] - code.members["first"]).argmax()
    padding = -int(code.members["first"][largest]) % CACHE_LINE
    zeros = aligned((padding + n_samples * code.size,), np.float64)[padding:]
    zeros[:] = 0
    return zeros.reshape(n_samples, code.size)


class Recorder(NamedTuple):
    """Where a group records its steps.

    Attributes:
        activity: Zeros of (samples, steps, columns). Only what is not zero is written.
        columns: Each member's first column there, or NOT_RECORDED.
        with_voltages: Whether to record the voltages. This is a flag, since None would compile the large kernel again.
        voltages: (samples, steps, the group's size), if they are recorded.
    """

    activity: Array
    columns: Array
    with_voltages: bool
    voltages: Array
