"""Pack an integer network into the one array of words that the C runtime steps, and plan its memory.

That array is the *program*, and may stay in flash. The *state* is the array in RAM that changes as it runs.
`runtime/spikerig_layout.h` describes both, and the records here have the same fields in the same order.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spikerig.models.chips import STATE_MAX
from spikerig.models.ir.network import Network
from spikerig.support.arrays import Array, Shape
from spikerig.support.errors import UnsupportedError
from spikerig.targets.board.kinds import KINDS, LATER_FIELDS, Units, as_units
from spikerig.targets.board.merging import Place, merge_layers
from spikerig.targets.board.synapses import Packed, pack_projection, whole_blocks

FORMAT = 0x01424E53
WORD_BYTES = 4
HASH_BYTES = 32
_COUNT_WORDS = 5  # in the header, before the hash
_MAX_SIZE = 2**24  # of a population, since a sparse synapse names its target in 24 bits
_MAX_STATE_WORDS = 2**29
_MAX_PARAMETER = 2**28  # so that sums of them stay below the runtime's mark on a waiting neuron, which is 2^30
_DECAY_UNIT = 2**30
_PARAMETERS = (
    "current_decay",
    "current_bias",
    "voltage_decay",
    "voltage_bias",
    "threshold",
    "reset_voltage",
    "start_voltage",
)


class _PopulationRecord(NamedTuple):
    size: int
    is_input: bool
    emits_spikes: bool
    lowest: int
    highest: int
    rows: int
    n_rows: int
    row_words: int
    n_projections: int = 0
    currents: int = 0
    voltages: int = 0
    waits: int = 0
    parameters: int = 0
    n_sharing: int = 0
    reset: int = 0
    wait_after_spike: int = 0


class _ProjectionRecord(NamedTuple):
    kind: int
    source: int
    delay: int
    source_delays: int
    scale: int
    weights: int
    detail: int


@dataclass(frozen=True, eq=False)
class Program:
    """A packed network.

    Attributes:
        data: The array of words, as little-endian bytes.
        state_bytes: The size of the state.
        net: The network as it is packed, in which some populations may be merged. Their order gives their numbers.
        places: Where each population of the original network is in `net`.
    """

    data: bytes
    state_bytes: int
    net: Network
    places: Mapping[str, Place]

    @property
    def hash(self) -> bytes:
        """The bytes in its header by which a board names this program."""
        start = _COUNT_WORDS * WORD_BYTES
        return self.data[start : start + HASH_BYTES]

    def board_ram(self, is_built_in: bool) -> int:
        """Return the bytes of RAM that it takes on a board, whose firmware adds a byte for each population."""
        working = self.state_bytes + WORD_BYTES * math.ceil(len(self.net.populations) / WORD_BYTES)
        return working if is_built_in else working + len(self.data)


def obstacles(net: Network) -> list[str]:
    """List what in `net` the C runtime cannot run, as clauses."""
    if net.plastic:
        return [f"{each} learns by STDP, and the C runtime's weights are fixed" for each in net.plastic.values()]
    if not net.integer:
        return ["it is a float network, and the C runtime has only integers: quantise it first"]
    parts: list[tuple[str, object]] = [(f"'{name}'", population) for name, population in net.populations.items()]
    parts += [(str(projection), projection) for projection in net.projections]
    reasons = [
        f"{label} is of the kind {type(part).__name__}, which the C runtime lacks"
        for label, part in parts
        if type(part) not in KINDS
    ]
    for name, neurons in net.neurons.items():
        lacking = [field for field in neurons.later_fields_in_use if field not in LATER_FIELDS]
        too_large = [key for key, values in neurons.parameters.items() if np.abs(values).max() > _MAX_PARAMETER]
        reasons += [f"'{name}' has a {field}, which the C runtime lacks" for field in lacking]
        reasons += [f"the {key} of '{name}' is beyond the C runtime's limit of 2^28" for key in too_large]
    for name, population in net.populations.items():
        if population.size > _MAX_SIZE:
            reasons.append(f"'{name}' has {population.size:,} neurons, and the C runtime takes {_MAX_SIZE:,}")
    return reasons


@lru_cache(maxsize=2)
def pack(net: Network) -> Program:
    """Pack `net`, or refuse it with the first of its `obstacles`."""
    if reasons := obstacles(net):
        raise UnsupportedError(f"This network cannot run in C: {reasons[0]}.")
    merged, places = merge_layers(net)
    packer = _Packer(merged)
    data = packer.pack()
    return Program(data, packer.n_state_words * WORD_BYTES, merged, places)


class _Packer:
    """Hands out the words of the program and of the state, as the records are made."""

    def __init__(self, net: Network) -> None:
        self.net = net
        self.numbers = {name: number for number, name in enumerate(net.populations)}
        self.incoming = {
            name: [packed for projection in net.incoming[name] for packed in pack_projection(net, projection)]
            for name in net.populations
        }
        self.units = {name: as_units(neurons) for name, neurons in net.neurons.items()}
        self.n_rows = dict.fromkeys(net.populations, 1)
        for projection in net.projections:
            self.n_rows[projection.source] = max(self.n_rows[projection.source], projection.longest_delay + 1)

        self.n_projections = sum(len(packed) for packed in self.incoming.values())
        header_words = _COUNT_WORDS + HASH_BYTES // WORD_BYTES
        population_words = len(net.populations) * len(_PopulationRecord._fields)
        self.n_words = header_words + population_words + self.n_projections * len(_ProjectionRecord._fields)
        self.arrays: dict[bytes, int] = {}  # what follows the records, with each one's offset

        self.n_state_words = len(net.populations)  # the state begins with a cursor for each population
        # A current with no memory is zero between two updates, so all such populations take turns with one array.
        sizes = [net[name].size for name, units in self.units.items() if not _needs_own_currents(units)]
        self.shared_currents = self._reserve_state(whole_blocks(max(sizes, default=0)))

    def pack(self) -> bytes:
        """Return the program's bytes. After this, `n_state_words` is final."""
        populations = [self._population(name) for name in self.net.populations]
        projections = [self._projection(packed) for name in self.net.populations for packed in self.incoming[name]]
        if self.n_state_words > _MAX_STATE_WORDS:
            raise UnsupportedError("This network cannot run in C: its neurons and delay lines would take over 2 GB.")
        counts = _as_words([FORMAT, self.n_words, self.n_state_words, len(populations), self.n_projections])
        body = _as_words(populations) + _as_words(projections) + b"".join(self.arrays)
        digest = hashlib.sha256(counts + body).digest()
        return counts + digest + body

    def _population(self, name: str) -> _PopulationRecord:
        population = self.net[name]
        size = population.size
        n_rows = self.n_rows[name]
        row_words = math.ceil(size / 32) if population.emits_spikes else size
        rows = self._reserve_state(n_rows * row_words)
        if name not in self.units:
            lowest, highest = map(int, self.net.ranges[name])
            return _PopulationRecord(size, True, population.emits_spikes, lowest, highest, rows, n_rows, row_words)

        units = self.units[name]
        parameters = _parameter_table(units, population.shape)
        row_is_the_voltage = not population.emits_spikes and n_rows == 1
        return _PopulationRecord(
            size,
            is_input=False,
            emits_spikes=population.emits_spikes,
            lowest=units.lowest,
            highest=STATE_MAX,
            rows=rows,
            n_rows=n_rows,
            row_words=row_words,
            n_projections=len(self.incoming[name]),
            currents=self._reserve_state(whole_blocks(size)) if _needs_own_currents(units) else self.shared_currents,
            voltages=rows if row_is_the_voltage else self._reserve_state(size),
            waits=self._reserve_state(size) if units.wait_after_spike else 0,
            parameters=self._store(parameters.astype("<i4")),
            n_sharing=size // len(parameters),
            reset=units.reset,
            wait_after_spike=units.wait_after_spike,
        )

    def _projection(self, packed: Packed) -> _ProjectionRecord:
        detail = packed.detail if isinstance(packed.detail, int) else self._store(packed.detail)
        return _ProjectionRecord(
            kind=packed.layout,
            source=self.numbers[packed.source],
            delay=packed.delay,
            source_delays=0 if packed.source_delays is None else self._store(packed.source_delays),
            scale=packed.scale,
            weights=self._store(packed.weights),
            detail=detail,
        )

    def _reserve_state(self, n_words: int) -> int:
        offset = self.n_state_words
        self.n_state_words += n_words
        return offset

    def _store(self, array: Array) -> int:
        """Add an array to the program, padded to whole words, unless an equal one is there. Return its offset."""
        data = array.tobytes()
        data += bytes(-len(data) % WORD_BYTES)
        if data not in self.arrays:
            self.arrays[data] = self.n_words
            self.n_words += len(data) // WORD_BYTES
        return self.arrays[data]


def _needs_own_currents(units: Units) -> bool:
    """Tell whether the currents carry anything to the next step: their own memory, or the mark of a waiting neuron."""
    return bool(np.any(units.current_decay) or units.wait_after_spike)


def _parameter_table(units: Units, shape: Shape) -> Array:
    """Return the rows of `spikerig_parameters`. Each serves a run of neurons, such as a channel, or a whole layer."""
    # Where the current has no memory, its bias moves to the voltage. That leaves a shared array of currents at zero.
    moved_bias = np.where(units.current_decay == 0, units.current_bias, 0)
    units = units._replace(
        current_bias=units.current_bias - moved_bias,
        voltage_bias=units.voltage_bias + moved_bias,
        current_decay=units.current_decay * _DECAY_UNIT,
        voltage_decay=units.voltage_decay * _DECAY_UNIT,
    )
    columns = [np.broadcast_to(getattr(units, name), shape).ravel() for name in _PARAMETERS]
    table = np.stack(columns, axis=1)
    changes = 1 + np.flatnonzero((table[1:] != table[:-1]).any(axis=1))
    n_sharing = np.gcd.reduce([len(table), *changes])
    return table[::n_sharing]


def _as_words(numbers: object) -> bytes:
    """Return whole numbers, signed or not, as 32-bit words."""
    return np.array(numbers, np.int64).astype("<u4").tobytes()
