"""Time the spiking pool and the reservoir beside their peers, and score their features.

- The plasticity paper's 90 samples go through the STDP pool, and through NEST, which runs 90 copies of it at once.
- A reservoir's states are computed by us and by reservoirpy.
- The default pool runs on growing tables.
- All four methods are scored on four small data sets.
"""

import os
import tracemalloc
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numba
import numpy as np
from sklearn import datasets
from timing import Row, main, seconds

import spikerig
from spikerig.features import EchoStateReservoir, SpikingPool
from spikerig.host.features import extraction, scoring
from spikerig.host.papers.plasticity import clusters
from spikerig.models.architectures.pool import PRESETS, pool

PAPER = PRESETS["paper"]
NEST_REPEATS = 5
N_COLUMNS = 8
RESERVOIRPY_STEPS = 60  # for each row, which leaves it less settled than ours

# Each takes a seed, and returns rows and labels.
DATA_SETS = {
    "circles": lambda seed: datasets.make_circles(500, noise=0.1, factor=0.5, random_state=seed),
    "moons": lambda seed: datasets.make_moons(500, noise=0.2, random_state=seed),
    "iris": lambda _: datasets.load_iris(return_X_y=True),
    "wine": lambda _: datasets.load_wine(return_X_y=True),
}


class NestRun(NamedTuple):
    """The (samples, neurons) spike counts of the pool, and the time of the simulation alone."""

    counts: np.ndarray
    seconds: float


def run_on_nest(net: spikerig.Network, samples: np.ndarray, n_threads: int) -> NestRun:
    """Build a copy of the paper's pool for each sample from NEST's default neurons, and run them all at once."""
    os.environ["PYNEST_QUIET"] = "1"
    import nest

    nest.verbosity = nest.VerbosityLevel.ERROR
    nest.ResetKernel()
    nest.set(resolution=1.0, local_num_threads=n_threads)
    sensor_currents = 380 + 320 * samples.ravel()  # in pA, as in the pool's "currents" coding
    sensors = nest.Create("iaf_psc_delta", samples.size, {"I_e": sensor_currents.tolist()})
    neurons = nest.Create("iaf_psc_delta", len(samples) * PAPER.neurons, {"I_e": float(PAPER.bias)})
    nest.SetDefaults("stdp_synapse", {"lambda": PAPER.rate, "Wmax": float(PAPER.limit)})

    first_id = {"sensors": 1, "pool": len(sensors) + 1}  # NEST numbers its nodes from 1
    copies = np.arange(len(samples))[:, None]
    for projection in net.incoming["pool"]:
        matrix = net.matrix(projection).tocoo()
        pre = first_id[projection.source] + copies * net[projection.source].size + matrix.col
        post = first_id["pool"] + copies * PAPER.neurons + matrix.row
        synapses = {
            "synapse_model": "stdp_synapse" if isinstance(projection, spikerig.STDP) else "static_synapse",
            "weight": np.tile(matrix.data, len(samples)),
            "delay": np.ones(pre.size),
        }
        nest.Connect(pre.ravel(), post.ravel(), "one_to_one", synapses)
    recorder = nest.Create("spike_recorder")
    nest.Connect(neurons, recorder)

    took = seconds(lambda: nest.Simulate(float(PAPER.steps)), at_least=0, warm=False)
    senders = np.asarray(recorder.events["senders"]) - first_id["pool"]
    counts = np.bincount(senders, minlength=len(neurons))
    return NestRun(counts.reshape(len(samples), PAPER.neurons), took)


def pool_beside_nest() -> Iterator[Row]:
    """NEST gets its best time, with one thread or with as many as the engine has."""
    samples, _ = clusters(seed=0)
    net = pool(samples.shape[1], PAPER, plastic=True)
    nest_runs = []
    for n_threads in {1, numba.config.NUMBA_NUM_THREADS}:
        nest_runs += [run_on_nest(net, samples, n_threads) for _ in range(NEST_REPEATS)]
    if not np.array_equal(nest_runs[0].counts, spikerig.run(net, samples).output.sum(axis=1)):
        raise SystemExit("The engine and NEST differ.")
    ours = seconds(lambda: spikerig.run(net, samples))
    yield Row("STDP pool, the paper's 90 samples", ours, "NEST", min(run.seconds for run in nest_runs))


def reservoir_beside_reservoirpy() -> Iterator[Row]:
    """reservoirpy takes sequences, so each row is repeated for some steps."""
    table = np.random.default_rng(0).normal(size=(200, N_COLUMNS))
    extractor = EchoStateReservoir().fit(table)
    sequences = np.repeat(extractor.scaler_.transform(table)[:, None], RESERVOIRPY_STEPS, axis=1)
    last_states = extractor.reservoir_.run(sequences)[:, -1]
    if not np.allclose(last_states, extractor.transform(table), atol=1e-4):
        raise SystemExit("The reservoir and reservoirpy differ.")
    ours = seconds(lambda: extractor.transform(table))
    theirs = seconds(lambda: extractor.reservoir_.run(sequences))
    yield Row("A reservoir's states for 200 rows", ours, "reservoirpy", theirs)


def growing_tables() -> Iterator[Row]:
    """Show how time and memory grow with the number of rows."""
    for n_rows in (1000, 10_000, 100_000):
        table = np.random.default_rng(0).normal(size=(n_rows, N_COLUMNS))
        extractor = SpikingPool().fit(table)
        tracemalloc.start()
        took = seconds(partial(extractor.transform, table), at_least=0, warm=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield Row(f"Default STDP pool, {n_rows:,} rows ({peak_bytes / 1e6:.0f} MB at most)", took)


def rows() -> Iterator[Row]:
    """Yield all the timings."""
    yield from pool_beside_nest()
    yield from reservoir_beside_reservoirpy()
    yield from growing_tables()


def print_accuracies(n_seeds: int = 5) -> None:
    """Print the mean and the lowest accuracy over seeds, each with a new pool, new folds and new made-up data."""
    headings = ["Data", "Raw", *(f"`{method}`" for method in extraction.METHODS)]
    print("\n| " + " | ".join(headings) + " |")
    print("|---" * len(headings) + "|")
    for name, draw in DATA_SETS.items():
        raw = []
        by_method = {method: [] for method in extraction.METHODS}
        for seed in range(n_seeds):
            table, labels = draw(seed)
            for method, accuracies in by_method.items():
                scores = scoring.cross_validate(extraction.transformer(method, seed=seed), table, labels, seed)
                accuracies.append(scores.value)
            raw.append(scores.raw)  # the same for every method
        cells = [f"{np.mean(accuracies):.3f} ({min(accuracies):.3f})" for accuracies in (raw, *by_method.values())]
        print("| " + " | ".join([name, *cells]) + " |", flush=True)


if __name__ == "__main__":
    main(rows)
    print_accuracies()
