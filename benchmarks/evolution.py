"""Measure what `evolve` wins where gradients cannot go: under a budget of operations, and on a flawed chip.

    python benchmarks/evolution.py RUN [--jobs budget chip] [--share 0.5] [--seeds 0 1 2] [--generations 20]

`budget` limits the run to a share of its synaptic operations. `chip` runs it on `flawed_chip.py`, with another chip for
each seed. Every choice is made on the validation split, and every figure is on the test split.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from flawed_chip import FlawedChip

from spikerig import Backend
from spikerig.host.data.sequences import load_for
from spikerig.host.learning import cade, evolution
from spikerig.host.learning.budget import N_SAMPLES_COUNTED
from spikerig.host.learning.runs import Run
from spikerig.targets.lava.energy import synaptic_operations

N_TEST_SAMPLES_COUNTED = 1000


def evolve(
    run: Run, options: argparse.Namespace, seed: int, limit: float | None = None, chip: Backend | None = None
) -> tuple[evolution.Outcome, float]:
    """Evolve and print the accuracies. Return the outcome, and the new network's operations on test samples."""
    plan = evolution.Plan(max_operations=limit, samples=options.samples, seed=seed)
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        outcome = evolution.evolve(run, Path(folder), cade.Settings(options.generations), plan, backend=chip)
        cpu_seconds = time.process_time() - started
        operations = operations_on_test(outcome.run)

    print(f"\nSeed {seed}, in {cpu_seconds:.0f} CPU seconds:\n\n| Network | Validation | Test |\n|---|---|---|")
    for rival in outcome.rivals:
        print(f"| {rival.name} | {rival.validation_accuracy:.2%} | {rival.test_accuracy:.2%} |")
    print(f"| Evolved | {outcome.run.info.validation_accuracy:.2%} | {outcome.run.info.test_accuracy:.2%} |")
    print(f"\nThe search's own gain is {outcome.baseline.gain}.", flush=True)
    return outcome, operations


def operations_on_test(run: Run) -> float:
    net = run.network()
    return synaptic_operations(net, load_for(net, run.info.data).test.x[:N_TEST_SAMPLES_COUNTED])


def under_budget(run: Run, options: argparse.Namespace) -> None:
    net = run.network()
    _, validation = load_for(net, run.info.data).hold_out(run.info.seed)
    limit = options.share * synaptic_operations(net, validation.x[:N_SAMPLES_COUNTED])
    outcomes, operations = zip(*(evolve(run, options, seed, limit) for seed in options.seeds), strict=True)

    accuracy = np.mean([outcome.run.info.test_accuracy for outcome in outcomes])
    gain = np.mean([outcome.baseline.gain.mean for outcome in outcomes])
    share = np.mean(operations) / operations_on_test(run)
    print(f"\nWith {share:.1%} of its operations, the run's {run.info.test_accuracy:.2%} becomes {accuracy:.2%}.")
    print(f"The search's own gain over uniform pruning with compensation is {100 * gain:.2f} points.", flush=True)


def on_flawed_chips(run: Run, options: argparse.Namespace) -> None:
    outcomes = [evolve(run, options, seed, chip=FlawedChip(*options.faults, seed=seed))[0] for seed in options.seeds]
    before = np.mean([outcome.rivals[0].test_accuracy for outcome in outcomes])
    after = np.mean([outcome.run.info.test_accuracy for outcome in outcomes])
    own_gain = np.mean([outcome.baseline.gain.mean for outcome in outcomes])
    loss = run.info.test_accuracy - before
    print(f"\nThe faults cost {100 * loss:.2f} points, of which {(after - before) / loss:.0%} are won back.")
    print(f"Evolution adds {100 * own_gain:.2f} points to the correction from the chip's recordings.", flush=True)


def main() -> None:
    jobs = {"budget": under_budget, "chip": on_flawed_chips}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Run.open)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--share", type=float, default=0.5)
    parser.add_argument("--faults", type=float, nargs="+", default=[], help="The first fields of FlawedChip.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--generations", type=int, default=cade.Settings.generations)
    parser.add_argument("--samples", type=int)
    options = parser.parse_args()
    for name in options.jobs:
        jobs[name](options.run, options)


if __name__ == "__main__":
    main()
