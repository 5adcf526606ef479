"""What a conformance report must say before it can be filed: what was checked, when, and with which software."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from spikerig.models.ir.network import LayerSize, Network
from spikerig.sim.backend import Backend
from spikerig.support.errors import TargetError
from spikerig.support.versions import UNKNOWN, describe_packages


@dataclass(frozen=True)
class Subject:
    """The network and the input of a check.

    Attributes:
        network_hash: The network's `digest`. It is None if the network has a part that no file can hold.
        input_hash: The SHA-256 of the encoded input, as a recording stores it.
        bits: The network's `weight_bits`, which is None for a float network.
        layers: Its populations, in the order in which a step updates them.
    """

    network_hash: str | None
    input_hash: str
    bits: int | None
    layers: Sequence[LayerSize]

    @classmethod
    def of(cls, net: Network, input_hash: str) -> Subject:
        """Describe a check of `net`."""
        return cls(hash_if_storable(net), input_hash, net.weight_bits, net.layer_sizes)


def hash_if_storable(net: Network) -> str | None:
    """Return the hash of `net`, or None if a user's own kind of neuron has a field that cannot be serialised."""
    try:
        return net.digest
    except TypeError:
        return None


def now() -> str:
    """Return the date and the time in UTC, in the form of ISO 8601."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def version_of(backend: Backend) -> str:
    """Ask a `backend` for its version. If it has been lost since the comparison, that result must still be reported."""
    try:
        return backend.describe_version()
    except TargetError:
        return UNKNOWN


def engine_version() -> dict[str, str]:
    """Return the entry for the engine in `Report.versions`."""
    return {"engine": describe_packages("spikerig", "numba", "numpy")}
