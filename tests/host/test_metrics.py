"""NeuroBench's metrics, against the `neurobench` package run on the torch model itself, and against counts by hand."""

from dataclasses import asdict

import numpy as np
import pytest
import snntorch as snn
import torch
from networks import chain, spikes
from neurobench.benchmarks import Benchmark
from neurobench.metrics.static import ConnectionSparsity, Footprint
from neurobench.metrics.workload import ActivationSparsity, SynapticOperations
from neurobench.models import SNNTorchModel
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import spikerig
from spikerig import LIF, STDP, Delayed, Dense, Graded, Input, Network, OneToOne
from spikerig.host.reports.metrics import measure_metrics
from spikerig.sim import streaming

pytestmark = pytest.mark.filterwarnings("ignore::spikerig.Notice")


def leaky(**options):
    return snn.Leaky(beta=0.875, init_hidden=True, **options)


def dense():
    """It takes real values, and has a rectifier, so it needs multiply-accumulates. Some steps are binary, or empty."""
    model = nn.Sequential(
        nn.Linear(12, 20), nn.ReLU(), nn.Linear(20, 16), leaky(), nn.Linear(16, 4), leaky(output=True)
    )
    x = torch.rand(5, 15, 12) * (torch.rand(5, 15, 12) < 0.6)
    x[1, 3:6] = x[1, 3:6].round()
    x[2, 7] = 0
    return model, x


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        leaky(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
        leaky(),
        nn.Flatten(),
        nn.Linear(54, 5),
        leaky(output=True),
    )
    return model, (torch.rand(4, 10, 2, 10, 10) < 0.3).float()


def recurrent():
    model = nn.Sequential(
        nn.Linear(10, 24, bias=False),  # the recurrent layer has one, and a network keeps only their sum
        snn.RLeaky(beta=0.875, linear_features=24, init_hidden=True),
        nn.Linear(24, 3),
        snn.Synaptic(alpha=0.5, beta=0.875, init_hidden=True, output=True),
    )
    return model, (torch.rand(6, 25, 10) < 0.3).float()


class SpikesAndVoltage(nn.Module):
    """NeuroBench expects exactly two results from a step, and a `Synaptic` layer gives three."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def reset(self):
        for layer in self.layers:
            if isinstance(layer, snn.SpikingNeuron):
                layer.reset_mem()

    def forward(self, x):
        results = self.layers(x)
        return results[0], results[-1]


def by_neurobench(model, x):
    wrapped = SNNTorchModel(SpikesAndVoltage(model))
    loader = DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=1)
    metrics = [[ConnectionSparsity], [ActivationSparsity, SynapticOperations]]
    with torch.no_grad():
        results = Benchmark(wrapped, loader, [], [], metrics).run(quiet=True)
    results["Footprint"] = Footprint()(wrapped)  # after the run, when the state has the size of one sample
    return results


@pytest.mark.parametrize("build", [dense, convolutional, recurrent])
def test_the_metrics_equal_those_of_the_neurobench_package(build):
    torch.manual_seed(0)
    model, x = build()
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.data = (3 * layer.weight.data + 0.05) * (torch.rand_like(layer.weight) < 0.7)
    ours = spikerig.inspect(spikerig.from_torch(model, x), x.numpy()).neurobench
    theirs = by_neurobench(model, x)

    operations = theirs["SynapticOperations"]
    assert operations["Effective_ACs"] > 0
    assert (operations["Effective_MACs"] > 0) == (build is dense)
    assert 0.1 < theirs["ActivationSparsity"] < 0.95
    assert ours.effective_acs == pytest.approx(operations["Effective_ACs"], rel=1e-12)
    assert ours.effective_macs == pytest.approx(operations["Effective_MACs"], rel=1e-12)
    assert ours.dense_operations == operations["Dense"]
    assert ours.activation_sparsity == pytest.approx(theirs["ActivationSparsity"], rel=1e-12)
    assert round(ours.connection_sparsity, 4) == theirs["ConnectionSparsity"]
    settings = ("graded_spikes_factor", "reset_mechanism_val")  # snnTorch keeps these as tensors too
    settings_bytes = sum(buffer.nbytes for name, buffer in model.named_buffers() if name.endswith(settings))
    assert ours.footprint == theirs["Footprint"] - settings_bytes


def test_a_delayed_spike_counts_only_if_it_arrives():
    projection = Delayed.from_dense("in", "out", [[1, 0, 1], [1, 1, 0]], delays=[0, 2, 9])
    net = Network({"in": Input(3), "out": LIF(2)}, [projection], "out")
    metrics = measure_metrics(net, np.ones((2, 5, 3)))
    assert (metrics.effective_acs, metrics.effective_macs, metrics.dense_operations) == (2 * 5 + 3, 0, 6 * 5)
    assert metrics.connection_sparsity == pytest.approx(2 / 6)


def test_a_run_in_pieces_gives_the_same_counts(monkeypatch):
    net = chain(delay=7, voltage_decay=0.9)
    x = spikes(net, n_samples=3, n_steps=200)
    whole = measure_metrics(net, x)
    monkeypatch.setattr(streaming, "PIECE", 150)
    assert len(list(spikerig.stream(net, x, record="all"))) > 100
    assert measure_metrics(net, x) == whole


def test_an_integer_weight_takes_whole_bytes():
    net = chain(n_in=6, n_hidden=8, n_out=4)
    n_weights = 6 * 8 + 8 * 4
    assert measure_metrics(net).footprint - measure_metrics(spikerig.quantize(net)).footprint == 3 * n_weights


def test_synapses_that_learn_count_at_their_first_weights():
    learning = STDP("in", "out", [0.5, 0.0], pre=[0, 1], post=[0, 0], limit=1.0)
    metrics = measure_metrics(Network({"in": Input(2), "out": LIF(1)}, [learning], "out"), np.ones((1, 4, 2)))
    assert (metrics.connection_sparsity, metrics.effective_acs) == (0.5, 3)


def test_what_cannot_be_measured_is_none():
    wire = Network({"in": Input(2), "out": Graded(2)}, [OneToOne("in", "out")], "out")
    metrics = measure_metrics(wire, np.ones((1, 4, 2)))
    assert (metrics.connection_sparsity, metrics.activation_sparsity, metrics.effective_acs) == (None, None, 0)
    layer = Network({"in": Input(2), "out": LIF(1)}, [Dense("in", "out", [[0.5, 0]])], "out")
    known = {name for name, value in asdict(measure_metrics(layer)).items() if value is not None}
    assert known == {"footprint", "connection_sparsity"}
