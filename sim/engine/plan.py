"""A plan says how the engine will run a network. It is plain data: `paths.py` makes it, and `program.py` obeys it.

A population's *drive* is its weighted input. An *event* is a source neuron that is not zero in a step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum, StrEnum
from typing import NamedTuple

from spikerig.models.ir.projections import Projection


class FastPaths(NamedTuple):
    """Switches for the engine's optional paths. `benchmarks/fast_paths.py` times each of them on and off.

    Attributes:
        dot_products: Whether a stack may compute a convolution of few channels as dot products.
        filters: Whether a leaky graded population may run as a further synaptic current of the neurons that it feeds.
        teams: Whether threads may share one sample of a group, where that pays.
        forced_team_size: A number of threads for every group that can be shared, whether or not that pays.
        lookups: Whether a stack may compute a convolution of few channels by looking up stored sums.

    Example:
        >>> engine = Engine.with_fast_paths(FastPaths(teams=False))
    """

    dot_products: bool = True
    filters: bool = True
    teams: bool = True
    forced_team_size: int | None = None
    lookups: bool = True


ALL_FAST_PATHS = FastPaths()


class Path(StrEnum):
    """The ways in which a population can run."""

    LAYER = "layer"  # by itself, through all steps at once, even if each neuron feeds itself
    JOIN = "join"  # as the sum of its sources, with no update of its own
    STACK = "stack"  # with the other leading layers of an integer network, in one compiled call
    CYCLE = "cycle"  # step by step, in a group with the rest of its cycle
    CIRCUIT = "circuit"  # step by step, in a group with the whole network
    FILTER = "filter"  # in a group, as a synaptic current of the neurons that it feeds


class PathChoice(NamedTuple):
    """The name of a population, the value of the `Path` that it takes, and the reason in whole sentences."""

    population: str
    path: str
    reason: str


class Filter(NamedTuple):
    """A filter's two projections, each of one weight: to itself a step later, and to the neurons that it feeds."""

    leak: Projection
    feed: Projection


class GroupPlan(NamedTuple):
    """Populations that run step by step together: a cycle, or a whole network as a circuit.

    Attributes:
        names: The populations, in the order in which a step updates them. Filters come just before what they feed.
        filters: The populations that run as filters.
        waits: Each static projection inside the group, except the filters' two, and the steps that its spikes wait.
            If its synapses differ in their delays, this is the wait of the quickest.
        in_bulk: Those of the projections that are sent with vector instructions, and not synapse by synapse.
        depth: One more than the longest wait of any synapse.
        plastic: The names of the plastic projections inside the group.
        has_ring: Whether spikes wait in a ring of future drives. Otherwise they wait in a queue.
        skips_quiet_steps: Whether a step only decays the voltages while no spike is on its way.
        shared: The populations whose neurons a team of threads would divide among them.
        team_size: The number of threads that run a sample which has the machine to itself.
    """

    names: Sequence[str]
    filters: Mapping[str, Filter]
    waits: Mapping[Projection, int]
    in_bulk: Sequence[Projection]
    depth: int
    plastic: Sequence[str]
    has_ring: bool
    skips_quiet_steps: bool
    shared: Sequence[str]
    team_size: int


class Operation(IntEnum):
    """How a population in a stack gets its drive."""

    INPUT = 0  # it is the network's input, and has none
    GATHER = 1  # a convolution or a dense layer, computed from its source's events
    DOT_PRODUCTS = 2  # a convolution, computed as dense dot products
    SUM = 3  # the weighted sum of two earlier layers
    JOIN = 4  # the plain sum of two earlier layers, which it emits as it is
    DEPTHWISE = 5  # a convolution in which each channel sees only itself, such as a pool
    LOOKUPS = 6  # a convolution, computed by looking up the stored sums of patterns of spikes


class Stage(NamedTuple):
    """One layer, one join, or one cycle. Only a cycle has a `group`.

    A layer's `feedback` is the projections by which each of its neurons drives itself in the next step.
    """

    path: Path
    names: Sequence[str]
    group: GroupPlan | None = None
    feedback: Sequence[Projection] = ()


class Plan(NamedTuple):
    """How a network runs: either as one circuit, or as a stack, which may be empty, and then stage by stage.

    Attributes:
        choices: The path of each population that is not an input, and the reason.
        circuit: The group of all populations, if the network runs as one.
        stack: The input and the layers of the stack, in order, each with its operation.
        stages: The remaining populations, with sources before targets.
    """

    choices: Sequence[PathChoice]
    circuit: GroupPlan | None
    stack: Mapping[str, Operation]
    stages: Sequence[Stage]
