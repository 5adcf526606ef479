import argparse
import os
import re

import numpy as np
import pytest
import torch
from spikingjelly.activation_based import functional, neuron
from spikingjelly.activation_based.model import sew_resnet
from torch import nn
from torch_models import EventSew, calibrated, run_module

import spikerig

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


def official(state):
    def wrapped(key):
        key = re.sub(r"(\d\.)(conv|bn)(\d)\.", lambda m: f"{m[1]}conv{m[3]}.module.{int(m[2] == 'bn')}.", key)
        return key.replace("downsample.", "downsample.0.module.")

    return {
        "model": {wrapped(key): x for key, x in state.items()},
        "args": argparse.Namespace(T=4),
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
