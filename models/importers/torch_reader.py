"""Lower a torch module to a network, by tracing it as it runs on an example.

To *lower* is to express something in our populations and projections. The tracer does that for plain torch operations,
and a library's adapter does it for neuron modules. What the module itself computes is kept as well, so that
`spikerig.from_torch` can check the network against it.

The tracer describes a tensor by a *signal* (one layer's values, as a linear function of what populations emit) and by
*moments* (integers that give the sample and the time of each copy of that layer in the tensor).
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from spikerig.models.importers import torch_arithmetic, torch_layers
from spikerig.models.importers.adapters import LIBRARIES, Adapter
from spikerig.models.importers.builder import Builder, Signal
from spikerig.models.importers.circuits import MAIN
from spikerig.models.importers.conventions import Convention
from spikerig.models.importers.example import Example
from spikerig.models.importers.float64 import evaluation_copy, in_float64
from spikerig.models.importers.history import History
from spikerig.models.importers.moments import Timeline
from spikerig.models.importers.neuron_layers import DroppedStateError, Layer
from spikerig.models.importers.tags import LayoutError, RefusedValueError, Value
from spikerig.models.importers.tracer import Tracer
from spikerig.models.ir.network import Network
from spikerig.models.ir.projections import OneToOne
from spikerig.models.ir.readout import Readout
from spikerig.models.neurons import Input
from spikerig.models.neurons.bounds import Range
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, UnsupportedError

_BOUND_TOLERANCE = 1e-9
_ROOT = "model"  # the name of the outermost module


class Observation(NamedTuple):
    """What the module itself computed on one batch.

    Attributes:
        activity: The output of each neuron module as (samples, steps, neurons), under its population's name.
        output: The output as (samples, steps, neurons). If the module reduces it over time, it is (samples, neurons),
            and a sum is given as a mean.
    """

    activity: dict[str, Array]
    output: Array


class Lowered(NamedTuple):
    """A module's network, and the means to check it.

    Attributes:
        network: The float network.
        example: The example, as it was read.
        observation: What the module computed on it.
        observe: Runs the module on other values of the example's shape.
        excite: Takes the network and the names of silent populations. Makes them fire in later observations, and
            returns the network with the same change.
        notices: Sentences on what a user may not expect of the network.
        escapes: The modules that took values out of torch, where they cannot be followed.
    """

    network: Network
    example: Example
    observation: Observation
    observe: Callable[[Array], Observation]
    excite: Callable[[Network, Collection[str]], Network]
    notices: Sequence[str]
    escapes: Sequence[str]


class Failure(NamedTuple):
    """Why an attempt failed. A wrong convention never causes a true refusal, and seldom gets far.

    Attributes:
        is_refusal: Whether the model has something that has no exact form.
        has_returned: Whether the model ran to its end.
        n_modules_passed: How far it got.
        error: What to tell the user.
        dropped_by: The neuron module whose state was dropped between two steps, if that was the cause.
    """

    is_refusal: bool
    has_returned: bool
    n_modules_passed: int
    error: InputError
    dropped_by: str | None = None


def ready(model: nn.Module, adapters: Sequence[Adapter]) -> ExitStack:
    """Bring a copy of the model to rest, and return the context in which it runs."""
    with ExitStack() as contexts:
        contexts.enter_context(in_float64())
        for adapter in adapters:
            adapter.reset(model)
            contexts.enter_context(adapter.running(model))
        return contexts.pop_all()


class Attempt:
    """The trace of a model under one calling convention."""

    def __init__(
        self,
        module: nn.Module,
        adapters: Sequence[Adapter],
        convention: Convention,
        example: Example,
        port: Input,
        stateless: Collection[str],
    ) -> None:
        """`stateless` names the neuron modules whose state the model is expected to drop at every step."""
        self._stateless = stateless
        self._module = module
        self._adapters = adapters
        self._convention = convention
        self._example = example
        self._port = port
        self._builder = Builder()
        self._input = self._builder.add_input("input", port)
        self._timeline = Timeline(example.n_steps, len(example.values))
        history = History(self._builder, self._input.source, is_still=not example.has_time_axis)
        self._tracer = Tracer(self._builder, history, self._timeline, torch_layers.HANDLERS | torch_arithmetic.HANDLERS)
        self._layers: list[Layer] = []
        self._entered: set[str] = set()  # the modules that have been called
        self._finished: set[str] = set()  # the modules that have returned
        self._has_returned = False
        self._drops_softmax = False

    def lower(self) -> Lowered:
        """Trace the example, and return the network."""
        result = self._trace(self._example.values)
        self._has_returned = True
        signal, readout, output = self._read_output(result)
        activity = self._activity()
        for layer in self._layers:
            self._tracer.module_names.append(layer.name)
            layer.connect()
            self._tracer.module_names.pop()
        net = self._network(self._builder.realise(signal).source, readout)
        escapes = sorted(self._tracer.escapes)
        observation = Observation(activity, output)
        return Lowered(net, self._example, observation, self._observe, self._excite, self._notices(net), escapes)

    def _notices(self, net: Network) -> list[str]:
        notices = []
        for layer in self._layers:
            notices += [f"'{layer.name}' {remark}." for remark in layer.remarks]
            if not any(part.source in net.neurons for part in layer.parts.values()):
                notices.append(
                    f"'{layer.name}' is left out, since the output '{net.output}' does not depend on it. "
                    "Of a tuple or a dict, the first item is the output, unless output= names another."
                )
            elif layer.is_given_spikes:
                notices.append(
                    f"The model gives '{layer.name}' its last spikes in the place of its voltage, and so does the "
                    "network. If that is a mistake, pass the voltage back, and train again."
                )
            elif layer.is_stateless:
                notices.append(
                    f"The model starts '{layer.name}' from rest at every step, so those neurons have no memory "
                    "in the network either. If they should have one, keep their state from step to step."
                )
        if self._drops_softmax:
            notices.append(
                "The model's final softmax is left out. The network gives the scores before it, and the same answer."
            )
        return notices

    def explain(self, error: Exception) -> Failure:
        """Turn an error of `lower` into a sentence that names the module in which it arose."""
        name = self._tracer.module_name
        if isinstance(error, RefusedValueError):
            name = error.module_name
            error = error.cause
        module = dict(self._module.named_modules()).get(name, self._module)
        culprit = f"'{name}' ({type(module).__name__})"
        first_line, _, _ = str(error).strip().partition("\n")
        cause = first_line.rstrip(".")
        if isinstance(error, InputError):
            explained = type(error)(f"{culprit} cannot be lowered exactly: {cause}.")
        else:
            explained = InputError(f"The model fails on the example, in {culprit}: {type(error).__name__}: {cause}.")
            explained.__cause__ = error
        is_refusal = isinstance(error, UnsupportedError) and not isinstance(error, LayoutError)
        dropped_by = name if isinstance(error, DroppedStateError) else None
        return Failure(is_refusal, self._has_returned, len(self._entered) + len(self._finished), explained, dropped_by)

    def _observe(self, values: Array) -> Observation:
        try:
            _, _, output = self._read_output(self._trace(values))
            return Observation(self._activity(), output)
        except Exception as error:
            raise self.explain(error).error from error

    def _trace(self, values: Array) -> Tensor:
        """Run a new copy of the model on one batch, from rest and under the tracer. Return its output."""
        timeline = self._timeline
        if self._example.has_time_axis:
            moments = timeline.at(torch.arange(timeline.n_steps)[:, None]).T
        else:
            moments = timeline.at(timeline.always)
        encoded = torch.tensor(self._port.encode(values, integer=False), dtype=torch.float64)
        self._tracer.write(encoded, Value(self._input, moments))
        for layer in self._layers:
            layer.outputs.clear()

        model = evaluation_copy(self._module)
        with ready(model, self._adapters):
            kept = _plain_tensors(model)
            for name, module in model.named_modules():
                self._watch(name or _ROOT, module, kept)
            with self._tracer:
                return self._convention(model, encoded, self._example)

    def _watch(self, name: str, module: nn.Module, kept: dict[int, Tensor]) -> None:
        """Wrap the module's `forward`. Unlike a hook, that also catches a model which calls `forward` directly."""
        tracer = self._tracer
        forward = module.forward
        adapter = next((adapter for adapter in self._adapters if adapter.owns(module)), None)

        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if tracer.is_paused:
                return forward(*args, **kwargs)
            tracer.module_names.append(name)
            self._entered.add(name)
            if adapter is None:
                result = forward(*args, **kwargs)
            else:
                if not args:  # the input is given by its name
                    args = (kwargs.pop(next(iter(inspect.signature(forward).parameters))),)
                layer = self._layer_for(name, module, adapter, args, kwargs)
                result = adapter.call(module, partial(layer.follow, module, forward, kept), *args, **kwargs)
            self._finished.add(tracer.module_names.pop())
            return result

        module.forward = watched

    def _layer_for(self, name: str, module: nn.Module, adapter: Adapter, args: Any, kwargs: Any) -> Layer:
        """Return the layer that a call belongs to. A module whose state is passed in may serve several."""
        layers = [layer for layer in self._layers if layer.name == name]
        if layers:
            with self._tracer.paused():
                state = adapter.state_before(module, *args, **kwargs)
                for layer in layers:
                    if layer.is_continued_by(args[0], state):
                        return layer
                if self._tracer.is_tracked(state.get("voltage")) or not self._tracer.starts_at_first_step(args[0]):
                    return layers[0]  # which will refuse the call
        self._layers.append(Layer(name, module, adapter, self._tracer, is_stateless=name in self._stateless))
        return self._layers[-1]

    def _excite(self, net: Network, silent: Collection[str]) -> Network:
        for layer in self._layers:
            if layer.parts[MAIN].source in silent:
                net = layer.excite(net)
        return net

    def _activity(self) -> dict[str, Array]:
        activity = {}
        for layer in self._layers:
            self._tracer.module_names.append(layer.name)
            activity[layer.parts[MAIN].source] = layer.emitted()
            self._tracer.module_names.pop()
        return activity

    def _read_output(self, result: Tensor) -> tuple[Signal, Readout, Array]:
        """Return the signal that the model's `result` holds, its readout rule, and its values as in `Observation`."""
        tracer = self._tracer
        timeline = self._timeline
        self._drops_softmax = result in tracer.logits
        logits = tracer.logits.get(result, result)
        tracer.raise_if_refused(logits)
        if not self._layers:
            known = ", ".join(library.name for library in LIBRARIES)
            raise UnsupportedError(f"it has no neurons of a library that can be imported ({known})")
        if not tracer.is_tracked(logits):
            raise UnsupportedError("its output does not come from its input by way of torch")
        self._activity()  # a wrong number of steps says more than the wrong output that follows from it
        is_total = tracer.is_total.get(logits, False)
        logits = torch_arithmetic.with_neurons_last(tracer, logits)
        signal, moments = tracer.read(logits)

        # The result may have its axes in any order. Sorting by moment gives (steps, samples).
        moments, order = moments.flatten().sort()
        values = logits.reshape(-1, signal.size)[order].numpy()
        every_step = timeline.at(torch.arange(timeline.n_steps)[:, None]).flatten()
        if torch.equal(moments, every_step):
            if self._drops_softmax:  # the sum of each step's softmax can give another answer
                tracer.raise_if_refused(result)
            return signal, "sum", values.reshape(timeline.n_steps, timeline.n_samples, -1).swapaxes(0, 1)

        readouts: dict[int, Readout] = {timeline.mean: "sum", timeline.maximum: "max", timeline.n_steps - 1: "last"}
        time = int(timeline.time_of(moments[0]))
        if time not in readouts or not torch.equal(moments, timeline.at(time)):
            raise LayoutError("it must return every step, the last step, or the sum, mean or maximum over all steps")

        # A sum or a mean of spikes needs no further population: the spikes themselves are the output.
        weight = signal.elementwise_weight
        is_multiple = weight is not None and weight.size == 1 and weight.item() > 0 and not signal.bias.any()
        if time == timeline.mean and is_multiple and not signal.terms[0].delay:
            unscaled = replace(signal, terms=(OneToOne(signal.source, ""),))
            return unscaled, "sum", values / signal.terms[0].weight.item()
        if time == timeline.mean and is_total:  # the terms of a sum must add up to it
            term = tracer.scale(Value(signal, moments), 1 / timeline.n_steps).signal
            return term, "sum", values / timeline.n_steps
        return signal, readouts[time], values

    def _network(self, output: str, readout: Readout) -> Network:
        """Make a network of the populations on which `output` depends."""
        builder = self._builder
        needed = {output}
        while sources := {each.source for each in builder.projections if each.target in needed} - needed:
            needed |= sources
        for layer in self._layers:
            if layer.inexact_voltage in needed:
                cause = UnsupportedError(
                    "its voltage is used outside it, and is reset to a value, which a leaky integrator cannot copy. "
                    "Use its spikes, or a neuron with no reset"
                )
                raise RefusedValueError(layer.name, cause)
        populations = builder.inputs | {name: each for name, each in builder.neurons.items() if name in needed}
        projections = [projection for projection in builder.projections if projection.target in needed]
        net = Network(populations, projections, output, steps=self._example.n_steps, readout=readout)
        for name, assumed in builder.assumed_ranges.items():
            if name in needed and not _is_within(net.ranges[name], assumed):
                raise UnsupportedError(f"it pools or multiplies '{name}', whose bounds depend on feedback")
        return net


def _is_within(bounds: Range, assumed: Range) -> bool:
    """Tell whether values are as small as was assumed, and are never negative if that was assumed."""
    slack = _BOUND_TOLERANCE * assumed.magnitude
    return bounds.high <= assumed.high + slack and (assumed.low < 0 or bounds.low >= -slack)


def _plain_tensors(model: nn.Module) -> dict[int, Tensor]:
    """Return the tensors that are neither parameters nor buffers, by their ids. State from a run may be among them."""
    tensors = {}
    for module in model.modules():
        attributes = [value for name, value in vars(module).items() if name not in ("_parameters", "_buffers")]
        tensors.update({id(leaf): leaf for leaf in tree_leaves(attributes) if isinstance(leaf, Tensor)})
    return tensors
