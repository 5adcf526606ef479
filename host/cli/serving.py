"""`serve`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from spikerig.host.cli.output import Json, LavaPython, command
from spikerig.models.errors import TargetError

if TYPE_CHECKING:
    from spikerig.targets.serial.agent import Service


def serve(
    port: Annotated[str, Option(metavar="URL", help="A port, such as /dev/ttyUSB0 or COM3, or a pyserial URL.")],
    target: Annotated[str, Option(help="Any backend.")] = "engine",
    baud: Annotated[int | None, Option(help="The line's speed, the same at both ends. Default: 115200.")] = None,
    lava_python: LavaPython = None,
    as_json: Json = False,
) -> None:
    """Be the far end of --target serial:URL, until Ctrl-C."""
    with command(as_json, lava_python) as output:
        from spikerig.sim import progress
        from spikerig.targets.serial.agent import Agent
        from spikerig.targets.serial.line import Address

        address = Address.parse(port if baud is None else f"{port}{'&' if '?' in port else '?'}baud={baud}")
        with _sigterm_as_interrupt(), _service(target) as service:
            agent = Agent(service, address)
            with contextlib.suppress(KeyboardInterrupt):  # the usual way to end
                progress.say(f"Serving {service.name} on {address.url} at {address.baud} baud. Ctrl-C stops it.")
                agent.serve()
        output.data = {"target": service.name, "port": address.url, **agent.counts}
        output.say(", ".join(f"{key.replace('_', ' ')}: {n:,}" for key, n in agent.counts.items()).capitalize())


@contextlib.contextmanager
def _service(target: str) -> Iterator[Service]:
    from spikerig.sim.backend import find_backend
    from spikerig.targets.serial.networks import NetworkService

    backend = find_backend(target)
    if reason := backend.missing():
        raise TargetError(reason)
    yield NetworkService(backend)


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
