"""A reservoir with a readout, as a scikit-learn regressor and classifier.

A *readout* is a linear map from the reservoir's state and its input to an answer. reservoirpy fits it.
A *case* is what gets one answer: a row, a whole sequence or, if `y` has a target for each step, one step. Targets and
answers are handled as one flat array of cases, in which the steps of each sequence follow those of the one before.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from reservoirpy.nodes import RLS, Ridge
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn import linear_model, metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from spikerig.host.data.splits import NO_LABEL, Clips
from spikerig.host.features.reservoir import EchoStateReservoir
from spikerig.host.features.sequences import Extractor, are_sequences, as_clips, segment_means, stacked
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_CALIBRATION_CASES = 5000  # about the most on which the probabilities are calibrated
_CALIBRATION_FOLDS = 5
_SHARPNESS_RANGE = (0.01, 100.0)


class _Readout(BaseEstimator):
    """A reservoir, and a linear map from its state and its input. The regressor and the classifier share it."""

    def __init__(
        self, reservoir: Extractor | None = None, *, readout: str = "least-squares", ridge: float = 1e-2
    ) -> None:
        self.reservoir = reservoir
        self.readout = readout
        self.ridge = ridge

    def _fit_reservoir(self, X: ArrayLike, y: ArrayLike, y_numeric: bool) -> tuple[Array | Clips, Array]:
        """Fit the reservoir. Return the checked samples, and the target of each case."""
        if self.readout not in ("least-squares", "rls") or not self.ridge > 0:
            raise InputError("The readout must be 'least-squares' or 'rls', and its ridge must be positive.")
        samples: Array | Clips
        if are_sequences(X):
            samples = as_clips(X)
            self.answers_each_step_ = _is_for_each_step(y, samples)
            targets = self._flat_targets(y, samples)
        else:
            samples, targets = validate_data(self, X, y, dtype=np.float64, y_numeric=y_numeric)
            self.answers_each_step_ = False
        reservoir = clone(self.reservoir or EchoStateReservoir())
        self.reservoir_ = reservoir.set_output(transform="default").fit(samples)
        self.n_features_in_ = self.reservoir_.n_features_in_
        return samples, targets

    def _flat_targets(self, y: Any, samples: Array | Clips) -> Array:
        if not (isinstance(samples, Clips) and self.answers_each_step_):
            return np.asarray(y)
        if not _is_for_each_step(y, samples):
            raise InputError("This answers at each step, so y needs a target for each step of each sequence.")
        return np.concatenate([np.asarray(targets) for targets in y])

    def _solve(self, pieces: Iterable[tuple[Array, Array]]) -> None:
        """Fit the map to `pieces` of inputs and wanted outputs, so that all cases are never in memory together."""
        filled = ((inputs, wanted) for inputs, wanted in pieces if len(inputs))
        if self.readout == "rls":
            self.readout_ = RLS(self.ridge, fit_bias=False)
            for inputs, wanted in filled:
                self.readout_.partial_fit(inputs, wanted)
        else:
            self.readout_ = Ridge(self.ridge, fit_bias=False)
            first = next(filled)
            self.readout_.initialize(*first)
            self.readout_.master(self.readout_.worker(*piece) for piece in itertools.chain([first], filled))

    def _checked(self, X: ArrayLike) -> Array | Clips:
        check_is_fitted(self)
        if not (self.reservoir_.takes_sequences_ or are_sequences(X)):
            return np.asarray(validate_data(self, X, dtype=np.float64, reset=False))
        samples: Array | Clips = self.reservoir_.checked(X)
        return samples

    def _outputs(self, samples: Array | Clips) -> Array:
        """Return the readout's (cases, outputs) values."""
        n_cases = self._case_edges(samples)[-1]
        outputs = np.empty((n_cases, self.readout_.Wout.shape[1]))
        for cases, inputs in self._readout_inputs(samples):
            outputs[cases] = inputs @ self.readout_.Wout
        return outputs

    def _readout_inputs(self, samples: Array | Clips) -> Iterator[tuple[slice, Array]]:
        """Yield some cases at a time, with the readout's inputs for them."""
        reservoir = self.reservoir_
        if not isinstance(samples, Clips):
            yield slice(None), _joined(reservoir.transform(samples), reservoir.scale_rows(samples))
            return
        edges = self._case_edges(samples)
        for sample, inputs, activity in reservoir.responses(samples):
            cases = slice(edges[sample], edges[sample + 1])
            if self.answers_each_step_:
                yield cases, _joined(reservoir.step_features(activity), inputs)
            else:
                n_segments = reservoir.segments
                yield cases, _joined(segment_means(activity, n_segments)[None], segment_means(inputs, n_segments)[None])

    def _case_edges(self, samples: Array | Clips) -> Array:
        """Return the number of each sample's first case, and then the number of all cases."""
        if isinstance(samples, Clips) and self.answers_each_step_:
            return np.concatenate([[0], samples.lengths.cumsum()])
        return np.arange(len(samples) + 1)

    def _case_weights(self, sample_weight: ArrayLike | None, samples: Array | Clips) -> Array:
        """Give each case the weight of its sample."""
        weights = np.ones(len(samples)) if sample_weight is None else np.asarray(sample_weight)
        return np.repeat(weights, np.diff(self._case_edges(samples)))

    def _by_sample(self, answers: Array, samples: Array | Clips) -> Array | list[Array]:
        """Lay the answers of all cases out as `y` was."""
        if not self.answers_each_step_:
            return answers
        return stacked(np.split(answers, self._case_edges(samples)[1:-1]))


class EchoStateRegressor(RegressorMixin, _Readout):
    """Predicts numbers as a linear function of a reservoir's state and its input.

    Args:
        reservoir: The reservoir, of which a copy is fitted. By default, `EchoStateReservoir()`. With a `SpikingPool`,
            this is a liquid state machine.
        readout: "least-squares" fits all cases at once, and "rls", recursive least squares, one at a time.
        ridge: The penalty on the squares of the readout's weights.

    Attributes:
        reservoir_: The fitted reservoir.
        readout_: reservoirpy's readout, whose weights are `Wout`.
        answers_each_step_: Whether it was fitted on a target for each step of some sequences.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the reservoir to the rows or sequences `X`, and then the readout to the numbers `y`.

        For sequences, `y` is (samples,) or (samples, steps), and may have a last axis of outputs. NaN is no target.
        """
        samples, targets = self._fit_reservoir(X, y, y_numeric=True)
        if targets.dtype.kind not in "biuf" or targets.ndim > 2 or np.isinf(targets).any():
            raise InputError("Each target must be a finite number or a vector of them, with NaN where there is none.")
        self.target_shape_ = targets.shape[1:]
        wanted = targets.astype(np.float64).reshape(len(targets), -1)
        is_known = _checked_known(np.asarray(~np.isnan(wanted).any(axis=1)))
        self._solve(
            (inputs[is_known[cases]], wanted[cases][is_known[cases]]) for cases, inputs in self._readout_inputs(samples)
        )
        return self

    def predict(self, X: ArrayLike) -> Array | list[Array]:
        """Return the numbers for each row, sequence or step of `X`, laid out as `y` was."""
        samples = self._checked(X)
        return self._by_sample(self._outputs(samples).reshape(-1, *self.target_shape_), samples)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R², over all the cases that have a target."""
        samples = self._checked(X)
        outputs = self._outputs(samples)
        wanted = np.asarray(self._flat_targets(y, samples), np.float64).reshape(outputs.shape)
        is_known = ~np.isnan(wanted).any(axis=1)
        weights = self._case_weights(sample_weight, samples)
        return float(metrics.r2_score(wanted[is_known], outputs[is_known], sample_weight=weights[is_known]))


class EchoStateClassifier(ClassifierMixin, _Readout):
    """Predicts a class, with a linear readout for each. It takes the arguments of `EchoStateRegressor`.

    Attributes:
        classes_: The classes, in the order of the readouts.
        reservoir_: The fitted reservoir.
        readout_: reservoirpy's readout, whose weights are `Wout`.
        answers_each_step_: Whether it was fitted on a label for each step of some sequences.
        sharpness_: The factor on the readouts' values before the softmax of `predict_proba`.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the reservoir to the rows or sequences `X`, and then each readout to give 1 for its class, and else 0.

        For sequences, `y` is (samples,), or (samples, steps) with -1 for a step that has no label.
        """
        samples, labels = self._fit_reservoir(X, y, y_numeric=False)
        if labels.ndim > 1:
            raise InputError("y needs one label for each sequence or step. Turn one-hot labels into classes by argmax.")
        is_known = _checked_known(self._are_labelled(labels))
        check_classification_targets(labels[is_known])
        self.classes_ = np.unique(labels[is_known])
        is_for_calibration = np.random.default_rng(0).random(len(labels)) < _CALIBRATION_CASES / is_known.sum()
        calibration_inputs = []
        calibration_wanted = []

        def pieces() -> Iterator[tuple[Array, Array]]:
            for cases, all_inputs in self._readout_inputs(samples):
                known = is_known[cases]
                inputs = all_inputs[known]
                one_hot = (labels[cases][known, None] == self.classes_).astype(np.float64)
                calibration_inputs.append(inputs[is_for_calibration[cases][known]])
                calibration_wanted.append(one_hot[is_for_calibration[cases][known]])
                yield inputs, one_hot

        self._solve(pieces())
        self.sharpness_ = self._calibrate(np.concatenate(calibration_inputs), np.concatenate(calibration_wanted))
        return self

    def predict(self, X: ArrayLike) -> Array | list[Array]:
        """Return the class whose readout is greatest, for each row, sequence or step of `X`."""
        samples = self._checked(X)
        return self._by_sample(self.classes_[self._outputs(samples).argmax(axis=1)], samples)

    def predict_proba(self, X: ArrayLike) -> Array | list[Array]:
        """Return the probability of each of `classes_`, along a last axis. The likeliest is what `predict` gives."""
        samples = self._checked(X)
        return self._by_sample(softmax(self.sharpness_ * self._outputs(samples), axis=1), samples)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy, over all the cases that have a label."""
        samples = self._checked(X)
        predicted = self.classes_[self._outputs(samples).argmax(axis=1)]
        labels = self._flat_targets(y, samples).reshape(predicted.shape)
        is_known = self._are_labelled(labels)
        weights = self._case_weights(sample_weight, samples)
        return float(metrics.accuracy_score(labels[is_known], predicted[is_known], sample_weight=weights[is_known]))

    def _are_labelled(self, labels: Array) -> Array:
        """Tell which cases have a label. Only a step can lack one: for a whole sample, -1 is a class."""
        if self.answers_each_step_:
            return np.asarray(labels != NO_LABEL)
        return np.ones(len(labels), bool)

    def _calibrate(self, inputs: Array, one_hot: Array) -> float:
        """Return the sharpness that gives the least log loss. This is known as temperature scaling.

        The readouts' values come from cross-validation, since those for the cases that were fitted are too good.
        """
        n_cases, n_classes = one_hot.shape
        if n_classes < 2:
            return 1.0
        # Neighbouring steps are much alike, so they stay together in one fold.
        order = np.arange(n_cases) if self.answers_each_step_ else np.random.default_rng(0).permutation(n_cases)
        one_hot = one_hot[order]
        solver = linear_model.Ridge(self.ridge, fit_intercept=False)
        outputs = cross_val_predict(solver, inputs[order], one_hot, cv=KFold(min(_CALIBRATION_FOLDS, n_cases)))
        # One more case of each class, as in Laplace's rule, keeps the sharpness finite if every answer is right.
        wanted = (n_cases * one_hot + 1) / (n_cases + n_classes)

        def loss(sharpness: float) -> float:
            return float(-(wanted * log_softmax(sharpness * outputs, axis=1)).sum())

        return float(minimize_scalar(loss, bounds=_SHARPNESS_RANGE, method="bounded").x)


def _is_for_each_step(y: Any, clips: Clips) -> bool:
    """Tell whether `y` has a target for each step of the `clips`, or else one for each clip."""
    shapes = [np.shape(target) for target in y] if np.iterable(y) else []
    if len(shapes) != len(clips):
        raise InputError(f"There are {len(clips):,} sequences, but y has targets for {len(shapes):,}.")
    if all(shape[:1] == (length,) for shape, length in zip(shapes, clips.lengths, strict=True)):
        return True
    is_padded = shapes[0][:1] == (clips.lengths.max(),)
    if len(set(shapes)) > 1 or is_padded:
        raise InputError("y needs one target for each sequence, or exactly as many for each as it has steps.")
    return False


def _checked_known(is_known: Array) -> Array:
    if not is_known.any():
        raise InputError("Nothing in y has a label or a target.")
    return is_known


def _joined(states: Array, inputs: Array) -> Array:
    ones = np.ones((len(states), 1))  # in place of each solver's own bias, so that both solve the same problem
    return np.hstack([states, inputs, ones])
