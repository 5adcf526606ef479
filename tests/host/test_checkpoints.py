import argparse
import os
import re
from pathlib import Path

import numpy as np
import pytest
import snntorch
import torch
from spikingjelly.activation_based import functional, layer, neuron
from spikingjelly.activation_based.model import sew_resnet, spiking_resnet
from torch import nn
from torch_models import EventSew, calibrated, run_module

import spikerig
from spikerig import InputError, Notice
from spikerig.models.importers.checkpoints import read_checkpoint
from spikerig.models.importers.state_dicts import load_state

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 3, 32, 32), np.uint8)
NORMALISED = torch.tensor((PIXELS / 255 - np.reshape([0.5, 0.4, 0.3], (3, 1, 1))) / 0.25).float()
DESCRIBED = ("--steps", 2, "--shape", "3,32,32", "--mean", "0.5,0.4,0.3", "--std", "0.25")


def stock(block=sew_resnet.BasicBlock, join="ADD", node=neuron.IFNode, small_stem=False, **options):
    torch.manual_seed(0)
    module = sew_resnet.SEWResNet(block, [2, 1, 1, 1], 4, cnf=join, spiking_neuron=node, **options)
    if small_stem:
        module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    functional.set_step_mode(module, "s")
    return calibrated(module, NORMALISED, 2)


def official(state, **arguments):
    def wrapped(key):
        key = re.sub(r"(\d\.)(conv|bn)(\d)\.", lambda m: f"{m[1]}conv{m[3]}.module.{int(m[2] == 'bn')}.", key)
        return key.replace("downsample.", "downsample.0.module.")

    return {
        "model": {wrapped(key): x for key, x in state.items()},
        "args": argparse.Namespace(**{"T": 2} | arguments),
        "epoch": 3,
    }


def cade(state):
    return {f"module.{key}": x for key, x in state.items()} | {"module.project1.conv.0.weight": torch.ones(2)}


@pytest.mark.parametrize(
    ("make", "layout", "join", "kind"),
    [
        (lambda: stock(join="IAND"), official, "iand", "if"),
        (lambda: stock(sew_resnet.Bottleneck, "IAND", neuron.LIFNode), dict, "iand", "lif-decay-input"),
        (lambda: stock(node=neuron.LIFNode, decay_input=False, small_stem=True), cade, "add", "lif"),
    ],
)
def test_each_key_layout_gives_the_models_own_output(make, layout, join, kind, cli, tmp_path):
    module = make()
    torch.save(layout(module.state_dict()), tmp_path / "c.pth")
    answer = cli(
        "export",
        tmp_path / "c.pth",
        "--join",
        join,
        "--neuron",
        kind,
        *DESCRIBED,
        "--out",
        tmp_path / "n.snn",
    )
    assert answer.code == 0, answer.stderr
    expected = run_module(module, NORMALISED, 2)
    assert expected.std(axis=0).max() > 1e-3
    np.testing.assert_allclose(spikerig.run(spikerig.load(tmp_path / "n.snn"), PIXELS).output, expected, atol=1e-5)


def test_nothing_is_guessed_and_keys_that_do_not_match_are_listed(cli, tmp_path):
    state = stock().state_dict()
    state["layer2.0.extra"] = state.pop("layer2.0.bn1.bias")
    torch.save(state, tmp_path / "c.pth")
    command = ("export", tmp_path / "c.pth", "--out", tmp_path / "n.snn")
    assert "give --join, --neuron, --shape, --mean, --std, --steps" in cli(*command).stderr
    answer = cli(*command, "--join", "add", "--neuron", "if", *DESCRIBED)
    assert answer.code == 2
    assert "missing: layer2.0.bn1.bias; unexpected: layer2.0.extra" in answer.stderr


@pytest.fixture(scope="module")
def iand():
    return stock(join="IAND")


def export(cli, folder, contents, *options):
    torch.save(contents, folder / "c.pth")
    return cli("export", folder / "c.pth", *options, "--out", folder / "n.snn")


def test_the_join_and_the_steps_come_from_the_file(iand, cli, tmp_path):
    answer = export(cli, tmp_path, official(iand.state_dict(), connect_f="IAND"), *DESCRIBED[2:])
    assert answer.code == 0, answer.stderr
    assert answer.data["from_file"] == {"join": "iand", "steps": 2}
    assert answer.data["assumed"] == {"neuron": "if", "mean": [0.5, 0.4, 0.3], "std": [0.25]}
    output = spikerig.run(spikerig.load(tmp_path / "n.snn"), PIXELS).output
    np.testing.assert_allclose(output, run_module(iand, NORMALISED, 2), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"connect_f": "ADD"}, "join 'add' (args.connect_f)"),
        ({"model": "spiking_resnet18", "connect_f": None}, "Spiking ResNet"),
    ],
)
def test_options_that_contradict_the_file_are_refused(arguments, message, iand, cli, tmp_path):
    contents = official(iand.state_dict(), **arguments)
    answer = export(cli, tmp_path, contents, "--join", "iand", "--neuron", "if", *DESCRIBED)
    assert answer.code == 2
    assert message in answer.stderr
    assert not (tmp_path / "n.snn").exists()


def test_other_steps_than_those_of_training_are_named(iand, cli, tmp_path):
    answer = export(cli, tmp_path, official(iand.state_dict(), connect_f="IAND", T=4), *DESCRIBED)
    assert "trained with 4 steps (args.T), and will run for 2" in answer.stderr
    assert answer.data["assumed"]["steps"] == spikerig.load(tmp_path / "n.snn").steps == 2


def test_a_factory_that_contradicts_the_file_is_refused(iand, cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from spikingjelly.activation_based import neuron\n"
        "from spikingjelly.activation_based.model.sew_resnet import BasicBlock, SEWResNet\n"
        "def build():\n"
        "    return SEWResNet(BasicBlock, [2, 1, 1, 1], 4, cnf='ADD', spiking_neuron=neuron.IFNode)\n"
    )
    contents = {"model": iand.state_dict(), "args": {"connect_f": "IAND"}}
    answer = export(cli, tmp_path, contents, "--model", f"{tmp_path / 'mine.py'}:build", *DESCRIBED)
    assert answer.code == 2
    assert "--model builds 'add'" in answer.stderr


def resnet(node):
    """A ResNet that adds its shortcut before the last ReLU or neuron, with torchvision's keys."""
    torch.manual_seed(0)
    module = spiking_resnet.SpikingResNet(spiking_resnet.BasicBlock, [2, 1, 1, 1], 4, spiking_neuron=node)
    return calibrated(module, NORMALISED, 2)


@pytest.mark.parametrize(
    ("make", "join", "message"),
    [
        (lambda: resnet(nn.ReLU), "add", "for a ReLU ResNet"),
        (lambda: resnet(neuron.IFNode), "add", "for a Spiking ResNet"),
        (stock, "iand", "Give --join add"),
        (lambda: stock(join="AND"), "add", "Give --join and"),
    ],
)
def test_the_batch_norms_give_another_kind_of_resnet_away(make, join, message, cli, tmp_path):
    answer = export(cli, tmp_path, make().state_dict(), "--join", join, "--neuron", "if", *DESCRIBED)
    assert answer.code == 2
    assert message in answer.stderr


def test_a_relu_resnet_that_says_so_is_refused_without_statistics(cli, tmp_path):
    module = spiking_resnet.SpikingResNet(spiking_resnet.BasicBlock, [1, 1, 1, 1], 4, spiking_neuron=nn.ReLU)
    contents = {"state_dict": module.state_dict(), "arch": "resnet10"}
    answer = export(cli, tmp_path, contents, "--join", "add", "--neuron", "if", *DESCRIBED)
    assert answer.code == 2
    assert "ReLU ResNet (resnet10)" in answer.stderr


@pytest.mark.parametrize(("shift", "code"), [(0, 0), (1, 1)])
def test_a_network_that_only_guesses_on_the_data_is_not_written(shift, code, iand, cli, tmp_path):
    answers = run_module(iand, NORMALISED, 2).sum(axis=1).argmax(axis=1)
    x = np.tile(PIXELS, (4, 1, 1, 1))
    y = np.tile((answers + shift) % 4, 4)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=np.arange(12) % 4, x_test=x, y_test=y)
    options = ("--join", "iand", "--neuron", "if", *DESCRIBED, "--data", tmp_path / "d.npz")
    answer = export(cli, tmp_path, iand.state_dict(), *options)
    assert (answer.code, answer.data["accuracy"]) == (code, 1 - shift)
    assert answer.data["fits_statistics"]
    assert (tmp_path / "n.snn").exists() == (code == 0)


def test_a_factory_builds_any_model(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch_models import EventSew\ndef build():\n    return EventSew(1, 4 * 2 * 3)\n"
    )
    frames = torch.poisson(torch.full((2, 5, 2, 4, 6), 0.8))
    module = calibrated(EventSew(1, 4 * 2 * 3), frames, None)
    torch.save({"net": module.state_dict()}, tmp_path / "c.pth")
    np.save(tmp_path / "x.npy", frames)
    options = ("--model", f"{tmp_path / 'mine.py'}:build", "--example", tmp_path / "x.npy")
    assert cli("export", tmp_path / "c.pth", *options, "--out", tmp_path / "n.snn").code == 0
    output = spikerig.run(spikerig.load(tmp_path / "n.snn"), frames.numpy()).output
    np.testing.assert_allclose(output.mean(axis=1), run_module(module, frames, None)[:, 0], atol=1e-6)


def test_a_checkpoint_never_runs_code(cli, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"model": Trap()}, tmp_path / "c.pth")
    answer = cli("export", tmp_path / "c.pth", "--out", tmp_path / "n.snn")
    assert (answer.code, "would run code" in answer.stderr) == (2, True)
    assert not (tmp_path / "sprung").exists()


def test_grouped_blocks_under_a_prefix(cli, tmp_path):
    module = stock(sew_resnet.Bottleneck, groups=2, width_per_group=2)
    state = {f"backbone.{key}": x for key, x in module.state_dict().items()}
    answer = export(cli, tmp_path, {"state_dict": state}, "--join", "add", "--neuron", "if", *DESCRIBED)
    assert answer.code == 0, answer.stderr
    output = spikerig.run(spikerig.load(tmp_path / "n.snn"), PIXELS).output
    np.testing.assert_allclose(output, run_module(module, NORMALISED, 2), atol=1e-5)


def event_layer(n_in, n_out, size):
    conv = layer.SeqToANNContainer(nn.Conv2d(n_in, n_out, size, padding=size // 2, bias=False), nn.BatchNorm2d(n_out))
    return nn.Sequential(conv, neuron.ParametricLIFNode(1.5, step_mode="m"))


class EventBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Sequential(event_layer(width, 3, 3), event_layer(3, width, 3))

    def forward(self, x):
        return x + self.conv(x)


class OfficialEventSew(nn.Module):
    """Has the keys of the SEW paper's networks for event cameras."""

    def __init__(self):
        super().__init__()
        pool = layer.SeqToANNContainer(nn.MaxPool2d(2))
        stages = [event_layer(2, 4, 1), EventBlock(4), pool, event_layer(4, 5, 3), EventBlock(5), pool]
        self.conv = nn.Sequential(*stages, nn.Flatten(2))
        self.out = nn.Linear(5 * 2 * 2, 3)

    def forward(self, x):
        return self.out(self.conv(x.transpose(0, 1)).mean(0))


def test_the_official_layout_for_event_cameras(cli, tmp_path):
    torch.manual_seed(0)
    frames = torch.poisson(torch.full((3, 5, 2, 8, 8), 0.8))
    module = calibrated(OfficialEventSew(), frames, None)
    np.save(tmp_path / "x.npy", frames)
    arguments = argparse.Namespace(model="SEWResNet", connect_f="ADD", T=5)
    answer = export(cli, tmp_path, {"model": module.state_dict(), "args": arguments}, "--example", tmp_path / "x.npy")
    assert answer.code == 0, answer.stderr
    functional.reset_net(module)
    expected = module(frames).detach().numpy()
    assert expected.std(axis=0).min() > 1e-3
    output = spikerig.run(spikerig.load(tmp_path / "n.snn"), frames.numpy()).output
    np.testing.assert_allclose(output.mean(axis=1), expected, atol=1e-6)

    arguments = argparse.Namespace(model="PlainNet", connect_f=None, T=5)
    contents = {"model": module.state_dict(), "args": arguments}
    assert "PlainNet" in export(cli, tmp_path, contents, "--join", "add", "--example", tmp_path / "x.npy").stderr


@pytest.mark.parametrize("options", [("--neuron", "if"), ("--model", "mine.py:build")])
def test_a_time_constant_that_nothing_uses_is_refused(options, cli, tmp_path):
    answer = export(cli, tmp_path, {"fc.weight": torch.ones(1)}, *options, "--tau", 3)
    assert (answer.code, "--tau" in answer.stderr) == (2, True)


def leaky(**options):
    return nn.Sequential(nn.Linear(3, 2), snntorch.Leaky(0.5, threshold=1, init_hidden=True, **options))


def loaded(contents, folder, model):
    torch.save(contents, folder / "c.pt")
    load_state(model, read_checkpoint(folder / "c.pt").state, folder / "c.pt")
    return model


def prefixed(prefix, state):
    return {prefix + key: x for key, x in state.items()}


class AttributeDict(dict):
    pass


class Settings:
    """Loading an instance in the usual way would leave a mark."""

    marks = ()

    def __init__(self):
        self.rate = 0.1

    def __setstate__(self, state):
        Settings.marks = ("was run",)


@pytest.mark.filterwarnings("ignore::spikerig.Notice")
@pytest.mark.parametrize(
    "save",
    [
        lambda state: {"state_dict": prefixed("model.", state), "hyper_parameters": AttributeDict(lr=0.1)},
        lambda state: {"state_dict": prefixed("net._orig_mod.", state) | {"loss.weight": torch.ones(2)}},
        lambda state: {
            "state_dict": prefixed("model.", state) | prefixed("ema.", {k: 0 * x for k, x in state.items()})
        },
        lambda state: {"run": {"snn": state, "optimizer": {"step": torch.ones(2)}}, "epoch": 3},
        lambda state: {"0": {"weight": state.pop("0.weight"), "bias": state.pop("0.bias")}, **state},
        lambda state: {**state, "epoch": 3, "best_loss": torch.tensor(np.inf)},
        lambda state: {"model_state_dict": state, "accuracy": np.float64(0.9), "out": Path("a"), "cfg": Settings()},
        lambda state: {**state, "1.mem": torch.full((64, 2), torch.nan)},
        lambda state: {key: x for key, x in state.items() if "graded" not in key and "reset" not in key},
    ],
)
def test_checkpoints_are_read_as_people_save_them(save, tmp_path):
    state = leaky().state_dict() | {"1.beta": torch.tensor([0.7, 0.8]), "1.threshold": torch.tensor(0.25)}
    model = loaded(save(dict(state)), tmp_path, leaky())
    for key, tensor in model.state_dict().items():
        assert torch.equal(tensor, state[key]), key
    assert not Settings.marks


class Trained(nn.Sequential):
    def __setstate__(self, state):
        Settings.marks = ("was run",)


@pytest.mark.parametrize("save", [lambda model: model, lambda model: {"model": model, "epoch": 3}])
def test_a_model_that_was_pickled_whole_gives_its_weights_without_running(save, tmp_path):
    trained = Trained(*leaky())
    trained[1].spike_grad = None  # a local function cannot be pickled
    trained[1].beta.fill_(0.25)
    trained[0].register_buffer("scratch", torch.ones(2), persistent=False)
    model = loaded(save(trained), tmp_path, leaky())
    for key, tensor in trained.state_dict().items():
        assert torch.equal(model.state_dict()[key], tensor), key
    assert not Settings.marks


def test_a_model_may_wrap_what_was_saved(tmp_path):
    state = leaky().state_dict()
    assert torch.equal(loaded(state, tmp_path, nn.ModuleDict({"net": leaky()}))["net"][0].weight, state["0.weight"])


def test_the_hidden_state_that_sinabs_saves_is_dropped(tmp_path):
    import sinabs.layers

    trained = nn.Sequential(nn.Linear(3, 2), sinabs.layers.IAF())
    trained(torch.rand(4, 5, 3))
    model = loaded(trained.state_dict(), tmp_path, nn.Sequential(nn.Linear(3, 2), sinabs.layers.IAF()))
    assert torch.equal(model[0].weight, trained[0].weight)
    assert not model[1].v_mem.numel()


def test_a_floor_that_the_sinabs_model_is_built_without_is_dropped_and_named(tmp_path):
    import sinabs.layers

    trained = nn.Sequential(nn.Linear(3, 2), sinabs.layers.IAF(min_v_mem=-1.0))
    with pytest.warns(Notice, match=r"trained with a floor under the voltage \(1\.min_v_mem\)"):
        model = loaded(trained.state_dict(), tmp_path, nn.Sequential(nn.Linear(3, 2), sinabs.layers.IAF()))
    assert torch.equal(model[0].weight, trained[0].weight)
    assert model[1].min_v_mem is None


def test_weights_outside_the_model_are_named(tmp_path):
    with pytest.warns(Notice, match=r"start with 'body\.', and not head\.weight"):
        loaded(prefixed("body.", leaky().state_dict()) | {"head.weight": torch.ones(2)}, tmp_path, leaky())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: leaky(reset_mechanism="zero").state_dict(), "reset_mechanism='zero' in '1', but --model builds 'sub"),
        (lambda: {"student": leaky().state_dict(), "teacher": leaky().state_dict()}, "several times"),
        (lambda: leaky().state_dict() | {"0.bias": torch.full((2,), torch.nan)}, "0.bias holds NaN"),
        (lambda: Settings(), r"would run code \(.*Settings\)"),
    ],
)
def test_a_checkpoint_that_is_not_plainly_the_models_is_refused(make, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        loaded(make(), tmp_path, leaky())
