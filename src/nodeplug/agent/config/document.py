"""From a file's bytes to a tree: YAML and JSON here, and TOML in `toml.py`."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import yaml

from nodeplug._lib.host import yaml_loader
from nodeplug._lib.host.text import decode
from nodeplug.agent.config import tree
from nodeplug.agent.config.tree import (
    ConfigProblem,
    Items,
    Location,
    Node,
    Pairs,
    Scalar,
    is_null,
    quote,
)

MAX_BYTES = 1 << 20  # what a ConfigMap holds

_CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_BEFORE_VALUE = re.compile(r'^[- \xa0]*+(?:[-\w."]++[ \xa0]*+[:=][ \xa0]*+)?', re.MULTILINE)
_JSON_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|(?<![^\s,{\[])/[/*]|\t')
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(?:str|int|float|bool|null|seq|map|merge)")


def parse(data: bytes, source: str, suffix: str = "") -> Node:
    """Read one document, in the format that its suffix gives. Raises `ConfigProblem`."""
    if len(data) > MAX_BYTES:
        raise ConfigProblem(
            Location(source),
            f"it is larger than {MAX_BYTES >> 20} MiB",
            "check that it is the right file; globs and count keep a configuration short",
        )
    # A byte from another encoding is harmless in a comment. In a value it is refused later.
    text = _clean(decode(data, "replace"), source)
    if suffix.lower() == ".toml":
        from nodeplug.agent.config.toml import parse_toml  # most nodes never need it

        return parse_toml(text, source)
    if suffix.lower() == ".json":
        return _parse_yaml(_JSON_TOKEN.sub(partial(_json_as_yaml, source), text), source, "JSON")
    return _parse_yaml(text, source, "YAML")


def _clean(text: str, source: str) -> str:
    """Without what editors add at either end, and with one kind of line end and of space."""
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    # Web pages indent with no-break spaces. Within a value one may be meant.
    text = _BEFORE_VALUE.sub(lambda start: start[0].replace("\xa0", " "), text)
    if found := _CONTROL.search(text):
        raise ConfigProblem(
            Location(source, text.count("\n", 0, found.start()) + 1),
            f"it holds the control character {found[0]!r}",
            "remove it, and save the file as UTF-8 text",
        )
    return text


def _json_as_yaml(source: str, token: re.Match[str]) -> str:
    """JSON is YAML, but for tabs and surrogate pairs. YAML would take a comment for text."""
    if (text := token[0]) == "\t":
        return " "
    if text.startswith("/"):
        place = Location(source, token.string.count("\n", 0, token.start()) + 1)
        raise ConfigProblem(place, "JSON has no comments", "remove it, or write the file in YAML")
    try:
        return json.dumps(json.loads(text), ensure_ascii=False) if "\\ud" in text.lower() else text
    except ValueError:
        return text


def _parse_yaml(text: str, source: str, language: str) -> Node:
    events = yaml_loader.events(text)
    composer = _Composer(events, source)
    try:
        documents = [
            composer.node(next(events), 0)
            for event in events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        if "nesting depth" in str(error):  # libyaml reads ahead, and has a limit of its own
            raise tree.too_deep(Location(source, line)) from None
        written = "".join(text.split("\n")[line - 1 : line])
        raise ConfigProblem(
            Location(source, line),
            f"this is not valid {language}: {getattr(error, 'problem', error)}",
            "indent with spaces, not tabs"
            if re.match(r" *\t", written)
            else "check the indentation, quotes and brackets here and just before",
        ) from None
    documents = [document for document in documents if not is_null(document)]
    if len(documents) > 1:
        raise ConfigProblem(
            documents[1].place, "a second document starts here", "put all devices in one list"
        )
    return documents[0] if documents else Pairs(Location(source, 1), [])


class _Composer:
    """Builds nodes from the parser's events, so that a limit stops the parser too."""

    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._values = 0

    def node(self, event: Any, depth: int) -> Node:
        place = Location(self._source, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place)
        if depth > tree.MAX_DEPTH:
            raise tree.too_deep(place)
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise ConfigProblem(
                place, f"the tag {quote(event.tag)} means nothing here", "remove it"
            )
        before = self._values
        self._count(1, place)
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            node = Scalar(place, event.value, bool(event.style) or str(event.tag).endswith(":str"))
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Items(place, children) if is_list else Pairs(place, _pairs(children))
        if event.anchor:
            self._anchors[event.anchor] = node, self._values - before
        return node

    def _alias(self, anchor: str, place: Location) -> Node:
        if anchor not in self._anchors:
            raise ConfigProblem(
                place,
                f"the alias {quote('*' + anchor)} has no finished anchor before it",
                "define the anchor first, or quote text that starts with '*'",
            )
        node, values = self._anchors[anchor]
        self._count(values, place)
        return node

    def _count(self, values: int, place: Location) -> None:
        self._values += values
        if self._values > tree.MAX_VALUES:
            raise tree.too_many(place)


def _pairs(children: list[Node]) -> list[tuple[Scalar, Node]]:
    """Pair keys with values. Keys merged in by `<<` give way to the mapping's own."""
    pairs: list[tuple[Scalar, Node]] = []
    merged: list[tuple[Scalar, Node]] = []
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key, Scalar):
            raise ConfigProblem(
                key.place, "a key is not text", "quote a value that starts with '{'"
            )
        if key.text != "<<" or key.quoted:
            pairs.append((key, value))
            continue
        for base in value.items if isinstance(value, Items) else [value]:
            if not isinstance(base, Pairs):
                raise ConfigProblem(key.place, "'<<' merges only mappings", "write '<<: *anchor'")
            merged += base.pairs
    taken = {key.text.lower() for key, _ in pairs}
    for key, value in merged:
        if key.text.lower() not in taken:
            taken.add(key.text.lower())
            pairs.append((key, value))
    return pairs
