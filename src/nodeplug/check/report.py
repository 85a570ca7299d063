"""What a run found, and what it tells while it goes on.

These values cross from the worker to the supervisor, and their fields are the keys of `--json`.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from nodeplug._text import printable

Status = Literal["pass", "warn", "fail", "skip"]
HALTED = "the program does not start any more"  # the reason for each skip from then on


@dataclass(frozen=True)
class Result:
    """One check's outcome. `detail` is what was seen, or the reason for a skip."""

    id: str
    status: Status
    title: str
    detail: str
    expected: str = ""
    why: str = ""
    fix: str = ""
    output: str = ""  # with a failure, the end of what the program wrote
    seconds: float = 0.0
    accepted: str = ""  # the baseline's reason, if it knows this failure or warning

    def explanation(self) -> str:
        """Labelled lines that are safe to print, whatever the program said."""
        parts = {"Expected": self.expected, "Seen": self.detail, "Why": self.why, "Fix": self.fix}
        lines = [f"{label}: {printable(text)}" for label, text in parts.items() if text]
        if self.output:
            lines.append("The end of the program's output:")
            lines += [f"  | {printable(line)}" for line in self.output.split("\n")]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    """A whole run. `report["kubelet.restart"]` is that check's result."""

    command: tuple[str, ...]
    kubernetes: str
    isolation: str
    resources: tuple[str, ...]  # registered through the device plugin API
    drivers: tuple[str, ...]  # registered through DRA
    checks: tuple[Result, ...]
    seconds: float
    outdated: tuple[str, ...] = ()  # checks that do better than the baseline says
    notes: tuple[str, ...] = ()  # what of the input was left out

    def __getitem__(self, check_id: str) -> Result:
        return {result.id: result for result in self.checks}[check_id]

    @property
    def passed(self) -> bool:
        """Some check ran, and none failed that the baseline does not know."""
        return passes(self, strict=False)

    def having(self, *statuses: Status) -> list[Result]:
        return [result for result in self.checks if result.status in statuses]

    def counts(self) -> dict[str, int]:
        return {status: len(self.having(status)) for status in get_args(Status)}

    def assert_passed(self, *, strict: bool = False) -> None:
        """Raise an AssertionError that explains each failure that the baseline does not know.

        If `strict`, so do warnings, and entries of the baseline that are out of date.
        """
        __tracebackhide__ = True
        if found := objections(self, strict=strict):
            raise AssertionError(
                "\n\n".join(
                    f"{r.status.upper()} {r.id}: {r.title}\n{r.explanation()}" for r in found
                )
            )
        if strict and self.outdated:
            raise AssertionError(f"the baseline is out of date for {', '.join(self.outdated)}")
        if not self.passed:
            reasons = dict.fromkeys(printable(result.detail) for result in self.checks)
            raise AssertionError(f"no check ran: {'; '.join(reasons)}")


def objections(report: Report, *, strict: bool) -> list[Result]:
    found = report.having("fail", "warn") if strict else report.having("fail")
    return [result for result in found if not result.accepted]


def passes(report: Report, *, strict: bool) -> bool:
    ran = bool(report.having("pass", "warn", "fail"))
    return ran and not objections(report, strict=strict) and not (strict and report.outdated)


@dataclass(frozen=True)
class Begun:
    """A check has started."""

    id: str
    title: str


@dataclass(frozen=True)
class Written:
    """The next piece of the log."""

    data: bytes


Progress = Begun | Written | Result
