"""The safety layer, and both drivers against their mocks over pseudo-terminals."""

import contextlib
import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spikerig import InputError, TargetError
from spikerig.targets.mea import stimjim
from spikerig.targets.mea.devices import Stimulator
from spikerig.targets.mea.pulsepal import PulsePal
from spikerig.targets.mea.pulses import Pulse, Train
from spikerig.targets.mea.safety import Limits, Profile, UnsafeError, approve

pytest.importorskip("tty", reason="pseudo-terminals are POSIX")
import mea_mocks as mocks

JIM = Profile({0: "a", 1: "b"}, diameter_um=30, impedance_kohm=100)
PAL = Profile({1: "a", 2: "b"}, diameter_um=30, impedance_kohm=100)
CURRENT, VOLTAGE = Pulse(-2, "uA", 200), Pulse(-500, "mV", 200, 100)
BOTH = pytest.mark.parametrize("kind", [mocks.Stimjim, mocks.PulsePal])


@contextlib.contextmanager
def bench(kind, before=b"", profile=None):
    """Give a mock, its armed driver and their clock. `before` is what an earlier host sent."""
    clock = mocks.SettlingClock()
    with kind(clock) as device:
        clock.device = device
        device.feed(before)
        if kind is mocks.Stimjim:
            driver = stimjim.Stimjim(device.port, profile or JIM, clock)
        else:
            driver = PulsePal(device.port, 4, profile or PAL, clock)
        device.settle()
        device.delivered.clear()
        with driver:
            driver.arm(lambda time, train: None)
            yield device, driver, clock


def on_electrodes(device):
    device.settle()
    return [pulse for pulse in device.delivered if pulse.channel != 4]


def assert_safe(pulses):
    """The default limits, worked out again from what reached the outputs."""
    for pulse in pulses:
        phases = [(level, us) for level, us in pulse.stages if level]
        assert [math.copysign(1, level) for level, _ in phases] == [-1, 1]
        assert abs(pulse.net_charge) < 1e-6
        for level, us in phases:
            assert abs(level) <= {"uA": 3, "mV": 800}[pulse.unit] + 1e-9
            nanocoulombs = abs(level) * us / 1000 / {"uA": 1, "mV": 100}[pulse.unit]
            assert nanocoulombs <= min(3, 0.4e6 * math.pi * 15e-4**2) + 1e-9
    for channel in {pulse.channel for pulse in pulses}:
        onsets = sorted(pulse.time for pulse in pulses if pulse.channel == channel)
        assert all(b - a >= 0.005 - 1e-9 for a, b in itertools.pairwise(onsets))


def near(*values):
    """Values at which rounding matters, their neighbours, and any float at all."""
    close = st.builds(lambda x, f: x * f, st.sampled_from(values), st.floats(0.96, 1.04))
    return st.one_of(st.sampled_from(values), close, close, st.floats(-1, 2 * max(values)), st.floats())


@st.composite
def requests(draw, channels):
    """A safe train with up to three of its fields moved to a limit or beyond, a wait, and whether to stop then."""
    unit = draw(st.sampled_from(["mV", "mV", "uA"]))
    fields = {"size": 2 if unit == "uA" else 300, "width": 200, "gap": 0, "count": 3, "period": 6000}
    fields["channels"] = draw(st.sampled_from([channels, channels[:1], channels[1:]]))
    moves = {
        "size": near(1, 3, 3.4, 3400) if unit == "uA" else near(0.3, 799.9, 800, 15_000),
        "width": near(20, 100, 125, 350, 942, 1000),
        "gap": near(19, 50, 100, 1000),
        "count": st.integers(-1, 5),
        "period": near(400, 4990, 5000, 5024),
        "channels": st.lists(st.integers(-1, 5), max_size=3).map(tuple),
    }
    fields |= {name: draw(moves[name]) for name in draw(st.lists(st.sampled_from(list(moves)), max_size=3))}
    pulse = Pulse(-fields["size"], unit, fields["width"], fields["gap"])
    wait = draw(st.one_of(st.floats(0, 0.03), st.sampled_from([0, 0.0001, 0.0003, 0.0061])))
    return Train(fields["channels"], pulse, fields["count"], fields["period"]), wait, draw(st.booleans())


@BOTH
def test_no_request_gets_an_unbalanced_or_over_limit_pulse_to_a_device(kind):
    outcomes = []
    with bench(kind) as (device, driver, clock):

        @settings(max_examples=250, deadline=None, derandomize=True, database=None)
        @given(st.lists(requests(tuple(driver.profile.wiring)), min_size=1, max_size=3))
        def send(sequence):
            for train, wait, stops in sequence:
                try:
                    outcomes.append(driver.fire(train))
                except UnsafeError:
                    outcomes.append(None)
                    driver.arm(lambda time, train: None)  # a limit over time disarms
                clock.wait_until(clock.now() + wait)
                if stops:
                    driver.stop()
                    driver.arm(lambda time, train: None)
            assert_safe(on_electrodes(device)[-30:])

        send()
        clock.wait_until(clock.now() + 11)
        assert_safe(on_electrodes(device))
        assert device.faults == []
    assert min(outcomes.count(None), len(outcomes) - outcomes.count(None), len(on_electrodes(device))) > 30


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (Train((0,), Pulse(-3.4, "uA", 100)), "amplitude of 3.4 uA is over the limit of 3 uA"),
        (Train((0,), Pulse(-801, "mV", 100)), "amplitude of 801 mV"),
        (Train((0,), Pulse(-3, "uA", 1000)), "charge density"),
        (Train((0,), Pulse(-800, "mV", 400)), "charge of 3.2 nC"),
        (Train((0,), Pulse(-2.5, "uA", 100)), "would be 2 uA"),
        (Train((0,), Pulse(-2.9, "uA", 970)), "charge density"),  # only once it is rounded
        (Train((0,), Pulse(2, "uA", 100)), "leads with its negative"),
        (Train((0,), Pulse(-2, "uA", 10)), "less than 20 us"),
        (Train((0,), CURRENT, 2, 4999), "rate of 200.04 Hz"),
        (Train((0,), CURRENT, 11, 1e6), "train of 11 s"),
        (Train((0,), CURRENT, math.inf, 1e4), "whole number of pulses"),
        (Train((2,), CURRENT), "wired channels"),
    ],
)
def test_an_unsafe_train_is_refused_and_not_clipped(train, message):
    with pytest.raises(UnsafeError, match=message):
        approve(train, JIM, stimjim.CAPABILITIES)


def test_a_safe_train_comes_back_in_the_devices_steps():
    assert approve(Train((1, 0), Pulse(-2.95, "uA", 942.4)), JIM, stimjim.CAPABILITIES) == Train(
        (0, 1), Pulse(-3, "uA", 942)
    )


def test_raised_limits_still_stop_at_the_devices_range():
    lax = replace(JIM, diameter_um=1e4, limits=Limits(current_ua=5000, charge_nc=1000))
    with pytest.raises(UnsafeError, match="limit of 3300 uA"):
        approve(Train((0,), Pulse(-3400, "uA", 100)), lax, stimjim.CAPABILITIES)


def test_a_driver_cannot_have_a_public_method():
    for name in ("fire", "write"):
        with pytest.raises(TypeError, match="around the safety layer"):
            type("Shortcut", (Stimulator,), {name: lambda self, train: None})
    with bench(mocks.Stimjim) as (_, driver, _):
        public = {name for name in dir(driver) if name[0] != "_"}
    only_read = {"approve", "capabilities", "clock", "excess", "is_armed", "profile", "ready_at"}
    assert public == only_read | {"add_earlier_excess", "arm", "close", "fire", "stop", "sync"}


@BOTH
def test_a_train_arrives_as_asked_and_ends_by_itself(kind):
    with bench(kind) as (device, driver, clock):
        channel = min(driver.profile.wiring)
        driver.fire(Train((channel,), VOLTAGE, 4, 10_000))
        clock.wait_until(60)
        pulses = on_electrodes(device)
    assert [pulse.channel for pulse in pulses] == [channel] * 4
    assert [pulse.time for pulse in pulses] == pytest.approx([0, 0.01, 0.02, 0.03])
    assert [(round(level), us) for level, us in pulses[0].stages] == [(-500, 200), (0, 100), (500, 200)]


@BOTH
def test_nothing_fires_unarmed_too_soon_or_unlogged(kind):
    with bench(kind) as (device, driver, clock):
        train, seen = Train(tuple(driver.profile.wiring), VOLTAGE), []
        driver.stop()
        driver.sync()
        clock.wait_until(1)
        with pytest.raises(UnsafeError, match="not armed"):
            driver.fire(train)
        driver.arm(lambda time, train: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            driver.fire(train)
        driver.arm(lambda time, train: seen.append(clock.wait_until(1.05) or len(on_electrodes(device))))
        driver.fire(train)
        clock.wait_until(1.0549)
        with pytest.raises(UnsafeError, match="too soon"):
            driver.fire(train)
        assert (seen, len(on_electrodes(device))) == ([0], 2)


@BOTH
def test_an_exception_stops_a_train_between_its_pulses(kind):
    with bench(kind) as (device, driver, clock):
        with contextlib.suppress(KeyboardInterrupt), driver:
            driver.fire(Train(tuple(driver.profile.wiring)[:1], VOLTAGE, 300, 10_000))
            clock.wait_until(0.0201)  # within the third pulse's first phase
            raise KeyboardInterrupt
        clock.wait_until(60)
        assert len(on_electrodes(device)) == 3
        assert_safe(on_electrodes(device))


@BOTH
def test_a_lost_answer_or_cable_is_never_retried(kind, monkeypatch):
    with bench(kind) as (device, driver, clock):
        train = Train(tuple(driver.profile.wiring)[:1], VOLTAGE)
        driver.fire(train)
        clock.wait_until(1)
        monkeypatch.setattr(driver._port, "read_timeout_s", 0.05)
        device.is_mute = True
        with pytest.raises(TargetError, match="does not answer"):
            driver.fire(train)
        clock.wait_until(2)
        with pytest.raises(UnsafeError, match="not armed"):
            driver.fire(train)
        # The Stimjim lost the answer to its start, and the Pulse Pal that to its settings.
        assert len(on_electrodes(device)) == (2 if kind is mocks.Stimjim else 1)
        device.unplug()
        with pytest.raises(TargetError, match="was lost"):
            driver.close()


def test_a_missing_port_is_an_unavailable_target(tmp_path):
    with pytest.raises(TargetError, match="cannot be opened"):
        stimjim.Stimjim(str(tmp_path / "none"), JIM, mocks.Clock())


@pytest.mark.parametrize(
    ("lines", "stages", "count"),
    [
        ("S0,1,3,10000,50000;-20,0,200;20,0,200\nT0", [-20, 20], 5),
        ("S0,1,3,10000,50000;-20,0,200;20.0,0,200\nT0", [-20], 5),
        ("S0,1,3,10000,50000;-20,0,200\nS0,1,3,25000.0,10000;-5,0,200\nT0", [-20], 2),
        ("S0,1,3,10000,10000;3340,0,200\nT0", [-3325], 1),
        ("S0,1,3,10000,10000;-20,0,200\nTrouble", [-20], 1),
    ],
)
def test_the_stimjim_mock_has_the_traps(lines, stages, count):
    with mocks.Stimjim(mocks.SimulatedClock()) as device:
        device.feed(f"{lines}\n".encode())
        device.advance(1)
    assert [[round(level) for level, _ in pulse.stages] for pulse in device.delivered] == [stages] * count


def test_the_stimjim_is_made_safe_whatever_was_left_in_it():
    before = b"S0,1,1,10000,99000000;900,900,500\nT0\nU0\nR0,0\nR1,0\nM0,1\nT"
    with bench(mocks.Stimjim, before) as (device, _, clock):
        device.edge_on_input(0)
        device.edge_on_input(1)
        device.feed(b"Trouble\n")
        clock.wait_until(60)
        assert (device.delivered, device.modes) == ([], [3, 3])


def test_a_stimjim_train_that_reads_back_wrong_is_not_started():
    with bench(mocks.Stimjim) as (device, driver, clock):
        device.garble = lambda data: data.replace(b";2,0,200", b";2.0,0,200")
        with pytest.raises(TargetError, match="stored another train"):
            driver.fire(Train((0,), CURRENT))
        clock.wait_until(1)
        assert (device.delivered, device.slots[1]["stages"]) == ([], [[-2, 0, 200]])


@pytest.mark.parametrize("offsets", [(11, 8), (-11, 0), (25, -40), (99, -100)])
def test_no_calibration_offset_unbalances_a_stimjim_pulse(offsets, monkeypatch):
    monkeypatch.setattr(mocks.Stimjim, "offsets", (offsets, offsets))
    pulses = [Pulse(-size, "uA", 100) for size in (1, 2, 3, 11)] + [Pulse(-size, "mV", 100) for size in (4, 30, 500)]
    refusals = []
    with bench(mocks.Stimjim, profile=replace(JIM, limits=Limits(current_ua=11))) as (device, driver, clock):
        for channel, pulse in itertools.product((0, 1), pulses):
            try:
                driver.fire(Train((channel,), pulse))
            except UnsafeError as error:
                refusals.append(str(error))
                mode = ("mV", "uA").index(pulse.unit)
                assert device.level(pulse.amplitude, mode, channel) != -device.level(-pulse.amplitude, mode, channel)
            clock.wait_until(clock.now() + 1)
    assert {pulse.net_charge for pulse in device.delivered} == {0}
    assert len(device.delivered) + len(refusals) == 14
    assert "calibration offset" in refusals[0]
    assert device.faults == []


def test_old_stimjim_firmware_is_named_and_not_taken_for_a_loose_cable(monkeypatch):
    monkeypatch.setattr(mocks.Stimjim, "is_old", True)
    with pytest.raises(TargetError, match=r"old firmware.*9 April 2025.*d3ee6ad"), bench(mocks.Stimjim):
        pass


def test_a_restarted_stimjim_is_noticed():
    with bench(mocks.Stimjim) as (device, driver, _):
        device.boot()
        with pytest.raises(TargetError, match="restarted"):
            driver.fire(Train((0,), CURRENT))


@pytest.mark.parametrize(
    ("message", "first_mv", "first_us", "count"),
    [
        ("D54D01", 5000, [100], 910),
        ("D54A010101 D54A0A0103000000 D54D01", 5000, [100, 50], 1),  # the train's end cuts the pulse
        ("D54A040100000000 D54D01", 5000, [1_000_000], 1),
        ("D54A0A0104000000 D54D01 D54D01 D550", 5000, [100], 1),  # the second trigger outlives the abort
        ("D54A0A0104000000 D5520101 D550 D54D01", 5000, [100], 1819),
    ],
)
def test_the_pulse_pal_mock_has_the_traps(message, first_mv, first_us, count):
    with mocks.PulsePal(mocks.SimulatedClock()) as device:
        device.feed(bytes.fromhex(message))
        device.advance(2)
    first = device.delivered[0]
    assert (round(first.stages[0][0]), [us for _, us in first.stages]) == (first_mv, first_us)
    assert len(device.delivered) == count


def test_the_pulse_pal_mock_runs_a_stalled_message_with_zeros():
    with mocks.PulsePal(mocks.SimulatedClock()) as device:
        device.feed(bytes.fromhex("D54F01"))
        device.advance(0.6)
    assert device.pins[1] == 0  # -10 V


def test_the_pulse_pal_is_made_safe_whatever_was_left_in_it():
    before = bytes.fromhex("D54F02FFFF D5520101 D54D01 D54D01")
    with bench(mocks.PulsePal, before) as (device, driver, clock):
        device.edge_on_input(1)
        clock.wait_until(5)
        assert (device.delivered, set(device.pins.values())) == ([], {32768})
        device.boot()  # back at +5 V, and silent about it
        driver.fire(Train((1,), VOLTAGE))
        clock.wait_until(60)
        assert sorted(pulse.channel for pulse in device.delivered) == [1, 4]
        assert_safe(on_electrodes(device))


@pytest.mark.parametrize("held_s", [0.003, 0.006, 0.05])
def test_a_pulse_pal_trigger_that_usb_holds_up_is_waited_for(held_s, monkeypatch):
    with bench(mocks.PulsePal) as (device, driver, clock):
        held, write, read = [], driver._port.write, driver._port.read

        def holding_triggers(message):
            if held or message[1] == 77:
                held.append((clock.now() + held_s, message))
            else:
                write(message)

        def after_the_hold(n):
            if held:
                clock.wait_until(held[0][0])
                write(b"".join(message for _, message in held))
                held.clear()
            return read(n)

        monkeypatch.setattr(driver._port, "write", holding_triggers)
        monkeypatch.setattr(driver._port, "read", after_the_hold)
        for channel in (1, 2, 1, 2):
            clock.wait_until(driver.ready_at([channel]))
            driver.fire(Train((channel,), VOLTAGE))
        driver.stop()
        assert device.faults == []
        assert len(on_electrodes(device)) == 4
        assert_safe(on_electrodes(device))


@BOTH
def test_a_pulse_that_a_stalled_device_or_disk_made_late_is_withheld(kind):
    with bench(kind) as (device, driver, clock):
        train = Train(tuple(driver.profile.wiring), VOLTAGE)
        driver.arm(lambda time, train: clock.wait_until(clock.now() + 0.5))
        with pytest.raises(UnsafeError, match="500 ms late"):
            driver.fire(train)
        clock.wait_until(1)
        assert on_electrodes(device) == []


def test_a_stimulator_that_keeps_answering_late_is_disarmed(monkeypatch):
    with bench(mocks.Stimjim) as (device, driver, clock):
        start = driver._start
        monkeypatch.setattr(driver, "_start", lambda train: (clock.wait_until(clock.now() + 0.3), start(train)))

        def fire_each_second():
            for second in range(20):
                clock.wait_until(second)
                driver.fire(Train((0,), CURRENT))

        with pytest.raises(UnsafeError, match="cannot keep up"):
            fire_each_second()
        with pytest.raises(UnsafeError, match="not armed"):
            driver.fire(Train((0,), CURRENT))
        assert len(on_electrodes(device)) == 3


def test_the_pulse_pal_refuses_current_its_own_sync_output_and_old_firmware(monkeypatch):
    with bench(mocks.PulsePal) as (_, driver, _), pytest.raises(UnsafeError, match="takes mV, not uA"):
        driver.fire(Train((1,), CURRENT))
    with pytest.raises(InputError, match="without an electrode"):
        PulsePal("loop://", 2, PAL, mocks.Clock())
    monkeypatch.setattr(mocks.PulsePal, "version", 5)
    with pytest.raises(TargetError, match="does not answer as a Pulse Pal 2"), bench(mocks.PulsePal):
        pass


@pytest.mark.parametrize(
    ("kind", "channels", "pulse"),
    [(mocks.Stimjim, (0, 1), Pulse(-2, "uA", 200)), (mocks.PulsePal, (1, 2), Pulse(-500, "mV", 200))],
)
def test_a_device_that_cannot_overlap_trains_says_so_and_is_sent_nothing(kind, channels, pulse):
    with bench(kind) as (device, driver, clock):
        driver.fire(Train(channels[:1], pulse, count=10, period_us=50_000))
        clock.wait_until(clock.now() + 0.1)
        received = device.received
        with pytest.raises(UnsafeError, match="cannot overlap"):
            driver.fire(Train(channels[1:], pulse))
        device.settle()
        assert device.received == received
