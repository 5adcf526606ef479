"""Models of sequences as people write them: loops, state, feedback and readouts."""

import warnings

import norse.torch as norse
import numpy as np
import pytest
import sinabs.layers as sl
import snntorch as snn
import torch
from sinabs.activation import SingleSpike
from snntorch import utils
from spikingjelly.activation_based import functional, layer, neuron
from torch import nn

import spikerig
from spikerig import InputError, Integrator, Notice, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::spikerig.Notice")
N, T, F, H = 3, 12, 4, 6


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def strong(module, gain=4.0):
    for name, parameter in module.named_parameters():
        if name.endswith("weight"):
            parameter.data *= gain
    return module


def output_of(net, x):
    return spikerig.run(net, x.numpy(), "reference").output


def assert_exact(model, run=None, shape=(N, T, F), reduce=lambda output: output, **options):
    """`run` gives the model's own output as (samples, ...), on input that the import has not seen."""
    example, fresh = torch.rand(2, *shape)
    net = spikerig.from_torch(model, example, **options)
    with torch.no_grad():
        expected = (run or model)(fresh).numpy()
    assert expected.std() > 0
    np.testing.assert_allclose(reduce(output_of(net, fresh)).reshape(expected.shape), expected, atol=1e-4)
    return net


class Loop(nn.Module):
    """A loop over (samples, steps, features), whose body and ending are given. `s` holds the loop's variables."""

    def __init__(self, body, ending=lambda record: torch.stack(record, 1), **readout):
        super().__init__()
        self.fc = strong(nn.Linear(F, H))
        self.rec = nn.Linear(H, H)
        self.joint = strong(nn.Linear(F + H, H))
        self.head = strong(nn.Linear(H, 3))
        self.lif = snn.Leaky(0.8)
        self.out = snn.Leaky(0.7, **({"reset_mechanism": "none"} | readout))
        self.body = body
        self.ending = ending

    def forward(self, x):
        zeros = torch.zeros(len(x), H, dtype=torch.float32, device=x.device)
        s = {"mem": self.lif.init_leaky(), "out": self.out.init_leaky(), "spk": zeros, "trace": zeros}
        record = []
        for step in range(x.size(1)):
            s["spk"], s["mem"] = self.lif(self.body(self, x[:, step].float(), s), s["mem"])
            _, s["out"] = self.out(self.head(s["spk"]), s["out"])
            record.append(s["out"])
        return self.ending(record)


def plain(m, x, s):
    return m.fc(x)


def filtered(m, x, s):
    s["trace"] = 0.6 * s["trace"] + m.fc(x)
    return s["trace"]


def adapting(m, x, s):
    s["trace"] = 0.9 * s["trace"] + s["spk"]
    return m.fc(x) - 0.3 * s["trace"]


def no_feedback_at_first(m, x, s):
    current = m.fc(x) + m.rec(s["spk"]) if "started" in s else m.fc(x)
    s["started"] = True
    return current


def two_steps_late(m, x, s):
    older, s["trace"] = s["trace"], s["spk"]
    return m.fc(x) + older @ m.rec.weight


def logged(m, x, s):
    m.rate = torch.log1p(s["spk"].abs().mean())
    return m.fc(x)


BODIES = {
    "plain": plain,
    "fed back": lambda m, x, s: m.fc(x) + m.rec(s["spk"]),
    "joined": lambda m, x, s: m.joint(torch.cat([x, s["spk"]], dim=1)),
    "sliced": lambda m, x, s: torch.cat([m.fc(x)[:, 2:], -s["spk"][:, :2] + 0.7], 1),
    "filtered": filtered,
    "adapting": adapting,
    "no feedback at first": no_feedback_at_first,
    "two steps late": two_steps_late,
    "logged": logged,
}


@pytest.mark.parametrize("body", BODIES)
def test_a_loop_with_a_leaky_readout(body):
    model = Loop(BODIES[body])
    net = assert_exact(model)
    assert isinstance(net[net.output], Integrator)
    longer = torch.rand(N, 3 * T, F)
    np.testing.assert_allclose(output_of(net, longer), model(longer).detach(), atol=1e-4)


def preallocated(record):
    outputs = torch.zeros(N, 3, T)
    for step, output in enumerate(record):
        outputs[:, :, step] = output
    return outputs.transpose(1, 2)


ENDINGS = {
    "preallocated": (preallocated, "sum", lambda y: y),
    "cat": (lambda record: torch.cat([y.unsqueeze(1) for y in record], 1), "sum", lambda y: y),
    "sum": (lambda record: torch.stack(record).sum(0), "sum", lambda y: y.sum(1)),
    "added up": (lambda record: sum(record) / T, "sum", lambda y: y.mean(1)),
    "mean, time last": (lambda record: torch.stack(record, -1).mean(-1), "sum", lambda y: y.mean(1)),
    "max": (lambda record: torch.max(torch.stack(record), 0)[0], "max", lambda y: y.max(1)),
    "the last steps": (lambda record: sum(record[-3:]), "last", lambda y: y[:, -1]),
    "last": (lambda record: record[-1], "last", lambda y: y[:, -1]),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_readout_rule_follows_the_reduction_over_time(ending):
    end, readout, reduce = ENDINGS[ending]
    assert assert_exact(Loop(BODIES["fed back"], end), reduce=reduce).readout == readout


def test_a_final_softmax_is_left_out_with_a_notice():
    model = Loop(plain, lambda record: torch.stack(record).amax(0).log_softmax(dim=1))
    x = torch.rand(N, T, F)
    with pytest.warns(Notice, match="softmax"):
        net = spikerig.from_torch(model, x)
    np.testing.assert_allclose(torch.tensor(output_of(net, x).max(1)).log_softmax(1), model(x).detach(), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"reset_mechanism": "zero", "threshold": 1e6}, {"reset_mechanism": "subtract"}, {"threshold": float("inf")}],
)
def test_the_voltage_of_neurons_that_never_fire_or_that_subtract(options):
    net = assert_exact(Loop(plain, **options))
    assert ("out" in net.neurons) == ("threshold" not in options)


def reset_by_hand(m, x, s):
    s["step"] = s.get("step", 0) + 1
    if s["step"] % 4 == 0:
        s["mem"] = torch.zeros_like(s["mem"])
    return m.fc(x)


def growing(m, x, s):
    s["trace"] = 1.1 * s["trace"] + m.fc(x)
    return s["trace"]


def ramped(m, x, s):
    s["gain"] = s.get("gain", 1) + 0.1
    return m.fc(x) * s["gain"]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: Loop(reset_by_hand), "'lif' .* the model resets"),
        (lambda: Loop(growing), "'lif' .* another way from step to step"),
        (lambda: Loop(ramped), "'lif' .* another way from step to step"),
        (lambda: Loop(lambda m, x, s: m.fc(x) if x.sum() > 0 else -m.fc(x)), "decides what to do"),
        (lambda: Loop(lambda m, x, s: m.fc(torch.bernoulli(x))), "'bernoulli'"),
        (lambda: Loop(lambda m, x, s: m.fc(x / x.max().item())), "another way from step to step"),
        (lambda: Loop(plain, reset_mechanism="zero"), "'out' .* its voltage is used outside it"),
        (lambda: Loop(plain, lambda record: record[4]), "sum, mean or maximum over all steps"),
        (lambda: Loop(plain, lambda record: torch.stack(record).softmax(-1)), "'softmax'"),
    ],
)
def test_what_would_become_another_network_is_refused(model, cause):
    with pytest.raises(UnsupportedError, match=cause):
        spikerig.from_torch(model(), torch.rand(N, T, F))


def test_a_mistake_in_the_model_is_shown_as_it_is():
    model = nn.Sequential(nn.Linear(8, 20), neuron.IFNode(), nn.Linear(21, 2))
    with pytest.raises(InputError, match=r"fails on the example, in '2' \(Linear\).*shapes cannot be multiplied"):
        spikerig.from_torch(model, torch.rand(3, 8), steps=6)


def test_a_wrong_width_or_number_of_steps_is_named():
    with pytest.raises(InputError, match=r"in 'fc' \(Linear\).*shapes cannot be multiplied"):
        spikerig.from_torch(Loop(plain), torch.rand(N, T, F + 1))
    with pytest.raises(UnsupportedError, match=f"the example has 30 steps, but it runs for {T}"):
        spikerig.from_torch(Still(), torch.rand(N, 1, 6, 6), steps=30)


def test_silent_neurons_are_driven_harder_and_else_named():
    model = nn.Sequential(nn.Linear(F, H, bias=False), neuron.IFNode(0.5))
    faint = torch.full((N, F), 1e-6)
    spikerig.from_torch(model, faint, steps=T)
    model[1].forward = torch.zeros_like  # the example alone cannot show this
    with pytest.raises(UnsupportedError, match="on random input, its neuron"):
        spikerig.from_torch(model, faint, steps=T)

    out_of_reach = nn.Sequential(nn.Linear(F, H), neuron.IFNode(1e3))
    spikerig.from_torch(out_of_reach, faint, steps=T)
    out_of_reach[1].forward = torch.zeros_like
    with pytest.raises(UnsupportedError, match="with a constant added, its neuron"):
        spikerig.from_torch(out_of_reach, faint, steps=T)
    with pytest.warns(Notice, match="'model' fired neither"):
        spikerig.from_torch(norse.LIFRecurrent(F, H, norse.LIFParameters(v_th=1e3)), faint, steps=T)


def shared(m, x, s):
    spikes, s["first"] = m.lif(m.fc(x), s.get("first", torch.zeros(0)))
    return 2 * m.rec(spikes) + 0.3


def test_a_module_whose_state_is_passed_in_may_serve_two_layers():
    assert {"lif", "lif_1"} <= set(assert_exact(Loop(shared)).spiking)


class Still(nn.Module):
    """Shows one image at each step of its own loop, with hidden state, and returns lists."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 3, 3),
            nn.MaxPool2d(2),
            snn.Leaky(0.9, init_hidden=True),
            nn.Flatten(),
            nn.Linear(12, H),
            snn.RLeaky(0.9, linear_features=H, init_hidden=True, output=True),
        )

    def forward(self, image):
        utils.reset(self.net)
        steps = [self.net(image) for _ in range(T)]
        return [spk for spk, _ in steps], [mem for _, mem in steps]


def test_a_loop_over_a_still_image_needs_no_steps():
    model = strong(Still())
    model(torch.rand(N, 1, 6, 6))
    before = model.net[2].mem
    spikerig.from_torch(model, torch.rand(N, 1, 6, 6))
    assert model.net[2].mem is before
    assert before.any()
    assert assert_exact(model, lambda x: torch.stack(model(x)[0], 1), (N, 1, 6, 6)).steps == T


class KeepsState(nn.Module):
    """Takes one step in each call, and keeps its state on itself."""

    def __init__(self, start=None):
        super().__init__()
        self.fc = strong(nn.Linear(F, H))
        self.lif = snn.Leaky(0.9)
        self.start = start
        self.mem = None

    def forward(self, x):
        if self.mem is None and self.start:
            self.mem = torch.full((len(x), H), self.start)
        spk, self.mem = self.lif(self.fc(x), self.mem)
        return spk


@pytest.mark.parametrize("start", [None, 0.7, 1.5])
def test_state_on_the_model_and_start_voltages(start):
    model = KeepsState(start)
    assert_exact(model, lambda x: torch.stack([model(frame) for frame in x.unbind(1)], 1))


def test_state_left_by_an_earlier_call_is_not_a_start_voltage():
    model = KeepsState()
    model(torch.rand(1, F))
    assert not spikerig.from_torch(model, torch.rand(1, T, F))["lif"].start_voltage.any()
    model.mem = model.mem + 1
    with pytest.raises(UnsupportedError, match="reset it"):
        spikerig.from_torch(model, torch.rand(1, T, F))


def test_norse_cells_with_state_passed_in_and_out():
    model = strong(norse.SequentialState(nn.Linear(F, H), norse.LIFCell(), norse.LILinearCell(H, 3)))

    def run(x):
        outputs, state = [], None
        for frame in x.unbind(1):
            output, state = model(frame, state)
            outputs.append(output)
        return torch.stack(outputs, 1)

    assert_exact(model, run)


def test_norse_sequences_with_lifted_layers():
    parts = norse.Lift(nn.Conv2d(1, 2, 3)), norse.LIF(), nn.Flatten(2), norse.LIFRecurrent(8, H), norse.LI()
    model = strong(norse.SequentialState(*parts), 8)
    parts[0].lifted_module.bias.data += 6
    assert_exact(model, lambda x: model(x.transpose(0, 1))[0].transpose(0, 1), (N, T, 1, 4, 4))


def test_sinabs_squeeze_layers():
    iaf = sl.IAFSqueeze(batch_size=N, spike_fn=SingleSpike)
    model = strong(nn.Sequential(nn.Conv2d(1, 3, 3), iaf, sl.SumPool2d(2), nn.Flatten(), nn.Linear(12, 3)))
    assert_exact(model, lambda x: model(x.flatten(0, 1)), (N, T, 1, 6, 6))


@pytest.mark.parametrize(
    "part",
    [
        lambda: layer.LinearRecurrentContainer(neuron.LIFNode(), H, H),
        lambda: layer.ElementWiseRecurrentContainer(neuron.IFNode(), torch.add),
        lambda: nn.Sequential(layer.Delay(2), neuron.IFNode()),
    ],
)
def test_spikingjellys_containers(part):
    model = strong(nn.Sequential(layer.Linear(F, H), part(), layer.Linear(H, 3)))
    functional.set_step_mode(model, "m")
    assert_exact(model, lambda x: model(x.transpose(0, 1)).transpose(0, 1))


@pytest.mark.parametrize(("decode", "readout"), [("max-mem", "max"), ("mean-mem", "sum"), ("last_mem", "last")])
def test_a_non_spiking_node_sets_the_readout(decode, readout):
    parts = nn.Linear(F, H), neuron.IFNode(step_mode="m"), neuron.NonSpikingLIFNode(decode=decode)
    assert spikerig.from_torch(strong(nn.Sequential(*parts)), torch.rand(N, T, F)).readout == readout


class NormOverTime(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def test_a_batch_norm_that_has_time_last():
    model = nn.Sequential(nn.Linear(F, H), NormOverTime(H), sl.IAF(spike_fn=SingleSpike))
    model[:2](torch.rand(N, T, F))
    assert_exact(strong(model).eval())


@pytest.mark.parametrize(
    ("parts", "shape"),
    [
        (lambda: [nn.Conv1d(2, 3, 3, 2, 1), nn.BatchNorm1d(3), nn.MaxPool1d(2)], (2, 9)),
        (lambda: [nn.Conv1d(2, 3, 2, padding="same"), nn.AvgPool1d(3, 2, 1)], (2, 9)),
        (lambda: [nn.ConvTranspose1d(2, 4, 3, 2, 1, 1, groups=2), nn.AdaptiveAvgPool1d(2)], (2, 5)),
        (lambda: [nn.ConvTranspose2d(2, 3, (3, 2), 2, 1, 1, dilation=2)], (2, 3, 4)),
        (lambda: [nn.Upsample(scale_factor=2), nn.ZeroPad2d((1, 0, 0, 1)), nn.Conv2d(2, 3, 3), nn.ReLU()], (2, 3, 4)),
        (lambda: [nn.Linear(F, 20), nn.Unflatten(1, (1, 20)), nn.AvgPool1d(2, 2), nn.Flatten()], (F,)),
    ],
)
def test_layers_before_the_neurons(parts, shape):
    model = strong(nn.Sequential(*parts(), snn.Leaky(0.9, threshold=0.5, init_hidden=True))).eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        assert_exact(model, lambda x: torch.stack([model(x) for _ in range(T)], 1), (N, *shape), steps=T)


@pytest.mark.parametrize("reset_delay", [True, False])
def test_a_recurrent_layer_with_a_leaky_readout_is_spike_exact_on_lava(reset_delay):
    model = Loop(BODIES["fed back"])
    model.lif.reset_delay = reset_delay
    x = (torch.rand(2, T, F) < 0.4).float()
    net = spikerig.from_torch(model, x)
    report = spikerig.conform(spikerig.quantize(net), x.numpy(), ["lava"], original=net)
    assert report.conforms, report
