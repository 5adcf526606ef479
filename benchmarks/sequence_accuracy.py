"""Train the default recurrent model on a data set with several seeds, and check each network for the chip.

    python benchmarks/sequence_accuracy.py spoken_digits
    python benchmarks/sequence_accuracy.py spoken_digits --group '_(.+)_' --test-group jackson

The time is that of the whole `spikerig train` command, with its kernels cached. The accuracy is the 8-bit network's, on
the test split. Each network must fit on one Loihi 2, and give the engine's spikes on Lava for a test sample.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import spikerig
from spikerig import Network
from spikerig.host.data.groups import Grouping
from spikerig.host.data.sequences import load_for
from spikerig.host.data.splits import NO_LABEL, Split
from spikerig.host.learning.runs import Run
from spikerig.host.learning.scoring import score
from spikerig.models.chips import CHIPS
from spikerig.targets.lava.fit import fit


def train(options: argparse.Namespace, seed: int, out: Path) -> float:
    """Run the command, and return its seconds."""
    command = [sys.executable, "-m", "spikerig", "train", "--model", "rsnn", "--data", options.data]
    command += ["--seed", str(seed), "--out", str(out)]
    if options.group:
        command += ["--group", options.group, "--test-group", options.test_group]
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def cores_on_chip(net: Network, test: Split) -> int:
    """Return the cores that `net` takes. Exit unless it fits, and is exact on Lava."""
    estimate = fit(net, CHIPS["loihi2"])
    if not estimate.fits:
        sys.exit(f"The network does not fit on Loihi 2: {estimate.obstacles}")
    report = spikerig.conform(net, test.at_most(1).padded(), against="lava")
    if [result.verdict for result in report.results] != ["spike-exact"]:
        sys.exit(str(report))
    return estimate.cores


def accuracy_over_all_steps(net: Network, test: Split) -> float:
    """Count a step with no label as class 0, as the published figures for QTDB do."""
    labels = np.where(test.y == NO_LABEL, 0, test.y)
    return score(net, Split(test.x, labels, test.lengths)).accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--group")
    parser.add_argument("--test-group")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    options = parser.parse_args()
    grouping = Grouping(options.group, test=[options.test_group]) if options.group else None

    print("| Seed | Seconds | Cores | Accuracy | Over all steps |\n|---|---|---|---|---|")
    accuracies = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            out = Path(options.keep or scratch, f"seed{seed}")
            seconds = train(options, seed, out)
            run = Run.open(out)
            net = run.network()
            test = load_for(net, options.data, grouping).test
            cores = cores_on_chip(net, test)
            over_all_steps = f"{accuracy_over_all_steps(net, test):.2%}" if test.labels_each_step else ""
            accuracies.append(run.info.test_accuracy)
            print(f"| {seed} | {seconds:.0f} | {cores} | {accuracies[-1]:.2%} | {over_all_steps} |", flush=True)
    print(f"\nThe mean accuracy is {np.mean(accuracies):.2%}.")


if __name__ == "__main__":
    main()
