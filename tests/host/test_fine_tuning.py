"""`train --pretrain NET`: fine-tuning a network that has no torch model."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import spikerig
from spikerig import LIF, STDP, Conv, Delayed, Dense, Graded, Input, Integrator, Network, OneToOne
from spikerig.host.learning import journal
from spikerig.host.learning.lava_forms import in_lava_form, lava_obstacles
from spikerig.host.learning.runs import Run
from spikerig.host.learning.trainer import Trainer
from spikerig.models.architectures.tunable import grid

CLASSES = ("up", "down", "left", "right")
N_STEPS = 12
PATTERNS = np.random.default_rng(0).uniform(0.15, 0.55, (4, 20))  # each class's rates of input


def spike_trains(labels, seed=1):
    draws = np.random.default_rng(seed).random((len(labels), N_STEPS, 20))
    return (draws < PATTERNS[labels][:, None]).astype(np.uint8)


def classifier(**lif_fields):
    """Random hidden neurons, and a readout that is fitted by least squares."""
    rng = np.random.default_rng(2)
    hidden = LIF(24, **{"voltage_decay": 0.8, "reset": "subtract", "reset_delay": True} | lif_fields)
    weight = rng.normal(0, 0.25, (24, 20))
    into_hidden = Dense("in", "hidden", weight - weight.mean(axis=1, keepdims=True) + 0.04)
    labels = np.arange(400) % 4
    first = Network({"in": Input(20), "hidden": hidden}, [into_hidden], "hidden")
    rates = spikerig.run(first, spike_trains(labels, seed=3)).output.mean(axis=1)
    readout = np.linalg.lstsq(rates, np.eye(4)[labels], rcond=None)[0].T
    populations = {**first.populations, "out": Graded(4)}
    return Network(populations, [into_hidden, Dense("hidden", "out", readout)], "out", classes=CLASSES)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "patterns.npz"
    labels = np.arange(800) % 4
    np.savez(path, x=spike_trains(labels), y=labels, class_names=CLASSES)
    return path


@pytest.fixture(scope="module")
def tuned(cli, data, tmp_path_factory):
    """The answer of the command, whose run tests must not change."""
    folder = tmp_path_factory.mktemp("tuned")
    classifier().save(folder / "net.snn")
    options = ("--bits", 3, "--epochs", 5, "--out", folder / "run")
    answer = cli("train", "--pretrain", folder / "net.snn", "--data", data, *options)
    assert answer.code == 0, answer.stderr
    return answer.data


def test_fine_tuning_wins_back_what_rounding_cost(tuned):
    summary = tuned["fine_tuning"]
    cost = summary["source_test_accuracy"] - summary["rounded_test_accuracy"]
    assert cost > 0.03
    assert tuned["test_accuracy"] - summary["rounded_test_accuracy"] > cost * 2 / 3
    assert (summary["changes"], summary["lava_obstacles"], summary["kept_rounding"]) == ([], [], False)
    net = Run.open(tuned["run"]).network()
    assert net.classes == CLASSES
    assert all(np.abs(each.weight).max() <= 3 for each in net.projections if not isinstance(each, OneToOne))


def test_the_run_reloads_deploys_conforms_and_exports(tuned, data, cli, tmp_path):
    run = Run.open(tuned["run"])
    assert run.model().integer_network() == run.network()
    assert run.float_network()["hidden"].reset == "subtract"
    assert cli("deploy", run.folder, "--data", data).data["accuracy"] == pytest.approx(tuned["test_accuracy"])
    assert cli("conform", run.folder, "--data", data, "--limit", 4, "--against", "torch,reference").code == 0
    assert cli("export", run.folder, "--out", tmp_path / "a.snn").code == 0
    assert spikerig.load(tmp_path / "a.snn") == run.network()
    assert cli("export", run.folder, "--bits", 8, "--data", data, "--out", tmp_path / "b.snn").code == 0


@pytest.mark.parametrize("search", [None, "layers"])
def test_the_run_evolves_and_loses_nothing(tuned, search, tmp_path):
    evolved = spikerig.evolve(tuned["run"], tmp_path, search=search, generations=1, members=4)
    assert evolved.info.validation_accuracy >= tuned["validation_accuracy"]
    assert Run.open(tmp_path).has_model == (search is None)
    if search is None:
        assert evolved.model().integer_network() == evolved.network()


def test_an_interrupted_run_resumes_to_the_same_network(tuned, data, tmp_path, monkeypatch):
    train_step = Trainer.train_step

    def interrupted(trainer):
        if trainer.step == 70:
            raise KeyboardInterrupt
        train_step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(journal, "SAVE_EVERY", 99)
        patch.setattr(Trainer, "train_step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            spikerig.train(data, tmp_path, pretrain=classifier(), bits=3, epochs=5)
    with pytest.raises(spikerig.InputError, match="unfinished run with other network"):
        spikerig.train(data, tmp_path, pretrain=classifier(voltage_decay=0.7), bits=3, epochs=5)
    resumed = spikerig.train(data, tmp_path, pretrain=classifier(), bits=3, epochs=5)
    assert resumed.network() == Run.open(tuned["run"]).network()


def test_a_run_that_does_harm_ends_on_plain_rounding(data, tmp_path):
    net = classifier()
    run = spikerig.train(data, tmp_path, pretrain=net, epochs=1, rate=1.0, label_smoothing=0.99)
    assert run.info.fine_tuning["kept_rounding"]
    assert run.network() == spikerig.quantize(net)
    assert run.info.validation_accuracy == run.info.fine_tuning["rounded_validation_accuracy"]


def test_an_integer_network_and_a_fine_tuned_run_are_fine_tuned_too(tuned, data, tmp_path):
    chip = spikerig.quantize(classifier())
    run = spikerig.train(data, tmp_path / "a", pretrain=chip, bits=4, epochs=2)
    assert run.has_model
    assert not run.info.fine_tuning["lava_obstacles"]

    def self_inhibition(net):
        return sum(net.matrix(each).diagonal() for each in net.incoming["hidden"] if each.source == "hidden")

    after = run.network()
    assert self_inhibition(after) / after["hidden"].gain == pytest.approx(np.full(24, -1), abs=0.01)

    again = spikerig.train(data, tmp_path / "b", pretrain=tuned["run"], bits=3, epochs=1, seed=5)
    assert again.info.seed == 0  # so the validation split is still unseen
    assert again.info.fine_tuning["source_validation_accuracy"] == pytest.approx(tuned["validation_accuracy"], abs=0.04)


def test_a_feature_that_lava_lacks_is_given_up_unless_it_is_kept(data, cli, tmp_path):
    classifier(current_decay=0.5, reset="value", reset_delay=False, refractory=2).save(tmp_path / "net.snn")
    command = ("train", "--pretrain", tmp_path / "net.snn", "--data", data, "--epochs", 1)
    changed = cli(*command, "--out", tmp_path / "a")
    assert "Changed for Lava: 'hidden' has lost its refractory period." in changed.stderr
    assert not lava_obstacles(spikerig.load(tmp_path / "a"))

    kept = cli(*command, "--keep-neurons", "--out", tmp_path / "b")
    assert "refractory period" in kept.data["fine_tuning"]["lava_obstacles"][0]
    assert spikerig.load(tmp_path / "b")["hidden"].refractory == 2


def with_parts(populations, projections):
    net = classifier()
    return replace(net, populations={**net.populations, **populations}, projections=[*net.projections, *projections])


def adapting():
    loop = [OneToOne("hidden", "slow", 0.2), OneToOne("slow", "hidden", -1, delay=1)]
    return with_parts({"slow": Integrator(24, voltage_decay=0.9)}, loop)


def filtering():
    weight = np.random.default_rng(0).normal(0, 0.1, (4, 24))
    projections = [OneToOne("hidden", "slow"), Dense("slow", "out", weight)]
    return with_parts({"slow": Integrator(24, voltage_decay=0.5)}, projections)


def quick_cycle():
    loop = [OneToOne("hidden", "inhibitory", 0.6), OneToOne("inhibitory", "hidden", -0.5, delay=1)]
    return with_parts({"inhibitory": LIF(24)}, loop)


def long_delays():
    weight = np.random.default_rng(0).normal(0, 0.1, (24, 20))
    return with_parts({}, [Delayed.from_dense("in", "hidden", weight, np.arange(20) * 5)])


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: classifier(current_decay=0.5), None),
        (lambda: classifier(current_decay=0.5, reset="value", reset_delay=False, reset_voltage=-0.3), None),
        (lambda: classifier(threshold=np.linspace(-0.2, 1, 24)), None),
        (adapting, "'hidden' no longer adapts: 'slow' was removed."),
        (filtering, "'slow' has lost its memory, and passes its input on at once."),
        (quick_cycle, "hidden -> inhibitory takes a step longer, since it is in a cycle."),
        (long_delays, "The delays of in -> hidden end at 62 steps, and not at 95."),
    ],
)
def test_each_network_gets_a_form_that_lava_runs(make, change):
    floats, changes = in_lava_form(make(), 4, N_STEPS)
    assert changes == ([change] if change else [])
    assert not lava_obstacles(grid.to_integers(grid.plan_grid(floats, 4, N_STEPS), 4))


def test_nothing_is_given_up_if_lava_could_not_run_the_result_either():
    relays = {f"relay{number}": LIF(24, voltage_decay=0, threshold=0.5) for number in range(64)}
    detour = [OneToOne(source, target) for source, target in pairwise(["hidden", *relays])]
    net = with_parts(relays, [*detour, Dense("relay63", "out", np.eye(4, 24))])  # the direct path must wait too long
    net = replace(net, populations={**net.populations, "hidden": LIF(24, refractory=3)})
    assert in_lava_form(net, 4, N_STEPS) == (net, [])


def test_outputs_without_names_keep_the_match_that_training_made(cli, tmp_path):
    labels = np.arange(200) % 2
    np.savez(tmp_path / "two.npz", x=spike_trains(np.array([3, 1])[labels]), y=labels, class_names=["3", "1"])
    replace(classifier(), classes=()).save(tmp_path / "net.snn")
    data = ("--data", tmp_path / "two.npz")
    trained = cli("train", "--pretrain", tmp_path / "net.snn", *data, "--epochs", 1, "--out", tmp_path / "a").data
    assert trained["fine_tuning"]["source_test_accuracy"] > 0.8
    assert cli("deploy", tmp_path / "a", *data).data["accuracy"] == pytest.approx(trained["test_accuracy"])


def test_classes_are_matched_by_name(tmp_path):
    labels = np.arange(200) % 2
    np.savez(tmp_path / "two.npz", x=spike_trains(np.array([3, 1])[labels]), y=labels, class_names=["right", "down"])
    with pytest.warns(spikerig.Notice, match="only 2 of the network's 4 classes"):
        run = spikerig.train(tmp_path / "two.npz", tmp_path / "a", pretrain=classifier(), epochs=1)
    assert run.info.fine_tuning["source_test_accuracy"] > 0.8
    assert run.network().classes == CLASSES

    with pytest.raises(spikerig.InputError, match="2 named classes, and the network has 4 outputs without names"):
        spikerig.train(tmp_path / "two.npz", tmp_path / "b", pretrain=replace(classifier(), classes=()))
    with pytest.raises(spikerig.InputError, match="the class 'right', which the network does not know"):
        spikerig.train(tmp_path / "two.npz", tmp_path / "b", pretrain=replace(classifier(), classes=list("abcd")))


@pytest.mark.filterwarnings("ignore::spikerig.Notice")
def test_still_pictures_train_a_convolution_from_a_nir_file(cli, tmp_path):
    rng = np.random.default_rng(0)
    populations = {
        "in": Input((1, 8, 8), kind="values", high=16, scale=1 / 16),
        "conv": LIF((8, 4, 4), voltage_decay=0.5),
        "out": Graded(10),
    }
    projections = [
        Conv("in", "conv", rng.normal(0.2, 0.5, (8, 1, 3, 3)), stride=2, padding=1),
        Dense("conv", "out", rng.normal(0, 0.1, (10, 128))),
    ]
    spikerig.export(Network(populations, projections, "out", steps=3), tmp_path / "net.nir", dt=1e-3)
    options = ("--dt", 1e-3, "--bits", 4, "--epochs", 3, "--rate", 0.03, "--out", tmp_path / "run")
    answer = cli("train", "--pretrain", tmp_path / "net.nir", "--data", "digits", *options)
    assert answer.data["fine_tuning"]["source_test_accuracy"] < 0.3
    assert answer.data["test_accuracy"] > 0.8


def test_real_targets_keep_their_units(tmp_path):
    x = spike_trains(np.arange(200) % 4)
    np.savez(tmp_path / "rates.npz", x=x, targets=50.0 * x[:, :, :2])
    weight = np.random.default_rng(0).normal(0, 10, (2, 20)) + 50 * np.eye(2, 20)
    net = Network({"in": Input(20), "out": Graded(2)}, [Dense("in", "out", weight)], "out", readout="each")
    run = spikerig.train(tmp_path / "rates.npz", tmp_path / "run", pretrain=net, epochs=20, rate=0.03)
    assert run.info.fine_tuning["source_test_accuracy"] < 0.5
    assert (run.info.measure, run.info.test_accuracy > 0.95) == ("r2", True)


def plastic():
    return with_parts({}, [STDP("hidden", "hidden", [0.1], pre=[0], post=[1], limit=1, name="hebb", delay=1)])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (plastic, {}, "'hebb' learns by STDP"),
        (lambda: with_parts({"more": Input(4)}, [OneToOne("more", "out")]), {}, "the network has several"),
        (lambda: Network({"in": Input(20), "out": LIF(20)}, [OneToOne("in", "out")], "out"), {}, "no weights to learn"),
        (classifier, {"width": 8}, "--width does not apply"),
        (classifier, {"flip": True}, "are for still pictures"),
        (classifier, {"dt": 1.0}, "--dt applies only to a network's file"),
        (lambda: "missing.snn", {}, "missing.snn"),
        (lambda: None, {"keep_neurons": True}, "--keep-neurons applies only if"),
    ],
)
def test_what_cannot_be_fine_tuned_is_refused(make, options, message, data, tmp_path):
    with pytest.raises((spikerig.InputError, spikerig.UnsupportedError), match=message):
        spikerig.train(data, tmp_path / "run", pretrain=make(), **options)


def test_a_layer_that_rounds_badly_is_given_no_more_room_than_the_chip_has():
    rng = np.random.default_rng(0)
    port = Input(64, kind="values", high=16, scale=1 / 16)
    populations = {"in": port, "out": LIF(64, voltage_decay=0.9, reset="subtract")}
    net = Network(populations, [Dense("in", "out", rng.normal(0, 0.2, (64, 64)))], "out", steps=4)
    assert grid.to_integers(grid.plan_grid(net, 4, 4), 4).integer
