"""Recordings in each format, generated here, and the public ones where they are at hand."""

from datetime import UTC, datetime
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from spikerig.support.errors import InputError
from spikerig.targets.mea.recordings import read_spikes

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "mea"
AXION = """\
Investigator,"Müller, A.",Time (s),Electrode,Amplitude(mV)
Description,"two
lines",0.5,B2_12,0.09
   Sampling Frequency,12500 Hz,1.25,A1_11,0.05
,,2.5,B2_12,0.04
,,4.5,B2_44,0.04
   AxIS Version,2.0.3.3,,,
"""
FOOTER = "\nWell Information\nWell,A1,A2,A3,A4\nActive,TRUE,TRUE,FALSE,TRUE\nConcentration,1,2,3,4\n"
SPIKES = [(0.5, "B2_12"), (1.25, "A1_11"), (2.5, "B2_12"), (4.5, "B2_44")]


def listed(recording):
    return [(time, recording.names[i]) for time, i in zip(recording.times.tolist(), recording.channels, strict=True)]


def axion(folder, content=AXION):
    (path := folder / "spike list é.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def eglen(folder, **changes):
    arrays = {"spikes": [1.25, 0.5, 2.5, 4.5], "sCount": [1, 2, 1], "names": [b"A1_11", b"B2_12", b"B2_44"]}
    with h5py.File(path := folder / "eglen.h5", "w") as file:
        file.update(arrays | changes)
    return path


def mcs(folder, kinds=("NeuralSpike",)):
    fields = [("TimeStampEntityID", "i4"), ("Unit", "S1"), ("Exponent", "i4"), ("SourceChannelLabels", "S20")]
    info = np.array([(2, "s", -6, "B2_44  \r\n"), (1, "s", -6, "B2_12 \r\n"), (0, "s", -6, "A1_11\r\n")], fields)
    stamps = {f"TimeStampEntity_{i}": [us] for i, us in enumerate([[1250000], [500000, 2500000], [4500000]])}
    with h5py.File(path := folder / "mcs.h5", "w") as file:
        file.attrs["McsHdf5ProtocolType"] = np.bytes_("RawData")
        (recording := file.create_group("Data/Recording_0")).attrs.update(TimeStamp=0, Duration=10_000_000)
        for i, kind in enumerate(kinds):
            (stream := recording.create_group(f"TimeStampStream/Stream_{i}")).attrs["DataSubType"] = np.bytes_(kind)
            stream.update(stamps | {"InfoTimeStamp": info})
    return path


@pytest.mark.parametrize(("write", "span"), [(axion, (0.5, 4.5)), (eglen, (0.5, 4.5)), (mcs, (0, 10))])
def test_each_format_gives_the_same_spikes_in_order(tmp_path, write, span):
    recording = read_spikes(write(tmp_path))
    assert listed(recording) == SPIKES
    assert (recording.start, recording.end) == span
    assert listed(recording.well("b2")) == [SPIKES[0], *SPIKES[2:]]


def test_an_mcs_file_with_only_cutouts_gives_their_times_and_their_channels_labels(tmp_path):
    with h5py.File(path := mcs(tmp_path, kinds=()), "r+") as file:
        stream = file.create_group("Data/Recording_0/SegmentStream/Stream_0")
        stream.attrs["DataSubType"] = np.bytes_("Spike")
        fields = [("SegmentID", "i4"), ("Label", "S8"), ("SourceChannelIDs", "S8")]
        stream["InfoSegment"] = np.array([(1, "", "5"), (0, "", "8"), (2, "", "6")], fields)
        sources = [(5, "E5"), (6, "E6"), (8, "E8")]
        stream["SourceInfoChannel"] = np.array(sources, [("ChannelID", "i4"), ("Label", "S8")])
        stream.update(SegmentData_ts_0=[[100_000, 700_000]], SegmentData_ts_1=[[200_000]])
    recording = read_spikes(path)
    assert listed(recording) == [(0.1, "E8"), (0.2, "E5"), (0.7, "E8")]
    assert recording.rates.tolist() == [0.2, 0.1, 0]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public recordings are not at hand")
def test_the_cutouts_of_a_public_mcs_file_give_the_same_spikes_as_its_time_stamps(tmp_path):
    (whole,) = PUBLIC.glob("mcs/*.h5")
    (path := tmp_path / "cutouts.h5").write_bytes(whole.read_bytes())
    with h5py.File(path, "r+") as file:
        del file["Data/Recording_0/TimeStampStream"]
    assert listed(read_spikes(path)) == listed(read_spikes(whole))


def test_units_written_by_pynwb_keep_their_ids_and_a_silent_one_counts(tmp_path):
    import pynwb

    file = pynwb.NWBFile("test", "test", datetime(2020, 1, 1, tzinfo=UTC))
    for unit, times in {7: np.arange(200) / 10, 3: [], 9: [0.05]}.items():
        file.add_unit(id=unit, spike_times=times, obs_intervals=[[0.0, 40.0]])
    with pynwb.NWBHDF5IO(tmp_path / "units.nwb", "w") as io:
        io.write(file)
    recording = read_spikes(tmp_path / "units.nwb")
    assert listed(recording)[:3] == [(0, "7"), (0.05, "9"), (0.1, "7")]
    assert recording.rates.tolist() == [5, 0, 0.025]


def nwb(folder, units, invalid=()):
    """Write units, each given as its columns, with pynwb."""
    import pynwb

    file = pynwb.NWBFile("test", "test", datetime(2020, 1, 1, tzinfo=UTC))
    for column in units[0].keys() - {"spike_times", "obs_intervals"}:
        file.add_unit_column(column, "test")
    for unit in units:
        file.add_unit(**unit)
    for start, stop in invalid:
        file.add_invalid_time_interval(start, stop)
    with pynwb.NWBHDF5IO(path := folder / "units.nwb", "w") as io:
        io.write(file)
    return path


def test_rates_count_only_the_time_in_which_a_unit_was_observed(cli, tmp_path):
    ten_hz = np.arange(0.05, 10, 0.1)
    units = [
        {"spike_times": np.r_[ten_hz, 1200 + ten_hz], "obs_intervals": [[0.0, 10.0], [1200.0, 1210.0]]},
        {"spike_times": np.r_[ten_hz, 600], "obs_intervals": [[4.0, 10.0], [0.0, 6.0]]},
        {"spike_times": [3.0], "obs_intervals": [[2.0, 4.0]]},
    ]
    invalid = [(1.0, 3.5), (2.0, 5.0), (100.0, 200.0), (1209.0, 1300.0)]
    data = cli("mea", "info", nwb(tmp_path, units)).data
    assert [unit["rate_hz"] for unit in data["by_channel"]] == pytest.approx([10, 10, 0.5])

    data = cli("mea", "info", nwb(tmp_path, units, invalid)).data
    assert data["observed_s"] == pytest.approx((15 + 6 + 0) / 3)
    assert [unit["rate_hz"] for unit in data["by_channel"]] == [pytest.approx(10), pytest.approx(10), None]
    assert (data["spikes"], data["mean_rate_hz"]) == (302, pytest.approx(10))


def test_units_take_names_that_tell_them_apart_and_a_well_keeps_its_observed_time(tmp_path):
    def units(*names):
        return [
            {"spike_times": [0.5], "obs_intervals": [[0.0, i + 1.0]], "electrode_name": name}
            for i, name in enumerate(names)
        ]

    well = read_spikes(nwb(tmp_path, units("A1_11", "B2_12"))).well("B2")
    assert (well.names, well.rates.tolist()) == (("B2_12",), [0.5])
    assert read_spikes(nwb(tmp_path, units("A1_11", "A1_11"))).names == ("0", "1")


@pytest.mark.parametrize(
    "content",
    [
        AXION + FOOTER,
        AXION.replace("\n", "\r\n").strip().encode("utf-8-sig"),
        AXION.encode("cp1252"),
        AXION.replace(",", ";").replace(".", ","),
        AXION.replace(",", "\t"),
        "Plate 7, day 3\n\n" + AXION.replace("\n,,", "\n\n,,"),
        "Electrode, Time(s)\n" + "".join(f"{name}, {time}\n" for time, name in reversed(SPIKES)),
    ],
)
def test_a_spike_list_reads_the_same_however_it_was_saved(tmp_path, content):
    assert listed(read_spikes(axion(tmp_path, content))) == SPIKES


def truncated(path):
    path.write_bytes(path.read_bytes()[:900])
    return path


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda folder: folder / "absent.csv", "does not exist"),
        (lambda folder: axion(folder, b""), "not an Axion spike list"),
        (lambda folder: axion(folder, bytes(range(256)) * 50), "not an Axion spike list"),
        (lambda folder: axion(folder, AXION.replace("2.5", "nan")), "Line 5 has 'nan' where a time"),
        (lambda folder: axion(folder, AXION.replace("2.5", "")), "Line 5 has '' where a time"),
        (lambda folder: axion(folder, AXION + ",,5.0,B2_4"), "Line 8 has 'B2_4' where an electrode"),
        (lambda folder: axion(folder, AXION + '"unclosed,,5.0,B2_44\n'), "truncated or damaged"),
        (lambda folder: truncated(eglen(folder)), "truncated or damaged"),
        (lambda folder: eglen(folder, sCount=[1, 2, 2]), "does not add up to its 4 spikes"),
        (lambda folder: eglen(folder, names=[b"A1_11"]), "names 1 channels, but holds 3"),
        (lambda folder: eglen(folder, spikes=[1, 2, 3, np.nan]), "NaN"),
        (lambda folder: nwb(folder, [{"spike_times": [1.0], "obs_intervals": [[2.0, 0.0]]}]), "no earlier"),
        (lambda folder: mcs(folder, ["Other"]), "0 streams of spike time stamps"),
        (lambda folder: mcs(folder, ["NeuralSpike"] * 2), "2 streams"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_its_fault(cli, tmp_path, write, words):
    answer = cli("mea", "info", path := write(tmp_path))
    assert answer.code == 2
    assert str(path) in answer.data["error"]
    assert words in answer.data["error"]


def test_info_gives_counts_and_rates_and_draws_a_raster(cli, tmp_path):
    data = cli("mea", "info", path := axion(tmp_path), "--raster", tmp_path / "raster.png").data
    assert (data["spikes"], data["channels"], data["duration_s"]) == (4, 3, 4)
    assert data["spikes_by_well"] == {"A1": 1, "B2": 3}
    assert data["by_channel"][1] == {"name": "B2_12", "spikes": 2, "rate_hz": 0.5}
    pixels = np.asarray(Image.open(tmp_path / "raster.png").convert("RGB"), int)
    assert (pixels[:700, :, 2] > pixels[:700, :, 0] + 40).any()  # blue ticks, in the upper panel
    assert cli("mea", "info", path, "--well", "B2").data["spikes"] == 3
    assert cli("mea", "info", path, "--raster", path).code == 2
    with pytest.raises(InputError, match="It has: A1, B2"):
        read_spikes(path).well("C3")


def test_a_silent_plate_has_no_spikes(cli, tmp_path):
    answer = cli("mea", "info", axion(tmp_path, AXION.splitlines()[0]), "--raster", tmp_path / "raster.svg")
    assert (answer.code, answer.data["spikes"], answer.data["channels"]) == (0, 0, 0)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public recordings are not in ../shared/data/mea")
@pytest.mark.parametrize(
    ("pattern", "spikes", "channels", "wells", "busiest"),
    [
        ("axion/*.csv", 100_957, 269, 20, 2220),
        ("eglen_epa/*DIV09*", 252_838, 546, 46, 10_339),
        ("eglen_epa/*DIV02*", 1, 1, 1, 1),
        ("mcs/*.h5", 224, 8, 0, 33),
        ("nwb/*.nwb", 21_354, 3, 0, 11_020),
    ],
)
def test_public_recordings_give_their_known_counts(cli, pattern, spikes, channels, wells, busiest):
    data = cli("mea", "info", *PUBLIC.glob(pattern)).data
    assert (data["spikes"], data["channels"], len(data["spikes_by_well"])) == (spikes, channels, wells)
    assert max(channel["spikes"] for channel in data["by_channel"]) == busiest
