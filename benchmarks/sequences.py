"""Time a training step of the recurrent model beside snnTorch and SpikingJelly, on the same model and sequences.

The sequences are random, in the shapes of the QTDB ECGs and of the spoken digits. Each peer has only the recurrence in
its loop over time, and its projections are done for all steps at once. All sides use the same loss and step by SGD.
The gradients are compared first. With `--cpu-time`, it counts CPU seconds, which suits a busy machine.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import snntorch
import torch
from snntorch.surrogate import fast_sigmoid
from spikingjelly.activation_based.neuron import CUBALIFNode
from timing import Row, in_turns, main, seconds
from torch import Tensor

from spikerig.host.data.datasets import Dataset, Split
from spikerig.host.learning.families import Recurrent
from spikerig.host.learning.recipe import Recipe
from spikerig.host.learning.trainer import Trainer
from spikerig.models.architectures.recurrent import layers
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.kernels.sequences import passes, plain
from spikerig.models.kernels.sequences.dynamics import Dynamics, Recurrence

# The share of the gradient's length by which the sides may differ. Their sums round differently, so now and then a
# voltage at the threshold fires on one side only.
GRADIENT_TOLERANCE = 0.01

# Takes one step's drive, and returns the spikes.
Neurons = Callable[[Tensor], Tensor]


def snntorch_neurons(dynamics: Dynamics) -> Neurons:
    """snnTorch's own reset to zero loses a step's input, so the reset is applied to its state from outside."""
    lif = snntorch.Synaptic(0.5, 0.5, spike_grad=fast_sigmoid(dynamics.sharpness), reset_mechanism="none")
    lif.alpha = dynamics.current_decay
    lif.beta = dynamics.voltage_decay
    lif.mem_reset = lambda _: None  # it would compute a reset that "none" does not use

    def step(drive: Tensor) -> Tensor:
        spikes, _, voltage = lif(drive)
        lif.mem = voltage * (1 - spikes.detach())
        return spikes

    return step


def spikingjelly_neurons(dynamics: Dynamics) -> Neurons:
    """SpikingJelly has no surrogate with the same slope, so it borrows snnTorch's."""
    lif = CUBALIFNode(dynamics.current_decay, dynamics.voltage_decay, v_threshold=1.0)
    del lif.surrogate_function
    lif.surrogate_function = fast_sigmoid(dynamics.sharpness)
    lif.detach_reset = True
    return lif


def peer_passes(new_neurons: Callable[[Dynamics], Neurons]) -> SimpleNamespace:
    """Return a stand-in for the module `passes`, with a peer's neurons."""

    def fire(drive: Tensor, dynamics: Dynamics, recurrence: Recurrence) -> Tensor:
        # The peers have no bias of the voltage. A current that is constant from the first step on does the same.
        drive = drive + dynamics.voltage_bias * (1 - dynamics.current_decay)
        drives = list(drive.unbind(1))
        drives[0] = drives[0] + dynamics.voltage_bias * dynamics.current_decay
        neurons = new_neurons(dynamics)
        weight = recurrence.weight.T
        trains = [neurons(drives[0])]
        for step_drive in drives[1:]:
            returning = trains[-1].detach().lerp(trains[-1], recurrence.gradient_share)
            trains.append(neurons(torch.addmm(step_drive, returning, weight)))
        return torch.stack(trains, dim=1)

    return SimpleNamespace(project=plain.project, leaky_sum=plain.leaky_sum, fire=fire)


PEERS = {"snnTorch": peer_passes(snntorch_neurons), "SpikingJelly": peer_passes(spikingjelly_neurons)}


def like_ecgs(n_steps: int = 1301) -> Dataset:
    """Four spike trains, with one of 6 classes for each step."""
    rng = np.random.default_rng(0)
    split = Split((rng.random((32, n_steps, 4)) < 0.08).astype(np.uint8), rng.integers(6, size=(32, n_steps)))
    return Dataset(split, split, list("abcdef"), has_steps=True)


def like_digits(n_steps: int = 40) -> Dataset:
    """The levels of 32 bands, with one of 10 classes for each sample. The real clips have 36 steps on average."""
    rng = np.random.default_rng(0)
    split = Split(rng.integers(256, size=(2700, n_steps, 32), dtype=np.uint8), np.arange(2700) % 10)
    return Dataset(split, split, list("0123456789"), has_steps=True)


def new_trainer(data: Dataset, optimizer: str) -> Trainer:
    """Return a trainer of the default model for `data`, without delays, since the peers have none."""
    family = Recurrent(RecurrentConfig(longest_delay=1)).fitted(data)
    # With so many epochs, the model never reaches the chip's grid, and its rate stays near zero.
    recipe = family.recipe_for(data, Recipe(epochs=10**6, optimizer=optimizer))
    torch.manual_seed(0)
    return Trainer(family.new_model(data, bits=8), data.train, np.arange(len(data.train.y)), recipe)


def step_with(trainer: Trainer, module: Any) -> None:
    with mock.patch.object(layers, "passes", module):
        trainer.train_step()


def first_gradient(trainer: Trainer, module: Any) -> Tensor:
    step_with(trainer, module)
    return torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])


def steps(name: str, data: Dataset) -> Iterator[Row]:
    """Time a step on `data` beside each peer, and then with the default optimiser."""
    modules = [passes, *PEERS.values()]
    trainers = [new_trainer(data, "sgd") for _ in modules]
    our_gradient, *peer_gradients = map(first_gradient, trainers, modules)
    our_time, *peer_times = in_turns(*map(partial(partial, step_with), trainers, modules))

    config = trainers[0].model.config
    batch_size = trainers[0].batches.batch_size
    size = f"{config.layers} x {config.width} neurons"
    job = f"A training step on {name}: {batch_size} x {data.train.x.shape[1]:,} steps, {size}"
    for peer, gradient, peer_time in zip(PEERS, peer_gradients, peer_times, strict=True):
        difference = float((gradient - our_gradient).norm() / our_gradient.norm())
        if not difference < GRADIENT_TOLERANCE:
            sys.exit(f"On {name}, the gradient of {peer} differs from ours by {difference:.2%} of its length.")
        yield Row(job, our_time, f"{peer}, gradient within {difference:.0e}", peer_time)
    yield Row("The same with Muon, the default", seconds(new_trainer(data, "muon").train_step))


if __name__ == "__main__":
    if "--cpu-time" in sys.argv:
        time.perf_counter = time.process_time
    main(partial(steps, "ECGs", like_ecgs()), partial(steps, "spoken digits", like_digits()))
