"""Reports in files: JSON, JUnit XML, and Markdown for a job summary."""

import dataclasses
import html
import re
import shlex
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from nodeplug._text import printable
from nodeplug.check.report import Report, objections, passes

_CELL_COLUMNS = 500  # GitHub drops a summary of more than 1 MiB


def as_json(*reports: Report, strict: bool = False) -> dict[str, Any]:
    runs = [
        {
            "passed": passes(each, strict=strict),
            "summary": each.counts(),
            **dataclasses.asdict(each),
        }
        for each in reports
    ]
    return runs[0] if len(runs) == 1 else {"passed": all(r["passed"] for r in runs), "runs": runs}


def as_junit(*reports: Report, strict: bool = False) -> bytes:
    """JUnit has no warnings, so one is a pass with output. A known failure is a skip."""
    root = ElementTree.Element("testsuites")
    for report in reports:
        version = f" on {report.kubernetes}" if len(reports) > 1 else ""
        name = f"nodeplug check{version}: {printable(shlex.join(report.command))}"
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        suite.extend(_cases(report, f"nodeplug.check{version}", strict))
        suite.attrib |= {
            "tests": str(len(suite)),
            "failures": str(len(suite.findall("*/failure"))),
            "errors": "0",
            "skipped": str(len(suite.findall("*/skipped"))),
            "time": f"{report.seconds:.3f}",
        }
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _cases(report: Report, group: str, strict: bool) -> Iterator[ElementTree.Element]:
    failed = objections(report, strict=strict)
    for result in report.checks:
        case = ElementTree.Element(
            "testcase", classname=group, name=result.id, time=f"{result.seconds:.3f}"
        )
        message = printable(result.detail)
        if result in failed:
            failure = ElementTree.SubElement(case, "failure", message=message)
            failure.text = f"{result.title}\n{result.explanation()}"
        elif strict and result.id in report.outdated:
            ElementTree.SubElement(case, "failure", message=outdated(report, result.id))
        elif result.status == "fail":
            ElementTree.SubElement(case, "skipped", message=f"known: {printable(result.accepted)}")
        elif result.status == "skip":
            ElementTree.SubElement(case, "skipped", message=message)
        elif result.status == "warn":
            output = ElementTree.SubElement(case, "system-out")
            output.text = f"Warning: {result.title}\n{result.explanation()}"
        yield case


def as_markdown(*reports: Report, strict: bool = False) -> bytes:
    return "".join(f"{line}\n" for report in reports for line in _section(report, strict)).encode()


def _section(report: Report, strict: bool) -> Iterator[str]:
    verdict = "passed" if passes(report, strict=strict) else "failed"
    yield f"## nodeplug check {verdict} on Kubernetes {_text(report.kubernetes)}\n"
    names = ", ".join(report.resources + report.drivers) or shlex.join(report.command)
    yield f"{_text(names)}: {tally(report)}.\n"
    findings = report.having("fail") + report.having("warn")
    for result in (result for result in findings if not result.accepted):
        yield f"### {result.status.upper()} `{result.id}`: {_text(result.title)}\n"
        yield f"<pre>{html.escape(result.explanation())}</pre>\n"
    if remarks := [*(outdated(report, check) for check in report.outdated), *report.notes]:
        yield "".join(f"- {_text(remark)}\n" for remark in remarks)
    if known := [result for result in findings if result.accepted]:
        yield "| Known | Status | Reason | Seen |\n| --- | --- | --- | --- |"
        for r in known:
            yield f"| `{r.id}` | {r.status} | {_text(r.accepted)} | {_text(r.detail)} |"
        yield ""
    if others := report.having("skip") + report.having("pass"):
        yield "<details><summary>Skipped and passed</summary>\n"
        yield "| Check | Status | Seen |\n| --- | --- | --- |"
        yield from (f"| `{r.id}` | {r.status} | {_text(r.detail)} |" for r in others)
        yield "\n</details>\n"


def _text(text: str) -> str:
    """Whatever the program said, it is not read as markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", printable(text)[:_CELL_COLUMNS])


def tally(report: Report) -> str:
    known = sum(bool(result.accepted) for result in report.checks)
    text = "{pass} passed, {warn} warned, {fail} failed, {skip} skipped".format(**report.counts())
    return f"{text} in {report.seconds:.1f} s" + (f"; the baseline knows {known}" if known else "")


def outdated(report: Report, check: str) -> str:
    now = "passes" if report[check].status == "pass" else "only warns"
    return f"{check} {now} now, so its entry in the baseline is out of date"
