"""Compile the plastic projections of a group for the kernels in `stdp_kernel.py`.

A *group* is populations that run step by step together, with their neurons numbered as one. A plastic projection has a
*terminal* for each of its source neurons, and then one for each of its target neurons. A terminal holds its neuron's
STDP trace, and has an *entry* for each of the neuron's synapses.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP, ChipRate
from spikerig.sim.engine import layout
from spikerig.sim.engine.stdp_kernel import (
    N_DRAWS,
    SOURCE_TRACE_DRAW,
    TARGET_TRACE_DRAW,
    WEIGHT_DRAW,
    Memory,
    PlasticRule,
    Wiring,
    see_last_spikes,
)
from spikerig.sim.engine.structs import struct_array
from spikerig.support.arrays import Array

# How Lava seeds the stochastic rounding of its learning, which an integer network follows draw for draw.
_TARGET_TRACE_SEED_OFFSET = 2
_WEIGHT_SEED = 2
_TRACE_DRAWS_PER_STEP = 2
_STEPS_DRAWN_AT_ONCE = 256  # in a closed loop, since seeding a generator takes longer than a step
_NO_RATE = ChipRate(impulse=0, mantissa=0, exponent=0)


class Plasticity:
    """The plastic `projections` of a group of `net`, in which each population's neurons have the numbers in `parts`."""

    def __init__(self, net: Network, projections: Sequence[STDP], parts: Mapping[str, slice]) -> None:
        self._projections = projections
        rules = []
        source_terminals = []
        target_terminals = []
        n_terminals = 0
        for projection in projections:
            rule = _compile_rule(net, projection, parts, n_terminals)
            rules.append(rule)
            source_terminals.append(rule.first_source + layout.positions(net[projection.source].shape, projection.pre))
            target_terminals.append(rule.first_target + layout.positions(net[projection.target].shape, projection.post))
            n_terminals = rule.stop

        # Each synapse has two entries: one under the terminal of its source, and one under that of its target.
        near = np.concatenate(source_terminals + target_terminals)
        far = np.concatenate(target_terminals + source_terminals)
        synapses = np.tile(np.arange(len(near) // 2), 2)
        by_terminal = np.argsort(near, kind="stable")
        self.wiring = Wiring(
            rules=struct_array(PlasticRule, rules),
            first_entry=np.searchsorted(near[by_terminal], np.arange(n_terminals + 1)).astype(np.uint32),
            synapses=synapses[by_terminal].astype(np.uint32),
            far_terminals=far[by_terminal].astype(np.uint32),
            integer=net.integer,
        )
        self._n_terminals = n_terminals
        self._first_weights = np.concatenate([each.weight / self._weight_unit(each) for each in projections])

    def at_rest(self, n_samples: int) -> Memory:
        """Return the memory with which `n_samples` samples start."""
        longest_delay = max(projection.delay for projection in self._projections)
        delay_line = (n_samples, longest_delay, self._n_terminals)
        return Memory(
            weights=np.tile(self._first_weights, (n_samples, 1)),
            traces=np.zeros((n_samples, self._n_terminals)),
            unseen=np.zeros(delay_line, np.bool_),
            sent=np.zeros(delay_line),
        )

    def draws(self, now: int, n_steps: int) -> Array:
        """Return the (steps, projections, N_DRAWS) random numbers from step `now` on. A float network uses none."""
        draws = np.zeros((n_steps, len(self._projections), N_DRAWS))
        if not self.wiring.integer:
            return draws
        for i, projection in enumerate(self._projections):
            target_seed = projection.seed + _TARGET_TRACE_SEED_OFFSET
            draws[:, i, SOURCE_TRACE_DRAW] = _draw_as_lava(projection.seed, _TRACE_DRAWS_PER_STEP, now, n_steps)
            draws[:, i, TARGET_TRACE_DRAW] = _draw_as_lava(target_seed, _TRACE_DRAWS_PER_STEP, now, n_steps)
            draws[:, i, WEIGHT_DRAW] = _draw_as_lava(_WEIGHT_SEED, 1, now, n_steps)
        return draws

    def draws_by_step(self) -> Iterator[Array]:
        """Yield the (projections, N_DRAWS) random numbers of each step in turn, for ever."""
        for now in itertools.count(0, _STEPS_DRAWN_AT_ONCE):
            yield from self.draws(now, _STEPS_DRAWN_AT_ONCE)

    def final_weights(self, memory: Memory, now: int) -> dict[str, Array]:
        """Return each projection's (samples, synapses) weights after `now` steps. The run cannot go on after this."""
        if not self.wiring.integer:
            see_last_spikes(self.wiring, memory, now)
        parts = layout.side_by_side({each.name: len(each.weight) for each in self._projections})
        return {each.name: memory.weights[:, parts[each.name]] * self._weight_unit(each) for each in self._projections}

    def _weight_unit(self, projection: STDP) -> float:
        """Return what a stored weight of 1 stands for. A float weight is stored as a share of its limit."""
        return 1.0 if self.wiring.integer else projection.limit


def _draw_as_lava(seed: int, draws_per_step: int, now: int, n_steps: int) -> Array:
    """Return the first of each step's random numbers. Lava draws one step's worth before the run begins."""
    bits = np.random.PCG64(seed).advance(draws_per_step * (now + 1))
    return np.random.Generator(bits).random(draws_per_step * n_steps)[::draws_per_step]


def _compile_rule(net: Network, projection: STDP, parts: Mapping[str, slice], first_terminal: int) -> PlasticRule:
    depression_rate = projection.rate * projection.alpha
    potentiation = ChipRate.nearest(projection.rate) if net.integer else _NO_RATE
    depression = ChipRate.nearest(depression_rate) if net.integer else _NO_RATE
    first_target = first_terminal + net[projection.source].size
    return PlasticRule(
        first_source=first_terminal,
        first_target=first_target,
        stop=first_target + net[projection.target].size,
        source_neuron=parts[projection.source].start,
        target_neuron=parts[projection.target].start,
        delay=projection.delay,
        limit=projection.limit,
        scale=2.0**projection.exponent,
        mu=projection.mu,
        trace_decay=math.exp(-1 / projection.tau),
        potentiation_rate=projection.rate,
        depression_rate=depression_rate,
        source_impulse=potentiation.impulse,
        potentiation_mantissa=potentiation.mantissa,
        potentiation_exponent=potentiation.exponent,
        target_impulse=depression.impulse,
        depression_mantissa=depression.mantissa,
        depression_exponent=depression.exponent,
    )
