"""Turn a float network into an integer one for a chip.

`quantizer.py` applies `rewrites.py`, and hands each layer (a population with its incoming projections) to
`remedies.py`. That module rounds the layer with `fitted_rounding.py` and estimates the error with `rounding_error.py`.
While the error is large, it rewrites the layer with `outliers.py` and tries again.

With samples, `calibration.py` also rounds each layer with `measured_rounding.py`, and measures the errors. Its entry is
`spikerig.quantize`, in `sim/calibration/`, since it needs a simulator.

What differs between kinds of neuron is in each kind's `IntegerForm`, in `models/neurons/`.
"""

from spikerig.models.quantization.quantizer import check_chip, quantize, quantize_uniformly

__all__ = ["check_chip", "quantize", "quantize_uniformly"]
