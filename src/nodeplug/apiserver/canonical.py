"""Gives a decoded body the form that it would have after passing through the Go types.

Wrong types are refused, unknown and gated fields dropped, empty ones left out, and quantities and
times rewritten. Later steps can rely on the shape, and drivers see what a real server would return.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec import Raw

from nodeplug.apiserver import spelling
from nodeplug.apiserver.kinds import PLAIN
from nodeplug.apiserver.refusals import refusal
from nodeplug.apiserver.schema import Field, Schema
from nodeplug.kube.errors import ApiError
from nodeplug.kube.objects import Object
from nodeplug.kube.quantity import format_quantity, parse_quantity

_MAX_DEPTH = 100
_ZERO: dict[str, Any] = {"string": "", "int": 0, "bool": False, "quantity": "0"}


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
                    return spelling.stored(value)
        except (TypeError, ValueError, OverflowError, RecursionError):
            pass
        raise _mismatch(path, _EXPECTED[type_])


_EXPECTED = {
    "string": "a string",
    "bool": "true or false",
    "int": "a 64-bit integer",
    "quantity": "a quantity such as 80Gi",
    "time": "an RFC 3339 time",
    "json": f"JSON that is nested at most {_MAX_DEPTH} deep",
    "raw": "JSON; from Python, give what is very deep as msgspec.Raw",
}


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
        return spelling.stored(value)
    raise ValueError


def timestamp(moment: datetime | None = None) -> str:
    """A time (by default, now) as the API writes it."""
    utc = (moment or datetime.now(UTC)).astimezone(UTC)
    return utc.isoformat(timespec="seconds").replace("+00:00", "Z")
