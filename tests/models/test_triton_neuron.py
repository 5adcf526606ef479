"""The GPU's neurons without a GPU. Triton interprets them on the CPU, and compiles them for an H100."""

import os
import subprocess
import sys

import pytest
import torch

from spikerig.models.kernels import triton_neuron

triton = pytest.importorskip("triton")

COMPARISON = """
import copy, torch
from spikerig.models.kernels import fused_neuron, triton_neuron
from spikerig.models.kernels.training_neuron import TrainingNeuron

def results(fire, x, bn, neuron, shortcut, upstream, uses_statistics):
    bn = copy.deepcopy(bn)
    spikes = fire(x, bn if uses_statistics else bn.bias, neuron, shortcut)
    inputs = [x, bn.bias, bn.weight] if uses_statistics else [x, bn.bias, shortcut]
    return spikes, torch.autograd.grad(spikes, inputs, upstream), bn.state_dict()

torch.manual_seed(0)
triton_neuron._MAX_SUMMING_PROGRAMS = 4  # so that each takes several tiles
for n_input_steps, neuron in [
    (1, TrainingNeuron(4, 0.5)),
    (3, TrainingNeuron(3, 1, uses_sigmoid=True)),
    (1, TrainingNeuron(4, 1, gives_rate=True)),
]:
    for uses_statistics in False, True:
        x = (torch.randn(n_input_steps, 3, 5, 3, 70) + 1).requires_grad_()
        bn = torch.nn.BatchNorm2d(70)
        torch.nn.init.uniform_(bn.weight, 0.5, 2)
        upstream = torch.randn(neuron.n_output_steps, *x.shape[1:])
        shortcut = None if uses_statistics else torch.randn_like(upstream).requires_grad_()
        arguments = x, bn, neuron, shortcut, upstream, uses_statistics
        expected = results(fused_neuron.fire, *arguments)
        torch.testing.assert_close(results(triton_neuron.fire, *arguments), expected, rtol=0, atol=2e-4)
"""


def test_they_give_the_cpus_spikes_gradients_and_statistics():
    """Triton chooses its interpreter as it loads, so this needs a process of its own."""
    subprocess.run([sys.executable, "-c", COMPARISON], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize("name", ["forward", "backward", "through_batch_norm"])
def test_they_compile_for_a_gpu(name):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from spikerig.models.kernels import triton_loops

    kernel = getattr(triton_loops, name)
    values = {"n_steps": 4, "is_constant": False, "uses_sigmoid": True, "gives_rate": False}
    constants = {parameter.name: values[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
    types = {parameter.name: parameter.annotation_type or "*bf16" for parameter in kernel.params}
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


def test_without_a_c_compiler_they_are_passed_over_with_a_warning(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(triton_neuron, "fire", fail)
    with pytest.warns(UserWarning, match="C compiler"):
        assert not triton_neuron._triton_works.__wrapped__(torch.device("cpu"))
