"""An echo state network's reservoir, as a scikit-learn transformer. `readouts.py` adds a readout to it.

The reservoir is a set of tanh units with fixed, random connections. A row is held at its input until the units' states
stop changing, and those states are the row's features. A sequence moves the units by one step for each of its own, so
their states echo its recent past. Intrinsic plasticity (IP) can first tune each unit's gain and bias, so that its
states are spread like a Gaussian. reservoirpy does the tuning.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from reservoirpy import mat_gen
from reservoirpy.nodes import IPReservoir
from sklearn.preprocessing import StandardScaler

from spikerig.host.data.splits import Clips
from spikerig.host.features.pool import seed_of
from spikerig.host.features.sequences import DEFAULT_SEGMENTS, Extractor
from spikerig.models.architectures.pool import MAX_NEURONS
from spikerig.sim.backend import Backend
from spikerig.support.arrays import Array, as_count
from spikerig.support.errors import InputError, UnsupportedError

_MAX_TUNING_ROWS = 500
_TUNING_STEPS_PER_ROW = 5
_TUNING_STEPS = 5000  # of sequences, in all
_TUNING_STRETCH = 250  # the most steps that are taken from a sequence at one place
_LEAST_RADIUS = 1e-6  # below this spectral radius, the connections have no loops, and no scaling gives the wanted one
_SETTLED_CHANGE = 1e-8  # a row has settled once every unit is this close to its next tanh value
_MAX_STEPS = 20_000
_STEPS_BETWEEN_CHECKS = 8
_BATCH_STATES = 2**17  # rows times units in one batch: few enough to stay in the processor's cache


class EchoStateReservoir(Extractor):
    """Turns each row into the state at which tanh units settle, or each sequence into the states that they pass.

    Args:
        ip: Whether `fit` tunes the units by intrinsic plasticity.
        neurons: The number of units.
        density: The chance that one unit is connected to another.
        spectral_radius: The size of the largest eigenvalue of those connections.
        gain: Scales the input's weights. It is separate from the units' gains, which IP tunes.
        leak: The share of the way to its next state that a unit moves in a step. Lowering it calms oscillations, and
            makes the memory of a sequence longer.
        sigma: The standard deviation of the states that tuning aims for.
        rate: The learning rate of the tuning.
        epochs: How often the tuning sees each row or step.
        segments: The number of equal parts of a sequence, for each of which `transform` gives every unit's mean state.
        target: Must be "engine". The units have no spikes, so they run in NumPy, and on no simulator or chip.
        random_state: Fixes the weights, and the rows or steps for the tuning.

    Attributes:
        reservoir_: The weights, the gains and the biases, as reservoirpy's `IPReservoir`.

    Example:
        >>> features = EchoStateReservoir(ip=True, neurons=50).fit_transform(rows)
    """

    def __init__(
        self,
        ip: bool = False,
        *,
        neurons: int = 100,
        density: float = 0.3,
        spectral_radius: float = 0.9,
        gain: float = 1.0,
        leak: float = 0.7,
        sigma: float = 0.5,
        rate: float = 1e-3,
        epochs: int = 4,
        segments: int = DEFAULT_SEGMENTS,
        target: str | Backend = "engine",
        random_state: Any = 0,
    ) -> None:
        self.ip = ip
        self.neurons = neurons
        self.density = density
        self.spectral_radius = spectral_radius
        self.gain = gain
        self.leak = leak
        self.sigma = sigma
        self.rate = rate
        self.epochs = epochs
        self.segments = segments
        self.target = target
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Learn the scales of `X`'s columns or channels, draw the weights, and tune them if `ip`. `y` is ignored."""
        self._check_settings()
        samples = self._fit_scaler(X, StandardScaler(), self.neurons)
        rng = np.random.default_rng(seed_of(self.random_state))
        n_columns = self.n_features_in_
        self.reservoir_ = IPReservoir(
            W=self._recurrent_weights(rng),
            Win=rng.normal(0, self.gain / np.sqrt(n_columns), (self.neurons, n_columns)),
            bias=rng.uniform(-1, 1, self.neurons),
            lr=self.leak,
            sigma=self.sigma,
            learning_rate=self.rate,
            epochs=self.epochs if self.ip else 0,
        )
        # With no epochs, fitting only sets each unit's tuned gain to 1 and its tuned bias to 0.
        self.reservoir_.fit(self._tuning_steps(samples, rng))
        return self

    def _tuning_steps(self, samples: Array | Clips, rng: np.random.Generator) -> Array:
        """Return one scaled sequence to tune on: random rows, each held for a while, or random stretches of clips."""
        if not isinstance(samples, Clips):
            rows = self.scale_rows(rng.permutation(samples)[:_MAX_TUNING_ROWS])
            return np.repeat(rows, _TUNING_STEPS_PER_ROW, axis=0)
        places = [
            (sample, start)
            for sample, length in enumerate(samples.lengths)
            for start in range(0, length, _TUNING_STRETCH)
        ]
        stretches = []
        n_steps = 0
        for sample, start in rng.permutation(places):
            stretches.append(samples[sample][start : start + _TUNING_STRETCH])
            n_steps += len(stretches[-1])
            if n_steps >= _TUNING_STEPS:
                break
        return self.scale_rows(np.concatenate(stretches, dtype=np.float64).reshape(n_steps, -1))

    def _run_sequences(self, inputs: Array) -> Array:
        """Take the step of reservoirpy's `IPReservoir` for all sequences together, where it would take them singly."""
        reservoir = self.reservoir_
        drive = inputs @ reservoir.Win.T + reservoir.bias
        states = np.empty_like(drive)
        state = np.zeros_like(drive[:, 0])
        potential = np.zeros_like(state)  # the leaky sum of a unit's inputs
        for step in range(drive.shape[1]):
            potential += self.leak * (state @ reservoir.W.T + drive[:, step] - potential)
            state = np.tanh(reservoir.a * potential + reservoir.b)
            states[:, step] = state
        return np.asarray(states)

    def _values_per_step(self) -> int:
        return int(self.n_features_in_ + 2 * self.neurons)

    def _transform_rows(self, rows: Array) -> Array:
        rows = self.scale_rows(rows)
        batch_size = max(_BATCH_STATES // self.neurons, 1)
        starts = range(0, len(rows), batch_size)
        return np.concatenate([self._settle(rows[start : start + batch_size]) for start in starts])

    def _recurrent_weights(self, rng: np.random.Generator) -> Array:
        weights = mat_gen.normal(self.neurons, self.neurons, connectivity=self.density, sparsity_type="dense", seed=rng)
        radius = np.abs(np.linalg.eigvals(weights)).max()
        scale = self.spectral_radius / radius if radius > _LEAST_RADIUS else 0
        return np.asarray(weights * scale)

    def _settle(self, rows: Array) -> Array:
        """Return each row's settled state. All rows are iterated together, where reservoirpy would take them singly."""
        reservoir = self.reservoir_
        tuned_gains = reservoir.a
        tuned_biases = reservoir.b
        drive = (rows @ reservoir.Win.T + reservoir.bias) * tuned_gains + tuned_biases
        recurrent = reservoir.W.T * tuned_gains

        settled_states = np.empty_like(drive)
        moving_rows = np.arange(len(rows))  # `state` and `drive` keep only these
        state = np.zeros_like(drive)
        for _ in range(_MAX_STEPS // _STEPS_BETWEEN_CHECKS):
            for _ in range(_STEPS_BETWEEN_CHECKS):
                change = np.tanh(state @ recurrent + drive) - state
                state += self.leak * change
            is_settled = np.abs(change).max(axis=1) < _SETTLED_CHANGE
            settled_states[moving_rows[is_settled]] = state[is_settled]
            if is_settled.all():
                return np.asarray(settled_states)
            moving_rows = moving_rows[~is_settled]
            state = state[~is_settled]
            drive = drive[~is_settled]
        raise InputError("The reservoir does not settle, so it has no features: lower its spectral radius or sigma.")

    def _check_settings(self) -> None:
        target = self.target.name if isinstance(self.target, Backend) else self.target
        if target != "engine":
            raise UnsupportedError(f"An echo state network has no spikes, so it cannot run on {target}.")
        as_count(self.neurons, "neurons", 2, MAX_NEURONS)
        as_count(self.epochs, "epochs", 1)
        if not (0 < self.leak <= 1 and 0 < self.density <= 1):
            raise InputError("A reservoir's leak and density must be above 0 and at most 1.")
        if not (self.sigma > 0 and self.spectral_radius >= 0):
            raise InputError("A reservoir's sigma must be positive, and its spectral_radius must not be negative.")
