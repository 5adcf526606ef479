"""Time SEW inference on the engine beside SpikingJelly, stock and at its fastest, and beside Lava's simulator.

The engine's cost follows the spikes, so the batch norms are fitted to the images first.
"""

from functools import partial

import numpy as np
import torch
from common import photographs, random_model
from stock import LAYOUTS, Stock
from timing import Row, main, seconds

import spikerig

IMAGES = photographs(64)


@torch.inference_mode()
def infer(model: Stock, images: np.ndarray, autocast: bool = False) -> np.ndarray:
    with torch.autocast("cpu", enabled=autocast):
        return model(torch.from_numpy(images).float()).float().numpy()


def check(model, peer: Stock, autocast: bool = False) -> None:
    """A spike that rounding flips changes later ones, so float networks agree only nearly."""
    ours = spikerig.run(model.float_network(), IMAGES[:1]).output.mean(axis=1)
    if np.corrcoef(infer(peer, IMAGES[:1], autocast).ravel(), ours.ravel())[0, 1] < 0.98:
        raise SystemExit("The engine and SpikingJelly differ on the float network.")


def beside_spikingjelly(name: str):
    model = random_model(name)
    net, peers = model.integer_network(), [Stock(model, layout) for layout in LAYOUTS]
    recording = spikerig.run(net, IMAGES[:4], record="all")
    if any((recording[key] != x).any() for key, x in model.activity(IMAGES[:4]).items()):
        raise SystemExit(f"{name}: the engine and torch differ on the integer network.")
    active = np.mean([recording[key].mean() for key in net.lifs])
    # Without bf16 in the CPU, autocast is many times slower.
    autocast = min((False, True), key=lambda on: seconds(partial(infer, peers[1], IMAGES[:1], on), at_least=0))
    for batch in (IMAGES[:1], IMAGES):
        job, times = (
            f"`{name}`, {active:.0%} active, batch {len(batch)}",
            [seconds(partial(infer, peer, batch)) for peer in peers],
        )
        yield Row(job, seconds(partial(spikerig.run, net, batch)), "SpikingJelly, fp32", min(times))
        torch.compiler.reset()
        compiled = Stock(model, torch.channels_last)
        compiled.body.compile(dynamic=False, options={"freezing": True})
        fastest = min(*times, seconds(partial(infer, compiled, batch, autocast)))
        yield Row(
            job, seconds(partial(spikerig.run, net, batch)), "SpikingJelly, compiled" + ", bf16" * autocast, fastest
        )
        if len(batch) == 1:
            check(model, peers[0])
            check(model, compiled, autocast)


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
