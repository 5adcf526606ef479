import numpy as np
import pytest
import torch
from spikingjelly.activation_based import functional, layer, neuron
from spikingjelly.activation_based.model import sew_resnet
from torch import nn
from torch_models import EventSew, calibrated, run_module

import spikerig
from spikerig import InputError, UnsupportedError

T = 4


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def stack(node):
    return nn.Sequential(
        layer.Conv2d(2, 6, (3, 2), stride=(1, 2), padding=1),
        layer.BatchNorm2d(6),
        node(),
        layer.MaxPool2d(3, 2, 1),
        layer.Conv2d(6, 6, 3, padding=2, dilation=2, groups=3, bias=False),
        layer.BatchNorm2d(6),
        node(),
        layer.AvgPool2d(2),
        layer.Flatten(),
        layer.Dropout(0.5),
        layer.Linear(24, 12),
        node(),
        layer.VotingLayer(4),
    )


NODES = {
    "if": neuron.IFNode,
    "soft reset": lambda: neuron.IFNode(v_threshold=0.7, v_reset=None),
    "lif": lambda: neuron.LIFNode(3.0, v_threshold=0.2),
    "lif at another rest": lambda: neuron.LIFNode(decay_input=False, v_threshold=0.3, v_reset=-0.25),
    "plif": lambda: neuron.ParametricLIFNode(2.5, v_threshold=0.2),
}


@pytest.mark.parametrize("mode", ["s", "m"])
@pytest.mark.parametrize("node", NODES)
def test_a_model_gives_its_own_output_on_new_input(node, mode):
    module = stack(NODES[node])
    functional.set_step_mode(module, mode)
    example, fresh = torch.rand(2, 5, 2, 9, 14)
    calibrated(module, example, T)
    net, expected = spikerig.from_torch(module, example, steps=T), run_module(module, fresh, T)
    assert expected.any()
    np.testing.assert_allclose(spikerig.run(net, fresh.numpy()).output, expected, atol=1e-6)


def test_the_module_is_left_as_it_was():
    module = stack(neuron.IFNode).train()
    module(torch.rand(2, 2, 9, 14))  # this leaves voltages that are part of a graph
    before = module[2].v.clone()
    spikerig.from_torch(module, torch.rand(3, 2, 9, 14), steps=T)
    assert module.training
    assert module[0].weight.dtype == torch.float32
    assert torch.equal(module[2].v, before)


@pytest.mark.parametrize(("name", "join"), [("sew_resnet18", "ADD"), ("sew_resnet18", "AND"), ("sew_resnet50", "IAND")])
def test_spikingjellys_own_sew_resnets_import(name, join):
    module = getattr(sew_resnet, name)(cnf=join, spiking_neuron=neuron.IFNode, num_classes=5)
    functional.set_step_mode(module, "m")
    x = torch.rand(3, 3, 32, 40)
    net = spikerig.from_torch(calibrated(module, x, 2), x[:1], steps=2)
    recording = spikerig.run(spikerig.quantize(net), x.numpy(), record="layer1.1.sn2")
    assert recording["layer1.1.sn2"].any()
    np.testing.assert_allclose(spikerig.run(net, x.numpy()).output, run_module(module, x, 2), atol=1e-6)


class LoopsInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(12, 5), neuron.IFNode(0.3))

    def forward(self, x):
        total = 0
        for _ in range(T):
            total += self.body((x.float() - 0.25) / 0.5)
        return total / T


class RepeatsInside(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3, padding=1)
        self.node = neuron.IFNode(0.3, step_mode="m")
        self.fc = nn.Linear(3, 5)

    def forward(self, x):
        x = self.conv((x - 0.25) / 0.5)
        x.unsqueeze_(0)
        return self.fc(self.node(x.repeat(T, 1, 1, 1, 1)).mean((3, 4)).mean(0))


@pytest.mark.parametrize("kind", [LoopsInside, RepeatsInside])
def test_a_model_may_handle_time_and_normalisation_itself(kind):
    module, x = kind(), torch.rand(T, 1, 3, 4)  # as many samples as steps, so shapes cannot tell them apart
    net = spikerig.from_torch(module, x, steps=T)
    with torch.no_grad():
        expected = module(x).numpy()
    assert expected.std() > 0
    np.testing.assert_allclose(spikerig.run(net, x.numpy()).output.mean(axis=1), expected, atol=1e-6)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), neuron.IFNode(0.2)) for _ in range(3))

    def forward(self, x):
        a, b, c = (node(x) for node in self.nodes)
        return (1 - c) * (a + b)


def test_spikes_gate_a_graded_shortcut():
    module, x = Gated(), torch.rand(6, 8, 6)
    net = spikerig.from_torch(module, x)
    expected = run_module(module, x, None)
    assert expected.max() == 2
    np.testing.assert_array_equal(spikerig.run(net, x.numpy()).output, expected)


def test_the_event_camera_model_is_spike_exact_on_lava():
    frames = torch.poisson(torch.full((3, 5, 2, 16, 8), 0.6))
    module = calibrated(EventSew(n_blocks=3, n_features=4 * 2 * 1), frames, None)
    net = spikerig.from_torch(module, frames)
    with torch.no_grad():
        expected = module(frames).numpy()
    np.testing.assert_allclose(spikerig.run(net, frames.numpy()).output.mean(axis=1), expected, atol=1e-5)
    report = spikerig.conform(spikerig.quantize(net), frames.numpy(), ["lava"], original=net)
    assert report.conforms, report
    assert not report.notes
    for loss in report.quantization:
        if loss.population not in net.spiking and loss.population != net.output:
            assert loss.own == 0
    assert max(net.ranges[name].high for name in net.neurons if name.endswith("pool.0")) == 4  # not 2 * 4**3


def test_max_pooling_of_currents_survives_quantising():
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(3, 2, 1), neuron.IFNode(0.5))
    x = torch.rand(16, 1, 8, 8)
    net = spikerig.from_torch(module, x, steps=T)
    expected = run_module(module, x, T)
    assert 0.1 < expected.mean() < 0.9
    assert (spikerig.run(spikerig.quantize(net), x).output != expected).mean() < 0.02


class OwnNeuron(neuron.LIFNode):
    def single_step_forward(self, x):
        return super().single_step_forward(2 * x)


class Sign(nn.Module):
    def forward(self, x):
        return (x > 0).float()


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (OwnNeuron(), r"'2' \(OwnNeuron\)"),
        (neuron.QIFNode(), r"'2' \(QIFNode\)"),
        (nn.GELU(), r"'2' \(GELU\).*'gelu'"),
        (Sign(), r"'2' \(Sign\).*'gt'"),
        (nn.LayerNorm(4), r"'2' \(LayerNorm\)"),
        (nn.BatchNorm1d(4, track_running_stats=False), "each batch's own statistics"),
        (layer.SynapseFilter(), "not a linear filter"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(part, cause):
    with pytest.raises(UnsupportedError, match=cause):
        spikerig.from_torch(nn.Sequential(nn.Linear(3, 4), neuron.IFNode(), part), torch.rand(2, 3), steps=T)


def test_a_neuron_shared_by_two_layers_is_refused():
    node = neuron.IFNode()
    with pytest.raises(UnsupportedError, match="state is shared"):
        spikerig.from_torch(nn.Sequential(nn.Linear(3, 3), node, nn.Linear(3, 3), node), torch.rand(2, 3), steps=T)


def test_the_check_on_the_example_catches_a_patched_neuron():
    module = nn.Sequential(nn.Linear(3, 4), neuron.IFNode(0.1))
    module[1].forward = torch.zeros_like
    with pytest.raises(UnsupportedError, match=r"'1' cannot be lowered exactly.*first differs"):
        spikerig.from_torch(module, torch.rand(8, 3), steps=T)


def test_an_example_that_does_not_suit_says_why():
    with pytest.raises(InputError, match="steps="):
        spikerig.from_torch(stack(neuron.IFNode), torch.rand(2, 2, 9, 14))
    with pytest.raises(InputError, match=r"'0' \(Conv2d\)"):
        spikerig.from_torch(stack(neuron.IFNode), torch.rand(2, 3, 9, 14), steps=T)
