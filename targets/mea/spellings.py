"""The ways in which people type a rig file's words, names and whole numbers. `quantities` reads what has a unit.

Each reader returns unchanged what it does not recognise, so that the field's own check refuses it.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection


def as_word(value: object) -> object:
    """Return a fixed word, such as a driver's name, as the rig file's models spell it.

    Example:
        >>> as_word("Pulse Pal")
        'pulse-pal'
    """
    return re.sub(r"[\s_]+", "-", _folded(value)) if isinstance(value, str) else value


def as_whole_number(value: object) -> object:
    """Return a whole number that was put in quotes, as the quantities beside it are."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        return int(value)
    return value


def as_name(value: object) -> object:
    """Return a name as text. Electrodes are often numbered, and text from a web page can have no-break spaces."""
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    return value.replace("\N{NO-BREAK SPACE}", " ") if isinstance(value, str) else value


def as_recorded(name: str, recorded: Collection[str]) -> str:
    """Return the one of the `recorded` electrodes that differs from `name` only in case or in spaces, or else `name`.

    Otherwise a stimulated electrode would be taken for another, and its artefacts would be read as a response.
    """
    alike = [other for other in recorded if _folded(other).split() == _folded(name).split()]
    return alike[0] if len(alike) == 1 else name


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()
