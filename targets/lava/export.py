"""Write a network as a folder that a Lava program imports as one Process, without spikerig."""

from __future__ import annotations

import shutil
from pathlib import Path

from spikerig.models.errors import InputError, UnsupportedError
from spikerig.models.network import Network
from spikerig.targets.lava import environment, plan
from spikerig.targets.lava.session import WORKER

_README = """\
# A spiking network for Lava

`network.py` builds it from stock Lava processes, as `plan.json` and `plan.npz` describe.
It needs `{requirements}` on Python 3.10 to 3.12 (uv installs that on any of them; pip only on 3.10).
Keep your own scripts out of this folder, because Lava's compiler executes every `.py` file in it.

This runs `x`, an array of shape (steps, {shape}), from the folder above:

```python
from {package}.network import SpikingNetwork  # before anything else from Lava

import numpy as np
from lava.magma.core.run_conditions import RunSteps
from lava.magma.core.run_configs import Loihi2SimCfg
from lava.proc.io import sink, source

x = np.load("x.npy")
net = SpikingNetwork()
n_steps = len(x) + net.latency
feed = source.RingBuffer(data=net.encode(x))
tap = sink.RingBuffer(shape=net.s_out.shape, buffer=n_steps)
feed.s_out.connect(net.s_in)
net.s_out.connect(tap.a_in)
net.create_runtime(Loihi2SimCfg(select_tag=net.select_tag, exception_proc_model_map=net.models))
for span in net.spans(n_steps):
    net.run(RunSteps(span))
output = tap.data.get().T[net.latency :]
net.stop()
np.save("output.npy", output)
```

{samples}
"""
_STREAMS = "The neurons reset every {period} steps, so samples of that length can follow each other in `x`."
_RESTS = "The network runs on for as long as you like. Call `net.rest()` between two samples."


def write_folder(net: Network, folder: Path) -> None:
    """Write the plan, the worker's own builder and a README with an example."""
    if obstacles := plan.obstacles(net, on_chip=True):
        raise UnsupportedError(f"This network cannot be exported to Lava: {obstacles[0]}.")
    if folder.exists() and not (folder.is_dir() and ((folder / "plan.json").exists() or not any(folder.iterdir()))):
        raise InputError(f"{folder} exists, and is not a Lava export: name a new folder.")
    period = net.steps if plan.can_stream(net) else None
    folder.mkdir(parents=True, exist_ok=True)
    plan.lower(net, [net.output], period).write(folder)
    shutil.copyfile(WORKER.parent / "circuit" / "network.py", folder / "network.py")
    name = folder.resolve().name
    readme = _README.format(
        requirements=" ".join(environment.REQUIREMENTS),
        shape=", ".join(map(str, next(iter(net.inputs.values())).shape)),
        package=name if name.isidentifier() else "this_folder_renamed_to_a_python_name",
        samples=_STREAMS.format(period=period) if period else _RESTS,
    )
    (folder / "README.md").write_text(readme, encoding="utf-8")
