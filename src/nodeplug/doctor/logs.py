"""Explain a log: find the known messages in it, fold repeats, and tell causes from effects.

No log format is parsed. Messages are found by their own words, so klog, journalctl, JSON and text
pasted from a ticket all read alike, once their escapes are undone. A failure that the catalogue
does not know is told by its form, so that none passes for health. Pasted `kubectl describe` output
is also read for faults that no single line states.
"""

import codecs
import functools
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from nodeplug._lib.host.text import encoding_of
from nodeplug._text import count
from nodeplug.doctor.facts import SkippedSource
from nodeplug.doctor.messages import Diagnosis, catalogue, excerpt, explain, tables
from nodeplug.doctor.redaction import clean, redact
from nodeplug.doctor.report import DoctorReport, Finding, some, worst_first

Level = Literal["info", "warning", "error"]
_LEVEL = re.compile(
    r"(?<![\w-])([IWEF])\d{4} "  # klog
    r'|\b(?:level|lvl|severity)"?[=:] ?"?([A-Za-z]{3,8})\b'
    r'|"(v)":\d'  # klog as JSON, where only errors lack a verbosity
    r"|\b(TRACE|DEBUG?|INFO|WARN(?:ING)?|ERROR?|FATAL?|CRITICAL)\b"
    r"|(?<!\S)(Normal|Warning)[ \t]{1,12}[A-Z][a-z]{1,20}(?:[A-Z]|\s\s|\t)"  # an event
)
_TROUBLE = re.compile(
    r"(?<![\w#/.-])(?<!\b0 )(?<!\bno )"
    r"(?:error|err|fail(?:s|ed|ure)?|fatal|panic|traceback|exception|cannot|can't|could not|"
    r"couldn't|unable to|denied|refused|rejected|forbidden|invalid|not permitted|no such|"
    r"not found|timed out|deadline exceeded|segmentation fault|out of memory|insufficient|"
    r"unavailable|unsupported|unhealthy|unresolvable|mismatch|corrupt(?:ed)?|resource busy|"
    r"not (?:available|supported|allowed|viable|loaded|enabled)|"
    r"does(?: not|n't) (?:exist|support)|already exists|no devices)"
    r'(?![\w/-])(?!"?[=:] {0,20}(?:0\b|<?nil|null|false|""|<none>))',
    re.IGNORECASE,
)
# What `kubectl get` and `describe` print for a pod or a node that is not well.
_STATE = re.compile(
    r"(?:(?<!\S)\d{1,3}/\d{1,3}|\b(?:Status|Reason|[Pp]hase|reason):)\s{1,40}"
    r"(?:Pending|ContainerCreating|Terminating|Init:|Unknown|Evicted|OOMKilled|OutOf|Unschedulable)"
    r"|\bFailed[A-Z]|BackOff\b|[a-z]Error(?:[: ]|$)|\bErrImage|\bNotReady\b"
    r"|ContainerStatusUnknown| desc = "
)
# Logged at the level info or below: some programs' last words, the kubelet's events, errors that
# are put aside for later, and a search that found no device.
_UNDERSTATED = re.compile(r'msg="Error: |\btype="Warning"|\bfollowing errors\b')
_FOUND = re.compile("ound|iscovered|etected")  # spares most lines the slower search
_NONE_FOUND = re.compile(
    r"\b(?:(?:found|discovered|detected) (?:0|no) \w{0,12} ?(?:device|gpu)s?\b"
    r"|no \w{0,12} ?(?:device|gpu)s? (?:were |was )?(?:found|discovered|detected))",
    re.IGNORECASE,
)
_KINDS = 200  # kept apart; any more are only counted
_SHOWN = 8
_QUOTE = 320
_WORDS = 16
_SEPARATORS = re.compile(r"""[\s=:,"'\[\]()]+""")
_STAMP = re.compile(r"[IWEF]\d{4} [\d:.]{8,15} {1,8}\d{1,10} ")  # and journalctl's before it
_FIELD = re.compile(r"[\s>]{0,40}(Name|Node|Status|State|Events):\s{0,40}(\S{0,253})")
_KUBELET_EVENT = re.compile(r"(?:Normal|Warning)\s.{0,120}\skubelet\b")
_AMOUNTS = re.compile(r"""[\s>]{0,40}"?(?i:(capacity|allocatable))"?:[\s{]{0,40}$""")
_AMOUNT = re.compile(r"""[\s>]{0,40}"?([\w./-]{1,317})"?:\s{1,80}"?(\d{1,18})([A-Za-z]{0,2})""")
_PENDING = re.compile(r"[> ]{0,40}Status: Pending")
_UNWELL = re.compile(  # not OOMKilled and the like, which are causes of their own
    r"[> ]{0,40}(?:Status: (?:Pending|Failed)|Warning BackOff .{0,400}|Reason: (?:ContainerCreating"
    r"|CrashLoopBackOff|(?:Start|RunContainer|CreateContainer)?Error))"
)
_KEPT = 50
# KubeVirt advertises these on every node, and as 0 where the hardware lacks them.
_OPTIONAL = ("devices.kubevirt.io/sev", "devices.kubevirt.io/tdx")
_GZIP = b"\x1f\x8b"
_BLOCK = 1 << 16
_WINDOW = 4096  # a longer line is read in pieces of this size,
_OVERLAP = 1024  # which overlap by more than any one message
_SUBJECTS = 50  # kept apart for each diagnosis; any more are counted together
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


def level_of(line: str) -> Level | None:
    """The level that the line states, if it states one."""
    found = _LEVEL.search(line)
    if not found:
        return None
    word = found[found.lastindex or 0].lower()
    if found.lastindex == _LEVEL.groups:  # every event of type Warning is a failure
        return "error" if word == "warning" else "info"
    return "warning" if word[0] == "w" else "error" if word[0] in "efcp" else "info"


def is_failure(line: str, level: Level | None) -> bool:
    """Healthy programs warn a good deal, so a warning counts only if its words are of trouble."""
    if line.rstrip().endswith("failed to connect to {"):  # gRPC gives the reason some lines on
        return False
    if level == "error" or (_FOUND.search(line) and _NONE_FOUND.search(line)):
        return True
    if level == "info":
        return bool(_UNDERSTATED.search(line))
    return bool(_TROUBLE.search(line) or (not level and _STATE.search(line)))


def is_harmless(line: str) -> bool:
    """Whether healthy nodes log this too."""
    return any(first in line and all(p in line for p in rest) for first, *rest in _harmless())


@functools.cache
def _harmless() -> list[list[str]]:
    return list(tables("harmless")["lines"])


@dataclass
class _Kind:
    quote: str
    line: int
    times: int = 0


@dataclass
class UnknownLines:
    total: int = 0
    kinds: dict[tuple[str, ...], _Kind] = field(default_factory=dict)

    def add(self, number: int, line: str) -> None:
        self.total += 1
        stamp = _STAMP.search(line, 0, _QUOTE)
        text = line[stamp.end() if stamp else 0 :]
        # Times, IDs, paths and most names hold more than letters, so repeats have the same words.
        words = tuple(filter(str.isalpha, _SEPARATORS.split(text[:_QUOTE])))[:_WORDS]
        if words not in self.kinds and len(self.kinds) < _KINDS:
            quote = _shortened(redact(" ".join(text.split())))
            self.kinds[words] = _Kind(clean(quote), number)
        if kind := self.kinds.get(words):
            kind.times += 1

    def forget(self, pattern: re.Pattern[str]) -> None:
        for words, kind in list(self.kinds.items()):
            if pattern.fullmatch(kind.quote):
                self.total -= self.kinds.pop(words).times

    def findings(self) -> list[Finding]:
        if not self.total:
            return []
        # The first lines tend to hold the cause, and the last what a program died of.
        kinds = list(self.kinds.values())
        shown = kinds if len(kinds) <= _SHOWN else kinds[: _SHOWN // 2] + kinds[-_SHOWN // 2 :]
        evidence = [
            f"Line {kind.line}{f' and {kind.times - 1} like it' * (kind.times > 1)}: {kind.quote}"
            for kind in shown
        ]
        if rest := self.total - sum(kind.times for kind in shown):
            evidence.append(f"And {count(rest, 'other line')}.")
        title = f"No known cause for {count(self.total, 'failure line')}"
        fix = (
            "Read them: they may be the fault, follow from another finding, or have nothing to do "
            "with devices. For a pod, try its `kubectl describe` output and its plugin's log."
        )
        return [Finding("unknown-failures", "warning", title, evidence, fix)]


def _shortened(quote: str) -> str:
    """Without its middle, since a wrapped error ends with its cause."""
    if len(quote) <= _QUOTE:
        return quote
    return f"{quote[: _QUOTE // 3]} ... {quote[-2 * _QUOTE // 3 :]}"


@dataclass
class DescribedPods:
    _pod: dict[str, str] = field(default_factory=dict)
    _untouched: list[str] = field(default_factory=list)
    _statuses: int = 0

    def add(self, line: str) -> None:
        if found := _FIELD.match(line):
            if found[1] == "Name" and "Events" in self._pod:
                self._close()
            self._pod.setdefault(found[1], found[2])
            self._statuses += found[1] == "Status"
        elif "Events" in self._pod and _KUBELET_EVENT.search(line):
            self._pod["State"] = ""

    def symptoms_of(self, findings: list[Finding]) -> re.Pattern[str] | None:
        """The lines that only restate these findings. Among several pods, that cannot be told."""
        severities = {finding.severity for finding in findings}
        if self._statuses != 1:
            return None
        # A warning, such as of a wait for devices, does not account for a crash.
        return _UNWELL if "error" in severities else _PENDING if "warning" in severities else None

    def _close(self) -> None:
        pod, self._pod = self._pod, {}
        # Until it has admitted a pod, the kubelet gives it no event and its containers no state.
        bound = pod.get("Node", "<none>") != "<none>"
        silent = "Events" in pod and "State" not in pod
        if bound and silent and pod.get("Status") == "Pending" and len(self._untouched) < _KEPT:
            self._untouched.append(clean(f"{pod.get('Name', 'a pod')} on {pod['Node']}"))

    def findings(self) -> list[Finding]:
        self._close()
        return [_not_admitted(self._untouched)] if self._untouched else []


def _not_admitted(pods: list[str]) -> Finding:
    evidence = [
        f"Scheduled and Pending, with no word from the kubelet: {some(pods)}.",
        "Possible cause: A device plugin does not answer Allocate, for this pod or one ahead of "
        "it. To tell: The node is Ready, and no new pod starts on it.",
        "Possible cause: The kubelet is down or cut off. To tell: The node is not Ready.",
        "Possible cause: The pod is only a moment old. To tell: Describe it again.",
    ]
    title = "The kubelet has not admitted a pod that was scheduled to it"
    fix = "Run `nodeplug doctor` on the node, which names the plugin, and stop that plugin."
    return Finding("pod-not-admitted", "warning", title, evidence, fix, inferred=True)


@dataclass
class DescribedNodes:
    _node: dict[str, dict[str, int]] = field(default_factory=dict)  # capacity and allocatable
    _section: dict[str, int] | None = None
    _short: list[str] = field(default_factory=list)

    def add(self, line: str) -> None:
        if heading := _AMOUNTS.match(line):
            if heading[1].lower() in self._node:
                self._close()
            self._section = self._node[heading[1].lower()] = {}
        elif self._section is not None:
            if not (found := _AMOUNT.match(line)):
                self._section = None
            elif "/" in found[1] and found[1] not in _OPTIONAL and len(self._section) < _KEPT:
                self._section[found[1]] = int(found[2]) * (1000 if found[3] == "k" else 1)

    def _close(self) -> None:
        node, self._node = self._node, {}
        for resource, amount in node.get("allocatable", {}).items():
            capacity = node.get("capacity", {}).get(resource, 0)
            if amount < max(capacity, 1) and len(self._short) < _KEPT:
                self._short.append(f"{resource} at {amount}" + f" of {capacity}" * bool(capacity))

    def findings(self) -> list[Finding]:
        self._close()
        return [_not_allocatable(self._short)] if self._short else []


def _not_allocatable(resources: list[str]) -> Finding:
    evidence = [
        f"Allocatable shows {some(resources)}.",
        "Possible cause: The plugin reports devices as unhealthy, or stopped in the last 5 "
        "minutes. To tell: Capacity is higher.",
        "Possible cause: The plugin finds no device, or is gone. To tell: Capacity is 0 too. That "
        "does no harm if no pod asks for the resource.",
    ]
    title = "A node has devices that are not allocatable"
    fix = (
        "Give the plugin's log to `nodeplug doctor --log -`, or run `nodeplug doctor` on the node."
    )
    return Finding("devices-not-allocatable", "warning", title, evidence, fix)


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
