"""What `from_torch` must know of each torch library of spiking neurons, and the list of those libraries.

The tracer follows all that is plain torch: layers, containers, and the code in `forward`. It does not look inside a
neuron module. The library's adapter says which modules those are, and gives their `Equations`. A module's *state* is
what it keeps from step to step, whether it holds that itself or has it passed in and out.

To add a library, subclass `Adapter` in a module of `libraries/`, and add an entry to `LIBRARIES`.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spikerig.models.importers.circuits import Equations
from spikerig.support.arrays import Array
from spikerig.support.errors import UnsupportedError

State = Mapping[str, Any]  # tensors by name, of which "voltage" and "spikes" are understood. None means at rest.


class Adapter(ABC):
    """Explains one library's modules to `from_torch`. Every model that it is given is a copy, which it may change."""

    @abstractmethod
    def owns(self, module: nn.Module) -> bool:
        """Tell whether `module` is a neuron module of this library, even one that has no exact form.

        Such a module takes its input as the first argument. It returns its output, or a tuple that starts with it.
        """

    @abstractmethod
    def equations(self, module: Any) -> Equations:
        """Return the equations of `module`, which the adapter owns.

        To refuse, raise an `UnsupportedError` with a clause such as "its voltage has a floor". The module's name is
        put in front of it.
        """

    @abstractmethod
    def reset(self, model: nn.Module) -> None:
        """Bring the library's neurons in `model` to rest. This is called before each run."""

    def remarks(self, module: Any) -> list[str]:
        """Return a clause for each way in which `module` runs otherwise than its author is likely to think."""
        return []

    def running(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Return a context in which `model` can run without touching anything that it was copied from."""
        return nullcontext()

    def call(self, module: Any, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call `module` by way of `run`, which follows its neurons. Whatever else is done here is traced."""
        return run(*args, **kwargs)

    def by_step(self, module: Any, x: Tensor) -> Tensor:
        """Arrange an input or an output of `module` as (steps, samples, ...). By default a call is one step."""
        return x[None]

    def input_by_step(self, module: Any, x: Tensor) -> Tensor:
        """Do as `by_step` for an input. This differs only if the module repeats a still input. It is traced."""
        return self.by_step(module, x)

    def state_before(self, module: Any, *args: Any, **kwargs: Any) -> State:
        """Return the state from which `module` will start, when it is called with its input and these arguments."""
        return {}

    def state_after(self, module: Any, result: Any) -> State:
        """Return the state of `module`, which has just returned `result`. "voltages" may hold each step's voltage."""
        return {}

    def weigh_input(self, module: Any, x: Tensor) -> Tensor:
        """Apply the weights that `module` has for its input, if any. This is traced."""
        return x

    def feedback(self, module: Any, spikes: Tensor) -> Tensor | None:
        """Return what one step's `spikes` add to the next step's input, if anything. This is traced."""
        return None

    def feeds_back_at_rest(self, module: Any) -> bool:
        """Tell whether the first step gets the feedback of no spikes, which is its bias, or else no feedback at all."""
        return True


def library_class(module: nn.Module, exact: Collection[type], reasons: Mapping[str, str]) -> type:
    """Return the class in `exact` whose equations `module` has, or refuse it.

    Args:
        module: A neuron module. It may be of a subclass that only constructs or prints itself in another way.
        exact: The library's classes that have an exact form.
        reasons: Why other classes have none, by their names.
    """
    for kind in type(module).__mro__:
        if kind in exact:
            return kind
        if kind.__name__ in reasons:
            raise UnsupportedError(reasons[kind.__name__])
        methods = {name for name, member in vars(kind).items() if callable(member) or isinstance(member, property)}
        if methods - {"__init__", "__repr__", "__annotate_func__", "extra_repr"}:
            break
    names = ", ".join(kind.__name__ for kind in exact)
    raise UnsupportedError(f"it has equations of its own. Of this library's neurons, these are exact: {names}")


def fires_at_threshold(spike_function: Callable[[Tensor], Tensor]) -> bool:
    """Tell whether a function of `voltage - threshold` fires at zero, and refuse one that is not a step from 0 to 1."""
    below = torch.cat([-torch.logspace(-9, 1, 64), torch.zeros(1)])
    *silent, at_threshold = spike_function(below).tolist()
    if any(silent) or at_threshold not in (0, 1) or (spike_function(-below[:-1]) != 1).any():
        raise UnsupportedError("its spike function is smooth or random, and not a step from 0 to 1")
    return bool(at_threshold)


def as_array(x: Any) -> Array:
    """Return a module's parameter, which is a tensor or a number, in float64."""
    return np.array(x.detach().numpy() if isinstance(x, Tensor) else x, float)


class Library(NamedTuple):
    """A torch library of spiking neurons.

    Attributes:
        name: Its name in messages.
        package: The name under which it is imported.
        load_adapter: Imports its adapter, and returns an instance.
    """

    name: str
    package: str
    load_adapter: Callable[[], Adapter]


def _library(name: str, adapter_class: str) -> Library:
    package = name.lower()

    def load_adapter() -> Adapter:
        module = import_module(f"spikerig.models.importers.libraries.{package}")
        adapter: Adapter = getattr(module, adapter_class)()
        return adapter

    return Library(name, package, load_adapter)


LIBRARIES = [
    _library("snnTorch", "SnnTorchAdapter"),
    _library("Norse", "NorseAdapter"),
    _library("Sinabs", "SinabsAdapter"),
    _library("SpikingJelly", "SpikingJellyAdapter"),
]


def adapters_for(model: nn.Module) -> list[Adapter]:
    """Return the adapter of each library that has neurons in `model`.

    A model cannot hold modules of a library that was never imported. So the adapter of such a library is not loaded,
    and the library need not be installed.
    """
    adapters = []
    for library in LIBRARIES:
        if library.package in sys.modules:
            adapter = library.load_adapter()
            if any(adapter.owns(module) for module in model.modules()):
                adapters.append(adapter)
    return adapters
