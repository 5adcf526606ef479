"""Calling a protocol's own function in the closed loop, in such a way that it cannot hold up the safety layer.

The function runs in a thread of its own while the loop waits. So the loop can give up on a function that *stalls*,
and stop the stimulator. The two never run at once before that.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Self, TypeAlias

from spikerig.host.mea.protocols.windows import Tick
from spikerig.targets.mea.dose import MAX_BEHIND_S
from spikerig.targets.mea.pulses import Train
from spikerig.targets.mea.safety import StallError

LoopFunction: TypeAlias = Callable[[Tick], Train | Sequence[Train] | None]

# The wall-clock seconds that one call may take. Simulated time has no deadlines, so there only a hang matters.
PATIENCE_S = MAX_BEHIND_S
SIMULATED_PATIENCE_S = 30.0


class Caller:
    """Calls `function` in another thread, and waits up to `patience_s` seconds for each answer."""

    def __init__(self, function: LoopFunction, patience_s: float) -> None:
        self._function = function
        self._patience_s = patience_s
        self._calls: queue.SimpleQueue[tuple[Tick, Future[object]] | None] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        # This is not a `ThreadPoolExecutor`, since the process would wait at its exit for a function that hangs.
        threading.Thread(target=self._serve, name="spikerig loop function", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._calls.put(None)

    def call(self, tick: Tick) -> object:
        """Return what the function returns for `tick`, or raise what it raises. A stall is a `StallError`."""
        answer: Future[object] = Future()
        self._calls.put((tick, answer))
        if wait([answer], self._patience_s).not_done:
            raise StallError(
                f"The loop's function did not return from tick {tick.index:,} within {self._patience_s:g} s. "
                "Stimulation was stopped. Do slow work, such as loading or compiling, before the loop."
            )
        return answer.result()

    def _serve(self) -> None:
        for tick, answer in iter(self._calls.get, None):
            try:
                answer.set_result(self._function(tick))
            except BaseException as error:  # noqa: BLE001  # even SystemExit must reach the loop
                answer.set_exception(error)
