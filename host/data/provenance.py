"""Track which samples a network was trained on, so that it is scored on all the other samples and only on those.

A network comes from a *run*, the folder that `train` or `evolve` leaves, or from a `.snn` file. Three things identify
its training data, from the most telling to the least:

    fingerprints   a hash of each sample, which a run keeps
    digest         one hash of the whole training split, which a run and a `.snn` file both keep
    landmarks      a few of the fingerprints, which a `.snn` file keeps beside the digest

A `.snn` file's *training note* is the text in its header that holds the digest and the landmarks.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from spikerig.host.data.datasets import FEWEST_TO_DIVIDE, Dataset, Split, absolute_name, with_labels_of
from spikerig.host.data.groups import Grouping
from spikerig.host.data.sequences import read_for
from spikerig.host.learning import run_folder
from spikerig.host.learning.runs import Run, training_note
from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_LANDMARK = re.compile("[0-9a-f]{16}")
_SHARED_LANDMARKS = 0.5  # data that has this share of the landmarks is taken to be the training data, somewhat changed
_MOST_DUPLICATES = 0.02  # published test splits share a few samples with their training splits


class Selection(NamedTuple):
    """The samples of a data set that a network is run on, and why those.

    Attributes:
        split: The samples.
        scored: Which samples were chosen:
            "test_split": the test split that the data came with.
            "held_out": the fifth of the data that training held out.
            "unseen": every sample that the network was not trained on.
            "whole": all samples, since the network is taken not to have seen any.
            "none": all samples are run but none is scored, since none is known to be new to the network.
        reason: A sentence that explains the choice to the user.
        n_in_data: The number of samples that there were to choose from.
    """

    split: Split
    scored: Literal["test_split", "held_out", "unseen", "whole", "none"]
    reason: str
    n_in_data: int


@dataclass(frozen=True)
class _TrainingData:
    """What is known of a network's training data. `location` is its name or path at the time."""

    digest: str
    location: str | None = None
    fingerprints: Array | None = None
    landmarks: list[int] = field(default_factory=list)


def learned_from(data_sets: Iterable[Dataset], parent: Run | None) -> Array:
    """Return the sorted fingerprints of the training samples of `data_sets`, and of those that `parent` has seen."""
    distinct = {id(data): data for data in data_sets}  # hashing is slow, so a set that is given twice is hashed once
    parts = [data.train.fingerprints() for data in distinct.values()]
    inherited = parent.fingerprints() if parent else None
    if inherited is not None:
        parts.append(inherited)
    return np.unique(np.concatenate(parts))


def training_note_of(source: Path) -> str | None:
    """Return what a `.snn` file made from `source` should say of its training data, if anything is known of that.

    `source` is a run or a network's file.
    """
    if run := _run_at(source):
        return training_note(run.info, run.fingerprints())
    return _note_in(source)


def select_samples(
    data_name: str, net: Network, source: Path | None, limit: int | None, grouping: Grouping | None = None
) -> Selection:
    """Load the samples of a data set on which `net` can fairly be scored, labelled by the network's own classes.

    Args:
        data_name: The data set, as `read_for` takes it.
        net: The network.
        source: The run or the file that `net` came from, which may say what it was trained on.
        limit: The most samples to keep. They are spread evenly if they are sorted by class.
        grouping: How the data was grouped in training, if it was.
    """
    data = read_for(net, data_name, grouping)
    training = _training_data_of(source)
    if data.has_test_split:
        selection = _select_from_test_split(data, training)
    else:
        selection = _select_unseen(data, absolute_name(data_name), net, training)
    split = selection.split.at_most(limit)
    numbered = with_labels_of(net, replace(data, train=split, test=split))
    return selection._replace(split=numbered.test)


def _select_from_test_split(data: Dataset, training: _TrainingData | None) -> Selection:
    """Choose the test split, unless training divided the data in another way, as `--group` may."""
    n_samples = len(data.test.y)
    as_given = Selection(data.test, "test_split", "They are from the data's test split.", n_samples)
    if training is None:
        return as_given
    if training.fingerprints is not None:
        is_seen = np.isin(data.test.fingerprints(), training.fingerprints)
        if is_seen.mean() <= _MOST_DUPLICATES or data.digest() == training.digest:
            return as_given
        whole = data.train.joined(data.test)
        return _select_by_mask(whole, np.isin(whole.fingerprints(), training.fingerprints))

    if not training.landmarks or data.digest() == training.digest:
        return as_given
    advice = "If it was trained with --group, give the same --group and --test-group, or use its run's folder."
    landmarks = np.array(training.landmarks, np.uint64)
    if np.isin(landmarks, data.test.fingerprints()).any():
        reason = f"The network was trained on some of this test split, so none of it is scored. {advice}"
        return as_given._replace(scored="none", reason=reason)
    if np.isin(landmarks, data.train.fingerprints()).any():
        doubt = "The network was trained on another split of this data, so it may have seen some of them."
        return as_given._replace(reason=f"{as_given.reason} {doubt} {advice}")
    return as_given


def _select_unseen(data: Dataset, location: str, net: Network, training: _TrainingData | None) -> Selection:
    """Choose the samples to score from data that came without a test split."""
    whole = data.test
    n_samples = len(whole.y)
    divided = data.divided() if n_samples >= FEWEST_TO_DIVIDE else None
    if training is None:
        return _select_by_guessing(whole, divided, net)
    if divided and divided.digest() == training.digest:
        reason = "The network was trained on this data, so only the fifth that was held out is used."
        return Selection(divided.test, "held_out", reason, n_samples)

    if training.fingerprints is not None:
        is_seen = np.isin(whole.fingerprints(), training.fingerprints)
    else:  # there is no telling which samples were seen, so it is all of them or none
        is_seen = np.full(n_samples, _is_training_data(data, location, training))
    return _select_by_mask(whole, is_seen)


def _select_by_mask(whole: Split, is_seen: Array) -> Selection:
    """Leave out the samples that the network has seen."""
    n_samples = len(whole.y)
    n_seen = int(is_seen.sum())
    if n_seen == n_samples:
        reason = "The network was trained on this data, and no sample is known to be new to it, so none is scored."
        return Selection(whole, "none", reason, n_samples)
    if n_seen:
        reason = f"The network was trained on {n_seen:,} of the data's {n_samples:,} samples, which are left out."
        return Selection(whole.take(np.flatnonzero(~is_seen)), "unseen", reason, n_samples)
    return Selection(whole, "whole", "The network was not trained on this data, so it is used whole.", n_samples)


def _select_by_guessing(whole: Split, divided: Dataset | None, net: Network) -> Selection:
    """Choose for a network that does not say what it was trained on."""
    n_samples = len(whole.y)
    if divided and _has_port_for(net, divided):
        reason = (
            "The network has this data's classes and normalisation, so it was probably trained on it: "
            "only the fifth that train holds out is used."
        )
        return Selection(divided.test, "held_out", reason, n_samples)
    reason = "The data is used whole. The network does not say what it was trained on, so this is taken to be new."
    return Selection(whole, "whole", reason, n_samples)


def _is_training_data(data: Dataset, location: str, training: _TrainingData) -> bool:
    """Tell, without every sample's fingerprint, whether `data` is the training data, even if somewhat changed."""
    if location == training.location or data.digest() == training.digest:
        return True
    if not training.landmarks:
        return False
    is_present = np.isin(np.array(training.landmarks, np.uint64), data.test.fingerprints())
    return bool(is_present.mean() >= _SHARED_LANDMARKS)


def _has_port_for(net: Network, data: Dataset) -> bool:
    """Tell whether `train` on `data` would have produced the classes and the input (port) that `net` has."""
    port = net.inputs.get("image")
    if port is None or port.shape != data.train.x.shape[-3:]:
        return False
    if tuple(net.classes) != tuple(data.classes):
        return False
    try:
        expected = data.port()
    except InputError:  # the data is constant, so no network was trained on it
        return False
    # Quantising replaces the scale, and keeps the rest.
    same_scale = net.integer or np.allclose(port.scale, expected.scale, rtol=1e-9, atol=0)
    same_offset = np.allclose(port.offset, expected.offset, rtol=1e-9, atol=0)
    same_range = port.low == expected.low and port.high == expected.high
    return same_scale and same_offset and same_range


def _training_data_of(source: Path | None) -> _TrainingData | None:
    if source is None:
        return None
    if run := _run_at(source):
        return _TrainingData(run.info.data_digest, run.info.data, run.fingerprints())
    note = _note_in(source)
    if not note:
        return None
    digest, *words = note.split(" ")  # as `training_note` joined them
    landmarks = [int(word, 16) for word in words if _LANDMARK.fullmatch(word)]
    return _TrainingData(digest, landmarks=landmarks)


def _run_at(source: Path) -> Run | None:
    """Return the run at `source`, which is a run's folder or one of its two network files. Otherwise return None."""
    source = source.resolve()
    if source.name in (run_folder.INTEGER_NETWORK, run_folder.FLOAT_NETWORK) and source.is_file():
        source = source.parent
    try:
        return Run.open(source)
    except InputError:
        return None


def _note_in(source: Path) -> str | None:
    """Return what a `.snn` file's header says that it was trained on. Other files say nothing."""
    try:
        with safe_open(source, "numpy") as file:
            header = json.loads(file.metadata()["spikerig"])
        note = header["trained_on"]
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        return None
    return note if isinstance(note, str) else None
