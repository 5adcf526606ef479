"""Does a pulse matter more when it falls within a burst? Each culture is paired with a yoked control.

The first culture of a pair gets a pulse whenever it starts a network burst. The yoked one gets the same pulses at the
same times, whatever it is doing. So the two differ only in whether the pulses depend on their own activity.

The pair is the unit, and each culture gives one number: the change in its spontaneous firing. The emulator does not
learn, so expect no effect.
"""

import tempfile
from pathlib import Path

import numpy as np

from spikerig.host.mea.protocols import compare, open_bench

TICK_S = 0.05
BURST_ELECTRODES = 12  # that fire within one tick
DEAF_S = 1.0  # after a pulse, or else the answer to each pulse would cause the next


class BurstTrigger:
    """The loop's function: it asks for a pulse on every channel when a burst begins."""

    def __init__(self):
        self.deaf_until = -np.inf

    def __call__(self, tick):
        if tick.stop < self.deaf_until or np.count_nonzero(tick.counts) < BURST_ELECTRODES:
            return None
        self.deaf_until = tick.stop + DEAF_S
        tick.mark("burst", spikes=len(tick.times))
        return tick.train(tick.channels)


def listen(bench, label, seconds):
    """Return the number of spikes in the next `seconds`."""
    bench.mark(label)
    start = bench.now
    return len(bench.read(start, start + seconds).times)


def measure(rig, log, yoked_to=None, seconds=90, **options):
    """Run the protocol on one culture: listen, stimulate and listen, for `seconds` each.

    Return the log2 of its firing afterwards over its firing before, and its schedule, which is the times of its pulses.
    Given another culture's schedule as `yoked_to`, it gets those pulses.
    """
    with open_bench(rig, log, name="bursts", settings={"yoked": yoked_to is not None}, **options) as bench:
        before = listen(bench, "before", seconds)

        bench.mark("stimulation")
        start = bench.now
        if yoked_to is None:
            bench.loop(BurstTrigger(), seconds, TICK_S)
        else:
            for time in yoked_to:
                bench.play(bench.train(bench.channels), at=start + time)
        bench.wait_until(start + seconds + 5)  # so that fatigue is not taken for a lasting change

        after = listen(bench, "after", seconds)
    return np.log2((after + 1) / (before + 1)), [played.time - start for played in bench.played]


def experiment(folder, seed=0, n_pairs=4, seconds=90):
    """Compare each triggered culture with the one that is yoked to it."""
    rng = np.random.default_rng(seed)
    triggered = np.empty(n_pairs)
    yoked = np.empty(n_pairs)
    for i in range(n_pairs):
        first_seed, second_seed = rng.integers(2**31, size=2).tolist()
        first_log = Path(folder) / f"triggered-{i}.jsonl"
        second_log = Path(folder) / f"yoked-{i}.jsonl"
        triggered[i], schedule = measure("emulator", first_log, None, seconds, seed=first_seed)
        yoked[i], _ = measure("emulator", second_log, schedule, seconds, seed=second_seed)
    return compare(triggered, yoked, paired=True)


if __name__ == "__main__":
    logs = tempfile.mkdtemp(prefix="bursts-", dir=".")
    print(f"Change in log2 firing, triggered less yoked: {experiment(logs)}. The logs are in {logs}.")
