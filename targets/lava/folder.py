"""The files of a Lava export, and how to recognise one of version 1, which has no manifest of its files' digests."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path

from spikerig.support.export_folders import FolderKind, digest, is_regular_file, read_object, unix_text

_FILES = ("README.md", "network.py", "plan.npz", "plan.json")

# An export of version 1 has no manifest. It is known by the keys of its plan, and by the digests of its other files.
# Its README came from one of two templates, whose digests are taken with the filled-in blanks removed.
_V1_KEYS = ["version", "integer", "period", "on_chip", "inputs", "outputs", "processes", "wires", "learners"]
_V1_BUILDER_DIGEST = "4e0cb9de6f4a4af3470422e443d380fac2e90f5b514fec62f6baf6c7a4c69fe6"
_V1_README_BLANKS = re.compile(rb"(?<=\(steps, )[\d, ]+|(?<=from )\w+(?=\.network)|(?<=reset every )\d+")
_V1_README_DIGESTS = (
    "7558010d805375a00fe732234565ebac50fef62ff5d4aa2cd0f9e2f24a5aed12",
    "2b1194eae14aa0a55f40bcebb4792b1d419e29e03f9a8365176bbf95dbd42881",
)


def _edited_in_version_1(folder: Path) -> list[str] | None:
    if list(read_object(folder / "plan.json")) != _V1_KEYS:
        return None
    present = [name for name in _FILES if os.path.lexists(folder / name)]
    return [name for name in present if not _is_as_version_1_wrote_it(folder / name)]


def _is_as_version_1_wrote_it(path: Path) -> bool:
    """Tell whether a file of a version 1 export looks unedited.

    No digest of the plan was stored then. An edit to `plan.json` shows only if it changed the JSON's formatting, and
    an edit to `plan.npz` never shows.
    """
    if not is_regular_file(path):
        return False
    if path.name == "network.py":
        return digest(path) == _V1_BUILDER_DIGEST
    if path.name == "README.md":
        template = _V1_README_BLANKS.sub(b"", unix_text(path))
        return hashlib.sha256(template).hexdigest() in _V1_README_DIGESTS
    if path.name == "plan.json":
        return unix_text(path) == json.dumps(read_object(path)).encode()
    return True


LAVA_EXPORT = FolderKind("a Lava export", _FILES, _edited_in_version_1)
