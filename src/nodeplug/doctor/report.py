"""What the doctor concludes."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from nodeplug._text import first_few
from nodeplug.doctor.facts import SkippedSource

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


class Finding(Struct):
    id: str
    severity: Severity
    title: str
    evidence: list[str]
    fix: str
    inferred: bool = False  # the evidence points this way, and does not prove it
    step: str = ""  # the first stage that its pods have not passed
    pods: list[str] = []  # those that it accounts for
    nodes: list[str] = []  # where it was found, if all nodes were examined


class PluginRow(Struct):
    api: str
    name: str
    state: str
    detail: str


class DoctorReport(Struct):
    subject: str
    plugins: list[PluginRow]
    findings: list[Finding]
    skipped: list[SkippedSource]
    examined: bool = True  # whether anything at all could be

    @property
    def failed(self) -> bool:
        return not self.examined or any(finding.severity == "error" for finding in self.findings)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Among equals the given order stays, in which causes come before their effects."""
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def some(names: Iterable[str], limit: int = 5) -> str:
    """A list for a sentence, cut short if it is long."""
    return first_few(list(dict.fromkeys(names)), limit) or "none"


def few(lines: Sequence[str], limit: int = 8) -> list[str]:
    """Lines of evidence, cut short if they are many."""
    return [*lines[:limit], *([f"And {len(lines) - limit} more."] if len(lines) > limit else [])]
