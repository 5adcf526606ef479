import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import typer
from networks import chain, spikes
from typer.testing import CliRunner

import spikerig
from spikerig import LIF, Dense, Input, Network
from spikerig.host import demo
from spikerig.host.cli import app
from spikerig.host.data.datasets import load_data
from spikerig.sim.oracles.nest import Nest
from spikerig.targets.lava import Lava


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chain().save("net.snn")
    np.save("x.npy", spikes(chain()))
    return tmp_path


def test_one_changed_weight_is_exit_code_1_with_the_first_neuron_that_differs(run_folder, cli, files):
    net, x = spikerig.load(run_folder), load_data("digits").test.x[:20]
    (conv,) = net.incoming["layer1.0.sn1"]
    weight = conv.weight.copy()
    weight[2, 1, 0, 2] += 20 if weight[2, 1, 0, 2] < 0 else -20
    changed = replace(net, projections=[replace(p, weight=weight) if p is conv else p for p in net.projections])
    changed.save("changed.snn")
    assert (
        cli(
            "deploy",
            "changed.snn",
            "--target",
            "lava",
            "--data",
            "digits",
            "--limit",
            20,
            "--record",
            "all",
            "--out",
            "y.npz",
        ).code
        == 0
    )
    assert cli("conform", "changed.snn", "--against", "y.npz", "--data", "digits").code == 0

    answer = cli("conform", run_folder / "model.snn", "--against", "y.npz", "--data", "digits", "--report", "r.html")
    ours, theirs = (spikerig.run(n, x, record="all")["layer1.0.sn1"].reshape(20, 4, -1) for n in (net, changed))
    first = answer.data["results"][0]["first_mismatch"]
    assert (answer.code, answer.data["conforms"], first["population"]) == (1, False, "layer1.0.sn1")
    assert [first["sample"], first["step"], first["neuron"]] == np.argwhere(ours != theirs)[0].tolist()
    text = CliRunner().invoke(app, ["conform", str(run_folder), "--against", "y.npz", "--data", "digits"]).stdout
    for shown in (text, (files / "r.html").read_text()):
        assert f"sample {first['sample']}, step {first['step']}, neuron {first['neuron']}" in shown


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("deploy net.snn --target spinnaker --input x.npy", "no target 'spinnaker'. There are: brian2"),
        ("deploy net.snn --target engine", "give --input or --data"),
        ("deploy net.snn --target engine --input net.snn", "not a NumPy file"),
        ("deploy net.snn --target engine --input x.npy --out x.npy", "that this command reads"),
        ("deploy net.snn --target engine --data digits", "10 classes"),
        ("deploy net.snn --target onnx --input x.npy", "quantise the network"),
        ("deploy x.npy --target engine --input x.npy", "not a .snn file"),
        ("conform absent.snn", "absent.snn does not exist"),
        ("conform net.snn --against absent.npz", "absent.npz does not exist"),
        ("conform net.snn --against torch", "a run's own model"),
        ("conform", "or --suite"),
        (
            "export net.snn --out net.txt",
            "must end in one of .snn (spikerig's own network file), .nir (a NIR graph), .onnx",
        ),
        ("export net.snn --out net.nir", "--dt"),
        ("export net.snn --out net.snn --bits 4", "write to another file"),
        ("export net.snn --out q.snn --chip truenorth", "no chip 'truenorth'"),
        ("export net.snn --out q.snn --bits 9", "from 2 to 8"),
        ("export net.snn --out q.snn --join add", "not a checkpoint"),
        ("export net.snn --out .", "not a Lava export"),
        ("train --data absent --out run", "no file or folder"),
        ("train --data digits --model sew19 --out run", "no model 'sew19'"),
        ("train --data digits --epochs 0 --out run", "epochs"),
        ("train --data digits --out net.snn/run", "not a folder"),
        ("evolve absent --out run", "absent does not exist"),
    ],
)
def test_bad_input_is_exit_code_2_and_one_line(command, cause, cli, files):
    answer = cli(*command.split())
    assert answer.code == 2
    assert cause in answer.stderr
    assert answer.stderr.count("\n") == 1
    assert sorted(path.name for path in files.iterdir()) == ["net.snn", "x.npy"]


def test_a_run_is_quantised_by_default_and_other_sources_on_request(run_folder, cli, files):
    def is_integer(*args):
        assert cli("export", *args, "--out", "out.snn").code == 0
        return spikerig.load("out.snn").integer

    assert [is_integer(run_folder), is_integer(run_folder, "--float")] == [True, False]
    assert [is_integer("net.snn"), is_integer("net.snn", "--chip", "loihi1")] == [False, True]
    for out in ("m.onnx", "m.nir", "lava_folder"):
        assert cli("export", run_folder, "--out", out, "--dt", 0.001).code == 0
        assert (files / out).exists()


def test_inspect_reports_fit_and_work(run_folder, cli):
    data = cli("inspect", run_folder, "--data", "digits", "--limit", 5).data
    assert (data["fits"], data["chips"], data["neurons"]) == (True, 1, 4 * 8 * 64 + 4 * 16 * 16 + 16 + 10)
    assert data["cores"] >= len(data["layers"]) - 1
    assert data["synaptic_operations"] > data["spikes"] > 0
    assert not cli("inspect", run_folder, "--chip", "loihi1").data["fits"]
    assert "Estimated energy" in CliRunner().invoke(app, ["inspect", str(run_folder), "--data", "digits"]).stdout


def test_reports_for_ci_and_papers_keep_a_files_name_as_text(run_folder, cli, files):
    name = "=1+<b>$x^$[red].npz"
    cli(
        "deploy",
        run_folder,
        "--target",
        "engine",
        "--data",
        "digits",
        "--limit",
        30,
        "--record",
        "all",
        "--out",
        name,
    )
    options = (
        "--data",
        "digits",
        "--junit",
        "r.xml",
        "--csv",
        "r.csv",
        "--report",
        "r.html",
        "--lava-python",
        "absent",
    )
    assert cli("conform", run_folder, "--against", f"{name},onnx,lava", *options).code == 3
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert [(case.get("name"), case.find("error") is not None) for case in suite.iter("testcase")] == [
        (name, False),
        ("onnx", False),
        ("lava", True),
    ]
    rows = list(csv.DictReader((files / "r.csv").read_text().splitlines()))
    assert [(row["stage"], row["samples"]) for row in rows] == [
        (stage, "30") for stage in ("float", "quantised", f"'{name}", "onnx")
    ]
    assert rows[1]["accuracy"] == rows[3]["accuracy"]
    page = (files / "r.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;" in page


def test_json_is_alone_on_stdout_whatever_the_simulators_print(files, needs):
    command = [
        sys.executable,
        "-m",
        "spikerig",
        "conform",
        "net.snn",
        "--against",
        f"brian2,{needs('nest')}",
        "--json",
    ]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["conforms"] is True


def test_running_a_file_imports_no_framework(files):
    script = (
        "import spikerig, sys, numpy; spikerig.run(spikerig.load('net.snn'), numpy.load('x.npy')); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "brian2", "nest", "onnx", "matplotlib"} & set(loaded)


def test_doctor_tries_each_backend_and_names_a_missing_one(cli, monkeypatch):
    monkeypatch.setattr("spikerig.sim.oracles.nest.find_spec", lambda name: None)
    targets = cli("doctor", "--setup", "lava").data["targets"]
    assert {name for name, finding in targets.items() if not finding["available"]} - {"cuda"} == {"loihi", "nest"}
    assert targets["reference"]["available"]
    assert "pip install" in targets["nest"]["detail"]


def test_the_demo_does_the_whole_job_and_names_a_missing_oracle(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_EPOCHS", 3)
    monkeypatch.setattr(demo, "_GENERATIONS", 2)
    monkeypatch.setattr(Nest, "missing", lambda self: "NEST is not installed.")
    answer = cli("demo", "--out", tmp_path)
    assert (answer.code, answer.data["conforms"], answer.data["missing"]) == (
        0,
        True,
        ["NEST is not installed."],
    )
    assert answer.data["test_accuracy"] > 0.9
    assert answer.data["sequence_accuracy"] > 0.9
    assert spikerig.load(tmp_path / "model.snn").integer
    page = (tmp_path / "report.html").read_text()
    order = [
        page.index(text)
        for text in (
            "<h1>Conforms",
            "Accuracy at",
            "<h2>Conformance",
            "NEST is not",
            "<h2>Training",
            "<h2>Evolution",
            "<h2>Spikes",
        )
    ]
    assert order == sorted(order)
    assert 'src="http' not in page
    assert cli("demo", "--out", tmp_path).code == 2


def commands_with(flag):
    """List the words of each command that has this option."""
    found = []
    for name, command in typer.main.get_command(app).commands.items():
        subcommands = getattr(command, "commands", {"": command})
        for subname, subcommand in subcommands.items():
            if any(flag in parameter.opts for parameter in subcommand.params):
                found.append(f"{name} {subname}".strip())
    return found


ON_LAVA = {
    "demo": "--out demo",
    "evolve": "{run} --out evolved --generations 1 --target lava",
    "robustness": "{run} --data digits --limit 2 --target lava",
    "predict": "net.snn x.npy --target lava",
    "deploy": "net.snn --input x.npy --target lava",
    "conform": "net.snn --against lava",
    "infer": "pair.uai --target lava",
    "decode": "code.alist --sweep 1 --frames 1 --target lava",
    "features": "rows.csv --label y --target lava",
    "serve": "--port loop:// --target lava",
    "doctor": "--setup lava",
    "mea loop": "reflex.snn --seconds 0.01 --log new.jsonl --target lava",
    "mea replay": "old.jsonl --target lava",
    "reproduce gates": "--seconds 0.01 --target lava",
}


@pytest.fixture
def reflex(files):
    """A network with an input for each of the emulator's electrodes, and an output for each channel."""
    weights = np.ones((8, 64))
    Network({"in": Input(64), "out": LIF(8)}, [Dense("in", "out", weights)], "out").save("reflex.snn")


@pytest.mark.usefixtures("reflex")
@pytest.mark.parametrize("name", commands_with("--lava-python"))
def test_lava_python_reaches_the_target_and_leaves_the_environment_alone(name, cli, run_folder, files, monkeypatch):
    (files / "pair.uai").write_text("MARKOV 2 2 2 1 2 0 1 4 2 1 1 2")
    (files / "code.alist").write_text("3 1\n1 3\n1 1 1\n3\n1\n1\n1\n1 2 3\n")
    (files / "rows.csv").write_text("a,y\n" + "1,x\n2,z\n" * 5)
    if name == "mea replay":
        assert cli("mea", "loop", "reflex.snn", "--seconds", 0.01, "--log", "old.jsonl").code == 0
    monkeypatch.setenv("SPIKERIG_LAVA_PYTHON", "from-the-variable")
    words = [word.format(run=run_folder) for word in f"{name} {ON_LAVA[name]}".split()]
    # The fixture `cli` is not used, so that nothing can restore the environment.
    result = CliRunner().invoke(app, [*words, "--lava-python", "from-the-option", "--json"], catch_exceptions=False)
    assert result.exit_code == 3, result.output
    assert "from-the-option is not one" in result.stdout
    assert os.environ["SPIKERIG_LAVA_PYTHON"] == "from-the-variable"


def test_the_variable_names_lavas_python_unless_the_option_or_the_target_does(cli, files, monkeypatch):
    monkeypatch.setenv("SPIKERIG_LAVA_PYTHON", "from-the-variable")
    deploy = ("deploy", "net.snn", "--input", "x.npy", "--target")
    assert "from-the-variable" in cli(*deploy, "lava").data["error"]
    assert "from-the-target" in cli(*deploy, "lava:from-the-target", "--lava-python", "other").data["error"]
    assert "from-the-option" in cli("conform", "--suite", "loihi", "--lava-python", "from-the-option").data["error"]
    assert cli(*deploy, "reference", "--lava-python", "unused").code == 0


@pytest.mark.usefixtures("reflex")
def test_a_log_keeps_the_targets_plain_name(cli, files):
    options = ("--seconds", 0.01, "--log", "log.jsonl", "--target", "lava", "--lava-python", Lava().python())
    assert cli("mea", "loop", "reflex.snn", *options).code == 0
    header = (files / "log.jsonl").read_text().splitlines()[0]
    assert json.loads(header)["loop"]["target"] == "lava"


def test_inspect_shows_the_engines_paths_only_when_asked(cli, files):
    assert "paths" not in cli("inspect", "net.snn").data
    paths = cli("inspect", "net.snn", "--paths").data["paths"]
    assert [choice["population"] for choice in paths] == list(chain().neurons)
    assert all(choice["path"] and choice["reason"] for choice in paths)
    assert "The engine's path" in CliRunner().invoke(app, ["inspect", "net.snn", "--paths"]).stdout


def test_help_loads_no_numpy():
    script = (
        "import sys; from spikerig.host.cli import app; app(['--help'], standalone_mode=False); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "spikerig.host.cli.conform" in loaded
    assert "numpy" not in loaded
