"""Time SEW inference on the engine beside OpenVINO, which runs the same integers, at the best of its settings."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from common import photographs, random_model
from openvino_peer import OpenVino, all_settings
from timing import Row, in_turns, main, seconds

import spikerig

MODELS = ("sew-small", "sew18")
BATCH_SIZES = (1, 32)
N_FINALISTS = 3  # the settings that a short trial finds fastest, which are then timed in full
TRIAL_SECONDS = 0.3


def beside_openvino(name: str) -> Iterator[Row]:
    """Time the model `name` on one image and on a batch. OpenVINO's settings are chosen anew for each."""
    net = random_model(name).integer_network()
    for batch_size in BATCH_SIZES:
        images = np.ascontiguousarray(photographs(batch_size))
        our_job = partial(spikerig.run, net, images)
        peer_jobs = [partial(OpenVino(net, settings), images) for settings in all_settings(batch_size)]
        expected = our_job().output
        if not all(np.array_equal(peer_job(), expected) for peer_job in peer_jobs):
            raise SystemExit(f"{name}: the engine and OpenVINO differ.")

        peer_jobs.sort(key=partial(seconds, at_least=TRIAL_SECONDS, warm=False))
        ours, *peer_times = in_turns(our_job, *peer_jobs[:N_FINALISTS])
        yield Row(f"`{name}`, batch {batch_size}", ours, "OpenVINO, int8", min(peer_times))


if __name__ == "__main__":
    main(*[partial(beside_openvino, name) for name in MODELS])
