"""The kernel that runs a stack, and the data that `stack.py` compiles for it.

A *stack* is the leading layers of an integer network, run in one compiled call. A layer's *drive* is its weighted
input. An *event* is a source neuron that is not zero, and a *gather* is a convolution that is computed from events.

The samples run one after another, each through the same list of tasks. The tasks come in *phases*, within which they
may run at once. A thread draws a *ticket*, which names a sample and a task, waits until all earlier phases are done,
and does the task. So any number of threads can take part, and one that comes late holds no one up.

The layers share flat arrays. An offset into the `Scratch` is given for a run of one step, and is multiplied by the
number of steps. `gather.py` and `dots.py` explain the convolutions, and `structs.py` the coding conventions.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numba import njit

from spikerig.sim.engine import dots
from spikerig.sim.engine.gather_kernel import accumulate, list_events
from spikerig.sim.engine.layer_kernel import N_STATE_ROWS, step_block
from spikerig.sim.engine.neurons import Rule
from spikerig.sim.engine.plan import Operation
from spikerig.sim.engine.structs import unsigned
from spikerig.sim.engine.threads import CACHE_LINE, increment, wait_until
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

LISTING_TASKS = 4  # for each list of events. Each takes every fourth step.
WEIGHTS_PER_CACHE_LINE = 32
_LARGE_BLOCK = 2**15  # weights

# The counters that the threads share, each in a cache line of its own.
_TICKETS_DRAWN = 0
_TASKS_DONE = CACHE_LINE
N_COUNTERS = 2 * CACHE_LINE

# The two commonest rules. As constants, they compile to loops with only what they need.
_PLAIN_IF = Rule(integer=True)
_PLAIN_LIF = Rule(integer=True, leaks=True)


class TaskKind(IntEnum):
    """What a task does."""

    FIRE = 0  # take one block of channels of some pixels through all the steps
    LIST_EVENTS = 1  # list a population's events in some of the steps
    COPY_RESULTS = 2  # copy the wanted activity out of the scratch, before the next sample overwrites it


class Task(NamedTuple):
    """One thread's piece of work, which may begin once `n_awaited` of its sample's tasks are done."""

    kind: TaskKind
    n_awaited: int = 0
    # For FIRE.
    layer: int = 0
    block: int = 0
    first_pixel: int = 0
    stop_pixel: int = 0
    # For LIST_EVENTS.
    event_list: int = 0
    first_step: int = 0


class Layer(NamedTuple):
    """One population of the stack. The input has only a size."""

    operation: Operation
    size: int
    activity_offset: int = 0
    drive_row: int = 0  # its row in the `gather_drives`, `dots_drives` or `sum_drives`, whichever its operation uses
    table_column: int = 0
    channels: int = 0  # of one pixel, which may stand for several adjacent pixels of the image
    lanes: int = 0  # the channels of one block
    pixels_together: int = 0  # that fire in one loop


class EventList(NamedTuple):
    """Where a population's events are listed for the gathers that read them, as `gather_kernel.py` describes."""

    layer: int
    is_of_input: bool
    has_values: bool
    levels: int  # the most times that a neuron is listed
    n_starts: int
    starts_offset: int
    capacity: int  # the room for one step's events
    events_offset: int


class GatherDrive(NamedTuple):
    """A convolution that is computed from events."""

    event_list: int
    weights_offset: int
    block_size: int  # the length of one block's weights
    runs_offset: int
    n_runs: int  # for each pixel
    burst: int  # the events that can be summed in 16 bits
    scale: int


class DotsDrive(NamedTuple):
    """A convolution of the layer `source` that is computed as dot products."""

    source: int
    weights_offset: int
    taps_offset: int
    n_taps: int  # for each pixel
    source_channels: int
    scale: int


class SumDrive(NamedTuple):
    """The weighted sum of the layers `left` and `right`."""

    left: int
    right: int
    left_weight: int
    right_weight: int


class StackCode(NamedTuple):
    """All that does not change from run to run."""

    # Structured arrays of the classes above, and each layer's `Rule`.
    tasks: Array
    layers: Array
    rules: Array
    event_lists: Array
    gather_drives: Array
    dots_drives: Array
    sum_drives: Array
    # The layers' parameters, weights, runs and taps, end to end.
    table: Array
    weights: Array
    runs: Array
    taps: Array
    zeros: Array  # what dot products read in the padding


class Copy(NamedTuple):
    """The activity of one wanted layer: where it is in the scratch, and where it goes in a sample's results."""

    source: int
    target: int
    length: int


class Work(NamedTuple):
    """One run, which its threads share."""

    given: Array  # the input, as (samples, steps, size), with one step if it is constant
    n_steps: int
    copies: Array
    results: Array  # a row for each sample
    counters: Array


class Scratch(NamedTuple):
    """The activity and the lists of events of the sample that is running."""

    activity: Array
    starts: Array
    neurons: Array
    values: Array


@kernel(_nrt=False)
def take_tasks(code: StackCode, work: Work, scratch: Scratch, drive: Array, state: Array) -> None:
    """Do tasks until all are done. `drive` and `state` are this thread's own, with the columns of the table."""
    n_tasks = len(code.tasks)
    n_samples = len(work.given)
    while True:
        ticket = increment(work.counters, _TICKETS_DRAWN)
        sample, task_number = divmod(ticket, n_tasks)
        if sample >= n_samples:
            wait_until(work.counters, _TASKS_DONE, n_samples * n_tasks)
            return
        task = code.tasks[task_number]
        wait_until(work.counters, _TASKS_DONE, sample * n_tasks + task.n_awaited)
        if task.kind == TaskKind.FIRE:
            _fire(code, task, work, scratch, drive, state)
        elif task.kind == TaskKind.LIST_EVENTS:
            _list_events(code, task, work, scratch, sample)
        else:
            _copy_results(work, scratch, sample)
        increment(work.counters, _TASKS_DONE)


@njit(inline="always")
def _copy_results(work: Work, scratch: Scratch, sample: int) -> None:
    for copy in work.copies:
        source = scratch.activity[copy.source :]
        target = work.results[sample, copy.target :]
        for i in range(unsigned(copy.length)):
            target[i] = source[i]


@njit(inline="always")
def _activity_at(layer: Layer, scratch: Scratch, n_steps: int, t: int) -> Array:
    """Return a layer's activity in step t."""
    first = layer.activity_offset * n_steps + t * layer.size
    return scratch.activity[first : first + layer.size]


@njit(inline="always")
def _events_at(event_list: EventList, scratch: Scratch, n_steps: int, t: int) -> tuple[Array, Array, Array]:
    """Return the starts, the neurons and the values of a list of events in step t."""
    first_start = event_list.starts_offset * n_steps + t * event_list.n_starts
    first_event = event_list.events_offset * n_steps + t * event_list.capacity
    starts = scratch.starts[first_start : first_start + event_list.n_starts]
    return starts, scratch.neurons[first_event:], scratch.values[first_event:]


@njit(_nrt=False)
def _list_events(code: StackCode, task: Task, work: Work, scratch: Scratch, sample: int) -> None:
    event_list = code.event_lists[task.event_list]
    n_distinct_steps = work.given.shape[1] if event_list.is_of_input else work.n_steps
    for t in range(task.first_step, n_distinct_steps, LISTING_TASKS):
        starts, neurons, values = _events_at(event_list, scratch, work.n_steps, t)
        if event_list.is_of_input:
            list_events(work.given[sample, t], 1, starts, neurons, values, 0)
            continue
        activity = _activity_at(code.layers[event_list.layer], scratch, work.n_steps, t)
        if event_list.has_values:
            list_events(activity, 1, starts, neurons, values, 0)
        else:
            list_events(activity, event_list.levels, starts, neurons, None, 0)


@njit(_nrt=False)
def _fire(code: StackCode, task: Task, work: Work, scratch: Scratch, drive: Array, state: Array) -> None:
    """Take one block of channels of some pixels through all the steps, a few pixels at a time."""
    layer = code.layers[task.layer]
    operation = layer.operation
    rule = _as_rule(code.rules[task.layer])
    n_steps = work.n_steps
    first_channel = task.block * layer.lanes
    column = layer.table_column + first_channel
    if operation == Operation.GATHER:
        # The result is stored only so that the compiler cannot remove the reads.
        drive[0] = _prefetch(code, code.gather_drives[layer.drive_row], task.block)

    for first_pixel in range(task.first_pixel, task.stop_pixel, layer.pixels_together):
        n_pixels = min(layer.pixels_together, task.stop_pixel - first_pixel)
        first_neuron = first_pixel * layer.channels + first_channel
        count = n_pixels * min(layer.lanes, layer.channels - first_channel)
        if not rule.is_graded:
            _clear_state(rule, state, column, count)
        for t in range(n_steps):
            out = _activity_at(layer, scratch, n_steps, t)[first_neuron:]
            if operation == Operation.DOT_PRODUCTS:
                _drive_by_dots(code, layer, scratch, n_steps, t, first_pixel, n_pixels, drive)
            elif operation == Operation.GATHER:
                _drive_by_gather(code, layer, task.block, work, scratch, t, first_pixel, n_pixels, drive)
            else:
                row = code.sum_drives[layer.drive_row]
                left = _activity_at(code.layers[row.left], scratch, n_steps, t)[first_neuron:]
                right = _activity_at(code.layers[row.right], scratch, n_steps, t)[first_neuron:]
                if operation == Operation.JOIN:
                    for i in range(unsigned(count)):
                        out[i] = left[i] + right[i]
                    continue
                _drive_by_sum(row, left, right, count, drive)
            _update(rule, code.table, state, column, drive, out, count)


@njit(inline="always")
def _as_rule(row: Rule) -> Rule:
    """Copy a row of a structured array into a tuple, which stays in registers. A stack has none of the last three."""
    return Rule(
        True, row.is_graded, row.rectify, row.leaks, row.has_current, row.subtracts, row.refractory, False, False, False
    )


@njit(inline="always")
def _prefetch(code: StackCode, row: GatherDrive, block: int) -> int:
    """Load a large block's weights into the cache. Reading them in order is far faster than as events need them."""
    weights = code.weights[row.weights_offset + block * row.block_size :]
    bits = 0
    if row.block_size > _LARGE_BLOCK:
        for i in range(0, row.block_size, WEIGHTS_PER_CACHE_LINE):
            bits |= weights[i]
    return bits


@njit(inline="always")
def _clear_state(rule: Rule, state: Array, column: int, count: int) -> None:
    n_rows = N_STATE_ROWS if rule.has_current or rule.refractory else 1  # the first is the voltage
    for row in range(n_rows):
        for i in range(unsigned(count)):
            state[row, unsigned(column) + i] = 0


@njit(inline="always")
def _drive_by_dots(
    code: StackCode, layer: Layer, scratch: Scratch, n_steps: int, t: int, first_pixel: int, n_pixels: int, drive: Array
) -> None:
    row = code.dots_drives[layer.drive_row]
    source = _activity_at(code.layers[row.source], scratch, n_steps, t)
    taps = code.taps[row.taps_offset + first_pixel * row.n_taps :]
    weights = code.weights[row.weights_offset :]
    scale = np.int32(row.scale)
    dots.convolve(
        drive, n_pixels, layer.lanes, source, code.zeros, taps, row.n_taps, row.source_channels, weights, scale
    )


@njit(inline="always")
def _drive_by_gather(
    code: StackCode,
    layer: Layer,
    block: int,
    work: Work,
    scratch: Scratch,
    t: int,
    first_pixel: int,
    n_pixels: int,
    drive: Array,
) -> None:
    row = code.gather_drives[layer.drive_row]
    event_list = code.event_lists[row.event_list]
    if event_list.is_of_input and t >= work.given.shape[1]:
        return  # the input is constant, and `drive` still holds its sums
    starts, neurons, values = _events_at(event_list, scratch, work.n_steps, t)
    weights = code.weights[row.weights_offset + block * row.block_size :]
    lanes = layer.lanes  # a packed weight is one byte, so this is also the bytes of a row
    scale = np.int32(row.scale)
    for pixel in range(n_pixels):
        runs = code.runs[row.runs_offset + (first_pixel + pixel) * row.n_runs :][: row.n_runs]
        total = drive[pixel * lanes :]
        if event_list.has_values:
            accumulate(total, weights, lanes, runs, starts, neurons, values, row.burst, scale)
        else:
            accumulate(total, weights, lanes, runs, starts, neurons, None, row.burst, scale)


@njit(inline="always")
def _drive_by_sum(row: SumDrive, left: Array, right: Array, count: int, drive: Array) -> None:
    left_weight = np.int32(row.left_weight)
    right_weight = np.int32(row.right_weight)
    for i in range(unsigned(count)):
        drive[i] = np.int32(left[i] * left_weight) + np.int32(right[i] * right_weight)


@njit(inline="always")
def _update(rule: Rule, table: Array, state: Array, column: int, drive: Array, out: Array, count: int) -> None:
    if rule.is_graded or rule.has_current or rule.subtracts or rule.refractory:
        step_block(rule, table, state, column, drive, out, 0, count)
    elif rule.leaks:
        step_block(_PLAIN_LIF, table, state, column, drive, out, 0, count)
    else:
        step_block(_PLAIN_IF, table, state, column, drive, out, 0, count)
