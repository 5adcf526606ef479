"""Measures of how well features show a table's structure.

`features` is always (rows, features). `groups` gives each row's class or cluster.
"""

from __future__ import annotations

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.signal import find_peaks
from scipy.stats import gaussian_kde
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from sklearn.preprocessing import StandardScaler

from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

ANGLES = np.linspace(-np.pi, np.pi, 101)  # at which Andrews curves are computed

_MAX_CLUSTERS = 8
_MAX_CLUSTERED_ROWS = 2000
_MAX_ANDREWS_COMPONENTS = 21  # a constant, and ten frequencies
_RIDGE = 1e-6  # added to the variances within groups, which may be zero, so that they can be divided by
_DENSITY_POINTS = 200


def cluster(features: Array, n_clusters: int | None, seed: int) -> tuple[Array, float]:
    """Return each row's k-means cluster, and the silhouette, which is 1 for clusters well apart and 0 for no structure.

    Args:
        features: The rows' features. The clusters are fitted on a sample of them.
        n_clusters: How many to form. With None, the number that has the best silhouette.
        seed: Fixes the sample, and the start of k-means.
    """
    sample = np.random.default_rng(seed).permutation(features)[:_MAX_CLUSTERED_ROWS]
    n_distinct = len(np.unique(sample, axis=0))
    most_possible = min(n_distinct, len(sample) - 1)
    fewest_wanted = n_clusters or 2
    if not 2 <= fewest_wanted <= most_possible:
        raise InputError(f"The rows are too few or too much alike to form {fewest_wanted} clusters.")

    candidates = [n_clusters] if n_clusters else range(2, min(most_possible, _MAX_CLUSTERS) + 1)
    models = [KMeans(k, n_init=4, random_state=seed).fit(sample) for k in candidates]
    silhouettes = [float(silhouette_score(sample, model.labels_)) for model in models]
    best = int(np.argmax(silhouettes))
    return models[best].predict(features), silhouettes[best]


class Band(NamedTuple):
    """The quartiles of a group's Andrews curves, at each of `ANGLES`."""

    low: Array
    median: Array
    high: Array


def andrews_bands(features: Array, groups: Array) -> list[Band]:
    """Return the band of each group's Andrews curves.

    An Andrews curve shows a row of many numbers as one line, so that similar rows have similar lines. The numbers,
    here the features' principal components, weigh the terms 1 / sqrt(2), sin(t), cos(t), sin(2t), cos(2t) and so on.
    """
    n_components = min(*features.shape, _MAX_ANDREWS_COMPONENTS)
    with np.errstate(invalid="ignore"):  # if no feature varies, PCA's share of explained variance is 0 / 0
        components = PCA(n_components, random_state=0).fit_transform(features)

    terms = [np.full(len(ANGLES), 1 / np.sqrt(2))]
    for frequency in range(1, n_components // 2 + 1):
        terms += [np.sin(frequency * ANGLES), np.cos(frequency * ANGLES)]
    basis = np.array(terms[:n_components])

    bands = []
    for group in np.unique(groups):
        curves = components[groups == group] @ basis
        bands.append(Band(*np.quantile(curves, (0.25, 0.5, 0.75), axis=0)))
    return bands


def overlap(bands: list[Band]) -> float:
    """Return the share of angles at which two of the `bands` overlap, as a mean over all pairs."""
    overlaps = [(a.low <= b.high) & (b.low <= a.high) for a, b in combinations(bands, 2)]
    return float(np.mean(overlaps))


def best_pair(features: Array, groups: Array) -> tuple[int, int]:
    """Return the two features that together set the groups furthest apart, by Fisher's criterion.

    That is the trace of inv(W) B, where B is the pair's covariance between the groups' means, and W its covariance
    within the groups. Both are 2 by 2, so the inverse is written out, and all pairs are computed at once.
    """
    standardised = StandardScaler().fit_transform(features)
    n_rows, n_features = standardised.shape
    names, group_of_row = np.unique_inverse(groups)
    group_means = np.array([standardised[groups == name].mean(axis=0) for name in names])
    row_means = group_means[group_of_row]
    total = standardised.T @ standardised / n_rows
    between = row_means.T @ row_means / n_rows
    within = total - between + _RIDGE * np.eye(n_features)

    # For the pair (i, j), the trace of W^-1 B is (Bii Wjj + Wii Bjj - 2 Bij Wij) / (Wii Wjj - Wij^2).
    own_between = np.diag(between)
    own_within = np.diag(within)
    numerators = np.outer(own_between, own_within) + np.outer(own_within, own_between) - 2 * between * within
    determinants = np.outer(own_within, own_within) - within**2
    # The diagonal pairs each feature with itself, and must neither divide by zero nor win.
    np.fill_diagonal(determinants, 1)
    criterion = numerators / determinants
    np.fill_diagonal(criterion, -1)
    first, second = np.unravel_index(criterion.argmax(), criterion.shape)
    return int(first), int(second)


def synchrony(rates: Array) -> float:
    """Return the mean correlation over all pairs of neurons whose `rates` vary. `rates` is (rows, neurons)."""
    varying = rates[:, rates.std(axis=0) > 0]
    correlations = np.corrcoef(varying.T)
    each_pair_once = np.triu_indices(varying.shape[1], 1)
    return float(correlations[each_pair_once].mean())


def n_maxima(values: Array) -> int:
    """Count the peaks in the smoothed distribution of `values` whose prominence is at least 5 % of its maximum."""
    grid = np.linspace(values.min(), values.max(), _DENSITY_POINTS)
    density = gaussian_kde(values.ravel())(grid)
    padded = np.pad(density, 1)  # so that either end can be a peak
    peaks, _ = find_peaks(padded, prominence=density.max() / 20)
    return len(peaks)
