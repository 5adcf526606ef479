import numpy as np
import pytest
from networks import chain, spikes

import spikerig
from spikerig import LIF, STDP, Conv, Delayed, Dense, Graded, Input, InputError, Network, OneToOne, Sparse
from spikerig.sim import signals
from spikerig.sim.engine import describe_paths, stdp
from spikerig.sim.signals.step_input import StepEncoder

SHAPE = (2, 3, 4)
PORTS = {
    "spikes": Input(SHAPE),
    "values": Input(SHAPE, kind="values", low=-3, high=7, offset=0.3, scale=np.array([1.7, 2.5])[:, None, None]),
    "pixels": Input(SHAPE, kind="values", high=255),
    "counts": Input(SHAPE, kind="values", high=255, counts=True),
}


def outcome(function, *arguments):
    """Return the signal that `function` gives, in a form that can be compared, or else its error."""
    try:
        signal = function(*arguments)["in"]
    except InputError as error:
        return str(error)
    return signal.dtype, signal.shape, signal.tobytes()


def steps_to_try():
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2, SHAPE)
    for dtype in (bool, np.uint8, np.int8, np.int64, np.uint64, np.float16, np.float32, ">f8", complex, object, str):
        yield bits.astype(dtype)
    for odd in (-4, -3, -1, -1e-300, 0.5, 1 + 1e-15, 2, 7, 7.001, 255, 256, 257, 2**63 - 1, np.nan, np.inf, -np.inf):
        for position in (0, 11, 23):
            step = bits.astype(type(odd))
            step.flat[position] = odd
            yield step
    yield bits.astype(np.int8) * -1
    yield bits.astype(np.uint8) * 255
    yield np.asfortranarray(bits)
    yield np.broadcast_to(1.0, SHAPE)
    for high in (1, 2.5, 2.6, 7, 255):
        yield rng.uniform(0, high, SHAPE).astype(np.float32)


@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("port", PORTS)
def test_a_step_is_encoded_or_refused_exactly_as_a_batch_is(port, integer):
    net = Network({"in": PORTS[port], "out": Graded(SHAPE)}, [OneToOne("in", "out")], "out", integer=integer)
    encoder = StepEncoder(net)
    n_refused = 0
    for step in steps_to_try():
        expected = outcome(signals.encode, net, step[None, None])
        assert outcome(encoder.encode, step) == expected
        assert outcome(encoder.encode, {"in": step}) == expected
        n_refused += isinstance(expected, str)
    assert 0 < n_refused < len(list(steps_to_try()))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (np.zeros(5), r"has shape \(6,\), not \(5,\)"),
        (np.zeros((1, 6)), r"has shape \(6,\), not \(1, 6\)"),
        (np.full(6, 2, np.uint8), "takes spikes"),
        ([0, 1, [0], 1, 0, 1], "not an array"),
        ({"x": np.zeros(6)}, "by name: in"),
    ],
)
def test_a_refused_step_leaves_the_loop_as_it_was(step, cause):
    net = chain()
    (x,) = spikes(net, 1)
    with spikerig.connect(net) as link, spikerig.connect(net, "reference") as undisturbed:
        for frame in x:
            with pytest.raises(InputError, match=cause):
                link.step(step)
            np.testing.assert_array_equal(link.step(frame), undisturbed.step(frame))


def assert_loop_agrees_with_the_reference(net, inputs):
    """All answers are kept until the end, and the arrays that were fed are spoilt, so that shared memory would show."""
    n_steps = len(next(iter(inputs.values())))
    answers = {}
    for target in ("engine", "reference"):
        with spikerig.connect(net, target) as link:
            answers[target] = []
            for t in range(n_steps):
                frames = {name: x[t].copy() for name, x in inputs.items()}
                answers[target].append(link.step(frames))
                for frame in frames.values():
                    frame.fill(1)
    assert np.any(answers["reference"])
    np.testing.assert_array_equal(answers["engine"], answers["reference"], strict=True)


@pytest.mark.parametrize(("size", "path"), [(4, "circuit"), (80, "cycle")])
def test_a_loop_takes_several_ports_and_gives_images(size, path):
    rng = np.random.default_rng(0)
    populations = {
        "image": Input((2, 3, 2)),
        "level": Input(3, kind="values", low=-2, high=2),
        "pool": LIF(size, threshold=4),
        "out": LIF((2, 3, 2), threshold=3),
    }
    delays = rng.integers(0, 4, (12, size))
    projections = [
        Dense("level", "pool", rng.integers(-2, 3, (size, 3)), delay=2),
        Dense("image", "pool", rng.integers(0, 2, (size, 12))),
        Sparse.from_matrix("pool", "pool", rng.integers(-1, 2, (size, size)), delay=1),
        Delayed.from_dense("pool", "out", rng.integers(-1, 2, (12, size)), delays),
        Conv("image", "out", rng.integers(-1, 3, (2, 2, 1, 1))),
    ]
    net = Network(populations, projections, "out", integer=True)
    assert describe_paths(net)[0].path == path
    inputs = {"image": rng.integers(0, 2, (40, 2, 3, 2), np.uint8), "level": rng.uniform(-2, 2, (40, 3))}
    assert_loop_agrees_with_the_reference(net, inputs)


def test_the_chips_learning_draws_the_same_random_numbers_in_a_loop(monkeypatch):
    monkeypatch.setattr(stdp, "_STEPS_DRAWN_AT_ONCE", 7)
    rng = np.random.default_rng(0)
    post, pre = np.divmod(np.arange(60), 6)
    synapses = STDP("in", "pool", rng.uniform(0, 0.5, 60), pre=pre, post=post, limit=0.5, delay=1, rate=0.1, tau=10)
    net = spikerig.quantize(Network({"in": Input(6), "pool": LIF(10, voltage_decay=0.8)}, [synapses], "pool"))
    assert_loop_agrees_with_the_reference(net, {"in": spikes(net, 1, 200)[0]})
