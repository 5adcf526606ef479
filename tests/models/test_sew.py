import copy

import numpy as np
import pytest
import torch
from networks import images, sew
from spikingjelly.activation_based import neuron, surrogate

import spikerig
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.models.architectures.sew.layers import fold_batch_norm
from spikerig.models.architectures.sew.model import SewResNet
from spikerig.models.kernels import triton_neuron, winograd
from spikerig.models.kernels.fused_neuron import fire
from spikerig.models.kernels.portable_neuron import fire_portably
from spikerig.models.kernels.training_neuron import TrainingNeuron
from spikerig.models.quantization.compensation import Correlations
from spikerig.models.quantization.rounding import to_grid

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
FUSED = {"cpu": fire, "cuda": triton_neuron.fire}


def stock_neuron(decay, sigmoid):
    options = {"surrogate_function": (surrogate.Sigmoid if sigmoid else surrogate.ATan)(), "detach_reset": True}
    node = neuron.IFNode(**options) if decay == 1 else neuron.LIFNode(2.0, decay_input=False, **options)
    return lambda drive: torch.stack([node(x) for x in drive.expand(5, *drive.shape[1:])])


def assert_same_gradients(ours, theirs, inputs, tolerance=1e-4):
    upstream = torch.randn_like(ours)
    for a, b in zip(*(torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs)), strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * float(b.abs().max()))


@pytest.mark.parametrize("path", ["fused", "cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize(
    ("decay", "sigmoid", "n_steps"), [(1, False, 5), (0.5, False, 1), (0.5, True, 5), (1, True, 1)]
)
def test_the_fused_neuron_has_spikingjellys_spikes_and_gradients(path, decay, sigmoid, n_steps):
    torch.manual_seed(0)
    shapes, device = [(n_steps, 3, 150, 12), (12,), (5, 3, 150, 12)], path.replace("fused", "cpu")
    x, bias, shortcut = inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    kind = TrainingNeuron(5, decay, sigmoid)
    ours = fire_portably(x + bias, kind, shortcut) if path == "cpu" else FUSED[device](x, bias, kind, shortcut)
    theirs = stock_neuron(decay, sigmoid)(x + bias) + shortcut
    assert torch.equal(ours, theirs)
    assert_same_gradients(ours, theirs, inputs)


@pytest.mark.parametrize("path", ["fused", "cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("decay", [1, 0.5])
def test_a_rate_is_the_mean_of_spikingjellys_spikes(path, decay):
    torch.manual_seed(0)
    shapes, device = [(1, 3, 150, 12), (12,), (1, 3, 150, 12)], path.replace("fused", "cpu")
    x, bias, shortcut = inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    kind = TrainingNeuron(5, decay, gives_rate=True)
    ours = fire_portably(x + bias, kind, shortcut) if path == "cpu" else FUSED[device](x, bias, kind, shortcut)
    theirs = stock_neuron(decay, sigmoid=False)(x + bias).mean(0) + shortcut
    torch.testing.assert_close(ours, theirs)
    assert_same_gradients(ours, theirs, inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("n_steps", [1, 5])
def test_the_fused_batch_norm_is_torchs(n_steps, device):
    torch.manual_seed(0)
    x = (torch.randn(n_steps, 4, 9, 9, 6, device=device) + 5).requires_grad_()
    bn = torch.nn.BatchNorm2d(6, device=device)
    torch.nn.init.uniform_(bn.weight, 0.5, 2)
    twin = copy.deepcopy(bn)
    twin.weight, twin.bias = bn.weight, bn.bias
    ours = FUSED[device](x, bn, TrainingNeuron(5, 0.5))
    theirs = stock_neuron(0.5, False)(twin(x.flatten(0, 1).movedim(3, 1)).movedim(1, 3).reshape(x.shape))
    assert torch.equal(ours, theirs)
    assert_same_gradients(ours, theirs, [x, bn.weight, bn.bias], 1e-3)
    torch.testing.assert_close(bn.state_dict(), twin.state_dict())


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2)])
@pytest.mark.parametrize("shape", [(1, 1, 1, 16), (3, 7, 10, 48), (21, 16, 16, 16)])
def test_winograds_convolution_is_torchs(shape, size, stride):
    torch.manual_seed(0)
    x, weight = inputs = [torch.randn(each, requires_grad=True) for each in (shape, (32, shape[3], size, size))]
    ours = winograd.convolve(x, weight, stride)
    theirs = torch.nn.functional.conv2d(x.movedim(3, 1).double(), weight.double(), None, stride, size // 2)
    torch.testing.assert_close(ours, theirs.movedim(1, 3).float(), rtol=0, atol=1e-3)
    assert_same_gradients(ours, theirs.movedim(1, 3).float(), inputs)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2)])
@pytest.mark.parametrize("shape", [(1, 1, 1, 32), (3, 7, 10, 96), (21, 16, 16, 64)])
def test_winograds_convolution_in_bfloat16_is_within_two_percent(shape, size, stride):
    torch.manual_seed(0)
    x, weight = inputs = [torch.randn(each, requires_grad=True) for each in (shape, (64, shape[3], size, size))]
    rough, exact = (winograd.convolve(x, weight, stride, allows_bfloat16) for allows_bfloat16 in (True, False))
    assert torch.equal(rough, exact) != winograd.MULTIPLIES_PAIRS
    upstream = torch.randn_like(exact)
    for ours, right in zip(*((y, *torch.autograd.grad(y, inputs, upstream)) for y in (rough, exact)), strict=True):
        assert (ours - right).norm() <= 0.02 * right.norm()


def test_compensated_rounding_keeps_a_layers_output_nearer():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(1, 1, (50, 2, 6, 5, 1)) + rng.normal(0, 0.3, (50, 2, 6, 5, 7)), rng.normal(size=(4, 6, 3, 3))
    rounded, lost = Correlations.measure(spikerig.Conv("a", "b", weight, padding=1), x).round(weight, 2.0, 3)
    assert np.array_equal(rounded, to_grid(rounded, 2.0, 3))

    def error(w, bias=None):
        arrays = (None if a is None else torch.tensor(a) for a in (x.reshape(100, 6, 5, 7), w - weight, bias))
        return torch.nn.functional.conv2d(*arrays, padding=1).square().mean()

    assert error(rounded, lost) < 0.7 * error(to_grid(weight, 2.0, 3))


@pytest.mark.parametrize(
    ("model", "join", "kind", "steps"),
    [
        *[("sew-small", join, kind, 3) for join in ("add", "and", "iand") for kind in ("if", "lif")],
        ("sew18", "add", "lif", 1),
        ("sew34", "add", "if", 2),
        ("sew50", "iand", "lif", 6),
    ],
)
def test_evaluation_mode_is_the_exported_network(model, join, kind, steps):
    module, x = sew(join, kind, model, steps=steps), images((2, 7, 10))
    net = module.integer_network()
    recording, activity = spikerig.run(net, x, record="all"), module.activity(x)
    assert activity.keys() == net.neurons.keys()
    assert all(recording[name].any() for name in list(net.spiking)[:6])
    for name, values in activity.items():
        np.testing.assert_array_equal(recording[name], values, name)
    logits = recording.output.mean(axis=1) / net["head"].gain
    np.testing.assert_allclose(module(torch.tensor(x)).numpy(), logits, rtol=1e-5)


@pytest.mark.parametrize("kind", ["if", "lif"])
def test_a_layer_trains_alike_in_plain_torch(kind):
    layer, x = sew(neuron=kind).stem.train(), torch.randn(1, 4, 7, 10, 2, generator=torch.Generator().manual_seed(0))
    fused = layer(x)
    for _ in range(2):  # float64 has no fused kernel, and must leave no state behind
        assert torch.equal(layer.double()(x.double()).float(), fused)
    assert fused.any()


@pytest.mark.parametrize("bits", [3, 8])
def test_training_on_the_grid_uses_the_weights_that_the_chip_will(bits):
    module = sew()
    module.bits = bits
    module.move_to_grid()
    with torch.no_grad():
        for weight in module.parameters():
            weight *= 0.97 if weight.ndim == 4 else 1.02  # the grid stays where it is as training goes on
    net = module.integer_network()
    snapped = {x.name: (fold_batch_norm(x.conv.weight.double(), x.bn)[0], x.grid) for x in module.layers}
    for name, (weight, grid) in (snapped | {"head": (module.head.weight, module.head_grid)}).items():
        steps = (grid.snap(weight) / grid.step).detach()
        np.testing.assert_allclose(steps, net.incoming[name][0].weight, atol=1e-3, err_msg=name)


def test_each_parameter_is_in_exactly_one_group():
    module = sew()
    grouped = [id(parameter) for group in module.parameter_groups() for parameter in group]
    assert sorted(grouped) == sorted(map(id, module.parameters()))


@pytest.mark.parametrize(("model", "millions"), [("sew18", 11.2), ("sew34", 21.3), ("sew50", 23.5)])
def test_the_deep_models_are_resnets(model, millions):
    with torch.device("meta"):
        module = SewResNet(SewConfig(model), spikerig.Input((3, 32, 32), kind="values"), list("0123456789"))
    assert round(sum(p.numel() for p in module.parameters()) / 1e6, 1) == millions


@CUDA
def test_cuda_trains_and_evaluates_as_the_cpu_does():
    module, x = sew("add", "lif"), images((2, 7, 10))
    expected = module.activity(x)
    for name, values in module.cuda().activity(x).items():
        np.testing.assert_array_equal(values, expected[name], name)
    module.train()(torch.tensor(x).cuda()).sum().backward()
    assert module.stem.conv.weight.grad.abs().sum() > 0
