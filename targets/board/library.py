"""Write a network as a C library: the runtime, the packed network, a README and an Arduino sketch.

A *port* is an input population. The library's step function takes one array for each port.
"""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import READOUTS
from spikerig.models.neurons import Input
from spikerig.support.arrays import Array
from spikerig.support.export_folders import FolderKind, replacing
from spikerig.targets.board import program
from spikerig.targets.board.compiler import SOURCES

_RUNTIME_FILES = ("spikerig.h", "spikerig_layout.h", "spikerig.c")
_TEMPLATED_FILES = (
    "README.md",
    "library.properties",
    "examples/run_network/run_network.ino",
    "network.h",
    "network.c",
)
_C_EXPORT = FolderKind("a C export", (*_RUNTIME_FILES, *_TEMPLATED_FILES))
_WORDS_IN_A_LINE = 8


class _Port(NamedTuple):
    """What the templates say of an input population.

    Attributes:
        argument: The name of its argument in C.
        name: Its name in the network.
        number: Its number in the packed network.
        population: The population itself.
        lowest: The least whole number that it takes in C.
        highest: The greatest.
        offset: What is subtracted from a measured value, as text.
        scale: What the difference is multiplied by, as text.
    """

    argument: str
    name: str
    number: int
    population: Input
    lowest: int
    highest: int
    offset: str
    scale: str


def write_folder(net: Network, folder: Path) -> None:
    """Export `net` to `folder`, which must be new, empty or an earlier C export. If that fails, it stays as it was."""
    packed = program.pack(net)
    context = {
        "net": net,
        "packed": packed,
        "ports": _ports(packed.net),
        "output": net.neurons[net.output],
        "output_number": list(packed.net.populations).index(net.output),
        "readout": READOUTS[net.readout],
        "lines": _lines_of_words(packed.data),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(SOURCES / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["c_string"] = _c_string
    with replacing(folder, _C_EXPORT) as draft:
        for name in _RUNTIME_FILES:
            shutil.copyfile(SOURCES / "runtime" / name, draft / name)
        for name in _TEMPLATED_FILES:
            path = draft / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(templates.get_template(f"{path.name}.jinja").render(context), encoding="utf-8")


def _ports(net: Network) -> list[_Port]:
    numbers = {name: number for number, name in enumerate(net.populations)}
    ports = []
    for position, (name, population) in enumerate(sorted(net.inputs.items()), start=1):
        argument = "input" if len(net.inputs) == 1 else f"input{position}"
        lowest, highest = map(int, net.ranges[name])
        offset = _as_text(population.offset)
        scale = _as_text(population.scale)
        ports.append(_Port(argument, name, numbers[name], population, lowest, highest, offset, scale))
    return ports


def _lines_of_words(data: bytes) -> list[str]:
    words = [f"0x{word:08x}," for word in np.frombuffer(data, "<u4").tolist()]
    return [" ".join(words[start : start + _WORDS_IN_A_LINE]) for start in range(0, len(words), _WORDS_IN_A_LINE)]


def _as_text(parameter: Array) -> str:
    """Write a parameter with all its digits: as one number, or as nested lists that broadcast to the port's shape."""
    return json.dumps(parameter.item() if parameter.size == 1 else parameter.tolist())


def _c_string(text: str) -> str:
    """Quote a user's text for C. Every byte but the plainest is an octal escape, so no text can become code."""
    escaped = re.sub(rb"[^\w .,+-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode("ascii")}"'
