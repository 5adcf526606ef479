"""What a conformance check found, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, TypeAlias

from spikerig.models.arrays import Array

Quantity: TypeAlias = Literal["spike", "value", "voltage", "weight"]
Verdict: TypeAlias = Literal["spike-exact", "bounded", "mismatch", "silent", "skipped", "unavailable"]


@dataclass(frozen=True)
class Mismatch:
    """One neuron and step at which a backend differs from the engine. `neuron` counts in C order.

    A learned weight is compared at the last step. It is on the synapse from `source`, a population and its neuron.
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
        at = f" {self.index}" if self.index[1:] else ""
        what = self.quantity + (f" from neuron {self.source[1]} of '{self.source[0]}'" if self.source else "")
        return (
            f"population '{self.population}', sample {self.sample}, step {self.step}, neuron {self.neuron}{at}: "
            f"its {what} is {self.actual:.10g}, and the engine's is {self.expected:.10g}"
        )


@dataclass(frozen=True)
class Diagnosis:
    """Why the first mismatch happened.

    A "tie" is a float voltage within rounding error of the threshold, and anything else is a "fault".
    `at_fault` lists the populations that differ even on the same input; the rest only echo them.
    The voltages are the first neuron's, after any reset, at `steps`. A side that gives none has None.
    """

    cause: Literal["tie", "fault"]
    at_fault: Sequence[str]
    unchecked: Sequence[str]
    steps: Sequence[int]
    expected_voltage: Sequence[float] | None
    actual_voltage: Sequence[float] | None

    def __str__(self) -> str:
        if self.cause == "tie":
            return "It is a rounding tie: the voltage is within float32 error of the threshold."
        unchecked = f" Not checked alone: {', '.join(self.unchecked)}." if self.unchecked else ""
        if not self.at_fault:
            return f"It is a fault, but no population that was checked differs when run alone.{unchecked}"
        return f"It is a fault. These differ even on the same input: {', '.join(self.at_fault)}.{unchecked}"


@dataclass(frozen=True)
class Result:
    """One backend or recording, compared with the engine by `rule`.

    `spikes_compared` counts the engine's spikes, binary and graded, among the neurons that were compared.
    `mismatches` counts neuron-steps and learned weights. `notes` says what was left out.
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

    @property
    def passed(self) -> bool:
        """Whether spikes were compared, and all agreed."""
        return self.verdict in ("spike-exact", "bounded")

    def __str__(self) -> str:
        if self.verdict in ("skipped", "unavailable", "silent"):
            return f"{self.backend}: {self.verdict}. {self.rule}"
        if self.first_mismatch is None:
            n = self.spikes_compared
            weights = f", and {self.weights_compared:,} learned weights agree" if self.weights_compared else ""
            return f"{self.backend}: {self.verdict} over {n:,} spike{'s' * (n > 1)}{weights}."
        summary = f"{self.backend}: {self.mismatches:,} mismatches. The first is in {self.first_mismatch}."
        return f"{summary} {self.diagnosis}" if self.diagnosis else summary


@dataclass(frozen=True)
class Score:
    """A classifier's accuracy at one stage, and the share of its answers that are the first stage's."""

    stage: str
    accuracy: float
    agreement: float


@dataclass(frozen=True)
class Loss:
    """What quantising changed in one population, as a share of the float network's activity there.

    `own` is on the float network's input to it, and `total` includes what it inherits from its sources.
    """

    population: str
    own: float
    total: float


@dataclass(frozen=True)
class Report:
    """The outcome of `conform`."""

    results: Sequence[Result]
    samples: int
    steps: int
    neurons: int
    notes: Sequence[str] = ()
    scores: Sequence[Score] = ()
    quantization: Sequence[Loss] = ()
    # For rasters: the spikes of the first few samples, by peer and population. The engine's are under "".
    excerpts: Mapping[str, Mapping[str, Array]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def conforms(self) -> bool:
        """True only if something was compared, and every comparison passed."""
        return bool(self.results) and all(result.passed for result in self.results)

    def __bool__(self) -> bool:
        return self.conforms

    def __str__(self) -> str:
        return "\n".join(["Conforms." if self.conforms else "Does not conform.", *map(str, self.results), *self.notes])

    def as_dict(self) -> dict[str, Any]:
        """Return the report as JSON-ready data."""
        data = {"conforms": self.conforms, **asdict(replace(self, excerpts={}))}
        del data["excerpts"]
        return data
