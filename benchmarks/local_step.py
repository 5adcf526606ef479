"""Time one step of a local closed loop with 1,000 neurons, as `link.step` takes it, with its checks of the input.

    python benchmarks/local_step.py [--beside FOLDER]

FOLDER is a checkout of another version of spikerig. Both then run in turns, each in processes of its own, and must
give the same spikes.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from closed_loop import N_INPUTS, N_OUTPUTS, N_POOL, network
from timing import Row, main, seconds

import spikerig
from spikerig import LIF, Dense, Input, Network
from spikerig.sim.backend import Link

N_STEPS = 1000
N_TURNS = 3
GAIN = 128
DECAY = 3686 / 4096  # the chip's nearest to 0.9


def in_integers(net: Network) -> Network:
    """Round a network by one fixed rule, since two versions of `spikerig.quantize` may round differently."""
    neurons = {name: LIF(lif.shape, threshold=GAIN, voltage_decay=DECAY) for name, lif in net.neurons.items()}
    projections = [replace(projection, weight=np.rint(projection.weight * GAIN)) for projection in net.projections]
    return Network(net.inputs | neurons, projections, net.output, integer=True)


def dense_network(rng: np.random.Generator, port: Input, is_recurrent: bool) -> Network:
    """Return a float network of the same size as `network`, with dense weights."""
    populations = {"in": port, "pool": LIF(N_POOL, voltage_decay=0.9), "out": LIF(N_OUTPUTS, voltage_decay=0.9)}
    projections = [
        Dense("in", "pool", rng.normal(0.015, 0.1, (N_POOL, N_INPUTS))),
        Dense("pool", "out", rng.normal(0.005, 0.05, (N_OUTPUTS, N_POOL))),
    ]
    if is_recurrent:
        projections.append(Dense("pool", "pool", rng.normal(-0.002, 0.02, (N_POOL, N_POOL)), delay=1))
    return Network(populations, projections, "out")


def run_loop(link: Link, inputs: np.ndarray) -> list[np.ndarray]:
    """Take a step for each row of `inputs`."""
    return [link.step(x) for x in inputs]


def measure() -> dict[str, tuple[float, str]]:
    """Return the seconds of a step in each job, and a hash of its spikes."""
    rng = np.random.default_rng(0)
    sparse = in_integers(network(rng))
    spikes = (rng.random((N_STEPS, N_INPUTS)) < 0.05).astype(np.uint8)
    values = rng.random((N_STEPS, N_INPUTS)) / 10
    jobs = {
        "sparse and recurrent, in integers": (sparse, spikes),
        "the same, given its spikes as floats": (sparse, spikes.astype(float)),
        "dense layers, in floats": (dense_network(rng, Input(N_INPUTS), is_recurrent=False), spikes),
        "the same, given values": (dense_network(rng, Input(N_INPUTS, kind="values"), is_recurrent=False), values),
        "dense and recurrent, in floats": (dense_network(rng, Input(N_INPUTS), is_recurrent=True), spikes),
    }
    results = {}
    for job, (net, inputs) in jobs.items():
        with spikerig.connect(net) as link:
            outputs = np.array(run_loop(link, inputs))
            if not outputs.any():
                raise SystemExit(f"The network is silent in the job '{job}'.")
            took = seconds(partial(run_loop, link, inputs), at_least=0.3, warm=False)
        results[job] = (took / N_STEPS, hashlib.sha256(outputs).hexdigest())
    return results


def measure_in(checkout: Path) -> dict[str, tuple[float, str]]:
    """Call `measure` in a new process, which imports spikerig from `checkout`."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--json"], env=environment))


def rows(other: Path | None) -> Iterator[Row]:
    """Time each job, beside the `other` checkout if there is one."""
    if other is None:
        for job, (took, _) in measure().items():
            yield Row(f"A local step: {job}", took)
        return
    our_turns = []
    their_turns = []
    for _ in range(N_TURNS):
        our_turns.append(measure_in(Path(__file__).resolve().parents[1]))
        their_turns.append(measure_in(other))
    for job in our_turns[0]:
        our_times, our_hashes = zip(*[turn[job] for turn in our_turns], strict=True)
        their_times, their_hashes = zip(*[turn[job] for turn in their_turns], strict=True)
        if our_hashes != their_hashes:
            raise SystemExit(f"The two versions differ in the job '{job}'.")
        yield Row(f"A local step: {job}", statistics.median(our_times), other.name, statistics.median(their_times))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, metavar="FOLDER")
    parser.add_argument("--json", action="store_true", help="print only this version's times and hashes")
    options = parser.parse_args()
    if options.json:
        print(json.dumps(measure()))
    else:
        main(partial(rows, options.beside))
