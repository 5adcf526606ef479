"""Random networks from the whole IR, on every backend. `make fuzz` runs many more."""

import os
from collections import Counter

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st
from networks import random_network

import spikerig
from spikerig.sim.backend import find_backend
from spikerig.sim.signals import random_inputs

N_NETWORKS = int(os.environ.get("SPIKERIG_FUZZ", "30"))


@pytest.mark.parametrize("name", ["brian2", "nest", "onnx", "lava"])
def test_every_backend_agrees_with_the_engine(name, needs):
    backend, n_networks = (
        find_backend(needs(name)),
        max(N_NETWORKS // 10, 6) if name == "lava" else N_NETWORKS,
    )

    verdicts = {}

    @seed(2024)
    @settings(max_examples=n_networks, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 2**32))
    def check(draw):
        rng = np.random.default_rng([draw, 1])
        net = random_network(draw, stock_lava=name == "lava")
        if name == "onnx" or rng.random() < 0.5:
            try:
                net = spikerig.quantize(net, bits=rng.integers(4, 9))
            except spikerig.UnsupportedError:
                assume(False)
        inputs = random_inputs(net, rng.integers(1, 4), draw)["in"][:, : rng.integers(1, 30)]
        (result,) = spikerig.conform(net, inputs, backend, voltages=True).results
        assume(result.verdict not in ("silent", "skipped"))  # neither counts as one of the networks
        assert result.passed, result
        verdicts[net.digest] = f"{'integer' if net.integer else 'float'} {result.verdict}"

    check()
    assert len(verdicts) >= n_networks
    print(f"\n{name}: {dict(Counter(verdicts.values()))}")
