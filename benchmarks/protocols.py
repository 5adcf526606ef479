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
    """Each reward moves the two cues' pathways further to the electrodes that push the paddle the right way."""

    CUES = ("22", "27")  # the built-in rig's electrodes for "above" and "below"
    N_REWARDS = 16  # after which nothing of the first pathways is left
    last_pulse = -np.inf
    n_fast_pulses = 0

    def stimulate(self, time, electrode, charge_nc):
        if culture.ELECTRODES[electrode] == self.CUES[0]:
            if time - self.last_pulse < FAST_S:
                self.learn()
            self.last_pulse = time
        super().stimulate(time, electrode, charge_nc)

    def learn(self):
        if not self.n_fast_pulses:
            self.first_coupling = self._coupling.copy()
        self.n_fast_pulses += 1
        progress = min(self.n_fast_pulses / 9 / self.N_REWARDS, 1) ** 4  # slow at first, so that the halves differ
        cells = np.arange(self._coupling.shape[1])
        electrode_of_cell = cells * len(culture.ELECTRODES) // len(cells)
        for parity, name in enumerate(self.CUES):
            cue = culture.ELECTRODES.index(name)
            learned = np.where(electrode_of_cell % 2 == parity, self.traits.shock, 0)
            self._coupling[cue] = (1 - progress) * self.first_coupling[cue] + progress * learned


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
