"""The trainable model that is made from a network: its spikes, its gradients, its wiring and its grid."""

from dataclasses import replace

import fuzzing
import numpy as np
import pytest
import torch

import spikerig
from spikerig import LIF, Conv, Delayed, Dense, Graded, Input, Integrator, Network, OneToOne, Sparse
from spikerig.models.architectures.tunable import grid, roles, synapses, unrolled
from spikerig.models.architectures.tunable.float_form import float_form
from spikerig.models.architectures.tunable.model import TunedNet
from spikerig.sim.signals import encode, random_inputs

N_STEPS = 16


def inputs_for(net, n_samples=3):
    return {name: x[:, :N_STEPS] for name, x in random_inputs(net, n_samples, seed=0).items()}


def in_torch(net, inputs, dtype=torch.float64, weights=None):
    signals = {name: torch.tensor(x, dtype=dtype).flatten(2) for name, x in encode(net, inputs).items()}
    return unrolled.run_unrolled(net, signals, N_STEPS, weights)


def assert_same_activity(net, activity, recording, tolerance):
    for name, neurons in net.neurons.items():
        expected = recording[name].reshape(activity[name].shape)
        atol = 0 if neurons.emits_spikes or net.integer else tolerance * max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(activity[name].detach(), expected, rtol=0, atol=atol, err_msg=name)


@pytest.mark.parametrize(
    ("family", "n_networks"),
    [(fuzzing.mixed, 25), (fuzzing.temporal, 50), (fuzzing.residual, 4), (fuzzing.recurrent, 3), (fuzzing.gates, 4)],
)
def test_the_forward_pass_gives_a_random_networks_own_spikes(family, n_networks):
    n_spikes = 0
    for seed in range(n_networks):
        net = family(np.random.default_rng(seed))
        inputs = inputs_for(net)
        recording = spikerig.run(net, inputs, "reference", record="all")
        assert_same_activity(net, in_torch(net, inputs), recording, tolerance=1e-9)
        n_spikes += sum(recording[name].sum() for name in net.spiking)
    assert n_spikes > 10 * n_networks


def float_networks(n_seeds):
    """Yield the random networks that can be fine-tuned, in floats."""
    for seed in range(n_seeds):
        net = fuzzing.temporal(np.random.default_rng(seed))
        if not net.integer and len(net.inputs) == 1 and roles.learned_projections(net):
            yield net


def test_the_model_in_float32_starts_with_the_networks_own_spikes():
    nets = list(float_networks(50))
    assert len(nets) > 5
    for net in nets:
        (x,) = inputs_for(net).values()
        activity = TunedNet.of(net).training_activity(torch.tensor(x))
        assert_same_activity(net, activity, spikerig.run(net, x, "reference", record="all"), tolerance=1e-4)


def test_in_evaluation_a_model_is_its_integer_network_and_reloads_from_its_state():
    n_checked = 0
    for net in float_networks(40):
        model = TunedNet.on_grid(grid.plan_grid(net, 4, N_STEPS), bits=4)
        chip = model.integer_network()
        (x,) = inputs_for(net).values()
        recording = spikerig.run(chip, x, "reference", record="all")
        for name, emitted in model.activity(x).items():
            np.testing.assert_array_equal(emitted, recording[name])

        reloaded = TunedNet(model.float_network(), model.config, bits=4)
        reloaded.load_state_dict(model.state_dict())
        assert reloaded.integer_network() == chip
        n_checked += 1
    assert n_checked > 4


def two_groups(rng, threshold=1.0):
    """A cycle over two populations, in which each neuron sends with a delay of its own."""
    lif = LIF(6, threshold=threshold, voltage_decay=0.8, current_decay=0.3, reset="subtract", reset_delay=True)
    populations = {
        "in": Input(5),
        "a": lif,
        "b": replace(lif, voltage_decay=0.5),
        "out": Integrator(2, voltage_decay=0.5),
    }
    delays = rng.integers(1, 4, 6)
    projections = [Dense("b", "out", rng.normal(size=(2, 6)))]
    for target in "ab":
        projections.append(Dense("in", target, threshold * rng.normal(0.3, 0.5, (6, 5))))
        projections.append(Delayed.from_dense("a", target, threshold * rng.normal(0, 0.4, (6, 6)), delays))
        projections.append(Dense("b", target, threshold * rng.normal(0, 0.4, (6, 6)), delay=2))
    return Network(populations, projections, "out")


def gradients(net):
    weights = {
        i: torch.tensor(p.weight, dtype=torch.float32, requires_grad=True) for i, p in enumerate(net.projections)
    }
    in_torch(net, inputs_for(net), torch.float32, weights)["out"].square().sum().backward()
    return torch.cat([weights[i].grad.flatten() for i, p in enumerate(net.projections) if p.target != "out"])


def test_every_way_to_run_a_cycle_has_the_same_gradients(monkeypatch):
    net = two_groups(np.random.default_rng(0), threshold=2.0)
    with monkeypatch.context() as patch:
        fire = unrolled.passes.fire
        sizes = []
        patch.setattr(unrolled.passes, "fire", lambda drive, *rest: sizes.append(drive.shape[-1]) or fire(drive, *rest))
        compiled = gradients(net)
    assert sizes == [12]
    assert compiled.count_nonzero() > len(compiled) / 2

    monkeypatch.setattr(unrolled, "_MOST_NEURONS_IN_MATRIX", 0)
    monkeypatch.setattr(synapses, "_MOST_MATRIX_ENTRIES", 0)
    monkeypatch.setattr(synapses, "_MOST_ENTRIES_PER_SYNAPSE", 0)
    torch.testing.assert_close(gradients(net), compiled, rtol=1e-3, atol=1e-3)


def test_gradients_do_not_depend_on_the_units_of_the_voltage():
    small, large = (two_groups(np.random.default_rng(0), threshold) for threshold in (1.0, 4096.0))
    torch.testing.assert_close(gradients(large) * 4096, gradients(small), rtol=1e-4, atol=1e-4)


def wired(rng):
    """A network with each kind of wiring, and with a pruned layer that has outliers."""
    pruned = rng.normal(0, 0.2, (12, 16)) * (rng.random((12, 16)) < 0.7)
    pruned[0, :2] = [9.0, -7.0]
    populations = {
        "in": Input((1, 4, 4)),
        "conv": LIF((4, 4, 4), voltage_decay=0.7),
        "join": Graded((4, 4, 4)),
        "pool": Graded((4, 2, 2)),
        "hidden": LIF(12, voltage_decay=0.8),
        "gate": LIF(6, threshold=0.5, voltage_decay=0),
        "out": Integrator(3, voltage_decay=0.5),
        "unread": LIF(3),
    }
    projections = [
        Conv("in", "conv", rng.normal(0.2, 0.4, (4, 1, 3, 3)), padding=1),
        OneToOne("conv", "join"),
        OneToOne("conv", "join", delay=1),
        Conv("join", "pool", np.full((4, 1, 2, 2), 0.25), stride=2, groups=4),
        Dense("pool", "hidden", pruned),
        Dense("hidden", "hidden", -np.diag(rng.uniform(0.5, 1, 12)), delay=1),
        Sparse("hidden", "gate", np.tile([1, -1], 6), pre=np.arange(12), post=np.arange(12) // 2),
        Dense("gate", "out", rng.normal(size=(3, 6))),
        Dense("hidden", "unread", rng.normal(size=(3, 12))),
    ]
    return Network(populations, projections, "out")


def test_training_moves_neither_wiring_nor_absent_synapses_and_keeps_to_the_bits():
    net = wired(np.random.default_rng(0))
    model = TunedNet.on_grid(grid.plan_grid(net, 4, N_STEPS), bits=4)
    learned = {str(net.projections[position]) for position in model.config.learned}
    assert learned == {"in -> conv", "pool -> hidden", "gate -> out"}
    before = model.integer_network()

    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    x = torch.tensor(inputs_for(net, 8)["in"])
    for _ in range(8):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), torch.arange(8) % 3).backward()
        optimizer.step()
    after = model.integer_network()

    def matrix(network, name):
        return sum(network.matrix(each).toarray() for each in network.projections if str(each) == name)

    for name in {str(projection) for projection in net.projections}:
        assert np.array_equal(matrix(before, name), matrix(after, name)) == (name not in learned), name
    assert all(np.abs(each.weight).max() <= 7 for each in after.projections if str(each) in learned)
    assert not matrix(after, "pool -> hidden")[matrix(net, "pool -> hidden") == 0].any()
    assert sum(str(each) == "pool -> hidden" for each in after.projections) == 2  # the outliers have their own exponent
    gain = after["hidden"].gain
    np.testing.assert_allclose(matrix(after, "hidden -> hidden") / gain, matrix(net, "hidden -> hidden"), atol=0.01)
    for name in ("join", "pool", "gate"):
        assert all((before[name].parameters[key] == value).all() for key, value in after[name].parameters.items())

    # What trains is what is deployed, but for the chip's truncation.
    trained = model.training_activity(x)["hidden"].detach().numpy()
    assert trained.mean() > 0.05
    assert (trained == model.activity(x.numpy())["hidden"]).mean() > 0.98


def test_weights_that_outgrow_their_room_still_give_a_valid_network():
    rng = np.random.default_rng(0)
    populations = {"in": Input(300), "out": LIF(2, voltage_decay=0.9, current_decay=0.99)}
    net = Network(populations, [Dense("in", "out", rng.normal(0, 0.01, (2, 300)))], "out")
    model = TunedNet.on_grid(grid.plan_grid(net, 8, N_STEPS), bits=8)
    assert model.integer_network()["out"].gain == model.config.gains["out"]
    with torch.no_grad():
        model.weights[0].multiples.abs_()
    assert model.integer_network()["out"].gain < model.config.gains["out"]


def test_an_integer_network_goes_back_to_floats_with_its_own_spikes():
    net = replace(two_groups(np.random.default_rng(1)), steps=N_STEPS)
    chip = spikerig.quantize(net)
    inputs = inputs_for(net, 8)
    on_chip = spikerig.run(chip, inputs, "reference", record="all")
    in_floats = spikerig.run(float_form(chip), inputs, "reference", record="all")
    assert (on_chip["b"] == in_floats["b"]).mean() > 0.99
    assert np.abs(on_chip["out"] / chip["out"].gain - in_floats["out"]).mean() < 0.02 * np.abs(in_floats["out"]).mean()


def test_pretrained_weights_may_have_further_keys_but_must_have_some_that_fit():
    model = TunedNet.of(two_groups(np.random.default_rng(0)))
    model.load_pretrained({"log_sharpness": torch.tensor(2.0), "unknown.weight": torch.ones(3)})
    assert model.log_sharpness == 2
    with pytest.raises(spikerig.InputError, match="None of the pre-trained weights fits"):
        model.load_pretrained({"unknown.weight": torch.ones(3)})
