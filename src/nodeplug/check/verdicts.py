"""How a check ends, other than by returning what it saw."""

from collections.abc import Iterable

_LISTED = 4


class Verdict(Exception):
    """The argument says what was seen."""


class Problem(Verdict):
    """The check's expectation is not met. It counts as the check's severity."""


class Minor(Verdict):
    """A warning, whatever the check's severity."""


class Broken(Verdict):
    """The program hung or crashed: a failure, whatever the check's severity."""


class Skip(Verdict):
    """There is nothing to check."""


def some(items: Iterable[object]) -> str:
    """A short list for a message."""
    texts = sorted({str(item)[:120] for item in items})
    more = f" and {len(texts) - _LISTED} more" if len(texts) > _LISTED else ""
    return ", ".join(texts[:_LISTED]) + more


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
