"""`spikerig demo`: train a classifier of digits, run it on Lava, and compare its spikes across simulators.

`host/demo.py` does the work.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.conform import show_report
from spikerig.host.cli.destinations import destination
from spikerig.host.cli.options import Json, LavaPython, Overwrite, Seed
from spikerig.host.cli.output import command


def demo(
    out: Annotated[Path, destination("The folder for the report, the networks and the runs.")] = Path("runs/demo"),
    seed: Seed = 0,
    overwrite: Overwrite = False,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Do the whole job on the built-in digits: train, evolve, export, run on Lava, and conform."""
    with command(as_json) as output:
        from spikerig.host.demo import run_demo

        outcome = run_demo(out, seed, overwrite, resolve_target("lava", lava_python))
        # The verdict covers the small example circuits as well as the classifier. The JSON lists them under "others".
        show_report(output, outcome.report.including(outcome.circuits))
        output.data |= {
            "results": outcome.report.as_dict()["results"],
            "others": {name: report.as_dict() for name, report in outcome.circuits.items()},
            "test_accuracy": outcome.test_accuracy,
            "sequence_accuracy": outcome.sequence_accuracy,
            "missing": outcome.missing,
            "report": outcome.page,
        }
        output.say(f"The recurrent network tells {outcome.sequence_accuracy:.2%} of its test sweeps apart.")
        output.say(f"On Lava, the network scores {outcome.test_accuracy:.2%} on the test split. See {outcome.page}.")
