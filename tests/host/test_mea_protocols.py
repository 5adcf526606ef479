"""A lab's own protocols: the bench, a function in the closed loop, and their logs."""

import contextlib
import json
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from spikerig import InputError, Notice, TargetError
from spikerig.host.mea.protocols import (
    LateError,
    LimitError,
    Pulse,
    StallError,
    Train,
    UnsafeError,
    compare,
    doses,
    functions,
    open_bench,
    replay,
)
from spikerig.host.mea.protocols.audit import FunctionError
from spikerig.targets.mea.emulator import EmulatedRecorder
from spikerig.targets.mea.log import Log, read_log
from spikerig.targets.mea.rig import open_rig
from spikerig.targets.mea.rigfile import RigFile, read_rig

ROOT = Path(__file__).parents[2]
PULSE = Pulse(-2, "uA", 200)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bench():
    with open_bench("dead-culture", "log") as bench:
        yield bench


@pytest.fixture
def delivered(monkeypatch):
    """The time and the electrodes of each pulse that is sent to the emulator's dish. Each must be in the log first."""
    pulses = []
    receive = EmulatedRecorder._receive_pulse

    def note(recorder, onset, electrodes, charge):
        assert json.loads(Path("log").read_text().splitlines()[-1])["kind"] == "train"
        pulses.append((onset, list(electrodes)))
        receive(recorder, onset, electrodes, charge)

    monkeypatch.setattr(EmulatedRecorder, "_receive_pulse", note)
    return pulses


def records(kind):
    return [record for record in read_log("log")[1] if record["kind"] == kind]


def assert_disarmed(bench):
    with pytest.raises(UnsafeError, match="not armed"):
        bench.play(bench.train(7))


def edit_log(old, new):
    text = Path("log").read_text()
    assert old in text
    Path("log").write_text(text.replace(old, new, 1))


def test_a_protocol_reads_what_its_log_holds_and_the_log_replays_and_exports(cli, delivered):
    with open_bench("emulator", "log", name="probes", settings={"age": np.int64(21)}) as bench:
        windows = [bench.read()]
        for i in range(3):
            bench.mark("probe", index=np.int64(i), label="any name will do")
            start = bench.play(bench.train([0, 1]), at=bench.now + 0.5)
            windows.append(bench.read(stop=start + 0.1))
        again = bench.read(start, start + 0.1)
    logged = [
        spike for record in records("spikes") for spike in zip(record["times"], record["electrodes"], strict=True)
    ]
    read = [spike for window in windows for spike in zip(window.times, window.electrodes, strict=True)]
    assert sorted(read) == sorted(spike for spike in logged if windows[0].start <= spike[0] < windows[-1].stop)
    assert again.counts.sum() == sum(start <= time < start + 0.1 for time, _ in logged) > 20
    assert again.times.min() > start + 0.01
    assert [time for time, _ in delivered] == [played.time for played in bench.played]
    assert read_log("log")[0]["protocol"] == {"name": "probes", "settings": {"age": 21}}
    assert records("mark")[2]["values"] == {"index": 2, "label": "any name will do"}

    replayed = cli("mea", "replay", "log")
    assert (replayed.code, replayed.data["complete"], replayed.data["trains"]) == (0, True, 3)
    exported = cli("mea", "export", "log", "--out", "log.nwb")
    assert (exported.code, exported.data["pulses"], exported.data["spikes"]) == (0, 6, len(logged))
    assert cli("mea", "report", "log", "--out", "log.html").code == 0


def test_a_log_that_was_only_given_to_arm_replays_and_exports(cli):
    with open_rig("dead-culture") as rig, Log("log", experiment="mine") as log:
        log.write("note", text="before arming")
        rig.arm(log)
        for _ in range(4):
            rig.wait_until(rig.play(Train((0,), PULSE)) + 1)
            rig.read()  # which sends a sync pulse
    replayed = cli("mea", "replay", "log")
    assert (replayed.code, replayed.data["trains"], replayed.data["complete"]) == (0, 4, None)
    assert cli("mea", "export", "log", "--out", "log.nwb").data["pulses"] == 4

    lines = Path("log").read_text().splitlines(keepends=True)
    Path("released").write_text("".join(line for line in lines if '"armed"' not in line))
    assert sum(record["kind"] == "train" for record in read_log("released")[1]) == 4
    assert "does not describe its rig" in cli("mea", "replay", "released").stderr


def test_play_waits_out_a_sync_pulse_and_a_lone_pulse_but_not_the_limit_on_rate(bench):
    bench._rig._send_sync(bench._rig.alignment)
    asked_at = bench.now
    assert bench.play(bench.train(0)) == pytest.approx(asked_at + 0.001)
    with pytest.raises(UnsafeError, match="200 Hz"):
        bench.play(bench.train(0))
    start = bench.play(bench.train(0, count=5, hz=50), at=asked_at + 1)
    assert bench.play(bench.train(0), at=start + 0.095) == pytest.approx(start + 0.1)


def test_trains_on_different_channels_overlap_and_each_pulse_is_blanked(delivered):
    with open_bench("emulator", "log") as bench:
        start = bench.play(bench.train(0, count=5, hz=10))
        assert bench.play(bench.train(1, count=3, hz=20), at=start + 0.025) == start + 0.025
        with pytest.raises(UnsafeError, match="one train at a time"):
            bench.play(bench.train([0, 2]), at=start + 0.15)
        spikes = bench.read(start, start + 0.6)
    onsets = np.sort([time for time, _ in delivered])
    assert onsets - start == pytest.approx([0, 0.025, 0.075, 0.1, 0.125, 0.2, 0.3, 0.4])
    since_pulse = spikes.times[:, None] - onsets
    assert not ((since_pulse > 0) & (since_pulse < 0.01)).any()
    assert all(((delays > 0.011) & (delays < 0.024)).any() for delays in since_pulse.T[:2])
    assert replay("log")["matches"]


def test_the_blind_time_of_overlapping_trains_adds_up(bench):
    start = bench.now
    for channel in range(3):  # each blanks 23 % of the time
        bench.play(bench.train(channel, count=160, hz=20), at=start + 0.0125 * channel)
    with pytest.raises(LimitError, match="blind"):
        bench.play(bench.train(3, count=160, hz=20), at=start + 0.0375)
    assert_disarmed(bench)
    assert len(records("stopped")) == 1


def test_overlapping_trains_that_blank_the_same_time_count_it_once(bench):
    for channel in bench.channels:
        bench.play(bench.train(channel, count=100, hz=40))
    assert len(bench.played) == 8


def test_trains_without_a_break_do_not_hide_a_lost_recorder(monkeypatch, delivered):
    with pytest.raises(TargetError, match="no longer come back"), open_bench("dead-culture", "log") as bench:  # noqa: PT012
        monkeypatch.setattr(EmulatedRecorder, "_receive_sync", EmulatedRecorder._culture_time)
        start = bench.now
        for i in range(60):
            bench.play(bench.train(i % 2, count=4, hz=2), at=start + i)
    assert delivered[-1][0] < start + 6


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda bench: bench.play(Train((0,), Pulse(-4, "uA", 200))), "over the limit"),
        (lambda bench: bench.play(Train((True,), PULSE)), "by their numbers"),
        (lambda bench: bench.play(0), "takes a train"),
        (lambda bench: bench.play(bench.train(0), at=np.nan), "finite"),
        (lambda bench: bench.play(bench.train(0), at=bench.now - 0.2), "late"),
        (lambda bench: bench.train(8), "wired channels"),
        (lambda bench: bench.train("22"), "numbers of the stimulator's channels"),
        (lambda bench: bench.train(np.array([True, False])), "numbers of the stimulator's channels"),
        (lambda bench: bench.train(0, count=5), "needs a positive rate"),
        (lambda bench: bench.train(0, count=5, hz=500), "over the limit of 200 Hz"),
        (lambda bench: bench.train(0, count=0), "whole number"),
        (lambda bench: bench.train(0, pulse=-2), "A pulse is written as"),
        (lambda bench: bench.wait(-1), "negative"),
        (lambda bench: bench.wait(np.inf), "finite"),
        (lambda bench: bench.read(0, 0.1), "rig's clock"),
        (lambda bench: bench.read(2, 1), "not before"),
        (lambda bench: bench.mark(""), "needs a label"),
        (lambda bench: bench.mark("a", what=print), "only numbers"),
        (lambda bench: bench.loop(print, 1, tick=10), "A tick takes"),
    ],
)
def test_a_faulty_request_is_refused_and_leaves_the_rig_armed(bench, delivered, request_, message):
    with pytest.raises(InputError, match=message):
        request_(bench)
    assert not delivered
    bench.play(bench.train(0))


def test_hardware_needs_consent_and_a_closed_bench_does_nothing():
    with pytest.raises(UnsafeError, match="arm=True"), open_bench(ROOT / "examples" / "rig.toml", "log", arm="no"):
        pass
    with open_bench("dead-culture", "log") as bench:
        start = bench.play(bench.train(0, count=3, hz=2))
    assert records("end")[0]["time"] > start + 1
    assert not records("stopped")
    with pytest.raises(InputError, match="closed"):
        bench.play(bench.train(0))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_stops_the_train_that_is_playing(cli, failure):
    with pytest.raises(failure), open_bench("dead-culture", "log") as bench:  # noqa: PT012
        start = bench.play(bench.train(0, count=10, hz=10))
        bench.wait(0.25)
        raise failure
    assert records("stopped")[0]["time"] == start + 0.25
    assert failure.__name__ in records("disarmed")[0]["reason"]
    assert replay("log")["complete"] is False
    assert cli("mea", "export", "log", "--out", "log.nwb").data["pulses"] == 3


def test_ctrl_c_disarms_even_if_the_protocol_catches_it(bench, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(EmulatedRecorder, "read", interrupt)
        bench.wait(2)
    assert_disarmed(bench)


def reflex(tick, least=2):
    if tick.index % 10 == 0 and len(tick.times) >= least:
        tick.mark("seen", spikes=len(tick.times))
        return [tick.train(0), tick.train(1)]
    return tick.train(2, count=2, hz=100) if tick.index == 55 else None


def test_a_function_sees_each_spike_once_and_replays(cli):
    ticks = []
    with open_bench("emulator", "log") as bench:
        bench.wait(1)
        tally = bench.loop(lambda tick: ticks.append(tick) or reflex(tick), seconds=2, tick=0.02)
        afterwards = bench.read(ticks[0].start, ticks[-1].stop)
    seen = np.concatenate([tick.times for tick in ticks])
    assert [tick.index for tick in ticks] == list(range(100))
    assert seen[seen >= ticks[0].start].tolist() == afterwards.times.tolist()
    n_marks = len(records("mark"))
    assert (tally.pulses, tally.withheld) == (2 * n_marks + 2, 0)
    assert [train["channels"] for train in records("train")].count([0, 1]) == n_marks > 0

    assert cli("mea", "replay", "log").code == 0
    same = replay("log", function=reflex)
    assert (same["matches"], same["answers_compared"]) == (True, n_marks + 1)
    other = replay("log", function=lambda tick: None if tick.index == 55 else reflex(tick))
    assert (other["matches"], other["difference"][:17]) == (False, "Tick 55 of loop 1")
    with pytest.raises(FunctionError, match="tick 0"):
        replay("log", function=lambda tick: [][0])


def test_a_replay_with_nothing_to_compare_does_not_pass():
    with open_bench("dead-culture", "log") as bench:
        bench.loop(lambda tick: None, 0.1)
    assert replay("log", function=lambda tick: None)["matches"] is None
    assert replay("log", function=lambda tick: tick.train(0) if tick.index == 9 else None)["matches"] is False


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"amplitude":-2.0', '"amplitude":-20.0', "over the limit of 3 uA"),
        ('"channels":[1]', '"channels":[0]', "too soon"),
        ('"dose":300', '"dose":5', "dose"),
        ('"kind":"mark"', '"kind":"other"', "holds 0 marks"),
    ],
)
def test_a_replay_finds_what_a_protocols_log_should_not_hold(cli, old, new, message):
    with open_bench("dead-culture", "log") as bench:
        bench.mark("start")
        bench.play(bench.train(0, count=10, hz=100))
        bench.play(bench.train(1))
    edit_log(old, new)
    replayed = cli("mea", "replay", "log")
    assert (replayed.code, message in replayed.data["difference"]) == (1, True)


def leave(_):
    raise SystemExit


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda tick: 1 / 0, ZeroDivisionError),
        (leave, SystemExit),
        *((lambda tick, answer=answer: answer, InputError) for answer in (0, False, "1", [1], np.ones(8), {})),
        (lambda tick: [tick.train(1), None], InputError),
        (lambda tick: [tick.train(1), tick.train(2, pulse=Pulse(-2000, "uA", 200))], UnsafeError),
        (lambda tick: [tick.train(1), tick.train([1, 2])], UnsafeError),
        (lambda tick: tick.train(1, pulse=Pulse(np.nan, "uA", 200)), UnsafeError),
        (lambda tick: tick.train(1, count=1000, hz=200), LimitError),
    ],
)
def test_a_faulty_function_stops_stimulation_even_if_the_protocol_goes_on(bench, fault, error):
    def function(tick):
        return fault(tick) if tick.index else tick.train(0, count=10, hz=10)

    with pytest.raises(error):
        bench.loop(function, 1)
    assert [train["channels"] for train in records("train")] == [[0]]
    assert len(records("stopped")) == 1
    assert_disarmed(bench)
    assert len(records("disarmed")) == 1


def test_a_function_cannot_play_around_the_loop(bench):
    with pytest.raises(InputError, match="returns its trains"):
        bench.loop(lambda tick: bench.play(tick.train(0)), 1)
    assert not records("train")


def test_a_function_that_hangs_is_given_up_on(monkeypatch):
    monkeypatch.setattr(functions, "SIMULATED_PATIENCE_S", 0.2)
    released = threading.Event()
    with pytest.raises(StallError, match="tick 0"), open_bench("dead-culture", "log") as bench:  # noqa: PT012
        bench.play(bench.train(0, count=10, hz=10))
        bench.loop(lambda tick: released.wait() and tick.train(1), 1)
    released.set()
    assert [len(records(kind)) for kind in ("train", "stopped", "disarmed")] == [1, 1, 1]


def test_a_slow_functions_pulse_is_withheld_and_so_is_one_on_a_busy_channel(bench):
    def function(tick):
        if tick.index == 0:
            bench._rig.clock.wait_until(tick.stop + 0.15)  # as if it had thought for that long
        return tick.train(0, count=3, hz=10) if tick.index in (0, 20, 25) else None

    with pytest.warns(Notice, match="withheld 6 of 9"):
        tally = bench.loop(function, 0.5)
    assert (tally.pulses, tally.late, len(bench.played)) == (3, 3, 1)
    with pytest.raises(LateError):
        bench.play(bench.train(1), at=0.2)


def test_a_function_that_latches_meets_the_limit_on_dose():
    with pytest.raises(LimitError, match="dose"), open_bench("dead-culture", "log") as bench:
        bench.loop(lambda tick: tick.train(0), 10, tick=0.005)
    assert 300 < len(records("train")) < 340


def test_a_limit_that_the_protocol_catches_is_in_its_log_and_its_report(cli):
    with open_bench("dead-culture", "log") as bench, contextlib.suppress(LimitError):
        bench.play(bench.train(0, count=400, hz=200))
    assert "limit on its dose" in records("disarmed")[0]["reason"]
    assert cli("mea", "report", "log", "--out", "log.html").code == 0
    assert "limit on its dose" in Path("log.html").read_text()


@pytest.mark.parametrize(("pause_s", "is_refused"), [(0, True), (15, False)])
def test_a_new_bench_on_the_same_hardware_does_not_clear_the_dose(monkeypatch, pause_s, is_refused):
    rig = read_rig("dead-culture")
    monkeypatch.setattr(RigFile, "has_hardware", True)
    monkeypatch.setattr(RigFile, "can_simulate_time", True)
    monkeypatch.setattr(doses, "_leftovers", {})
    monkeypatch.setattr(doses, "time", SimpleNamespace(monotonic=lambda: 0))
    with open_bench(rig, "first", arm=True) as bench:
        tetanus = bench.train(0, count=300, hz=200)
        bench.play(tetanus)

    doses.time.monotonic = lambda: pause_s
    with open_bench(rig, "second", arm=True) as bench, contextlib.suppress(LimitError):
        bench.play(bench.train(1))
        bench.play(tetanus)
    assert [played.train.channels for played in bench.played] == ([(1,)] if is_refused else [(1,), (0,)])


@pytest.mark.parametrize("seed", range(4))
def test_a_reckless_protocol_that_ignores_every_refusal_keeps_every_limit(monkeypatch, seed):
    given = []  # the time, the electrode and the charge of each pulse
    monkeypatch.setattr(
        EmulatedRecorder,
        "_receive_pulse",
        lambda _, onset, electrodes, charge: given.extend((onset, electrode, charge) for electrode in electrodes),
    )
    random = np.random.default_rng(seed)

    def any_train():
        channels = tuple(random.choice([0, 1, 9], random.integers(1, 3), p=[0.6, 0.35, 0.05]))
        pulse = Pulse(random.choice([-1, -2, -3, -3.01, 2]), "uA", random.choice([200, 500, 1000, 1020]))
        return Train(channels, pulse, int(random.choice([1, 1, 5, 40])), random.choice([4980, 5000, 10_000]))

    with open_bench("dead-culture", "log") as bench:
        for _ in range(3000):
            with contextlib.suppress(UnsafeError):
                bench.play(any_train(), at=bench.now + random.choice([-0.05, 0, 0.001, 0.02]))
    assert len(given) > 300
    assert records("disarmed")

    times, electrodes, charges = np.transpose(given)
    assert charges.max() <= 0.4e6 * np.pi * 15e-4**2  # in nC: platinum's limit, on a disc of 30 um
    for electrode in np.unique(electrodes):
        onsets = np.sort(times[electrodes == electrode])
        assert np.diff(onsets).min() >= 1 / 200 - 1e-9
        n_pulses = np.arange(len(onsets)) - np.arange(len(onsets))[:, None] + 1  # from each pulse to each later one
        assert np.triu(n_pulses - 20 * (onsets - onsets[:, None])).max() <= 300 + 1e-6
    assert replay("log")["matches"]


def test_compare_gives_the_intervals_of_the_textbook():
    treated = np.array([1.0, 2, 3, 6])
    control = np.array([0.0, 0, 2, 2])
    half_width = stats.t.ppf(0.975, 3) * np.std(treated - control, ddof=1) / 2
    assert compare(treated, control, paired=True).interval == pytest.approx((2 - half_width, 2 + half_width))
    variances = np.array([14 / 3, 4 / 3]) / 4
    freedom = variances.sum() ** 2 / (variances**2 / 3).sum()
    half_width = stats.t.ppf(0.975, freedom) * variances.sum() ** 0.5
    assert compare(treated, control).interval == pytest.approx((2 - half_width, 2 + half_width))
    assert [compare(treated + shift, control).is_found for shift in (-6, 0, 2)] == [True, False, True]


@pytest.mark.parametrize(
    ("treated", "control"), [([1], [1, 2]), ([[1, 2], [3, 4]], [1, 2]), ([1, np.nan], [1, 2]), ([1, 1], [0, 0])]
)
def test_compare_refuses_what_has_no_interval(treated, control):
    with pytest.raises(InputError):
        compare(treated, control)


def test_the_python_in_the_manual_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "mea-protocols.md").read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
