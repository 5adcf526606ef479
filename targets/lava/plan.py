"""Lower a network to a plan: a list of stock Lava processes and the wires between them, as pure data."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from spikerig.models import chips
from spikerig.models.arrays import Array, Shape
from spikerig.models.errors import UnsupportedError
from spikerig.models.network import Network
from spikerig.models.passes import Timing, retime
from spikerig.models.plasticity import STDP, Step
from spikerig.models.populations import LIF, Graded, emits_spikes
from spikerig.models.projections import Conv, Dense, Projection, Sparse
from spikerig.models.ranges import DECAY_UNIT, drive_bounds, state_range

VERSION = 1
_SMALL_MATRIX = 4096  # up to this many entries, Lava's Dense is faster than its Sparse
_MAX_LEARNING = 2**22
_SHIFT = chips.WEIGHT_EXPONENT - 1  # of a LIF's synaptic sum


@dataclass
class Plan:
    """What `worker/circuit/network.py` builds. With a `period`, samples of that many steps stream back to back."""

    integer: bool
    period: int | None
    on_chip: bool = False
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    processes: list[dict[str, Any]] = field(default_factory=list)
    wires: list[tuple[str, str]] = field(default_factory=list)
    learners: list[dict[str, Any]] = field(default_factory=list)  # each with the population whose spikes it learns from

    def write(self, folder: Path) -> None:
        """Write `plan.json`, and its arrays as `plan.npz`."""
        arrays: dict[str, Any] = {}

        def store(array: Array) -> str:
            arrays[key := str(len(arrays))] = array
            return key

        def refer(value: Array | sparse.csr_array) -> dict[str, Any]:
            if isinstance(value, np.ndarray):
                return {"array": store(value)}
            return {
                "csr": [store(x) for x in (value.data, value.indices, value.indptr)],
                "shape": value.shape,
            }

        text = json.dumps({"version": VERSION, **vars(self)}, default=refer)
        (folder / "plan.json").write_text(text, encoding="utf-8")
        np.savez(folder / "plan.npz", **arrays)


class _Grid(NamedTuple):
    """How Lava holds integer weights: as `(weight >> down) << up`, with the exponent `weight_exp`."""

    down: int
    up: int
    weight_exp: int

    def mantissas(self, weight: Array) -> Array:
        return (weight.astype(np.int32) >> self.down) << self.up


def can_stream(net: Network) -> bool:
    """Tell whether a periodic reset of the neurons leaves nothing of the last sample."""
    return not any(p.delay for p in net.projections) and not any(lif.refractory for lif in net.lifs.values())


def obstacles(net: Network, on_chip: bool = False) -> list[str]:
    """List what stock Lava cannot express. `on_chip` adds what only its simulator can."""
    reasons = [f"'{name}' {reason}" for name in net.neurons for reason in _neuron_obstacles(net, name, on_chip)]
    if net.integer:
        reasons += [
            f"the weights of {p} are not 8-bit mantissas in Lava's units: quantise the network"
            for p in net.projections
            if not isinstance(p, STDP) and _grid(net, p) is None
        ]
    try:
        timing = retime(net)
    except UnsupportedError as error:
        return [*reasons, str(error)]
    reasons += [f"{p} {reason}" for p in net.plastic.values() for reason in _learning_obstacles(net, p, timing)]
    return reasons + [
        f"{p} needs a delay of {timing.latency(p) - 1}, and Loihi's longest is {chips.SYNAPSE_DELAY_MAX}"
        for p in net.projections
        if timing.latency(p) - 1 > chips.SYNAPSE_DELAY_MAX
    ]


def lower(net: Network, record: Sequence[str], period: int | None, unrolled: Collection[Projection] = ()) -> Plan:
    """Plan a network that has no obstacles. The convolutions in `unrolled` become sparse matrices."""
    timing, plan = retime(net), Plan(net.integer, period)
    for name, population in net.neurons.items():
        start = timing.start[name]
        plan.processes.append({"name": name, **_neurons(net, population, period, start)})
        bias = population.bias if isinstance(population, Graded) else population.current_bias
        if bias.any():  # stock neurons have no such bias, so it comes as a constant input
            data = _spell_out(net, bias / unit(net, name), population.shape)[..., None]
            constant = {"kind": "RingBuffer", "args": {"data": data}, **_late("data", period, start)}
            plan.processes.append({"name": f"bias of {name}", **constant})
            plan.wires.append((f"bias of {name}", name))
    for i, (p, own_delays) in enumerate(_bundles(net)):
        name, delay = f"{p} ({i})", timing.latency(p) - 1
        plan.processes.append({"name": name, **_synapses(net, p, delay, own_delays, p in unrolled)})
        plan.wires += [(p.source, name), (name, p.target)]
    for p in net.plastic.values():
        name, args = f"{p} ({p.name})", _learning(net, p)
        plan.processes.append(
            {"name": name, "kind": "LearningDense", "args": args, "rule": _rule(p), **_restart(timing, p)}
        )
        plan.wires += [(p.source, name), (name, p.target)]
        plan.learners.append({"name": name, "target": p.target, "projection": p.name})
    for source, target in _ties(net):
        nothing = sparse.csr_array((net[target].size, net[source].size), dtype=np.int32 if net.integer else float)
        plan.processes.append({"name": f"tie to {target}", "kind": "Sparse", "args": {"weights": nothing}})
        plan.wires += [(source, f"tie to {target}"), (f"tie to {target}", target)]
    plan.inputs = [
        {
            "name": name,
            "shape": port.shape[::-1],
            "offset": port.offset.tolist(),
            "scale": port.scale.tolist(),
            "is_graded": not emits_spikes(port),
            "is_image": any(p["kind"] == "Conv" and (name, p["name"]) in plan.wires for p in plan.processes),
        }
        for name, port in net.inputs.items()
        if any(source == name for source, _ in plan.wires)
    ]
    plan.outputs = [
        {
            "name": name,
            "shape": net[name].shape[::-1],
            "start": timing.start[name],
            "has_voltage": name in net.lifs,
        }
        for name in record
    ]
    return plan


def _neuron_obstacles(net: Network, name: str, on_chip: bool) -> list[str]:
    p = net.neurons[name]
    if isinstance(p, Graded):
        return [] if net.integer else ["is graded, and Lava has no floating-point model of that: quantise the network"]
    faults = {
        "resets by subtraction, and stock Lava resets only to zero": p.reset == "subtract",
        "resets to a voltage other than zero": p.reset_voltage.any(),
        "has a threshold below rest": (_threshold(p) < 0).any(),
        "has a threshold or a decay for each neuron, and the chip has one for each process": on_chip
        and any(x.size > 1 for x in (p.threshold, p.voltage_decay, p.current_decay)),
    }
    if net.integer:
        mantissa, exponent = chips.split_bias(p.voltage_bias)
        current = state_range(p, drive_bounds(p.shape, net.incoming[name], net.ranges))
        faults |= {
            "has a refractory period, which Lava's fixed-point LIF lacks": p.refractory,
            "has a threshold that is not a multiple of 64": (p.threshold % chips.ACTIVATION_UNIT).any(),
            "has a current bias that is not a multiple of 64": (p.current_bias % chips.ACTIVATION_UNIT).any(),
            "has a bias that a 13-bit mantissa cannot hold": (mantissa << exponent != p.voltage_bias).any(),
            "has a current that never leaks": (p.current_decay == 1).any(),
            "forgets a voltage of 4096 or more in one step, and the chip keeps 1/4096 of it": (
                p.voltage_decay == 0
            ).any()
            and not chips.can_forget(p, current),
        }
    return [reason for reason, applies in faults.items() if applies]


def _learning_obstacles(net: Network, p: STDP, timing: Timing) -> list[str]:
    faults = {
        "learns, which Lava does here by the chip's rule alone: quantise the network": not net.integer,
        "learns and needs a delay, which Lava's learning connection lacks": p.delay > 1 or timing.latency(p) > 1,
        "has weights that are not in Lava's units: quantise the network": net.integer
        and not 0 <= p.exponent - _SHIFT <= 7,
        f"learns, which takes a full matrix, and the limit is {_MAX_LEARNING:,} entries": net[p.source].size
        * net[p.target].size
        > _MAX_LEARNING,
    }
    return [reason for reason, applies in faults.items() if applies]


def _learning(net: Network, p: STDP) -> dict[str, Any]:
    """Lava's learning connection is dense. A synapse's tag holds its limit, and a tag of 0 keeps a gap empty."""
    weights, tags = (np.zeros((net[p.target].size, net[p.source].size), np.int32) for _ in range(2))
    weights[synapse_places(net, p)], tags[synapse_places(net, p)] = p.weight, p.limit
    return {"weights": weights, "tag_1": tags, "weight_exp": p.exponent - _SHIFT, "excitatory": p.sign > 0}


def synapse_places(net: Network, p: STDP) -> tuple[Array, Array]:
    """Return the row and the column of each synapse in Lava's matrix."""
    rows, columns = (np.argsort(_lava_order(net[name].shape)) for name in (p.target, p.source))
    return rows[p.post], columns[p.pre]


def _rule(p: STDP) -> dict[str, Any]:
    """Spell the rule as a sum of products, where x0 and y0 are spikes, x1 and y1 their traces, and t the tag."""
    up, down = Step.nearest(p.rate), Step.nearest(p.rate * p.alpha)
    more, less = (f"{step.mantissa} * 2^{step.exponent}" for step in (up, down))
    soft = f" - {more} * y0 * x1 * w - {less} * x0 * y1 * w"
    dw = f"{more} * y0 * x1 * t" + (soft if p.mu else f" - {less} * x0 * y1 * t")
    traces = {"x1_impulse": up.impulse, "y1_impulse": down.impulse, "x1_tau": p.tau, "y1_tau": p.tau}
    return {"dw": dw, **traces, "t_epoch": 1, "rng_seed": p.seed}


def _restart(timing: Timing, p: STDP) -> dict[str, Any]:
    """Setting the weights at a sample's first step restarts the random numbers too."""
    return {"late": {"var": "weights", "step": timing.start[p.target]}}


def _neurons(net: Network, p: LIF | Graded, period: int | None, start: int) -> dict[str, Any]:
    args: dict[str, Any] = {"shape": p.shape[::-1]}
    if isinstance(p, Graded):
        return {"kind": "GradedReluVec" if p.rectify else "GradedVec", "args": args | {"vth": 0}}
    if net.integer:
        mantissa, exponent = chips.split_bias(p.voltage_bias)
        args |= {
            "bias_mant": _spell_out(net, mantissa, p.shape),
            "bias_exp": _spell_out(net, exponent, p.shape),
        }
        shared = {
            "du": DECAY_UNIT * (1 - p.current_decay) - 1,  # Lava adds 1 to this one
            "dv": np.minimum(DECAY_UNIT * (1 - p.voltage_decay), DECAY_UNIT - 1),
            "vth": p.threshold / chips.ACTIVATION_UNIT,
        }
    else:
        args["bias_mant"] = _spell_out(net, p.voltage_bias, p.shape)
        shared = {"du": 1 - p.current_decay, "dv": 1 - p.voltage_decay, "vth": _threshold(p)}
    for key, values in shared.items():
        spelt = _spell_out(net, values, p.shape)
        args[key] = spelt if values.size > 1 else spelt.item(0)
    if period:
        # Lava counts steps from 1. The reset also wipes what the bias did while the pipeline filled.
        return {
            "kind": "LIFReset",
            "args": args | {"reset_interval": period, "reset_offset": (start + 1) % period},
        }
    late = _late("bias_mant", period, start) if p.voltage_bias.any() else {}
    if p.refractory:
        return {"kind": "LIFRefractory", "args": args | {"refractory_period": p.refractory}, **late}
    return {"kind": "LIF", "args": args, **late}


def _late(var: str, period: int | None, start: int) -> dict[str, Any]:
    """Without a periodic reset, a bias stays off until its population's first step."""
    return {"late": {"var": var, "step": start}} if start and not period else {}


def _ties(net: Network) -> Iterator[tuple[str, str]]:
    """Pair up parts that no synapse joins. Lava's compiler would silently drop them, so empty ones must."""
    parts = DisjointSet(net.populations)
    for p in net.projections:
        if p.extreme.any():
            parts.merge(p.source, p.target)
    first, *others = net.neurons
    return ((first, name) for name in others if parts.merge(first, name))


def _bundles(net: Network) -> Iterator[tuple[Projection, Sparse | None]]:
    """Merge the sparse projections between two populations, since one Lava process has a delay for each synapse.

    With a merged one comes a twin, whose weights say how much longer than the projection each synapse takes.
    """
    live = [p for p in net.projections if p.weight.any() and not isinstance(p, STDP)]
    for _, group in itertools.groupby(live, lambda p: (p.source, p.target, p.exponent, type(p))):
        first, *others = parts = list(group)
        if isinstance(first, Sparse) and others:
            pre, post, weight = (np.concatenate([getattr(p, key) for p in parts]) for key in ("pre", "post", "weight"))
            if len(np.unique([pre, post], axis=1).T) == len(pre):
                merged = replace(first, pre=pre, post=post, weight=weight)
                delays = np.concatenate([np.full(len(p.weight), p.delay - first.delay) for p in parts])
                if not net.integer or _grid(net, merged):
                    yield merged, replace(first, pre=pre, post=post, weight=delays)
                    continue
        yield from ((p, None) for p in parts)


def _synapses(net: Network, p: Projection, delay: int, own_delays: Sparse | None, unroll: bool) -> dict[str, Any]:
    source, target, grid = net[p.source].shape, net[p.target].shape, _grid(net, p) if net.integer else None
    # Told that spikes are graded, the simulator multiplies by the matrix, which is faster than slicing it.
    args: dict[str, Any] = {"num_message_bits": 0 if emits_spikes(net[p.source]) and not unroll else 24}
    if isinstance(p, Conv) and not (delay or unroll) and (kernel := _kernel(p, grid)) is not None:
        geometry = {key: getattr(p, key)[::-1] for key in ("stride", "padding", "dilation")}
        return {"kind": "Conv", "args": args | geometry | {"weight": kernel, "input_shape": source[::-1]}}

    def in_lava_order(projection: Projection) -> sparse.csr_array:
        return projection.matrix(source, target)[_lava_order(target)][:, _lava_order(source)]

    matrix = in_lava_order(p)
    matrix.data = grid.mantissas(matrix.data) if grid else matrix.data * 2.0**p.exponent
    matrix.eliminate_zeros()
    matrix.sort_indices()
    is_dense = isinstance(p, Dense) or math.prod(matrix.shape) <= _SMALL_MATRIX
    args |= {
        "weights": matrix.toarray() if is_dense else matrix,
        "weight_exp": grid.weight_exp if grid else 0,
    }
    if delay or own_delays:
        # Given one number, DelaySparse would spell it out for every pair of neurons.
        delays = (matrix != 0).astype(np.int64) * delay + (in_lava_order(own_delays) if own_delays else 0)
        args["delays"] = delays.toarray() if is_dense else delays
    return {"kind": "Delay" * ("delays" in args) + ("Dense" if is_dense else "Sparse"), "args": args}


def _kernel(conv: Conv, grid: _Grid | None) -> Array | None:
    """Return Lava's form of a kernel, unless its Conv, which has no exponent and 8-bit sizes, cannot take it."""
    if conv.groups > 1 or max(*conv.weight.shape[2:], *conv.stride, *conv.padding, *conv.dilation) > 127:
        return None
    if grid is None:
        weight = conv.weight * 2.0**conv.exponent
    else:
        weight = grid.mantissas(conv.weight) * 2.0**grid.weight_exp
        if np.abs(weight).max() > 255 or (weight.min() < 0 < weight.max() and (weight % 2).any()):
            return None
    flipped = weight.transpose(0, 3, 2, 1)[:, ::-1, ::-1]  # Lava convolves where torch correlates
    return np.ascontiguousarray(flipped, np.int32 if grid else np.float64)


def _grid(net: Network, p: Projection) -> _Grid | None:
    """Express weights as 8-bit mantissas and an exponent. Lava keeps mixed-sign mantissas even."""
    low, high = int(p.weight.min(initial=0)), int(p.weight.max(initial=0))
    bits = int(np.bitwise_or.reduce(p.weight, axis=None, initial=0))
    down, mixed = max((bits & -bits).bit_length() - 1, 0), int(low < 0 < high)
    shift = p.exponent + down - int(math.log2(unit(net, p.target)))
    up = max(mixed, shift - 7)
    fits = (low >> down) << up >= -255 - mixed and (high >> down) << up <= 255
    return _Grid(down, up, shift - up) if not bits or (shift >= 0 and fits) else None


def unit(net: Network, name: str) -> int:
    """What one unit of Lava's synaptic input adds to a population."""
    return chips.ACTIVATION_UNIT if net.integer and name in net.lifs else 1


def _threshold(lif: LIF) -> Array:
    return np.nextafter(lif.threshold, -np.inf) if lif.inclusive else np.asarray(lif.threshold)


def _spell_out(net: Network, values: Array, shape: Shape) -> Array:
    return np.ascontiguousarray(np.broadcast_to(values, shape).T, np.int32 if net.integer else np.float64)


def _lava_order(shape: Shape) -> Array:
    return np.arange(math.prod(shape)).reshape(shape).T.ravel()
