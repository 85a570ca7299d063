"""How a check ends, other than by returning what it saw."""

from collections.abc import Iterable

from nodeplug.model.text import first_few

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
    return first_few(sorted({str(item)[:120] for item in items}), _LISTED)
