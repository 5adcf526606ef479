"""What a NIR graph's numbers mean: by NIR's own equations, or as the library that wrote the graph meant them.

NIR's neurons are differential equations in continuous time, which are stepped here by forward Euler:

    tau_syn * dI/dt = -I + w_in * x           (only the Cuba nodes have this current; in the others, I = x)
    tau * dv/dt = (v_leak - v) + r * I        (I and IF have no leak: dv/dt = r * I)

A variable's *leak* is the share of its value that it loses in one step, and its *gain* is the factor on its input.
A graph's *source* is the library that wrote it. Each source means its own step and reset, and writes neither down.
A `Convention` supplies them, and corrects what that source's exporter gets wrong.
"""

from __future__ import annotations

import math
from typing import ClassVar

import nir
import numpy as np

from spikerig.models.formats.nir_graph import Graph
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError, check_choice

# How a neuron can reset, with the words for it in a notice.
RESETS = {
    "zero-now": "a reset to zero, or to v_reset, in the step of the spike",
    "zero-delayed": "a reset to zero in the step after the spike, whose input is lost",
    "subtract-now": "a reset by subtraction in the step of the spike",
    "subtract-delayed": "a reset by subtraction in the step after the spike",
    "none": "no reset",
}
_TAU_TOLERANCE = 1e-6  # the share by which a time constant may be below dt, since files round it to float32
_ROUNDING = 1e-5  # two numbers that agree this closely, relatively, were equal before they were written


def check_dt(dt: float | None) -> float:
    """Return `dt` if it is a valid length of a step. A NIR graph can be neither read nor written without one."""
    if dt is None:
        raise InputError("NIR is in continuous time, so the length of a step is needed: give dt (--dt), in seconds.")
    if not 0 < dt < math.inf:
        raise InputError(f"dt must be a positive number of seconds, not {dt}.")
    return dt


class Convention:
    """NIR's own equations. Each subclass overrides what one library means otherwise.

    Attributes:
        graph: The graph that is being read.
        dt: The length of a step, in seconds.
        library: The source's name as its makers write it.
        usual_dt: The step that its exporter takes by default.
        usual_reset: How its neurons reset by default.
        inclusive: Whether its neurons fire when the voltage equals the threshold.
        subtracts_and_tests: Whether "subtract-now" is the reset that `Equations` calls "subtract and test".
    """

    library: ClassVar[str] = ""
    usual_dt: ClassVar[float | None] = None
    usual_reset: ClassVar[str] = "zero"
    inclusive: ClassVar[bool] = False
    subtracts_and_tests: ClassVar[bool] = False

    def __init__(self, graph: Graph, dt: float | None) -> None:
        self.graph = graph
        stated = self.stated_dt()
        if dt is not None and stated is not None and not math.isclose(dt, stated, rel_tol=_ROUNDING):
            raise InputError(f"{self.library} wrote this graph for a dt of {stated:g} s, not {dt:g}: leave dt out.")
        if dt is None:
            dt = stated or self.usual_dt
        if dt is None:
            raise InputError(
                "NIR is in continuous time, so the length of a step is needed: give dt (--dt), in seconds, "
                f"or the library that wrote the graph as source (--source): {', '.join(SOURCES)}."
            )
        self.dt = check_dt(dt)

    def stated_dt(self) -> float | None:
        """Return the only step for which the source can have written this graph, if that is known."""
        return None

    def leak(self, tau: Array, field: str) -> Array:
        """Return the leak of a variable whose time constant is `tau`. `field` names it in an error."""
        if tau.min() < self.dt * (1 - _TAU_TOLERANCE):
            advice = "" if self.library else " If Norse or snnTorch wrote the graph, give that as source (--source)."
            raise InputError(
                f"its {field} is {tau.min():g} s, and forward Euler needs a dt no longer than that.{advice}"
            )
        return np.minimum(self.dt / tau, 1)

    def voltage_gain(self, r: Array, tau: Array, leak: Array, fires: bool) -> Array:
        """Return the gain of a voltage that leaks. An infinite `tau` with an infinite `r` stands for a gain of 1."""
        if (np.isinf(r) != np.isinf(tau)).any():
            raise InputError("only one of a time constant and its factor is infinite, so its input has no finite gain.")
        return np.where(np.isinf(tau), 1.0, np.nan_to_num(r) * leak)

    def current_gain(self, w_in: Array, tau: Array, leak: Array) -> Array:
        """Return the gain of a synaptic current."""
        return self.voltage_gain(w_in, tau, leak, fires=True)

    def leakless_gain(self, r: Array) -> Array:
        """Return the gain of the voltage of an I or IF node."""
        return r * self.dt

    def start_voltage(self, v_leak: Array, v_reset: Array) -> Array:
        """Return the voltage before the first step, which is that of rest."""
        return v_leak

    def exact_reset(self, reset: str, name: str) -> str:
        """Return the one of `RESETS` that "zero" or "subtract" stands for in the node called `name`."""
        return f"{reset}-now"

    def remarks(self, resets: set[str]) -> list[str]:
        """Return sentences on what the file cannot show. `resets` are those of `RESETS` that are in use."""
        return [
            "Exporters write neither their step nor their reset, so another library's network may fire otherwise: "
            f"give source (--source) if one of {', '.join(SOURCES)} wrote it, or else reset (--reset)."
        ]


class FirstRelease(Convention):
    """The graphs of spikerig 0.1.0, in which `v_leak` holds a bias, and every voltage starts at zero."""

    def start_voltage(self, v_leak: Array, v_reset: Array) -> Array:
        return np.zeros(())


class _SnnTorch(Convention):
    """snnTorch writes a decay `beta` as `tau = dt / (1 - beta)`, with factors that make every gain 1."""

    library = "snnTorch"
    usual_dt = 1e-4
    usual_reset = "subtract"
    subtracts_and_tests = True

    def stated_dt(self) -> float | None:
        return self.usual_dt

    def leak(self, tau: Array, field: str) -> Array:
        """A learned decay may have left the range from 0 to 1. snnTorch clamps it in running, but not in writing."""
        decay = np.clip(1 - self.dt / tau, 0, 1)
        was_float32 = (tau.astype(np.float32) == tau).all()
        if was_float32:  # then so was the decay, and rounding undoes the error of the division
            decay = decay.astype(np.float32).astype(float)
        return np.asarray(1 - decay)

    def voltage_gain(self, r: Array, tau: Array, leak: Array, fires: bool) -> Array:
        if not np.allclose(r, tau / self.dt, rtol=_ROUNDING):
            raise InputError("snnTorch writes r and w_in as tau / 1e-4, and these differ: check source (--source).")
        return np.ones(())

    def exact_reset(self, reset: str, name: str) -> str:
        """Resets are delayed by default. `Leaky` alone keeps that step's input, which equals a reset to zero now."""
        is_recurrent = name.endswith(".lif") and f"{name.removesuffix('lif')}w_rec" in self.graph.nodes
        is_leaky = isinstance(self.graph.nodes[name], nir.LIF) and not is_recurrent
        if reset == "zero" and is_leaky:
            return "zero-now"
        return f"{reset}-delayed"

    def remarks(self, resets: set[str]) -> list[str]:
        return [
            "snnTorch's exporter drops reset_mechanism and reset_delay, which reset (--reset) restores. "
            "It also drops inhibition, graded spikes and any module that it does not know, which nothing restores."
        ]


class _Norse(Convention):
    """Norse 1.1 writes each time constant multiplied by its step, and leaves out `w_in`."""

    library = "Norse"
    usual_dt = 1e-3

    def __init__(self, graph: Graph, dt: float | None) -> None:
        super().__init__(graph, dt)
        fields = ("tau", "tau_mem", "tau_syn")
        taus = [getattr(node, field) for node in graph.nodes.values() for field in fields if hasattr(node, field)]
        # Other versions write the true time constants. Those are no shorter than a step, and the products are.
        self._has_products = any(np.min(tau) < self.dt * (1 - _TAU_TOLERANCE) for tau in taus)

    def leak(self, tau: Array, field: str) -> Array:
        return super().leak(tau / self.dt if self._has_products else tau, field)

    def current_gain(self, w_in: Array, tau: Array, leak: Array) -> Array:
        """Norse adds its input to the current whole. A `w_in` of 1 is only NIR's default."""
        if (w_in == 1).all():
            return np.ones(())
        return super().current_gain(w_in, tau, leak)

    def leakless_gain(self, r: Array) -> Array:
        return r

    def remarks(self, resets: set[str]) -> list[str]:
        if self._has_products:
            step = "Its time constants were divided by that step, which must be the dt of both its cells and to_nir."
        else:
            step = "That step must be the dt of its cells, and any time constants were taken as they are written."
        return [step, "Norse's exporter drops v_reset, and any module that it does not know, such as LICell or a pool."]


class _Sinabs(Convention):
    """Sinabs counts time in steps, and decays exponentially."""

    library = "Sinabs"
    usual_dt = 1.0
    usual_reset = "subtract"
    inclusive = True

    def stated_dt(self) -> float | None:
        return self.usual_dt

    def leak(self, tau: Array, field: str) -> Array:
        if tau.min() <= 0:
            raise InputError(f"its {field} must be positive.")
        return np.asarray(-np.expm1(-1 / tau))

    def voltage_gain(self, r: Array, tau: Array, leak: Array, fires: bool) -> Array:
        """By default, Sinabs' `LIF` scales its input by its leak, and its `ExpLeak` does not."""
        return r * leak if fires else r

    def remarks(self, resets: set[str]) -> list[str]:
        return [
            "These neurons fire at most once in a step, as with SingleSpike. Sinabs' default fires several times "
            "once a voltage reaches twice its threshold, and then differs.",
            "Its exporter also drops min_v_mem, tau_syn and norm_input, which are taken to have their defaults.",
        ]


class _SpikingJelly(Convention):
    """SpikingJelly follows NIR's equations, but fires at the threshold itself, and starts at `v_reset`."""

    library = "SpikingJelly"
    usual_dt = 1e-4
    inclusive = True

    def stated_dt(self) -> float | None:
        """A neuron that takes its input whole shows the step, since its `r` was chosen to undo it."""
        for node in self.graph.nodes.values():
            if isinstance(node, nir.IF) and np.max(node.r) > 0:
                return float(1 / np.max(node.r))
            if isinstance(node, nir.CubaLIF) and np.max(node.r) > 0:
                return float(np.max(node.tau_mem) / np.max(node.r))
            if isinstance(node, nir.LIF) and np.max(node.r) > 1:
                return float(np.max(node.tau) / np.max(node.r))
        return None

    def voltage_gain(self, r: Array, tau: Array, leak: Array, fires: bool) -> Array:
        return _without_rounding_error(super().voltage_gain(r, tau, leak, fires))

    def leakless_gain(self, r: Array) -> Array:
        return _without_rounding_error(super().leakless_gain(r))

    def start_voltage(self, v_leak: Array, v_reset: Array) -> Array:
        return v_reset

    def remarks(self, resets: set[str]) -> list[str]:
        if self.stated_dt() is None:
            return ["The graph does not show its step, which must be the dt that export_to_nir was given."]
        return []


def _without_rounding_error(gain: Array) -> Array:
    """Make a gain that is nearly 1 exactly that, so that a voltage which should equal its threshold does."""
    return np.where(np.isclose(gain, 1, rtol=_ROUNDING), 1.0, gain)


SOURCES: dict[str, type[Convention]] = {
    "snntorch": _SnnTorch,
    "norse": _Norse,
    "sinabs": _Sinabs,
    "spikingjelly": _SpikingJelly,
}


def choose_resets(convention: Convention, names: list[str], given: str | None) -> dict[str, str]:
    """Return one of `RESETS` for each of the firing nodes in `names`.

    Args:
        convention: How the graph is read.
        names: The nodes that fire and reset.
        given: The user's choices between commas. Each is a reset for all nodes, or `NODE=RESET` for one.

    Example:
        >>> choose_resets(convention, ["lif1", "lif2"], "subtract,lif2=none")
        {'lif1': 'subtract-now', 'lif2': 'none'}
    """
    for_all = convention.usual_reset
    by_node = {}
    choices = given.split(",") if given else []
    for choice in choices:
        name, _, reset = choice.strip().rpartition("=")
        reset = "zero" if reset == "value" else reset  # the name that `LIF` has for it
        check_choice("reset", reset, ["zero", "subtract", *RESETS])
        if name:
            check_choice("node that fires", name, names)
            by_node[name] = reset
        else:
            for_all = reset

    resets = {}
    for name in names:
        reset = by_node.get(name, for_all)
        resets[name] = reset if reset in RESETS else convention.exact_reset(reset, name)
    return resets


def describe(convention: Convention, resets: dict[str, str]) -> str:
    """Say how a graph was read, as the end of a sentence that starts with the file's name, and what may differ."""
    how = f"as {convention.library} means it" if convention.library else "by NIR's own equations"
    in_use = list(dict.fromkeys(resets.values()))
    facts = [f"a step of {convention.dt:g} s"]
    for reset in in_use:
        nodes = ", ".join(f"'{name}'" for name in resets if resets[name] == reset)
        where = f" in {nodes}" if len(in_use) > 1 else ""
        facts.append(f"{RESETS[reset]} ({reset}){where}")
    first = f"was read {how}, assuming {'; '.join(facts)}."
    return " ".join([first, *convention.remarks(set(in_use))])
