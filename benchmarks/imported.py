"""Time SpikingJelly's own SEW ResNets, with their 7x7 stem and max pool, beside their imports in 8 bits.

The engine's cost follows the spikes, so the batch norms are fitted to photographs first.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from common import N_CLASSES, photographs
from inference import LEAST_CORRELATION
from spikingjelly.activation_based import functional, neuron
from spikingjelly.activation_based.model import sew_resnet
from stock import LAYOUTS
from timing import Row, in_turns, main

import spikerig


class Workload(NamedTuple):
    """The size of a job."""

    n_images: int
    height: int
    width: int
    n_steps: int


MODELS = ("sew_resnet18", "sew_resnet34")
WORKLOADS = (Workload(1, 224, 224, 4), Workload(8, 75, 101, 10), Workload(2, 57, 64, 40))


def images_for(workload: Workload, seed: int = 0) -> torch.Tensor:
    """Return photographs with values from 0 to 1."""
    crops = photographs(workload.n_images, (3, workload.height, workload.width), seed, shrink=1)
    return torch.tensor(crops) / 255


@torch.no_grad()
def infer(module: torch.nn.Module, images: torch.Tensor, n_steps: int) -> np.ndarray:
    """Return the (images, steps, classes) output of one of SpikingJelly's models."""
    output = module(images.expand(n_steps, *images.shape))
    functional.reset_net(module)
    return output.transpose(0, 1).numpy()


def random_module(name: str, workload: Workload) -> torch.nn.Module:
    """Return SpikingJelly's model `name`, untrained. Its batch norms have seen photographs of the workload's size."""
    torch.manual_seed(0)
    module = getattr(sew_resnet, name)(cnf="ADD", spiking_neuron=neuron.IFNode, num_classes=N_CLASSES)
    functional.set_step_mode(module, "m")
    for part in module.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = None  # so that one batch sets the running statistics
    infer(module, images_for(workload._replace(n_images=8), seed=1), workload.n_steps)
    return module.eval()


def beside_spikingjelly(name: str, workload: Workload) -> Row:
    """Check the import of the model `name` on the first image, and then time it."""
    module = random_module(name, workload)
    images = images_for(workload)
    float_net = spikerig.from_torch(module, images[:1], steps=workload.n_steps)
    net = spikerig.quantize(float_net)
    first_image = images[:1].numpy()
    recording = spikerig.run(net, first_image, record="all")
    expected = spikerig.run(net, first_image, "reference", record="all")
    if not all(np.array_equal(recording[population], expected[population]) for population in net.neurons):
        raise SystemExit(f"{name}: the engine and the reference differ.")
    active = np.mean([recording[population].mean() for population in net.spiking])

    peers = [copy.deepcopy(module).to(memory_format=layout) for layout in LAYOUTS]
    (our_scores,) = spikerig.run(float_net, first_image).output.mean(axis=1)
    for peer in peers:
        (peer_scores,) = infer(peer, images[:1], workload.n_steps).mean(axis=1)
        if np.corrcoef(peer_scores, our_scores)[0, 1] < LEAST_CORRELATION:
            raise SystemExit(f"{name}: the engine and SpikingJelly differ on the float network.")

    peer_jobs = [partial(infer, peer, images, workload.n_steps) for peer in peers]
    ours, *peer_times = in_turns(partial(spikerig.run, net, images.numpy()), *peer_jobs, n_turns=3)
    size = f"{workload.height}x{workload.width}, T = {workload.n_steps}"
    job = f"`{name}`, {size}, {active:.0%} active, batch {workload.n_images}"
    return Row(job, ours, "SpikingJelly, fp32", min(peer_times))


def rows() -> Iterator[Row]:
    """Compare each model at each size."""
    for name in MODELS:
        for workload in WORKLOADS:
            yield beside_spikingjelly(name, workload)


if __name__ == "__main__":
    main(rows)
