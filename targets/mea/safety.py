"""The rules for stimulating living tissue. A train that breaks one is refused, never clipped.

A *train* is a series of equal pulses, and each pulse has two *phases* of opposite sign. These rules check one train
by itself. The limits that add up over many trains are in `dose`. See `docs/mea-rigs.md`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from numbers import Integral
from types import MappingProxyType
from typing import Literal, NamedTuple

from spikerig.support.errors import InputError
from spikerig.targets.mea.pulses import Capabilities, Pulse, Train

_MAX_PULSES = 10**6  # in one train
_MAX_ROUNDING = 0.05  # the largest relative error from rounding a value to a device's resolution
_SLACK = 1 + 1e-9  # so that floating point does not refuse a value that is exactly at its limit


class UnsafeError(InputError):
    """The safety layer refused to stimulate. Nothing was sent."""


class LateError(UnsafeError):
    """One train was withheld, since it would have been late. The stimulator is still armed."""

    exit_code = 1


class LimitError(UnsafeError):
    """A run reached a limit on dose, blind time or lateness, which disarms the stimulator.

    `reason` is a sentence without its full stop, and `key` names the limit in the rig file.
    """

    exit_code = 1

    def __init__(self, reason: str, key: str) -> None:
        super().__init__(f"{reason}. Stimulation was stopped. If that is intended, raise '{key}' under [limits].")


class StallError(LimitError):
    """The function of a closed loop did not return in time, which disarms the stimulator. No key raises this limit."""

    def __init__(self, message: str) -> None:
        UnsafeError.__init__(self, message)


@dataclass(frozen=True)
class Limits:
    """The most that one electrode may be given. The last four are limits over time, which `dose` enforces.

    Attributes:
        current_ua: The amplitude of a current pulse.
        voltage_mv: The amplitude of a voltage pulse.
        charge_nc: The charge of one phase.
        charge_density_mc_cm2: That charge over the electrode's area. The default is for platinum.
        rate_hz: The rate of pulses, within a train or from one to the next.
        width_us: The length of a phase, and of the gap between the two.
        train_s: The length of a train.
        dose_pulses: The allowance for bursts: any T seconds may hold `dose_pulses` + T * `sustained_hz` pulses.
        sustained_hz: The rate that may be kept up for ever.
        blind_percent: The share of time in which the recorder may be blanked, which means ignored, around pulses.
        lateness_s: How long after it was due a pulse may still be sent.
    """

    current_ua: float = 3.0
    voltage_mv: float = 800.0
    charge_nc: float = 3.0
    charge_density_mc_cm2: float = 0.4
    rate_hz: float = 200.0
    width_us: float = 1000.0
    train_s: float = 10.0
    dose_pulses: int = 300
    sustained_hz: float = 20.0
    blind_percent: float = 70.0
    lateness_s: float = 0.1

    def __post_init__(self) -> None:
        if not all(0 < limit < math.inf for limit in astuple(self)):
            raise InputError("Every limit must be positive and finite.")

    def raised(self) -> dict[str, float]:
        """Return the limits that are above their defaults, by the names of their fields."""
        defaults = asdict(Limits())
        return {name: limit for name, limit in asdict(self).items() if limit > defaults[name]}


class _RigFileKey(NamedTuple):
    key: str
    unit: str


# How a rig file writes each field of `Limits`.
_RIG_FILE_KEYS = {
    "current_ua": _RigFileKey("current", "uA"),
    "voltage_mv": _RigFileKey("voltage", "mV"),
    "charge_nc": _RigFileKey("charge", "nC"),
    "charge_density_mc_cm2": _RigFileKey("charge_density", "mC/cm2"),
    "rate_hz": _RigFileKey("rate", "Hz"),
    "width_us": _RigFileKey("width", "us"),
    "train_s": _RigFileKey("train", "s"),
    "dose_pulses": _RigFileKey("dose", "pulses"),
    "sustained_hz": _RigFileKey("sustained_rate", "Hz"),
    "blind_percent": _RigFileKey("blind", "%"),
    "lateness_s": _RigFileKey("lateness", "s"),
}


@dataclass(frozen=True)
class Profile:
    """What the rules need to know of a rig.

    Attributes:
        wiring: The name of the electrode on each channel that may be used.
        diameter_um: The diameter of an electrode.
        impedance_kohm: The least impedance of any electrode. A voltage pulse needs it, to bound its charge.
        leading: The sign of a pulse's first phase.
        limits: The most that an electrode may be given.
        blank_s: How long the recorder is blind after a pulse.
    """

    wiring: Mapping[int, str]
    diameter_um: float
    impedance_kohm: float | None = None
    leading: Literal["negative", "positive"] = "negative"
    limits: Limits = Limits()
    blank_s: float = 0.01

    def __post_init__(self) -> None:
        vars(self).update(wiring=MappingProxyType(dict(self.wiring)))  # a copy that no one can change
        if len(set(self.wiring.values())) < len(self.wiring):
            raise InputError("Two channels are wired to one electrode, which would get the sum of their pulses.")
        for size in (self.diameter_um, self.impedance_kohm):
            if size is not None and not 0 < size < math.inf:
                raise InputError("An electrode's diameter and impedance must be positive and finite.")

    @property
    def area_cm2(self) -> float:
        """The area of an electrode, as a flat disc."""
        radius_cm = self.diameter_um / 2e4
        return math.pi * radius_cm**2


def approve(train: Train, profile: Profile, device: Capabilities) -> Train:
    """Return `train` rounded to the resolution of the `device`, for the rig that `profile` describes.

    It must keep every rule, both as it was asked for and as rounded. Otherwise this raises an `UnsafeError`.
    """
    check(train, profile)
    pulse = train.pulse
    if pulse.unit not in device.amplitude_steps:
        raise UnsafeError(f"This stimulator takes {' or '.join(device.amplitude_steps)}, not {pulse.unit}.")
    if absent := set(train.channels) - set(device.channels):
        raise UnsafeError(f"This stimulator has no channel {min(absent)} for an electrode.")
    amplitude = _rounded("amplitude", pulse.amplitude, device.amplitude_steps[pulse.unit], pulse.unit)
    _check_limit("amplitude", abs(amplitude), device.max_amplitudes[pulse.unit], pulse.unit)

    width_us = _rounded("width", pulse.width_us, device.time_step_us, "us")
    gap_us = _rounded("gap", pulse.gap_us, device.time_step_us, "us")
    period_us = _rounded("period", train.period_us if train.count > 1 else 0, device.time_step_us, "us")
    stages_us = [width_us]
    if gap_us > 0:
        stages_us.append(gap_us)
    if train.count > 1:
        stages_us.append(period_us - 2 * width_us - gap_us)  # the pause between two pulses
    if min(stages_us) < device.min_time_us:
        raise UnsafeError(f"This stimulator cannot time a phase or a pause of less than {device.min_time_us:g} us.")

    # `operator.index` turns NumPy's integers into Python's, and refuses floats.
    channels = tuple(sorted(operator.index(channel) for channel in train.channels))
    rounded = Train(channels, Pulse(amplitude, pulse.unit, width_us, gap_us), operator.index(train.count), period_us)
    check(rounded, profile)
    return rounded


def charge_nc(pulse: Pulse, profile: Profile) -> float:
    """Return the charge of one phase of `pulse`. For a voltage, it is estimated from the impedance in `profile`."""
    if pulse.unit == "uA":
        return abs(pulse.amplitude) * pulse.width_us / 1000
    if profile.impedance_kohm is None:
        raise UnsafeError("A voltage pulse's charge is unknown without the electrodes' impedance: state it.")
    return abs(pulse.amplitude) / profile.impedance_kohm * pulse.width_us / 1000


def charge_density_mc_cm2(pulse: Pulse, profile: Profile) -> float:
    """Return the charge of one phase of `pulse`, over the area of an electrode in `profile`."""
    return charge_nc(pulse, profile) / 1e6 / profile.area_cm2


def describe_pulse(pulse: Pulse, profile: Profile) -> str:
    """Say in words what `pulse` gives to an electrode of the rig that `profile` describes."""
    return (
        f"{pulse.amplitude:.4g} {pulse.unit} for {pulse.width_us:g} us, then the opposite: "
        f"a charge of {charge_nc(pulse, profile):.3g} nC a phase, "
        f"and a charge density of {charge_density_mc_cm2(pulse, profile):.3g} mC/cm2"
    )


def describe_raised(limits: Limits) -> str:
    """List the limits that are above their defaults, by their keys in a rig file."""
    defaults = asdict(Limits())
    parts = []
    for name, limit in limits.raised().items():
        key, unit = _RIG_FILE_KEYS[name]
        parts.append(f"{key} {limit:g} {unit} (default {defaults[name]:g})")
    return ", ".join(parts) or "none"


def describe_arming(pulse: Pulse, profile: Profile) -> str:
    """Return the two lines that are shown whenever a rig is armed."""
    return f"The rig's pulse is {describe_pulse(pulse, profile)}.\nRaised limits: {describe_raised(profile.limits)}."


def check(train: Train, profile: Profile) -> None:
    """Raise an `UnsafeError` if `train` breaks a rule of the rig that `profile` describes, whatever the device."""
    pulse = train.pulse
    limits = profile.limits
    _check_form(train, profile)
    max_amplitude = limits.current_ua if pulse.unit == "uA" else limits.voltage_mv
    _check_limit("amplitude", abs(pulse.amplitude), max_amplitude, pulse.unit)
    _check_limit("width", pulse.width_us, limits.width_us, "us")
    _check_limit("gap", pulse.gap_us, limits.width_us, "us")
    _check_limit("charge", charge_nc(pulse, profile), limits.charge_nc, "nC")
    _check_limit("charge density", charge_density_mc_cm2(pulse, profile), limits.charge_density_mc_cm2, "mC/cm2")
    if train.count > 1:
        if train.period_us <= pulse.duration_us:
            raise UnsafeError(f"Pulses of {pulse.duration_us:g} us do not fit in a period of {train.period_us:g} us.")
        _check_limit("rate", 1e6 / train.period_us, limits.rate_hz, "Hz")
    _check_limit("train", train.duration_us / 1e6, limits.train_s, "s")


def _check_form(train: Train, profile: Profile) -> None:
    """Refuse a train that makes no sense on this rig, however weak its pulses are."""
    pulse = train.pulse
    if not all(map(math.isfinite, (pulse.amplitude, pulse.width_us, pulse.gap_us, train.period_us))):
        raise UnsafeError("A pulse's amplitude and times must be finite.")
    if not isinstance(train.count, int) or not 1 <= train.count <= _MAX_PULSES:
        raise UnsafeError(f"A train has a whole number of pulses, from 1 to a million, not {train.count}.")
    if pulse.unit not in ("uA", "mV") or pulse.width_us <= 0 or pulse.gap_us < 0 or not pulse.amplitude:
        raise UnsafeError("A pulse needs an amplitude in uA or mV, a positive width, and no negative gap.")
    leads_negative = pulse.amplitude < 0
    must_lead_negative = profile.leading == "negative"
    if leads_negative != must_lead_negative:
        raise UnsafeError(f"On this rig a pulse leads with its {profile.leading} phase.")
    if not all(isinstance(channel, Integral) and not isinstance(channel, bool) for channel in train.channels):
        raise UnsafeError(f"A train names its channels by their numbers, not as {train.channels}.")
    channels = set(train.channels)
    has_repeats = len(channels) < len(train.channels)
    if not channels or has_repeats or not channels.issubset(profile.wiring):
        raise UnsafeError(f"A train goes to some of the wired channels {list(profile.wiring)}, not {train.channels}.")


def _check_limit(name: str, value: float, limit: float, unit: str) -> None:
    if not value <= limit * _SLACK:  # written so that NaN is refused too
        raise UnsafeError(f"The {name} of {value:.6g} {unit} is over the limit of {limit:g} {unit}: lower it.")


def _rounded(name: str, value: float, step: float, unit: str) -> float:
    nearest = round(value / step) * step
    if abs(nearest - value) > _MAX_ROUNDING * abs(value):
        raise UnsafeError(
            f"This stimulator works in steps of {step:g} {unit}, so the {name} of {abs(value):g} {unit} would be "
            f"{abs(nearest):g} {unit}: ask for a whole number of steps."
        )
    return nearest
