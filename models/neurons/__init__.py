"""The kinds of population, with one module for each. `docs/architecture.md` shows how to add a kind."""

from spikerig.models.neurons.base import Neuron, Population, State
from spikerig.models.neurons.graded import Graded
from spikerig.models.neurons.input import Input
from spikerig.models.neurons.integrator import Integrator
from spikerig.models.neurons.lif import LIF

__all__ = ["LIF", "Graded", "Input", "Integrator", "Neuron", "Population", "State"]
