"""`spikerig.train` and `spikerig.evolve`: the work of the two commands, with their options as keyword arguments.

An option has the name that it has on the command line, with `_` for `-`. Both functions return a *run*: the folder
with the network, and with the record of how it was made. torch loads only once the options are known to be valid.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spikerig.host import interchange
from spikerig.host.data.front_ends import FrontEnd
from spikerig.host.data.groups import Grouping
from spikerig.host.learning import cade, cluster, evolution
from spikerig.host.learning.recipe import PRESETS, Recipe
from spikerig.host.learning.runs import Run, is_run
from spikerig.models.architectures import catalog
from spikerig.models.architectures.recurrent.config import RecurrentConfig
from spikerig.models.architectures.sew.config import SewConfig
from spikerig.models.formats import registry
from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend
from spikerig.support.errors import InputError, check_choice

if TYPE_CHECKING:
    from spikerig.host.data.datasets import Dataset

_LEAST_STEPS = 400  # the fewest optimiser updates in a run, unless the epochs are given
_LOAD_OPTIONS = ("dt", "source", "reset", "input_range")  # of `spikerig.load`
_FOR_NETWORKS = (*_LOAD_OPTIONS, "readout", "keep_neurons")


def train(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    group: str | None = None,
    test_group: Sequence[str] = (),
    delta: bool = False,
    step_ms: float | None = None,
    preset: str = "default",
    overwrite: bool = False,
    device: str = "auto",
    keep_neurons: bool = False,
    on_read: Callable[[Dataset], None] | None = None,
    **options: Any,
) -> Run:
    """Train a model, finish with its weights rounded to the chip's integers, and return the run.

    Args:
        data: The name or the path of a data set.
        out: The run's folder. An unfinished run there resumes.
        group: How to find each sample's speaker or patient, which is then kept on one side of every split.
        test_group: The groups to test on.
        delta: Whether arrays of signals become counts of their rises and falls.
        step_ms: The milliseconds in a step of sound or events.
        preset: Named values for the `options` that are not given.
        overwrite: Whether a finished run in `out` may be replaced.
        device: "auto", "cpu", "cuda" or "cuda:N". For an RSNN, "auto" is the CPU, which has its fast kernels.
        keep_neurons: Whether a network that is fine-tuned keeps even the features that Lava cannot run.
        on_read: A function that is shown the data before the training begins.
        **options: The other options of `spikerig train`, such as `model`, `epochs`, `bits` and `seed`.
            `pretrain` may also be a `Network`, which is then fine-tuned.

    Example:
        >>> run = spikerig.train("spoken_digits", "runs/a", model="rsnn")
        >>> net = run.network()
    """
    check_choice("preset", preset, PRESETS)
    options = PRESETS[preset] | options
    if isinstance(options.get("pretrain"), Run):
        options["pretrain"] = options["pretrain"].folder
    if to_tune := _network_to_tune(options):
        if preset != "default" or delta or step_ms is not None:
            raise InputError("A network that is fine-tuned keeps its own encoder and model, and takes no preset.")
        recipe = _recipe(options)
        grouping = Grouping.from_options(group, test_group)

        from spikerig.host.learning.fine_tuning import Start, fine_tune

        net, run = to_tune
        with cluster.joined(device):
            start = Start(net, keep_neurons, run)
            return fine_tune(start, os.fspath(data), Path(out), recipe, overwrite, on_read, grouping)

    for name in _FOR_NETWORKS:
        if name in options or (keep_neurons and name == "keep_neurons"):
            raise InputError(f"--{name.replace('_', '-')} applies only if --pretrain is a network's file.")
    if options.get("pretrain"):
        options["pretrain"] = os.fspath(options["pretrain"])
    parent = options.get("pretrain")
    parent_config = Run.open(parent).info.config if parent and is_run(parent) else None
    model = options.setdefault("model", (parent_config or SewConfig).model)

    config_class = catalog.config_class(model)
    for name in _names(SewConfig, RecurrentConfig) - _names(config_class):
        if name in options:
            raise InputError(f"--{name.replace('_', '-')} does not apply to the model {model}.")
    _check_names(options, _names(config_class, Recipe))
    config = config_class(**_own(config_class, options))
    recipe = _recipe(options)
    front_end = FrontEnd(delta, step_ms)
    grouping = Grouping.from_options(group, test_group)

    from spikerig.host.learning import training

    if device == "auto" and isinstance(parent_config or config, RecurrentConfig):
        device = "cpu"
    with cluster.joined(device):
        return training.train(os.fspath(data), Path(out), config, recipe, overwrite, on_read, front_end, grouping)


def evolve(
    source: Run | Network | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    group: str | None = None,
    test_group: Sequence[str] = (),
    overwrite: bool = False,
    device: str = "auto",
    **options: Any,
) -> Run:
    """Improve a network by differential evolution, scored as the integer network that is deployed. Return the new run.

    Args:
        source: A finished run or its folder, or a float network or its `.snn` file.
        out: The new run's folder. An unfinished run there resumes.
        data: The data set. A run needs it only if its own has moved.
        group: How to find each sample's speaker or patient. A run knows its own.
        test_group: The groups to test on.
        overwrite: Whether a finished run in `out` may be replaced.
        device: "auto", "cpu", "cuda" or "cuda:N".
        **options: The other options of `spikerig evolve`, such as `bits`, `generations` and `seed`. `target` may
            be a `Backend` as well as a name.

    Example:
        >>> net = spikerig.evolve("runs/a", "runs/b", bits=4).network()
    """
    _check_names(options, _names(cade.Settings, evolution.Plan))
    backend = options["target"] if isinstance(options.get("target"), Backend) else None
    if backend:
        options["target"] = backend.name
    settings = cade.Settings(**_own(cade.Settings, options))
    plan = evolution.Plan(**_own(evolution.Plan, options))
    grouping = Grouping.from_options(group, test_group)
    if not isinstance(source, Run | Network):
        source = Network.read(source) if Path(source).is_file() else Run.open(source)
    data_name = None if data is None else os.fspath(data)
    with cluster.joined(device):
        outcome = evolution.evolve(
            source, Path(out), settings, plan, data_name, overwrite, backend=backend, grouping=grouping
        )
    return outcome.run


def _recipe(options: Mapping[str, Any]) -> Recipe:
    settings = _own(Recipe, options)
    if settings.get("teacher"):
        settings["teacher"] = os.fspath(settings["teacher"])
    settings.setdefault("least_steps", 0 if "epochs" in options else _LEAST_STEPS)
    return Recipe(**settings)


def _network_to_tune(options: dict[str, Any]) -> tuple[Network, Run | None] | None:
    """Return the network that `pretrain` stands for, and its run if it has one, or None if it is data or a model.

    The options that describe the network are then taken out of `options`.
    """
    given = options.get("pretrain")
    if not given:
        return None
    run = Run.open(given) if not isinstance(given, Network) and is_run(given) else None
    if run and run.has_model and not run.has_fixed_grid:
        return None
    is_file = not isinstance(given, Network) and not run
    if is_file and not registry.format_of(Path(given)) and Path(given).suffix.lower() not in interchange.CHECKPOINTS:
        return None

    for name in sorted(_names(SewConfig, RecurrentConfig) & options.keys()):
        raise InputError(f"--{name.replace('_', '-')} does not apply to a network that is fine-tuned.")
    _check_names(options, {*_names(Recipe), *_FOR_NETWORKS})
    load_options = {name: options.pop(name) for name in _LOAD_OPTIONS if name in options}
    if is_file:
        net = interchange.load(given, **load_options)
    elif load_options:
        raise InputError(f"--{next(iter(load_options)).replace('_', '-')} applies only to a network's file.")
    else:
        net = run.float_network() if run else given
    options["pretrain"] = None if isinstance(given, Network) else os.fspath(given)
    return replace(net, readout=options.pop("readout", net.readout)), run


def _names(*settings_classes: Any) -> set[str]:
    return {field.name for settings_class in settings_classes for field in fields(settings_class)}


def _own(settings_class: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are fields of a dataclass."""
    return {name: options[name] for name in _names(settings_class) if name in options}


def _check_names(given: Iterable[str], known: set[str]) -> None:
    for name in given:
        if name not in known:
            near = get_close_matches(name, known, n=1)
            hint = f" Did you mean '{near[0]}'?" if near else ""
            raise InputError(f"There is no option '{name}'.{hint}")
