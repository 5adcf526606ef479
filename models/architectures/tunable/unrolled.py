"""Run any static network through time in torch, so that gradients reach its weights and biases.

Activity is (batch, steps, neurons), with the neurons flat. A still input has one step, which stands for all of them.
A neuron's *drive* is the weighted sum of its inputs, and a *component* is a cycle, or a population that is in none.

Each component runs through all the steps before the next one starts. LIF neurons run as one layer of `passes.fire`,
which is compiled, wherever they fit it. Any other cycle runs step by step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.models.architectures.tunable import kinds, synapses
from spikerig.models.architectures.tunable.kinds import SpikingLayer, TorchNeurons, with_gradient_factor
from spikerig.models.architectures.tunable.synapses import Path, Synapses
from spikerig.models.ir.network import Network
from spikerig.models.kernels.sequences import passes
from spikerig.models.kernels.sequences.dynamics import Dynamics, Recurrence
from spikerig.support.errors import UnsupportedError

_MOST_NEURONS_IN_MATRIX = 2048  # of a cycle whose weights are laid out as one matrix
_RECURRENT_GRADIENT_SHARE = 0.5  # that passes back along a delayed spike in a cycle, so that it does not explode


def check_trainable(net: Network) -> None:
    """Refuse a network with a part that has no gradient, and name that part."""
    for name in net.plastic:
        raise UnsupportedError(
            f"'{name}' learns by STDP, which gradients cannot train: freeze it with its method static(weights)."
        )
    for projection in net.projections:
        if type(projection) not in synapses.KINDS:
            raise UnsupportedError(f"{projection} is of the kind {type(projection).__name__}, which cannot be trained.")
    for name, neurons in net.neurons.items():
        if type(neurons) not in kinds.KINDS:
            raise UnsupportedError(f"'{name}' is of the kind {type(neurons).__name__}, which cannot be trained.")


def run_unrolled(
    net: Network,
    signals: Mapping[str, Tensor],
    n_steps: int,
    weights: Mapping[int, Tensor] | None = None,
    biases: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Return what every population emits. In float64, an integer network's result is exactly the chip's.

    Args:
        net: The network.
        signals: What each of its inputs emits. Their type and device are those of the whole pass.
        n_steps: The length of a sample.
        weights: Tensors to use in place of some projections' weights, by their positions in `net.projections`.
        biases: Tensors to use in place of some populations' biases, by name.
    """
    like = next(iter(signals.values()))
    incoming: dict[str, list[Synapses]] = {name: [] for name in net.neurons}
    for position, projection in enumerate(net.projections):
        weight = (weights or {}).get(position)
        if weight is None:
            weight = like.new_tensor(projection.weight * 2.0**projection.exponent)
        incoming[projection.target].append(Synapses(projection, net[projection.source], net[projection.target], weight))

    activity = dict(signals)
    for component in net.components:
        if component[0] in net.inputs:
            continue
        members = {}
        drives = {}
        inner: list[Synapses] = []
        for name in component:
            members[name] = _in_torch(net, name, (biases or {}).get(name), like)
            inner += [each for each in incoming[name] if each.projection.source in component]
            outer = [each for each in incoming[name] if each.projection.source not in component]
            silence = like.new_zeros(()).expand(len(like), n_steps, net[name].size)
            drives[name] = _drive(outer, activity, silence)
        activity |= _run_as_layer(members, drives, inner) or _run_by_steps(members, drives, inner)
    return activity


def _in_torch(net: Network, name: str, bias: Tensor | None, like: Tensor) -> TorchNeurons[Any]:
    neurons = net.neurons[name]
    kind = kinds.KINDS[type(neurons)]
    if bias is None:
        bias = like.new_tensor(neurons.parameters[kind.bias_field])
    return kind(neurons, bias, net.integer)


def _drive(incoming: Sequence[Synapses], activity: Mapping[str, Tensor], silence: Tensor) -> Tensor:
    """Add up what `incoming` synapses deliver at every step. `silence` is zeros in the shape of the result."""
    n_steps = silence.shape[1]
    parts = []
    for path in chain.from_iterable(each.paths() for each in incoming):
        part = path.apply(activity[path.source]).expand_as(silence)
        if path.delay:
            n_empty = min(path.delay, n_steps)
            part = nn.functional.pad(part[:, : n_steps - n_empty], (0, 0, n_empty, 0))
        parts.append(part)
    return sum(parts[1:], start=parts[0]) if parts else silence


def _run_by_steps(
    members: Mapping[str, TorchNeurons[Any]], drives: Mapping[str, Tensor], inner: Sequence[Synapses]
) -> dict[str, Tensor]:
    """Run a component one step after another. `drives` come from outside it, and `inner` synapses lie within."""
    if not inner:
        return {name: neurons.run(drives[name]) for name, neurons in members.items()}
    inner_paths: dict[str, list[Path]] = {name: [] for name in members}
    for each in inner:
        inner_paths[each.projection.target] += each.paths()
    emitted: dict[str, list[Tensor]] = {name: [] for name in members}
    step_drives = zip(*(drives[name].unbind(1) for name in members), strict=True)
    for t, outer_drives in enumerate(step_drives):
        for (name, neurons), drive in zip(members.items(), outer_drives, strict=True):
            for path in inner_paths[name]:
                if path.delay > t:
                    continue
                sent = emitted[path.source][t - path.delay]
                if path.delay and members[path.source].neurons.emits_spikes:
                    sent = with_gradient_factor(sent, _RECURRENT_GRADIENT_SHARE)
                drive = drive + path.apply(sent)
            emitted[name].append(neurons.step(drive))
    return {name: torch.stack(steps, dim=1) for name, steps in emitted.items()}


def _run_as_layer(
    members: Mapping[str, TorchNeurons[Any]], drives: Mapping[str, Tensor], inner: Sequence[Synapses]
) -> dict[str, Tensor] | None:
    """Run a component as one layer of LIF neurons, or return None if it is not one."""
    layers = [layer for neurons in members.values() if (layer := neurons.layer())]
    if len(layers) < len(members) or len({layer.dynamics.reset for layer in layers}) > 1:
        return None
    layer = _joined(layers)
    sizes = {name: neurons.neurons.size for name, neurons in members.items()}
    recurrence = None
    if inner:
        recurrence = _recurrence(sizes, inner, layer.slope)
        if recurrence is None:
            return None

    drive = torch.cat(list(drives.values()), dim=-1) if len(drives) > 1 else next(iter(drives.values()))
    if layer.current_bias.any():
        drive = drive + layer.current_bias
    spikes = passes.fire(drive, layer.dynamics, recurrence)
    if (layer.slope != 1).any():
        spikes = with_gradient_factor(spikes, layer.slope)
    parts = spikes.split(list(sizes.values()), dim=-1) if len(sizes) > 1 else [spikes]
    return dict(zip(members, parts, strict=True))


def _joined(layers: Sequence[SpikingLayer]) -> SpikingLayer:
    """Put the neurons of layers with the same kind of reset side by side."""
    fields: dict[str, Any] = {}
    for name in Dynamics._fields:
        values = [getattr(layer.dynamics, name) for layer in layers]
        fields[name] = values[0] if name == "reset" else torch.cat(values)
    current_bias = torch.cat([layer.current_bias for layer in layers])
    return SpikingLayer(Dynamics(**fields), current_bias, torch.cat([layer.slope for layer in layers]))


def _recurrence(sizes: Mapping[str, int], inner: Sequence[Synapses], slope: Tensor) -> Recurrence | None:
    """Lay a cycle's weights out as one matrix. Return None unless each neuron sends with one delay, of at least 1."""
    n_neurons = sum(sizes.values())
    if n_neurons > _MOST_NEURONS_IN_MATRIX:
        return None
    ends = np.cumsum(list(sizes.values())).tolist()
    places = {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}
    weight = slope.new_zeros(n_neurons, n_neurons)
    delays = np.zeros(n_neurons, np.int64)  # 0 until a synapse from the neuron is found
    for each in inner:
        sources = places[each.projection.source]
        senders, own_delays = each.senders()
        known = delays[sources][senders]
        delays[sources][senders] = own_delays
        is_one_delay = ((known == 0) | (known == own_delays)).all() and (delays[sources][senders] == own_delays).all()
        matrix = each.matrix() if is_one_delay and own_delays.all() else None
        if matrix is None:
            return None
        weight[places[each.projection.target], sources] += matrix
    for_each_neuron = torch.tensor(np.maximum(delays, 1), device=slope.device)
    return Recurrence(weight, for_each_neuron, gradient_share=_RECURRENT_GRADIENT_SHARE * slope)
