"""`spikerig train`: train a SEW ResNet on pictures or an RSNN on sequences, and store it as a run.

A SEW (spike-element-wise) ResNet is a spiking ResNet whose blocks join the spikes of their branch and their shortcut.
An RSNN is a recurrent spiking neural network. A *run* is a folder with the trained network, and with the *population*
of weight sets that `evolve` starts from.

Most options are not read by name here. Those that were given go to `spikerig.train`, which has the same defaults.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from spikerig.host.cli.destinations import destination
from spikerig.host.cli.options import (
    Device,
    Dt,
    InputRange,
    Json,
    Overwrite,
    Readout,
    Reset,
    Seed,
    Source,
    parse_numbers,
)
from spikerig.host.cli.output import Output, command
from spikerig.host.cli.presets import Config, Preset, is_given
from spikerig.host.cli.samples import DeltaOption, Group, StepMs, TestGroup, show_training_axes

if TYPE_CHECKING:
    from spikerig.host.learning.runs import FineTuning, RunInfo

_DATA = (
    "digits, cifar10, cifar100, fashion-mnist, an .npz or HDF5 file, a folder of IDX files, "
    "or class folders of pictures, sounds or event recordings."
)
_MODEL = "For pictures, a SEW ResNet: sew-tiny, sew-small, sew18, sew34 or sew50. For sequences: rsnn."
_RSNN = "Recurrent networks (--model rsnn)"


def train(
    context: Context,
    data: Annotated[str, Option(help=_DATA)],
    out: Annotated[Path, destination("The folder for the run. An unfinished one there resumes.")],
    model: Annotated[str, Option(help=_MODEL)] = "sew-small",
    epochs: Annotated[
        int, Option(help="Passes over the data. If left out, a small data set is repeated as often as suits it.")
    ] = 10,
    join: Annotated[
        str, Option(help="How a block joins its branch A and shortcut S: add (A+S), and (A*S) or iand ((1-A)*S).")
    ] = "add",
    neuron: Annotated[str, Option(help="if keeps its voltage between steps, and lif loses half of it.")] = "if",
    surrogate: Annotated[str, Option(help="The surrogate gradient of a spike: atan or sigmoid.")] = "atan",
    steps: Annotated[int, Option(help="T, the time steps for each image. Data with a time axis sets T itself.")] = 4,
    width: Annotated[
        int | None, Option(help="A ResNet's first channels, or the neurons in each layer of an RSNN.")
    ] = None,
    layers: Annotated[int | None, Option(help="The number of recurrent layers.", rich_help_panel=_RSNN)] = None,
    decay_groups: Annotated[
        int, Option(help="The groups in a layer, each with its own learned decays.", rich_help_panel=_RSNN)
    ] = 4,
    memory: Annotated[
        int | None, Option(help="The slowest group's first time constant, in steps.", rich_help_panel=_RSNN)
    ] = None,
    longest_delay: Annotated[
        int | None, Option(help="The most steps that a recurrent spike takes, up to 62.", rich_help_panel=_RSNN)
    ] = None,
    delta: DeltaOption = False,
    step_ms: StepMs = None,
    group: Group = None,
    test_group: TestGroup = None,
    stem_stride: Annotated[int, Option(help="The first convolution's stride. 2 quarters the work.")] = 1,
    bits: Annotated[int, Option(help="The bits of each weight, from 2 to 8.")] = 8,
    batch_size: Annotated[
        int | None, Option(help="Samples in a batch, over all processes. By default, the data decides.")
    ] = None,
    optimizer: Annotated[str, Option(help="The optimiser: muon or sgd.")] = "muon",
    rate: Annotated[
        float | None, Option(help="The learning rate. Default: 0.03, 0.1 for sgd, or 0.003 to fine-tune a network.")
    ] = None,
    label_smoothing: Annotated[float | None, Option(help="Default: 0.1, or 0 with a label for each step.")] = None,
    time_weights: Annotated[
        str | None, Option(metavar="W,W,...", help="A weight for the loss at each time step.")
    ] = None,
    quick_epochs: Annotated[
        int | None,
        Option(help="Pass on firing rates, not spikes, in so many of the first epochs. Default: most of a long run."),
    ] = None,
    validate_every: Annotated[int, Option(help="Score the validation split after every so many epochs.")] = 1,
    teacher: Annotated[
        str | None,
        Option(help="A pretrained ordinary network to learn from, such as facebook/dinov2-small, or its folder."),
    ] = None,
    shift: Annotated[int | None, Option(help="Move images by up to this many pixels. Default: in long runs.")] = None,
    flip: Annotated[bool | None, Option(help="Mirror images. Default: only for the named photo sets.")] = None,
    mixup: Annotated[float, Option(help="Mixup's alpha, such as 0.2.")] = 0.0,
    autoaugment: Annotated[bool, Option(help="Apply AutoAugment's policy for CIFAR-10.")] = False,
    augment: Annotated[bool, Option(help="Change the training samples at random, in ways that suit them.")] = True,
    size: Annotated[
        int | None, Option(min=1, max=1024, help="The longer side at which pictures or events are read.")
    ] = None,
    population: Annotated[
        str,
        Option(
            help="The weight sets to keep for evolve. Checkpoints: last (spread over the end of training) or epochs "
            "(one for each last epoch). Fine-tuned copies: time-ratios (with other --time-weights), "
            "parts (on parts of the data) or finetune (with other seeds and settings)."
        ),
    ] = "last",
    members: Annotated[int, Option(help="The size of that population.")] = 6,
    pretrain: Annotated[
        str | None,
        Option(help="Data to train on first, a run whose model to go on from, or a network's file to fine-tune."),
    ] = None,
    finetune_epochs: Annotated[
        int | None, Option(help="The epochs of fine-tuning for each member, or after --pretrain.")
    ] = None,
    keep_neurons: Annotated[
        bool, Option("--keep-neurons", help="In fine-tuning a network, keep even the features that Lava cannot run.")
    ] = False,
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    input_range: InputRange = None,
    readout: Readout = None,
    preset: Preset = "default",
    config: Config = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Train a network, and finish with its weights rounded to the chip's integers."""
    with command(as_json) as output:
        from spikerig.host.learning import api, cluster
        from spikerig.host.learning.runs import MEASURES
        from spikerig.models.ir.readout import READOUTS

        options = {name: value for name, value in context.params.items() if is_given(context, name)}
        for name in ("data", "out", "config", "as_json"):
            options.pop(name, None)
        if time_weights is not None:
            options["time_weights"] = (
                tuple(parse_numbers(time_weights, float, "--time-weights")) if time_weights else ()
            )
        run = api.train(data, out, on_read=partial(show_training_axes, output), **options)

        info = run.info
        output.data |= {
            "run": out,
            "validation_accuracy": info.validation_accuracy,
            "test_accuracy": info.test_accuracy,
            "measure": info.measure,
            "teacher": info.teacher,
        }
        if cluster.is_first():  # only that process is sure to have the run's files
            if info.fine_tuning:
                _show_fine_tuning(output, info, info.fine_tuning)
            rule = run.network().readout
            output.data["readout"] = rule
            measure = MEASURES[info.measure]
            output.say(
                f"On the test split, the {info.bits}-bit network's {measure.title} is "
                f"{measure.show(info.test_accuracy)}, by {READOUTS[rule]}. The run is in {out}."
            )
            if info.teacher:
                output.say(f"It learned from the teacher {info.teacher}, so say that beside any figure of it.")


def _show_fine_tuning(output: Output, info: RunInfo, summary: FineTuning) -> None:
    """Say what was changed in the network, and compare the result with where it began."""
    from spikerig.host.learning.runs import MEASURES

    output.data["fine_tuning"] = summary
    measure = MEASURES[info.measure]
    source = "As given, in integers" if summary["source_is_integer"] else "In floats"
    rounding = f"{'Changed, and plainly' if summary['changes'] else 'Plainly'} rounded to {info.bits} bits"
    figures = {
        source: (summary["source_validation_accuracy"], summary["source_test_accuracy"]),
        rounding: (summary["rounded_validation_accuracy"], summary["rounded_test_accuracy"]),
    }
    if not summary["kept_rounding"]:
        figures[f"Fine-tuned at {info.bits} bits"] = (info.validation_accuracy, info.test_accuracy)
    rows = [[name, *map(measure.show, values)] for name, values in figures.items()]
    output.table(["Network", f">Validation {measure.title}", f">Test {measure.title}"], rows)
    for change in summary["changes"]:
        output.say(f"Changed for Lava: {change}")
    if summary["changes"]:
        output.say("--keep-neurons would leave the network as it is.")
    for obstacle in summary["lava_obstacles"]:
        output.say(f"Lava cannot run the result: {obstacle}.", "yellow")
    if summary["kept_rounding"]:
        output.say(
            "Fine-tuning did not reach plain rounding on the validation split, so the run keeps plain rounding. "
            "Try a lower --rate, more --epochs or more data.",
            "yellow",
        )
