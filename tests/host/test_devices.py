"""The code for GPUs, on the CPU with stand-ins. `test_gpu_training.py` needs a real one."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import networks
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from spikerig.host.data.datasets import Dataset, Split
from spikerig.host.learning.families import Sew
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.runs import Run
from spikerig.host.learning.trainer import Trainer
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.models.kernels import triton_neuron

TRAIN = ("train", "--data", "digits", "--model", "sew-tiny", "--width", 4, "--epochs", 1, "--batch-size", 256)
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins take the place of a GPU")


@pytest.fixture
def old_gpu(monkeypatch):
    """One GPU that torch lists, and that fails as one does for which torch has no kernels."""

    def fail():
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", fail)
    # Optimisers ask for the current stream, which a real GPU gives without running a kernel.
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: SimpleNamespace(is_capturing=lambda: False))


def test_a_gpu_that_torch_has_no_kernels_for_is_not_chosen(cli, old_gpu, tmp_path):
    answer = cli(*TRAIN, "--out", tmp_path / "a")
    assert answer.code == 0
    assert answer.stderr.count("no kernel image") == 1
    assert cli(*TRAIN, "--device", "cuda", "--out", tmp_path / "b").code == 3
    assert cli("deploy", tmp_path / "a", "--target", "cuda", "--data", "digits").code == 3


@pytest.mark.parametrize(("device", "code", "cause"), [("cuda:1", 3, "finds no GPU cuda:1"), ("gpu", 2, "cuda:N")])
def test_a_device_that_is_not_there_is_refused(cli, run_folder, tmp_path, device, code, cause):
    for words in (TRAIN, ("evolve", run_folder), ("reproduce", "cade")):
        answer = cli(*words, "--device", device, "--out", tmp_path / "out")
        assert answer.code == code
        assert cause in answer.stderr


def test_more_processes_than_gpus_are_refused(cli, old_gpu, tmp_path, monkeypatch):
    environment = {
        "TORCHELASTIC_RUN_ID": "1",
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "RANK": "0",
        "LOCAL_RANK": "0",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    answer = cli(*TRAIN, "--out", tmp_path)
    assert answer.code == 2
    assert "lower --nproc-per-node to 1" in answer.stderr


def test_autocast_does_not_round_weights_that_are_on_the_grid():
    model = networks.sew().train()
    model.move_to_grid()
    x = torch.tensor(networks.images((2, 7, 10)))
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), expected)


def test_a_gpu_convolves_without_tf32_in_full_precision():
    from spikerig.models.kernels.precision import full_precision

    with full_precision(torch.device("cuda")):
        assert torch.backends.cudnn.enabled
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_the_benchmark_times_each_of_spikingjellys_settings_once(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    training = importlib.import_module("training")
    settings = []

    def note_setting(peer, split, autocast):
        backends = {getattr(node, "backend", None) for node in peer.modules()}
        settings.append((peer.layout, hasattr(peer.body, "is_compiled"), *backends))

    monkeypatch.setattr(torch.nn.Module, "compile", lambda self: setattr(self, "is_compiled", True))
    monkeypatch.setattr(training, "stock_steps", note_setting)
    monkeypatch.setattr(training, "seconds", lambda job: 1.0)
    training.fastest_on_gpu(networks.sew(), None)
    assert len(settings) == len(set(settings)) == 4


def pictures():
    split = Split(np.random.default_rng(0).integers(256, size=(64, 3, 8, 8), dtype=np.uint8), np.arange(64) % 4)
    return Dataset(split, split, list("abcd"))


def move_shapes(model, device):
    """Give a model tensors on `device` that hold no values. `Module.to` cannot do that with fake tensors."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(torch.empty_strided(weight.shape, weight.stride(), device=device)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device=device))


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
@pytest.mark.parametrize("is_on_grid", [False, True])
def test_a_training_step_stays_on_the_gpu_and_never_reads_a_value(monkeypatch, optimizer, is_on_grid):
    """A fake CUDA tensor refuses to meet one on the CPU, and to give its value, for which a GPU would have to stop."""
    data = pictures()
    family = Sew(SewConfig("sew-tiny"))
    recipe = family.recipe_for(data, Recipe(50, batch_size=16, optimizer=optimizer, shift=2, flip=True, mixup=0.2))
    model = family.new_model(data, bits=8)
    if is_on_grid:
        model.move_to_grid()
    losses = []

    def backward(loss):  # autograd's own needs a driver
        losses.append(loss)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    # So do streams, graphs and Triton.
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority: None)
    monkeypatch.setattr(model, "has_fixed_pass", False)
    monkeypatch.setattr(triton_neuron, "suits", lambda x, neuron: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    monkeypatch.setattr(torch.distributions, "Beta", lambda *_: SimpleNamespace(sample=lambda: 0.7))  # on the CPU
    with FakeTensorMode(allow_non_fake_inputs=True):
        move_shapes(model, "cuda")
        trainer = Trainer(model, data.train, np.arange(64), recipe, family.augmentation(data))
        trainer.train_step()
        trainer.train_step()
        with pytest.raises(RuntimeError, match="device"):  # so a stray tensor would have been noticed
            losses[0][None] + torch.ones(1)
    assert [loss.device.type for loss in losses] == ["cuda", "cuda"]


def test_a_backward_pass_away_from_the_cpu_reaches_every_parameter():
    data = pictures()
    model = Sew(SewConfig("sew50", width=4)).new_model(data, bits=8).train().to("meta")
    model(torch.tensor(data.train.x[:4], device="meta")).sum().backward()
    assert {parameter.grad.device.type for parameter in model.parameters()} == {"meta"}


def test_the_gpus_jobs_go_on_where_the_last_call_stopped(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    gpu = importlib.import_module("gpu")
    recipe = "--model sew-tiny --width 4 --batch-size 1024"
    words = ["--data", "digits", "--folder", str(tmp_path), "--device", "cpu", "--recipe", recipe]
    words += ["--training-minutes", "0.01"]

    assert not gpu.work(gpu.parse([*words, "--minutes", "0.001"]))
    assert "ran out during the trial" in capsys.readouterr().out
    assert gpu.work(gpu.parse(words))
    assert "Conforms." in capsys.readouterr().out
    assert Run.open(tmp_path / "run").info.training[-1]["epoch"] == gpu.epochs_that_fit(tmp_path / "trial", 0.01)
    assert gpu.work(gpu.parse([*words, "--minutes", "0.001"]))
