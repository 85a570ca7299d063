"""What the program does when there is nothing to do."""

import asyncio
import contextlib

from nodeplug._lib.host.procfs import PROC
from nodeplug._text import count
from nodeplug.check.context import CheckContext
from nodeplug.check.definition import check
from nodeplug.check.errors import Abort, Fail, Skip, some
from nodeplug.check.plugins import checked_drivers, checked_resources
from nodeplug.kubelet import PodError, WaitTimeout

_RESTS = 10


async def _require_rest(context: CheckContext, when: str) -> None:
    """Time on a CPU would depend on the machine's load. A loop that never sleeps does not."""
    await context.at_rest()
    if not (family := PROC.family(context.program.pid)):
        raise Skip("this system has no /proc")
    rests = 0

    def rested() -> bool:
        nonlocal rests
        rests += not any(map(PROC.is_busy, family))
        return rests >= _RESTS

    if not await context.until(rested, context.limits.call):
        raise Fail(f"{when}, it kept a CPU busy for {context.limits.call:g} s")


@check(
    "idle.cpu",
    "An idle program leaves the CPU alone",
    severity="warn",
    expected="All its threads sleep now and then, also after a kubelet restart.",
    why="A loop that spins takes a core on every node, for as long as the plugin runs.",
    fix="Wait in every loop. Leave one whose channel, stream or event source has closed or failed.",
    needs=("kubelet.restart", "dra.slices-restored"),
    sources=(
        "NVIDIA/k8s-device-plugin#99",
        "NVIDIA/k8s-device-plugin#1542",
        "NVIDIA/k8s-device-plugin#1937",
    ),
)
async def cpu(context: CheckContext) -> str:
    await _require_rest(context, "with nothing to do")
    await context.come_back("a kubelet restart")
    await _require_rest(context, "after a kubelet restart")
    return "it rests"


@check(
    "idle.pod-resources",
    "An idle program does not list pod resources",
    severity="fail",
    expected="While its devices are held and nothing changes, no List call on the pod-resources "
    "socket for one and a half times the timeout. One at the start is fine.",
    why="Before Kubernetes 1.38, a List during any plugin's Allocate, just after a pod has ended, "
    "makes the kubelet forget that call's devices. It then gives them to a second pod, whichever "
    "vendor's they are.",
    fix="List once at the start, or while a request waits for the answer, and never on a timer. "
    "Learn who holds a device from the kubelet's checkpoint, or from your own claim records.",
    needs=("device-plugin.answers-while-listing", "device-plugin.allocate", "dra.prepare"),
    sources=("kubernetes/kubernetes#137534",),
)
async def pod_resources(context: CheckContext) -> str:
    context.spoiled = True  # so that the calls of one start are all there is
    await context.ready()
    context.spoiled = True
    held = await _hold_devices(context)
    await asyncio.sleep(context.limits.idle * 2)  # a List in answer to those pods is not idle

    def calls() -> int:
        return len(context.record.events("pod-resources"))

    before = calls()
    if not before:  # the one at the start may be late, and the watch then begins again
        await context.while_running(calls, context.limits.poll)
    beside = f"with devices of {some(held)} held" if held else "with no device held"
    if calls() and await context.while_running(
        lambda: calls() > max(before, 1), context.limits.poll
    ):
        raise Fail(f"{beside} and nothing changing, it called List again, {calls()} times in all")
    if not context.program.running:
        raise Abort(f"the program {context.program.fate} {beside}")
    return f"{count(calls(), 'List call')}, and no more in {context.limits.poll:g} s {beside}"


async def _hold_devices(context: CheckContext) -> list[str]:
    """Some plugins poll only while they have a pod. Returns those that got one."""
    kubelet, held = context.kubelet, []
    for resource in checked_resources(context):
        # The kubelet picks the device, and so could take one that --device leaves out.
        usable = context.record.usable(resource.name)
        if usable and all(map(context.is_chosen, usable)):
            try:
                await kubelet.run_pod({resource.name: 1}, timeout=context.limits.prepare)
            except PodError as error:  # other checks judge that, and its retries are not idle
                await kubelet.delete_pod(error.pod, force=True)
            except WaitTimeout as error:
                context.hung = True
                raise Abort(error.cause) from None
            else:
                held.append(resource.name)
    for driver in checked_drivers(context):
        with contextlib.suppress(Skip, Fail):
            await driver.prepare(await driver.claim())
            held.append(driver.name)
    return held
