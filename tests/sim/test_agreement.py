"""Readout rules in recordings and in `conform`, and the agreement of an integer network with the float one."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from networks import chain, spikes

import spikerig
from spikerig import LIF, Dense, Graded, Input, InputError, Integrator, Network, OneToOne, Recording
from spikerig.sim.conformance import agreement as agreement_module
from spikerig.sim.conformance.agreement import agreement

# Neuron 0 has the greatest sum, neuron 1 the greatest value, and neuron 2 the greatest last one.
SERIES = np.array([[[3, 5, 0], [3, 0, 0], [3, 0, 4]]])


def relay(weights, integer=False, gain=1, readout="sum"):
    """Each output neuron emits its input times its weight."""
    size = len(weights)
    populations = {"in": Input(size, kind="values", low=0, high=9), "out": Graded(size, gain=gain)}
    return Network(populations, [OneToOne("in", "out", weights)], "out", integer=integer, readout=readout)


@pytest.mark.parametrize(
    ("readout", "scores", "predictions"),
    [("sum", [[9, 5, 4]], [0]), ("max", [[3, 5, 4]], [1]), ("last", [[3, 0, 4]], [2]), ("each", SERIES, [[1, 0, 2]])],
)
def test_a_recording_answers_by_the_networks_rule_also_from_its_file(readout, scores, predictions, tmp_path):
    net = relay([1, 1, 1], readout=readout)
    recording = spikerig.run(net, SERIES)
    recording.save(tmp_path / "y.npz")
    for each in recording, Recording.load(tmp_path / "y.npz"):
        np.testing.assert_array_equal(each.scores, scores)
        assert each.predictions.tolist() == predictions
    with zipfile.ZipFile(tmp_path / "y.npz") as file:
        assert ("readout" in json.loads(file.comment)["spikerig"]) == (readout != "sum")


def test_agreement_counts_equal_answers_and_measures_the_error_in_float_units(monkeypatch):
    monkeypatch.setattr(agreement_module, "PIECE", 1)  # so that the samples are added one at a time
    x = np.array([[[4, 3]], [[4, 1]], [[0, 2]], [[0, 0]]])
    found = agreement(relay([1, 1]), relay([10, 20], integer=True, gain=10), x)
    assert (found.same, found.answers, found.undecided, found.share) == (3, 4, 1, 0.75)
    assert found.relative_error == pytest.approx(np.sqrt((9 + 1 + 4) / (16 + 9 + 16 + 1 + 4)))
    assert "3 of 4 samples (75.00%), by the sum over the steps" in str(found)
    assert replace(found, minimum=0.75).passed
    assert not replace(found, minimum=0.76).passed


@pytest.mark.parametrize(("readout", "same", "answers"), [("sum", 1, 1), ("max", 0, 1), ("each", 2, 3)])
def test_agreement_follows_the_rule(readout, same, answers):
    found = agreement(relay([1, 1, 1]), relay([2, 1, 2], integer=True, readout=readout), SERIES)
    assert (found.same, found.answers, found.readout) == (same, answers, readout)


@pytest.mark.parametrize("others", [[], [0]], ids=["one neuron", "one answer"])
def test_an_answer_that_cannot_differ_passes_only_if_the_values_agree(others):
    x = np.full((3, 2, 1 + len(others)), 5)
    original = relay([1, *others])
    assert agreement(original, relay([99, *others], integer=True, gain=100), x, minimum=0.95).passed
    found = agreement(original, relay([50, *others], integer=True, gain=100), x, minimum=0.95)
    assert found.share == (1 if others else None)
    assert found.relative_error == pytest.approx(0.5)
    assert not found.passed


def test_silence_is_no_agreement():
    found = agreement(relay([1, 1]), relay([1, 1], integer=True), np.zeros((3, 2, 2)), minimum=0.5)
    assert found.relative_error is None
    assert not found.passed


def test_agreement_says_when_its_samples_are_not_held_out():
    net = chain()
    integer = spikerig.quantize(net)
    assert "random" in str(agreement(net, integer))
    assert "calibrated on these samples" in str(agreement(net, integer, spikes(net), calibrated=True))
    assert agreement(net, integer, spikes(net)).measured_on == "given"


@pytest.mark.parametrize("minimum", [-0.1, 95, float("nan")])
def test_a_minimum_is_a_share(minimum):
    with pytest.raises(InputError, match="from 0 to 1"):
        agreement(relay([1]), relay([1], integer=True), minimum=minimum)


def test_too_little_agreement_does_not_conform_and_every_report_says_why(tmp_path):
    x = np.array([[[4, 3]], [[4, 1]], [[0, 2]], [[5, 0]]])
    original = relay([1, 1])
    net = relay([1, 2], integer=True)
    assert spikerig.conform(net, x, "reference", original=original, min_agreement=0.75)
    report = spikerig.conform(net, x, "reference", original=original, min_agreement=0.8)
    assert not report
    assert report.as_dict()["agreement"]["share"] == 0.75
    for write, name in (spikerig.write_html, "r.html"), (spikerig.write_junit, "r.xml"), (spikerig.write_csv, "r.csv"):
        write(report, tmp_path / name)
        assert "below the minimum of 80.00%" in (tmp_path / name).read_text()
    assert 'failures="1"' in (tmp_path / "r.xml").read_text()
    with pytest.raises(InputError, match="needs the float network"):
        spikerig.conform(net, x, "reference", min_agreement=0.5)


@pytest.mark.parametrize(
    ("readout", "labels", "accuracy"),
    [("sum", [1], 0), ("max", [1], 1), ("last", [2], 1), ("each", [[1, -1, 0]], 0.5), ("each", [2], 1 / 3)],
)
def test_every_stage_is_scored_by_the_rule(readout, labels, accuracy):
    net = relay([1, 1, 1], integer=True, readout=readout)
    report = spikerig.conform(net, SERIES, "reference", labels=labels, original=relay([1, 1, 1]))
    assert [score.accuracy for score in report.scores] == [accuracy] * 3
    assert report.as_dict()["readout"] == readout


@pytest.mark.parametrize(
    ("readout", "labels", "message"),
    [("sum", [[1, 1, 1]], "need the readout rule 'each'"), ("each", [[-1] * 3], "No step"), ("each", [[1]], "-1 for")],
)
def test_labels_that_do_not_suit_the_rule_are_refused(readout, labels, message):
    with pytest.raises(InputError, match=message):
        spikerig.conform(relay([1, 1, 1], readout=readout), SERIES, "reference", labels=labels)


@pytest.mark.parametrize(("readout", "labels"), [("sum", [1, 0]), ("last", [1, 2]), ("each", [[1, 2, 2], [1, 0, 2]])])
def test_padding_counts_for_no_answer(readout, labels):
    x = np.concatenate([SERIES, SERIES])
    original = relay([1, 1, 1])
    net = relay([1, 1, 1], integer=True, readout=readout)
    report = spikerig.conform(net, x, "reference", labels=labels, lengths=[1, 3], original=original)
    assert [score.accuracy for score in report.scores] == [1, 1, 1]
    assert report.agreement.answers == (4 if readout == "each" else 2)
    assert agreement(original, net, x, lengths=[1, 3]) == report.agreement
    with pytest.raises(InputError, match="each from 1 to 3"):
        agreement(original, net, x, lengths=[1, 4])


def test_the_cost_of_quantising_copes_with_a_filter_that_was_merged():
    populations = {"in": Input(1), "filter": Integrator(1, voltage_decay=0.5), "out": LIF(1, threshold=1.6)}
    original = Network(populations, [OneToOne("in", "filter"), OneToOne("filter", "out")], "out")
    merged = {"in": Input(1), "out": LIF(1, threshold=1638, current_decay=0.5)}
    net = Network(merged, [OneToOne("in", "out", 1024)], "out", integer=True)
    report = spikerig.conform(net, np.reshape([1, 0, 0, 0], (1, 4, 1)), "reference", original=original)
    assert [(loss.population, loss.own, loss.total) for loss in report.quantization] == [("out", 0, 0)]
    assert "populations that they drive: filter" in str(report)


def test_a_neuron_that_resets_by_inhibiting_itself_is_measured_with_its_own_spikes():
    """The first layer inherits nothing, so its two figures must be equal."""
    original = Network({"in": Input(1), "out": LIF(1, reset="subtract")}, [Dense("in", "out", [[0.41]])], "out")
    populations = {"in": Input(1), "out": LIF(1, threshold=1000, current_decay=4095 / 4096, voltage_decay=0)}
    projections = [Dense("in", "out", [[300]]), OneToOne("out", "out", -1000, delay=1)]
    net = Network(populations, projections, "out", integer=True)
    (loss,) = spikerig.conform(net, np.ones((1, 30, 1)), "reference", original=original).quantization
    assert loss.own == loss.total > 0
