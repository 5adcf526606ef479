"""What a pool and a reservoir have in common: they take the rows of a table, or sequences.

A *sequence* is (steps, channels), such as a sound's spectrum or an ECG. Several are an array of (samples, steps,
channels) or, if they differ in length, a list. The extractor starts each from rest, and keeps its state from one step
to the next. Its *activity* is what its neurons do at each step. A *segment* is one of a sequence's equal parts in time.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from spikerig.host.data.splits import Clips, batches_by_length
from spikerig.support import progress
from spikerig.support.arrays import Array, as_count
from spikerig.support.errors import InputError

DEFAULT_SEGMENTS = 4
_MAX_SEGMENTS = 1000


class Response(NamedTuple):
    """An extractor's response to one sequence.

    Attributes:
        sample: The sequence's position in the data.
        inputs: Its (steps, channels) values, scaled.
        activity: The (steps, neurons) activity.
    """

    sample: int
    inputs: Array
    activity: Array


class Extractor(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """A transformer for rows or for sequences. It takes the kind that it was fitted on.

    Attributes:
        scaler_: The scale of each column or channel.
        n_neurons_: The number of neurons.
        takes_sequences_: Whether it was fitted on sequences.
    """

    segments: int
    target: Any

    def transform(self, X: ArrayLike | Clips) -> Array:
        """Return a row of features for each row or sequence of `X`.

        A sequence's features are each neuron's mean activity in the first segment, then in the second, and so on.
        """
        samples = self.checked(X)
        if not isinstance(samples, Clips):
            return self._transform_rows(samples)
        features = np.empty((len(samples), self._n_features_out))
        for response in self.responses(samples):
            features[response.sample] = segment_means(response.activity, self.segments)
        return features

    def transform_steps(self, X: ArrayLike) -> Array | list[Array]:
        """Return the features at each step of the sequences `X`, which depend on that step and on earlier ones.

        They are an array of (samples, steps, neurons) or, if the sequences differ in length, a list.
        """
        clips = self.checked(X)
        if not isinstance(clips, Clips):
            raise InputError("Rows have no steps. Fit on sequences of (samples, steps, channels).")
        by_sample = {sample: self.step_features(activity) for sample, _, activity in self.responses(clips)}
        return stacked([by_sample[sample] for sample in range(len(clips))])

    def checked(self, X: ArrayLike | Clips) -> Array | Clips:
        """Return `X` as rows or as clips, once it is known to be of the kind that was fitted."""
        check_is_fitted(self)
        if are_sequences(X) != self.takes_sequences_:
            if self.takes_sequences_:
                raise InputError("This was fitted on sequences: give (samples, steps, channels), or x[None] for one.")
            raise InputError("This was fitted on the rows of a table, so it cannot take sequences.")
        if self.takes_sequences_:
            return as_clips(X)
        return np.asarray(validate_data(self, X, dtype=np.float64, reset=False))

    def responses(self, clips: Clips) -> Iterator[Response]:
        """Yield the response to each clip, in any order. Only one batch of them is in memory at a time."""
        batches = list(batches_by_length(clips.lengths, self._values_per_step()))
        for batch in progress.track(batches, "Running the sequences"):
            inputs = self._scaled_batch(clips[batch])
            activity = self._run_sequences(inputs)
            for row, sample in enumerate(batch.tolist()):
                length = clips.lengths[sample]
                yield Response(sample, inputs[row, :length], activity[row, :length])

    def step_features(self, activity: Array) -> Array:
        """Return the features at each step, for one sequence's (steps, neurons) `activity`."""
        return activity

    def _fit_scaler(self, X: ArrayLike, scaler: Any, n_neurons: int) -> Array | Clips:
        """Fit `scaler` to the columns or the channels of `X`, and return `X` as rows or as clips."""
        self.scaler_ = scaler.set_output(transform="default")  # arrays, even if data frames are the default
        self.takes_sequences_ = are_sequences(X)
        self.n_neurons_ = n_neurons
        self._n_features_out = n_neurons  # scikit-learn names the features from this
        if not self.takes_sequences_:
            rows: Array = validate_data(self, X, dtype=np.float64)
            self.scaler_.fit(rows)
            return rows

        self._n_features_out *= as_count(self.segments, "segments", 1, _MAX_SEGMENTS)
        clips = as_clips(X)
        n_channels = math.prod(clips.step_shape)
        for batch in batches_by_length(clips.lengths, n_channels):
            steps = np.concatenate([clips[sample] for sample in batch]).reshape(-1, n_channels)
            self.scaler_.partial_fit(validate_data(self, steps, dtype=np.float64))
        return clips

    def _scaled_batch(self, batch: Array) -> Array:
        """Check and scale some sequences, and return them as (samples, steps, channels)."""
        n_samples, n_steps = batch.shape[:2]
        steps = validate_data(self, batch.reshape(n_samples * n_steps, -1), dtype=np.float64, reset=False)
        return self.scale_rows(steps).reshape(n_samples, n_steps, -1)

    def scale_rows(self, rows: Array) -> Array:
        """Scale some rows, or the steps of a sequence, as the neurons take them."""
        return np.asarray(self.scaler_.transform(rows))

    @abstractmethod
    def _transform_rows(self, rows: Array) -> Array:
        """Return the features of some rows."""

    @abstractmethod
    def _run_sequences(self, inputs: Array) -> Array:
        """Return the (samples, steps, neurons) activity for scaled `inputs` of (samples, steps, channels)."""

    @abstractmethod
    def _values_per_step(self) -> int:
        """Return about how many numbers it takes to run one step of one sequence."""


def are_sequences(X: Any) -> bool:
    """Tell whether `X` holds sequences, and not rows."""
    is_array_of_arrays = isinstance(X, np.ndarray) and X.dtype == object and X.ndim == 1
    if isinstance(X, list | tuple) or is_array_of_arrays:
        return len(X) > 0 and np.ndim(X[0]) >= 2
    return bool(getattr(X, "ndim", 0) >= 3)


def as_clips(X: Any, lengths: Array | None = None) -> Clips:
    """Return sequences as clips, without copying them. `lengths` are their numbers of steps, if they are padded."""
    if isinstance(X, Clips):
        return X
    sequences = [np.asarray(sequence) for sequence in X]
    if lengths is not None:
        sequences = [sequence[:length] for sequence, length in zip(sequences, lengths, strict=True)]
    if not sequences:
        raise InputError("There are no sequences.")
    step_shape = sequences[0].shape[1:]
    for index, sequence in enumerate(sequences):
        if sequence.shape[1:] != step_shape or not sequence.size or sequence.dtype.kind not in "biuf":
            raise InputError(
                f"Each sequence needs at least one step, and numbers of shape {step_shape} at each. "
                f"Sequence {index} has shape {sequence.shape} and type {sequence.dtype}."
            )
    return Clips(sequences, step_shape)


def segment_means(steps: Array, n_segments: int) -> Array:
    """Return the means of (steps, ...) values over each segment, end to end. Short sequences reuse steps."""
    edges = np.arange(n_segments + 1) * len(steps) // n_segments
    means = []
    for start, stop in itertools.pairwise(edges):
        means.append(steps[start : max(stop, start + 1)].mean(axis=0).ravel())
    return np.concatenate(means)


def stacked(values: list[Array]) -> Array | list[Array]:
    """Return each sequence's `values` as one array if their shapes agree, and else as they are."""
    have_one_shape = len({value.shape for value in values}) == 1
    return np.stack(values) if have_one_shape else values
