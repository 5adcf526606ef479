"""Which kinds of neuron Lava has, and which stock Lava process each one becomes.

A LIF (leaky integrate-and-fire) neuron sends spikes. A *graded* unit has no state, and sends its summed input on.
An *integrator* never fires, and its voltage is read.

This is the only module of the Lava target that tells kinds apart. The simulator, the chip, the estimates of fit and
energy, and the exported folder all go through `map_neurons`. To add a kind, write a `NeuronMapping` for it and put
that in `_MAPPINGS`.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from spikerig.models import chips
from spikerig.models.chips import DECAY_UNIT
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Projection, Sparse
from spikerig.models.ir.ranges import drive_bounds
from spikerig.models.neurons import LIF, Graded, Input, Integrator
from spikerig.models.neurons.bounds import Range
from spikerig.models.neurons.membrane import decayed
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError
from spikerig.targets.lava import resets
from spikerig.targets.lava.layout import for_each_neuron, lava_shape
from spikerig.targets.lava.mapping import Membrane, NeuronMapping

Leaky = TypeVar("Leaky", LIF, Integrator)

# The arguments of which the chip has one value for a whole process. Lava's simulator also takes an array for each.
SHARED_ARGS = frozenset({"du", "dv", "vth", "delta_i", "delta_v"})
_UNREACHABLE_VTH = (chips.STATE_MAX + 1) // chips.ACTIVATION_UNIT  # the voltage saturates just below this threshold


class _GradedMapping(NeuronMapping[Graded]):
    """Graded units become Lava's graded vectors, with a threshold of 0 so that they pass on every value."""

    @property
    def input_unit(self) -> int:
        return 1

    @property
    def synaptic_bias(self) -> Array:
        return np.asarray(self.neurons.bias)

    @property
    def can_reset_periodically(self) -> bool:
        return True  # they have no memory

    def obstacles(self, on_chip: bool) -> list[str]:
        if self.net.integer:
            return []
        return ["is graded, and Lava has no floating-point model of that: quantise the network"]

    def process(self, period: int | None, start: int) -> dict[str, Any]:
        kind = "GradedReluVec" if self.neurons.rectify else "GradedVec"
        return {"kind": kind, "args": {"shape": lava_shape(self.neurons.shape), "vth": 0}}


class _LeakyMapping(NeuronMapping[Leaky]):
    """What the kinds that have a current and a voltage share.

    In Lava, `du` and `dv` are the shares of the current and of the voltage that are lost at each step, and `vth` is
    the threshold.
    """

    @property
    def input_unit(self) -> int:
        return chips.ACTIVATION_UNIT if self.net.integer else 1

    @property
    def synaptic_bias(self) -> Array:
        return np.asarray(self.neurons.current_bias)

    @property
    def late_variables(self) -> list[str]:
        values = {"bias_mant": self.neurons.voltage_bias, "v": self.neurons.start_voltage}
        return [variable for variable in values if values[variable].any()]

    @property
    def shared_parameters(self) -> list[Array]:
        return [self.neurons.voltage_decay, self.neurons.current_decay]

    @property
    def can_reset_periodically(self) -> bool:
        return not self.neurons.start_voltage.any()  # Lava's periodic reset goes to zero

    @abstractmethod
    def _can_forget(self) -> bool:
        """Tell whether the chip's strongest decay, which keeps 1/4096, wipes every voltage that can occur."""

    def _current_range(self) -> Range:
        incoming = [*self.net.incoming[self.name], *self.own_synapses]
        return self.neurons.sum_range(drive_bounds(self.neurons.shape, incoming, self.net.ranges))

    def _fixed_point_obstacles(self, on_chip: bool) -> list[str]:
        neurons = self.neurons
        mantissa, exponent = chips.split_bias(neurons.voltage_bias)
        reasons = []
        if (neurons.current_bias % chips.ACTIVATION_UNIT).any():
            reasons.append("has a current bias that is not a multiple of 64")
        if (mantissa << exponent != neurons.voltage_bias).any():
            reasons.append("has a bias that a 13-bit mantissa cannot hold")
        if (neurons.current_decay == 1).any():
            reasons.append("has a current that never leaks")
        if on_chip and self._needs_full_decay():
            reasons.append("forgets a voltage of 4096 or more in one step, and the chip keeps 1/4096 of it")
        return reasons

    def _needs_full_decay(self) -> bool:
        return bool((self.neurons.voltage_decay == 0).any()) and not self._can_forget()

    def _lif_process(self, vth: Array, period: int | None, start: int) -> dict[str, Any]:
        current_loss, voltage_loss = self._losses()
        args = self._state_args()
        args["du"] = self._shared_if_equal(current_loss)
        args["dv"] = self._shared_if_equal(voltage_loss)
        args["vth"] = self._shared_if_equal(vth)
        if not period:
            return {"kind": "LIF", "args": args}
        # Reset at the first step of each sample, which Lava counts from 1. The first reset also clears the
        # voltage that the bias built up while the population waited for `start`.
        args["reset_interval"] = period
        args["reset_offset"] = (start + 1) % period
        return {"kind": "LIFReset", "args": args}

    def _losses(self) -> tuple[Array, Array]:
        """Return `du` and `dv`. In an integer network they count in units of 1/4096."""
        current_loss = 1 - self.neurons.current_decay
        voltage_loss = 1 - self.neurons.voltage_decay
        if not self.net.integer:
            return current_loss, voltage_loss
        # Lava adds 1 to `du`, but not to `dv`. On the chip `dv` has 12 bits, so only the simulator takes 4096.
        greatest_dv = DECAY_UNIT if self._needs_full_decay() else DECAY_UNIT - 1
        return DECAY_UNIT * current_loss - 1, np.minimum(DECAY_UNIT * voltage_loss, greatest_dv)

    def _state_args(self) -> dict[str, Any]:
        """Return the shape, the voltage's bias and the start voltage."""
        args: dict[str, Any] = {"shape": lava_shape(self.neurons.shape)}
        if self.net.integer:
            mantissa, exponent = chips.split_bias(self.neurons.voltage_bias)
            args["bias_mant"] = self._for_each_neuron(mantissa)
            args["bias_exp"] = self._for_each_neuron(exponent)
        else:
            args["bias_mant"] = self._for_each_neuron(self.neurons.voltage_bias)
        if self.neurons.start_voltage.any():
            args["v"] = self._for_each_neuron(self.neurons.start_voltage)
        return args

    def _for_each_neuron(self, values: Array) -> Array:
        return for_each_neuron(values, self.neurons.shape, self.net.integer)

    def _shared_if_equal(self, values: Array) -> Any:
        """Return one number if all neurons share the parameter, as the chip needs, and an array otherwise."""
        array = self._for_each_neuron(values)
        return array if values.size > 1 else array.item(0)


class _IntegratorMapping(_LeakyMapping[Integrator]):
    """Integrators become Lava's LIF or LIFReset, with a threshold that no voltage can reach."""

    emits_voltage = True

    def obstacles(self, on_chip: bool) -> list[str]:
        reasons = self._fixed_point_obstacles(on_chip) if self.net.integer else []
        if targets := [projection.target for projection in self.net.projections if projection.source == self.name]:
            reasons.append(
                f"is an integrator that feeds '{targets[0]}', and Lava's LIF sends only spikes, not its voltage: "
                "filter with the current_decay of its target instead"
            )
        return reasons

    def process(self, period: int | None, start: int) -> dict[str, Any]:
        vth = _UNREACHABLE_VTH if self.net.integer else np.finfo(float).max
        return self._lif_process(np.asarray(vth), period, start)

    def _can_forget(self) -> bool:
        return self.net.ranges[self.name].magnitude < DECAY_UNIT


class _LifMapping(_LeakyMapping[LIF]):
    """LIF neurons become Lava's LIF, LIFReset or LIFRefractory, which reset to zero.

    Those that reset by subtraction become Lava's ATRLIF, set up so that it never resets. The module `resets` makes the
    synapses that supply what is missing from either reset.
    """

    @property
    def shared_parameters(self) -> list[Array]:
        decays = super().shared_parameters
        return decays if self._subtracts else [*decays, self.neurons.threshold]

    @property
    def can_reset_periodically(self) -> bool:
        # Only LIFReset resets periodically. It has no refractory period, and it leaves spikes in the synapses.
        is_plain = not (self._subtracts or self.neurons.refractory or self.own_synapses)
        return is_plain and super().can_reset_periodically

    @property
    def own_synapses(self) -> list[Projection]:
        return resets.synapses(self.name, self._jump(), self.neurons.current_decay, self.net.integer)

    @property
    def pending_reset(self) -> Array:
        lif = self.neurons
        if self._subtracts and not lif.reset_delay:
            return np.asarray(-lif.threshold)
        return np.asarray(lif.reset_voltage)

    @property
    def membrane(self) -> Membrane | None:
        lif = self.neurons
        is_plain = not (self._subtracts or lif.reset_voltage.any() or lif.current_decay.any())
        if not (self.net.integer and lif.refractory == 1 and is_plain and (lif.threshold >= 0).all()):
            return None
        drive = drive_bounds(lif.shape, self.net.incoming[self.name], self.net.ranges)
        least_input = drive.low + lif.current_bias + lif.voltage_bias
        return Membrane(replace(lif, refractory=0), kick=max(float((lif.threshold - least_input).max()), 0))

    @property
    def loihi2_feature(self) -> str | None:
        return "resets by subtraction, which takes the programmable neurons of Loihi 2" if self._subtracts else None

    def obstacles(self, on_chip: bool) -> list[str]:
        lif = self.neurons
        reasons = []
        if (self._strict_threshold() < 0).any():
            reasons.append("has a threshold below rest")
        if lif.refractory and (self._subtracts or lif.reset_voltage.any()):
            reasons.append("has a refractory period, which Lava has only with a reset to zero")
        if not self.net.integer:
            return reasons
        if lif.refractory:
            reasons.append(
                "has a refractory period, which in integers Lava has only for one step, in neurons with no synaptic "
                "current, no learning and room in their 24 bits: train without one, or run the float network"
            )
        if not self._subtracts and (lif.threshold % chips.ACTIVATION_UNIT).any():
            reasons.append("has a threshold that is not a multiple of 64")
        if cause := self._why_the_reset_is_inexact():
            reset = "resets by subtraction" if self._subtracts else "resets to a voltage other than zero"
            return [*reasons, f"{reset}, and {cause}: quantise the float network, or train with a reset to zero"]
        return reasons + self._fixed_point_obstacles(on_chip)

    def process(self, period: int | None, start: int) -> dict[str, Any]:
        if self._subtracts:
            return self._process_without_reset()
        process = self._lif_process(self._strict_threshold() / self.input_unit, period, start)
        if self.neurons.refractory:
            return {"kind": "LIFRefractory", "args": process["args"] | {"refractory_period": self.neurons.refractory}}
        return process

    @property
    def _subtracts(self) -> bool:
        return self.neurons.reset == "subtract"

    def _process_without_reset(self) -> dict[str, Any]:
        """Describe an ATRLIF process, which fires when `v - r >= theta`, and then adds `2 * theta` to `r`.

        With `theta` at zero and no decay of `r`, a spike changes nothing. `r` is then the least voltage that fires.
        """
        threshold = self._strict_threshold()
        args = self._state_args()
        args["r"] = self._for_each_neuron(threshold + 1 if self.net.integer else np.nextafter(threshold, np.inf))
        args |= dict.fromkeys(("theta", "theta_0", "theta_step", "delta_theta", "delta_r"), 0)
        unit = DECAY_UNIT if self.net.integer else 1  # unlike LIF, it takes its losses as shares in either model
        current_loss, voltage_loss = self._losses()
        args["delta_i"] = self._shared_if_equal(current_loss) / unit
        args["delta_v"] = self._shared_if_equal(voltage_loss) / unit
        return {"kind": "ATRLIF", "args": args}

    def _jump(self) -> Array:
        """Return what a spike adds to the next step's voltage, beyond what the stock process does."""
        lif = self.neurons
        if not self._subtracts:
            return decayed(lif.reset_voltage, lif.voltage_decay, self.net.integer)
        return np.asarray(-lif.threshold if lif.reset_delay else -lif.threshold * lif.voltage_decay)

    def _why_the_reset_is_inexact(self) -> str | None:
        cause = resets.why_inexact(self._jump(), self.neurons.current_decay)
        if not cause and self._current_range().magnitude > chips.STATE_MAX:
            return "the synapses that do so could overflow its current"
        return cause

    def _can_forget(self) -> bool:
        if self._subtracts:  # the voltage may stay far above the threshold
            return False
        return self.neurons.can_forget(self._current_range())

    def _strict_threshold(self) -> Array:
        """Return the threshold for Lava's test `v > vth`. For neurons that fire on `>=`, it is the next float below."""
        if self.neurons.inclusive:
            return np.asarray(np.nextafter(self.neurons.threshold, -np.inf))
        return np.asarray(self.neurons.threshold)


_MAPPINGS: dict[type, type[NeuronMapping[Any]]] = {
    LIF: _LifMapping,
    Integrator: _IntegratorMapping,
    Graded: _GradedMapping,
}

# Every exact type of population and projection that the Lava target runs.
KINDS: frozenset[type] = frozenset({Input, *_MAPPINGS, Dense, OneToOne, Sparse, Delayed, Conv, STDP})


def unmapped(net: Network) -> dict[str, str]:
    """Return the name of each population whose kind Lava lacks, with a sentence that says so."""
    return {
        name: f"'{name}' is of the kind {type(population).__name__}, for which Lava has no process"
        for name, population in net.populations.items()
        if type(population) not in KINDS
    }


def map_neurons(net: Network, name: str) -> NeuronMapping[Any]:
    """Return how the population `name` of `net` becomes a Lava process. A kind that Lava lacks is refused."""
    neurons = net[name]
    if type(neurons) not in _MAPPINGS:
        raise UnsupportedError(f"{unmapped(net)[name]}.")
    return _MAPPINGS[type(neurons)](net, name, neurons)
