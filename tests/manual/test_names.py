"""The manual is the public surface, so each Python name and keyword that it gives must exist."""

import ast
import contextlib
import inspect
import pkgutil
import re
import sys

import pytest

import nodeplug
from nodeplug.harness import Harness
from nodeplug.kubelet import Container, Kubelet, Request
from nodeplug.kubelet.apiserver import ApiError
from tests.echo import Echo
from tests.manual.samples import FENCE, PAGES, PROJECT

DOTTED = re.compile(r"(?<![\w./-])nodeplug(?:\.\w+)+(?![\w/-])")
NOT_PYTHON = re.compile(r"nodeplug\.(internal|yaml|svg|tar|sock|io|git)\b")
CODE = re.compile(r"`([^`]+)`")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_dotted_names_resolve(page):
    for name in DOTTED.findall(page.read_text()):
        if not NOT_PYTHON.match(name):
            pkgutil.resolve_name(name)


def sections(page):
    """Each heading with its text, and with the headings above it."""
    text, above = FENCE.sub("", (PROJECT / "docs" / page).read_text()), []
    for marks, title, body in re.findall(r"^(#+) ([^\n]+)\n(.*?)(?=^#|\Z)", text, re.M | re.S):
        above[len(marks) - 1 :] = [title]
        yield tuple(above), body


def expression(text):
    """The names, attributes and calls in `a, b.c(d, *, e=, ...)`. Nothing for other text."""
    text = re.sub(r"\*,|\*|, \.\.\.", "", re.sub(r"=(?=[,)])", "=None", text))
    with contextlib.suppress(SyntaxError):
        parts = ast.parse(f"[{text}]", mode="eval").body.elts
        return [part for part in parts if isinstance(part, ast.Name | ast.Attribute | ast.Call)]
    return []


def defined_in(title, body):
    """What a section defines: in its heading, in a table's first column, as a call, or as a list
    of what something has or takes."""
    cells = re.findall(r"^\| ([^|]+)", body, re.M)
    lists = re.findall(r"\b(?:has|takes|with|Its)\s+((?:`[^`]+`(?:,|\s+and)?\s*){2,})", body)
    spans = CODE.findall(" ".join([*cells, *lists]))
    spans += re.findall(r"^`([\w.]+\([^`]*\))`", body, re.M)
    spans += [title] if title[0].islower() else []
    return [name for span in spans for name in expression(span)]


def parameters(function):
    return inspect.signature(function).parameters if callable(function) else {}


def resolve(name, owner):
    """Raises AttributeError. A function's or a class's parameters count as its members."""
    match name:
        case ast.Name(id=word):
            if not hasattr(owner, word) and word in parameters(owner):
                return None
            return getattr(owner, word)
        case ast.Attribute(value=left, attr=word):
            return getattr(resolve(left, owner), word)
        case ast.Call(func=function, args=positional, keywords=keywords):
            taken = parameters(resolve(function, owner))
            given = [each.id for each in positional if isinstance(each, ast.Name)]
            if any(each.kind is each.VAR_POSITIONAL for each in taken.values()):
                given = []  # the manual may call them what it likes
            if unknown := {*given, *(keyword.arg for keyword in keywords)} - {*taken}:
                raise AttributeError(unknown)
    return None


def resolves(name, owners):
    for owner in owners:
        with contextlib.suppress(AttributeError):
            resolve(name, owner)
            return True
    return False


@pytest.fixture
async def owners():
    """For each section of a reference page, what its names belong to."""
    async with Harness(timeout=60) as kubelet:
        kubelet.api.subscribe((changes := []).append)
        served = await kubelet.serve(driver := Echo(), api="dra")
        spawned = await kubelet.spawn([sys.executable, "-c", ""])
        claim = await kubelet.create_claim(driver.name)
        pod = await kubelet.run_pod(claims=[claim])
        allocation = driver.plugin.allocations()[0]
        values = {name: [getattr(nodeplug, name), nodeplug] for name in nodeplug.__all__}
        results = [served, spawned, claim, pod, Request, Container]
        yield {
            "sdk.md": values
            | {
                "Driver": [nodeplug.Driver],
                "Hooks": [nodeplug.Driver],
                "Driver.plugin": [driver],
                "Allocation": [allocation],
                "Errors": [nodeplug],
                "pci_attributes": [nodeplug],
            },
            "testing.md": {"Reference": [kubelet, *results]},
            "embedded-kubelet.md": {
                "Options": [Kubelet],
                "The runtime": [kubelet],
                "NRI": [kubelet, type("Scope", (), {"pod": pod})],
            },
            "api-server.md": {
                "From Python": [kubelet.api, ApiError(0, "", request=""), changes[0]],
                "Observing it, and injecting faults": [kubelet.api],
                "requests": [kubelet.api, kubelet.api.requests[0]],
            },
        }


async def test_the_names_of_the_reference_pages_resolve(owners):
    missing = []
    for page, by_title in owners.items():
        checked = 0
        for titles, body in sections(page):
            if known := [by_title[title] for title in titles if title in by_title]:
                names = defined_in(titles[-1], body)
                checked += len(names)
                missing += [
                    f"{page}, {titles[-1]}: {ast.unparse(name)}"
                    for name in names
                    if not resolves(name, known[-1])
                ]
        assert checked > 15, f"the headings of {page} have changed"
    assert not missing, "\n".join(missing)


@pytest.mark.parametrize("text", ["rescann()", "prefer(available, needed)", "timeouts.stuk", "nam"])
def test_a_wrong_name_does_not_resolve(text):
    [name] = defined_in("A title", f"| `{text}` | Does |")
    assert not resolves(name, [nodeplug.Driver])
