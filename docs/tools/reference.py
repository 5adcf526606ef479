"""Write the reference pages from the code. Run `python docs/tools/reference.py` after a change to what they show.

The pages are committed, so that they can be read on a git host. A test fails if they are out of date.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe
import typer

from spikerig.host.cli import app
from spikerig.host.data.prediction import Predictions
from spikerig.host.learning.runs import Run
from spikerig.host.reports.inspection import Inspection
from spikerig.sim.backend import Link
from spikerig.sim.streaming import Piece

FOLDER = Path(__file__).parent.parent / "reference"
MODULES = (
    "spikerig",
    "spikerig.plot",
    "spikerig.testing",
    "spikerig.features",
    "spikerig.logic",
    "spikerig.host.mea.protocols",
)
RESULTS = (Run, Predictions, Inspection, Link, Piece)
NOTICE = "<!-- docs/tools/reference.py writes this page. Edit the code, and then run that script. -->"
LINE_LENGTH = 100  # a longer signature gets a line for each parameter
_TABLE_HEADINGS = {"parameters": "Argument", "attributes": "Attribute"}


def pages() -> dict[Path, str]:
    """Return the text that each reference page should have."""
    blocks = {"commands.md": _commands_page(), "python.md": _python_page()}
    return {FOLDER / name: "\n\n".join(filter(None, page)) + "\n" for name, page in blocks.items()}


def _commands_page() -> Iterator[str]:
    commands = dict(_commands(typer.main.get_command(app), "spikerig"))
    yield "# Commands"
    yield NOTICE
    yield "This is what `--help` says of each command. [Formats](../formats.md) describes `--json` and the exit codes."
    yield _table(["Command", "Does"], [[_link(name), _summary(command.help)] for name, command in commands.items()])
    for name, command in commands.items():
        context = command.context_class(command, info_name=name)
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        rows = [[f"`{flags}`", _prose(meaning)] for flags, meaning in records]
        yield f"## `{name}`"
        yield _prose(inspect.cleandoc(command.help))
        yield f"```text\n{name} {' '.join(command.collect_usage_pieces(context))}\n```"
        yield _table(["Argument or option", "Meaning"], rows)


def _commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield a command with its full name, and then all the commands under it."""
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{name} {word}")


def _python_page() -> Iterator[str]:
    yield "# Python API"
    yield NOTICE
    yield "These are the public names, with their docstrings. An example here shows a call, and is not a whole program."
    yield "\n".join(
        [*(f"- {_link(name)}" for name in MODULES), "- [What the functions return](#what-the-functions-return)"]
    )
    for module_name in MODULES:
        module = import_module(module_name)
        members = {f"{module_name}.{name}": getattr(module, name) for name in _public_names(module)}
        members = {name: member for name, member in members.items() if callable(member)}
        yield f"## `{module_name}`"
        yield _summary(module.__doc__)
        yield _table(["Name", "Summary"], [[_link(name), _summary(member.__doc__)] for name, member in members.items()])
        for name, member in members.items():
            yield f"### `{name}`"
            yield from _describe(name.rpartition(".")[2], member)
            if inspect.isclass(member):
                yield from _describe_members(member)

    yield "## What the functions return"
    yield "You get these objects from the functions above, and do not make them yourself."
    for cls in RESULTS:
        yield f"### `{cls.__name__}`"
        yield from _docstring(cls.__doc__)
        yield from _describe_members(cls)


def _public_names(module: Any) -> list[str]:
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    functions = inspect.getmembers(module, inspect.isfunction)
    return [name for name, function in functions if function.__module__ == module.__name__ and name[0] != "_"]


def _describe_members(cls: type) -> Iterator[str]:
    """Describe the public methods and properties that a class defines and documents itself."""
    for name, member in vars(cls).items():
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            yield f"#### `{cls.__name__}.{name}`"
            yield from _docstring(member.__doc__)
        elif _is_our_method(member):
            yield f"#### `{cls.__name__}.{name}`"
            yield from _describe(name, getattr(cls, name))


def _is_our_method(member: Any) -> bool:
    """Tell a method of ours from a field, and from a method that scikit-learn adds."""
    is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
    return is_method and member.__module__.startswith("spikerig")


def _describe(name: str, member: Any) -> Iterator[str]:
    if inspect.isclass(member) and issubclass(member, BaseException):
        yield f"A kind of {' and of '.join(f'`{base.__name__}`' for base in member.__bases__)}."
    else:
        yield f"```text\n{_signature(name, member)}\n```"
    yield from _docstring(member.__doc__)


class _Source(str):
    """Text that `inspect` shows in a signature as it is, with no quotes."""

    def __repr__(self) -> str:
        return str(self)


def _as_source(annotation: Any) -> Any:
    text = getattr(annotation, "__forward_arg__", annotation)  # a NamedTuple wraps its annotations
    return _Source(text) if isinstance(text, str) else text


def _signature(name: str, member: Any) -> str:
    signature = inspect.signature(member)
    parts = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if parameter.name != "self":
            parts.append(str(parameter.replace(annotation=_as_source(parameter.annotation))))
    result = "" if inspect.isclass(member) else f" -> {signature.return_annotation}"
    one_line = f"{name}({', '.join(parts)}){result}"
    if len(one_line) <= LINE_LENGTH:
        return one_line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){result}"])


def _docstring(text: str) -> Iterator[str]:
    """Turn a docstring in Google's style into blocks of Markdown."""
    docstring = griffe.Docstring(text)
    for section in griffe.parse_google(
        docstring, warnings=False, returns_multiple_items=False, returns_named_value=False
    ):
        kind = section.kind.value
        if kind == "text":
            yield _prose(section.value)
        elif kind in _TABLE_HEADINGS:
            rows = [[f"`{item.name}`", _prose(item.description)] for item in section.value]
            yield _table([_TABLE_HEADINGS[kind], "Meaning"], rows)
        elif kind in ("returns", "yields"):
            yield from (f"**{kind.title()}:** {_prose(item.description)}" for item in section.value)
        elif kind == "raises":
            yield from (f"**Raises `{item.annotation}`:** {_prose(item.description)}" for item in section.value)
        elif kind == "examples":
            yield "```text\n" + "\n\n".join(part for _, part in section.value) + "\n```"
        elif kind == "admonition" and section.title == "Example":
            yield f"```text\n{section.value.description}\n```"
        elif kind == "admonition":
            yield f"{section.title}:\n\n{_prose(section.value.description)}"
        else:
            raise ValueError(f"The reference cannot show a docstring's section of the kind '{kind}'.")


def _summary(docstring: str) -> str:
    return _prose(inspect.cleandoc(docstring).partition("\n\n")[0])


def _prose(text: str) -> str:
    """Escape what Markdown would take for markup outside of code, and turn the path of a page into a link."""
    pieces = re.split(r"(`[^`]*`)", text)
    pieces[::2] = [piece.replace("*", r"\*").replace("<", "&lt;") for piece in pieces[::2]]
    return re.sub(r"`docs/([\w-]+\.md)`", r"[\1](../\1)", "".join(pieces))


def _link(heading: str) -> str:
    anchor = heading.lower().replace(".", "").replace(" ", "-")
    return f"[`{heading}`](#{anchor})"


def _table(headings: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
