"""The data that `stack_builder.py` compiles for a stack, and the memory in which `stack_kernel.py` runs it.

A *stack* is the leading layers of an integer network, run in one compiled call. A layer's *drive* is its weighted
input, and a *frame* is what it emits in one step. An *event* is a source neuron that is not zero, and a *gather* is a
convolution or a dense layer that is computed from events.

The layers share flat arrays. An offset into the `Scratch` is given for one frame, and is multiplied by the number of
frames. `gather.py`, `dots.py`, `lookups.py` and `depthwise.py` explain the drives, and `structs.py` the coding
conventions.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from spikerig.sim.engine.plan import Operation
from spikerig.sim.engine.threads import CACHE_LINE, MOST_PER_SAMPLE
from spikerig.support.arrays import Array

WEIGHTS_PER_CACHE_LINE = 32

# A neuron often emits the same as two steps before. So what it emits in all even steps is gathered only once, as one
# *common frame*, and so is what it emits in all odd steps. Each step then gathers only the rest.
N_COMMON_FRAMES = 2

# The counters that the threads share, each in a cache line of its own. They count on from run to run.
SAMPLES_BEGUN = 0
TASKS_DONE = CACHE_LINE
TICKETS_DRAWN = 2 * CACHE_LINE  # of the first share, which those of the others follow
N_COUNTERS = TICKETS_DRAWN + MOST_PER_SAMPLE * CACHE_LINE


class Work(IntEnum):
    """What a phase does to each of its items, in all steps."""

    FIRE = 0  # compute one block of channels of one pixel of a layer
    LIST_EVENTS = 1  # list the events in one row of a population's image
    ENCODE = 2  # make one code for a layer of lookups


class Phase(NamedTuple):
    """Items of work that may be done at once, when all earlier phases are done."""

    work: Work
    subject: int  # the number of the layer or, for LIST_EVENTS, of the list
    n_items: int
    multiple: int = 1  # the items are best taken in multiples of this


class Layer(NamedTuple):
    """One population of the stack. The input is the first, and has only frames."""

    operation: Operation
    size: int
    itemsize: int  # 1 for a layer that others may read, 2 for the input, and 4 for a layer of larger values
    frame_bytes: int  # the room for one frame, which is followed by at least one pixel of zeros
    activity_offset: int
    reads_input: bool = False
    drive_row: int = 0  # its row among the drives of the kind that its operation uses
    table_column: int = 0
    start_voltage: float = 0.0
    channels: int = 0  # of one pixel, which may stand for several adjacent pixels of the image
    lanes: int = 0  # the channels of one block
    pixels_together: int = 0  # that fire in one loop


class EventList(NamedTuple):
    """Where a population's events are listed for the gathers that read them, as `gather_kernel.py` describes.

    Each row of the image has its own part of the list, in which neurons are counted from the start of the row. So
    threads can list rows side by side. A population that is not an image is one row of one pixel.
    """

    layer: int
    has_values: bool
    levels: int  # the most times that a neuron is listed
    n_rows: int
    row_starts: int  # one more than the pixels of a row
    row_capacity: int  # the room for one row's events
    slot: int  # its row in the scratch's lists, which another list takes over once this one has been read


class GatherDrive(NamedTuple):
    """A convolution or a dense layer that is computed from events."""

    event_list: int
    weights_offset: int
    block_size: int  # the length of one block's weights
    runs_offset: int
    n_runs: int  # for each pixel
    burst: int  # the events that can be summed in 16 bits
    scale: int


class WindowDrive(NamedTuple):
    """A convolution that reads every neuron of the layer `source` in its window: dot products, or a depthwise one."""

    source: int
    weights_offset: int
    taps_offset: int
    n_taps: int  # for each pixel
    source_channels: int
    exponent: int


class LookupDrive(NamedTuple):
    """A convolution of the layer `source` that is computed from its codes. The fields place a `lookups.Lookups`."""

    source: int
    weights_offset: int
    n_rows: int  # for each offset
    multiplier: int
    exponent: int
    # In the `taps`, where the words, the offsets and the origins follow each other.
    first_word: int
    first_offset: int
    first_origin: int


class SumDrive(NamedTuple):
    """The weighted sum of the layers `left` and `right`."""

    left: int
    right: int
    left_weight: int
    right_weight: int


class StackCode(NamedTuple):
    """All that does not change from run to run."""

    # Structured arrays of the classes above, and each layer's `Rule`.
    phases: Array
    layers: Array
    rules: Array
    event_lists: Array
    gather_drives: Array
    window_drives: Array
    lookup_drives: Array
    sum_drives: Array
    # The layers' parameters, weights, runs and taps, end to end.
    table: Array
    weights: Array
    runs: Array
    taps: Array


class Scratch(NamedTuple):
    """What the threads share: the activity and the lists of events of the sample that is running, and the counters."""

    n_shares: int  # into which each phase is divided, one for each thread
    tasks_per_share: int
    n_steps: int
    n_input_steps: int  # 1 if the input is constant
    activity: Array
    codes: Array  # a row for each step, which each layer of lookups overwrites
    # A row for each slot.
    starts: Array
    neurons: Array
    values: Array
    counters: Array


class Buffers(NamedTuple):
    """The memory that each thread has to itself."""

    drives: Array  # of the neurons that fire together: in this step, and then from each common frame
    state: Array  # with the columns of the table
    rows: Array  # of an image whose events are listed: one of a common frame, and one of the rest of a step
