"""`spikerig mea report`, its analyses against Elephant and meaRtools, and the NWB export in other libraries."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from spikerig.host.mea import bursts
from spikerig.host.mea.report import figures
from spikerig.host.mea.report.summary import analyse
from spikerig.host.mea.responses import histograms
from spikerig.targets.mea.log import Log
from spikerig.targets.mea.pulses import Pulse, Train
from spikerig.targets.mea.recordings import SpikeRecording, read_spikes

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "mea"
NAMES = ["12", "21", "33", "47", "58"]
LABEL = "<script>alert(1)</script> $x^$ 試"


def public(pattern):
    for path in PUBLIC.glob(pattern):
        return read_spikes(path)
    pytest.skip(f"{pattern} is not among the public recordings")


def write_log(path, names=NAMES, driver="open-ephys"):
    """20 s. Ten probes each evoke a spike on 4 electrodes, and two trains overlap, of which one is cut short."""
    rig = {"source": {"driver": driver}, "wiring": {0: names[0], 1: names[1]}, "timing": {"blank": 0.0096}}
    with Log(path, time=0.0, simulated=True, rig=rig, electrodes=names, protocol={"name": "p"}) as log:
        for second in range(1, 11):
            log.write_train(second, Train((0,), Pulse(-2, "uA", 200)))
            log.write("artefacts", times=[second + 0.002], electrodes=[4])
            log.write("spikes", times=[second + 0.022] * 4, electrodes=[0, 1, 2, 3])
        log.write_train(15, Train((1,), Pulse(-500, "mV", 200), count=100, period_us=100_000))
        log.write_train(15.05, Train((0,), Pulse(3, "uA", 200), count=2, period_us=100_000))
        log.write("mark", time=12, label=LABEL, values={"arm": "<b>sham</b>", "n": [1]})
        log.write("mark", time=0.5, label="begin", values={})
        log.write("stopped", time=16.95)
        log.write("end", time=20)
    return path


def recording_of(times, channels, n_channels, seconds, **fields):
    order = np.argsort(times)
    return SpikeRecording(times[order], channels[order], tuple(map(str, range(n_channels))), 0, seconds, **fields)


@pytest.fixture(scope="module")
def report(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    answer = cli("mea", "report", write_log(folder / "a&b.jsonl"), "--out", folder / "page.html")
    assert answer.code == 0, answer.stderr
    return answer.data, (folder / "page.html").read_text(encoding="utf-8")


def test_the_dose_and_the_blind_time_count_the_pulses_that_were_given(report):
    data, _ = report
    assert [list(dose.values()) for dose in data["dose"]] == [
        ["12", 12, 2, 3, None, pytest.approx(10 * 0.4 + 2 * 0.6)],
        ["21", 20, 10, None, 500, None],
    ]
    blind_s = 32 * 0.011
    assert (data["blind"]["seconds"], data["blind"]["stretches"]) == (pytest.approx(blind_s), 32)
    assert data["blind"]["worst_share_of_5_s"] == pytest.approx(22 * 0.011 / 5)
    assert [channel["rate_hz"] for channel in data["by_channel"]] == pytest.approx([10 / (20 - blind_s)] * 4 + [0])


def test_the_histogram_shows_the_response_and_blind_bins_have_no_rate(report):
    data, _ = report
    assert [(each["electrodes"], each["pulses"]) for each in data["histograms"]] == [
        (None, 32),
        (["21"], 20),
        (["12"], 12),
    ]
    probes = data["histograms"][2]
    at = data["histogram_edges_s"].index
    assert (probes["spikes"][at(0.02)], sum(probes["spikes"])) == (40, 40)
    assert probes["rate_hz"][at(0.02)] == pytest.approx(40 / (12 * 5 * 0.005))
    assert [i for i, rate in enumerate(probes["rate_hz"]) if rate is None] == [at(0), at(0.005)]
    (culture,) = data["cultures"]
    assert (culture["bursts"], culture["bursts_after_a_pulse"], culture["burst_times_s"][0]) == (10, 10, [1.02, 1.03])


def test_the_page_has_every_figure_and_a_users_text_stays_text(report):
    data, page = report
    assert [mark["label"] for mark in data["marks"]] == ["begin", LABEL]
    assert "<script" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;alert(1)&lt;/script&gt; $x^$ 試" in page
    assert "<h1>a&amp;b.jsonl</h1>" in page
    images = dict(re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page))
    assert ", ".join(images) == (
        "Raster, Rates, Network bursts, The largest burst, Spikes around each stimulus, Blind time, Dose, Marks"
    )
    for image in images.values():
        assert not [node for node in ElementTree.fromstring(base64.b64decode(image)).iter() if "script" in node.tag]


@pytest.mark.parametrize("spikes", ["", "0,A1_11\n", "1,A1_11\n1,A1_12\n1,A1_13\n1,A1_14\n2,B2_11\n"])
def test_a_nearly_empty_recording_has_a_report_which_replaces_no_other_file(cli, tmp_path, spikes):
    (table := tmp_path / "spikes.csv").write_text("Time (s),Electrode\n" + spikes)
    answer = cli("mea", "report", table, "--out", tmp_path / "page.html")
    assert (answer.code, answer.data["spikes"]) == (0, spikes.count("\n"))
    assert cli("mea", "report", table, "--out", table).code == 2


def test_the_map_puts_an_electrode_at_its_column_and_row_and_does_not_invent_a_layout(tmp_path):
    places, _ = figures.layout(read_spikes(write_log(tmp_path / "grid")))
    assert places.tolist() == [[1, 2], [2, 1], [3, 3], [4, 7], [5, 8]]
    _, note = figures.layout(read_spikes(write_log(tmp_path / "other", ["9", *NAMES[1:]])))
    assert "not the array's layout" in note


def test_a_raster_of_many_spikes_counts_each_where_it_belongs(monkeypatch):
    monkeypatch.setattr(figures, "MAX_TICKS", 2)
    recording = recording_of(np.array([0, 2.5, 2.5, 10]), np.array([0, 1022, 1023, 4]), 1024, 10)
    counts = figures.raster(recording).axes[0].images[0].get_array()
    assert {(row, column): counts[row, column] for row, column in np.argwhere(counts).tolist()} == {
        (0, 0): 1,
        (255, 200): 2,
        (1, 799): 1,
    }


@pytest.mark.parametrize("n_channels", [16, 4096])
def test_planted_bursts_are_found_on_small_and_large_arrays_and_noise_has_none(monkeypatch, n_channels):
    monkeypatch.setattr(bursts, "_CHUNK_SPIKES", 1000)
    random = np.random.default_rng(0)
    noise = random.uniform(0, 60, 60 * n_channels)
    onsets = [10, 10.5, 31, 52]
    planted = np.concatenate([onset + random.uniform(0, 0.05, 4 * n_channels) for onset in onsets])

    def find(times, **options):
        recording = recording_of(times, random.integers(0, n_channels, len(times)), n_channels, 60)
        return bursts.find_bursts(recording, **options)

    assert len(find(noise).starts) == 0
    found = find(np.concatenate([noise, planted]))
    assert found.starts == pytest.approx(onsets, abs=0.06)
    assert found.spikes == pytest.approx([4 * n_channels] * 4, rel=0.06)
    assert len(find(np.concatenate([noise, planted]), gap_s=0.5).starts) == 3


def test_time_that_was_not_observed_does_not_make_the_rest_a_burst():
    random = np.random.default_rng(0)
    observed = (np.array([[0.0, 5.0], [25.0, 30.0]]),) * 1000
    times = random.uniform(0, 5, 20_000) + random.choice([0, 25], 20_000)
    recording = recording_of(times, random.integers(0, 1000, 20_000), 1000, 30, observed=observed)
    assert len(bursts.find_bursts(recording).starts) == 0


def test_the_steady_firing_before_a_pause_is_no_burst():
    random = np.random.default_rng(0)
    times = random.uniform(0, 40, 40_000)  # which ends a third of the way into the second block of 30 s
    assert len(bursts.find_bursts(recording_of(times, random.integers(0, 1000, 40_000), 1000, 90)).starts) == 0


def test_network_spikes_agree_with_the_table_that_meartools_publishes():
    """Its vignette "meaRtoolsGeneralUsage" prints these for well B5 on day 4."""
    published = {  # spikes, network spikes joined, spikes in their peak bins, and the mean interval between them
        "B5_11": (86, 2, 2, 7.7),
        "B5_13": (103, 2, 2, 0.72),
        "B5_21": (22, 3, 4, 3.805),
        "B5_23": (107, 4, 4, 2.566667),
        "B5_31": (17, 4, 4, 2.536667),
        "B5_32": (5, 0, 0, None),
        "B5_34": (104, 4, 4, 1.096667),
        "B5_41": (11, 2, 2, 4.41),
        "B5_42": (19, 1, 1, None),
        "B5_44": (47, 3, 4, 1.645),
    }
    well = public("meartools/*DIV4_spike_list.csv.gz").well("B5")
    peaks = bursts.find_bursts(well).network_spikes
    # meaRtools starts at the whole second before a well's first spike, and drops the peaks of its first 100 bins.
    peaks = peaks[peaks >= np.floor(well.times[0]) + 1]
    assert well.names == tuple(published)
    for channel, expected in enumerate(published.values()):
        times = well.times[well.channels == channel]
        in_peaks = ((peaks[:, None] < times) & (times <= peaks[:, None] + 0.01)).sum(axis=1)
        joined = peaks[in_peaks > 0]
        interval = round(np.diff(joined).mean(), 6) if len(joined) > 1 else None
        assert (len(times), len(joined), in_peaks.sum(), interval) == expected


def test_rates_active_channels_and_histograms_agree_with_elephant_on_a_real_plate():
    import quantities as pq
    from elephant.statistics import mean_firing_rate, time_histogram

    plate = public("axion/*.csv")
    rates = [channel["rate_hz"] for channel in analyse(plate).summary["by_channel"]]
    assert rates == pytest.approx([float(mean_firing_rate(train)) for train in plate.to_neo()], rel=1e-12)

    for name in plate.wells:
        well = plate.well(name)
        edges, active = bursts.active_channels(well)
        expected = time_histogram(well.to_neo(), 10 * pq.ms, t_start=1 * pq.s, t_stop=57 * pq.s, binary=True)
        assert active[(edges[:-1] > 0.995) & (edges[:-1] < 56.995)].tolist() == expected.magnitude.ravel().tolist()

    onset = 30.00001  # between two samples, so that no spike is on an edge
    (found,) = histograms(plate, [np.array([onset])])
    span = {"t_start": (onset - 0.1) * pq.s, "t_stop": (onset + 0.3) * pq.s}
    expected = time_histogram(plate.to_neo(), 5 * pq.ms, output="rate", **span)
    assert found.rates == pytest.approx(expected.rescale("Hz").magnitude.ravel())


@pytest.fixture(scope="module")
def exported(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    subject = ["subject_id=dish-7", "species=Rattus norvegicus", "age=P21D", "sex=U"]
    options = [word for field in subject for word in ("--subject", field)]
    answer = cli("mea", "export", write_log(folder / "log"), "--out", folder / "log.nwb", "--pitch", 100, *options)
    assert (answer.data["pulses"], answer.data["marks"]) == (32, 2)
    return folder / "log.nwb"


def test_an_export_opens_in_neo_and_in_spikeinterface(exported):
    from neo import NWBIO
    from spikeinterface.extractors import read_nwb_sorting

    times = [second + 0.022 for second in range(1, 11)]
    trains = NWBIO(exported).read_block().segments[0].spiketrains
    assert [(train.name, float(train.t_start), float(train.t_stop)) for train in trains] == [
        (name, 0, 20) for name in NAMES
    ]
    assert trains[3].magnitude.tolist() == times

    sorting = read_nwb_sorting(exported)
    assert sorting.unit_ids.tolist() == NAMES
    assert sorting.get_unit_spike_train("47", return_times=True).tolist() == times
    assert sorting.get_unit_property("47", "location").tolist() == [300, 600]
    assert sorting.get_unit_property("47", "obs_intervals").tolist() == [[0, 20]]


def test_nwbinspector_finds_nothing_critical_in_an_export(exported):
    from nwbinspector import inspect_nwbfile

    findings = list(inspect_nwbfile(exported))
    assert findings  # it ran, and has suggestions such as to name the experimenter
    assert [found.message for found in findings if not found.importance.name.startswith("BEST_PRACTICE")] == []


def test_an_export_gives_the_same_report_as_its_log(exported, report):
    recording = read_spikes(exported)
    assert recording.positions[3].tolist() == [300, 600]
    summary = analyse(recording).summary
    for key in ("by_channel", "cultures", "blind", "dose", "marks"):
        assert summary[key] == report[0][key]


def test_an_export_has_positions_only_if_they_are_known(cli, tmp_path):
    answer = cli("mea", "export", write_log(tmp_path / "real"), "--out", tmp_path / "real.nwb")
    assert "no positions" in answer.data["notices"][0]
    assert read_spikes(tmp_path / "real.nwb").positions is None
    named = write_log(tmp_path / "named", list("abcde"))
    assert "give --positions" in cli("mea", "export", named, "--out", tmp_path / "x.nwb", "--pitch", 100).data["error"]
