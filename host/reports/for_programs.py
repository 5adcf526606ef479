"""Write a conformance report for other programs: JUnit XML for CI, and CSV for a paper's table.

The report has one *result* for each backend that was checked against the reference simulator. It may also have a
*score* for each *stage*, which is one form of the network, such as before or after rounding.
"""

from __future__ import annotations

import csv
import io
import os
import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from spikerig.sim.conformance.agreement import Agreement
from spikerig.sim.conformance.verdicts import Report, Result
from spikerig.support.delimited import defuse_formula
from spikerig.support.file_kinds import JUNIT_REPORT, SCORES_TABLE
from spikerig.support.files import write_bytes

_FORBIDDEN_IN_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_CSV_COLUMNS = ("stage", "samples", "accuracy", "agreement", "conforms", "report", "readout", "network_hash", "date")


def write_junit(report: Report, path: str | os.PathLike[str], name: str = "spikerig") -> None:
    """Write `report` to `path` as a test suite called `name`, with one test case for each result.

    A mismatch is a failure. A backend that could not be compared is an error and not a skip, since CI would pass a
    skip. A report without any result is an error too. A minimum agreement is one more test case.
    """
    suite = Element("testsuite", name=name)
    _add_properties(suite, report)
    for result in report.results:
        _add_case(suite, name, result)
    if not report.results:
        _add_nothing_compared(suite, name, report)
    if report.agreement and report.agreement.minimum is not None:
        _add_agreement(suite, name, report.agreement)
    suite.set("tests", str(len(suite.findall("testcase"))))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    suite.set("errors", str(len(suite.findall("testcase/error"))))
    suite.set("skipped", "0")
    agreement = [str(report.agreement)] if report.agreement else []
    output = SubElement(suite, "system-out")
    output.text = "\n".join([f"{report.headline}.", *agreement, *report.notes])

    root = Element("testsuites")
    root.append(suite)
    indent(root)
    text = _FORBIDDEN_IN_XML.sub("?", tostring(root, "unicode"))
    write_bytes(path, text.encode(), JUNIT_REPORT)


def _add_properties(suite: Element, report: Report) -> None:
    """Say what was checked, when, and with which software."""
    values: dict[str, object] = {"date": report.date}
    if report.subject:
        values["network_hash"] = report.subject.network_hash
        values["input_hash"] = report.subject.input_hash
        values["bits"] = report.subject.bits
    values |= {f"version of {name}": version for name, version in report.versions.items()}
    properties = SubElement(suite, "properties")
    for name, value in values.items():
        if value is not None:
            SubElement(properties, "property", name=name, value=str(value))


def _add_case(suite: Element, name: str, result: Result) -> None:
    case = SubElement(suite, "testcase", classname=name, name=result.backend, time=str(result.seconds))
    if not result.passed:
        tag = "failure" if result.verdict == "mismatch" else "error"
        problem = SubElement(case, tag, type=result.verdict, message=result.summary)
        problem.text = str(result)
    output = SubElement(case, "system-out")
    output.text = str(result)


def _add_agreement(suite: Element, name: str, agreement: Agreement) -> None:
    case = SubElement(suite, "testcase", classname=name, name="agreement with the float network")
    if not agreement.passed:
        failure = SubElement(case, "failure", type="agreement", message=str(agreement))
        failure.text = str(agreement)


def _add_nothing_compared(suite: Element, name: str, report: Report) -> None:
    case = SubElement(suite, "testcase", classname=name, name="conform")
    message = " ".join(["Nothing was compared.", *report.notes])
    error = SubElement(case, "error", type="nothing compared", message=message)
    error.text = message


def write_csv(report: Report, path: str | os.PathLike[str]) -> None:
    """Write to `path` the accuracy of each stage in `report`, and its agreement with the first stage.

    Every row repeats the overall verdict and the report's text, which names any checks that were left out. That way no
    row can be quoted without its caveats. A report without scores gets one row, with the stage's columns empty.
    """
    on_one_line = " ".join(report.text.split())
    shared = {
        "samples": report.samples,
        "conforms": report.conforms,
        "report": defuse_formula(on_one_line),
        "readout": report.readout,
        "network_hash": report.subject.network_hash if report.subject else None,
        "date": report.date,
    }
    text = io.StringIO()
    writer = csv.DictWriter(text, _CSV_COLUMNS)
    writer.writeheader()
    for score in report.scores:
        own = {"stage": defuse_formula(score.stage), "accuracy": score.accuracy, "agreement": score.agreement}
        writer.writerow(own | shared)
    if not report.scores:
        writer.writerow(shared)
    write_bytes(path, text.getvalue().encode(errors="replace"), SCORES_TABLE)
