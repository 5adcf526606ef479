"""Time a recurrent layer with a leaky readout on the engine, beside snnTorch at its best setting.

The network has the size that is usual for spoken digits: 700 inputs, 256 recurrent neurons and 20 outputs, for 100
steps. snnTorch runs in float32 and in inference mode, with both feed-forward layers taken out of the loop over time.
It is timed as it is, with each step compiled, and with the whole loop compiled, each on every number of threads up to
the number of cores. Each side is given its input in its own type, which for spikerig is bytes.
"""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

import numpy as np
import snntorch
import torch
from timing import Row, in_turns, main, seconds

import spikerig
from spikerig import LIF, Dense, Input, Integrator, Network

N_INPUTS = 700
N_HIDDEN = 256
N_OUTPUTS = 20
N_STEPS = 100
INPUT_RATE = 0.05
BETA = 0.9
INPUT_GAIN = 3  # on the default weights, with which only 0.5 % of the neurons would fire in a step
LEAST_AGREEMENT = 0.98  # of the spikes: one that rounding flips changes later ones, so other precisions agree nearly


class Peer(torch.nn.Module):
    """The network in snnTorch, untrained, and with its default reset."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = torch.nn.Linear(N_INPUTS, N_HIDDEN)
        self.hidden = snntorch.RLeaky(beta=BETA, linear_features=N_HIDDEN)
        self.decode = torch.nn.Linear(N_HIDDEN, N_OUTPUTS)
        self.readout = snntorch.Leaky(beta=BETA, reset_mechanism="none")
        with torch.no_grad():
            self.encode.weight *= INPUT_GAIN

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the hidden spikes and the readout's voltages. All three have the steps as their first axis."""
        drives = self.encode(x)
        fired = torch.zeros_like(drives[0])
        voltage = torch.zeros_like(drives[0])
        all_fired = []
        for drive in drives:
            fired, voltage = self.hidden(drive, fired, voltage)
            all_fired.append(fired)
        spikes = torch.stack(all_fired)

        drives = self.decode(spikes.to(x.dtype))
        voltage = torch.zeros_like(drives[0])
        voltages = []
        for drive in drives:
            _, voltage = self.readout(drive, voltage)
            voltages.append(voltage)
        return spikes, torch.stack(voltages)


def network_of(peer: Peer) -> Network:
    """Build the same network from the peer's weights."""
    tensors = {name: tensor.double().numpy() for name, tensor in peer.state_dict().items()}
    bias = tensors["encode.bias"] + tensors["hidden.recurrent.bias"]
    populations = {
        "in": Input(N_INPUTS),
        "hidden": LIF(
            N_HIDDEN, voltage_decay=tensors["hidden.beta"], voltage_bias=bias, reset="subtract", reset_delay=True
        ),
        "out": Integrator(N_OUTPUTS, voltage_decay=tensors["readout.beta"], voltage_bias=tensors["decode.bias"]),
    }
    projections = [
        Dense("in", "hidden", tensors["encode.weight"]),
        Dense("hidden", "hidden", tensors["hidden.recurrent.weight"], delay=1),
        Dense("hidden", "out", tensors["decode.weight"]),
    ]
    return Network(populations, projections, "out")


@torch.inference_mode()
def infer(peer: torch.nn.Module, x: torch.Tensor, n_threads: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the peer on some threads."""
    torch.set_num_threads(n_threads)
    return peer(x)


def as_tensor(spikes: np.ndarray) -> torch.Tensor:
    """Return (samples, steps, inputs) as the peer takes it."""
    return torch.tensor(spikes).transpose(0, 1).float().contiguous()


def check_results(peer: Peer, net: Network, integer_net: Network, x: np.ndarray) -> float:
    """Exit unless all sides compute the same network. Return the share of the hidden neurons that fire in a step."""
    ours = spikerig.run(net, x, record="all")
    in_float64 = deepcopy(peer).double()
    in_float64.hidden.recurrent.register_forward_pre_hook(lambda _, inputs: inputs[0].double())  # spikes are float32
    spikes, voltages = (each.transpose(0, 1).numpy() for each in infer(in_float64, as_tensor(x).double()))
    if not (np.array_equal(ours["hidden"], spikes) and np.allclose(ours.output, voltages, rtol=0, atol=1e-9)):
        raise SystemExit("The engine and snnTorch differ in float64.")
    if not np.array_equal(spikerig.run(integer_net, x).output, spikerig.run(integer_net, x, "reference").output):
        raise SystemExit("The engine and the reference differ on the integer network.")
    return float(spikes.mean())


def settings(peer: Peer) -> dict[str, torch.nn.Module]:
    """Return the peer in each way that it can run. Compiling the whole loop takes minutes."""
    by_step = deepcopy(peer)
    by_step.hidden.compile(dynamic=False)
    by_step.readout.compile(dynamic=False)
    whole = deepcopy(peer)
    whole.compile(dynamic=False)
    return {"as it is": deepcopy(peer), "each step compiled": by_step, "the whole loop compiled": whole}


def on_best_threads(peer: torch.nn.Module, x: torch.Tensor) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
    """Return the peer's job on the number of threads with which it is fastest."""
    jobs = [partial(infer, peer, x, n_threads) for n_threads in range(1, len(os.sched_getaffinity(0)) + 1)]
    return min(jobs, key=seconds)


def rows() -> Iterator[Row]:
    """Compare the float and the integer network with each setting of snnTorch, for one sample and for a batch."""
    torch.manual_seed(0)
    peer = Peer().eval()
    net = network_of(peer)
    spikes = (np.random.default_rng(0).random((64, N_STEPS, N_INPUTS)) < INPUT_RATE).astype(np.uint8)
    integer_net = spikerig.quantize(net)
    active = check_results(peer, net, integer_net, spikes)

    for batch in (spikes[:1], spikes):
        torch.compiler.reset()
        peer_jobs = {name: on_best_threads(each, as_tensor(batch)) for name, each in settings(peer).items()}
        expected = as_tensor(spikerig.run(net, batch, record="hidden")["hidden"])
        if any((job()[0] == expected).float().mean() < LEAST_AGREEMENT for job in peer_jobs.values()):
            raise SystemExit("The engine and snnTorch differ in float32.")

        our_jobs = [partial(spikerig.run, each, batch) for each in (net, integer_net)]
        in_floats, in_integers, *peer_times = in_turns(*our_jobs, *peer_jobs.values())
        for kind, ours in (("float", in_floats), ("integer", in_integers)):
            for name, theirs in zip(peer_jobs, peer_times, strict=True):
                job = f"Recurrent, {kind}, {active:.0%} active, batch {len(batch)}"
                yield Row(job, ours, f"snnTorch, {name}", theirs)


if __name__ == "__main__":
    main(rows)
