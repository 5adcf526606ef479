"""Knowledge distillation: let a model learn a teacher's probabilities for the classes, and not only the labels.

A label says that a picture shows a wolf. A teacher also says that it looks more like a dog than like a bus, which is
worth most where there are few pictures. The teacher gives only features, so a linear classifier is fitted to those.
"""

from __future__ import annotations

import warnings

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_LABEL_SHARE = 0.2  # of each target, which keeps it right where the teacher is wrong
_LOGIT_SPREAD = 1.0  # the standard deviation to which the logits are scaled. Sharper ones would only repeat the labels
_INVERSE_PENALTY = 0.05  # on the classifier's weights, for features that have a variance of 1
_MAX_ITERATIONS = 100


def soft_targets(features: Array, labels: Array, indices: Array, n_classes: int) -> Array:
    """Return, as (samples, classes), the probabilities that a model should learn to give.

    Args:
        features: The teacher's features of each sample.
        labels: The class of each sample.
        indices: The samples that are learned from. No other is looked at, so the validation split stays unseen.
            The other samples' rows are zero.
        n_classes: The number of the model's outputs.
    """
    own_labels = labels[indices]
    centred = features[indices] - features[indices].mean(axis=0)
    spread = centred.std()
    if not 0 < spread < np.inf:
        raise InputError("The teacher's features do not tell the pictures apart, so there is nothing to learn from it.")

    targets = np.zeros((len(labels), n_classes), np.float32)
    classes = np.unique(own_labels)
    logits = _logits(centred / spread, own_labels)
    targets[np.ix_(indices, classes)] = (1 - _LABEL_SHARE) * softmax(logits * _LOGIT_SPREAD / logits.std(), axis=1)
    targets[indices, own_labels] += _LABEL_SHARE
    return targets


def _logits(features: Array, labels: Array) -> Array:
    """Fit a linear classifier, and return its logits for the same samples, with a column for each class among them."""
    classifier = LogisticRegression(C=_INVERSE_PENALTY, max_iter=_MAX_ITERATIONS)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a rough fit does as well
        logits: Array = classifier.fit(features, labels).decision_function(features)
    if logits.ndim == 1:  # for two classes, scikit-learn gives only the difference
        return np.stack([-logits, logits], axis=1)
    return logits
