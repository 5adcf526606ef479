"""Score features by how well a linear readout gets the labels or the targets from them, beside the raw input.

A *case* is what gets one answer: a row, a sequence or a step. Its *credit* is its part in the score, which is the mean
of the credits. For a class that is 1 or 0, and the score is the accuracy. For a real target it is 1 less the squared
error over the targets' variance, and the score is R². *Units* are the sets of cases that are independent of each other,
such as all the steps of one sequence, or all the rows of one patient. The interval of a difference counts units.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from spikerig.host.learning.statistics import Difference, paired_difference, paired_mean_difference
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

FOLDS = 5
RAW_COLUMNS = "passthrough"  # scikit-learn's name for the transformer that changes nothing
_SHRINKAGE = 1e-4  # of a discriminant's covariance, which features that are alike would make singular
_RIDGES = np.logspace(-3, 4, 15)


class Scores(NamedTuple):
    """How well a linear readout does on cases that it was not fitted on.

    Attributes:
        value: The accuracy or, for real targets, the R², on the features.
        raw: The same on the raw input.
        gain: The improvement, `value - raw`, with its confidence interval.
        cases: The number of rows, sequences or steps that were scored.
        commonest_share: The share of the commonest class among them, or None for real targets.
    """

    value: float
    raw: float
    gain: Difference
    cases: int
    commonest_share: float | None


def readout(is_regression: bool, for_steps: bool = False) -> Any:
    """Return a linear model for standardised features. A regression chooses its ridge from its own training cases.

    Steps are so many that their classifier is a discriminant, which has a closed form and is far quicker to fit.
    """
    if is_regression:
        model = RidgeCV(_RIDGES)
    elif for_steps:
        model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=_SHRINKAGE)
    else:
        model = LogisticRegression(max_iter=2000)
    return make_pipeline(StandardScaler(), model)


def cross_validate(
    extractor: Any,
    rows: Array,
    targets: Array,
    seed: int,
    *,
    is_regression: bool = False,
    groups: Array | None = None,
    preparation: Any = RAW_COLUMNS,
) -> Scores:
    """Cross-validate a readout, once from the `extractor`'s features and once from the raw `rows`, on the same folds.

    Everything is fitted anew for each fold, so nothing sees the rows that it is tested on.

    Args:
        extractor: A scikit-learn transformer.
        rows: The table's values.
        targets: Each row's class, or its real target.
        seed: Fixes the folds.
        is_regression: Whether the targets are real.
        groups: Each row's group, such as its patient, which no fold may divide.
        preparation: A transformer that comes first on both sides, such as to fill in missing cells.
    """
    divisions = folds(targets, seed, is_regression, groups)
    answers = held_out_answers(make_pipeline(preparation, extractor), rows, targets, divisions, is_regression)
    raw_answers = held_out_answers(preparation, rows, targets, divisions, is_regression)
    return compare(answers, raw_answers, targets, is_regression, groups)


def held_out_answers(
    transformer: Any, rows: Array, targets: Array, divisions: list[tuple[Array, Array]], is_regression: bool = False
) -> Array:
    """Return a readout's answer for each row, from the features of `transformer`, in the fold that tests that row."""
    pipeline = make_pipeline(transformer, readout(is_regression))
    return np.asarray(cross_val_predict(pipeline, rows, targets, cv=divisions))


def folds(
    targets: Array, seed: int, is_regression: bool = False, groups: Array | None = None
) -> list[tuple[Array, Array]]:
    """Return each fold's training rows and test rows. Each has its share of each class, as far as groups allow."""
    class_sizes = np.unique(targets, return_counts=True)[1]
    if groups is None:
        n_folds = min(FOLDS, len(targets) if is_regression else int(class_sizes.min()))
        splitter = (KFold if is_regression else StratifiedKFold)(n_folds, shuffle=True, random_state=seed)
        return list(splitter.split(targets, targets))

    n_groups = len(np.unique(groups))
    if n_groups < 2:
        raise InputError(f"All rows are in the group '{groups[0]}', so none can be held out.")
    if is_regression:
        return list(GroupKFold(min(FOLDS, n_groups)).split(targets, targets, groups))
    for name in np.unique(targets):
        own_groups = np.unique(groups[targets == name])
        if len(own_groups) < 2:
            raise InputError(
                f"The class '{name}' occurs only in the group '{own_groups[0]}', "
                "so it cannot be both learned from and tested on."
            )
    splitter = StratifiedGroupKFold(min(FOLDS, n_groups, int(class_sizes.min())), shuffle=True, random_state=seed)
    return [(train, test) for train, test in splitter.split(targets, targets, groups) if len(test)]


def compare(answers: Array, raw_answers: Array, truth: Array, is_regression: bool, units: Array | None) -> Scores:
    """Score the `answers` from the features, and those from the raw input. Without `units`, each case is its own."""
    credit = credits(answers, truth, is_regression)
    raw_credit = credits(raw_answers, truth, is_regression)
    if units is None and not is_regression:
        gain = paired_difference(raw_credit, credit)
    else:
        gain = _mean_over_units(credit - raw_credit, np.arange(len(truth)) if units is None else units)
    commonest_share = None if is_regression else float(np.unique(truth, return_counts=True)[1].max() / len(truth))
    return Scores(float(credit.mean()), float(raw_credit.mean()), gain, len(truth), commonest_share)


def credits(answers: Array, truth: Array, is_regression: bool) -> Array:
    """Return each case's credit. Several real targets count equally."""
    if not is_regression:
        return np.asarray(answers == truth, np.float64)
    truth = truth.reshape(len(truth), -1).astype(np.float64)
    variances = truth.var(axis=0)
    if not variances.all():
        raise InputError("A target is the same for everything that is scored, so it has no R².")
    return np.asarray(1 - ((answers.reshape(truth.shape) - truth) ** 2 / variances).mean(axis=1))


def _mean_over_units(differences: Array, units: Array) -> Difference:
    """Return the mean of the cases' `differences`, with the interval of a ratio of two sums over units."""
    unit_of_case = np.unique(units, return_inverse=True)[1]
    mean = differences.mean()
    mean_size = np.bincount(unit_of_case).mean()
    by_unit = mean + np.bincount(unit_of_case, differences - mean) / mean_size
    return paired_mean_difference(np.zeros_like(by_unit), by_unit)
