"""Time one simulated second of the CUBA network (Brette and others, 2007) beside Brian2's C++ mode and NEST.

All three get the same synapses and first voltages, record every spike, and must give the same ones. Build time is
left out, and each peer gets the faster of one thread and all. `--million` runs a million neurons on the engine.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
from timing import Row, main, seconds

import spikerig
from spikerig import LIF, Graded, Input, Network, OneToOne, Sparse


class SynapseType(NamedTuple):
    """The time constant of a synaptic current in ms, and what a spike adds to it in mV."""

    tau: float
    weight: float


DT = 0.1  # ms
STEPS = 10_000
FAN_IN = 80
EXCITATORY_SHARE = 0.8
REFRACTORY = 50  # steps
TAU = 20.0  # ms
REST = 11.0  # mV above the reset, like the threshold
THRESHOLD = 10.0
SYNAPSES = {"excitation": SynapseType(tau=5.0, weight=1.62), "inhibition": SynapseType(tau=10.0, weight=-9.0)}
THREADS = sorted({1, psutil.cpu_count(logical=False)})
BRIAN2_RUNS = 5


class Cuba(NamedTuple):
    """One drawn network: its voltages after the first step, and the sources and targets of each type of synapse."""

    voltages: np.ndarray
    ends: dict[str, tuple[np.ndarray, np.ndarray]]


class PeerRun(NamedTuple):
    """A peer's spikes, each as `step * neurons + neuron` in rising order, and the time of its simulation loop."""

    spikes: np.ndarray
    seconds: float


def draw(n: int) -> Cuba:
    """Draw a network of `n` neurons. Each has FAN_IN synapses on average, at any size."""
    rng = np.random.default_rng(0)
    # The gaps between connected pairs are geometric. A few too many are drawn, and those past the last pair dropped.
    gaps = rng.geometric(FAN_IN / n, int(1.01 * FAN_IN * n))
    post, pre = np.divmod(np.cumsum(gaps), n)
    exists = post < n
    excites = pre < EXCITATORY_SHARE * n
    ends = {}
    for name, chosen in (("excitation", exists & excites), ("inhibition", exists & ~excites)):
        ends[name] = pre[chosen].astype(np.int32), post[chosen].astype(np.int32)
    return Cuba(rng.uniform(0, THRESHOLD, n), ends)


def network(cuba: Cuba, delay: int = 1) -> Network:
    """Build the network for spikerig, with a synaptic `delay` in steps. Integration is exact.

    A LIF has one current, so each of CUBA's two is a graded population that leaks. One spike of the input "start"
    sets the first voltages.
    """
    n = len(cuba.voltages)
    voltage_decay = np.exp(-DT / TAU)
    bias = REST * (1 - voltage_decay)
    lif = LIF(n, threshold=THRESHOLD, voltage_decay=voltage_decay, voltage_bias=bias, refractory=REFRACTORY)
    populations = {"start": Input(1), "neurons": lif}
    projections = [Sparse("start", "neurons", cuba.voltages - lif.voltage_bias, pre=np.zeros(n), post=np.arange(n))]
    for name, (tau, weight) in SYNAPSES.items():
        pre, post = cuba.ends[name]
        current_decay = np.exp(-DT / tau)
        populations[name] = Graded(n)
        projections += [
            Sparse("neurons", name, np.full(len(pre), weight), pre=pre, post=post, delay=delay + 1),
            OneToOne(name, name, current_decay, delay=1),
            OneToOne(name, "neurons", tau / (tau - TAU) * (current_decay - voltage_decay)),
        ]
    return Network(populations, projections, "neurons")


def start_signal(n_steps: int) -> np.ndarray:
    """Return one sample of input, which spikes only in its first step."""
    signal = np.zeros((1, n_steps, 1), np.uint8)
    signal[0, 0] = 1
    return signal


def on_spikerig(net: Network, n_steps: int) -> np.ndarray:
    """Run the network on the engine, and list its spikes as a `PeerRun` does."""
    _, steps, neurons = spikerig.run(net, start_signal(n_steps)).events()
    return steps * net["neurons"].size + neurons


def on_brian2(cuba: Cuba, n_threads: int) -> PeerRun:
    """Run the network in Brian2's C++ standalone mode."""
    import brian2 as b2

    b2.set_device("cpp_standalone", build_on_run=False)
    b2.device.reinit()
    b2.device.activate(build_on_run=False)
    b2.prefs.devices.cpp_standalone.openmp_threads = n_threads if n_threads > 1 else 0  # 0 does without OpenMP

    equations = [f"dv/dt = (excitation + inhibition - (v - {REST})) / ({TAU} * ms) : 1 (unless refractory)"]
    for name, synapse_type in SYNAPSES.items():
        equations.append(f"d{name}/dt = -{name} / ({synapse_type.tau} * ms) : 1")
    group = b2.NeuronGroup(
        len(cuba.voltages),
        "\n".join(equations),
        method="exact",
        threshold=f"v > {THRESHOLD}",
        reset="v = 0",
        refractory=(REFRACTORY + 1) * DT * b2.ms,
    )
    group.v = cuba.voltages
    monitor = b2.SpikeMonitor(group)
    simulation = b2.Network(group, monitor)
    for name, (pre, post) in cuba.ends.items():
        synapses = b2.Synapses(group, group, on_pre=f"{name}_post += {SYNAPSES[name].weight}", delay=DT * b2.ms)
        by_source = np.argsort(pre, kind="stable")
        synapses.connect(i=pre[by_source], j=post[by_source])
        simulation.add(synapses)
    simulation.run((STEPS - 1) * DT * b2.ms, namespace={})

    with tempfile.TemporaryDirectory() as folder:
        b2.device.build(directory=folder, run=False)
        times = []
        for _ in range(BRIAN2_RUNS):
            b2.device.run(with_output=False)
            times.append(b2.device._last_run_time)
        steps = np.rint(monitor.t[:] / (DT * b2.ms)).astype(int) + 1
        return PeerRun(np.sort(steps * len(group) + monitor.i[:]), float(np.median(times)))


def on_nest(cuba: Cuba, n_threads: int) -> PeerRun:
    """Run the network in NEST."""
    os.environ["PYNEST_QUIET"] = "1"
    import nest

    nest.verbosity = nest.VerbosityLevel.ERROR
    nest.ResetKernel()
    nest.set(resolution=DT, local_num_threads=n_threads)
    parameters = {
        "C_m": TAU,  # with a capacitance equal to the time constant, a current is in mV
        "tau_m": TAU,
        "E_L": REST,
        "V_th": THRESHOLD,
        "V_reset": 0.0,
        "t_ref": REFRACTORY * DT,
        "tau_syn_ex": SYNAPSES["excitation"].tau,
        "tau_syn_in": SYNAPSES["inhibition"].tau,
        "V_m": cuba.voltages.tolist(),
    }
    neurons = nest.Create("iaf_psc_exp", len(cuba.voltages), parameters)
    for name, (pre, post) in cuba.ends.items():
        synapses = {"weight": np.full(len(pre), SYNAPSES[name].weight), "delay": np.full(len(pre), DT)}
        nest.Connect(pre.astype(np.int64) + 1, post.astype(np.int64) + 1, "one_to_one", synapses)  # it counts from 1
    recorder = nest.Create("spike_recorder")
    nest.Connect(neurons, recorder)

    with nest.RunManager():
        took = seconds(lambda: nest.Run(round((STEPS - 1) * DT, 1)), at_least=0, warm=False)
    steps = np.rint(np.asarray(recorder.events["times"]) / DT).astype(int)
    senders = np.asarray(recorder.events["senders"]) - 1
    return PeerRun(np.sort(steps * len(neurons) + senders), took)


def rows() -> Iterator[Row]:
    """Compare the engine with each peer, at two sizes."""
    for n in (4000, 40_000):
        cuba = draw(n)
        on_engine = partial(on_spikerig, network(cuba), STEPS)
        spikes = on_engine()
        for peer, simulate in (("Brian2, C++ standalone", on_brian2), ("NEST", on_nest)):
            runs = {n_threads: simulate(cuba, n_threads) for n_threads in THREADS}
            if not np.array_equal(runs[1].spikes, spikes):
                raise SystemExit(f"The engine and {peer} differ.")
            ours = seconds(on_engine, at_least=3)
            theirs = min(run.seconds for run in runs.values())
            yield Row(f"CUBA, {n:,} neurons, {len(spikes):,} spikes", ours, peer, theirs)


def million() -> Iterator[Row]:
    """Time building a network of a million neurons, and running it."""
    began = time.perf_counter()
    net = network(draw(1_000_000), delay=10)
    spikerig.run(net, start_signal(1))  # the first run compiles it
    yield Row("CUBA, a million neurons with delays of 1 ms: building it", time.perf_counter() - began)

    began = time.perf_counter()
    spikes = on_spikerig(net, 1000)
    yield Row(f"and 1,000 steps of it, with {len(spikes):,} spikes", time.perf_counter() - began)


if __name__ == "__main__":
    main(million if "--million" in sys.argv else rows)
