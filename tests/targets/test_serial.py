"""Networks over the link, against local runs."""

import contextlib
import hashlib
import json
import socket
import threading

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import chain, images, random_network, sew, spikes
from null_modem import Cable, Noise, eventually, serve_process, serving

import spikerig
from spikerig import LIF, Dense, Graded, Input, Network, OneToOne
from spikerig.models.architectures.logic.factor_graph import FactorGraph
from spikerig.models.architectures.logic.message_passing import SpikingGraph
from spikerig.models.architectures.pool import PoolConfig, pool
from spikerig.models.ir import snn
from spikerig.sim.backend import find_backend
from spikerig.sim.engine import Engine
from spikerig.sim.signals import encode, random_inputs
from spikerig.support.errors import InputError, TargetError, UnsupportedError
from spikerig.targets.mea.pauses import short_collections
from spikerig.targets.serial import arrays
from spikerig.targets.serial.client import Client
from spikerig.targets.serial.line import Address
from spikerig.targets.serial.networks import NetworkService
from spikerig.targets.serial.protocol import Command


@pytest.fixture(scope="module")
def served():
    with Cable() as cable, serve_process(cable.agent):
        yield cable


@pytest.fixture(params=["clean", "noisy"])
def target(request, served):
    """`serve` in another process. Noise hits one byte in 10,000 each way, and must really have struck."""
    noises = [Noise(1), Noise(2)] if request.param == "noisy" else []
    served.to_agent, served.to_host = noises or (bytes, bytes)
    yield f"serial:{served.host}?timeout=30"
    served.mend()
    assert all(noise.faults for noise in noises)


@pytest.fixture
def cable():
    with Cable() as cable:
        yield cable


@pytest.fixture
def agent(cable):
    with serving(NetworkService(Engine()), cable.agent) as agent:
        yield agent


def sew_case():
    return sew(width=8).integer_network(), images((2, 7, 10), 20)


def graph_case():
    graph = FactorGraph(4)
    graph.add_table([0], [0.3, 0.7])
    graph.add_table([0, 1], [[0.8, 0.2], [0.3, 0.7]])
    graph.add_parity([1, 2, 3])
    net = SpikingGraph(graph).net
    return net, random_inputs(net, 20, seed=0)


def pool_case(plastic=False):
    return pool(8, PoolConfig(steps=50), plastic), np.random.default_rng(0).random((6, 8))


def assert_same(far, near):
    for field in ("activity", "voltages", "weights"):
        theirs, ours = getattr(far, field), getattr(near, field)
        assert theirs.keys() == ours.keys()
        for name in ours:
            np.testing.assert_array_equal(theirs[name], ours[name], strict=True)


@pytest.mark.parametrize("case", [sew_case, graph_case, pool_case, lambda: pool_case(plastic=True)])
def test_a_network_gives_the_same_spikes_voltages_and_weights_over_the_link(target, case):
    net, x = case()
    near = spikerig.run(net, x, record="all", voltages=True)
    assert near.output.any()
    assert near.weights.keys() == net.plastic.keys()
    assert_same(spikerig.run(net, x, target, record="all", voltages=True), near)


def test_the_suite_passes_over_the_link(target, cli):
    answer = cli("conform", "--suite", target)
    assert answer.code == 0, answer.stderr
    assert [result["verdict"] for result in answer.data["results"]] == ["spike-exact"] * len(answer.data["results"])
    assert len(answer.data["results"]) >= 30
    assert not answer.data["notes"]


def test_a_closed_loop_keeps_in_step_with_a_local_one(target):
    net = chain(n_in=900, n_hidden=20, n_out=900, delay=2)
    x = spikes(net, 1, 300, rate=0.002)[0]
    with spikerig.connect(net) as near, spikerig.connect(net, target) as far:
        expected = np.stack([near.step(row) for row in x])
        assert 0 < expected.mean() < 1
        np.testing.assert_array_equal([far.step(row) for row in x], expected, strict=True)
        far.reset()
        np.testing.assert_array_equal(np.concatenate([far.steps(x[:7]), far.steps(x[7:])]), expected, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_run_and_step_alike(agent, cable, seed):
    net = random_network(seed)
    x, target = random_inputs(net, 2, seed), find_backend(f"serial:{cable.host}")
    assert_same(spikerig.run(net, x, target, "all", True), spikerig.run(net, x, record="all", voltages=True))
    with spikerig.connect(net) as near, spikerig.connect(net, target) as far:
        for t in range(6):
            step = {name: values[0, t] for name, values in x.items()}
            np.testing.assert_array_equal(far.step(step), near.step(step), strict=True)


def test_deploy_works_over_the_link_and_sigterm_ends_serve_with_its_counts(cli, cable, tmp_path):
    net = chain()
    net.save(tmp_path / "net.snn")
    np.save(tmp_path / "x.npy", x := spikes(net))
    with serve_process(cable.agent, "--baud", 9600) as process:
        options = ["--input", tmp_path / "x.npy", "--out", tmp_path / "y.npz"]
        answer = cli("deploy", tmp_path / "net.snn", "--target", f"serial:{cable.host}?baud=9600", *options)
        process.terminate()
        counts = json.loads(process.communicate()[0])
    assert (answer.code, process.returncode, counts["sessions"], counts["target"]) == (0, 0, 1, "engine")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["output"], spikerig.run(net, x).output)


def test_many_networks_share_one_session_and_leave_nothing_behind(agent, cable):
    spikerig.run(chain(), spikes(chain()), f"serial:{cable.host}")
    descriptors, target = psutil.Process().num_fds(), find_backend(f"serial:{cable.host}")
    for seed in range(30):
        net = chain(seed=seed)
        assert_same(spikerig.run(net, spikes(net), target), spikerig.run(net, spikes(net)))
    assert agent.counts["sessions"] == 2
    del target
    assert psutil.Process().num_fds() <= descriptors
    eventually(lambda: "spikerig-ping" not in [thread.name for thread in threading.enumerate()])


def test_a_network_is_sent_once_even_across_sessions(agent, cable):
    net, sent = chain(n_hidden=500), bytearray()
    spikerig.run(net, spikes(net), f"serial:{cable.host}")
    cable.to_agent = lambda data: sent.extend(data) or data
    spikerig.run(net, spikes(net), f"serial:{cable.host}")
    assert 0 < len(sent) < len(snn.to_bytes(net)) / 10


def test_a_batch_is_cut_to_the_agents_limit_and_what_cannot_be_is_refused(cable):
    net, target = chain(), f"serial:{cable.host}"
    with serving(NetworkService(Engine(), 4000), cable.agent, max_message=4000):
        x = spikes(net, 50)
        assert_same(spikerig.run(net, x, target, "all"), spikerig.run(net, x, record="all"))
        with pytest.raises(InputError, match="limit is 4,000"):
            spikerig.run(net, spikes(net, 1, 1000), target)
        with pytest.raises(UnsupportedError, match="4,000 bytes at once"):
            spikerig.run(chain(n_hidden=500), x, target)


def test_the_far_targets_obstacles_and_failures_reach_the_host(cable):
    class Picky(Engine):
        def obstacles(self, net):
            return ["it has a refractory period"] * any(p.refractory for p in net.lifs.values())

        def run(self, *arguments):
            raise OSError("the board is on fire")

    target, x = f"serial:{cable.host}", spikes(chain())
    with serving(NetworkService(Picky()), cable.agent):
        with pytest.raises(UnsupportedError, match="it has a refractory period"):
            spikerig.run(chain(refractory=2), x, target)
        with pytest.raises(TargetError, match="on fire"):
            spikerig.run(chain(), x, target)


def test_an_oracle_can_be_the_far_target(cable):
    net = spikerig.quantize(chain())
    with serving(NetworkService(find_backend("onnx")), cable.agent):
        assert spikerig.conform(net, spikes(net), f"serial:{cable.host}").conforms
        with pytest.raises(UnsupportedError, match="whole batches only"):
            spikerig.connect(net, f"serial:{cable.host}")


def test_one_closed_loop_at_a_time_which_a_batch_does_not_disturb(agent, cable):
    net, target = chain(), f"serial:{cable.host}"
    x = spikes(net)
    spikerig.connect(net, backend := find_backend(target))  # dropped without being closed
    with spikerig.connect(net, backend) as far, spikerig.connect(net) as near:
        with pytest.raises(InputError, match="one closed loop"):
            spikerig.connect(net, target)
        for row in x[0, :8]:
            spikerig.run(chain(seed=1), x, target)
            np.testing.assert_array_equal(far.step(row), near.step(row))
    with pytest.raises(TargetError, match="closed"):
        far.step(row)


@pytest.mark.parametrize("x", [np.uint8([0, 1, 2, 1, 0, 0]), np.int8([0, -1, 0, 0, 0, 0]), np.zeros(7, bool)])
def test_a_step_that_is_not_spikes_is_refused_as_it_is_locally(agent, cable, x):
    with spikerig.connect(chain(), f"serial:{cable.host}") as link, pytest.raises(InputError, match="'in'"):
        link.step(x)


def test_a_restarted_agent_ends_a_closed_loop_but_takes_a_new_batch(cable):
    net, target = chain(), find_backend(f"serial:{cable.host}")
    x = spikes(net)
    with serving(NetworkService(Engine()), cable.agent):
        link = spikerig.connect(net, target)
        link.step(x[0, 0])
    with serving(NetworkService(Engine()), cable.agent):
        for _ in range(2):
            with pytest.raises(TargetError, match="has restarted"):
                link.step(x[0, 1])
        assert_same(spikerig.run(net, x, target), spikerig.run(net, x))


def test_a_cable_pulled_in_mid_run_gives_exit_code_3(agent, cable, cli, tmp_path):
    chain(n_hidden=500).save(tmp_path / "net.snn")
    carried = bytearray()
    cable.to_agent = lambda data: carried.extend(data) or data * (len(carried) < 10_000)
    answer = cli("conform", tmp_path / "net.snn", "--against", f"serial:{cable.host}?timeout=1")
    assert (answer.code, answer.data["conforms"]) == (3, False)
    assert "not answered for 1 s" in answer.data["results"][0]["rule"]


def test_a_network_that_declares_too_much_state_is_refused(agent, cable):
    net = Network({"in": Input(2**15), "out": LIF(2**15)}, [OneToOne("in", "out", delay=4096)], "out")
    with pytest.raises(UnsupportedError, match="an agent takes 67,108,864"):
        spikerig.connect(net, f"serial:{cable.host}")


def test_the_agent_checks_what_a_host_should_have_checked(agent, cable):
    populations = {"in": Input(1, kind="values", high=9), "out": Graded(1)}
    net = Network(populations, [Dense("in", "out", [[3]])], "out", integer=True)
    digest, good = bytes.fromhex(net.digest), encode(net, [[[9]]])
    endless = {"in": np.broadcast_to(good["in"], (1, 2**31, 1))}
    with contextlib.closing(Client(Address(cable.host))) as client:
        client.call(Command.LOAD, digest + snn.to_bytes(net))
        client.call(Command.CONNECT, digest + (1).to_bytes(4, "little"))
        for command, body, reason in [
            (Command.LOAD, digest + snn.to_bytes(chain()), "does not match its hash"),
            (Command.LOAD, hashlib.sha256(b"import os").digest() + b"import os", "not a .snn file"),
            (Command.RUN, arrays.pack_run(chain(), encode(chain(), spikes(chain())), ["out"], False), "not the one"),
            (Command.RUN, arrays.pack_run(net, {"in": good["in"] + 1}, ["out"], False), "outside its declared range"),
            (Command.RUN, arrays.pack_run(net, good, ["in"], False), "populations of neurons"),
            (Command.RUN, arrays.pack_run(net, good, ["out"], False) + b"\0", "longer than"),
            (Command.RUN, arrays.pack_run(net, endless, ["out"], False), "the limit is"),
            (Command.STEP, np.array([1, 10], "<i4").tobytes(), "outside its declared range"),
            (Command.STEP, b"\1", "whole number of steps"),
            (Command.ARM, b"", "no such command"),
        ]:
            with pytest.raises(InputError, match=reason):
                client.call(command, body)
        assert client.call(Command.STEP, np.array([2, 0], "<i4").tobytes()) == np.array([0, 6], "<i4").tobytes()


def test_the_agent_outlives_any_request(agent, cable):
    net = chain()
    digest = bytes.fromhex(net.digest)
    # Hypothesis starts with a full collection, which can outlast the watchdog once many tests have run.
    with short_collections(), contextlib.closing(Client(Address(cable.host))) as client:
        client.call(Command.LOAD, digest + snn.to_bytes(net))

        @settings(max_examples=200, derandomize=True, database=None, deadline=None)
        @given(st.integers(0, 9), st.sampled_from([b"", digest]), st.binary(max_size=60))
        def send(command, prefix, body):
            with contextlib.suppress(InputError):
                client.call(command, prefix + body)

        send()
    assert_same(spikerig.run(net, spikes(net), f"serial:{cable.host}"), spikerig.run(net, spikes(net)))


def test_a_pyserial_url_works_at_both_ends():
    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)

    def join(server):
        with server.accept()[0] as first, server.accept()[0] as second:
            threading.Thread(target=carry, args=(first, second), daemon=True).start()
            carry(second, first)

    net = chain(n_hidden=100)
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=join, args=(server,), daemon=True).start()
        url = f"socket://127.0.0.1:{server.getsockname()[1]}"
        with serving(NetworkService(Engine()), url):
            assert_same(spikerig.run(net, spikes(net), f"serial:{url}?timeout=9"), spikerig.run(net, spikes(net)))


@pytest.mark.parametrize(
    ("target", "code", "words"),
    [
        ("serial", 2, "Name the agent's port"),
        ("serial:{folder}/absent", 3, "no such port"),
        ("serial:{folder}", 3, "cannot be opened"),
        ("serial:{host}?timeout=0.5", 3, "start `spikerig serve`"),
        ("serial:loop://?timeout=0.5", 3, "No agent answers"),
        ("serial:{host}?baud=fast", 2, "baud is a number"),
        ("serial:{host}?timeout=nan", 2, "timeout is a number"),
        ("serial:{host}?bad=9600", 2, "options are baud and timeout"),
        ("serial:nonsense://x", 2, "protocol 'nonsense' not known"),
    ],
)
def test_a_port_that_cannot_be_used_is_named(cli, cable, tmp_path, target, code, words):
    answer = cli("conform", "--suite", target.format(host=cable.host, folder=tmp_path))
    assert answer.code == code
    assert words in answer.data["error"]


def test_serve_refuses_a_port_in_use_and_an_unknown_target(agent, cable, cli):
    busy, unknown = cli("serve", "--port", cable.agent), cli("serve", "--port", cable.host, "--target", "abacus")
    assert (busy.code, unknown.code) == (3, 2)
    assert "another program has it open" in busy.data["error"]


def test_evolution_takes_its_fitness_from_the_far_end(served, run_folder, cli, tmp_path):
    evolve = ("evolve", run_folder, "--bits", 4, "--generations", 1, "--members", 4, "--samples", 30, "--out")
    assert cli(*evolve, tmp_path / "far", "--target", f"serial:{served.host}?timeout=30").code == 0
    assert cli(*evolve, tmp_path / "near").code == 0
    assert spikerig.load(tmp_path / "far") == spikerig.load(tmp_path / "near")


def test_a_kind_that_no_file_can_hold_is_refused_by_name_before_the_port_is_opened(tmp_path):
    class Adaptive(LIF):
        pass

    net = Network({"in": Input(2), "out": Adaptive(2)}, [OneToOne("in", "out")], "out")
    target = f"serial:{tmp_path}/absent"
    assert find_backend(target).kinds == snn.KINDS
    with pytest.raises(UnsupportedError, match="'out' is of the kind Adaptive"):
        spikerig.run(net, np.ones((1, 3, 2)), target)
    with pytest.raises(UnsupportedError, match="'out' is of the kind Adaptive"):
        spikerig.connect(net, target)
