import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.testing import CliRunner

from spikerig.host.cli import app

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores, so idle threads must not spin
    os.environ.update(GOMP_SPINCOUNT="0", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

ROOT = Path(__file__).parent.parent


class Answer(NamedTuple):
    code: int
    data: dict
    stderr: str


@pytest.fixture(scope="session")
def cli():
    """Run a command with --json in this process, and parse all of its stdout."""

    def invoke(*args):
        environment = {"SPIKERIG_LAVA_PYTHON": os.environ.get("SPIKERIG_LAVA_PYTHON")}  # restored afterwards
        result = CliRunner().invoke(app, [*map(str, args), "--json"], env=environment, catch_exceptions=False)
        return Answer(result.exit_code, json.loads(result.stdout), result.stderr)

    return invoke


@pytest.fixture(scope="session")
def run_folder(cli, tmp_path_factory):
    """A short run on the digits. Tests must not change it."""
    folder = tmp_path_factory.mktemp("a run é") / "run"
    answer = cli("train", "--data", "digits", "--model", "sew-tiny", "--width", 8, "--epochs", 4, "--out", folder)
    assert answer.code == 0, answer.stderr
    return folder


@pytest.fixture(scope="session")
def nir_files():
    folder = ROOT.parent / "shared" / "data" / "nir"
    if not folder.is_dir():
        pytest.skip("NIR's reference files are not in ../shared/data/nir")
    return folder


@pytest.fixture(scope="session")
def needs():
    """Skip where NEST has no wheel. Every other backend must be there."""

    def check(name):
        from spikerig.sim.backend import find_backend

        if name == "nest" and (reason := find_backend(name).missing()):
            pytest.skip(reason)
        return name

    return check


@pytest.fixture
def torchrun(tmp_path):
    """Run a command as a cluster of two processes on this machine, and return its JSON."""

    def invoke(*args):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        command = [sys.executable, *launch, "-m", "spikerig", *map(str, args), "--device", "cpu", "--json"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return invoke
