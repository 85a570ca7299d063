"""The JSON that an API server stores without reading it, and that tenants write. No I/O.

Opaque parameters, a device status's `data` and `managedFields` are whatever their writer sent. Go
takes them nested 10,000 deep and with broken Unicode, where every Python decoder gives up on the
whole reply. As Python objects they can also take 25 times their size. So they are cut out of the
bytes first, and each is decoded alone or stays a `msgspec.Raw`, which msgspec writes back as it is.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from nodeplug._lib.kube.objects import Object

MAX_DEPTH = 100  # leaves room on the stack for whoever walks the value

# A quote in a string is escaped, so these match only keys. A label or quantity of the same name
# has a string for its value. A slice's attribute has an object, so slices are not cut this way.
IN_CLAIMS = re.compile(rb'[{,]\s*"(?:parameters|data|fieldsV1)"\s*:\s*(?=[{\[])')
IN_METADATA = re.compile(rb'[{,]\s*"fieldsV1"\s*:\s*(?=[{\[])')

_BRACKETS = re.compile(rb'(?:[^"\[\]{}]++|"(?:[^"\\]++|\\.)*+")*+(?:([\[{]+)|([\]}]+))', re.DOTALL)
_GAP = "-Infinity"  # no JSON has it, and the standard decoder calls back for it


def decode(data: bytes, *, raw: bool = False, keys: re.Pattern[bytes] = IN_CLAIMS) -> Object:
    """An object or a list of them. Raises msgspec.DecodeError or UnicodeError.

    raw: every opaque value stays Raw. Otherwise only those that `load` refuses do.
    """
    pieces, values, position = [], [], 0
    for start, end in _spans(data, keys):
        pieces.append(data[position:start])
        values.append(data[start:end])
        position = end
    values.reverse()

    def fill(constant: str) -> Any:
        if constant != _GAP or not values:
            raise ValueError(f"{constant} is not JSON")
        value = msgspec.Raw(values.pop())
        try:
            return value if raw else load(value)
        except ValueError:
            return value

    try:
        if not pieces:
            return msgspec.json.decode(data, type=Object)
        decoded = json.loads(_GAP.encode().join([*pieces, data[position:]]), parse_constant=fill)
    except (ValueError, RecursionError) as error:
        raise msgspec.DecodeError(str(error)) from None
    return msgspec.convert(decoded, Object)


def load(value: msgspec.Raw) -> Any:
    """As plain values. Raises ValueError, whose text quotes nothing of it."""
    data = bytes(value)
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH and _measure(data, 0)[1] > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        return msgspec.json.decode(data)
    except (msgspec.MsgspecError, UnicodeError):
        raise ValueError("it has a number or text that is not valid in JSON") from None


def without_unreadable(data: bytes, keys: re.Pattern[bytes] = IN_CLAIMS) -> bytes:
    """The same JSON, with null for each opaque value that `load` refuses."""
    pieces, position = [], 0
    for start, end in _spans(data, keys):
        try:
            load(msgspec.Raw(data[start:end]))
        except ValueError:
            pieces.append(data[position:start])
            position = end
    return b"null".join([*pieces, data[position:]])


def _spans(data: bytes, keys: re.Pattern[bytes]) -> Iterator[tuple[int, int]]:
    end = 0
    while key := keys.search(data, end):
        end, _ = _measure(data, key.end())
        yield key.end(), end


def _measure(data: bytes, position: int) -> tuple[int, int]:
    """Where the object or list at `position` ends, and how deep it is. Nothing recurses."""
    depth = deepest = 0
    while run := _BRACKETS.match(data, position):
        position = run.end()
        if run[1]:
            depth += len(run[1])
            deepest = max(deepest, depth)
        elif (depth := depth - len(run[2])) <= 0:
            return position + depth, deepest
    return len(data), deepest  # it is cut short, which the decoder reports
