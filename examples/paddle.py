"""Does feedback teach a culture to play a paddle game? Cultures with feedback play against cultures without.

In each rally a ball flies at the paddle. A pulse on one of two channels tells the culture whether the ball is above
the paddle or below it. A decoder turns the spikes into a push: even electrodes push up, and odd ones down. The
feedback for a hit is a regular train on all channels, and for a miss it is pulses on random channels.

The culture is the unit: each gives one number, its gain in hits. The emulator does not learn, so expect no effect.
`python paddle.py network` decodes with a spiking network instead of a function.
"""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from spikerig import LIF, Dense, Input, Network, connect
from spikerig.host.mea.protocols import compare, open_bench

TICK_S = 0.1
FLIGHT_TICKS = 6
RALLY_TICKS = 12  # the flight, the feedback, and a rest
FEEDBACK_TICKS = 3
PADDLE_STEP = 0.2  # the court reaches from -1 to 1
PADDLE_REACH = 0.4
BASELINE_SHARE = 0.1  # of each push, in the running mean


@contextmanager
def function_decoder(n_electrodes):
    """Give a function from the electrodes' counts to a push."""
    yield lambda counts: counts[0::2].sum() - counts[1::2].sum()


@contextmanager
def network_decoder(n_electrodes):
    """Give the same, through two rows of neurons whose thresholds rise from 1 to half the electrodes."""
    row_size = n_electrodes // 2
    weights = np.zeros((2, row_size, n_electrodes))
    weights[0, :, 0::2] = 1
    weights[1, :, 1::2] = 1
    thresholds = np.tile(np.arange(row_size) + 0.5, 2)
    populations = {"electrodes": Input(n_electrodes), "rows": LIF(2 * row_size, threshold=thresholds, voltage_decay=0)}
    net = Network(populations, [Dense("electrodes", "rows", weights.reshape(-1, n_electrodes))], "rows")
    with connect(net, "reference") as link:

        def decode(counts):
            up, down = link.step(np.minimum(counts, 1)).reshape(2, row_size)
            return np.count_nonzero(up) - np.count_nonzero(down)

        yield decode


class Game:
    """The loop's function. It keeps the state of the game from tick to tick."""

    def __init__(self, decode, has_feedback, seed):
        self.hits = []
        self.decode = decode
        self.has_feedback = has_feedback
        self.ball_rng, self.feedback_rng = np.random.default_rng(seed).spawn(2)
        self.baseline = 0.0  # the usual push, since one group of electrodes always fires more than the other

    def __call__(self, tick):
        step = tick.index % RALLY_TICKS
        if step == 0:
            self.ball = self.ball_rng.uniform(-1, 1)
            self.paddle = 0.0
        elif step <= FLIGHT_TICKS:
            self.move_paddle(self.decode(tick.counts))

        if step < FLIGHT_TICKS:
            return tick.train(tick.channels[0 if self.ball > self.paddle else 1])
        if step == FLIGHT_TICKS:
            self.hits.append(abs(self.ball - self.paddle) < PADDLE_REACH)
            tick.mark("hit" if self.hits[-1] else "miss", ball=self.ball, paddle=self.paddle)
        return self.feedback(tick, step - FLIGHT_TICKS) if self.has_feedback else None

    def move_paddle(self, push):
        self.paddle = np.clip(self.paddle + PADDLE_STEP * np.sign(push - self.baseline), -1, 1)
        self.baseline += BASELINE_SHARE * (push - self.baseline)

    def feedback(self, tick, ticks_since_flight):
        if self.hits[-1]:
            return tick.train(tick.channels, count=10, hz=100) if ticks_since_flight == 0 else None
        return tick.train(self.feedback_rng.choice(tick.channels)) if ticks_since_flight < FEEDBACK_TICKS else None


def measure(rig, log, has_feedback, decoder=function_decoder, n_rallies=40, seed=0, **options):
    """Let one culture play. Return its share of hits in the second half of the game, less that in the first."""
    settings = {"feedback": has_feedback, "seed": seed}
    with (
        open_bench(rig, log, name="paddle", settings=settings, seed=seed, **options) as bench,
        decoder(len(bench.electrodes)) as decode,
    ):
        game = Game(decode, has_feedback, seed)
        bench.loop(game, seconds=n_rallies * RALLY_TICKS * TICK_S, tick=TICK_S)
    first_half, second_half = np.array_split(game.hits, 2)
    return second_half.mean() - first_half.mean()


def experiment(folder, seed=0, n_cultures=8, n_rallies=40, decoder=function_decoder):
    """Draw half of the cultures for feedback, and compare them with the rest."""
    rng = np.random.default_rng(seed)
    have_feedback = rng.permutation(n_cultures) < n_cultures / 2
    gains = np.empty(n_cultures)
    for i, has_feedback in enumerate(have_feedback):
        log = Path(folder) / f"culture-{i}.jsonl"
        gains[i] = measure("emulator", log, has_feedback, decoder, n_rallies, seed=int(rng.integers(2**31)))
    return compare(gains[have_feedback], gains[~have_feedback])


if __name__ == "__main__":
    logs = tempfile.mkdtemp(prefix="paddle-", dir=".")
    effect = experiment(logs, decoder=network_decoder if "network" in sys.argv[1:] else function_decoder)
    print(f"Gain in the share of hits, feedback less none: {effect}. The logs are in {logs}.")
