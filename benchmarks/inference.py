"""Time SEW inference on the engine beside SpikingJelly, stock and at its fastest, and beside Lava's simulator.

The engine's cost follows the spikes, so the batch norms are fitted to the images first.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from common import photographs, random_model
from stock import HAS_BF16, LAYOUTS, Stock
from timing import Row, in_turns, main, seconds

import spikerig
from spikerig.models.architectures.sew.model import SewResNet

IMAGES = photographs(64)
MODELS = ("sew-small", "sew18")
LEAST_CORRELATION = 0.98  # a spike that rounding flips changes later ones, so float networks agree only nearly
LAVA_SECONDS = 15
N_IMAGES_ON_LAVA = {"sew-small": 63, "sew18": 16}


@torch.inference_mode()
def infer(peer: Stock, images: np.ndarray, in_bf16: bool = False) -> np.ndarray:
    """Return SpikingJelly's scores for some images."""
    with torch.autocast("cpu", enabled=in_bf16):
        return peer(torch.from_numpy(images).float()).float().numpy()


def correlation(model: SewResNet, peer_scores: np.ndarray, images: np.ndarray) -> float:
    """Correlate a peer's scores for the first of some images with those of the float network on the engine."""
    our_scores = spikerig.run(model.float_network(), images[:1]).output.mean(axis=1)
    return np.corrcoef(peer_scores[0], our_scores.ravel())[0, 1]


def compiled(model: SewResNet) -> Stock:
    """Return the model in SpikingJelly at its fastest: with channels last, and compiled by torch."""
    peer = Stock(model, torch.channels_last)
    peer.body.compile(dynamic=False, options={"freezing": True})
    return peer


def beside_spikingjelly(name: str) -> Iterator[Row]:
    """Time the model `name` on one image and on a batch."""
    model = random_model(name)
    net = model.integer_network()
    eager_peers = [Stock(model, layout) for layout in LAYOUTS]
    recording = spikerig.run(net, IMAGES[:4], record="all")
    for population, in_torch in model.activity(IMAGES[:4]).items():
        if (recording[population] != in_torch).any():
            raise SystemExit(f"{name}: the engine and torch differ on the integer network.")
    active = np.mean([recording[population].mean() for population in net.spiking])

    for batch in (IMAGES[:1], IMAGES):
        torch.compiler.reset()
        peer_jobs = [partial(infer, peer, batch) for peer in (*eager_peers, compiled(model))]
        if min(correlation(model, peer_job(), batch) for peer_job in peer_jobs) < LEAST_CORRELATION:
            raise SystemExit("The engine and SpikingJelly differ on the float network.")
        if HAS_BF16:  # it flips so many spikes that its result is another, so it is shown and not checked
            bf16_job = partial(infer, compiled(model), batch, in_bf16=True)
            bf16_correlation = correlation(model, bf16_job(), batch)
            peer_jobs.append(bf16_job)

        ours, *peer_times = in_turns(partial(spikerig.run, net, batch), *peer_jobs)
        job = f"`{name}`, {active:.0%} active, batch {len(batch)}"
        n_eager = len(eager_peers)
        yield Row(job, ours, "SpikingJelly, fp32", min(peer_times[:n_eager]))
        yield Row(job, ours, "compiled", peer_times[n_eager])
        if HAS_BF16:
            yield Row(job, ours, f"compiled, in bf16, which correlates at {bf16_correlation:.3f}", peer_times[-1])


def beside_lava(name: str) -> Iterator[Row]:
    """Time the model `name` on enough images that they take Lava longer than its start-up varies.

    To leave the start-up out, Lava's time for n images is its time for n + 1 less its time for 1.
    """
    net = random_model(name).integer_network()
    n_images = N_IMAGES_ON_LAVA[name]
    one_more = IMAGES[: n_images + 1]
    if not np.array_equal(spikerig.run(net, one_more, "lava").output, spikerig.run(net, one_more).output):
        raise SystemExit(f"{name}: the engine and Lava differ.")
    for_one = seconds(partial(spikerig.run, net, IMAGES[:1], "lava"), at_least=LAVA_SECONDS, warm=False)
    for_all = seconds(partial(spikerig.run, net, one_more, "lava"), at_least=LAVA_SECONDS, warm=False)
    if for_all <= for_one:
        raise SystemExit(f"{name}: Lava's start-up varied by more than the images took. Try an idle machine.")
    ours = seconds(partial(spikerig.run, net, IMAGES[:n_images]))
    yield Row(f"`{name}`, {n_images} images", ours, "Lava's simulator", for_all - for_one)


def rows() -> Iterator[Row]:
    """Compare each model with each peer."""
    for compare in (beside_spikingjelly, beside_lava):
        for name in MODELS:
            yield from compare(name)


if __name__ == "__main__":
    main(rows)
