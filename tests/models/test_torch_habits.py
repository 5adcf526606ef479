"""Habits of published models that a tutorial would not show, and examples that are too large to trace at once."""

from functools import partial

import norse.torch as norse
import numpy as np
import pytest
import sinabs.layers
import snntorch as snn
import torch
from sinabs.activation import SingleSpike
from sinabs.from_torch import from_model
from spikingjelly.activation_based import functional, neuron
from torch import nn

import spikerig
from spikerig import Notice, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::spikerig.Notice")
SAMPLES, STEPS, INPUTS, WIDTH = 3, 8, 4, 6


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class TwoLayers(nn.Module):
    """One step of two layers. `call` runs a neuron module, and `ending` chooses what is returned."""

    def __init__(self, make_neurons, call, gain=4, ending=lambda hidden, last: last):
        super().__init__()
        self.fc1 = nn.Linear(INPUTS, WIDTH)
        self.fc2 = nn.Linear(WIDTH, WIDTH)
        self.fc1.weight.data *= gain
        self.fc2.weight.data *= gain
        self.hidden = make_neurons()
        self.last = make_neurons()
        self.call = call
        self.ending = ending

    def forward(self, x):
        hidden = self.call(self.hidden, self.fc1(x))
        return self.ending(hidden, self.call(self.last, self.fc2(hidden)))


def frames(n_samples=SAMPLES):
    return torch.rand(n_samples, STEPS, INPUTS)


@torch.no_grad()
def assert_steps_alike(net, step, x):
    expected = torch.stack([step(frame) for frame in x.unbind(1)], 1).numpy()
    assert expected.std() > 0
    np.testing.assert_array_equal(spikerig.run(net, x.numpy(), "reference").output, expected)


def after_reset(neurons, x):
    functional.reset_net(neurons)
    return neurons(x)


STATELESS = {
    "Norse": lambda: TwoLayers(norse.LIFCell, lambda neurons, x: neurons(x)[0], gain=50),
    "snnTorch": lambda: TwoLayers(lambda: snn.Leaky(0.9), lambda neurons, x: neurons(x, neurons.init_leaky())[0]),
    "SpikingJelly": lambda: TwoLayers(lambda: neuron.LIFNode(v_reset=-0.2), after_reset, gain=10),
}


@pytest.mark.parametrize("is_still", [False, True])
@pytest.mark.parametrize("library", STATELESS)
def test_neurons_whose_state_is_dropped_at_every_step_have_no_memory(library, is_still):
    model = STATELESS[library]()
    with pytest.warns(Notice, match="starts '(hidden|last)' from rest at every step") as notices:
        net = spikerig.from_torch(model, frames()[:, 0] if is_still else frames(), steps=STEPS)
    assert len(notices) == 2
    assert_steps_alike(net, model, frames())


class Loop(nn.Module):
    """A loop over snnTorch neurons. `next_state` makes the arguments of the next call from what the last returned."""

    def __init__(self, neurons, next_state):
        super().__init__()
        self.fc = nn.Linear(INPUTS, WIDTH)
        self.fc.weight.data *= 8
        self.fc.bias.data = -self.fc.weight.data.sum(1) / 2 - 0.3
        self.neurons = neurons
        self.next_state = next_state

    def forward(self, x):
        self.neurons.reset_mem()
        state = []
        steps = []
        for frame in x.unbind(1):
            result = self.neurons(self.fc(frame), *state)
            state = self.next_state(*result)
            steps.append(result[0])
        return torch.stack(steps, 1)


# Training moves learned thresholds below zero, and learned decays out of 0 to 1, where snnTorch clamps them.
THRESHOLDS = torch.tensor([-0.5, -0.4, -0.3, 0.0, 0.4, 1.1])
DECAYS = torch.tensor([-0.01, 0.02, 0.8, 0.5, 1.01, 0.9])


@torch.no_grad()
def assert_loops_alike(net, model):
    x = frames(30)
    expected = model(x).numpy()
    assert expected.std(axis=(0, 1))[:4].all()
    np.testing.assert_array_equal(spikerig.run(net, x.numpy(), "reference").output, expected)


@pytest.mark.parametrize("kind", [snn.Leaky, partial(snn.Synaptic, 0.5)])
def test_a_negative_threshold_is_subtracted_at_the_first_step_whatever_the_decay(kind):
    model = Loop(kind(DECAYS, threshold=THRESHOLDS), lambda spikes, *state: state)
    assert_loops_alike(spikerig.from_torch(model, frames()), model)


@pytest.mark.parametrize("reset", ["subtract", "zero", "none"])
def test_a_negative_threshold_is_subtracted_whenever_neurons_start_from_rest(reset):
    neurons = snn.Leaky(DECAYS, threshold=THRESHOLDS, reset_mechanism=reset)
    model = Loop(neurons, lambda spikes, voltage: [torch.zeros_like(voltage)])
    with pytest.warns(Notice, match="from rest at every step"):
        net = spikerig.from_torch(model, frames())
    assert_loops_alike(net, model)


@pytest.mark.parametrize(
    "options",
    [{}, {"reset_mechanism": "none"}, {"graded_spikes_factor": 0.25}, {"reset_delay": False, "threshold": 0.3}],
)
def test_spikes_that_are_passed_back_in_the_place_of_the_voltage_are_imported_and_named(options):
    model = Loop(snn.Leaky(DECAYS, **{"threshold": THRESHOLDS} | options), lambda spikes, voltage: [spikes])
    with pytest.warns(Notice, match="gives 'neurons' its last spikes in the place of its voltage"):
        net = spikerig.from_torch(model, frames())
    assert_loops_alike(net, model)


@pytest.mark.parametrize(
    "model",
    [
        Loop(snn.Leaky(0.9, reset_mechanism="zero"), lambda spikes, voltage: [spikes]),
        Loop(snn.Synaptic(0.5, 0.9), lambda spikes, current, voltage: [current, spikes]),
    ],
)
def test_spikes_in_the_place_of_the_voltage_are_named_where_they_have_no_exact_form(model):
    with pytest.raises(UnsupportedError, match=r"'neurons' .* passes its spikes back in the place of its voltage"):
        spikerig.from_torch(model, frames())


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_silent_neurons_are_made_to_fire_however_short_the_sample_is(steps):
    model = nn.Sequential(nn.Linear(INPUTS, WIDTH), neuron.LIFNode(tau=3.0, v_threshold=50.0))
    net = spikerig.from_torch(model, frames()[:, 0], steps=steps)  # a notice of unchecked neurons would be an error
    assert not spikerig.run(net, frames()[:, 0].numpy(), "reference").output.any()


def test_a_state_that_the_model_can_be_given_is_never_taken_for_dropped():
    class TakesState(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = norse.LIFCell()

        def forward(self, x, state=None):
            spikes, self.state = self.cell(20 * x, state)
            return spikes

    with pytest.raises(UnsupportedError):
        spikerig.from_torch(TakesState(), frames())


@pytest.mark.parametrize(
    ("ending", "output"),
    [(lambda hidden, last: (hidden, last), 1), (lambda hidden, last: {"hidden": hidden, "y": last}, "y")],
)
def test_a_layer_that_the_first_item_leaves_out_is_named_and_can_be_chosen(ending, output):
    model = TwoLayers(neuron.IFNode, lambda neurons, x: neurons(x), ending=ending)
    with pytest.warns(Notice, match="'last' is left out, since the output 'hidden' does not depend on it"):
        spikerig.from_torch(model, frames())
    net = spikerig.from_torch(model, frames(), output=output)
    assert_steps_alike(net, lambda frame: model(frame)[output], frames())
    with pytest.raises(UnsupportedError, match="has no item 2"):
        spikerig.from_torch(model, frames(), output=2)


class Head(nn.Module):
    """Neurons, and an `ending` that makes the result from a linear head and the list of each step's spikes."""

    def __init__(self, ending):
        super().__init__()
        self.body = Loop(snn.Leaky(0.9), lambda spikes, voltage: [voltage])
        self.head = nn.Linear(WIDTH, 2)
        self.ending = ending

    def forward(self, x):
        return self.ending(self.head, list(self.body(x).unbind(1)))


def summed_beside_a_mean(head, steps):
    total = torch.zeros(len(steps[0]), WIDTH)
    for spikes in steps:
        total += spikes
    torch.stack(steps).mean(0)  # as a firing rate for a log would be
    return head(total)


ENDINGS = {
    "the head of a sum": (np.sum, lambda head, steps: head(torch.stack(steps).sum(0))),
    "a sum of heads": (np.sum, lambda head, steps: sum(map(head, steps))),
    "a sum in place": (np.sum, summed_beside_a_mean),
    "a sum, halved": (np.sum, lambda head, steps: head(sum(steps)).flatten(1) / 2),
    "the head of a mean": (np.mean, lambda head, steps: head(torch.stack(steps).mean(0))),
    "a sum, divided by the steps": (np.mean, lambda head, steps: head(sum(steps) / STEPS)),
    "a sum, times a share": (np.mean, lambda head, steps: 1 / STEPS * sum(map(head, steps))),
}


@pytest.mark.parametrize("case", ENDINGS)
@torch.no_grad()
def test_the_output_is_the_term_of_the_sum_or_the_mean_that_the_model_returns(case):
    reduce, ending = ENDINGS[case]
    model = Head(ending)
    net = spikerig.from_torch(model, frames())
    x = frames()
    np.testing.assert_allclose(reduce(spikerig.run(net, x.numpy(), "reference").output, axis=1), model(x), atol=1e-5)


def test_a_reset_that_snntorch_ignores_is_named():
    model = nn.Sequential(nn.Linear(INPUTS, WIDTH), snn.Leaky(0.9, init_hidden=True, reset_mechanism="zero"))
    model[1].load_state_dict(snn.Leaky(0.9).state_dict())
    with pytest.warns(Notice, match="'1' resets as it was built, with reset_mechanism='zero', .* says 'subtract'"):
        spikerig.from_torch(model, frames())


def test_the_advice_for_a_converted_sinabs_model_is_enough():
    ann = nn.Sequential(nn.Linear(INPUTS, WIDTH), nn.ReLU())
    with pytest.raises(UnsupportedError, match=r"Give spike_fn=\S*SingleSpike and min_v_mem=None"):
        spikerig.from_torch(from_model(ann, batch_size=SAMPLES).spiking_model, frames())
    converted = from_model(ann, batch_size=SAMPLES, spike_fn=SingleSpike, min_v_mem=None)
    assert spikerig.from_torch(converted.spiking_model, frames()).spiking


def test_a_large_example_is_run_in_pieces_and_all_of_it_counts():
    batch_sizes = set()
    model = nn.Sequential(nn.Linear(INPUTS, WIDTH), neuron.IFNode())
    model.register_forward_pre_hook(lambda module, args: batch_sizes.add(len(args[0])))
    x = torch.rand(70, INPUTS)
    x[-1] = 6
    assert spikerig.from_torch(model, x, steps=STEPS)["input"].high == 8
    assert batch_sizes == {32}

    model[1].forward = torch.zeros_like  # only the last sample can show this
    model[0].bias.data.zero_()
    x[:-1] = 0
    with pytest.raises(UnsupportedError, match="on a later part of the example"):
        spikerig.from_torch(model, x, steps=STEPS)


def test_a_large_example_is_traced_whole_if_the_batch_size_is_fixed():
    neurons = sinabs.layers.IAFSqueeze(batch_size=64, spike_fn=SingleSpike)
    assert spikerig.from_torch(nn.Sequential(nn.Linear(INPUTS, WIDTH), neurons), frames(64)).steps == STEPS
