"""Time SEW inference on the engine beside stock SpikingJelly in fp32, in one run, with equal threads.

Both run the same weights on the same images. The engine's cost follows the spikes, so batch norms are fitted to
the images first, and the share of active neurons is shown. `--run` times a trained run instead.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import numba
import numpy as np
import torch
from common import photographs, random_model
from spikingjelly.activation_based import functional, layer, neuron
from torch import Tensor, nn

import spikerig
from spikerig.host.runs import Run
from spikerig.models.sew import Block, Layer, SewResNet


class StockLayer(nn.Module):
    """A layer in SpikingJelly's own multi-step modules."""

    def __init__(self, ours: Layer) -> None:
        super().__init__()
        self.linear = layer.SeqToANNContainer(ours.conv, ours.bn)
        is_if = ours.decay == 1
        self.node = neuron.IFNode(step_mode="m") if is_if else neuron.LIFNode(decay_input=False, step_mode="m")

    def forward(self, x: Tensor) -> Tensor:
        return self.node(self.linear(x))


class StockBlock(nn.Module):
    def __init__(self, ours: Block) -> None:
        super().__init__()
        self.branch = nn.Sequential(*map(StockLayer, ours.branch))
        self.shortcut = StockLayer(ours.shortcut) if ours.shortcut else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def stock(model: SewResNet, memory_format: torch.memory_format) -> Callable[[np.ndarray], Tensor]:
    """Return the model, with ADD joins, as a function on pixels."""
    body = nn.Sequential(StockLayer(model.stem), *map(StockBlock, model.blocks)).eval()

    @torch.inference_mode()
    def infer(images: np.ndarray) -> Tensor:
        x = torch.tensor(model.port.encode(images, integer=False), dtype=torch.float32)
        x = x.repeat(model.config.steps, 1, 1, 1).contiguous(memory_format=memory_format)
        logits = model.head(body(x.unflatten(0, (model.config.steps, -1))).mean((0, 3, 4)))
        functional.reset_net(body)
        return logits

    body.to(memory_format=memory_format)
    return infer


def seconds(job: Callable[[], object], at_least: float = 2) -> float:
    """Return the median time of a job, after one call to warm it up."""
    job()
    times: list[float] = []
    while len(times) < 3 or sum(times) < at_least:
        began = time.perf_counter()
        job()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def compare(name: str, model: SewResNet, images: np.ndarray) -> None:
    """Print a row for each batch size. SpikingJelly gets the faster of its two memory formats."""
    net = model.integer_network()
    recording = spikerig.run(net, images[:8], record="all")
    if any((recording[key] != x).any() for key, x in model.activity(images[:8]).items()):
        raise SystemExit(f"{name}: the engine and torch differ on the integer network.")
    theirs = stock(model, torch.contiguous_format)(images[:8]).numpy()
    if np.corrcoef(theirs.ravel(), spikerig.run(model.float_network(), images[:8]).output.mean(1).ravel())[0, 1] < 0.99:
        raise SystemExit(f"{name}: the engine and SpikingJelly differ on the float network.")
    active = np.mean([recording[key].mean() for key in net.lifs])
    for batch in (images[:1], images):
        ours = seconds(lambda x=batch: spikerig.run(net, x))
        peers = (stock(model, layout) for layout in (torch.contiguous_format, torch.channels_last))
        peer = min(seconds(lambda f=infer, x=batch: f(x)) for infer in peers)
        rates = f"{len(batch) / ours:,.0f} | {len(batch) / peer:,.1f}"
        print(f"| {name} | {active:.0%} | {len(batch)} | {rates} | {peer / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", help="a run with ADD joins")
    run = parser.parse_args().run
    torch.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    print(f"{torch.get_num_threads()} threads each, {torch.backends.cpu.get_cpu_capability()}\n")
    print("| Model | Active | Batch | Engine, images/s | SpikingJelly, images/s | Ratio |\n|---|---|---|---|---|---|")
    for name, model in (
        [(run, Run.open(run).model())] if run else [(m, random_model(m)) for m in ("sew-small", "sew18")]
    ):
        compare(name, model, photographs(64, model.port.shape))
