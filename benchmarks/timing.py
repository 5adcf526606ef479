"""How every benchmark is timed and shown."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

HEADER = "| Job | spikerig | Peer | Its time | Ratio |\n|---|---|---|---|---|"


class Row(NamedTuple):
    """One job's time in seconds, and that of its peer, if it has one."""

    job: str
    ours: float
    peer: str = ""
    theirs: float = 0.0

    def __str__(self) -> str:
        peer = f"{self.peer} | {_shown(self.theirs)} | {self.theirs / self.ours:,.1f}x" if self.peer else "| |"
        return f"| {self.job} | {_shown(self.ours)} | {peer} |"


def seconds(job: Callable[[], object], at_least: float = 1.5, warm: bool = True) -> float:
    """Return the median time of a job, repeated for `at_least` seconds, after one call to warm it up."""
    if warm:
        job()
    times: list[float] = []
    while len(times) < 1 + 2 * (at_least >= 1) or sum(times) < at_least:
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def in_turns(*jobs: Callable[[], object], n_turns: int = 5) -> list[float]:
    """Return each job's median time. They take turns, so that a machine's slow spells fall on all of them."""
    turns = [[seconds(job, at_least=0.4, warm=not turn) for job in jobs] for turn in range(n_turns)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main(*benchmarks: Callable[[], Iterable[Row]]) -> None:
    """Print each benchmark's rows as they come."""
    print(HEADER)
    for rows in benchmarks:
        for row in rows():
            print(row, flush=True)


def _shown(time: float) -> str:
    return f"{time:.3g} s" if time >= 1 else f"{time * 1000:.3g} ms"
