"""`reproduce`: one command for each paper."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from spikerig.host.cli.output import Json, LavaPython, Output, Seed, command
from spikerig.host.cli.sources import Target
from spikerig.host.sections import Section

app = typer.Typer(help="Run a paper's experiments, and show our results beside its own.", no_args_is_help=True)
Folder = Annotated[Path | None, Option(help="A folder for report.html, which has the figures.")]


@app.command()
def gates(
    out: Folder = None,
    seconds: Annotated[float, Option(min=0.01, max=1000, help="Simulated time for each message.")] = 100,
    target: Target = "engine",
    seed: Seed = 0,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Message passing through spiking logic gates."""
    with command(as_json, lava_python) as output:
        from spikerig.host.logic import paper, report
        from spikerig.sim.backend import find_backend

        result = paper.reproduce(find_backend(target), seconds, seed)
        output.data = asdict(result)
        _show(output, out, f"Spiking gates on {target}", report.tables(result), lambda: report.pictures(result))


@app.command()
def plasticity(
    out: Folder = None,
    seeds: Annotated[int, Option(min=1, max=1000, help="Each has new data, a new pool and a new reservoir.")] = 10,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """STDP against intrinsic plasticity, as feature extractors."""
    with command(as_json) as output:
        from spikerig.host.plasticity import paper, report

        result = paper.reproduce(seeds, seed)
        output.data = {"seeds": seeds, "claims": [claim._asdict() for claim in result.claims], "means": result.means()}
        _show(
            output, out, "STDP and intrinsic plasticity", report.verdicts(result), lambda: report.paper_figures(result)
        )


def _show(
    output: Output, out: Path | None, title: str, tables: Sequence[Section], draw: Callable[[], Sequence[Section]]
) -> None:
    output.sections(tables)
    if out:
        from spikerig.host.report import write_sections

        write_sections(out / "report.html", title, [*tables, *draw()])
        output.data["report"] = out / "report.html"
    output.say(f"The report is in {out / 'report.html'}." if out else "--out DIR draws the figures.")
