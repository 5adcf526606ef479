"""Reading the manual's examples, running them, and comparing their output with what the manual shows."""

import contextlib
import io
import re
import runpy
import shlex
from pathlib import Path
from typing import NamedTuple

from typer.testing import CliRunner

from spikerig.host.cli import app

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
_FIGURE = re.compile(r"(?<![\w./-])-?\d+(?:,\d{3})*(?:\.\d+)?%?(?![\w-])")  # not the digits in a name
ACCURACY_POINTS = 15  # by which a percentage may differ, so that one more sample in ten may be wrong
COUNT_FACTOR = 3  # by which a count of spikes, pulses or bytes may differ


class Block(NamedTuple):
    language: str
    text: str
    introduction: str  # the prose since the block before


def blocks(page):
    text = page.read_text(encoding="utf-8")
    end = 0
    for match in _BLOCK.finditer(text):
        yield Block(match[2], match[3], " ".join(text[end : match.start()].split()))
        end = match.end()


def commands(block):
    """Return the words of each command in a block of shell."""
    lines = block.text.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run(words):
    """Run `spikerig ...` or `python FILE`, and return its stdout. It runs in this process, to save the imports."""
    program, *arguments = words
    if program == "python":
        (script,) = arguments
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            runpy.run_path(script, run_name="__main__")
        return stdout.getvalue()
    assert program == "spikerig", f"The tests cannot run: {shlex.join(words)}"
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"
    return result.stdout


def missing_lines(shown, printed):
    """Return the lines of `shown` from the first that `printed` lacks. The lines must come in the same order."""
    remaining = iter(_lines(printed))
    expected = [line for line in _lines(shown) if line != "..."]
    for index, line in enumerate(expected):
        if not any(_is_same_line(line, candidate) for candidate in remaining):
            return expected[index:]
    return []


def _lines(text):
    """Return the lines with single spaces, and without a table's rules, whose widths follow the figures."""
    return [" ".join(line.split()) for line in text.splitlines() if line.strip(" ─")]


def _is_same_line(shown, printed):
    words = _FIGURE.sub("#", shown)
    printed_words = _FIGURE.sub("#", printed)
    if words.endswith("..."):
        has_same_words = printed_words.startswith(words.removesuffix("..."))
    else:
        has_same_words = printed_words == words
    return has_same_words and all(map(_is_near, _FIGURE.findall(shown), _FIGURE.findall(printed)))


def _is_near(shown, printed):
    """Tell whether two figures differ by no more than they can between CPUs."""
    expected, found = (float(figure.replace(",", "").removesuffix("%")) for figure in (shown, printed))
    if shown.endswith("%"):
        return abs(found - expected) <= ACCURACY_POINTS
    if "." in shown:  # seconds, scores and rates
        return True
    low, high = sorted([expected / COUNT_FACTOR, expected * COUNT_FACTOR])
    return low <= found <= high
