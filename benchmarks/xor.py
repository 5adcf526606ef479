"""Time the gates paper's XOR experiment, 100 s in steps of 0.1 ms, beside Brian2's C++ standalone mode.

Each has one thread and the same input, and build time is left out. Brian2 needs a C++ compiler.
"""

import statistics
import tempfile
import time

import brian2 as b2
import numpy as np
from timing import Row, main

import spikerig
from spikerig.logic import gate, spike_trains

net = gate("xor")
trains = spike_trains(np.random.default_rng(0).random((1, 10_000, 2)) < (0.3, 0.6))
names = list(net.neurons)
depth = {"lines": 0, "and": 1, "or": 1, "nand": 2, "xor": 3}

with tempfile.TemporaryDirectory() as folder:
    b2.set_device("cpp_standalone", directory=folder, build_on_run=False)
    steps, lines = np.nonzero(trains[0])
    inputs = b2.SpikeGeneratorGroup(3, lines, steps * b2.defaultclock.dt)
    neurons = b2.NeuronGroup(4, "dv/dt = -v / (1 * ms) : 1", threshold="v > 1", reset="v = 0", method="exact")
    network = b2.Network(inputs, neurons, monitor := b2.SpikeMonitor(neurons))
    for group in (inputs, neurons):
        # One Synapses object for each group is Brian2's fastest. A spike takes a step there, so paths are balanced.
        own = [p for p in net.projections if (p.source == "lines") == (group is inputs)]
        synapses = b2.Synapses(group, neurons, "w : 1", on_pre="v += w")
        synapses.pre.when = "before_thresholds"
        pre = [int(p.pre[0]) if group is inputs else names.index(p.source) for p in own]
        synapses.connect(i=pre, j=[names.index(p.target) for p in own])
        synapses.w = [p.weight[0] for p in own]
        synapses.delay = [depth[p.target] - depth[p.source] - 1 for p in own] * b2.defaultclock.dt
        network.add(synapses)
    network.run(100 * b2.second, namespace={})
    b2.device.build(directory=folder, run=False)

    ours, theirs = [], []
    for _ in range(6):
        b2.device.run(with_output=False)
        theirs.append(b2.device._last_run_time)  # the simulation loop alone
        began = time.perf_counter()
        output = spikerig.run(net, trains).output
        ours.append(time.perf_counter() - began)
    fired = np.rint(monitor.t[monitor.i[:] == names.index("xor")] / b2.defaultclock.dt) - depth["xor"]

if not np.array_equal(fired, np.flatnonzero(output)):
    raise SystemExit("The engine and Brian2 differ.")
job = f"The gates paper's XOR for 100 s, {len(fired):,} spikes"
main(lambda: [Row(job, statistics.median(ours[1:]), "Brian2, C++ standalone", statistics.median(theirs[1:]))])
