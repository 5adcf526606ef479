"""A conformance report for other programs: JUnit XML for CI, and CSV for a paper's table."""

from __future__ import annotations

import csv
import io
import os
import re
from xml.etree import ElementTree

from spikerig.models.files import write_bytes
from spikerig.sim.verdicts import Report

_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def write_junit(report: Report, path: str | os.PathLike[str], name: str = "spikerig") -> None:
    """Write one test case for each result. What was not compared is an error, since CI would pass a skip."""
    failures = sum(result.verdict == "mismatch" for result in report.results)
    errors = sum(not result.passed for result in report.results) - failures
    counts = {"tests": len(report.results), "failures": failures, "errors": errors, "skipped": 0}
    suite = ElementTree.Element("testsuite", {"name": name, **{key: str(n) for key, n in counts.items()}})
    for result in report.results:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=result.backend, time=str(result.seconds))
        if not result.passed:
            kind = "failure" if result.verdict == "mismatch" else "error"
            ElementTree.SubElement(case, kind, type=result.verdict, message=str(result)).text = str(result)
        ElementTree.SubElement(case, "system-out").text = "\n".join([str(result), *result.notes])
    ElementTree.SubElement(suite, "system-out").text = "\n".join(report.notes)
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    write_bytes(path, _NOT_XML.sub("?", ElementTree.tostring(root, "unicode")).encode())


def inert(text: str) -> str:
    """Keep a spreadsheet from taking text for a formula. A signed number stays as it is."""
    is_formula = re.match(r"\s*[=+\-@]", text) and not re.fullmatch(r"[+-][\d.,]*([eE][+-]?\d+)?", text)
    return "'" + text if is_formula else text


def write_csv(report: Report, path: str | os.PathLike[str]) -> None:
    """Write the accuracy of each stage, and its agreement with the first."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["stage", "samples", "accuracy", "agreement"])
    for score in report.scores:
        writer.writerow([inert(score.stage), report.samples, score.accuracy, score.agreement])
    write_bytes(path, text.getvalue().encode(errors="replace"))
