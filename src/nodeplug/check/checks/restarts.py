"""The program stops, crashes, is replaced or loses its socket, or its node goes down.

Pods outlive a plugin, and the kubelet does not ask again for what a running pod has. So the next
instance must mean the same by each ID and CDI name. One crash and one stop are judged by several
checks each.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from nodeplug._lib.host import layout
from nodeplug._lib.host.files import remove
from nodeplug._lib.host.procfs import PROC
from nodeplug._lib.kube import releases
from nodeplug._lib.wire import sockets
from nodeplug._text import count
from nodeplug.check import edits
from nodeplug.check.context import CheckContext
from nodeplug.check.definition import check, driver_check, plugin_check
from nodeplug.check.edits import ContainerEdits
from nodeplug.check.errors import Fail, Skip, some
from nodeplug.check.plugins import CheckedDriver, CheckedPlugin, cdi_names, checked_drivers

_AFTER_CRASH = "restart.after-crash"
_BYSTANDER = "other-vendor.sock"
_FOREIGN_SPEC = {
    "cdiVersion": "0.5.0",
    "kind": "other.example.com/card",
    "devices": [{"name": "card0", "containerEdits": {"env": ["CARD=0"]}}],
}
_CLAIM_NEEDS = (
    "dra.prepare",
    "dra.unprepare",
    "dra.cdi-names",
    "dra.prepare-idempotent",
    "restart.after-crash",
)


@dataclass(frozen=True)
class _Crash:
    failure: str  # why the program did not come back
    before: set[str]
    after: set[str]
    dead: set[Path]
    removed: set[Path]  # other plugins' sockets
    removed_specs: set[Path]


def _devices(context: CheckContext) -> set[str]:
    listed = {f"{name} {d.ID}" for name in context.resources for d in context.record.listed(name)}
    return listed | {
        device for name in context.drivers for device in context.record.published(name)
    }


async def _crash(context: CheckContext) -> _Crash:
    await context.ready()
    before, own = _devices(context), context.files.sockets()
    await context.program.aclose()
    if context.drivers:  # so that the next slices are the new instance's
        await context.record.api.delete_collection("ResourceSlice")
    failure = ""
    with contextlib.ExitStack() as stack:
        others = {}
        for directory in (context.files.plugin_directory, context.files.root / layout.REGISTRY):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path := directory / _BYSTANDER))
            listener.listen()
            stack.callback(remove, path)
            others[path] = sockets.identity(path)
        specs = [path / "other.example.com-card.json" for path in context.files.cdi_directories]
        for path in specs:
            path.write_text(json.dumps(_FOREIGN_SPEC))
            stack.callback(remove, path)
        try:
            await context.relaunch("SIGKILL")
        except Fail as problem:
            failure = str(problem)
            context.spoiled = True
        else:
            await context.while_running(
                lambda: len(_devices(context)) >= len(before), context.limits.start
            )
        removed = {path for path, identity in others.items() if sockets.identity(path) != identity}
        removed_specs = {path for path in specs if not path.exists()}

    def dead() -> set[Path]:
        return {path for path in own if sockets.probe(path) is sockets.State.DEAD}

    await context.until(lambda: not dead(), context.limits.idle)
    return _Crash(failure, before, _devices(context), dead(), removed, removed_specs)


async def _survived_crash(context: CheckContext) -> _Crash:
    if (crash := await context.once(_crash)).failure:
        raise Fail(crash.failure)
    return crash


@check(
    _AFTER_CRASH,
    "The program starts over the sockets of a killed instance",
    severity="fail",
    expected="After SIGKILL, a new instance registers within the timeout.",
    why="Socket files outlive their process. A plugin that cannot bind over them crashes for ever "
    "after its first out-of-memory kill.",
    fix="Remove the old socket before listening, or use a new name at each start.",
)
async def after_crash(context: CheckContext) -> str:
    await _survived_crash(context)
    return "it registered again"


@check(
    "restart.stable-ids",
    "Devices keep their IDs across a restart",
    severity="fail",
    expected="A new instance offers the same IDs, or the same pools and device names.",
    why="The kubelet and the scheduler remember devices by ID. Under a new ID, a device that is in "
    "use is given to a second pod.",
    fix="Derive IDs from the hardware: a serial number, a port or a bus address.",
    needs=(_AFTER_CRASH,),
)
async def stable_ids(context: CheckContext) -> str:
    crash = await _survived_crash(context)
    if crash.before != crash.after:
        lost, new = crash.before - crash.after, crash.after - crash.before
        raise Fail(f"gone: {some(lost) or 'none'}; new: {some(new) or 'none'}")
    return f"the same {count(len(crash.after), 'device')}"


@plugin_check(
    "restart.same-devices",
    "An ID means the same device after a restart",
    severity="fail",
    expected="After SIGKILL, a container gets for each ID what set that device apart before.",
    why="If IDs are numbered in the order of discovery, a free ID can come to mean a device that "
    "a running pod has.",
    fix="Derive IDs from the hardware, and not from a position in a list or a map.",
    needs=(_AFTER_CRASH, "restart.stable-ids", "device-plugin.own-device", "dra.own-device"),
)
async def same_devices(plugin: CheckedPlugin) -> str:
    one, other = await plugin.pair()
    before = {device: await plugin.usual(device) for device in (one, other)}
    if not (distinct := before[one] ^ before[other]):
        raise Skip(edits.ALIKE)
    await plugin.context.revive("SIGKILL")
    for device, given in before.items():
        (after,) = await plugin.trial([device])
        if (given & distinct) - after:
            raise Fail(f"for {device}, the restart {edits.change(given, after)}")
    return f"{one} and {other} are the same"


@check(
    "restart.removes-own-sockets",
    "A new instance clears away its dead sockets",
    severity="warn",
    expected="No socket of the killed instance is left without a listener.",
    why="They pile up, and the kubelet dials each one in plugins_registry for ever.",
    fix="At start, remove sockets with your own prefix that refuse connections.",
    needs=(_AFTER_CRASH,),
)
async def removes_own_sockets(context: CheckContext) -> str:
    if dead := (await _survived_crash(context)).dead:
        raise Fail(f"it left {some(path.name for path in dead)}")
    return "none is left"


@check(
    "restart.spares-other-sockets",
    "Other plugins' sockets are left alone",
    severity="fail",
    expected="Sockets of other plugins in the shared directories are still there after a start.",
    why="Removing them deregisters other vendors' plugins, and storage drivers too.",
    fix="Remove only files that have your own name.",
)
async def spares_other_sockets(context: CheckContext) -> str:
    if removed := (await context.once(_crash)).removed:
        raise Fail(f"it removed {some(removed)}")
    return "both are still there"


@check(
    "restart.spares-other-specs",
    "Other plugins' CDI specs are left alone",
    severity="fail",
    expected="Another vendor's specs in /etc/cdi and /var/run/cdi are still there after a start.",
    why="Containers that use them can no longer start or restart.",
    fix="Remove only specs of your own kind.",
    sources=("openshift/instaslice-operator#920",),
)
async def spares_other_specs(context: CheckContext) -> str:
    if removed := (await context.once(_crash)).removed_specs:
        raise Fail(f"it removed {some(removed)}")
    return "both are still there"


@dataclass(frozen=True)
class _Stop:
    seconds: float | None  # None: it did not exit
    sockets: set[Path]
    deleted_slices: bool
    unhandled: bool  # the signal itself ended it


async def _stop(context: CheckContext) -> _Stop:
    await context.at_rest()  # a driver's old slices make it look ready while it still starts
    context.spoiled = True
    handled = any(PROC.handles(pid, signal.SIGTERM) for pid in PROC.family(context.program.pid))
    began = time.monotonic()
    gone = await context.stop(context.program)
    writes = [request for request in context.record.api.requests if request.time >= began]
    deleted = any(r.kind == "ResourceSlice" and r.verb.startswith("delete") for r in writes)
    seconds = time.monotonic() - began if gone else None
    unhandled = not handled and context.program.returncode == -signal.SIGTERM
    return _Stop(seconds, context.files.sockets(), deleted, unhandled)


@check(
    "stop.sigterm",
    "The program exits on SIGTERM",
    severity="warn",
    expected="It has a handler for the signal, and it and its children are gone within half the "
    "timeout.",
    why="Each update of the plugin otherwise waits out the pod's grace period, 30 s by default, "
    "and ends in SIGKILL.",
    fix="Handle SIGTERM, and do not wait for open streams: the kubelet never ends them.",
)
async def sigterm(context: CheckContext) -> str:
    if (stop := await context.once(_stop)).seconds is None:
        raise Fail(f"it was still running after {context.limits.call:g} s")
    if stop.unhandled:
        raise Fail("it has no handler, so as PID 1 of its container it would ignore the signal")
    return f"it exited in {stop.seconds:.2f} s"


@check(
    "stop.removes-sockets",
    "The program removes its sockets when it stops",
    severity="warn",
    expected="No socket is left after SIGTERM.",
    why="Up to Kubernetes 1.33 a DRA driver counts as present while its registration socket "
    "exists, so its slices attract pods for ever. Dead sockets also mislead whoever debugs the "
    "node.",
    fix="Handle SIGTERM, and unlink the sockets before exiting.",
)
async def removes_sockets(context: CheckContext) -> str:
    if (stop := await context.once(_stop)).seconds is None:
        raise Skip("the program did not exit")
    if stop.sockets:
        raise Fail(f"it left {some(path.name for path in stop.sockets)}")
    return "none is left"


@check(
    "dra.slices-kept",
    "Slices are left in place when the driver stops",
    severity="warn",
    expected="No ResourceSlice is deleted on SIGTERM.",
    why="During an update they are the next instance's slices too. The kubelet removes them itself "
    "if no instance returns.",
    fix="Do not delete slices on exit.",
)
async def slices_kept(context: CheckContext) -> str:
    if (await context.once(_stop)).deleted_slices:
        raise Fail("it deleted its slices")
    return "it deleted none"


@check(
    "restart.overlap",
    "A new instance takes over from one that is still running",
    severity="warn",
    expected="Start a second instance and stop the first: the second serves, and can unprepare the "
    "first one's claims.",
    why="Instances overlap under maxSurge, and when a pod is deleted by force. The old one then "
    "takes the new one's socket or connection with it.",
    fix="Give each instance its own socket names ({pod_uid} in the command stands for the pod's "
    "UID), keep claims on disk, and register again when the stream ends.",
    needs=("kubelet.dropped-connection", _AFTER_CRASH, "dra.prepare", "dra.unprepare"),
)
async def overlap(context: CheckContext) -> str:
    if context.drivers and not context.kubelet.version.has(releases.KEEPS_SEVERAL_ENDPOINTS):
        raise Skip(
            f"Kubernetes {context.options.kubernetes} knows one instance of a driver at a time"
        )
    await context.ready()
    drivers = checked_drivers(context)
    claims = [(driver, await driver.claim()) for driver in drivers]
    for driver, claim in claims:
        await driver.prepare(claim)
    old, mark = context.program, context.record.mark
    await context.launch(new_pod=True)
    # It may rightly wait for the first to leave, so not registering proves nothing yet.
    patience = min(context.start_seconds * 1.5 + context.limits.idle, context.limits.start)
    await context.while_running(lambda: not context.absent(mark), patience)
    if not context.program.running:
        context.spoiled = True
        last_words = context.program.tail().rpartition("\n")[2]
        raise Skip(
            f"a second instance {context.program.fate}, as when a port is taken: {last_words}"
        )
    await context.stop(old)
    await asyncio.sleep(context.limits.idle / 2)  # for the kubelet to act on the old one's end
    if not await context.while_running(context.serving, context.limits.recover):
        state = "does not serve" if context.program.running else context.program.fate
        raise Fail(f"after the first instance stopped, the second {state}")
    for driver, claim in claims:
        await driver.unprepare(claim, "unprepare through the second instance")
        driver.require_no_trace(claim)
    return "the second instance serves"


@check(
    "socket.lost",
    "A lost socket is replaced",
    severity="warn",
    expected="When its sockets are deleted, the program listens again or exits.",
    why="Nothing can reach it any more, and a DRA driver is deregistered, yet its pod looks "
    "healthy.",
    fix="Watch the socket files. A liveness probe that makes a real call through them does as "
    "well, and counts with --manifest.",
    sources=("k8snetworkplumbingwg/sriov-network-device-plugin#411",),
)
async def lost_socket(context: CheckContext) -> str:
    await context.at_rest()
    mark = context.record.mark
    for path in context.files.sockets():
        remove(path)

    def replaced() -> bool:
        return not context.absent(mark, context.drivers) and context.serving()

    if await context.while_running(replaced, context.limits.recover):
        return "it listens again"
    if context.program.running and await context.restarted_by_probe("its sockets were deleted"):
        return "its liveness probe fails, and has it restarted"
    if context.program.running:
        raise Fail(f"after {context.limits.recover:g} s it still runs, and cannot be reached")
    context.spoiled = True
    return f"it {context.program.fate}, so its container would be restarted"


@driver_check(
    "dra.after-crash",
    "A claim survives a crash of the driver",
    severity="fail",
    expected="After SIGKILL the claim's CDI names mean the same, and the new instance prepares and "
    "unprepares it as soon as it has registered. A new claim gets nothing that was the first's "
    "alone.",
    why="Pods outlive the driver. The kubelet does not prepare again when a container restarts, "
    "and it sends the unprepare to whichever instance runs by then.",
    fix="Keep each claim's state on disk under plugins/<driver>/, and keep its spec at start. "
    "Load that state, and find the devices, before registering.",
    sources=("kubernetes-sigs/dra-driver-cpu#168",),
    needs=_CLAIM_NEEDS,
)
async def claim_after_crash(driver: CheckedDriver) -> str:
    claim = await driver.claim()
    before = driver.edits_of(claim, devices := await driver.prepare(claim))
    exclusive: ContainerEdits = (
        frozenset()
    )  # what a second claim does not get while the first has it
    with contextlib.suppress(Skip):
        exclusive = before - await _beside(driver)
    await driver.context.revive("SIGKILL")
    driver.require_unchanged(claim, devices, before, "the driver's crash")
    # The kubelet does not prepare a running pod's claim again, so the driver must know by itself.
    if exclusive and (taken := exclusive & await _beside(driver)):
        raise Fail(f"after the crash a new claim gets {some(taken)}, which a running pod has")
    driver.resolve(cdi_names(await driver.prepare(claim, "prepare after the crash")))
    driver.require_unchanged(claim, devices, before, "prepare after the crash")
    await driver.unprepare(claim, "unprepare after the crash")
    return "prepared again and unprepared"


async def _beside(driver: CheckedDriver) -> ContainerEdits:
    """What one more claim gets."""
    claim = await driver.claim()
    given = driver.edits_of(claim, await driver.prepare(claim, "prepare of another claim"))
    await driver.release(claim)
    return given


@driver_check(
    "dra.after-reboot",
    "A claim is prepared afresh after a reboot",
    severity="fail",
    expected="With /run emptied and a new boot ID, a repeated prepare returns names that resolve.",
    why="The driver's checkpoint survives a reboot and its CDI specs do not. If it answers from "
    "the checkpoint, the pod is stuck in CreateContainerError.",
    fix="Make sure that the spec exists in every prepare, and set the hardware up again when the "
    "boot ID has changed.",
    needs=_CLAIM_NEEDS,
)
async def after_reboot(driver: CheckedDriver) -> str:
    context = driver.context
    claim = await driver.claim()
    before = cdi_names(await driver.prepare(claim))
    await context.program.aclose()
    await context.kubelet.stop()
    context.files.reboot()
    await context.kubelet.start()
    await context.revive("a reboot")
    after = cdi_names(await driver.prepare(claim, "prepare after the reboot"))
    if not (before or after):
        raise Skip("it returns no CDI names")
    try:
        driver.resolve({*before, *after})  # the kubelet's checkpoint keeps the earlier names too
    except Fail as problem:
        caveat = "" if context.files.isolated else " (without a namespace the boot ID is unchanged)"
        raise Fail(f"{problem}{caveat}") from None
    return f"{count(len(after), 'name')} resolved"


@driver_check(
    "dra.damaged-state",
    "The driver starts with damaged state files",
    severity="warn",
    expected="With its files under plugins/, /run and /var/lib cut in half, or emptied, it "
    "registers and unprepares.",
    why="A power cut or an upgrade can leave a checkpoint unreadable. A driver that treats this as "
    "fatal fails on that node until someone logs in.",
    fix="Write state atomically. Set an unreadable file aside, log that, and go on. If forgetting "
    "a claim is unsafe for your hardware, stop with an error that names the file and the remedy, "
    "and accept this warning.",
    needs=_CLAIM_NEEDS,
)
async def damaged_state(driver: CheckedDriver) -> str:
    context = driver.context
    damaged = 0
    for damage, kept in (("cut in half", 0.5), ("emptied", 0)):
        claim = await driver.claim()
        await driver.prepare(claim)
        if not any(path.stat().st_size for path in context.files.state_files()):
            raise Skip("it keeps no state under plugins/, /run or /var/lib")
        await context.program.aclose()
        for path in context.files.state_files():
            os.truncate(path, int(path.stat().st_size * kept))
            damaged += 1
        await context.revive(f"its files were {damage}")
        await driver.release(claim, f"with its files {damage}, unprepare")
    return f"it went on after damage to {count(damaged, 'file')}"
