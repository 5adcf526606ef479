"""The work of `spikerig features`: turn each row of a table into features, and measure whether they help.

An extractor is a scikit-learn transformer: a spiking pool, whose features are firing rates, or an echo state network,
whose features are the states of its units. If the table has labels, a linear readout is scored on the features and on
the raw columns. Otherwise the features are clustered. `sequence_extraction.py` does the same work for sequences.

A *target* is the simulator or chip on which a pool runs. The *engine* is spikerig's own simulator, against which any
other target's features are checked.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from spikerig.host.data.splits import Clips
from spikerig.host.data.table_roles import MOST_CATEGORIES
from spikerig.host.features import measures, scoring
from spikerig.host.features.pool import DEFAULT_CHIP, SpikingPool
from spikerig.host.features.scoring import Scores
from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, UnsupportedError, check_choice

if TYPE_CHECKING:
    from spikerig.host.data.tables import Table

POOL_METHODS = ("static", "stdp")
RESERVOIR_METHODS = ("esn", "esn-ip")
METHODS = POOL_METHODS + RESERVOIR_METHODS
_RESERVOIR_PRESETS = {"default": {}, "paper": {"neurons": 20, "sigma": 0.2}}
_FEWEST_TARGETS = 5
_QUARTERS = ("1st quarter", "2nd quarter", "3rd quarter", "4th quarter")
_MAX_SAMPLED_ROWS = 5000  # a larger table is scored and drawn from a sample of about this size


class RoundedSetting(NamedTuple):
    """One of a pool's settings, as it was asked for and as the chip has it."""

    name: str
    asked: float
    on_chip: float


class Rounding(NamedTuple):
    """What quantising a pool for a chip changed.

    Attributes:
        settings: Each setting before and after.
        mean_change_hz: How far a rate moved, on average.
        mean_rate_hz: The mean rate of the float pool.
        correlation: The correlation between the rates of the float pool and of the quantised one.
    """

    settings: Sequence[RoundedSetting]
    mean_change_hz: float
    mean_rate_hz: float
    correlation: float


class Sample(NamedTuple):
    """Some rows to draw.

    Attributes:
        features: Their (rows, features) values.
        raw: The input from which those came.
        groups: Each one's class or cluster, or the quarter in which its real target lies.
    """

    features: Array
    raw: Array
    groups: Array


@dataclass(frozen=True)
class Findings:
    """What was found about the features of a table, or of sequences.

    Attributes:
        sample: The rows that are drawn. For a small table, those are all of them.
        scores: With labels, how well they can be read from the features.
        silhouette: Without labels, how far apart the clusters are.
        rounding: For a quantised pool, what quantising changed.
        differing_rows: The rows or sequences for which the target's features are not the engine's.
    """

    sample: Sample
    scores: Scores | None
    silhouette: float | None
    rounding: Rounding | None
    differing_rows: Sequence[int]


@dataclass(frozen=True)
class Extraction:
    """A table's (rows, features) `features`, each row's cluster if it has no labels, and the `findings`."""

    features: Array
    clusters: Array | None
    findings: Findings


def transformer(method: str, preset: str = "default", seed: int = 0, **settings: Any) -> Any:
    """Return the scikit-learn transformer of a method.

    Args:
        method: "static" is a spiking pool with fixed synapses, and "stdp" one whose synapses learn. "esn" is an echo
            state network, and "esn-ip" one that is tuned by intrinsic plasticity.
        preset: "default", or "paper" for the 20-neuron networks of `spikerig reproduce plasticity`.
        seed: The transformer's `random_state`.
        settings: Further parameters of the transformer. Those that are None are ignored.
    """
    check_choice("method", method, METHODS)
    check_choice("preset", preset, _RESERVOIR_PRESETS)
    if method in RESERVOIR_METHODS:
        from spikerig.host.features.reservoir import EchoStateReservoir

        extractor = EchoStateReservoir(ip=method == "esn-ip", random_state=seed)
        extractor.set_params(**_RESERVOIR_PRESETS[preset])
    else:
        extractor = SpikingPool(stdp=method == "stdp", preset=preset, random_state=seed)

    given = {name: value for name, value in settings.items() if value is not None}
    known = extractor.get_params()
    if unknown := sorted(given.keys() - known.keys()):
        raise UnsupportedError(f"{method} has no setting '{unknown[0]}'. It has: {', '.join(known)}.")
    return extractor.set_params(**given)


def extract(table: Table, extractor: Any, n_clusters: int | None = None, seed: int = 0) -> Extraction:
    """Compute every row's features on the extractor's target, check them against the engine's, and score them.

    Args:
        table: The table.
        extractor: What `transformer` returned. It is fitted here.
        n_clusters: For a table without labels, how many clusters to form. With None, the number that fits best.
        seed: Fixes the sample of rows, the folds and the clusters.
    """
    labelled = table.labelled_rows
    if table.labels is not None:
        _check_labels(table.labels[labelled], str(table.label), table.is_regression)
    rows = preparation(table).fit_transform(table.values)
    features = extractor.fit(rows).transform(rows)

    # The same extractor on the engine checks the target's features, and runs the cross-validation much faster.
    on_engine = engine_twin(extractor)
    expected = features if extractor.target == "engine" else clone(on_engine).fit_transform(rows)
    differing_rows = np.flatnonzero((features != expected).any(axis=1)).tolist()

    clusters = scores = silhouette = None
    if table.labels is None:
        clusters, silhouette = measures.cluster(features, n_clusters, seed)
        drawn = sample_rows(clusters, seed)
        groups = clusters[drawn]
    else:
        labelled_groups = quarters(table.labels[labelled]) if table.is_regression else table.labels[labelled]
        chosen = sample_rows(labelled_groups, seed)
        drawn = labelled[chosen]
        groups = labelled_groups[chosen]
        scores = scoring.cross_validate(
            on_engine,
            table.values[drawn],
            table.labels[drawn],
            seed,
            is_regression=table.is_regression,
            groups=None if table.groups is None else table.groups[drawn],
            preparation=preparation(table),
        )
    sample = Sample(features[drawn], rows[drawn], groups)
    findings = Findings(sample, scores, silhouette, rounding(extractor, sample.raw), differing_rows)
    return Extraction(features, clusters, findings)


def preparation(table: Table) -> Any:
    """Return a transformer, not yet fitted, that fills in the missing cells of `table` and encodes its categories."""
    is_category = np.array([name in table.categories for name in table.columns])
    medians = SimpleImputer(strategy="median", keep_empty_features=True)
    one_hot = OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=MOST_CATEGORIES, sparse_output=False)
    return ColumnTransformer([("numbers", medians, ~is_category), ("categories", one_hot, is_category)])


def engine_twin(extractor: Any) -> Any:
    """Return a copy of a fitted `extractor`, not yet fitted, that should give the same features on the engine."""
    twin = clone(extractor).set_params(target="engine")
    if _is_quantised(extractor):
        twin.set_params(chip=extractor.chip or DEFAULT_CHIP)
    return twin


def feature_names(extractor: Any, n_features: int) -> list[str]:
    """Return a name for each feature."""
    prefix = "rate" if isinstance(extractor, SpikingPool) else "state"
    return [f"{prefix}_{i}" for i in range(n_features)]


def quarters(targets: Array) -> Array:
    """Name the quarter of the real `targets` in which each lies, so that they can be sampled and drawn as classes."""
    quartiles = np.quantile(targets, [0.25, 0.5, 0.75])
    return np.take(_QUARTERS, np.searchsorted(quartiles, targets))


def _is_quantised(extractor: Any) -> bool:
    return isinstance(extractor, SpikingPool) and extractor.network_.integer


def _check_labels(labels: Array, column: str, is_regression: bool) -> None:
    classes, counts = np.unique(labels, return_counts=True)
    if is_regression:
        if len(labels) < _FEWEST_TARGETS or len(classes) < 2:
            raise InputError(
                f"The column '{column}' needs at least {_FEWEST_TARGETS} targets, which are not all equal."
            )
        return
    if len(classes) < 2:
        raise InputError(f"The column '{column}' has only one class, '{classes[0]}'.")
    if counts.min() < 2:
        raise InputError(
            f"The class '{classes[counts.argmin()]}' of column '{column}' has only one row, which cannot be both "
            "learned from and tested on. Check its spelling, or carry the column along with --keep. "
            "If the column holds real targets, pass --task regress."
        )


def sample_rows(groups: Array, seed: int) -> Array:
    """Draw the same share of each group's rows, and enough of a rare group for every fold."""
    rng = np.random.default_rng(seed)
    share = _MAX_SAMPLED_ROWS / len(groups)
    samples = []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        n_drawn = max(round(len(members) * share), scoring.FOLDS)
        samples.append(rng.permutation(members)[:n_drawn])
    return np.sort(np.concatenate(samples))


def rounding(pool: Any, samples: Array | Clips) -> Rounding | None:
    """Compare a quantised pool with the float pool that it came from, on the engine. Other extractors give None."""
    if not _is_quantised(pool):
        return None
    on_engine = copy.copy(pool).set_params(target="engine")
    chip_rates = on_engine.transform(samples)
    on_engine.network_ = pool.float_network_
    float_rates = on_engine.transform(samples)
    return Rounding(
        settings=_rounded_settings(pool.float_network_, pool.network_),
        mean_change_hz=float(np.abs(chip_rates - float_rates).mean()),
        mean_rate_hz=float(float_rates.mean()),
        correlation=float(np.corrcoef(float_rates.ravel(), chip_rates.ravel())[0, 1]),
    )


def _rounded_settings(float_net: Network, chip_net: Network) -> list[RoundedSetting]:
    asked = float_net["pool"].parameters
    on_chip = chip_net["pool"].parameters
    units_per_mv = chip_net.neurons["pool"].gain
    settings = [
        RoundedSetting("threshold, mV", asked["threshold"].item(), on_chip["threshold"].item() / units_per_mv),
        RoundedSetting("voltage decay", asked["voltage_decay"].item(), on_chip["voltage_decay"].item()),
    ]
    for name, asked_rule in float_net.plastic.items():
        chip_rule = chip_net.plastic[name]
        weight_spacing_mv = 2**chip_rule.exponent / units_per_mv
        settings += [
            RoundedSetting("rate", asked_rule.rate, chip_rule.rate),
            RoundedSetting("alpha", asked_rule.alpha, chip_rule.alpha),
            RoundedSetting("mu", asked_rule.mu, chip_rule.mu),
            RoundedSetting("tau", asked_rule.tau, chip_rule.tau),
            RoundedSetting("limit, mV", asked_rule.limit, chip_rule.limit * weight_spacing_mv),
            RoundedSetting("step between two weights, mV", 0.0, weight_spacing_mv),
        ]
    return settings
