"""The manual builds, its references are the code's, and its examples run. `test_tutorials.py` has the tutorials."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import typer
from manual import DOCS, ROOT, blocks, commands, run
from stand_ins import StandIns

from spikerig.host.cli import app

PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]

# An example that matches one of these is never run. If it is a command of spikerig's, its options are still parsed.
NOT_RUN = {
    "it needs a device": r"serial:|--port |--arm|rig\.toml|://|(--suite|--target|--against) (loihi|cuda)",
    "it downloads data or a model": r"cifar10|fashion-mnist|--teacher",
    "it takes minutes": r"spikerig (demo|reproduce)|--suite lava",
    "it needs a file that has no stand-in": r"\.pth|\.rhd|kilosort|nmnist|--data shd|CIFAR-100-C",
}
PYTHON_RUN_ELSEWHERE = ("mea-rigs", "mea-protocols")  # by the tests of their subjects

# Options that are added to the commands that match, so that they end soon. They replace any of the same name.
SHORTER = {
    r"spikerig train ": "--epochs 1",
    r"spikerig evolve ": "--generations 1 --members 4 --samples 32",
    r"spikerig (deploy|conform) .*--data": "--limit 2",
    r"spikerig mea loop .*--log": "--seconds 15",  # long enough for a pulse, which a replay needs
    r"spikerig mea loop (?!.*--log)": "--seconds 0.1",
}
# These take seconds to start, so `reference` stands in for them. The README and the tutorials use the real ones.
SLOW_BACKENDS = ("lava", "brian2", "nest")


def may_run(text):
    return not any(re.search(pattern, text) for pattern in NOT_RUN.values())


def python_of(page):
    return "\n".join(block.text for block in blocks(page) if block.language == "python" and may_run(block.text))


def commands_of(page):
    """Return a page's calls of spikerig and of scripts, and not those that install or build something."""
    every = [words for block in blocks(page) if block.language == "sh" for words in commands(block)]
    return [words for words in every if words[0] in ("spikerig", "python")]


def runnable_commands_of(page):
    return [words for words in commands_of(page) if may_run(shlex.join(words))]


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory, run_folder):
    return StandIns(tmp_path_factory.mktemp("stand-ins"), run_folder)


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if python_of(page) and page.stem not in PYTHON_RUN_ELSEWHERE],
    ids=lambda page: page.stem,
)
def test_a_pages_python_runs(page, needs, stand_ins):
    source = python_of(page)
    if '"nest"' in source:
        needs("nest")
    for name in re.findall(r'read_spikes\("(.+?)"', source):
        stand_ins.provide(name)
    exec(compile(source, page, "exec"), {"__name__": "__main__"} | names_left_to_the_reader(page))


def names_left_to_the_reader(page):
    if page.stem != "README":
        return {}
    import torch
    from spikingjelly.activation_based import neuron

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), neuron.IFNode(v_threshold=0.2))
    return {"model": model, "images": torch.rand(2, 1, 4, 4)}


@pytest.mark.usefixtures("in_empty_folder")
@pytest.mark.parametrize("page", list(filter(runnable_commands_of, PAGES)), ids=lambda page: page.stem)
def test_a_pages_commands_run(page, needs, stand_ins):
    for words in runnable_commands_of(page):
        for option, word in pairwise(words):
            if option in ("--out", "--log"):
                remove(Path(word))  # a page's examples may be alternatives, which write to the same place
            else:
                stand_ins.provide(word)
        if page.stem == "README":
            needs("nest")
            run(words)
        else:
            run(shortened(words))


def shortened(words):
    line = shlex.join(words)
    result = words.copy()
    for index, (option, word) in enumerate(pairwise(words), start=1):
        if option in ("--target", "--against"):
            names = ["reference" if name in SLOW_BACKENDS else name for name in word.split(",")]
            result[index] = ",".join(dict.fromkeys(names))
    for pattern, options in SHORTER.items():
        if re.match(pattern, line):
            result += options.split()
    return result


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def test_every_command_in_the_docs_parses():
    every = [words[1:] for page in PAGES for words in commands_of(page) if words[0] == "spikerig"]
    assert len(every) > 30
    for words in every:
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words)


def test_the_references_are_what_the_code_gives():
    pages = runpy.run_path(str(DOCS / "tools" / "reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run: python docs/tools/reference.py"


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)


def test_the_site_builds_with_the_files_that_it_links_to(tmp_path):
    done = build(ROOT, tmp_path)
    assert done.returncode == 0, done.stderr
    assert 'href="../repository/examples/rig.toml.html"' in (tmp_path / "tutorials" / "closed-loop.html").read_text()
    assert "stimjim" in (tmp_path / "repository" / "examples" / "rig.toml.html").read_text()


def test_a_broken_link_or_anchor_fails_the_build_wherever_it_leads(tmp_path):
    broken = ["gone.md", "index.md#gone", "../gone.py", "../README.md#absent"]
    shutil.copytree(DOCS / "tools", tmp_path / "docs" / "tools")
    (tmp_path / "mkdocs.yml").write_text((ROOT / "mkdocs.yml").read_text().partition("\nnav:")[0])
    (tmp_path / "README.md").write_text("# Title\n\n[back](docs/index.md) and [on](docs/lost.md)")
    (tmp_path / "docs" / "index.md").write_text(" ".join(f"[a]({link})" for link in ["../README.md#title", *broken]))

    done = build(tmp_path, tmp_path / "site")
    warnings = [line for line in done.stderr.splitlines() if line.startswith("WARNING")]
    assert done.returncode == 1
    assert len(warnings) == 5
    for name in ("'gone.md'", "#gone", "gone.py", "#absent", "lost.md"):
        assert name in done.stderr
