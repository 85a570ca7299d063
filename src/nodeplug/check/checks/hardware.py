"""Devices that go and return, or break and heal, by the user's commands."""

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from nodeplug.check import edits
from nodeplug.check.context import CheckContext
from nodeplug.check.definition import check, driver_check
from nodeplug.check.errors import Abort, Fail, Skip, some
from nodeplug.check.plugins import CheckedDriver, checked_plugins

_Devices = set[tuple[str, str]]  # each with its resource or driver
_SAMPLED_DEVICES = 8


@dataclass(frozen=True)
class _Change:
    do: str  # the flags, whose commands are in `_scripts`
    undo: str


_PLUG, _HEALTH = _Change("--unplug", "--replug"), _Change("--break", "--heal")


@dataclass(frozen=True)
class _Cycle:
    lost: _Devices  # empty if the change went unnoticed
    restored: bool


def _scripts(context: CheckContext, change: _Change) -> tuple[str, str]:
    given = context.options.hardware
    do, undo = (given.unplug, given.replug) if change is _PLUG else (given.break_, given.heal)
    if not (do and undo):
        raise Skip(f"it takes {change.do} and {change.undo}")
    return do, undo


@contextlib.asynccontextmanager
async def _changed(context: CheckContext, change: _Change) -> AsyncIterator[None]:
    do, undo = _scripts(context, change)
    await context.run(change.do, do)
    try:
        yield
    finally:
        await context.run(change.undo, undo)


def _usable(context: CheckContext) -> _Devices:
    names = (*context.resources, *context.drivers)
    return {(name, device) for name in names for device in context.record.usable(name)}


def _named(devices: _Devices) -> str:
    return some(device for _, device in devices) or "no device"


async def _settles(
    context: CheckContext, condition: Callable[[_Devices], object], event: str
) -> bool:
    """Whether the offer comes to meet it, and not just while the program starts a server anew."""
    last, since = _usable(context), time.monotonic()

    def steady() -> bool:
        nonlocal last, since
        if (now := _usable(context)) != last:
            last, since = now, time.monotonic()
        return bool(condition(now)) and time.monotonic() - since >= context.limits.idle * 2

    met = await context.while_running(steady, context.limits.change + context.limits.idle * 2)
    if not context.program.running:
        raise Abort(f"the program {context.program.fate} after {event}")
    return met


async def _afresh(context: CheckContext) -> None:
    """An earlier check's kubelet restart may have harmed the instance, unseen until now."""
    context.spoiled = True
    await context.at_rest()


async def _cycle(context: CheckContext, change: _Change) -> _Cycle:
    _scripts(context, change)
    await _afresh(context)
    before = _usable(context)
    async with _changed(context, change):
        noticed = await _settles(context, lambda now: before - now, change.do)
        lost = before - _usable(context) if noticed else set()
    restored = noticed and await _settles(context, lambda now: now >= before, change.undo)
    context.spoiled |= not restored
    return _Cycle(lost, restored)


async def _noticed(context: CheckContext, change: _Change) -> _Cycle:
    if not (cycle := await context.once(_cycle, change)).lost:
        raise Fail(f"{context.limits.change:g} s after {change.do}, it offers every device")
    return cycle


async def _if_noticed(context: CheckContext, change: _Change) -> _Cycle:
    if not (cycle := await context.once(_cycle, change)).lost:
        raise Skip(f"it does not notice {change.do}")
    return cycle


async def _require_return(context: CheckContext, change: _Change) -> str:
    if not (cycle := await _if_noticed(context, change)).restored:
        seconds = context.limits.change
        raise Fail(f"{seconds:g} s after {change.undo}, {_named(cycle.lost)} is not back")
    return f"{_named(cycle.lost)} came back"


async def _require_same_after_restart(context: CheckContext, change: _Change) -> str:
    cycle = await _if_noticed(context, change)
    await _afresh(context)
    before = _usable(context)
    await context.come_back("a kubelet restart")
    await context.at_rest()
    context.spoiled = True
    event, problem = f"a kubelet restart and {change.do}", ""
    async with _changed(context, change):
        if not await _settles(context, lambda now: now == before - cycle.lost, event):
            ended = "" if context.serving() else ", and the kubelet has lost its connection"
            problem = (
                f"after {event} it withdrew {_named(before - _usable(context))} instead of "
                f"{_named(cycle.lost)}{ended}"
            )
    # A program that the first change has left half dead may die of the second, and say why.
    event = f"{problem}, and then {change.undo}" if problem else f"{event} and {change.undo}"
    restored = (cycle.restored or problem) and await _settles(
        context, lambda now: now >= before, event.removeprefix("after ")
    )
    if problem:
        raise Fail(problem)
    if cycle.restored and not restored:
        raise Fail(f"after {event}, {_named(before - _usable(context))} is not back")
    return f"it withdrew {_named(cycle.lost)} as before"


@check(
    "hardware.unplug",
    "An unplugged device is withdrawn",
    severity="fail",
    expected="Within twice the timeout of --unplug, a device is gone, unhealthy or tainted.",
    why="Pods are otherwise sent to a device that is not there, and fail.",
    fix="Look for devices again on events or on a timer, and send the list or the slices anew.",
    sources=("everpeace/k8s-host-device-plugin#3",),
)
async def unplug(context: CheckContext) -> str:
    return f"it withdrew {_named((await _noticed(context, _PLUG)).lost)}"


@check(
    "hardware.replug",
    "A replugged device is offered again",
    severity="fail",
    expected="Within twice the timeout of --replug, the device is usable under its old ID.",
    why="The node otherwise loses it until someone restarts the plugin.",
    fix="Watch the directory, not the node: a watch ends with the file that it is on.",
    needs=("hardware.unplug",),
    sources=("kubevirt/kubevirt#18669",),
)
async def replug(context: CheckContext) -> str:
    return await _require_return(context, _PLUG)


@check(
    "hardware.break",
    "A broken device is withdrawn",
    severity="fail",
    expected="Within twice the timeout of --break, a device is unhealthy, tainted or gone.",
    why="Pods are otherwise sent to a device that does not work.",
    fix="Check each device's health on events or on a timer, and report every change.",
)
async def broken(context: CheckContext) -> str:
    return f"it withdrew {_named((await _noticed(context, _HEALTH)).lost)}"


@check(
    "hardware.heal",
    "A device that works again is offered again",
    severity="warn",
    expected="Within twice the timeout of --heal, the device is usable.",
    why="After a passing fault the node loses it until someone restarts the plugin.",
    fix="Go on checking unhealthy devices. If a fault needs a person, accept this warning.",
    needs=("hardware.break",),
    sources=("NVIDIA/k8s-device-plugin#189", "Project-HAMi/HAMi#2200"),
)
async def heal(context: CheckContext) -> str:
    return await _require_return(context, _HEALTH)


@check(
    "hardware.plug-after-restart",
    "Unplugging is handled the same after a kubelet restart",
    severity="fail",
    expected="The same devices go and return as without the restart.",
    why="A handler that outlives its stream takes the next update. The new kubelet never hears of "
    "it, or the plugin stops its server or panics.",
    fix="Return from ListAndWatch when its context ends, and give each stream its own updates.",
    needs=("hardware.unplug", "kubelet.restart", "dra.slices-restored"),
    sources=("Mellanox/k8s-rdma-shared-dev-plugin#51",),
)
async def plug_after_restart(context: CheckContext) -> str:
    return await _require_same_after_restart(context, _PLUG)


@check(
    "hardware.health-after-restart",
    "Health is reported the same after a kubelet restart",
    severity="fail",
    expected="The same devices break and heal as without the restart.",
    why="The health checks often end with the first server, or report to its stream.",
    fix="Run the health checks apart from the server, and tell every open stream.",
    needs=("hardware.break", "kubelet.restart", "dra.slices-restored"),
)
async def health_after_restart(context: CheckContext) -> str:
    return await _require_same_after_restart(context, _HEALTH)


@check(
    "hardware.other-devices",
    "Unplugging one device leaves the others' IDs alone",
    severity="fail",
    expected="The devices that remain give containers the same host nodes as before.",
    why="If IDs are positions in a list, a free ID comes to mean a device that a pod has.",
    fix="Derive IDs from the hardware: a serial number, a port or a bus address.",
    needs=(
        "hardware.unplug",
        "device-plugin.own-device",
        "dra.own-device",
        "device-plugin.allocate",
        "dra.prepare",
    ),
)
async def other_devices(context: CheckContext) -> str:
    cycle = await _if_noticed(context, _PLUG)
    await _afresh(context)
    before, nodes = _usable(context), {}
    for plugin in checked_plugins(context):
        with contextlib.suppress(Skip):
            for device in plugin.sample(_SAMPLED_DEVICES):
                if (plugin.name, device) not in cycle.lost and (
                    found := edits.host_nodes(await plugin.usual(device))
                ):
                    nodes[plugin, device] = found
    if not nodes:
        raise Skip("no other device gives containers a node")
    context.spoiled = True
    async with _changed(context, _PLUG):
        if not await _settles(context, lambda now: now == before - cycle.lost, _PLUG.do):
            raise Fail(f"a second --unplug withdrew {_named(before - _usable(context))}")
        for (plugin, device), old in nodes.items():
            if old - (new := edits.host_nodes((await plugin.trial([device]))[0])):
                raise Fail(f"for {device}, --unplug {edits.change(old, new)}")
    return f"{some(device for _, device in nodes)} stayed the same"


@check(
    "hardware.late-device",
    "A device that is missing or broken at the start is offered later",
    severity="warn",
    expected="Started after --unplug or --break, the program offers the device after --replug or "
    "--heal.",
    why="When a node boots, the plugin is often up before the kernel's driver.",
    fix="Keep looking for devices, not only at those that were there at the start.",
    needs=("hardware.unplug", "hardware.break", "restart.after-crash"),
)
async def late_device(context: CheckContext) -> str:
    seen, reason = [], "it takes --unplug and --replug, or --break and --heal"
    for change in (_PLUG, _HEALTH):
        with contextlib.suppress(Skip):
            if (cycle := await context.once(_cycle, change)).restored:
                seen.append(await _start_without(context, change, cycle.lost))
            reason = "its devices do not come back at all"
    if not seen:
        raise Skip(reason)
    return "; ".join(seen)


async def _start_without(context: CheckContext, change: _Change, lost: _Devices) -> str:
    await context.ready()
    before = _usable(context)
    context.spoiled = True
    await context.stop(context.program)
    async with _changed(context, change):
        mark = context.record.mark
        await context.launch()
        # Without any device it may rightly not register, so this wait can run out.
        await context.while_running(
            lambda: not context.absent(mark) and _usable(context) == before - lost,
            context.limits.start,
        )
        if not context.program.running:
            return f"after {change.do} it {context.program.fate}, so it would be restarted"
        if offered := lost & _usable(context):
            raise Fail(f"started after {change.do}, it offers {_named(offered)}")
    if not await _settles(context, lambda now: now >= before, change.undo):
        raise Fail(f"started after {change.do}, it does not offer {_named(lost)} later")
    return f"{_named(lost)} came after {change.undo}"


@driver_check(
    "hardware.unprepare-unplugged",
    "A claim is unprepared after its device is gone",
    severity="fail",
    expected="NodeUnprepareResources succeeds for a device that was unplugged meanwhile.",
    why="The pod otherwise stays Terminating, and the node cannot be drained to repair it.",
    fix="Unprepare from the claim's record, and treat a device that is gone as released.",
    needs=("hardware.unplug", "dra.prepare", "dra.unprepare"),
)
async def unprepare_unplugged(driver: CheckedDriver) -> str:
    context = driver.context
    cycle = await _if_noticed(context, _PLUG)
    await _afresh(context)
    lost = [device for device in driver.devices() if (driver.name, device) in cycle.lost]
    if not lost:
        raise Skip("--unplug removes none of the chosen devices")
    claim = await driver.claim(driver.request_for(lost[:1]))
    await driver.prepare(claim)
    context.spoiled = True
    async with _changed(context, _PLUG):
        # It may go on offering a device that is held, so this wait can run out.
        await _settles(context, lambda now: (driver.name, lost[0]) not in now, _PLUG.do)
        await driver.unprepare(claim, f"without {lost[0]}, unprepare")
    return f"{lost[0]} was released"
