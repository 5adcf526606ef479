"""`spikerig inspect`: a network's layers, its fit on each chip, the engine's paths, and the work of an inference.

The *engine* is spikerig's own simulator, and a *path* is the routine that it chooses to compute one population.
The *work* is the count of spikes and synaptic operations for one sample, from which the energy is estimated.
"""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spikerig.host.cli.inspect_board import show_board_fit
from spikerig.host.cli.networks import read_network
from spikerig.host.cli.options import Data, Dt, InputFile, InputRange, Json, Limit, Net, Readout, Reset, Source
from spikerig.host.cli.output import Output, command
from spikerig.host.cli.samples import read_samples
from spikerig.support.errors import check_choice
from spikerig.support.text import counted

if TYPE_CHECKING:
    from spikerig.models.ir.network import Network
    from spikerig.models.neurons.bounds import Range
    from spikerig.targets.lava.energy import Cost
    from spikerig.targets.lava.fit import Fit

_MICROJOULES_PER_JOULE = 1e6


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
    """Show a network's layers, the cores that it needs and, given input, its work and estimated energy."""
    with command(as_json) as output:
        from spikerig.models.chips import CHIPS
        from spikerig.targets.board.boards import BOARDS
        from spikerig.targets.lava.fit import fit

        if chip:
            check_choice("chip", chip, [*CHIPS, *BOARDS])
        chips = [each for each in CHIPS.values() if not chip or each.name == chip]
        network = read_network(net, dt, input_range, reset=reset, source=source, readout=readout)
        samples = read_samples(network, input_file, data, limit, source=net)
        fits = [fit(network, each_chip) for each_chip in chips]
        _show_layers(output, network, fits)
        if chip in BOARDS:
            show_board_fit(output, network, BOARDS[chip])
        else:
            _show_fits(output, fits)
        if paths:
            _show_paths(output, network)
        if samples.inputs is not None:
            from spikerig.targets.lava.energy import measure

            samples.show(output)
            _show_cost(output, measure(network, samples.inputs))
            if samples.lengths is not None and samples.lengths.min() < samples.lengths.max():
                output.say(
                    f"That is the work of {samples.lengths.max():,} steps, since every clip was padded to the longest. "
                    f"On average, a clip has {samples.lengths.mean():,.0f}."
                )


def _show_layers(output: Output, net: Network, fits: list[Fit]) -> None:
    """Show a row for each population, which ends with its cores on each chip."""
    from spikerig.host.reports.summary import describe_layers
    from spikerig.models import encoders
    from spikerig.models.ir.readout import READOUTS

    layers = describe_layers(net)
    n_neurons = sum(layer.neurons for layer in layers if layer.name not in net.inputs)
    n_synapses = sum(layer.synapses for layer in layers)
    output.data |= {
        "integer": net.integer,
        "readout": net.readout,
        "encoder": encoders.to_dict(net.encoder) if net.encoder else None,
        "neurons": n_neurons,
        "synapses": n_synapses,
        "layers": [asdict(layer) for layer in layers],
    }

    header = ["Population", "Kind", "Shape", ">Neurons", ">Synapses", ">Weights", ">Emits"]
    rows: dict[str, list[object]] = {}
    for layer in layers:
        shape = "x".join(map(str, layer.shape))
        weights = _format_range(layer.weights)
        emits = _format_range(layer.emits)
        rows[layer.name] = [layer.name, layer.kind, shape, layer.neurons, layer.synapses, weights, emits]
    if any(layer.delays and layer.delays.high for layer in layers):
        header.append(">Delays")
        for layer in layers:
            rows[layer.name].append(_format_range(layer.delays))
    for fit in fits:
        header.append(f">{fit.chip} cores")
        cores = {placement.population: placement.cores for placement in fit.placements}
        for name, row in rows.items():
            row.append(cores.get(name, ""))
    output.table(header, rows.values())
    arithmetic = "An integer" if net.integer else "A float"
    output.say(f"{arithmetic} network of {n_neurons:,} neurons and {n_synapses:,} synapses.")
    output.say(f"Its readout rule is '{net.readout}': {READOUTS[net.readout]}.")
    if net.encoder:
        output.say(f"Its encoder: {net.encoder.describe()}")


def _show_fits(output: Output, fits: list[Fit]) -> None:
    newest = fits[-1]  # the JSON's top-level keys describe this chip, and "fit" has every chip
    output.data |= {
        "chip": newest.chip,
        "fits": newest.fits,
        "cores": newest.cores,
        "chips": newest.chips,
        "layer": newest.layer,
        "limit": newest.limit,
        "fit": {fit.chip: asdict(fit) for fit in fits},
    }
    for fit in fits:
        output.say(_describe_fit(fit), "green" if fit.fits else "yellow")
        for obstacle in fit.obstacles:
            output.say(f"  {obstacle}")


def _describe_fit(fit: Fit) -> str:
    if not fit.placements:
        return f"{fit.chip}: cannot run."
    if fit.fits:
        verdict = "fits"
    elif fit.obstacles:
        verdict = "cannot run"
    else:
        verdict = "needs several chips"
    size = f"an estimated {fit.cores:,} cores on {counted(fit.chips, 'chip')}"
    return f"{fit.chip}: {verdict}, with {size}. The tightest limit is {fit.limit}, in '{fit.layer}'."


def _show_paths(output: Output, net: Network) -> None:
    from spikerig.sim.engine import describe_paths

    choices = describe_paths(net)
    output.data["paths"] = [choice._asdict() for choice in choices]
    rows = [(choice.population, choice.path, choice.reason) for choice in choices]
    output.table(["Population", "The engine's path", "Reason"], rows)


def _show_cost(output: Output, cost: Cost) -> None:
    output.data |= asdict(cost)
    rows = [
        (
            work.population,
            f"{work.spikes:,.0f}",
            f"{work.graded_values:,.0f}",
            f"{work.synaptic_operations:,.0f}",
            work.peak_sum or "",
        )
        for work in cost.populations
    ]
    output.table(
        ["Each inference", ">Spikes", ">Graded values", ">Synaptic operations", ">Peak of the accumulator"], rows
    )
    output.say(
        f"Each inference takes {cost.spikes:,.0f} spikes, {cost.graded_values:,.0f} graded values "
        f"and {cost.synaptic_operations:,.0f} synaptic operations."
    )
    least_joules, most_joules = cost.estimated_energy
    energy = f"{least_joules * _MICROJOULES_PER_JOULE:.4g} to {most_joules * _MICROJOULES_PER_JOULE:.4g} uJ"
    output.say(f"Estimated energy, at Loihi 1's published costs and without static power: {energy}.")
    if cost.accumulator_overflows:
        names = ", ".join(cost.accumulator_overflows)
        output.say(f"On a real chip, this input would overflow the 16-bit accumulator of: {names}.", "red")


def _format_range(bounds: Range | None) -> str:
    if bounds is None:
        return ""
    return f"{_format_number(bounds.low)} to {_format_number(bounds.high)}"


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if float(number).is_integer() else f"{number:.3g}"
