"""Gives a body the form that it would have after passing through the Go types.

Wrong types are refused, unknown and gated fields dropped, empty ones left out, and quantities and
times rewritten. Later steps can rely on the shape, and drivers see what a real server would return.
`decode` and `encode` read and write Kubernetes' protobuf by the same table of fields.

Opaque parameters and status data are stored and compared as bytes. In a stored object each is a
`msgspec.Raw`. Protobuf carries those bytes, and JSON respells them.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar, cast

import msgspec
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec import Raw

from nodeplug._lib.kube import opaque
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.quantity import format_quantity, parse_quantity
from nodeplug.kubelet.apiserver.schema import PLAIN, Field, Schema, refusal

_T = TypeVar("_T")

_TEXT = rb'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_NUMBER = rb"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(rb"(%b)|(%b)|(true|false|null)|[^ \t\r\n]" % (_TEXT, _NUMBER))
# Of tokens, where " stands for any text and 0 for any other value.
_COLLECTION = re.compile(rb'\[(?:["0](?:,["0])*+)?\]|\{(?:":["0](?:,":["0])*+)?\}')
_ESCAPED = re.compile("[&<>]|\u2028|\u2029".encode())
_MAX_DEPTH = 100
_ZERO: dict[str, Any] = {"string": "", "int": 0, "bool": False, "quantity": "0"}
_EXPECTED = {
    "string": "a string",
    "bool": "true or false",
    "int": "a 64-bit integer",
    "quantity": "a quantity such as 80Gi",
    "time": "an RFC 3339 time",
    "json": f"JSON that is nested at most {_MAX_DEPTH} deep",
    "raw": "JSON; from Python, give what is very deep as msgspec.Raw",
}
MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"
_Value = int | bytes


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


class Canonicalizer:
    def __init__(self, schema: Schema, gates: Mapping[str, bool]) -> None:
        self._schema = schema
        self._gates = gates
        self.unknown: list[str] = []  # the paths of the fields that this version does not have
        self.gated: dict[str, str] = {}  # those that were dropped, with the gate that is off

    def message(self, value: Any, message: str, path: str = "") -> Object:
        if not isinstance(value, dict):
            raise _mismatch(path, "an object")
        fields = self._schema[message]
        prefix = f"{path}." if path else ""
        result: Object = {}
        for name, item in value.items():
            field = fields.get(name)
            if field is None or (field.gate and field.gate not in self._gates):
                self.unknown.append(f"{prefix}{name}")
            elif item is not None:
                item = self._field(item, field, prefix + name)
                if field.guarded and not self._gates[field.gate]:
                    self.gated[prefix + name] = field.gate
                    continue
                if item or field.mark in ("?", "!") or field.type == "json":
                    result[name] = item
        for name, field in fields.items():
            if field.mark == "!" and name not in result:
                result[name] = self._value(None, field.type, prefix + name)
        return result

    def plain(self, value: Any) -> Object:
        """An object of which only the kind and the metadata are understood."""
        known = self.message(value, PLAIN)
        self.unknown = [path for path in self.unknown if path.startswith("metadata.")]
        copied: Object = self._value(value, "json", "")
        return copied | known

    def _field(self, value: Any, field: Field, path: str) -> Any:
        if field.mark == "*":
            if not isinstance(value, list | tuple):
                raise _mismatch(path, "a list")
            return [self._value(item, field.type, f"{path}[{i}]") for i, item in enumerate(value)]
        if field.mark == "%":
            if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
                raise _mismatch(path, "an object")
            return {key: self._value(value[key], field.type, f"{path}[{key}]") for key in value}
        return self._value(value, field.type, path)

    def _value(self, value: Any, type_: str, path: str) -> Any:
        if type_ in self._schema:
            return self.message({} if value is None else value, type_, path)
        if value is None:
            return _ZERO.get(type_)
        try:
            match type_:
                case "string" if isinstance(value, str):
                    return value
                case "bool" if isinstance(value, bool):
                    return value
                case "int" if type(value) is int and -(2**63) <= value < 2**63:
                    return value
                case "quantity" if type(value) in (str, int, float):
                    text = str(value).strip()
                    return format_quantity(parse_quantity(text), like=text)
                case "time" if isinstance(value, str):
                    if (moment := datetime.fromisoformat(value)).tzinfo:
                        return timestamp(moment)
                case "json":
                    return _copy(value, _MAX_DEPTH)
                case "raw":
                    return stored(value)
        except (TypeError, ValueError, OverflowError, RecursionError):
            pass
        raise _mismatch(path, _EXPECTED[type_])


def _mismatch(path: str, expected: str) -> ApiError:
    return refusal(400, f"cannot decode the body: {path or 'it'} must be {expected}")


def _copy(value: Any, depth: int) -> Any:
    if depth >= 0 and isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _copy(item, depth - 1) for key, item in value.items()}
    if depth >= 0 and isinstance(value, list | tuple):
        return [_copy(item, depth - 1) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Raw):  # as in a ResourceClaimTemplate
        return stored(value)
    raise ValueError


def timestamp(moment: datetime | None = None) -> str:
    """A time (by default, now) as the API writes it."""
    utc = (moment or datetime.now(UTC)).astimezone(UTC)
    return utc.isoformat(timespec="seconds").replace("+00:00", "Z")


def decode(body: bytes, message: str, schema: Schema) -> Object:
    """The object in a Kubernetes protobuf envelope. Unknown fields are skipped."""
    try:
        if not body.startswith(_MAGIC):
            raise ValueError("the prefix k8s is missing")
        envelope = body[len(_MAGIC) :]
        names = _bytes(_numbered(envelope, 1))
        return _read_message(_bytes(_numbered(envelope, 2)), message, schema) | {
            "apiVersion": _bytes(_numbered(names, 1)).decode(),
            "kind": _bytes(_numbered(names, 2)).decode(),
        }
    except (ValueError, OverflowError, OSError, DecodeError) as error:
        raise refusal(400, f"the body is not a {message} in protobuf: {error}") from None


def encode(item: Object, message: str, schema: Schema) -> bytes:
    """A canonical object in that envelope."""
    names = _tagged(1, item["apiVersion"].encode()) + _tagged(2, item["kind"].encode())
    return _MAGIC + _tagged(1, names) + _tagged(2, _written_message(item, message, schema))


def _written_message(item: Object, message: str, schema: Schema) -> bytes:
    values: list[tuple[int, _Value]] = []
    for field in schema[message].values():
        if not field.number or (value := item.get(field.name)) is None:
            continue
        if field.mark == "%":
            values += [
                (field.number, _tagged(1, key.encode()) + _tagged(2, _written(each, field, schema)))
                for key, each in value.items()
            ]
        else:
            listed = value if field.mark == "*" else [value]
            values += [(field.number, _written(each, field, schema)) for each in listed]
    return b"".join(_tagged(number, value) for number, value in values)


def _written(value: Any, field: Field, schema: Schema) -> _Value:
    match field.type:
        case "int" | "bool":
            return int(value)
        case "string":
            return str(value).encode()
        case "time":
            return _tagged(1, int(datetime.fromisoformat(value).timestamp()))
        case "quantity":
            return _tagged(1, value.encode())
        case "raw":
            return _tagged(1, bytes(value))
        case "Opaque":
            return _tagged(1, _written_message(value, field.type, schema))
    return _written_message(value, field.type, schema)


def _tagged(number: int, value: _Value) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)


def _read_message(data: bytes, message: str, schema: Schema) -> Object:
    by_number = {field.number: field for field in schema[message].values() if field.number}
    result: Object = {}
    for number, value in _fields(data):
        if (field := by_number.get(number)) is None:
            continue
        if field.mark == "*":
            result.setdefault(field.name, []).append(_read(value, field, schema))
        elif field.mark == "%":
            entry = _bytes(value)
            key = _bytes(_numbered(entry, 1)).decode()
            result.setdefault(field.name, {})[key] = _read(_numbered(entry, 2), field, schema)
        else:
            result[field.name] = _read(value, field, schema)
    return result


def _read(value: _Value, field: Field, schema: Schema) -> Any:
    match field.type:
        case "int":
            return _signed(value)
        case "bool":
            return bool(_signed(value))
        case "string":
            return _bytes(value).decode()
        case "time":
            seconds = _signed(_numbered(_bytes(value), 1) or 0)
            return datetime.fromtimestamp(seconds, UTC).isoformat() if value else None
        case "quantity" | "raw" | "Opaque":
            # Protobuf wraps these in a message of one field, where JSON has the bare value.
            inner = _bytes(_numbered(_bytes(value), 1))
            if not inner:
                return None
            if field.type == "Opaque":
                return _read_message(inner, field.type, schema)
            return msgspec.Raw(inner) if field.type == "raw" else inner.decode()
    return _read_message(_bytes(value), field.type, schema)


def _numbered(data: bytes, number: int) -> _Value:
    return dict(_fields(data)).get(number, b"")


def _fields(data: bytes) -> Iterator[tuple[int, _Value]]:
    """A message without fields keeps them all as unknown ones, by number and undecoded."""
    fields: Any = UnknownFieldSet(Empty.FromString(data))  # its stub is not iterable
    for field in fields:
        if isinstance(field.data, int | bytes):  # Kubernetes has no groups
            yield field.field_number, field.data


def _bytes(value: _Value) -> bytes:
    if isinstance(value, int):
        raise ValueError("an integer stands where a string or message belongs")
    return value


def _signed(value: _Value) -> int:
    if isinstance(value, bytes):
        raise ValueError("a string or message stands where an integer belongs")
    return value - 2**64 if value >= 2**63 else value
