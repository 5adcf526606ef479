"""Every form of a conformance report says what was left out, and none outlives the check that wrote it."""

import csv
import html
import json
import re
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from networks import chain, spikes
from typer.testing import CliRunner

import spikerig
from spikerig import Backend, Recording
from spikerig.host.cli import app
from spikerig.sim import conformance, suite
from spikerig.sim.backend import find_backend
from spikerig.sim.engine import Engine

LEFT_OUT = "Not recorded, so not compared: hidden."
NET = chain(n_hidden=98, n_out=2)
X = spikes(NET)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A network, its input, and a recording of 2 of its 100 neurons."""
    monkeypatch.chdir(tmp_path)
    NET.save("net.snn")
    np.save("x.npy", X)
    np.savez("y.npz", output=spikerig.run(NET, X).output)


def written(report, **page):
    """Return the text of each file that a report can be written to."""
    spikerig.write_junit(report, "r.xml")
    spikerig.write_csv(report, "r.csv")
    spikerig.write_html(report, "r.html", **page)
    return {name: html.unescape(Path(name).read_text()) for name in ("r.xml", "r.csv", "r.html")}


def test_every_form_of_a_report_says_what_was_left_out():
    report = spikerig.conform(NET, X, "y.npz", labels=[0, 1, 0])
    terminal = CliRunner().invoke(app, "conform net.snn --input x.npy --against y.npz").stdout
    for form, text in {"print": str(report), "terminal": terminal, **written(report)}.items():
        assert LEFT_OUT in text, form
        assert "Conforms as far as it was compared" in text, form
    assert report.as_dict()["partial"]
    assert LEFT_OUT in json.dumps(report.as_dict())


def test_a_whole_check_plainly_conforms():
    whole = Recording(dict(spikerig.run(NET, X, record="all")))
    assert str(spikerig.conform(NET, X, whole)).startswith("Conforms.\n")


def test_a_page_says_what_was_left_out_of_further_networks():
    whole = spikerig.conform(NET, X, spikerig.run(NET, X, record="all"))
    further = replace(spikerig.conform(NET, X, "y.npz"), notes=["A remark."])
    page = written(whole, others={"pool": further})["r.html"]
    assert LEFT_OUT in page
    assert "pool: A remark." in page
    assert "<h1>Conforms as far as" in page


def test_the_suite_says_which_rules_were_only_replayed(needs, monkeypatch):
    leaky = [case for case in suite.cases() if case.rule == "voltage leak"]
    monkeypatch.setattr(suite, "cases", lambda: leaky)
    assert "Not run freely" in str(suite.qualify(needs("nest")))


def test_the_suite_compares_voltages_if_asked(cli, monkeypatch):
    class WithoutVoltages(Backend):
        name = "chip"

        def run(self, net, signals, record, voltages):
            return Engine().run(net, signals, record, voltages=False)

    monkeypatch.setattr(suite, "find_backend", lambda name: WithoutVoltages())
    assert cli("conform", "--suite", "chip").code == 0
    assert cli("conform", "--suite", "chip", "--voltages").code == 1
    assert cli("conform", "--suite", "chip", "--input", "x.npy").code == 2


def is_green(path):
    root = ElementTree.parse(path)
    return not root.findall(".//error") and not root.findall(".//failure")


def test_a_backend_that_declines_every_rule_is_not_green_in_junit():
    class Useless(Engine):
        def obstacles(self, net):
            return ["it runs nothing"]

        def run(self, *args):
            raise AssertionError

    spikerig.write_junit(suite.qualify(Useless()), "r.xml")
    assert not is_green("r.xml")


def assert_all_say_that_they_failed(cause):
    assert not is_green("r.xml")
    for name in ("r.xml", "r.csv", "r.html"):
        assert "Does not conform" in Path(name).read_text(), name
        assert cause in Path(name).read_text(), name


OUTPUTS = ["--junit", "r.xml", "--csv=r.csv", "--report", "r.html"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.snn --data digits", "absent.snn does not exist"),
        ("", "Give a network"),
        ("net.snn --limit 0", "--limit"),
        ("net.snn --no-such-option", "--no-such-option"),
    ],
)
def test_an_error_leaves_no_earlier_pass_in_any_file(cli, words, cause):
    written(spikerig.conform(NET, X, "y.npz", labels=[0, 1, 0]))
    assert is_green("r.xml")
    assert cli("conform", *words.split(), *OUTPUTS).code == 2
    assert_all_say_that_they_failed(cause)


def test_an_earlier_pass_is_gone_while_the_check_still_runs(cli, monkeypatch):
    """So a check that is killed, or that CI times out, leaves none either."""
    written(spikerig.conform(NET, X, "y.npz"))
    meanwhile = []

    def look_first(*args, conform=conformance.conform, **options):
        meanwhile.append(is_green("r.xml"))
        return conform(*args, **options)

    monkeypatch.setattr(conformance, "conform", look_first)
    assert cli("conform", "net.snn", "--input", "x.npy", "--against", "y.npz", "--junit", "r.xml").code == 0
    assert meanwhile == [False]
    assert is_green("r.xml")


def test_an_error_leaves_the_users_own_files_alone(cli):
    Path("data.csv").write_text("a,b\n1,2\n")
    assert cli("conform", "--csv", "data.csv", "--junit", "net.snn").code == 2
    assert Path("data.csv").read_text() == "a,b\n1,2\n"
    assert spikerig.load("net.snn") == NET


def test_users_text_stays_text_in_every_file():
    name = '=HYPERLINK("x")<script>\x1b[2J'
    peer = Recording({"output": spikerig.run(NET, X).output}, backend=name)
    written(spikerig.conform(NET, X, peer, labels=[0, 1, 0]))
    assert "<script>" not in Path("r.html").read_text()
    assert ElementTree.parse("r.xml").find(".//testcase").get("name") == name.replace("\x1b", "?")
    cells = [cell for row in csv.reader(Path("r.csv").read_text().splitlines()) for cell in row]
    assert any("HYPERLINK" in cell for cell in cells)
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_conform_checks_the_calibrated_network_that_export_writes(cli):
    np.save("many.npy", spikes(NET, n_samples=20))
    options = ["--bits", 4, "--input", "many.npy"]
    assert cli("export", "net.snn", "--out", "small.snn", *options).code == 0
    small = spikerig.load("small.snn")
    assert small != spikerig.quantize(NET, bits=4)
    spikerig.run(small, np.load("many.npy")[:8], "reference", record="all").save("small.npz")
    answer = cli("conform", "net.snn", "--against", "small.npz", "--limit", 8, *options)
    assert answer.code == 0
    assert answer.data["results"][0]["notes"] == []  # which would say if the hashes were another network's
    assert answer.data["agreement"]["measured_on"] == "calibration"


def test_agreement_on_a_test_split_is_held_out_and_the_rule_is_named(cli):
    labels = np.arange(12) % 2
    np.savez("d.npz", x_train=spikes(NET, 12, seed=1), y_train=labels, x_test=spikes(NET, 12, seed=2), y_test=labels)
    command = "conform net.snn --chip loihi2 --data d.npz --against reference --readout max"
    data = cli(*command.split()).data
    assert (data["agreement"]["measured_on"], data["agreement"]["readout"], data["readout"]) == ("given", "max", "max")
    terminal = " ".join(CliRunner().invoke(app, command).stdout.split())
    assert "On 12 samples, by the maximum over the steps" in terminal
    assert "answers as the float one does" in terminal


def test_min_agreement_sets_the_exit_code_and_needs_both_networks(cli):
    into_hidden, into_output = NET.projections
    swapped = replace(NET, projections=[into_hidden, replace(into_output, weight=into_output.weight * [[-1], [1]])])
    spikerig.quantize(NET).save("good.snn")
    spikerig.quantize(swapped).save("bad.snn")
    check = ["--input", "x.npy", "--against", "reference", "--min-agreement", 0.9]
    assert cli("conform", "good.snn", "--float", "net.snn", *check).code == 0
    assert cli("conform", "bad.snn", "--float", "net.snn", *check).code == 1
    assert cli("conform", "good.snn", *check).code == 2
    assert cli("conform", "net.snn", *check).code == 2


def test_inspect_shows_the_rule_the_delays_and_no_bound_for_a_float_sum(cli):
    projection = spikerig.Delayed.from_dense("in", "out", np.ones((2, 6)), delays=np.arange(1, 7))
    populations = {"in": spikerig.Input(6), "out": spikerig.Integrator(2)}
    spikerig.Network(populations, [projection], "out", readout="max").save("sum.snn")
    data = cli("inspect", "sum.snn", "--input", "x.npy", "--readout", "last").data
    layer = data["layers"][-1]
    assert (data["readout"], layer["delays"], layer["emits"]) == ("last", [1, 6], None)
    assert data["synaptic_operations"] == pytest.approx(2 * sum(X[:, : -1 - i, i].sum() for i in range(6)) / len(X))


def test_every_file_says_what_was_checked_when_and_with_what():
    net = spikerig.quantize(NET, bits=5)
    began = datetime.now(UTC).replace(microsecond=0)
    report = spikerig.conform(net, X, ["brian2", "y.npz"])
    assert began <= datetime.fromisoformat(report.date) <= datetime.now(UTC)
    assert (report.subject.network_hash, report.subject.input_hash) == spikerig.run(net, X).hashes
    files = written(report) | {"json": json.dumps(report.as_dict())}
    for name, text in files.items():
        assert net.digest in text, name
        assert report.date[:10] in text, name
    for name in ("r.xml", "r.html", "json"):
        assert f"brian2 {version('brian2')}" in files[name], name
        assert f"numba {version('numba')}" in files[name], name
    assert "5-bit weights" in files["r.html"]
    assert "<td>98</td>" in files["r.html"]  # the hidden layer's shape
    assert report.as_dict()["subject"]["layers"][1]["synapses"] == 6 * 98
    assert ElementTree.parse("r.xml").find("testsuite").get("tests") == "2"


@pytest.mark.parametrize(
    ("target", "pattern"),
    [
        ("reference", r"^spikerig \d"),
        ("lava", r"^lava-nc 0\.10\.0, numpy 1\."),  # its own NumPy, not ours
        ("nest", r"^NEST 3\.\d"),
        ("onnx", r"^onnxruntime \d"),
        ("c", r"compiled by .*\d\.\d"),
        ("qemu", r"ziglang \d.*QEMU emulator version \d"),
    ],
)
def test_each_backend_names_its_version(target, pattern):
    backend = find_backend(target)
    if reason := backend.missing():
        pytest.skip(reason)
    assert re.search(pattern, backend.describe_version())


def test_a_backend_that_is_absent_or_says_nothing_gets_no_made_up_version():
    class Own(Backend):
        name = "own"

        def run(self, *args):
            return Engine().run(*args)

    class Absent(Own):
        name = "absent"

        def missing(self):
            return "It is not plugged in."

    class Lost(Own):
        name = "lost"

        def describe_version(self):
            raise spikerig.TargetError("The cable was pulled.")

    versions = spikerig.conform(NET, X, [Own(), Absent(), Lost()]).versions
    assert list(versions.items())[1:] == [("own", "unknown"), ("lost", "unknown")]
