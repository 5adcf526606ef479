"""Calling conventions: the ways in which a model may take its input.

Nothing says which one a model follows, so each is tried, and the tracer notices a wrong one. A convention is given the
model, the example's values as a tensor, and the example itself for its layout. It returns the model's output.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from spikerig.models.importers.example import Example
from spikerig.models.importers.float64 import evaluation_copy
from spikerig.models.importers.tags import LayoutError
from spikerig.support.errors import UnsupportedError

Convention = Callable[[nn.Module, Tensor, Example], Tensor]


def _step_by_step(model: nn.Module, batch: Tensor, example: Example) -> Tensor:
    return torch.stack([_output(_call(model, frame.clone()), 0) for frame in _frames(batch, example)])


def _step_by_step_with_state(model: nn.Module, batch: Tensor, example: Example) -> Tensor:
    """The model returns its output and its state, and is given that state again with the next step."""
    outputs = []
    state: list[Any] = []
    for frame in _frames(batch, example):
        result = model(frame.clone(), *state) if state else _call(model, frame.clone())
        if not isinstance(result, tuple) or len(inspect.signature(model.forward).parameters) < len(result):
            raise LayoutError("it does not take back the state that it returns")
        output, *state = result
        outputs.append(_output(output, 0))
    return torch.stack(outputs)


def _as_given(model: nn.Module, batch: Tensor, example: Example) -> Tensor:
    """This suits a model that takes samples first, or that repeats a still input itself."""
    return _output(_call(model, batch), example.n_steps)


def _steps_first(model: nn.Module, batch: Tensor, example: Example) -> Tensor:
    return _as_given(model, _frames(batch, example).contiguous(), example)


def _samples_first(model: nn.Module, batch: Tensor, example: Example) -> Tensor:
    return _as_given(model, _frames(batch, example).transpose(0, 1).contiguous(), example)


def _steps_last(model: nn.Module, batch: Tensor, example: Example) -> Tensor:
    return _as_given(model, _frames(batch, example).movedim(0, -1).contiguous(), example)


def _squeezed(model: nn.Module, batch: Tensor, example: Example) -> Tensor:
    """Samples and steps share the first axis, as Sinabs' Squeeze layers want."""
    return _as_given(model, _frames(batch, example).transpose(0, 1).flatten(0, 1), example)


def conventions_for(example: Example) -> list[Convention]:
    """Return the conventions that can suit `example`, with the commonest first."""
    conventions: list[Convention] = [
        _step_by_step,
        _as_given,
        _steps_first,
        _step_by_step_with_state,
        _squeezed,
        _steps_last,
    ]
    return conventions if example.has_time_axis else [*conventions, _samples_first]


def withholds_state(convention: Convention, model: nn.Module) -> bool:
    """Tell whether `convention` calls the model at every step without a state that the model may be able to take."""
    return convention is _step_by_step and len(inspect.signature(model.forward).parameters) > 1


def with_output(model: nn.Module, item: int | str) -> nn.Module:
    """Return a copy of a model that returns a tuple or a dict, which returns only this `item` of it."""

    def pick(module: nn.Module, args: Any, result: Any) -> Any:
        if not isinstance(result, Tensor):
            with suppress(LookupError, TypeError):
                return result[item]
        raise UnsupportedError(f"the {type(result).__name__} that it returns has no item {item!r} to be the output")

    copy = evaluation_copy(model)
    copy.register_forward_hook(pick)
    return copy


def _frames(batch: Tensor, example: Example) -> Tensor:
    """Return the input as (steps, samples, ...)."""
    return batch.transpose(0, 1) if example.has_time_axis else batch.expand(example.n_steps, *batch.shape)


def _call(model: nn.Module, x: Tensor) -> Any:
    """Call the model, with None for any state that it must be given."""
    _, *others = inspect.signature(model.forward).parameters.values()
    required = [each for each in others if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]
    return model(x, *[None] * len(required))


def _output(result: Any, n_steps: int) -> Tensor:
    """Return the first item of a tuple or a dict. A list with an item for each of `n_steps` is stacked."""
    while not isinstance(result, Tensor):
        if isinstance(result, Mapping):
            result = tuple(result.values())
        if not isinstance(result, tuple | list) or not result:
            raise UnsupportedError(f"it must return a tensor, or a tuple that starts with one, not {result!r}")
        is_recording = isinstance(result, list) and len(result) == n_steps and isinstance(result[0], Tensor)
        result = torch.stack(result) if is_recording else result[0]
    return result
