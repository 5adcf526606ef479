"""Each tutorial runs as it is written, and prints what it shows."""

import re
import sys
from pathlib import Path

import pytest
from manual import DOCS, blocks, commands, missing_lines, run

INSTALLERS = ("pip", "sudo")  # the tests' own environment has what these install


def follow(page, run=run):
    """Do what a reader does: save each script under its name, type each command, and compare the output."""
    printed = ""
    n_compared = 0
    for block in blocks(page):
        if block.language == "python":
            name = re.search(r"as `(\w+\.py)`:$", block.introduction)[1]
            Path(name).write_text(block.text, encoding="utf-8")
        elif block.language == "sh":
            printed = "".join(run(words) for words in commands(block) if words[0] not in INSTALLERS)
        else:
            assert missing_lines(block.text, printed) == [], printed
            n_compared += 1
    return n_compared


@pytest.mark.parametrize("page", sorted((DOCS / "tutorials").glob("*.md")), ids=lambda page: page.stem)
def test_a_tutorial_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as Python does with a script's folder
    try:
        assert follow(page) >= 4
    finally:
        for script in tmp_path.glob("*.py"):
            sys.modules.pop(script.stem, None)


SHOWN = """
 lava   spike-exact   63,666   0   3.6
...
The 8-bit network's accuracy is 99.44%, by ...
"""


def test_output_may_differ_in_spacing_and_a_little_in_its_figures():
    printed = "More.\nlava spike-exact 58,001 0 41.0\nThe 8-bit network's accuracy is 97.50%, by the sum."
    assert missing_lines(SHOWN, printed) == []


@pytest.mark.parametrize(
    ("shown", "printed"),
    [("spike-exact", "mismatch"), (" 0 ", " 1 "), ("63,666", "12"), ("99.44", "80.00"), ("8-bit", "4-bit")],
)
def test_output_may_not_differ_in_a_word_or_much_in_a_figure(shown, printed):
    assert missing_lines(SHOWN, SHOWN.replace(shown, printed))
