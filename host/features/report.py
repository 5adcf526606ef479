"""What `spikerig features` found, as sections of a report. They are printed, and with the pictures saved as HTML.

A *target* is the simulator or chip that ran the pool, and the *engine* is spikerig's own simulator, the reference.
A table's heading that starts with ">" aligns its column to the right.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest

from spikerig.host.data.table_roles import FEATURE, Treatment
from spikerig.host.features.extraction import RESERVOIR_METHODS, Findings, Rounding, Sample
from spikerig.host.features.scoring import Scores
from spikerig.host.reports.sections import Section, Table
from spikerig.support.arrays import Array

METHOD_TITLES = {
    "raw": "Raw columns",
    "static": "Static pool",
    "stdp": "STDP pool",
    "esn": "Reservoir",
    "esn-ip": "IP-tuned reservoir",
}
RATE_UNIT = "Rate, Hz"
STATE_UNIT = "State"
ANDREWS_CAPTION = "Each line is a group's median curve of the principal components, between its quartiles."
_SIGNIFICANCE = 0.05
_MOST_COLUMNS_LISTED = 30  # in a wider table, the columns that are treated alike share a line
_MOST_DRAWN_COLUMNS = 1000  # finding the best two of many more would take gigabytes


def columns(treatments: Sequence[Treatment]) -> Section:
    """Report what was done with each column of a table."""
    lines: dict[object, list[Treatment]] = {}
    for each in treatments:
        shares_a_line = len(treatments) > _MOST_COLUMNS_LISTED and each.role == FEATURE
        lines.setdefault((each.holds, each.action) if shares_a_line else each.name, []).append(each)
    rows = []
    for first, *others in lines.values():
        name = f"{first.name} and {len(others):,} more" if others else first.name
        n_missing = first.missing + sum(other.missing for other in others)
        rows.append((name, first.holds, n_missing, first.action))
    return Section("The columns", table=Table(["Column", "Holds", ">Missing", "What was done"], rows))


def scores(found: Scores, method: str, cases: str, raw_title: str = METHOD_TITLES["raw"]) -> Section:
    """Report a readout's scores. `cases` says what was scored, as in "cross-validated on 150 rows"."""
    heading = f"A linear readout, {cases}"
    named = [(raw_title, found.raw), (METHOD_TITLES[method], found.value)]
    if found.commonest_share is None:
        table = Table([heading, ">R²"], [(title, f"{value:.3f}") for title, value in named])
        gain = found.gain
        difference = f"{gain.mean:+.3f} (95 % interval {gain.low:+.3f} to {gain.high:+.3f})"
        difference += ", which is within noise" if gain.is_noise else ""
    else:
        rows = [(title, f"{value:.1%}", f"{found.commonest_share:.1%}") for title, value in named]
        table = Table([heading, ">Accuracy", ">Commonest class"], rows)
        difference = str(found.gain)
    text = f"The features make a difference of {difference}."
    if _may_be_guessing(found):
        text += " They are not shown to beat always answering the commonest class."
    return Section("Do the features help?", text, table)


def _may_be_guessing(found: Scores) -> bool:
    """Tell whether chance explains the features' accuracy. On noise they can still beat an unlucky raw readout."""
    if found.commonest_share is None:
        return False
    n_right = round(found.value * found.cases)
    return bool(binomtest(n_right, found.cases, found.commonest_share, alternative="greater").pvalue > _SIGNIFICANCE)


def clusters(cluster_of_row: Array, silhouette: float | None) -> Section:
    """Report the size of each cluster, and how far apart they are."""
    sizes = np.bincount(cluster_of_row).tolist()
    text = f"The silhouette is {silhouette:.2f}, where 1 is well apart and 0 is no structure."
    return Section("Clusters", text, Table([">Cluster", ">Rows"], list(enumerate(sizes))))


def on_target(result: Findings, method: str, target: str, noun: str) -> list[Section]:
    """Report what quantising changed, and whether `target` matched the engine. `noun` is "row" or "sample"."""
    sections = []
    if result.rounding:
        sections.append(_rounding(result.rounding, method))
    if differing := result.differing_rows:
        text = f"{len(differing):,} {noun}s differ from the engine's, and the first is data {noun} {differing[0] + 1}."
        sections.append(Section(f"On {target}", text))
    elif target != "engine":
        sections.append(Section(f"On {target}", f"Every feature from {target} equals the engine's."))
    return sections


def pictures(sample: Sample, method: str) -> list[Section]:
    """Draw the features of `sample`, which `method` made, beside the raw values unless those are very many.

    Only the largest groups are drawn, as many as there are colours.
    """
    from sklearn.preprocessing import scale

    from spikerig.host.features import figures

    drawn_groups = _largest_groups(sample.groups, len(figures.COLOURS))
    rows = np.isin(sample.groups, drawn_groups)
    groups = np.searchsorted(drawn_groups, sample.groups[rows])  # numbered from 0
    legend = {str(group): colour for group, colour in zip(drawn_groups, figures.COLOURS, strict=False)}

    features = {METHOD_TITLES[method]: sample.features[rows].astype(float)}
    raw_and_features = features
    if sample.raw.shape[1] <= _MOST_DRAWN_COLUMNS:
        raw_and_features = {METHOD_TITLES["raw"]: scale(sample.raw[rows].astype(float))} | features
    unit = STATE_UNIT if method in RESERVOIR_METHODS else RATE_UNIT
    caveat = "The pair is chosen on these same rows, so it flatters both sides."
    return [
        Section("Andrews plot", ANDREWS_CAPTION, image=figures.andrews(raw_and_features, groups), legend=legend),
        Section("The best two features", caveat, image=figures.best_pairs(raw_and_features, groups), legend=legend),
        Section("Rate map", image=figures.rate_maps(features, groups, unit)),
        Section("Distributions", image=figures.distributions(features, groups, unit), legend=legend),
    ]


def _rounding(rounding: Rounding, method: str) -> Section:
    text = (
        f"Inputs, biases and weights are rounded too. Rates moved by {rounding.mean_change_hz:.1f} Hz on average, "
        f"around a mean of {rounding.mean_rate_hz:.1f} Hz, and correlate with the float pool's at "
        f"{rounding.correlation:.4f}."
    )
    if method == "stdp":
        text += " The chip's rule has 7-bit traces, rounds at random, and sees a target's spike with no delay."
    rows = [(setting.name, f"{setting.asked:.5g}", f"{setting.on_chip:.5g}") for setting in rounding.settings]
    return Section("What the chip rounds", text, Table(["Setting", ">Asked for", ">On the chip"], rows))


def _largest_groups(groups: Array, n: int) -> Array:
    """Return the `n` groups that have the most rows, sorted by name."""
    names, sizes = np.unique(groups, return_counts=True)
    largest_first = names[np.argsort(-sizes, kind="stable")]
    return np.sort(largest_first[:n])
