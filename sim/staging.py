"""Running a network that is too big for a backend, one part after another. Each part is a *stage*."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Trace
from spikerig.sim.signals import Signals
from spikerig.support import progress
from spikerig.support.arrays import Array


def run_in_stages(
    backend: Backend,
    stages: Sequence[Network],
    run_stage: Callable[[Network, Signals, Sequence[str], bool], Trace],
    signals: Signals,
    record: Sequence[str],
    voltages: bool,
) -> Trace:
    """Run a network that is too big for `backend` a part at a time. Each part is driven by the parts before it.

    Args:
        backend: What runs the parts.
        stages: The parts in order, as `passes.stages` cuts them.
        run_stage: Runs one part. It takes the same arguments as `Backend.run`.
        signals: As for `Backend.run`, for the whole network. So are `record` and `voltages`.
    """
    known = dict(signals)
    activity: Signals = {}
    recorded_voltages: Signals = {}
    weights: dict[str, Array] = {}
    for i, stage in enumerate(progress.track(stages, f"Running on {backend.name}")):
        needed_later = {name for later in stages[i + 1 :] for name in later.inputs}
        learners = {projection.target for projection in stage.plastic.values()}
        wanted = needed_later | learners | set(record)
        names = [name for name in stage.neurons if name in wanted]
        if not names:
            continue
        trace = run_stage(stage, {name: known[name] for name in stage.inputs}, names, voltages)
        known = {name: x for name, x in (known | trace.activity).items() if name in needed_later}
        activity |= {name: x for name, x in trace.activity.items() if name in record}
        recorded_voltages |= {name: x for name, x in trace.voltages.items() if name in record}
        weights |= trace.weights
    return Trace(activity, recorded_voltages, weights)
