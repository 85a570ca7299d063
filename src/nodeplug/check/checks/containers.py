"""What containers get, compared with what they asked for. CDI names are resolved first."""

import contextlib

from nodeplug._text import count
from nodeplug.check import edits
from nodeplug.check.context import Refused
from nodeplug.check.definition import twin_checks
from nodeplug.check.edits import ContainerEdits
from nodeplug.check.errors import Fail, Skip, Warn, some
from nodeplug.check.plugins import CheckedPlugin

_SAMPLED_DEVICES = 4
_NEEDS = (
    "device-plugin.answers-while-listing",
    "device-plugin.allocate",
    "device-plugin.repeated-allocate",
    "device-plugin.cdi-names",
    "dra.endpoint",
    "dra.prepare",
    "dra.cdi-names",
    "dra.unprepare",
)
_OWN_DEVICE = ("device-plugin.own-device", "dra.own-device")


@twin_checks(
    "own-device",
    "A container gets the device that it was allocated",
    severity="fail",
    expected="No container's nodes, mounts and variables name another device instead of its own.",
    why="Two pods then use one device, while another stands idle.",
    fix="Look up each requested device by its ID, and build the answer from that alone.",
    needs=_NEEDS,
)
async def own_device(plugin: CheckedPlugin) -> str:
    plugin.devices(2)
    received: list[ContainerEdits] = []
    for device in plugin.sample(_SAMPLED_DEVICES):
        with contextlib.suppress(Skip):  # the scheduler may be unable to allocate this one
            received += await plugin.trial([device])
            plugin.require_own(received[-1], device)
    if len(set(received)) < 2:
        raise Skip(edits.ALIKE if received else "none of its devices can be allocated")
    return f"{count(len(received), 'device')} got {len(set(received))} different answers"


async def _told_apart(plugin: CheckedPlugin) -> dict[str, ContainerEdits]:
    """Two devices, with what each gives a container."""
    usual = {device: await plugin.usual(device) for device in await plugin.pair()}
    if len(set(usual.values())) < 2:
        raise Skip(edits.ALIKE)
    return usual


@twin_checks(
    "several-devices",
    "A container with two devices gets both",
    severity="fail",
    expected="It gets the nodes, mounts and variables that each of the two gives alone. A "
    "variable may be merged in any way.",
    why="The pod starts, and holds a device that it cannot use.",
    fix="Loop over all requested devices. Give each its own path in the container, and join the "
    "values of a variable instead of setting it twice.",
    needs=(*_NEEDS, *_OWN_DEVICE, "device-plugin.one-response-per-container"),
)
async def several_devices(plugin: CheckedPlugin) -> str:
    usual = await _told_apart(plugin)
    one, other = usual
    try:
        (both,) = await plugin.trial([one, other])
    except Refused as error:
        raise Skip(f"for two devices {error}") from None
    for device, rest in ((one, other), (other, one)):
        if lost := edits.missing(both, usual[device], usual[rest]):
            # A variable that only describes a device that the container has all the same.
            harmless = all(fact.name for fact in lost) and any(
                not fact.name for fact in usual[device] - usual[rest]
            )
            verdict = Warn if harmless else Fail
            raise verdict(f"with {one} and {other}, a container lacks {some(lost)} of {device}")
    return f"it got all of {one} and {other}"


@twin_checks(
    "two-containers",
    "Two containers of a pod each get only their own device",
    severity="warn",
    expected="With two containers in one Allocate, or two requests in one claim, each gets what "
    "its device gives alone, and nothing of the other's.",
    why="Under DRA a container then uses its neighbour's device. Today's kubelet sends Allocate "
    "for one container at a time, but the API allows several.",
    fix="Start with empty lists for each container. Under DRA, write a CDI device for each "
    "allocated device, and return it for its own request.",
    needs=(*_NEEDS, *_OWN_DEVICE, "device-plugin.one-response-per-container", "dra.request-names"),
    sources=("NVIDIA/kubevirt-gpu-device-plugin#196",),
)
async def two_containers(plugin: CheckedPlugin) -> str:
    usual = await _told_apart(plugin)
    one, other = usual
    try:
        received = await plugin.trial([one], [other])
    except Refused as error:
        raise Skip(f"for two containers {error}") from None
    for given, (device, rest) in zip(received, ((one, other), (other, one)), strict=True):
        if leaked := edits.leaked(given, usual[device], usual[rest]):
            raise Fail(f"the container for {device} gets {some(leaked)}, as if it had {rest}")
        if lost := edits.missing(given, usual[device], usual[rest]):
            raise Fail(f"the container for {device} lacks {some(lost)}")
    return f"one got {one}, and the other {other}"
