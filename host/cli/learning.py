"""`train`, `evolve` and `demo`. Commands import what they need when they run, so that `--help` is quick."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from spikerig.host.cli.output import Json, LavaPython, Overwrite, Seed, command

_DATA = "digits, cifar10, cifar100, fashion-mnist, an .npz file, a folder of IDX files, or a folder of class folders."


def train(
    data: Annotated[str, Option(help=_DATA)],
    out: Annotated[Path, Option(help="The folder for the run.")],
    model: Annotated[str, Option(help="sew-tiny, sew-small, sew18, sew34 or sew50.")] = "sew-small",
    epochs: int = 10,
    join: Annotated[str, Option(help="add, and or iand.")] = "add",
    neuron: Annotated[str, Option(help="if or lif.")] = "if",
    steps: Annotated[int, Option(help="T, the steps for each image. Frames bring their own.")] = 4,
    width: Annotated[int | None, Option(help="The first stage's channels, instead of the model's own.")] = None,
    stem_stride: Annotated[int, Option(help="2 halves the resolution, and quarters the work.")] = 1,
    bits: Annotated[int, Option(help="Of each weight, from 2 to 8.")] = 8,
    batch_size: Annotated[int | None, Option(help="Default: 64, or 32 for a small data set.")] = None,
    rate: Annotated[float, Option(help="The peak learning rate.")] = 0.03,
    shift: Annotated[
        int | None, Option(help="Move images by up to this many pixels. Default: only in long runs.")
    ] = None,
    flip: Annotated[bool | None, Option(help="Mirror images. Default: only for the named photo sets.")] = None,
    size: Annotated[int | None, Option(min=1, max=1024, help="The longer side at which image files are read.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a SEW ResNet, and finish on the chip's integer grid."""
    with command(as_json) as output:
        from spikerig.models.sew_config import SewConfig

        config = SewConfig(model, join, neuron, steps, width, stem_stride)

        from spikerig.host import training

        recipe = training.Recipe(epochs, batch_size, rate, shift, flip, size, bits, seed)
        record = training.train(data, out, config, recipe, overwrite).record
        output.data = {
            "run": out,
            "validation_accuracy": record.validation_accuracy,
            "test_accuracy": record.test_accuracy,
        }
        output.say(f"The {bits}-bit network scores {record.test_accuracy:.2%} on the test split. The run is in {out}.")


def evolve(
    run: Annotated[Path, Argument(help="A finished run.")],
    out: Annotated[Path, Option(help="The folder for the new run.")],
    bits: Annotated[int | None, Option(help="Score and deploy at this width, instead of the run's own.")] = None,
    generations: int = 20,
    mutation: Annotated[tuple[float, float], Option(help="F at the start and at the end.")] = (0.8, 0.3),
    crossover: Annotated[tuple[float, float], Option(help="CR at the start and at the end.")] = (0.7, 0.2),
    data: Annotated[str | None, Option(help="Where the run's data is, if it has moved.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Evolve a run's last checkpoints with CADE, scored as the network that will be deployed."""
    with command(as_json) as output:
        from spikerig.host.cade import Schedule
        from spikerig.host.runs import Run

        parent, schedule = Run.open(run), Schedule(generations, mutation, crossover)

        from spikerig.host import evolution

        child, validation, test = evolution.evolve(
            parent, out, schedule, bits=bits, source=data, seed=seed, overwrite=overwrite
        )
        output.data = {
            "run": out,
            "validation_accuracy_before": validation,
            "validation_accuracy_after": child.record.validation_accuracy,
            "test_accuracy_before": test,
            "test_accuracy_after": child.record.test_accuracy,
        }
        output.say(
            f"Validation accuracy, which was selected on: {validation:.2%} to {child.record.validation_accuracy:.2%}."
        )
        output.say(f"Test accuracy: {test:.2%} to {child.record.test_accuracy:.2%}. The run is in {out}.")


def demo(
    out: Annotated[Path, Option(help="The folder for the report, the networks and the runs.")] = Path("runs/demo"),
    seed: Seed = 0,
    overwrite: Overwrite = False,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Do the whole job on the built-in digits: train, evolve, export, run on Lava, and conform."""
    with command(as_json, lava_python) as output:
        from spikerig.host.cli.checking import show_report
        from spikerig.host.demo import run_demo

        outcome = run_demo(out, seed, overwrite)
        extra = [replace(r, backend=f"{r.backend}: {name}") for name, x in outcome.circuits.items() for r in x.results]
        show_report(output, replace(outcome.report, results=[*outcome.report.results, *extra]))
        output.data["results"] = outcome.report.as_dict()["results"]
        output.data["others"] = {name: report.as_dict() for name, report in outcome.circuits.items()}
        output.data |= {
            "test_accuracy": outcome.test_accuracy,
            "missing": outcome.missing,
            "report": outcome.page,
        }
        output.say(f"On Lava, the network scores {outcome.test_accuracy:.2%} on the test split. See {outcome.page}.")
