"""The encoders: their values, and their place in a network's file."""

import numpy as np
import pytest
from scipy import signal

import spikerig
from spikerig import LIF, Dense, Input, InputError, Network
from spikerig.models import encoders
from spikerig.models.encoders import Delta, EventBins, LogMel, Resize, Signal
from spikerig.models.encoders.events import Events

EXAMPLES = [
    Resize(channels=3, height=4, width=5, by_rows=True),
    LogMel(n_bands=20, high_hz=7600),
    Signal(step_shape=(2,), low=-0.1, high=3, centres=(1, 2), units=(0.5, 4)),
    Delta(thresholds=(0.25, 2)),
    EventBins(sensor=(2, 5, 7), step_us=1000, pool=2, most=3),
]


@pytest.mark.parametrize("encoder", EXAMPLES, ids=lambda encoder: type(encoder).__name__)
def test_a_file_keeps_the_encoder(encoder, tmp_path):
    port = Input(encoder.shape)
    net = Network({"in": port, "out": LIF(1)}, [Dense("in", "out", np.ones((1, port.size)))], "out", encoder=encoder)
    net.save(tmp_path / "net.snn")
    loaded = spikerig.load(tmp_path / "net.snn")
    assert loaded.encoder == encoder
    assert loaded.digest == net.digest
    assert loaded.encoder.describe().endswith(".")


@pytest.mark.parametrize("encoder", EXAMPLES, ids=lambda encoder: type(encoder).__name__)
@pytest.mark.parametrize("bad", [None, "3", float("nan"), -1e301, [[1]], 10**400])
def test_every_field_is_checked(encoder, bad):
    entry = encoders.to_dict(encoder)
    for name in entry.keys() - {"by_rows"}:
        with pytest.raises(InputError):
            encoders.from_dict(entry | {name: bad})


def test_log_mel_follows_its_description():
    sound = np.random.default_rng(0).normal(size=2000) * np.geomspace(1, 1e-4, 2000)
    frequencies, _, spectra = signal.stft(sound, 8000, "hann", nperseg=256, noverlap=128)
    corners = 700 * (np.geomspace(1 + 50 / 700, 1 + 3800 / 700, 34) - 1)
    rising = (frequencies - corners[:-2, None]) / np.diff(corners)[:-1, None]
    falling = (corners[2:, None] - frequencies) / np.diff(corners)[1:, None]
    power = (np.minimum(rising, falling).clip(0) @ np.abs(spectra) ** 2).T[:16]
    expected = np.rint(255 + 255 / 60 * 10 * np.log10(power / power.max())).clip(0)

    levels = LogMel().encode(sound, 8000)
    np.testing.assert_array_equal(levels[:16], expected)
    assert levels.shape == (24, 32)
    assert not levels[16:].any()


@pytest.mark.parametrize("rate", [11025, 16000, 44100, 96000])
def test_log_mel_hardly_depends_on_rate_loudness_or_channels(rate):
    sound = np.random.default_rng(0).normal(size=4000) * np.hanning(4000)
    resampled = signal.resample(sound, rate // 2) / 50
    levels = LogMel().encode(np.stack([resampled, -resampled], axis=1), rate)
    assert np.abs(levels.astype(int) - LogMel().encode(sound, 8000)).mean() < 0.5


def test_silence_and_one_sample_are_ordinary_sounds():
    assert not LogMel().encode(np.zeros(500), 8000).any()
    assert LogMel().encode(np.ones(1), 8000).shape == (9, 32)


def test_delta_counts_levels_without_drift():
    wave = np.sin(np.arange(200) / 9)[:, None] * [1, 50] + [0, 1000]
    counts = Delta(thresholds=(0.05, 2.0)).encode(wave).astype(int)
    rebuilt = wave[0] + np.cumsum(counts[:, :2] - counts[:, 2:], axis=0) * [0.05, 2.0]
    assert (np.abs(rebuilt - wave) <= [0.025, 1.0]).all()
    assert Delta(thresholds=(1,), most=3).encode(np.array([[0], [300], [0]])).tolist() == [[0, 0], [3, 0], [0, 3]]


def test_a_signal_stays_in_range_when_it_is_stored():
    encoder = Signal(step_shape=(1,), low=-0.1, high=0.7)
    values = encoder.encode(np.array([[-5.0], [5.0]]))
    assert values.ravel().tolist() == [encoder.low, encoder.high]


def test_events_are_pooled_and_a_hot_pixel_is_clipped():
    times = np.array([5000, 5999, 7000] + [6000] * 256) + 10**15
    address = np.array([(0, 0, 0), (0, 1, 1), (1, 4, 6)] + [(1, 2, 3)] * 256).T
    encoder = EventBins(sensor=(2, 5, 7), step_us=1000, pool=2, most=3, tail_steps=1)
    expected = np.zeros((4, 2, 3, 4))
    expected[0, 0, 0, 0] = 2
    expected[1, 1, 1, 1] = 3
    expected[2, 1, 2, 3] = 1
    np.testing.assert_array_equal(encoder.encode(Events(times, tuple(address))).toarray(), expected.reshape(4, -1))


def test_a_stray_event_beyond_the_edge_is_dropped():
    address = np.zeros((3, 200), int)
    address[2, 0] = 7
    assert EventBins(sensor=(2, 5, 7), step_us=1000).encode(Events(np.arange(200), tuple(address))).sum() == 199


@pytest.mark.parametrize(
    ("events", "message"),
    [
        (Events(np.array([0]), tuple(np.array([[0], [0], [7]]))), "8x1 camera, but the network takes those of a 7x5"),
        (Events(np.array([0]), tuple(np.zeros((3, 1), int)), (2, 4, 4)), "from a 4x4 camera"),
        (Events(np.array([0]), (np.array([0]),)), "a sensor of 1 channels"),
        (Events(np.array([0, 10**12]), tuple(np.zeros((3, 2), int))), "the limit is 1,048,576"),
    ],
)
def test_other_sensors_and_endless_recordings_are_refused(events, message):
    with pytest.raises(InputError, match=message):
        EXAMPLES[-1].encode(events)
