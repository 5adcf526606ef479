"""Spikes that come through Neo and SpikeInterface: their objects, files generated here, and public files."""

import struct
from pathlib import Path

import h5py
import neo
import numpy as np
import pytest
import spikeinterface.core as si

from spikerig.support.errors import InputError
from spikerig.support.notices import Notice
from spikerig.targets.mea.readers import library_files
from spikerig.targets.mea.recordings import read_spikes

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "mea"
RATE = 20_000
PLANTED = {0: [3000, 9000], 2: [6000]}  # the samples of the spikes in raw voltages, by channel


def trains(recording):
    return {name: recording.times[recording.channels == i].tolist() for i, name in enumerate(recording.names)}


def public(name):
    if not (PUBLIC / name).exists():
        pytest.skip(f"{name} is not among the public recordings")
    return PUBLIC / name


def test_neo_trains_keep_their_units_names_and_spans():
    block = neo.Block()
    block.segments.append(neo.Segment())
    block.segments[0].spiketrains.append(neo.SpikeTrain([1500, 2500], units="ms", t_start=1000, t_stop=5000, name="a"))
    block.segments[0].spiketrains.append(neo.SpikeTrain([0.5], units="s", t_stop=10))
    for source in (block, block.segments[0], block.segments[0].spiketrains):
        recording = read_spikes(source)
        assert trains(recording) == {"a": [1.5, 2.5], "1": [0.5]}
        assert recording.rates.tolist() == [0.5, 0.1]
    assert trains(read_spikes(recording.to_neo())) == trains(recording)

    block.segments.append(neo.Segment())
    with pytest.raises(InputError, match="2 segments: choose one"):
        read_spikes(block)
    assert read_spikes(block, segment=1).names == ()
    with pytest.raises(InputError, match="The list: It is neither a path"):
        read_spikes([0.5, 1.5])


def test_a_sorting_keeps_its_ids_its_positions_and_the_length_of_its_recording(tmp_path):
    sorting = si.NumpySorting.from_unit_dict({"b": np.array([100, 300]), "a": np.array([], int)}, 1000.0)
    sorting.set_property("location", [[0, 20], [40, 60]])
    sorting.save(folder=tmp_path / "saved")
    sorting.register_recording(si.NumpyRecording(np.zeros((4000, 1)), 1000.0))
    for source in (tmp_path / "saved", sorting):
        recording = read_spikes(source)
        assert trains(recording) == {"b": [0.1, 0.3], "a": []}
        assert recording.positions.tolist() == [[0, 20], [40, 60]]
    assert recording.rates.tolist() == [0.5, 0]


def test_a_phy_folder_loses_its_noise_but_not_its_unlabelled_clusters(tmp_path):
    np.save(tmp_path / "spike_times.npy", np.array([[100], [200], [300], [400]], np.uint64))
    np.save(tmp_path / "spike_clusters.npy", [7, 3, 9, 7])
    with pytest.raises(InputError, match="sampling rate"):
        read_spikes(tmp_path)
    (tmp_path / "params.py").write_text("sample_rate = 1000.\n")
    (tmp_path / "cluster_group.tsv").write_text("cluster_id\tgroup\n3\tnoise\n7\tgood\n")
    with pytest.warns(Notice, match="noise: 1 unit"):
        assert trains(read_spikes(tmp_path)) == {"7": [0.1, 0.4], "9": [0.3]}


def test_a_neuroexplorer_unit_is_not_counted_again_with_its_waveforms(tmp_path):
    from neo.rawio.neuroexplorerrawio import EntityHeader, GlobalHeader

    header = np.zeros(1, GlobalHeader)
    header[["signature", "version", "freq", "tend", "nvar"]] = (b"NEX1", 104, 1000, 2000, 2)
    variables = np.zeros(2, EntityHeader)
    start = 544 + variables.nbytes
    variables[["type", "name", "offset", "n"]] = [(0, b"sig1a", start, 2), (3, b"sig1a_wf", start, 2)]
    ticks = np.array([250, 1500], "<i4")
    (path := tmp_path / "a.nex").write_bytes(header.tobytes().ljust(544, b"\0") + variables.tobytes() + ticks.tobytes())
    with pytest.warns(Notice, match="repeat units"):
        assert trains(read_spikes(path)) == {"sig1a": [0.25, 1.5]}


def voltages():
    """Unsigned samples of 4 channels, with noise of up to 10 and the `PLANTED` spikes."""
    samples = np.random.default_rng(0).uniform(-10, 10, (12_800, 4)) + 2048
    for channel, peaks in PLANTED.items():
        for peak in peaks:
            samples[peak - 5 : peak + 6, channel] -= 50 * np.hanning(11)
    return samples.astype(np.uint16)


def maxwell(folder):
    fields = [("channel", "i4"), ("electrode", "i4"), ("x", "f8"), ("y", "f8")]
    with h5py.File(path := folder / "data.raw.h5", "w") as file:
        file["version"] = [b"20190530"]
        for well, samples in {"well000": np.full_like(voltages(), 2048), "well001": voltages()}.items():
            group = file.create_group(f"wells/{well}/rec0000")
            group.update({"settings/sampling": [RATE], "settings/lsb": [6e-6], "groups/routed/raw": samples.T})
            group["settings/mapping"] = np.array([(i, 100 + i, 17.5 * i, 0) for i in range(4)], fields)
    return path


def brainwave(folder):
    settings = {"BitDepth": 12, "MaxVolt": 4125.0, "MinVolt": -4125.0, "SamplingRate": RATE, "SignalInversion": 1}
    with h5py.File(path := folder / "data.brw", "w") as file:
        for name, value in (settings | {"NRecFrames": len(voltages())}).items():
            file[f"3BRecInfo/3BRecVars/{name}"] = [value]
        file["3BRecInfo/3BMeaStreams/Raw/Chs"] = np.array(
            [(i + 1, 1) for i in range(4)], [("Row", "i2"), ("Col", "i2")]
        )
        file["3BData/Raw"] = voltages().ravel()
        file["3BData"].attrs["Version"] = 102
    return path


def intan(folder):
    """An RHD file of version 2.0, whose blocks have 128 samples."""

    def text(words):
        return struct.pack("<I", 2 * len(words)) + words.encode("utf-16-le")

    content = struct.pack("<Ihhfh6fh2f", 0xC6912702, 2, 0, RATE, *[0] * 10) + text("") * 3
    content += struct.pack("<hh", 0, 0) + text("n/a") + struct.pack("<h", 1)
    content += text("Port A") + text("A") + struct.pack("<3h", 1, 4, 4)
    for i in range(4):
        content += text(f"A-00{i}") * 2 + struct.pack("<10h2f", i, i, 0, 1, i, *[0] * 7)
    for index, block in enumerate(voltages().reshape(-1, 128, 4)):
        content += np.arange(128 * index, 128 * (index + 1), dtype="<i4").tobytes() + block.T.tobytes()
    (path := folder / "data.rhd").write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("write", "stream", "pitch"), [(maxwell, "well001", 17.5), (brainwave, None, 42), (intan, None, None)]
)
def test_raw_voltages_give_their_planted_spikes_but_only_on_request(tmp_path, write, stream, pitch):
    path = write(tmp_path)
    with pytest.raises(InputError, match=r"no spike times.*--detect"):
        read_spikes(path)
    if stream:
        with pytest.raises(InputError, match="--stream: well000"):
            read_spikes(path, detect=6)
    recording = read_spikes(path, detect=6, stream=stream)
    assert recording.channels.tolist() == [0, 2, 0]
    assert recording.times == pytest.approx([0.15, 0.3, 0.45], abs=1e-4)
    assert recording.duration == pytest.approx(0.64)
    if pitch:
        assert recording.positions[:, 0].tolist() == [0, pitch, 2 * pitch, 3 * pitch]


def test_a_file_that_a_library_cannot_read_is_refused_with_the_reason(tmp_path, monkeypatch):
    (path := tmp_path / "cut.nex").write_bytes(b"NEX1\0\0")
    with pytest.raises(InputError, match="Neo's NeuroExplorerIO cannot read it"):
        read_spikes(path)
    with pytest.raises(InputError, match="no reader 'PickleIO'"):
        read_spikes(path, reader="PickleIO")
    monkeypatch.setattr(library_files, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"spikerig\[ephys\]"):
        read_spikes(path)


@pytest.mark.parametrize(("name", "rate", "n_spikes"), [("phy", 25_000, 314), ("kilosort", 40_000, 510_863)])
def test_public_phy_folders_give_every_spike_of_their_arrays(name, rate, n_spikes):
    folder = public(name)
    samples = np.load(folder / "spike_times.npy").ravel()
    clusters = np.load(folder / "spike_clusters.npy").ravel()
    assert len(samples) == n_spikes
    expected = {str(cluster): (samples[clusters == cluster] / rate).tolist() for cluster in np.unique(clusters)}
    assert trains(read_spikes(folder)) == expected


def test_a_public_plexon_file_gives_every_spike_of_its_blocks():
    path = public("plexon/opx141spkOnly004.plx")
    content = path.read_bytes()
    rate, n_spike_channels, *n_other_channels = struct.unpack_from("<4i", content, 136)
    offset = 7504 + 1020 * n_spike_channels + 296 * sum(n_other_channels)
    expected = {}
    while offset < len(content):
        kind, _, tick, channel, unit, n_waveforms, n_words = struct.unpack_from("<hHI4h", content, offset)
        offset += 16 + 2 * n_waveforms * n_words
        if kind == 1:
            expected.setdefault(f"ch{channel}#{unit}", []).append(tick / rate)
    found = trains(read_spikes(path))
    assert found.keys() == expected.keys()
    for name, times in expected.items():
        assert found[name] == pytest.approx(times, abs=1e-9)


def test_a_public_blackrock_file_gives_every_spike_of_its_packets():
    path = public("blackrock/example_1.nev")
    header_bytes, packet_bytes, rate = struct.unpack_from("<3I", path.read_bytes(), 12)
    fields = [("tick", "<u4"), ("channel", "<u2"), ("unit", "u1"), ("rest", f"V{packet_bytes - 7}")]
    packets = np.fromfile(path, fields, offset=header_bytes)
    expected = {}
    for packet in packets[packets["channel"] > 0]:
        expected.setdefault(f"ch{packet['channel']}#{packet['unit']}", []).append(packet["tick"] / rate)
    assert trains(read_spikes(path)) == expected
