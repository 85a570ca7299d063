"""Explain a log: find the known messages in it, fold repeats, and tell causes from effects.

No log format is parsed. Messages are found by their own words, so klog, journalctl, JSON and text
pasted from a ticket all read alike, once their escapes are undone.
"""

import codecs
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from nodeplug.diagnosis import Diagnosis, catalogue, explain
from nodeplug.diagnosis.known import excerpt
from nodeplug.diagnosis.severity import Level, is_failure, is_harmless, level_of
from nodeplug.doctor.described import DescribedNodes, DescribedPods
from nodeplug.doctor.facts import SkippedSource
from nodeplug.doctor.redaction import clean, redact
from nodeplug.doctor.report import DoctorReport, Finding, some, worst_first
from nodeplug.doctor.unknown_lines import UnknownLines
from nodeplug.host.text import encoding_of
from nodeplug.model.text import count

_GZIP = b"\x1f\x8b"
_BLOCK = 1 << 16
_WINDOW = 4096  # a longer line is read in pieces of this size,
_OVERLAP = 1024  # which overlap by more than any one message
_SUBJECTS = 50  # kept apart for each diagnosis; any more are counted together
_QUOTE = 320
_READ_ERRORS = (OSError, EOFError, zlib.error)

_COLOUR = re.compile(r"(?:\x1b|\\u001[bB])\[[0-9;]{0,20}[mK]")
_ESCAPED = re.compile(r'\\{1,16}(["/])')
_BREAK = re.compile(r"\\{1,16}n")  # a whole log may sit in one JSON string
_FORM = re.compile(r'\d\d:\d\d:\d\d|"ts":|\bNAME\s|\bName:')  # of a log, or of kubectl's output
_CONTINUATION = re.compile(r"[\s>|]{0,40}(?=(\w{1,40}))")
# What journalctl and kubectl print in place of a log.
_NO_LOG = re.compile(
    r"\s{0,40}(?:-- (?:No entries|Logs begin|Journal begins|Boot )|No resources found|"
    r"No journal files|Defaulted container|Hint: You are currently not seeing|"
    r"Users in groups|Pass -q to turn off)"
)


@dataclass
class _Repeats:
    diagnosis: Diagnosis
    message: str
    first: int
    last: int
    times: int = 1
    ended: int = 0  # the line which shows that it is over


@dataclass
class _Tally:
    lines: int = 0
    examined: bool = False
    familiar: bool = False  # some line has a form in which failures can be told
    level: Level | None = None  # of the record that is being read
    seen: dict[str, dict[str, _Repeats]] = field(default_factory=dict)  # by ID, then by subject
    endings: dict[str, set[str]] = field(default_factory=dict)  # a text, and the IDs that it ends
    unknown: UnknownLines = field(default_factory=UnknownLines)
    pods: DescribedPods = field(default_factory=DescribedPods)
    nodes: DescribedNodes = field(default_factory=DescribedNodes)

    def add(self, number: int, text: str) -> None:
        for index, line in enumerate(text.split("\r")):
            # klog indents a record's later lines.
            if line and (index or number > self.lines) and not line.startswith("\t"):
                self.level = None
            self.lines = number
            self._add_line(line)

    def _add_line(self, text: str) -> None:
        text = text.replace("\xa0", " ")  # as copied from a web page
        if "\\" in text or "\x1b" in text:
            text = _ESCAPED.sub(r"\1", _COLOUR.sub("", text))
        for message in _BREAK.split(text):
            if message.strip() and not _NO_LOG.match(message):
                self.examined = True
                self._judge(message)

    def _judge(self, message: str) -> None:
        level = level_of(message)
        failure = (level or not self.level) and is_failure(message, level)
        self.level = level or self.level
        self.familiar = self.familiar or bool(level or _FORM.search(message))
        self.pods.add(message)
        self.nodes.add(message)
        diagnosis = explain(message)
        if not diagnosis and not failure:
            self._note_endings(message)
        elif is_harmless(message):
            return
        elif diagnosis:
            self._record(diagnosis, message)
        else:
            self.unknown.add(self.lines, message)

    def _note_endings(self, message: str) -> None:
        for ending, ids in self.endings.items():
            for subject in message.split('"') if ending in message else ():
                for id in ids:
                    if subject and (repeats := self.seen[id].get(subject)):
                        repeats.ended = repeats.ended or self.lines

    def _record(self, diagnosis: Diagnosis, message: str) -> None:
        subjects = self.seen.setdefault(diagnosis.id, {})
        subject = diagnosis.subject
        if subject not in subjects and len(subjects) >= _SUBJECTS:
            subject = ""
        if repeats := subjects.get(subject):
            repeats.times += 1
            repeats.last, repeats.ended = self.lines, 0
        else:
            for ending in diagnosis.ended_by:
                self.endings.setdefault(ending, set()).add(diagnosis.id)
            subjects[subject] = _Repeats(diagnosis, message, self.lines, self.lines)


def read_log(stream: io.BufferedIOBase, name: str) -> DoctorReport:
    """Read to the end in constant memory. Whatever the stream holds, the result is a report."""
    tally, skipped = _Tally(), []
    readable = unreadable = 0
    try:
        for number, piece in _unwrapped(_pieces(_blocks(stream))):
            tally.add(number, piece)
            readable += len(piece)
            unreadable += piece.count("\0") + piece.count("\ufffd")
    except _READ_ERRORS as error:
        reason = f"Reading stopped after line {tally.lines}: {error}."
        skipped.append(SkippedSource("log", clean(reason)))
    if unreadable * 10 > readable:
        reason = "Much of this is not text. Export a journal with `journalctl -u kubelet`."
        skipped.append(SkippedSource("log", reason))
        tally.examined, tally.unknown = False, UnknownLines()
    elif not tally.examined and not skipped:
        skipped.append(SkippedSource("log", "The log is empty."))
    subject = f"{clean(name)}: {count(tally.lines, 'line')}"
    known = _findings(tally) + tally.pods.findings()
    if symptoms := tally.pods.symptoms_of(known):
        tally.unknown.forget(symptoms)
    findings = worst_first(known + tally.nodes.findings() + tally.unknown.findings())
    if not (tally.familiar or findings or skipped):
        reason = "No line has a level or a time, so a failure in unusual words would be missed."
        skipped.append(SkippedSource("log", reason))
    return DoctorReport(subject, [], findings, skipped, tally.examined)


def matched(lines: list[str]) -> list[str]:
    """The same log, with only the words on which its known findings rest."""
    tally = _Tally()
    for number, piece in _unwrapped(_pieces(iter(["\n".join(lines)]))):
        tally.add(number, piece)
    kept: list[list[str]] = [[] for _ in lines]
    for each in (repeats for subjects in tally.seen.values() for repeats in subjects.values()):
        known = each.diagnosis
        kept[each.first - 1].append(excerpt(each.message, known.spans(each.message)))
        if each.ended:
            kept[each.ended - 1].append(f'{known.ended_by[0]} "{known.subject}"')
    return ["\\n".join(messages) for messages in kept]


def _blocks(stream: io.BufferedIOBase) -> Iterator[str]:
    with io.BufferedReader(stream) as ahead:  # it can look ahead in a pipe
        source = gzip.GzipFile(fileobj=ahead) if ahead.peek().startswith(_GZIP) else ahead
        # A log that was truncated while open begins with NULs, which say nothing of its encoding.
        encoding = encoding_of(source.peek(4).replace(b"\0", b" "))
        yield from codecs.iterdecode(iter(lambda: source.read1(_BLOCK), b""), encoding, "replace")


def _pieces(blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Yield lines with their numbers, and an overlong one as several pieces."""
    number, pending = 1, ""
    for block in blocks:
        lines = (pending + block).split("\n")
        for index, pending in enumerate(lines, 1):
            while len(pending) > _WINDOW:
                # A break within reach ends the piece cleanly, so that no message is read twice.
                cut = max(pending.rfind(mark, 1, _WINDOW) for mark in ("\r", "\\n"))
                yield number, pending[: cut if cut > _OVERLAP else _WINDOW]
                pending = pending[cut if cut > _OVERLAP else _WINDOW - _OVERLAP :]
            if index < len(lines):
                yield number, pending
                number += 1
    if pending:
        yield number, pending


def _unwrapped(pieces: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Mend known phrases that a mail program or an editor has broken between two words."""
    held = None
    try:
        for number, piece in pieces:
            if held and number > held[0] and (joined := _joined(held[1], piece)):
                piece = joined
            elif held:
                yield held
            held = number, piece
    except _READ_ERRORS:
        yield from filter(None, [held])
        raise
    yield from filter(None, [held])


def _joined(first: str, second: str) -> str:
    """The two lines as one if a phrase spans them, else nothing."""
    start = _CONTINUATION.match(second)
    phrases = _phrases_by_word().get(start[1]) if start else None
    if not start or not phrases or len(first) > _WINDOW:
        return ""
    joined = f"{first.rstrip()} {second[start.end() :]}"
    spans = any(p in joined and p not in first and p not in second for p in phrases)
    return joined if spans else ""


@functools.cache
def _phrases_by_word() -> dict[str, list[str]]:
    """The phrases that can be broken before each word."""
    index: dict[str, list[str]] = {}
    for phrase in (phrase for known in catalogue() for phrase in known.phrases):
        for word in re.findall(r" (\w+)", phrase):
            index.setdefault(word, []).append(phrase)
    return index


def _quote(diagnosis: Diagnosis, message: str) -> str:
    """The message from its known words on. What comes before may be anything, secrets included."""
    message = redact(message)
    starts = [message.find(phrase) for phrase in diagnosis.phrases if phrase in message]
    start = min(starts, default=len(message))
    while 0 < start < len(message) and message[start - 1].isalpha():
        start -= 1  # a phrase leaves out a first letter that comes in either case
    text = message[start:].strip()
    return clean(text[:_QUOTE]) + ("..." if len(text) > _QUOTE else "")


def _findings(tally: _Tally) -> list[Finding]:
    everything = [repeats for subjects in tally.seen.values() for repeats in subjects.values()]
    everything.sort(key=lambda repeats: repeats.first)
    groups: dict[tuple[str, str, bool], list[_Repeats]] = {}
    for repeats in everything:
        causes = (other for other in everything if _explains(other.diagnosis, repeats.diagnosis))
        cause = next((other.diagnosis.id for other in causes), "")
        groups.setdefault((repeats.diagnosis.id, cause, bool(repeats.ended)), []).append(repeats)
    return [_finding(group, cause) for (_, cause, _), group in groups.items()]


def _explains(cause: Diagnosis, effect: Diagnosis) -> bool:
    if cause.id not in effect.follows:
        return False
    # Only two sockets can be told apart, and a pager may have cut either path short.
    shorter, longer = sorted((cause.subject, effect.subject), key=len)
    return not (shorter.startswith("/") and longer.startswith("/")) or longer.startswith(shorter)


def _finding(group: list[_Repeats], cause: str) -> Finding:
    first = group[0]
    known = first.diagnosis
    evidence = [f"Line {first.first}: {_quote(known, first.message)}"]
    if (times := sum(repeats.times for repeats in group)) > 1:
        evidence.append(f"Seen {times} times, last on line {max(each.last for each in group)}.")
    if subjects := [clean(each.diagnosis.subject) for each in group if each.diagnosis.subject]:
        evidence.append(f"About {some(subjects)}.")
    if cause:
        title = f"Only a consequence of {cause}: {known.title[0].lower()}{known.title[1:]}"
        evidence.append(known.cause)
        return Finding(known.id, "info", title, evidence, f"Fix {cause} first.", inferred=True)
    if first.ended:
        title = f"{known.title}, which was over by line {max(each.ended for each in group)}"
        return Finding(known.id, "info", title, evidence, "None, unless it keeps happening.")
    return Finding(known.id, known.severity, known.title, evidence + known.explanation, known.fix)
