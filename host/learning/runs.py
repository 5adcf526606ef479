"""Read and write a run: the folder that `train` and `evolve` leave.

A run holds its network in float and in integer form, and a `run.json` that says how it was made. A run that stems from
`train` also holds its torch model's weights and last checkpoints. `run_folder.py` names the files, and guards them.

A run also records its training data, by a *digest* (one hash of the whole training split) and by *fingerprints* (a hash
of each sample). A layer's *clip* is its clipping limit: the float weight that becomes the largest integer weight.
"""

from __future__ import annotations

import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypedDict

import numpy as np

from spikerig.host.learning import run_folder
from spikerig.models.architectures import catalog
from spikerig.models.architectures.tunable.config import TunedConfig
from spikerig.models.ir import snn
from spikerig.models.ir.network import Network
from spikerig.models.quantization import check_chip, quantize
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.support.file_kinds import HTML_REPORT
from spikerig.support.files import check_version, check_writable, existing_file, write_bytes

if TYPE_CHECKING:
    from torch import Tensor

    from spikerig.models.architectures.catalog import RunModel

History: TypeAlias = Sequence[Mapping[str, float]]  # named figures for each epoch or generation

VERSION = 1
_OWN_CHIP = "loihi2"  # what a run's integer network is for
_N_LANDMARKS = 16


class Measure(NamedTuple):
    """A way to score a network, with its `title` in a sentence and the `pattern` by which a score is formatted."""

    title: str
    pattern: str

    def show(self, value: float) -> str:
        """Return a score as text."""
        return format(value, self.pattern)


MEASURES = {"accuracy": Measure("accuracy", ".2%"), "r2": Measure("R²", ".4f")}


class FineTuning(TypedDict):
    """What a run that fine-tuned a network began with. *Plain rounding* is that network, rounded without any data.

    Attributes:
        source_is_integer: Whether the network was an integer one already.
        source_validation_accuracy: Its accuracy on the validation split, as it was given.
        source_test_accuracy: Its accuracy on the test split.
        rounded_validation_accuracy: The accuracy of plain rounding on the validation split, after any `changes`.
        rounded_test_accuracy: The same on the test split.
        kept_rounding: Whether the run ended on plain rounding, because fine-tuning did not reach its accuracy.
        changes: A sentence for each feature that was given up so that Lava can run the network.
        lava_obstacles: What still keeps Lava from running it.
    """

    source_is_integer: bool
    source_validation_accuracy: float
    source_test_accuracy: float
    rounded_validation_accuracy: float
    rounded_test_accuracy: float
    kept_rounding: bool
    changes: Sequence[str]
    lava_obstacles: Sequence[str]


@dataclass(frozen=True)
class RunInfo:
    """What `run.json` holds.

    Attributes:
        config: The torch model's architecture. A run that was evolved from an imported network has none.
        data: The name or the absolute path of the data set.
        data_digest: The hash of its training split.
        seed: The seed that fixed the validation split.
        bits: The width of the integer weights.
        clip: Each layer's clip, or None if no clips were chosen.
        validation_accuracy: The integer network's accuracy on the validation split.
        test_accuracy: Its accuracy on the test split.
        training: Figures for each epoch.
        evolution: Figures for each generation.
        settings: The options of the commands that made the run.
        measure: What the two accuracies are: a key of `MEASURES`.
        grouping: The fields of the `Grouping` that kept speakers or patients apart, if there was one.
        fine_tuning: What the run began with, if that was a network and not a model.
    """

    config: catalog.RunConfig | None
    data: str
    data_digest: str
    seed: int
    bits: int
    clip: dict[str, float] | None
    validation_accuracy: float
    test_accuracy: float
    training: History
    evolution: History = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    measure: str = "accuracy"
    grouping: Mapping[str, Any] | None = None
    fine_tuning: FineTuning | None = None

    @property
    def teacher(self) -> str | None:
        """The pretrained network that it learned from, or that the run before it did, if there was one."""
        name: str | None = self.settings.get("teacher")
        return name


@dataclass(frozen=True)
class Run:
    """A finished run in `folder`, with the `info` from its `run.json`.

    Example:
        >>> run = Run.open("runs/a")
        >>> net = run.network()
    """

    folder: Path
    info: RunInfo

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """Open the finished run in `folder`. Its other files are read when they are asked for."""
        folder = Path(folder)
        if not folder.exists():
            raise InputError(f"{folder} does not exist.")
        if not is_run(folder):
            raise InputError(f"{folder} is not a finished run: it has no {run_folder.INFO}.")
        path = folder / run_folder.INFO
        try:
            fields = json.loads(path.read_bytes())
            check_version(fields, VERSION, folder)
            del fields["version"]
            if fields["config"]:
                fields["config"] = catalog.read_config(fields["config"])
            return cls(folder, RunInfo(**fields))
        except InputError:  # a subclass of ValueError, whose message the next clause would replace
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({error}).") from None

    @property
    def has_model(self) -> bool:
        """Whether the run has a torch model. One that was evolved from an imported network has none."""
        return bool(self.info.config)

    @property
    def has_fixed_grid(self) -> bool:
        """Whether the model is a fine-tuned network, whose rounding no clips describe."""
        return isinstance(self.info.config, TunedConfig)

    def float_network(self) -> Network:
        """Return the network before rounding."""
        return Network.read(self.folder / run_folder.FLOAT_NETWORK)

    def network(self, chip: str | None = None, bits: int | None = None) -> Network:
        """Return the integer network that the run ended on, or quantise it anew for another `chip` or other `bits`."""
        if bits is None:
            bits = self.info.bits
        is_own_width = bits == self.info.bits
        if is_own_width and chip in (None, _OWN_CHIP):
            return Network.read(self.folder / run_folder.INTEGER_NETWORK)
        chip = chip or _OWN_CHIP
        floats = self.float_network()
        if is_own_width and self.has_fixed_grid:
            check_chip(floats, chip)
            return self.network()
        if not is_own_width:  # the run's own clips suit only the width that it was trained for
            return quantize(floats, chip, bits)
        return quantize(floats, chip, bits, input_bits=self.input_bits(floats), clip=self.info.clip)

    def input_bits(self, floats: Network) -> int | None:
        """Return the bits to which the run's model rounds the input of its float network, if it has a model."""
        return catalog.input_bits(self.info.config, floats) if self.info.config else None

    def model(self, weights: Path | None = None) -> RunModel:
        """Return the torch model in evaluation mode, with the final weights or those in the file `weights`."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        if self.info.config is None:
            raise InputError(
                f"{self.folder} holds an imported network that was only rounded or evolved, so it has no torch model."
            )
        path = existing_file(weights or self.folder / run_folder.WEIGHTS)
        model = catalog.rebuild(self.info.config, self.float_network(), self.info.bits)
        model.clip = self.info.clip
        try:
            model.load_state_dict(load_file(path))
        except (SafetensorError, RuntimeError) as error:
            last_line = str(error).splitlines()[-1].strip()
            raise InputError(
                f"{path} is damaged, or has other shapes than this run's model: {last_line:.200}"
            ) from None
        return model.eval()

    def checkpoints(self) -> list[Path]:
        """Return the files of the last checkpoints, oldest first."""
        paths = [self.folder / name for name in run_folder.own_files(self.folder)]
        return [path for path in paths if path.parent == self.folder / run_folder.CHECKPOINTS and path.exists()]

    def fingerprints(self) -> Array | None:
        """Return a hash of each sample that the network has learned from, if the run has kept them."""
        path = self.folder / run_folder.FINGERPRINTS
        if not path.exists():
            return None
        try:
            return np.asarray(np.load(path), np.uint64)
        except (ValueError, EOFError, TypeError, SyntaxError, TokenError):
            raise InputError(f"{path} is damaged: delete it, and the run works without it.") from None


def is_run(path: str | os.PathLike[str]) -> bool:
    """Tell whether `path` is a finished run."""
    return (Path(path) / run_folder.INFO).is_file()


def training_note(info: RunInfo, fingerprints: Array | None) -> str:
    """Return what a `.snn` file says of its training data: the digest in `info`, then a few of the `fingerprints`.

    Those few are called landmarks. They are the lowest hashes, and so in effect a random choice of samples. They let
    the data be recognised even after samples have been added or removed, which changes its digest.
    """
    words = [info.data_digest]
    if fingerprints is not None:
        landmarks = np.sort(fingerprints)[:_N_LANDMARKS].tolist()
        words += [f"{landmark:016x}" for landmark in landmarks]
    return " ".join(words)


def check_not_in_run(path: Path) -> None:
    """Refuse to write to `path` if it is one of a run's own files, or a link that leads to one."""
    target = path.resolve()
    for folder in target.parents[:2]:  # a checkpoint lies two levels below its run
        own = run_folder.own_files(folder)
        name = target.relative_to(folder).as_posix()
        if own and name in [*own, run_folder.CHECKPOINTS]:
            raise InputError(f"{path} belongs to a finished run: write to another file.")
    if target.name == run_folder.UNFINISHED and run_folder.has_journal(target.parent):
        raise InputError(f"{path} belongs to an unfinished run: write to another file.")


def check_vacant(folder: Path, overwrite: bool, contents: Sequence[str]) -> None:
    """Make sure that a job of several runs, such as the demo, may write to `folder`.

    Args:
        folder: Where the job writes.
        overwrite: Whether it may replace what an earlier such job wrote. It may never replace anything else.
        contents: The names that it writes. Those without a suffix are runs, and the others are files.
    """
    runs = [name for name in contents if not Path(name).suffix]
    existing_files = [name for name in contents if name not in runs and os.path.lexists(folder / name)]
    has_every_run = all(run_folder.own_files(folder / name) for name in runs)
    for name in existing_files:
        if name.endswith(".html"):
            check_writable(folder / name, HTML_REPORT)  # a report of ours is known by its content
        elif not has_every_run:  # a job writes its files after its runs, so with a run missing this file is not ours
            raise run_folder.foreign_file_error(folder, name)

    existing_runs = [name for name in runs if run_folder.holds_run(folder / name)]
    in_the_way = existing_files + existing_runs
    if in_the_way and not overwrite:
        raise InputError(f"{folder} already holds {in_the_way[0]}: choose another --out, or pass --overwrite.")


@contextmanager
def writing_run(folder: Path, overwrite: bool, n_checkpoints: int | None) -> Iterator[None]:
    """Lock `folder` for a new run, and make sure before any work is done that the run can be saved there.

    Args:
        folder: Where the run will be saved.
        overwrite: Whether a finished run there may be replaced. Nothing else ever may.
        n_checkpoints: How many checkpoints the new run will have, or None if it has no torch model.
    """
    with run_folder.locked(folder):
        run_folder.finish_saving(folder)  # in case the last command was killed as it saved
        if run_folder.holds_run(folder):
            run_folder.remove_partial_files(folder)
        elif any((folder / run_folder.CHECKPOINTS).glob("*")):
            raise run_folder.foreign_file_error(folder, run_folder.CHECKPOINTS)
        run_folder.check_replaceable(folder, run_folder.file_names(n_checkpoints))
        if is_run(folder) and not overwrite:
            raise InputError(f"{folder} already holds a finished run: choose another --out, or pass --overwrite.")
        yield


def save_model(
    folder: Path,
    info: RunInfo,
    fingerprints: Array,
    *,
    model: RunModel,
    checkpoints: Sequence[Mapping[str, Tensor]],
) -> Run:
    """Write a run that has a torch `model`, with the `checkpoints` that `evolve` starts from.

    The first three arguments are those of `save_run`.
    """
    from safetensors.torch import save

    states = {run_folder.checkpoint_name(number): state for number, state in enumerate(checkpoints)}
    states[run_folder.WEIGHTS] = model.state_dict()

    def files() -> Iterator[tuple[str, bytes]]:
        """Serialise one state at a time, since each may be large."""
        for name, state in states.items():
            yield name, save({key: tensor.cpu().contiguous() for key, tensor in state.items()})

    floats = model.float_network()
    net = model.integer_network()
    return save_run(folder, info, fingerprints, floats=floats, net=net, more_files=files())


def save_run(
    folder: Path,
    info: RunInfo,
    fingerprints: Array,
    *,
    floats: Network,
    net: Network,
    more_files: Iterable[tuple[str, bytes]] = (),
) -> Run:
    """Write a run. An earlier one in `folder` stays whole until every new file is on disk.

    Args:
        folder: Where to write it. The caller has locked it with `writing_run`.
        info: What goes into `run.json`.
        fingerprints: A hash of each sample that the network has learned from.
        floats: The network before rounding.
        net: The integer network.
        more_files: Further files, each as its name and its bytes.
    """
    fingerprints_file = io.BytesIO()
    np.save(fingerprints_file, fingerprints)
    info_text = json.dumps({"version": VERSION, **asdict(info)}, indent=1)
    note = training_note(info, fingerprints)
    with run_folder.staged(folder) as staging:
        for name, data in more_files:
            write_bytes(staging / name, data)
        snn.write(floats, staging / run_folder.FLOAT_NETWORK, trained_on=note)
        snn.write(net, staging / run_folder.INTEGER_NETWORK, trained_on=note)
        write_bytes(staging / run_folder.FINGERPRINTS, fingerprints_file.getvalue())
        write_bytes(staging / run_folder.INFO, info_text.encode())
    return Run(folder, info)
