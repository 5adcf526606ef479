"""The `cuda` target: integer networks without cycles, run exactly on a GPU by torch.

It takes one population at a time through all the steps, in the network's order. Activity is a float32 tensor of
(steps, samples, *shape), with only one step if it is constant in time. float32 holds the chip's 24 bits exactly.

A population's *drive* is the weighted sum of all that reaches it in each step.

torch is slow to load, so each function imports it when it is called.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Integrator
from spikerig.sim.backend import Backend, Trace, empty_trace
from spikerig.sim.signals import Signals, distinct_steps, extent
from spikerig.support import progress
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import InputError
from spikerig.support.versions import describe_packages

if TYPE_CHECKING:
    from torch import Tensor

    from spikerig.models.kernels.lif_torch import LifState

_MAX_BATCH_NUMBERS = 2**25  # in the activity of the largest population
# A caller may allow torch to multiply float32 in TF32 or bfloat16. Whole numbers up to this one survive both.
_MAX_SAFE_FACTOR = 256


def gpu_fault(number: int) -> str | None:
    """Say why torch cannot compute on the GPU with this number, or return None if it can.

    torch lists a GPU even if it was built without kernels for it, so the only sure test is to run one.
    """
    import torch

    device = f"cuda:{number}"
    if number >= torch.cuda.device_count():
        return f"torch finds no GPU {device}: it needs an NVIDIA driver, and a build of torch for CUDA."
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the latter
        cause, _, _ = str(error).strip().partition("\n")
        return f"torch cannot compute on the GPU {device} ({cause}): it needs free memory, and a torch built for it."
    return None


def _to_tensor(values: Array, device: Any, in_float64: bool = False) -> Tensor:
    """Copy an array to a device, as float32 or float64."""
    import torch

    return torch.tensor(np.array(values), dtype=torch.float64 if in_float64 else torch.float32, device=device)


def _run_graded(graded: Graded, drive: Tensor, n_steps: int, voltages: Array | None) -> Tensor:
    total = drive + _to_tensor(graded.bias, drive.device)
    return total.clamp(min=0) if graded.rectify else total


def _run_lif(lif: LIF, drive: Tensor, n_steps: int, voltages: Array | None) -> Tensor:
    import torch

    switches = {"subtracts": lif.reset == "subtract", "refractory": lif.refractory, "reset_delay": lif.reset_delay}
    spikes = []
    for t, state in enumerate(_states(lif.parameters, switches, drive, n_steps)):
        spikes.append(state.spikes)
        if voltages is not None:
            voltages[:, t] = state.voltage.cpu().numpy()
    return torch.stack(spikes).float()


def _run_integrator(integrator: Integrator, drive: Tensor, n_steps: int, voltages: Array | None) -> Tensor:
    """An integrator is a LIF neuron whose threshold is never passed."""
    import torch

    parameters = integrator.parameters | {"threshold": np.array(np.inf)}
    return torch.stack([state.voltage for state in _states(parameters, {}, drive, n_steps)]).float()


def _states(parameters: dict[str, Array], switches: dict[str, Any], drive: Tensor, n_steps: int) -> Iterator[LifState]:
    """Yield the state of integer LIF neurons after each step. Both mappings have fields of `LIF`."""
    from spikerig.models.kernels import lif_torch

    # float32 is exact if the voltage is only ever multiplied by zero or by a power of two. float64 always is.
    has_current = bool(parameters["current_decay"].any() or parameters["current_bias"].any())
    mantissas, _ = np.frexp(parameters["voltage_decay"])
    needs_float64 = has_current or switches.get("reset_delay", False) or not np.isin(mantissas, (0, 0.5)).all()
    tensors = {name: _to_tensor(values, drive.device, needs_float64) for name, values in parameters.items()}
    start_voltage = tensors.pop("start_voltage")
    if not has_current:
        del tensors["current_decay"], tensors["current_bias"]
    fields: dict[str, Any] = tensors | switches
    lif = lif_torch.LifParameters(**fields, integer=True)

    state = lif_torch.at_rest(drive[0], start_voltage.dtype, start_voltage)
    for t in range(n_steps):
        state = lif_torch.step(lif, state, lif_torch.drive_at(drive, t))
        yield state


def _apply_dense(dense: Dense, weight: Tensor, x: Tensor, target_shape: Shape) -> Tensor:
    return x.flatten(1) @ weight.T


def _apply_one_to_one(one_to_one: OneToOne, weight: Tensor, x: Tensor, target_shape: Shape) -> Tensor:
    return x.reshape(-1, *target_shape) * weight


def _apply_sparse(sparse: Sparse, weight: Tensor, x: Tensor, target_shape: Shape) -> Tensor:
    import torch

    pre = torch.tensor(sparse.pre, device=x.device)
    post = torch.tensor(sparse.post, device=x.device)
    sent_by_synapse = x.flatten(1)[:, pre] * weight
    return x.new_zeros(len(x), math.prod(target_shape)).index_add_(1, post, sent_by_synapse)


def _apply_conv(conv: Conv, weight: Tensor, x: Tensor, target_shape: Shape) -> Tensor:
    """Multiply each patch of the image by the filters. torch's own convolution may choose an algorithm that rounds."""
    import torch

    pad_height, pad_width = conv.padding
    patches = torch.nn.functional.pad(x, [pad_width, pad_width, pad_height, pad_height])
    for axis, stride, dilation in zip((2, 3), conv.stride, conv.dilation, strict=True):  # the height, then the width
        reach = dilation * (weight.shape[axis] - 1) + 1
        patches = patches.unfold(axis, reach, stride)[..., ::dilation]
    patches = patches.unflatten(1, (conv.groups, -1))
    filters = weight.unflatten(0, (conv.groups, -1))
    # n is the sample, g the group, c and o a channel in and out, (h, w) the pixel, and (i, j) the filter's tap.
    return torch.einsum("ngchwij,gocij->ngohw", patches, filters)


# How each kind runs. A function takes the neurons, their drive, the number of steps, and an array of
# (samples, steps, *shape) to fill with their voltages, or None. It returns their activity.
_NEURON_KINDS: dict[type, Callable[[Any, Tensor, int, Array | None], Tensor]] = {
    LIF: _run_lif,
    Integrator: _run_integrator,
    Graded: _run_graded,
}
# A function takes the projection, its weights, the source's activity with steps and samples on one axis, and the
# target's shape. It returns the drive, in any shape that has the target's neurons in order.
_PROJECTION_KINDS: dict[type, Callable[[Any, Tensor, Tensor, Shape], Tensor]] = {
    Dense: _apply_dense,
    OneToOne: _apply_one_to_one,
    Sparse: _apply_sparse,
    Conv: _apply_conv,
}


class Cuda(Backend):
    """Runs integer networks on a GPU.

    Args:
        device: The GPU's number. Given "cpu", the same code runs there, which is how it is tested without a GPU.
    """

    name = "cuda"
    kinds = frozenset({Input, *_NEURON_KINDS, *_PROJECTION_KINDS, Delayed})
    later_fields = frozenset({"reset_delay", "start_voltage"})

    def __init__(self, device: str = "0") -> None:
        if not (device.isdecimal() or device == "cpu"):
            raise InputError(f"The target is cuda, or cuda:N for GPU number N, not 'cuda:{device}'.")
        self.device = f"cuda:{device}" if device.isdecimal() else device

    def missing(self) -> str | None:
        if self.device == "cpu":
            return None
        return gpu_fault(int(self.device.removeprefix("cuda:")))

    def describe_version(self) -> str:
        return describe_packages("spikerig", "torch")

    def obstacles(self, net: Network) -> list[str]:
        obstacles = self.undeclared_kinds(net)
        if not net.integer:
            obstacles.append("a GPU sums in any order, which is exact only for integers, so quantise the network")
        if any(net.is_recurrent(component) for component in net.components):
            obstacles.append("it runs layer by layer, so it cannot run cycles")
        return obstacles

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        import torch

        n_samples, n_steps = extent(signals)
        trace = empty_trace(net, n_samples, n_steps, record, voltages)
        loaded = _LoadedNetwork(net, n_steps, self.device)
        largest_size = max(population.size for population in net.populations.values())
        batch_size = max(_MAX_BATCH_NUMBERS // (n_steps * largest_size), 1)
        # A caller's autocast would round every sum to 16 bits.
        with torch.autocast(torch.device(self.device).type, enabled=False):
            for first in progress.track(range(0, n_samples, batch_size), "Running on the GPU"):
                batch = slice(first, first + batch_size)
                loaded.run({name: x[batch] for name, x in signals.items()}, trace.of(batch))
        return trace


class _LoadedNetwork:
    """A network whose weights are on the device, ready for batches of samples that last `n_steps`."""

    def __init__(self, net: Network, n_steps: int, device: str) -> None:
        self.net = net
        self.n_steps = n_steps
        self.device = device
        self.weights = {projection: self._load_weights(projection) for projection in net.projections}
        self.last_reader: dict[str, str] = {}  # for each source, the last population that it projects to
        for name in net.neurons:
            for projection in net.incoming[name]:
                self.last_reader[projection.source] = name

    def run(self, signals: Signals, trace: Trace) -> None:
        """Run a batch, and fill in the arrays of `trace`."""
        import torch

        n_samples, _ = extent(signals)
        activity = {name: _to_tensor(distinct_steps(x), self.device).transpose(0, 1) for name, x in signals.items()}
        for name, neurons in self.net.neurons.items():
            zeros = torch.zeros(neurons.shape, dtype=torch.float32, device=self.device)
            drive = zeros.expand(1, n_samples, *neurons.shape)
            for projection in self.net.incoming[name]:
                drive = drive + self._deliver(projection, activity[projection.source])

            run_neurons = _NEURON_KINDS[type(neurons)]
            activity[name] = run_neurons(neurons, drive, self.n_steps, trace.voltages.get(name))
            if name in trace.activity:
                trace.activity[name][...] = activity[name].transpose(0, 1).int().cpu().numpy()

            for source in list(activity):  # free the memory of whatever no later population reads
                if self.last_reader.get(source) in (name, None):
                    del activity[source]

    def _load_weights(self, projection: Projection) -> Tensor:
        """Return a projection's weights with their exponent applied, in a type in which its products are exact."""
        largest_weight = np.abs(projection.weight).max(initial=0)
        largest_input = self.net.ranges[projection.source].magnitude
        needs_float64 = bool(max(largest_weight, largest_input) > _MAX_SAFE_FACTOR)
        return _to_tensor(projection.weight * 2.0**projection.exponent, self.device, needs_float64)

    def _deliver(self, projection: Projection, source_activity: Tensor) -> Tensor:
        """Return the drive that a projection delivers, as (steps or 1, samples, *the target's shape)."""
        if isinstance(projection, Delayed):
            return self._deliver_with_delays(projection, source_activity)
        if projection.delay > 0:
            source_activity = self._delayed(source_activity, projection.delay)
        n_steps, n_samples = source_activity.shape[:2]
        weight = self.weights[projection]
        target_shape = self.net[projection.target].shape
        apply = _PROJECTION_KINDS[type(projection)]
        drive = apply(projection, weight, source_activity.flatten(0, 1).to(weight.dtype), target_shape)
        return drive.reshape(n_steps, n_samples, *target_shape).float()

    def _deliver_with_delays(self, projection: Delayed, source_activity: Tensor) -> Tensor:
        """Let each synapse read its source neuron as many steps ago as its own delay says."""
        import torch

        weight = self.weights[projection]
        target = self.net[projection.target]
        n_samples = source_activity.shape[1]
        # The first step of the history is silence, which stands for every step before the sample began.
        history = weight.new_zeros(1 + self.n_steps, n_samples, self.net[projection.source].size)
        history[1:] = source_activity.flatten(2)
        pre = torch.tensor(projection.pre, device=self.device)
        post = torch.tensor(projection.post, device=self.device)
        delays = projection.delay + torch.tensor(projection.delays, device=self.device).long()

        drive = weight.new_zeros(self.n_steps, target.size, n_samples)
        for t in range(self.n_steps):
            arriving = history[(1 + t - delays).clamp(min=0), :, pre]  # as (synapses, samples)
            drive[t].index_add_(0, post, arriving * weight[:, None])
        return drive.transpose(1, 2).reshape(self.n_steps, n_samples, *target.shape).float()

    def _delayed(self, activity: Tensor, delay: int) -> Tensor:
        """Shift activity later by `delay` steps, with silence before it."""
        delayed = activity.new_zeros(self.n_steps, *activity.shape[1:])
        if delay < self.n_steps:
            delayed[delay:] = activity[: self.n_steps - delay]  # the one step of a constant activity broadcasts
        return delayed
