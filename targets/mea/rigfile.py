"""The rig file, which describes a stimulator, a recorder and their wiring.

It is TOML in which an unknown key is an error, and every quantity has a unit and a plausible range.

Each table of the file is a pydantic model here, and `RigFile` is the whole. A validator's `ValueError` is worded to
follow the name of its key, which `parse_rig` puts before it. See `docs/mea-rigs.md`.
"""

from __future__ import annotations

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from spikerig.support.errors import InputError
from spikerig.support.files import check_version, existing_file
from spikerig.targets.mea import spellings
from spikerig.targets.mea.pulses import Pulse, Train, Unit
from spikerig.targets.mea.quantities import Quantity, quantity
from spikerig.targets.mea.safety import Limits, Profile, check

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

VERSION = 1
MAX_BYTES = 2**20
# The most that is plausible for an electrode's impedance times its area. Even 10 uF/cm2, which is a low capacitance
# for bare metal, gives only 16 Ohm cm2 at 1 kHz.
_MAX_OHM_CM2 = 100

_CURRENT = Quantity("u", "A", "10 nA", "5 mA")
_VOLTAGE = Quantity("m", "V", "1 mV", "15 V")


def _amplitude(text: object) -> tuple[float, str]:
    """Read a current or a voltage, and return its value and its unit."""
    for kind in (_CURRENT, _VOLTAGE):
        if kind.matches(text):
            return kind.read(text), kind.unit
    raise ValueError(f'needs a number and its unit in quotes, such as "2 uA" or "500 mV", not {text!r}')


Width = Annotated[float, quantity("u", "s", "10 us", "100 ms")]
Rate = Annotated[float, quantity("", "Hz", "1 mHz", "10 kHz")]
Name = Annotated[str, Field(min_length=1), BeforeValidator(spellings.as_name)]
_IN_ANY_CASE = BeforeValidator(spellings.as_word)
_PERHAPS_QUOTED = BeforeValidator(spellings.as_whole_number)


class _Section(BaseModel):
    """A table of the file. It refuses keys that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class BuiltInStimulator(_Section):
    """The emulator's stimulator, or one that only logs what it would have sent."""

    driver: Literal["emulator", "none"]


class SerialStimulator(_Section):
    """A Stimjim, or the far end of spikerig's own protocol."""

    driver: Literal["stimjim", "spikerig"]
    port: Name


class PulsePalStimulator(_Section):
    """A Pulse Pal 2, with one output wired to the recorder, to align their clocks."""

    driver: Literal["pulse-pal"]
    port: Name
    sync_output: Annotated[StrictInt, Field(ge=1, le=4), _PERHAPS_QUOTED]


class EmulatorSource(_Section):
    """The emulated culture. `drift` multiplies the speed at which real cultures drift.

    `artefacts` is what a pulse leaves in the recorder. `noise` is how often noise passes an electrode's threshold.
    """

    driver: Literal["emulator"]
    dead: StrictBool = False
    drift: Annotated[float, Field(ge=0, le=1000, strict=True)] = 1.0
    artefacts: Annotated[Literal["brief", "late", "saturating", "settling"], _IN_ANY_CASE] = "brief"
    noise: Annotated[float, quantity("", "Hz", "0 Hz", "100 Hz")] = 0.02


class ReplaySource(_Section):
    """A recording, or one well of it. A relative path starts at the rig file."""

    driver: Literal["replay"]
    file: Path
    well: Name | None = None


class OpenEphysSource(_Section):
    """The Event Broadcaster of a running Open Ephys GUI."""

    driver: Literal["open-ephys"]
    address: Annotated[str, Field(pattern="^tcp://")]
    electrodes: Annotated[tuple[Name, ...], Field(min_length=1, max_length=4096)]
    sync_line: Annotated[StrictInt, Field(ge=0, le=255), _PERHAPS_QUOTED]
    stream: Name | None = None

    @field_validator("electrodes")
    @classmethod
    def _are_distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(names)) < len(names):
            raise ValueError("names an electrode twice")
        return names


class RemoteSource(_Section):
    """The far end of spikerig's own protocol."""

    driver: Literal["spikerig"]
    port: Name


class _Electrodes(_Section):
    diameter: Annotated[float, quantity("u", "m", "1 um", "1 mm")]
    impedance: Annotated[float, quantity("k", "Ohm", "100 Ohm", "5 MOhm")] | None = None


class _Pulse(_Section):
    amplitude: Annotated[tuple[float, Unit], BeforeValidator(_amplitude)]
    width: Width
    gap: Annotated[float, quantity("u", "s", "0 us", "100 ms")] = 0.0
    leading: Annotated[Literal["negative", "positive"], _IN_ANY_CASE] = "negative"


class _Limits(_Section):
    """The table [limits]. `Limits` explains each."""

    current: Annotated[float, BeforeValidator(_CURRENT.read)] = Limits.current_ua
    voltage: Annotated[float, BeforeValidator(_VOLTAGE.read)] = Limits.voltage_mv
    charge: Annotated[float, quantity("n", "C", "0.001 nC", "1 uC")] = Limits.charge_nc
    charge_density: Annotated[float, quantity("m", "C/cm2", "1 uC/cm2", "25 mC/cm2")] = Limits.charge_density_mc_cm2
    rate: Rate = Limits.rate_hz
    width: Width = Limits.width_us
    train: Annotated[float, quantity("", "s", "100 us", "3600 s")] = Limits.train_s
    dose: Annotated[StrictInt, Field(ge=1, le=100_000), _PERHAPS_QUOTED] = Limits.dose_pulses
    sustained_rate: Rate = Limits.sustained_hz
    blind: Annotated[float, quantity("", "%", "1 %", "100 %")] = Limits.blind_percent
    lateness: Annotated[float, quantity("", "s", "1 ms", "2 s")] = Limits.lateness_s

    def as_limits(self) -> Limits:
        return Limits(
            current_ua=self.current,
            voltage_mv=self.voltage,
            charge_nc=self.charge,
            charge_density_mc_cm2=self.charge_density,
            rate_hz=self.rate,
            width_us=self.width,
            train_s=self.train,
            dose_pulses=self.dose,
            sustained_hz=self.sustained_rate,
            blind_percent=self.blind,
            lateness_s=self.lateness,
        )


class Timing(_Section):
    """The table [timing], in seconds.

    Attributes:
        blank: How long after a pulse all that is heard counts as an artefact.
        window: How long after a pulse the response is counted.
        interval: The time from one trial's start to the next's.
        sync_tolerance: How far a sync pulse may stray from its expected time.
    """

    blank: Annotated[float, quantity("", "s", "1 ms", "1 s")] = Profile.blank_s
    window: Annotated[float, quantity("", "s", "2 ms", "60 s")] = 0.1
    interval: Annotated[float, quantity("", "s", "2 ms", "600 s")] = 1.0
    sync_tolerance: Annotated[float, quantity("", "s", "10 us", "100 ms")] = 0.005

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if not self.blank < self.window <= self.interval:
            raise ValueError("needs blank < window <= interval")
        return self


class RigFile(_Section):
    """A rig as its file describes it. `wiring` names the electrode on each of the stimulator's channels."""

    version: StrictInt = VERSION
    stimulator: Annotated[BuiltInStimulator | SerialStimulator | PulsePalStimulator, Field(discriminator="driver")]
    source: Annotated[EmulatorSource | ReplaySource | OpenEphysSource | RemoteSource, Field(discriminator="driver")]
    wiring: Annotated[dict[int, Name], Field(min_length=1)]
    electrodes: _Electrodes
    pulse: _Pulse
    limits: _Limits = _Limits()
    timing: Timing = Timing()

    @field_validator("stimulator", "source", mode="before")
    @classmethod
    def _names_its_driver_in_any_case(cls, table: Any) -> Any:
        if isinstance(table, dict) and "driver" in table:
            return table | {"driver": spellings.as_word(table["driver"])}
        return table

    @field_validator("wiring")
    @classmethod
    def _names_electrodes_as_recorded(cls, wiring: dict[int, str], info: ValidationInfo) -> dict[int, str]:
        source = info.data.get("source")
        recorded = source.electrodes if isinstance(source, OpenEphysSource) else ()
        return {channel: spellings.as_recorded(name, recorded) for channel, name in wiring.items()}

    @field_validator("wiring", mode="before")
    @classmethod
    def _has_plain_numbers(cls, wiring: Any) -> Any:
        # Pydantic would read both "1" and "01" as channel 1, and keep only one of the two lines.
        if isinstance(wiring, dict) and not all(re.fullmatch(r"0|[1-9][0-9]*", str(key)) for key in wiring):
            raise ValueError("takes a channel's number and an electrode's name on each line, such as 1 = \"E12\"")
        return wiring

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if self.stimulator.driver == "emulator" and self.source.driver != "emulator":
            raise ValueError("the emulator's stimulator reaches only the emulator's culture")
        if self.source.driver == "emulator" and self.has_hardware:
            raise ValueError("the emulator's culture cannot answer a real stimulator")
        if self.stimulator.driver == "none" and not self.can_simulate_time:
            raise ValueError("a live recorder is aligned by sync pulses, so it needs a real stimulator")
        profile = self.profile
        max_kohm = _MAX_OHM_CM2 / profile.area_cm2 / 1000
        if profile.impedance_kohm and profile.impedance_kohm > max_kohm:
            raise ValueError(
                f"an electrode of {profile.diameter_um:g} um has a plausible impedance of up to {max_kohm:.4g} kOhm, "
                f"not {profile.impedance_kohm:g} kOhm: check the units of both"
            )
        check(Train(tuple(self.wiring), self.stimulus), profile)
        return self

    @property
    def has_hardware(self) -> bool:
        """Whether a pulse may reach tissue."""
        return not isinstance(self.stimulator, BuiltInStimulator)

    @property
    def can_simulate_time(self) -> bool:
        """Whether the rig has no live device, and so need not run in real time."""
        return not self.has_hardware and isinstance(self.source, EmulatorSource | ReplaySource)

    @property
    def profile(self) -> Profile:
        """What the safety layer needs to know."""
        return Profile(
            wiring=self.wiring,
            diameter_um=self.electrodes.diameter,
            impedance_kohm=self.electrodes.impedance,
            leading=self.pulse.leading,
            limits=self.limits.as_limits(),
            blank_s=self.timing.blank,
        )

    @property
    def stimulus(self) -> Pulse:
        """The pulse that experiments send."""
        size, unit = self.pulse.amplitude
        amplitude = -size if self.pulse.leading == "negative" else size
        return Pulse(amplitude, unit, self.pulse.width, self.pulse.gap)


def read_rig(path: str | os.PathLike[str]) -> RigFile:
    """Read the rig file at `path`. The names "emulator" and "dead-culture" stand for the built-in rigs."""
    name = spellings.as_word(path)
    if name in ("emulator", "dead-culture") and (name == path or not Path(path).is_file()):
        return _built_in(dead=name == "dead-culture")
    path = existing_file(path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 MB, so it is no rig file.")
    try:
        text = path.read_text("utf-8-sig")
        tables = tomllib.loads(text.replace("=\N{NO-BREAK SPACE}", "= ").replace("\N{NO-BREAK SPACE}=", " ="))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None
    tables["version"] = spellings.as_whole_number(tables.get("version", VERSION))
    check_version(tables, VERSION, path)
    rig = parse_rig(tables, str(path))
    if isinstance(rig.source, ReplaySource):  # a recording's path starts at the rig file's folder
        source = rig.source.model_copy(update={"file": path.parent / rig.source.file})
        return rig.model_copy(update={"source": source})
    return rig


def parse_rig(tables: Mapping[str, Any], origin: str = "The rig") -> RigFile:
    """Check the `tables` of a rig file, as TOML gives them. An error begins with `origin`, such as its path."""
    try:
        return RigFile.model_validate(tables)
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, so report an unknown key first.
        problems = error.errors()
        unknown_keys = [problem for problem in problems if problem["type"] == "extra_forbidden"]
        cause = unknown_keys[0] if unknown_keys else problems[0]
        raise InputError(f"{origin}: {_explain(cause).rstrip('.')}.") from None


def logged_profile(rig: Mapping[str, Any]) -> Profile:
    """Return the wiring and the limits of the `rig` in a log's header, whose quantities are plain numbers."""
    file = RigFile.model_construct(
        wiring={int(channel): electrode for channel, electrode in rig["wiring"].items()},
        electrodes=_Electrodes.model_construct(**rig["electrodes"]),
        pulse=_Pulse.model_construct(**rig["pulse"]),
        limits=_Limits.model_construct(**rig["limits"]),
        timing=Timing.model_construct(**rig["timing"]),
    )
    return file.profile


def _explain(problem: ErrorDetails) -> str:
    """Put one of pydantic's problems into the words of a rig file."""
    place = [str(part) for part in problem["loc"]]
    if len(place) > 1 and place[0] in ("stimulator", "source"):
        del place[1]  # pydantic puts the driver's name between the table and its key
    key = ".".join(place)
    match problem["type"]:
        case "extra_forbidden":
            if similar := _similar_key(place[-1]):
                return f"there is no key {key!r}: did you mean '{similar}'"
            return f"there is no key {key!r}"
        case "missing":
            return f"'{key}' is missing"
        case "union_tag_not_found":
            return f"'{key}.driver' is missing"
        case "union_tag_invalid":
            return f"'{key}.driver' must be one of {problem['ctx']['expected_tags']}"
        case "value_error":
            reason = str(problem["ctx"]["error"])
            return f"'{key}' {reason}" if key else reason
    message = problem["msg"]
    return f"'{key}' is not valid: {message[0].lower()}{message[1:]}"


def _similar_key(unknown: str) -> str | None:
    """Return the key of any table that is most like the `unknown` one, if any is close."""
    known: set[str] = set()
    for section in _Section.__subclasses__():
        known.update(section.model_fields)
    matches = difflib.get_close_matches(unknown.lower(), known - {unknown}, n=1)
    return matches[0] if matches else None


def _built_in(dead: bool) -> RigFile:
    return parse_rig(
        {
            "stimulator": {"driver": "emulator"},
            "source": {"driver": "emulator", "dead": dead, "artefacts": "saturating" if dead else "brief"},
            "wiring": dict(enumerate(["22", "27", "36", "43", "56", "63", "72", "77"])),
            "electrodes": {"diameter": "30 um", "impedance": "100 kOhm"},
            "pulse": {"amplitude": "2 uA", "width": "200 us"},
        }
    )
