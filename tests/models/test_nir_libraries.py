"""NIR in both directions, against the exporters and the importers of the four torch libraries."""

import warnings
from dataclasses import replace

import h5py
import nir
import norse.torch as norse
import numpy as np
import pytest
import sinabs
import sinabs.activation
import sinabs.layers
import snntorch
import snntorch.utils
import torch
from networks import chain, images, random_network, sew, spikes
from snntorch.export_nir import export_to_nir
from snntorch.import_nir import import_from_nir
from spikingjelly.activation_based import functional, neuron, nir_exchange
from torch import nn

import spikerig
from spikerig import LIF, Conv, Dense, Graded, Input, InputError, Network, Notice
from spikerig.models.formats import nir_graph, nir_importers
from spikerig.sim.signals import random_inputs

pytestmark = pytest.mark.filterwarnings("ignore::spikerig.Notice", "ignore::DeprecationWarning")

N_IN = 6
N_HIDDEN = 8
X = (np.random.default_rng(0).random((3, 40, N_IN)) < 0.4).astype(np.float32)


@pytest.fixture(autouse=True)
def read_in_this_process(monkeypatch):
    """These files are sound, so no other process need guard against a hang."""
    monkeypatch.setattr(nir_graph, "read_apart", lambda read, path: read(path))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.nir"


def linear(n_in=N_IN, n_out=N_HIDDEN, gain=1.0):
    torch.manual_seed(n_in)
    layer = nn.Linear(n_in, n_out)
    with torch.no_grad():
        layer.weight.normal_(0.15 * gain, 0.3 * gain)
        layer.bias.normal_(0, 0.05 * gain)
    return layer


def each(value):
    return torch.full((N_HIDDEN,), value)


def assert_same(net, expected, x=X):
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(spikerig.run(net, x, "reference").output, expected, atol=1e-4)


@torch.no_grad()
def step_through(step, x=X):
    return np.stack([step(frame).numpy() for frame in torch.tensor(x).unbind(1)], axis=1)


def with_state(module):
    """Return a function that runs one step of a module which takes and returns its state."""
    state = None

    def step(frame):
        nonlocal state
        output, state = module(frame, state)
        return output

    return step


# Reading what each library's exporter writes.


def snntorch_neurons(kind, beta=0.9, **options):
    options |= {"beta": each(beta), "threshold": each(1.0), "init_hidden": True}
    if "Synaptic" in kind:
        options["alpha"] = each(0.6)
    if kind.startswith("R"):
        options["linear_features"] = N_HIDDEN
    return getattr(snntorch, kind)(**options)


def through_snntorch(module, path):
    nir.write(path, export_to_nir(module, torch.zeros(1, N_IN), ignore_dims=[0]))
    snntorch.utils.reset(module)


@pytest.mark.parametrize("kind", ["Leaky", "Synaptic", "RLeaky", "RSynaptic"])
@pytest.mark.parametrize(("options", "reset"), [({}, None), ({"reset_mechanism": "zero"}, "zero")])
def test_snntorch_exports_fire_as_in_snntorch(kind, options, reset, path):
    module = nn.Sequential(linear(), snntorch_neurons(kind, **options))
    through_snntorch(module, path)
    assert_same(spikerig.load(path, source="snntorch", reset=reset), step_through(module))


@pytest.mark.parametrize("beta", [1.0, 1.02, -0.1])
def test_snntorch_decays_at_and_past_their_limits(beta, path):
    module = nn.Sequential(linear(), snntorch_neurons("Leaky", beta))
    with np.errstate(divide="ignore"):
        through_snntorch(module, path)
    assert_same(spikerig.load(path, source="snntorch"), step_through(module))


@pytest.mark.parametrize(
    ("kind", "mechanism"),
    [("Synaptic", "zero"), ("Leaky", "subtract"), ("Synaptic", "subtract"), ("RLeaky", "subtract")],
)
def test_snntorch_without_its_reset_delay(kind, mechanism, path):
    """The weights are strong, so that voltages pass twice the threshold."""
    module = nn.Sequential(linear(gain=2), snntorch_neurons(kind, reset_mechanism=mechanism, reset_delay=False))
    through_snntorch(module, path)
    assert_same(spikerig.load(path, source="snntorch", reset=f"{mechanism}-now"), step_through(module))


def test_an_output_with_no_axes_takes_the_shape_of_the_last_layer(path):
    """Early exporters of snnTorch wrote that after neurons that share their parameters."""
    module = nn.Sequential(linear(), snntorch_neurons("Leaky"))
    through_snntorch(module, path)
    with h5py.File(path, "r+") as file:
        del file["node/nodes/output/shape"]
        file["node/nodes/output/shape"] = np.zeros(0)
    assert_same(spikerig.load(path, source="snntorch"), step_through(module))


def test_snntorch_layers_that_never_reset(path):
    last = snntorch_neurons("Leaky", reset_mechanism="none")
    hidden = snntorch_neurons("Leaky", 0.5, reset_mechanism="none")
    module = nn.Sequential(linear(), snntorch_neurons("Leaky"), linear(N_HIDDEN), hidden, linear(N_HIDDEN), last)
    through_snntorch(module, path)

    def last_voltage(frame):
        module(frame)
        return last.mem

    with pytest.warns(Notice, match=r"0.0001 s.*\(subtract-delayed\) in '1'; no reset \(none\) in '3', '5'"):
        net = spikerig.load(path, source="snntorch", reset="3=none,5=none")
    assert_same(net, step_through(last_voltage))


NORSE_CELLS = {
    "lif": lambda dt: norse.LIFCell(
        norse.LIFParameters(each(200.0), each(100.0), each(0.1), each(1.0), each(0.0)), dt=dt
    ),
    "box": lambda dt: norse.LIFBoxCell(norse.LIFBoxParameters(each(300.0), each(-0.2), each(0.3), each(0.0)), dt=dt),
    "iaf": lambda dt: norse.IAFCell(norse.IAFParameters(each(1.0)), dt=dt),
    "li": lambda dt: norse.LIBoxCell(norse.LIBoxParameters(each(100.0), each(0.5)), dt=dt),
}


@pytest.mark.parametrize("dt", [None, 2e-3])
@pytest.mark.parametrize("cell", NORSE_CELLS)
def test_norse_exports_fire_as_in_norse(cell, dt, path):
    module = norse.SequentialState(linear(), NORSE_CELLS[cell](dt or 1e-3))
    nir.write(path, norse.to_nir(module, torch.zeros(N_IN), dt=dt or 1e-3))
    assert_same(spikerig.load(path, dt, source="norse"), step_through(with_state(module)))


def test_an_older_norse_wrote_true_time_constants(nir_files):
    file = nir_files / "lif" / "lif_norse.nir"
    assert spikerig.load(file, 1e-4, source="norse") == spikerig.load(file, 1e-4)


SINGLE = {"spike_fn": sinabs.activation.SingleSpike}


@pytest.mark.parametrize(
    ("make", "reset"),
    [
        (lambda: sinabs.layers.IAFSqueeze(batch_size=1, **SINGLE), None),
        (lambda: sinabs.layers.IAFSqueeze(batch_size=1, spike_threshold=torch.tensor(3.0)), None),
        (lambda: sinabs.layers.IAFSqueeze(batch_size=1, reset_fn=sinabs.activation.MembraneReset(), **SINGLE), "zero"),
        (lambda: sinabs.layers.LIFSqueeze(batch_size=1, tau_mem=each(3.0), spike_threshold=each(0.4), **SINGLE), None),
        (lambda: sinabs.layers.ExpLeakSqueeze(batch_size=1, tau_mem=each(3.0)), None),
    ],
)
def test_sinabs_exports_fire_as_in_sinabs(make, reset, path):
    module = nn.Sequential(linear(), make())
    nir.write(path, sinabs.to_nir(module, torch.zeros(1, N_IN)))
    sinabs.reset_states(module)
    with pytest.warns(Notice, match="at most once in a step.*min_v_mem"):
        net = spikerig.load(path, source="sinabs", reset=reset)
    assert_same(net, module(torch.tensor(X[0])).detach().numpy()[None], X[:1])


@pytest.mark.parametrize(
    ("make", "dt"),
    [
        (lambda: neuron.IFNode(v_reset=-0.25), 3e-3),
        (lambda: neuron.LIFNode(3.0, v_threshold=0.5, v_reset=0.125), 1e-4),
        (lambda: neuron.LIFNode(4.0, decay_input=False), 1e-3),
        (lambda: neuron.CUBALIFNode(v_threshold=2.0), 1e-3),
    ],
)
def test_spikingjelly_exports_fire_as_in_spikingjelly_and_show_their_step(make, dt, path):
    module = nn.Sequential(linear(), make())
    for values in module[0].parameters():  # so that voltages often equal the threshold
        values.data = (values.data * 4).round() / 4
    nir_exchange.export_to_nir(module, torch.zeros(1, N_IN), path, dt=dt)
    functional.reset_net(module)
    assert_same(spikerig.load(path, source="spikingjelly"), step_through(module))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": "snntorch", "dt": 1e-3}, "wrote this graph for a dt of 0.0001 s"),
        ({"source": "snntorch"}, "snnTorch writes r and w_in as tau / 1e-4"),
        ({"source": "nengo"}, "no source 'nengo'"),
        ({"dt": 1e-3, "reset": "soft"}, "no reset 'soft'"),
        ({"dt": 1e-3, "reset": "other=zero"}, "'other'"),
        ({}, "--dt.*--source"),
    ],
)
def test_options_that_do_not_fit_the_graph_are_refused(options, cause, path):
    one = np.ones(1)
    nir.write(path, nir.NIRGraph.from_list(nir.Linear(np.eye(1)), nir.LIF(0.01 * one, one, 0 * one, one)))
    with pytest.raises(InputError, match=cause):
        spikerig.load(path, **options)


# Running what spikerig writes.

IMPORTERS = {
    "SpikingJelly": lambda graph, dt: nir_exchange.import_from_nir(graph, dt),
    "snnTorch": lambda graph, dt: import_from_nir(graph),
    "Norse": lambda graph, dt: norse.from_nir(graph, dt=dt),
}


def run_in(library, net, x, path, dt=1e-4):
    """Export `net`, and return what a library's import of the file emits. spikerig must have named no obstacle."""
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", Notice)
        spikerig.export(net, path, dt)
    assert not [each for each in notices if library in str(each.message) or "another network" in str(each.message)]
    (port,) = net.inputs.values()
    encoded = port.encode(x, net.integer).astype(np.float32)
    return step_through(with_state(IMPORTERS[library](nir.read(path), dt)), encoded)


@pytest.mark.parametrize(
    ("join", "kind", "is_integer"),
    [("add", "if", True), ("add", "lif", False), ("iand", "if", True), ("and", "if", False)],
)
def test_spikingjelly_runs_our_sew_net(join, kind, is_integer, path):
    model = sew(join, kind)
    net = model.integer_network() if is_integer else model.float_network()
    x = np.repeat(images((2, 7, 10))[:, None], net.steps, axis=1)
    expected = spikerig.run(net, x, "reference").output
    assert expected.std(axis=0).min() > 0
    np.testing.assert_allclose(run_in("SpikingJelly", net, x, path), expected, rtol=1e-5, atol=1e-5)


def recurrent(**neurons):
    net = chain(**neurons)
    feedback = Dense("hidden", "hidden", np.random.default_rng(1).normal(0, 0.4, (8, 8)), delay=1)
    return replace(net, projections=[*net.projections, feedback])


def convolutional():
    rng = np.random.default_rng(0)
    populations = {
        "in": Input((2, 6, 6)),
        "conv": LIF((3, 4, 4), voltage_decay=0.8, voltage_bias=0.1),
        "pool": Graded((3, 2, 2)),
        "out": LIF(4, voltage_decay=0.8),
    }
    projections = [
        Conv("in", "conv", rng.normal(0, 0.4, (3, 2, 3, 3))),
        Conv("conv", "pool", np.full((3, 1, 2, 2), 0.25), stride=2, groups=3),
        Dense("pool", "out", rng.normal(0.2, 0.4, (4, 12))),
    ]
    return Network(populations, projections, "out")


LIF_NETS = {
    "leaky": chain(voltage_decay=0.9, voltage_bias=0.05),
    "current": chain(voltage_decay=0.8, current_decay=0.5, current_bias=0.05),
    "memoryless": chain(voltage_decay=0, threshold=0.5),
    "recurrent": recurrent(voltage_decay=0.9, voltage_bias=0.05),
    "recurrent current": recurrent(voltage_decay=0.8, current_decay=0.5),
    "convolutional": convolutional(),
}


@pytest.mark.parametrize("library", IMPORTERS)
@pytest.mark.parametrize("name", LIF_NETS)
def test_the_libraries_run_our_lif_nets(library, name, path):
    net = LIF_NETS[name]
    x = spikes(net)
    assert_same(net, run_in(library, net, x, path), x)


@pytest.mark.parametrize("library", ["snnTorch", "Norse"])
def test_a_decay_for_each_neuron_runs_too(library, path):
    net = chain(n_out=8, voltage_decay=np.linspace(0.5, 0.95, 8))
    assert_same(net, run_in(library, net, X, path))


def test_sinabs_runs_our_if_net_while_voltages_stay_within_its_floor_and_one_spike(path):
    weight = np.random.default_rng(0).uniform(0, 1 / N_IN, (N_HIDDEN, N_IN))
    net = Network({"in": Input(N_IN), "out": LIF(N_HIDDEN, reset="subtract")}, [Dense("in", "out", weight)], "out")
    spikerig.export(net, path, dt=1)
    module = sinabs.from_nir(nir.read(path), batch_size=1)
    assert_same(net, module(torch.tensor(X[0]))[0].detach().numpy()[None], X[:1])


def test_a_library_for_which_no_obstacle_is_named_runs_the_graph(path):
    n_runs = dict.fromkeys(IMPORTERS, 0)
    for seed in range(400):
        net = random_network(seed, stock_lava=True)
        if any(projection.delay > 1 for projection in net.projections):
            continue
        try:
            with warnings.catch_warnings(record=True) as notices:
                warnings.simplefilter("always", Notice)
                spikerig.export(net, path, 1e-4)
        except spikerig.UnsupportedError:
            continue
        if any("another network" in str(each.message) for each in notices):
            continue
        (x,) = random_inputs(net, 2, seed).values()
        expected = spikerig.run(net, x, "reference").output
        for library in IMPORTERS.keys() - nir_importers.obstacles(nir.read(path), 1e-4).keys():
            n_runs[library] += 1
            np.testing.assert_allclose(run_in(library, net, x, path), expected, atol=1e-4, err_msg=f"{library} {seed}")
    assert min(n_runs.values()) >= 3, n_runs
