"""`spikerig robustness`: a network's error on corrupted images, as in the CIFAR-C benchmark.

mCE, the mean corruption error, divides the network's error under each corruption by a base network's, and takes the
mean of those ratios.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import Dt, InputRange, Json, LavaPython, Net, Readout, Reset, Seed, Source, Target
from spikerig.host.cli.output import command
from spikerig.host.cli.samples import selected_samples


def robustness(
    net: Net,
    data: Annotated[str, Option(help="A folder of CIFAR-C files, or data as for train, to corrupt its test samples.")],
    base: Annotated[Path | None, Option(help="The network whose errors mCE is relative to.")] = None,
    limit: Annotated[
        int | None, Option(min=1, help="The most images to use. Default: all of CIFAR-C, or 1,000 of other data.")
    ] = None,
    target: Target = "engine",
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    readout: Readout = None,
    input_range: InputRange = None,
    seed: Seed = 0,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Measure the error under 15 corruptions at 5 severities, and mCE against a base."""
    with command(as_json) as output:
        import numpy as np

        from spikerig.host.learning.robustness import CORRUPTIONS, NOT_COMPARABLE, SEVERITIES, measure

        paths = [net, base] if base else [net]
        read = partial(read_network, dt=dt, input_range=input_range, reset=reset, source=source, readout=readout)
        networks = [read(net, beside=base), read(base, beside=net)] if base else [read(net)]
        result = measure(networks, data, limit, resolve_target(target, lava_python), seed, paths)
        errors = result.errors[0]  # of NET, as (corruptions, severities)
        n_samples = len(result.selection.split.y)
        output.data = {
            "errors": dict(zip(CORRUPTIONS, errors.tolist(), strict=True)),
            "mean_error": errors.mean(),
            "samples": n_samples,
            "comparable": result.is_official,
            "mce": None,
        }
        selected_samples(networks[0], result.selection).show(output)

        severity_titles = [f">{severity}" for severity in range(1, SEVERITIES + 1)]
        header = ["Error at severity", *severity_titles, ">Mean"]
        rows = []
        for corruption, by_severity in zip(CORRUPTIONS, errors, strict=True):
            cells = [f"{error:.1%}" for error in by_severity]
            rows.append([corruption, *cells, f"{by_severity.mean():.1%}"])
        summary = f"On {n_samples:,} images, the mean error is {errors.mean():.2%}."

        # A corruption under which the base makes no error has no ratio.
        ratios = result.corruption_errors
        n_ratios = np.isfinite(ratios).sum()
        if base and n_ratios:
            mce = np.nanmean(ratios)
            base_errors = result.errors[1]
            output.data["mce"] = mce
            output.data["base_mean_error"] = base_errors.mean()
            header.append(">Of the base's")
            for row, ratio in zip(rows, ratios, strict=True):
                row.append(f"{ratio:.1%}")
            summary += f" mCE is {mce:.2%}, over the {n_ratios} on which the base errs."

        output.table(header, rows)
        output.say(summary)
        if not result.is_official:
            output.say(NOT_COMPARABLE, "yellow")
