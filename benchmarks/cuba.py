"""Time one simulated second of the CUBA network (Brette and others, 2007) beside Brian2's C++ mode and NEST.

All three get the same synapses and first voltages, record every spike, and must give the same ones. Build time is
left out, and each peer gets the faster of one thread and all. `--million` runs a million neurons on the engine.
"""

import os
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
import psutil
from timing import Row, main, seconds

import spikerig
from spikerig import LIF, Graded, Input, Network, OneToOne, Sparse

DT, STEPS, FAN_IN, REFRACTORY = 0.1, 10_000, 80, 50  # ms, then counts
TAU, REST, THRESHOLD = 20.0, 11.0, 10.0  # ms, and mV above the reset
SYNAPSES = {"excitation": (5.0, 1.62), "inhibition": (10.0, -9.0)}  # a time constant and a weight
THREADS = sorted({1, psutil.cpu_count(logical=False)})


class Cuba(NamedTuple):
    voltages: np.ndarray  # after the first step
    ends: dict[str, tuple[np.ndarray, np.ndarray]]


def draw(n: int) -> Cuba:
    """Four fifths of the neurons excite. Each neuron has 80 synapses on average, at any size."""
    rng = np.random.default_rng(0)
    post, pre = np.divmod(np.cumsum(rng.geometric(FAN_IN / n, int(1.01 * FAN_IN * n))), n)
    kinds = (post < n) & (pre < 0.8 * n), (post < n) & (pre >= 0.8 * n)
    ends = {name: (pre[x].astype(np.int32), post[x].astype(np.int32)) for name, x in zip(SYNAPSES, kinds, strict=True)}
    return Cuba(rng.uniform(0, THRESHOLD, n), ends)


def network(cuba: Cuba, delay: int = 1) -> Network:
    """A LIF has one current, so each of CUBA's two is a graded population that leaks. Integration is exact."""
    n, kept = len(cuba.voltages), np.exp(-DT / TAU)
    lif = LIF(n, threshold=THRESHOLD, voltage_decay=kept, voltage_bias=REST * (1 - kept), refractory=REFRACTORY)
    projections = [Sparse("start", "neurons", cuba.voltages - lif.voltage_bias, pre=np.zeros(n), post=np.arange(n))]
    for name, (tau, weight) in SYNAPSES.items():
        (pre, post), decay = cuba.ends[name], np.exp(-DT / tau)
        projections += [
            Sparse("neurons", name, np.full(len(pre), weight), pre=pre, post=post, delay=delay + 1),
            OneToOne(name, name, decay, delay=1),
            OneToOne(name, "neurons", tau / (tau - TAU) * (decay - kept)),
        ]
    populations = {"start": Input(1), "neurons": lif} | {name: Graded(n) for name in SYNAPSES}
    return Network(populations, projections, "neurons")


def on_brian2(cuba: Cuba, n_threads: int) -> tuple[np.ndarray, float]:
    """Return each spike as step * n + neuron, and the time of the simulation loop alone."""
    import brian2 as b2

    b2.set_device("cpp_standalone", build_on_run=False)
    b2.device.reinit()
    b2.device.activate(build_on_run=False)
    b2.prefs.devices.cpp_standalone.openmp_threads = n_threads * (n_threads > 1)
    equations = f"dv/dt = (excitation + inhibition - (v - {REST})) / ({TAU} * ms) : 1 (unless refractory)\n"
    equations += "\n".join(f"d{name}/dt = -{name} / ({tau} * ms) : 1" for name, (tau, _) in SYNAPSES.items())
    events = {"threshold": f"v > {THRESHOLD}", "reset": "v = 0", "refractory": (REFRACTORY + 1) * DT * b2.ms}
    group = b2.NeuronGroup(len(cuba.voltages), equations, method="exact", **events)
    group.v = cuba.voltages
    parts = [
        b2.Synapses(group, group, on_pre=f"{name}_post += {w}", delay=DT * b2.ms) for name, (_, w) in SYNAPSES.items()
    ]
    for synapses, (pre, post) in zip(parts, cuba.ends.values(), strict=True):
        order = np.argsort(pre, kind="stable")
        synapses.connect(i=pre[order], j=post[order])
    b2.Network(group, *parts, monitor := b2.SpikeMonitor(group)).run((STEPS - 1) * DT * b2.ms, namespace={})
    with tempfile.TemporaryDirectory() as folder:
        b2.device.build(directory=folder, run=False)
        times = [b2.device.run(with_output=False) or b2.device._last_run_time for _ in range(5)]
        steps = np.rint(monitor.t[:] / (DT * b2.ms)).astype(int) + 1
        return np.sort(steps * len(group) + monitor.i[:]), float(np.median(times))


def on_nest(cuba: Cuba, n_threads: int) -> tuple[np.ndarray, float]:
    """Do as `on_brian2`. With a capacitance equal to the time constant, a current is in mV."""
    os.environ["PYNEST_QUIET"] = "1"
    import nest

    nest.verbosity = nest.VerbosityLevel.ERROR
    nest.ResetKernel()
    nest.set(resolution=DT, local_num_threads=n_threads)
    settings = {"C_m": TAU, "tau_m": TAU, "E_L": REST, "V_th": THRESHOLD, "V_reset": 0.0, "t_ref": REFRACTORY * DT}
    settings |= {"tau_syn_ex": SYNAPSES["excitation"][0], "tau_syn_in": SYNAPSES["inhibition"][0]}
    neurons = nest.Create("iaf_psc_exp", len(cuba.voltages), settings | {"V_m": cuba.voltages.tolist()})
    for name, (pre, post) in cuba.ends.items():
        synapses = {"weight": np.full(len(pre), SYNAPSES[name][1]), "delay": np.full(len(pre), DT)}
        nest.Connect(pre.astype(np.int64) + 1, post.astype(np.int64) + 1, "one_to_one", synapses)
    nest.Connect(neurons, recorder := nest.Create("spike_recorder"))
    with nest.RunManager():
        took = seconds(lambda: nest.Run(round((STEPS - 1) * DT, 1)), at_least=0, warm=False)
    steps = np.rint(np.asarray(recorder.events["times"]) / DT).astype(int)
    return np.sort(steps * len(neurons) + np.asarray(recorder.events["senders"]) - 1), took


def rows():
    start = np.eye(STEPS, 1, dtype=np.uint8)[None]
    for n in (4000, 40_000):
        net = network(cuba := draw(n))
        spikes = np.flatnonzero(spikerig.run(net, start).output)
        for peer, simulate in (("Brian2, C++ standalone", on_brian2), ("NEST", on_nest)):
            runs = [simulate(cuba, n_threads) for n_threads in THREADS]
            if not np.array_equal(runs[0][0], spikes):
                raise SystemExit(f"The engine and {peer} differ.")
            ours = seconds(lambda net=net: spikerig.run(net, start), at_least=3)
            yield Row(f"CUBA, {n:,} neurons, {len(spikes):,} spikes", ours, peer, min(took for _, took in runs))


def million():
    began, start = time.perf_counter(), np.eye(1000, 1, dtype=np.uint8)[None]
    spikerig.run(net := network(draw(1_000_000), delay=10), start[:, :1])
    yield Row("CUBA, a million neurons with delays of 1 ms: building it", time.perf_counter() - began)
    began, spikes = time.perf_counter(), spikerig.run(net, start).output
    yield Row(f"and 1,000 steps of it, with {np.count_nonzero(spikes):,} spikes", time.perf_counter() - began)


if __name__ == "__main__":
    main(million if "--million" in sys.argv else rows)
