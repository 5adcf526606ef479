"""NeuroBench's four trained networks. Their checkpoints are not in the repository, so these tests skip without them."""

from pathlib import Path

import numpy as np
import pytest
import snntorch as snn
import torch
from torch import nn

import spikerig

FOLDER = Path(__file__).parents[3] / "shared" / "data" / "published" / "neurobench"

pytestmark = [
    pytest.mark.skipif(not FOLDER.is_dir(), reason="NeuroBench's networks are not in ../shared/data/published"),
    pytest.mark.filterwarnings("ignore::spikerig.Notice"),
]


def leaky(beta, threshold=1.0, **options):
    return snn.Leaky(beta=beta, threshold=threshold, init_hidden=True, **options)


class Chain(nn.Module):
    """Runs its modules in turn for one step. They have the names of the checkpoint, which overrides their values."""

    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        for module in self.children():
            x = module(x)
        return x


def with_weights(model, name):
    saved = torch.load(FOLDER / name, map_location="cpu", weights_only=True)
    state = saved.get("state_dict") or saved.get("model_state_dict") or saved
    weights = {key.removeprefix("model."): tensor for key, tensor in state.items()}
    missing, _ = model.load_state_dict(weights, strict=False)  # other releases of snnTorch saved other buffers
    assert not set(missing) & dict(model.named_parameters()).keys()
    return model


def keywords():
    layers = [nn.Flatten()]
    for n_inputs, n_outputs in [(20, 256), (256, 256), (256, 256), (256, 35)]:
        layers += [nn.Linear(n_inputs, n_outputs), leaky(0.9)]
    x = np.load(FOLDER / "keywords_digits.npz")["x"][:2]
    return with_weights(nn.Sequential(*layers), "keywords.pt"), torch.tensor(x).float(), (-1, 1)


def gestures():
    modules = {}
    for number, (n_inputs, n_outputs) in enumerate([(2, 16), (16, 32), (32, 64)], start=1):
        modules[f"conv{number}"] = nn.Conv2d(n_inputs, n_outputs, 5, padding="same")
        modules[f"pool{number}"] = nn.MaxPool2d(2)
        modules[f"lif{number}"] = leaky(0.9)
    model = Chain(**modules, flatten=nn.Flatten(), linear1=nn.Linear(1024, 11), lif4=leaky(0.9))
    return with_weights(model, "gestures.pt"), (torch.rand(1, 10, 2, 32, 32) < 0.2).float(), None


def reaching():
    class Voltage(nn.Module):
        def __init__(self):
            super().__init__()
            self.neurons = leaky(0.96, reset_mechanism="none", output=True)

        def forward(self, x):
            return self.neurons(x)[1]

    model = Chain(
        fc1=nn.Linear(96, 50, bias=False),
        lif1=leaky(0.96, reset_mechanism="zero"),
        fc_out=nn.Linear(50, 2, bias=False),
        lif_out=Voltage(),
    )
    return with_weights(model, "reaching.pt"), (torch.rand(2, 50, 96) < 0.1).float(), None


def activity():
    model = Chain(
        conv1=nn.Conv1d(6, 200, 2, padding=4),
        max1=nn.MaxPool1d(2),
        leaky1=leaky(0.4, 0.002),
        conv2=nn.Conv1d(200, 256, 1),
        max2=nn.MaxPool1d(2),
        leaky2=leaky(0.3, 0.001),
        flatten=nn.Flatten(),
        linear=nn.Linear(512, 7),
        leaky3=leaky(0.5, 0.001),
    )
    return with_weights(model, "activity.ckpt"), 2 * torch.rand(2, 40, 6, 1) - 1, (-1, 1)


def imported(build):
    """Return the network and its example. `from_torch` itself compares every spike with the module's."""
    torch.manual_seed(0)
    model, example, input_range = build()
    return spikerig.from_torch(model, example, input_range=input_range), example.numpy()


@pytest.mark.parametrize("build", [keywords, gestures, reaching, activity])
def test_each_network_imports_and_is_exact_on_lava(build):
    net, x = imported(build)
    on_chip = spikerig.quantize(net)
    assert spikerig.run(on_chip, x).output.any()
    report = spikerig.conform(on_chip, x[:1], against="lava")
    assert [result.verdict for result in report.results] == ["spike-exact"]


def test_the_keyword_model_keeps_its_accuracy_at_8_bits():
    net, _ = imported(keywords)
    data = np.load(FOLDER / "keywords_digits.npz")

    def n_right(network):
        return np.sum(spikerig.run(network, data["x"]).scores.argmax(axis=1) == data["y"])

    assert n_right(net) == 250  # of 300, as in snnTorch
    assert n_right(spikerig.quantize(net)) >= 0.82 * 300
