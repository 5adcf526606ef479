"""Small sounds and event recordings, written as users have them, and networks that can tell them apart."""

import numpy as np
import soundfile

from spikerig import LIF, Dense, Input, Integrator, Network
from spikerig.models.encoders import LogMel

PITCHES = {"high": 2500, "low": 300}  # in hertz, by class
TONIC = np.dtype([("x", int), ("y", int), ("t", int), ("p", int)])


def tone(pitch, seconds=0.3, rate=8000):
    """A note that swells and fades, with one overtone."""
    time = np.arange(round(seconds * rate)) / rate
    swell = np.sin(np.pi * time / seconds) ** 2
    return swell * (0.5 * np.sin(2 * np.pi * pitch * time) + 0.1 * np.sin(2 * np.pi * 1.3 * pitch * time))


def write_sound(path, values, rate=8000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, values, rate, **options)
    return path


def write_tones(root, speakers=("ann", "bob", "cy", "di", "ed"), takes=range(2)):
    """Class folders of files such as low/low_ann_0.wav, no two of which are alike."""
    for name, pitch in PITCHES.items():
        for speaker in speakers:
            for take in takes:
                values = tone(pitch + ord(speaker[0]) * 7 % 50, seconds=0.1 + 0.07 * take)
                write_sound(root / name / f"{name}_{speaker}_{take}.wav", values)
    return root


def pitch_network(readout="sum"):
    """Weighs the upper bands against the lower. Its bias favours "low" in silence, so padding would change answers."""
    upper = np.arange(32) >= 16
    populations = {
        "in": Input(32, kind="values", high=255, scale=1 / 255, counts=True),
        "hidden": LIF(2, threshold=1.0, voltage_decay=0.5),
        "out": Integrator(2, voltage_decay=0.0, voltage_bias=[0, 0.1]),
    }
    projections = [Dense("in", "hidden", np.stack([upper, ~upper]) * 0.5), Dense("hidden", "out", np.eye(2))]
    return Network(populations, projections, "out", classes=list(PITCHES), readout=readout, encoder=LogMel())


def tonic_events(rows):
    """Events from rows of (x, y, t, p)."""
    return np.array([tuple(row) for row in rows], TONIC)


def write_nmnist(path, rows):
    """Write rows of (x, y, t, p) in 5 bytes each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(bytes([x, y]) + (p << 23 | t).to_bytes(3, "big") for x, y, t, p in rows))
    return path
