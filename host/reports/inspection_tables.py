"""The tables and the sentences in which `inspect` words what it found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from spikerig.host.reports.metrics import Metrics
from spikerig.host.reports.summary import Layer
from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import READOUTS
from spikerig.models.neurons.bounds import Range
from spikerig.sim.engine.plan import PathChoice
from spikerig.support.printout import Line, Part, Table, format_shape
from spikerig.support.text import counted
from spikerig.targets.board import boards
from spikerig.targets.lava.energy import Cost
from spikerig.targets.lava.fit import Fit

_MICROJOULES_PER_JOULE = 1e6


def layers(net: Network, described: Sequence[Layer], fits: Mapping[str, Fit]) -> list[Part]:
    """Give a row for each population, which ends with its cores on each chip, and then describe the whole network."""
    header = ["Population", "Kind", "Shape", ">Neurons", ">Synapses", ">Weights", ">Emits"]
    rows: dict[str, list[object]] = {}
    for layer in described:
        shape = format_shape(layer.shape)
        weights = _format_range(layer.weights)
        emits = _format_range(layer.emits)
        rows[layer.name] = [layer.name, layer.kind, shape, layer.neurons, layer.synapses, weights, emits]
    if any(layer.delays and layer.delays.high for layer in described):
        header.append(">Delays")
        for layer in described:
            rows[layer.name].append(_format_range(layer.delays))
    for chip, fit in fits.items():
        header.append(f">{chip} cores")
        cores = {placement.population: placement.cores for placement in fit.placements}
        for name, row in rows.items():
            row.append(cores.get(name, ""))
    parts: list[Part] = [
        Table(header, list(rows.values())),
        Line(net.headline),
        Line(f"Its readout rule is '{net.readout}': {READOUTS[net.readout]}."),
    ]
    if net.encoder:
        parts.append(Line(f"Its encoder: {net.encoder.describe()}"))
    return parts


def loihi_fit(fit: Fit) -> list[Part]:
    """Say whether the network fits on one kind of Loihi, and list what stands in the way."""
    return [Line(_describe_fit(fit), "green" if fit.fits else "yellow"), *_indented(fit.obstacles)]


def board_fit(board: boards.Board, needs: boards.BoardFit) -> list[Part]:
    """Give the flash and the RAM that the network `needs` on `board`, and whether it is sent or must be built in."""
    parts: list[Part] = []
    if needs.network_bytes:
        rows = [
            ("The network", needs.network_bytes, needs.state_bytes),
            ("In all, if it is built in", needs.flash, needs.ram),
            ("In all, if it is sent", board.firmware_flash, needs.ram_if_sent),
            (f"What {board.name} has", board.flash, board.ram),
        ]
        parts.append(Table(["Bytes", ">Flash", ">RAM"], rows))
    if needs.can_be_sent:
        parts.append(Line(f"{board.name}: fits, and can be sent to a board that has the firmware.", "green"))
    elif needs.fits:
        command = f"spikerig firmware NET --board {board.name}"
        parts.append(Line(f"{board.name}: fits, if it is built in by: {command}", "green"))
    else:
        parts += [Line(f"{board.name}: cannot run.", "yellow"), *_indented(needs.obstacles)]
    return parts


def paths(choices: Sequence[PathChoice]) -> Table:
    """Tabulate how the engine runs each population."""
    rows = [(choice.population, choice.path, choice.reason) for choice in choices]
    return Table(["Population", "The engine's path", "Reason"], rows)


def neurobench(metrics: Metrics) -> Table:
    """Tabulate those of NeuroBench's metrics that were measured."""
    rows = [
        ("Footprint, in bytes", metrics.footprint, ","),
        ("Connection sparsity", metrics.connection_sparsity, ".2%"),
        ("Activation sparsity", metrics.activation_sparsity, ".2%"),
        ("Effective accumulates in an inference", metrics.effective_acs, ",.0f"),
        ("Effective multiply-accumulates in an inference", metrics.effective_macs, ",.0f"),
        ("Dense operations in an inference", metrics.dense_operations, ","),
    ]
    measured = [(name, format(value, style)) for name, value, style in rows if value is not None]
    return Table(["NeuroBench's metric", ">Value"], measured)


def cost(total: Cost) -> list[Part]:
    """Give each population's work in an inference, the sums, and the estimated energy."""
    header = ["Each inference", ">Spikes", ">Graded values", ">Synaptic operations", ">Peak of the accumulator"]
    rows = []
    for work in total.populations:
        counts = [f"{count:,.0f}" for count in (work.spikes, work.graded_values, work.synaptic_operations)]
        rows.append([work.population, *counts, work.peak_sum or ""])
    least_joules, most_joules = total.estimated_energy
    energy = f"{least_joules * _MICROJOULES_PER_JOULE:.4g} to {most_joules * _MICROJOULES_PER_JOULE:.4g} uJ"
    parts: list[Part] = [
        Table(header, rows),
        Line(
            f"Each inference takes {total.spikes:,.0f} spikes, {total.graded_values:,.0f} graded values "
            f"and {total.synaptic_operations:,.0f} synaptic operations."
        ),
        Line(f"Estimated energy, at Loihi 1's published costs and without static power: {energy}."),
    ]
    if total.accumulator_overflows:
        names = ", ".join(total.accumulator_overflows)
        parts.append(Line(f"On a real chip, this input would overflow the 16-bit accumulator of: {names}.", "red"))
    return parts


def _describe_fit(fit: Fit) -> str:
    if not fit.placements:
        return f"{fit.chip}: cannot run."
    if fit.fits:
        verdict = "fits"
    elif fit.obstacles:
        verdict = "cannot run"
    else:
        verdict = "needs several chips"
    size = f"an estimated {counted(fit.cores, 'core')} on {counted(fit.chips, 'chip')}"
    return f"{fit.chip}: {verdict}, with {size}. The tightest limit is {fit.limit}, in '{fit.layer}'."


def _indented(obstacles: Sequence[str]) -> list[Line]:
    return [Line(f"  {obstacle}") for obstacle in obstacles]


def _format_range(bounds: Range | None) -> str:
    if bounds is None:
        return ""
    return f"{_format_number(bounds.low)} to {_format_number(bounds.high)}"


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if float(number).is_integer() else f"{number:.3g}"
