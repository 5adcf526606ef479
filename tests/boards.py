"""What the tests of the C runtime and the firmware share."""

import os
import shutil
from dataclasses import replace

import fuzzing
import numpy as np
import pytest

import spikerig
from spikerig import LIF, Conv, Dense, Graded, Input, Network, OneToOne
from spikerig.sim.backend import find_backend
from spikerig.sim.signals import random_inputs

N_NETWORKS = int(os.environ.get("SPIKERIG_FUZZ", "30"))


def skip_if(reason):
    """Skip a test for `reason`, if there is one. CI installs every tool, so there it fails instead."""
    if reason and os.environ.get("SPIKERIG_NO_SKIPPED_BOARDS"):
        pytest.fail(reason)
    if reason:
        pytest.skip(reason)


def need_qemu():
    skip_if(find_backend("qemu").missing())


def need_program(name):
    skip_if(None if shutil.which(name) else f"{name} is not installed")
    return name


def wide(rng):
    """Layers that cross the runtime's limits: more events than a list holds, and weights wider than a byte."""
    size = int(rng.integers(1, 400))
    port = Input(size, kind="values", low=-3, high=3) if rng.random() < 0.5 else Input(size, rate=rng.uniform(0, 1))
    hidden = LIF(int(rng.integers(1, 70)), threshold=int(rng.integers(0, 3000)), voltage_decay=0.5)
    largest = rng.choice([2, 128, 256, 3000])
    weight = rng.integers(-largest, largest, (hidden.size, size))
    readout = rng.choice([-32767, -129, -128, 127, 128, 32767], (3, hidden.size))
    projections = [Dense("in", "hidden", weight), Dense("hidden", "out", readout), OneToOne("in", "copy", -200)]
    populations = {"in": port, "hidden": hidden, "copy": Graded(size, rectify=True), "out": Graded(3)}
    return Network(populations, projections, "out", integer=True)


def convolution(rng):
    """One convolution of any geometry."""
    groups = int(rng.integers(1, 4))
    source = (groups * int(rng.integers(1, 3)), *rng.integers(5, 10, 2).tolist())
    weight = rng.integers(-200, 200, (groups * rng.integers(1, 4), source[0] // groups, *rng.integers(1, 4, 2)))
    geometry = {"stride": rng.integers(1, 4, 2), "padding": rng.integers(0, 4, 2), "dilation": rng.integers(1, 3, 2)}
    conv = Conv("in", "out", weight, groups=groups, delay=int(rng.integers(3)), **geometry)
    populations = {"in": Input(source, kind="values", low=-2, high=2), "out": Graded(conv.output_shape(source))}
    return Network(populations, [conv], "out", integer=True)


def grouped_layer(rng):
    """A recurrent layer in several populations, as `train` makes it, with a delay for each source or each synapse."""
    sizes = {f"group{i}": int(rng.integers(1, 30)) for i in range(rng.integers(2, 4))}
    populations = {"in": Input(5), "out": Graded(2)}
    projections = []
    refractory = int(rng.choice([0, 2]))
    for name, size in sizes.items():
        decay = rng.integers(4097) / 4096
        populations[name] = LIF(
            size, threshold=rng.integers(100, 300, size), voltage_decay=decay, refractory=refractory
        )
        projections += [Dense("in", name, rng.integers(-50, 150, (size, 5))), Dense(name, "out", np.ones((2, size)))]
        projections += [OneToOne(name, name, -30, delay=1)] * int(rng.random() < 0.2)
        own_delays = rng.integers(1, rng.choice([5, 20, 300], p=[0.5, 0.4, 0.1]), size)
        for target, n_targets in sizes.items():
            delays = own_delays if rng.random() < 0.9 else rng.integers(1, 5, (n_targets, size))
            weight = rng.integers(1, 60, (n_targets, size)) * rng.choice([-1, 1], (n_targets, size))
            projections.append(spikerig.Delayed.from_dense(name, target, weight, delays))
    return Network(populations, projections, "out", integer=True)


FAMILIES = [fuzzing.mixed, fuzzing.temporal, grouped_layer, fuzzing.residual, fuzzing.gates, wide, convolution]


def compare_random_networks(target, n_networks):
    """Check `n_networks` active integer networks against the reference, in every spike, value and voltage."""
    backend = find_backend(target)
    n_checked = 0
    later_parts = set()
    for seed in range(20 * n_networks):
        rng = np.random.default_rng(seed)
        net = FAMILIES[n_checked % len(FAMILIES)](rng)
        if not net.integer:
            continue
        x = random_inputs(replace(net, steps=int(rng.integers(1, 25))), rng.integers(1, 4), seed)
        expected = spikerig.run(net, x, "reference", record="all", voltages=True)
        if not expected.output.any():
            continue
        actual = spikerig.run(net, x, backend, record="all", voltages=True)
        for name in net.neurons:
            np.testing.assert_array_equal(actual[name], expected[name], f"seed {seed}: '{name}'")
        for name in net.with_voltage:
            np.testing.assert_array_equal(actual.voltages[name], expected.voltages[name], f"seed {seed}: '{name}'")
        later_parts |= fuzzing.later_parts(net)
        n_checked += 1
        if n_checked == n_networks:
            return later_parts
    raise AssertionError(f"Only {n_checked} networks were integer and active.")


def recurrent_network(n_inputs=12, n_neurons=40, seed=0):
    """Return a small quantised recurrent network with a leaky readout, and input for it."""
    rng = np.random.default_rng(seed)
    populations = {
        "in": Input(n_inputs, kind="values", low=-1, high=1),
        "hidden": LIF(n_neurons, voltage_decay=0.9, current_decay=0.5, voltage_bias=rng.uniform(0, 0.1, n_neurons)),
        "out": spikerig.Integrator(3, voltage_decay=0.8),
    }
    projections = [
        Dense("in", "hidden", rng.normal(0, n_inputs**-0.5, (n_neurons, n_inputs))),
        Dense("hidden", "hidden", rng.normal(0, n_neurons**-0.5, (n_neurons, n_neurons)), delay=1),
        Dense("hidden", "out", rng.normal(0, 0.3, (3, n_neurons))),
    ]
    net = spikerig.quantize(Network(populations, projections, "out"))
    return net, rng.uniform(-1, 1, (2, 30, n_inputs))
