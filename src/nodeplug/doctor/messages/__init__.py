"""The catalogue: what a message from a node, a plugin or a pod means, and what to do about it.

Its entries are the TOML files beside this one. This is all of the doctor that a node loads, so it
imports only the standard library, and a file is read only when it is first searched.
"""

import functools
import itertools
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

TOPICS = {
    "registration": "Registering a plugin",
    "scheduling": "Scheduling",
    "admission": "Admission",
    "dra": "DRA",
    "nvidia": "NVIDIA",
    "vendors": "AMD, Intel, SR-IOV, KubeVirt and HAMi",
    "runtime": "The container runtime and CDI",
    "devices": "Opening a device",
}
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


def tables(name: str) -> dict[str, Any]:
    """One of the TOML files."""
    import tomllib

    return tomllib.loads((Path(__file__).parent / f"{name}.toml").read_text("utf-8"))


@functools.cache
def catalogue(topic: str | None = None) -> tuple[Diagnosis, ...]:
    """The entries of one topic, or of all, in the order in which they are tried.

    Go wraps one error in another, so a line can hold several known messages. The first entry that
    matches wins, so they run from the innermost cause to the outermost wrapper.
    """
    names = [topic] if topic else TOPICS
    entries = (Diagnosis.from_table(*entry) for name in names for entry in tables(name).items())
    return tuple(sorted(entries, key=lambda known: known.rank))


def explain(message: str, topic: str | None = None) -> Diagnosis | None:
    """Diagnose the known message that appears anywhere in `message`, if there is one."""
    for phrase, known in _phrases(topic):
        if phrase in message and (diagnosis := known.match(message)):
            return diagnosis
    return None


@functools.cache
def _phrases(topic: str | None) -> list[tuple[str, Diagnosis]]:
    return [(phrase, known) for known in catalogue(topic) for phrase in known.phrases]
