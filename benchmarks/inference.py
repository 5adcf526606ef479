"""Time SEW inference on the engine beside SpikingJelly, stock and at its fastest, and beside Lava's simulator.

The engine's cost follows the spikes, so the batch norms are fitted to the images first.
"""

from functools import partial

import numpy as np
import torch
from common import photographs, random_model
from stock import HAS_BF16, LAYOUTS, Stock
from timing import Row, in_turns, main, seconds

import spikerig

IMAGES = photographs(64)


@torch.inference_mode()
def infer(model: Stock, images: np.ndarray, autocast: bool = False) -> np.ndarray:
    with torch.autocast("cpu", enabled=autocast):
        return model(torch.from_numpy(images).float()).float().numpy()


def agreement(model, peer: Stock, batch: np.ndarray, autocast: bool = False) -> float:
    """A spike that rounding flips changes later ones, so float networks agree only nearly."""
    ours = spikerig.run(model.float_network(), batch[:1]).output.mean(axis=1)
    return np.corrcoef(infer(peer, batch, autocast)[0], ours.ravel())[0, 1]


def compiled(model) -> Stock:
    peer = Stock(model, torch.channels_last)
    peer.body.compile(dynamic=False, options={"freezing": True})
    return peer


def beside_spikingjelly(name: str):
    model = random_model(name)
    net, eager = model.integer_network(), [Stock(model, layout) for layout in LAYOUTS]
    recording = spikerig.run(net, IMAGES[:4], record="all")
    if any((recording[key] != x).any() for key, x in model.activity(IMAGES[:4]).items()):
        raise SystemExit(f"{name}: the engine and torch differ on the integer network.")
    active = np.mean([recording[key].mean() for key in net.lifs])
    for batch in (IMAGES[:1], IMAGES):
        torch.compiler.reset()
        peers = [*((peer, False) for peer in eager), (compiled(model), False), *[(compiled(model), True)] * HAS_BF16]
        agreements = [agreement(model, peer, batch, autocast) for peer, autocast in peers]
        if min(agreements[:3]) < 0.98:
            raise SystemExit("The engine and SpikingJelly differ on the float network.")
        jobs = (partial(infer, peer, batch, autocast) for peer, autocast in peers)
        ours, *times = in_turns(partial(spikerig.run, net, batch), *jobs)
        job = f"`{name}`, {active:.0%} active, batch {len(batch)}"
        yield Row(job, ours, "SpikingJelly, fp32", min(times[:2]))
        yield Row(job, ours, "compiled", times[2])
        if HAS_BF16:  # which flips so many spikes that its result is another, so it is shown and not checked
            yield Row(job, ours, f"compiled, in bf16, which correlates at {agreements[3]:.3f}", times[3])


def beside_lava(name: str):
    """Lava's start-up is left out, by taking the difference between a run of 9 images and one of a single image.

    A small network's start-up varies by as much as that difference, so both runs are repeated for 30 s.
    """
    net = random_model(name).integer_network()
    if not np.array_equal(spikerig.run(net, IMAGES[:9], "lava").output, spikerig.run(net, IMAGES[:9]).output):
        raise SystemExit(f"{name}: the engine and Lava differ.")
    one, nine = (seconds(partial(spikerig.run, net, IMAGES[:n], "lava"), at_least=30, warm=False) for n in (1, 9))
    yield Row(f"`{name}`, 8 images", seconds(partial(spikerig.run, net, IMAGES[:8])), "Lava's simulator", nine - one)


def rows():
    for compare in (beside_spikingjelly, beside_lava):
        for name in ("sew-small", "sew18"):
            yield from compare(name)


if __name__ == "__main__":
    main(rows)
