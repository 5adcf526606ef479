"""`spikerig.from_torch`: import a torch model, and check the network against it.

The check compares every neuron module's output, and the model's own, with the network's. Neurons that stay silent
prove nothing, so if the example leaves a population without a spike, it is driven harder.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from spikerig.models.ir.network import Network
from spikerig.sim.backend import run
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError
from spikerig.support.notices import notify

if TYPE_CHECKING:
    from torch import nn

    from spikerig.models.importers.torch_reader import Lowered, Observation

# How closely an imported network's values must match the module's. Both compute in float64.
_RELATIVE_TOLERANCE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-9


def from_torch(
    module: nn.Module,
    example: Any,
    steps: int | None = None,
    *,
    input_range: tuple[float, float] | None = None,
    mean: ArrayLike = 0,
    std: ArrayLike = 1,
    classes: Sequence[str] = (),
    output: int | str | None = None,
) -> Network:
    """Import an snnTorch, Norse, Sinabs or SpikingJelly model as a float network, and check every spike against it.

    The network's output is the module's at each step. If the module returns a tuple, that is its first item.

    Args:
        module: The model, which is left as it is.
        example: A batch: images (samples, C, H, W) or vectors (samples, F), or sequences with steps on axis 1.
            Samples come first even if the model takes steps first.
        steps: The number of steps for which each image or vector is shown, unless the model loops over them itself.
        input_range: The least and the greatest value of any later input. By default it leaves room around the example.
        mean: The module is fed `(example - mean) / std`, and the network's input port computes the same.
        std: Like `mean`, it is one number, or one for each channel.
        classes: The names of the outputs.
        output: The index or the key of the output in the tuple or the dict that the module returns, if not the first.

    Example:
        >>> net = spikerig.from_torch(model, images[:8], steps=4)
    """
    from spikerig.models.importers.attempts import lower
    from spikerig.models.importers.example import port_for, readings_of

    make_port = partial(port_for, input_range=input_range, mean=mean, std=std)
    readings = readings_of(example, steps)
    lowered = lower(module, readings, make_port, output)
    net = replace(lowered.network, classes=classes)
    silent = _check(net, lowered.example.values, lowered.observation, "the example")
    for values in _later_pieces(readings[0].values, len(lowered.example.values)):
        silent &= _check(net, values, lowered.observe(values), "a later part of the example")
    if silent or lowered.escapes:
        values = _strong_input(lowered)
        silent &= _check(net, values, lowered.observe(values), "random input")
    if silent:
        values = lowered.example.values
        excited = lowered.excite(net, silent)
        silent &= _check(excited, values, lowered.observe(values), "the example with a constant added")

    if silent:
        notify(
            f"{_listed(silent)} fired neither on the example nor on stronger input, so the import of those "
            "neurons is not checked. Give an example that makes them fire, and see that the weights are loaded."
        )
    if lowered.escapes:
        notify(
            f"{_listed(lowered.escapes)} took values out of torch, as `item` and `numpy` do. "
            "The network assumes that they are only logged, which held on the example and on random input."
        )
    for notice in lowered.notices:
        notify(notice)
    return net


def _later_pieces(values: Array, size: int) -> list[Array]:
    """Cut all but the first `size` samples into pieces of that size. The last may overlap the one before it."""
    starts = [min(start, len(values) - size) for start in range(size, len(values), size)]
    return [values[start : start + size] for start in starts]


def _listed(names: Any) -> str:
    return ", ".join(f"'{name}'" for name in sorted(names))


def _strong_input(lowered: Lowered) -> Array:
    """Return a random batch of the example's shape, whose values are at the ends of the port's range."""
    (port,) = lowered.network.inputs.values()
    return np.random.default_rng(0).choice([port.low, port.high], lowered.example.values.shape).astype(float)


def _check(net: Network, values: Array, observed: Observation, input_name: str) -> set[str]:
    """Refuse `net` unless it does on `values` what the module did. Return the populations that did not fire."""
    names = [name for name in net.neurons if name in observed.activity]
    recording = run(net, values, "reference", record=names)
    for name in names:
        expected = observed.activity[name]
        differences = np.argwhere(~_is_close(recording[name].reshape(expected.shape), expected))
        if len(differences):
            sample, step, neuron = min(differences.tolist(), key=lambda place: place[1])
            raise UnsupportedError(
                f"'{name}' cannot be lowered exactly: on {input_name}, its neuron {neuron} first differs from "
                f"the module's in sample {sample}, step {step}. Is its behaviour changed by a patch, "
                "or is a tensor changed in place while another view of it is in use?"
            )

    output = recording.output.reshape(*recording.output.shape[:2], -1)
    if observed.output.ndim < output.ndim:
        output = {"sum": output.mean(axis=1), "max": output.max(axis=1), "last": output[:, -1]}[net.readout]
    if not _is_close(output, observed.output).all():
        raise UnsupportedError(
            f"'{net.output}' cannot be lowered exactly: the module's output differs on {input_name}."
        )
    return {name for name in names if name in net.spiking and not observed.activity[name].any()}


def _is_close(ours: Array, theirs: Array) -> Array:
    if theirs.dtype == bool:
        return np.asarray(ours == theirs)
    return np.isclose(ours, theirs, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)
