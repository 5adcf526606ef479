"""Turn a lava-dl `.net` file into an integer network. `docs/lava.md` says how its fields are read.

lava-dl trains a network with its library *SLAYER*, which writes the file, and runs it on Lava with its library *netx*.
The file holds Loihi's own numbers: weights, biases and thresholds count in units of 64, and a decay is the share that
is lost at each step, in units of 1/4096. *CUBA* is its name for a current-based LIF neuron.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spikerig.models.chips import ACTIVATION_UNIT, DECAY_UNIT, STATE_MAX
from spikerig.models.formats.lava_dl_file import Fields, read_contents
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.ir.readout import Readout
from spikerig.models.neurons import LIF, Graded, Input, Integrator, Population
from spikerig.support.arrays import Array, Shape, is_whole, per_neuron
from spikerig.support.errors import InputError, UnsupportedError
from spikerig.support.notices import notify

_PORT = "in"
_EXPONENT = 6  # a weight counts in units of 64
_CUBA_NAMES = ("CUBA", "LOIHI")
_READOUT_THRESHOLD = STATE_MAX // ACTIVATION_UNIT  # from this threshold up, a neuron is not meant to fire
_USUAL_RANGE = (-1.0, 1.0)  # of the pictures in lava-dl's own examples
_MAX_INPUT_SHIFT = 6  # SLAYER's own currents count in 64ths of a weight
_MAX_SHIFTED_INPUT = 127
# Fields of a neuron that netx ignores, with the value at which that is harmless, and what any other value means.
_UNSUPPORTED_FIELDS = {
    "gradedSpike": (0, "graded spikes"),
    "messageBits": (0, "graded spikes"),
    "refDelay": (1, "a refractory period"),
    "wgtExp": (0, "a weight exponent"),
    "weight_exp": (0, "a weight exponent"),
}


def read(path: Path, input_range: tuple[float, float] | None = None) -> Network:
    """Read the network at `path`. `input_range` is the least and the greatest input, if the input is not spikes."""
    contents = read_contents(path)
    chain = _Chain(input_range)
    for number, layer in enumerate(contents.layers):
        try:
            chain.add(f"layer{number}", layer)
        except InputError as error:
            raise type(error)(f"{path}, layer {number}: {error}") from None
    try:
        has_steps = "tSample" in contents.simulation
        return chain.network(contents.simulation.sizes("tSample")[0] if has_steps else None)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None


class _Chain:
    """Builds the network layer by layer. Each layer reads `last`, the population that was added before it."""

    def __init__(self, input_range: tuple[float, float] | None) -> None:
        self.input_range = input_range
        self.populations: dict[str, Population] = {}
        self.projections: list[Projection] = []
        self.last = _PORT
        self.readout: Readout = "sum"

    def add(self, name: str, layer: Fields) -> None:
        """Add one layer of the file, and call its neurons `name`."""
        readers: dict[str, Callable[[str, Fields], None]] = {
            "input": self._add_input,
            "dense": self._add_dense,
            "dense_rec": self._add_dense,
            "conv": self._add_conv,
            "pool": self._add_pool,
            "average": self._add_average,
            "flatten": lambda name, layer: None,  # a dense projection flattens its source in the same order
        }
        if layer.type not in readers:
            raise UnsupportedError(f"It is of the type '{layer.type}', and only {', '.join(readers)} can be read.")
        if "neuron" in layer:
            _check_neurons(layer.group("neuron"))
        if self.last != _PORT and not self.populations[self.last].emits_spikes:
            raise UnsupportedError("It follows a layer that sends no spikes, which can only be the last one.")
        readers[layer.type](name, layer)

    def network(self, steps: int | None) -> Network:
        """Return the network, whose output is the last layer."""
        if self.last == _PORT:
            raise InputError("It has no layer of neurons.")
        net = Network(self.populations, self.projections, self.last, integer=True, steps=steps, readout=self.readout)
        if not net.inputs[_PORT].counts:
            return net
        if not is_whole(np.asarray(self.input_range)):
            return _with_fractional_input(net)
        notify(
            "The network computes in integers, so its input is rounded to whole numbers. "
            "If it was trained on fractions, give a range that ends in one, such as --input-range 0,1.01."
        )
        return net

    def _add_input(self, name: str, layer: Fields) -> None:
        """Without neurons, the layer only states a shape. With them, they receive `weight * x + bias`."""
        if self.populations:
            raise InputError("An input layer must come first.")
        shape = layer.shape()
        if "neuron" not in layer:
            self._source_shape(lambda: shape)
            return
        weight = layer.number("weight", ACTIVATION_UNIT)
        bias = layer.number("bias", 0)
        if weight == 0:
            raise InputError("Its weight is 0, so no input reaches the network.")
        if not self.input_range:
            notify("The file does not state the range of its input, so -1 to 1 is assumed. --input-range changes that.")
        low, high = self.input_range or _USUAL_RANGE
        self.populations[_PORT] = Input(
            shape, kind="values", low=low, high=high, offset=-bias / weight, scale=abs(weight)
        )
        self.projections.append(OneToOne(_PORT, name, np.sign(weight), exponent=_EXPONENT))
        self._add_neurons(name, layer, shape, bias=np.zeros(()))

    def _add_dense(self, name: str, layer: Fields) -> None:
        n_neurons = math.prod(layer.shape())
        weight = _matrix(name, layer, "weight", n_neurons)
        self._source_shape(lambda: (weight.shape[1],))
        bias = _bias(name, layer, (n_neurons,))
        is_recurrent = layer.type == "dense_rec"
        if is_recurrent:
            recurrent = _matrix(name, layer, "weight_rec", n_neurons)
            self.projections.append(Dense(name, name, recurrent, delay=1, exponent=_EXPONENT))

        delays = _delays(layer)
        is_axonal = delays.shape == (n_neurons,) or delays.size == 1
        # With no bias and no feedback, to delay all that a neuron receives is to delay all that it sends.
        needs_axons = is_axonal and (is_recurrent or bias.any())
        if needs_axons or not delays.any():
            self.projections.append(Dense(self.last, name, weight, exponent=_EXPONENT))
        else:
            by_synapse = delays.reshape(-1, 1) if is_axonal else delays
            self.projections.append(Delayed.from_dense(self.last, name, weight, by_synapse, _EXPONENT))
        self._add_neurons(name, layer, (n_neurons,), bias)
        if needs_axons:
            self._add_axons(name, delays)

    def _add_conv(self, name: str, layer: Fields) -> None:
        shape = _image_shape(layer.shape())
        conv = Conv(
            self.last,
            name,
            _kernel(name, layer),
            stride=layer.pair("stride", default=1),
            padding=layer.pair("padding", least=0, default=0),
            dilation=layer.pair("dilation", default=1),
            groups=layer.sizes("groups", default=1)[0],
            exponent=_EXPONENT,
        )
        self._source_shape(lambda: _assumed(_conv_input_shape(conv, shape)))
        self.projections.append(conv)
        self._add_neurons(name, layer, shape, _bias(name, layer, shape))
        self._add_axons(name, _delays(layer))

    def _add_pool(self, name: str, layer: Fields) -> None:
        shape = _image_shape(layer.shape())
        kernel = _kernel(name, layer)[0, 0]
        has_plain_windows = layer.pair("stride") == kernel.shape and layer.pair("dilation", default=1) == (1, 1)
        if not has_plain_windows or layer.pair("padding", least=0, default=0) != (0, 0):
            raise UnsupportedError("Pooling is read only with its kernel's size as stride, and no padding or dilation.")
        n_channels, height, width = shape
        source = self._source_shape(lambda: _assumed((n_channels, height * len(kernel), width * kernel.shape[1])))
        self.projections.append(_pooling(self.last, name, kernel, _image_shape(source), shape))
        self._add_neurons(name, layer, shape, _bias(name, layer, shape))
        self._add_axons(name, _delays(layer))

    def _add_average(self, name: str, layer: Fields) -> None:
        """Each output is the sum over an equal run of neurons. Its `gain` turns that into the mean."""
        n_outputs = math.prod(layer.shape())
        if self.last == _PORT or self.populations[self.last].size % n_outputs:
            raise InputError(f"The layer before it must have a multiple of {n_outputs} neurons.")
        pre = np.arange(self.populations[self.last].size)
        run_length = len(pre) // n_outputs
        self.projections.append(Sparse(self.last, name, np.ones(len(pre)), pre=pre, post=pre // run_length))
        self.populations[name] = Graded((n_outputs,), gain=run_length)
        self.last = name

    def _source_shape(self, port_shape: Callable[[], Shape]) -> Shape:
        """Return the shape of `last`. If there is no layer yet, first add a port of the shape that is given."""
        if not self.populations and self.input_range:
            low, high = self.input_range
            self.populations[_PORT] = Input(port_shape(), kind="values", low=low, high=high, counts=True)
        elif not self.populations:
            self.populations[_PORT] = Input(port_shape())
        return self.populations[self.last].shape

    def _add_neurons(self, name: str, layer: Fields, shape: Shape, bias: Array) -> None:
        self.last = name
        fields: dict[str, Any] = {"voltage_bias": bias * ACTIVATION_UNIT}
        threshold = np.asarray(_READOUT_THRESHOLD)
        if "neuron" in layer:  # for a layer with none, netx keeps a running sum, as an Integrator does by default
            neuron = layer.group("neuron")
            threshold = _by_channel(neuron.numbers("vThMant"), "vThMant", shape)
            fields["current_decay"] = _kept(neuron, "iDecay", shape)
            fields["voltage_decay"] = _kept(neuron, "vDecay", shape)
        if (threshold < _READOUT_THRESHOLD).any():
            self.populations[name] = LIF(shape, threshold=threshold * ACTIVATION_UNIT, **fields)
            return
        self.populations[name] = integrator = Integrator(shape, **fields)
        if (integrator.voltage_decay == 1).all():  # its voltage is the sum over the steps already
            self.readout = "last"

    def _add_axons(self, name: str, delays: Array) -> None:
        """Delay the spikes of each channel of the layer `name`, through neurons that only pass them on."""
        if not delays.any():
            return
        neurons = self.populations[name]
        if not neurons.emits_spikes:
            raise UnsupportedError("It has delays, but sends no spikes to delay.")
        self.last = f"{name}.delayed"
        self.populations[self.last] = LIF(neurons.shape, threshold=0, voltage_decay=0)
        each = np.arange(neurons.size)
        delays = per_neuron(_by_channel(delays, "delay", neurons.shape), neurons.shape)
        axons = Delayed(name, self.last, np.ones(len(each)), pre=each, post=each, delays=delays, exponent=_EXPONENT)
        self.projections.append(axons)


def _with_fractional_input(net: Network) -> Network:
    """Keep some fractions of the input, which SLAYER takes in training and Loihi's synapses do not.

    The input and the first layer are multiplied by the greatest power of two for which the chip has room.
    """
    for shift in range(_MAX_INPUT_SHIFT, 0, -1):
        if net.ranges[_PORT].magnitude * 2**shift <= _MAX_SHIFTED_INPUT:
            with suppress(InputError):  # the threshold or the current does not fit
                net = _with_first_layer_shifted(net, shift)
                break
    step = 1 / net.inputs[_PORT].scale.item()
    notify(
        f"The network computes in integers, so its input is rounded to multiples of {step:g}, "
        "and some spikes may differ from those in training."
    )
    return net


def _with_first_layer_shifted(net: Network, shift: int) -> Network:
    factor = 2**shift
    name = next(projection.target for projection in net.projections if projection.source == _PORT)
    neurons = net.neurons[name]
    voltages: dict[str, Any] = {
        field: values * factor for field, values in neurons.parameters.items() if field in ("threshold", "voltage_bias")
    }
    changed = {
        _PORT: replace(net.inputs[_PORT], scale=factor, counts=False),
        name: replace(neurons, gain=factor, **voltages),
    }
    projections = [
        replace(each, exponent=each.exponent + shift) if each.source == each.target == name else each
        for each in net.projections
    ]
    return replace(net, populations={**net.populations, **changed}, projections=projections)


def _check_neurons(neuron: Fields) -> None:
    if neuron.type not in _CUBA_NAMES:
        raise UnsupportedError(f"Its neurons are of the type '{neuron.type}', and only CUBA neurons can be read.")
    for key, (harmless, meaning) in _UNSUPPORTED_FIELDS.items():
        if (neuron.numbers(key, harmless) != harmless).any():
            raise UnsupportedError(f"Its neurons have {meaning} ('{key}'), which netx does not run as it was trained.")


def _kept(neuron: Fields, key: str, shape: Shape) -> Array:
    """Return the share that the decay `key` keeps at each step."""
    lost = neuron.numbers(key)
    if not is_whole(lost) or lost.min() < 0 or lost.max() > DECAY_UNIT:
        raise InputError(f"Its '{key}' must be a whole number from 0 to {DECAY_UNIT}.")
    return 1 - _by_channel(lost, key, shape) / DECAY_UNIT


def _by_channel(values: Array, key: str, shape: Shape) -> Array:
    """Shape a field with one value, or one for each channel, so that it broadcasts to the layer's `shape`."""
    if values.size not in (1, shape[0]):
        raise InputError(f"Its '{key}' has {values.size:,} values, and needs 1 or {shape[0]:,}.")
    return values.reshape(-1, *[1] * (len(shape) - 1))


def _truncated(name: str, layer: Fields, key: str, default: float | None = None) -> Array:
    """Return weights or biases as whole numbers. SLAYER writes fractions if it trained without quantising."""
    values = layer.numbers(key, default)
    if not is_whole(values):
        notify(f"The '{key}' of {name} has fractions. They are cut off, as netx does, which may cost accuracy.")
    return np.asarray(np.trunc(values))


def _bias(name: str, layer: Fields, shape: Shape) -> Array:
    return _by_channel(_truncated(name, layer, "bias", default=0), "bias", shape)


def _delays(layer: Fields) -> Array:
    return np.asarray(np.floor(layer.numbers("delay", default=0)))


def _matrix(name: str, layer: Fields, key: str, n_neurons: int) -> Array:
    weight = _truncated(name, layer, key)
    if weight.size % n_neurons or (weight.ndim > 1 and len(weight) != n_neurons):
        raise InputError(f"Its '{key}' has the shape {weight.shape}, which does not fit {n_neurons:,} neurons.")
    return weight.reshape(n_neurons, -1)


def _kernel(name: str, layer: Fields) -> Array:
    """Return the weights as (out, in, height, width). Older files have a last axis of length 1, for time."""
    weight = _truncated(name, layer, "weight")
    if weight.ndim < 4 or weight.shape[4:] not in ((), (1,)):
        raise InputError(f"Its 'weight' must be (out, in, height, width), not {weight.shape}.")
    return weight.reshape(weight.shape[:4])


def _image_shape(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise InputError(f"It needs images of (channels, height, width), not the shape {shape}.")
    return shape


def _assumed(shape: Shape) -> Shape:
    notify(f"The file has no input layer, so its input is taken to have the shape {shape}.")
    return shape


def _conv_input_shape(conv: Conv, output: Shape) -> Shape:
    """Return an input shape from which `conv` makes `output`. If a stride allows several, prefer a multiple of it."""
    sides = []
    for axis, length in enumerate(output[1:]):
        stride = conv.stride[axis]
        span = conv.dilation[axis] * (conv.weight.shape[2 + axis] - 1) + 1
        shortest = (length - 1) * stride + span - 2 * conv.padding[axis]
        sides.append(math.ceil(shortest / stride) * stride)
    return (conv.weight.shape[1] * conv.groups, *sides)


def _pooling(source_name: str, name: str, kernel: Array, source: Shape, target: Shape) -> Sparse:
    """Return the synapses that sum each window. SLAYER lengthens a side by its remainder, with zeros at the far end."""
    n_channels, *sides = source
    padded = [side + side % window for side, window in zip(sides, kernel.shape, strict=True)]
    window_height, window_width = kernel.shape
    if padded[0] % window_height:
        raise UnsupportedError(f"SLAYER mixes the channels when it pools {sides[0]} rows by {window_height}.")
    if target != (n_channels, padded[0] // window_height, padded[1] // window_width):
        raise InputError(f"Pooling {source} by {kernel.shape} does not give its shape {target}.")
    channel, row, column = np.indices(source).reshape(3, -1)
    pre = np.flatnonzero(column // window_width < target[2])
    post = np.ravel_multi_index((channel[pre], row[pre] // window_height, column[pre] // window_width), target)
    weight = kernel[row[pre] % window_height, column[pre] % window_width]
    return Sparse(source_name, name, weight, pre=pre, post=post, exponent=_EXPONENT)
