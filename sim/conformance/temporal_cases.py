"""The suite's cases for integrators, start voltages, late resets and a delay for each synapse.

Each answer is worked out from the equations of `docs/semantics.md`. `case_parts.py` says how spike trains are written.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.delays import Delayed
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import Dense, OneToOne
from spikerig.models.neurons import LIF, Graded, Input, Integrator, Population
from spikerig.sim.conformance.case_parts import (
    EXPONENT,
    UNIT,
    Case,
    gate,
    integer_case,
    single_neuron,
    spike_train,
    wire,
)
from spikerig.support.arrays import Array


def temporal_cases() -> Iterator[Case]:
    """Yield every case of this module."""
    yield from _integrators()
    yield from _integrators_between_layers()
    yield from _starts_and_late_resets()
    yield from _synaptic_delays()


def _by_neuron(*series: ArrayLike) -> Array:
    """Return one sample, as (1, steps, neurons), from what each neuron emits over the steps."""
    return np.array(series).T[None]


def _trains(text: str) -> Array:
    """Read one sample of several neurons, with a spike train for each."""
    return spike_train(text).transpose(2, 1, 0)


def _integrators() -> Iterator[Case]:
    def case(rule: str, given: str, answer: Array, weights: list[int], exponent: int = EXPONENT, **fields: Any) -> Case:
        """Return a case of one input into integrators, with one of the `weights` for each."""
        populations = {"in": Input((1,)), "out": Integrator((len(weights),), **fields)}
        projection = Dense("in", "out", np.reshape(weights, (-1, 1)), exponent=exponent)
        return integer_case(rule, populations, [projection], spike_train(given), answer)

    yield case("an integrator sums its input", "1.11 .1..", UNIT * spike_train("1123 .111"), [1])

    fading = np.array([128, 96, 72, 54, 40, 30, 22])  # three quarters of 54 and of 30 are 40.5 and 22.5
    answer = _by_neuron(fading, -fading)
    yield case("an integrator's leak rounds towards zero", "1......", answer, [1, -1], voltage_decay=0.75)

    # The current is 192, 160, 144 and 136. The voltage keeps 0, 94, 125 and 133.
    fields: dict[str, Any] = {"voltage_decay": 0.5, "current_decay": 0.5, "current_bias": 64, "voltage_bias": -3}
    yield case("an integrator's current and biases", "1...", _by_neuron([189, 251, 266, 266]), [1], **fields)

    # In the last step the bias acts alone, which shows that the voltage itself was held at the limit.
    rise = 127 * 2**14 - 1024
    rising = np.array([rise, 2 * rise, 3 * rise, 4 * rise, STATE_MAX, STATE_MAX - 1024])
    answer = _by_neuron(rising, -rising)
    yield case("an integrator saturates", "11111.", answer, [127, -127], exponent=14, voltage_bias=[-1024, 1024])

    answer = np.array([[[50], [153], [76]], [[50], [25], [12]]])
    yield case("an integrator's start voltage", ".1. ...", answer, [1], voltage_decay=0.5, start_voltage=100)

    populations = {"in": Input((1,)), "out": Integrator((1,), voltage_decay=0.5, current_decay=0.5)}
    net = Network(populations, [OneToOne("in", "out")], "out")
    yield Case("float: an integrator", net, spike_train("1..."), _by_neuron([1, 1, 0.75, 0.5]))


def _integrators_between_layers() -> Iterator[Case]:
    port = Input((1,))
    halving = Integrator((1,), voltage_decay=0.5)
    # The filter emits 128, 64 and 32, whose sum passes the threshold at the third step.
    yield integer_case(
        "an integrator as a synaptic filter",
        {"in": port, "filter": halving, "out": LIF((1,), threshold=192)},
        [wire("in", "filter"), OneToOne("filter", "out")],
        given=spike_train("1....."),
        answer=spike_train("..1..."),
    )

    # A spike adds twice the input to the adaptation. That must halve twice before the input outweighs it again.
    populations: dict[str, Population] = {"in": port, "adaptation": halving, "out": gate()}
    projections = [
        wire("in", "out"),
        OneToOne("out", "adaptation", 2, exponent=EXPONENT),
        OneToOne("adaptation", "out", -1, delay=1),
    ]
    adapting = integer_case(
        "adaptation, built from an integrator", populations, projections, spike_train("1111111"), spike_train("1..1..1")
    )
    yield adapting

    # In floats, the threshold is raised so that no voltage comes near it.
    net = Network(populations | {"out": LIF((1,), threshold=32, voltage_decay=0)}, projections, "out")
    yield adapting._replace(rule=f"float: {adapting.rule}", net=net)


def _starts_and_late_resets() -> Iterator[Case]:
    in_float: dict[str, Any] = {"integer": False, "exponent": 0}
    given = "111111 11...."
    answer = ".1..1. .1...."
    yield single_neuron("start voltage", given, answer, threshold=2 * UNIT, start_voltage=UNIT)
    yield single_neuron("float: start voltage", given, answer, 0.4, start_voltage=0.5, **in_float)

    # In quarters of the threshold, the voltage is 5, 3.5, 6.75 and 4.375. A reset at once would make the second 5.5.
    # The second sample shows that the first one's last reset is not carried over.
    given = "1111 1..."
    answer = "1.11 1..."
    late: dict[str, Any] = {"reset": "subtract", "reset_delay": True, "voltage_decay": 0.5}
    yield single_neuron("subtraction one step late", given, answer, 5, threshold=4 * UNIT, **late)
    yield single_neuron("float: subtraction one step late", given, answer, 1.25, **late, **in_float)


def _synaptic_delays() -> Iterator[Case]:
    pair = Input((2,))
    delayed = Delayed.from_dense("in", "out", [[1, 1], [1, 1]], delays=[[1, 3], [4, 0]], exponent=EXPONENT)
    # The first sample's last spike is still on its way when the sample ends, and must not reach the second.
    given = np.concatenate([_trains("1....1 ..1..."), _trains("...... ......")])
    answer = np.concatenate([_trains(".1...1 ..1.1."), _trains("...... ......")])
    rule = "a delay for each synapse"
    yield integer_case(rule, {"in": pair, "out": gate((2,))}, [delayed], given, answer)
    yield Case(f"float: {rule}", Network({"in": pair, "out": LIF((2,))}, [delayed], "out"), given, answer)

    ring = Delayed.from_dense("out", "out", [[0, 1], [1, 0]], delays=[[0, 3], [1, 0]], exponent=EXPONENT)
    yield integer_case(
        f"{rule}, in a cycle",
        {"in": pair, "out": gate((2,))},
        [wire("in", "out"), ring],
        given=_trains("1...... ......."),
        answer=_trains("1...1.. .1...1."),
    )
    yield integer_case(
        f"{rule}, of graded values",
        {"in": Input((1,), kind="values", low=0, high=9), "out": Graded((2,))},
        [Delayed.from_dense("in", "out", [[2], [3]], delays=[[0], [2]])],
        given=spike_train("3102"),
        answer=_trains("62.4 ..93"),
    )
