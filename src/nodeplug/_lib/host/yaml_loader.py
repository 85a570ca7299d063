"""Reading YAML, and JSON as YAML, as Kubernetes does and within limits.

Importing this loads PyYAML, so code that a driver runs imports it only when it has a file to read.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from nodeplug._lib.host.text import decode

_MAX_DEPTH = 200  # libyaml's composer recurses in C
_TOO_DEEP = f"it nests more than {_MAX_DEPTH} levels deep"
_MAX_VALUES = 1_000_000
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")
_ESCAPE = re.compile(r"(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})|\\.")
_TAG = "tag:yaml.org,2002:"
# Go's parser is a port of libyaml. PyYAML's own refuses tabs that those two take.
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class YamlError(ValueError):
    """Its text never quotes the file, which may hold a secret."""


class _Loader(_Base):  # type: ignore[misc]
    def resolve(self, kind: type, value: str | None, implicit: Any) -> Any:
        """As in Go, 1e3 is a number, while 2026-01-01, 1:30 and = are text."""
        tag = super().resolve(kind, value, implicit)
        if value and (":" in value or tag in (f"{_TAG}timestamp", f"{_TAG}value")):
            return f"{_TAG}str"
        if value and implicit[0] and _EXPONENT.fullmatch(value) and math.isfinite(float(value)):
            return f"{_TAG}float"
        return tag


def load_all(data: bytes) -> list[Any]:
    """The documents that are not empty. Raises YamlError."""
    try:
        text = decode(data)
        if text.lstrip().startswith("{"):  # JSON may escape a character as two, and YAML may not
            text = _ESCAPE.sub(lambda m: json.loads(f'"{m[1]}"') if m[1] else m[0], text)
        _check_size(events(text))
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except YamlError:
        raise
    except UnicodeDecodeError:
        raise YamlError("invalid YAML: it is not UTF-8 or UTF-16 text") from None
    except Exception as error:  # PyYAML lets all sorts out, for a value that does not fit its tag
        raise YamlError(_describe(error, len(text.splitlines()))) from None


def load(data: bytes) -> Any:
    """The first document, or None. Kubernetes' loaders of a single object ignore the rest too."""
    return next(iter(load_all(data)), None)


def events(text: str) -> Iterator[Any]:
    """The parser's events, for a caller that sets its own limits. They raise yaml.YAMLError."""
    return iter(yaml.parse(text.encode(errors="replace"), _Base))


def _describe(error: Exception, lines: int) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return "invalid YAML"
    if "nesting depth" in str(error):  # libyaml reads ahead, and may reach its own limit first
        return _TOO_DEEP
    place = f"invalid YAML in line {min(error.problem_mark.line + 1, lines)}"
    # Only libyaml's own sentences are fixed. PyYAML's hold parts of the file.
    syntax = isinstance(error, yaml.scanner.ScannerError | yaml.parser.ParserError)
    return f"{place}: {error.problem}" if syntax and yaml.__with_libyaml__ else place


def _check_size(stream: Iterator[Any]) -> None:
    """Before anything is built: an alias repeats its anchor, so a small file can be vast."""
    total = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in stream:
        if isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = _MAX_VALUES  # until it ends, an alias to it is endless
            open_collections.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = total - before
            continue
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > _MAX_VALUES:
            raise YamlError("it holds more than a million values, with any aliases expanded")
        if len(open_collections) > _MAX_DEPTH:
            raise YamlError(_TOO_DEEP)
