"""An emulated culture on an 8 x 8 array: a recurrent spiking network that runs on the engine.

A *kick* is a moment's input current to a cell. Cells get random kicks, some far more often than others. Now and then
all get one together, which recurrent excitation turns into a network burst, and fatigue ends. A pulse kicks the cells
whose axons pass its electrode. Each electrode hears four cells, more or less well. Both what an electrode hears and
what it excites drift with time. `benchmarks/fit_culture.py` fits the `Traits` to real recordings.

*Hearing* is the log odds that an electrode detects a cell's spike. *Coupling* is the kick that a pulse on an electrode
gives to a cell. A *step* is one millisecond of the simulation.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import OneToOne, Projection, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Population
from spikerig.sim.backend import empty_trace
from spikerig.sim.engine.program import Program, Simulation
from spikerig.support.arrays import Array

STEP_S = 0.001
ELECTRODES = tuple(f"{column}{row}" for column in range(1, 9) for row in range(1, 9))
POSITIONS = np.array([(int(column), int(row)) for column, row in map(list, ELECTRODES)])
USUAL_CHARGE_NC = 0.4  # of the built-in rig's pulse

_CELLS_PER_ELECTRODE = 4
_N_CELLS = len(ELECTRODES) * _CELLS_PER_ELECTRODE
_DELAYS = (2, 7)  # in steps
_SYNAPSES_PER_CELL = 8  # of each delay
_INHIBITORY_EVERY = 5  # every fifth cell is inhibitory
_MEMBRANE_S = 0.02
_SYNAPSE_S = 0.03
_FATIGUE_S = 1.0
_KICK = 0.16  # enough for one spike in a rested cell
_MAX_KICK_Z = 2  # standard deviations above the median rate, so that no cell fires without end
_COUPLING_SPREAD = 0.5  # of a pulse's kick, from cell to cell
_SHOCK_SPREAD = 0.2  # of a pulse's kick, from pulse to pulse
_BLOCK_STEPS = 1000  # random events are drawn a block at a time, so they do not depend on the calls to `advance`


@dataclass(frozen=True)
class Traits:
    """The numbers that are fitted to recordings. Spreads are standard deviations of natural logs, or of log odds."""

    kick_hz: float = 0.125  # how often the median cell gets a random kick
    kick_spread: float = 2.82
    burst_hz: float = 0.0538  # how often all cells are kicked together
    ignition: float = 0.281  # the mean kick that starts a burst
    recurrence: float = 0.109  # the sum of a cell's weights, were they all excitatory
    inhibition: float = 8.26  # how many times stronger an inhibitory synapse is than an excitatory one
    fatigue: float = 0.0172  # what each spike takes from its cell's input, for about a second
    reach: float = 1.29  # of a pulse, in electrode spacings
    shock: float = 0.786  # the median kick of a pulse
    hearing: float = -0.838  # the log odds that the median electrode detects a spike
    hearing_spread: float = 3.75
    drift_spread: float = 0.76  # how far drift moves the hearing. It moves the coupling half as far.
    drift_s: float = 3500.0  # the time constant of drift


class _Pulse(NamedTuple):
    step: int
    electrode: int
    charge_nc: float


class _RandomEvents(NamedTuple):
    """The step of each event within its block, and the index of the cell or the electrode that it befalls."""

    steps: Array
    indices: Array


class Culture:
    """An emulated culture. Its time is in seconds since it was made, and passes only in `advance`.

    Args:
        seed: Decides how it grows, and all that happens to it by chance.
        traits: By default, those that were fitted to real cultures.
        dead: Whether it has no living cells, and so gives only noise.
        drift: How many times faster than a real culture it drifts.
        noise_hz: How often thermal noise crosses each electrode's threshold.
    """

    def __init__(
        self, seed: int, traits: Traits | None = None, dead: bool = False, drift: float = 1.0, noise_hz: float = 0.02
    ) -> None:
        self.traits = traits or Traits()
        self.step = 0
        self._is_dead = dead
        self._drift_speed = drift
        self._noise_hz = noise_hz
        self._pulses: list[_Pulse] = []
        growth_rng, self._life_rng, self._pulse_rng, self._detection_rng = np.random.default_rng(seed).spawn(4)
        self.network = _grow_network(self.traits, growth_rng)
        program = Program(self.network)
        # A first step compiles the engine's kernels. Take it apart, now, before any clock or host is waiting.
        self._simulation = Simulation(program, carries=True)
        self._simulate(np.zeros((1, _N_CELLS)))
        self._simulation = Simulation(program, carries=True)

        # The cells of one electrode share their rate of kicks, and how well they are heard. Each `z` is a z-score.
        kick_z = np.repeat(growth_rng.standard_normal(len(ELECTRODES)), _CELLS_PER_ELECTRODE)
        hearing_z = np.repeat(growth_rng.standard_normal(len(ELECTRODES)), _CELLS_PER_ELECTRODE)
        self._kick_hz = self.traits.kick_hz * np.exp(self.traits.kick_spread * kick_z.clip(max=_MAX_KICK_Z))
        self._hearing_log_odds = self.traits.hearing + self.traits.hearing_spread * hearing_z
        self._coupling = _grow_coupling(self.traits, growth_rng)
        self._hearing_drift = growth_rng.standard_normal(_N_CELLS)
        self._coupling_drift = growth_rng.standard_normal(_N_CELLS)

    def stimulate(self, time: float, electrode: int, charge_nc: float) -> None:
        """Give a pulse of `charge_nc` to the `electrode` of that index, at `time` or, if that is past, at once."""
        step = max(math.ceil(time / STEP_S), self.step)
        self._pulses.append(_Pulse(step, electrode, charge_nc))

    def cancel(self, time: float) -> None:
        """Forget the pulses after `time`."""
        last_step = math.ceil(time / STEP_S)
        self._pulses = [pulse for pulse in self._pulses if pulse.step <= last_step]

    def age(self, seconds: float) -> None:
        """Advance the drift, an Ornstein-Uhlenbeck process, by `seconds`. The cells are not simulated."""
        kept = math.exp(-seconds * self._drift_speed / self.traits.drift_s)
        renewed = math.sqrt(1 - kept**2)
        self._hearing_drift = kept * self._hearing_drift + renewed * self._life_rng.standard_normal(_N_CELLS)
        self._coupling_drift = kept * self._coupling_drift + renewed * self._life_rng.standard_normal(_N_CELLS)

    def advance(self, time: float) -> tuple[Array, Array]:
        """Run up to `time`. Return the times and the electrodes of the spikes that were detected."""
        end = math.floor(time / STEP_S + 1e-6)  # so that floating point does not lose a whole step
        steps = [np.empty(0, np.int64)]
        electrodes = [np.empty(0, np.int64)]
        while self.step < end:
            if self.step % _BLOCK_STEPS == 0:
                self._draw_block()
            left_in_block = _BLOCK_STEPS - self.step % _BLOCK_STEPS
            new_steps, new_electrodes = self._run(min(end - self.step, left_in_block))
            steps.append(new_steps)
            electrodes.append(new_electrodes)
        return np.concatenate(steps) * STEP_S, np.concatenate(electrodes)

    def _draw_block(self) -> None:
        """Draw the drift, the kicks and the noise of the block of steps that begins now."""
        self.age(_BLOCK_STEPS * STEP_S)
        self._detection_chance = expit(self._hearing_log_odds + self.traits.drift_spread * self._hearing_drift)
        lone_kicks = self._draw_events(self._kick_hz)
        self._kicks = np.zeros((_BLOCK_STEPS, _N_CELLS))
        self._kicks[lone_kicks.steps, lone_kicks.indices] = _KICK
        bursts = self._draw_events(np.array([self.traits.burst_hz]))
        for step in bursts.steps:
            self._kicks[step] += self._life_rng.exponential(self.traits.ignition, _N_CELLS)
        self._noise = self._draw_events(np.full(len(ELECTRODES), self._noise_hz))

    def _draw_events(self, rates_hz: Array) -> _RandomEvents:
        """Draw one block of a Poisson process for each of the rates."""
        counts = self._life_rng.poisson(rates_hz * _BLOCK_STEPS * STEP_S)
        indices = np.repeat(np.arange(len(rates_hz)), counts)
        return _RandomEvents(self._life_rng.integers(_BLOCK_STEPS, size=len(indices)), indices)

    def _run(self, n_steps: int) -> tuple[Array, Array]:
        """Run some steps of the present block. Return the steps and electrodes of what was detected, in order."""
        start = self.step % _BLOCK_STEPS
        stop = start + n_steps
        is_due = (start <= self._noise.steps) & (self._noise.steps < stop)
        steps = self._noise.steps[is_due] - start
        electrodes = self._noise.indices[is_due]

        kicks = self._kicks[start:stop]
        self._add_pulses(kicks)
        if not self._is_dead:
            spike_steps, cells = self._simulate(kicks)
            is_detected = self._detection_rng.random(len(cells)) < self._detection_chance[cells]
            steps = np.concatenate([steps, spike_steps[is_detected]])
            electrodes = np.concatenate([electrodes, cells[is_detected] // _CELLS_PER_ELECTRODE])

        steps += self.step
        self.step += n_steps
        order = np.lexsort((electrodes, steps))
        return steps[order], electrodes[order]

    def _simulate(self, kicks: Array) -> tuple[Array, Array]:
        """Feed (steps, cells) of kicks to the network. Return the step and the cell of each spike."""
        trace = empty_trace(self.network, 1, len(kicks), ["cells"], voltages=False)
        self._simulation.advance({"kicks": kicks[None]}, trace)
        steps, cells = np.divmod(np.flatnonzero(trace.activity["cells"].view(bool)), _N_CELLS)
        return steps, cells

    def _add_pulses(self, kicks: Array) -> None:
        """Add the kicks of the pulses that are due to `kicks`, which is (the next steps, cells)."""
        end = self.step + len(kicks)
        due = sorted(pulse for pulse in self._pulses if pulse.step < end)
        self._pulses = [pulse for pulse in self._pulses if pulse.step >= end]
        for pulse in due:
            strength = math.tanh(pulse.charge_nc / USUAL_CHARGE_NC) / math.tanh(1)  # 1 for the usual charge
            drift = self.traits.drift_spread / 2 * self._coupling_drift
            log_factor = drift + self._pulse_rng.normal(0, _SHOCK_SPREAD, _N_CELLS)
            kicks[pulse.step - self.step] += self._coupling[pulse.electrode] * strength * np.exp(log_factor)


def _grow_network(traits: Traits, rng: np.random.Generator) -> Network:
    """Wire the cells at random. Each has a `fatigue` that counts its recent spikes, and inhibits it."""
    shape = (_N_CELLS,)
    populations: dict[str, Population] = {
        "kicks": Input(shape, kind="values", high=1000),
        "cells": LIF(shape, voltage_decay=_decay(_MEMBRANE_S), current_decay=_decay(_SYNAPSE_S), refractory=4),
        "fatigue": Graded(shape),
    }
    projections: list[Projection] = [
        OneToOne("kicks", "cells"),
        OneToOne("cells", "fatigue"),
        OneToOne("fatigue", "fatigue", _decay(_FATIGUE_S), delay=1),
        OneToOne("fatigue", "cells", -traits.fatigue * (1 - _decay(_SYNAPSE_S)), delay=1),
    ]
    n_synapses = _N_CELLS * _SYNAPSES_PER_CELL
    post = np.arange(n_synapses) // _SYNAPSES_PER_CELL
    for delay in _DELAYS:
        shuffled_cells = rng.random((_N_CELLS, _N_CELLS)).argsort(axis=1)  # anew for each receiving cell
        pre = shuffled_cells[:, :_SYNAPSES_PER_CELL].ravel()
        weights = rng.exponential(traits.recurrence / _SYNAPSES_PER_CELL / len(_DELAYS), n_synapses)
        weights[pre % _INHIBITORY_EVERY == 0] *= -traits.inhibition
        projections.append(Sparse("cells", "cells", weights, pre=pre, post=post, delay=delay))
    return Network(populations, projections, "cells")


def _grow_coupling(traits: Traits, rng: np.random.Generator) -> Array:
    """Return the kick that the usual pulse on each electrode gives to each cell, as (electrodes, cells)."""
    cell_positions = np.repeat(POSITIONS, _CELLS_PER_ELECTRODE, axis=0)
    distances = np.linalg.norm(POSITIONS[:, None] - cell_positions, axis=2)
    is_reached = rng.random(distances.shape) < np.exp(-distances / traits.reach)
    kicks = traits.shock * rng.lognormal(0, _COUPLING_SPREAD, distances.shape)
    return np.where(is_reached, kicks, 0.0)


def _decay(time_constant_s: float) -> float:
    """Return the share that is kept from one step to the next."""
    return math.exp(-STEP_S / time_constant_s)
