"""TOML as a document tree.

tomllib keeps neither lines nor the spelling of numbers. So each scalar is set aside and replaced
by its index, tomllib reads the structure that is left, and the scalars are put back.
"""

import re
import tomllib
from typing import Any

from nodeplug.agent.config import tree
from nodeplug.agent.config.tree import ConfigProblem, Items, Location, Node, Pairs, Scalar

_TOKEN = re.compile(
    r'''(?P<string>"""(?:[^"\\]|\\[\s\S]|""?(?!"))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'''
    r"""|'''(?:[^']|''?(?!'))*+'{0,5}|'[^'\n]*+'?)"""
    r"""|(?P<bare>[^\s"'#,=\[\]{}]+)|#.*|[,=\[\]{}\n]"""
)


def parse_toml(text: str, source: str) -> Node:
    scanner = _Scanner(source)
    skeleton = _load(_TOKEN.sub(scanner.replace, text), scanner.lines)
    return _restore(skeleton, scanner.scalars, Location(source, 1), 0)


class _Scanner:
    def __init__(self, source: str) -> None:
        self.scalars: list[Scalar] = []
        self._place = Location(source, 1)
        self.lines = [self._place]  # where each line of what is left began
        self._open: list[str] = []  # arrays and inline tables
        self._in_value = False
        self._dots = 0
        self._tokens = 0

    def replace(self, token: re.Match[str]) -> str:
        text, place = token[0], self._place
        self._place = place._replace(line=place.line + text.count("\n"))
        self._tokens += token.lastgroup is not None or text in "[{"
        if self._tokens > tree.MAX_VALUES:
            raise tree.too_many(place)
        if token.lastgroup and self._in_value:
            quoted = token.lastgroup == "string"
            self.scalars.append(Scalar(place, _unquote(text, place) if quoted else text, quoted))
            return f" {len(self.scalars) - 1} "
        self.lines += [self._place] * text.count("\n")
        self._follow(text)
        if len(self._open) + self._dots > tree.MAX_DEPTH:
            raise tree.too_deep(place)
        return text

    def _follow(self, text: str) -> None:
        if text == "=":
            self._in_value, self._dots = True, 0
        elif text in ("[", "{") and self._in_value:
            self._open.append(text)
            self._in_value = text == "["
        elif text in ("]", "}") and self._open:
            self._open.pop()
        elif text in (",", "\n"):
            self._in_value, self._dots = self._open[-1:] == ["["], 0
        elif text[0] not in "#\"'":
            self._dots += text.count(".")


def _unquote(text: str, place: Location) -> str:
    if "\\" not in text and "\n" not in text and text.count(text[0]) == 2 and text[-1] == text[0]:
        return text[1:-1]
    return str(_load(f"value = {text}", [place])["value"])


def _load(text: str, lines: list[Location]) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause, _, where = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", where)
        raise ConfigProblem(
            lines[: int(found[1])][-1] if found else lines[-1],
            f"this is not valid TOML: {cause}",
            "check the quotes, commas and brackets here and just before",
        ) from None


def _restore(value: Any, scalars: list[Scalar], start: Location, depth: int) -> Node:
    """Tables and arrays take the line of their first value, or of the value before them."""
    if depth > tree.MAX_DEPTH:
        raise tree.too_deep(start)
    if isinstance(value, int):
        return scalars[value]
    children: list[Node] = []
    for child in value.values() if isinstance(value, dict) else value:
        before = children[-1].place if children else start
        children.append(_restore(child, scalars, before, depth + 1))
    place = children[0].place if children else start
    if isinstance(value, list):
        return Items(place, children)
    keyed = zip(value, children, strict=True)
    return Pairs(place, [(Scalar(child.place, key, True), child) for key, child in keyed])
