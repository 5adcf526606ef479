"""Brian2 as an oracle: an independent simulator, which runs the equations of `docs/semantics.md` as Brian2 code.

It gives the same spikes for every network, since float64 holds the chip's integers exactly. This module has the code
for each kind of population, and `brian2_model.py` builds and runs the network. The code can use these variables:

    a          the drive of this step: the weighted sum of all that arrives
    y0         what the population emits in this step, which the code must set
    p_<name>   the population's parameter of that name
    live       1 during a sample, and 0 in the gap that follows it
    period     the number of steps from one sample's start to the next one's
    n_steps    the number of steps in a sample
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, ClassVar

from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Integrator
from spikerig.models.passes import stages
from spikerig.sim.backend import Backend, Trace
from spikerig.sim.oracles.brian2_model import GroupCode, Model
from spikerig.sim.signals import Signals
from spikerig.sim.staging import run_in_stages
from spikerig.support.versions import describe_packages

_MAX_BUFFERED_DELAY = 256  # for graded values and learned weights, each step of delay is one more variable of a group
# The most that one Brian2 network holds. A larger network is cut into stages, which run one after another.
_STAGE_PROJECTIONS = 200
_STAGE_SYNAPSES = 20_000_000


def _input_code(port: Input, integer: bool) -> GroupCode:
    return GroupCode(update=["y0 = stimulus(t, i)"])


def _graded_code(graded: Graded, integer: bool) -> GroupCode:
    total = "clip(a + p_bias, 0, inf)" if graded.rectify else "(a + p_bias)"
    return GroupCode(update=[f"y0 = live * {total}"], parameters=graded.parameters)


def _integrator_code(integrator: Integrator, integer: bool) -> GroupCode:
    update = [*_charge(integer), "v = charged", "y0 = live * v"]
    return GroupCode(update=update, parameters=integrator.parameters, variables=["u", "v"])


def _lif_code(lif: LIF, integer: bool) -> GroupCode:
    """`hold` counts down from a spike, and the neuron is free again at 0."""
    # Until this step's update ends, `y0` still tells whether the neuron fired in the last step.
    late_reset = " - awake * y0 * p_threshold" if lif.reset_delay else ""
    update = [
        *_charge(integer, late_reset),
        "hold = awake * clip(hold - 1, 0, inf)",
        "v = int(hold > 0) * v + int(hold == 0) * charged",
        "y0 = 0",
    ]
    is_over = "v >= p_threshold" if lif.inclusive else "v > p_threshold"
    reset = [f"hold = {lif.refractory + 1}", "y0 = 1"]
    if not lif.reset_delay:
        reset.append("v -= p_threshold" if lif.reset == "subtract" else "v = p_reset_voltage")
    return GroupCode(
        update=update,
        parameters=lif.parameters,
        variables=["u", "v", "hold"],
        threshold=f"{is_over} and hold == 0 and timestep(t, dt) % period < n_steps",
        reset="; ".join(reset),
    )


def _charge(integer: bool, further_term: str = "") -> list[str]:
    """Return the code that updates the current `u`, and works out `charged`: the voltage `v` after this step's input.

    It also sets `awake`, which is 0 in a sample's first step and 1 in the others.
    """
    kept_current = _decayed("u", "p_current_decay", integer)
    kept_voltage = _decayed("v", "p_voltage_decay", integer)
    charged = f"{kept_voltage} + u + p_voltage_bias{further_term}"
    if integer:
        charged = f"clip({charged}, -{STATE_MAX}, {STATE_MAX})"
    return [
        "awake = int(timestep(t, dt) % period > 0)",
        "u *= awake",
        "v = awake * v + (1 - awake) * p_start_voltage",
        f"u = a + ({kept_current} + p_current_bias)",
        f"charged = {charged}",
    ]


def _decayed(variable: str, decay: str, integer: bool) -> str:
    """Return the code for what is kept of a variable. The chip truncates it towards zero."""
    if integer:
        return f"sign({variable}) * floor(abs({variable}) * {decay})"
    return f"{variable} * {decay}"


# For each kind, the function that writes a population's code. Its second argument says if the network is integer.
_POPULATION_KINDS: dict[type, Callable[[Any, bool], GroupCode]] = {
    Input: _input_code,
    Graded: _graded_code,
    Integrator: _integrator_code,
    LIF: _lif_code,
}


class Brian2(Backend):
    """Runs on Brian2's NumPy target, which needs no compiler."""

    name = "brian2"
    kinds: ClassVar[frozenset[type]] = frozenset({*_POPULATION_KINDS, Dense, OneToOne, Sparse, Delayed, Conv, STDP})
    later_fields: ClassVar[frozenset[str]] = frozenset({"reset_delay", "start_voltage"})
    max_synapses = 30_000_000

    def missing(self) -> str | None:
        return None if find_spec("brian2") else "Brian2 is not installed: pip install brian2"

    def describe_version(self) -> str:
        return describe_packages("brian2", "numpy")

    def obstacles(self, net: Network) -> list[str]:
        reasons = self.undeclared_kinds(net)
        if net.integer:
            for projection in net.plastic.values():
                reasons.append(f"{projection} learns by the chip's own rule, which only Lava checks")
        for delayed in net.projections:
            is_buffered = isinstance(delayed, STDP) or not net[delayed.source].emits_spikes
            if is_buffered and delayed.longest_delay > _MAX_BUFFERED_DELAY:
                reasons.append(
                    f"{delayed} delays graded values or learned weights by {delayed.longest_delay} steps, "
                    f"and the limit is {_MAX_BUFFERED_DELAY}"
                )
        return reasons

    def run(self, net: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
        parts = list(stages(net, max_projections=_STAGE_PROJECTIONS, max_synapses=_STAGE_SYNAPSES))
        return run_in_stages(self, parts, _run_stage, signals, record, voltages)


def _run_stage(stage: Network, signals: Signals, record: Sequence[str], voltages: bool) -> Trace:
    code = {}
    for name, population in stage.populations.items():
        write_code = _POPULATION_KINDS[type(population)]
        code[name] = write_code(population, stage.integer)
    return Model(stage, code, signals).run(record, voltages)
