"""Kubernetes' protobuf, read and written by the table of fields."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from nodeplug.apiserver.refusals import refusal
from nodeplug.apiserver.schema import Field, Schema
from nodeplug.kube.objects import Object

MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"

_Value = int | bytes


def decode(body: bytes, message: str, schema: Schema) -> Object:
    """The object in a Kubernetes protobuf envelope. Unknown fields are skipped."""
    try:
        if not body.startswith(_MAGIC):
            raise ValueError("the prefix k8s is missing")
        envelope = body[len(_MAGIC) :]
        names = _bytes(_field(envelope, 1))
        return _message(_bytes(_field(envelope, 2)), message, schema) | {
            "apiVersion": _bytes(_field(names, 1)).decode(),
            "kind": _bytes(_field(names, 2)).decode(),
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


def _message(data: bytes, message: str, schema: Schema) -> Object:
    by_number = {field.number: field for field in schema[message].values() if field.number}
    result: Object = {}
    for number, value in _fields(data):
        if (field := by_number.get(number)) is None:
            continue
        if field.mark == "*":
            result.setdefault(field.name, []).append(_value(value, field, schema))
        elif field.mark == "%":
            entry = _bytes(value)
            key = _bytes(_field(entry, 1)).decode()
            result.setdefault(field.name, {})[key] = _value(_field(entry, 2), field, schema)
        else:
            result[field.name] = _value(value, field, schema)
    return result


def _value(value: _Value, field: Field, schema: Schema) -> Any:
    match field.type:
        case "int":
            return _signed(value)
        case "bool":
            return bool(_signed(value))
        case "string":
            return _bytes(value).decode()
        case "time":
            seconds = _signed(_field(_bytes(value), 1) or 0)
            return datetime.fromtimestamp(seconds, UTC).isoformat() if value else None
        case "quantity" | "raw" | "Opaque":
            # Protobuf wraps these in a message of one field, where JSON has the bare value.
            inner = _bytes(_field(_bytes(value), 1))
            if not inner:
                return None
            if field.type == "Opaque":
                return _message(inner, field.type, schema)
            return msgspec.Raw(inner) if field.type == "raw" else inner.decode()
    return _message(_bytes(value), field.type, schema)


def _field(data: bytes, number: int) -> _Value:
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
