"""Write a report as one self-contained HTML page, from the templates in `templates/`.

A conformance report compares the *engine*, spikerig's reference simulator, with other backends, its *peers*.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import jinja2

from spikerig.host.learning.runs import RunInfo
from spikerig.host.reports import figures, plots
from spikerig.host.reports.sections import Section
from spikerig.models.ir.readout import READOUTS
from spikerig.sim.conformance.evidence import now
from spikerig.sim.conformance.excerpts import ENGINE
from spikerig.sim.conformance.verdicts import Report
from spikerig.support.file_kinds import HTML_REPORT
from spikerig.support.files import write_bytes
from spikerig.support.versions import package_version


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
        date=report.date,
        report=report,
        others=others,
        overall=report.including(others),
        stages=stages,
        readout=READOUTS[report.readout],
        mismatch_figures=_mismatch_figures(report),
        training_figure=figures.training(run_info.training) if run_info and run_info.training else None,
        evolution_figure=figures.evolution(run_info.evolution) if run_info and run_info.evolution else None,
        raster_figure=figures.data_url(plots.raster(report)) if ENGINE in report.excerpts else None,
    )


def write_sections(path: str | os.PathLike[str], title: str, sections: Sequence[Section]) -> None:
    """Write to `path` a page that has `sections` of tables and figures under a `title`."""
    _write_page(path, "sections", title=title, sections=sections, date=now())


def _mismatch_figures(report: Report) -> dict[str, str]:
    """Plot the first mismatch of each backend that has one."""
    differing = [result.backend for result in report.results if result.first_mismatch]
    return {name: figures.data_url(plots.mismatch(report, name)) for name in differing}


def _readable_date(date: str) -> str:
    return datetime.fromisoformat(date).astimezone(UTC).strftime("%Y-%m-%d at %H:%M UTC")


def _write_page(path: str | os.PathLike[str], template: str, **context: object) -> None:
    """Fill in one of the templates. Every value is escaped. Figures are data URLs, which that does not harm."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("spikerig.host.reports"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["readable_date"] = _readable_date
    page = environment.get_template(f"{template}.html.jinja").render(version=package_version("spikerig"), **context)
    write_bytes(path, page.encode(errors="replace"), HTML_REPORT)
