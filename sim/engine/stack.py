"""Run the leading layers of a deep integer network as a *stack*, in one compiled call.

The stack updates each layer's neurons while their sums are still in the cache. Its work is a list of phases, each of
which threads can share, so a single image can use every core. `stack_builder.py` writes that list, and
`stack_kernel.py` runs it. This module provides the memory and the threads.

The thread that calls a stack is its *leader*, and the threads that it recruits are *helpers*.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Mapping

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim.engine import layout, threads
from spikerig.sim.engine.layer_kernel import N_STATE_ROWS
from spikerig.sim.engine.neurons import KernelForm
from spikerig.sim.engine.plan import Operation
from spikerig.sim.engine.stack_builder import build_stack
from spikerig.sim.engine.stack_data import N_COMMON_FRAMES, N_COUNTERS, Buffers, Scratch, StackCode
from spikerig.sim.engine.stack_kernel import LEADER, run_stack
from spikerig.sim.signals import Signals, distinct_steps, signal_dtype
from spikerig.support.arrays import Array, aligned

_LEAST_TASKS = 8  # in each phase, so that a thread that is ahead can take some over

# What a helper passes to the kernel.
_NO_SAMPLES = np.empty((0, 1, 1), np.int16)
_NO_LAYERS = np.empty(0, np.int64)
_NO_RESULTS = np.empty((0, 1, 1), np.uint8)


class Stack:
    """The compiled stack of the populations in `operations`, of which the first is the input."""

    def __init__(self, net: Network, forms: Mapping[str, KernelForm], operations: Mapping[str, Operation]) -> None:
        # It keeps no reference to `net`, since a program is freed only when its network is.
        self.input_name, *names = operations
        self._code, self._layers = build_stack(net, forms, operations)
        self._numbers = {name: number for number, name in enumerate(names, start=1)}
        self._spare_workspaces: list[_Workspace] = []  # they are reused, since fresh pages are slow to touch

    def run(
        self, given: Array, n_steps: int, wanted: Iterable[str], recruit: threads.Recruit | None
    ) -> dict[str, Array]:
        """Run a batch from rest, and return the (samples, steps, size) activity of the layers that are `wanted`.

        Args:
            given: The input, as (samples, steps, size), with one step if it is constant.
            n_steps: The number of steps.
            wanted: Names of populations. Those that are not layers of the stack are ignored.
            recruit: Sets further threads to the work, unless it is None.
        """
        n_samples, n_input_steps, _ = given.shape
        workspace = self._take_workspace(n_steps, n_input_steps)
        if recruit:
            workspace.find_helpers(recruit)

        layers = {name: self._layers[name] for name in wanted if name in self._numbers}
        numbers = np.array([self._numbers[name] for name in layers], np.int64)
        results = np.empty((n_samples, n_steps, sum(layer.frame_bytes for layer in layers.values())), np.uint8)
        given = given.astype(np.int16, "C")
        run_stack(self._code, workspace.scratch, workspace.buffers, LEADER, given, numbers, results)
        self._spare_workspaces.append(workspace)

        activity = {}
        first = 0
        for name, layer in layers.items():
            frames = results[..., first : first + layer.size * layer.itemsize]
            activity[name] = frames if layer.itemsize == 1 else frames.view(np.int32)
            first += layer.frame_bytes
        return activity

    def run_whole_network(
        self, net: Network, signals: Signals, record: Iterable[str], recruit: threads.Recruit | None
    ) -> Signals:
        """Run a network that is nothing but this stack. The signals and the result are as for `Backend.run`."""
        values = signals[self.input_name]
        given = layout.to_engine(distinct_steps(values), values.shape[2:])
        activity = self.run(given, values.shape[1], record, recruit)
        for name, frames in activity.items():
            activity[name] = layout.from_engine(frames, net[name].shape).astype(signal_dtype(net, name), "C")
        return activity

    def _take_workspace(self, n_steps: int, n_input_steps: int) -> _Workspace:
        try:
            workspace = self._spare_workspaces.pop()  # atomic, since other threads may run the stack too
        except IndexError:
            return _Workspace(self._code, n_steps, n_input_steps)
        if (workspace.scratch.n_steps, workspace.scratch.n_input_steps) == (n_steps, n_input_steps):
            return workspace
        return _Workspace(self._code, n_steps, n_input_steps)


class _Workspace:
    """The memory in which one leader and its helpers run samples of `n_steps`."""

    def __init__(self, code: StackCode, n_steps: int, n_input_steps: int) -> None:
        self._code = code
        self.scratch = _new_scratch(code, n_steps, n_input_steps)
        self.buffers = _new_buffers(code)
        self._helper_numbers = itertools.cycle(range(LEADER + 1, max(self.scratch.n_shares, 2)))
        self._helped_process: int | None = None  # where helpers are lingering. A forked child inherits none of them.

    def find_helpers(self, recruit: threads.Recruit) -> None:
        """Recruit helpers, unless those of the last run are still here."""
        process_id = os.getpid()
        if self._helped_process != process_id:
            self._helped_process = process_id
            recruit(self._help)

    def _help(self) -> None:
        try:
            thread = next(self._helper_numbers)
            run_stack(self._code, self.scratch, _new_buffers(self._code), thread, _NO_SAMPLES, _NO_LAYERS, _NO_RESULTS)
        finally:
            self._helped_process = None


def _new_scratch(code: StackCode, n_steps: int, n_input_steps: int) -> Scratch:
    activity = aligned((n_steps * int(code.layers["frame_bytes"].sum()),), np.uint8)
    activity.fill(0)  # for the pixel of zeros after each frame
    counters = aligned((N_COUNTERS,), np.int64)
    counters.fill(0)

    lists = code.event_lists
    n_slots = lists["slot"].max(initial=0) + 1
    n_rows = (N_COMMON_FRAMES + n_steps) * lists["n_rows"]
    n_starts = n_rows * lists["row_starts"]
    n_events = n_rows * lists["row_capacity"]
    n_codes = code.lookup_drives["first_offset"] - code.lookup_drives["first_word"]
    return Scratch(
        n_shares=threads.N_PER_SAMPLE,
        tasks_per_share=math.ceil(_LEAST_TASKS / threads.N_PER_SAMPLE),
        n_steps=n_steps,
        n_input_steps=n_input_steps,
        activity=activity,
        codes=aligned((n_steps, int(n_codes.max(initial=0))), np.uint8),
        starts=np.empty((n_slots, n_starts.max(initial=0)), np.int32),
        neurons=np.empty((n_slots, n_events.max(initial=0)), np.int32),
        values=np.empty((n_slots, n_events[lists["has_values"]].max(initial=0)), np.int16),
        counters=counters,
    )


def _new_buffers(code: StackCode) -> Buffers:
    n_columns = code.table.shape[1]
    return Buffers(
        drives=aligned((1 + N_COMMON_FRAMES, n_columns), np.int32),
        state=aligned((N_STATE_ROWS, n_columns), code.table.dtype),
        rows=aligned((2, int(code.layers["frame_bytes"].max())), np.uint8),
    )
