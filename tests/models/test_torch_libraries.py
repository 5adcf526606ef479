"""Every neuron class of the four torch libraries is imported exactly or refused by name, as `docs/torch.md` says."""

import inspect
import re
from contextlib import nullcontext
from pathlib import Path

import norse.torch as norse
import numpy as np
import pytest
import sinabs.layers
import snntorch
import torch
from sinabs.activation import MembraneReset, SingleSpike
from spikingjelly.activation_based import neuron
from torch import nn

import spikerig
from spikerig import UnsupportedError
from spikerig.models.importers.adapters import adapters_for

pytestmark = pytest.mark.filterwarnings("error::spikerig.Notice")
WIDTH, STEPS, SAMPLES = 5, 30, 3
MANUAL = Path(__file__).parents[2] / "docs" / "torch.md"
PACKAGES = {"snnTorch": snntorch, "Norse": norse, "Sinabs": sinabs.layers, "SpikingJelly": neuron}
ABSTRACT = {"snnTorch": {"SpikingNeuron", "LIF"}, "Sinabs": {"StatefulLayer"}}
REQUIRED = {
    **dict.fromkeys(("input_size", "hidden_size", "linear_features"), WIDTH),
    "beta": 0.8,
    "alpha": 0.9,
    "tau": 2.5,
    "tau_mem": 4.0,
    "decay_input": True,
    "num_timesteps": STEPS,
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def blank(kind):
    module = object.__new__(kind)
    nn.Module.__init__(module)
    return module


def neuron_classes(library):
    """Return the library's public module classes that its adapter takes for neurons, abstract ones aside."""
    classes = {}
    for name, kind in vars(PACKAGES[library]).items():
        is_module = inspect.isclass(kind) and issubclass(kind, nn.Module)
        is_abstract = re.search("Base|^SNN|^_", name) or name in ABSTRACT.get(library, ())
        if is_module and not is_abstract and adapters_for(blank(kind)):
            classes[name] = kind
    return classes


def documented(library):
    """Return what the manual's table says of each class: whether it is exact by default."""
    rows = re.findall(rf"^\| {library} \| (.*?) \| (exact|refused)", MANUAL.read_text(), re.MULTILINE)
    return {name: verdict == "exact" for names, verdict in rows for name in re.findall(r"`(\w+)`", names)}


def default(kind, **options):
    parameters = inspect.signature(kind).parameters
    given = {name: value for name, value in REQUIRED.items() if name in parameters}
    if "rec_connect" in parameters:
        given["rec_connect"] = nn.Linear(WIDTH, WIDTH)
    if kind in (sinabs.layers.LIFSqueeze, sinabs.layers.ExpLeakSqueeze):
        given["tau_mem"] = 4.0
    return kind(**(given | options))


class Around(nn.Module):
    """Weights, and then neurons of any library, for input of (samples, steps, features)."""

    def __init__(self, neurons, gain=3.0):
        super().__init__()
        self.fc = nn.Linear(4, WIDTH)
        self.fc.weight.data *= gain
        self.fc.bias.data.abs_()
        self.neurons = neurons

    def forward(self, x):
        x = self.fc(x)
        if isinstance(self.neurons, sinabs.layers.SqueezeMixin):
            return self.neurons(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        if isinstance(self.neurons, sinabs.layers.StatefulLayer):
            return self.neurons(x)
        if isinstance(self.neurons, neuron.NonSpikingBaseNode):
            return torch.stack(self.neurons(x.transpose(0, 1)), 1)
        if isinstance(self.neurons, norse.module.snn.SNN | norse.module.snn.SNNRecurrent):
            return self.neurons(x.transpose(0, 1))[0].transpose(0, 1)
        outputs = []
        state = [torch.zeros_like(x[:, 0])] * 3 if isinstance(self.neurons, snntorch.RSynaptic) else []
        for frame in x.unbind(1):
            result = self.neurons(frame, *state)
            output, *state = result if isinstance(result, tuple) else [result]
            if isinstance(self.neurons, snntorch.RLeaky | snntorch.RSynaptic):
                state = result
            outputs.append(output)
        return torch.stack(outputs, 1)


def assert_exact(model):
    """The network must do what the model itself does, in plain torch, on input that the import has not seen."""
    example, fresh = torch.rand(2, SAMPLES, STEPS, 4)
    net = spikerig.from_torch(model, example)
    with torch.no_grad():
        expected = model(fresh).numpy()
    assert expected.std() > 0
    np.testing.assert_allclose(spikerig.run(net, fresh.numpy(), "reference").output, expected, atol=1e-4)
    return net


@pytest.mark.parametrize("library", PACKAGES)
def test_the_manual_lists_every_neuron_class(library):
    assert set(documented(library)) == set(neuron_classes(library))


@pytest.mark.parametrize(("library", "name"), [(library, name) for library in PACKAGES for name in documented(library)])
def test_a_default_neuron_is_exact_or_refused_by_name(library, name):
    kind = neuron_classes(library)[name]
    if kind is norse.ConstantCurrentLIFEncoder:  # it takes still input
        encoder, x = kind(STEPS), 8 * torch.rand(SAMPLES, WIDTH)
        output = spikerig.run(spikerig.from_torch(encoder, x), x.numpy(), "reference").output
        np.testing.assert_array_equal(output, encoder(x).transpose(0, 1))
        return
    if documented(library)[name]:
        assert_exact(Around(default(kind), gain=10))
        return
    try:
        neurons = default(kind)
    except (TypeError, ValueError, AssertionError):  # it has no defaults, so its class alone must be enough
        (adapter,) = adapters_for(blank(kind))
        with pytest.raises(UnsupportedError):
            adapter.equations(blank(kind))
        return
    with pytest.raises(UnsupportedError, match=rf"'neurons' \({kind.__name__}\) cannot be lowered exactly: (it|a )"):
        spikerig.from_torch(Around(neurons), torch.rand(SAMPLES, STEPS, 4))


@pytest.mark.parametrize("reset_delay", [True, False])
@pytest.mark.parametrize("reset", ["subtract", "zero", "none"])
@pytest.mark.parametrize("kind", [snntorch.Leaky, snntorch.Synaptic, snntorch.RLeaky, snntorch.RSynaptic])
def test_snntorchs_resets_with_parameters_for_each_neuron(kind, reset, reset_delay):
    beta = torch.tensor([1.3, 0.9, 0.5, 0.7, -0.2])  # two of them are clamped
    options = {"beta": beta, "threshold": 0.3 + torch.rand(WIDTH), "learn_beta": True, "learn_threshold": True}
    is_ignored = kind is snntorch.RSynaptic and not reset_delay
    with pytest.warns(spikerig.Notice, match="snnTorch ignores") if is_ignored else nullcontext():
        assert_exact(Around(default(kind, reset_mechanism=reset, reset_delay=reset_delay, **options)))


def test_a_learned_threshold_may_be_negative():
    assert_exact(Around(snntorch.Leaky(0.8, threshold=torch.tensor([-0.4, -0.1, 1, 1, -2]))))


@pytest.mark.parametrize("options", [{}, {"tau_syn": 3.0}, {"reset_fn": MembraneReset()}])
@pytest.mark.parametrize("name", ["IAF", "IAFRecurrent", "IAFSqueeze", "LIF", "LIFRecurrent", "LIFSqueeze"])
def test_sinabs_layers_with_single_spikes(name, options):
    assert_exact(Around(default(getattr(sinabs.layers, name), spike_fn=SingleSpike, **options), gain=6))


def test_norse_neurons_may_rest_away_from_zero():
    voltages = {"v_leak": torch.tensor(-0.6), "v_reset": torch.tensor(-0.8), "v_th": torch.tensor(0.1)}
    assert_exact(Around(norse.LIFCell(norse.LIFParameters(**voltages))))
    assert_exact(Around(norse.LICell(norse.LIParameters(v_leak=torch.tensor(-0.6)))))


def test_a_subclass_may_only_construct_itself_in_another_way():
    class Preset(neuron.LIFNode):
        def __init__(self):
            super().__init__(tau=3.0, v_threshold=0.5)

    assert_exact(Around(Preset()))


def test_a_smooth_spike_function_is_refused():
    with pytest.raises(UnsupportedError, match="not a step"):
        spikerig.from_torch(Around(snntorch.Leaky(0.9, spike_grad=torch.sigmoid)), torch.rand(2, 3, 4))
