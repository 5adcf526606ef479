"""Networks in and out: `spikerig.load`, `spikerig.export` and `spikerig.from_torch`.

The formats of files are listed in `models/formats/registry.py`. This module adds two kinds of folder, whose code
`models/` may not import. A *run*, the folder that `train` or `evolve` writes, can be read. A Lava folder, which holds
the network as a Python package for Intel's Lava, can be written.
"""

from __future__ import annotations

import os
from pathlib import Path

from spikerig.host.learning.runs import Run, check_not_in_run
from spikerig.models.formats import registry
from spikerig.models.ir.network import Network
from spikerig.sim.conformance.torch_import import from_torch as from_torch
from spikerig.support.errors import InputError
from spikerig.support.files import existing_file

CHECKPOINTS = (".pth", ".pt", ".ckpt", ".tar", ".safetensors")  # the suffixes of torch checkpoints


def load(
    path: str | os.PathLike[str],
    dt: float | None = None,
    *,
    reset: str | None = None,
    source: str | None = None,
    input_range: tuple[float, float] | None = None,
) -> Network:
    """Load a network from a file or from a training run.

    Args:
        path: A `.snn` file, a `.nir` graph, lava-dl's `.net` file, or a `.uai` or `.alist` factor graph. A run's
            folder gives its integer network. A file with an unknown suffix is read as a `.snn` file.
        dt: The length of a step in seconds, which NIR needs unless `source` implies it.
        reset: How a NIR graph's neurons reset, which exporters do not write. `docs/interchange.md` lists the choices.
        source: The library that wrote a NIR graph: "snntorch", "norse", "sinabs" or "spikingjelly". It implies that
            exporter's step and default reset. A warning of the class `spikerig.Notice` says what was assumed.
        input_range: The least and the greatest value that the inputs of a `.nir` or `.net` file take.

    Example:
        >>> net = spikerig.load("braille.nir", source="snntorch")
    """
    path = Path(path)
    file_format = registry.format_of(path)
    if input_range and not (file_format and file_format.takes_input_range):
        takers = " or ".join(each.description for each in registry.FORMATS if each.takes_input_range)
        raise InputError(f"{path} declares its own input range: only {takers} takes one.")
    if (reset or source) and not (file_format and file_format.takes_source):
        raise InputError(f"{path} says how its neurons step and reset: only a NIR graph takes a source or a reset.")
    if path.is_dir():
        return Run.open(path).network()
    if file_format is None:
        return _load_without_known_suffix(path)
    if file_format.read is None:
        raise InputError(f"{path} is {file_format.description}, which can only be written. {_what_can_be_read()}")
    return file_format.read(path, registry.ReadOptions(dt, input_range, reset, source))


def _load_without_known_suffix(path: Path) -> Network:
    existing_file(path)
    if path.suffix.lower() in CHECKPOINTS:
        raise InputError(f"{path} is a checkpoint, which does not say what the model is: use 'spikerig export' first.")
    try:
        return Network.read(path)
    except InputError as error:
        raise type(error)(f"{error} {_what_can_be_read()}") from None


def _what_can_be_read() -> str:
    return f"These can be read: {registry.describe_readable()}, and a run's folder."


def check_format(path: Path, format: str | None) -> None:
    """Refuse a `format` that is no kind of folder, or that contradicts the suffix of `path`."""
    if format is None:
        return
    if format not in ("c", "lava"):
        raise InputError(f"A folder's format is c or lava, not '{format}'. A file's format follows from its suffix.")
    if registry.format_of(path) or path.suffix.lower() in (".c", ".h"):
        raise InputError(f"The format {format} is a folder, but {path} is the name of a file: name a folder.")


def export(
    net: Network,
    path: str | os.PathLike[str],
    dt: float | None = None,
    *,
    format: str | None = None,
    trained_on: str | None = None,
) -> str:
    """Write a network in the format that the suffix of `path` stands for, or as a folder.

    Args:
        net: The network.
        path: A `.snn`, `.nir` or `.onnx` file, or a name without a suffix for a Lava folder.
        dt: The length of a step in seconds, which NIR needs.
        format: "c" makes `path` a folder with a C library, and "lava" a Lava folder.
        trained_on: The hash of the network's training data. Only a `.snn` file keeps it.

    Returns:
        The format's name, which is the suffix without its dot, "c" or "lava".

    Example:
        >>> spikerig.export(net, "digits.nir", dt=1e-3)
        'nir'
    """
    path = Path(path)
    check_not_in_run(path)
    check_format(path, format)
    if format == "c":
        from spikerig.targets.board import library

        library.write_folder(net, path)
        return "c"
    if format == "lava" or not path.suffix:
        from spikerig.targets.lava.export import write_folder

        write_folder(net, path)
        return "lava"

    file_format = registry.format_of(path)
    if file_format is None or file_format.write is None:
        raise InputError(
            f"{path} must end in one of {registry.describe_writable()}, or have no suffix for a Lava folder."
        )
    file_format.write(net, path, registry.WriteOptions(dt, trained_on))
    return file_format.suffix.removeprefix(".")
