"""What `reproduce plasticity` shows: the verdicts on the paper's claims, and its figures, as sections of a report.

A heading that starts with ">" aligns its column to the right.
"""

from __future__ import annotations

from spikerig.host.features.report import ANDREWS_CAPTION, METHOD_TITLES, RATE_UNIT, STATE_UNIT
from spikerig.host.papers.plasticity import Reproduction
from spikerig.host.reports.sections import Section, Table
from spikerig.support.arrays import Array
from spikerig.support.text import counted


def verdicts(result: Reproduction) -> list[Section]:
    """Say which of the paper's claims hold in `result`, and give the mean measures behind that."""
    return [_claims(result), _means(result)]


def paper_figures(result: Reproduction) -> list[Section]:
    """Draw the paper's Figures 2 to 6 for the first seed of `result`."""
    from spikerig.host.features import figures

    def features_of(*methods: str) -> dict[str, Array]:
        return {METHOD_TITLES[method]: result.features[method] for method in methods}

    labels = result.labels
    pools = features_of("static", "stdp")
    data_and_pools = features_of("raw", "static", "stdp")
    reservoirs = features_of("esn", "esn-ip")
    return [
        Section("Figure 2: the data", image=figures.points(result.features["raw"], labels)),
        Section("Figure 3: firing rates", image=figures.rate_maps(pools, labels, RATE_UNIT)),
        Section("Figure 4: Andrews plots", ANDREWS_CAPTION, image=figures.andrews(data_and_pools, labels)),
        Section("Figure 5: equilibrium states", image=figures.distributions(reservoirs, labels, STATE_UNIT)),
        Section("Figure 6: distributions of rates", image=figures.distributions(pools, labels, RATE_UNIT)),
    ]


def _claims(result: Reproduction) -> Section:
    rows = []
    for claim in result.claims:
        verdict = "holds" if claim.holds else "does not hold"
        rows.append((claim.claim, claim.test, f"{claim.seeds} of {len(result.seeds)}", verdict))
    text = "The paper gives neither parameters nor numbers. A claim holds if its test passes in 9 seeds of 10."
    return Section("The paper's claims", text, Table(["Claim", "Test", ">Seeds", "Verdict"], rows))


def _means(result: Reproduction) -> Section:
    rows = []
    for method, means in result.means().items():
        cells = [f"{mean:.3f}" for mean in means.values()]
        rows.append((METHOD_TITLES[method], *cells))
    headings = ["Features", ">Linear readout", ">Andrews overlap", ">Correlation", ">Maxima"]
    return Section(f"Means over {counted(len(result.seeds), 'seed')}", table=Table(headings, rows))
