"""Make every check and measurement that needs a GPU, in calls of limited length. `make gpu` runs this.

    python benchmarks/gpu.py [--data cifar100] [--minutes 9] [--training-minutes 20]

Each call goes on where the last one stopped, and says whether another is needed. All that it knows is in `--folder`.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
SPIKERIG = [sys.executable, "-m", "spikerig"]
# The paper's depth, neurons and augmentation, with our optimiser and a batch that fills a large GPU.
RECIPE = "--model sew34 --neuron lif --batch-size 256 --shift 4 --flip --mixup 0.2 --autoaugment"
TRIAL_EPOCHS = 3
LEAST_EPOCHS = 1


class Job(NamedTuple):
    """A command, with the name of the file that keeps its output once it has succeeded."""

    name: str
    command: list[str]


def train_command(options: argparse.Namespace, name: str, epochs: int) -> list[str]:
    """Return the command that trains the run called `name`, or that resumes it."""
    settings = [*options.recipe.split(), "--device", options.device, "--epochs", str(epochs)]
    return [*SPIKERIG, "train", "--data", options.data, *settings, "--out", str(options.folder / name), "--overwrite"]


def epochs_that_fit(trial: Path, minutes: float) -> int:
    """Return the epochs that take `minutes`, at the pace of a trial run. Its first epoch also compiled the kernels.

    The later ones include the slower steps on the chip's grid, so the estimate errs towards finishing early.
    """
    from spikerig.host.learning.runs import Run

    first, *later = Run.open(trial).info.training
    seconds_per_epoch = (later[-1]["seconds"] - first["seconds"]) / len(later)
    return max(int(60 * minutes / seconds_per_epoch), LEAST_EPOCHS)


def jobs(options: argparse.Namespace) -> Iterator[Job]:
    """Yield the jobs in order. Each may read what the earlier ones left."""
    targets = "torch"
    if options.device != "cpu":
        targets = "cuda,torch"
        yield Job("tests", [sys.executable, "-m", "pytest", "--quiet", "-k", "cuda", str(ROOT / "tests")])
        yield Job("speed", [sys.executable, str(ROOT / "benchmarks" / "training.py"), "--gpu"])
    yield Job("trial", train_command(options, "trial", TRIAL_EPOCHS))
    epochs = epochs_that_fit(options.folder / "trial", options.training_minutes)
    yield Job("training", train_command(options, "run", epochs))
    check = ["conform", str(options.folder / "run"), "--against", targets, "--data", options.data, "--limit", "8"]
    yield Job("conformance", [*SPIKERIG, *check])


def work(options: argparse.Namespace) -> bool:
    """Do the jobs that are left, until the time is up. Return whether all are done, and exit if one fails."""
    deadline = time.monotonic() + 60 * options.minutes
    options.folder.mkdir(parents=True, exist_ok=True)
    for job in jobs(options):
        result = options.folder / f"{job.name}.txt"
        if not result.exists():
            try:
                done = subprocess.run(
                    job.command, stdout=subprocess.PIPE, text=True, timeout=deadline - time.monotonic()
                )
            except subprocess.TimeoutExpired:  # training saves its state every few seconds, so it may be killed
                print(f"The time ran out during the {job.name}.")
                return False
            if done.returncode:
                sys.exit(f"{done.stdout}\nThe {job.name} failed.")
            result.write_text(done.stdout)
        print(f"## The {job.name}\n\n{result.read_text()}", flush=True)
    return True


def parse(words: list[str]) -> argparse.Namespace:
    """Return the options that `words` give."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="cifar100")
    parser.add_argument("--folder", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--minutes", type=float, default=9, help="the longest that this call may take")
    parser.add_argument("--training-minutes", type=float, default=20, help="over all the calls")
    parser.add_argument("--recipe", default=RECIPE, help="options of `spikerig train`")
    parser.add_argument("--device", default="cuda", help="with cpu, it rehearses the training and its check")
    return parser.parse_args(words)


if __name__ == "__main__":
    print("All is done." if work(parse(sys.argv[1:])) else "Call this again to go on.")
