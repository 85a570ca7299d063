"""Kinds of setting. Each reads itself from a document and describes itself in JSON Schema."""

import dataclasses
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from nodeplug.agent.config.tree import (
    ConfigProblem,
    ConfigProblems,
    Items,
    Location,
    Node,
    Pairs,
    Scalar,
    is_empty,
    is_null,
    quote,
    suggest,
)

Schema = dict[str, Any]

IfEmpty = Literal["error", "warning", "default"]
"""What a setting without a value is. Only one whose default gives least may be let pass."""


class Reader(Protocol):
    def read(self, node: Node, key: str, problems: ConfigProblems) -> Any:
        """The value, or None once its errors are in `problems`. May also raise `ConfigProblem`."""

    def schema(self) -> Schema: ...


class Invalid(Exception):
    """Raised by a `Value`'s parser, with what is wrong and the fix."""


@dataclass(frozen=True)
class Value:
    """A scalar, as `parse` makes it from the text."""

    parse: Callable[[Scalar], Any]
    described: Schema

    def read(self, node: Node, key: str, problems: ConfigProblems) -> Any:
        if not isinstance(node, Scalar):
            raise ConfigProblem(
                node.place,
                f"{key} is {_shape(node)}, not a single value",
                "give one value, in quotes if it starts with '[' or '{'",
            )
        try:
            if re.search("[\0\ud800-\udfff\ufffd]", node.text):  # U+FFFD stands for a bad byte
                raise Invalid("is not valid text", "save the file as UTF-8, without NUL")
            return self.parse(node)
        except Invalid as error:
            cause, fix = error.args
            raise ConfigProblem(node.place, f"{key} {quote(node.text)} {cause}", fix) from None

    def schema(self) -> Schema:
        return self.described


def text(pattern: str, cause: str, fix: str) -> Value:
    def parse(scalar: Scalar) -> str:
        if not re.fullmatch(pattern, value := scalar.text.strip()):
            raise Invalid(cause, fix)
        return value

    return Value(parse, {"type": "string", "pattern": f"^{pattern}$"})


def choice(*choices: str) -> Value:
    def parse(scalar: Scalar) -> str:
        for name in choices:
            if name.lower() == scalar.text.strip().lower():
                return name
        raise Invalid("is unknown", suggest(scalar.text, list(choices)))

    return Value(parse, {"enum": list(choices)})


def number(highest: int, *, lowest: int = 0) -> Value:
    def parse(scalar: Scalar) -> int:
        written = scalar.text.strip().lower().replace("_", "")
        found = re.fullmatch(r"\+?0*([0-9]{1,20})(?:\.0+)?|0x([0-9a-f]{1,16})", written)
        fix = f"use a number from {lowest} to {highest}"
        if not found:
            raise Invalid("is not a whole number", fix)
        if not lowest <= (value := int(found[1]) if found[1] else int(found[2], 16)) <= highest:
            raise Invalid("is too small" if value < lowest else "is too large", fix)
        return value

    return Value(parse, {"type": "integer", "minimum": lowest, "maximum": highest})


def _flag(scalar: Scalar) -> bool:
    written = scalar.text.strip().lower()
    if written not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise Invalid("is neither true nor false", "write true or false")
    return written in ("true", "yes", "on", "1")


FLAG = Value(_flag, {"type": "boolean"})


@dataclass(frozen=True)
class ListOf:
    """A list, or its only item. The schema shows the short form only where it is usual."""

    item: Reader
    usually_one: bool = False
    skips_nulls: bool = False

    def read(self, node: Node, key: str, problems: ConfigProblems) -> Any:
        nodes = node.items if isinstance(node, Items) else [node]
        key = f"an item of {key}"
        if self.skips_nulls:
            nodes = [each for each in nodes if not is_null(each)]
        elif empty := next(filter(is_empty, nodes), None):
            raise ConfigProblem(empty.place, f"{key} is empty", "give it a value, or remove it")
        items = tuple(read(self.item, each, key, problems) for each in nodes)
        valid = tuple(item for item in items if item is not None)  # these are checked further
        return None if items and not valid else valid

    def schema(self) -> Schema:
        listed = {"type": "array", "items": self.item.schema()}
        return {"anyOf": [self.item.schema(), listed]} if self.usually_one else listed


@dataclass(frozen=True)
class MapOf:
    """Keys of the user's choice, whose letter case therefore counts."""

    key: Value
    value: Value

    def read(self, node: Node, key: str, problems: ConfigProblems) -> Any:
        values: dict[str, Any] = {}
        for name, value in _pairs(node, key, "NAME: value"):
            if is_null(value):
                fix = "give it one, in quotes if it is empty or 'null'"
                problems.error(name.place, f"{quote(name.text)} has no value", fix)
            if name.text in values:
                problems.error(name.place, f"{quote(name.text)} is set twice", "keep one")
            values[read(self.key, name, f"the name in {key}", problems)] = read(
                self.value, value, f"the value in {key}", problems
            )
        return None if None in values or None in values.values() else values

    def schema(self) -> Schema:
        names, values = self.key.schema(), self.value.schema()
        return {"type": "object", "propertyNames": names, "additionalProperties": values}


def setting(
    kind: Reader,
    doc: str,
    default: Any = dataclasses.MISSING,
    *,
    keys: str = "",
    if_empty: IfEmpty = "error",
) -> Any:
    """A field of a `Section`. Its key is the field's name, unless `keys` lists others."""
    metadata = {"kind": kind, "doc": doc, "keys": keys, "if_empty": if_empty}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Section:
    """A mapping with fixed keys. Sections compare by their settings, not by where they stand."""

    place: Location = dataclasses.field(default=Location("configuration"), compare=False)
    complete: bool = dataclasses.field(default=True, compare=False)
    """False if an invalid setting was left out, so that its default proves nothing."""

    misplaced: ClassVar[Mapping[str, str]] = {}
    """Fixes for keys that people put here but that belong elsewhere."""

    one_of: ClassVar[tuple[str, ...]] = ()
    """Keys of which it must have exactly one."""

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        """Its settings, by key."""
        return {
            key: field
            for field in dataclasses.fields(cls)
            if field.metadata
            for key in field.metadata["keys"].split() or [field.name]
        }

    @classmethod
    def can_ignore(cls, key: str) -> bool:
        """Whether an unknown key, in lower case, cannot have been meant to give pods less."""
        return False

    def check(self, problems: ConfigProblems) -> None:
        """Report settings that are valid alone but not together."""


class SectionReader:
    """Reads a `Section`. Keys match in any letter case."""

    def __init__(self, section: type[Section]) -> None:
        self._section = section
        self._fields = section.fields()
        self._keys = {key.lower(): key for key in self._fields}
        self._required = [k for k, f in self._fields.items() if f.default is dataclasses.MISSING]
        self._first = next(iter([*self._required, *section.one_of, *self._fields]))

    def read(self, node: Node, key: str, problems: ConfigProblems) -> Any:
        values: dict[str, Any] = {}
        seen: dict[str, Location] = {}
        understood = True
        for name, value in _pairs(node, key, f"{self._first}: ...", self._fields):
            if not (known := self._keys.get(name.text.strip().lower())):
                understood &= self._ignores(name, problems)
                continue
            field = self._fields[known]
            if field.name in seen:
                cause = f"{known} is set twice, first on line {seen[field.name].line}"
                problems.error(name.place, cause, "keep one; a new item of a list starts with '-'")
            seen[field.name] = name.place
            if_empty = field.metadata["if_empty"]
            if not (is_null if if_empty == "default" else is_empty)(value):
                values[field.name] = read(field.metadata["kind"], value, known, problems)
            elif if_empty == "warning":
                problems.warn(name.place, f"{known} is empty, and ignored", "remove it")
            elif if_empty == "error":
                says_null = isinstance(value, Scalar) and value.text.strip()
                fix = "give it a value" + (", quoted if it is 'null'" if says_null else "")
                fix += "" if known in self._required else ", or remove the key to get its default"
                problems.error(name.place, f"{known} is empty", fix)
                values[field.name] = None
        for required in self._required:
            if self._fields[required].name not in values:
                problems.error(node.place, f"{key} has no {required}", "add it")
        valid = {name: value for name, value in values.items() if value is not None}
        if (one_of := self._section.one_of) and len(values.keys() & one_of) != 1:
            cause = f"{key} needs exactly one of {' and '.join(one_of)}"
            raise ConfigProblem(node.place, cause, "give each an item of its own")
        if any(self._fields[required].name not in valid for required in self._required):
            return None
        # Even with a setting left out, the section can reveal mistakes in those around it.
        complete = understood and len(valid) == len(values)
        section = self._section(place=node.place, complete=complete, **valid)
        if section.complete:
            section.check(problems)
        return section

    def _ignores(self, key: Scalar, problems: ConfigProblems) -> bool:
        """Report an unknown key, and say whether the section stands without it."""
        if key.text.startswith(("x-", "$")):  # homes for anchors, and $schema
            return True
        word = key.text.strip().lower()
        cause = f"the key {quote(key.text)} is unknown here"
        fix = self._section.misplaced.get(word) or suggest(key.text, list(self._fields))
        if ignored := self._section.can_ignore(word):
            problems.warn(key.place, f"{cause}, and ignored", fix)
        else:
            problems.error(key.place, cause, fix)
        return ignored

    def schema(self) -> Schema:
        properties = {key: _described(field) for key, field in self._fields.items()}
        alternatives = [{"required": [key]} for key in self._section.one_of]
        return {
            "type": "object",
            "properties": properties,
            "required": self._required,
            **({"oneOf": alternatives} if alternatives else {}),
            "patternProperties": {r"^(x-|\$)": {}},
            "additionalProperties": False,
        }


def _described(field: dataclasses.Field[Any]) -> Schema:
    kind, if_empty = field.metadata["kind"], field.metadata["if_empty"]
    schema = {"description": field.metadata["doc"], **kind.schema()}
    if if_empty != "error":
        return schema | {"$comment": f"if empty: {if_empty}"}
    if isinstance(kind, ListOf):
        return schema | {"minItems": 1}
    return schema | ({"minLength": 1} if "string" in schema.get("type", ()) else {})


def read(kind: Reader, node: Node, key: str, problems: ConfigProblems) -> Any:
    """A node's value, or None once its errors are in `problems`."""
    try:
        return kind.read(node, key, problems)
    except ConfigProblem as problem:
        problems.errors.append(problem.with_traceback(None))
        return None


def _pairs(
    node: Node, key: str, example: str, keys: Container[str] = ()
) -> list[tuple[Scalar, Node]]:
    if not isinstance(node, Pairs):
        fix = f"write it as {example!r}, with a space after the colon"
        if isinstance(node, Scalar) and node.text.startswith("/") and "path" in keys:
            fix = f"write it as {quote(f'{{path: {node.text}}}')}"
        raise ConfigProblem(node.place, f"{key} is {_shape(node)}, not a mapping", fix)
    return node.pairs


def _shape(node: Node) -> str:
    if isinstance(node, Scalar):
        return f"the text {quote(node.text)}"
    return "a list" if isinstance(node, Items) else "a mapping"
