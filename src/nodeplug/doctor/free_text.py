"""Take the free text out of facts, since no pattern can tell a secret in it from other words.

What a rule has matched stays, so the findings do too.
"""

import copy
import re

from nodeplug.doctor import logs
from nodeplug.doctor.facts import NEEDS_ACCESS, TOO_SLOW, Facts
from nodeplug.doctor.rules import wording
from nodeplug.doctor.rules.rule import words_of

_NOT_SAVED = "[not saved]"
_REASON = re.compile(r"[A-Za-z]{0,64}")  # an event's writer may put anything there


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
