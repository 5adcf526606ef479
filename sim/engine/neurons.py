"""How the engine maps each kind of neuron onto its kernels. No other module of the engine asks for a neuron's kind.

A population becomes a `KernelForm`: a `Rule`, whose switches hold for all of its neurons, and a table of parameters,
with a row for each parameter and a column for each neuron. A neuron's *drive* is its weighted input in one step.

Integer networks compute in floating point too. In float64, every product of 24-bit state and a 12-bit decay is
exact. Where the decays are powers of two, as in a SEW ResNet, float32 is exact too, and twice as fast.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from spikerig.models.ir.network import Network
from spikerig.models.neurons import LIF, Graded, Input, Integrator
from spikerig.sim.engine import layout
from spikerig.support.arrays import Array, Shape, as_parameter
from spikerig.support.errors import UnsupportedError

BLOCK = 512  # neurons that are updated together, whose state stays in the first-level cache
_UNUSED = np.zeros(())


class Rule(NamedTuple):
    """The switches of a population's update.

    Attributes:
        integer: Whether it computes as the chip does.
        is_graded: Whether it emits its drive plus a bias, and has no state. Otherwise it has a voltage.
        rectify: Whether a graded population emits a negative sum as zero.
        leaks: Whether any voltage decays.
        has_current: Whether the current is more than the drive of the same step.
        subtracts: Whether a spike resets by subtraction.
        refractory: The number of steps for which a neuron is held after a spike.
        emits_voltage: Whether it emits its voltage, and never fires.
        resets_late: Whether the subtraction waits for the next step.
        has_feedback: Whether a neuron's spike is part of its own drive in the next step.
    """

    integer: bool
    is_graded: bool = False
    rectify: bool = False
    leaks: bool = False
    has_current: bool = False
    subtracts: bool = False
    refractory: int = 0
    emits_voltage: bool = False
    resets_late: bool = False
    has_feedback: bool = False

    @property
    def fires(self) -> bool:
        """Whether the population has a threshold."""
        return not (self.is_graded or self.emits_voltage)


class Parameters(NamedTuple):
    """The rows of a table of parameters. Each broadcasts to the population's shape.

    A graded population has only a bias. A neuron fires above its `threshold`. The `reset_term` is the reset voltage
    or, where a spike resets by subtraction, minus the threshold. `feedback` is the weight of a neuron's synapse onto
    itself, which only a layer reads.
    """

    bias: Array
    voltage_decay: Array
    threshold: Array
    reset_term: Array
    current_bias: Array
    current_decay: Array
    feedback: Array = _UNUSED


BIAS, VOLTAGE_DECAY, THRESHOLD, RESET_TERM, CURRENT_BIAS, CURRENT_DECAY, FEEDBACK = range(len(Parameters._fields))


class KernelForm(NamedTuple):
    """A population as the kernels see it.

    Attributes:
        shape: The population's shape.
        rule: The switches of its update.
        parameters: The numbers of its update.
        can_rest: Whether, without a drive, it emits nothing, and its voltages only decay.
        start_voltage: The voltage before the first step, which broadcasts to the shape.
    """

    shape: Shape
    rule: Rule
    parameters: Parameters
    can_rest: bool
    start_voltage: Array = _UNUSED

    @property
    def is_plain_sum(self) -> bool:
        """Whether the population emits exactly its drive."""
        return self.rule.is_graded and not self.rule.rectify and not self.parameters.bias.any()

    @property
    def varies(self) -> bool:
        """Whether any parameter differs from neuron to neuron."""
        return any(row.size > 1 for row in self.parameters)

    @property
    def varies_only_by_channel(self) -> bool:
        """Whether the population is an image, all of whose pixels have the same parameters."""
        return layout.is_image(self.shape) and all(row.size == len(np.atleast_1d(row)) for row in self.parameters)

    @property
    def is_exact_in_float32(self) -> bool:
        """Whether the population is an integer one whose decays are all 0 or powers of two.

        A late reset is one more term in the voltage, with which a partial sum can pass 24 bits.
        """
        if not self.rule.integer or self.rule.resets_late:
            return False
        for decay in (self.parameters.voltage_decay, self.parameters.current_decay):
            mantissa, _ = np.frexp(decay)
            if ((mantissa != 0) & (mantissa != 0.5)).any():
                return False
        return True

    def with_feedback(self, weight: Array) -> KernelForm:
        """Return the form in which each spike adds `weight` to its own neuron's drive in the next step."""
        feedback = as_parameter(weight, self.shape, "The feedback")
        rule = self.rule._replace(has_feedback=True)
        return self._replace(rule=rule, parameters=self.parameters._replace(feedback=feedback))

    def start_voltages(self) -> Array:
        """Return each neuron's voltage before the first step, in the engine's order."""
        return layout.to_engine(np.broadcast_to(self.start_voltage, self.shape), self.shape)

    def layer_table(self, block: int = BLOCK) -> Array:
        """Return the table in the fastest exact type. If its columns repeat, only about `block` of them are kept."""
        dtype = np.float32 if self.is_exact_in_float32 else np.float64
        if self.varies and self.varies_only_by_channel:
            channels = self.shape[0]
            return self._table((channels, 1, math.ceil(block / channels)), block, dtype)
        return self._table(self.shape, block, dtype)

    def group_table(self) -> Array:
        """Return the table in float64. It has a column for each neuron or, if none `varies`, a block of columns."""
        return self._table(self.shape, BLOCK, np.float64)

    def _table(self, shape: Shape, block: int, dtype: DTypeLike) -> Array:
        if self.varies:
            rows = [layout.to_engine(np.broadcast_to(row, shape), shape) for row in self.parameters]
        else:
            n_columns = min(block, math.prod(shape))
            rows = [np.full(n_columns, row.item()) for row in self.parameters]
        return np.stack(rows, dtype=dtype)


def _lif_form(lif: LIF, integer: bool) -> KernelForm:
    subtracts = lif.reset == "subtract"
    rule = Rule(
        integer,
        leaks=bool((lif.voltage_decay != 1).any()),
        has_current=bool(lif.current_decay.any() or lif.current_bias.any()),
        subtracts=subtracts,
        refractory=lif.refractory,
        resets_late=lif.reset_delay,
    )
    parameters = Parameters(
        bias=lif.voltage_bias,
        voltage_decay=lif.voltage_decay,
        # The kernels test only `>`, and `v >= threshold` is `v >` the float just below the threshold.
        threshold=np.nextafter(lif.threshold, -np.inf) if lif.inclusive else lif.threshold,
        reset_term=-lif.threshold if subtracts else lif.reset_voltage,
        current_bias=lif.current_bias,
        current_decay=lif.current_decay,
    )
    stays_below_threshold = not subtracts and bool((lif.threshold > np.maximum(lif.reset_voltage, 0)).all())
    changes_by_itself = rule.refractory > 0 or rule.has_current or lif.voltage_bias.any()
    starts_below_threshold = bool((lif.start_voltage <= parameters.threshold).all())
    can_rest = starts_below_threshold and stays_below_threshold and not changes_by_itself
    return KernelForm(lif.shape, rule, parameters, can_rest, lif.start_voltage)


def _integrator_form(integrator: Integrator, integer: bool) -> KernelForm:
    """An integrator is charged as a LIF neuron is, and has a threshold that no voltage passes."""
    parameters = Parameters(
        bias=integrator.voltage_bias,
        voltage_decay=integrator.voltage_decay,
        threshold=np.array(np.inf),
        reset_term=_UNUSED,
        current_bias=integrator.current_bias,
        current_decay=integrator.current_decay,
    )
    rule = Rule(integer, leaks=True, has_current=True, emits_voltage=True)
    return KernelForm(integrator.shape, rule, parameters, can_rest=False, start_voltage=integrator.start_voltage)


def _graded_form(graded: Graded, integer: bool) -> KernelForm:
    parameters = Parameters(graded.bias, _UNUSED, _UNUSED, _UNUSED, _UNUSED, _UNUSED)
    rule = Rule(integer, is_graded=True, rectify=graded.rectify)
    return KernelForm(graded.shape, rule, parameters, can_rest=not graded.bias.any())


def _input_form(port: Input, integer: bool) -> KernelForm:
    """An input's signal is already encoded. The engine takes it as a drive, which the port passes on."""
    return _graded_form(Graded(port.shape), integer)


FORMS: Mapping[type, Callable[[Any, bool], KernelForm]] = {
    Input: _input_form,
    LIF: _lif_form,
    Integrator: _integrator_form,
    Graded: _graded_form,
}


def kernel_forms(net: Network) -> dict[str, KernelForm]:
    """Return the form of each population of `net`. A kind that is not in `FORMS` is refused."""
    forms = {}
    for name, population in net.populations.items():
        kind = type(population)
        if kind not in FORMS:
            raise UnsupportedError(
                f"'{name}' is of the kind {kind.__name__}, for which the engine has no kernel: "
                "run it on the target 'reference'."
            )
        forms[name] = FORMS[kind](population, net.integer)
    return forms
