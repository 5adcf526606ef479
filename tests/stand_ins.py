"""Small files that stand in for those which the manual's examples take from the reader, such as `model.snn`."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

import nir
import numpy as np
import pandas as pd
from manual import ROOT, run
from PIL import Image
from recordings import PITCHES, tone, write_sound, write_tones
from sklearn.datasets import load_digits, load_iris

import spikerig
from spikerig import LIF, Dense, Input, Network
from spikerig.host.data.sweeps import save_sweeps

SPEAKERS = ("jackson", "ann", "bob", "cy", "di")


class StandIns:
    """Makes each file when an example first names it, and gives every page a copy of its own."""

    def __init__(self, store, run_folder):
        self.store = store
        self.run_folder = run_folder
        self.makers = {
            ("runs/words", "runs/sounds"): self.sound_run,
            ("runs/?",): self.picture_run,
            ("imported.snn",): self.float_network,
            ("*.snn",): self.picture_network,
            ("*.nir",): self.nir_graph,
            ("spoken_digits", "sounds"): self.sounds,
            ("*.wav", "*.flac"): self.sound,
            ("photos",): self.pictures,
            ("my_data.npz",): self.picture_arrays,
            ("words.npz", "letters.npz", "ecg.npz"): self.sequences,
            ("x.npy",): self.picture_input,
            ("iris.csv",): self.iris,
            ("visits.xlsx",): self.visits,
            ("loop.jsonl",): self.log,
            ("spikes.csv",): self.spike_table,
            ("spikes.csv.gz",): self.spike_table_in_ms,
            ("electrodes.csv",): self.positions,
            ("*_spike_list.csv",): self.axion_list,
            ("*.uai",): self.factor_graph,
            ("*.evid",): self.evidence,
            ("*.alist",): self.code,
            ("llr.npy",): self.likelihoods,
            ("examples/*",): self.example,
        }

    def provide(self, name):
        """Put a stand-in in the current folder, if `name` has one and is not there yet."""
        name = name.rstrip("/")
        for patterns, make in self.makers.items():
            if any(fnmatch(name, pattern) for pattern in patterns) and not Path(name).exists():
                original = self._made(make, Path(name).name)
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                copy = shutil.copytree if original.is_dir() else shutil.copy
                copy(original, name)

    def _made(self, make, name):
        path = self.store / name
        if not path.exists():
            make(path)
        return path

    def picture_run(self, path):
        shutil.copytree(self.run_folder, path)

    def picture_network(self, path):
        spikerig.load(self.run_folder).save(path)

    def float_network(self, path):
        shutil.copy(self.run_folder / "float.snn", path)

    def sound_run(self, path):
        spikerig.train(self._made(self.sounds, "sounds"), path, model="rsnn", width=8, layers=1, epochs=1)

    def nir_graph(self, path):
        with np.load(self._made(self.sequences, "words.npz")) as data:
            n_channels = data["x"].shape[-1]
        weights = np.random.default_rng(0).normal(0.2, 0.3, (4, n_channels))
        ones = np.ones(4)
        neurons = nir.LIF(tau=1e-3 * ones, r=10 * ones, v_leak=0 * ones, v_threshold=ones)
        nir.write(path, nir.NIRGraph.from_list(nir.Linear(weights), neurons))

    def sounds(self, path):
        write_tones(path, SPEAKERS, takes=range(4))

    def sound(self, path):
        write_sound(path, tone(PITCHES["high"]))

    def pictures(self, path):
        digits = load_digits()
        for index in range(200):
            folder = path / str(digits.target[index])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(digits.images[index].astype("uint8")).save(folder / f"{index}.png")

    def picture_arrays(self, path):
        digits = load_digits()
        np.savez(path, x=digits.images[:200, None], y=digits.target[:200])

    def picture_input(self, path):
        np.save(path, load_digits().images[:2, None])

    def sequences(self, path):
        save_sweeps(path, n_samples=100)
        with np.load(path) as data:
            arrays = dict(data)
        np.savez(path, **arrays, patient=np.arange(100) // 20)

    def iris(self, path):
        load_iris(as_frame=True).frame.rename(columns={"target": "species"}).to_csv(path, index=False)

    def visits(self, path):
        weight, age, noise = np.random.default_rng(0).normal(size=(3, 60))
        columns = {"patient": np.arange(60) // 5, "weight": weight, "age": age, "pressure": weight + age + noise}
        pd.DataFrame(columns).to_excel(path, index=False)

    def log(self, path):
        net = path.with_name("relay.snn")
        Network({"in": Input(64), "out": LIF(8)}, [Dense("in", "out", np.zeros((8, 64)))], "out").save(net)
        run(["spikerig", "mea", "loop", str(net), "--seconds", "1", "--log", str(path)])

    def spike_table(self, path):
        pd.DataFrame({"time": np.arange(200) / 20, "channel": np.arange(200) % 4}).to_csv(path, index=False)

    def spike_table_in_ms(self, path):
        pd.DataFrame({"time": np.arange(200) * 50, "channel": np.arange(200) % 4}).to_csv(path, index=False)

    def positions(self, path):
        pd.DataFrame({"channel": range(4), "x": [0, 0, 200, 200], "y": [0, 200, 0, 200]}).to_csv(path, index=False)

    def axion_list(self, path):
        rows = [f",,{index / 20},D2_1{1 + index % 4},0.02\n" for index in range(200)]
        path.write_text("Investigator,,Time (s),Electrode,Amplitude(mV)\n" + "".join(rows))

    def factor_graph(self, path):
        path.write_text("MARKOV\n2\n2 2\n1\n2 0 1\n4\n3 1 1 3\n")

    def evidence(self, path):
        path.write_text("1 0 1\n")

    def code(self, path):
        path.write_text("3 2\n2 2\n1 2 1\n2 2\n1 0\n1 2\n2 0\n1 2\n2 3\n")  # one bit, sent three times

    def likelihoods(self, path):
        np.save(path, [[2.0, -0.5, 1.5]])

    def example(self, path):
        shutil.copy(ROOT / "examples" / path.name, path)
