"""The kernel that runs a stack. `stack_data.py` describes its data, and defines the terms.

The samples run one after another, each through the same *phases*. A phase is divided into a *share* for each thread,
and a share into a few *tasks*. A thread takes a task by drawing a *ticket*. It begins with its own share, which is the
same band of the image in each phase, so that little activity has to move between the cores' caches. It then draws what
is left of the other shares. So any number of threads can take part, and one that comes late holds no one up.

One thread is the *leader*, which brings the samples and takes their results. The others are *helpers*, which see only
the scratch. A helper lingers after the last task, since waking it again would take as long as a small network's run.
"""

from __future__ import annotations

import numpy as np
from numba import njit

from spikerig.sim.engine import depthwise, dots, lookups
from spikerig.sim.engine.gather_kernel import accumulate, list_events
from spikerig.sim.engine.layer_kernel import N_STATE_ROWS, VOLTAGE, step_block
from spikerig.sim.engine.neurons import Rule
from spikerig.sim.engine.plan import Operation
from spikerig.sim.engine.stack_data import (
    N_COMMON_FRAMES,
    SAMPLES_BEGUN,
    TASKS_DONE,
    TICKETS_DRAWN,
    WEIGHTS_PER_CACHE_LINE,
    Buffers,
    EventList,
    GatherDrive,
    Layer,
    Phase,
    Scratch,
    StackCode,
    SumDrive,
    Work,
)
from spikerig.sim.engine.structs import unsigned
from spikerig.sim.engine.threads import CACHE_LINE, NO_TICKET, add, draw_ticket, increment, linger, wait_until
from spikerig.support.arrays import Array
from spikerig.support.jit import kernel

LEADER = 0
_LARGE_BLOCK = 2**15  # weights
_LEAST_STEPS_IN_COMMON = 2 * N_COMMON_FRAMES  # a common frame saves nothing unless it serves two steps

# The two commonest rules. As constants, they compile to loops with only what they need.
_PLAIN_IF = Rule(integer=True)
_PLAIN_LIF = Rule(integer=True, leaks=True)


@kernel(_nrt=False)
def run_stack(
    code: StackCode, scratch: Scratch, buffers: Buffers, thread: int, given: Array, wanted: Array, results: Array
) -> None:
    """Run the `given` samples as the leader or, as a helper, help until no further sample comes.

    Args:
        code: The compiled stack.
        scratch: The memory that the threads share.
        buffers: This thread's own memory.
        thread: This thread's number, which is LEADER or higher. A helper ignores the remaining arguments.
        given: The input in int16, as (samples, steps, size), with one step if it is constant.
        wanted: The numbers of the layers to return.
        results: Filled with the frames of those layers side by side, as (samples, steps, bytes).
    """
    if thread == LEADER:
        for i in range(len(given)):
            _copy_input(code, scratch, given[i])
            _run_sample(code, scratch, buffers, thread, increment(scratch.counters, SAMPLES_BEGUN))
            _copy_results(code, scratch, wanted, results[i])
        return
    n_samples_seen = 0
    while True:
        n_samples_begun = linger(scratch.counters, SAMPLES_BEGUN, n_samples_seen)
        if n_samples_begun == n_samples_seen:
            return
        _run_sample(code, scratch, buffers, thread, n_samples_begun - 1)
        n_samples_seen = n_samples_begun


@njit(inline="always")
def _run_sample(code: StackCode, scratch: Scratch, buffers: Buffers, thread: int, sample: int) -> None:
    """Take part in each phase of a sample, and return when all are done. Samples are counted from the first run."""
    for number, phase in enumerate(code.phases):
        first_ticket = (sample * len(code.phases) + number) * scratch.tasks_per_share
        n_tasks_by_end = (first_ticket + scratch.tasks_per_share) * scratch.n_shares
        for turn in range(scratch.n_shares):
            share = (thread + turn) % scratch.n_shares
            n_done = _take_tasks(code, scratch, buffers, phase, share, first_ticket)
            if n_done and add(scratch.counters, TASKS_DONE, n_done) + n_done == n_tasks_by_end:
                break
        wait_until(scratch.counters, TASKS_DONE, n_tasks_by_end)


@njit(_nrt=False)
def _take_tasks(
    code: StackCode, scratch: Scratch, buffers: Buffers, phase: Phase, share: int, first_ticket: int
) -> int:
    """Do tasks of one share of a phase until it has no tickets left, and return how many this thread did."""
    counter = TICKETS_DRAWN + share * CACHE_LINE
    n_done = 0
    while True:
        ticket = draw_ticket(scratch.counters, counter, first_ticket + scratch.tasks_per_share)
        if ticket == NO_TICKET:
            return n_done
        task = share * scratch.tasks_per_share + ticket - first_ticket
        first = _first_item(phase, scratch, task)
        stop = _first_item(phase, scratch, task + 1)
        if phase.work == Work.FIRE:
            _fire(code, phase.subject, first, stop, scratch, buffers)
        elif phase.work == Work.LIST_EVENTS:
            for row in range(first, stop):
                _list_events(code, code.event_lists[phase.subject], row, scratch, buffers)
        else:
            _encode(code, phase.subject, first, stop, scratch)
        n_done += 1


@njit(_nrt=False, forceinline=True)
def _first_item(phase: Phase, scratch: Scratch, task: int) -> int:
    """Divide a phase's items evenly among its tasks. Rounding up gives a phase of one item to the leader."""
    divisor = scratch.n_shares * scratch.tasks_per_share * phase.multiple
    return min((phase.n_items * task + divisor - 1) // divisor * phase.multiple, phase.n_items)


@njit(_nrt=False)
def _copy_input(code: StackCode, scratch: Scratch, steps: Array) -> None:
    for t in range(len(steps)):
        _copy(steps[t], _frame(code.layers[0], scratch, t).view(np.int16))


@njit(_nrt=False)
def _copy_results(code: StackCode, scratch: Scratch, wanted: Array, results: Array) -> None:
    first = 0
    for number in wanted:
        layer = code.layers[number]
        for t in range(scratch.n_steps):
            _copy(_frame(layer, scratch, t), results[t, first:])
        first += layer.frame_bytes


@njit(_nrt=False, forceinline=True)
def _copy(source: Array, target: Array) -> None:
    for i in range(unsigned(len(source))):
        target[i] = source[i]


@njit(inline="always")
def _frame(layer: Layer, scratch: Scratch, t: int) -> Array:
    """Return the bytes of a layer's activity in step t, with the zeros that follow them."""
    first = layer.activity_offset * scratch.n_steps + t * layer.frame_bytes
    return scratch.activity[first : first + layer.frame_bytes]


@njit(_nrt=False, forceinline=True)
def _count_common_frames(event_list: EventList, scratch: Scratch) -> int:
    return 0 if event_list.has_values or scratch.n_steps < _LEAST_STEPS_IN_COMMON else N_COMMON_FRAMES


@njit(inline="always")
def _events_at(event_list: EventList, scratch: Scratch, t: int) -> tuple[Array, Array, Array]:
    """Return the starts, the neurons and the values of the events in step t. The common frames are steps -2 and -1."""
    slot = event_list.slot
    rows_before = (t + N_COMMON_FRAMES) * event_list.n_rows
    first_start = rows_before * event_list.row_starts
    first_event = rows_before * event_list.row_capacity
    return scratch.starts[slot, first_start:], scratch.neurons[slot, first_event:], scratch.values[slot, first_event:]


@njit(_nrt=False)
def _list_events(code: StackCode, event_list: EventList, row: int, scratch: Scratch, buffers: Buffers) -> None:
    """List the events in one row of an image, in all steps."""
    layer = code.layers[event_list.layer]
    length = layer.size // event_list.n_rows
    first = row * length
    if layer.operation == Operation.INPUT:
        for t in range(scratch.n_input_steps):
            numbers = _frame(layer, scratch, t).view(np.int16)
            _list_row(event_list, scratch, t, row, numbers[first : first + length])
        return

    has_common_frames = _count_common_frames(event_list, scratch) > 0
    common = buffers.rows[0, :length]
    rest = buffers.rows[1, :length]
    for first_step in range(N_COMMON_FRAMES):
        if has_common_frames:
            _find_common_row(layer, scratch, first_step, first, common)
            _list_row(event_list, scratch, first_step - N_COMMON_FRAMES, row, common)
        for t in range(first_step, scratch.n_steps, N_COMMON_FRAMES):
            activity = _frame(layer, scratch, t)[first : first + length]
            if has_common_frames:
                for i in range(unsigned(length)):
                    rest[i] = activity[i] - common[i]
                activity = rest
            _list_row(event_list, scratch, t, row, activity)


@njit(_nrt=False, forceinline=True)
def _find_common_row(layer: Layer, scratch: Scratch, first_step: int, first_neuron: int, common: Array) -> None:
    """Fill `common` with the least that each neuron from `first_neuron` on emits in every second step."""
    _copy(_frame(layer, scratch, first_step)[first_neuron : first_neuron + len(common)], common)
    for t in range(first_step + N_COMMON_FRAMES, scratch.n_steps, N_COMMON_FRAMES):
        activity = _frame(layer, scratch, t)[first_neuron:]
        for i in range(unsigned(len(common))):
            common[i] = min(common[i], activity[i])


@njit(_nrt=False, forceinline=True)
def _list_row(event_list: EventList, scratch: Scratch, t: int, row: int, activity: Array) -> None:
    all_starts, neurons, values = _events_at(event_list, scratch, t)
    starts = all_starts[row * event_list.row_starts : (row + 1) * event_list.row_starts]
    first_event = row * event_list.row_capacity
    if event_list.has_values:
        list_events(activity, 1, starts, neurons, values, first_event)
    else:
        list_events(activity, event_list.levels, starts, neurons, None, first_event)


@njit(_nrt=False)
def _encode(code: StackCode, number: int, first: int, stop: int, scratch: Scratch) -> None:
    """Make the codes from `first` to `stop` that the layer `number` reads, in all steps."""
    row = code.lookup_drives[code.layers[number].drive_row]
    words = code.taps[row.first_word + first : row.first_word + stop]
    for t in range(scratch.n_steps):
        lookups.encode(scratch.codes[t, first:], _frame(code.layers[row.source], scratch, t), words, row.multiplier)


@njit(inline="always")
def _fire(code: StackCode, number: int, first: int, stop: int, scratch: Scratch, buffers: Buffers) -> None:
    """Do some items of the layer `number`. They are the pixels of its first block, then of its second, and so on."""
    layer = code.layers[number]
    if layer.operation == Operation.JOIN:
        _join(code, layer, first, stop, scratch)
        return
    n_pixels = layer.size // layer.channels
    while first < stop:
        block, first_pixel = divmod(first, n_pixels)
        stop_pixel = min(first_pixel + stop - first, n_pixels)
        _fire_block(code, number, block, first_pixel, stop_pixel, scratch, buffers)
        first += stop_pixel - first_pixel


@njit(_nrt=False)
def _fire_block(
    code: StackCode, number: int, block: int, start_pixel: int, stop_pixel: int, scratch: Scratch, buffers: Buffers
) -> None:
    """Take one block of channels of some pixels through all the steps, a few pixels at a time."""
    layer = code.layers[number]
    rule = _as_rule(code.rules[number])
    first_channel = block * layer.lanes
    column = layer.table_column + first_channel
    drive = buffers.drives[0]
    n_distinct_steps = scratch.n_input_steps if layer.reads_input else scratch.n_steps
    n_common_frames = 0
    if layer.operation == Operation.GATHER:
        row = code.gather_drives[layer.drive_row]
        n_common_frames = _count_common_frames(code.event_lists[row.event_list], scratch)
        drive[0] = _prefetch(code, row, block)  # stored only so that the compiler cannot remove the reads

    for first_pixel in range(start_pixel, stop_pixel, layer.pixels_together):
        n_pixels = min(layer.pixels_together, stop_pixel - first_pixel)
        first_neuron = first_pixel * layer.channels + first_channel
        count = n_pixels * min(layer.lanes, layer.channels - first_channel)
        if not rule.is_graded:
            _reset_state(rule, layer.start_voltage, buffers.state, column, count)
        for t in range(-n_common_frames, scratch.n_steps):
            common_drive = buffers.drives[1 + t % N_COMMON_FRAMES]
            if t < n_distinct_steps:  # otherwise the input is constant, and `drive` still holds its sums
                total = drive if t >= 0 else common_drive
                _sum_drive(code, layer, block, scratch, t, first_pixel, n_pixels, total)
            if t < 0:
                continue
            if n_common_frames:
                for i in range(unsigned(count)):
                    drive[i] += common_drive[i]
            out = _frame(layer, scratch, t)[first_neuron * layer.itemsize :]
            _update(rule, layer.itemsize, code.table, buffers.state, column, drive, out, count)


@njit(inline="always")
def _join(code: StackCode, layer: Layer, first_pixel: int, stop_pixel: int, scratch: Scratch) -> None:
    row = code.sum_drives[layer.drive_row]
    first_neuron = first_pixel * layer.channels
    count = (stop_pixel - first_pixel) * layer.channels
    for t in range(scratch.n_steps):
        left = _frame(code.layers[row.left], scratch, t)[first_neuron:]
        right = _frame(code.layers[row.right], scratch, t)[first_neuron:]
        out = _frame(layer, scratch, t)[first_neuron:]
        for i in range(unsigned(count)):
            out[i] = left[i] + right[i]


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
def _reset_state(rule: Rule, start_voltage: float, state: Array, column: int, count: int) -> None:
    n_rows = N_STATE_ROWS if rule.has_current or rule.refractory else 1  # the first is the voltage
    for row in range(n_rows):
        start = start_voltage if row == VOLTAGE else 0.0
        for i in range(unsigned(count)):
            state[row, unsigned(column) + i] = start


@njit(inline="always")
def _sum_drive(
    code: StackCode, layer: Layer, block: int, scratch: Scratch, t: int, first_pixel: int, n_pixels: int, drive: Array
) -> None:
    """Fill `drive` with what one block of channels of some pixels gets in step t."""
    if layer.operation == Operation.GATHER:
        _drive_by_gather(code, layer, block, scratch, t, first_pixel, n_pixels, drive)
    elif layer.operation == Operation.LOOKUPS:
        _drive_by_lookups(code, layer, scratch.codes[t], first_pixel, n_pixels, drive)
    elif layer.operation == Operation.SUM:
        row = code.sum_drives[layer.drive_row]
        left = _frame(code.layers[row.left], scratch, t)[first_pixel * layer.channels :]
        right = _frame(code.layers[row.right], scratch, t)[first_pixel * layer.channels :]
        _drive_by_sum(row, left, right, n_pixels * layer.channels, drive)
    else:
        _drive_by_window(code, layer, scratch, t, first_pixel, n_pixels, drive)


@njit(inline="always")
def _drive_by_window(
    code: StackCode, layer: Layer, scratch: Scratch, t: int, first_pixel: int, n_pixels: int, drive: Array
) -> None:
    row = code.window_drives[layer.drive_row]
    source = _frame(code.layers[row.source], scratch, t)
    taps = code.taps[row.taps_offset + first_pixel * row.n_taps :]
    weights = code.weights[row.weights_offset :]
    channels = layer.channels
    if layer.operation == Operation.DEPTHWISE:
        for i in range(unsigned(n_pixels * channels)):
            drive[i] = 0
        depthwise.convolve(drive, n_pixels, channels, source, taps, row.n_taps, weights)
        exponent = np.int32(row.exponent)
        for i in range(unsigned(n_pixels * channels)):
            drive[i] <<= exponent
    elif layer.reads_input:
        words = source.view(np.int16)
        dots.convolve(drive, n_pixels, channels, words, taps, row.n_taps, row.source_channels, weights, row.exponent)
    else:
        dots.convolve(drive, n_pixels, channels, source, taps, row.n_taps, row.source_channels, weights, row.exponent)


@njit(inline="always")
def _drive_by_lookups(
    code: StackCode, layer: Layer, codes: Array, first_pixel: int, n_pixels: int, drive: Array
) -> None:
    row = code.lookup_drives[layer.drive_row]
    origins = code.taps[row.first_origin + first_pixel :]
    offsets = code.taps[row.first_offset : row.first_origin]
    rows = code.weights[row.weights_offset :]
    lookups.convolve(drive, n_pixels, layer.channels, codes, origins, offsets, rows, row.n_rows, row.exponent)


@njit(inline="always")
def _drive_by_gather(
    code: StackCode, layer: Layer, block: int, scratch: Scratch, t: int, first_pixel: int, n_pixels: int, drive: Array
) -> None:
    row = code.gather_drives[layer.drive_row]
    event_list = code.event_lists[row.event_list]
    starts, neurons, values = _events_at(event_list, scratch, t)
    weights = code.weights[row.weights_offset + block * row.block_size :]
    lanes = layer.lanes  # a packed weight is one byte, so this is also the bytes of a row
    scale = np.int32(row.scale)
    for pixel in range(n_pixels):
        runs = code.runs[row.runs_offset + (first_pixel + pixel) * row.n_runs :][: row.n_runs]
        total = drive[pixel * layer.channels :]  # the next pixel overwrites any spare lanes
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


@njit(_nrt=False, forceinline=True)
def _update(
    rule: Rule, itemsize: int, table: Array, state: Array, column: int, drive: Array, out: Array, count: int
) -> None:
    if itemsize > 1:  # only a graded layer emits more than a byte
        graded = Rule(True, True, rule.rectify, False, False, False, 0, False, False, False)
        _step_block(graded, table, state, column, drive, out.view(np.int32), count)
    elif rule.is_graded or rule.has_current or rule.subtracts or rule.refractory:
        _step_block(rule, table, state, column, drive, out, count)
    elif rule.leaks:
        _step_block(_PLAIN_LIF, table, state, column, drive, out, count)
    else:
        _step_block(_PLAIN_IF, table, state, column, drive, out, count)


@njit(_nrt=False, forceinline=True)
def _step_block(rule: Rule, table: Array, state: Array, column: int, drive: Array, out: Array, count: int) -> None:
    """LLVM inlines this far more quickly than Numba would inline `step_block` four times."""
    step_block(rule, table, state, column, drive, out, 0, count)
