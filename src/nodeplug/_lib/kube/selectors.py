"""Device selectors: a CEL expression, held against a slice's device as the scheduler does.

A library parses and evaluates. Here the text is only cut at its brackets and operators.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from nodeplug._lib.kube.objects import Object
from nodeplug.errors import NodeplugError

LONGEST = 10 * 1024  # bytes, as in Kubernetes
# The library stops at 10,000 iterations and 32 levels, but lets values grow without limit.
_MOST_GROWTH = 10_000
_SCOPES = ("bind", "map", "optMap", "optFlatMap")
_MOST_EXPANSIONS = 2

_TOKEN = re.compile(
    r"""//[^\n]*
    | [bB]?[rR](?:"{3}.*?"{3}|'{3}.*?'{3}|"[^"]*"|'[^']*')
    | [bB]?(?:"{3}(?:\\.|[^\\])*?"{3}|'{3}(?:\\.|[^\\])*?'{3}|"(?:\\.|[^\\"])*"|'(?:\\.|[^\\'])*')
    | \w+ | && | \|\| | [.\[]\s*\? | \S""",
    re.VERBOSE | re.DOTALL,
)
_BY_DOMAIN = (["device", ".", "attributes", "["], ["device", ".", "capacity", "["])
_PLAIN_READ = re.compile(
    r"""device \. (?:driver|allowMultipleAllocations|(?:attributes|capacity) """
    r"""\[ ["'][\w.-]+["'] \] (?:\.\?? (\w+)\b(?! \()|\[ ["'](\w+)["'] \]))"""
)


class CelMissing(NodeplugError):
    """The extra is not installed."""


class SelectorError(NodeplugError):
    """An expression does not compile here, or fails on a device. `reason` is the bare why."""

    def __init__(self, expression: str, reason: str, fix: str) -> None:
        shown = " ".join(expression[:200].split()) + ("..." if expression[200:] else "")
        super().__init__(f"the selector `{shown}` fails: {reason}", fix)
        self.reason = reason


class Engine(Protocol):
    """`kube.cel`, or what stands in for it. Both raise ValueError."""

    def compile_program(self, expression: str) -> Any: ...

    def evaluate(self, program: Any, driver: str, device: Object) -> bool: ...


class _Token(NamedTuple):
    text: str
    start: int
    depth: int  # a bracket has that of what surrounds it

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class CelSelector:
    """Get one from `compile_selector`."""

    def __init__(self, expression: str, text: str, engine: Engine) -> None:
        self._engine = engine
        self.expression = expression
        self.text = text  # for people: on one line, and for a clause without its `cel.bind`s
        self._tokens = list(_tokens(expression))
        try:
            _check_growth(self._tokens)
            engine.compile_program(expression)  # so that an error quotes the author's own text
            self._program = engine.compile_program(_with_empty_domains(expression, self._tokens))
        except ValueError as error:
            raise SelectorError(
                expression, str(error), "correct it; docs/limits.md has the CEL that nodeplug lacks"
            ) from None

    def matches(self, driver: str, device: Object) -> bool:
        """`device` is an entry of a v1 slice. On a SelectorError the scheduler gives up too."""
        try:
            return self._engine.evaluate(self._program, driver, device)
        except ValueError as error:
            raise SelectorError(
                self.expression,
                str(error),
                "correct it, or test with has() for what only some devices have",
            ) from None

    @functools.cached_property
    def clauses(self) -> list["CelSelector"]:
        """What `&&` joins at the top, also inside brackets and `cel.bind`. All must hold."""
        found = _clauses(self.expression, self._tokens)
        return [CelSelector(*clause, self._engine) for clause in found]

    @functools.cached_property
    def reads(self) -> frozenset[str] | None:
        """The only attributes and capacities that matter to it, by short name. None if any may."""
        texts, names = [token.text for token in self._tokens], set()
        for index in (index for index, text in enumerate(texts) if text == "device"):
            if not (read := _PLAIN_READ.match(" ".join(texts[index : index + 9]))):
                return None
            names.add(read[1] or read[2] or "")
        return frozenset(names - {""})

    @property
    def words(self) -> set[str]:
        """The names and strings in `text`, among them the attributes that it reads."""
        return {token.text.strip("\"'") for token in _tokens(self.text)}


@functools.lru_cache(maxsize=256)
def compile_selector(expression: str) -> CelSelector:
    """Raises CelMissing or SelectorError."""
    return compile_with(library(), expression)


def compile_with(engine: Engine, expression: str) -> CelSelector:
    if len(expression.encode(errors="replace")) > LONGEST:
        raise SelectorError(expression, f"it is longer than {LONGEST} bytes", "shorten it")
    return CelSelector(expression, _on_one_line(list(_tokens(expression))), engine)


def library() -> Engine:
    """Raises CelMissing."""
    try:
        import nodeplug._lib.kube.cel as cel
    except ImportError as error:
        raise CelMissing(
            f"device selectors need a CEL library ({error})", "pip install 'nodeplug[cel]'"
        ) from None
    return cel


def _tokens(expression: str) -> Iterator[_Token]:
    depth = 0
    for found in _TOKEN.finditer(expression):
        if not (text := found[0]).startswith("//"):
            depth -= text in ")]}"
            yield _Token(text, found.start(), depth)
            depth += text[0] in "([{"


def _on_one_line(tokens: list[_Token]) -> str:
    pairs = zip([*tokens[:1], *tokens], tokens, strict=False)
    return "".join(" " * (token.start > before.end) + token.text for before, token in pairs)


def _check_growth(tokens: list[_Token]) -> None:
    """Each variable can multiply a value's size by the number of `+`; `replace` can square it."""
    texts = [token.text for token in tokens]
    growth = (1 + texts.count("+")) ** sum(map(texts.count, _SCOPES))
    if growth > _MOST_GROWTH or texts.count("replace") + texts.count("join") > _MOST_EXPANSIONS:
        raise ValueError("it may build values that are too large")


def _closer(tokens: list[_Token], opener: int) -> int:
    later = range(opener + 1, len(tokens))
    return next(index for index in later if tokens[index].depth == tokens[opener].depth)


def _with_empty_domains(expression: str, tokens: list[_Token]) -> str:
    """In Kubernetes a domain that a device lacks is an empty map, which is no CEL map's way."""
    insertions = []
    for index in range(3, len(tokens)):
        if [token.text for token in tokens[index - 3 : index + 1]] in _BY_DOMAIN:
            insertions.append((tokens[index].end, "?"))
            insertions.append((tokens[_closer(tokens, index)].end, ".orValue(dyn({}))"))
    for position, text in sorted(insertions, reverse=True):
        expression = expression[:position] + text + expression[position:]
    return expression


def _clauses(source: str, tokens: list[_Token]) -> Iterator[tuple[str, str]]:
    """Each clause as a whole expression, and as text. The tokens are of a valid expression."""
    texts, depth, last = [token.text for token in tokens], tokens[0].depth, len(tokens) - 1

    def positions(text: str, depth: int) -> list[int]:
        return [i for i, token in enumerate(tokens) if (token.text, token.depth) == (text, depth)]

    if (joints := positions("&&", depth)) and not (positions("||", depth) or positions("?", depth)):
        for before, after in zip([-1, *joints], [*joints, len(tokens)], strict=True):
            yield from _clauses(source, tokens[before + 1 : after])
    elif texts[0] == "(" and _closer(tokens, 0) == last:
        yield from _clauses(source, tokens[1:-1])
    elif texts[:4] == ["cel", ".", "bind", "("] and _closer(tokens, 3) == last:
        comma = positions(",", depth + 1)[1]
        binding = source[tokens[0].start : tokens[comma].end]
        for expression, text in _clauses(source, tokens[comma + 1 : -1]):
            yield f"{binding} {expression})", text
    else:
        yield source[tokens[0].start : tokens[-1].end], _on_one_line(tokens)
