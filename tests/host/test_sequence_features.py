"""Pools and reservoirs on sequences, in Python and through the `features` command."""

import numpy as np
import pytest
import soundfile
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import spikerig
from spikerig import InputError
from spikerig.features import EchoStateClassifier, EchoStateRegressor, EchoStateReservoir, SpikingPool
from spikerig.host.features import extraction, scoring

NOISE = np.random.default_rng(0).uniform(-1, 1, (20, 150, 1))
PREVIOUS = np.concatenate([np.full((20, 1), np.nan), NOISE[:, :-1, 0]], axis=1)
RAGGED = [NOISE[i, : 3 + 11 * i] for i in range(8)]
SMALL = EchoStateReservoir(neurons=20)


def pulses(n):
    """Return sequences in which two channels pulse in turn, and which of them came first."""
    rng = np.random.default_rng(0)
    labels = np.arange(n) % 2
    x = rng.normal(0, 0.05, (n, 24, 2))
    for sample, label in zip(x, labels, strict=True):
        start = rng.integers(2, 12)
        sample[start : start + 3, label] += 1
        sample[start + 3 : start + 6, 1 - label] += 1
    return x, labels


@pytest.mark.parametrize(
    ("reservoir", "least"),
    [(None, 0.99), (EchoStateReservoir(True), 0.99), (SpikingPool(False), 0.8), (SpikingPool(), 0.8)],
    ids=repr,
)
def test_the_previous_input_is_remembered(reservoir, least):
    model = EchoStateRegressor(reservoir).fit(NOISE[:15], PREVIOUS[:15])
    assert model.score(NOISE[15:], PREVIOUS[15:]) > least
    assert model.predict(NOISE[15:]).shape == (5, 150)


def test_the_pools_neurons_remember_without_any_smoothing():
    model = EchoStateRegressor(SpikingPool(False, memory=0)).fit(NOISE[:15], PREVIOUS[:15])
    assert model.score(NOISE[15:], PREVIOUS[15:]) > 0.55


def test_states_are_those_of_reservoirpy():
    extractor = EchoStateReservoir(True, neurons=15, epochs=1).fit(NOISE[:3])
    assert np.abs(extractor.reservoir_.a - 1).max() > 0.05
    extractor.reservoir_.reset()
    expected = extractor.reservoir_.run(extractor.scaler_.transform(NOISE[4]))
    assert np.allclose(extractor.transform_steps(NOISE)[4], expected, rtol=0, atol=1e-12)


def test_rates_are_the_spikes_of_the_pools_network():
    pool = SpikingPool(neurons=12, hold=4, memory=0, segments=2).fit(NOISE)
    spikes = spikerig.run(pool.network_, pool.scale(NOISE[:2]), "reference").output
    assert np.array_equal(pool.transform_steps(NOISE[:2]), 250.0 * spikes.reshape(2, 150, 4, 12).sum(axis=2))
    assert np.allclose(pool.transform(NOISE[:2]), 1000 * spikes.reshape(2, 2, 300, 12).mean(axis=2).reshape(2, 24))


@pytest.mark.parametrize("method", extraction.METHODS)
def test_features_depend_on_no_other_sequence_and_no_later_step(method):
    extractor = extraction.transformer(method, neurons=12).fit(RAGGED)
    whole = extractor.transform_steps(NOISE[:8])
    for sample, steps in enumerate(extractor.transform_steps(RAGGED)):
        assert np.allclose(steps, whole[sample, : len(RAGGED[sample])], rtol=0, atol=1e-9)
    alone = [extractor.transform([sequence])[0] for sequence in RAGGED]
    assert np.allclose(extractor.transform(RAGGED), alone, rtol=0, atol=1e-9)
    assert len(extractor.get_feature_names_out()) == len(alone[0]) == 48


@pytest.mark.parametrize("extractor", [SpikingPool(segments=1), EchoStateReservoir(segments=1, gain=2)], ids=repr)
def test_a_pipeline_tells_the_order_of_two_pulses(extractor):
    x, labels = pulses(80)
    pipeline = make_pipeline(extractor, StandardScaler(), LogisticRegression())
    assert cross_val_score(pipeline, x, labels, cv=2).mean() > 0.7


@pytest.mark.parametrize("readout", ["least-squares", "rls"])
def test_a_classifier_labels_each_step_of_ragged_sequences(readout):
    labels = [np.r_[-1, sequence[:-1, 0] > 0] for sequence in RAGGED]
    model = EchoStateClassifier(SMALL, readout=readout).fit(RAGGED, labels)
    assert model.classes_.tolist() == [0, 1]
    assert model.score(RAGGED, labels) > 0.9
    for answers, probabilities, truth in zip(model.predict(RAGGED), model.predict_proba(RAGGED), labels, strict=True):
        assert probabilities.shape == (len(truth), 2)
        assert np.array_equal(probabilities.argmax(axis=1), answers)


def test_a_regressor_gives_several_numbers_for_each_sequence():
    targets = np.c_[NOISE[:, :75].mean(axis=1), NOISE[:, 75:].mean(axis=1)]
    model = EchoStateRegressor(EchoStateReservoir(neurons=2, segments=2), ridge=1e-8).fit(NOISE[:15], targets[:15])
    assert np.allclose(model.predict(NOISE[15:]), targets[15:], atol=1e-3)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: EchoStateReservoir().fit(NOISE).transform(NOISE[0]), "fitted on sequences"),
        (lambda: EchoStateReservoir().fit(NOISE[0]).transform(NOISE), "fitted on the rows"),
        (lambda: EchoStateReservoir().fit([NOISE[0], np.ones((3, 2))]), "Sequence 1 has shape"),
        (lambda: EchoStateRegressor().fit(NOISE, PREVIOUS[:3]), "targets for 3"),
        (lambda: EchoStateRegressor().fit(RAGGED, PREVIOUS[:8, :80]), "as many for each as it has steps"),
        (lambda: EchoStateRegressor().fit(NOISE, PREVIOUS * np.nan), "Nothing in y"),
        (lambda: SpikingPool(gain=0.01, bias=-1000).fit(NOISE), "silent.*hold"),
    ],
)
def test_a_misuse_is_named(misuse, message):
    with pytest.raises(InputError, match=message):
        misuse()


def test_steps_of_one_sequence_count_as_one_observation():
    is_right = np.repeat([1, 1, 0, 1], 500)
    arguments = (is_right, np.repeat([0, 1, 1, 0], 500), np.ones(2000), False)
    assert scoring.compare(*arguments, units=np.arange(2000) // 500).gain.is_noise
    assert not scoring.compare(*arguments, units=None).gain.is_noise


def test_the_command_takes_real_targets_for_each_step(cli, tmp_path):
    np.savez(tmp_path / "d.npz", x=NOISE, targets=PREVIOUS, lengths=np.arange(131, 151))
    out = tmp_path / "f.npz"
    answer = cli("features", tmp_path / "d.npz", "--method", "esn", "--out", out, "--report", tmp_path / "r.html")
    assert answer.data["r2"] > 0.99
    assert answer.data["r2_raw"] < 0.05
    assert np.load(out)["x_test"].shape == (4, 150, 100)
    assert (tmp_path / "r.html").read_text(encoding="utf-8").count("<img") == 4


def test_the_command_takes_a_label_for_each_step_on_another_target(cli, tmp_path):
    labels = np.where(np.isnan(PREVIOUS), -1, PREVIOUS > -0.4)[:, :40]
    np.savez(
        tmp_path / "d.npz", x_train=NOISE[:17, :40], y_train=labels[:17], x_test=NOISE[17:, :40], y_test=labels[17:]
    )
    data = cli("features", tmp_path / "d.npz", "--method", "static", "--target", "reference", "--chip", "loihi2").data
    assert data["commonest_class_share"] == pytest.approx(labels[17:, 1:].mean())
    assert data["accuracy"] > data["accuracy_raw"] + 0.1
    assert data["differing_rows"] == []
    assert 0.95 < data["rounding"]["correlation"] < 1


def test_the_command_takes_sounds_and_keeps_a_speaker_out(cli, tmp_path):
    for name, hertz in (("low", 300), ("high", 1500)):
        (tmp_path / "d" / name).mkdir(parents=True)
        for take, speaker in enumerate(["ann", "bo", "cy"] * 2):
            times = np.arange(1000 + 200 * take) / 8000
            tone = 0.5 * np.sin(2 * np.pi * (hertz + take) * times)
            soundfile.write(tmp_path / "d" / name / f"{take}_{speaker}_.wav", tone, 8000)
    command = ("features", tmp_path / "d", "--group", "_(.+)_", "--test-group", "bo", "--out", tmp_path / "f.npz")
    assert cli(*command).data["accuracy"] == 1
    written = np.load(tmp_path / "f.npz")
    assert (set(written["groups_test"]), written["x_test"].shape) == ({"bo"}, (4, 400))
    assert cli(*command).code == 0  # it may replace its own file


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--label", "y"], "is for tables"), (["--set", "steps=5"], "'hold'"), (["--out", "f.csv"], ".npz")],
)
def test_options_for_tables_are_refused(cli, tmp_path, options, message):
    answer = cli("features", tmp_path, *options)
    assert (answer.code, message in answer.stderr) == (2, True)
