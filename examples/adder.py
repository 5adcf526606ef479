"""An 8-bit ripple-carry adder in spiking gates, which takes a new sum at every step."""

import sys

import numpy as np

import spikerig
from spikerig.logic import Circuit

BITS = 8

circuit = Circuit()
first, second = circuit.inputs(BITS), circuit.inputs(BITS)
total, carry = [first[0] ^ second[0]], first[0] & second[0]
for a, b in zip(first[1:], second[1:], strict=True):
    total.append(a ^ b ^ carry)
    carry = (a & b) | (carry & (a ^ b))
net = circuit.compile([*total, carry])

target = sys.argv[1] if sys.argv[1:] else "engine"
terms = np.random.default_rng(0).integers(0, 2**BITS, (1000, 2))
spikes = (terms[..., None] >> np.arange(BITS) & 1).reshape(1, 1000, 2 * BITS)  # the lowest bit first
sums = spikerig.run(net, spikes, target).output[0] @ 2 ** np.arange(BITS + 1)
print(f"{(sums == terms.sum(axis=1)).sum()} of 1000 sums are right on {target}, with {net!r}")
