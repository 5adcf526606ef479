"""Calibrating a culture, and keeping it calibrated while it works."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import stats

from spikerig.host.mea.readout import Answers, Readout, Verdict, joined, judge, responsive
from spikerig.host.mea.trials import LogEndedError, Trials
from spikerig.models.arrays import Array
from spikerig.models.errors import SpikerigError
from spikerig.sim import progress

# For each readout, by name, the label of each class of trial.
Labels: TypeAlias = Mapping[str, Sequence[int]]

MIN_TRIALS = 60
_WATCHED = 100  # recent trials, in which drift shows as errors
_LEAST_ERROR_RATE = 0.02  # a calibration without errors is too short to promise less
_DRIFT_P = 0.005


class CalibrationError(SpikerigError):
    """The culture does not respond, or does not do its task better than chance."""

    exit_code = 1


@dataclass(frozen=True)
class Calibration:
    """`verdicts` are from the last third of the trials, unseen until then. The `readouts` then learned from all."""

    trials: Trials
    responsive: Array
    verdicts: Mapping[str, Verdict]
    readouts: Mapping[str, Readout]


def calibrate(trials: Trials, labels: Labels, needed: str, floor: float, rng: np.random.Generator) -> Calibration:
    """Find the responsive electrodes and fit every readout. The one that is `needed` must beat chance."""
    early, late = trials[: len(trials) * 2 // 3], trials[len(trials) * 2 // 3 :]
    columns = responsive(early)
    if not len(columns):
        raise CalibrationError(
            f"Calibration failed: in {len(early):,} trials no electrode responded to stimulation. The culture may be "
            "dead, the pulse too weak, or the stimulator not wired to it."
        )
    verdicts = {name: judge(Readout(early, table, columns, rng).answer(late), floor) for name, table in labels.items()}
    if not (verdict := verdicts[needed]).beats_chance:
        raise CalibrationError(
            f"Calibration failed: electrodes respond, but the readout of {needed} scores {verdict.accuracy:.2f} on "
            f"{verdict.trials:,} held-out trials, which chance (up to {verdict.bar:.2f}) could "
            "explain. Try more trials, or other electrodes."
        )
    readouts = {name: Readout(trials, table, columns, rng) for name, table in labels.items()}
    return Calibration(trials, columns, verdicts, readouts)


def work(
    calibration: Calibration, blocks: Iterable[Trials], watched: str, again: Callable[[], Calibration | None]
) -> tuple[dict[str, Answers], list[int]]:
    """Read each block, and calibrate `again` when the `watched` readout errs more than its calibration explains.

    No readout ever learns from these trials, and those that showed the drift stay in the score. Return every
    readout's answers, and the number of trials after which each recalibration came.
    """
    answers: dict[str, list[Answers]] = {name: [] for name in calibration.readouts}
    errors, n_done, recalibrations = deque[bool](maxlen=_WATCHED), 0, []
    with suppress(LogEndedError):  # an experiment that was cut short is scored on what it did
        for block in blocks:
            for name, readout in calibration.readouts.items():
                answers[name].append(readout.answer(block))
            errors += (answers[watched][-1].culture != answers[watched][-1].truth).tolist()
            n_done += len(block)
            if _has_drifted(errors, calibration.verdicts[watched]) and (fresh := again()):
                progress.say(f"The culture had drifted after {n_done:,} trials, and was recalibrated.")
                calibration = fresh
                recalibrations.append(n_done)
                errors.clear()
    return {name: joined(parts) for name, parts in answers.items() if parts}, recalibrations


def _has_drifted(errors: Sequence[bool], calibrated: Verdict) -> bool:
    expected = max(1 - calibrated.accuracy, _LEAST_ERROR_RATE)
    return bool(stats.binom.sf(sum(errors) - 1, len(errors), expected) < _DRIFT_P)
