"""The arithmetic that the simulators and the models share, written for speed.

- `lif_compiled` and `lif_torch` hold the LIF neuron's step, for Numba and for torch.
- `fused_neuron` trains spiking neurons on a CPU, `triton_neuron` on a GPU, and `portable_neuron` on any device.
- `winograd` convolves on a CPU with fewer multiplications than torch.
"""
