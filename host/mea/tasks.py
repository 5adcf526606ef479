"""What a culture is asked to do, and the trials that this takes.

An `Experiment` says what to do, and a `Task` supplies its trials. There are three tasks: a logic gate on a culture,
a gate on trials that were recorded before, and a *pool*, which gives the rows of a table to a culture.

A trial gives one *pattern*: an array of (slots, channels), which says where a pulse goes in each short *slot* of time.
A *readout* is a linear classifier of the evoked spike counts, and is fitted in a *calibration*. A *probe* is a trial
that serves only to tell cells from artefacts. If a table has more columns than the stimulator has channels, a row is
sent in several *turns*, one after another.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.impute import SimpleImputer

from spikerig.host.mea.calibration import MIN_TRIALS, Labels, n_training
from spikerig.host.mea.screening import UNSCREENED_LOG, UNSCREENED_TRIALS, Screening, screen
from spikerig.host.mea.spontaneous import Spontaneous, listen
from spikerig.host.mea.trials import Response, Subject, TrialKind, Trials, gate_bits, gate_classes
from spikerig.support import progress
from spikerig.support.arrays import Array, as_count
from spikerig.support.errors import InputError

# Each gate's answer to the input bits 00, 01, 10 and 11.
GATES: Labels = {"and": (0, 0, 0, 1), "or": (0, 1, 1, 1), "xor": (0, 1, 1, 0)}
MAX_TRIALS = 100_000
_BLOCK_TRIALS = 16  # between two looks for drift
_PROBE_REPEATS = 32  # of each pattern
_MIN_ROWS = math.ceil(MIN_TRIALS * 3 / 2)  # so that two thirds of them make a calibration
_MAX_ROWS = 10_000
_MAX_CLASSES = 50
_MAX_PULSES = 5  # the pulses that stand for a column's highest value
_MAX_TURNS = 8  # for one row


@dataclass(frozen=True)
class Experiment:
    """What to do, as data that a log can hold.

    Attributes:
        gate: The gate that must beat chance.
        trials: How many trials to score after the calibration. With none, it only calibrates.
        calibration_trials: The trials in each calibration of a gate.
        messages: The chance that each of the two input bits is 1. With these, each gate's rate of ones is reported.
        rows: A table's values, with None for a missing one. With them, the culture is a pool and not a gate.
        labels: The class of each row.
        calibration: The classes, stimuli and counts of earlier trials, which serve as the first calibration.
        seed: Decides the order of the stimuli, and the shuffled labels that show what chance scores.
    """

    gate: str = "xor"
    trials: int = 0
    calibration_trials: int = 384
    messages: Sequence[float] | None = None
    rows: Sequence[Sequence[float | None]] | None = None
    labels: Sequence[str] | None = None
    calibration: Sequence[Sequence[object]] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.gate not in GATES:
            raise InputError(f"There is no gate '{self.gate}'. There are: {', '.join(GATES)}.")
        as_count(self.trials, "The number of trials", most=MAX_TRIALS)
        as_count(self.calibration_trials, "The number of trials in a calibration", MIN_TRIALS, MAX_TRIALS)
        if self.messages and not (len(self.messages) == 2 and all(0 <= p <= 1 for p in self.messages)):
            raise InputError("The messages are two probabilities, each from 0 to 1.")
        if self.rows is not None:
            if not _MIN_ROWS <= len(self.rows) <= _MAX_ROWS:
                raise InputError(f"A culture takes from {_MIN_ROWS} to {_MAX_ROWS:,} rows, not {len(self.rows):,}.")
            n_classes = len(set(self.labels or ()))
            if not 2 <= n_classes <= _MAX_CLASSES:
                raise InputError(f"The label must have from 2 to {_MAX_CLASSES} classes.")

    def check(self, n_channels: int) -> None:
        """Refuse a rig whose `n_channels` wired channels are too few."""
        if self.rows is None and n_channels < 2:
            raise InputError("A gate has two inputs, so the rig file must wire at least two channels.")
        if self.rows is not None and len(self.rows[0]) > n_channels * _MAX_TURNS:
            raise InputError(
                f"{n_channels} channels can carry {n_channels * _MAX_TURNS} columns, not {len(self.rows[0]):,}."
            )


def task_for(experiment: Experiment, subject: Subject | Trials, rng: np.random.Generator) -> Task:
    """Return the supply of the trials of `experiment`, from a culture or from recorded trials. `rng` orders them."""
    if isinstance(subject, Trials):
        return _RecordedGates(experiment, subject)
    experiment.check(subject.n_channels)
    if experiment.rows is None:
        return _Gates(experiment, subject, rng)
    return _Pool(experiment, subject, rng)


class Task(ABC):
    """A supply of trials: some to calibrate on, and others to be scored, which are the *work*.

    Attributes:
        labels: For each readout, the right answer to each class of trial.
        judged: The name of the readout that must beat chance.
        floor: An accuracy that needs no computing by the culture, and so must be beaten too.
        electrodes: The names of the recorded electrodes.
        n_left: How many trials of the work are still to come.
    """

    labels: Labels = GATES
    floor = 0.75  # a threshold on the sum of the inputs gets three of XOR's four cases right

    def __init__(self, experiment: Experiment, electrodes: Sequence[str]) -> None:
        self.experiment = experiment
        self.electrodes = electrodes
        self.judged = experiment.gate
        self.n_left = experiment.trials

    def listen(self) -> None:  # noqa: B027
        """Record the dish's spontaneous activity, before the first pulse."""

    @abstractmethod
    def calibration_trials(self) -> Trials:
        """Run trials to calibrate on."""

    @abstractmethod
    def screen(self) -> Screening:
        """Find where the dish shows cells and not artefacts, as it is now."""

    @abstractmethod
    def work_trials(self, n_trials: int) -> Trials:
        """Run the next `n_trials` of the work."""

    def features(self) -> dict[str, Array]:
        """Return the spike counts that a table's rows evoked, as named columns. A gate has none."""
        return {}

    def can_recalibrate(self) -> bool:
        """Tell whether any work would be left after a new calibration."""
        return self.n_left > 0

    def blocks(self) -> Iterator[Trials]:
        """Run the work, a few trials at a time."""
        for _ in progress.track(range(0, self.n_left, _BLOCK_TRIALS), "Working"):
            n_trials = min(self.n_left, _BLOCK_TRIALS)
            if n_trials > 0:  # a recalibration may have used up recorded trials meanwhile
                self.n_left -= n_trials
                yield self.work_trials(n_trials)


class _RecordedGates(Task):
    """Takes recorded trials in their order, for calibrations and for the work alike."""

    def __init__(self, experiment: Experiment, trials: Trials) -> None:
        n_columns = trials.counts.shape[1]
        super().__init__(experiment, electrodes=[str(i) for i in range(n_columns)])
        if experiment.messages or experiment.rows is not None or experiment.calibration:
            raise InputError("Recorded trials have had their stimuli, so they serve only to calibrate and run a gate.")
        n_needed = experiment.calibration_trials
        if experiment.trials:
            n_needed += 1  # to be scored
        if len(trials) < n_needed:
            raise InputError(f"The file has only {len(trials):,} trials: calibrate on fewer.")
        self._unused = trials

    def calibration_trials(self) -> Trials:
        trials = self._take(self.experiment.calibration_trials)
        self.n_left = min(self.n_left, len(self._unused))
        return trials

    def screen(self) -> Screening:
        return UNSCREENED_TRIALS

    def work_trials(self, n_trials: int) -> Trials:
        return self._take(n_trials)

    def can_recalibrate(self) -> bool:
        return self.n_left > 0 and len(self._unused) > self.experiment.calibration_trials

    def _take(self, n_trials: int) -> Trials:
        trials = self._unused[:n_trials]
        self._unused = self._unused[n_trials:]
        return trials


class _SubjectTask(Task):
    """A task whose trials are given to a `Subject`: a live culture, or one that is read back from a log."""

    def __init__(self, experiment: Experiment, subject: Subject) -> None:
        super().__init__(experiment, subject.electrodes)
        self._subject = subject
        self._spontaneous: Spontaneous | None = None

    def listen(self) -> None:
        if self._subject.can_be_screened:
            self._spontaneous = listen(self._subject)

    def screen(self) -> Screening:
        if self._spontaneous is None:
            return UNSCREENED_LOG
        return screen(self._subject, self._spontaneous, self._repeated_responses())

    @abstractmethod
    def _repeated_responses(self) -> list[Response]:
        """Return responses to a few patterns, each given many times. None of them is scored."""

    def _gate_patterns(self, classes: Array) -> Array:
        """Return a pattern of one slot for each class. The first bit pulses half the channels, the second the rest."""
        n_channels = self._subject.n_channels
        input_of_channel = np.arange(n_channels) * 2 // n_channels
        return gate_bits(classes)[:, None, input_of_channel]

    def _probe(self, *other_patterns: Array) -> list[Response]:
        """Cycle through the three patterns of a gate that have pulses, and the `other_patterns`."""
        classes_with_pulses = np.array([0b01, 0b10, 0b11])
        patterns = [*self._gate_patterns(classes_with_pulses), *other_patterns]
        return self._present(patterns * _PROBE_REPEATS, "Looking for cells", kind="probe")

    def _present(self, patterns: Collection[Array], title: str = "", kind: TrialKind = "trial") -> list[Response]:
        """Give the `patterns` in order. With a `title`, show the progress."""
        tracked = progress.track(patterns, title) if title else patterns
        return [self._subject.present(pattern, kind) for pattern in tracked]


class _Gates(_SubjectTask):
    """Gives pairs of bits to a culture."""

    def __init__(self, experiment: Experiment, subject: Subject, rng: np.random.Generator) -> None:
        super().__init__(experiment, subject)
        self._rng = rng
        self._training_responses: list[Response] = []

    def calibration_trials(self) -> Trials:
        classes = self._rng.permutation(self.experiment.calibration_trials) % 4  # the four pairs, equally often
        responses = self._present(self._gate_patterns(classes), "Calibrating")
        self._training_responses = responses[: n_training(len(responses))]
        return self._as_trials(classes, responses)

    def work_trials(self, n_trials: int) -> Trials:
        chances = self.experiment.messages or (0.5, 0.5)
        bits = self._rng.random((n_trials, 2)) < chances
        classes = gate_classes(bits)
        return self._as_trials(classes, self._present(self._gate_patterns(classes)))

    def _repeated_responses(self) -> list[Response]:
        """Reuse the calibration's responses. A stored calibration comes without any, so then probe."""
        return self._training_responses or self._probe()

    def _as_trials(self, classes: Array, responses: Sequence[Response]) -> Trials:
        stimuli = np.array([response.pattern[0] for response in responses])
        counts = np.array([response.counts for response in responses])
        return Trials(classes, stimuli, counts)


class _Pool(_SubjectTask):
    """Gives the rows of a table to a culture, each value as a number of pulses.

    Rows come in a random order, so that drift cannot pass for a class. The last third of them is scored.
    """

    floor = 0.0

    def __init__(self, experiment: Experiment, subject: Subject, rng: np.random.Generator) -> None:
        super().__init__(experiment, subject)
        values = np.array(experiment.rows, float)
        class_names, self._classes = np.unique(np.array(experiment.labels), return_inverse=True)
        order = rng.permutation(len(values))
        self._calibration_rows = order[: n_training(len(values))]
        self._work_rows = order[n_training(len(values)) :]
        self.labels = {"class": range(len(class_names))}
        self.judged = "class"
        self.n_left = len(self._work_rows)

        # Each column is filled with its median in the rows of the calibration, and scaled to its range in those.
        medians = SimpleImputer(strategy="median", keep_empty_features=True)
        values = medians.fit(values[self._calibration_rows]).transform(values)
        low = values[self._calibration_rows].min(axis=0)
        span = np.ptp(values[self._calibration_rows], axis=0)
        scaled = (values - low) / np.where(span, span, 1)
        self._pulse_counts = _pulse_counts(scaled.clip(0, 1), subject.n_channels)
        self._counts_by_row: dict[int, Array] = {}

    def features(self) -> dict[str, Array]:
        counts = np.array([self._counts_by_row[row] for row in sorted(self._counts_by_row)])
        features = {}
        for i, column in enumerate(counts.T):
            time_bin, electrode = divmod(i, len(self.electrodes))
            features[f"spikes_{self.electrodes[electrode]}_bin_{time_bin}"] = column
        return features

    def calibration_trials(self) -> Trials:
        return self._give_rows(self._calibration_rows, "Calibrating")

    def work_trials(self, n_trials: int) -> Trials:
        rows = self._work_rows[:n_trials]
        self._work_rows = self._work_rows[n_trials:]
        return self._give_rows(rows)

    def _repeated_responses(self) -> list[Response]:
        """Probe with the row that has the most pulses too, since artefacts can build up along a train."""
        n_pulses = self._pulse_counts[self._calibration_rows].sum(axis=(1, 2))
        busiest_row = self._calibration_rows[n_pulses.argmax()]
        return self._probe(self._pattern(busiest_row))

    def _pattern(self, row: int) -> Array:
        """Return the pattern of one `row`.

        Each turn has `_MAX_PULSES` slots, in which a channel gives its pulses from the first slot on. As many empty
        slots follow each turn but the last.
        """
        slot_numbers = np.arange(2 * _MAX_PULSES)
        has_pulse = slot_numbers[:, None] < self._pulse_counts[row][:, None]  # as (turns, slots, channels)
        slots = has_pulse.reshape(-1, self._subject.n_channels)
        return np.asarray(slots[:-_MAX_PULSES])

    def _give_rows(self, rows: Array, title: str = "") -> Trials:
        responses = self._present([self._pattern(row) for row in rows], title)
        counts = np.array([response.counts for response in responses])
        self._counts_by_row.update(zip(rows.tolist(), counts, strict=True))
        stimuli = self._pulse_counts[rows].reshape(len(rows), -1)
        return Trials(self._classes[rows], stimuli, counts)


def _pulse_counts(values: Array, n_channels: int) -> Array:
    """Code (rows, columns) of values from 0 to 1 as (rows, turns, channels) counts of pulses.

    Columns take turns if they outnumber the channels. Spare channels repeat a column, and each copy rounds at
    another point, so that together they give finer levels. For example, 0.5 stands for 2.5 pulses. Two copies
    round down 2.5 + 0.25 and 2.5 + 0.75, and so give 2 and 3 pulses.
    """
    n_rows, n_columns = values.shape
    n_turns = math.ceil(n_columns / n_channels)
    copies, columns = np.divmod(np.arange(n_turns * n_channels), n_columns)  # for each channel in each turn
    n_copies = np.bincount(columns)[columns]
    rounding_offsets = (copies + 0.5) / n_copies
    counts = np.floor(values[:, columns] * _MAX_PULSES + rounding_offsets).astype(int)
    return np.asarray(counts.reshape(n_rows, n_turns, n_channels))
