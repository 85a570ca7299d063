"""The form of an entry in the catalogue of known messages."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

# Every repeat in a pattern is bounded, so that no line of a hostile log can make a search slow.
_SHORTHANDS = {"<name>": r"[A-Za-z0-9][\w./-]{0,316}\w", "<quote>": r'\\{0,8}"?'}
_PATH = r"/[\w./@+-]{1,200}"
_SOCKET = rf"(?:at socket|dial unix) ({_PATH}\w)|(?<![\w./@+-])({_PATH}\.sock(?:et)?)\b"


@dataclass(frozen=True, slots=True)
class Candidate:
    """One of several causes of the same message."""

    cause: str
    sign: str
    """What shows that it is this one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    id: str
    phrases: tuple[str, ...]
    """Literal texts, one of which must appear. None holds a double quote, which logs escape."""
    context: str = ""
    """A pattern that must also be found, where the phrases are too common by themselves."""
    names: str = _SOCKET
    """A pattern whose first matching group is the subject."""
    rank: int = 0
    """0 for a cause, 1 for a message that wraps causes, 2 for words that fit many things."""
    subject: str = ""
    """The socket, resource, driver or claim that a matched message names, if it names one."""
    title: str
    cause: str
    candidates: tuple[Candidate, ...] = ()
    fix: str
    severity: Literal["error", "warning", "info"] = "error"
    follows: tuple[str, ...] = ()
    """IDs of the diagnoses that, about the same subject, make this one a mere consequence."""
    ended_by: tuple[str, ...] = ()
    """Literal texts that, in a later line about the same subject, show that this is over."""

    @classmethod
    def from_table(cls, id: str, table: dict[str, Any]) -> Self:
        fields = {key: _field(key, value) for key, value in table.items()}
        return cls(id=id, **fields)

    @property
    def explanation(self) -> list[str]:
        """The cause and, if there are several, each with how to tell it from the others."""
        each = (f"Possible cause: {one.cause} To tell: {one.sign}" for one in self.candidates)
        return [self.cause, *each]

    def match(self, message: str) -> Self | None:
        """Diagnose a message that holds one of the phrases."""
        if not re.search(self.context, message):
            return None
        found = re.search(self.names, message)
        return replace(self, subject=next(filter(None, found.groups()), "")) if found else self

    def spans(self, message: str) -> list[tuple[int, int]]:
        """Where a message that matches has its phrases, its context and its subject."""
        patterns = (*map(re.escape, self.phrases), self.context, self.names)
        return [found.span() for each in patterns if each and (found := re.search(each, message))]


def excerpt(message: str, spans: list[tuple[int, int]]) -> str:
    """Only these parts of it, with the first and last letters that a pattern leaves out."""
    kept = {index for start, end in spans for index in range(start, end)}
    for word in re.finditer("[A-Za-z]+", message) if kept else ():
        if not kept.isdisjoint(letters := range(*word.span())):
            kept.update(letters)
    runs = itertools.groupby(range(len(message)), kept.__contains__)
    return " ... ".join("".join(message[i] for i in run) for is_kept, run in runs if is_kept)


def _field(key: str, value: Any) -> Any:
    if key == "candidates":
        return tuple(Candidate(_prose(one["cause"]), _prose(one["sign"])) for one in value)
    if key in ("context", "names"):
        for shorthand, pattern in _SHORTHANDS.items():
            value = value.replace(shorthand, pattern)
    if key in ("cause", "fix"):
        return _prose(value)
    return tuple(value) if isinstance(value, list) else value


def _prose(text: str) -> str:
    return " ".join(text.split())
