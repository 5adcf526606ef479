"""How often an integer network answers as the float network that it was quantised from. That needs no labels.

The *readout rule* turns the output over time into a *score* for each output neuron, and the neuron with the greatest
score is the *answer*. Answers alone can agree without meaning anything: an output of one neuron always gives the same
one, and so does a silent output. So the error of the scores is measured too.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from spikerig.models.ir.network import Network
from spikerig.models.ir.readout import READOUTS, scores
from spikerig.sim.backend import bytes_of
from spikerig.sim.engine import Engine
from spikerig.sim.signals import Inputs, encode_port, random_inputs
from spikerig.sim.streaming import PIECE, Job
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError
from spikerig.support.text import counted

# Where the samples came from: the user gave them, the quantiser was calibrated on them too, or they were drawn.
MeasuredOn: TypeAlias = Literal["given", "calibration", "random"]

_RANDOM_SAMPLES = 16
_CAVEATS: dict[str, str] = {
    "calibration": "The quantiser was calibrated on these samples or some of them, so others may agree less.",
    "random": "These samples are random, so the agreement on real ones may differ.",
}


@dataclass(frozen=True)
class Agreement:
    """How closely an integer network follows the float one. It prints as a few sentences.

    Attributes:
        readout: The readout rule by which both networks answered.
        samples: The number of samples.
        answers: The number of answers that were compared. By the rule "each", a sample has one for every step.
        same: How many of them are equal.
        undecided: In how many of them the float network gave all of its output neurons the same score.
        share: `same` as a share of `answers`. It is None for an output of one neuron, which has no choice of answer.
        relative_error: The root mean square of the difference in the scores, over that of the float network's scores.
            It is None if those are all zero.
        answer_varies: Whether the float network gave more than one answer.
        measured_on: Where the samples came from.
        minimum: The least share that passes, if this is a check.
    """

    readout: str
    samples: int
    answers: int
    same: int
    undecided: int
    share: float | None
    relative_error: float | None
    answer_varies: bool
    measured_on: MeasuredOn = "given"
    minimum: float | None = None

    @property
    def failure(self) -> str | None:
        """Why the check fails, or None if it passes or there is no `minimum`.

        If the float network's answer never varies, any constant would agree with it. The relative error must then be
        at most `1 - minimum` as well.
        """
        if self.minimum is None:
            return None
        if self.share is not None and self.share < self.minimum:
            return f"The agreement is below the minimum of {self.minimum:.2%}."
        if self.answer_varies:
            return None
        if self.relative_error is None:
            return "The minimum agreement cannot be shown on this input: use one to which the network responds."
        if self.relative_error > 1 - self.minimum:
            return f"With only one answer to compare, the error must be at most {1 - self.minimum:.2%}, and it is more."
        return None

    @property
    def passed(self) -> bool:
        """Whether the agreement reaches its `minimum`. Without one, it does."""
        return self.failure is None

    def as_dict(self) -> dict[str, Any]:
        """Return the agreement as JSON-ready data."""
        return {**asdict(self), "passed": self.passed}

    def __str__(self) -> str:
        sentences = [self._describe_answers(), self._describe_error(), _CAVEATS.get(self.measured_on), self.failure]
        return " ".join(sentence for sentence in sentences if sentence)

    def _describe_answers(self) -> str:
        rule = READOUTS[self.readout]
        if self.share is None:
            samples = counted(self.samples, "sample")
            return f"The output is one neuron, so only its score can be compared, on {samples} by {rule}."
        total = counted(self.answers, "step" if self.readout == "each" else "sample")
        text = f"The integer network answers as the float one does on {self.same:,} of {total}"
        text += f" ({self.share:.2%}), by {rule}."
        if self.undecided:
            text += f" In {self.undecided:,} of them, the float network's output neurons all tie."
        if not self.answer_varies:
            text += " The float network's answer never varies here, so that shows little."
        return text

    def _describe_error(self) -> str:
        if self.relative_error is None:
            return "The float network's scores are all zero."
        return f"The relative error of the output's scores is {self.relative_error:.2%}."


class AgreementCounter:
    """Adds up an `Agreement`, some samples at a time. It takes the arguments of `agreement`, and checks them."""

    def __init__(
        self, float_net: Network, integer_net: Network, measured_on: MeasuredOn, minimum: float | None
    ) -> None:
        check_minimum(minimum)
        _check_pair(float_net, integer_net)
        self._net = integer_net
        self._measured_on = measured_on
        self._minimum = minimum
        self._samples = 0
        self._answers = 0
        self._same = 0
        self._undecided = 0
        self._float_answers: set[int] = set()
        self._squared_error = 0.0
        self._squared_scores = 0.0

    def add(self, float_output: Array, integer_output: Array, lengths: Array) -> None:
        """Count some samples of the given `lengths`, from what each output emitted, as (samples, steps, *shape)."""
        float_scores = scores_by_answer(float_output, self._net.readout, lengths)
        integer_scores = scores_by_answer(integer_output, self._net.readout, lengths)
        float_answers = float_scores.argmax(axis=-1)
        self._samples += len(lengths)
        self._answers += float_answers.size
        self._same += int((float_answers == integer_scores.argmax(axis=-1)).sum())
        self._undecided += int((np.ptp(float_scores, axis=-1) == 0).sum())
        self._float_answers.update(np.unique(float_answers).tolist())

        difference = integer_scores / activity_gain(self._net, self._net.output) - float_scores
        self._squared_error += float(np.square(difference).sum())
        self._squared_scores += float(np.square(float_scores).sum())

    def result(self) -> Agreement:
        """Return what has been counted."""
        has_choice = self._net[self._net.output].size > 1
        return Agreement(
            readout=self._net.readout,
            samples=self._samples,
            answers=self._answers,
            same=self._same,
            undecided=self._undecided if has_choice else 0,
            share=self._same / self._answers if has_choice else None,
            relative_error=math.sqrt(self._squared_error / self._squared_scores) if self._squared_scores else None,
            answer_varies=len(self._float_answers) > 1,
            measured_on=self._measured_on,
            minimum=self._minimum,
        )


def agreement(
    float_net: Network,
    integer_net: Network,
    x: Inputs | None = None,
    *,
    lengths: ArrayLike | None = None,
    minimum: float | None = None,
    calibrated: bool = False,
    seed: int = 0,
) -> Agreement:
    """Run both networks on the engine, and say how often they give the same answer, by `integer_net`'s readout rule.

    Args:
        float_net: The network before quantising.
        integer_net: The network after it.
        x: Samples, as for `spikerig.run`. Without any, some are drawn from the input's range, and the result says so.
        lengths: Each sample's own number of steps, if `x` is padded. The steps after those do not count.
        minimum: The least share that passes, from 0 to 1. With it, the result's `passed` can be false.
        calibrated: Whether the quantiser was calibrated on `x`. The result then says so.
        seed: Fixes the samples that are drawn.

    Example:
        >>> found = agreement(net, spikerig.quantize(net), x, minimum=0.95)
        >>> assert found.passed, found
    """
    counter = AgreementCounter(float_net, integer_net, origin_of(x, calibrated), minimum)
    if x is None:
        x = random_inputs(integer_net, _RANDOM_SAMPLES, seed)
    job = Job(integer_net, x)
    own_lengths = as_lengths(lengths, job)
    sample_bytes = bytes_of(float_net, [*float_net.inputs, float_net.output], voltages=False, n_steps=job.n_steps)
    samples_at_once = max(PIECE // sample_bytes, 1)
    for first in progress.track(range(0, job.n_samples, samples_at_once), "Comparing with the float network"):
        samples = slice(first, first + samples_at_once)
        inputs = {name: values[samples] for name, values in job.inputs.items()}
        counter.add(_output(float_net, inputs), _output(integer_net, inputs), own_lengths[samples])
    return counter.result()


def scores_by_answer(output: Array, readout: str, lengths: Array) -> Array:
    """Return the scores behind each answer, as (answers, neurons). A sample counts only up to its own length.

    By the rule "each", every step has a row, and the samples follow each other.
    """
    by_sample = [scores(sample[None, :length], readout) for sample, length in zip(output, lengths, strict=True)]
    return np.concatenate([each.reshape(-1, each.shape[-1]) for each in by_sample], dtype=float)


def as_lengths(lengths: ArrayLike | None, job: Job) -> Array:
    """Return each sample's number of steps, which by default is all that the job has."""
    if lengths is None:
        return np.full(job.n_samples, job.n_steps)
    lengths = np.asarray(lengths)
    is_one_for_each = lengths.shape == (job.n_samples,) and lengths.dtype.kind in "iu"
    if not is_one_for_each or lengths.min() < 1 or lengths.max() > job.n_steps:
        raise InputError(f"The lengths must be {job.n_samples} whole numbers of steps, each from 1 to {job.n_steps}.")
    return lengths


def origin_of(x: Inputs | None, calibrated: bool) -> MeasuredOn:
    """Say where the samples come from, given the arguments of `agreement`."""
    if x is None:
        return "random"
    return "calibration" if calibrated else "given"


def check_minimum(minimum: float | None) -> None:
    """Refuse a minimum agreement that is not a share."""
    if minimum is not None and not 0 <= minimum <= 1:
        raise InputError(f"The minimum agreement is a share from 0 to 1, such as 0.95, not {minimum:g}.")


def activity_gain(net: Network, name: str) -> float:
    """Return how many times larger a population's activity is in the integer `net` than in the float network."""
    neurons = net.neurons[name]
    return 1.0 if neurons.emits_spikes else neurons.gain


def _check_pair(float_net: Network, integer_net: Network) -> None:
    """Refuse two networks whose inputs or outputs differ. Quantising may add or remove the populations between."""

    def ends(net: Network) -> tuple[object, ...]:
        return {name: port.shape for name, port in net.inputs.items()}, net[net.output].shape

    if float_net.integer or not integer_net.integer or ends(float_net) != ends(integer_net):
        raise InputError("The float network is not the one that this network was quantised from.")


def _output(net: Network, inputs: dict[str, Array]) -> Array:
    signals = {name: encode_port(net, name, values) for name, values in inputs.items()}
    return Engine().run(net, signals, [net.output], voltages=False).activity[net.output]
