"""`spikerig mea`, on the emulator, on recordings, and on mocks of real hardware."""

import contextlib
import json
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from spikerig import LIF, Dense, Input, Network, quantize
from spikerig.host.mea.experiments import perform
from spikerig.host.mea.loop import close_loop
from spikerig.host.mea.protocols import open_bench
from spikerig.host.mea.tasks import Experiment
from spikerig.host.mea.trials import Trials
from spikerig.sim.backend import connect
from spikerig.targets.mea.log import Log, read_log
from spikerig.targets.mea.recordings import read_spikes
from spikerig.targets.mea.rig import open_rig

pytest.importorskip("tty", reason="pseudo-terminals are POSIX")
import mea_mocks as mocks

ROOT = Path(__file__).parents[2]
ISOMURA = ROOT.parent / "shared" / "data" / "mea" / "isomura2023"
QUICK = """
stimulator = {driver = "emulator"}
source = {driver = "emulator"}
wiring = {0 = "22", 1 = "27", 2 = "36", 3 = "43", 4 = "56", 5 = "63", 6 = "72", 7 = "77"}
electrodes = {diameter = "30 um"}
pulse = {amplitude = "2 uA", width = "200 us"}
timing = {interval = "300 ms"}
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("quick.toml").write_text(QUICK)


def records(path, kind):
    return [record for record in read_log(path)[1] if record["kind"] == kind]


def relay(weights, bias=0.0):
    """Save a network whose outputs fire when their weighted electrodes do."""
    n_out, n_in = np.shape(weights)
    out = LIF(n_out, threshold=0.5, voltage_decay=0, voltage_bias=bias)
    net = Network({"in": Input(n_in), "out": out}, [Dense("in", "out", weights)], "out")
    net.save("net.snn")
    return net


def test_xor_on_the_emulator_scores_at_least_090_and_its_controls_do_not(cli):
    calibrated = cli("mea", "calibrate", "--out", "culture.npz")
    assert (calibrated.code, calibrated.data["trials"]) == (0, 128)
    assert calibrated.data["interval"][1] >= calibrated.data["accuracy"] >= 0.9
    assert calibrated.data["shuffled"] < 0.65
    assert calibrated.data["stimulus_alone"] <= 0.8
    assert 10 < len(calibrated.data["responsive"]) < 64

    run = cli("mea", "run", "--calibration", "culture.npz", "--messages", 0.3, 0.8, "--trials", 200, "--log", "log")
    assert (run.code, len(records("log", "trial"))) == (0, 200)
    for name, exact in {"and": 0.24, "or": 0.86, "xor": 0.62, "equality": 0.24 / 0.38}.items():
        message = run.data["messages"][name]
        assert message["exact"] == pytest.approx(exact)
        assert message["culture"] == pytest.approx(exact, abs=0.12)
    replayed = cli("mea", "replay", "log")
    assert (replayed.code, replayed.data["messages"]) == (0, run.data["messages"])

    other = cli("mea", "run", "--calibration", "culture.npz", "--seed", 1)
    assert (other.code, "calibrate again" in other.stderr) == (2, True)
    assert cli("mea", "calibrate", "--out", "culture.npz").code == 2


@pytest.mark.parametrize("rig", ["dead-culture", "unwired.toml"])
def test_a_dead_or_unreached_culture_fails_calibration(cli, rig):
    Path("unwired.toml").write_text(QUICK.replace('"emulator"', '"none"', 1))
    answer = cli("mea", "calibrate", rig, "--trials", 150, "--out", "culture.npz")
    assert (answer.code, "no electrode responded" in answer.stderr, Path("culture.npz").exists()) == (1, True, False)


@pytest.mark.parametrize("name", ["mix0_culture1", "dzp_culture5"])
def test_xor_on_a_real_culture_scores_at_least_090_on_later_trials(cli, name):
    if not ISOMURA.is_dir():
        pytest.skip("Isomura's cultures are not in ../shared/data/mea")
    for command in ("calibrate", "run"):
        answer = cli("mea", command, ISOMURA / f"{name}.npz")
        assert (answer.code, answer.data["accuracy"] >= 0.9, answer.data["shuffled"] < 0.6) == (0, True, True)
    assert answer.data["trials"] > 20_000
    assert not answer.data["cells"]["checked"]


def synthetic(n, rates, seed=0):
    """Trials whose counts are Poisson, at the rates that `rates` gives for x1 and x2."""
    rng = np.random.default_rng(seed)
    bits = rng.integers(2, size=(n, 2))
    return Trials(bits @ [2, 1], bits, rng.poisson(np.stack(rates(*bits.T), axis=1)))


def test_a_linear_culture_cannot_do_xor_so_the_readout_adds_nothing(cli):
    trials = synthetic(1200, lambda a, b: [100 + 40 * a, 100 + 40 * b, 100 + 20 * (a + b)])
    np.savez("linear.npz", s=trials.stimuli, r=trials.counts)
    assert cli("mea", "calibrate", "linear.npz", "--trials", 1200, "--gate", "or").data["accuracy"] > 0.9
    answer = cli("mea", "calibrate", "linear.npz", "--trials", 1200)
    assert (answer.code, "chance" in answer.stderr) == (1, True)


def test_held_out_trials_choose_nothing():
    trials = synthetic(300, lambda a, b: [30 * a, 30 * b, 30 * (a | b), 0 * a])
    trials.counts[200:, 3] = 50 * trials.stimuli[200:, 0]
    assert perform(Experiment(calibration_trials=300), trials).calibration.responsive.tolist() == [0, 1, 2]


def test_drift_is_recalibrated_and_its_errors_stay_in_the_score():
    trials = synthetic(3000, lambda a, b: [99 * a, 99 * b, 99 * (a | b)])
    experiment = Experiment(trials=3000, calibration_trials=120)
    assert perform(experiment, trials).recalibrations == []
    trials.counts[1000:] = trials.counts[1000:, ::-1]
    outcome = perform(experiment, trials)
    ((after,), verdict) = outcome.recalibrations, outcome.verdicts["xor"]
    assert 880 < after < 930
    assert verdict.trials == 3000 - 2 * 120
    assert 0.98 < verdict.accuracy < 1


def test_the_culture_extracts_features_from_a_table_sorted_by_class(cli):
    rng = np.random.default_rng(0)
    rows = [f"{x:.3f},{y:.3f},{name}" for name, mean in (("=a", 0), ("b", 4)) for x, y in rng.normal(mean, 1, (48, 2))]
    Path("table.csv").write_text("\n".join(["x,y,kind", *rows]))
    options = "--table", "table.csv", "--label", "kind", "--out", "features.csv", "--log", "log"
    answer = cli("mea", "run", "quick.toml", *options)
    assert (answer.code, answer.data["trials"], answer.data["accuracy"] > 0.85) == (0, 32, True)
    lines = Path("features.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["kind", *["'=a"] * 48, *["b"] * 48]
    totals = np.array([line.split(",")[1:] for line in lines[1:]], int).sum(axis=1)
    assert np.median(totals[48:]) > np.median(totals[:48])
    assert cli("mea", "replay", "log").data["matches"]


def test_a_tables_missing_cells_and_categories_reach_a_culture_as_pulses_that_make_sense(cli):
    rows = [f"{i % 2 * 10},{'nord' if i % 3 else 'côte'},{'ab'[i % 2]}" for i in range(96)]
    rows[0] = "NA,nord,a"
    Path("table.csv").write_text("\n".join(["x,site,kind", *rows]), "cp1252")
    options = "--table", "table.csv", "--label", "kind", "--encoding", "cp1252"
    assert cli("mea", "run", "quick.toml", *options, "--log", "log").data["accuracy"] > 0.85
    assert read_log("log")[0]["experiment"]["rows"][:4] == [[None, 0, 1], [10, 0, 1], [0, 0, 1], [10, 1, 0]]
    assert cli("mea", "replay", "log").data["matches"]

    Path("table.csv").write_text("\n".join(["x,site,kind", *rows, "1,nord,NA"]), "cp1252")
    assert "'kind' is missing in 1 row" in cli("mea", "run", "quick.toml", *options, "--log", "other").data["error"]
    assert not Path("other").exists()


def test_an_experiment_that_was_cut_short_replays_as_far_as_it_went(cli):
    cli("mea", "run", "quick.toml", "--gate", "or", "--calibration-trials", 90, "--trials", 40, "--log", "log")
    lines = Path("log").read_text().splitlines(keepends=True)
    ends = [i for i, line in enumerate(lines) if '"kind":"trial"' in line]
    Path("cut").write_text("".join(lines[: ends[125]]))
    answer = cli("mea", "replay", "cut")
    assert (answer.code, answer.data["complete"], answer.data["matches"], answer.data["trials"]) == (1, False, None, 32)
    Path("early").write_text("".join(lines[: ends[10]]))
    assert "ends after 10 trials" in cli("mea", "replay", "early").stderr
    assert cli("mea", "export", "log", "--out", "log.nwb").data["trials"] == 130


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", ROOT / "examples" / "rig.toml"], "add --arm"),
        (["run", "--gate", "nand"], "no gate"),
        (["run", "--messages", 0.5, "nan"], "two probabilities"),
        (["run", "--trials", 10**6], "to 100000"),
        (["run", "--out", "features.csv"], "for a --table"),
        (["run", "--log", "quick.toml"], "never replaced"),
        (["calibrate", "--trials", 10], "from 60"),
        (["calibrate", "--out", "same", "--log", "same"], "a file each"),
        (["loop", "net.snn"], "rig's 64 electrodes"),
        (["loop", "net.snn", "--tick-ms", 0], "A tick takes"),
        (["replay", "quick.toml"], "not a log"),
        (["export", "quick.toml", "--out", "x.csv"], "end in .nwb"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, arguments, message):
    relay([[1, 1]])
    answer = cli("mea", *arguments)
    assert (answer.code, message in answer.stderr) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["net.snn", "quick.toml"]


def test_a_loop_replays_spike_for_spike_and_exports_to_nwb(cli):
    from pynwb import NWBHDF5IO, validate

    relay(np.ones((8, 64)) * np.linspace(0.1, 0.3, 8)[:, None])
    loop = cli("mea", "loop", "net.snn", "--seconds", 2, "--log", "log").data
    assert (loop["ticks"], loop["missed"], loop["real_time"]) == (2000, 0, False)
    assert min(loop["pulses"], loop["withheld"]) > 10
    for channel in range(8):
        onsets = [train["time"] for train in records("log", "train") if channel in train["channels"]]
        assert np.diff(onsets).min(initial=1) >= 0.005
    replayed = cli("mea", "replay", "log")
    assert (replayed.code, replayed.data["spikes_compared"]) == (0, loop["pulses"] + loop["withheld"])

    tick = next(record for record in records("log", "tick") if record["output"])
    lines = [json.dumps(x, separators=(",", ":")) for x in (tick, tick | {"output": tick["output"][:-1]})]
    Path("changed").write_text(Path("log").read_text().replace(*lines))
    changed = cli("mea", "replay", "changed")
    assert (changed.code, changed.data["mismatches"]) == (1, 1)
    assert changed.data["first_mismatch"] == {"tick": tick["tick"], "neuron": tick["output"][-1], "logged": False}

    assert cli("mea", "export", "log", "--out", "log.nwb").code == 0
    assert not validate(path="log.nwb")
    logged = sorted(time for record in records("log", "spikes") for time in record["times"])
    assert read_spikes("log.nwb").times.tolist() == logged
    with NWBHDF5IO("log.nwb") as reader:
        pulses = reader.read().intervals["stimulation"].to_dataframe()
    assert (len(pulses), set(pulses["amplitude"]), "77" in set(pulses["electrode_name"])) == (
        loop["pulses"],
        {-2},
        True,
    )


def test_names_and_blanked_time_survive_an_export_to_nwb(cli):
    from pynwb import NWBHDF5IO

    relay(np.full((8, 64), 0.2))
    cli("mea", "loop", "net.snn", "--seconds", 2, "--log", "log")
    cli("mea", "export", "log", "--out", "log.nwb")
    header = read_log("log")[0]
    channels = cli("mea", "info", "log.nwb").data["by_channel"]
    assert [channel["name"] for channel in channels] == header["electrodes"]

    with NWBHDF5IO("log.nwb") as reader:
        file = reader.read()
        ((start, stop),) = file.units["obs_intervals"][63]
        invalid = file.invalid_times.to_dataframe().to_numpy()
    assert (start, stop - start) == (pytest.approx(header["time"], abs=0.002), pytest.approx(2, abs=0.01))
    for kind, is_invalid in {"artefacts": True, "spikes": False}.items():
        times = np.concatenate([record["times"] for record in records("log", kind)])[:, None]
        assert set(((invalid[:, 0] < times) & (times <= invalid[:, 1])).any(axis=1)) == {is_invalid}
    seen_s = stop - start - np.diff(invalid.clip(start, stop)).sum()
    assert seen_s < 1.95
    assert [channel["rate_hz"] for channel in channels] == pytest.approx([c["spikes"] / seen_s for c in channels])


def test_a_replayed_recording_drives_the_loop_and_a_silent_loop_is_no_match(cli):
    Path("data").mkdir()
    spikes = "".join(f",,{time},A1_{name},0.02\n" for time, name in [(5, 11), (5.0205, 12), (5.1, 11)])
    Path("data/spikes.csv").write_text(f"Investigator,,Time (s),Electrode,Amplitude(mV)\n{spikes}")
    rig = re.sub(r"wiring = .*", 'wiring = {3 = "A1_11"}', QUICK.replace('"emulator"', '"none"', 1))
    Path("data/rig.toml").write_text(rig.replace('"emulator"', '"replay", file = "spikes.csv"'))
    first = read_spikes("data/spikes.csv").start
    relay([[0, 1]])
    loop = cli("mea", "loop", "net.snn", "data/rig.toml", "--log", "log").data
    assert (loop["spikes"], loop["pulses"]) == (3, 1)
    (train,) = records("log", "train")
    assert (train["channels"], train["time"]) == ([3], pytest.approx(5.022 - first))
    relay([[0, 0]])
    cli("mea", "loop", "net.snn", "data/rig.toml", "--log", "silent")
    assert cli("mea", "replay", "silent").code == 1


def test_late_ticks_are_counted_and_none_is_skipped():
    with open_rig("emulator") as rig, connect(relay(np.zeros((8, 64)))) as link, Log("log") as log:
        rig.arm(log)
        step, calls = link.step, iter(range(100))
        link.step = lambda x: (rig.clock.wait_until(rig.clock.now() + 0.0035 * (next(calls) == 50)), step(x))[1]
        tally = close_loop(rig, link, log, 0.1, 0.001)
    assert (tally.ticks, tally.missed, tally.delay_us(0.5), tally.delay_us(1)) == (100, 3, 0, 3500)
    assert [record["tick"] for record in records("log", "missed")] == [50, 51, 52]


@contextlib.contextmanager
def lab():
    """Write the example rig file for a mock Stimjim, whose sync output is wired to a mock recorder."""
    with mocks.Stimjim() as device, mocks.EventBroadcaster() as gui:
        device.on_sync = lambda time: (gui.ttl(time), gui.spike(time, "Electrode 2"))
        text = (ROOT / "examples" / "rig.toml").read_text().replace('"1 s"', '"100 ms"')
        text = text.replace("COM3", device.port).replace("tcp://localhost:5557", gui.address)
        patience = 'sync_tolerance = "100 ms"\n[limits]\nlateness = "2 s"\n'  # the machine may be busy
        Path("rig.toml").write_text(text + patience)
        yield device, gui


def test_check_aligns_real_devices_without_stimulating(cli):
    with lab() as (device, gui):
        answer = cli("mea", "check", "rig.toml", "--seconds", 0.2)
        assert (answer.code, device.delivered, answer.data["counts"]["Electrode 2"] > 0) == (0, [], True)
        assert answer.data["sync"]["offset_s"] > gui.offset - 0.1
        device.on_sync = gui.ttl
        assert cli("mea", "check", "rig.toml", "--seconds", 0.2).code == 1
        device.on_sync = lambda time: None
        unwired = cli("mea", "check", "rig.toml")
        assert (unwired.code, "sync output is wired" in unwired.stderr) == (3, True)


def test_calibration_through_real_drivers_uses_the_wired_electrodes(cli):
    rng = np.random.default_rng(0)
    with lab() as (device, gui):

        def burst_until_stimulated(time):
            gui.ttl(time)
            if not device.delivered:
                for delay in np.arange(-0.05, -0.02, 0.003):
                    gui.spike(time + delay, "Electrode 1")

        def respond(pulse):
            for delay in rng.uniform(0.03, 0.09, 4):
                gui.spike(pulse.time + delay, f"Electrode {2 + pulse.channel}")

        device.on_sync = burst_until_stimulated
        device.on_pulse = respond
        answer = cli("mea", "calibrate", "rig.toml", "--arm", "--gate", "and", "--trials", 60, "--log", "log")
    assert answer.code == 0, answer.stderr
    assert answer.data["responsive"] == ["Electrode 2", "Electrode 3"]
    assert len(device.delivered) == sum(len(train["channels"]) for train in records("log", "train")) == 60


@pytest.mark.parametrize(("ending", "code"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9), ("recorder", 3)])
def test_however_a_loop_ends_stimulation_stops_and_the_log_has_every_pulse(cli, ending, code):
    relay(np.zeros((2, 4)), bias=1)
    # A shell's background job ignores Ctrl-C, and its children would too.
    main = "import signal as s, spikerig.host.cli as c; s.signal(s.SIGINT, s.default_int_handler); c.main()"
    command = [sys.executable, "-c", main, "mea", "loop", "net.snn", "rig.toml", "--arm", "--log", "log"]
    with lab() as (device, gui):
        with subprocess.Popen([*command, "--seconds", "600", "--tick-ms", "50"], stderr=subprocess.PIPE) as process:
            try:
                mocks.eventually(lambda: len(device.delivered) > 10 or process.poll() is not None, 120)
                gui.__exit__() if ending == "recorder" else process.send_signal(getattr(signal, ending))
                stderr = process.communicate(timeout=60)[1]
            finally:
                process.kill()
        assert (process.returncode, b"Traceback" in stderr) == (code, False)
        mocks.eventually(lambda: device.settle() or not device.timers)
    assert device.received.endswith(b"T-1\nU-1\n") == (ending != "SIGKILL")
    assert 0 <= sum(len(train["channels"]) for train in records("log", "train")) - len(device.delivered) <= 2
    replayed = cli("mea", "replay", "log")
    assert (replayed.code, replayed.data["complete"]) == (0, False)


def test_the_example_network_and_the_python_in_the_docs_run(cli):
    runpy.run_path(str(ROOT / "examples" / "burst_reflex.py"))
    assert cli("mea", "loop", "reflex.snn", "--seconds", 0.05).data["ticks"] == 50
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "mea-rigs.md").read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_a_misread_xor_does_not_bias_equality_and_an_older_log_replays_as_it_ran(cli):
    run = cli("mea", "run", "--messages", 0.3, 0.8, "--trials", 200, "--seed", 1, "--log", "log")
    equality = run.data["messages"]["equality"]
    assert run.data["readouts"]["xor"]["accuracy"] < 0.9
    assert run.code == 1  # since XOR's own message is off
    assert equality["culture"] == pytest.approx(equality["faultless"], abs=0.05)

    Path("older").write_text(Path("log").read_text().replace(',"drops_contradictions":true', "", 1))
    older = cli("mea", "replay", "older").data["messages"]["equality"]
    assert older["culture"] < older["faultless"] - 0.1


def test_a_loop_runs_its_network_as_c(cli):
    quantize(relay(np.eye(8, 64, 20))).save("net.snn")
    run = cli("mea", "loop", "net.snn", "--target", "c", "--seconds", 1, "--tick-ms", 10, "--log", "log")
    assert (run.code, run.data["pulses"] > 0) == (0, True), run.stderr
    assert cli("mea", "replay", "log", "--target", "reference").data["matches"]


def test_a_sync_pulse_does_not_cost_a_loop_its_pulse():
    with open_rig("dead-culture") as rig, connect(relay(np.zeros((8, 64)), bias=1)) as link, Log("log") as log:
        rig.arm(log)
        tally = close_loop(rig, link, log, seconds=3, tick=1)
    assert (tally.pulses, tally.withheld) == (8 * (3 - link.latency), 0)


def test_a_protocol_runs_through_real_drivers():
    with lab() as (device, gui), open_bench("rig.toml", "log", arm=True) as bench:
        device.on_pulse = lambda pulse: gui.spike(pulse.time + 0.4, "Electrode 3")
        bench.play(bench.train(1))
        bench.play(bench.train(0))  # which waits for the first, since a Stimjim cannot overlap them
        assert bench.read(stop=bench.now + 0.6).counts[2] == 2
        bench.loop(lambda tick: None if tick.index else [tick.train(0), tick.train(1)], seconds=0.2, tick=0.1)
    assert [pulse.channel for pulse in device.delivered] == [1, 0, 0, 1]
    assert not device.faults
