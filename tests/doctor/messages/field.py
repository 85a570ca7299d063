"""Excerpts of public reports, in reports/.

An excerpt is filed under the address of its report, whose authors have the credit for finding the
cause. It keeps only what programs printed, shortened, with names and IDs replaced. `cause` is
model-labelled from the thread, and `says` is a pattern for an explanation that names it.
"""

import io
import re
import tomllib
from pathlib import Path

from nodeplug.doctor.logs import read_log

FILES = {
    path.stem: tomllib.loads(path.read_text("utf-8"))
    for path in sorted(Path(__file__).with_name("reports").glob("*.toml"))
}
REPORTS = {source: report for file in FILES.values() for source, report in file.items()}


def findings_of(report):
    findings = read_log(io.BytesIO(report["log"].encode()), "log").findings
    return [finding for finding in findings if finding.severity != "info"]


def outcome(report):
    findings = findings_of(report)
    for finding in findings:
        # What is quoted from the log is no explanation of it.
        own = [line for line in finding.evidence if not line.startswith(("Line ", "About "))]
        text = " ".join([finding.title, *own, finding.fix])
        if finding.id != "unknown-failures" and re.search(report["says"], text, re.IGNORECASE):
            return "named"
    if any(finding.id != "unknown-failures" for finding in findings):
        return "other"
    return "unknown" if findings else "all-clear"
