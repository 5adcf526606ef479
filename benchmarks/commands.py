"""Time each command on a small input and on one at least ten times its size, with the most memory that it held.

The same call is then repeated within this process, which leaves out start-up, as for a user of the Python API.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir

import numpy as np
from sklearn.datasets import make_moons
from timing import seconds
from typer.testing import CliRunner

from spikerig.host.cli import app
from spikerig.logic import gate

JOBS = [
    "train --data digits --model sew-tiny --epochs 1 --out run --overwrite",
    "evolve run --bits 4 --generations 1 --out evolved --overwrite",
    "export run --out net.snn",
    "inspect net.snn",
    *(f"deploy net.snn --target engine --input images{n}.npy --record all --out y.npz" for n in (2000, 20_000)),
    *(f"deploy xor.snn --target engine --input steps{n}.npy --record all --out y.npz" for n in (10**6, 10**7)),
    "conform net.snn --against onnx --data digits",
    *(f"infer chain{n}.uai" for n in (3, 30)),
    *(f"decode code.alist --llr llr{n}.npy --out bits.npy" for n in (10, 1000)),
    *(
        f"features rows{n}.csv --label y --method {method} --out f.csv"
        for method in ("stdp", "esn")
        for n in (300, 30_000)
    ),
    *(f"mea info spikes{n}.csv" for n in (10**4, 10**6)),
]


def write_inputs(rng: np.random.Generator) -> None:
    gate("xor").save("xor.snn")
    for n in (2000, 20_000):
        np.save(f"images{n}.npy", rng.integers(0, 17, (n, 1, 8, 8), np.uint8))
    for n in (10**6, 10**7):
        np.save(f"steps{n}.npy", rng.integers(0, 100, (1, n, 3), np.uint8) == 0)
    for n in (3, 30):
        scopes, tables = (
            [f"2 {i} {i + 1}" for i in range(n - 1)],
            [f"4 {a} 1 1 {b}" for a, b in rng.uniform(0.5, 2, (n - 1, 2))],
        )
        np.savetxt(f"chain{n}.uai", ["MARKOV", n, "2 " * n, n - 1, *scopes, *tables], "%s")
    np.savetxt(
        "code.alist", ["7 3 3 4", "1 1 2 1 2 2 3 4 4 4", "1 2 1 2 3 1 3 2 3 1 2 3", "1 3 5 7 2 3 6 7 4 5 6 7"], "%s"
    )
    for n in (10, 1000):
        np.save(f"llr{n}.npy", rng.normal(4, 8**0.5, (n, 7)))
    for n in (300, 30_000):
        np.savetxt(
            f"rows{n}.csv",
            np.column_stack(make_moons(n, noise=0.2, random_state=0)),
            "%g",
            ",",
            header="a,b,y",
            comments="",
        )
    for n in (10**4, 10**6):
        spikes = np.c_[np.sort(rng.uniform(0, 600, n)), rng.integers(1, 5, (n, 2))]
        np.savetxt(
            f"spikes{n}.csv",
            spikes,
            ",,%.5f,A1_%d%d,0.05",
            header="Investigator,,Time (s),Electrode,Amplitude(mV)",
            comments="",
        )


def as_command(words: list[str]) -> tuple[float, float]:
    """Return the time, and the peak of memory in MB, of a process whose kernels are cached."""
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "spikerig", *words], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        answer, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status or ("--json" in words and "error" in json.loads(answer)):
        raise SystemExit(f"{words} failed: {answer}")
    return time.perf_counter() - began, usage.ru_maxrss / 1e3


if __name__ == "__main__":
    print("| Command | Seconds | MB | Seconds, in a running program |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs(np.random.default_rng(1))
        # A child's peak counts what its parent held, so every command runs before this process grows.
        measured = [min(as_command([*job.split(), "--json"]) for _ in range(1 + (i < 4))) for i, job in enumerate(JOBS)]
        print(f"| `--help` | {min(as_command(['--help'])[0] for _ in range(3)):.2f} | | |")
        for job, (took, peak) in zip(JOBS, measured, strict=True):
            inside = seconds(lambda job=job: CliRunner().invoke(app, job.split()), at_least=0, warm=took < 10)
            print(
                f"| `{job.partition(' --out')[0]}` | {took:.1f} | {peak:.0f} | {inside:.2f} |",
                flush=True,
            )
