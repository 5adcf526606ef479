"""The kinds of file that spikerig writes, and how to recognise each, so that a write replaces only its own kind."""

from __future__ import annotations

import mmap
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FileKind:
    """A kind of file.

    Attributes:
        description: Its name in a message, such as "a recording".
        start: A regular expression that matches at the file's first byte.
        mark: Bytes that must occur somewhere in the file. They tell spikerig's files from others of the same format,
            such as any other ZIP or HDF5 file.
    """

    description: str
    start: bytes
    mark: bytes = b""

    def matches(self, path: Path) -> bool:
        """Tell whether the file at `path`, which must not be empty, is of this kind."""
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return re.match(self.start, content, re.DOTALL) is not None and content.rfind(self.mark) >= 0


NETWORK = FileKind("a network", rb'.{8}\{"__metadata__":\{"spikerig"')
RECORDING = FileKind("a recording that spikerig wrote", rb"PK", b'{"spikerig"')
NIR_GRAPH = FileKind("a NIR graph that spikerig wrote", rb"\x89HDF", b"spikerig")
ONNX_MODEL = FileKind("an ONNX model that spikerig wrote", rb"\x08.\x12\x08spikerig")
HTML_REPORT = FileKind("a report that spikerig wrote", rb"<!doctype html>", b"Made by spikerig")
JUNIT_REPORT = FileKind("a JUnit report", rb"(<\?xml[^>]*>\s*)?<testsuite")
SCORES_TABLE = FileKind("a table of scores that spikerig wrote", rb"stage,samples,accuracy,agreement")
FEATURES_TABLE = FileKind("a table of features that spikerig wrote", rb"rate_0\b|state_0\b|[^\n]*_bin_0\b")
FEATURE_ARRAYS = FileKind("a file of features that spikerig wrote", rb"PK", b"spikerig_features")
FIRMWARE_BINARY = FileKind("a firmware image that spikerig wrote", rb"", b"it knows no such session")
FIRMWARE_HEX = FileKind("an Intel HEX file", rb":[0-9A-F]{10}", b":00000001FF")
MARGINALS = FileKind("a file of marginals", rb"MAR\s")
DECODED_BITS = FileKind("an array of decoded bits", rb"\x93NUMPY.{4}\{'descr': '\|[ub]1'")
