"""`spikerig inspect`: a network's layers, its fit on each chip, and its cost. `spikerig.inspect` does the work."""

from __future__ import annotations

from typing import Annotated

from typer import Option

from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import Data, Dt, InputFile, InputRange, Json, Limit, Net, Readout, Reset, Source
from spikerig.host.cli.output import command
from spikerig.host.cli.samples import read_samples


def inspect(
    net: Net,
    chip: Annotated[
        str | None,
        Option(
            help="The chip to fit: loihi1, loihi2, stm32f405 or microbit. "
            "Default: both Loihis, with loihi2 as 'fits' in --json."
        ),
    ] = None,
    paths: Annotated[bool, Option("--paths", help="Show how the engine runs each population, and why.")] = False,
    input_file: InputFile = None,
    data: Data = None,
    limit: Limit = 100,
    dt: Dt = None,
    source: Source = None,
    reset: Reset = None,
    readout: Readout = None,
    input_range: InputRange = None,
    as_json: Json = False,
) -> None:
    """Show a network's layers, the cores that it needs, NeuroBench's metrics and, given input, its energy."""
    with command(as_json) as output:
        from spikerig.host.reports import inspection

        network = read_network(net, dt, input_range, reset=reset, source=source, readout=readout)
        samples = read_samples(network, input_file, data, limit, source=net)
        found = inspection.inspect(network, samples.inputs, chip=chip or None, paths=paths)
        output.data |= found.as_dict()
        output.printout(found.printout())
        if samples.inputs is not None:
            samples.show(output)
        if samples.lengths is not None and samples.lengths.min() < samples.lengths.max():
            output.say(
                f"That is the work of {samples.lengths.max():,} steps, since every clip was padded to the longest. "
                f"On average, a clip has {samples.lengths.mean():,.0f}."
            )
