"""How often do the example protocols report an effect: on the emulator, and on cultures in which one is planted?

    python benchmarks/protocols.py tetanus --seeds 40
    python benchmarks/protocols.py paddle --seeds 10 --planted

A planted culture is the emulator's, with one rule by which stimulation changes it. The rules are not models of biology.
"""

import argparse
import contextlib
import io
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from spikerig.targets.mea import culture

EXAMPLES = Path(__file__).parent.parent / "examples"
FAST_S = 0.015  # pulses that are closer than this belong to a tetanus, or to the paddle game's reward


class Potentiating(culture.Culture):
    """Each pulse of a tetanus strengthens its electrode's pathway by 1 %."""

    last_pulse = -np.inf

    def stimulate(self, time, electrode, charge_nc):
        if time - self.last_pulse < FAST_S:
            self._coupling[electrode] *= 1.01
        self.last_pulse = time
        super().stimulate(time, electrode, charge_nc)


class Rewarded(culture.Culture):
    """At first it cannot tell the two cues apart. After some rewards, each cue pushes the paddle the right way."""

    CUES = (culture.ELECTRODES.index("22"), culture.ELECTRODES.index("27"))  # the built-in rig's "above" and "below"
    N_REWARDS = 8
    FAST_PULSES_IN_A_REWARD = 9

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._coupling[self.CUES[1]] = self._coupling[self.CUES[0]]
        self.last_pulse = -np.inf
        self.n_fast_pulses = 0

    def stimulate(self, time, electrode, charge_nc):
        if electrode == self.CUES[0]:
            self.n_fast_pulses += time - self.last_pulse < FAST_S
            self.last_pulse = time
            if self.n_fast_pulses == self.N_REWARDS * self.FAST_PULSES_IN_A_REWARD:
                self.learn()
        super().stimulate(time, electrode, charge_nc)

    def learn(self):
        cells = np.arange(self._coupling.shape[1])
        electrode_of_cell = cells * len(culture.ELECTRODES) // len(cells)
        for parity, cue in enumerate(self.CUES):
            self._coupling[cue] = np.where(electrode_of_cell % 2 == parity, self.traits.shock, 0)


class QuietedInBursts(culture.Culture):
    """A pulse that falls within a burst lowers every cell's spontaneous input by 20 %."""

    last_burst = -np.inf
    last_pulse = -np.inf

    def advance(self, time):
        times, electrodes = super().advance(time)
        recent = electrodes[times > time - 0.05]
        if len(set(recent)) >= 12:
            self.last_burst = time
        return times, electrodes

    def stimulate(self, time, electrode, charge_nc):
        if time > self.last_pulse and time - self.last_burst < 0.05:
            self._kick_hz *= 0.8
        self.last_pulse = time
        super().stimulate(time, electrode, charge_nc)


PLANTED = {"tetanus": Potentiating, "paddle": Rewarded, "yoked_bursts": QuietedInBursts}


def run_example(name, folder, seed, is_planted, decoder=None, **sizes):
    """Run the experiment of the example with this `name`, and return its effect."""
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    if decoder:
        sizes["decoder"] = example[f"{decoder}_decoder"]
    kind = PLANTED[name] if is_planted else culture.Culture
    with mock.patch.object(culture, "Culture", kind), contextlib.redirect_stderr(io.StringIO()):
        return example["experiment"](folder, seed, **sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("example", choices=PLANTED)
    parser.add_argument("--seeds", type=int, default=40, help="how many, from 0")
    parser.add_argument("--planted", action="store_true")
    parser.add_argument("--decoder", choices=["function", "network"], help="for the paddle game")
    options = parser.parse_args()
    n_found = 0
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            effect = run_example(options.example, folder, seed, options.planted, options.decoder)
        n_found += effect.is_found
        print(f"Seed {seed}: {effect}", flush=True)
    print(f"An effect was reported for {n_found} of {options.seeds} seeds.")


if __name__ == "__main__":
    main()
