"""Differentiable passes through time, for training networks on sequences of (batch, steps, channels).

- `passes` is what a model calls: `project`, `fire` and `leaky_sum`. It chooses between the next two.
- `plain` has them in plain torch, for any device and precision. It is the one to read first.
- `compiled` has them for float32 on a CPU, where their cost follows the spikes. Its loops are in `loops`, and are
  written with the vectors of `blocks`.
- `dynamics` holds the neurons' parameters, which both forms take.
"""
