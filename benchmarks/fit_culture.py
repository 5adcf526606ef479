"""Fit the emulated culture's traits to real recordings, or with --rounds 0 compare the shipped ones.

    python benchmarks/fit_culture.py DATA

DATA holds axion/*.csv and eglen_epa/*DIV09*.h5, for spontaneous activity, and isomura2023/mix0_culture1.npz, for
evoked responses and drift. No gate's accuracy takes part in the fit.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from scipy.optimize import curve_fit

from spikerig.targets.mea.culture import ELECTRODES, Culture, Traits
from spikerig.targets.mea.recordings import read_spikes, well_of
from spikerig.targets.mea.rigfile import read_rig
from spikerig.targets.mea.safety import charge_nc

# Each statistic, and the miss in its logarithm that costs 1.
SCALES = {
    "mean rate, Hz": 0.5,
    "spread of log10 rates": 0.15,
    "network bursts a minute": 0.7,
    "share of spikes in bursts": 0.5,
    "evoked spikes an electrode": 0.2,
    "their spread over electrodes": 0.2,
    "their Fano factor": 0.3,
    "both inputs over the sum of each": 0.1,
    "1 - correlation of the inputs' responses": 0.3,
    "1 - correlation after drift": 0.3,
}
FITTED = [name for name in asdict(Traits()) if name != "drift_s"]
EARLY = 512  # trials


def spontaneous(times, electrodes, seconds):
    """Describe one well. A network burst is 100 ms in which half of the active electrodes, and at least 4, fire."""
    rates = np.unique(electrodes, return_counts=True)[1] / seconds
    bins = (times / 0.1).astype(int)
    active = np.bincount(np.unique(np.stack([bins, electrodes]), axis=1)[0])
    bursting = active >= max(len(rates) / 2, 4)
    onsets = np.count_nonzero(np.diff(bursting.astype(int), prepend=0) == 1)
    return [rates.mean(), np.log10(rates).std(), onsets / seconds * 60, bursting[bins].mean()]


def pattern(bits, counts):
    """Return the mean response of each electrode to each input alone."""
    return np.stack([counts[(bits == alone).all(axis=1)].mean(axis=0) for alone in ([1, 0], [0, 1])])


def distance(a, b):
    return 1 - np.corrcoef(a.ravel(), b.ravel())[0, 1]


def evoked(bits, counts):
    """Describe responses to two inputs."""
    alone, first = pattern(bits, counts), counts[(bits == [1, 0]).all(axis=1)]
    heard = first.mean(axis=0) > 0.2
    fano = np.median(first.var(axis=0, ddof=1)[heard] / first.mean(axis=0)[heard])
    both = counts[bits.all(axis=1)].mean()
    return [alone.mean(), alone.std() / alone.mean(), fano, both / (2 * alone.mean()), distance(*alone)]


def real(folder):
    """Return the statistics to aim for, each plate's own, and the time constant of drift in trials."""
    plates = []
    for path in (next(folder.glob("axion/*.csv")), next(folder.glob("eglen_epa/*DIV09*.h5"))):
        plate = read_spikes(path)
        wells = [plate.well(name) for name in sorted(set(map(well_of, plate.names)))]
        described = [spontaneous(w.times - w.start, w.channels, w.duration) for w in wells if len(w.names) >= 8]
        plates.append(np.median(described, axis=0))
    trials = np.load(folder / "isomura2023" / "mix0_culture1.npz")
    bits, counts = trials["s"], trials["r"].astype(float)
    lags = np.arange(0, len(bits), EARLY)
    patterns = [pattern(bits[i : i + EARLY], counts[i : i + EARLY]) for i in lags]
    distances = [distance(patterns[0], later) for later in patterns]
    (most, drift_trials), _ = curve_fit(lambda t, a, tau: a * (1 - np.exp(-t / tau)), lags, distances, (0.1, 3000))
    # The plates differ tenfold in rate, so aim between them.
    return np.r_[np.sqrt(plates[0] * plates[1]), evoked(bits[:EARLY], counts[:EARLY]), most], plates, drift_trials


def emulated(traits, seed, seconds, repeats):
    """Measure one emulated culture as the real ones, with the built-in rig's wiring, pulse and timing."""
    rig, culture = read_rig("emulator"), Culture(seed, traits)
    times, electrodes = culture.advance(seconds)
    wells = [spontaneous(times[kept], electrodes[kept], seconds) for kept in electrodes % 4 == np.c_[:4]]
    halves = np.array_split([ELECTRODES.index(name) for name in rig.wiring.values()], 2)
    bits, blocks = np.tile([[1, 0], [0, 1], [1, 1]], (repeats, 1)), []
    for _ in range(2):
        counts = []
        for pair in bits:
            start = seconds = seconds + rig.timing.interval
            for electrode in np.concatenate([half for half, bit in zip(halves, pair, strict=True) if bit]):
                culture.stimulate(start, electrode, charge_nc(rig.stimulus, rig.profile))
            times, electrodes = culture.advance(start + rig.timing.window)
            counts.append(np.bincount(electrodes[times > start + rig.timing.blank], minlength=len(ELECTRODES)))
        blocks.append(np.array(counts))
        culture.age(100 * traits.drift_s)
    drift = distance(*(pattern(bits, block) for block in blocks))
    return np.r_[np.median(wells, axis=0), evoked(bits, blocks[0]), drift]


def cost(traits, target, seeds):
    with np.errstate(all="ignore"):
        measured = np.mean([emulated(traits, seed, 60, 8) for seed in seeds], axis=0)
        misses = np.log((measured + 0.05 * target) / (1.05 * target)) / list(SCALES.values())
    return np.nan_to_num(np.sum(misses**2), nan=np.inf)


def fit(start, target, rounds, rng):
    """Search by the cross-entropy method, in the traits' logarithms, on new cultures in each round."""

    def moved(step):
        scaled = {name: getattr(start, name) * np.exp(x) for name, x in zip(FITTED, step, strict=True)}
        return replace(start, **scaled | {"hearing": start.hearing + 2 * step[FITTED.index("hearing")]})

    mean, spread = np.zeros(len(FITTED)), np.full(len(FITTED), 0.25)
    for i in range(rounds):
        steps = rng.normal(mean, spread, (24, len(FITTED)))
        costs = np.array([cost(moved(step), target, [100 + 2 * i, 101 + 2 * i]) for step in steps])
        best = steps[costs.argsort()[:6]]
        mean, spread = best.mean(axis=0), 0.7 * spread + 0.3 * best.std(axis=0)
        print(f"round {i + 1}: median cost {np.median(costs):.1f}, best {costs.min():.1f}", flush=True)
    return moved(mean)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    target, plates, drift_trials = real(options.data)
    start = replace(Traits(), drift_s=round(drift_trials, -2))  # the built-in rig has one trial a second
    traits = fit(start, target, options.rounds, np.random.default_rng(options.seed))
    print(", ".join(f"{name}={value:.3g}" for name, value in asdict(traits).items()))
    measured = np.array([emulated(traits, seed, 300, 30) for seed in range(10)])
    print("| Statistic | Real | Emulated: median (range) of 10 cultures that the fit did not see |\n|---|---|---|")
    for i, (name, values) in enumerate(zip(SCALES, measured.T, strict=True)):
        each = f" (Axion {plates[0][i]:.2g}, EPA {plates[1][i]:.2g})" if i < len(plates[0]) else ""
        print(
            f"| {name} | {target[i]:.2g}{each} | {np.median(values):.2g} ({values.min():.2g} to {values.max():.2g}) |"
        )


if __name__ == "__main__":
    main()
