"""How loading sounds and predicting for them grow with the number of clips and with their length.

Ten times the data should take at most about ten times the time and the memory. Times are CPU seconds, and memory is the
peak that Python and NumPy allocate. The last line times the whole command on one file, by the clock.
"""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from timing import seconds

import spikerig
from spikerig import LIF, Dense, Input, Integrator, Network
from spikerig.host.data.sequences import load_sequences
from spikerig.models.encoders import LogMel

RATE = 8000
N_CLIPS = 300
N_HIDDEN = 128
N_CLASSES = 10


def recurrent_network() -> Network:
    """Return an untrained 8-bit network of the size that is trained for spoken digits."""
    rng = np.random.default_rng(0)
    populations = {
        "in": Input(32, kind="values", high=255, offset=128, scale=1 / 64, counts=True),
        "hidden": LIF(N_HIDDEN, voltage_decay=0.9),
        "out": Integrator(N_CLASSES, voltage_decay=0.8),
    }
    projections = [
        Dense("in", "hidden", rng.normal(0, 0.05, (N_HIDDEN, 32))),
        Dense("hidden", "hidden", rng.normal(0, 0.05, (N_HIDDEN, N_HIDDEN)), delay=1),
        Dense("hidden", "out", rng.normal(0, 0.1, (N_CLASSES, N_HIDDEN))),
    ]
    return spikerig.quantize(Network(populations, projections, "out", encoder=LogMel()))


def write_clips(root: Path, durations: np.ndarray) -> Path:
    """Write class folders of noise, with one clip for each of the `durations` in seconds."""
    rng = np.random.default_rng(0)
    for index, duration in enumerate(durations):
        folder = root / str(index % N_CLASSES)
        folder.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{index}.wav", rng.uniform(-0.5, 0.5, round(duration * RATE)), RATE)
    return root


def cost(job: Callable[[], object]) -> tuple[float, float]:
    """Return a job's CPU seconds and its peak megabytes. The first call also warms it up."""
    job()
    began = time.process_time()
    job()
    duration = time.process_time() - began
    tracemalloc.start()
    job()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return duration, peak / 1e6


def main(scratch: Path) -> None:
    net = recurrent_network()
    usual = np.random.default_rng(0).uniform(0.3, 0.7, N_CLIPS)
    cases = {
        f"{N_CLIPS} clips of about 0.5 s": usual,
        "Ten times the clips": np.tile(usual, 10),
        "Ten times as long": 10 * usual,
        "One more clip, as long as all the rest": np.append(usual, usual.sum()),
    }
    print("| Data | Loading | Its memory | Predicting | Its memory |\n|---|---|---|---|---|")
    first = None
    for index, (name, durations) in enumerate(cases.items()):
        folder = write_clips(scratch / str(index), durations)
        figures = [*cost(partial(load_sequences, str(folder))), *cost(partial(spikerig.predict, net, folder))]
        first = first or figures
        units = ["s", "MB"] * 2
        cells = [f"{new:.3g} {unit} ({new / old:.1f}x)" for new, old, unit in zip(figures, first, units, strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    net.save(scratch / "net.snn")
    command = [sys.executable, "-m", "spikerig", "predict", scratch / "net.snn", scratch / "0/0/0.wav"]
    duration = seconds(partial(subprocess.run, command, capture_output=True, check=True))
    print(f"\n`spikerig predict` on one file takes {duration:.2f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
