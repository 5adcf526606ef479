"""The compiled passes through time must equal their plain torch form, and that must equal the reference."""

import numpy as np
import pytest
import torch

import spikerig
from spikerig.models.kernels.sequences import compiled, passes, plain
from spikerig.models.kernels.sequences.dynamics import Dynamics, Recurrence

N_SAMPLES = 3
N_STEPS = 25
RESETS = ("value", "subtract", "subtract-delayed")


def sixteenths(*shape, low, high):
    return torch.randint(round(16 * low), round(16 * high) + 1, shape) / 16


def random_layer(n_neurons, reset, longest_delay):
    """Return the drive, the dynamics and the recurrence. A longest delay of 0 means no recurrence."""
    torch.manual_seed(n_neurons)
    drive = (torch.randn(N_SAMPLES, N_STEPS, n_neurons) / 2).requires_grad_()
    dynamics = Dynamics(
        current_decay=sixteenths(n_neurons, low=0, high=0.8).requires_grad_(),
        voltage_decay=sixteenths(n_neurons, low=0, high=1).requires_grad_(),
        voltage_bias=(torch.randn(n_neurons) / 10).requires_grad_(),
        threshold=sixteenths(n_neurons, low=0.5, high=1.5),
        reset=reset,
        reset_voltage=-0.25 if reset == "value" else 0.0,
        start_voltage=sixteenths(n_neurons, low=-1, high=2),
        sharpness=4.0,
    )
    if not longest_delay:
        return drive, dynamics, None
    weight = (torch.randn(n_neurons, n_neurons) / n_neurons**0.5 / 2).requires_grad_()
    delays = torch.randint(1, longest_delay + 1, (n_neurons,)) if longest_delay > 1 else None
    return drive, dynamics, Recurrence(weight, delays, gradient_share=0.5)


def assert_same_with_gradients(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs)
    grad_output = torch.randn_like(ours)
    for got, expected in zip(*(torch.autograd.grad(y, leaves, grad_output) for y in (ours, theirs)), strict=True):
        assert expected.any()
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize(("n_neurons", "longest_delay"), [(5, 0), (64, 1), (150, 7), (20, 2 * N_STEPS)])
def test_compiled_neurons_have_the_plain_spikes_and_gradients(n_neurons, longest_delay, reset):
    drive, dynamics, recurrence = random_layer(n_neurons, reset, longest_delay)
    leaves = [drive, *dynamics[:3]] + ([recurrence.weight] if recurrence else [])
    spikes = compiled.fire(drive, dynamics, recurrence)
    assert 0.02 < spikes.mean() < 0.6
    assert_same_with_gradients(spikes, plain.fire(drive, dynamics, recurrence), leaves)


@pytest.mark.parametrize("reset", RESETS)
def test_the_neurons_are_those_of_the_reference(reset):
    drive, dynamics, recurrence = random_layer(20, reset, longest_delay=5)
    fields = {name: getattr(dynamics, name).detach().numpy() for name in (*Dynamics._fields[:4], "start_voltage")}
    neurons = spikerig.LIF(
        20,
        reset=reset.removesuffix("-delayed"),
        reset_delay=reset.endswith("delayed"),
        reset_voltage=dynamics.reset_voltage,
        **fields,
    )
    loop = spikerig.Delayed.from_dense("h", "h", recurrence.weight.detach().numpy(), recurrence.delays.numpy())
    populations = {"in": spikerig.Input(20, kind="values", low=-9, high=9), "h": neurons}
    net = spikerig.Network(populations, [spikerig.OneToOne("in", "h"), loop], "h")
    expected = spikerig.run(net, drive.detach().numpy(), "reference").output
    np.testing.assert_array_equal(passes.fire(drive, dynamics, recurrence).detach(), expected)


@pytest.mark.parametrize(("n_sources", "n_targets", "density"), [(3, 70, 1), (128, 6, 1), (130, 128, 0.1)])
def test_compiled_projections_have_the_plain_values_and_gradients(n_sources, n_targets, density):
    torch.manual_seed(0)
    x = torch.randn(N_STEPS, N_SAMPLES, n_sources) * (torch.rand(N_STEPS, N_SAMPLES, n_sources) < density)
    x = x.transpose(0, 1).requires_grad_()  # not contiguous
    weight = (torch.randn(n_targets, n_sources) / 4).requires_grad_()
    assert_same_with_gradients(compiled.project(x, weight), plain.project(x, weight), [x, weight])


@pytest.mark.parametrize("decay_shape", [(), (70,)])
def test_compiled_leaky_sums_have_the_plain_values_and_gradients(decay_shape):
    torch.manual_seed(0)
    x = torch.randn(N_SAMPLES, N_STEPS, 70, requires_grad=True)
    decay = torch.rand(decay_shape, requires_grad=True)
    assert_same_with_gradients(compiled.leaky_sum(x, decay), plain.leaky_sum(x, decay), [x, decay])


def test_what_the_loops_would_read_out_of_bounds_is_refused():
    drive, dynamics, recurrence = random_layer(8, "value", longest_delay=3)
    with pytest.raises(spikerig.InputError, match="at least one step"):
        passes.fire(drive, dynamics, recurrence._replace(delays=torch.zeros(8)))
    with pytest.raises(spikerig.InputError, match=r"shape \(8, 8\)"):
        passes.fire(drive, dynamics, recurrence._replace(weight=torch.zeros(4, 4)))
    with pytest.raises(spikerig.InputError, match=r"shape \(4, 8\)"):
        passes.project(drive, torch.zeros(4, 5))
