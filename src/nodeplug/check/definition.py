"""What a check is, and the decorators that make one."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict, TypeVar, Unpack

from nodeplug.check.context import CheckContext
from nodeplug.check.errors import Skip, Verdict
from nodeplug.check.plugins import (
    CheckedDriver,
    CheckedPlugin,
    CheckedResource,
    checked_drivers,
    checked_plugins,
    checked_resources,
)

Api = Literal["device-plugin", "dra", "both"]
Body = Callable[[CheckContext], Awaitable[str]]
P = TypeVar("P", bound=CheckedPlugin)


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
    id: str, title: str, api: Api = "both", **description: Unpack[Description]
) -> Callable[[Body], Check]:
    """A check of the whole program."""
    return lambda body: Check(id, title, api, body, **description)


def resource_check(
    id: str, title: str, **description: Unpack[Description]
) -> Callable[[Callable[[CheckedResource], Awaitable[str]]], Check]:
    """A check that runs for each resource of a device plugin."""
    define = check(id, title, "device-plugin", **description)
    return lambda body: define(lambda context: _each(checked_resources(context), body))


def driver_check(
    id: str, title: str, **description: Unpack[Description]
) -> Callable[[Callable[[CheckedDriver], Awaitable[str]]], Check]:
    """A check that runs for each DRA driver."""
    define = check(id, title, "dra", **description)
    return lambda body: define(lambda context: _each(checked_drivers(context), body))


def plugin_check(
    id: str, title: str, **description: Unpack[Description]
) -> Callable[[Callable[[CheckedPlugin], Awaitable[str]]], Check]:
    """A check that runs for each resource and each driver."""
    define = check(id, title, "both", **description)
    return lambda body: define(lambda context: _each(checked_plugins(context), body))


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
