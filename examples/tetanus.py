"""Does a tetanus change a culture's response? Probe, tetanus, probe, against cultures that get a sham.

The culture is the unit: each gives one number, its change in response. The emulator does not learn, so expect no
effect. On a real rig, call `measure` once for each culture, with its rig file and `arm=True`.
"""

import tempfile
from pathlib import Path

import numpy as np

from spikerig.host.mea.protocols import compare, open_bench

PROBE_EVERY_S = 1.0
RESPONSE_S = 0.1


def probe(bench, n_probes):
    """Give single pulses on the first channel, and return the number of spikes that follow them."""
    pulse = bench.train(bench.channels[0])
    first = bench.now
    n_spikes = 0
    for i in range(n_probes):
        start = bench.play(pulse, at=first + i * PROBE_EVERY_S)
        n_spikes += len(bench.read(start, start + RESPONSE_S).times)
    bench.wait(PROBE_EVERY_S)
    return n_spikes


def measure(rig, log, is_sham, n_probes=15, **options):
    """Run the protocol on one culture. Return the log2 of its response afterwards over its response before."""
    with open_bench(rig, log, name="tetanus", settings={"sham": is_sham}, **options) as bench:
        bench.mark("before")
        before = probe(bench, n_probes)

        bench.mark("sham" if is_sham else "tetanus")
        tetanus = bench.train(bench.channels[0], count=20, hz=100)
        for _ in range(5):
            if not is_sham:
                bench.play(tetanus)
            bench.wait(1)
        bench.wait(5)  # so that fatigue is not taken for a lasting change

        bench.mark("after")
        after = probe(bench, n_probes)
    return np.log2((after + 1) / (before + 1))


def experiment(folder, seed=0, n_cultures=8, n_probes=15):
    """Draw half of the cultures for the sham arm, and compare the arms."""
    rng = np.random.default_rng(seed)
    are_sham = rng.permutation(n_cultures) < n_cultures / 2
    changes = np.empty(n_cultures)
    for i, is_sham in enumerate(are_sham):
        log = Path(folder) / f"culture-{i}.jsonl"
        changes[i] = measure("emulator", log, is_sham, n_probes, seed=int(rng.integers(2**31)))
    return compare(changes[~are_sham], changes[are_sham])


if __name__ == "__main__":
    logs = tempfile.mkdtemp(prefix="tetanus-", dir=".")
    print(f"Change in log2 response, tetanus less sham: {experiment(logs)}. The logs are in {logs}.")
