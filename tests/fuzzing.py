"""Families of random networks, each shaped for some paths of the engine, and a way to see which paths ran."""

from dataclasses import replace

import numpy as np
from networks import random_network

import spikerig
from spikerig import LIF, STDP, Conv, Delayed, Dense, Graded, Input, Integrator, Network, OneToOne, Sparse
from spikerig.sim.engine import dots, gather, groups, packing, program, teams
from spikerig.sim.engine.plan import Operation


def mixed(rng):
    """A few small populations, with any neurons and any static projections between them."""
    return maybe_quantised(random_network(int(rng.integers(2**32))), rng)


def temporal(rng, stock_lava=False):
    """Like `mixed`, with integrators, adaptation, late resets, start voltages and a delay for each synapse.

    A third are float, and a third are quantised. The quantiser rewrites some of those parts, so the last third are
    rounded to integers as they are. With `stock_lava`, they are all left to the quantiser.
    """
    net = random_network(int(rng.integers(2**32)), stock_lava)
    populations = {name: with_more_memory(population, rng) for name, population in net.populations.items()}
    projections = [with_synaptic_delays(net, projection, rng) for projection in net.projections]
    if rng.random() < 0.3:
        name = str(rng.choice(list(net.spiking)))
        populations["adaptation"] = Integrator(net[name].shape, voltage_decay=rng.uniform(0.5, 0.95))
        projections.append(OneToOne(name, "adaptation", rng.uniform(0.1, 0.5)))
        projections.append(OneToOne("adaptation", name, -1, delay=2 if stock_lava else 1))
    output = net.output
    if rng.random() < 0.5:
        output = "readout"
        populations[output] = random_integrator((3,), rng, voltage_decay=rng.choice([1, rng.uniform(0.5, 1)]))
        projections.append(Dense(net.output, output, rng.normal(0, 0.5, (3, net[net.output].size))))
    net = Network(populations, projections, output, readout=str(rng.choice(["sum", "max", "last", "each"])))
    if not stock_lava and rng.random() < 1 / 3:
        return maybe_rounded(net)
    return maybe_quantised(net, rng)


def shared_or_each(shape, rng, low, high):
    """Draw a parameter that is zero, or one number, or a number for each neuron."""
    return 0 if rng.random() < 0.4 else rng.uniform(low, high, shape if rng.random() < 0.4 else ())


def random_integrator(shape, rng, voltage_decay):
    return Integrator(
        shape,
        voltage_decay=voltage_decay,
        current_decay=shared_or_each(shape, rng, 0.1, 0.7),
        voltage_bias=shared_or_each(shape, rng, -0.2, 0.2),
        current_bias=shared_or_each(shape, rng, -0.1, 0.1),
        start_voltage=shared_or_each(shape, rng, -1, 1),
    )


def with_more_memory(population, rng):
    """By chance, turn graded units into integrators, and give LIF neurons a start voltage or a late reset."""
    shape = population.shape
    if isinstance(population, Graded) and rng.random() < 0.7:
        return random_integrator(shape, rng, voltage_decay=shared_or_each(shape, rng, 0.2, 0.9))
    if not isinstance(population, LIF):
        return population
    if rng.random() < 0.4:
        population = replace(population, reset="subtract", reset_voltage=0, refractory=0, reset_delay=True)
    if rng.random() < 0.5:
        population = replace(population, start_voltage=shared_or_each(shape, rng, -1, 2))  # it may be over threshold
    return population


def with_synaptic_delays(net, projection, rng):
    """By chance, give each synapse of a projection a delay of its own, which is at least the projection's."""
    if isinstance(projection, Conv) or rng.random() < 0.5:
        return projection
    weight = net.matrix(projection).toarray()
    delays = projection.delay + rng.integers(0, rng.choice([2, 4, 9]), weight.shape)
    if not weight.any():
        return projection
    return Delayed.from_dense(projection.source, projection.target, weight, delays)


def maybe_rounded(net, gain=64):
    """Round a network to integers, and keep its structure. It stays float if the integers could overflow."""
    populations = dict(net.populations)
    for name, neurons in net.neurons.items():
        fields = {"inclusive": False} if isinstance(neurons, LIF) else {}
        for key, values in neurons.parameters.items():
            fields[key] = np.rint(values * 4096) / 4096 if key.endswith("decay") else np.rint(values * gain)
        populations[name] = replace(neurons, **fields)
    projections = []
    for projection in net.projections:
        has_gain_already = projection.source in net.neurons and not net[projection.source].emits_spikes
        projections.append(replace(projection, weight=np.rint(projection.weight * (1 if has_gain_already else gain))))
    try:
        return replace(net, populations=populations, projections=projections, integer=True)
    except spikerig.InputError:
        return net


def later_parts(net):
    """Name the parts of `temporal` that a network has."""
    parts = {type(part).__name__ for part in [*net.neurons.values(), *net.projections]} & {"Integrator", "Delayed"}
    return parts | {field for neurons in net.neurons.values() for field in neurons.later_fields_in_use}


def residual(rng):
    """An integer network like a SEW ResNet: convolutions and joins, then pooling and a readout."""
    populations = {"in": Input((rng.integers(1, 4), *rng.integers(3, 7, 2)), kind="values", high=rng.choice([1, 9]))}
    projections = []

    def convolve(source, name, channels, stride=1):
        shape = populations[source].shape
        size = rng.choice([1, 3])
        weight = rng.integers(-6, 9, (channels, shape[0], size, size))
        conv = Conv(source, name, weight, stride=stride, padding=size // 2, exponent=rng.integers(0, 3))
        projections.append(conv)
        scale = int(3 * np.sqrt(weight[0].size)) << conv.exponent
        populations[name] = LIF(
            conv.output_shape(shape),
            threshold=rng.integers(scale, 3 * scale, (channels, 1, 1)),
            voltage_bias=rng.integers(-1, scale, (channels, 1, 1)),
            voltage_decay=rng.choice([1, 1, 0.5]),
            current_decay=rng.choice([0, 0, 0.25]),
            refractory=rng.choice([0, 0, 0, 1]),
            reset=rng.choice(["value", "value", "subtract"]),
        )

    last = "stem"
    convolve("in", last, rng.choice([5, 16, 16, 32]), stride=rng.integers(1, 3))
    for block in range(rng.integers(1, 4)):
        shape = populations[last].shape
        convolve(last, f"block{block}", shape[0])
        join = f"join{block}"
        populations[join] = LIF(shape, threshold=1, voltage_decay=0) if rng.random() < 0.3 else Graded(shape)
        projections += [OneToOne(last, join), OneToOne(f"block{block}", join)]
        last = join
    channels, *plane = populations[last].shape
    populations |= {"pool": Graded((channels, 1, 1)), "out": Graded(3)}
    projections.append(Conv(last, "pool", np.ones((channels, 1, *plane)), groups=channels))
    projections.append(Dense("pool", "out", rng.integers(-9, 10, (3, channels))))
    return Network(populations, projections, "out", integer=True)


def imported(rng):
    """An integer network like those that torch models become: a wide stem, pools, odd sizes and a dense head."""
    image = (rng.choice([1, 2, 3, 5]), *rng.integers(5, 12, 2))
    high = rng.choice([1, 63, 300])
    populations = {"in": Input(image, kind="values", low=rng.choice([0, -high // 2]), high=high)}
    projections = []

    def fire(projection, shape, size_of_input):
        """Add a projection, and the neurons that it drives."""
        scale = int(size_of_input * projection.weight.std() * np.sqrt(projection.weight[0].size)) + 2
        each_channel = (shape[0], *[1] * (len(shape) - 1))
        projections.append(projection)
        populations[projection.target] = LIF(
            shape,
            threshold=rng.integers(scale // 2, scale, each_channel),
            voltage_bias=rng.integers(0, scale // 2, each_channel),
            voltage_decay=rng.choice([1, 1, 0.5, 0.75]),
            start_voltage=rng.choice([0, 0, scale // 3]),
            reset=rng.choice(["value", "value", "subtract"]),
        )
        return projection.target

    def convolve(source, name, channels, size, size_of_input=0.5, **options):
        shape = populations[source].shape
        weight = rng.integers(-127, 128, (channels, shape[0] // options.get("groups", 1), size, size))
        conv = Conv(source, name, weight, padding=size // 2, **options)
        return fire(conv, conv.output_shape(shape), size_of_input)

    channels = int(rng.choice([3, 7, 18, 40, 70, 130]))
    last = convolve("in", "stem", channels, rng.choice([3, 5, 7]), high / 3, stride=rng.integers(1, 3))
    size = rng.choice([2, 3])
    window = Conv(last, "pooled", np.ones((channels, 1, size, size)), stride=2, padding=size - 2, groups=channels)
    shape = window.output_shape(populations[last].shape)
    is_max_pool = rng.random() < 0.7
    populations["pooled"] = LIF(shape, threshold=0, voltage_decay=0) if is_max_pool else Graded(shape)
    projections.append(window)

    last = "pooled"
    for block in range(rng.choice([1, 2, 4, 9])):
        branch = convolve(last, f"block{block}", channels, rng.choice([1, 3]), groups=rng.choice([1, 1, 1, channels]))
        populations[f"join{block}"] = Graded(shape)
        projections += [OneToOne(last, f"join{block}"), OneToOne(branch, f"join{block}")]
        last = f"join{block}"
    if rng.random() < 0.5:  # a sum over the image, which may outgrow a byte
        weight = np.ones((channels, 1, *shape[1:]))
        projections.append(Conv(last, "sums", weight, groups=channels, exponent=rng.choice([0, 5])))
        populations["sums"] = Graded((channels, 1, 1))
        last = "sums"
    else:
        n_hidden = int(rng.choice([9, 150]))
        last = fire(Dense(last, "hidden", rng.integers(-127, 128, (n_hidden, np.prod(shape)))), (n_hidden,), 0.5)
    populations["out"] = Graded(3, bias=rng.integers(-9, 10, 3), rectify=rng.random() < 0.3)
    projections.append(Dense(last, "out", rng.integers(-3, 4, (3, populations[last].size))))
    return Network(populations, projections, "out", integer=True)


def recurrent(rng):
    """A cycle that is large enough to share among threads, with up to three further synaptic currents."""
    size = int(rng.integers(520, 700))
    fan_out = rng.choice([3, 20])  # few synapses wait in a ring, and many in a queue
    threshold = rng.uniform(1, 2, size if rng.random() < 0.3 else ())
    lif = LIF(size, threshold=threshold, voltage_decay=0.9, voltage_bias=0.15, refractory=rng.integers(0, 4))
    populations = {"in": Input(5), "cycle": lif}

    def wired(target):
        weights = rng.normal(0, 0.2, (size, size)) * (rng.random((size, size)) < fan_out / size)
        return Sparse.from_matrix("cycle", target, weights, delay=rng.integers(2, 6))

    given = rng.random((size, 5)) / 3
    projections = [wired("cycle"), rng.choice([Dense, Sparse.from_matrix])("in", "cycle", given)]
    n_currents = rng.integers(0, 4)
    for name in [f"current{i}" for i in range(n_currents)]:
        populations[name] = Graded(size)
        leak = OneToOne(name, name, rng.uniform(0.3, 0.9), delay=1)
        projections += [wired(name), leak, OneToOne(name, "cycle", rng.uniform(0.3, 1))]
    net = Network(populations, projections, "cycle")
    return net if n_currents else maybe_quantised(net, rng)


def gates(rng):
    """Sparse neurons without biases, which rest for as long as no spike is on its way."""
    size = int(rng.integers(3, 12))
    lif = LIF(size, threshold=rng.uniform(0.5, 1.5, size), voltage_decay=rng.uniform(0.5, 1))
    given = Sparse.from_matrix("in", "gates", rng.random((size, 1)) * 2)
    weights = rng.normal(0, 0.5, (size, size)) * (rng.random((size, size)) < 0.3)
    inner = Sparse.from_matrix("gates", "gates", weights, delay=rng.integers(1, 3))
    return maybe_quantised(Network({"in": Input(1), "gates": lif}, [given, inner], "gates"), rng)


def plastic(rng, on_chip=False):
    """A pool whose input or whose own synapses learn: by NEST's rule or, `on_chip`, by Loihi's."""
    size = int(rng.choice([6, 70]))
    sources = {"in": int(rng.integers(2, 9)), "pool": size}
    tau = rng.integers(5, 30)

    def synapses_from(source, limit, name):
        post, pre = np.nonzero(rng.random((size, sources[source])) < min(4 / sources[source], 0.7))
        return STDP(
            source,
            "pool",
            limit * rng.random(len(pre)),
            pre=pre,
            post=post,
            limit=limit,
            name=name,
            delay=1 if on_chip else rng.integers(1, 5),
            rate=rng.uniform(0.01, 0.2),
            alpha=rng.uniform(0.5, 1.5),
            mu=rng.choice([0, 0.4, 1]),
            tau=tau,
            seed=rng.integers(100),
        )

    static = Dense("in", "pool", rng.uniform(0, 0.3, (size, sources["in"])), delay=1)
    given = static if rng.random() < 0.5 else synapses_from("in", 0.7, "input")
    projections = [given, synapses_from("pool", 0.25, "excitation")]
    if rng.random() < 0.5:
        projections.append(synapses_from("pool", -0.4, "inhibition"))
    lif = LIF(size, voltage_decay=rng.uniform(0.6, 1), voltage_bias=rng.uniform(0, 0.3, size))
    if not on_chip:
        lif = replace(lif, refractory=rng.integers(0, 3))
    net = Network({"in": Input(sources["in"]), "pool": lif}, projections, "pool")
    return spikerig.quantize(net) if on_chip else net


def maybe_quantised(net, rng, chance=0.5):
    """Quantise a network by chance, unless the quantiser refuses it."""
    try:
        return spikerig.quantize(net, bits=rng.integers(4, 9)) if rng.random() < chance else net
    except spikerig.UnsupportedError:
        return net


def has_dot_products():
    """Tell whether this CPU has the instructions for the stack's dot products."""
    return dots.IS_AVAILABLE


def watch_engine(monkeypatch):
    """Return a set that gains the name of each path of the engine as that path runs."""
    paths = set()

    def watch(owner, name, describe):
        function = getattr(owner, name)

        def watched(*args, **options):
            paths.update(describe(*args))
            return function(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(program.Simulation, "advance", _of_simulation)
    watch(program.Stack, "run", _of_stack)
    watch(groups.Group, "advance", _of_group)
    watch(teams.Team, "advance", lambda team, *_: ["team"] if len(team.shares) > 1 else [])
    watch(packing.Packer, "pack", lambda *_: ["packed spikes"])
    watch(teams.Team, "_disband", lambda *_: ["disbanded team"])
    return paths


_STAGE_PATHS = {groups.Group: "cycle among layers", program.Join: "join", program.Layer: "layer"}
_STACK_PATHS = {
    Operation.INPUT: "stack",
    Operation.DOT_PRODUCTS: "dot products",
    Operation.GATHER: "gather in a stack",
    Operation.LOOKUPS: "lookups",
    Operation.DEPTHWISE: "depthwise in a stack",
    Operation.JOIN: "join in a stack",
    Operation.SUM: "sum that fires in a stack",
}


def _of_simulation(simulation, *_):
    compiled = simulation.program
    if simulation.now:
        yield "carried state"
    if compiled.circuit:
        yield "circuit"
    for stage in compiled.stages:
        yield _STAGE_PATHS[type(stage)]
    for feeds in compiled.feeds.values():
        for feed in feeds:
            yield from _of_feed(feed)


def _of_feed(feed):
    if feed.delay:
        yield "delay line"
    if isinstance(feed.synapses, gather.Gather):
        yield "gather in 16 bits" if feed.synapses.is_packed else "gather in float"
    else:
        yield feed.synapses.func.__name__.lstrip("_")


def _of_stack(stack, *_):
    code = stack._code
    for operation in code.layers["operation"]:
        yield _STACK_PATHS[Operation(operation)]
    if code.table.dtype == np.float64:
        yield "stack in float64"
    if (code.layers["itemsize"] == 4).any():
        yield "large values in a stack"
    if not code.event_lists["has_values"].all():
        yield "common frames"
    if code.event_lists["has_values"][code.event_lists["layer"] > 0].any():
        yield "events with values"


def _of_group(group, *_):
    code = group.code
    if code.synapses.has_ring:
        yield "ring"
    if code.synapses.waits.any():
        yield "queue"
    if code.skips_quiet_steps:
        yield "skipping quiet steps"
    if group.plasticity:
        yield "chip's STDP" if code.integer else "float STDP"
    for member in code.members:
        if member["n_filters"]:
            yield "fused filters" if member["n_filters"] > 1 and not member["varies"] else "filter"
