"""No chip is here. A strict stand-in for Intel's extension lets the chip's path run on Lava's Python models."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import networks
import numpy as np
import pytest
from lava_networks import assert_as_the_reference, recurrent_with_a_readout, side_by_side

import spikerig
from spikerig import LIF, Conv, Dense, Graded, Input, Network, OneToOne, TargetError, UnsupportedError
from spikerig.targets.lava import Lava
from spikerig.targets.lava.loihi import Loihi

TESTS = Path(__file__).parent.parent
CHIP_MODELS = {
    "lif": "PyLifModelBitAcc, PyLifResetModelBitAcc",
    "atrlif": "PyATRLIFModelFixed",
    "graded": "PyGradedVecModelFixed, PyGradedReluVecModelFixed",
    "conv": "PyConvModelFixed",
    "dense": "PyDenseModelBitAcc, PyDelayDenseModelBitAcc, PyLearningDenseModelBitApproximate",
    "sparse": "PySparseModelBitAcc, PyDelaySparseModelBitAcc",
}


def install_extension(folder, chip_models):
    """Lay the stand-in out in Lava's namespace, and return a target whose interpreter sees it."""
    files = {
        "utils/loihi2_profiler.py": "",
        "proc/embedded_io/spike.py": (TESTS / "loihi_extension.py").read_text(),
        "magma/core/model/c/model.py": "class CLoihiProcessModel: pass",
        "magma/core/model/nc/model.py": "class AbstractNcProcessModel: pass",
    }
    for package, models in chip_models.items():
        files[f"proc/{package}/ncmodels.py"] = (
            "from lava.proc.embedded_io.spike import add_chip_models\n"
            f"from lava.proc.{package}.models import {models}\n"
            f"add_chip_models(globals(), {models})\n"
        )
    for name, text in files.items():
        (folder / "lava" / name).parent.mkdir(parents=True)
        (folder / "lava" / name).write_text(text)
    (folder / "python").write_text(f'#!/bin/sh\nshift\nPYTHONPATH="{folder}" exec "{Lava().python()}" "$@"\n')
    (folder / "python").chmod(0o755)
    return Loihi(folder / "python")


@pytest.fixture(scope="module")
def loihi(tmp_path_factory):
    return install_extension(tmp_path_factory.mktemp("extension"), CHIP_MODELS)


def exported_plan(net, folder):
    spikerig.export(net, folder)
    return json.loads((folder / "plan.json").read_text())


def signed_readout():
    """An image of signed values, through a convolution and a shortcut, into graded units with a bias."""
    shape = (1, 2, 3)
    populations = {"in": Input(shape, kind="values", low=-50, high=50), "out": Graded(shape, bias=-7)}
    projections = [Conv("in", "out", [[[[2, -4, 6]]]], padding=(0, 1)), OneToOne("in", "out", 1)]
    return Network(populations, projections, "out", integer=True, steps=3)


def signed_images():
    return np.random.default_rng(0).integers(-50, 51, (2, 3, 1, 2, 3))


def test_without_the_extension_it_says_what_is_missing(cli, tmp_path):
    spikerig.quantize(networks.chain()).save(tmp_path / "n.snn")
    np.save(tmp_path / "x.npy", networks.spikes(networks.chain()))
    for options in [], ["--lava-python", Lava().python()]:
        answer = cli("deploy", tmp_path / "n.snn", "--input", tmp_path / "x.npy", "--target", "loihi", *options)
        assert (answer.code, "lava-loihi" in answer.stderr) == (3, True)


def test_a_sew_net_runs_through_the_adapters(loihi):
    net = spikerig.quantize(networks.sew(shape=(2, 5, 4)).float_network(), bits=5, input_bits=6)
    assert spikerig.conform(net, networks.images((2, 5, 4), 2), loihi).conforms


def test_a_closed_loop_with_a_constant_current(loihi):
    net = spikerig.quantize(networks.chain(current_decay=0.5, current_bias=0.1))
    (x,) = networks.spikes(net, 1)
    with spikerig.connect(net, loihi) as chip, spikerig.connect(net) as engine:
        answers = np.array([(chip.step(frame), engine.step(frame)) for frame in x])
    assert answers.any()
    assert np.array_equal(answers[:, 0], answers[:, 1])


def test_groups_delays_and_a_readout_run_through_the_adapters(loihi):
    net = recurrent_with_a_readout()
    assert_as_the_reference(net, networks.spikes(net, 2, 12), loihi)


def test_groups_that_reset_by_subtraction_run_through_the_adapters(loihi):
    out = LIF(4, threshold=19_200, reset="subtract", reset_delay=True, voltage_decay=[1, 0.75, 0.75, 1])
    net = side_by_side({"out": out})
    assert_as_the_reference(net, networks.spikes(net, 2, 8), loihi)


def test_what_the_chip_cannot_hold_is_refused(loihi):
    wide = Network(
        {"in": Input(200), "out": LIF(1, threshold=64)}, [Dense("in", "out", np.full((1, 200), 127), exponent=7)], "out"
    )
    with pytest.raises(UnsupportedError, match="quantise"):
        spikerig.run(wide, np.ones((1, 2, 200)), loihi)
    wide = Network(wide.populations, wide.projections, "out", integer=True)
    with pytest.raises(UnsupportedError, match=r"on this input.*overflows"):
        spikerig.run(wide, np.ones((1, 2, 200)), loihi)
    with pytest.raises(UnsupportedError, match=r"on some inputs.*overflows"):
        spikerig.connect(wide, loihi)
    huge = Network({"in": Input(1), "out": LIF(2**21, threshold=64)}, [], "out", integer=True)
    with pytest.raises(UnsupportedError, match="chips"):
        spikerig.run(huge, np.ones((1, 1, 1)), loihi)


def test_negative_graded_outputs_keep_their_sign(loihi):
    output = spikerig.run(signed_readout(), signed_images(), loihi).output
    assert output.min() < 0 < output.max()
    np.testing.assert_array_equal(output, spikerig.run(signed_readout(), signed_images()).output)


def test_a_part_that_would_run_on_the_hosts_cpu_is_refused(tmp_path):
    without_graded = {package: models for package, models in CHIP_MODELS.items() if package != "graded"}
    with pytest.raises(TargetError, match="'out' would run on the host as PyGradedVecModelFixed"):
        spikerig.run(signed_readout(), signed_images(), install_extension(tmp_path, without_graded))


def test_an_exported_folder_runs_on_the_chip_with_its_own_adapters(loihi, tmp_path):
    spikerig.export(signed_readout(), tmp_path / "my_net")
    np.save(tmp_path / "x.npy", np.concatenate(signed_images()))
    example = re.search(r"```python\n(.*?)```", (tmp_path / "my_net" / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "program.py").write_text(example.replace("SpikingNetwork()", "SpikingNetwork(on_chip=True)"))
    subprocess.run([loihi.python(), "-E", "program.py"], cwd=tmp_path, check=True, timeout=300)
    expected = spikerig.run(signed_readout(), signed_images()).output
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy"), np.concatenate(expected))


@pytest.mark.parametrize(("steps", "interval"), [(3, 4), (5, 8), (100, 128)])
def test_the_reset_interval_is_the_next_power_of_two(steps, interval, tmp_path):
    plan = exported_plan(replace(spikerig.quantize(networks.chain()), steps=steps), tmp_path / "net")
    assert {p["args"]["reset_interval"] for p in plan["processes"] if p["kind"] == "LIFReset"} == {interval}


def test_the_longest_delay_is_62(loihi, tmp_path):
    def relay(delay):
        projection = OneToOne("in", "out", delay=delay, exponent=7)
        return Network({"in": Input(1), "out": LIF(1, threshold=64)}, [projection], "out", integer=True)

    with pytest.raises(UnsupportedError, match="needs a delay of 63, and Loihi's longest is 62"):
        spikerig.export(relay(64), tmp_path / "net")
    x = np.zeros((1, 65, 1))
    x[0, 0] = 1
    assert np.flatnonzero(spikerig.run(relay(63), x, loihi).output).tolist() == [63]  # the synapse takes one step


def test_a_bias_comes_through_synapses_that_need_no_delay_at_any_depth(tmp_path):
    names = ["in", *(f"layer{i}" for i in range(66))]
    populations = {"in": Input(1)} | {name: Graded(1) for name in names[1:]} | {"out": Graded(1, bias=5)}
    projections = [OneToOne(source, target) for source, target in zip(names, [*names[1:], "out"], strict=True)]
    plan = exported_plan(Network(populations, projections, "out", integer=True), tmp_path / "net")
    kinds = {p["name"]: p["kind"] for p in plan["processes"]}
    assert [kinds[target] for source, target in plan["wires"] if kinds.get(source) == "RingBuffer"] == ["Sparse"]
    assert not any("delays" in p["args"] for p in plan["processes"])


def test_a_bias_is_there_from_the_first_step_of_each_sample(loihi):
    populations = {"in": Input(2), "first": Graded(2, bias=[3, -4]), "out": Graded(2, bias=[-1, 9])}
    projections = [OneToOne("in", "first", delay=1), OneToOne("first", "out")]
    net = Network(populations, projections, "out", integer=True)
    x = networks.spikes(net, 2, 4)
    np.testing.assert_array_equal(spikerig.run(net, x, loihi).output, spikerig.run(net, x).output)


def test_a_network_that_learns_runs_through_the_adapters(loihi):
    each = np.arange(3)
    learner = spikerig.STDP("in", "out", np.full(3, 0.8), pre=each, post=each, delay=1, limit=1)
    net = spikerig.quantize(Network({"in": Input(3), "out": LIF(3)}, [learner], "out"))
    assert spikerig.conform(net, networks.spikes(net, 1), loihi).conforms


def test_a_bias_counts_towards_the_accumulator(loihi):
    net = Network({"in": Input(1), "out": Graded(1, bias=32_767)}, [OneToOne("in", "out")], "out", integer=True)
    with pytest.raises(UnsupportedError, match=r"on this input.*overflows"):
        spikerig.run(net, np.ones((1, 1, 1)), loihi)
    with pytest.raises(UnsupportedError, match=r"on some inputs.*overflows"):
        spikerig.connect(net, loihi)


@pytest.mark.parametrize(("high", "kind", "bits"), [(32_767, "Conv", 16), (32_768, "Dense", 24)])
def test_an_image_enters_a_conv_in_16_bits_or_else_takes_other_synapses(high, kind, bits, tmp_path):
    populations = {"in": Input((1, 2, 2), kind="values", high=high), "out": Graded((1, 2, 2))}
    net = Network(populations, [Conv("in", "out", [[[[1]]]])], "out", integer=True)
    _, synapses = exported_plan(net, tmp_path / "net")["processes"]
    assert (synapses["kind"], synapses["args"]["num_message_bits"]) == (kind, bits)


def test_the_engine_and_lava_give_every_spike_of_a_published_loihi_run():
    """The spikes are those that SLAYER's tests (bamsumit/slayerPytorch) record as Loihi's."""
    path = TESTS.parent.parent / "shared" / "data" / "published" / "loihi1_run.npz"
    if not path.is_file():
        pytest.skip("The published run is not in ../shared/data/published")
    published = dict(np.load(path))
    neuron = {"threshold": 80 * 64, "voltage_decay": 1 - 128 / 4096, "current_decay": 1 - 1024 / 4096}
    populations = {"in": Input(250), "hidden": LIF(25, **neuron), "output": LIF(1, **neuron)}
    projections = [
        Dense("in", "hidden", published["w_hidden"], exponent=6),
        Dense("hidden", "output", published["w_output"], exponent=6, delay=1),
    ]
    net = Network(populations, projections, "output", integer=True)
    assert published["hidden"].sum() + published["output"].sum() == 641
    for target in ("engine", "lava"):
        recording = spikerig.run(net, published["input"][None], target, record="all")
        for name in ("hidden", "output"):
            np.testing.assert_array_equal(recording[name][0], published[name])


def test_the_docs_say_that_lava_is_archived():
    assert "archived" in (TESTS.parent / "docs" / "lava.md").read_text(encoding="utf-8")
