"""Training on a real GPU. `make gpu` runs these, and `test_devices.py` has what can be checked without one."""

import numpy as np
import pytest
import torch

import spikerig
from spikerig.host.data.datasets import load_data
from spikerig.host.learning.families import Sew
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.trainer import Trainer
from spikerig.models.architectures.sew.config import SewConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def trained_weights(replays, **settings):
    data = load_data("digits")
    family = Sew(SewConfig("sew-tiny"))
    recipe = family.recipe_for(data, Recipe(epochs=3, quick_epochs=1, shift=1, **settings))
    torch.manual_seed(0)
    model = family.new_model(data, bits=8).cuda()
    model.has_fixed_pass = replays
    trainer = Trainer(model, data.train, np.arange(1000), recipe, family.augmentation(data))
    for _ in range(trainer.n_steps):
        trainer.train_step()
    assert (trainer._replay is not None) == replays
    return model.state_dict()


@pytest.mark.parametrize("settings", [{}, {"mixup": 0.2, "optimizer": "sgd", "time_weights": (1, 1, 2, 4)}])
def test_replaying_cuda_graphs_changes_no_weight(settings, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    torch.testing.assert_close(trained_weights(True, **settings), trained_weights(False, **settings), rtol=0, atol=0)


def test_a_run_from_cuda_learns_evolves_and_conforms(tmp_path):
    run = spikerig.train("digits", tmp_path / "a", model="sew-tiny", device="cuda")
    assert run.info.test_accuracy > 0.95
    evolved = spikerig.evolve(run, tmp_path / "b", bits=4, generations=2, device="cuda")
    assert evolved.info.test_accuracy > 0.9
    assert spikerig.conform(evolved.network(), load_data("digits").test.x[:16], "cuda").conforms


def test_a_network_is_fine_tuned_on_cuda(tmp_path):
    start = spikerig.train("digits", tmp_path / "a", model="sew-tiny", epochs=3, device="cuda").float_network()
    tuned = spikerig.train("digits", tmp_path / "b", pretrain=start, epochs=2, bits=4, device="cuda")
    assert tuned.info.test_accuracy > 0.85


def test_a_recurrent_network_learns_on_cuda(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    signals = rng.normal(size=(200, 12, 4)) + 2 * labels[:, None, None] * [1, -1, 0, 0]
    np.savez(tmp_path / "signals.npz", x=signals.astype(np.float32), y=labels)
    run = spikerig.train(tmp_path / "signals.npz", tmp_path / "a", model="rsnn", width=16, epochs=8, device="cuda")
    assert run.info.test_accuracy > 0.85
