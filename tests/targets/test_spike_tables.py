"""Plain tables of times and channels, as people save them."""

import gzip

import pytest

from spikerig.support.errors import InputError
from spikerig.support.notices import Notice
from spikerig.targets.mea.recordings import read_spikes

SPIKES = [(0.25, "10"), (0.5, "2"), (0.75, "2"), (1250.5, "10")]
FULL_WIDTH = {ord(character): ord(character) + 0xFEE0 for character in "().0123456789"}


def rows(form, scale=1):
    return "".join(form.format(time=time * scale, channel=int(name)) + "\n" for time, name in SPIKES)


def read(folder, content, **options):
    path = folder / "spikes.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_spikes(path, **options)


def listed(recording):
    return [(time, recording.names[i]) for time, i in zip(recording.times.tolist(), recording.channels, strict=True)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Time (s),Electrode\n" + rows("{time},{channel}"), {}),
        (gzip.compress(("time_s,channel\n" + rows("{time},{channel}")).encode(), mtime=0), {}),
        ("Day 3\n\nChannel ID\tTimestamp [µs]\tµV\n" + rows("{channel}\t{time:.0f}\t-31", 1e6), {}),
        ("unit;spikeTimeMs\n" + rows("{channel};{time}", 1e3).replace(".", ","), {}),
        ("t (sec)\tch\n" + rows("{time}\t{channel}").replace(".", ","), {}),
        ("time (s),channel\n" + rows('"{time:,.2f}",{channel:.1f}'), {}),
        ("time (ms);channel\n" + rows("{time:_.3f};{channel}", 1e3).translate(str.maketrans("_.", ".,")), {}),
        ("time (ms);channel\n" + rows("{time:_.3f};{channel}", 1e3).translate(str.maketrans("_.", "\u202f,")), {}),
        ("time (ms),channel\n" + rows("{time:_.3f},{channel}", 1e3).replace("_", "'"), {}),
        (",sample,time (s),neuron\n" + rows("0,7,{time},{channel}"), {}),
        ("# time (s)  channel\n" + rows("{time:.18e}  {channel:.18e}"), {}),
        ("time,channel\n(ms),-\n" + rows("{time},{channel}", 1e3), {}),
        ("time,channel\n" + rows("{time} ms,{channel}", 1e3), {}),
        ("channel,time (s)\n# the first day\n" + rows("{channel},{time}"), {}),
        (("time (s),channel\n" + rows("{time},{channel}")).translate(FULL_WIDTH), {}),
        ("frame,channel\n" + rows("{time:.0f},{channel}", 20_000), {"time_unit": "20 kHz"}),
        ("times,channel\n" + rows("{time},{channel}", 1e3), {"time_unit": "ms"}),
        (("time (s)\tchannel\n" + rows("{time}\t{channel}")).encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, content, options):
    recording = read(tmp_path, content, **options)
    assert listed(recording) == SPIKES
    assert (recording.names, recording.format) == (("2", "10"), "Table of spikes")


def test_times_without_a_unit_are_seconds_only_if_nothing_else_can_be_and_that_is_said(tmp_path):
    with pytest.warns(Notice, match="read as seconds"):
        assert listed(read(tmp_path, "time,channel\n" + rows("{time},{channel}"))) == SPIKES
    with pytest.raises(InputError, match=r"does not say what unit.*--time-unit"):
        read(tmp_path, "time,channel\n" + rows("{time},{channel}", 1000))


@pytest.mark.parametrize("form", ["{time},{channel}", "{channel} {time}"])
def test_without_a_header_the_column_with_fractions_has_the_times(tmp_path, form):
    with pytest.warns(Notice, match="no header"):
        assert listed(read(tmp_path, rows(form), time_unit="s")) == SPIKES


def test_a_column_of_wells_keeps_their_electrodes_apart(tmp_path):
    table = "Channel ID,Channel Label,Well ID,Well Label,Timestamp [us]\n0,21,0,A1,500000\n12,21,1,a2,750000\n"
    with pytest.warns(Notice, match="grouped by the column 'Channel Label'"):
        assert listed(read(tmp_path, table)) == [(0.5, "A1_21"), (0.75, "A2_21")]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("time (ms),channel\n1,2\n", {"time_unit": "s"}, "in 'ms', but --time-unit says 's'"),
        ("time,channel\n1,2\n", {"time_unit": "fortnights"}, "--time-unit takes"),
        ("sample,channel\n1,2\n2,2\n", {}, "in 'samples', whose length is unknown"),
        ("time (s),channel\n0.5,2\n0,7,2\n", {}, "Line 3 has more cells"),
        ("time (s),channel\n0.5,2\n0.7,NA\n", {}, "Line 3 has 'NA' where a channel"),
        ("time (s),channel\n0.5,2\n-0.7,2\n", {}, "Line 3 has '-0.7' where a time"),
        ("time (s),channel\n0.5,2\n#DIV/0!,2\n", {}, "Line 3 has '#DIV/0!' where a time"),
        ("time (s) channel\n0.5 2\n#N/A 2\n", {}, "Line 3 has '#N/A' where a time"),
        ("time,channel\n0.5 s,2\n700 ms,2\n", {}, "Line 3 has the unit 'ms'"),
        ("time (ms)\tchannel\n1,234\t2\n", {}, "decimals or thousands"),
        ("time,timestamp,channel\n1,2,3\n", {}, "several columns of times"),
        ("time (s),channel\n0.5,é\n".encode("cp1252"), {}, "--encoding"),
        ("time (s),channel\n0.5,2\n".encode("utf-16"), {}, "--encoding"),
        ("1,2\n3,4\n", {"time_unit": "s"}, "needs a header"),
        (gzip.compress(b"time (s),channel\n0.5,2\n", mtime=0)[:-9], {}, "damaged or cut short"),
        ("time (s),channel\n0.5,2\n", {"segment": 1}, "--segment is only for"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, content, options, words):
    with pytest.raises(InputError, match=words):
        read(tmp_path, content, **options)


def test_a_table_of_positions_must_place_every_channel(tmp_path):
    table = "time (s),channel\n" + rows("{time},{channel}")
    positions = tmp_path / "positions.csv"
    positions.write_text("X;Y;Channel\n0;1,5;10\n200;3;2\n9;9;unused\n")
    assert read(tmp_path, table, positions=positions).positions.tolist() == [[200, 3], [0, 1.5]]
    positions.write_text("channel,x,y\n10,0,0\n")
    with pytest.raises(InputError, match="lacks 1 of the 2 channels, such as '2'"):
        read(tmp_path, table, positions=positions)
