"""Measure how much of what rounding costs a network is won back by fine-tuning it.

    python benchmarks/fine_tuning.py NET DATA [--bits 4] [--seeds 3]

Fine-tuning also adapts a network to the data, which has nothing to do with rounding. So the same is done at 8 bits as a
control. That 8-bit result is then rounded and fine-tuned in its turn, since it has little left to learn from the data.
Every figure is on the test split, as the mean over the seeds.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import spikerig
from spikerig import Network
from spikerig.host.data.datasets import with_labels_of
from spikerig.host.data.sequences import load_for
from spikerig.host.learning.runs import Run
from spikerig.host.learning.scoring import score

N_CALIBRATION_SAMPLES = 256


def calibrated_accuracy(net: Network, source: str, bits: int) -> float:
    """Return the accuracy of `quantize` with samples, which needs neither labels nor gradients."""
    data = with_labels_of(net, load_for(net, source))
    chosen = np.random.default_rng(0).permutation(len(data.train.y))[:N_CALIBRATION_SAMPLES]
    return score(spikerig.quantize(net, bits=bits, data=data.train.x[chosen]), data.test).accuracy


def accuracies(run: Run) -> list[float]:
    """Return the accuracy of the network that the run was given, of plain rounding, and of the run's own."""
    summary = run.info.fine_tuning
    if summary is None:
        raise SystemExit(f"{run.folder} did not fine-tune a network.")
    return [summary["source_test_accuracy"], summary["rounded_test_accuracy"], run.info.test_accuracy]


def show(name: str, rows: list[list[float]]) -> None:
    before, rounded, tuned = np.mean(rows, axis=0)
    share = f"{(tuned - rounded) / (before - rounded):.0%}" if before > rounded else "nothing was lost"
    each_seed = ", ".join(f"{row[-1]:.2%}" for row in rows)
    print(f"| {name} | {before:.2%} | {rounded:.2%} | {tuned:.2%} ({each_seed}) | {share} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("net", type=Path)
    parser.add_argument("data")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    net = spikerig.load(options.net)

    with tempfile.TemporaryDirectory() as folder:

        def fine_tune(name: str, start: Network | Run, bits: int, seed: int) -> Run:
            return spikerig.train(options.data, Path(folder, f"{name}{seed}"), pretrain=start, bits=bits, seed=seed)

        seeds = range(options.seeds)
        print("| Network | As given | Plainly rounded | Fine-tuned | Won back |\n|---|---|---|---|---|")
        show(f"At {options.bits} bits", [accuracies(fine_tune("few", net, options.bits, seed)) for seed in seeds])
        controls = [fine_tune("control", net, 8, seed) for seed in seeds]
        show("The control, at 8 bits", [accuracies(run) for run in controls])
        second = [fine_tune("second", run, options.bits, seed) for seed, run in enumerate(controls)]
        show(f"The control, at {options.bits} bits", [accuracies(run) for run in second])
    print(f"\nCalibrated rounding gives {calibrated_accuracy(net, options.data, options.bits):.2%}.")


if __name__ == "__main__":
    main()
