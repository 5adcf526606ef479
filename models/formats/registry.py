"""The file formats in which networks are read and written, by suffix.

`spikerig.load` and `spikerig.export` look a file's format up in `FORMATS`. To add a format, add an entry there.
Its reader and its writer import what they need when they are called, so an unused format costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from spikerig.models.ir import snn
from spikerig.models.ir.network import Network


@dataclass(frozen=True)
class ReadOptions:
    """Settings for reading, which some formats do not store.

    Attributes:
        dt: The length of a step in seconds, for a format in continuous time.
        input_range: The least and the greatest input, for a format that does not declare them.
        reset: How the neurons reset, for a format that does not say.
        source: The library that wrote the file, for a format whose writers disagree on what it means.
    """

    dt: float | None = None
    input_range: tuple[float, float] | None = None
    reset: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class WriteOptions:
    """What a file may hold beside the network. A format ignores what it has no use for.

    Attributes:
        dt: The length of a step in seconds, for a format in continuous time.
        trained_on: The hash of the data that the network was trained on.
    """

    dt: float | None = None
    trained_on: str | None = None


@dataclass(frozen=True)
class Format:
    """A file format.

    Attributes:
        suffix: How the names of its files end, in lower case and with the dot.
        description: What such a file is, as in "a NIR graph". Error messages quote it.
        read: Returns the network in a file. It is None if the format cannot be read.
        write: Writes a network to a file. It is None if the format cannot be written.
        takes_input_range: Whether the reader uses `ReadOptions.input_range`. If not, that option is refused.
        takes_source: The same, for `ReadOptions.source` and `ReadOptions.reset`.
    """

    suffix: str
    description: str
    read: Callable[[Path, ReadOptions], Network] | None = None
    write: Callable[[Network, Path, WriteOptions], None] | None = None
    takes_input_range: bool = False
    takes_source: bool = False

    def __str__(self) -> str:
        return f"{self.suffix} ({self.description})"


def _read_snn(path: Path, options: ReadOptions) -> Network:
    return Network.read(path)


def _write_snn(net: Network, path: Path, options: WriteOptions) -> None:
    snn.write(net, path, options.trained_on)


def _read_nir(path: Path, options: ReadOptions) -> Network:
    from spikerig.models.formats import nir_reader

    return nir_reader.read(path, options.dt, options.input_range, options.reset, options.source)


def _write_nir(net: Network, path: Path, options: WriteOptions) -> None:
    from spikerig.models.formats import nir_writer

    nir_writer.write(net, path, options.dt)


def _write_onnx(net: Network, path: Path, options: WriteOptions) -> None:
    from spikerig.models.formats import onnx_writer

    onnx_writer.write(net, path)


def _read_lava_dl(path: Path, options: ReadOptions) -> Network:
    from spikerig.models.formats import lava_dl

    return lava_dl.read(path, options.input_range)


def _read_uai(path: Path, options: ReadOptions) -> Network:
    from spikerig.models.architectures.logic.message_passing import SpikingGraph
    from spikerig.models.formats.graph_files import read_uai

    return SpikingGraph(read_uai(path)).net


def _read_alist(path: Path, options: ReadOptions) -> Network:
    from spikerig.models.architectures.logic.message_passing import SpikingGraph
    from spikerig.models.formats.graph_files import read_alist

    return SpikingGraph(read_alist(path).graph()).net


FORMATS = [
    Format(".snn", "spikerig's own network file", read=_read_snn, write=_write_snn),
    Format(".nir", "a NIR graph", read=_read_nir, write=_write_nir, takes_input_range=True, takes_source=True),
    Format(".net", "a lava-dl network", read=_read_lava_dl, takes_input_range=True),
    Format(".onnx", "an ONNX model", write=_write_onnx),
    Format(".uai", "a factor graph", read=_read_uai),
    Format(".alist", "a parity-check code", read=_read_alist),
]


def format_of(path: Path) -> Format | None:
    """Return the format that the suffix of `path` stands for, if there is one."""
    by_suffix = {each.suffix: each for each in FORMATS}
    return by_suffix.get(path.suffix.lower())


def describe_readable() -> str:
    """List the formats that can be read, for a message."""
    return ", ".join(str(each) for each in FORMATS if each.read)


def describe_writable() -> str:
    """List the formats that can be written, for a message."""
    return ", ".join(str(each) for each in FORMATS if each.write)
