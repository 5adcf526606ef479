"""Read a command's input from `--input` or `--data`, and tell the user how its axes were understood."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from spikerig.support.errors import InputError

if TYPE_CHECKING:
    from spikerig.host.cli.output import Output
    from spikerig.host.data.datasets import Dataset, Split
    from spikerig.host.data.groups import Grouping
    from spikerig.host.data.provenance import Selection
    from spikerig.models.ir.network import Network
    from spikerig.sim.signals import Inputs
    from spikerig.support.arrays import Array

_IMAGE_AXES = 4  # samples, channels, height and width

Group = Annotated[
    str | None,
    Option(
        help="Keep each speaker or patient on one side of every split. A regular expression that finds the group in "
        "a file's name, as '_(.+)_' does in 7_jackson_3.wav, or the name of an array in an .npz or HDF5 file."
    ),
]
TestGroup = Annotated[
    list[str] | None, Option(metavar="NAME", help="With --group, a group to test on. Repeat it for several.")
]
DeltaOption = Annotated[bool, Option("--delta", help="Turn arrays of signals into counts of their rises and falls.")]
StepMs = Annotated[
    float | None, Option(help="The milliseconds in a step of sound or events. By default, the data decides.")
]


@dataclass(frozen=True)
class Samples:
    """A command's input.

    Attributes:
        given: The arrays of `--input`, by port.
        split: The samples of `--data`, through the network's encoder.
        is_scored: Whether a score can be based on the labels of `split`.
        description: How they were read, in words.
        fields: How they were read, as keys for `--json`.
    """

    given: Inputs | None = None
    split: Split | None = None
    is_scored: bool = False
    description: str = ""
    fields: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def inputs(self) -> Inputs | None:
        """The samples, with clips padded to the longest, or None if the command was given none."""
        return self.given if self.split is None else self.split.padded()

    @property
    def lengths(self) -> Array | None:
        """Each sample's own number of steps, if they differ."""
        return None if self.split is None else self.split.lengths

    @property
    def labels(self) -> Array | None:
        """The samples' classes, if they have any that an accuracy can be based on."""
        if self.split is None or self.split.is_regression or not self.is_scored:
            return None
        return self.split.y

    def show(self, output: Output) -> None:
        """Add how the samples were read to a command's answer."""
        output.data |= self.fields
        if self.description:
            output.say(self.description)


def read_samples(
    net: Network, file: Path | None, data: str | None, limit: int | None, source: Path, grouping: Grouping | None = None
) -> Samples:
    """Read a command's input.

    Args:
        net: The network that will take it.
        file: The value of `--input`.
        data: The value of `--data`.
        limit: The most samples to read.
        source: The run or the file that `net` came from, which may say what it was trained on.
        grouping: What `--group` and `--test-group` say.
    """
    if file and data:
        raise InputError("Give --input or --data, not both.")
    if grouping and not data:
        raise InputError("--group needs --data.")
    if data:
        from spikerig.host.data.provenance import select_samples

        return selected_samples(net, select_samples(data, net, source, limit, grouping))
    if file:
        return _read_file(net, file, limit)
    return Samples()


def selected_samples(net: Network, selection: Selection) -> Samples:
    """Describe the `selection` that was made from a data set for `net`."""
    from spikerig.sim.signals import describe_axes

    split = selection.split
    if split.lengths is None:
        axes = _axes_as_read_by(net, split.x)
    else:
        axes = describe_axes(split.x.shape, has_steps=True, lengths=split.lengths)
    fields = {"axes": axes, "scored": selection.scored, "samples_in_data": selection.n_in_data}
    description = f"The data was read as {axes}. {selection.reason}"
    return Samples(split=split, is_scored=selection.scored != "none", description=description, fields=fields)


def show_training_axes(output: Output, data: Dataset, net: Network | None = None) -> None:
    """Say how the axes of the training split of `data` are read: at once, before the long work, and in the answer.

    They are read as `net` takes them or, without one, as a new model would. Only the first data set is described.
    """
    from spikerig.host.data.groups import listed
    from spikerig.support import progress

    if "axes" in output.data:
        return
    x = data.train.x
    axes = _axes_as_read_by(net, x) if net and not data.has_steps else data.axes
    sentence = f"The training split was read as {axes}."
    if not net and _may_be_time_series(data):
        _, _, height, _ = x.shape
        sentence += f" If they are {height} steps in time, use --model rsnn."
    if data.train.groups is not None and data.test.groups is not None:
        sentence += f" Its groups are {listed(data.train.groups)}. The test split's are {listed(data.test.groups)}."
    progress.say(sentence)
    output.say(sentence)
    output.data["axes"] = axes


def _may_be_time_series(data: Dataset) -> bool:
    """Guess whether `data` is a time series that was mistaken for images.

    An array of (samples, steps, features) is read as grey images, so grey images that are not square are suspect.
    """
    x = data.train.x
    are_known_images = data.mirrors or data.encoder is not None  # built in, or read from image files
    if x.ndim != _IMAGE_AXES or data.has_steps or are_known_images:
        return False
    _, channels, height, width = x.shape
    return bool(channels == 1 and height != width)


def _read_file(net: Network, file: Path, limit: int | None) -> Samples:
    from spikerig.models.encoders import Signal
    from spikerig.sim.signals import by_port
    from spikerig.support.numpy_files import read_arrays

    arrays = by_port(net, read_arrays(file))
    # A single number has no samples to limit, and is refused when its axes are read.
    inputs = {port: array[:limit] if array.ndim else array for port, array in arrays.items()}
    axes = _axes_as_read_by(net, inputs)
    description = f"The input was read as {axes}."
    if isinstance(net.encoder, Signal) and net.encoder.units:
        description += " It is taken to be scaled already: --data and 'spikerig predict' apply the network's encoder."
    return Samples(inputs, description=description, fields={"axes": axes})


def _axes_as_read_by(net: Network, inputs: Inputs) -> str:
    """Say how `net` reads the axes of `inputs`, port by port if it has several."""
    from spikerig.sim.signals import by_port, describe_axes, shaped

    with_steps = shaped(net, inputs)
    phrases = {}
    for port, array in by_port(net, inputs).items():
        has_steps = array.ndim == with_steps[port].ndim
        phrases[port] = describe_axes(array.shape, has_steps=has_steps)
    if len(phrases) == 1:
        return next(iter(phrases.values()))
    return "; ".join(f"{phrase} for '{port}'" for port, phrase in phrases.items())
