"""A document as a tree that keeps each scalar's spelling and line, and the problems found in it.

The usual loaders turn the USB IDs 0403 and 1e10 into the numbers 259 and 10000000000.0. Here every
scalar stays text, and the setting that it belongs to decides what it means. Every node has its
location, so all of a file's problems are reported at once, each with its line.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from nodeplug import ConfigError
from nodeplug._text import printable
from nodeplug.errors import with_fix

_MAX_LISTED = 100
_MAX_QUOTED = 80


class Location(NamedTuple):
    """A file, flag or variable, and the line in it if it has lines."""

    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


class ConfigProblem(Exception):
    """One mistake. Raised where reading cannot go on, and collected in `ConfigProblems`."""

    def __init__(self, place: Location, cause: str, fix: str) -> None:
        super().__init__(printable(with_fix(f"{place}: {cause}", fix)))
        self.place = place


@dataclass
class ConfigProblems:
    errors: list[ConfigProblem] = field(default_factory=list)
    warnings: list[ConfigProblem] = field(default_factory=list)

    def error(self, place: Location, cause: str, fix: str) -> None:
        self.errors.append(ConfigProblem(place, cause, fix))

    def warn(self, place: Location, cause: str, fix: str) -> None:
        self.warnings.append(ConfigProblem(place, cause, fix))

    def as_error(self) -> ConfigError:
        # A misspelt key is often why a required one is missing, so warnings are shown too.
        warnings = (f"warning: {line}" for line in _lines(self.warnings))
        return ConfigError("\n".join([*_lines(self.errors), *warnings]))

    def check(self) -> list[str]:
        """Return the warnings, or raise all errors at once."""
        if self.errors:
            raise self.as_error()
        return _lines(self.warnings)


def _lines(problems: list[ConfigProblem]) -> list[str]:
    lines = list(dict.fromkeys(map(str, sorted(problems, key=lambda problem: problem.place))))
    if len(lines) > _MAX_LISTED:
        lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
    return lines


def quote(text: str) -> str:
    return repr(text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "...")


def suggest(word: str, choices: list[str]) -> str:
    """A fix for an unknown word: the choice that it resembles, or else all of them."""
    meant = resembling(word, choices)
    return f"did you mean {meant!r}?" if meant else f"use one of {', '.join(choices)}"


def resembling(word: str, choices: Sequence[str], *, closely: bool = False) -> str | None:
    from difflib import get_close_matches

    by_lower = {choice.lower(): choice for choice in choices}
    word = word.lower()[:_MAX_QUOTED]
    longer = [choice for choice in by_lower if len(word) > 2 and choice.startswith(word)]
    close = longer or get_close_matches(word, by_lower, n=1, cutoff=0.8 if closely else 0.6)
    return by_lower[close[0]] if close else None


MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded


@dataclass(frozen=True, slots=True)
class Scalar:
    place: Location
    text: str
    quoted: bool = False


@dataclass(frozen=True, slots=True)
class Items:
    place: Location
    items: "list[Node]"


@dataclass(frozen=True, slots=True)
class Pairs:
    place: Location
    pairs: "list[tuple[Scalar, Node]]"


Node: TypeAlias = Scalar | Items | Pairs


def is_null(node: Node) -> bool:
    return isinstance(node, Scalar) and not node.quoted and node.text.lower() in ("", "~", "null")


def is_empty(node: Node) -> bool:
    """As a template leaves a value whose variable is unset."""
    if isinstance(node, Scalar):
        return is_null(node) or not node.text.strip()
    return isinstance(node, Items) and not node.items


def too_deep(place: Location) -> ConfigProblem:
    return ConfigProblem(place, f"it nests more than {MAX_DEPTH} levels deep", "check its brackets")


def too_many(place: Location) -> ConfigProblem:
    return ConfigProblem(
        place,
        f"it holds more than {MAX_VALUES:,} keys and values, with any aliases expanded",
        "use globs and count instead of listing every device",
    )
