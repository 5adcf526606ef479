"""The time and the memory that `spikerig mea report` takes for an hour of 4,096 electrodes. The goal is 60 s and 2 GB.

The recording is made up: skewed rates, and a network burst every 10 s that holds a fifth of the spikes. It is written
as NWB, as a table and as a log with a pulse each second, and each is reported by a new process.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import numpy as np

N_ELECTRODES = 4096
SECONDS = 3600
BURST_PERIOD_S = 10
FILES = {"log": "hour.jsonl", "nwb": "hour.nwb", "table": "hour.csv"}
GOAL_SECONDS = 60
GOAL_BYTES = 2e9


def seconds_of_spikes(mean_hz: float):
    """Yield the times and the electrodes of the spikes in each second."""
    random = np.random.default_rng(0)
    shares = random.lognormal(0, 1, N_ELECTRODES)
    shares /= shares.sum()
    per_second = mean_hz * N_ELECTRODES
    for second in range(SECONDS):
        times = random.uniform(0.012, 0.999, random.poisson(0.8 * per_second))  # a pulse blanks the rest
        if second % BURST_PERIOD_S == 5:
            burst = 0.3 + random.gamma(3, 0.03, random.poisson(0.2 * per_second * BURST_PERIOD_S))
            times = np.concatenate([times, burst[burst < 0.999]])
        yield np.round(second + np.sort(times), 5), random.choice(N_ELECTRODES, len(times), p=shares)


def write_files(folder: Path, mean_hz: float) -> None:
    from spikerig.host.mea.nwb import export_nwb
    from spikerig.targets.mea.log import Log
    from spikerig.targets.mea.pulses import Pulse, Train

    names = [f"e{index}" for index in range(N_ELECTRODES)]
    places = [f"{name},{index % 64 * 60},{index // 64 * 60}\n" for index, name in enumerate(names)]
    (folder / "positions.csv").write_text("channel,x,y\n" + "".join(places))
    rig = {"source": {"driver": "remote"}, "wiring": {0: "e100", 1: "e2080"}, "timing": {"blank": 0.01}}
    header = {"time": 0.0, "simulated": True, "rig": rig, "electrodes": names}
    with Log(folder / FILES["log"], **header) as log, (folder / FILES["table"]).open("w") as table:
        table.write("time (s),channel\n")
        for second, (times, electrodes) in enumerate(seconds_of_spikes(mean_hz)):
            log.write_train(float(second), Train((second % 2,), Pulse(-2, "uA", 200)))
            log.write("spikes", times=times.tolist(), electrodes=electrodes.tolist())
            rows = zip(times.tolist(), electrodes.tolist(), strict=True)
            table.write("".join([f"{time:.5f},e{electrode}\n" for time, electrode in rows]))
    export_nwb(folder / FILES["log"], folder / FILES["nwb"], positions=folder / "positions.csv")


def measure(folder: Path, name: str) -> bool:
    """Report on one file, print what that took, and tell whether it met the goal."""
    command = [sys.executable, "-m", "spikerig", "mea", "report", FILES[name], "--out", f"{name}.html", "--json"]
    begun = time.perf_counter()
    with subprocess.Popen([*command, "--positions", "positions.csv"], cwd=folder, stdout=subprocess.PIPE) as process:
        answer = json.load(process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.perf_counter() - begun
    if status:
        sys.exit(answer["error"])
    cpu_s = usage.ru_utime + usage.ru_stime
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    n_bursts = answer["cultures"][0]["bursts"]
    print(
        f"{name}: {answer['spikes']:,} spikes, {n_bursts} of {SECONDS // BURST_PERIOD_S} bursts, "
        f"{cpu_s:.1f} s of CPU, {wall_s:.1f} s in all, {peak_bytes / 1e9:.2f} GB"
    )
    return wall_s < GOAL_SECONDS and peak_bytes < GOAL_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=2.0, help="an electrode's mean rate in Hz (default: 2)")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the files and the pages, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / FILES["nwb"]).exists():
            # In another process, since a child's peak memory counts that of its parent when it was started.
            writer = get_context("spawn").Process(target=write_files, args=(folder, options.rate))
            writer.start()
            writer.join()
        are_met = [measure(folder, name) for name in FILES]
    sys.exit(0 if all(are_met) else 1)


if __name__ == "__main__":
    main()
