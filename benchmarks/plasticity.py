"""Measure whether STDP or intrinsic plasticity (IP) helps a linear readout on real sequences.

Usage: python benchmarks/plasticity.py DATA [--train N] [--validation N] [--test N] [--group G --test-group NAME]

DATA is anything that `spikerig features` takes as sequences. The training split is divided into samples to fit on and
samples to validate on. With the first seed, each method tries six settings, and keeps those that do best
on the validation samples. Only then is it scored on the test split, once for each of the seeds. A plastic method and
its fixed twin share their wiring in each seed, so their difference is paired.
"""

import argparse
import itertools
import time
from dataclasses import replace

import numpy as np

from spikerig import run
from spikerig.host.data.groups import Grouping
from spikerig.host.data.sequences import load_sequences
from spikerig.host.data.splits import Split
from spikerig.host.features import scoring
from spikerig.host.features.extraction import transformer
from spikerig.host.features.sequence_extraction import answer, cases_of, clips_of, features_of, raw_values
from spikerig.host.features.sequences import DEFAULT_SEGMENTS
from spikerig.host.learning.statistics import paired_mean_difference

PRETRAINING_STEPS = 5000  # as many as IP is tuned on
# A plastic method starts from its fixed twin's best settings, and tries those of its own rule.
POOLS = {"gain": (0.5, 1, 2), "weight": (0.5, 1.2)}
RESERVOIRS = {"gain": (0.3, 1), "leak": (0.03, 0.15, 0.7)}
STDP_RULES = {"rate": (0.005, 0.05), "alpha": (0.7, 1, 2)}
IP_RULES = {"rate": (1e-4, 1e-3), "sigma": (0.1, 0.25, 0.5)}
METHODS = {
    "static": (None, POOLS),
    "stdp": ("static", STDP_RULES),
    "stdp, then frozen": ("static", STDP_RULES),
    "esn": (None, RESERVOIRS),
    "esn-ip": ("esn", IP_RULES),
}


def fitted(method: str, settings: dict, seed: int, train: Split):
    """Return the method's extractor, fitted to `train`."""
    clips = clips_of(train)
    extractor = transformer(method.partition(",")[0], seed=seed, **settings).fit(clips)
    if method == "stdp, then frozen":
        # The synapses learn from training samples that are played end to end, and then keep those weights.
        steps = np.concatenate(list(clips))[:PRETRAINING_STEPS]
        net = extractor.network_
        learned = run(net, extractor.scale(steps[None])).weights["excitation"][0]
        rule = net.plastic["excitation"]
        projections = [rule.static(learned) if each is rule else each for each in net.projections]
        extractor.network_ = replace(net, projections=projections)
    return extractor


def score(train_values: np.ndarray, train: Split, test_values: np.ndarray, test: Split, seed: int) -> float:
    """Return the accuracy or the R² of a readout that is fitted on `train`."""
    answers = answer(train_values, train, test_values, test, seed)
    return float(scoring.credits(answers, cases_of(test).targets, test.is_regression).mean())


def score_method(method: str, settings: dict, seed: int, train: Split, test: Split) -> float:
    """Fit an extractor and a readout on `train`, and score them on `test`."""
    extractor = fitted(method, settings, seed, train)
    return score(features_of(extractor, train), train, features_of(extractor, test), test, seed)


def choose(method: str, start: dict, grid: dict, train: Split, validation: Split) -> tuple[dict, float]:
    """Return the settings on the `grid` that do best on the validation samples, and their score there."""
    candidates = [start | dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    scores = [score_method(method, settings, 0, train, validation) for settings in candidates]
    best = int(np.argmax(scores))
    return candidates[best], scores[best]


def main() -> None:
    """Print a table with a row for each method."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    for name in ("--train", "--validation", "--test"):
        parser.add_argument(name, type=int, help="the most samples in this split")
    parser.add_argument("--group")
    parser.add_argument("--test-group", action="append")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()

    data = load_sequences(options.data, grouping=Grouping.from_options(options.group, options.test_group))
    kept, validation = data.hold_out(seed=0)
    train = data.train.take(kept[: options.train])
    validation = validation.at_most(options.validation)
    test = data.test.at_most(options.test)
    print(f"{len(train.y)} samples to fit on, {len(validation.y)} to validate on and {len(test.y)} to test on.\n")
    print("| Method | Settings | Validation | Test, mean (lowest to highest) | Against its fixed twin |")
    print("|---|---|---|---|---|")
    raw = score(raw_values(train, DEFAULT_SEGMENTS), train, raw_values(test, DEFAULT_SEGMENTS), test, seed=0)
    print(f"| raw input | | | {raw:.1%} | |", flush=True)

    chosen = {None: {}}
    results = {}
    for method, (twin, grid) in METHODS.items():
        chosen[method], on_validation = choose(method, chosen[twin], grid, train, validation)
        seeds = range(1, options.seeds + 1)  # not the seed that chose the settings
        scores = results[method] = np.array([score_method(method, chosen[method], s, train, test) for s in seeds])
        settings = ", ".join(f"{name}={chosen[method][name]:g}" for name in grid)
        on_test = f"{scores.mean():.1%} ({scores.min():.1%} to {scores.max():.1%})"
        difference = paired_mean_difference(results[twin], scores) if twin else ""
        print(f"| {method} | {settings} | {on_validation:.1%} | {on_test} | {difference} |", flush=True)
    print(f"\n{time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
