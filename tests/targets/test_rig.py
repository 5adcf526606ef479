"""The rig file, the clocks, the sources of spikes, the log and the emulated culture."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from spikerig import InputError, TargetError
from spikerig.targets.mea.alignment import Alignment
from spikerig.targets.mea.culture import ELECTRODES, Culture
from spikerig.targets.mea.devices import NO_EVENTS
from spikerig.targets.mea.log import Log, read_log
from spikerig.targets.mea.openephys import OpenEphys
from spikerig.targets.mea.pulses import Pulse, Train
from spikerig.targets.mea.rig import open_rig
from spikerig.targets.mea.rigfile import read_rig
from spikerig.targets.mea.safety import UnsafeError

pytest.importorskip("tty", reason="pseudo-terminals are POSIX")
import mea_mocks as mocks

ROOT = Path(__file__).parents[2]
EXAMPLE = (ROOT / "examples" / "rig.toml").read_text()


def edited(tmp_path, old, new):
    assert old in EXAMPLE
    (tmp_path / "rig.toml").write_text(EXAMPLE.replace(old, new), "utf-8-sig", newline="\r\n")
    return read_rig(tmp_path / "rig.toml")


@pytest.mark.parametrize("amplitude", ["2 uA", "2uA", "2 \u00b5A", "2\u00a0\u03bcA", "0.002 mA", "2e3 nA"])
def test_a_quantity_may_have_any_prefix(tmp_path, amplitude):
    assert edited(tmp_path, "2 uA", amplitude).stimulus == Pulse(-2, "uA", 200)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"stimjim"', '"STIMJIM"'),
        ('"open-ephys"', '"Open Ephys"'),
        ('"negative"', '"Negative"'),
        ("version = 1", 'version = "1"'),
        ("sync_line = 0", 'sync_line =\u00a0"0"'),
        ('0 = "Electrode 1"', '0 = "electrode  1 "'),
        ("Electrode 1", "Electrode\u00a01"),
    ],
)
def test_an_ordinary_spelling_gives_the_same_rig(tmp_path, old, new):
    assert edited(tmp_path, old, new) == read_rig(ROOT / "examples" / "rig.toml")


def test_an_electrode_may_be_a_number_and_a_built_in_rig_have_capitals(tmp_path):
    assert edited(tmp_path, '"Electrode 1"', "12").wiring[0] == "12"
    assert read_rig("Emulator") == read_rig("emulator")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("amplitude", "amplitud", "no key 'pulse.amplitud': did you mean 'amplitude'"),
        ("[timing]", "[timings]", "no key 'timings': did you mean 'timing'"),
        ("sync_line", "syncline", "no key 'source.syncline'"),
        ('"2 uA"', "2", "'pulse.amplitude' needs a number and its unit"),
        ('"200 us"', '"200"', "'pulse.width' needs a number and its unit"),
        ('"200 us"', '"200 uA"', "'pulse.width' needs a number and its unit"),
        ('"200 us"', '"0,2 ms"', "'pulse.width' needs a number and its unit"),
        ('"2 uA"', '"-2 uA"', "no minus sign"),
        ('"2 uA"', '"2 mA"', "amplitude of 2000 uA is over the limit of 3 uA"),
        ('"2 uA"', '"0.5 V"', "without the electrodes' impedance"),
        ('"30 um"', '"10 um"', "charge density"),
        ('diameter = "30 um"', "", "'electrodes.diameter' is missing"),
        ('1 = "Electrode 4"', '1 = "Electrode 1"', "wired to one electrode"),
        ('1 = "Electrode 4"', '00 = "Electrode 4"', "a channel's number"),
        ('"stimjim"', '"stimjam"', "'stimulator.driver' must be one of"),
        ('driver = "stimjim"\nport = "COM3"', 'driver = "none"', "needs a real stimulator"),
        ('"100 ms"', '"2 s"', "window <= interval"),
        ("[timing]", '[limits]\nrate = "0 Hz"\n[timing]', "plausible range"),
        ("version = 1", "version = 2", "upgrade"),
        ("[pulse]", "[pulse", "not TOML"),
    ],
)
def test_a_faulty_rig_file_is_an_error_of_one_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        edited(tmp_path, old, new)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"30 um"', '"10 m"'),
        ('"30 um"', '"30 mm"'),
        ('"30 um"', '"30 um"\nimpedance = "30 MOhm"'),
        ('"30 um"', '"500 um"\nimpedance = "1 MOhm"'),  # each is plausible, but not both
        ('"30 um"', '"30 um"\nimpedance = "30 Ohm"'),
        ('"2 uA"', '"2 nA"'),
        ('"200 us"', '"200 ns"'),
        ('"10 ms"', '"10 us"'),
        ('"100 ms"\ninterval = "1 s"', '"100 s"\ninterval = "200 s"'),
        ('"1 s"', '"1 s"\nsync_tolerance = "5 us"'),
        *(
            ("[timing]", f"[limits]\n{limit}\n[timing]")
            for limit in (
                'current = "10 mA"',
                'voltage = "800 V"',
                'charge = "3 uC"',
                'charge_density = "0.4 C/cm2"',
                'rate = "200 kHz"',
                'width = "1 s"',
                'train = "10 ks"',
                'sustained_rate = "20 kHz"',
                'blind = "0.7 %"',
                'lateness = "100 s"',
            )
        ),
    ],
)
def test_a_quantity_outside_its_plausible_range_is_refused(tmp_path, old, new):
    with pytest.raises(InputError, match="plausible"):
        edited(tmp_path, old, new)


@pytest.mark.parametrize(("diameter", "impedance"), [(10, 4000), (30, 1100), (30, 30), (100, 500), (500, 5)])
def test_the_electrodes_of_ordinary_arrays_are_plausible(tmp_path, diameter, impedance):
    old = '"30 um"\n\n[pulse]\namplitude = "2 uA"'
    rig = edited(tmp_path, old, f'"{diameter} um"\nimpedance = "{impedance} kOhm"\n[pulse]\namplitude = "1 uA"')
    assert (rig.profile.diameter_um, rig.profile.impedance_kohm) == (diameter, impedance)


def test_each_limit_reaches_its_own_rule(tmp_path):
    limits = 'train = "7 s"\nwidth = "6 ms"\nrate = "5 Hz"\ncharge_density = "4 mC/cm2"\ncharge = "3 nC"\n'
    limits += 'lateness = "30 ms"\nblind = "55 %"\nsustained_rate = "8 Hz"\ndose = 9\n'
    rig = edited(tmp_path, "[timing]", f'[limits]\n{limits}voltage = "2 V"\ncurrent = "10 uA"\n[timing]')
    assert vars(rig.profile.limits) == {
        "current_ua": 10,
        "voltage_mv": 2000,
        "charge_nc": 3,
        "charge_density_mc_cm2": 4,
        "rate_hz": 5,
        "width_us": 6000,
        "train_s": 7,
        "dose_pulses": 9,
        "sustained_hz": 8,
        "blind_percent": 55,
        "lateness_s": 0.03,
    }


def test_alignment_follows_drift_through_late_missing_and_stray_edges():
    alignment, rng = Alignment(0.005), np.random.default_rng(0)
    for i, mark in enumerate(np.cumsum(rng.uniform(0.5, 1.5, 3600))):
        alignment.mark(mark)
        offset = 500 + 100e-6 * mark
        if i % 7 != 3:
            alignment.observe(mark + offset + rng.uniform(0, 0.0005) + 0.03 * (i % 11 == 0))
        if i > 10:
            alignment.observe(mark + offset + 0.2)
            assert abs(alignment.offset - offset) < 0.001
    assert offset > 500.3


def test_a_line_that_ticks_by_itself_is_not_taken_for_the_sync():
    alignment = Alignment(0.005)
    alignment.mark(0)
    with pytest.raises(TargetError, match="something else drives"):
        list(map(alignment.observe, [0.01, 0.02, 0.03, 0.04]))


def test_spikes_come_on_the_rigs_clock_and_artefacts_are_set_aside(tmp_path):
    file = read_rig("dead-culture")
    file = file.model_copy(update={"source": file.source.model_copy(update={"artefacts": "brief"})})
    with open_rig(file) as rig, Log(tmp_path / "log") as log:
        with pytest.raises(UnsafeError, match="not armed"):
            rig.fire([0])
        rig.arm(log)
        rig.wait_until(600)  # by when the recorder's clock has gained 24 ms
        start = rig.play(Train((0, 1), rig.pulse, 3, 50_000))
        rig.wait_until(601)
        times = rig.read().times
    records = list(read_log(tmp_path / "log")[1])
    artefacts = np.concatenate([record["times"] for record in records if record["kind"] == "artefacts"])
    assert len(artefacts) == 3 * 3 * 64
    assert artefacts.min() - start == pytest.approx(0.0005, abs=0.0002)
    assert times.tolist() == [time for record in records if record["kind"] == "spikes" for time in record["times"]]
    assert 500 < len(times) < 1000  # the electrodes' noise


def test_a_recorder_that_falls_silent_stops_the_stimulator(tmp_path):
    with open_rig("dead-culture") as rig, Log(tmp_path / "log") as log:
        rig.arm(log)
        rig.source.read = lambda: NO_EVENTS
        with pytest.raises(TargetError, match="no longer come back"):
            rig.wait_until(10)
        with pytest.raises(UnsafeError, match="not armed"):
            rig.fire([0])


@pytest.fixture
def broadcast():
    with mocks.EventBroadcaster() as gui:
        source = OpenEphys(gui.address, ["A", "B"], sync_line=2)
        gui.await_listener()
        yield gui, source
        source.close()


def test_open_ephys_gives_listed_electrodes_and_rising_edges_of_one_line(broadcast):
    (gui, source), spikes, syncs = broadcast, [], []
    gui.spike(1, "B")
    gui.spike(1, "unlisted")
    gui.ttl(1.1, line=1)
    gui.ttl(1.2, line=2)
    gui.spike(1.3, "A")

    def has_all():
        events = source.read()
        spikes.extend(zip(events.times.round(3), events.electrodes, strict=True))
        syncs.extend(events.syncs)
        return len(spikes) == 2

    mocks.eventually(has_all)
    assert (spikes, syncs) == ([(78, 1), (78.3, 0)], [pytest.approx(78.2, abs=1e-4)])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda gui: gui.send(1, bytes(range(200))), "set the Event Broadcaster's Format"),
        (lambda gui: gui.spike(9, "A", stream="other"), "name one"),
        (lambda gui: gui.spike(0, "A"), "restarted"),
        (lambda gui: gui.__exit__(), "closed the connection"),
    ],
)
def test_open_ephys_faults_end_the_run(broadcast, fault, message):
    gui, source = broadcast
    gui.spike(9, "A")
    fault(gui)
    with pytest.raises(TargetError, match=message):
        mocks.eventually(lambda: source.read() is None)


def test_a_log_is_never_replaced_and_survives_a_cut_at_any_byte(tmp_path):
    with Log(tmp_path / "log", note="é\n") as log:
        for i in range(3):
            log.write("tick", tick=i)
    with pytest.raises(InputError, match="never replaced"):
        Log(tmp_path / "log")
    data = (tmp_path / "log").read_bytes()
    for size in range(data.index(b"\n") + 1, len(data) + 1):
        (tmp_path / "cut").write_bytes(data[:size])
        header, records = read_log(tmp_path / "cut")
        assert (header["note"], [r["tick"] for r in records]) == ("é\n", list(range(data[:size].count(b"\n") - 1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a log"),
        (json.dumps({"format": "other"}), "not a log"),
        ('{"format":"spikerig-mea-log","version":2}\n', "upgrade"),
        ('{"format":"spikerig-mea-log","version":1}\n{"kind":\n{"kind":"end"}\n', "Line 2"),
    ],
)
def test_a_damaged_log_is_refused(tmp_path, text, message):
    (tmp_path / "log").write_text(text)
    with pytest.raises(InputError, match=message):
        list(read_log(tmp_path / "log")[1])


def test_a_culture_does_not_depend_on_how_often_it_is_read():
    runs = []
    for reads in ([2.5], np.linspace(0.001, 2.5, 333)):
        culture = Culture(1)
        culture.stimulate(1.2, 20, 0.4)
        runs.append(np.concatenate([culture.advance(time) for time in reads], axis=1))
    assert runs[0].shape[1] > 100
    assert np.array_equal(*runs)


def test_a_culture_has_skewed_rates_bursts_and_responses_that_drift():
    culture = Culture(0)
    times, electrodes = culture.advance(120)
    counts = np.sort(np.bincount(electrodes, minlength=len(ELECTRODES)))
    assert counts[-8:].sum() > 0.5 * counts.sum()
    active = [len(set(electrodes[times // 0.1 == i])) for i in range(1200)]
    assert max(active) > 3 * np.median(active)

    def response():
        total = np.zeros(len(ELECTRODES))
        for _ in range(15):
            culture.advance(now := culture.step / 1000 + 0.9)
            culture.stimulate(now, 27, 0.4)
            total += np.bincount(culture.advance(now + 0.1)[1], minlength=len(ELECTRODES))
        return total

    first, second = response(), response()
    culture.age(100_000)
    assert first.sum() / 15 > 2 * counts.sum() / 1200
    assert np.abs(first - response()).sum() > 1.5 * np.abs(first - second).sum()


def test_the_product_makes_no_posix_only_call():
    files = [*ROOT.glob("targets/mea/*.py"), *ROOT.glob("host/mea/*.py"), *ROOT.glob("host/cli/mea*.py")]
    banned = r"\b(import (fcntl|termios|pty|tty|select|resource)|os\.(fork|openpty|kill\w*)|signal\.SIG(?!_))"
    assert len(files) > 10
    assert [path.name for path in files if re.search(banned, path.read_text())] == []
