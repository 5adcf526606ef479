"""Run one sample a step at a time, for a closed loop.

A step of 1,000 neurons takes the kernels a few microseconds. So here every array is allocated once, and every choice is
made once. The arithmetic and its order are those of `program.Simulation`, and so are the results, to the last bit.

A *circuit* is a whole network that runs as one *group*. Any other network runs in *stages*, each of which is one
population or one cycle. A population's *drive* is its weighted input, which *feeds* bring from earlier stages.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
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
        update: Advances its neurons through the step whose number it is given, and leaves their activity in the loop.
    """

    drive: Array
    feeds: list[tuple[Feed, Array]]
    update: Callable[[int], None]


class _StagedLoop:
    def __init__(self, net: Network, program: Program) -> None:
        self._program = program
        self._now = 0
        # Each population's activity in this step, as (1, size).
        self._activity = {name: np.zeros((1, size), program.dtypes[name]) for name, size in program.sizes.items()}
        # That of the steps before, latest first, for each population that is read with a delay.
        self._pasts: dict[str, deque[Array]] = {}
        for name, delay in program.longest_delay.items():
            if delay:
                self._pasts[name] = deque(np.zeros((delay, 1, program.sizes[name]), program.dtypes[name]))

        self._stages = [self._prepare(stage) for stage in program.stages]
        # What each feed that writes ahead has sent to this step and to the coming ones.
        self._futures: dict[Feed, Array] = {}
        for stage in self._stages:
            for feed, drive in stage.feeds:
                if feed.steps_ahead:
                    self._futures[feed] = np.zeros((1 + feed.steps_ahead, drive.size), drive.dtype)

        # These views of the activity have the populations' own shapes.
        self._ports = {name: layout.from_engine(self._activity[name][None], net[name].shape) for name in net.inputs}
        self._output = layout.from_engine(self._activity[net.output][0], net[net.output].shape)
        self._output_dtype = signal_dtype(net, net.output)

    def step(self, signals: Signals) -> Array:
        for name, port in self._ports.items():
            port[...] = signals[name]
        for stage in self._stages:
            stage.drive.fill(0)
            for feed, drive in stage.feeds:
                self._send(feed, drive)
            stage.update(self._now)
        for name, past in self._pasts.items():
            past.rotate()  # the array of the oldest step is used again
            past[0][...] = self._activity[name]
        self._now += 1
        return self._output.astype(self._output_dtype, order="C")

    def _send(self, feed: Feed, drive: Array) -> None:
        activity = self._pasts[feed.source][feed.delay - 1] if feed.delay else self._activity[feed.source]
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
        (state,) = layer.at_rest(1, size)
        (out,) = self._activity[layer.name]
        arguments = (layer.rule, layer.table, in_blocks(state, layer.table), drive[0, 0], out)
        run = version_for(step_layer, *arguments)
        return _Stage(drive, self._feeds_of(layer.name, drive), lambda now: run(*arguments))

    def _prepare_join(self, join: Join) -> _Stage:
        drive = self._activity[join.name][None]
        return _Stage(drive, self._feeds_of(join.name, drive), lambda now: None)

    def _prepare_cycle(self, cycle: Group) -> _Stage:
        drive = _one_step(cycle.code.size, np.float64)
        out = _one_step(cycle.code.size, np.result_type(*[self._program.dtypes[name] for name in cycle.parts]))
        feeds = []
        for name, part in cycle.parts.items():
            feeds += self._feeds_of(name, drive[..., part])
        run_step = cycle.start_loop(drive, out, cycle.parts)
        copies = [(self._activity[name], out[0, :, part]) for name, part in cycle.parts.items()]

        def update(now: int) -> None:
            run_step(now)
            for activity, emitted in copies:
                activity[...] = emitted

        return _Stage(drive, feeds, update)

    def _feeds_of(self, name: str, drive: Array) -> list[tuple[Feed, Array]]:
        return [(feed, drive[0]) for feed in self._program.feeds[name]]
