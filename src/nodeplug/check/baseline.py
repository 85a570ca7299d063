"""Known failures: a text file with an entry a line, so that an update keeps its comments."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nodeplug._lib.host.files import write_atomically
from nodeplug._lib.host.text import decode
from nodeplug._lib.kube.releases import Release
from nodeplug._text import printable
from nodeplug.check.errors import UsageError
from nodeplug.check.report import HALTED, Report, Result
from nodeplug.errors import ConfigError

_MOST_BYTES = 256 * 1024
_ENTRY = re.compile(r"(fail|warn|flaky)\s+([\w.-]+)(?:\s+on\s([^:]*)|\s*):(.*)", re.IGNORECASE)
_FORM = "write it as `fail kubelet.outage: the reason`, or `warn socket.lost on 1.34: the reason`"
_HEADER = (
    "# Known findings of `nodeplug check`. Entries: fail|warn|flaky CHECK [on 1.N,...]: REASON"
)
_SEEN_COLUMNS = 300


@dataclass(frozen=True)
class Entry:
    status: str  # the worst that is accepted, or flaky for any
    check: str
    versions: tuple[str, ...]  # empty for all
    reason: str

    def covers(self, version: str) -> bool:
        return not self.versions or version in self.versions

    def __str__(self) -> str:
        versions = f" on {','.join(self.versions)}" if self.versions else ""
        return f"{self.status} {self.check}{versions}: {self.reason}"


@dataclass(frozen=True)
class Baseline:
    lines: tuple[tuple[str, Entry | None], ...] = ((_HEADER, None),)  # as written, and as meant
    newline: str = "\n"

    @property
    def entries(self) -> list[Entry]:
        return [entry for _, entry in self.lines if entry]

    def __str__(self) -> str:
        return "".join(text + self.newline for text, _ in self.lines)

    def judge(self, report: Report) -> Report:
        """The report with the reason of each known finding, and the entries that it outdates."""
        entries = {e.check: e for e in self.entries if e.covers(_minor(report.kubernetes))}
        results, outdated = [], []
        is_whole = not why_incomplete(report)
        for result in report.checks:
            if entry := entries.get(result.id):
                milder = (entry.status, result.status) == ("fail", "warn")
                if milder or (result.status == "pass" and entry.status != "flaky"):
                    outdated.append(result.id)
                found = result.status in ("fail", "warn")
                if found and (milder or entry.status in (result.status, "flaky")) and is_whole:
                    result = replace(result, accepted=entry.reason)
            results.append(result)
        return replace(report, checks=tuple(results), outdated=tuple(outdated))

    def updated(self, reports: Sequence[Report], *, warnings: bool) -> "Baseline":
        """Made to fit the reports. What they did not examine stays as it is."""
        seen: dict[str, dict[str, Result]] = defaultdict(dict)
        for report in reports:
            for result in report.having("pass", "warn", "fail"):
                seen[result.id][_minor(report.kubernetes)] = result
        lines: list[tuple[str, Entry | None]] = []
        for text, entry in self.lines:
            if entry and (parts := list(_refitted(entry, seen.get(entry.check, {})))) != [entry]:
                lines += [(str(part), part) for part in parts]
            else:
                lines.append((text, entry))
        for check, results in seen.items():
            had = [entry for _, entry in lines if entry and entry.check == check]
            new = {v: r for v, r in results.items() if not any(e.covers(v) for e in had)}
            for status in ("fail", "warn") if warnings else ("fail",):
                if versions := _having(status, new):
                    detail = printable(new[versions[0]].detail)[:_SEEN_COLUMNS]
                    everywhere = not had and len(versions) == len(results)
                    reason = f"TODO: say why this is accepted. Seen: {detail}".strip()
                    entry = Entry(status, check, () if everywhere else versions, reason)
                    lines.append((str(entry), entry))
        return replace(self, lines=tuple(lines))


def _refitted(entry: Entry, results: dict[str, Result]) -> Iterator[Entry]:
    """What takes an entry's place. Its reason is kept when only the severity has changed."""
    covered = {version: result for version, result in results.items() if entry.covers(version)}
    if entry.status == "flaky" or all(result.status == entry.status for result in covered.values()):
        yield entry
        return
    for status in ("fail", "warn"):
        versions = _having(status, covered)
        if status == entry.status:
            versions += tuple(v for v in entry.versions if v not in covered)
        if versions:
            everywhere = not entry.versions and len(versions) == len(covered)
            yield replace(entry, status=status, versions=() if everywhere else versions)


def _having(status: str, results: dict[str, Result]) -> tuple[str, ...]:
    return tuple(version for version, result in results.items() if result.status == status)


def why_incomplete(report: Report) -> str:
    """A failure that ends a run is never accepted, as the other checks would go unseen for good."""
    from nodeplug.check.checks import GATES  # the worker imports this before it may import grpc

    if stopped := {result.id for result in report.having("fail")} & {gate.id for gate in GATES}:
        return f"{stopped.pop()} failed"
    return HALTED if any(result.detail == HALTED for result in report.having("skip")) else ""


def read_baseline(path: str | os.PathLike[str]) -> Baseline:
    """Raises UsageError."""
    fix = "name a text file, which --update-baseline makes"
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise UsageError(f"{path} is larger than 256 KiB", fix)
        return parse_baseline(decode(data), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}", fix) from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text", "save it as UTF-8") from None


def parse_baseline(text: str, source: str) -> Baseline:
    written = re.split(r"\r\n?|\n", text)
    lines: list[tuple[str, Entry | None]] = []
    for number, line in enumerate(written if written[-1] else written[:-1], 1):
        try:
            entry = _entry(line.strip())
            if entry and any(other and _overlap(entry, other) for _, other in lines):
                raise ConfigError(f"{entry.check} has an entry already", "keep one of the two")
        except ConfigError as error:
            raise UsageError(f"line {number} of {source}: {error.cause}", error.fix) from None
        lines.append((line, entry))
    return Baseline(tuple(lines), "\r\n" if "\r\n" in text else "\n")


def write_baseline(path: Path, baseline: Baseline) -> None:
    """The file keeps its owner, and a new one gets its directory's: the checker may be root."""
    path = Path(os.path.realpath(path))
    try:
        model = (path if path.exists() else path.parent).stat()
        write_atomically(path, str(baseline).encode(), mode=model.st_mode & 0o666)
        if os.geteuid() == 0:
            os.chown(path, model.st_uid, model.st_gid)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}", "change --baseline") from None


def _entry(line: str) -> Entry | None:
    from nodeplug.check.checks import GATES, select

    if not line or line.startswith("#"):
        return None
    if not (found := _ENTRY.fullmatch(line)):
        raise ConfigError("it is neither an entry nor a comment", _FORM)
    status, check, versions, reason = found.groups("")
    if [each.id for each in select([check[:200]], [])] != [check]:
        raise ConfigError(f"{check} is a group", "give each check a line of its own")
    if status.lower() != "warn" and any(gate.id == check for gate in GATES):
        raise ConfigError(f"no other check runs if {check} fails", "remove the entry")
    if not reason.strip():
        raise ConfigError(f"{check} has no reason", "say after the colon why it is accepted")
    listed = [_minor(version.strip()) for version in versions.split(",")] if versions else []
    return Entry(status.lower(), check, tuple(dict.fromkeys(listed)), reason.strip())


def _overlap(one: Entry, other: Entry) -> bool:
    return one.check == other.check and (not one.versions or any(map(other.covers, one.versions)))


def _minor(version: str) -> str:
    return f"1.{Release.parse(version).minor}"
