"""The arguments and options that several commands share, each as an annotation that Typer reads.

In their help, a *run* is the folder that `train` or `evolve` writes, and a *port* is one of a network's inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Protocol, TypeGuard, TypeVar

from typer import Argument, Option

from spikerig.support.errors import InputError

Number = TypeVar("Number", int, float)

Json = Annotated[bool, Option("--json", help="Print one JSON object, and send all else to stderr.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Fixes everything that is random.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished run in --out.")]

# The network.
Net = Annotated[Path, Argument(help="A .snn, .uai or .alist file, a run, or a .nir graph with --source or --dt.")]
Dt = Annotated[float | None, Option(help="The length of a step in seconds, for NIR.")]
Source = Annotated[
    str | None,
    Option(help="The library that wrote a NIR graph: snntorch, norse, sinabs or spikingjelly. Sets --dt and --reset."),
]
Reset = Annotated[
    str | None,
    Option(
        help="How a NIR graph's neurons reset: zero, subtract or none. Add -now or -delayed to say when, "
        "and NODE= to mean one node, as in subtract-now,lif2=none."
    ),
]
Readout = Annotated[
    str | None,
    Option(help="How the output over time becomes an answer: sum, max, last or each. Default: the network's own rule."),
]
InputRange = Annotated[
    tuple[float, float] | None,
    Option(metavar="LOW HIGH", help="The range of an imported network's input values, if they are not spikes."),
]
Chip = Annotated[str | None, Option(help="Quantise for loihi1 or loihi2.")]
Bits = Annotated[int | None, Option(help="Quantise with weights of this many bits, from 2 to 8.")]
MinAgreement = Annotated[
    float | None,
    Option(metavar="SHARE", help="Fail unless the integer network answers as the float one this often, as in 0.95."),
]

# Its input.
InputFile = Annotated[
    Path | None,
    Option("--input", help="An .npy array (samples, steps, *shape), or an .npz with one for each port."),
]
Data = Annotated[
    str | None, Option(help="A labelled data set, as for train. Samples that the network was trained on are left out.")
]
Limit = Annotated[int | None, Option(min=1, help="Use at most this many samples.")]

# Where it runs.
Target = Annotated[str, Option(help="Where the neurons run: engine, reference, lava, or any other target.")]
LavaPython = Annotated[
    str | None, Option(metavar="PYTHON", help="An interpreter that has Lava, instead of spikerig's own.")
]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one that works.")]


class UsageError(Protocol):
    """What Typer raises for a mistake on the command line. Its class differs between versions of Typer."""

    message: str

    def format_message(self) -> str:
        """Return the whole sentence, with the option's name."""


def is_usage_error(error: object) -> TypeGuard[UsageError]:
    """Tell whether `error` is a mistake on the command line. The exit after `--help` is not."""
    return hasattr(error, "format_message") and hasattr(error, "message")


def parse_numbers(text: str, number_type: Callable[[str], Number], option: str) -> list[Number]:
    """Read the numbers that were given to `option`, between commas or, as in a shape, between x's.

    Example:
        >>> parse_numbers("3x32x32", int, "--shape")
        [3, 32, 32]
    """
    try:
        return [number_type(part) for part in text.replace("x", ",").split(",")]
    except ValueError:
        raise InputError(f"{option} takes numbers between commas, not '{text}'.") from None
