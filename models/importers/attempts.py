"""Find out how a torch model is called, by tracing it in each way in turn until one succeeds.

A *reading* says whether the example has a time axis, and a *convention* says how the model takes its input. An
*attempt* is the trace under one of each. Neurons are *stateless* if the model drops their state at every step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from spikerig.models.importers.adapters import Adapter, adapters_for
from spikerig.models.importers.conventions import conventions_for, with_output, withholds_state
from spikerig.models.importers.example import Example
from spikerig.models.importers.float64 import evaluation_copy
from spikerig.models.importers.torch_reader import Attempt, Failure, Lowered, ready
from spikerig.models.neurons import Input
from spikerig.support.errors import InputError

_NEEDS_STEPS = (
    "The example has no time axis, so say for how many steps each image is shown: steps=... "
    "A model that is called once for each sample, and runs its neurons once, takes steps=1."
)


def lower(
    module: nn.Module,
    readings: Sequence[Example],
    port_for: Callable[[Example], Input],
    output: int | str | None = None,
) -> Lowered:
    """Trace a copy of `module` on the first samples of its example, and return its network.

    Args:
        module: The model, which is left as it is.
        readings: The ways in which the example's axes can be read. The first that suits the model is used.
        port_for: Makes the network's input port for a reading. The module is fed what that emits.
        output: The item of the model's result that is the network's output, if not the first.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(module).__name__}.")
    if output is not None:
        module = with_output(module, output)

    def port_for_all_samples(piece: Example) -> Input:
        return port_for(replace(piece, values=readings[0].values))

    pieces = [reading.first_piece() for reading in readings]
    outcome = _search(module, pieces, port_for_all_samples)
    is_cut = any(len(piece.values) < len(readings[0].values) for piece in pieces)
    if is_cut and isinstance(outcome, Failure) and not outcome.is_refusal:  # the model may have a fixed batch size
        outcome = _search(module, readings, port_for)
    if isinstance(outcome, Failure):
        raise outcome.error
    return outcome


def _search(module: nn.Module, readings: Sequence[Example], port_for: Callable[[Example], Input]) -> Lowered | Failure:
    """Return the first attempt that succeeds, or else the failure that says most."""
    adapters = adapters_for(module)
    failures = []
    retries: list[tuple[partial[Attempt], Failure]] = []
    for reading in readings:
        example = reading if reading.n_steps else replace(reading, n_steps=_own_steps(module, adapters, reading))
        if not example.n_steps:
            failures.append(Failure(False, False, 0, InputError(_NEEDS_STEPS)))
            continue
        has_stepped = bool(retries)
        for convention in conventions_for(example):
            make_attempt = partial(Attempt, module, adapters, convention, example, port_for(example))
            outcome = _outcome(make_attempt(stateless=()))
            if isinstance(outcome, Lowered):
                return outcome
            if reading is not readings[0]:
                # A model may run to its end under a wrong reading too, so that counts only for the likeliest one.
                # Nor does a refusal count, if the neurons have already taken steps under another reading.
                outcome = outcome._replace(has_returned=False, is_refusal=outcome.is_refusal and not has_stepped)
            failures.append(outcome)
            if outcome.dropped_by and not withholds_state(convention, module):
                retries.append((make_attempt, outcome))

    # A wrong convention can drop the state too, so stateless neurons are the last explanation to be tried.
    if not any(failure.is_refusal for failure in failures):
        for make_attempt, failure in retries:
            outcome = _with_stateless_neurons(make_attempt, failure)
            if isinstance(outcome, Lowered):
                return outcome
            failures.append(outcome)
    return max(failures, key=lambda failure: (failure.is_refusal, failure.has_returned, failure.n_modules_passed))


def _outcome(attempt: Attempt) -> Lowered | Failure:
    try:
        return attempt.lower()
    except Exception as error:  # noqa: BLE001 - the model's own code may raise anything
        return attempt.explain(error)


def _with_stateless_neurons(make_attempt: Callable[..., Attempt], failure: Failure) -> Lowered | Failure:
    """Repeat an attempt that has failed, and take each module whose state is dropped for stateless."""
    stateless: list[str] = []
    outcome: Lowered | Failure = failure
    while isinstance(outcome, Failure) and outcome.dropped_by and outcome.dropped_by not in stateless:
        stateless.append(outcome.dropped_by)
        outcome = _outcome(make_attempt(stateless=stateless))
    return outcome


def _own_steps(module: nn.Module, adapters: Sequence[Adapter], still: Example) -> int:
    """Return the number of steps for which a model repeats a still input by itself, or 0 if it does not."""
    model = evaluation_copy(module)
    counts: dict[nn.Module, int] = {}

    def count(adapter: Adapter, neurons: nn.Module, args: tuple[Any, ...]) -> None:
        steps = adapter.input_by_step(neurons, args[0])
        if len(still.values) == 1 or steps.shape[1] == len(still.values):
            counts[neurons] = counts.get(neurons, 0) + len(steps)

    with suppress(Exception), ready(model, adapters):  # a failure comes up again in the trace, which explains it
        for adapter in adapters:
            for neurons in filter(adapter.owns, model.modules()):
                neurons.register_forward_pre_hook(partial(count, adapter))
        model(torch.tensor(still.values, dtype=torch.float64))
    n_steps = min(counts.values(), default=0)
    return n_steps if n_steps > 1 else 0
