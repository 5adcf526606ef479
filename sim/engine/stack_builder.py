"""Compile the layers of a stack into the phases and the arrays that `stack_data.py` describes.

A layer's *drive* is its weighted input. A *gather* computes it by adding weights only for *events*, the source neurons
that are not zero. A *block* is the output channels that are summed at once, and `lanes` is their number.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense
from spikerig.sim.engine import depthwise, dots, layout, lookups
from spikerig.sim.engine.gather import MOST_REPEATS, Gather
from spikerig.sim.engine.neurons import KernelForm, Rule
from spikerig.sim.engine.plan import Operation
from spikerig.sim.engine.simd import RUN_FIELDS, RUN_FIRST_PIXEL, RUN_ROW_SHIFT, RUN_STOP_PIXEL, SCAN_WIDTH
from spikerig.sim.engine.stack_data import (
    WEIGHTS_PER_CACHE_LINE,
    EventList,
    GatherDrive,
    Layer,
    LookupDrive,
    Phase,
    StackCode,
    SumDrive,
    WindowDrive,
    Work,
)
from spikerig.sim.engine.structs import struct_array
from spikerig.support.arrays import Array, Shape, aligned

_NEURONS_TOGETHER = 1024  # of adjacent pixels, which fire in one loop
_CACHE_LINE_BYTES = 64
_SPARE_COLUMNS = 128  # a drive may be written in whole vectors, which end up to this far past its last neuron


def build_stack(
    net: Network, forms: Mapping[str, KernelForm], operations: Mapping[str, Operation]
) -> tuple[StackCode, dict[str, Layer]]:
    """Compile the populations in `operations`, of which the first is the input. Return the code, and each one's row."""
    builder = _Builder(net, forms, operations)
    return builder.finish(), builder.layers


class _Division(NamedTuple):
    """How a layer's neurons are divided into pixels and blocks.

    Attributes:
        drive_row: The layer's index among the drives of the kind that its operation uses.
        n_pixels: The number of pixels. One may stand for several adjacent pixels of the image.
        lanes: The channels of a block.
        n_blocks: The number of blocks of channels.
        pixel_multiple: What the number of pixels that are computed together must be a multiple of.
    """

    drive_row: int
    n_pixels: int
    lanes: int
    n_blocks: int = 1
    pixel_multiple: int = 1


class _Builder:
    """Collects the rows and the arrays of a `StackCode`, layer by layer."""

    def __init__(self, net: Network, forms: Mapping[str, KernelForm], operations: Mapping[str, Operation]) -> None:
        self._net = net
        self._operations = operations
        self._number = {name: i for i, name in enumerate(operations)}
        self._rules = [forms[name].rule for name in operations]
        self.layers: dict[str, Layer] = {}
        self._event_lists: dict[str, EventList] = {}
        self._gather_drives: list[GatherDrive] = []
        self._window_drives: list[WindowDrive] = []
        self._lookup_drives: list[LookupDrive] = []
        self._sum_drives: list[SumDrive] = []
        self._phases: list[Phase] = []
        self._tables: list[Array] = []
        self._weights = [np.empty(0, np.int16)]
        self._runs = [np.empty((0, RUN_FIELDS), np.int32)]
        self._taps = [np.empty(0, np.int32)]

        # For each population whose events are gathered, the number of the last layer that does so.
        gathers = [name for name in operations if operations[name] == Operation.GATHER]
        self._last_reader = {net.incoming[name][0].source: self._number[name] for name in gathers}
        for name, operation in operations.items():
            if operation == Operation.INPUT:
                self.layers[name] = self._with_frames(name)
            else:
                self._add_layer(name, forms[name])
            if name in self._last_reader:
                self._add_event_list(name)

    def finish(self) -> StackCode:
        """Join what has been collected into the kernel's arrays."""
        weights = aligned((_total_length(self._weights),), np.int16)
        np.concatenate(self._weights, out=weights)
        columns = np.pad(np.hstack(self._tables), [(0, 0), (0, _SPARE_COLUMNS)])
        table = aligned(columns.shape, columns.dtype)  # in float32, unless any layer needs float64
        table[...] = columns
        return StackCode(
            phases=struct_array(Phase, self._phases),
            layers=struct_array(Layer, list(self.layers.values())),
            rules=struct_array(Rule, self._rules),
            event_lists=struct_array(EventList, list(self._event_lists.values())),
            gather_drives=struct_array(GatherDrive, self._gather_drives),
            window_drives=struct_array(WindowDrive, self._window_drives),
            lookup_drives=struct_array(LookupDrive, self._lookup_drives),
            sum_drives=struct_array(SumDrive, self._sum_drives),
            table=table,
            weights=weights,
            runs=np.vstack(self._runs),
            taps=np.hstack(self._taps),
        )

    def _with_frames(self, name: str) -> Layer:
        """Return a row that places a population's frames after those of the layers so far."""
        operation = self._operations[name]
        if operation == Operation.INPUT:
            itemsize = np.dtype(np.int16).itemsize
        else:
            itemsize = 1 if layout.fits_a_byte(self._net, name) else np.dtype(np.int32).itemsize
        population = self._net[name]
        n_zeros = max(population.shape[0] + dots.SPARE_CHANNELS, lookups.WORD_BYTES)
        return Layer(
            operation,
            size=population.size,
            itemsize=itemsize,
            frame_bytes=_round_up((population.size + n_zeros) * itemsize, _CACHE_LINE_BYTES),
            activity_offset=sum(layer.frame_bytes for layer in self.layers.values()),
        )

    def _add_layer(self, name: str, form: KernelForm) -> None:
        incoming = self._net.incoming[name]
        match incoming:
            case [Conv() | Dense() as projection] if self._operations[name] == Operation.GATHER:
                division = self._add_gather_drive(projection)
            case [Conv() as conv] if self._operations[name] == Operation.LOOKUPS:
                division = self._add_lookup_drive(conv)
            case [Conv() as conv]:
                division = self._add_window_drive(conv)
            case _:
                division = self._add_sum_drive(name)

        channels = self._net[name].size // division.n_pixels
        pixels_together = 1
        if division.n_blocks == 1:  # the sums of adjacent pixels are then adjacent too
            pixels_together = _round_up(min(_NEURONS_TOGETHER / channels, division.n_pixels), division.pixel_multiple)
        self.layers[name] = self._with_frames(name)._replace(
            reads_input=self._operations[incoming[0].source] == Operation.INPUT,
            drive_row=division.drive_row,
            table_column=sum(table.shape[1] for table in self._tables),
            start_voltage=form.start_voltage.item(),
            channels=channels,
            lanes=division.lanes,
            pixels_together=pixels_together,
        )

        shortest_table = form.layer_table(block=1)  # its columns repeat
        n_columns = _round_up(pixels_together * channels, _CACHE_LINE_BYTES)
        self._tables.append(shortest_table.take(np.arange(n_columns), axis=1, mode="wrap"))
        n_items = division.n_blocks * division.n_pixels
        self._phases.append(Phase(Work.FIRE, self._number[name], n_items, division.pixel_multiple))

    def _add_sum_drive(self, name: str) -> _Division:
        """A sum works neuron by neuron, so each whole row of the image counts as one pixel."""
        left, right = self._net.incoming[name]
        row = SumDrive(
            left=self._number[left.source],
            right=self._number[right.source],
            left_weight=left.weight.item() << left.exponent,
            right_weight=right.weight.item() << right.exponent,
        )
        self._sum_drives.append(row)
        channels, height, width = self._net[name].shape
        return _Division(len(self._sum_drives) - 1, n_pixels=height, lanes=width * channels)

    def _add_window_drive(self, conv: Conv) -> _Division:
        if self._operations[conv.target] == Operation.DEPTHWISE:
            weights, taps = depthwise.lay_out(self._net, conv)
            pixel_multiple = 1
        else:
            weights, taps = dots.lay_out(self._net, conv)
            pixel_multiple = dots.PIXELS
        row = WindowDrive(
            source=self._number[conv.source],
            weights_offset=self._add_weights(weights),
            taps_offset=self._add_taps(taps),
            n_taps=taps.shape[1],
            source_channels=self._net[conv.source].shape[0],
            exponent=conv.exponent,
        )
        self._window_drives.append(row)
        channels, height, width = self._net[conv.target].shape
        return _Division(len(self._window_drives) - 1, height * width, lanes=channels, pixel_multiple=pixel_multiple)

    def _add_lookup_drive(self, conv: Conv) -> _Division:
        laid_out = lookups.lay_out(self._net, conv)
        row = LookupDrive(
            source=self._number[conv.source],
            weights_offset=self._add_weights(laid_out.rows.ravel()),
            n_rows=laid_out.rows.shape[1],
            multiplier=laid_out.multiplier,
            exponent=conv.exponent,
            first_word=self._add_taps(laid_out.words),
            first_offset=self._add_taps(laid_out.offsets),
            first_origin=self._add_taps(laid_out.origins),
        )
        self._lookup_drives.append(row)
        self._phases.append(Phase(Work.ENCODE, self._number[conv.target], len(laid_out.words), _CACHE_LINE_BYTES))
        channels, height, width = self._net[conv.target].shape
        return _Division(len(self._lookup_drives) - 1, height * width, lanes=channels, pixel_multiple=lookups.PIXELS)

    def _add_gather_drive(self, projection: Conv | Dense) -> _Division:
        event_list = self._event_lists[projection.source]
        source_shape = _as_image(self._net[projection.source].shape)
        if isinstance(projection, Conv):
            gather = Gather.of_conv(self._net, projection)
            runs = gather.runs
        else:
            gather = Gather.of_dense(self._net, projection)
            _, height, width = source_shape
            runs = np.array([[(row * width, (row + 1) * width, 0) for row in range(height)]], np.int32)
        largest_value = self._net.ranges[projection.source].magnitude if event_list.has_values else 1
        n_pixels, n_runs, _ = runs.shape
        row = GatherDrive(
            event_list=list(self._event_lists).index(projection.source),
            weights_offset=self._add_weights(gather.blocks.ravel()),
            block_size=gather.blocks[0].size,
            runs_offset=_total_length(self._runs),
            n_runs=n_runs,
            burst=gather.burst(largest_value),
            scale=int(gather.scale),
        )
        self._gather_drives.append(row)
        self._runs.append(_runs_by_row(runs, source_shape).reshape(-1, RUN_FIELDS))
        return _Division(len(self._gather_drives) - 1, n_pixels, gather.lanes, n_blocks=len(gather.blocks))

    def _add_weights(self, weights: Array) -> int:
        """Keep a layer's weights, and return their offset. They are padded, so that the next layer's are aligned."""
        offset = _total_length(self._weights)
        self._weights.append(np.pad(weights, (0, -len(weights) % WEIGHTS_PER_CACHE_LINE)))
        return offset

    def _add_taps(self, indices: Array) -> int:
        """Keep some indices with which a layer reads its source, and return their offset."""
        offset = _total_length(self._taps)
        self._taps.append(indices.astype(np.int32).ravel())
        return offset

    def _add_event_list(self, name: str) -> None:
        channels, height, width = _as_image(self._net[name].shape)
        is_input = self._operations[name] == Operation.INPUT
        largest_value = int(self._net.ranges[name].high)
        has_values = is_input or largest_value > MOST_REPEATS
        levels = 1 if has_values else max(largest_value, 1)

        still_read = [each for each in self._event_lists if self._last_reader[each] > self._number[name]]
        slots_in_use = {self._event_lists[each].slot for each in still_read}
        number = len(self._event_lists)
        self._event_lists[name] = EventList(
            layer=self._number[name],
            has_values=has_values,
            levels=levels,
            n_rows=height,
            row_starts=width + 1,
            row_capacity=width * channels * levels + SCAN_WIDTH,
            slot=next(slot for slot in count() if slot not in slots_in_use),
        )
        self._phases.append(Phase(Work.LIST_EVENTS, number, n_items=height))


def _runs_by_row(runs: Array, source_shape: Shape) -> Array:
    """Adapt runs, each within one row of the source, to an `EventList`, which has a part for each row."""
    channels, _, width = source_shape
    row = runs[..., RUN_FIRST_PIXEL] // width
    adapted = runs.copy()
    adapted[..., RUN_FIRST_PIXEL] += row
    adapted[..., RUN_STOP_PIXEL] += row
    adapted[..., RUN_ROW_SHIFT] += row * width * channels
    return adapted


def _as_image(shape: Shape) -> Shape:
    return shape if layout.is_image(shape) else (math.prod(shape), 1, 1)


def _total_length(arrays: Sequence[Array]) -> int:
    return sum(len(array) for array in arrays)


def _round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
