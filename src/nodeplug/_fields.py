"""Checks that the value classes share, so that a mistake is reported where it is made."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NoReturn, TypeVar

from nodeplug._text import encodable
from nodeplug.errors import DriverError

T = TypeVar("T")

EMPTY: Mapping[str, Any] = MappingProxyType({})


def refuse(field: str, value: object, wanted: str) -> NoReturn:
    # Only the type is shown, because the value may be a secret.
    raise DriverError(f"{field} is of type {type(value).__name__}", f"give it {wanted}")


def text(field: str, value: object) -> str:
    """A non-empty string that protobuf and JSON can carry."""
    if not isinstance(value, str):
        refuse(field, value, "a str")
    if not value or "\0" in value or encodable(value) != value:
        raise DriverError(f"{field} is {value!r}", "give it non-empty, valid Unicode without NUL")
    return value


def absolute_path(field: str, value: Any) -> str:
    path = text(field, value.__fspath__() if hasattr(value, "__fspath__") else value)
    if not path.startswith("/"):
        raise DriverError(f"{field} is {path!r}", "give it an absolute path")
    return path


def tuple_of(field: str, values: object, kind: type[T]) -> tuple[T, ...]:
    if values == ():
        return ()
    if type(values) is not tuple and (isinstance(values, str) or not isinstance(values, Iterable)):
        refuse(field, values, f"a list of {kind.__name__}")
    items = tuple(values)
    for item in items:
        if not isinstance(item, kind):
            refuse(f"an item of {field}", item, f"a {kind.__name__}")
    return items


def unsigned(field: str, value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**32:
        raise DriverError(f"{field} is {value!r}", "give it an unsigned int")
    return value


def mapping_of(field: str, values: object, *kinds: type) -> Mapping[str, Any]:
    """A private copy, so that the author's later changes cannot reach a snapshot."""
    if values is EMPTY or values == {}:
        return EMPTY
    if not isinstance(values, Mapping):
        refuse(field, values, "a dict")
    copy = {}
    for key, value in values.items():
        text(f"a key of {field}", key)
        if not isinstance(value, kinds):
            refuse(f"{field}[{key!r}]", value, " or ".join(kind.__name__ for kind in kinds))
        copy[key] = encodable(value) if isinstance(value, str) else value
    return copy or EMPTY


def environment(field: str, values: object) -> Mapping[str, str]:
    env = mapping_of(field, values, str)
    for key, value in env.items():
        if "=" in key or "\0" in value:
            raise DriverError(
                f"{field}[{key!r}] cannot be an environment variable",
                "leave '=' out of its name and NUL out of its value",
            )
    return env
