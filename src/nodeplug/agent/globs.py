"""Go's glob rules, which generic-device-plugin's configurations are written for.

Unlike Python's, they negate with `[^...]`, escape with a backslash, and match dot files.
"""

import os
import posixpath
import re
from functools import lru_cache
from pathlib import Path

from nodeplug._lib.host.files import exists, resolve, under

_CHARACTER = r"(?:\\.|[^\\\]-])"
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_TOKEN = re.compile(
    rf"\[(?P<negated>\^)?+(?P<ranges>(?:{_CHARACTER}(?:-{_CHARACTER})?)++)\]|\\.|[^\[\\]", re.DOTALL
)
_MAGIC = re.compile(r"[*?[\\]")


def clean(pattern: str) -> str:
    return "/" + posixpath.normpath(pattern).lstrip("/")


def is_literal(pattern: str) -> bool:
    return not _MAGIC.search(pattern)


def check(pattern: str) -> None:
    """Raise ValueError, with the reason, if the pattern is malformed."""
    for part in pattern.split("/"):
        if not is_literal(part):
            _tokens(part)


def matches(part: str, name: str) -> bool:
    """Whether a file name matches one component of a pattern."""
    return _compile(part).fullmatch(name) is not None


def expand(root: Path, pattern: str) -> list[str]:
    """The host paths that match, in byte order. A wildcard also matches a dangling link."""
    if is_literal(pattern):
        return [pattern] if exists(root, pattern) else []
    found = [""]
    globbing = False
    for part in pattern.split("/")[1:]:
        globbing = globbing or not is_literal(part)
        if globbing:
            found = [f"{d}/{n}" for d in found for n in _entries(root, d) if matches(part, n)]
        else:
            found = [f"{directory}/{part}" for directory in found]
    return sorted(found, key=None if all(map(str.isascii, found)) else os.fsencode)


def loosen(pattern: str) -> str:
    """A pattern of only `*` and `?` that matches at least as much, for watching."""

    def loose(part: str) -> str:
        tokens = (token[0] for token in _tokens(part))
        return "".join("?" if len(token) > 1 else token for token in tokens)

    return "/".join(part if is_literal(part) else loose(part) for part in pattern.split("/"))


def _entries(root: Path, directory: str) -> list[str]:
    try:
        return os.listdir(under(root, resolve(root, directory)))
    except OSError:
        return []


def _tokens(part: str) -> list[re.Match[str]]:
    tokens, position = [], 0
    while position < len(part):
        if not (token := _TOKEN.match(part, position)):
            escape = part[position] == "\\"
            raise ValueError("a '\\' escapes nothing" if escape else "a '[...]' is malformed")
        tokens.append(token)
        position = token.end()
    return tokens


@lru_cache(maxsize=1024)
def _compile(part: str) -> re.Pattern[str]:
    chunks = [""]  # what lies between the stars
    for token in _tokens(part):
        if token[0] == "*":
            chunks.append("")
        elif token["ranges"]:
            chunks[-1] += _character_class(token["ranges"], negated=bool(token["negated"]))
        else:
            chunks[-1] += "." if token[0] == "?" else re.escape(token[0][-1])
    # The first place where a chunk fits is always right, so matching never backtracks.
    middle = "".join(f"(?>.*?{chunk})" for chunk in chunks[1:-1] if chunk)
    last = f".*{chunks[-1]}" if len(chunks) > 1 else ""
    return re.compile(chunks[0] + middle + last, re.DOTALL)


def _character_class(ranges: str, *, negated: bool) -> str:
    bounds = [(ord(low[-1]), ord((high or low)[-1])) for low, high in _RANGE.findall(ranges)]
    inside = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in bounds if low <= high)
    if not inside:
        return "." if negated else "(?!)"
    return f"[^{inside}]" if negated else f"[{inside}]"
