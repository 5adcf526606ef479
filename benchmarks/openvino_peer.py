"""An integer SEW ResNet as an OpenVINO model with 8-bit convolutions. It gives exactly the engine's output.

Spikes and their sums are unsigned bytes, and weights are signed bytes. The stem, the neurons and the head compute in
float32, which holds their 24-bit numbers exactly. As on the engine, the stem convolves a still image only once.

Install OpenVINO with `pip install --no-deps openvino`, which leaves its telemetry out.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from spikerig import LIF, Conv, Dense, Network

IMAGES_PER_REQUEST = (1, 2, 4, 8)


class Settings(NamedTuple):
    """One way to run a batch.

    Attributes:
        hint: OpenVINO's performance hint. With "THROUGHPUT", it runs several requests side by side.
        images_per_request: The batch is cut into requests of this size.
        joins_steps: Whether one convolution takes all steps as a batch. Otherwise each step has its own.
    """

    hint: str
    images_per_request: int
    joins_steps: bool


def all_settings(n_images: int) -> Iterator[Settings]:
    """List the settings that are worth trying for a batch."""
    for joins_steps in (False, True):
        yield Settings("LATENCY", n_images, joins_steps)
    for size, joins_steps in itertools.product(IMAGES_PER_REQUEST, (False, True)):
        if size < n_images and n_images % size == 0:
            yield Settings("THROUGHPUT", size, joins_steps)


class OpenVino:
    """A compiled network of IF neurons and ADD joins. Calling it on images returns (images, steps, classes)."""

    def __init__(self, net: Network, settings: Settings) -> None:
        self.settings = settings
        model = _Builder(net, settings).model
        # By default, a CPU that has bf16 would round the float32 parts to that.
        options = {"PERFORMANCE_HINT": settings.hint, "INFERENCE_PRECISION_HINT": "f32"}
        self.compiled = ov.Core().compile_model(model, "CPU", options)
        self._request = self.compiled.create_infer_request()
        self._queue = ov.AsyncInferQueue(self.compiled)
        self._queue.set_callback(_keep_output)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if self.settings.hint == "LATENCY":
            return self._request.infer(images, share_inputs=True, share_outputs=True)[0]
        outputs = []
        for part in np.split(images, len(images) // self.settings.images_per_request):
            outputs.append([])
            self._queue.start_async(part, outputs[-1], share_inputs=True)
        self._queue.wait_all()
        return np.concatenate([output for (output,) in outputs])


def _keep_output(request: ov.InferRequest, kept: list[np.ndarray]) -> None:
    kept.append(request.get_output_tensor().data.copy())


def _floats(values: np.ndarray | float) -> ov.Node:
    return ops.constant(np.asarray(values, np.float32))


def _as_bytes(activity: ov.Node) -> ov.Node:
    """Mark whole numbers from 0 to 255 as bytes, so that OpenVINO convolves them in 8 bits. It changes no value."""
    return ops.fake_quantize(activity, _floats(0), _floats(255), _floats(0), _floats(255), levels=256)


class _Builder:
    """Unrolls a network in time. A population's activity is a list, with a node for each step."""

    def __init__(self, net: Network, settings: Settings) -> None:
        self.net = net
        self.joins_steps = settings.joins_steps
        ((port_name, port),) = net.inputs.items()
        images = ops.parameter([settings.images_per_request, *port.shape], np.uint8)
        shifted = ops.subtract(ops.convert(images, np.float32), _floats(port.offset))
        encoded = ops.round(ops.multiply(shifted, _floats(port.scale)), "half_to_even")
        self.activity = {port_name: [encoded]}
        for name in net.neurons:
            self.activity[name] = self._population(name)
        steps = [ops.unsqueeze(step, 1) for step in self._apart(self.activity[net.output])]
        self.model = ov.Model(ops.concat(steps, axis=1), [images])

    def _population(self, name: str) -> list[ov.Node]:
        neurons = self.net[name]
        first, *others = self.net.incoming[name]
        source = self.activity[first.source]
        if first.source in self.net.inputs:
            weights = _floats(first.weight * 2.0**first.exponent)
            return self._fire(neurons, [self._charge(neurons, first, source[0], weights)] * self.net.steps)
        if isinstance(neurons, LIF):
            whole = ops.convert(ops.constant(first.weight.astype(np.int8)), np.float32)
            weights = ops.multiply(whole, _floats(np.full((len(first.weight), 1, 1, 1), 2.0**first.exponent)))
            return self._fire(neurons, self._apart([self._charge(neurons, first, x, weights) for x in source]))
        if isinstance(first, Conv):  # the pool
            return [ops.reduce_sum(x, [2, 3]) for x in source]
        if isinstance(first, Dense):
            weights = _floats(first.weight.T * 2.0**first.exponent)
            return [ops.add(ops.matmul(x, weights, False, False), _floats(neurons.bias)) for x in source]
        (second,) = others
        return [_as_bytes(ops.add(a, b)) for a, b in zip(source, self.activity[second.source], strict=True)]

    def _charge(self, neurons: LIF, conv: Conv, x: ov.Node, weights: ov.Node) -> ov.Node:
        """Return what a step adds to the voltages."""
        drive = ops.convolution(x, weights, conv.stride, conv.padding, conv.padding, conv.dilation)
        return ops.add(drive, _floats(neurons.voltage_bias[None]))

    def _fire(self, neurons: LIF, charges: list[ov.Node]) -> list[ov.Node]:
        spikes = []
        kept = None
        for charge in charges:
            voltage = charge if kept is None else ops.add(kept, charge)
            fires = ops.greater(voltage, _floats(neurons.threshold[None]))
            kept = ops.select(fires, _floats(0), voltage)
            spikes.append(_as_bytes(ops.convert(fires, np.float32)))
        return [ops.concat(spikes, axis=0)] if self.joins_steps else spikes

    def _apart(self, nodes: list[ov.Node]) -> list[ov.Node]:
        """Return a node for each step, even if the steps are joined in one."""
        return ops.split(nodes[0], 0, self.net.steps).outputs() if self.joins_steps else nodes
