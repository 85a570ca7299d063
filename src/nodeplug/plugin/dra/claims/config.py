"""Turn opaque parameters, which a tenant may have written, into `Driver.Config`."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect

from nodeplug._lib.kube import opaque
from nodeplug.errors import DriverError, NodeplugError, PrepareError

_OBJECT_TYPES = (inspect.StructType, inspect.DataclassType, inspect.TypedDictType)
_SEQUENCE_TYPES = (inspect.ListType, inspect.SetType, inspect.FrozenSetType, inspect.VarTupleType)
_QUOTED_VALUE = re.compile(r"^(Invalid (?:enum )?value) .*?( - at `[^`]*`)?$", re.DOTALL)


class InvalidConfig(PrepareError):
    """Not for our log: a `__post_init__` may have put a value into the message."""


class ConfigSchema:
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        try:
            self._shape = inspect.type_info(kind or dict)
        except (TypeError, NameError) as error:
            raise DriverError(f"Config cannot be used: {error}", "correct its types") from None
        self._tags = _tags(self._shape)
        # The field that says which member of a union is meant, such as "kind".
        self.tag_field: str | None = next(iter(self._tags), (None,))[0]
        if not (self._tags or isinstance(self._shape, (*_OBJECT_TYPES, inspect.DictType))):
            raise DriverError(
                f"Config is {kind!r}",
                "make it a dataclass, a msgspec Struct or dict, or a union of tagged Structs",
            )

    def parse(self, data: msgspec.Raw, whose: str, *, exact: bool = True) -> Any:
        """This runs the author's `__post_init__`. Unknown fields pass unless `exact`."""
        if (parameters := opaque.load(data)) is None:
            return None
        if self._kind is None:
            raise InvalidConfig(
                f"{whose} has configuration for this driver, which takes none",
                "remove it, or have the driver define Config",
            )
        fault = next(_faults(parameters, self._shape, "$"), None) if exact else None
        if self._tags and not any(parameters.get(field) == tag for field, tag in self._tags):
            tags = ", ".join(repr(tag) for _, tag in self._tags)
            fault = f"`$.{self.tag_field}` must be one of {tags}"
        if fault is None:
            try:
                return msgspec.json.decode(data, type=self._kind)
            except msgspec.ValidationError as error:
                fault = _QUOTED_VALUE.sub(r"\1\2", str(error))
            except NodeplugError as error:
                fault = error.cause
            except Exception as error:  # whose text, like a KeyError's, may be the tenant's value
                fault = f"the driver's Config raised {type(error).__name__}"
        raise InvalidConfig(f"{whose} has invalid configuration: {fault}", "correct its parameters")


def _tags(shape: inspect.Type) -> list[tuple[str, object]]:
    """The field and the tag of each member, if this is a union of tagged Structs alone."""
    members = shape.types if isinstance(shape, inspect.UnionType) else ()
    tags: list[tuple[str, object]] = [
        (m.tag_field, m.tag) for m in members if isinstance(m, inspect.StructType) and m.tag_field
    ]
    return tags if len(tags) == len(members) else []


def _faults(value: Any, shape: inspect.Type, path: str) -> Iterator[str]:
    """Unknown fields, which msgspec would ignore, and choices, which it would not list."""
    if isinstance(shape, inspect.Metadata):
        yield from _faults(value, shape.type, path)
    elif isinstance(shape, inspect.UnionType):
        for member in shape.types:
            if isinstance(value, dict | list) and _is_tagged_for(member, value):
                yield from _faults(value, member, path)
    elif isinstance(shape, _OBJECT_TYPES) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in shape.fields}
        for key, item in value.items():
            if key in fields:
                yield from _faults(item, fields[key], f"{path}.{key}")
            elif key != getattr(shape, "tag_field", None):
                known = ", ".join(fields) or "none"
                yield f"unknown field {key[:64]!r} at `{path}` (known fields: {known})"
    elif isinstance(shape, inspect.DictType) and isinstance(value, dict):
        for item in value.values():
            yield from _faults(item, shape.value_type, f"{path}[...]")
    elif isinstance(value, list):
        for index, (item, kind) in enumerate(zip(value, _item_types(shape, value), strict=False)):
            yield from _faults(item, kind, f"{path}[{index}]")
    elif isinstance(shape, inspect.LiteralType) and value not in shape.values:
        yield f"`{path}` must be one of {', '.join(map(repr, shape.values))}"


def _item_types(shape: inspect.Type, items: list[Any]) -> list[inspect.Type]:
    if isinstance(shape, _SEQUENCE_TYPES):
        return [shape.item_type] * len(items)
    if isinstance(shape, inspect.TupleType):
        return list(shape.item_types)
    if isinstance(shape, inspect.NamedTupleType | inspect.StructType):
        return [field.type for field in shape.fields]
    return []


def _is_tagged_for(member: inspect.Type, value: Any) -> bool:
    if isinstance(member, inspect.StructType) and member.tag_field and isinstance(value, dict):
        return bool(value.get(member.tag_field) == member.tag)
    return not isinstance(member, inspect.LiteralType)
