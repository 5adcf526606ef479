"""A torch library of spiking neurons joins `from_torch` by an adapter alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from spikingjelly.activation_based import neuron
from torch import nn

import spikerig
from spikerig import UnsupportedError
from spikerig.models.importers import adapters
from spikerig.models.importers.adapters import Adapter, Library
from spikerig.models.importers.circuits import Equations


class ToyNeuron(nn.Module):
    """Moves its voltage a quarter of the way to its input in each step."""

    def __init__(self):
        super().__init__()
        self.voltage = 0.0

    def forward(self, x):
        voltage = 0.75 * self.voltage + 0.25 * x
        spikes = (voltage > 0.1).to(x.dtype)
        self.voltage = voltage * (1 - spikes)
        return spikes


class ToyAdapter(Adapter):
    def owns(self, module):
        return isinstance(module, ToyNeuron)

    def reset(self, model):
        for module in filter(self.owns, model.modules()):
            module.voltage = 0.0

    def equations(self, module):
        return Equations(threshold=0.1, voltage_decay=0.75, input_gain=0.25)


@pytest.fixture
def libraries():
    """The list of libraries, which is restored afterwards."""
    torch.manual_seed(0)
    original = list(adapters.LIBRARIES)
    yield adapters.LIBRARIES
    adapters.LIBRARIES[:] = original


TOY = Library("Toy", "torch", ToyAdapter)  # this file stands in for a package, so it names one that is imported


@pytest.mark.parametrize("last", [ToyNeuron, lambda: neuron.IFNode(0.3)], ids=["alone", "with SpikingJelly"])
def test_a_toy_adapter_imports_a_toy_neuron(last, libraries):
    libraries.append(TOY)
    model = nn.Sequential(nn.Linear(5, 8), ToyNeuron(), nn.Linear(8, 6), last()).double()
    example, fresh = torch.rand(2, 6, 12, 5).double()
    expected = torch.stack([model(frame) for frame in fresh.unbind(1)], 1).detach().numpy()
    net = spikerig.from_torch(model, example)  # the model now holds voltages that belong to an autograd graph
    assert 0 < expected.mean() < 1
    np.testing.assert_array_equal(spikerig.run(net, fresh.numpy()).output, expected)


def test_without_its_adapter_the_toy_neuron_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"'1' \(ToyNeuron\)"):
        spikerig.from_torch(nn.Sequential(nn.Linear(5, 8), ToyNeuron()), torch.rand(2, 5), steps=3)


def test_an_adapter_that_is_wrong_is_caught_on_the_example(libraries):
    class ForgetsTheGain(ToyAdapter):
        def equations(self, module):
            return replace(super().equations(module), input_gain=1)

    libraries.append(TOY._replace(load_adapter=ForgetsTheGain))
    with pytest.raises(UnsupportedError, match="first differs"):
        spikerig.from_torch(nn.Sequential(nn.Linear(5, 8), ToyNeuron()), torch.rand(6, 5), steps=8)


def test_an_adapter_is_not_loaded_unless_its_library_is_imported(libraries):
    libraries.append(Library("Absent", "a_package_that_is_not_imported", lambda: pytest.fail("It was loaded.")))
    spikerig.from_torch(nn.Sequential(nn.Linear(5, 8), neuron.IFNode()), torch.rand(2, 5), steps=3)


def test_a_model_without_neurons_is_told_the_libraries():
    with pytest.raises(UnsupportedError, match=r"no neurons.*SpikingJelly"):
        spikerig.from_torch(nn.Linear(5, 8), torch.rand(2, 5), steps=3)
