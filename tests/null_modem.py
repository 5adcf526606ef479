"""A cable between two pseudo-terminals that can be noisy or pulled, and agents to put at its far end."""

import contextlib
import os
import random
import select
import subprocess
import sys
import threading
import time
import tty

from spikerig.targets.serial.agent import Agent
from spikerig.targets.serial.line import Address, Line


class Cable:
    """Joins the ports `host` and `agent`. `to_agent` and `to_host` may each replace the bytes that pass."""

    def __init__(self):
        self._pairs = [os.openpty(), os.openpty()]
        for _, port in self._pairs:
            tty.setraw(port)
        self.host, self.agent = (os.ttyname(port) for _, port in self._pairs)
        self.to_agent = self.to_host = bytes
        self._is_open = True
        self._thread = threading.Thread(target=self._carry, daemon=True)
        self._thread.start()

    def cut(self):
        """Carry nothing, while both ports stay."""
        self.to_agent = self.to_host = lambda data: b""

    def mend(self):
        self.to_agent = self.to_host = bytes

    def close(self):
        """Make both ports vanish, as a USB adapter's does."""
        if self._is_open:
            self._is_open = False
            self._thread.join()
            for pair in self._pairs:
                for descriptor in pair:
                    os.close(descriptor)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _carry(self):
        near, far = (end for end, _ in self._pairs)
        for end in (near, far):
            os.set_blocking(end, False)
        while self._is_open:
            for end in select.select([near, far], [], [], 0.02)[0]:
                other, fault = (far, self.to_agent) if end == near else (near, self.to_host)
                data = fault(os.read(end, 2**16))
                while data and select.select([], [other], [], 0.2)[1]:  # a port that no one reads overflows
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(other, data) :]


class Noise:
    """Damages or drops one byte in `period`, on average, and counts them."""

    def __init__(self, seed, period=10_000):
        self._rng, self._period, self.faults = random.Random(seed), period, 0
        self._next = self._rng.randrange(500)  # so that a short exchange has one too

    def __call__(self, data):
        data = bytearray(data)
        while self._next < len(data):
            damaged = bytes([data[self._next] ^ self._rng.randrange(1, 256)])
            data[self._next : self._next + 1] = self._rng.choice([b"", damaged])
            self.faults += 1
            self._next += self._gap()
        self._next -= len(data)
        return bytes(data)

    def _gap(self):
        return 1 + int(self._rng.expovariate(1 / self._period))


@contextlib.contextmanager
def serving(service, port, **options):
    """Run an agent on a thread."""
    agent = Agent(service, Line(Address.parse(str(port))), **options)
    thread = threading.Thread(target=agent.serve, daemon=True)
    thread.start()
    try:
        yield agent
    finally:
        agent.stop()
        thread.join()


@contextlib.contextmanager
def serve_process(port, *options):
    """Run `spikerig serve` in another process, and wait until it listens."""
    command = [sys.executable, "-m", "spikerig", "serve", "--port", port, *map(str, options), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            while "Serving" not in (line := process.stderr.readline()):
                assert line, said
                said.append(line)
            yield process
        finally:
            process.kill()


class Probe(contextlib.closing):
    """A host that sends whatever frames it is told to."""

    def __init__(self, port):
        super().__init__(Line(Address(port)))

    def __enter__(self):
        return self

    def ask(self, frame):
        """Return the answer that has the frame's number."""
        self.thing.send(frame)
        return eventually(lambda: next((f for f in self.thing.receive() if f and f.sequence == frame.sequence), None))


def eventually(condition, seconds=20):
    """Wait until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.002)
    return result
