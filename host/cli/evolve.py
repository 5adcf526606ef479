"""`spikerig evolve`: improve a network by differential evolution, and store the result as a new run.

Differential evolution improves a population of candidates, the *members*. It mixes members into a mutant with the step
size F, and copies each coordinate of the mutant into a trial with the chance CR. CADE, cosine annealing differential
evolution, moves F and CR along a curve. A *run* is the folder that `train` or `evolve` writes.

Most options are not read by name here. `from_options` hands each to the field of `cade.Settings` or `evolution.Plan`
that has the same name.
"""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from spikerig.host.cli.backends import resolve_target
from spikerig.host.cli.destinations import check_output, destination
from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import Device, Json, LavaPython, Overwrite, Seed
from spikerig.host.cli.output import command
from spikerig.host.cli.presets import Config, Preset, from_options
from spikerig.host.cli.samples import Group, TestGroup, show_training_axes
from spikerig.host.reports.sections import Section, Table
from spikerig.support import file_kinds

if TYPE_CHECKING:
    from spikerig.host.learning.evolution import Outcome

_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "search": "weights",
        "fitness": "accuracy",
        "generations": 99,
        "mutation": (1e-5, 1e-9),
        "crossover": (1e-5, 1e-9),
    },
}


def evolve(
    context: Context,
    source: Annotated[Path, Argument(help="A finished run, or a float .snn file with --data.")],
    out: Annotated[Path, destination("The folder for the new run. An unfinished one there resumes.")],
    bits: Annotated[
        int | None, Option(help="Score and deploy with weights of this many bits. Default: the run's.")
    ] = None,
    search: Annotated[
        str | None,
        Option(
            help="Evolve all the 'weights', or three numbers for each of the 'layers'. "
            "Default: weights for a trained run at its own 6 to 8 bits."
        ),
    ] = None,
    generations: int = 20,
    members: Annotated[
        int, Option(help="The population's size for --search layers. For weights, the run sets it.")
    ] = 8,
    compensate: Annotated[bool, Option(help="Let weights make up for rounding, pruning and a target's errors.")] = True,
    algorithm: Annotated[
        str, Option(help="How F and CR are set: cade (on curves), de (fixed), or sade or shade (adaptive).")
    ] = "cade",
    mutation: Annotated[
        tuple[float, float], Option(metavar="MAX MIN", help="The range of F, the size of a mutation.")
    ] = (0.8, 0.3),
    crossover: Annotated[
        tuple[float, float], Option(metavar="MAX MIN", help="The range of CR, the chance that a coordinate mutates.")
    ] = (0.7, 0.2),
    strategy: Annotated[
        int,
        Option(
            help="When CADE updates F and CR. 1: after a generation with no improvement. 2: after every generation. "
            "3: as 2, with noise. 4: as 1, with noise."
        ),
    ] = 2,
    mutation_curve: Annotated[str, Option(help="The curve that F follows: cos, sin or fixed.")] = "cos",
    crossover_curve: Annotated[str, Option(help="The curve that CR follows: cos, sin or fixed.")] = "cos",
    half_period: Annotated[
        int | None, Option(help="The curves' half period, in generations. Default: --generations.")
    ] = None,
    tolerance: Annotated[float, Option(min=0, help="Stop once the members' fitnesses are this close.")] = 0.0,
    fitness: Annotated[str, Option(help="What to optimise on the validation split: loss or accuracy.")] = "loss",
    samples: Annotated[int | None, Option(help="Search on only this many validation samples.")] = None,
    max_operations: Annotated[
        float | None, Option(help="Prune weights until an inference takes at most this many synaptic operations.")
    ] = None,
    max_flash: Annotated[
        int | None, Option(help="Remove channels until a board needs at most this many bytes of flash.")
    ] = None,
    max_cores: Annotated[
        int | None, Option(help="Remove channels until Loihi 2 needs at most this many cores.")
    ] = None,
    target: Annotated[
        str, Option(help="Where the fitness is measured: engine, lava, ... One that is not exact is corrected for.")
    ] = "engine",
    data: Annotated[str | None, Option(help="The data of a .snn file, or a run's if it has moved.")] = None,
    group: Group = None,
    test_group: TestGroup = None,
    report: Annotated[Path | None, destination("Write an HTML report.")] = None,
    preset: Preset = "default",
    config: Config = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    device: Device = "auto",
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Evolve a network with CADE, scored as the integer network that will be deployed."""
    with command(as_json) as output:
        from spikerig.host.data.groups import Grouping
        from spikerig.host.learning import budget, cade, cluster, evolution
        from spikerig.host.learning.runs import Run

        check_output(report, file_kinds.HTML_REPORT, [source, data, config])
        settings = from_options(cade.Settings, context, _PRESETS)
        plan = from_options(evolution.Plan, context, _PRESETS)
        parent = read_network(source) if source.is_file() else Run.open(source)
        # The plan is stored with the run, so it keeps the target's plain name, and a backend is passed beside it.
        resolved = resolve_target(target, lava_python)
        backend = None if isinstance(resolved, str) else resolved
        grouping = Grouping.from_options(group, test_group)
        on_read = partial(show_training_axes, output)
        with cluster.joined(device):
            outcome = evolution.evolve(parent, out, settings, plan, data, overwrite, on_read, backend, grouping)

        comparison = _comparison(outcome)
        output.data["run"] = out
        output.data |= _accuracies(outcome)
        output.data |= {key: outcome.costs.get(key) for key in budget.UNITS}
        output.sections([comparison])
        output.say(f"The run is in {out}.")
        if report and cluster.rank() == 0:
            _write_report(report, source, outcome, comparison)


def _accuracies(outcome: Outcome) -> dict[str, Any]:
    """Return the comparison for `--json`. A rival is a baseline, and its gain is the test accuracy won over it."""
    evolved = outcome.run.info
    start = outcome.rivals[0]  # the network that the search began with
    return {
        "validation_accuracy_before": start.validation_accuracy,
        "validation_accuracy_after": evolved.validation_accuracy,
        "test_accuracy_before": start.test_accuracy,
        "test_accuracy_after": evolved.test_accuracy,
        "measure": evolved.measure,
        "gain": asdict(start.gain),
        "within_noise": start.gain.is_noise,
        "search_gain": asdict(outcome.baseline.gain),
        "search_baseline": outcome.baseline.name,
        "test_accuracy_on_engine": outcome.engine_accuracy,
        "rivals": [rival._asdict() | {"gain": asdict(rival.gain)} for rival in outcome.rivals],
    }


def _comparison(outcome: Outcome) -> Section:
    """Return a table of the evolved network's accuracy beside its rivals', with sentences that sum it up."""
    from spikerig.host.learning.budget import describe
    from spikerig.host.learning.runs import MEASURES

    evolved = outcome.run.info
    measure = MEASURES[evolved.measure]
    rows = [
        (rival.name, measure.show(rival.validation_accuracy), measure.show(rival.test_accuracy), str(rival.gain))
        for rival in outcome.rivals
    ]
    rows.append(("Evolved", measure.show(evolved.validation_accuracy), measure.show(evolved.test_accuracy), ""))
    table = Table(["Network", ">Validation", ">Test", "The evolved one's gain over it"], rows)

    start = outcome.rivals[0]
    sentences = []
    if outcome.engine_accuracy is not None:
        sentences.append(
            "The target differs from the engine, so these figures are the target's, and the new network suits only it. "
            f"On the engine, the first network's test {measure.title} is {measure.show(outcome.engine_accuracy)}."
        )
    if outcome.is_unchanged:
        sentences.append("Nothing was found that does better on the validation split than the first row's network.")
    else:
        sentences.append(
            f"On the test split, which nothing was selected on, evolving makes a difference of {start.gain}."
        )
        if outcome.baseline == start:
            sentences.append("That is the search's own gain, over the first row.")
        else:
            sentences.append(f"The search's own part, over '{outcome.baseline.name}', is {outcome.baseline.gain}.")
    if outcome.costs:
        sentences.append(f"The network takes {describe(outcome.costs)}.")
    return Section(measure.title.capitalize(), " ".join(sentences), table)


def _write_report(path: Path, source: Path, outcome: Outcome, comparison: Section) -> None:
    from spikerig.host.reports import figures
    from spikerig.host.reports.pages import write_sections

    info = outcome.run.info
    curves = Section("The search", image=figures.evolution(info.evolution))
    write_sections(path, f"Evolving {source.name} at {info.bits} bits", [comparison, curves])
