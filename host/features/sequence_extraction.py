"""The work of `spikerig features` for sequence data: compute the features of both splits, and score them.

The extractor and the readout are fitted on the training split, and scored on the test split. Data with a target for
each sample gets a row of features for each sample. Data with a target for each step gets one for each step.
`scoring.py` defines a *case*, and `extraction.py` the *engine* and a *target* that runs a pool.
"""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spikerig.host.data.datasets import Dataset
from spikerig.host.data.splits import NO_LABEL, Clips, Split
from spikerig.host.features import extraction, scoring
from spikerig.host.features.extraction import Findings, Sample
from spikerig.host.features.sequences import Extractor, as_clips, segment_means
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.support.file_kinds import FEATURE_ARRAYS
from spikerig.support.files import allocate_large, atomic_write

_MAX_FITTED_STEPS = 50_000  # a readout for each step is fitted on a random sample of this many
_CASES_AT_ONCE = 2**14
_ROUNDING_SEQUENCES = 32  # on which a quantised pool is compared with the float one


@dataclass(frozen=True)
class SequenceExtraction:
    """The features of a data set of sequences, and what was found about them.

    Attributes:
        train: The training split's features, as (samples, features) or (samples, steps, features).
        test: The same for the test split.
        findings: What was found. Its differing rows count the training split's samples first.
    """

    train: Array
    test: Array
    findings: Findings


class Cases(NamedTuple):
    """The samples or steps of a split that have a target.

    Attributes:
        rows: The position of each, once the split's values are laid out with one row for each sample or step.
        targets: The target of each.
        samples: The sample that each belongs to.
    """

    rows: Array
    targets: Array
    samples: Array


def extract_sequences(data: Dataset, extractor: Extractor, seed: int = 0) -> SequenceExtraction:
    """Fit `extractor` to the training split, compute both splits' features on its target, and score them.

    `seed` fixes the steps on which the readout is fitted, and the cases that are drawn.
    """
    train_clips = clips_of(data.train)
    extractor.fit(train_clips)
    train = features_of(extractor, data.train)
    test = features_of(extractor, data.test)
    differing = []
    if extractor.target != "engine":
        on_engine = extraction.engine_twin(extractor).fit(train_clips)
        differs = _differs(train, features_of(on_engine, data.train)) + _differs(
            test, features_of(on_engine, data.test)
        )
        differing = np.flatnonzero(differs).tolist()

    raw_test = raw_values(data.test, extractor.segments)
    answers = answer(train, data.train, test, data.test, seed)
    raw_answers = answer(raw_values(data.train, extractor.segments), data.train, raw_test, data.test, seed)
    cases = cases_of(data.test)
    units = cases.samples if data.test.labels_each_step else None
    scores = scoring.compare(answers, raw_answers, cases.targets, data.test.is_regression, units)

    groups = (
        extraction.quarters(cases.targets[:, 0]) if data.test.is_regression else np.take(data.classes, cases.targets)
    )
    drawn = extraction.sample_rows(groups, seed)
    sample = Sample(_as_rows(test)[cases.rows[drawn]], _as_rows(raw_test)[cases.rows[drawn]], groups[drawn])
    some_clips = train_clips.take(slice(None, None, math.ceil(len(train_clips) / _ROUNDING_SEQUENCES)))
    findings = Findings(sample, scores, None, extraction.rounding(extractor, some_clips), differing)
    return SequenceExtraction(train, test, findings)


def clips_of(split: Split) -> Clips:
    """Return a split's sequences, without any padding."""
    return as_clips(split.x, split.lengths)


def features_of(extractor: Extractor, split: Split) -> Array:
    """Return the features of each sample or, if `split` has a target for each step, of each step, padded with zeros."""
    clips = clips_of(split)
    if not split.labels_each_step:
        return extractor.transform(clips)
    features = allocate_large((*split.y.shape[:2], extractor.n_neurons_), np.float32)
    for sample, _, activity in extractor.responses(clips):
        features[sample, : len(activity)] = extractor.step_features(activity)
        features[sample, len(activity) :] = 0
    return features


def cases_of(split: Split) -> Cases:
    """Return the samples or steps of `split` that have a target."""
    targets = _as_rows(split.y) if split.is_regression else split.y.ravel()
    is_known = ~np.isnan(targets).any(axis=1) if split.is_regression else targets != NO_LABEL
    rows = np.flatnonzero(is_known)
    if not len(rows):
        raise InputError("A split has no sample or step with a label, or with all of its targets.")
    cases_per_sample = len(targets) // len(split.y)
    return Cases(rows, targets[rows], rows // cases_per_sample)


def answer(train_values: Array, train: Split, test_values: Array, test: Split, seed: int) -> Array:
    """Fit a readout from `train_values` to the targets of `train`, and return its answer for each case of `test`."""
    rows, targets, _ = cases_of(train)
    if train.labels_each_step:
        chosen = np.sort(np.random.default_rng(seed).permutation(len(rows))[:_MAX_FITTED_STEPS])
        rows = rows[chosen]
        targets = targets[chosen]
    if (targets == targets[0]).all():
        raise InputError("Everything in the training split has the same label or target, so there is nothing to learn.")
    readout = scoring.readout(train.is_regression, train.labels_each_step)
    readout.fit(_as_rows(train_values)[rows].astype(np.float64), targets)

    test_rows = cases_of(test).rows
    pieces = np.array_split(test_rows, math.ceil(len(test_rows) / _CASES_AT_ONCE))
    return np.concatenate([readout.predict(_as_rows(test_values)[piece].astype(np.float64)) for piece in pieces])


def write_arrays(path: str | os.PathLike[str], result: SequenceExtraction, data: Dataset) -> None:
    """Write the features to an `.npz` file, with each split's labels or targets, lengths and groups."""
    arrays: dict[str, Any] = {}
    for name, features, split in (("train", result.train, data.train), ("test", result.test, data.test)):
        arrays[f"x_{name}"] = features
        arrays[f"targets_{name}" if split.is_regression else f"y_{name}"] = split.y
        if split.labels_each_step and split.lengths is not None:
            arrays[f"lengths_{name}"] = split.lengths
        if split.groups is not None:
            arrays[f"groups_{name}"] = split.groups
    if data.classes:
        arrays["class_names"] = np.array(data.classes)
    arrays[FEATURE_ARRAYS.mark.decode()] = np.array(1)  # the format's version, under a name that marks the file as ours
    with atomic_write(path, FEATURE_ARRAYS) as file:
        np.savez(file, **arrays)


def raw_values(split: Split, n_segments: int) -> Array:
    """Return the input itself, in the form that the features have: at each step, or as its means over segments."""
    if split.labels_each_step:
        return split.padded().reshape(*split.y.shape[:2], -1)
    return np.array([segment_means(clip, n_segments) for clip in clips_of(split)])


def _as_rows(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])


def _differs(features: Array, expected: Array) -> list[bool]:
    return [not np.array_equal(*pair) for pair in zip(features, expected, strict=True)]
