"""Compare every spike of a full-width sew34 on Lava with the engine's, and measure the time and memory."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
from common import photographs, random_model

import spikerig


def memory() -> int:
    """Return the bytes held by this process and all below it, with shared pages counted once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


net, began, peak = random_model("sew34").integer_network(), time.perf_counter(), 0
with ThreadPoolExecutor(1) as pool:
    job = pool.submit(spikerig.conform, net, photographs(2), ["lava"])
    while not wait([job], timeout=0.5).done:
        peak = max(peak, memory())
print(f"{net!r}\n{job.result()}\n{time.perf_counter() - began:.0f} s, and at most {peak / 1e9:.1f} GB")
raise SystemExit(0 if job.result().conforms else 1)
