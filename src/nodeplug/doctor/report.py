"""What the doctor concludes."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from nodeplug.doctor.facts import Skip

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "info")


class Finding(Struct):
    id: str
    severity: Severity
    title: str
    evidence: list[str]
    fix: str
    inferred: bool = False  # the evidence points this way, and does not prove it


class Plugin(Struct):
    api: str
    name: str
    state: str
    detail: str


class Report(Struct):
    subject: str
    plugins: list[Plugin]
    findings: list[Finding]
    skipped: list[Skip]

    @property
    def failed(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Among equals the given order stays, in which causes come before their effects."""
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def some(names: Iterable[str], limit: int = 5) -> str:
    """A list for a sentence, cut short if it is long."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - limit} more" if len(unique) > limit else ""
    return ", ".join(unique[:limit]) + more or "none"


def few(lines: Sequence[str], limit: int = 8) -> list[str]:
    """Lines of evidence, cut short if they are many."""
    return [*lines[:limit], *([f"And {len(lines) - limit} more."] if len(lines) > limit else [])]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
