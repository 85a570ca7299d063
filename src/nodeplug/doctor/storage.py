"""The file that `--save` writes and `--from` reads.

It is meant to be attached to a public report. No pattern can tell a secret in free text from other
words, so by default such text is left out. What a rule has matched stays, so the findings do too.
"""

import copy
import json
import re
from pathlib import Path

import msgspec

from nodeplug._lib.host import text
from nodeplug._lib.host.files import write_atomically
from nodeplug.doctor import logs
from nodeplug.doctor.facts import NEEDS_ACCESS, TOO_SLOW, Facts
from nodeplug.doctor.redaction import clean, cleaned
from nodeplug.doctor.rules import wording
from nodeplug.doctor.rules.rule import words_of
from nodeplug.errors import ConfigError

KIND = "nodeplug-doctor-facts"
VERSION = 2  # 1 is the same without a whole cluster's facts
LARGEST = 16 << 20
_FIX = "pass a file that `nodeplug doctor --save` wrote; logs go to --log"
_NOT_SAVED = "[not saved]"
_REASON = re.compile(r"[A-Za-z]{0,64}")  # an event's writer may put anything there


def save(facts: Facts, path: Path, *, with_text: bool = False) -> None:
    facts = facts if with_text else without_free_text(facts)
    document = {"kind": KIND, "version": VERSION, "facts": facts}
    data = msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(data)  # a rename would replace /dev/stdout itself
        else:
            write_atomically(path, data)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}", "give --save a file in a writable directory"
        ) from None
    if len(data) > LARGEST:
        raise ConfigError(
            f"{path} was written, but is over the {LARGEST >> 20} MiB that --from reads",
            "save one node's facts, with --node-name",
        )


def load(path: Path) -> Facts:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", _FIX) from None
    return decode(data, str(path))


def decode(data: bytes, name: str) -> Facts:
    if len(data) > LARGEST:
        raise ConfigError(f"{name} is larger than {LARGEST >> 20} MiB", _FIX)
    try:  # in a bug report, it comes in a code fence
        document = json.loads(text.decode(data).strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        raise ConfigError(f"{name} is not JSON, or is cut short", _FIX) from None
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise ConfigError(f"{name} does not hold a node's facts", _FIX)
    if (version := document.get("version")) not in (1, VERSION):
        raise ConfigError(
            f"{name} has format version {clean(repr(version))}, and this nodeplug reads up to "
            f"{VERSION}",
            "read it with the nodeplug that saved it, or a newer one",
        )
    try:
        return cleaned(msgspec.convert(document.get("facts"), Facts))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(f"{name} is damaged: {clean(str(error))}", _FIX) from None


class _StandIns:
    """Findings fold if their messages have the same words, so each wording gets a name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, ...], str] = {}

    def __call__(self, message: str) -> str:
        if not message:
            return ""
        name = self._names.setdefault(words_of([message]), _in_letters(len(self._names)))
        return f"{wording.matched(message)} [text {name} not saved]".lstrip()


def _in_letters(number: int) -> str:
    return (_in_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def without_free_text(facts: Facts) -> Facts:
    facts, stand_in = copy.deepcopy(facts), _StandIns()
    for pod in facts.pods or ():
        pod.message, pod.problems = stand_in(pod.message), list(map(stand_in, pod.problems))
        for crash in pod.crashes:
            crash.log = crash.log and [line or _NOT_SAVED for line in logs.matched(crash.log)]
    for event in facts.events or ():
        event.message = stand_in(event.message)
        event.reason = event.reason if _REASON.fullmatch(event.reason) else _NOT_SAVED
    for node in filter(None, [facts.node, *(facts.nodes or {}).values()]):
        node.not_ready_because = stand_in(node.not_ready_because)
    for socket in facts.sockets:  # its rule asks the catalogue about both
        socket.error = socket.error and stand_in(f"{socket.path}: {socket.error}")
    for directory in facts.cdi or ():  # a parser quotes the file
        directory.errors = dict.fromkeys(directory.errors, _NOT_SAVED)
    for skip in facts.skipped:  # these quote a server, a proxy or a login program
        if need := NEEDS_ACCESS.search(skip.reason):
            skip.reason = need[0]
        elif skip.id == "api-server" and skip.reason != TOO_SLOW:
            skip.reason = _NOT_SAVED
    return facts
