"""A lab's own experiments, written in Python behind the rig's safety layer. See `docs/mea-protocols.md`.

A *protocol* is such an experiment. It runs on a `Bench`, which is an armed rig with its log. `compare` gives the
difference between two groups of cultures, and `replay` checks a log afterwards.
"""

from spikerig.host.mea.protocols.bench import Bench, Played, open_bench
from spikerig.host.mea.protocols.effects import Effect, compare
from spikerig.host.mea.protocols.windows import Tick, Window
from spikerig.host.mea.replay import replay
from spikerig.targets.mea.pulses import Pulse, Train
from spikerig.targets.mea.safety import LateError, LimitError, StallError, UnsafeError

__all__ = [
    "Bench",
    "Effect",
    "LateError",
    "LimitError",
    "Played",
    "Pulse",
    "StallError",
    "Tick",
    "Train",
    "UnsafeError",
    "Window",
    "compare",
    "open_bench",
    "replay",
]
