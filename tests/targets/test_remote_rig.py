"""A rig at the far end of the link."""

import contextlib
import json
import math
import re
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import serial
from hypothesis import example, given, settings
from hypothesis import strategies as st
from networks import chain
from null_modem import Cable, eventually, serve_process, serving

import spikerig
from spikerig.sim.engine import Engine
from spikerig.support.errors import InputError, TargetError
from spikerig.targets.mea import remote
from spikerig.targets.mea.devices import NO_EVENTS, Clock, Events, SpikeSource, Stimulator
from spikerig.targets.mea.log import Log, read_log
from spikerig.targets.mea.pauses import short_collections
from spikerig.targets.mea.pulses import Capabilities, Pulse, Train
from spikerig.targets.mea.remote import RemoteRecorder, RemoteStimulator, RigService
from spikerig.targets.mea.rig import open_rig
from spikerig.targets.mea.rigfile import parse_rig
from spikerig.targets.mea.safety import Limits, Profile, UnsafeError
from spikerig.targets.serial.client import Client
from spikerig.targets.serial.line import Address
from spikerig.targets.serial.networks import NetworkService
from spikerig.targets.serial.protocol import Command, Kind, Parser

PROFILE = Profile(
    {0: "22", 1: "27"}, diameter_um=30, impedance_kohm=100, limits=Limits(lateness_s=60)
)  # for a busy machine
PULSE = Pulse(-2, "uA", 200)
LONG_TRAIN = Train((0, 1), PULSE, count=100, period_us=100_000)


class Device(Stimulator):
    def __init__(self):
        super().__init__(Capabilities((0, 1, 2), {"uA": 0.1}, {"uA": 1000}, 20, 20), PROFILE, Clock())
        self.started, self.is_playing = [], False

    def _start(self, train):
        self.started.append(train)
        self.is_playing = train is not None

    def _stop(self):
        self.is_playing = False


class Recorder(SpikeSource):
    electrodes = ("22", "27", "é")

    def __init__(self):
        self.queue = []

    def read(self):
        events = self.queue.pop(0) if self.queue else NO_EVENTS
        if isinstance(events, Exception):
            raise events
        return events


@pytest.fixture
def cable():
    with Cable() as cable:
        yield cable


@pytest.fixture
def far(cable):
    device = Device()
    device.recorder, device.logged = Recorder(), []
    with serving(RigService("rig", device, device.recorder, lambda _, t: device.logged.append(t)), cable.agent):
        yield device


def armed(cable, profile=PROFILE):
    stimulator = RemoteStimulator(cable.host, profile, Clock())
    stimulator.arm(lambda *_: None)
    return stimulator


def test_a_train_arrives_as_rounded_and_leaving_stops_it(far, cable):
    with armed(cable) as stimulator:
        assert stimulator.capabilities == far.capabilities
        _, train = stimulator.fire(replace(LONG_TRAIN, pulse=Pulse(-1.98, "uA", 203, 41)))
        assert far.started == far.logged == [train] == [replace(LONG_TRAIN, pulse=Pulse(-2, "uA", 200, 40))]
        assert far.is_playing
    assert not far.is_playing


def test_a_train_whose_acknowledgement_is_lost_is_delivered_once(far, cable):
    parser, lost = Parser(), []

    def losing_three(data):
        frames = parser.feed(data)
        if len(lost) < 3:
            lost.extend(frame for frame in frames if frame.kind == Kind.DONE and frame.payload)
            return b""
        return data

    with armed(cable) as stimulator:
        cable.to_agent, cable.to_host = lambda data: data * 2, losing_three
        stimulator.fire(Train((0,), PULSE))
    assert len(lost) >= 3
    assert far.started == [Train((0,), PULSE)]


def test_each_end_enforces_its_own_limits(far, cable):
    strong = Train((0,), Pulse(-5, "uA", 100))
    with armed(cable) as stimulator, pytest.raises(UnsafeError, match=r"^The amplitude of 5 uA"):
        stimulator.fire(strong)
    lax = replace(PROFILE, limits=replace(PROFILE.limits, current_ua=10))
    with armed(cable, lax) as stimulator, pytest.raises(UnsafeError, match=f"^On {cable.host}: The amplitude of 5 uA"):
        stimulator.fire(strong)
    assert not far.started


def test_the_far_end_limits_the_dose_whatever_the_host_allows(far, cable):
    lax = replace(PROFILE, limits=replace(PROFILE.limits, dose_pulses=10_000, blind_percent=100))
    with armed(cable, lax) as stimulator, pytest.raises(UnsafeError, match=f"^On {cable.host}: .* dose"):
        stimulator.fire(Train((0,), PULSE, count=2000, period_us=5000))
    assert not far.started


def test_a_train_that_the_link_delays_is_withheld_at_the_far_end_and_left_out_of_the_log(far, cable, tmp_path):
    def slowly(data):
        cable.mend()
        time.sleep(1.2)
        return data

    strict = replace(PROFILE, limits=Limits(lateness_s=1))
    with RemoteStimulator(cable.host, strict, Clock()) as stimulator, Log(tmp_path / "log") as log:

        def journal(start, train):
            log.write_train(start, train)
            cable.to_agent = slowly

        stimulator.arm(journal, log.write_withheld)
        with pytest.raises(UnsafeError, match="withheld at the far end"):
            stimulator.fire(Train((0,), PULSE))
    assert far.started == far.logged == []
    assert [record["kind"] for record in read_log(tmp_path / "log")[1]] == ["withheld"]


def test_an_agent_that_does_not_tell_its_time_gets_trains_without_a_deadline(cable):
    device, requests = Device(), []
    service = RigService("rig", device, Recorder(), lambda *_: None)
    describe, stimulate = service.commands[Command.DESCRIBE], service.commands[Command.STIMULATE]
    service.commands[Command.DESCRIBE] = lambda body: describe(b"")
    service.commands[Command.STIMULATE] = lambda body: requests.append(body) or stimulate(body)
    with serving(service, cable.agent), armed(cable) as stimulator:
        stimulator.fire(Train((0,), PULSE))
    assert requests == [remote.pack_train(Train((0,), PULSE))]


def test_no_request_gets_an_unsafe_train_past_the_far_end(far, cable):
    def near(*usual):
        return st.sampled_from(usual * 4) | st.sampled_from(usual) | st.floats()

    pulses = st.builds(Pulse, near(-2, -3.04, 2), st.just("uA"), near(200, 1010), near(0, 20))
    channels = st.lists(st.integers(0, 2), min_size=1, max_size=2).map(tuple)
    trains = st.builds(Train, channels, pulses, st.sampled_from([0, 1, 1, 1, 2, 2**32 - 1]), near(0, 4990, 5000))
    # Hypothesis starts with a full collection, which can outlast the watchdog once many tests have run.
    with short_collections(), contextlib.closing(Client(Address(cable.host))) as client:
        with pytest.raises(InputError, match="not armed"):
            client.call(Command.STIMULATE, remote.pack_train(Train((0,), PULSE)))

        @settings(max_examples=400, derandomize=True, database=None, deadline=None)
        @given(trains.map(remote.pack_train) | st.binary(max_size=45))
        @example(remote.pack_train(Train((0,), PULSE)))
        def send(body):
            client.call(Command.ARM)  # a deadline that is long past disarms
            with contextlib.suppress(InputError):
                client.call(Command.STIMULATE, body)

        send()
    assert any(far.started)
    for train in filter(None, far.started):
        assert set(train.channels) <= {0, 1}
        assert -3 <= train.pulse.amplitude < 0 < train.pulse.width_us <= 1000
        assert train.count == 1 or 5000 <= train.period_us <= 1e7 / train.count


def test_a_cut_cable_stops_the_train_and_disarms(far, cable, monkeypatch):
    monkeypatch.setattr(remote, "WATCHDOG_S", 1.0)
    stimulator = armed(cable)
    stimulator.fire(LONG_TRAIN)
    cable.cut()
    eventually(lambda: not far.is_playing)
    with pytest.raises(TargetError, match="not answered"):
        stimulator.close()
    cable.mend()
    with contextlib.closing(Client(Address(cable.host))) as client, pytest.raises(InputError, match="not armed"):
        client.call(Command.STIMULATE, remote.pack_train(Train((0,), PULSE)))
    assert far.started == [LONG_TRAIN]


def test_spikes_come_once_from_the_first_read_and_a_lost_recorder_stops_the_train(far, cable):
    far.recorder.queue.append(Events(np.array([0.5]), np.array([1])))
    eventually(lambda: not far.recorder.queue)
    with armed(cable) as stimulator, contextlib.closing(RemoteRecorder(cable.host)) as recorder:
        assert recorder.electrodes == Recorder.electrodes
        assert not len(recorder.read().times)
        far.recorder.queue.append(sent := Events(np.linspace(1, 2, 5000), np.arange(5000) % 3, [1.25, 1.5]))
        np.testing.assert_equal(recorder.read(), sent)
        assert not len(recorder.read().times)
        stimulator.fire(LONG_TRAIN)
        far.recorder.queue.append(TargetError("The recorder is gone."))
        with pytest.raises(TargetError, match="recorder is gone"):
            recorder.read()
        assert not far.is_playing


@pytest.mark.parametrize(
    "body",
    [b"", b"\5\0\0\0", bytes(7), *(remote.pack_events(Events([t], [e])) for t, e in [(1.0, 3), (math.nan, 0)])],
)
def test_a_wrong_list_of_spikes_is_the_targets_fault(body):
    with pytest.raises(TargetError):
        remote.unpack_events(body, n_electrodes=3)


def test_the_two_ends_must_agree_on_the_wiring_and_on_what_is_served(far, cable):
    with pytest.raises(InputError, match="to 27 at the far end"):
        RemoteStimulator(cable.host, replace(PROFILE, wiring={1: "22"}), Clock())
    with pytest.raises(TargetError, match="serves rig, which runs no networks"):
        spikerig.connect(chain(), f"serial:{cable.host}")
    with (
        Cable() as other,
        serving(NetworkService(Engine()), other.agent),
        pytest.raises(TargetError, match="not a rig"),
    ):
        RemoteRecorder(other.host)


def test_the_specifications_worked_session_and_description_are_the_agents(cable):
    page, device = (Path(__file__).parents[2] / "docs" / "serial.md").read_text(), Device()
    service = RigService("rig", device, Recorder(), lambda *_: None)
    with serving(service, cable.agent) as agent, serial.Serial(cable.host, timeout=20) as port:
        agent.boot = 0x11223344
        for sender, digits in re.findall(r"^([<>]) ([0-9a-f\s]+)$", page, re.MULTILINE):
            wire = bytes.fromhex(digits)
            assert port.write(wire) if sender == ">" else port.read(len(wire)) == wire
    assert device.started == [Train((1,), PULSE)]
    described = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    assert json.loads(service.commands[Command.DESCRIBE](b"")) == described | {"electrodes": [*Recorder.electrodes]}


def test_a_far_end_that_refuses_to_tell_its_time_still_stimulates(cable):
    device = Device()
    service = RigService("rig", device, Recorder(), lambda *_: None)
    describe = service.commands[Command.DESCRIBE]

    def describe_strictly(body):
        if body:
            raise InputError("DESCRIBE has no body.")
        return describe(body)

    service.commands = {**service.commands, Command.DESCRIBE: describe_strictly}
    with serving(service, cable.agent), RemoteStimulator(cable.host, PROFILE, Clock()) as stimulator:
        stimulator.arm(lambda *_: None)
        stimulator.fire(Train((1,), PULSE))
    assert device.started == [Train((1,), PULSE)]


def test_a_rig_that_was_not_armed_at_the_far_end_only_syncs(cable):
    device, recorder = Device(), Recorder()
    recorder.shares_clock = True
    with (
        serving(RigService("rig", device, recorder, journal=None), cable.agent),
        contextlib.closing(RemoteRecorder(cable.host)) as source,
        RemoteStimulator(cable.host, PROFILE, Clock()) as stimulator,
    ):
        with pytest.raises(UnsafeError, match="--arm"):
            stimulator.arm(lambda *_: None)
        source.read()
        stimulator.sync()
        assert (device.started, len(source.read().syncs)) == ([None], 1)


def test_serve_offers_the_emulator_logs_its_trains_and_ends_on_sigterm(cable, tmp_path):
    device = {"driver": "spikerig", "port": cable.host}
    file = parse_rig(
        {
            "stimulator": device,
            "source": device,
            "wiring": {"0": "22", "1": "27"},
            "electrodes": {"diameter": "30 um"},
            "pulse": {"amplitude": "2 uA", "width": "200 us"},
            "timing": {"sync_tolerance": "100 ms"},  # for a busy test machine
            "limits": {"lateness": "2 s"},
        }
    )
    with serve_process(cable.agent, "--target", "mea:emulator", "--log", tmp_path / "far.jsonl") as process:
        with Log(tmp_path / "near.jsonl") as log, open_rig(file) as rig:
            rig.arm(log)
            rig.wait_until(rig.stimulator.ready_at())
            start = rig.fire([0, 1])
            time.sleep(0.2)
            rig.confirm()
            times = rig.read().times
        process.terminate()
        assert json.loads(process.communicate()[0])["sessions"] == 1
    assert ((times > start) & (times < start + 0.2)).any()
    near, far = ([r for r in read_log(tmp_path / f"{end}.jsonl")[1] if r["kind"] == "train"] for end in ("near", "far"))
    assert len(near) == len(far) == 1
    assert near[0] | {"time": 0} == far[0] | {"time": 0}


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--arm"], "are for a rig"), (["--target", "mea"], "Name the rig"), (["--target", "mea:{}", "--arm"], "--log")],
)
def test_serve_refuses_a_rig_that_is_half_specified(cli, cable, tmp_path, options, words):
    (path := tmp_path / "rig.toml").write_text(
        f"""
        stimulator = {{driver = "stimjim", port = "{tmp_path}/absent"}}
        source = {{driver = "spikerig", port = "{tmp_path}/absent"}}
        wiring = {{0 = "22"}}
        electrodes = {{diameter = "30 um"}}
        pulse = {{amplitude = "2 uA", width = "200 us"}}
        """
    )
    answer = cli("serve", "--port", cable.agent, *(option.format(path) for option in options))
    assert answer.code == 2
    assert words in answer.data["error"]
