"""Notices: what a user must know about a result that is not an error, such as what was assumed in reading a file.

In Python, a notice is a warning of the class `Notice`. A command collects its notices, and prints them with its answer.
"""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)


class Notice(UserWarning):
    """What spikerig had to assume, or what a file that it wrote cannot tell other tools."""


def notify(text: str) -> None:
    """Tell the user `text`, which is whole sentences."""
    collected = _collected.get()
    if collected is None:
        warnings.warn(text, Notice, stacklevel=_depth_of_caller())
    elif text not in collected:
        collected.append(text)


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Gather the notices that arise inside in a list, once each, instead of warning of them."""
    collected: list[str] = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


def _depth_of_caller() -> int:
    """Return the `stacklevel` of the first frame outside spikerig, so that a warning points at the user's own line."""
    depth = 1
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not frame.f_globals.get("__name__", "").startswith("spikerig."):
            break
        depth += 1
    return depth
