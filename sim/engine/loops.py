"""Run one sample a step at a time, for a closed loop.

A step of 1,000 neurons takes the kernels a few microseconds. So here every array is allocated once, and every choice is
made once. The arithmetic and its order are those of `program.Simulation`, and so are the results, to the last bit.

A *circuit* is a whole network that runs as one *group*. Any other network runs in *stages*, each of which is one
population or one cycle. A population's *drive* is its weighted input, which *feeds* bring from earlier stages.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from spikerig.models.ir.network import Network
from spikerig.sim.engine import layout
from spikerig.sim.engine.groups import Group
from spikerig.sim.engine.loop_kernel import in_blocks, step_layer
from spikerig.sim.engine.program import Feed, Join, Layer, Program, check_delay_lines
from spikerig.sim.signals import Signals, signal_dtype
from spikerig.sim.stepping import Step
from spikerig.support.arrays import Array
from spikerig.support.dispatch import version_for


def start_loop(net: Network, program: Program) -> Step:
    """Start one sample of `net` from rest. `program` is `net`, compiled for an open-ended run."""
    check_delay_lines(program)
    if program.circuit:
        return _CircuitLoop(net, program.circuit).step
    return _StagedLoop(net, program).step


def _one_step(size: int, dtype: DTypeLike) -> Array:
    """Return zeros for one sample and one step, as the kernels take them."""
    return np.zeros((1, 1, size), dtype)


class _CircuitLoop:
    def __init__(self, net: Network, circuit: Group) -> None:
        ports = net.inputs  # they are the circuit's first members
        drive_dtype = np.result_type(*[signal_dtype(net, name) for name in ports])
        drive = _one_step(sum(port.size for port in ports.values()), drive_dtype)
        output = net[net.output]
        out = _one_step(output.size, signal_dtype(net, net.output))

        self._now = 0
        self._update = circuit.start_loop(drive, out, {net.output: slice(0, output.size)})
        # These views of the kernel's arrays have the populations' own shapes.
        self._ports = {name: layout.from_engine(drive[..., circuit.parts[name]], net[name].shape) for name in ports}
        self._output = layout.from_engine(out[0, 0], output.shape)

    def step(self, signals: Signals) -> Array:
        for name, port in self._ports.items():
            port[...] = signals[name]
        self._update(self._now)
        self._now += 1
        return self._output.copy()


class _Stage(NamedTuple):
    """A stage with its arrays, each of one sample and one step.

    Attributes:
        drive: The drive of all its neurons.
        feeds: Each feed, with the part of `drive` that it adds to, as (1, size).
        update: Advances its neurons through the step whose number it is given.
        emitted: Where `update` leaves the activity of each of its populations.
    """

    drive: Array
    feeds: list[tuple[Feed, Array]]
    update: Callable[[int], None]
    emitted: Mapping[str, Array]


class _StagedLoop:
    def __init__(self, net: Network, program: Program) -> None:
        self._program = program
        self._output = net.output
        self._output_dtype = signal_dtype(net, net.output)
        self._now = 0
        self._stages = [self._prepare(stage) for stage in program.stages]
        # Each population's activity in this step and in those before it, each as (1, size).
        self._recent: dict[str, deque[Array]] = {}
        for name, size in program.sizes.items():
            n_steps = 1 + program.longest_delay.get(name, 0)
            self._recent[name] = deque(np.zeros((n_steps, 1, size), program.dtypes[name]))
        # What each feed that writes ahead has sent to this step and to the coming ones.
        self._futures: dict[Feed, Array] = {}
        for stage in self._stages:
            for feed, drive in stage.feeds:
                if feed.steps_ahead:
                    self._futures[feed] = np.zeros((1 + feed.steps_ahead, drive.size), drive.dtype)

    def step(self, signals: Signals) -> Array:
        shapes = self._program.shapes
        for name, signal in signals.items():
            self._emit(name, layout.to_engine(signal, shapes[name]))
        for stage in self._stages:
            stage.drive.fill(0)
            for feed, drive in stage.feeds:
                self._send(feed, drive)
            stage.update(self._now)
            for name, activity in stage.emitted.items():
                self._emit(name, activity)
        self._now += 1
        output = layout.from_engine(self._recent[self._output][0][0], shapes[self._output])
        return output.astype(self._output_dtype, order="C")

    def _emit(self, name: str, activity: Array) -> None:
        recent = self._recent[name]
        recent.rotate()  # the array of the oldest step is used again
        recent[0][...] = activity

    def _send(self, feed: Feed, drive: Array) -> None:
        activity = self._recent[feed.source][feed.delay]
        if not feed.steps_ahead:
            feed.synapses(activity, drive)
            return
        future = self._futures[feed]
        feed.synapses(activity, future)
        drive += future[0]
        future[:-1] = future[1:]
        future[-1] = 0

    def _prepare(self, stage: Group | Layer | Join) -> _Stage:
        if isinstance(stage, Layer):
            return self._prepare_layer(stage)
        if isinstance(stage, Join):
            return self._prepare_join(stage)
        return self._prepare_cycle(stage)

    def _prepare_layer(self, layer: Layer) -> _Stage:
        size = self._program.sizes[layer.name]
        drive = _one_step(size, self._program.drive_dtype)
        out = _one_step(size, self._program.dtypes[layer.name])
        (state,) = layer.at_rest(1, size)
        arguments = (layer.rule, layer.table, in_blocks(state, layer.table), drive[0, 0], out[0, 0])
        run = version_for(step_layer, *arguments)
        return _Stage(drive, self._feeds_of(layer.name, drive), lambda now: run(*arguments), {layer.name: out})

    def _prepare_join(self, join: Join) -> _Stage:
        drive = _one_step(self._program.sizes[join.name], self._program.dtypes[join.name])
        return _Stage(drive, self._feeds_of(join.name, drive), lambda now: None, {join.name: drive})

    def _prepare_cycle(self, cycle: Group) -> _Stage:
        drive = _one_step(cycle.code.size, np.float64)
        out = _one_step(cycle.code.size, np.result_type(*[self._program.dtypes[name] for name in cycle.parts]))
        feeds = []
        for name, part in cycle.parts.items():
            feeds += self._feeds_of(name, drive[..., part])
        emitted = {name: out[..., part] for name, part in cycle.parts.items()}
        return _Stage(drive, feeds, cycle.start_loop(drive, out, cycle.parts), emitted)

    def _feeds_of(self, name: str, drive: Array) -> list[tuple[Feed, Array]]:
        return [(feed, drive[0]) for feed in self._program.feeds[name]]
