"""Spiking pools and echo state networks as scikit-learn estimators. See `docs/features.md`."""

from spikerig.host.features.pool import SpikingPool
from spikerig.host.features.readouts import EchoStateClassifier, EchoStateRegressor
from spikerig.host.features.reservoir import EchoStateReservoir

__all__ = ["EchoStateClassifier", "EchoStateRegressor", "EchoStateReservoir", "SpikingPool"]
