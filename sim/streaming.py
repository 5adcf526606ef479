"""Run a job of any size in pieces, so that its memory does not grow with its samples or its steps."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from spikerig.models.ir.network import Network
from spikerig.sim import recording, signals
from spikerig.sim.backend import Backend, Trace, bytes_of, check_memory, find_backend, recorded_names, unlearned
from spikerig.sim.signals import Inputs, Signals
from spikerig.sim.stepping import SteppingBackend
from spikerig.support import progress
from spikerig.support.arrays import Array
from spikerig.support.files import Spool, check_space, scratch_folder

PIECE = 2**26  # bytes that one piece may take, for its input, its delay lines and its recording together
_INPUT_VALUE_BYTES = 4


class Piece(NamedTuple):
    """What was recorded of some samples and steps. Learned weights come with a sample's last steps."""

    samples: slice
    steps: slice
    trace: Trace


class Job:
    """A run that is checked and ready. It takes the arguments of `spikerig.run`.

    Iterating over it runs it, and gives its pieces. A piece is several whole samples or else some steps of one
    sample, so appending the pieces in order gives the whole recording in C order.
    """

    def __init__(
        self,
        net: Network,
        inputs: Inputs,
        target: str | Backend = "engine",
        record: str | Iterable[str] = (),
        voltages: bool = False,
    ) -> None:
        self.net = net
        self.backend = find_backend(target)
        self.voltages = voltages
        self.names = recorded_names(net, record)
        self.inputs = signals.shaped(net, inputs)
        signals.check_units(net, self.inputs)
        self.n_samples, self.n_steps = signals.extent(self.inputs)
        self.backend.check(net)

        self._recording_bytes = bytes_of(net, self.names, voltages, self.n_steps)  # of one sample
        input_bytes = self.n_steps * sum(_INPUT_VALUE_BYTES * port.size for port in net.inputs.values())
        sample_bytes = input_bytes + self._recording_bytes
        self._samples_at_once = max(PIECE // (sample_bytes + delay_line_bytes(net)), 1)
        self._steps_at_once = max(PIECE * self.n_steps // sample_bytes, 1)

    def __iter__(self) -> Iterator[Piece]:
        for samples in progress.track(_slices(self.n_samples, self._samples_at_once), "Running"):
            first_step = 0
            for trace in self._run(samples):
                _, n_steps = signals.extent(trace.activity)
                steps = slice(first_step, first_step + n_steps)
                if steps.stop == self.n_steps:
                    self.backend.refuse(unlearned(self.net, trace))
                yield Piece(samples, steps, trace)
                first_step = steps.stop

    def digest(self) -> str:
        """Return what `signals.digest` gives for the encoded input, without holding all of that in memory."""
        sha = hashlib.sha256()
        for name, x in sorted(self.inputs.items()):
            sha.update(repr(x.shape).encode())
            for samples in _slices(self.n_samples, self._samples_at_once):
                for steps in _slices(self.n_steps, self._steps_at_once):
                    sha.update(signals.encode_port(self.net, name, x[samples, steps]).tobytes())
        return sha.hexdigest()

    def saved(self, path: Path) -> Iterator[Piece]:
        """Yield the pieces, appending each array to its temporary file. After the last piece, write the recording."""
        folder = scratch_folder(path)
        check_space(folder, self.n_samples * self._recording_bytes)
        spools: dict[str, Spool] = {}
        with ExitStack() as stack:
            for piece in self:
                for name, x in recording.members(*piece.trace).items():
                    if name not in spools:
                        file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                        spools[name] = Spool(file, self._whole_shape(name, x), x.dtype)
                    spools[name].append(x)
                yield piece
            hashes = (self.net.digest, self.digest())
            recording.write(path, spools, self.net.output, self.backend.name, hashes, self.net.readout)

    def _whole_shape(self, name: str, piece: Array) -> tuple[int, ...]:
        if name.endswith(recording.WEIGHTS):  # learned weights have no axis of steps
            return (self.n_samples, *piece.shape[1:])
        return (self.n_samples, self.n_steps, *piece.shape[2:])

    def _run(self, samples: slice) -> Iterator[Trace]:
        """Run some samples: a window of steps at a time if they are long and the backend can, or else whole."""
        if self.n_steps > self._steps_at_once and isinstance(self.backend, SteppingBackend):
            windows = (self._encoded(samples, steps) for steps in _slices(self.n_steps, self._steps_at_once))
            yield from self.backend.run_in_pieces(self.net, windows, self.n_steps, self.names, self.voltages)
        else:
            check_memory(self.net, {name: x[samples] for name, x in self.inputs.items()}, self.names, self.voltages)
            yield self.backend.run(self.net, self._encoded(samples, slice(None)), self.names, self.voltages)

    def _encoded(self, samples: slice, steps: slice) -> Signals:
        return {name: signals.encode_port(self.net, name, x[samples, steps]) for name, x in self.inputs.items()}


def _slices(total: int, at_once: int) -> list[slice]:
    """Cut the numbers up to `total` into runs of `at_once`."""
    return [slice(first, min(first + at_once, total)) for first in range(0, total, at_once)]


def delay_line_bytes(net: Network) -> int:
    """Return the memory in which a backend keeps one sample's delayed activity, at 8 bytes for each value."""
    longest: dict[str, int] = {}
    for projection in net.projections:
        longest[projection.source] = max(longest.get(projection.source, 0), projection.longest_delay)
    return sum(8 * net[name].size * delay for name, delay in longest.items())


def stream(
    net: Network,
    inputs: Inputs,
    target: str | Backend = "engine",
    record: str | Iterable[str] = (),
    voltages: bool = False,
) -> Iterator[Piece]:
    """Run a network as `spikerig.run` does, with the same arguments, but yield the recording in pieces of about 64 MB.

    Only a backend that can step, such as the engine, cuts one long sample into several pieces.

    Example:
        >>> for samples, steps, trace in spikerig.stream(net, x, record="all"):
        ...     n_spikes += trace.activity["hidden"].sum()
    """
    return iter(Job(net, inputs, target, record, voltages))
