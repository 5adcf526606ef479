"""Write a report as one self-contained HTML page, from the templates in `templates/`.

A conformance report compares the *engine*, spikerig's reference simulator, with other backends, its *peers*.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import NamedTuple

import jinja2

from spikerig.host.learning.runs import RunInfo
from spikerig.host.reports import figures
from spikerig.host.reports.sections import Section
from spikerig.models.ir.readout import READOUTS
from spikerig.sim.conformance.verdicts import Report
from spikerig.support.file_kinds import HTML_REPORT
from spikerig.support.files import write_bytes

_ENGINE = ""  # the engine's key in `Report.excerpts`, which holds each backend's spikes on a few samples


class Stage(NamedTuple):
    """The accuracy of one form of the network, such as before rounding.

    Attributes:
        name: What the page calls this form.
        accuracy: The share of samples that it gets right.
        samples: The number of samples that it was scored on.
        agreement: The share on which it gives the same answer as the first stage, if that is known.
    """

    name: str
    accuracy: float
    samples: int
    agreement: float | None = None


def write_html(
    report: Report,
    path: str | os.PathLike[str],
    title: str = "spikerig",
    *,
    stages: Sequence[Stage] = (),
    run_info: RunInfo | None = None,
    others: Mapping[str, Report] | None = None,
) -> None:
    """Write a conformance report as a page: the verdict first, then the evidence.

    Args:
        report: What `conform` returned.
        path: The file to write.
        title: What was checked.
        stages: Accuracies to show in place of the report's own scores.
        run_info: The info of the network's run, whose learning curves are then shown.
        others: The reports on further networks, by name. They count towards the page's verdict.

    Example:
        >>> spikerig.write_html(spikerig.conform(net, x, "lava"), "report.html", title="My network")
    """
    others = others or {}
    if not stages:
        stages = [Stage(score.stage, score.accuracy, report.samples, score.agreement) for score in report.scores]
    _write_page(
        path,
        "conformance",
        title=title,
        report=report,
        others=others,
        overall=report.including(others),
        stages=stages,
        readout=READOUTS[report.readout],
        voltage_figures=_voltage_figures(report),
        training_figure=figures.training(run_info.training) if run_info and run_info.training else None,
        evolution_figure=figures.evolution(run_info.evolution) if run_info and run_info.evolution else None,
        raster_figure=_raster_figure(report),
    )


def write_sections(path: str | os.PathLike[str], title: str, sections: Sequence[Section]) -> None:
    """Write to `path` a page that has `sections` of tables and figures under a `title`."""
    _write_page(path, "sections", title=title, sections=sections)


def _voltage_figures(report: Report) -> dict[str, str]:
    """Plot the first differing neuron's voltage, for each backend that has one."""
    plots = {}
    for result in report.results:
        if result.first_mismatch and result.diagnosis and result.diagnosis.expected_voltage:
            plots[result.backend] = figures.voltages(result.backend, result.first_mismatch, result.diagnosis)
    return plots


def _raster_figure(report: Report) -> str | None:
    """Plot the engine's spikes with one peer's on top. Prefer a peer that failed, as it has more to show."""
    engine_spikes = report.excerpts.get(_ENGINE)
    if not engine_spikes:
        return None
    with_spikes = [result for result in report.results if result.backend in report.excerpts]
    if not with_spikes:
        return figures.rasters(engine_spikes, peer=None)
    failed = [result for result in with_spikes if not result.passed]
    shown = failed[0] if failed else with_spikes[0]
    return figures.rasters(engine_spikes, figures.Peer(shown.backend, report.excerpts[shown.backend]))


def _write_page(path: str | os.PathLike[str], template: str, **context: object) -> None:
    """Fill in one of the templates. Every value is escaped. Figures are data URLs, which that does not harm."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("spikerig.host.reports"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template(f"{template}.html.jinja").render(version=version("spikerig"), **context)
    write_bytes(path, page.encode(errors="replace"), HTML_REPORT)
