"""Check the engine's dot products against a sparse matrix, in a process whose CPU features the caller has set."""

import numpy as np

from spikerig import Conv, Graded, Input, Network, OneToOne
from spikerig.sim.engine import dots, layout
from spikerig.support.llvm import cpu_has

rng = np.random.default_rng(0)
# Each case is the weights, the source, its largest value, the geometry, and whether AVX2's sums are wide enough.
# At 2 x 2 x 4 bytes of 16, weights of 127 just fit in 16 bits, and those of -128 do not.
CASES = [
    (rng.integers(-128, 128, (16, 8, 3, 3)), "bytes", 1, {"padding": 1}, True),
    (rng.integers(-20, 21, (48, 20, 3, 2)), "bytes", 3, {"padding": (2, 0), "stride": (2, 1), "dilation": 2}, True),
    (rng.integers(-9, 10, (32, 4, 1, 1)), "bytes", 255, {"stride": 2, "exponent": 3}, True),
    (np.full((16, 4, 2, 2), 127), "bytes", 16, {}, True),
    (np.full((16, 4, 2, 2), -128), "bytes", 16, {}, False),
    (np.full((32, 16, 3, 3), 127), "bytes", 255, {"padding": 1}, False),
    *[(rng.integers(-20, 21, (n_out, 7, 3, 3)), "bytes", 2, {"padding": 1}, True) for n_out in (1, 9, 17, 37, 59)],
    (rng.integers(-128, 128, (64, 3, 7, 7)), "in", 255, {"padding": 3, "stride": 2}, True),
    (rng.integers(-999, 999, (19, 1, 3, 3)), "in", 300, {"padding": 1, "exponent": 1}, True),
    (np.full((5, 2, 1, 1), -127), "in", 2**15 - 1, {}, True),
]

for weight, source, high, options, fits_avx2 in CASES:
    conv = Conv(source, "out", weight, **options)
    shape = (weight.shape[1], 5, 7)
    n_out, height, width = out = conv.output_shape(shape)
    low = -high if source == "in" else 0
    populations = {"in": Input(shape, kind="values", low=low, high=high), "bytes": Graded(shape), "out": Graded(out)}
    net = Network(populations, [OneToOne("in", "bytes"), conv], "out", integer=True)
    assert dots.suits(net, conv) == (cpu_has("avx2") and (fits_avx2 or cpu_has("avx512vnni", "avxvnni")))

    x = rng.integers(low, high + 1, shape, np.int16 if source == "in" else np.uint8)
    x[:, :3, :3] = high
    frame = np.pad(layout.to_engine(x, shape), (0, len(x) + dots.SPARE_CHANNELS))
    weights, taps = dots.lay_out(net, conv)
    total = np.zeros((height * width + dots.PIXELS) * n_out + 16, np.int32)
    # It must compile on any CPU.
    dots.convolve(total, height * width, n_out, frame, taps.ravel(), taps.shape[1], len(x), weights, conv.exponent)
    if dots.suits(net, conv):
        expected = (net.matrix(conv) @ x.ravel().astype(float)).reshape(out)
        np.testing.assert_array_equal(layout.from_engine(total[: expected.size], out), expected)
