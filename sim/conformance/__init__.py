"""Run a network on the engine and on other backends, and say whether every spike is the same.

A *peer* is what the engine is compared with: another backend, or a recording. `conform` cuts the input into *pieces*
of whole samples (`tally`), and checks each piece on each peer (`check`, `comparison`). After a mismatch, it looks for
the population at fault (`diagnosis`). The outcome is a `Report` (`verdicts`).
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from spikerig.models.ir.network import Network
from spikerig.sim.backend import Backend, Trace, bytes_of, find_backend, installed_backends
from spikerig.sim.conformance.agreement import AgreementCounter, as_lengths, origin_of
from spikerig.sim.conformance.evidence import Subject, engine_version, version_of
from spikerig.sim.conformance.tally import NO_LABEL, Entry, Tally
from spikerig.sim.conformance.verdicts import Report, Result
from spikerig.sim.engine import Engine
from spikerig.sim.recording import Recording
from spikerig.sim.signals import Inputs, random_inputs
from spikerig.sim.streaming import Job
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.errors import InputError

# A backend or its name, or a recording or its file.
Peer: TypeAlias = str | os.PathLike[str] | Backend | Recording

PIECE = 2**30  # bytes of a recording with voltages. It is large, since a peer builds the network anew for each piece
_RANDOM_SAMPLES = 4


def conform(
    net: Network,
    inputs: Inputs | None = None,
    against: Peer | Iterable[Peer] = ("lava", "brian2", "nest"),
    *,
    labels: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    original: Network | None = None,
    min_agreement: float | None = None,
    calibrated: bool = False,
    voltages: bool = False,
    seed: int = 0,
) -> Report:
    """Compare every population of `net` on the engine with each peer.

    Args:
        net: The network.
        inputs: Its input, as for `spikerig.run`. Without any, some is drawn from the input populations' ranges.
        against: One peer or several: backends, their names, recordings, or `.npz` files.
        labels: Each sample's class. With them, the report gives the accuracy at each stage, by the network's readout
            rule. By the rule "each" they may be (samples, steps), where -1 marks a step with no label.
        lengths: Each sample's own number of steps, if `inputs` are padded. Its answer is read from those alone.
        original: The float network that `net` was quantised from. With it, the report shows what quantising changed,
            and how often the two networks give the same answer.
        min_agreement: The least share of equal answers with which `net` conforms. It needs `original`.
        calibrated: Whether `net` was calibrated on `inputs`. The report then says that they are not held out.
        voltages: Whether to compare voltages too. A peer that does not give them then fails.
        seed: Fixes the random input, and the neurons that are sampled where the network is too big for a peer.

    Example:
        >>> report = spikerig.conform(net, images, against=["lava", "brian2"])
        >>> assert report.conforms, report
    """
    if isinstance(against, str | os.PathLike | Backend | Recording):
        against = [against]
    peers = [_open(peer) for peer in against]
    if not peers:
        raise InputError("There is nothing to compare with: name a backend or a recording.")
    if min_agreement is not None and original is None:
        raise InputError("A minimum agreement needs the float network too: pass it as original=.")
    agreement = None
    if original is not None:
        agreement = AgreementCounter(original, net, origin_of(inputs, calibrated), min_agreement)
    notes = []
    if inputs is None:
        inputs = random_inputs(net, _RANDOM_SAMPLES, seed)
        notes.append(f"The input is random, drawn from the declared range with seed {seed}.")
    if voltages and not net.with_voltage:
        notes.append("The network has no spiking neurons, so it has no voltages to compare.")
    for name, peer in peers:
        if isinstance(peer, Recording) and peer.backend == Engine.name:
            notes.append(f"The recording '{name}' is the engine's own, so it says nothing about any other target.")

    job = Job(net, inputs, Engine(), "all")
    lengths = as_lengths(lengths, job)
    classes = None if labels is None else _as_labels(labels, job, lengths)
    entries = [_entry(name, peer, job) for name, peer in peers]
    tally = Tally(job, entries, original, agreement, voltages, seed)
    samples_at_once = max(PIECE // bytes_of(net, net.populations, True, job.n_steps), 1)
    for first in progress.track(range(0, job.n_samples, samples_at_once), "Comparing"):
        samples = slice(first, first + samples_at_once)
        tally.add(samples, lengths[samples])

    if silent := [name for name in net.neurons if name not in tally.active]:
        notes.append(f"Silent on this input, so hardly tested: {', '.join(silent)}.")
    if original is not None and (folded := [name for name in original.neurons if name not in net.neurons]):
        notes.append(f"Quantising merged these into the populations that they drive: {', '.join(folded)}.")
    return Report(
        results=[entry.result for entry in entries],
        samples=job.n_samples,
        steps=job.n_steps,
        neurons=sum(population.size for population in net.neurons.values()),
        notes=notes,
        scores=[] if classes is None else tally.scores(classes),
        quantization=tally.losses(),
        excerpts=tally.excerpts,
        readout=net.readout,
        agreement=agreement.result() if agreement else None,
        subject=Subject.of(net, job.digest()),
        versions=_versions(entries),
    )


def _versions(entries: Iterable[Entry]) -> dict[str, str]:
    """Name the software behind the engine, and behind each peer that was available."""
    versions = {}
    for entry in entries:
        if not isinstance(entry.peer, Backend):
            versions[entry.name] = "a recording, which does not store the version that made it"
        elif entry.result.verdict != "unavailable":
            versions[entry.name] = version_of(entry.peer)
    engine = engine_version()
    return engine | {name: version for name, version in versions.items() if name not in engine}


def _open(peer: Peer) -> tuple[str, Backend | Recording]:
    """Return a peer's name in the report, and the backend or the recording that it stands for."""
    if isinstance(peer, Recording):
        return peer.backend or "recording", peer
    if isinstance(peer, Backend):
        return peer.name, peer
    name = os.fspath(peer)
    is_backend = isinstance(peer, str) and name.partition(":")[0] in installed_backends()
    looks_like_a_file = bool(Path(name).suffix) or Path(name).is_file()
    if looks_like_a_file and not is_backend:
        return name, Recording.load(name)
    return name, find_backend(name)


def _as_labels(labels: ArrayLike, job: Job, lengths: Array) -> Array:
    """Return one label for each answer. By the rule "each", a sample's holds at every step."""
    labels = np.asarray(labels)
    classes = np.arange(job.net[job.net.output].size)
    for_each_step = (job.n_samples, job.n_steps)
    answers_each_step = job.net.readout == "each"
    if labels.shape == (job.n_samples,) and np.isin(labels, classes).all():
        return np.repeat(labels, lengths) if answers_each_step else labels
    if labels.shape != for_each_step or not np.isin(labels, [NO_LABEL, *classes]).all():
        or_by_step = f" Or give one for each step, as {for_each_step}, with -1 for none." if answers_each_step else ""
        raise InputError(f"The labels must be {job.n_samples} class numbers, each from 0 to {classes[-1]}.{or_by_step}")
    if not answers_each_step:
        raise InputError(
            f"Labels for each step need the readout rule 'each', but the network's is '{job.net.readout}'."
        )
    of_own_steps: Array = labels[np.arange(job.n_steps) < lengths[:, None]]
    if (of_own_steps == NO_LABEL).all():
        raise InputError("No step of these samples has a label.")
    return of_own_steps


def _entry(name: str, peer: Backend | Recording, job: Job) -> Entry:
    """Enter a peer in the check. A recording must cover exactly the job's samples and steps."""
    if isinstance(peer, Backend):
        return Entry(name, peer, Result(name, "silent", ""))
    notes = _compare_hashes(name, peer, job)
    activity = {key: x for key, x in peer.activity.items() if key not in job.net.inputs}
    trace = Trace(activity, dict(peer.voltages), peer.weights)
    _check_extent(name, trace, job)
    return Entry(name, trace, Result(name, "silent", "", notes=notes))


def _compare_hashes(name: str, recording: Recording, job: Job) -> list[str]:
    """Refuse a recording of the same network on other input. Return a note if it is of another network."""
    if not recording.hashes:
        return []
    network_hash, input_hash = recording.hashes
    is_same_input = input_hash == job.digest()
    if network_hash != job.net.digest:
        also = "" if is_same_input else ", and on another input or another encoding of it"
        return [f"By its hashes, it was recorded from another network{also}."]
    if not is_same_input:
        raise InputError(f"{name} was recorded on another input: give the same input, and the same limit.")
    return []


def _check_extent(name: str, trace: Trace, job: Job) -> None:
    """Refuse a recording that has another number of samples or steps than the job."""
    over_time = [*trace.activity.items(), *trace.voltages.items()]
    wrong = [(key, x) for key, x in over_time if x.shape[:2] != (job.n_samples, job.n_steps)]
    wrong += [(key, x) for key, x in trace.weights.items() if x.shape[:1] != (job.n_samples,)]
    if wrong:
        key, x = wrong[0]
        raise InputError(
            f"{name}: '{key}' has shape {x.shape}, but this run has {job.n_samples} samples of {job.n_steps} steps."
        )
