"""The example protocols find no effect on the emulator, and find one that is planted in it.

These are single seeds of small experiments. `benchmarks/protocols.py` counts over many.
"""

import runpy
from pathlib import Path

import pytest

from spikerig.host.mea.protocols import replay
from spikerig.targets.mea.log import read_log

ROOT = Path(__file__).parents[2]
run_example = runpy.run_path(str(ROOT / "benchmarks" / "protocols.py"))["run_example"]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def times(log, kind):
    return [record["time"] for record in read_log(log)[1] if record["kind"] == kind]


def test_a_tetanus_does_nothing_to_the_emulator_and_the_sham_arm_gets_only_probes(tmp_path):
    assert not run_example("tetanus", tmp_path, 0, is_planted=False, n_cultures=6, n_probes=4).is_found
    arms = [(read_log(log)[0]["protocol"]["settings"]["sham"], replay(log)["trains"]) for log in tmp_path.iterdir()]
    assert sorted(arms) == [(False, 13)] * 3 + [(True, 8)] * 3


@pytest.mark.parametrize("decoder", ["function", "network"])
def test_the_paddle_game_finds_no_learning_and_replays_from_its_seed(tmp_path, decoder):
    assert not run_example("paddle", tmp_path, 0, False, decoder, n_cultures=4, n_rallies=10).is_found
    log = tmp_path / "culture-0.jsonl"
    settings = read_log(log)[0]["protocol"]["settings"]
    paddle = example("paddle")
    for seed, matches in [(settings["seed"], True), (0, False)]:
        with paddle[f"{decoder}_decoder"](64) as decode:
            assert replay(log, function=paddle["Game"](decode, settings["feedback"], seed))["matches"] == matches


def test_a_yoked_culture_gets_its_partners_pulses_and_differs_in_nothing(tmp_path):
    assert not run_example("yoked_bursts", tmp_path, 0, is_planted=False, n_pairs=2, seconds=20).is_found
    schedules = []
    for arm in ("triggered", "yoked"):
        logs = [tmp_path / f"{arm}-{i}.jsonl" for i in range(2)]
        schedules.append([time - times(log, "mark")[1] for log in logs for time in times(log, "train")])
    assert schedules[0]
    assert schedules[1] == pytest.approx(schedules[0], abs=0.002)


@pytest.mark.parametrize(
    ("name", "sign", "sizes"),
    [
        ("tetanus", 1, {"n_cultures": 6, "n_probes": 4}),
        ("paddle", 1, {}),
        ("yoked_bursts", -1, {"seconds": 60}),
    ],
)
def test_an_example_finds_a_planted_effect(tmp_path, name, sign, sizes):
    effect = run_example(name, tmp_path, 0, is_planted=True, **sizes)
    assert effect.is_found
    assert sign * effect.difference > 0
