"""One step of a closed loop's input: checked and encoded, in a few microseconds.

`signals.encode` is made for batches, and takes several times as long as a step of 1,000 neurons. Here, a few quick
tests accept input that is plainly valid. All other input goes to `signals.encode`, which alone refuses values.
"""

from __future__ import annotations

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.sim import signals
from spikerig.sim.signals import Inputs, Signals
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

_BYTE_TYPES = "?bB"  # NumPy's codes for bool, int8 and uint8


class StepEncoder:
    """Checks and encodes single steps of input for `net`."""

    def __init__(self, net: Network) -> None:
        self._net = net
        self._ports = net.inputs
        self._dtypes = {name: signals.signal_dtype(net, name) for name in self._ports}
        self._only_port = next(iter(self._ports)) if len(self._ports) == 1 else None

    def encode(self, x: Inputs) -> Signals:
        """Return what the ports emit for one step of input, as new arrays of one sample and one step."""
        if self._only_port and type(x) is np.ndarray:
            arrays = {self._only_port: x}
        else:
            arrays = signals.by_port(self._net, x)

        steps = {}
        for name, array in arrays.items():
            shape = self._ports[name].shape
            if array.shape != shape:
                raise InputError(f"One step of '{name}' has shape {shape}, not {array.shape}.")
            steps[name] = array[None, None]

        encoded = {}
        for name, step in steps.items():
            signal = self._encode_if_plainly_valid(name, step)
            if signal is None:
                return signals.encode(self._net, steps)
            encoded[name] = signal
        return encoded

    def _encode_if_plainly_valid(self, name: str, step: Array) -> Array | None:
        port = self._ports[name]
        if step.dtype.char in _BYTE_TYPES and port.emits_spikes:  # the usual case, which needs no arithmetic
            other_values = step.tobytes().translate(None, delete=b"\0\1")
            return None if other_values else step.astype(np.uint8, order="C")

        kind = step.dtype.kind
        if kind not in "biuf":
            return None
        # On a small array, these take a fifth of the time of `min` and `max`. They too give NaN if there is one.
        low = step.item(step.argmin())
        high = step.item(step.argmax())
        if not port.low <= low <= high <= port.high:
            return None

        if port.emits_spikes:
            spikes = step.astype(np.uint8, order="C")
            has_fractions = kind == "f" and np.count_nonzero(spikes != step)
            return None if has_fractions else spikes
        if kind == "f" and signals.is_dark_step(port, high):
            return None
        return port.encode(step, self._net.integer).astype(self._dtypes[name], order="C")
