"""`spikerig.inspect`: a network's layers, its fit on each chip, NeuroBench's metrics, and the work of an inference.

The *work* is the count of spikes and synaptic operations for one sample, from which the energy is estimated. A *path*
is the routine by which the engine, spikerig's own simulator, computes one population.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from spikerig.host.interchange import load
from spikerig.host.reports import inspection_tables as tables
from spikerig.host.reports.metrics import Metrics, measure_metrics
from spikerig.host.reports.summary import Layer, describe_layers
from spikerig.models import encoders
from spikerig.models.chips import CHIPS
from spikerig.models.ir.network import Network
from spikerig.sim.conformance.evidence import hash_if_storable
from spikerig.sim.engine import describe_paths
from spikerig.sim.engine.plan import PathChoice
from spikerig.sim.signals import Inputs
from spikerig.support.errors import InputError, check_choice
from spikerig.support.printout import Part, Printable
from spikerig.targets.board import boards
from spikerig.targets.lava.energy import Cost, measure
from spikerig.targets.lava.fit import Fit, fit


@dataclass(frozen=True, repr=False)
class Inspection(Printable):
    """What `inspect` found. It prints as the command's tables.

    Attributes:
        network: The network.
        chip: The chip or the board that `fits` speaks of.
        layers: Each population's size and ranges.
        loihi: How the network fits on each Loihi that was asked for, by name.
        board: What it takes of the board, if one was asked for.
        neurobench: NeuroBench's metrics.
        cost: The work and the estimated energy of an inference, if input was given.
        paths: How the engine runs each population, if that was asked for.
    """

    network: Network
    chip: str
    layers: Sequence[Layer]
    loihi: Mapping[str, Fit]
    board: boards.BoardFit | None
    neurobench: Metrics
    cost: Cost | None
    paths: Sequence[PathChoice] | None

    @property
    def fits(self) -> bool:
        """Whether `chip` can run the network, and one is enough."""
        return self.board.fits if self.board else self.loihi[self.chip].fits

    def as_dict(self) -> dict[str, Any]:
        """Return what `spikerig inspect --json` prints."""
        net = self.network
        data = {
            "network_hash": hash_if_storable(net),
            "integer": net.integer,
            "bits": net.weight_bits,
            "readout": net.readout,
            "encoder": encoders.to_dict(net.encoder) if net.encoder else None,
            "neurons": sum(neurons.size for neurons in net.neurons.values()),
            "synapses": net.total_synapses,
            "layers": [asdict(layer) for layer in self.layers],
            "chip": self.chip,
            "fits": self.fits,
            "neurobench": asdict(self.neurobench),
        }
        if self.board:
            data |= asdict(self.board)
        else:
            main = self.loihi[self.chip]
            data |= {"cores": main.cores, "chips": main.chips, "layer": main.layer, "limit": main.limit}
            data["fit"] = {name: asdict(each) for name, each in self.loihi.items()}
        if self.paths is not None:
            data["paths"] = [choice._asdict() for choice in self.paths]
        if self.cost:
            data |= asdict(self.cost)
        return data

    def printout(self) -> list[Part]:
        """Return the tables and the sentences that the command shows."""
        parts = tables.layers(self.network, self.layers, self.loihi)
        if self.board:
            parts += tables.board_fit(boards.BOARDS[self.chip], self.board)
        for each in self.loihi.values():
            parts += tables.loihi_fit(each)
        if self.paths is not None:
            parts.append(tables.paths(self.paths))
        parts.append(tables.neurobench(self.neurobench))
        if self.cost:
            parts += tables.cost(self.cost)
        return parts


def inspect(
    net: Network | str | os.PathLike[str], inputs: Inputs | None = None, *, chip: str | None = None, paths: bool = False
) -> Inspection:
    """Describe a network's layers, say whether it fits on a chip, and measure its cost.

    Args:
        net: The network, or a file or a run that `spikerig.load` reads.
        inputs: Samples, given as for `spikerig.run`. With them, the network is run, and its activity is measured.
        chip: "loihi1", "loihi2", "stm32f405" or "microbit". By default both Loihis are tried, and `fits` is Loihi 2's.
        paths: Whether to say how the engine runs each population, and why.

    Example:
        >>> found = spikerig.inspect(net, x)
        >>> found.fits, found.neurobench.effective_acs
    """
    if chip is not None:
        check_choice("chip", chip, [*CHIPS, *boards.BOARDS])
    if isinstance(net, str | os.PathLike):
        net = load(net)
    if not isinstance(net, Network):
        raise InputError(
            f"inspect takes a Network or its file, not a {type(net).__name__}. "
            "spikerig.from_torch makes a Network of a torch module."
        )
    metrics = measure_metrics(net, inputs)  # first, since it refuses bad input
    loihi = {name: fit(net, each) for name, each in CHIPS.items() if chip in (None, name)}
    return Inspection(
        network=net,
        chip=chip or list(loihi)[-1],
        layers=describe_layers(net),
        loihi=loihi,
        board=boards.fit(net, boards.BOARDS[chip]) if chip in boards.BOARDS else None,
        neurobench=metrics,
        cost=None if inputs is None else measure(net, inputs),
        paths=describe_paths(net) if paths else None,
    )
