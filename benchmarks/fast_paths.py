"""Time each optional fast path on its best case, switched on and off. A path stays only if it gains 1.3 times.

The engine's paths must give the same spikes either way. Winograd's convolutions, which training uses, round
differently from torch's, so the tests check those instead. A team of threads needs a machine with idle cores.
"""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import cuba
import numpy as np
import training
from common import N_CLASSES, photographs, random_model
from timing import Row, in_turns, main

import spikerig
from spikerig import LIF, Input, Network, Sparse
from spikerig.models.kernels import winograd
from spikerig.sim.engine import Engine, FastPaths, describe_paths

PEER = "switched off"


def on_and_off(job: str, net: Network, inputs: np.ndarray, switched_off: FastPaths) -> Iterator[Row]:
    """Time a run on the engine as it is, and on one with a path `switched_off`."""
    if describe_paths(net) == describe_paths(net, fast_paths=switched_off):
        print(f"| {job}: this machine does not take the path | | | | |")
        return
    with_path = partial(spikerig.run, net, inputs)
    without_path = partial(spikerig.run, net, inputs, Engine.with_fast_paths(switched_off))
    spikes = with_path(record=net.spiking)
    other_spikes = without_path(record=net.spiking)
    if not all(np.array_equal(spikes[name], other_spikes[name]) for name in net.spiking):
        raise SystemExit(f"{job}: the spikes differ when the path is switched off.")
    time_on, time_off = in_turns(with_path, without_path)
    yield Row(job, time_on, PEER, time_off)


def dot_products() -> Iterator[Row]:
    """The best case is a network whose layers all have few channels."""
    net = random_model("sew-small").integer_network()
    job = "Dot products: `sew-small`, 64 images"
    yield from on_and_off(job, net, photographs(64), FastPaths(dot_products=False))


def lookups() -> Iterator[Row]:
    """The best case is a network whose layers have at most 32 channels. A CPU with VNNI takes dot products instead."""
    net = random_model("sew-tiny").integer_network()
    yield from on_and_off("Lookups: `sew-tiny`, 64 images", net, photographs(64), FastPaths(lookups=False))


def filters() -> Iterator[Row]:
    """Without filters, each of CUBA's two synaptic currents sends an event for every neuron in every step."""
    net = cuba.network(cuba.draw(4000))
    job = "Filters: CUBA, 4,000 neurons, 2,000 steps"
    yield from on_and_off(job, net, cuba.start_signal(2000), FastPaths(filters=False))


def teams() -> Iterator[Row]:
    """The best case is a busy network, whose steps are long."""
    n_neurons = 20_000
    fan_out = 500
    rng = np.random.default_rng(0)
    pairs = np.unique(rng.integers(0, n_neurons**2, n_neurons * fan_out))
    pre, post = np.divmod(pairs, n_neurons)
    neurons = LIF(n_neurons, voltage_decay=0.9, voltage_bias=rng.uniform(0.1, 0.2, n_neurons))
    synapses = Sparse("neurons", "neurons", rng.normal(0, 0.01, len(pairs)), pre=pre, post=post, delay=1)
    net = Network({"start": Input(1), "neurons": neurons}, [synapses], "neurons")
    job = f"Teams of threads: {n_neurons:,} busy neurons with {fan_out} synapses each, 1,000 steps"
    yield from on_and_off(job, net, cuba.start_signal(1000), FastPaths(teams=False))


def without_winograd(job: Callable[[], object]) -> None:
    """Do a job with torch's own convolutions."""
    with mock.patch.object(winograd, "suits", return_value=False):
        job()


def winograd_convolutions() -> Iterator[Row]:
    """Time one step of training, with Winograd's convolutions and with torch's."""
    for name, batch_size in (("sew-small", 64), ("sew18", 16)):
        batch = training.labelled_photographs(batch_size, N_CLASSES)
        train_step = training.our_steps(random_model(name).train(), batch, "sgd")
        time_on, time_off = in_turns(train_step, partial(without_winograd, train_step), n_turns=3)
        yield Row(f"Winograd: a training step of `{name}`, batch {batch_size}", time_on, PEER, time_off)


if __name__ == "__main__":
    main(dot_products, lookups, filters, teams, winograd_convolutions)
