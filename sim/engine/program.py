"""A `Program` is a network compiled by a plan, and a `Simulation` is a batch of samples that runs on one.

The *plan* says how each population runs. A *circuit* is a whole network that runs step by step as one *group*. Any
other network runs in *stages*, each of which is one population or one cycle. Its leading layers may first run in one
compiled call, as a *stack*. A population's *drive* is its weighted input.

The stages run one after another, each through all the steps of one `advance`.
Between stages, activity is (samples, steps, size) with an image's channels last, and one step if it is constant.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Projection
from spikerig.sim import stepping
from spikerig.sim.backend import Trace
from spikerig.sim.engine import layout
from spikerig.sim.engine.groups import Group, RunningGroup
from spikerig.sim.engine.layer_kernel import N_STATE_ROWS, VOLTAGE, run_layer
from spikerig.sim.engine.neurons import KernelForm, Rule, kernel_forms
from spikerig.sim.engine.paths import choose_paths
from spikerig.sim.engine.plan import Path, Plan, Stage
from spikerig.sim.engine.stack import Stack
from spikerig.sim.engine.synapses import Synapses, compile_projection, compile_with_delays
from spikerig.sim.engine.threads import Recruit
from spikerig.sim.signals import Signals, distinct_steps, extent, is_constant, signal_dtype
from spikerig.support.arrays import Array, check_free_memory


class Feed(NamedTuple):
    """A projection from an earlier stage, compiled.

    With one `delay`, it reads its source's past. If its synapses differ in their delays, it reads the present instead,
    and writes up to `steps_ahead` into the future.
    """

    source: str
    synapses: Synapses
    delay: int = 0
    steps_ahead: int = 0


class Layer(NamedTuple):
    """A stage of one population that runs through all steps at once."""

    name: str
    rule: Rule
    table: Array
    start_voltages: Array | None  # None if all are zero

    def at_rest(self, n_samples: int, size: int) -> Array:
        """Return the state from which `n_samples` samples of its `size` neurons start."""
        state = np.zeros((n_samples, N_STATE_ROWS, size))
        if self.start_voltages is not None:
            state[:, VOLTAGE] = self.start_voltages
        return state


class Join(NamedTuple):
    """A stage of one population whose drive is its activity."""

    name: str


class Program:
    """All about `net` that does not change from run to run. The default `plan` suits a run of any length.

    Attributes:
        circuit: The whole network as one group, if it runs so. There are then no stages.
        stack: The leading layers as one stack, if they run so.
        stages: The remaining populations, with sources before targets.
        feeds: What each population of a stage gets from earlier ones.
        longest_delay: For each source of a feed, how many past steps of its activity must be kept.
        last_reader: For each source of a feed, the number of the last stage that reads it.
        widest: The most neurons that run at once.
        delay_bytes: The most memory that one sample's delay lines can take.
    """

    def __init__(self, net: Network, plan: Plan | None = None) -> None:
        # It keeps no reference to `net`, since the engine frees a program when its network is freed.
        self.plan = plan or choose_paths(net)
        self.shapes = {name: population.shape for name, population in net.populations.items()}
        self.sizes = {name: population.size for name, population in net.populations.items()}
        self.dtypes = {name: _compact_dtype(net, name) for name in net.populations}
        self.drive_dtype = np.int32 if net.integer else np.float64

        forms = kernel_forms(net)
        self.circuit = Group(net, forms, self.plan.circuit) if self.plan.circuit else None
        self.stack = Stack(net, forms, self.plan.stack) if self.plan.stack else None
        self.stages = [_compile_stage(net, forms, stage) for stage in self.plan.stages]

        self.feeds: dict[str, list[Feed]] = {}
        self.longest_delay: dict[str, int] = defaultdict(int)
        self.last_reader: dict[str, int] = {}
        for number, stage in enumerate(self.plan.stages):
            for name in stage.names:
                self.feeds[name] = _compile_feeds(net, name, stage)
                for feed in self.feeds[name]:
                    self.longest_delay[feed.source] = max(self.longest_delay[feed.source], feed.delay)
                    self.last_reader[feed.source] = number

        if self.circuit:
            self.widest = self.circuit.code.size
        else:
            self.widest = max(self._total_size(names) for names in net.components)
        self.delay_bytes = self._count_delay_bytes()

    def _total_size(self, names: Sequence[str]) -> int:
        return sum(self.sizes[name] for name in names)

    def _count_delay_bytes(self) -> int:
        groups = [stage for stage in (self.circuit, *self.stages) if isinstance(stage, Group)]
        n_bytes = sum(group.code.delay_bytes for group in groups)
        for name, delay in self.longest_delay.items():
            n_bytes += delay * self.sizes[name] * np.dtype(self.dtypes[name]).itemsize
        for name, feeds in self.feeds.items():
            n_bytes += sum(feed.steps_ahead for feed in feeds) * self.sizes[name] * np.dtype(np.float64).itemsize
        return n_bytes


def _compile_stage(net: Network, forms: Mapping[str, KernelForm], stage: Stage) -> Group | Layer | Join:
    if stage.group:
        return Group(net, forms, stage.group)
    (name,) = stage.names
    if stage.path == Path.JOIN:
        return Join(name)
    form = forms[name]
    if stage.feedback:
        weights = [loop.weight * 2.0**loop.exponent for loop in stage.feedback]
        form = form.with_feedback(np.asarray(sum(weights)))
    return Layer(name, form.rule, form.layer_table(), form.start_voltages() if form.start_voltage.any() else None)


def _compile_feeds(net: Network, name: str, stage: Stage) -> list[Feed]:
    from_outside = [projection for projection in net.incoming[name] if projection.source not in stage.names]
    return [_compile_feed(net, projection) for projection in from_outside]


def _compile_feed(net: Network, projection: Projection) -> Feed:
    if layout.has_one_delay(projection):
        return Feed(projection.source, compile_projection(net, projection), delay=projection.delay)
    return Feed(projection.source, compile_with_delays(net, projection), steps_ahead=projection.longest_delay)


def _compact_dtype(net: Network, name: str) -> DTypeLike:
    """Return the smallest type that holds a population's activity."""
    return np.uint8 if layout.fits_a_byte(net, name) else signal_dtype(net, name)


class Simulation(stepping.Simulation):
    """A batch on its way through time, starting from rest.

    Args:
        program: The compiled network.
        carries: Whether it carries its state over from one `advance` to the next. If not, it may advance only once.
        recruit: How to set idle threads to work, for a batch that has the machine to itself.
    """

    def __init__(self, program: Program, carries: bool, recruit: Recruit | None = None) -> None:
        if carries:
            check_delay_lines(program)
        self.program = program
        self.now = 0
        self._carries = carries
        self._recruit = recruit
        # What is carried over.
        self._layer_states: dict[str, Array] = {}
        self._running_groups: dict[Group, RunningGroup] = {}
        self._pasts: Signals = {}  # the last steps of each population that is read with a delay
        self._futures: dict[Feed, Array] = {}  # what each feed that writes ahead has sent to the coming steps
        # What belongs to one advance.
        self._n_samples = 0
        self._n_steps = 0
        self._activity: Signals = {}
        self._timelines: Signals = {}  # each past, followed by the steps of this advance

    def advance(self, signals: Signals, trace: Trace) -> None:
        self._n_samples, self._n_steps = extent(signals)
        if self.program.circuit:
            self._run_circuit(self.program.circuit, signals, trace)
        else:
            self._run_stages(signals, trace)
        self.now += self._n_steps

    def final_weights(self) -> dict[str, Array]:
        weights: dict[str, Array] = {}
        for group, running in self._running_groups.items():
            if group.plasticity and running.memory:
                weights |= group.plasticity.final_weights(running.memory, self.now)
        return weights

    def _run_circuit(self, circuit: Group, signals: Signals, trace: Trace) -> None:
        shapes = self.program.shapes
        if all(is_constant(values) for values in signals.values()):
            signals = {name: distinct_steps(values) for name, values in signals.items()}
        # The inputs are the circuit's first members.
        drives = [layout.to_engine(signals[name], shapes[name]) for name in circuit.parts if name in signals]
        drive = np.concatenate(drives, axis=2) if len(drives) > 1 else drives[0]

        recorded = layout.side_by_side({name: self.program.sizes[name] for name in trace.activity})
        direct_out = _direct_output(trace.activity)
        if direct_out is None:
            n_columns = sum(self.program.sizes[name] for name in recorded)
            out = np.zeros((self._n_samples, self._n_steps, n_columns), np.result_type(*trace.activity.values()))
        else:
            out = direct_out
        voltages = np.empty((self._n_samples, self._n_steps, circuit.code.size)) if trace.voltages else None

        circuit.advance(self._running(circuit), self.now, drive, out, recorded, voltages)
        if direct_out is None:
            self._record_parts(trace.activity, out, recorded)
        if voltages is not None:
            self._record_parts(trace.voltages, voltages, circuit.parts)

    def _run_stages(self, signals: Signals, trace: Trace) -> None:
        program = self.program
        self._activity = {}
        self._timelines = {}
        for name, values in signals.items():
            self._emit(name, layout.to_engine(distinct_steps(values), program.shapes[name]))
        if program.stack:
            self._run_stack(program.stack, trace)
        for number, stage in enumerate(program.stages):
            if isinstance(stage, Layer):
                self._run_layer(stage, trace)
            elif isinstance(stage, Join):
                self._run_join(stage, trace)
            else:
                self._run_cycle(stage, trace)
            # What no later stage reads is freed, so that its memory is reused while it is still in the cache.
            still_read = [name for name in self._activity if program.last_reader.get(name, 0) > number]
            self._activity = {name: self._activity[name] for name in still_read}

    def _run_stack(self, stack: Stack, trace: Trace) -> None:
        wanted = {*self.program.last_reader, *trace.activity}
        results = stack.run(self._activity[stack.input_name], self._n_steps, wanted, self._recruit)
        for name, activity in results.items():
            if name in self.program.last_reader:
                self._emit(name, activity)
            self._record(trace.activity, name, activity)

    def _run_layer(self, layer: Layer, trace: Trace) -> None:
        name = layer.name
        size = self.program.sizes[name]
        drive = self._sum_drive(name, self.program.drive_dtype)
        if layer.rule.is_graded:  # it has no state, so a constant drive gives a constant output
            shape = drive.shape
            carried = None
        else:
            shape = (self._n_samples, self._n_steps, size)
            carried = self._layer_state(layer) if self._carries or layer.start_voltages is not None else None
        out = np.empty(shape, self.program.dtypes[name])
        voltages = np.empty(shape) if name in trace.voltages else None

        run_layer(layer.rule, layer.table, carried, drive, out, voltages)
        self._emit(name, out)
        self._record(trace.activity, name, out)
        if voltages is not None:
            self._record(trace.voltages, name, voltages)

    def _run_join(self, join: Join, trace: Trace) -> None:
        total = self._sum_drive(join.name, self.program.dtypes[join.name])
        self._emit(join.name, total)
        self._record(trace.activity, join.name, total)

    def _run_cycle(self, cycle: Group, trace: Trace) -> None:
        drives = [self._sum_drive(name, np.float64) for name in cycle.parts]
        if len({drive.shape[1] for drive in drives}) > 1:
            drives = [self._at_every_step(drive) for drive in drives]
        drive = np.ascontiguousarray(np.concatenate(drives, axis=2)) if len(drives) > 1 else drives[0]
        shape = (self._n_samples, self._n_steps, cycle.code.size)
        out = np.zeros(shape, np.result_type(*[self.program.dtypes[name] for name in cycle.parts]))
        voltages = np.empty(shape) if any(name in trace.voltages for name in cycle.parts) else None

        cycle.advance(self._running(cycle), self.now, drive, out, cycle.parts, voltages)
        for name, part in cycle.parts.items():
            self._emit(name, out[..., part])
        self._record_parts(trace.activity, out, cycle.parts)
        if voltages is not None:
            self._record_parts(trace.voltages, voltages, cycle.parts)

    def _sum_drive(self, name: str, dtype: DTypeLike) -> Array:
        """Sum what earlier stages send to a population."""
        feeds = self.program.feeds[name]
        size = self.program.sizes[name]
        arriving = [self._delayed(feed.source, feed.delay) for feed in feeds]
        n_steps = max((activity.shape[1] for activity in arriving), default=1)
        if any(feed.steps_ahead for feed in feeds):
            n_steps = self._n_steps
        drive = np.zeros((self._n_samples, n_steps, size), dtype)
        for feed, activity in zip(feeds, arriving, strict=True):
            if activity.shape[1] < n_steps:
                activity = np.repeat(activity, n_steps, axis=1)
            if feed.steps_ahead:
                self._send_ahead(feed, activity, drive)
            else:
                feed.synapses(activity.reshape(-1, activity.shape[2]), drive.reshape(-1, size))
        return drive

    def _send_ahead(self, feed: Feed, activity: Array, drive: Array) -> None:
        """Add to `drive` what a feed delivers during this advance, and keep what it delivers later."""
        n_samples, n_steps, size = drive.shape
        if feed not in self._futures:
            self._futures[feed] = np.zeros((n_samples, feed.steps_ahead, size), drive.dtype)
        for sample, future in enumerate(self._futures[feed]):
            timeline = np.concatenate([future, np.zeros_like(drive[sample])])
            feed.synapses(activity[sample], timeline)
            drive[sample] += timeline[:n_steps]
            future[...] = timeline[n_steps:]

    def _emit(self, name: str, activity: Array) -> None:
        """Keep a population's activity for the later stages."""
        activity = np.ascontiguousarray(activity, self.program.dtypes[name])
        self._activity[name] = activity
        delay = self._effective_delay(self.program.longest_delay.get(name, 0))
        if not delay:
            return
        if name not in self._pasts:
            self._pasts[name] = np.zeros((self._n_samples, delay, activity.shape[2]), activity.dtype)
        timeline = np.concatenate([self._pasts[name], self._at_every_step(activity)], axis=1)
        self._timelines[name] = timeline
        self._pasts[name][...] = timeline[:, -delay:]

    def _delayed(self, name: str, delay: int) -> Array:
        """Return what a population emitted `delay` steps before each step of this advance."""
        if not delay:
            return self._activity[name]
        delay = self._effective_delay(delay)
        return np.ascontiguousarray(self._timelines[name][:, -delay - self._n_steps : -delay])

    def _effective_delay(self, delay: int) -> int:
        """Shorten a delay that outlasts the whole run, since nothing arrives through it either way."""
        return delay if self._carries else min(delay, self._n_steps)

    def _at_every_step(self, values: Array) -> Array:
        return np.broadcast_to(values, (self._n_samples, self._n_steps, values.shape[2]))

    def _record(self, recording: Signals, name: str, values: Array) -> None:
        """Copy a population's values into the activity or the voltages of a trace, if they are wanted there."""
        if name in recording:
            recording[name][...] = layout.from_engine(values, self.program.shapes[name])

    def _record_parts(self, recording: Signals, values: Array, parts: Mapping[str, slice]) -> None:
        for name, part in parts.items():
            if name in recording:
                self._record(recording, name, values[..., part])

    def _layer_state(self, layer: Layer) -> Array:
        if layer.name not in self._layer_states:
            self._layer_states[layer.name] = layer.at_rest(self._n_samples, self.program.sizes[layer.name])
        return self._layer_states[layer.name]

    def _running(self, group: Group) -> RunningGroup:
        if group not in self._running_groups:
            self._running_groups[group] = group.at_rest(self._n_samples, is_alone=self._recruit is not None)
        return self._running_groups[group]


def _direct_output(recording: Signals) -> Array | None:
    """Return the only recorded array, if a kernel can write straight into it. The kernel then writes only spikes."""
    if len(recording) != 1:
        return None
    (array,) = recording.values()
    is_flat = array.ndim == 3  # samples, steps and neurons
    return array if is_flat and array.flags.c_contiguous else None


def check_delay_lines(program: Program) -> None:
    """Refuse delay lines that cannot fit in memory."""
    needed = 2 * program.delay_bytes  # each advance makes a copy of them
    check_free_memory(needed, "Holding one sample's delay lines", "use shorter delays or fewer neurons")
