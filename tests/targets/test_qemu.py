"""The firmware under QEMU: as the targets `qemu` and `qemu:microbit`, and as a board at the far end of a cable."""

import contextlib
import os
import signal
import struct
import subprocess
import sys
import threading
import time

import boards
import numpy as np
import psutil
import pytest
from intelhex import IntelHex
from null_modem import Cable, Noise, Probe, eventually

import spikerig
from spikerig import LIF, Dense, Input, InputError, Network, TargetError, UnsupportedError
from spikerig.sim.backend import find_backend
from spikerig.sim.suite import cases, qualify
from spikerig.targets.board import emulator, image, program, qemu
from spikerig.targets.board.boards import BOARDS, fit
from spikerig.targets.serial import Serial, board_driver, protocol
from spikerig.targets.serial.client import Client
from spikerig.targets.serial.line import Address
from spikerig.targets.serial.port import Port
from spikerig.targets.serial.protocol import Command, Frame, Kind

MICROBIT = BOARDS["microbit"]


@pytest.fixture(autouse=True)
def _qemu():
    boards.need_qemu()


@contextlib.contextmanager
def plugged_in(board, flash=None):
    """Yield a cable whose far end is an emulated board with the image `flash`."""
    with Cable() as cable:
        line = os.open(cable.agent, os.O_RDWR | os.O_NOCTTY)
        running = emulator.Emulator(board, flash or image.build(board), line)
        os.close(line)
        try:
            yield cable
        finally:
            running.close()


def emulators_under(process):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("qemu"):
                found.append(child)
    return found


def assert_exact(net, x, target):
    expected = spikerig.run(net, x, "reference", record="all")
    actual = spikerig.run(net, x, target, record="all")
    for name in net.neurons:
        np.testing.assert_array_equal(actual[name], expected[name])
    assert expected.output.any()


@pytest.mark.parametrize("target", ["qemu", "qemu:microbit"])
def test_a_board_passes_every_static_integer_case(target):
    report = qualify(target, voltages=True)
    assert report.conforms
    assert len(report.results) == sum(case.net.integer and not case.net.plastic for case in cases())


def test_random_networks_agree():
    boards.compare_random_networks("qemu", max(boards.N_NETWORKS // 10, len(boards.FAMILIES)))


@pytest.mark.parametrize("name", BOARDS)
def test_one_image_runs_any_network_over_a_noisy_line(name):
    with plugged_in(BOARDS[name]) as cable:
        cable.to_agent = Noise(seed=1, period=2000)
        cable.to_host = Noise(seed=2, period=2000)
        port = Serial(f"{cable.host}?timeout=10")
        for seed in range(2):
            assert_exact(*boards.recurrent_network(seed=seed), port)
        assert cable.to_agent.faults > 0 < cable.to_host.faults
        assert (port.step_cost.n_steps, port.step_cost.unit) == (120, "seconds")


def test_a_slow_line_cuts_requests_and_replies_into_parts():
    with plugged_in(MICROBIT) as cable:
        assert_exact(*boards.recurrent_network(), Serial(f"{cable.host}?baud=9600&timeout=10"))


def test_a_closed_loop_has_the_board_to_itself():
    net, x = boards.recurrent_network()
    with spikerig.connect(net, "reference") as link:
        expected = [link.step(frame) for frame in x[0]]
    with plugged_in(MICROBIT) as cable:
        port = Serial(f"{cable.host}?timeout=10")
        with spikerig.connect(net, port) as link:
            first = link.steps(x[0, :10])
            with pytest.raises(InputError, match="close the closed loop"):
                spikerig.run(net, x, port)
            with pytest.raises(InputError, match="one closed loop at a time"):
                spikerig.connect(boards.recurrent_network(seed=1)[0], port)
            rest = [link.step(frame) for frame in x[0, 10:]]
        assert_exact(net, x, port)
    np.testing.assert_array_equal([*first, *rest], expected)


def test_a_network_too_big_for_ram_is_built_in(cli, tmp_path):
    net, x = boards.recurrent_network(n_neurons=150)
    net.save(tmp_path / "a.snn")
    with plugged_in(MICROBIT) as cable, pytest.raises(UnsupportedError, match="spikerig firmware NET --board microbit"):
        spikerig.run(net, x, f"serial:{cable.host}?timeout=10")

    answer = cli("firmware", tmp_path / "a.snn", "--board", "microbit", "--out", tmp_path / "a.hex")
    flash = IntelHex(str(tmp_path / "a.hex")).tobinstr()
    assert answer.data["flash"] == len(flash) == fit(net, MICROBIT).flash
    with plugged_in(MICROBIT, flash) as cable:
        port = Serial(f"{cable.host}?timeout=10")
        assert_exact(net, x, port)
        assert_exact(*boards.recurrent_network(), port)  # it still takes other networks
        assert_exact(net, x, port)
    assert_exact(net, x, "qemu:microbit")


@pytest.mark.parametrize("name", BOARDS)
def test_the_free_ram_is_what_the_board_itself_reports(name):
    board = BOARDS[name]
    with plugged_in(board) as cable, contextlib.closing(Client(Address(cable.host, timeout=10))) as client:
        assert board_driver.survey(client).ram == board.ram - board.firmware_ram
        assert (client.target, client.max_message) == (name, board.message_bytes)


def test_what_does_not_fit_is_refused_before_anything_is_built(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(image, "link", lambda *_: pytest.fail("It was built."))
    boards.recurrent_network(n_neurons=520)[0].save(tmp_path / "a.snn")
    answer = cli("firmware", tmp_path / "a.snn", "--board", "microbit", "--out", tmp_path / "a.hex")
    assert answer.code == 2
    assert "bytes of flash, and microbit has 262,144" in answer.data["error"]
    assert not cli("inspect", tmp_path / "a.snn", "--chip", "microbit").data["fits"]
    assert cli("inspect", tmp_path / "a.snn", "--chip", "stm32f405").data["fits"]


def test_an_image_replaces_only_an_image(cli, tmp_path):
    for name in ("a.bin", "a.bin", "a.hex", "a.hex"):
        assert cli("firmware", "--board", "stm32f405", "--out", tmp_path / name).code == 0
    records = IntelHex(str(tmp_path / "a.hex"))
    assert (records.minaddr(), records.tobinstr()) == (0x08000000, (tmp_path / "a.bin").read_bytes())
    (tmp_path / "events.bin").write_bytes(b"a recording")
    assert cli("firmware", "--board", "stm32f405", "--out", tmp_path / "events.bin").code == 2
    assert (tmp_path / "events.bin").read_bytes() == b"a recording"


def test_a_bad_network_gets_an_error_and_the_board_goes_on():
    net, x = boards.recurrent_network()
    with plugged_in(MICROBIT) as cable:
        with contextlib.closing(Client(Address(cable.host, timeout=10))) as client:

            def store(data):
                for offset in range(0, len(data), 248):
                    client.call(Command.STORE, struct.pack("<I", offset) + data[offset : offset + 248])

            words = np.frombuffer(program.pack(net).data, np.uint32).copy()
            words[2] //= 2  # the state is now too small for what the populations put in it
            store(words.tobytes())
            with pytest.raises(InputError, match="malformed"):
                client.call(Command.OPEN, bytes(5 + len(net.populations)))
            with pytest.raises(InputError, match="too big"):
                store(bytes(MICROBIT.ram))
            with pytest.raises(InputError, match="No stream is open"):
                client.call(Command.FEED, b"\1")
            with pytest.raises(UnsupportedError, match="no such command"):
                client.call(Command.LOAD, b"")
        assert_exact(net, x, f"serial:{cable.host}?timeout=10")


def test_the_firmware_keeps_the_rules_of_a_session():
    def hello(number, watchdog_ms):
        return Frame(Kind.HELLO, 0, number, protocol.HELLO.pack(1, 64, watchdog_ms))

    with plugged_in(MICROBIT) as cable, contextlib.ExitStack() as stack:
        Client(Address(cable.host, timeout=10)).close()  # this waits until the board has started
        probe = stack.enter_context(Probe(cable.host))
        assert probe.ask(Frame(Kind.HELLO, 0, 6, b"\2")) == Frame(Kind.WELCOME, 0, 6, b"\1")
        welcome = probe.ask(hello(7, 10_000))
        assert probe.ask(hello(7, 10_000)) == welcome
        session = welcome.session

        def store(sequence, offset):
            return Frame(Kind.CALL, session, sequence, struct.pack("<BII", Command.STORE, offset, 0))

        probe.ask(store(1, offset=0))
        # If the repeat were run again, it would be out of order, and get an error.
        assert probe.ask(store(2, offset=4)) == probe.ask(store(2, offset=4)) == Frame(Kind.DONE, session, 2, b"\0")
        assert probe.ask(Frame(Kind.PING, session + 1, 3)).kind == Kind.REFUSED
        assert probe.ask(Frame(Kind.PART, session, 3, bytes(200))).kind == Kind.DONE
        assert b"too long" in probe.ask(Frame(Kind.PART, session, 4, bytes(200))).payload

        session = probe.ask(hello(8, 100)).session
        time.sleep(1.5)
        assert b"watchdog" in probe.ask(Frame(Kind.PING, session, 1)).payload


def test_the_board_says_busy_before_the_host_would_send_a_frame_again():
    """A real UART would lose most of that frame. The host waits 20 ms for an answer, and far longer after BUSY."""
    net, _ = boards.recurrent_network(n_inputs=1, n_neurons=70)
    heard = []
    parser = protocol.Parser()

    def listen(data):
        heard.extend(frame.kind for frame in parser.feed(data) if frame)
        return data

    with plugged_in(MICROBIT) as cable, contextlib.closing(Client(Address(cable.host, timeout=10))) as client:
        cable.to_host = listen
        stream = board_driver.Stream(client, net, [net.output])

        def count_busy(n_steps):
            heard.clear()
            stream.feed(bytes(stream.input_bytes * n_steps))
            return heard.count(Kind.BUSY)

        assert count_busy(1) == 1  # the board cannot know how long its first step will take
        assert count_busy(1) == 0
        assert count_busy(20) == 1
        assert 0.003 < stream.cost().total < 0.1  # in seconds, so no BUSY was due merely to 100 ms of silence


def test_a_pulled_cable_is_an_unavailable_target():
    net, x = boards.recurrent_network()
    with plugged_in(MICROBIT) as cable, spikerig.connect(net, f"serial:{cable.host}?timeout=3") as link:
        cable.cut()
        with pytest.raises(TargetError, match="has not answered"):
            link.step(x[0, 0])


COUNTED_LOOP = """
#include "port.h"
void agent_run(const board_description *board)
{
    uint32_t left = 500000, start = port_ticks();
    __asm__ volatile(".syntax unified\\n1: subs %0, #1\\n bne 1b" : "+l"(left) : : "cc");
    uint32_t microseconds = (port_ticks() - start) / (board->ticks_per_second / 1000000);
    for (int i = 0; i < 4; i++) port_write((uint8_t)(microseconds >> 8 * i));
    for (;;) port_read();
}
"""


@pytest.mark.parametrize("name", BOARDS)
def test_the_boards_clock_counts_instructions(name, tmp_path):
    board = BOARDS[name]
    (tmp_path / "loop.c").write_text(COUNTED_LOOP)
    with emulator.pseudo_terminal() as (line, host), contextlib.closing(Port(host, 115200, "board", 20)) as port:
        running = emulator.Emulator(board, image.link(board, [tmp_path / "loop.c"]), line)
        microseconds = int.from_bytes(port.read(4), "little")
        running.close()
    assert 1000 * microseconds / board.qemu_instruction_ns == pytest.approx(1_000_000, rel=0.001)


def test_a_qemu_that_falls_behind_is_not_flooded_with_copies():
    before = emulators_under(psutil.Process())
    with contextlib.closing(qemu.EmulatedBoard(BOARDS["stm32f405"], None)) as board:
        (process,) = set(emulators_under(psutil.Process())) - set(before)
        n_resent = board.client.resent
        process.suspend()
        threading.Timer(0.6, process.resume).start()
        board.call(Command.STORE, bytes(1000))
        assert board.client.resent == n_resent


def test_qemu_ends_with_its_backend_or_link():
    net, x = boards.recurrent_network()
    before = emulators_under(psutil.Process())
    backend = find_backend("qemu")
    assert_exact(net, x, backend)
    with spikerig.connect(net, backend):
        assert len(set(emulators_under(psutil.Process())) - set(before)) == 2
    del backend
    assert set(emulators_under(psutil.Process())) <= set(before)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_running_after_a_signal(sent):
    script = """if True:
        import signal, time, spikerig
        signal.signal(signal.SIGINT, signal.default_int_handler)
        net = spikerig.Network({"in": spikerig.Input(1), "out": spikerig.LIF(1)}, [], "out", integer=True)
        link = spikerig.connect(net, "qemu")
        print("connected", flush=True)
        time.sleep(100)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as host:
        assert host.stdout.readline() == b"connected\n"
        started = psutil.Process(host.pid).children(recursive=True)
        assert emulators_under(psutil.Process(host.pid))
        host.send_signal(sent)

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(lambda: all(map(has_ended, started)))


def test_a_machine_without_qemu_is_told_how_to_get_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TargetError, match="apt install qemu-system-arm"):
        spikerig.run(*boards.recurrent_network(), "qemu")


def test_deploy_reports_the_instructions_of_a_step(cli, tmp_path):
    net, x = boards.recurrent_network()
    net.save(tmp_path / "a.snn")
    np.save(tmp_path / "x.npy", x)
    answer = cli("deploy", tmp_path / "a.snn", "--input", tmp_path / "x.npy", "--target", "qemu")
    cost = answer.data["step_cost"]
    assert answer.data["predictions"] == spikerig.run(net, x, "reference").predictions.tolist()
    assert cost["unit"] == "instructions"
    assert 12 * 40 < cost["mean"] <= cost["longest"]  # each of the input's weights takes at least one


def test_predict_and_infer_answer_as_on_the_reference(cli, tmp_path):
    net, x = boards.recurrent_network()
    net.save(tmp_path / "a.snn")
    np.save(tmp_path / "x.npy", x[0])
    (tmp_path / "g.uai").write_text("MARKOV 2 2 2 2 1 0 2 0 1 2 1 3 4 5 1 1 2")
    commands = {
        "scores": ("predict", tmp_path / "a.snn", tmp_path / "x.npy"),
        "marginals": ("infer", tmp_path / "g.uai", "--steps", 100, "--chains", 2),
    }
    for key, command in commands.items():
        assert cli(*command, "--target", "qemu").data[key] == cli(*command, "--target", "reference").data[key]


def test_a_rigs_loop_on_the_board_replays_on_the_reference(cli, tmp_path):
    populations = {"in": Input(64), "out": LIF(8, threshold=0.5, voltage_decay=0)}
    net = Network(populations, [Dense("in", "out", np.full((8, 64), 0.3))], "out")
    spikerig.quantize(net).save(tmp_path / "a.snn")
    loop = cli("mea", "loop", tmp_path / "a.snn", "--seconds", 0.1, "--log", tmp_path / "log", "--target", "qemu")
    assert loop.data["ticks"] == 100
    replayed = cli("mea", "replay", tmp_path / "log", "--target", "reference")
    assert replayed.code == 0
    assert replayed.data["spikes_compared"] > 0
