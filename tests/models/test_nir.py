from pathlib import Path

import h5py
import nir
import numpy as np
import pytest
import torch
from networks import chain, random_network, sew, spikes

import spikerig
from spikerig import LIF, Delayed, Dense, Input, InputError, Integrator, Network, Notice, OneToOne, UnsupportedError
from spikerig.sim.signals import random_inputs
from spikerig.support import hdf5

pytestmark = pytest.mark.filterwarnings("ignore::spikerig.Notice")


def trace(nir_files, name):
    return np.loadtxt(nir_files / "lif" / f"{name}.csv", delimiter=",").T


@pytest.mark.parametrize("target", ["engine", "brian2", "nest", "lava"])
@pytest.mark.parametrize(("name", "steps"), [("norse", [460, 510, 710, 760]), ("rockpool", [460, 520, 720, 780])])
def test_the_reference_neurons_fire_on_time(nir_files, needs, name, steps, target):
    net = spikerig.load(nir_files / "lif" / f"lif_{name}.nir", dt=1e-4)
    x = trace(nir_files, "lif_norse")[0].reshape(1, -1, 1)
    assert np.flatnonzero(spikerig.run(net, x, needs(target)).output).tolist() == steps


def test_the_integer_neuron_follows_a_real_chip_as_far_as_lava_does(nir_files):
    x, on_cpu, fired = trace(nir_files, "lif_lava_cpu_fixed")
    on_chip = trace(nir_files, "lif_lava_loihi_fixed")[1]
    populations = {"in": Input(1), "out": LIF(1, threshold=25 * 64, voltage_decay=1 - 163 / 4096)}
    net = Network(populations, [OneToOne("in", "out", 5, exponent=7, delay=1)], "out", integer=True)
    recording = spikerig.run(net, x.reshape(1, -1, 1), voltages=True)
    np.testing.assert_array_equal(recording.voltages["out"].ravel(), on_cpu)
    np.testing.assert_array_equal(recording.output.ravel(), fired)
    assert np.flatnonzero(recording.voltages["out"].ravel() != on_chip).tolist() == [461, 511, 711, 761]


def test_braille_is_snntorchs_in_float_and_right_on_lava(nir_files):
    folder = nir_files / "braille"
    net, x = (
        spikerig.load(folder / "braille_noDelay_bias_zero.nir", dt=1e-4),
        np.load(folder / "test_sample0_input.npy")[None],
    )
    recording = spikerig.run(net, x, record="all")
    np.testing.assert_array_equal(recording["lif1.lif"][0], np.load(folder / "snntorch_activity_noDelay_bias_zero.npy"))
    assert recording.output.sum(axis=(0, 1)).tolist() == [10, 160, 112, 113, 103, 68, 121]
    report = spikerig.conform(spikerig.quantize(net), x, ["lava"], labels=[1], original=net)
    assert report.results[0].verdict == "spike-exact"
    assert [(score.stage, score.accuracy) for score in report.scores] == [
        ("float", 1),
        ("quantised", 1),
        ("lava", 1),
    ]


def test_the_sinabs_cnn_conforms_on_lava(nir_files, tmp_path):
    net = spikerig.load(nir_files / "cnn" / "cnn_sinabs.nir", dt=1)
    assert sum(p.size for p in net.neurons.values()) == 8970
    report = spikerig.conform(spikerig.quantize(net, "loihi1"), spikes(net, 2, 12, rate=0.2), ["lava", "onnx"])
    assert report.conforms, report
    assert not report.notes
    spikerig.export(net, tmp_path / "again.nir", dt=1)
    assert spikerig.load(tmp_path / "again.nir", dt=1) == net


def test_the_broken_subgraph_names_its_missing_node(nir_files):
    with pytest.raises(InputError, match=r"Node 'lif1\.lif'.*does not exist"):
        spikerig.load(nir_files / "braille" / "braille_noDelay_bias_zero_subgraph.nir", dt=1e-4)


def graph(edges, size=1, **nodes):
    nodes = {"in": nir.Input(np.array([size])), "out": nir.Output(np.array([size]))} | nodes
    return nir.NIRGraph(nodes, [tuple(edge.split(">")) for edge in edges.split()], type_check=False)


def relay(size=1):
    return nir.LIF(np.ones(size), np.ones(size), np.zeros(size), np.full(size, 0.5))


@pytest.fixture
def loaded(tmp_path):
    def load(node, dt=1, **options):
        nir.write(tmp_path / "graph.nir", node)
        return spikerig.load(tmp_path / "graph.nir", dt, **options)

    return load


def pulse(net):
    return spikerig.run(net, np.eye(6)[0].reshape(1, 6, 1)).output.ravel().tolist()


def test_a_nested_recurrent_edge_is_one_step_late(loaded):
    inner = graph("in>lif lif>w w>lif lif>out", lif=relay(), w=nir.Linear(np.ones((1, 1))))
    net = loaded(graph("in>rnn rnn>out", rnn=inner))
    assert list(net.neurons) == ["rnn.lif"]
    assert pulse(net) == [1] * 6


def test_a_delay_node_replaces_that_step(loaded):
    assert pulse(loaded(graph("in>lif lif>d d>lif lif>out", lif=relay(), d=nir.Delay(np.array([2.0]))))) == [1, 0] * 3


def test_a_delay_holds_a_bias_back_too(loaded):
    nodes = {"w": nir.Affine(np.zeros((1, 1)), np.ones(1)), "d": nir.Delay(np.array([2.0])), "lif": relay()}
    assert pulse(loaded(graph("in>w w>d d>lif lif>out", **nodes))) == [0, 0, 1, 1, 1, 1]


def test_integrators_follow_forward_euler(loaded):
    one = np.ones(1)
    assert pulse(loaded(graph("in>i i>out", i=nir.I(3 * one)), dt=0.5)) == [1.5] * 6
    assert pulse(loaded(graph("in>li li>out", li=nir.LI(2 * one, 2 * one, 0 * one))))[:3] == [1, 0.5, 0.25]
    cuba = nir.CubaLI(2 * one, 2 * one, 2 * one, 0 * one, 2 * one)
    assert pulse(loaded(graph("in>li li>out", li=cuba)))[:3] == [1, 1, 0.75]


def test_convolutions_and_pools_are_torchs(loaded):
    rng = np.random.default_rng(0)
    weight, bias, x = rng.normal(size=(4, 2, 3, 3)), rng.normal(size=4), rng.uniform(0, 3, (2, 2, 6, 10))
    line = rng.normal(size=(3, 4, 2))
    nodes = {
        "in": nir.Input(np.array([2, 6, 10])),
        "pool": nir.AvgPool2d(np.array([2, 2]), np.array([2, 2]), np.array([0, 0])),
        "conv": nir.Conv2d((3, 5), weight, 1, "same", 1, 1, bias),
        "flat": nir.Flatten({"input": np.array([4, 3, 5])}, 1),
        "line": nir.Conv1d(15, line, 2, 1, 1, 1, np.zeros(3)),
        "out": nir.Output(np.array([3, 8])),
    }
    net = loaded(graph("in>pool pool>conv conv>flat flat>line line>out", **nodes), input_range=(0, 3))
    pooled = torch.nn.functional.avg_pool2d(torch.tensor(x), 2)
    expected = torch.conv2d(pooled, torch.tensor(weight), torch.tensor(bias), padding=1).flatten(2)
    np.testing.assert_allclose(
        spikerig.run(net, x[None]).output[0], torch.conv1d(expected, torch.tensor(line), None, 2, 1)
    )


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (
            graph("in>a a>b b>a b>out", a=nir.Scale(np.ones(1)), b=nir.Scale(np.ones(1))),
            "Node '[ab]' is on a cycle",
        ),
        (graph("in>w w>out", w=nir.Linear(np.ones((1, 3)))), r"Node 'w'.*\(1, 3\)"),
        (graph("in>w w>out", w=nir.Linear(np.full((1, 1), np.nan))), "Node 'w'.*NaN"),
        (graph("in>lif lif>out", lif=relay(), stray=relay()), "Node 'stray' cannot be reached"),
        (graph("in>d d>lif lif>out", lif=relay(), d=nir.Delay(np.array([1.5]))), "Node 'd'.*whole numbers"),
        (graph("in>lif lif>out", lif=nir.LIF(*np.full((4, 1), 0.1))), "Node 'lif'.*tau is 0.1 s"),
        (graph("in>lif lif>out", size=10**12, lif=relay()), "Node 'in'"),
    ],
)
def test_a_bad_graph_is_refused_by_node(loaded, node, cause):
    with pytest.raises(InputError, match=cause):
        loaded(node)


def test_a_file_that_hangs_the_hdf5_library_is_refused(tmp_path, monkeypatch):
    nir.write(path := tmp_path / "graph.nir", graph("in>lif lif>out", lif=relay()))
    data = bytearray(path.read_bytes())
    at = data.index(b"GCOL") + 16
    data[at : at + 16] = bytes(16)
    path.write_bytes(data)
    monkeypatch.setattr(hdf5, "_START_SECONDS", 2)
    with pytest.raises(InputError, match="damaged"):
        spikerig.load(path, dt=1)


def test_a_bad_file_is_refused_before_it_is_read(tmp_path):
    path = tmp_path / "graph.nir"
    nir.write(path, graph("in>lif lif>out", lif=relay()))
    with pytest.raises(InputError, match="--dt"):
        spikerig.load(path)
    with h5py.File(path, "r+") as file:
        file["node/nodes/lif/type"][()] = "Izhikevich"
    with pytest.raises(UnsupportedError, match=r"Node 'lif'.*Izhikevich"):
        spikerig.load(path, dt=1)
    with h5py.File(path, "r+") as file:
        file["node/nodes/lif"].create_dataset("huge", (10**6, 10**6), "f8", chunks=(10, 10))
    with pytest.raises(InputError, match=r"lif/huge.*limit"):
        spikerig.load(path, dt=1)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="truncated"):
        spikerig.load(path, dt=1)


def test_what_is_written_reads_back_with_the_same_spikes(tmp_path):
    n_written = 0
    for seed in range(120):
        net = random_network(seed, stock_lava=True)
        try:
            spikerig.export(net, tmp_path / "net.nir", dt=1e-3)
        except UnsupportedError:
            continue
        assert spikerig.load(tmp_path / "net.nir") == net
        touch_graph(tmp_path / "net.nir")  # which also runs NIR's own type check
        n_written, x = n_written + 1, random_inputs(net, 2, seed)
        again = spikerig.run(spikerig.load(tmp_path / "net.nir", dt=1e-3), x).output
        np.testing.assert_allclose(again, spikerig.run(net, x).output, atol=1e-9, err_msg=f"seed {seed}")
    assert n_written >= 15


@pytest.mark.parametrize("join", ["add", "iand"])
def test_an_integer_sew_net_goes_through_nir(join, tmp_path):
    net = sew(join).integer_network()
    spikerig.export(net, tmp_path / "net.nir", dt=1e-3)
    again = spikerig.load(tmp_path / "net.nir", dt=1e-3)
    assert again == net


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (chain(refractory=2), "'hidden' has a refractory period"),
        (chain(voltage_decay=0.5, current_decay=1), "'hidden' has a current that never decays"),
        (spikerig.quantize(chain(voltage_decay=0.5)), "'hidden' rounds as it leaks"),
    ],
)
def test_export_refuses_what_nir_cannot_say(net, cause, tmp_path):
    with pytest.raises(UnsupportedError, match=cause):
        spikerig.export(net, tmp_path / "net.nir", dt=1)
    assert not list(tmp_path.iterdir())


def test_without_a_source_the_reader_says_what_it_assumed(loaded):
    with pytest.warns(Notice, match=r"NIR's own equations, assuming a step of 0.5 s; a reset to zero") as notices:
        loaded(graph("in>lif lif>out", lif=relay()), dt=0.5)
    assert notices[0].filename == __file__


def test_neurons_start_at_rest(loaded):
    one = np.ones(1)
    lif = nir.LIF(tau=20 * one, r=one, v_leak=-65 * one, v_threshold=-50 * one, v_reset=-65 * one)
    assert pulse(loaded(graph("in>lif lif>out", lif=lif))) == [0] * 6
    assert pulse(loaded(graph("in>li li>out", li=nir.LI(2 * one, 0 * one, 3 * one)))) == [3] * 6


def test_an_infinite_time_constant_is_no_leak(loaded):
    infinite = np.full(1, np.inf)
    assert pulse(loaded(graph("in>li li>out", li=nir.LI(infinite, infinite, np.zeros(1))))) == [1] * 6
    with pytest.raises(InputError, match=r"Node 'li'.*infinite"):
        loaded(graph("in>li li>out", li=nir.LI(infinite, np.ones(1), np.zeros(1))))


@pytest.mark.parametrize(("reset", "n_spikes"), [(None, 10), ("subtract", 17)])
def test_the_reset_can_be_given(reset, n_spikes, loaded):
    nodes = {"w": nir.Linear(np.array([[0.875]])), "lif": nir.IF(np.ones(1), np.ones(1))}
    net = loaded(graph("in>w w>lif lif>out", **nodes), reset=reset)
    assert spikerig.run(net, np.ones((1, 20, 1))).output.sum() == n_spikes


@pytest.mark.parametrize("batch", [1, 5])
def test_batch_axes_are_dropped(batch, loaded):
    def ends(shape_in, shape_out):
        return {"in": nir.Input(np.array([batch, *shape_in])), "out": nir.Output(np.array([batch, *shape_out]))}

    conv = nir.Conv2d((6, 6), np.ones((3, 2, 3, 3)), 1, 0, 1, 1, np.zeros(3))
    neurons = nir.IF(np.ones((1, 3, 4, 4)), np.ones((1, 3, 4, 4)))
    net = loaded(graph("in>w w>n n>out", w=conv, n=neurons, **ends((2, 6, 6), (3, 4, 4))))
    assert (net["in"].shape, net["n"].shape) == ((2, 6, 6), (3, 4, 4))
    net = loaded(graph("in>w w>n n>out", w=nir.Linear(np.ones((2, 7))), n=relay(2), **ends((7,), (2,))))
    assert (net["in"].shape, net["n"].shape) == ((7,), (2,))


@pytest.mark.parametrize("edges", ["in>d d>w w>i i>out", "in>w w>d d>i i>out"])
def test_a_delay_for_each_neuron_is_one_projection(edges, loaded):
    weight = np.arange(1.0, 10).reshape(3, 3)
    delays = np.array([2, 0, 3])
    net = loaded(graph(edges, size=3, w=nir.Linear(weight), d=nir.Delay(delays * 1.0), i=nir.I(np.ones(3))))
    assert [type(projection) for projection in net.projections] == [Delayed]
    assert type(net["i"]) is Integrator

    by_synapse = np.broadcast_to(delays if edges.startswith("in>d") else delays[:, None], (3, 3))
    expected = [(weight * (by_synapse <= step)).sum(axis=1) for step in range(5)]
    x = np.zeros((1, 5, 3))
    x[0, 0] = 1
    np.testing.assert_array_equal(spikerig.run(net, x).output[0], expected)


def with_new_parts():
    rng = np.random.default_rng(0)
    populations = {
        "in": Input(4),
        "filter": Integrator(4, voltage_decay=0.5, start_voltage=0.3),
        "hidden": LIF(5, voltage_decay=0.9, reset="subtract", reset_delay=True, start_voltage=0.5),
        "out": Integrator(3, voltage_decay=0.8, current_decay=0.4, current_bias=0.1),
    }
    projections = [
        OneToOne("in", "filter", 0.7),
        Delayed.from_dense("filter", "hidden", rng.normal(0.2, 0.4, (5, 4)), rng.integers(0, 4, (5, 4))),
        Dense("hidden", "hidden", rng.normal(0, 0.4, (5, 5)), delay=1),
        Dense("hidden", "out", rng.normal(0, 1, (3, 5))),
    ]
    return Network(populations, projections, "out", readout="max")


def touch_graph(path):
    """Change the graph as another tool might, without changing what it computes."""
    written = nir.read(path)
    written.edges = [tuple("result" if end == "output" else end for end in edge) for edge in written.edges]
    written.nodes["result"] = written.nodes.pop("output")
    nir.write(path, written)


def test_our_own_file_is_the_same_network_and_so_is_its_graph(tmp_path):
    net = with_new_parts()
    path = tmp_path / "net.nir"
    with pytest.warns(Notice) as notices:
        spikerig.export(net, path, dt=1e-3)
    said = " ".join(str(notice.message) for notice in notices)
    assert "as another network, since only its metadata says that 'hidden' resets by subtraction" in said
    assert "the readout by the maximum" in said
    nir.write(path, nir.read(path))
    assert spikerig.load(path) == net

    touch_graph(path)
    with pytest.warns(Notice, match="its graph has been changed"):
        from_graph = spikerig.load(path)
    assert from_graph != net
    assert from_graph.readout == "max"
    x = spikes(net)
    np.testing.assert_allclose(spikerig.run(from_graph, x).output, spikerig.run(net, x).output, atol=1e-9)
    with pytest.raises(InputError, match="spikerig wrote it"):
        spikerig.load(path, source="snntorch")


def test_a_weight_that_another_tool_changes_is_not_ignored(tmp_path):
    path = tmp_path / "net.nir"
    spikerig.export(chain(), path, dt=1)
    written = nir.read(path)
    written.nodes["hidden-out"].weight[:] = 0
    nir.write(path, written)
    assert not spikerig.run(spikerig.load(path), spikes(chain())).output.any()


def test_an_export_names_the_libraries_that_would_differ(tmp_path):
    with pytest.warns(Notice, match="snnTorch takes every graph to have a dt of 0.0001 s. Sinabs lacks the LIF"):
        spikerig.export(chain(voltage_decay=0.9), tmp_path / "net.nir", dt=1e-3)


@pytest.mark.parametrize("name", ["graph_float", "graph_integer"])
def test_the_graphs_of_the_first_release_read_as_they_did(name):
    folder = Path(__file__).parent / "nir_0.1.0"
    assert spikerig.load(folder / f"{name}.nir", dt=1e-3) == spikerig.load(folder / f"{name}.snn")
