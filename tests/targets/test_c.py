"""The C runtime on this machine: the target `c`, the exported library, and the firmware's parsers."""

import itertools
import os
import re
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import board_fuzzing
import boards
import numpy as np
import pytest

import spikerig
from spikerig import LIF, STDP, Dense, Graded, Input, InputError, Network, OneToOne, UnsupportedError
from spikerig.sim.signals import encode
from spikerig.sim.suite import cases, qualify
from spikerig.targets.board import compiler, image, library, native, program
from spikerig.targets.board.boards import BOARDS

WARNINGS_ARE_ERRORS = [*compiler.STRICT, "-Werror"]
LATER_PARTS = {"Integrator", "Delayed", "reset_delay", "start_voltage"}


def test_c_passes_every_static_integer_case():
    report = qualify("c", voltages=True)
    assert report.conforms
    assert len(report.results) == sum(case.net.integer and not case.net.plastic for case in cases())


def test_random_networks_agree_under_the_sanitisers():
    gcc = boards.need_program("gcc")
    sanitiser = subprocess.check_output([gcc, "-print-file-name=libasan.so"], text=True).strip()
    if not Path(sanitiser).is_absolute():
        pytest.skip("gcc has no address sanitiser here")
    environment = {
        "CC": gcc,
        "CFLAGS": " ".join(board_fuzzing.SANITISERS),
        "LD_PRELOAD": sanitiser,
        "ASAN_OPTIONS": "detect_leaks=0",
        "PYTHONPATH": str(Path(boards.__file__).parent),
    }
    script = "import boards; print(*sorted(boards.compare_random_networks('c', max(boards.N_NETWORKS, 100))))"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == LATER_PARTS


@pytest.mark.parametrize("message_bytes", [96, 97, 211])
def test_messages_may_cut_the_stream_anywhere(message_bytes, monkeypatch):
    monkeypatch.setattr(native._Service, "max_message", message_bytes)
    boards.compare_random_networks("c", len(boards.FAMILIES))


@pytest.mark.parametrize(
    "reset",
    [{}, {"refractory": 2}, {"reset": "subtract"}, {"reset": "subtract", "reset_delay": True}],
    ids=["value", "refractory", "subtract", "late"],
)
def test_values_at_the_ends_of_24_bits_agree(reset):
    most = 2**23 - 1
    extremes = [-most, -1, 0, 2**22 - 1, 2**22, most]
    grid = itertools.product(extremes, extremes, [-most, 0, most], [0, 4095 / 4096, 1], [0, 0.5])
    threshold, bias, start, voltage_decay, current_decay = np.array(list(grid)).T
    membrane = {"voltage_bias": bias, "start_voltage": start, "voltage_decay": voltage_decay}
    populations = {
        "in": Input(1, kind="values", low=-most // 2 + 1, high=most // 2),
        "lif": LIF(len(bias), threshold=threshold, current_decay=current_decay, **membrane, **reset),
        "sum": spikerig.Integrator(len(bias), **membrane),
    }
    ones = np.ones((len(bias), 1))
    net = Network(populations, [Dense("in", "lif", ones), Dense("in", "sum", 2 * ones)], "lif", integer=True)
    x = np.random.default_rng(0).choice([-most // 2 + 1, -1, 0, most // 2], (2, 30, 1))
    expected, actual = (spikerig.run(net, x, target, record="all", voltages=True) for target in ("reference", "c"))
    for name in net.neurons:
        np.testing.assert_array_equal(actual[name], expected[name])
    np.testing.assert_array_equal(actual.voltages["lif"], expected.voltages["lif"])


@pytest.mark.parametrize("delays", [[0, 255, 7], [0, 256, 7], [3841, 4096, 4000], [0, 4096, 7]])
def test_the_longest_delays_agree(delays):
    weight = np.array([[1, -300, 20_000], [2, 3, 4]])
    projection = spikerig.Delayed.from_dense("in", "out", weight, delays)
    net = Network({"in": Input(3), "out": Graded(2)}, [projection], "out", integer=True)
    x = np.random.default_rng(0).integers(0, 2, (1, 2 * max(delays) + 20, 3))
    arrived = np.stack([np.pad(x[0, :, i], (delay, 0))[: x.shape[1]] for i, delay in enumerate(delays)], axis=1)
    np.testing.assert_array_equal(spikerig.run(net, x, "c").output[0], arrived @ weight.T)


def test_two_closed_loops_each_equal_the_references():
    net, x = boards.recurrent_network()
    with spikerig.connect(net, "reference") as link:
        expected = [link.step(frame) for frame in x[0]]
    with spikerig.connect(net, "c") as first, spikerig.connect(net, "c") as second:
        first.steps(x[1])
        first.reset()
        for frame, output in zip(x[0], expected, strict=True):
            np.testing.assert_array_equal(first.step(frame), output)
        np.testing.assert_array_equal(second.steps(x[0]), expected)
    assert np.any(expected)


def test_what_c_cannot_run_is_refused_by_name(tmp_path):
    synapse = STDP("in", "out", [0.5], pre=[0], post=[0], limit=1, delay=1)
    learner = spikerig.quantize(Network({"in": Input(1), "out": LIF(1)}, [synapse], "out"))
    with pytest.raises(UnsupportedError, match="in -> out learns by STDP"):
        library.write_folder(learner, tmp_path / "c")
    with pytest.raises(UnsupportedError, match="in -> out learns by STDP"):
        spikerig.run(learner, np.ones((1, 2, 1)), "c")
    with pytest.raises(UnsupportedError, match=r"float network.*quantise"):
        spikerig.run(Network({"in": Input(1), "out": LIF(1)}, [], "out"), np.ones((1, 2, 1)), "c")
    assert not list(tmp_path.iterdir())


def two_ports():
    populations = {"b": Input(2, kind="values", high=5), "a": Input(3), "out": Graded(2)}
    projections = [Dense("a", "out", [[1, 2, 3], [-4, 5, 6]]), OneToOne("b", "out", -1, delay=1)]
    net = Network(populations, projections, "out", integer=True)
    rng = np.random.default_rng(0)
    return net, {"a": rng.integers(0, 2, (1, 9, 3)), "b": rng.integers(0, 6, (1, 9, 2))}


def run_readme_program(folder, numbers):
    """Build the program in an export's README as that says, and return the lines that it prints for `numbers`."""
    main = folder.parent / "main.c"
    main.write_text(re.search(r"```c\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1])
    executable = folder.parent / "main"
    compiler.run(
        [*compiler.host_compiler(), *WARNINGS_ARE_ERRORS, "-I", folder, main, *folder.glob("*.c"), "-o", executable]
    )
    return subprocess.check_output([executable], input=" ".join(map(str, numbers)), encoding="utf-8").splitlines()


@pytest.mark.parametrize("readout", ["sum", "max", "last", "each"])
def test_the_readmes_program_gives_the_networks_output_and_answer(readout, tmp_path):
    net, x = boards.recurrent_network()
    classes = ['*/ "quoted" \\ ??/', "zwölf %s", "{{ 7 * 7 }}"]
    net = replace(net, readout=readout, classes=classes)
    library.write_folder(net, tmp_path / "c")
    readme = (tmp_path / "c" / "README.md").read_text()
    offset, scale = (float(re.search(rf"{name} = (.*)", readme)[1]) for name in ("offset", "scale"))
    *steps, answer = run_readme_program(tmp_path / "c", np.rint((x[0] - offset) * scale).astype(int).ravel())
    expected = spikerig.run(net, x[:1], "reference")
    np.testing.assert_array_equal([list(map(int, step.split())) for step in steps], expected.output[0])
    assert answer == f"The answer is {classes[expected.predictions.ravel()[-1]]}."


def test_a_library_takes_several_ports_and_clips_them_to_their_ranges(tmp_path):
    net, x = two_ports()
    library.write_folder(net, tmp_path / "c")
    signals = encode(net, x)
    too_large = np.where(signals["b"][0] == 5, 1000, signals["b"][0])
    *steps, _ = run_readme_program(tmp_path / "c", np.hstack([signals["a"][0], too_large]).ravel())
    np.testing.assert_array_equal(
        [list(map(int, step.split())) for step in steps], spikerig.run(net, x, "reference").output[0]
    )
    assert too_large.max() == 1000


def test_export_quantises_a_float_network_for_c(cli, tmp_path):
    Network({"in": Input(2), "out": LIF(1)}, [Dense("in", "out", [[0.4, 0.3]])], "out").save(tmp_path / "a.snn")
    answer = cli("export", tmp_path / "a.snn", "--format", "c", "--out", tmp_path / "v1.2")
    assert (answer.data["format"], answer.data["integer"]) == ("c", True)
    assert run_readme_program(tmp_path / "v1.2", [1, 1] * 4)[:4] == ["0 ", "1 ", "0 ", "1 "]
    assert (
        "name a folder" in cli("export", tmp_path / "a.snn", "--format", "c", "--out", tmp_path / "a.c").data["error"]
    )


def test_an_export_replaces_only_an_unedited_c_export(tmp_path):
    net, _ = two_ports()
    library.write_folder(net, tmp_path / "c")
    library.write_folder(boards.recurrent_network()[0], tmp_path / "c")
    assert net.digest not in (tmp_path / "c" / "network.h").read_text()
    with pytest.raises(InputError, match="is not a Lava export"):
        spikerig.export(net, tmp_path / "c")
    sketch = tmp_path / "c" / "examples" / "run_network" / "run_network.ino"
    sketch.write_text("// mine")
    with pytest.raises(InputError, match=r"run_network\.ino has changed"):
        library.write_folder(net, tmp_path / "c")
    assert sketch.read_text() == "// mine"


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m4"])
def test_the_library_builds_cleanly_for_arm_and_is_small(cpu, tmp_path):
    boards.skip_if(image.missing())
    library.write_folder(boards.recurrent_network()[0], tmp_path / "c")
    gcc = [boards.need_program("arm-none-eabi-gcc"), f"-mcpu={cpu}", "-mthumb", "-ffreestanding"]
    zig = [*compiler.zig(), "cc", "-target", "thumb-freestanding-eabi", f"-mcpu={cpu.replace('-', '_')}"]
    for command in (gcc, zig):
        for name in ("network", "spikerig"):
            compiler.run(
                [*command, *WARNINGS_ARE_ERRORS, "-O2", "-c", tmp_path / f"c/{name}.c", "-o", tmp_path / "a.o"]
            )
        sizes = subprocess.check_output(["arm-none-eabi-size", tmp_path / "a.o"], text=True).splitlines()[1]
        code, data, zeros = map(int, sizes.split()[:3])
        assert (data, zeros) == (0, 0)
        assert code < 8000 or cpu == "cortex-m0"
        # Integer helpers are allowed. The heap and floating point are not.
        called = subprocess.check_output(["arm-none-eabi-nm", "-uj", tmp_path / "a.o"], text=True).split()
        assert all(re.fullmatch(r"__aeabi_(uidiv|lmul|mem|unwind)\w*|mem(set|cpy)", name) for name in called), called


def test_the_sketch_compiles_against_arduinos_core(tmp_path):
    core = Path("/usr/share/arduino/hardware/arduino/avr")
    boards.skip_if(None if core.is_dir() else "Arduino's core is not installed")
    library.write_folder(replace(two_ports()[0], classes=["yes", "no"], steps=9), tmp_path / "c")
    includes = [f"-I{folder}" for folder in (tmp_path / "c", core / "cores/arduino", core / "variants/mega")]
    sketch = tmp_path / "c/examples/run_network/run_network.ino"
    options = ["-mmcu=atmega2560", "-DF_CPU=16000000L", "-Os", "-Wall", "-Werror", "-x", "c++", "-c"]
    compiler.run([boards.need_program("avr-g++"), *options, *includes, sketch, "-o", tmp_path / "sketch.o"])
    assert (tmp_path / "sketch.o").stat().st_size


def test_a_layer_with_shared_parameters_takes_a_byte_for_each_weight():
    weight = np.random.default_rng(0).integers(-127, 128, (256, 256))
    net = Network({"in": Input(256), "out": LIF(256)}, [Dense("in", "out", weight)], "out", integer=True)
    packed = program.pack(net)
    assert weight.size < len(packed.data) < weight.size + 300
    assert packed.state_bytes < 2 * 4 * 256 + 100
    assert len(packed.data) < BOARDS["microbit"].flash


def test_a_layer_in_groups_is_packed_as_one():
    net = boards.grouped_layer(np.random.default_rng(0))
    assert len(net.populations) > len(program.pack(net).net.populations) == 3


def test_the_firmware_survives_damaged_networks_and_frames(tmp_path):
    fuzzed = board_fuzzing.build(tmp_path / "fuzzed", [boards.need_program("gcc"), "-DWITH_MAIN"])
    rng = np.random.default_rng(0)
    sound = list(board_fuzzing.small_programs())
    inputs = [board_fuzzing.session(packed.data, len(packed.net.populations)) for packed in sound]
    for packed in sound * 60:
        words = np.frombuffer(packed.data, np.uint32).copy()
        places = rng.integers(0, min(len(words), rng.choice([200, len(words)])), rng.integers(1, 3))
        words[places] = rng.choice([0, 1, 2**31, 2**32 - 1, rng.integers(300), (int(words[places[0]]) + 1) % 2**32])
        inputs.append(board_fuzzing.session(words.tobytes(), len(packed.net.populations)))
    for whole in inputs[: len(sound)] * 20:
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(0, len(damaged), 4)] = rng.integers(0, 256, 4)
        inputs.append(damaged.tobytes())

    given = b"".join(struct.pack("<I", len(each)) + each for each in inputs)
    done = subprocess.run([fuzzed], input=given, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    ran = np.array(done.stdout.split(), int) > 0
    assert len(ran) == len(inputs)
    assert ran[: len(sound)].mean() > 0.8  # the others have more input in a step than the session feeds them
    assert 0.1 < ran[len(sound) :].mean() < 0.8  # many damaged networks are refused, and many reach the runtime
