"""Make every check and measurement that needs a GPU, in calls of limited length. `make gpu` runs this.

    python benchmarks/gpu.py [--data cifar100] [--minutes 9] [--training-minutes 20 | --epochs N]

Each call goes on where the last one stopped, and says whether another is needed. All that it knows is in `--folder`.
"""

import argparse
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
TESTS = [ROOT / "tests" / name for name in ("sim/test_cuda.py", "models/test_sew.py", "host/test_gpu_training.py")]
SPIKERIG = [sys.executable, "-m", "spikerig"]
# The paper's neurons and augmentation, with our optimiser and a batch that fills a large GPU.
RECIPE = "--model sew18 --neuron lif --batch-size 512 --shift 4 --flip --mixup 0.2 --autoaugment"
QUICK_SHARE = 0.7  # of the epochs
N_VALIDATIONS = 12
TRIAL_EPOCHS = 20
TRIAL_VALIDATES_EVERY = 7  # so that it validates in the middle and at the end of its quick epochs
LEAST_EPOCHS = 1


class Job(NamedTuple):
    """A command, with the name of the file that keeps its output once it has succeeded."""

    name: str
    command: list[str]


def train_command(options: argparse.Namespace, name: str, epochs: int, validate_every: int) -> list[str]:
    """Return the command that trains the run called `name`, or that resumes it."""
    settings = [*options.recipe.split(), "--device", options.device, "--epochs", str(epochs)]
    settings += ["--quick-epochs", str(int(QUICK_SHARE * epochs)), "--validate-every", str(validate_every)]
    return [*SPIKERIG, "train", "--data", options.data, *settings, "--out", str(options.folder / name), "--overwrite"]


def epochs_that_fit(trial: Path, minutes: float) -> int:
    """Return the epochs that take `minutes`, at the pace of the trial run."""
    from spikerig.host.learning.runs import Run

    first_half, quick, whole = (row["seconds"] for row in Run.open(trial).info.training)
    second_half = quick - first_half  # the first half also compiled the kernels
    seconds_per_epoch = (whole - first_half + second_half) / TRIAL_EPOCHS
    return max(int(60 * minutes / seconds_per_epoch), LEAST_EPOCHS)


def jobs(options: argparse.Namespace) -> Iterator[Job]:
    """Yield the jobs in order. Each may read what the earlier ones left."""
    targets = "torch"
    if options.device != "cpu":
        targets = "cuda,torch"
        yield Job("tests", [sys.executable, "-m", "pytest", "--quiet", "-k", "cuda", *map(str, TESTS)])
        yield Job("speed", [sys.executable, str(ROOT / "benchmarks" / "training.py"), "--gpu"])
    epochs = options.epochs
    if epochs is None:
        yield Job("trial", train_command(options, "trial", TRIAL_EPOCHS, TRIAL_VALIDATES_EVERY))
        epochs = epochs_that_fit(options.folder / "trial", options.training_minutes)
    yield Job("training", train_command(options, "run", epochs, math.ceil(epochs / N_VALIDATIONS)))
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
    parser.add_argument("--epochs", type=int, help="in place of those minutes")
    parser.add_argument("--recipe", default=RECIPE, help="options of `spikerig train`")
    parser.add_argument("--device", default="cuda", help="with cpu, it rehearses the training and its check")
    return parser.parse_args(words)


if __name__ == "__main__":
    print("All is done." if work(parse(sys.argv[1:])) else "Call this again to go on.")
