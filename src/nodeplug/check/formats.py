"""Reports for machines: JSON and JUnit XML."""

import dataclasses
import shlex
from typing import Any
from xml.etree import ElementTree

from nodeplug.check.results import Report
from nodeplug.model.text import printable


def as_json(report: Report) -> dict[str, Any]:
    return {"passed": report.passed, "summary": report.counts(), **dataclasses.asdict(report)}


def as_junit(report: Report) -> bytes:
    """JUnit has no warnings, so a warning is a pass with its explanation as output."""
    counts = report.counts()
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name=f"nodeplug check: {printable(shlex.join(report.command))}",
        tests=str(len(report.checks)),
        failures=str(counts["fail"]),
        errors="0",
        skipped=str(counts["skip"]),
        time=f"{report.seconds:.3f}",
    )
    for result in report.checks:
        case = ElementTree.SubElement(
            suite,
            "testcase",
            classname="nodeplug.check",
            name=result.id,
            time=f"{result.seconds:.3f}",
        )
        message = printable(result.detail)
        if result.status == "fail":
            failure = ElementTree.SubElement(case, "failure", message=message)
            failure.text = f"{result.title}\n{result.explanation()}"
        elif result.status == "skip":
            ElementTree.SubElement(case, "skipped", message=message)
        elif result.status == "warn":
            output = ElementTree.SubElement(case, "system-out")
            output.text = f"Warning: {result.title}\n{result.explanation()}"
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"
