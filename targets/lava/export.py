"""Write a network as a folder that a Lava program imports as one Process, without spikerig.

The folder holds the *plan*, which lists stock Lava processes and the wires between them (`plan.json` and `plan.npz`).
It also holds `network.py`, the same code that builds those processes for the `lava` target, and a README.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from spikerig.models.ir.network import Network
from spikerig.support.errors import UnsupportedError
from spikerig.support.export_folders import replacing
from spikerig.targets.lava import Lava, environment, plan
from spikerig.targets.lava.folder import LAVA_EXPORT
from spikerig.targets.lava.refractory import without_refractory_periods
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
from lava.proc.io import {io_modules}

x = np.load("x.npy")
net = SpikingNetwork()
data = net.encode_samples(x)
n_steps = data.shape[-1] + net.latency
feed = source.RingBuffer(data=data)
{run}
net.stop()
np.save("output.npy", output)
```

{samples}

For a Loihi 2, write `SpikingNetwork(on_chip=True)`. That needs an integer network and Intel's extension to Lava,
and it has never been tried on a chip.
"""
_RUN_WITH_A_PORT = """\
tap = sink.RingBuffer(shape=net.s_out.shape, buffer=n_steps)
feed.s_out.connect(net.s_in)
net.s_out.connect(tap.a_in)
net.start()
for span in net.spans(n_steps):
    net.run(RunSteps(span))
output = net.decode_samples(tap.data.get(), len(x))"""
_RUN_WITH_VOLTAGES = """\
feed.s_out.connect(net.s_in)
net.start()
voltages = []  # the output is a voltage, which Lava gives only between two runs
for _ in range(n_steps):
    for span in net.spans(1):
        net.run(RunSteps(span))
    voltages.append(net.voltage())
output = net.decode_samples(np.stack(voltages, axis=-1), len(x))"""
_IF_STREAMING = "Samples of {steps} steps can follow each other in `x`. The neurons reset every {period} steps."
_IF_NOT_STREAMING = "The network runs on for as long as you like. Call `net.rest()` between two samples."
_BUILDER = WORKER.parent / "circuit" / "network.py"


def write_folder(net: Network, folder: Path) -> None:
    """Export `net` to `folder`, which must be new, empty or an earlier export.

    If the export fails, the folder stays as it was. A network that the chip cannot express is refused.
    """
    net = without_refractory_periods(net)
    if obstacles := Lava().undeclared_kinds(net) or plan.obstacles(net, on_chip=True):
        raise UnsupportedError(f"This network cannot be exported to Lava: {obstacles[0]}.")
    with replacing(folder, LAVA_EXPORT) as draft:
        steps = net.steps if plan.can_stream(net) else None
        lowered = plan.lower(net, [net.output], steps)
        lowered.write(draft)
        shutil.copyfile(_BUILDER, draft / "network.py")
        (draft / "README.md").write_text(_readme(net, lowered, folder.resolve().name), encoding="utf-8")


def _readme(net: Network, lowered: plan.Plan, folder_name: str) -> str:
    first_port = next(iter(net.inputs.values()))
    if lowered.period:
        about_samples = _IF_STREAMING.format(steps=lowered.steps, period=lowered.period)
    else:
        about_samples = _IF_NOT_STREAMING
    emits_voltage = lowered.outputs[0]["emits_voltage"]
    return _README.format(
        io_modules="source" if emits_voltage else "sink, source",
        run=_RUN_WITH_VOLTAGES if emits_voltage else _RUN_WITH_A_PORT,
        requirements=" ".join(environment.REQUIREMENTS),
        shape=", ".join(map(str, first_port.shape)),
        package=folder_name if folder_name.isidentifier() else "this_folder_renamed_to_a_python_name",
        samples=about_samples,
    )
