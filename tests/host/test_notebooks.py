"""What a notebook shows: the printed tables, the plots, `spikerig.inspect`, and the version."""

import io
import json
import subprocess
import sys
import tomllib
import tracemalloc
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from networks import chain, spikes
from typer.testing import CliRunner

import spikerig
from spikerig import LIF, Dense, Graded, Input, InputError, Network, OneToOne, Recording, plot
from spikerig.host.cli import app
from spikerig.sim import conformance

NET = chain(n_hidden=200, voltage_decay=0.9, threshold=1.5)
X = spikes(NET, n_samples=4, n_steps=300)
HOSTILE = "<script>$\\nonsense{$\x1b[2J"


@pytest.fixture(scope="module")
def recording():
    return spikerig.run(NET, X, record="all", voltages=True)


def flipped(recording, population, at, name="board"):
    """Return the recording of a board that has one spike wrong."""
    activity = {key: array.copy() for key, array in recording.items()}
    activity[population][at] ^= 1
    return Recording(activity, "out", recording.voltages, backend=name)


def deep(n_layers):
    names = ["in", *(f"layer{number}" for number in range(n_layers))]
    populations = {"in": Input(2)} | {name: LIF(2, threshold=0.5) for name in names[1:]}
    return Network(populations, [OneToOne(source, target) for source, target in pairwise(names)], names[-1])


def points(axes, label):
    (line,) = [line for line in axes.lines if line.get_label() == label]
    return line.get_xydata().tolist()


def rows(text):
    return [line.split() for line in text.splitlines()]


def test_the_version_is_the_projects():
    version = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert spikerig.__version__ == version
    assert CliRunner().invoke(app, ["--version"]).stdout == f"spikerig {version}\n"


def test_printing_loads_no_library_for_plots():
    script = """
import sys, spikerig
assert spikerig.__version__ and "numpy" not in sys.modules
net = spikerig.Network({"in": spikerig.Input(1), "out": spikerig.LIF(1)}, [spikerig.OneToOne("in", "out")], "out")
print(net, spikerig.inspect(net))
assert "matplotlib" not in sys.modules
spikerig.plot.graph(net)
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_network_prints_its_layers_and_keeps_a_repr_of_one_line():
    assert ["hidden", "LIF", "200", "200", "1,200", "in"] in rows(str(NET))
    assert "Its weights fit in 4 bits." in str(spikerig.quantize(NET, bits=4))
    assert repr(NET) == "<float Network: 204 neurons in 2 populations>"


def test_a_deep_network_prints_short():
    text = str(deep(500))
    assert len(text.splitlines()) < 30
    assert "(481 more)" in text
    assert "layer499" in text


def test_a_recording_prints_its_spikes(recording):
    hidden = recording["hidden"]
    assert str(recording).startswith("A recording of 4 samples of 300 steps, made on engine.")
    assert ["hidden", "200", f"{hidden.sum():,}", "spikes", f"{hidden.mean():.3g}", "yes"] in rows(repr(recording))


def test_a_recording_of_any_arrays_prints():
    arrays = {
        "scalar": np.array(3.5),
        "empty": np.zeros((0, 2, 2)),
        "words": np.array(["a"]),
        "nan": np.full(2, np.nan),
    }
    assert "values from 3.5 to 3.5" in str(Recording(arrays))
    assert str(Recording({})).startswith("A recording.")


def test_a_report_prints_its_sentences_and_then_a_table(recording):
    report = spikerig.conform(NET, X, "reference")
    n_spikes = f"{sum(array.sum() for array in recording.values()):,}"
    assert str(report).startswith(f"Conforms.\nreference: spike-exact over {n_spikes} spikes.\n")
    assert rows(str(report))[-1] == ["reference", "spike-exact", "204", n_spikes, "0"]


def test_names_stay_text_in_tables_and_plots(recording):
    board = flipped(recording, "hidden", (0, 5, 3), name=HOSTILE)
    report = spikerig.conform(NET, X, board)
    odd = Recording({HOSTILE: recording["out"]}, voltages={HOSTILE: recording.voltages["out"]})
    for shown in (board, report, odd):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<script>" not in shown._repr_html_()
        assert "\x1b" not in str(shown)
    for figure in (plot.mismatch(report), plot.raster(report), plot.raster(odd), plot.voltages(odd, HOSTILE)):
        assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("chip", [None, "loihi1", "microbit"])
def test_inspect_gives_what_the_command_prints(cli, tmp_path, chip):
    net = spikerig.quantize(NET)
    net.save(tmp_path / "net.snn")
    np.save(tmp_path / "x.npy", X)
    options = ["--chip", chip] if chip else []
    printed = cli("inspect", tmp_path / "net.snn", "--input", tmp_path / "x.npy", "--paths", *options).data
    del printed["axes"]
    found = spikerig.inspect(net, X, chip=chip, paths=True)
    assert json.loads(json.dumps(found.as_dict())) == printed
    assert (found.fits, net.digest) == (printed["fits"], printed["network_hash"])
    assert "Effective accumulates" in str(found)
    assert "<table>" in found._repr_html_()
    assert spikerig.inspect(tmp_path / "net.snn").cost is None


def test_a_raster_has_a_tick_for_each_spike(recording):
    hidden, output = plot.raster(recording, sample=2, steps=(100, 150)).axes
    expected = np.argwhere(recording["hidden"][2, 100:150])
    expected[:, 0] += 100
    assert hidden.lines[0].get_xydata().tolist() == expected.tolist()
    assert (hidden.get_ylabel(), output.get_xlabel()) == ("Neuron", "Step of sample 2")


def test_spikes_whose_ticks_would_merge_are_drawn_as_a_density():
    wide = np.random.default_rng(0).random((1, 4, 8192)) < 0.2
    (axes,) = plot.raster(Recording({"output": wide})).axes
    assert axes.images[0].get_array().sum(axis=0).tolist() == wide[0].sum(axis=1).tolist()


def test_a_long_packed_recording_is_plotted_without_its_array():
    clocks = LIF(5000, voltage_bias=np.linspace(0.001, 0.01, 5000))
    net = Network({"in": Input(1), "out": clocks}, [Dense("in", "out", np.zeros((5000, 1)))], "out")
    long = spikerig.run(net, np.zeros((2, 10_000, 1), np.uint8))
    plot.raster(long, steps=(0, 10))  # the first plot loads fonts
    tracemalloc.start()
    (axes,) = plot.raster(long, sample=1).axes
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 30e6  # one sample's array has 50 MB
    assert axes.images[0].get_array().sum() == long.counts()[1].sum()
    (close_up,) = plot.raster(long, sample=1, steps=(0, 500)).axes
    assert close_up.lines[0].get_xydata().tolist() == np.argwhere(long.output[1, :500]).tolist()


def test_a_voltage_plot_shows_the_threshold_and_the_spikes(recording):
    neuron = int(recording.counts("hidden")[1].argmax())
    (axes,) = plot.voltages(recording, "hidden", neuron, sample=1).axes
    assert [y for _, y in points(axes, f"neuron {neuron}")] == recording.voltages["hidden"][1, :, neuron].tolist()
    assert [y for _, y in points(axes, "threshold")] == [1.5, 1.5]
    assert axes.lines[-1].get_xdata().tolist() == np.flatnonzero(recording["hidden"][1, :, neuron]).tolist()


def test_a_long_voltage_keeps_its_extremes():
    voltage = np.zeros((1, 500_000, 1))
    voltage[0, 123_457] = 9
    voltage[0, 400_001] = -7
    long = Recording({"output": np.zeros(voltage.shape, np.uint8)}, voltages={"output": voltage})
    (axes,) = plot.voltages(long, threshold=10).axes
    drawn = axes.lines[0].get_ydata()
    assert (len(drawn), drawn.min(), drawn.max()) == (4000, -7, 9)


@pytest.mark.parametrize("piece_bytes", [1, 2**30])
def test_a_late_mismatch_is_marked_where_it_is(recording, monkeypatch, piece_bytes):
    monkeypatch.setattr(conformance, "PIECE", piece_bytes)
    report = spikerig.conform(NET, X, ["reference", flipped(recording, "hidden", (3, 280, 190))])
    side = "engine" if recording["hidden"][3, 280, 190] else "board"
    raster, voltage = plot.mismatch(report).axes
    for axes in (raster, plot.raster(report).axes[0]):
        assert points(axes, f"only {side}") == points(axes, "first mismatch") == [[280, 190]]
    assert (raster.get_xlabel(), raster.get_ylabel()) == ("Step of sample 3", "Neuron")
    assert [y for _, y in points(voltage, "threshold")] == [1.5, 1.5]
    assert [y for _, y in points(voltage, "engine")] == recording.voltages["hidden"][3, 275:286, 190].tolist()


def test_the_population_that_differs_is_among_those_shown_of_a_deep_network():
    net = deep(40)
    x = np.ones((30, 4, 2))
    activity = dict(spikerig.run(net, x, record="all"))
    activity["layer13"] = activity["layer13"].copy()
    activity["layer13"][29, 2, 1] = 0
    figure = plot.raster(spikerig.conform(net, x, Recording(activity)))
    (axes,) = [axes for axes in figure.axes if axes.get_title("left").startswith("layer13:")]
    assert len(figure.axes) == 6
    assert points(axes, "only engine") == [[19 * 4 + 2, 1]]  # the last of 20 samples that stand side by side
    assert figure.axes[-1].get_xticklabels()[-1].get_text() == "29"


def test_a_mismatch_without_a_voltage_shows_both_values():
    net = Network({"in": Input(1), "out": Graded(1)}, [OneToOne("in", "out", 2)], "out")
    report = spikerig.conform(net, np.ones((1, 3, 1)), Recording({"out": np.array([[[2.0], [5], [2]]])}))
    (axes,) = plot.mismatch(report).axes
    assert (points(axes, "engine"), points(axes, "recording")) == ([[1, 2]], [[1, 5]])


def test_a_graph_has_an_arrow_for_each_connection_and_folds_a_deep_network():
    looped = replace(NET, projections=[*NET.projections, OneToOne("out", "out", delay=2)])
    for net, n_rows, n_arrows in (looped, 3, 3), (deep(59), 60, 59), (deep(2000), 60, 59):
        (axes,) = plot.graph(net).axes
        names = [text.get_text() for text in axes.texts[::2]]
        assert (len(names), names[0], names[-1]) == (n_rows, "in", net.output)
        assert len(axes.findobj(FancyArrowPatch)) == n_arrows
    assert "(1,942 more)" in names


def test_each_plot_draws_on_the_users_own_axes(recording):
    figure = Figure()
    panels = figure.subplots(4)
    report = spikerig.conform(NET, X, flipped(recording, "out", (0, 9, 1)))
    plots = [(plot.raster, recording), (plot.voltages, recording), (plot.mismatch, report), (plot.graph, NET)]
    for (function, subject), axes in zip(plots, panels, strict=True):
        assert function(subject, ax=axes) is figure
        assert axes.lines
    figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda recording: plot.raster(recording, "nowhere"), "was not recorded"),
        (lambda recording: plot.raster(recording, sample=4), "The sample"),
        (lambda recording: plot.raster(recording, steps=(50, 50)), "after the last"),
        (lambda recording: plot.raster(recording, steps=50), "steps="),
        (lambda recording: plot.raster(recording.output), "plots a Recording"),
        (lambda recording: plot.raster(Recording(recording.voltages), "out"), "values, not spikes"),
        (lambda recording: plot.voltages(recording, neurons=[4]), "A neuron of 'out'"),
        (lambda recording: plot.voltages(spikerig.run(NET, X)), "voltages=True"),
        (lambda recording: plot.mismatch(spikerig.conform(NET, X, recording)), "no mismatch"),
        (lambda recording: plot.graph(recording), "plots a Network"),
        (lambda recording: spikerig.inspect(recording), "takes a Network"),
        (lambda recording: spikerig.inspect(NET, chip="loihi3"), "loihi2"),
    ],
)
def test_a_mistake_is_explained(recording, call, message):
    with pytest.raises(InputError, match=message):
        call(recording)
