import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from networks import chain, images, sew, spikes
from scipy.signal import convolve2d

import spikerig
from spikerig import LIF, Conv, Input, Network, OneToOne, Sparse, TargetError, UnsupportedError
from spikerig.sim.signals import random_inputs
from spikerig.targets import lava
from spikerig.targets.lava import environment, plan, process_group, session


@pytest.mark.parametrize("kind", ["if", "lif"])
@pytest.mark.parametrize("join", ["add", "and", "iand"])
def test_each_join_is_spike_exact_on_non_square_images(join, kind):
    net = sew(join, kind).integer_network()
    report = spikerig.conform(net, images((2, 7, 10)), ["lava"])
    assert report.results[0].verdict == "spike-exact", report
    assert report.results[0].neurons_compared == report.neurons
    assert not report.notes


def test_a_recurrent_convolution_does_not_hang():
    shape, kernel = (2, 4, 5), np.random.default_rng(0).normal(0, 0.4, (2, 2, 3, 3))
    projections = [OneToOne("in", "out", 0.7), Conv("out", "out", kernel, padding=1, delay=1)]
    net = spikerig.quantize(Network({"in": Input(shape), "out": LIF(shape)}, projections, "out"))
    assert "Conv" in [process["kind"] for process in plan.lower(net, ["out"], None).processes]
    assert spikerig.conform(net, spikes(net), ["lava", "brian2", "onnx"]).conforms


def processes_in(folder):
    """Read a written plan's processes, with each array in place of its key, but for the ties between stages."""
    with np.load(folder / "plan.npz") as arrays:

        def resolve(entry):
            if "array" in entry:
                return arrays[entry["array"]].tolist()
            return [arrays[key].tolist() for key in entry["csr"]] if "csr" in entry else entry

        written = json.loads((folder / "plan.json").read_text(), object_hook=resolve)
    return {p["name"]: p for p in written["processes"] if not p["name"].startswith("tie to")}


def test_conform_checks_the_very_processes_that_export_ships(tmp_path, monkeypatch):
    net = sew().integer_network()
    spikerig.export(net, tmp_path / "net")
    stages = []
    write = plan.Plan.write

    def write_and_keep(self, folder):
        write(self, folder)
        stages.append(processes_in(folder))

    monkeypatch.setattr(plan.Plan, "write", write_and_keep)
    monkeypatch.setattr(lava, "_STAGE_PROJECTIONS", 7)
    assert spikerig.conform(net, images((2, 7, 10)), ["lava"]).conforms
    checked = {name: process for stage in stages for name, process in stage.items()}
    assert len(stages) > 1
    assert "Conv" in [process["kind"] for process in checked.values()]
    assert checked == processes_in(tmp_path / "net")


def test_the_quick_convolution_gives_way_to_lavas_own_unless_they_agree():
    from spikerig.targets.lava.worker import convolution

    def lavas(image, weight, *_):
        """Two channels, convolved one by one."""
        planes = [convolve2d(image[..., c], weight[0, ..., c], "valid") for c in range(2)]
        return sum(planes)[..., None]

    def flipped(image, weight, *geometry):
        return lavas(image, weight[:, ::-1], *geometry)

    weight = np.arange(12, dtype=np.int32).reshape(1, 3, 2, 2)
    geometry = (3, 2), (1, 1), (0, 0), (1, 1), 1
    assert convolution.choose(lavas, (5, 4, 2), weight, geometry) is convolution.convolve
    assert convolution.choose(flipped, (5, 4, 2), weight, geometry) is flipped


def test_a_network_whose_whole_plan_needs_too_long_a_delay_still_runs_in_stages(monkeypatch):
    monkeypatch.setattr(lava, "_STAGE_PROJECTIONS", 2)
    populations = {"in": Input(3), "a": LIF(3), "b": LIF(3), "out": LIF(3)}
    branch = [OneToOne("in", "a", 2), OneToOne("a", "b", 2), OneToOne("b", "out", 0.6)]
    net = Network(populations, [*branch, OneToOne("in", "out", 0.6, delay=62)], "out")
    assert "needs a delay of 64" in plan.obstacles(net)[0]
    assert spikerig.conform(net, spikes(net, 1, 70), ["lava"]).conforms


def test_sparse_projections_that_share_a_process_keep_their_own_delays():
    projections = [Sparse("in", "out", [2.0], pre=[i], post=[2 - i], delay=1 + 2 * i) for i in range(3)]
    net = Network({"in": Input(3), "out": LIF(3)}, projections, "out")
    assert [process["kind"] for process in plan.lower(net, ["out"], None).processes] == ["LIF", "DelayDense"]
    assert spikerig.conform(net, spikes(net, 1), ["lava"]).conforms


def test_a_deep_net_runs_in_stages_within_1024_descriptors(tmp_path):
    sew(model="sew34", width=2, steps=2).integer_network().save(tmp_path / "net.snn")
    command = f'ulimit -n 1024 && "{sys.executable}" -m spikerig conform net.snn --against lava'
    assert subprocess.run(["sh", "-c", command], cwd=tmp_path, check=False).returncode == 0


def test_a_closed_loop_answers_as_the_engines_does():
    net = spikerig.quantize(chain(delay=2, voltage_decay=0.9, current_decay=0.4, voltage_bias=0.3, current_bias=0.1))
    with spikerig.connect(net, "lava") as remote, spikerig.connect(net) as local:
        assert remote.latency == local.latency
        for sample in spikes(net, 2, 15):
            answers = np.array([[link.step(x) for link in (remote, local)] for x in sample])
            assert answers.any()
            np.testing.assert_array_equal(answers[:, 0], answers[:, 1])
            remote.reset()
            local.reset()


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (spikerig.quantize(chain(refractory=2)), "'hidden' has a refractory period"),
        (chain(threshold=-1), "'hidden' has a threshold below rest"),
        (chain(delay=70), "longest is 62"),
        (sew().float_network(), "is graded.*quantise"),
    ],
)
def test_what_lava_lacks_is_refused_before_anything_runs(net, cause, monkeypatch):
    monkeypatch.delattr(lava, "Session")
    with pytest.raises(UnsupportedError, match=cause):
        spikerig.run(net, random_inputs(net, 2, seed=0), "lava")


@pytest.mark.parametrize(
    ("net", "x"),
    [
        (sew("add", "lif").integer_network(), np.repeat(images((2, 7, 10), 2), 3, axis=0)),
        (spikerig.quantize(chain(delay=1, voltage_bias=1.1)), spikes(chain())[0]),
    ],
)
def test_an_exported_folder_runs_its_own_example_without_spikerig(net, x, tmp_path):
    spikerig.export(net, tmp_path / "my_net")
    np.save(tmp_path / "x.npy", x)
    example = re.search(r"```python\n(.*?)```", (tmp_path / "my_net" / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "program.py").write_text(example)
    subprocess.run([lava.Lava().python(), "-E", "program.py"], cwd=tmp_path, check=True, timeout=120)
    expected = spikerig.run(net, x.reshape(-1, net.steps or len(x), *x.shape[1:])).output
    np.testing.assert_array_equal(np.load(tmp_path / "output.npy").reshape(expected.shape), expected)


def test_samples_without_their_idle_steps_are_refused_by_an_exported_folder(tmp_path):
    spikerig.export(replace(chain(), steps=3), tmp_path / "my_net")
    program = "from my_net.network import *; net = SpikingNetwork(); net.encode(np.ones((3, 6))); print('one');"
    command = [lava.Lava().python(), "-E", "-c", program + "net.encode(np.ones((12, 6)))"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout == "one\n"
    assert "use encode_samples" in done.stderr


def with_many_thresholds():
    return chain(n_hidden=200, n_out=200, threshold=np.linspace(1, 2, 200))


def test_lava_says_when_what_it_runs_cannot_ship():
    assert lava.Lava().caveats(chain()) == []
    (caveat,) = lava.Lava().caveats(with_many_thresholds())
    assert "export and loihi refuse it: 'hidden' has 200 combinations of threshold" in caveat


def test_a_kind_of_neuron_that_lava_does_not_know_is_not_exported(tmp_path):
    class Adaptive(LIF):
        pass

    net = Network({"in": Input(1), "out": Adaptive(1)}, [OneToOne("in", "out")], "out")
    with pytest.raises(UnsupportedError, match="Adaptive"):
        spikerig.export(net, tmp_path / "net")


def test_an_export_holds_only_what_the_chip_has(tmp_path):
    with pytest.raises(UnsupportedError, match="a chip has 128 cores"):
        spikerig.export(with_many_thresholds(), tmp_path / "net")


def abandoned_memory():
    """Shared memory that no process has mapped. Any other belongs to a test that runs alongside."""
    segments = set(Path("/dev/shm").glob("psm_*"))
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            segments -= {Path(region.path) for region in process.memory_maps()}
    return {segment for segment in segments if segment.exists()}


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """Fail if a test leaves a process, shared memory, a descriptor or a temporary file."""
    lava.Lava().python()
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    def processes():
        ours = [
            p
            for p in psutil.process_iter(["environ"])
            if (p.info["environ"] or {}).get("TMPDIR", "").startswith(f"{folder}/")
        ]
        return sorted(ours, key=lambda p: (p.create_time(), p.pid))  # numbers of processes wrap round

    earlier = set(Path("/dev/shm").glob("psm_*"))

    def state():
        return (
            processes(),
            abandoned_memory() - earlier,
            psutil.Process().num_fds(),
            list(folder.iterdir()),
        )

    before = [], set(), psutil.Process().num_fds(), []
    yield processes
    deadline = time.monotonic() + 10
    while (after := state()) != before and time.monotonic() < deadline:
        time.sleep(0.1)
    assert after == before
    folder.rmdir()


@pytest.mark.usefixtures("leftovers")
def test_repeated_runs_leave_nothing():
    for _ in range(2):
        assert spikerig.run(chain(), spikes(chain()), "lava").output.any()


@pytest.mark.parametrize(("sent", "cause"), [(signal.SIGKILL, "ended with SIGKILL"), (signal.SIGSTOP, "hung")])
def test_a_crash_or_a_hang_becomes_an_error(sent, cause, leftovers, monkeypatch):
    monkeypatch.setattr(session, "IDLE_SECONDS", 3)
    with spikerig.connect(chain(), "lava") as link:
        link.step(np.ones(6))
        leftovers()[-2].send_signal(sent)
        time.sleep(0.2)
        with pytest.raises(TargetError, match=cause):
            link.step(np.ones(6))


@pytest.mark.usefixtures("leftovers")
def test_an_exception_inside_one_of_lavas_processes_gives_its_cause(monkeypatch):
    lower = plan.lower

    def spoilt(*args):
        result = lower(*args)
        result.processes[0]["args"]["du"] = "fast"
        return result

    monkeypatch.setattr(plan, "lower", spoilt)
    with pytest.raises(TargetError, match="TypeError: unsupported operand"):
        spikerig.run(chain(), spikes(chain()), "lava")


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_ending_the_command_ends_lava(sent, code, leftovers, tmp_path):
    chain().save(tmp_path / "net.snn")
    np.save(tmp_path / "x.npy", spikes(chain(), 1, 10**6))
    command = [sys.executable, "-m", "spikerig", "deploy", "net.snn", "--target", "lava", "--input", "x.npy"]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as host:
        while len(leftovers()) < 10 and host.poll() is None:
            time.sleep(0.2)
        host.send_signal(sent)
        assert "Traceback" not in host.communicate(timeout=30)[1]
    assert host.returncode == code


@pytest.mark.usefixtures("leftovers")
def test_a_worker_that_ignores_every_request_is_killed_after_less_than_two_seconds_of_waiting(tmp_path, monkeypatch):
    stubborn = tmp_path / "python"
    stubborn.write_text(f'#!/bin/sh\ntrap "" TERM\ntouch "{tmp_path}/ready"\nexec sleep 600\n')
    stubborn.chmod(0o755)
    waits = []

    def sleep(seconds):
        waits.append(seconds)
        time.sleep(seconds)

    # This clock counts only the time spent waiting, so a busy machine does not move it.
    monkeypatch.setattr(process_group, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: sum(waits)))
    with spikerig.connect(chain(), lava.Lava(stubborn)):
        while not (tmp_path / "ready").exists():
            time.sleep(0.01)
    assert sum(waits) < 2


def test_an_environment_that_cannot_be_made_is_exit_code_3_with_the_fix(cli, tmp_path, monkeypatch):
    for key, value in {"SPIKERIG_CACHE": tmp_path, "UV_OFFLINE": 1, "UV_NO_CACHE": 1}.items():
        monkeypatch.setenv(key, str(value))
    monkeypatch.delenv("SPIKERIG_LAVA_PYTHON", raising=False)
    answer = cli("doctor", "--setup", "lava")
    assert answer.code == 3
    assert "package index" in answer.stderr
    assert "--lava-python" in answer.stderr
    assert not environment.is_ready()


@pytest.mark.parametrize(("python", "cause"), [(sys.executable, "NumPy 2"), (os.devnull, "must name a Python")])
def test_an_interpreter_without_lava_is_exit_code_3(python, cause, cli, tmp_path):
    chain().save(tmp_path / "net.snn")
    answer = cli("conform", tmp_path / "net.snn", "--against", "lava", "--lava-python", python)
    assert (answer.code, answer.data["conforms"]) == (3, False)
    assert cause in answer.data["results"][0]["rule"]


def test_the_verdict_says_when_only_the_simulator_can_run_a_network():
    net = with_many_thresholds()
    report = spikerig.conform(net, spikes(net), "lava")
    assert report.conforms
    assert "export and loihi refuse it" in str(report)
