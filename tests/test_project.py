"""The package as it is built, the examples, and the docs."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import spikerig
from spikerig.sim.backend import find_backend
from spikerig.sim.suite import feature_table

ROOT = Path(__file__).parent.parent
ROOMS = ("host", "models", "sim", "targets")


def test_a_wheel_built_from_the_sdist_holds_every_source_file_under_one_name(tmp_path):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "runs", "*.egg-info", "build"),
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path],
        cwd=source,
        check=True,
        capture_output=True,
    )
    built = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if ".dist-info" not in name}
    files = [path for room in ROOMS for path in (ROOT / room).rglob("*.*") if "__pycache__" not in path.parts]
    expected = {f"spikerig/{path.relative_to(ROOT).as_posix()}" for path in files}
    assert built == expected | {f"spikerig/{path.name}" for path in (ROOT / "spikerig").glob("*.*")}


def test_every_public_name_loads():
    assert all(getattr(spikerig, name).__doc__ for name in spikerig.__all__)


def test_a_users_own_model_goes_to_lava(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "own_model.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "lava: spike-exact" in done.stdout
    assert spikerig.load(tmp_path / "digits.snn").integer


def test_the_plug_in_is_found_by_its_entry_point_and_qualifies(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "plugin")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path],
        cwd=source,
        check=True,
        capture_output=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    command = [sys.executable, "-m", "spikerig", "conform", "--suite", "numpy"]
    done = subprocess.run(
        command,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Declined: refractory period" in done.stdout
    assert done.stdout.count("spike-exact") >= 30


@pytest.mark.parametrize("page", ["semantics.md", "conformance.md", "logic.md"])
def test_a_pages_python_runs(page, tmp_path, monkeypatch, needs):
    needs("nest")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_the_table_of_backends_is_the_codes():
    table = feature_table([find_backend(name) for name in ("engine", "lava", "brian2", "nest", "onnx")])
    page = ROOT / "docs" / "backends.md"
    assert table in page.read_text(), f"Put this in {page}:\n{table}"


def test_every_link_between_pages_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []
