"""How a run is refused, and how a check ends other than by returning what it saw.

A check raises its verdict, so that a helper at any depth can end it. The runner turns the verdict
into a status.
"""

from collections.abc import Iterable

from nodeplug._text import first_few
from nodeplug.errors import ConfigError

_LISTED = 4


class UsageError(ConfigError):
    """The checker was called wrongly, and no program has run."""


class Verdict(Exception):
    """The argument says what was seen."""


class Fail(Verdict):
    """The check's expectation is not met. It counts as the check's severity."""


class Warn(Verdict):
    """A warning, whatever the check's severity."""


class Abort(Verdict):
    """The program hung or crashed: a failure, whatever the check's severity."""


class Skip(Verdict):
    """There is nothing to check."""


def some(items: Iterable[object]) -> str:
    """A short list for a message."""
    return first_few(sorted({str(item)[:120] for item in items}), _LISTED)
