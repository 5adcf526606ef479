"""A pool of randomly connected spiking neurons, as a scikit-learn transformer.

Each row of a table is scaled, and drives the pool with constant currents for some steps. The neurons' firing rates are
that row's features. A sequence drives it with one step's values after another, each held for some milliseconds.
`spikerig.models.architectures.pool` builds the network.
"""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils import check_random_state

from spikerig.host.data.splits import Clips
from spikerig.host.features.sequences import DEFAULT_SEGMENTS, Extractor
from spikerig.models.architectures import pool
from spikerig.models.ir.network import Network
from spikerig.models.quantization import quantize
from spikerig.sim.backend import Backend, find_backend, run
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

DEFAULT_CHIP = "loihi2"
_STEPS_PER_SECOND = 1000
_BATCH_BYTES = 2**26  # the most memory for one batch's spikes and plastic weights
_BYTES_PER_WEIGHT = 8
_TRIAL_ROWS = 64  # the most rows on which `fit` tries a new pool
_TRIAL_SEQUENCES = 16
_TRIAL_STEPS = 500  # of each of those sequences
_SHORTEST_MEMORY = 0.5  # the time constant, in steps of a sequence, with which the first neuron's rate is smoothed
_SATURATED_SHARE = 0.9  # a neuron is saturated from this share of the highest rate that it can have


class SpikingPool(Extractor):
    """Turns each row or sequence into the firing rates, in Hz, of a pool that starts afresh for it.

    The settings from `neurons` to `hold` are the fields of `PoolConfig`, and `docs/features.md` has a table of them.
    Those that are None come from the preset.

    Args:
        stdp: Whether the excitatory synapses learn from the row or sequence while it is shown.
        preset: "default", or "paper" for the 20-neuron pool of `spikerig reproduce plasticity`.
        segments: The number of equal parts of a sequence, for each of which `transform` gives every neuron's rate.
        memory: The longest time constant, in steps of a sequence, with which `transform_steps` smooths a rate.
        target: The simulator or chip on which `transform` runs the pool. "engine" is spikerig's own simulator.
        chip: The chip for which to quantise the pool. With None, it is quantised only if the target cannot run it
            as it is.
        random_state: Fixes the pool's wiring.

    Attributes:
        config_: The settings, with the preset's filled in.
        float_network_: The pool as it was built.
        network_: The pool that runs, which may be quantised.

    Example:
        >>> features = SpikingPool(neurons=50).fit_transform(rows)
    """

    def __init__(
        self,
        stdp: bool = True,
        *,
        preset: str = "default",
        neurons: int | None = None,
        steps: int | None = None,
        coding: str | None = None,
        gain: float | None = None,
        bias: float | None = None,
        density: float | None = None,
        weight: float | None = None,
        refractory: int | None = None,
        limit: float | None = None,
        rate: float | None = None,
        alpha: float | None = None,
        mu: float | None = None,
        tau: float | None = None,
        hold: int | None = None,
        segments: int = DEFAULT_SEGMENTS,
        memory: float = 30.0,
        target: str | Backend = "engine",
        chip: str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.stdp = stdp
        self.preset = preset
        self.neurons = neurons
        self.steps = steps
        self.coding = coding
        self.gain = gain
        self.bias = bias
        self.density = density
        self.weight = weight
        self.refractory = refractory
        self.limit = limit
        self.rate = rate
        self.alpha = alpha
        self.mu = mu
        self.tau = tau
        self.hold = hold
        self.segments = segments
        self.memory = memory
        self.target = target
        self.chip = chip
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Learn the scales of `X`'s columns or channels, build the pool, and check its activity. `y` is ignored."""
        settings = {field.name: getattr(self, field.name) for field in fields(pool.PoolConfig)}
        self.config_ = pool.configure(self.preset, **settings)
        if not 0 <= self.memory < math.inf:
            raise InputError(f"A pool's memory is a number of steps, from 0 up, not {self.memory}.")
        scaler = StandardScaler() if self.config_.coding == "signed" else MinMaxScaler()
        samples = self._fit_scaler(X, scaler, self.config_.neurons)

        self.float_network_ = pool.pool(self.n_features_in_, self.config_, bool(self.stdp), seed_of(self.random_state))
        self.network_ = self.float_network_
        if self.chip or find_backend(self.target).all_obstacles(self.float_network_):
            self.network_ = quantize(self.float_network_, self.chip or DEFAULT_CHIP)
        self._check_activity(samples)
        return self

    def scale(self, X: ArrayLike) -> Array:
        """Return the input that `network_` takes for `X`, such as to `conform` or `deploy` it.

        Sequences are padded to the longest, and each of their steps is repeated `hold` times.
        """
        samples = self.checked(X)
        if isinstance(samples, Clips):
            return self._held(self._scaled_batch(samples[:]))
        return self.scale_rows(samples)

    def scale_rows(self, rows: Array) -> Array:
        """Bring each column into the range from 0 to 1."""
        scaled = self.scaler_.transform(rows)
        if self.config_.coding == "signed":
            scaled = scaled / (2 * pool.SPREADS) + 0.5
        return np.asarray(np.clip(scaled, 0, 1))

    def step_features(self, activity: Array) -> Array:
        """Smooth each neuron's rate over the steps so far, since one step holds few spikes.

        The neurons' time constants are spread geometrically up to `memory`, so that a readout can tell recent input
        from earlier input.
        """
        if not self.memory:
            return activity
        time_constants = np.geomspace(min(_SHORTEST_MEMORY, self.memory), self.memory, activity.shape[1])
        decays = np.exp(-1 / time_constants)
        smoothed = activity * (1 - decays)
        for step in range(1, len(smoothed)):
            smoothed[step] += decays * smoothed[step - 1]
        return np.asarray(smoothed)

    @staticmethod
    def rates(net: Network, scaled: Array, target: str | Backend = "engine") -> Array:
        """Run the pool `net` on `target`, for rows that are `scaled` already, and return its rates in Hz."""
        n_steps = net.steps or 1
        held = np.broadcast_to(scaled[:, None], (len(scaled), n_steps, scaled.shape[1]))
        return _rates_in_windows(net, held, n_steps, target)[:, 0]

    def _transform_rows(self, rows: Array) -> Array:
        return self.rates(self.network_, self.scale_rows(rows), self.target)

    def _run_sequences(self, inputs: Array) -> Array:
        return _rates_in_windows(self.network_, self._held(inputs), self.config_.hold, self.target)

    def _values_per_step(self) -> int:
        return int(self.config_.hold * self.n_features_in_ + self.config_.neurons)

    def _held(self, inputs: Array) -> Array:
        return np.repeat(inputs, self.config_.hold, axis=1)

    def _trial_rates(self, samples: Array | Clips) -> Array:
        """Return the mean rates, on the engine, for a few evenly spaced samples."""
        if not isinstance(samples, Clips):
            stride = math.ceil(len(samples) / _TRIAL_ROWS)
            return self.rates(self.network_, self.scale_rows(samples[::stride]))
        rates = []
        for sample in range(0, len(samples), math.ceil(len(samples) / _TRIAL_SEQUENCES)):
            held = self._held(self._scaled_batch(samples[sample][None, :_TRIAL_STEPS]))
            rates.append(_rates_in_windows(self.network_, held, held.shape[1], "engine"))
        return np.concatenate(rates)

    def _check_activity(self, samples: Array | Clips) -> None:
        """Try the pool on some of the samples, and raise an `InputError` if it stays silent or saturates."""
        rates = self._trial_rates(samples)
        # Scaling takes a lone row to zero in every column, so its silence says nothing about the pool's settings.
        if not rates.any() and (self.takes_sequences_ or len(samples) > 1):
            duration = "hold" if self.takes_sequences_ else "steps"
            raise InputError(f"The pool stays silent, so every feature would be 0: raise its gain, bias or {duration}.")
        saturated_rate = _SATURATED_SHARE * _STEPS_PER_SECOND / (1 + self.config_.refractory)
        if (rates >= saturated_rate).mean() > 0.5:
            raise InputError(
                "The pool saturates, with most neurons firing as fast as they can: lower its gain, bias, weight or "
                "limit, or its density in a large pool."
            )


def _rates_in_windows(net: Network, inputs: Array, window: int, target: str | Backend) -> Array:
    """Run the pool `net` on (samples, ms, channels) `inputs`, and return its rates in each `window` of ms, in Hz."""
    backend = find_backend(target)
    n_samples, n_steps = inputs.shape[:2]
    n_windows = n_steps // window
    n_neurons = net[net.output].size
    n_plastic_weights = sum(len(projection.weight) for projection in net.plastic.values())
    bytes_per_sample = n_steps * n_neurons + _BYTES_PER_WEIGHT * n_plastic_weights
    batch_size = max(_BATCH_BYTES // bytes_per_sample, 1)

    rates = np.empty((n_samples, n_windows, n_neurons))
    for first in progress.track(range(0, n_samples, batch_size), "Running the pool"):
        batch = slice(first, first + batch_size)
        spikes = run(net, inputs[batch], backend).output.reshape(-1, n_windows, window, n_neurons)
        counts = spikes.sum(axis=2, dtype=np.min_scalar_type(window))  # a narrow type adds up faster
        rates[batch] = counts * (_STEPS_PER_SECOND / window)
    return rates


def seed_of(random_state: Any) -> int:
    """Return a seed for scikit-learn's `random_state`, which may be a seed, a generator or None."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(np.iinfo(np.int32).max))
