import numpy as np
import pytest
import torch
from networks import images, sew
from spikingjelly.activation_based import functional, neuron, surrogate

import spikerig
from spikerig.models.sew import Layer, SewResNet, fold_batch_norm
from spikerig.models.sew_config import SewConfig
from spikerig.models.surrogate import ALPHA, fire


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("decay", [1.0, 0.5])
def test_the_fused_neuron_has_spikingjellys_spikes_and_gradients(decay, is_constant):
    options = {"surrogate_function": surrogate.ATan(ALPHA), "detach_reset": True, "step_mode": "m"}
    stock = neuron.IFNode(**options) if decay == 1 else neuron.LIFNode(2.0, decay_input=False, **options)
    generator = torch.Generator().manual_seed(0)
    drive = torch.randn(1 if is_constant else 5, 3, 1500, generator=generator).requires_grad_()
    upstream = torch.randn(5, 3, 1500, generator=generator)
    ours, theirs = fire(drive, 5, decay), stock(drive.expand(5, 3, 1500).contiguous())
    functional.reset_net(stock)
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(spikes, drive, upstream)[0] for spikes in (ours, theirs)))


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
    assert all(recording[name].any() for name in list(net.lifs)[:6])
    for name, values in activity.items():
        np.testing.assert_array_equal(recording[name], values, name)
    logits = recording.output.mean(axis=1) / net["head"].gain
    np.testing.assert_allclose(module(torch.tensor(x)).numpy(), logits, rtol=1e-5)


@pytest.mark.parametrize("kind", ["if", "lif"])
def test_a_layer_trains_alike_on_spikingjellys_own_neurons_as_on_cuda(kind):
    layer, x = sew(neuron=kind).stem.train(), torch.randn(1, 4, 7, 10, 2, generator=torch.Generator().manual_seed(0))
    fused = layer(x, None)
    for _ in range(2):  # float64 takes the path that CUDA does, and must leave no state behind
        assert torch.equal(layer.double()(x.double(), None).float(), fused)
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
    layers = [part for part in module.modules() if isinstance(part, Layer)]
    snapped = {x.name: (fold_batch_norm(x.conv.weight.double(), x.bn)[0], x.grid) for x in layers}
    for name, (weight, grid) in (snapped | {"head": (module.head.weight, module.head_grid)}).items():
        steps = (grid.snap(weight) / grid.step).detach()
        np.testing.assert_allclose(steps, net.incoming[name][0].weight, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(("model", "millions"), [("sew18", 11.2), ("sew34", 21.3), ("sew50", 23.5)])
def test_the_deep_models_are_resnets(model, millions):
    with torch.device("meta"):
        module = SewResNet(SewConfig(model), spikerig.Input((3, 32, 32), kind="values"), list("0123456789"))
    assert round(sum(p.numel() for p in module.parameters()) / 1e6, 1) == millions


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_trains_and_evaluates_as_the_cpu_does():
    module, x = sew("add", "lif"), images((2, 7, 10))
    expected = module.activity(x)
    for name, values in module.cuda().activity(x).items():
        np.testing.assert_array_equal(values, expected[name], name)
    module.train()(torch.tensor(x).cuda()).sum().backward()
    assert module.stem.conv.weight.grad.abs().sum() > 0
