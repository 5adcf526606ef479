"""A run: the folder that `train` and `evolve` leave. It is finished once it has its `run.json`."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spikerig.models import snn
from spikerig.models.errors import InputError
from spikerig.models.files import check_version, existing_file, write_bytes
from spikerig.models.network import Network
from spikerig.models.quantization import quantize
from spikerig.models.sew_config import INPUT_BITS, SewConfig

if TYPE_CHECKING:
    from torch import Tensor

    from spikerig.models.sew import SewResNet

VERSION = 1
_CONTENTS = ("run.json", "model.snn", "float.snn", "weights.safetensors", "checkpoints")


@dataclass(frozen=True)
class Record:
    """What `run.json` holds. `seed` fixed the validation split, and `clip` is each layer's grid.

    A run that was evolved from an imported network has no `config`, and no torch model.
    """

    config: SewConfig | None
    data: str
    data_digest: str
    seed: int
    bits: int
    clip: dict[str, float] | None
    validation_accuracy: float
    test_accuracy: float
    training: Sequence[Mapping[str, float]]
    evolution: Sequence[Mapping[str, float]] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    record: Record

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """Read a finished run's record."""
        folder = Path(folder)
        if not is_run(folder):
            raise InputError(
                f"{folder} is not a finished run: it has no run.json."
                if folder.exists()
                else f"{folder} does not exist."
            )
        try:
            fields = json.loads((folder / "run.json").read_bytes())
            check_version(fields, VERSION, folder)
            del fields["version"]
            return cls(folder, Record(**fields | {"config": fields["config"] and SewConfig(**fields["config"])}))
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / 'run.json'} is damaged ({error}).") from None

    def float_network(self) -> Network:
        """Return the network before rounding."""
        return snn.read(self.folder / "float.snn")

    def network(self, chip: str | None = None, bits: int | None = None) -> Network:
        """Return the integer network that the run ended on, or quantise it anew for another chip or width."""
        if chip in (None, "loihi2") and bits in (None, self.record.bits):
            return snn.read(self.folder / "model.snn")
        bits = self.record.bits if bits is None else bits
        return quantize(
            self.float_network(),
            chip or "loihi2",
            bits,
            input_bits=INPUT_BITS if self.record.config else None,
            clip=self.record.clip,
        )

    def model(self, weights: Path | None = None) -> SewResNet:
        """Return the torch model in evaluation mode, with the final weights or a checkpoint's."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        from spikerig.models.sew import SewResNet

        if self.record.config is None:
            raise InputError(f"{self.folder} was evolved from an imported network, so it has no torch model.")
        net, path = self.float_network(), existing_file(weights or self.folder / "weights.safetensors")
        model = SewResNet(self.record.config, net.inputs["image"], net.classes, self.record.bits)
        model.clip = self.record.clip
        try:
            model.load_state_dict(load_file(path))
        except (SafetensorError, RuntimeError) as error:
            cause = str(error).splitlines()[-1].strip()[:200]
            raise InputError(f"{path} is damaged, or has other shapes than this run's model: {cause}") from None
        return model.eval()

    def checkpoints(self) -> list[Path]:
        """Return the files of the last checkpoints, oldest first."""
        return sorted((self.folder / "checkpoints").glob("[0-9]*.safetensors"))


def is_run(path: str | os.PathLike[str]) -> bool:
    """Tell whether `path` is a finished run."""
    return (Path(path) / "run.json").is_file()


def check_not_in_run(path: Path) -> None:
    """Refuse to write over one of a finished run's own files."""
    if path.name in _CONTENTS and is_run(path.parent):
        raise InputError(f"{path} belongs to a finished run: write to another file.")


def check_vacant(folder: Path, overwrite: bool, contents: Sequence[str] = _CONTENTS) -> None:
    """Make sure, before any work is done, that results can be written to `folder` and would replace none."""
    if not overwrite and (found := [name for name in contents if (folder / name).exists()]):
        what = "a finished run" if is_run(folder) else found[0]
        raise InputError(f"{folder} already holds {what}: choose another --out, or pass --overwrite.")
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that can be written to.")


def save_model(folder: Path, model: SewResNet, checkpoints: Sequence[Mapping[str, Tensor]], record: Record) -> Run:
    """Write a torch model's run."""
    from safetensors.torch import save

    states = {f"checkpoints/{i:03}.safetensors": state for i, state in enumerate(checkpoints)}
    states["weights.safetensors"] = model.state_dict()
    files = ((name, save({key: x.cpu().contiguous() for key, x in state.items()})) for name, state in states.items())
    return save_run(folder, model.float_network(), model.integer_network(), record, files)


def save_run(
    folder: Path, floats: Network, net: Network, record: Record, more: Iterable[tuple[str, bytes]] = ()
) -> Run:
    """Write a run. An earlier one in `folder` stays whole until every new file is on disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staging = Path(temporary)
        for name, data in more:
            write_bytes(staging / name, data)
        floats.save(staging / "float.snn")
        net.save(staging / "model.snn")
        write_bytes(staging / "run.json", json.dumps({"version": VERSION, **asdict(record)}, indent=1).encode())
        for name in ("run.json", "weights.safetensors"):
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
        for name in reversed(_CONTENTS):
            if (staging / name).exists():
                (staging / name).replace(folder / name)
    return Run(folder, record)
