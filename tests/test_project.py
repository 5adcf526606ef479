"""The package as it is built, the examples, and the docs' claims. `test_manual.py` runs the docs."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import typer

import spikerig
from spikerig.host.cli import app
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
    own = [*(ROOT / "spikerig").glob("*.*"), *(ROOT / "spikerig" / "support").glob("*.py")]
    assert built == expected | {path.relative_to(ROOT).as_posix() for path in own}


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


def test_every_command_answers_a_mistake_in_json(cli):
    root = typer.main.get_command(app).commands
    for words in (
        [name, *sub] for name in root for sub in [[key] for key in getattr(root[name], "commands", ())] or [[]]
    ):
        answer = cli(*words, "--no-such-option")
        assert (answer.code, list(answer.data)) == (2, ["error"]), words


def test_running_a_file_imports_no_heavy_library(run_folder, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "1,x\n2,y\n" * 5)
    script = f"""
import sys
from typer.testing import CliRunner
from spikerig.host.cli import app
assert "numpy" not in sys.modules
run, data = {str(run_folder)!r}, ("--data", "digits")
for words in (
    ("deploy", run, "--target", "engine", *data),
    ("inspect", run),
    ("evolve", run + "/float.snn", *data, "--generations", "1", "--members", "4", "--out", "run"),
    ("features", "t.csv", "--label", "b"),
):
    assert CliRunner().invoke(app, words).exit_code == 0
assert not {{"torch", "brian2", "nest"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_kernels_are_shared_by_parallel_runs_and_need_no_writable_folder(tmp_path):
    (tmp_path / "k.py").write_text(
        "from spikerig.support.jit import kernel\n@kernel()\ndef twice(x):\n    return x + x\n"
    )

    def start(value, **environment):
        script = f"import k; assert k.twice({value}) == 2 * {value}; print(len(k.twice.stats.cache_hits))"
        options = {"cwd": tmp_path, "env": os.environ | environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", script], **options)

    for hits in "01":
        assert [run.communicate()[0].strip() for run in [start(x) for x in (1, 1.5, 2j)]] == [hits] * 3
    shutil.rmtree(tmp_path / "__pycache__")
    (blocked := tmp_path / "__pycache__").touch()  # not even root can make a folder there
    assert start(1, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)).communicate()[0].strip() == "0"


def test_the_table_of_backends_is_the_codes():
    table = feature_table([find_backend(name) for name in ("engine", "lava", "c", "brian2", "nest", "onnx")])
    page = ROOT / "docs" / "backends.md"
    assert table in page.read_text(), f"Put this in {page}:\n{table}"


def source_files():
    return [path for room in ROOMS for path in (ROOT / room).rglob("*.py")]


def tells_kinds_apart(path):
    """Tell whether a file tests for a kind of population, keeps a table of them, or lists a network's LIFs."""
    kinds = {kind.__name__ for kind in (spikerig.Input, spikerig.LIF, spikerig.Graded, spikerig.Integrator)}

    def names_a_kind(node):
        if isinstance(node, ast.BinOp):
            return names_a_kind(node.left) or names_a_kind(node.right)
        if isinstance(node, ast.Tuple):
            return any(map(names_a_kind, node.elts))
        if isinstance(node, ast.Attribute):  # NIR's nodes have the same names
            return node.attr in kinds and ast.unparse(node.value) != "nir"
        return isinstance(node, ast.Name) and node.id in kinds

    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(attr="lifs"):
                return True
            case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, kind]):
                candidates = [kind]
            case ast.MatchClass(cls=kind) | ast.comprehension(iter=kind):
                candidates = [kind]
            case ast.Dict(keys=candidates) | ast.Set(elts=candidates) | ast.Compare(comparators=candidates):
                pass
            case _:
                continue
        if any(map(names_a_kind, candidates)):
            return True
    return False


def test_only_the_ir_and_one_table_for_each_backend_or_format_tell_neuron_kinds_apart():
    files = [path.relative_to(ROOT).as_posix() for path in source_files() if tells_kinds_apart(path)]
    assert sorted(files) == [
        "host/learning/torch_backend.py",
        "models/architectures/tunable/kinds.py",
        "models/formats/nir_writer.py",
        "models/formats/onnx_kinds.py",
        "models/ir/network.py",
        "models/ir/snn.py",
        "sim/backend.py",
        "sim/engine/cuda.py",
        "sim/engine/neurons.py",
        "sim/oracles/brian2.py",
        "sim/oracles/nest.py",
        "targets/board/kinds.py",
        "targets/lava/kinds.py",
    ]


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_has_few_loose_modules(room):
    assert len([path for path in (ROOT / room).glob("*.py") if path.name != "__init__.py"]) <= 6


@pytest.mark.parametrize(
    ("page", "statement"),
    [
        ("README.md", "CADE's search adds 0.1"),
        ("docs/lava.md", "There is one plan of processes and wires"),
        ("docs/quantising.md", "Use an [`Integrator`](#integrators), which has a bound"),
        ("docs/mea.md", "XOR above 0.75 shows that the counts are not linear"),
        ("docs/mea-rigs.md", "a train on channel 1 alone does not raise IN0"),
        ("docs/performance.md", "fails if a path was not reached"),
        ("docs/formats.md", "takes an array of raw pixels"),
    ],
)
def test_the_docs_keep_the_limits_on_their_claims(page, statement):
    assert statement in " ".join((ROOT / page).read_text(encoding="utf-8").split())
