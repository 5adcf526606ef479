"""Count the instructions that the firmware takes on an emulated Cortex-M4, by the board's own clock.

With no arguments, it measures a dense layer and its neurons. Given a network and a data set, as `deploy` takes them,
it also compares that network with a plain dense loop over int8 weights, which the same compiler builds with the same
options. That loop only multiplies and adds: it is given its neurons for free.
"""

import contextlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import spikerig
from spikerig import LIF, Dense, Input, Network
from spikerig.host.cli.samples import read_samples
from spikerig.targets.board import emulator, image
from spikerig.targets.board.boards import BOARDS
from spikerig.targets.board.qemu import Qemu
from spikerig.targets.serial.port import Port

BOARD = BOARDS["stm32f405"]
SIZE = 256
N_STEPS = 20
N_SAMPLES = 10

PLAIN_LOOP = """
#include "port.h"

__attribute__((noinline)) void dense(const int8_t *weights, const int8_t *x, int32_t *sums, int rows, int columns)
{
    for (int i = 0; i < rows; i++) {
        int32_t sum = 0;
        for (int j = 0; j < columns; j++) {
            sum += weights[i * columns + j] * x[j];
        }
        sums[i] += sum;
    }
}

void agent_run(const board_description *board)
{
    static const int shapes[][2] = {SHAPES};
    uint32_t start = port_ticks();
    for (unsigned k = 0; k < sizeof shapes / sizeof shapes[0]; k++) {
        /* The loop's time does not depend on the values, so any memory serves. */
        dense((const int8_t *)board->flash, (const int8_t *)board->ram, (int32_t *)board->ram + 4096, shapes[k][0],
              shapes[k][1]);
    }
    uint32_t nanoseconds = (uint32_t)((uint64_t)(port_ticks() - start) * 1000000000 / board->ticks_per_second);
    for (int i = 0; i < 4; i++) {
        port_write((uint8_t)(nanoseconds >> 8 * i));
    }
    for (;;) {
        port_read();
    }
}
"""


def instructions(net: Network, x: np.ndarray) -> float:
    """Return the mean instructions of a step of `net`, whose output must be the reference's."""
    board = Qemu(BOARD.name)
    np.testing.assert_array_equal(spikerig.run(net, x, board).output, spikerig.run(net, x, "reference").output)
    return board.step_cost.total / board.step_cost.n_steps


def plain_instructions(net: Network) -> float:
    """Return the instructions of a plain dense loop over one matrix for each pair of connected populations."""
    pairs = {(projection.target, projection.source) for projection in net.projections}
    shapes = ", ".join(f"{{{net[target].size}, {net[source].size}}}" for target, source in sorted(pairs))
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "plain.c")
        source.write_text(PLAIN_LOOP.replace("SHAPES", shapes))
        flash = image.link(BOARD, [source])
    with emulator.pseudo_terminal() as (line, host), contextlib.closing(Port(host, 115200, "board", 20)) as port:
        running = emulator.Emulator(BOARD, flash, line)
        nanoseconds = int.from_bytes(port.read(4), "little")
        running.close()
    return nanoseconds / BOARD.qemu_instruction_ns


def layer(neurons: LIF, is_connected: bool, port: Input) -> Network:
    """Return `neurons` behind a dense matrix of 8-bit weights, or with no synapses."""
    weight = np.random.default_rng(0).integers(-127, 128, (SIZE, SIZE))
    projections = [Dense("in", "out", weight)] if is_connected else []
    return Network({"in": port, "out": neurons}, projections, "out", integer=True)


def measure_synapses() -> None:
    """Print what a dense layer adds to a step, for each synaptic operation."""
    silent = LIF(SIZE, threshold=2**22, voltage_decay=0.5)
    rng = np.random.default_rng(0)
    for port in (Input(SIZE), Input(SIZE, kind="values", high=1, counts=True)):
        for n_active in (5, 13, 26, 128):
            x = rng.permuted(np.tile(np.arange(SIZE) < n_active, (1, N_STEPS, 1)), axis=2)
            added = instructions(layer(silent, True, port), x) - instructions(layer(silent, False, port), x)
            print(f"256 x 256, {n_active} {port.kind} a step: {added / (n_active * SIZE):.2f} a synaptic operation")
    print(f"256 x 256, a plain dense loop: {plain_instructions(layer(silent, True, Input(SIZE))):,.0f} a step")


def measure_neurons() -> None:
    """Print the whole cost of a step for each neuron, with both decays and parameters of their own."""
    bias = np.random.default_rng(0).integers(100, 140, SIZE)
    firing = LIF(SIZE, threshold=1200, voltage_decay=0.9375, current_decay=0.5, voltage_bias=bias)
    variants = {
        "silent": replace(firing, threshold=2**20),
        "firing": firing,
        "firing, with a refractory period": replace(firing, refractory=2),
    }
    x = np.zeros((1, 200, SIZE))
    for label, neurons in variants.items():
        net = layer(neurons, False, Input(SIZE))
        rate = spikerig.run(net, x, "reference").output.mean()
        print(f"A neuron, {label}: {instructions(net, x) / SIZE:.1f} a step, with a spike in {rate:.0%} of them")


def measure_network(path: Path, data: str) -> None:
    """Compare a step of the network at `path` with the plain loop, on test samples of `data`."""
    net = spikerig.load(path)
    x = read_samples(net, None, data, N_SAMPLES, path).inputs
    ours = instructions(net, x)
    plain = plain_instructions(net)
    print(f"{path.name}: {ours:,.0f} a step, against {plain:,.0f} for the plain loop, which is {ours / plain:.1%}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure_network(Path(sys.argv[1]), sys.argv[2])
    else:
        measure_synapses()
        measure_neurons()
