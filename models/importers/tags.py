"""Tags: the record of what each element of a traced tensor is.

A *signal* is one layer's values, as a linear function of what the network's populations emit. A *moment* is an integer
that names a sample and a time. A *row* is all of a signal's values at one moment.

A tensor that depends on the model's input is *tracked*. It has a twin of the same shape, which holds integer *tags*.
An element's tag names its signal, its moment and its neuron, or says that the element is a constant. In place of a
signal, a tag can name a refusal. That is raised only when the element is read, so a model may compute anything on the
side, such as firing rates for a log.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from spikerig.models.importers.builder import Builder, Signal
from spikerig.models.importers.history import CHANGES_OVER_TIME, History
from spikerig.models.importers.moments import Timeline
from spikerig.models.ir.projections import Projection
from spikerig.support.arrays import MAX_NEURONS, Array, Shape
from spikerig.support.errors import InputError, UnsupportedError

CONSTANT = -1  # the tag of an element that does not depend on the input
_MAX_PARTS = 64  # the number of layers and earlier steps from which one row may be put together


class LayoutError(UnsupportedError):
    """Steps, samples or neurons are not where an operation needs them."""


class RefusedValueError(Exception):
    """A value has no exact form. `cause` has a clause that says why, and `module_name` is where it arose."""

    def __init__(self, module_name: str, cause: InputError) -> None:
        super().__init__(module_name, cause)
        self.module_name = module_name
        self.cause = cause


class Value(NamedTuple):
    """What a tracked tensor holds: rows of one signal, each of which fills the tensor's last axes.

    Attributes:
        signal: The signal to which every row belongs.
        moments: The moment of each row. Its shape is that of the tensor's leading axes.
    """

    signal: Signal
    moments: Tensor


class Tags:
    """The twins of all tracked tensors. Errors are clauses, such as "it combines different samples"."""

    def __init__(self, builder: Builder, history: History, timeline: Timeline) -> None:
        self.builder = builder
        self.history = history
        self.timeline = timeline
        self.twins: Any = WeakTensorKeyDictionary()
        self._meanings: list[Signal | RefusedValueError] = []  # a tag names its signal by the index here
        self._indices: dict[Signal | RefusedValueError, int] = {}
        self._results: dict[Any, Signal] = {}  # what `once` has returned

    def is_tracked(self, x: object) -> bool:
        """Tell whether `x` is a tensor that depends on the input."""
        return isinstance(x, Tensor) and x in self.twins

    def twin(self, x: Tensor) -> Tensor:
        """Return the tags of `x`, whether or not it is tracked."""
        tags: Tensor = self.twins[x].contiguous() if self.is_tracked(x) else torch.full(x.shape, CONSTANT)
        return tags

    def starts_at_first_step(self, x: Tensor) -> bool:
        """Tell whether any element of `x` is of the first step, or is the same at every step."""
        times = self.timeline.time_of(self._moments(self.twin(x)))
        return bool(((times == 0) | (times == self.timeline.always)).any())

    def is_mean_over_steps(self, x: Tensor) -> bool:
        """Tell whether the last element of `x` is a mean over all steps, or a multiple of one such as their sum."""
        last_tag = self.twin(x).reshape(-1)[-1:]
        return bool((self.timeline.time_of(self._moments(last_tag)) == self.timeline.mean).any())

    def write(self, x: Tensor, value: Value) -> None:
        """Tag the tensor `x` as holding `value`."""
        # A tag is (signal * n_moments + moment) * MAX_NEURONS + neuron. The part in brackets identifies the row.
        row_ids = self._index(value.signal) * self.timeline.n_moments + value.moments
        tags = row_ids.reshape(-1, 1) * MAX_NEURONS + torch.arange(value.signal.size)
        self.twins[x] = tags.view(x.shape)

    def refuse(self, x: Tensor, refusal: RefusedValueError) -> None:
        """Tag the tensor `x` as having no exact form."""
        self.twins[x] = torch.full(x.shape, self._index(refusal) * self.timeline.n_moments * MAX_NEURONS)

    def raise_if_refused(self, x: Tensor) -> None:
        """Raise the refusal that any element of `x` carries."""
        tags = self.twin(x)
        for index in self._signal_indices(tags[tags != CONSTANT]).unique_consecutive().unique().tolist():
            self._signal(index)

    def read(self, x: Tensor, row_shape: Shape | None = None) -> Value:
        """Return what `x` holds. Each row fills its last axes, which are found out unless `row_shape` gives them."""
        tags = self.twin(x)
        if row_shape is None:
            row_shape = self._row_shape(tags)
        rows = tags.reshape(-1, math.prod(row_shape))
        found = self._whole_rows(rows) or self._assembled_rows(rows, x.reshape(rows.shape))
        by_time, moments = found

        by_time = {time: self.reshaped(signal, row_shape or (1,)) for time, signal in by_time.items()}
        signal = by_time[max(by_time)]
        if len(set(by_time.values())) > 1:
            if max(by_time) >= self.timeline.n_steps:
                raise LayoutError("it mixes single steps with still values, or with sums over steps")
            signal, corrections = self.history.settle(by_time)
            if corrections:
                raise UnsupportedError(CHANGES_OVER_TIME)
        return Value(signal, moments.view(x.shape[: x.ndim - len(row_shape)]))

    def once(self, operation: Callable[..., Signal], *arguments: Any) -> Signal:
        """Return `operation(*arguments)`, and call it only the first time.

        A module repeats its operations at every step, but the network needs each of them once.
        """
        key = (operation, _fingerprint(arguments))
        if key not in self._results:
            self._results[key] = operation(*arguments)
        return self._results[key]

    def reshaped(self, signal: Signal, shape: Shape) -> Signal:
        """Return the values of `signal` under another `shape`."""
        return self.once(self.builder.reshape, signal, shape)

    def delayed(self, signal: Signal, steps: int) -> Signal:
        """Return `signal` as it was `steps` ago."""
        return self.once(self.history.delayed, signal, steps) if steps else signal

    def _index(self, meaning: Signal | RefusedValueError) -> int:
        if meaning not in self._indices:
            self._indices[meaning] = len(self._meanings)
            self._meanings.append(meaning)
        return self._indices[meaning]

    def _signal(self, index: int) -> Signal:
        meaning = self._meanings[index]
        if isinstance(meaning, RefusedValueError):
            raise meaning.with_traceback(None)
        return meaning

    def _signal_indices(self, tags: Tensor) -> Tensor:
        return tags // (MAX_NEURONS * self.timeline.n_moments)

    def _moments(self, tags: Tensor) -> Tensor:
        return tags // MAX_NEURONS % self.timeline.n_moments

    def _row_shape(self, tags: Tensor) -> Shape:
        """Return the last axes: those that are left after the leading ones, along which the neuron stays the same."""
        neurons = tags % MAX_NEURONS
        while neurons.ndim and (neurons == neurons[-1]).all():
            neurons = neurons[-1]
        row_shape = tuple(neurons.shape)
        # Axes of length 1 leave a choice: in a tensor of (4, 1, 10), both (10,) and (1, 10) hold 10 values.
        last_tag = tags.reshape(-1)[-1]
        if last_tag != CONSTANT:
            shape = self._signal(int(self._signal_indices(last_tag))).shape
            if math.prod(shape) == math.prod(row_shape) and tuple(tags.shape[-len(shape) :]) == shape:
                return shape
        return row_shape

    def _whole_rows(self, rows: Tensor) -> tuple[dict[int, Signal], Tensor] | None:
        """If each row is a whole signal in order, return the signal at each time and the moment of each row."""
        size = rows.shape[1]
        first = rows[:, 0]
        if (first % MAX_NEURONS).any() or not torch.equal(rows, first[:, None] + torch.arange(size)):
            return None
        moments = self._moments(first)
        pairs = set(zip(self.timeline.time_of(moments).tolist(), self._signal_indices(first).tolist(), strict=True))
        by_time = {time: self._signal(index) for time, index in pairs}
        if any(signal.size != size for signal in by_time.values()):
            return None
        if len(by_time) < len(pairs):
            raise LayoutError("it treats different layers as samples of one batch")
        return by_time, moments

    def _assembled_rows(self, rows: Tensor, values: Tensor) -> tuple[dict[int, Signal], Tensor]:
        """Read rows that are put together from slices of layers, from earlier steps and from constants."""
        timeline = self.timeline
        is_constant = rows == CONSTANT
        for index in self._signal_indices(rows[~is_constant]).unique().tolist():
            self._signal(index)  # a refusal says more than anything below
        if is_constant.all(dim=1).any():
            raise LayoutError("some of the steps or samples that it is given do not come from the model's input")
        moments = self._moments(rows)
        samples = timeline.sample_of(moments).masked_fill(is_constant, -1)
        row_samples = samples.amax(dim=1)
        if ((samples != row_samples[:, None]) & ~is_constant).any():
            raise LayoutError("it combines different samples")

        # A row's time is the latest of its elements'. Those of earlier steps are delayed.
        times = timeline.time_of(moments)
        is_timeless = is_constant | (times == timeline.always)
        row_times = times.masked_fill(is_timeless, -1).amax(dim=1)
        lags = (row_times[:, None] - times).masked_fill(is_timeless, 0)
        row_times = row_times.masked_fill(row_times < 0, timeline.always)
        if lags[row_times > timeline.always].any():
            raise LayoutError("it mixes single steps with sums over steps")

        origins = (self._signal_indices(rows) * MAX_NEURONS + rows % MAX_NEURONS).masked_fill(is_constant, CONSTANT)
        layout = (origins, lags, values.double().masked_fill(~is_constant, 0))
        by_time = {}
        for time in row_times.unique().tolist():
            at_time = [table[row_times == time] for table in layout]
            if any((table != table[0]).any() for table in at_time):
                raise LayoutError("its input's neurons are mixed with steps or samples")
            by_time[time] = self.once(self._assemble, *(table[0].numpy() for table in at_time))
        return by_time, timeline.at(row_times, row_samples)

    def _assemble(self, origins: Array, lags: Array, constants: Array) -> Signal:
        """Return the signal whose element i is neuron `origins[i]` as it was `lags[i]` steps ago, or a constant."""
        indices, neurons = np.divmod(origins, MAX_NEURONS)
        is_tracked = origins != CONSTANT
        sources = np.unique([indices[is_tracked], lags[is_tracked]], axis=1).T
        if len(sources) > _MAX_PARTS:
            raise LayoutError("it treats the steps as neurons")
        parts = []
        for index, lag in sources.tolist():
            signal = self.delayed(self._signal(index), lag)
            places = np.flatnonzero(is_tracked & (indices == index) & (lags == lag))
            selection = sparse.csr_array((np.ones(len(places)), (places, neurons[places])), (len(origins), signal.size))
            parts.append(self.builder.sparse(signal.name, signal, selection))
        return self.builder.scale(self.builder.total(parts[0].name, parts), 1, constants)


def _fingerprint(argument: Any) -> Any:
    """Return something hashable that is equal for equal arguments. A signal is equal only to itself."""
    if isinstance(argument, list | tuple):
        return tuple(_fingerprint(item) for item in argument)
    if isinstance(argument, np.ndarray):
        return argument.shape, hash(argument.tobytes())
    if isinstance(argument, Projection):
        return _fingerprint(list(vars(argument).values()))
    return argument
