"""A 1 kHz closed loop with 1,000 neurons, over a pseudo-terminal to `spikerig serve` in another process.

    python benchmarks/closed_loop.py [--seconds 60] [--memory-ticks 1000000]

The agent opens one end of the pseudo-terminal by name, and this process has the other. So the figures hold the
protocol, pyserial, the kernel and the network's step, but no time on a wire. Linux and macOS only.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
import tty
from collections.abc import Iterator
from unittest import mock

import numpy as np
import psutil

import spikerig
from spikerig import LIF, Input, Network, Sparse
from spikerig.sim.backend import Link, find_backend

TICK = 0.001
N_INPUTS = 64
N_POOL = 984
N_OUTPUTS = 16
GOAL_US = 250


def network(rng: np.random.Generator) -> Network:
    """Return 64 electrodes into a recurrent pool, which drives 16 outputs."""

    def wire(source: str, target: str, shape: tuple[int, int], mean: float, delay: int = 0) -> Sparse:
        weights = rng.normal(mean, 0.15, shape)
        is_connected = rng.random(shape) < 0.1
        weights[~is_connected] = 0
        return Sparse.from_matrix(source, target, weights, delay=delay)

    populations = {
        "in": Input(N_INPUTS),
        "pool": LIF(N_POOL, voltage_decay=0.9),
        "out": LIF(N_OUTPUTS, voltage_decay=0.9),
    }
    projections = [
        wire("in", "pool", (N_POOL, N_INPUTS), 0.25),
        wire("pool", "pool", (N_POOL, N_POOL), -0.02, delay=1),
        wire("pool", "out", (N_OUTPUTS, N_POOL), 0.05),
    ]
    return Network(populations, projections, "out")


@contextlib.contextmanager
def served(net: Network) -> Iterator[tuple[Link, psutil.Process]]:
    """Start an agent, and connect to it."""
    ours, theirs = os.openpty()
    tty.setraw(theirs)
    os.set_blocking(ours, False)
    with subprocess.Popen([sys.executable, "-m", "spikerig", "serve", "--port", os.ttyname(theirs)]) as agent:
        try:
            backend = find_backend("serial:pty?timeout=30")
            with mock.patch("os.open", return_value=ours):  # our end has no name for pyserial to open
                backend.missing()
            with spikerig.connect(net, backend) as link:
                yield link, psutil.Process(agent.pid)
        finally:
            agent.terminate()
            agent.wait()


def paced(link: Link, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Step once a tick. Return the outputs, the round trips, and how many answers came after their tick's end."""
    outputs = np.zeros((len(inputs), N_OUTPUTS), np.uint8)
    trips = np.zeros(len(inputs))
    missed = 0
    start = time.perf_counter()
    for i, x in enumerate(inputs):
        while (sent := time.perf_counter()) < start + i * TICK:
            pass  # a sleep would overrun the tick
        outputs[i] = link.step(x)
        answered = time.perf_counter()
        trips[i] = answered - sent
        if answered > start + (i + 1) * TICK:
            missed += 1
    return outputs, trips, missed


def megabytes(*processes: psutil.Process) -> str:
    """Describe each process's resident memory."""
    return " and ".join(f"{process.memory_info().rss / 1e6:.2f}" for process in processes)


def main() -> None:
    """Time the loop, check its spikes against a local one, and then watch both processes' memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--memory-ticks", type=int, default=1_000_000)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    net = spikerig.quantize(network(rng))
    n_ticks = round(options.seconds / TICK)
    inputs = (rng.random((n_ticks, N_INPUTS)) < 0.05).astype(np.uint8)
    rate = spikerig.run(net, inputs[None, :2000], record="pool")["pool"].mean() / TICK
    print(f"{net!r}, {net.total_synapses:,} synapses, the pool at {rate:.0f} Hz")
    with spikerig.connect(net) as local:
        expected = np.array([local.step(x) for x in inputs])
    with served(net) as (link, agent):
        for x in inputs[:1000]:  # the engine compiles on its first step
            link.step(x)
        link.reset()
        outputs, trips, missed = paced(link, inputs)
        median, p99, worst = np.percentile(trips * 1e6, [50, 99, 100])
        print(
            f"Round trip: median {median:.0f} us (goal: {GOAL_US}), 99th percentile {p99:.0f} us, worst {worst:.0f} us"
        )
        print(f"Missed ticks: {missed:,} of {len(inputs):,}")
        print(f"Output spikes: {expected.sum():,}, of which {(outputs != expected).sum()} differ from a local loop's")
        for i in range(options.memory_ticks + 1):
            if i % max(options.memory_ticks // 4, 1) == 0:
                print(f"After {i:,} more ticks, host and agent hold {megabytes(psutil.Process(), agent)} MB")
            link.step(inputs[i % len(inputs)])
    is_exact = expected.any() and (outputs == expected).all()
    sys.exit(0 if is_exact and median < GOAL_US else 1)


if __name__ == "__main__":
    main()
