"""Take a spiking network from training to a neuromorphic target, and prove that the spikes match."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spikerig import plot as plot
    from spikerig.host.data.prediction import predict as predict
    from spikerig.host.interchange import export as export
    from spikerig.host.interchange import from_torch as from_torch
    from spikerig.host.interchange import load as load
    from spikerig.host.learning.api import evolve as evolve
    from spikerig.host.learning.api import train as train
    from spikerig.host.reports.for_programs import write_csv as write_csv
    from spikerig.host.reports.for_programs import write_junit as write_junit
    from spikerig.host.reports.inspection import inspect as inspect
    from spikerig.host.reports.pages import write_html as write_html
    from spikerig.models.ir.delays import Delayed as Delayed
    from spikerig.models.ir.network import Network as Network
    from spikerig.models.ir.plasticity import STDP as STDP
    from spikerig.models.ir.projections import Conv as Conv
    from spikerig.models.ir.projections import Dense as Dense
    from spikerig.models.ir.projections import OneToOne as OneToOne
    from spikerig.models.ir.projections import Sparse as Sparse
    from spikerig.models.neurons import LIF as LIF
    from spikerig.models.neurons import Graded as Graded
    from spikerig.models.neurons import Input as Input
    from spikerig.models.neurons import Integrator as Integrator
    from spikerig.sim.backend import Backend as Backend
    from spikerig.sim.backend import Trace as Trace
    from spikerig.sim.backend import connect as connect
    from spikerig.sim.backend import run as run
    from spikerig.sim.calibration import quantize as quantize
    from spikerig.sim.conformance import conform as conform
    from spikerig.sim.conformance.verdicts import Report as Report
    from spikerig.sim.recording import Recording as Recording
    from spikerig.sim.streaming import stream as stream
    from spikerig.support.errors import InputError as InputError
    from spikerig.support.errors import SpikerigError as SpikerigError
    from spikerig.support.errors import TargetError as TargetError
    from spikerig.support.errors import UnsupportedError as UnsupportedError
    from spikerig.support.notices import Notice as Notice

__version__: str

# Each name loads on first use, so that `spikerig --help` does not wait for NumPy, let alone torch.
_EXPORTS = {
    "host.data.prediction": ("predict",),
    "host.interchange": ("export", "from_torch", "load"),
    "host.learning.api": ("evolve", "train"),
    "host.reports.for_programs": ("write_csv", "write_junit"),
    "host.reports.inspection": ("inspect",),
    "host.reports.pages": ("write_html",),
    "support.errors": ("InputError", "SpikerigError", "TargetError", "UnsupportedError"),
    "support.notices": ("Notice",),
    "models.ir.network": ("Network",),
    "models.ir.plasticity": ("STDP",),
    "models.neurons": ("LIF", "Graded", "Input", "Integrator"),
    "models.ir.delays": ("Delayed",),
    "models.ir.projections": ("Conv", "Dense", "OneToOne", "Sparse"),
    "sim.calibration": ("quantize",),
    "sim.backend": ("Backend", "Trace", "connect", "run"),
    "sim.conformance": ("conform",),
    "sim.recording": ("Recording",),
    "sim.streaming": ("stream",),
    "sim.conformance.verdicts": ("Report",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted([*_HOMES, "plot"])

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("spikerig.support.versions").package_version("spikerig")
        if name == "plot":
            return import_module("spikerig.plot")
        if name not in _HOMES:
            raise AttributeError(f"module 'spikerig' has no attribute '{name}'")
        globals()[name] = getattr(import_module(f"spikerig.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
