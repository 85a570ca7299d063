"""What a check is, and the decorators that make one.

Its description is written once, beside its body: the report and docs/checks.md both come from it.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NotRequired, TypedDict, TypeVar, Unpack

from nodeplug.check.context import CheckContext
from nodeplug.check.errors import Skip, Verdict
from nodeplug.check.plugins import (
    CheckedPlugin,
    checked_drivers,
    checked_plugins,
    checked_resources,
)

Api = Literal["device-plugin", "dra", "both"]
Body = Callable[[CheckContext], Awaitable[str]]
P = TypeVar("P", bound=CheckedPlugin)
_APIS: dict[str, Api] = {"device-plugin": "device-plugin", "dra": "dra"}


@dataclass(frozen=True)
class Check:
    id: str
    title: str
    api: Api
    body: Body  # returns what it saw, or raises a Verdict
    severity: Literal["fail", "warn"]
    expected: str
    why: str
    fix: str
    needs: tuple[str, ...] = ()  # skipped if one of these has failed: it would only fail again
    at_start: bool = False  # judges the first start, and may explain why that failed
    needs_manifest: bool = False
    sources: tuple[str, ...] = ()  # public reports of the fault on GitHub, as owner/name#number


class Description(TypedDict):
    severity: Literal["fail", "warn"]
    expected: str
    why: str
    fix: str
    needs: NotRequired[tuple[str, ...]]
    at_start: NotRequired[bool]
    needs_manifest: NotRequired[bool]
    sources: NotRequired[tuple[str, ...]]


def check(
    id: str, title: str, api: Api | None = None, **description: Unpack[Description]
) -> Callable[[Body], Check]:
    """A check of the whole program. In the group of an API, it applies only to that API."""
    return lambda body: Check(
        id, title, api or _APIS.get(id.split(".")[0], "both"), body, **description
    )


@dataclass(frozen=True)
class _CheckOfEach(Generic[P]):
    """Like `check`, for a body that runs for each of the program's resources or drivers."""

    api: Api
    plugins: Callable[[CheckContext], Sequence[P]]

    def __call__(
        self, id: str, title: str, **description: Unpack[Description]
    ) -> Callable[[Callable[[P], Awaitable[str]]], Check]:
        define = check(id, title, self.api, **description)
        return lambda body: define(lambda context: _each(self.plugins(context), body))


resource_check = _CheckOfEach("device-plugin", checked_resources)
driver_check = _CheckOfEach("dra", checked_drivers)
plugin_check = _CheckOfEach("both", checked_plugins)


def twin_checks(
    name: str, title: str, **description: Unpack[Description]
) -> Callable[[Callable[[CheckedPlugin], Awaitable[str]]], tuple[Check, Check]]:
    """The same check in the group of each API, which builds only on that group's `needs`."""

    def within(group: str) -> Description:
        needs = (need for need in description.get("needs", ()) if need.startswith(f"{group}."))
        return {**description, "needs": tuple(needs)}

    return lambda body: (
        resource_check(f"device-plugin.{name}", title, **within("device-plugin"))(body),
        driver_check(f"dra.{name}", title, **within("dra"))(body),
    )


async def _each(plugins: Sequence[P], body: Callable[[P], Awaitable[str]]) -> str:
    seen: list[str] = []
    skips: list[Skip] = []
    for plugin in plugins:
        await plugin.context.ready()
        label = f"{plugin.name}: " if len(plugins) > 1 else ""
        try:
            seen.append(label + await body(plugin))
        except Skip as skip:
            seen.append(f"{label}skipped, as {skip}")
            skips.append(skip)
        except Verdict as verdict:
            verdict.args = (f"{label}{verdict}",)
            raise
    if len(skips) == len(plugins):
        raise skips[0]
    return "; ".join(seen)
