"""What a conformance check found, as plain data.

A *peer* is a backend or a recording that is compared with the engine, which is this project's own simulator.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeAlias

from spikerig.models.ir.readout import READOUTS
from spikerig.sim.conformance.agreement import Agreement
from spikerig.sim.conformance.evidence import Subject, now
from spikerig.sim.conformance.excerpts import Excerpt
from spikerig.support.printout import Line, Part, Printable, Table
from spikerig.support.text import counted

Quantity: TypeAlias = Literal["spike", "value", "voltage", "weight"]
Verdict: TypeAlias = Literal[
    "spike-exact", "bounded", "sampled", "mismatch", "incomplete", "silent", "skipped", "unavailable"
]


@dataclass(frozen=True)
class Mismatch:
    """One neuron and step at which a peer differs from the engine.

    Attributes:
        neuron: The neuron's number in its population, in C order.
        index: The same, as an index into the population's shape.
        quantity: What differs. A learned weight is compared at the last step.
        expected: The engine's value.
        actual: The peer's value.
        source: For a weight, the population and the neuron that its synapse comes from.
    """

    population: str
    sample: int
    step: int
    neuron: int
    index: tuple[int, ...]
    quantity: Quantity
    expected: float
    actual: float
    source: tuple[str, int] | None = None

    def __str__(self) -> str:
        at = f" {self.index}" if len(self.index) > 1 else ""
        what: str = self.quantity
        if self.source:
            source_population, source_neuron = self.source
            what += f" from neuron {source_neuron} of '{source_population}'"
        return (
            f"population '{self.population}', sample {self.sample}, step {self.step}, neuron {self.neuron}{at}: "
            f"its {what} is {self.actual:.10g}, and the engine's is {self.expected:.10g}"
        )


@dataclass(frozen=True)
class Diagnosis:
    """Why the first mismatch happened.

    A "tie" is a float voltage within rounding error of the threshold, and anything else is a "fault".
    `at_fault` lists the populations that differ even on the same input; the rest only inherit a difference.
    The voltages are those of the neuron that differs first, after any reset, at `steps`: expected by the engine, and
    actual on the peer. A side that gives no voltages has None. `threshold` is that neuron's, if it has one.
    """

    cause: Literal["tie", "fault"]
    at_fault: Sequence[str]
    unchecked: Sequence[str]
    steps: Sequence[int]
    expected_voltage: Sequence[float] | None
    actual_voltage: Sequence[float] | None
    threshold: float | None = None

    def __str__(self) -> str:
        if self.cause == "tie":
            return "It is a rounding tie: the voltage is within float32 error of the threshold."
        unchecked = f" Not checked alone: {', '.join(self.unchecked)}." if self.unchecked else ""
        if not self.at_fault:
            return f"It is a fault, but no population that was checked differs when run alone.{unchecked}"
        return f"It is a fault. These differ even on the same input: {', '.join(self.at_fault)}.{unchecked}"


@dataclass(frozen=True)
class Result:
    """One peer, compared with the engine. `docs/conformance.md` explains the verdicts.

    Attributes:
        backend: The peer's name.
        rule: A sentence that says what had to hold, or why nothing could be compared.
        spikes_compared: The engine's spikes, binary and graded, among the neurons that were compared.
        mismatches: How many neuron-steps and learned weights differ.
        notes: What was left out.
        tolerance: The widest relative tolerance that a float value was given, or 0 if all had to be equal.
        partial: Whether any neurons or learned weights were left out.
    """

    backend: str
    verdict: Verdict
    rule: str
    spikes_compared: int = 0
    neurons_compared: int = 0
    mismatches: int = 0
    first_mismatch: Mismatch | None = None
    diagnosis: Diagnosis | None = None
    notes: Sequence[str] = ()
    seconds: float = 0.0
    weights_compared: int = 0
    voltages_compared: int = 0
    tolerance: float = 0.0
    partial: bool = False

    @property
    def passed(self) -> bool:
        """Whether spikes were compared, all agreed, and nothing that was asked for is missing."""
        return self.verdict in ("spike-exact", "bounded", "sampled")

    @property
    def summary(self) -> str:
        """The verdict with its evidence, but without the notes."""
        if self.first_mismatch:
            found = f"{self.backend}: {self.mismatches:,} mismatches. The first is in {self.first_mismatch}."
            return f"{found} {self.diagnosis}" if self.diagnosis else found
        if not self.passed:
            return f"{self.backend}: {self.verdict}. {self.rule}"
        compared = [counted(self.spikes_compared, "spike")]
        if self.voltages_compared:
            compared.append(counted(self.voltages_compared, "voltage"))
        if self.weights_compared:
            compared.append(counted(self.weights_compared, "learned weight"))
        verdict = f"{self.backend}: {self.verdict} over {' and '.join(compared)}."
        return f"{verdict} {tolerance_rule(self.tolerance)}" if self.tolerance else verdict

    def __str__(self) -> str:
        return "\n  ".join([self.summary, *self.notes])


def tolerance_rule(tolerance: float) -> str:
    """State the tolerance on float values."""
    return f"Each float value is within {tolerance:g} of the size of its own terms."


@dataclass(frozen=True)
class Score:
    """A classifier's accuracy at one stage, and the share of its answers that equal the first stage's.

    The stages are the float network, the quantised one, and then each peer. By the readout rule "each", the accuracy
    is over the steps that have a label.
    """

    stage: str
    accuracy: float
    agreement: float


@dataclass(frozen=True)
class Loss:
    """What quantising changed in one population, as a share of the float network's activity there.

    `own` is the change when the population is given the float network's input to it. `total` is the change when the
    whole integer network runs, so it includes errors from upstream.
    """

    population: str
    own: float
    total: float


@dataclass(frozen=True, repr=False)
class Report(Printable):
    """The outcome of `conform`. It is true if it `conforms`, and prints as its `text` and a table of the results.

    Attributes:
        results: One result for each peer.
        samples: The number of samples in the input.
        steps: The number of steps in each.
        neurons: The number of neurons in the network.
        notes: What a reader must know about the check as a whole.
        scores: The accuracy at each stage, if labels were given.
        quantization: What quantising changed in each population, if the float network was given.
        excerpts: Some spikes for rasters, by peer: around its first mismatch, or else the first. The engine's own are
            under "".
        omits_checks: Whether whole rules or peers were left out, which `notes` then names.
        readout: The readout rule by which `scores` and `agreement` were measured.
        agreement: How often the integer network answers as the float one does, if that was given.
        subject: The hashes of the network and its input, and the network's bits and layers. A suite has none.
        versions: The software behind the engine and behind each peer that was available, by name.
        date: When the check ended, in UTC and in the form of ISO 8601.
    """

    results: Sequence[Result]
    samples: int
    steps: int
    neurons: int
    notes: Sequence[str] = ()
    scores: Sequence[Score] = ()
    quantization: Sequence[Loss] = ()
    excerpts: Mapping[str, Excerpt] = field(default_factory=dict, repr=False, compare=False)
    omits_checks: bool = False
    readout: str = "sum"
    agreement: Agreement | None = None
    subject: Subject | None = None
    versions: Mapping[str, str] = field(default_factory=dict, compare=False)
    date: str = field(default_factory=now, compare=False)

    @property
    def conforms(self) -> bool:
        """True only if something was compared, every comparison passed, and any minimum agreement was reached."""
        agrees = self.agreement is None or self.agreement.passed
        return agrees and bool(self.results) and all(result.passed for result in self.results)

    @property
    def partial(self) -> bool:
        """Whether any neurons, learned weights, rules or peers were left out."""
        return self.omits_checks or any(result.partial for result in self.results)

    @property
    def headline(self) -> str:
        """The verdict in a few words, with which every form of the report begins or ends."""
        if not self.conforms:
            return "Does not conform"
        return "Conforms as far as it was compared" if self.partial else "Conforms"

    def including(self, others: Mapping[str, Report]) -> Report:
        """Return one report with the results and the notes of further networks too, each under its name."""
        results = list(self.results)
        notes = list(self.notes)
        versions = dict(self.versions)
        for name, other in others.items():
            versions |= other.versions
            results += [replace(result, backend=f"{result.backend}: {name}") for result in other.results]
            notes += [f"{name}: {note}" for note in other.notes]
        omits_checks = self.omits_checks or any(other.omits_checks for other in others.values())
        return replace(self, results=results, notes=notes, omits_checks=omits_checks, versions=versions)

    def __bool__(self) -> bool:
        return self.conforms

    @property
    def text(self) -> str:
        """The whole outcome in sentences: the headline, each peer's verdict, and the notes."""
        agreement = [str(self.agreement)] if self.agreement else []
        return "\n".join([f"{self.headline}.", *map(str, self.results), *agreement, *self.notes])

    def printout(self) -> list[Part]:
        """Return the `text`, then a table of the results, and one of any accuracies."""
        parts: list[Part] = [Line(self.text)]
        if self.results:
            parts.append(self.results_table().shortened())
        if self.scores:
            parts.append(self.scores_table())
        return parts

    def results_table(self) -> Table:
        """Tabulate each peer's verdict, and how much was compared."""
        rows = [
            [result.backend, result.verdict, result.neurons_compared, result.spikes_compared, result.mismatches]
            for result in self.results
        ]
        return Table(["Against", "Verdict", ">Neurons", ">Spikes", ">Mismatches"], rows)

    def scores_table(self) -> Table:
        """Tabulate the accuracy at each stage."""
        rows = [(score.stage, f"{score.accuracy:.2%}", f"{score.agreement:.2%}") for score in self.scores]
        title = f"On {self.samples:,} samples, by {READOUTS[self.readout]}"
        return Table([title, ">Accuracy", ">Same answer as the first"], rows)

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON-ready data."""
        data = {"conforms": self.conforms, "partial": self.partial, **asdict(replace(self, excerpts={}))}
        del data["excerpts"], data["omits_checks"]
        data["agreement"] = self.agreement.as_dict() if self.agreement else None
        if self.subject:
            data["subject"]["layers"] = [layer._asdict() for layer in self.subject.layers]
        return data
