"""Opaque parameters and status data, which an API server stores and compares as bytes.

In a stored object each is a `msgspec.Raw`. Protobuf carries those bytes, and JSON respells them.
"""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw

from nodeplug.kube import opaque

_T = TypeVar("_T")

_TEXT = rb'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_NUMBER = rb"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(rb"(%b)|(%b)|(true|false|null)|[^ \t\r\n]" % (_TEXT, _NUMBER))
# Of tokens, where " stands for any text and 0 for any other value.
_COLLECTION = re.compile(rb'\[(?:["0](?:,["0])*+)?\]|\{(?:":["0](?:,":["0])*+)?\}')
_ESCAPED = re.compile("[&<>]|\u2028|\u2029".encode())


class _Spelt(dict[str, Any]):
    """A value that Python would spell otherwise. While it is not changed, it keeps its bytes."""

    raw: Raw


def stored(value: object) -> Raw:
    """Raises TypeError, ValueError or RecursionError if it is not JSON."""
    if isinstance(value, _Spelt) and _spell(value) == _spell(opaque.load(value.raw)):
        return value.raw
    raw = value if isinstance(value, Raw) else _spell(value)
    _check_syntax(bytes(raw))
    return raw


def as_json(item: _T) -> _T:
    """As Go writes it into JSON: compact, and with escapes for HTML."""

    def compact(raw: Raw) -> Raw:
        return _escape(b"".join(token[0] for token in _TOKEN.finditer(bytes(raw))))

    return cast(_T, _mapped(item, compact))


def as_python(item: _T) -> _T:
    """A copy with plain values. One that Python cannot hold stays Raw."""

    def load(raw: Raw) -> object:
        try:
            value = opaque.load(raw)
        except ValueError:
            return raw
        if isinstance(value, dict) and _spell(value) != raw:
            value = _Spelt(value)
            value.raw = raw
        return value

    data = msgspec.json.encode(item)
    walk = opaque.IN_CLAIMS.search(data)  # which takes four times as long
    return cast(_T, _mapped(item, load) if walk else msgspec.json.decode(data))


def is_object(raw: Raw) -> bool:
    """Whether Go can decode this JSON into a map, where every number is a float."""
    tokens = list(_TOKEN.finditer(bytes(raw)))
    return tokens[0][0] == b"{" and all(math.isfinite(float(t[2])) for t in tokens if t[2])


def _spell(value: object) -> Raw:
    return _escape(msgspec.json.encode(value))


def _escape(data: bytes) -> Raw:
    return Raw(_ESCAPED.sub(lambda found: b"\\u%04x" % ord(found[0].decode()), data))


def _check_syntax(data: bytes) -> None:
    """Every decoder at hand recurses, and Go's takes more depth than 10 KiB can hold."""
    pending, starts = bytearray(), []
    for token in _TOKEN.finditer(data):
        if token.lastindex:
            pending += b'"' if token[1] else b"0"
            continue
        if token[0] in b"[{":
            starts.append(len(pending))
        pending += token[0]
        if token[0] in b"]}" and starts and _COLLECTION.fullmatch(pending, starts[-1]):
            pending[starts.pop() :] = b"0"
        elif token[0] not in b"[{,:":
            raise ValueError("it is not JSON")
    if bytes(pending) not in (b'"', b"0"):
        raise ValueError("it is not JSON")


def _mapped(value: Any, change: Callable[[Raw], object]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, Raw) else value
