"""`train --model rsnn`: each kind of label, the run that it leaves, and the commands that take that run."""

import json

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import spikerig
from spikerig.host.data.sequences import load_for
from spikerig.host.data.splits import Batch as Sequences
from spikerig.host.data.splits import Split
from spikerig.host.data.sweeps import save_sweeps
from spikerig.host.learning import journal
from spikerig.host.learning.batches import Batch, Batches
from spikerig.host.learning.budget import FLASH, N_SAMPLES_COUNTED, OPERATIONS, Budget
from spikerig.host.learning.losses import Loss
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.runs import Run
from spikerig.host.learning.scoring import Score
from spikerig.host.learning.sequence_augmentation import SequenceAugmentation
from spikerig.host.learning.trainer import Trainer
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.architectures.recurrent.lowering import Task
from spikerig.models.architectures.recurrent.model import RecurrentNet
from spikerig.models.chips import CHIPS
from spikerig.targets.lava.fit import fit

SMALL = {"model": "rsnn", "width": 48, "decay_groups": 2, "batch_size": 16}
PORTS = {
    "spikes": spikerig.Input(6),
    "counts": spikerig.Input((2, 3), kind="values", high=3, scale=2.5, counts=True),
    "values": spikerig.Input(6, kind="values", high=255, offset=100, scale=np.linspace(0.01, 0.02, 6)),
}


@pytest.fixture(scope="module")
def sweeps(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweeps") / "sweeps.npz"
    save_sweeps(path, n_samples=400)
    return path


@pytest.fixture(scope="module")
def run(sweeps):
    return spikerig.train(sweeps, sweeps.parent / "run", epochs=8, **SMALL)


def random_model(port, bits=8, longest_delay=5):
    """Return a model of two layers with groups of unequal sizes and real targets, and samples for it."""
    torch.manual_seed(0)
    config = RecurrentConfig(layers=2, width=22, decay_groups=3, memory=10, longest_delay=longest_delay)
    model = RecurrentNet(config, Task(port, n_outputs=2, readout="each"), bits)
    with torch.no_grad():
        for parameter in model.parameter_groups().biases:
            parameter += torch.rand_like(parameter) * 0.6
        model.head.mean += torch.tensor([3, -1])
        model.head.spread *= 2
    return model, np.random.default_rng(0).integers(0, port.high + 1, (4, 30, *port.shape)).astype(np.uint8)


@pytest.mark.parametrize("port", PORTS)
def test_the_float_network_is_the_model_that_trains(port):
    model, x = random_model(PORTS[port])
    expected = spikerig.run(model.float_network(), x, "reference").output
    assert expected[:, 10:].std(axis=1).min() > 0.01
    np.testing.assert_allclose(model(torch.tensor(x), by_step=True).detach().transpose(0, 1), expected, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("port", PORTS)
def test_on_the_grid_the_model_trains_with_the_chips_weights_and_evaluates_to_its_spikes(port, bits):
    model, x = random_model(PORTS[port], bits)
    model.move_to_grid()
    chip = model.integer_network()
    recording = spikerig.run(chip, x, "reference", record="all")
    for name, activity in model.activity(x).items():
        assert activity.any()
        np.testing.assert_array_equal(activity, recording[name])

    # Only the chip's truncation of its decays is missing in training, and that seldom moves an early spike.
    spikes = []
    model.layers[0].register_forward_hook(lambda *call: spikes.append(call[-1].detach().numpy()))
    model(torch.tensor(x))
    on_chip = np.concatenate([recording[f"layer1.{group}"] for group in (1, 2, 3)], axis=-1)
    assert (spikes[0] != on_chip)[:, :8].mean() < 0.005


def test_the_grid_stays_put_where_the_current_would_overflow():
    model, _ = random_model(spikerig.Input(2000, kind="values", high=255, scale=0.02))
    model.move_to_grid()
    assert model.clip["layer1.1"] > 2 * model.layers[0].values().recurrent_weight[:7].abs().max()
    gain = model.integer_network()["layer1.1"].gain
    model.layers[0].input_weight.data *= 1.05
    assert model.integer_network()["layer1.1"].gain == gain


def test_a_model_adopts_the_weights_of_a_network():
    model, x = random_model(PORTS["values"])
    net = model.float_network()
    for parameter in (model.layers[0].input_weight, model.layers[1].log_gains, model.layers[1].bias, model.head.weight):
        parameter.data *= 0.3
    model.adopt(net, clip=None)
    np.testing.assert_allclose(spikerig.run(model.float_network(), x).output, spikerig.run(net, x).output, atol=1e-4)


def test_it_learns_the_order_of_spikes_and_fits_the_chip(run, sweeps, cli):
    net = run.network()
    assert run.info.test_accuracy > 0.9
    assert (net.integer, net.readout, net.classes) == (True, "sum", ("rising", "falling", "peak", "dip"))
    assert all(neurons.voltage_decay.size == neurons.current_decay.size == 1 for neurons in net.neurons.values())
    assert fit(net, CHIPS["loihi2"]).fits
    assert list((run.folder / "tensorboard").iterdir())
    assert cli("deploy", run.folder, "--data", sweeps).data["accuracy"] == run.info.test_accuracy
    assert cli("conform", run.folder, "--against", "torch", "--data", sweeps, "--limit", 8).data["conforms"]


def test_it_labels_each_step_and_ignores_steps_without_a_label(tmp_path, cli):
    """A step's class is the channel that spiked last."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=(200, 8)).repeat(6, axis=1)
    x = np.eye(3, dtype=np.uint8)[y] * (np.arange(48) % 6 == 0)[:, None]
    y[:, ::6] = -1
    np.savez(tmp_path / "steps.npz", x=x, y=y)
    options = ("--model", "rsnn", "--layers", 1, "--width", 32, "--epochs", 12, "--batch-size", 16)
    answer = cli("train", "--data", tmp_path / "steps.npz", *options, "--out", tmp_path / "run").data
    assert (answer["readout"], answer["measure"]) == ("each", "accuracy")
    assert answer["test_accuracy"] > 0.9
    assert "48 steps" in answer["axes"]


@pytest.mark.parametrize("each_step", [True, False])
def test_it_estimates_real_targets_in_their_own_units(each_step, tmp_path):
    rng = np.random.default_rng(0)
    level = rng.uniform(-1, 1, (300, 1, 1)) + np.zeros((1, 24, 1))
    y = 500 + 40 * level
    y[:, :6] = np.nan
    np.savez(tmp_path / "real.npz", x=level + rng.normal(0, 0.1, (300, 24, 2)), y=y if each_step else y[:, -1])
    run = spikerig.train(tmp_path / "real.npz", tmp_path / "run", epochs=6, **SMALL)
    assert (run.info.measure, run.network().readout) == ("r2", "each" if each_step else "last")
    assert run.info.test_accuracy > 0.9
    evolved = spikerig.evolve(run, tmp_path / "evolved", generations=1)
    assert evolved.info.validation_accuracy >= run.info.validation_accuracy


@pytest.mark.parametrize("options", [{}, {"bits": 4, "members": 4}])
def test_evolve_takes_a_recurrent_run(run, options, tmp_path):
    evolved = spikerig.evolve(run.folder, tmp_path, generations=1, **options)
    assert evolved.info.test_accuracy > 0.85
    assert evolved.model().integer_network() == evolved.network()
    assert evolved.network().encoder == run.network().encoder


@pytest.mark.parametrize(("option", "cost"), [("max_operations", OPERATIONS), ("max_flash", FLASH)])
def test_evolve_prunes_a_recurrent_run(run, sweeps, option, cost, tmp_path):
    _, validation = load_for(run.network(), str(sweeps)).hold_out(run.info.seed)
    counter = Budget({cost: 1}, validation.x[:N_SAMPLES_COUNTED])
    limit = int(0.9 * counter.costs(run.network())[cost])
    evolved = spikerig.evolve(run, tmp_path, generations=1, members=4, **{option: limit})
    assert counter.costs(evolved.network())[cost] <= limit
    assert evolved.info.test_accuracy > 0.8
    assert evolved.network().encoder == run.network().encoder


@pytest.mark.parametrize("step", [20, 140])
def test_an_interrupted_run_resumes_to_the_same_network(run, sweeps, step, tmp_path, monkeypatch):
    train_step = Trainer.train_step

    def interrupted(trainer):
        if trainer.step == min(step, trainer.n_steps - 2):  # the later one is on the grid
            raise KeyboardInterrupt
        train_step(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(journal, "SAVE_EVERY", 0 if step > 20 else 99)
        patch.setattr(Trainer, "train_step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            spikerig.train(sweeps, tmp_path, epochs=8, **SMALL)
    assert spikerig.train(sweeps, tmp_path, epochs=8, **SMALL).network() == run.network()


def test_a_run_goes_on_from_another(run, sweeps, tmp_path):
    tuned = spikerig.train(sweeps, tmp_path, pretrain=run.folder, bits=4, epochs=2)
    assert tuned.info.config == run.info.config
    assert tuned.info.test_accuracy > 0.85


def test_a_run_keeps_its_groups_for_evolve(sweeps, tmp_path, cli):
    np.savez(tmp_path / "grouped.npz", **np.load(sweeps), speaker=np.arange(400) // 40)
    options = ("--model", "rsnn", "--width", 8, "--epochs", 1, "--group", "speaker", "--test-group", 3)
    assert cli("train", "--data", tmp_path / "grouped.npz", *options, "--out", tmp_path / "a").code == 0
    assert json.loads((tmp_path / "a" / "run.json").read_text())["grouping"] == {"by": "speaker", "test": ["3"]}
    answer = cli("evolve", tmp_path / "a", "--generations", 1, "--out", tmp_path / "b").data
    assert answer["test_accuracy_before"] == Run.open(tmp_path / "a").info.test_accuracy


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": "rsnn", "join": "and"}, "--join does not apply to the model rsnn"),
        ({"layers": 2}, "--layers does not apply to the model sew-small"),
        ({"model": "rsnn", "epoch": 2}, "Did you mean 'epochs'"),
        ({"model": "rsnn", "flip": True}, "are for SEW ResNets"),
        ({"model": "rsnn", "step_ms": 5}, "--step-ms does not apply"),
        ({"model": "rsnn", "longest_delay": 63}, "62"),
        ({"model": "rsnn", "width": 2}, "too small for 4 decay groups"),
    ],
)
def test_options_that_would_do_nothing_are_refused(sweeps, options, complaint, tmp_path):
    with pytest.raises(spikerig.InputError, match=complaint):
        spikerig.train(sweeps, tmp_path, **options)


@pytest.mark.parametrize("readout", ["sum", "max", "last", "each"])
@pytest.mark.parametrize("labels", [np.array([0, 1]), np.array([[0.5, 2], [1, np.nan]], np.float32)])
def test_padding_does_not_change_the_loss(readout, labels):
    loss = Loss(Split(np.zeros((2, 5, 1)), labels), Recipe(), readout)
    output = torch.randn(5, 2, 2, requires_grad=True)
    loss(output, Batch(output, torch.tensor(labels), lengths=torch.tensor([3, 5]))).backward()
    assert output.grad.isfinite().all()
    assert output.grad[:3, 0].any()
    assert not output.grad[3:, 0].any()


def test_a_pass_over_clips_takes_each_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(1, 100, 128)
    split = Split(np.zeros((128, 99, 1)), np.arange(128), lengths)
    batches = Batches(split, np.arange(128), Recipe(batch_size=16), 128, torch.device("cpu"), None)
    drawn = [batches.draw(step) for step in range(8)]
    assert sorted(torch.cat([batch.targets for batch in drawn]).tolist()) == list(range(128))
    assert sum(batch.samples.numel() for batch in drawn) < 1.4 * lengths.sum()


def test_stretching_time_takes_the_labels_of_the_steps_along():
    steps = np.tile(np.arange(20), (8, 1))
    batch = Sequences(steps[..., None], steps, np.full(8, 15))
    x, y, lengths = SequenceAugmentation(stretch=0.3).apply(batch, np.random.default_rng(0))
    assert lengths.min() < 15 < lengths.max() == x.shape[1]
    assert (x[..., 0] == y).all()
    assert y.max() == 14


def test_a_gain_is_judged_by_samples_and_not_by_their_steps():
    """One sample of four gains all of its 100 steps, which is no evidence."""
    split = Split(np.zeros((4, 100, 1)), np.zeros((4, 100), int))
    right = np.tile([1.0, 0], (100, 1))
    gain = Score([right] * 4, split).gain_over(Score([right] * 3 + [-right], split))
    assert (gain.mean, gain.is_noise) == (pytest.approx(0.25), True)


def test_two_processes_train_it_and_log_its_curves(sweeps, torchrun, tmp_path):
    options = ("--model", "rsnn", "--width", 48, "--decay-groups", 2, "--batch-size", 16, "--epochs", 8)
    assert torchrun("train", "--data", sweeps, *options, "--out", "run")["test_accuracy"] > 0.85
    losses = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("training/loss")
    assert len(losses) == 8
