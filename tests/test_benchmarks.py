"""The benchmark behind `make gpu` reaches into the trainer, so it is run here at a toy size. No time is judged."""

import importlib
from pathlib import Path


def test_the_training_benchmark_still_runs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    training = importlib.import_module("training")
    monkeypatch.setattr(training, "seconds", lambda job, **_: (job(), 1.0)[1])
    monkeypatch.setattr(training, "in_turns", lambda *jobs: list(map(training.seconds, jobs)))
    rows = [*training.steps("sew-tiny", 4), *training.generation("sew-tiny", 4, n_generations=1)]
    assert len(rows) == 4 + training.HAS_BF16  # it exits if the two first losses differ


def test_the_recurrent_model_has_the_gradients_of_snntorch_and_spikingjelly(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    sequences = importlib.import_module("sequences")
    monkeypatch.setattr(sequences, "GRADIENT_TOLERANCE", 1e-3)
    monkeypatch.setattr(sequences, "seconds", lambda job, **_: (job(), 1.0)[1])
    monkeypatch.setattr(sequences, "in_turns", lambda *jobs: list(map(sequences.seconds, jobs)))
    assert len(list(sequences.steps("ECGs", sequences.like_ecgs(n_steps=20)))) == 3  # it exits if they differ
