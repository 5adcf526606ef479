"""What the Lava target asks about a population, whatever its kind. The module `kinds` answers for each kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.models.neurons import Neuron
from spikerig.support.arrays import Array

Kind = TypeVar("Kind", bound=Neuron)


class Membrane(NamedTuple):
    """Refractory neurons without that period. Any input above `kick` fires them from zero, whatever else arrives."""

    neurons: Neuron
    kick: float


@dataclass(frozen=True)
class NeuronMapping(ABC, Generic[Kind]):
    """How one population becomes a stock Lava process.

    Attributes:
        net: The network that holds the population.
        name: The population's name.
        neurons: The population itself.
    """

    emits_voltage: ClassVar[bool] = False  # whether its activity is read from the variable `v`, and not from a port

    net: Network
    name: str
    neurons: Kind

    @property
    @abstractmethod
    def input_unit(self) -> int:
        """What one unit of Lava's synaptic input adds to a neuron, in the network's own units."""

    @property
    @abstractmethod
    def synaptic_bias(self) -> Array:
        """The bias that the stock process lacks, and that therefore reaches each neuron through a synapse."""

    @property
    def late_variables(self) -> list[str]:
        """The variables of the process that must stay zero until the population takes its first step."""
        return []

    @property
    def shared_parameters(self) -> list[Array]:
        """The parameters in which the neurons of one process must agree on the chip."""
        return []

    @property
    def own_synapses(self) -> list[Projection]:
        """The synapses from each neuron to itself that carry out a reset which the stock process lacks."""
        return []

    @property
    def pending_reset(self) -> Array:
        """What must be added to Lava's voltage just after a spike, since `own_synapses` act a step later."""
        return np.zeros(())

    @property
    def membrane(self) -> Membrane | None:
        """The neurons without their refractory period, if Lava lacks it and the module `refractory` can supply it."""
        return None

    @property
    def loihi2_feature(self) -> str | None:
        """What Loihi 1 lacks of this process, as a phrase that follows the population's name."""
        return None

    @property
    @abstractmethod
    def can_reset_periodically(self) -> bool:
        """Whether the process can bring itself to rest between samples."""

    @abstractmethod
    def obstacles(self, on_chip: bool) -> list[str]:
        """List the features that Lava lacks, each as a phrase that follows the population's name.

        `on_chip` adds the features that only Lava's simulator has.
        """

    @abstractmethod
    def process(self, period: int | None, start: int) -> dict[str, Any]:
        """Return the "kind" and the "args" of the process.

        Args:
            period: The number of steps after which the neurons reset, or None if they never do.
            start: The step of Lava at which the population takes its own first step.
        """
