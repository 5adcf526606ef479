"""The cases of the qualifying suite: tiny networks that each test one rule of `docs/semantics.md`.

Each answer is worked out from the equations, so no simulator's result is taken on trust. Spike trains are
written as text: "1..1 .1.." is two samples of four steps, in which a dot is 0. `temporal_cases.py` has further cases.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from spikerig.models.ir.network import Network
from spikerig.models.ir.plasticity import STDP
from spikerig.models.ir.projections import Conv, Dense, OneToOne, Sparse
from spikerig.models.neurons import LIF, Graded, Input, Population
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
from spikerig.sim.conformance.temporal_cases import temporal_cases


def cases() -> Iterator[Case]:
    """Yield every case."""
    yield from _integer_neurons()
    yield from _float_neurons()
    yield from _matrices()
    yield from _images()
    yield from _timing()
    yield from _graded_values()
    yield _residual_block()
    yield from _fan_out_in_a_cycle()
    yield _second_current()
    yield from _learning()
    yield from temporal_cases()


def _integer_neurons() -> Iterator[Case]:
    relay: dict[str, Any] = {"threshold": 0, "voltage_decay": 0}
    yield single_neuron("input at the first and the last step", "1..1", "1..1", **relay)
    yield single_neuron("fires above the threshold, not at it", "111111", "..1..1", threshold=2 * UNIT)
    yield single_neuron("resets to zero", "111111", ".1.1.1", 3, threshold=4 * UNIT)
    yield single_neuron("each sample starts from rest", "111.. 1.... ..111", "..1.. ..... ....1", threshold=2 * UNIT)
    yield single_neuron("voltage leak", "1.1.11", ".....1", 8, threshold=11 * UNIT, voltage_decay=0.5)
    # One step's leak takes a voltage of 128 to 64.03, and one of -85 to -42.52. The chip truncates both towards zero,
    # and rounding either one the other way changes a spike.
    slow: dict[str, Any] = {"voltage_decay": 2049 / 4096}
    yield single_neuron("a leak rounds a positive voltage down", "11.11", "....1", threshold=192, **slow)
    yield single_neuron("a leak rounds a negative voltage up", "1...", ".111", -1, threshold=0, voltage_bias=43, **slow)
    yield single_neuron("synaptic current", "1.....", "..1...", 8, threshold=13 * UNIT, current_decay=0.5)
    yield single_neuron("voltage bias", "......", "..1..1", threshold=2 * UNIT, voltage_bias=UNIT)
    yield single_neuron("current bias", ".....", "..1.1", threshold=12 * UNIT, current_bias=4 * UNIT, current_decay=0.5)
    # Without saturation, the voltage would sink further, and would take 2 steps longer to come back.
    given = "1" * 6 + "." * 17
    answer = "." * 22 + "1"
    yield single_neuron("voltage saturates", given, answer, -127, exponent=14, threshold=0, voltage_bias=500_096)
    yield single_neuron("refractory period", "1111111", "1..1..1", refractory=2, threshold=0)
    yield single_neuron("reset by subtraction", "111111", ".111.1", 3, threshold=4 * UNIT - 1, reset="subtract")
    yield single_neuron("reset to a voltage", "1111111", ".1...1.", threshold=UNIT, reset_voltage=-2 * UNIT)
    yield single_neuron("delay", "1.1...", "...1.1", delay=3, **relay)
    yield single_neuron("delay lines start empty", "..11 1...", ".... ..1.", delay=2, **relay)
    yield single_neuron("a delay of 63 steps", "1" + "." * 64, "." * 63 + "1.", delay=63, **relay)
    yield single_neuron("a delay of 64 steps", "1" + "." * 65, "." * 64 + "1.", delay=64, **relay)
    yield single_neuron("recurrence", "1...... .1.....", "1..1..1 .1..1..", feedback=1, feedback_delay=3, **relay)


def _float_neurons() -> Iterator[Case]:
    def single(rule: str, *args: Any, **neuron: Any) -> Case:
        return single_neuron(f"float: {rule}", *args, integer=False, exponent=0, **neuron)

    yield single("fires above the threshold", "111111", "..1..1", 0.5)
    yield single("fires at the threshold, if inclusive", "111111", ".1.1.1", 0.5, inclusive=True)
    yield single("voltage leak", "1.1.11", ".....1", 0.75, voltage_decay=0.5)
    yield single("synaptic current", "1.....", "..1...", 0.6, current_decay=0.5)
    yield single("refractory period drops input", "11111111", ".1...1..", 0.6, refractory=2)
    yield single("current flows while refractory", "1...", "1.1.", 4.4, refractory=1, current_decay=0.5)
    yield single("reset by subtraction", "111111", ".11.11", 0.7, reset="subtract")
    yield single("recurrence through a current", "1...", "1111", 1.2, feedback=0.6, current_decay=0.5, voltage_decay=0)


def _matrices() -> Iterator[Case]:
    port = Input((3,))
    each_in_turn = np.eye(3, dtype=int)[None]
    yield integer_case(
        "dense weights, odd and signed",
        {"in": port, "out": gate((2,))},
        [Dense("in", "out", [[1, -1, 3], [-1, 3, 1]], exponent=EXPONENT)],
        given=each_in_turn,
        answer=[[[1, 0], [0, 1], [1, 1]]],
    )
    yield integer_case(
        "sparse weights",
        {"in": port, "out": gate((3,))},
        [Sparse("in", "out", [1, 1], pre=np.array([0, 2]), post=np.array([1, 0]), exponent=EXPONENT)],
        given=each_in_turn,
        answer=[[[0, 1, 0], [0, 0, 0], [1, 0, 0]]],
    )
    one_more_each_step = np.tri(3, dtype=int)[None]
    yield integer_case(
        "a threshold for each neuron",
        {"in": port, "out": gate((3,), above=[0, 1, 2])},
        [Dense("in", "out", np.ones((3, 3)), exponent=EXPONENT)],
        given=one_more_each_step,
        answer=one_more_each_step,
    )


def _images() -> Iterator[Case]:
    port = Input((1, 3, 4))
    dot = np.zeros((1, 1, 1, 3, 4), int)
    dot[..., 1, 2] = 1
    yield integer_case(
        "a kernel's orientation",
        {"in": port, "out": gate((1, 2, 2))},
        [Conv("in", "out", [[[[1, 1, 0], [0, 0, 0]]]], exponent=EXPONENT)],
        given=dot,
        answer=[[[[[0, 0], [0, 1]]]]],
    )
    yield integer_case(
        "stride, padding and dilation",
        {"in": port, "out": gate((1, 3, 2))},
        [Conv("in", "out", [[[[0, 0], [1, 0]]]], exponent=EXPONENT, stride=(1, 2), padding=(1, 0), dilation=(2, 1))],
        given=dot,
        answer=[[[[[0, 1], [0, 0], [0, 0]]]]],
    )
    yield integer_case(
        "grouped convolution",
        {"in": Input((2, 1, 1)), "out": gate((4, 1, 1))},
        [Conv("in", "out", np.ones((4, 1, 1, 1)), groups=2, exponent=EXPONENT)],
        given=np.reshape([0, 1], (1, 1, 2, 1, 1)),
        answer=np.reshape([0, 0, 1, 1], (1, 1, 4, 1, 1)),
    )
    yield integer_case(
        "flattening is in C order",
        {"in": port, "out": gate()},
        [Dense("in", "out", [np.arange(12) == 6], exponent=EXPONENT)],  # the dot is pixel 6
        given=np.concatenate([dot, 1 - dot], axis=1),
        answer=spike_train("1."),
    )


def _timing() -> Iterator[Case]:
    port = Input((1,))
    yield integer_case(
        "paths of unequal depth meet in step",
        {"in": port, "a": gate(), "out": gate(above=1)},
        [wire("in", "a"), wire("a", "out"), wire("in", "out")],
        given=spike_train("1.1."),
        answer=spike_train("1.1."),
    )
    always_firing = LIF((1,), threshold=0, voltage_bias=UNIT)
    yield integer_case(
        "nothing fires before step 0",
        {"in": port, "a": gate(), "b": always_firing, "out": gate()},
        [wire("in", "a"), wire("a", "b"), wire("b", "out", delay=2)],
        given=spike_train("1... ...."),
        answer=spike_train("..11 ..11"),
    )
    for delay, answer in ((2, "1.1.1"), (1, "11111")):
        yield integer_case(
            f"a cycle of two projections with a delay of {delay}",
            {"in": port, "a": gate(), "out": gate()},
            [wire("in", "a"), wire("a", "out"), wire("out", "a", delay)],
            given=spike_train("1...."),
            answer=spike_train(answer),
        )


def _graded_values() -> Iterator[Case]:
    port = Input((1,), kind="values", low=0, high=9)
    yield integer_case(
        "graded input",
        {"in": port, "out": gate(above=4)},
        [wire("in", "out")],
        given=spike_train("4590"),
        answer=spike_train(".11."),
    )
    yield integer_case(
        "graded sum and bias",
        {"in": port, "out": Graded((1,), bias=-4)},
        [OneToOne("in", "out", 3)],
        given=spike_train("013"),
        answer=[[[-4], [-1], [5]]],
    )
    yield integer_case(
        "rectified sum",
        {"in": port, "out": Graded((1,), bias=-4, rectify=True)},
        [OneToOne("in", "out", 3)],
        given=spike_train("013"),
        answer=spike_train("..5"),
    )
    yield integer_case(
        "delayed graded values",
        {"in": port, "a": Graded((1,)), "out": Graded((1,))},
        [OneToOne("in", "a", 2), OneToOne("a", "out", delay=2)],
        given=spike_train("3102"),
        answer=spike_train("..62"),
    )


def _residual_block() -> Case:
    """The layers of a SEW ResNet, wide enough for the engine to run them as one stack, with dot products."""
    shape = (16, 2, 3)
    populations: dict[str, Population] = {
        "in": Input((1, 2, 3)),
        "stem": LIF(shape, threshold=0, voltage_decay=0),
        "block": LIF(shape, threshold=UNIT),
        "out": Graded(shape),
    }
    to_even_channels = np.reshape(np.arange(16) % 2 == 0, (16, 1, 1, 1))
    # Each channel of the block reads the one before it, a pixel to the left.
    shift = np.zeros((16, 16, 1, 3))
    shift[:, :, 0, 0] = np.eye(16, k=-1)
    projections = [
        Conv("in", "stem", to_even_channels.astype(int), exponent=EXPONENT),
        Conv("stem", "block", shift, padding=(0, 1), exponent=EXPONENT),
        OneToOne("stem", "out"),
        OneToOne("block", "out", 2),
    ]
    given = np.zeros((1, 4, 1, 2, 3), int)
    given[0, :, 0, 1, 0] = 1
    answer = np.zeros((1, 4, *shape), int)
    answer[0, :, 0::2, 1, 0] = 1  # the stem, at every step
    answer[0, 1::2, 1::2, 1, 1] = 2  # the block, which needs two spikes to fire
    return Case(
        "a residual block of convolutions", Network(populations, projections, "out", integer=True), given, answer
    )


def _fan_out_in_a_cycle() -> Iterator[Case]:
    """Neuron i excites neuron i + 1 two steps later, and inhibits all the others."""
    size = 40
    populations: dict[str, Population] = {"in": Input((size,)), "out": LIF((size,), threshold=0)}
    weight = 3 * np.eye(size, k=-1) - 1
    dense = Dense("out", "out", weight, delay=2, exponent=EXPONENT)
    sparse = Sparse.from_matrix("out", "out", weight, delay=2, exponent=EXPONENT)
    given = np.zeros((1, 5, size), int)
    given[0, 0, 3] = 1
    given[0, 2, 9] = 1  # it arrives with the inhibition, and is cancelled
    answer = np.zeros((1, 5, size), int)
    answer[0, [0, 2, 4], [3, 4, 5]] = 1
    for label, onwards in (("dense", dense), ("sparse", sparse)):
        net = Network(populations, [OneToOne("in", "out", exponent=EXPONENT), onwards], "out", integer=True)
        yield Case(f"{label}, delayed recurrence", net, given, answer)


def _second_current() -> Case:
    """The graded unit emits 0.6, 0.3 and 0.15, whose sum passes the threshold of 1 at the third step."""
    populations: dict[str, Population] = {"in": Input((1,)), "slow": Graded((1,)), "out": LIF((1,))}
    projections = [OneToOne("in", "slow", 0.6), OneToOne("slow", "slow", 0.5, delay=1), OneToOne("slow", "out")]
    net = Network(populations, projections, "out")
    return Case("float: a graded unit that feeds itself", net, spike_train("1....."), spike_train("..1..."))


def _learning() -> Iterator[Case]:
    """A teacher makes the neuron fire once, and the last input spike then shows what the synapse has learned."""

    def case(rule: str, weight: float, pupil: str, teacher: str, answer: str) -> Case:
        synapse = STDP("in", "out", [weight], pre=np.array([0]), post=np.array([0]), limit=2, rate=0.2, mu=0)
        populations: dict[str, Population] = {"in": Input((2,)), "out": LIF((1,), voltage_decay=0)}
        net = Network(populations, [synapse, Dense("in", "out", [[0, 2]], delay=1)], "out")
        given = np.concatenate([spike_train(pupil), spike_train(teacher)], axis=2)
        return Case(f"float: {rule}", net, given, spike_train(answer))

    # The limit times the rate is 0.4, and tau is 20 steps. The weight must exceed 1 to make the neuron fire.
    # The pair adds 0.4 exp(-3/20) = 0.34, and the last spike takes 0.4 exp(-36/20) = 0.07, which leaves 1.18.
    pause = "." * 36
    yield case("STDP strengthens pre before post", 0.9, f"1..{pause}1.", f".1.{pause}..", f"..1{pause}.1")
    # The spike takes 0.4 exp(-1/20) = 0.38 from the weight before it is sent, which leaves 0.72.
    yield case("STDP weakens post before pre", 1.1, "...1..", "1.....", ".1....")
