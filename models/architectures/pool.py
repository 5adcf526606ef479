"""A randomly connected pool of spiking neurons, whose firing rates are features of its input.

The input is one row of a table, which drives the pool with constant currents, or a sequence of such rows. Four fifths
of the neurons excite the others, and the rest inhibit them. In a plastic pool, the excitatory synapses learn by
spike-timing-dependent plasticity (STDP) while the input is shown. The neurons are NEST's default ones, so the units are
mV, pA and steps of 1 ms.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Dense, OneToOne, Projection, Sparse
from spikerig.models.neurons import LIF, Input, Population
from spikerig.support.arrays import Array, as_count
from spikerig.support.errors import InputError, check_choice

SPREADS = 4  # the "signed" coding maps an input of 0..1 to -4..+4 standard deviations from its column's mean
MAX_NEURONS = 5000
_MAX_STEPS = 100_000
_MAX_HOLD = 1000
_EXCITATORY_SHARE = 0.8

_VOLTAGE_DECAY = math.exp(-0.1)  # a time constant of 10 ms
_THRESHOLD_MV = 15.0  # above rest
_RESISTANCE = 0.04  # in mV for each pA, so a neuron fires from 375 pA
_MV_PER_PA = _RESISTANCE * (1 - _VOLTAGE_DECAY)  # what a constant current adds to the voltage in one step

# For the "signed" coding:
_PA_PER_SPREAD = 500  # the current for one standard deviation of the input
_BIAS_HALF_RANGE_PA = 500  # each neuron's constant current is within this of `PoolConfig.bias`

# For the "currents" coding. A sensory neuron takes 380 to 700 pA: from just above its threshold to about 100 Hz.
_SENSOR_LEAST_PA = 380
_SENSOR_RANGE_PA = 320
_SENSOR_DENSITY = 0.5  # the share of the pool that each sensory neuron excites
_SENSOR_WEIGHTS_MV = (1.5, 4.5)


@dataclass(frozen=True)
class PoolConfig:
    """A pool's size, its input and its learning rule.

    Attributes:
        neurons: The number of neurons in the pool.
        steps: The time for which each row is shown, in ms.
        coding: How a row reaches the pool. "signed" is direct: each neuron's current is a sum of the inputs, with
            random weights of either sign. "currents" goes through spikes: each input is the current of one sensory
            neuron, whose spikes excite half of the pool.
        gain: Scales the weights by which the input reaches the pool.
        bias: The mean constant current into a neuron, in pA.
        density: The chance that one neuron has a synapse onto another.
        weight: The mean size of those synapses, in mV.
        refractory: The number of steps after a spike in which a neuron cannot fire.
        limit: The largest plastic weight, in mV.
        rate: STDP's learning rate.
        alpha: The strength of STDP's depression, relative to its potentiation.
        mu: The exponent by which a change depends on the weight.
        tau: The time constant of STDP's traces, in ms.
        hold: The time for which each step of a sequence is shown, in ms.
    """

    neurons: int = 100
    steps: int = 200
    coding: str = "signed"
    gain: float = 1.0
    bias: float = 450.0
    density: float = 0.1
    weight: float = 0.5
    refractory: int = 0
    limit: float = 2.0
    rate: float = 0.05
    alpha: float = 1.0
    mu: float = 1.0
    tau: float = 20.0
    hold: int = 10

    def __post_init__(self) -> None:
        as_count(self.neurons, "neurons", 2, MAX_NEURONS)
        as_count(self.steps, "steps", 1, _MAX_STEPS)
        as_count(self.hold, "hold", 1, _MAX_HOLD)
        if self.coding not in ("signed", "currents"):
            raise InputError(f"A pool's coding is 'signed' or 'currents', not {self.coding!r}.")
        if not (0 <= self.density <= 1 and self.weight >= 0):
            raise InputError("A pool's density must be from 0 to 1, and its weight must not be negative.")


PRESETS = {
    "default": PoolConfig(),
    # After "Spike Timing Dependent Plasticity Versus Intrinsic Plasticity as Feature Extraction Technique".
    "paper": PoolConfig(
        neurons=20, steps=500, coding="currents", bias=300, density=0.3, weight=1, refractory=2, limit=6
    ),
}


def configure(preset: str = "default", **changes: Any) -> PoolConfig:
    """Return the named `preset`, with `changes` to its fields. A change whose value is None is ignored."""
    check_choice("preset", preset, PRESETS)
    given = {name: value for name, value in changes.items() if value is not None}
    return replace(PRESETS[preset], **given)


def pool(n_inputs: int, config: PoolConfig = PRESETS["default"], plastic: bool = False, seed: int = 0) -> Network:
    """Build a pool. Its input is called "row", and its output "pool".

    Args:
        n_inputs: The number of values in a row. Each is from 0 to 1.
        config: The pool's settings.
        plastic: Whether the excitatory synapses learn.
        seed: Fixes the wiring. The static and the plastic pool of one seed start alike.
    """
    rng = np.random.default_rng(seed)
    if config.coding == "signed":
        populations, from_input = _signed_coding(n_inputs, config, rng)
    else:
        populations, from_input = _currents_coding(n_inputs, config, rng)

    excitatory, inhibitory = _recurrent_synapses(config, rng)
    inhibition = Sparse("pool", "pool", inhibitory.weights, pre=inhibitory.pre, post=inhibitory.post, delay=1)
    excitation = Sparse("pool", "pool", excitatory.weights, pre=excitatory.pre, post=excitatory.post, delay=1)
    if plastic:
        excitation = STDP(
            "pool",
            "pool",
            excitatory.weights,
            pre=excitatory.pre,
            post=excitatory.post,
            delay=1,
            name="excitation",
            seed=seed,
            limit=config.limit,
            rate=config.rate,
            alpha=config.alpha,
            mu=config.mu,
            tau=config.tau,
        )
    return Network(populations, [*from_input, excitation, inhibition], "pool", steps=config.steps)


class _Synapses(NamedTuple):
    """Some of the pool's own synapses: each one's source neuron, target neuron and weight."""

    pre: Array
    post: Array
    weights: Array


def _recurrent_synapses(config: PoolConfig, rng: np.random.Generator) -> tuple[_Synapses, _Synapses]:
    """Draw the pool's excitatory synapses and its inhibitory ones. No neuron connects to itself."""
    is_connected = rng.random((config.neurons, config.neurons)) < config.density
    np.fill_diagonal(is_connected, False)
    post, pre = np.nonzero(is_connected)
    sizes = config.weight * rng.uniform(0.5, 1.5, len(pre))
    excites = pre < round(_EXCITATORY_SHARE * config.neurons)
    excitatory = _Synapses(pre[excites], post[excites], sizes[excites])
    inhibitory = _Synapses(pre[~excites], post[~excites], -sizes[~excites])
    return excitatory, inhibitory


def _neurons(n: int, current_pa: float | Array, config: PoolConfig) -> LIF:
    """Return `n` of NEST's default neurons, each with a constant current."""
    return LIF(
        (n,),
        threshold=_THRESHOLD_MV,
        voltage_decay=_VOLTAGE_DECAY,
        voltage_bias=current_pa * _MV_PER_PA,
        refractory=config.refractory,
        inclusive=True,
    )


def _signed_coding(
    n_inputs: int, config: PoolConfig, rng: np.random.Generator
) -> tuple[dict[str, Population], list[Projection]]:
    """Give each neuron a random direction through the data, and a random bias.

    Each neuron is then silent on one side of a different hyperplane in the input space, and fires on the other side.
    So a linear readout of the rates can draw a curved boundary.
    """
    directions = rng.normal(size=(config.neurons, n_inputs))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    weights = directions * (config.gain * _PA_PER_SPREAD * _MV_PER_PA)
    currents = config.bias + _BIAS_HALF_RANGE_PA * rng.uniform(-1, 1, config.neurons)
    populations: dict[str, Population] = {
        "row": Input((n_inputs,), kind="values", offset=0.5, scale=2 * SPREADS),  # back to standard deviations
        "pool": _neurons(config.neurons, currents, config),
    }
    return populations, [Dense("row", "pool", weights)]


def _currents_coding(
    n_inputs: int, config: PoolConfig, rng: np.random.Generator
) -> tuple[dict[str, Population], list[Projection]]:
    """Turn each input into the current of one sensory neuron, which excites a random half of the pool."""
    shape = (config.neurons, n_inputs)
    is_connected = rng.random(shape) < _SENSOR_DENSITY
    sizes = rng.uniform(*_SENSOR_WEIGHTS_MV, shape)
    weights = np.where(is_connected, sizes, 0) * config.gain
    populations: dict[str, Population] = {
        "row": Input((n_inputs,), kind="values"),
        "sensors": _neurons(n_inputs, _SENSOR_LEAST_PA, config),
        "pool": _neurons(config.neurons, config.bias, config),
    }
    to_sensors = OneToOne("row", "sensors", _SENSOR_RANGE_PA * _MV_PER_PA)
    to_pool = Dense("sensors", "pool", weights, delay=1)
    return populations, [to_sensors, to_pool]
