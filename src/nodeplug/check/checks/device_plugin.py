"""The device plugin API: the ListAndWatch stream, and the answers about containers.

The kubelet's device manager validates little of either. So a mistake shows far from its cause: as
a device that is missing, or as a pod that is rejected or cannot be created.
"""

import asyncio
import contextlib
import os
import stat
import time
from collections import Counter
from collections.abc import Iterator

from nodeplug._lib.host.tasks import together
from nodeplug._lib.wire import methods
from nodeplug._lib.wire.errors import Code
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug._text import count
from nodeplug.check import edits
from nodeplug.check.context import CheckContext, Refused
from nodeplug.check.definition import check, resource_check
from nodeplug.check.errors import Fail, Skip, Warn, some
from nodeplug.check.plugins import CheckedResource

_MAX_ID_LENGTH = 63
_SENDINGS_ALLOWED = 2  # many plugins send their first list twice
_ANSWERS = "device-plugin.answers-while-listing"
_ALLOCATES = (_ANSWERS, "device-plugin.allocate")
_CONCURRENT_PODS = 4
_MOST_PREFERRED = 8  # some plugins try every combination
_MOST_SHARES = 64
_UNKNOWN_ID = "nodeplug-check-no-such-device"


def _devices(context: CheckContext) -> Iterator[dp.Device]:
    for name in context.record.lists:
        yield from context.record.listed(name)


def _too_large(context: CheckContext) -> list[str]:
    ends = context.record.events("disconnected")
    return [event.error for event in ends if event.code is Code.RESOURCE_EXHAUSTED]


@check(
    "device-plugin.message-size",
    "The device list fits in a gRPC message",
    severity="fail",
    expected="Each ListAndWatch message is well under 4 MiB.",
    why="The kubelet ends the stream at a larger one, and the limit cannot be raised.",
    fix="Offer fewer devices, in larger units, or shorten their IDs.",
    at_start=True,
)
async def message_size(context: CheckContext) -> str:
    if errors := _too_large(context):
        raise Fail(errors[0])
    size = max((event.response.ByteSize() for event in context.record.lists.values()), default=0)
    if size > methods.MAX_MESSAGE_BYTES * 3 // 4:
        raise Warn(f"a list has {size:,} bytes, over three quarters of the limit")
    return f"the largest has {size:,} bytes"


@check(
    "device-plugin.health-strings",
    "Health is spelled as the kubelet spells it",
    severity="fail",
    expected="Every device is 'Healthy' or 'Unhealthy'.",
    why="The kubelet treats any other text as unhealthy, 'healthy' included, and logs nothing.",
    fix="Use those two strings exactly.",
    at_start=True,
)
async def health_strings(context: CheckContext) -> str:
    states = {device.health for device in _devices(context)}
    if wrong := states - {methods.HEALTHY, methods.UNHEALTHY}:
        raise Fail(f"it sent {some(map(repr, wrong))}")
    return f"it sent {some(states)}"


@check(
    "device-plugin.unique-ids",
    "No two devices share an ID",
    severity="fail",
    expected="Within a resource, each ID appears once.",
    why="The kubelet merges them silently, so the node has fewer devices than were listed.",
    fix="Derive the ID from something unique, such as a bus address. To share a device, add a "
    "number to its ID for each share.",
    at_start=True,
)
async def unique_ids(context: CheckContext) -> str:
    for name in context.record.lists:
        ids = Counter(device.ID for device in context.record.listed(name))
        if repeated := [repr(text) for text, times in ids.items() if times > 1]:
            raise Fail(f"{name} lists {some(repeated)} more than once")
    return count(sum(1 for _ in _devices(context)), "distinct ID")


@check(
    "device-plugin.id-length",
    "Device IDs have 1 to 63 characters",
    severity="warn",
    expected="No ID is empty or longer than 63 characters.",
    why="That is the API's documented limit. The kubelet does not enforce it today.",
    fix="Shorten long IDs with a hash.",
    at_start=True,
)
async def id_length(context: CheckContext) -> str:
    ids = [device.ID for device in _devices(context)]
    if wrong := [repr(text) for text in ids if not 0 < len(text) <= _MAX_ID_LENGTH]:
        raise Fail(f"it lists {some(wrong)}")
    return f"the longest has {max(map(len, ids), default=0)}"


@check(
    "device-plugin.numa-nodes",
    "NUMA nodes are not negative",
    severity="warn",
    expected="A device names real NUMA nodes, or has no topology.",
    why="sysfs says -1 for a device without a NUMA node. Passed on, it matches no node, and a "
    "strict Topology Manager policy rejects the pod.",
    fix="Leave the topology out when numa_node is -1.",
    at_start=True,
)
async def numa_nodes(context: CheckContext) -> str:
    if wrong := [d.ID for d in _devices(context) if any(node.ID < 0 for node in d.topology.nodes)]:
        raise Fail(f"a negative node is given for {some(wrong)}")
    nodes = {node.ID for device in _devices(context) for node in device.topology.nodes}
    if not nodes:
        raise Skip("it names no NUMA node")
    return f"it names {some(nodes)}"


@check(
    "device-plugin.stream-stays-open",
    "ListAndWatch stays open",
    severity="fail",
    expected="The stream stays open after the first list, and the plugin registers only once.",
    why="When the stream ends, even cleanly, the kubelet marks every device unhealthy and never "
    "calls again. A second registration can make it close the wrong connection.",
    fix="Keep the handler running until the kubelet hangs up, and register only while no stream "
    "is open.",
    at_start=True,
)
async def stream_stays_open(context: CheckContext) -> str:
    await asyncio.sleep(context.limits.idle)
    for name in context.record.lists:
        if ends := context.record.events("disconnected", name):
            raise Fail(f"the stream of {name} ended: {ends[0].error or 'without an error'}")
        if (times := len(context.record.events("registered", name))) > 1:
            raise Warn(f"{name} registered {times} times while its stream was open")
    return "it is open"


@check(
    "device-plugin.quiet-list",
    "An unchanged list is not sent again and again",
    severity="warn",
    expected="A new message only when a device or its health changes. The list is watched for "
    "three eighths of the timeout.",
    why="The kubelet rewrites its checkpoint file for every message.",
    fix="Compare the list with the one sent last.",
    at_start=True,
)
async def quiet_list(context: CheckContext) -> str:
    def repeats() -> str:
        for name, latest in context.record.lists.items():
            lists = context.record.events(
                "list", name, after=context.record.registrations[name].number
            )
            if (times := sum(e.response == latest.response for e in lists)) > _SENDINGS_ALLOWED:
                seconds = latest.time - lists[0].time
                return f"{name} sent the same list {times} times in {seconds:.1f} s"
        return ""

    watched = time.monotonic() - context.record.registered_at
    if await context.until(repeats, context.limits.outage - watched):
        raise Fail(repeats())
    return f"{count(len(context.record.events('list')), 'message')} in {context.limits.outage:g} s"


@resource_check(
    _ANSWERS,
    "Allocate is answered while ListAndWatch is open",
    severity="fail",
    expected="An answer within half the timeout.",
    why="The kubelet admits pods one at a time and puts no deadline on Allocate. While it waits, "
    "every new pod on the node stays Pending, with no event.",
    fix="Do not block in ListAndWatch: an asyncio handler must await between lists, and a thread "
    "pool needs a worker for each open stream and more. Give slow work a deadline.",
)
async def answers_while_listing(resource: CheckedResource) -> str:
    try:
        await resource.allocate(resource.devices()[:1])
    except Refused:
        return "it answered, with an error"
    return "it answered"


@resource_check(
    "device-plugin.allocate",
    "Healthy devices can be allocated",
    severity="fail",
    expected="Allocate succeeds for up to 16 healthy devices from all over the list, and for two "
    "at once unless they are shares of one.",
    why="An error is final: the pod fails with UnexpectedAdmissionError and is not retried.",
    fix="List a device as healthy only while it can be handed out, under the ID that Allocate "
    "looks up.",
    needs=(_ANSWERS,),
)
async def allocate(resource: CheckedResource) -> str:
    responses = await resource.allocate_each()
    seen = f"{count(len(responses), 'device')} allocated"
    if len(devices := resource.devices()) > 1:
        try:
            await resource.allocate(devices[:2])
        except Refused as error:
            # Shares of one device get one answer, and may be limited to one a container on purpose.
            first = await resource.allocate(devices[:1])
            for device in devices[1:_MOST_SHARES]:
                if await resource.allocate([device]) == first:
                    return f"{seen}. They are shares, and it refuses two for one container"
            raise Warn(f"for two devices {error}") from None
    return seen


@resource_check(
    "device-plugin.one-response-per-container",
    "Allocate answers once for each container",
    severity="fail",
    expected="As many container responses as container requests.",
    why="The kubelet rejects the pod if there is none. Of several it uses only the first, so a "
    "plugin that answers once per device loses the others.",
    fix="Append one ContainerAllocateResponse for each request, holding all of its devices.",
    sources=("Project-HAMi/ascend-device-plugin#75",),
    needs=_ALLOCATES,
)
async def one_response_per_container(resource: CheckedResource) -> str:
    devices = resource.devices()[:2]
    if (got := len(await resource.allocate(devices[:1]))) != 1:
        raise Fail(f"one container got {count(got, 'response')}")
    if len(devices) == 1:
        return "one for one"
    try:
        if (got := len(responses := await resource.allocate(devices))) != 1:
            seen = f"one container with two devices got {count(got, 'response')}"
            if responses and all(response == responses[0] for response in responses):
                raise Warn(f"{seen}. They are equal, so the first will do")
            raise Fail(seen)
        if (got := len(await resource.allocate(devices[:1], devices[1:]))) != 2:
            raise Warn(f"two containers got {count(got, 'response')}; today's kubelet sends one")
    except Refused:
        return "one for one, and it refuses more"
    return "one for one, and two for two"


@resource_check(
    "device-plugin.repeated-allocate",
    "A device can be allocated again",
    severity="fail",
    expected="A second Allocate for the same device succeeds, and has nothing of a device that "
    "was allocated in between.",
    why="The API has no release call. The kubelet allocates a device again for the next pod, and "
    "for the container that follows an init container.",
    fix="Do not track which devices are in use: the kubelet does that. Build each answer afresh.",
    needs=_ALLOCATES,
)
async def repeated_allocate(resource: CheckedResource) -> str:
    one, other = resource.devices()[0], resource.devices()[-1]
    answers = [await resource.allocate([device]) for device in (one, other, one)]
    try:
        first, between, second = (resource.edits_of(a[0]) if a else frozenset() for a in answers)
    except Fail:  # a name that does not resolve has a check of its own
        return "it succeeded twice"
    if one != other and (added := edits.leaked(second, first, between)):
        raise Fail(f"after {other}, the container for {one} also gets {some(added)}")
    return "it succeeded twice"


@resource_check(
    "device-plugin.unknown-id",
    "An unknown device is refused",
    severity="warn",
    expected="Allocate returns an error for an ID that was never listed.",
    why="A device can vanish between the list and the call. The container then starts without it.",
    fix="Look each ID up, and return an error that names the one that is missing.",
    needs=(_ANSWERS,),
)
async def unknown_id(resource: CheckedResource) -> str:
    try:
        await resource.allocate([_UNKNOWN_ID])
    except Refused as error:
        return str(error)
    raise Fail(f"Allocate succeeded for {_UNKNOWN_ID!r}")


@resource_check(
    "device-plugin.host-paths",
    "Device nodes and mounts exist on the host",
    severity="fail",
    expected="Absolute paths; each device's host path leads to a device node, and each mount's "
    "exists.",
    why="The runtime cannot create a container with a missing device node. For a missing mount it "
    "makes an empty directory.",
    fix="Return paths as the host sees them, looked up at allocation.",
    needs=_ALLOCATES,
)
async def host_paths(resource: CheckedResource) -> str:
    responses = await resource.allocate_each()
    nodes = [node for response in responses for node in response.devices]
    mounts = [mount for response in responses for mount in response.mounts]
    if not nodes and not mounts:
        raise Skip("it returns no device nodes or mounts")
    for node in nodes:
        if not node.host_path.startswith("/") or not node.container_path.startswith("/"):
            raise Fail(f"{node.host_path!r} at {node.container_path!r} is not absolute")
        if not _is_device(node.host_path):
            raise Fail(f"{node.host_path} is not a device node")
    for mount in mounts:
        if not mount.host_path.startswith("/") or not mount.container_path.startswith("/"):
            raise Fail(f"{mount.host_path!r} at {mount.container_path!r} is not absolute")
        if not os.path.exists(mount.host_path):
            raise Warn(f"the mount {mount.host_path} does not exist")
    return f"{count(len(nodes), 'node')} and {count(len(mounts), 'mount')}"


def _is_device(path: str) -> bool:
    """Runtimes follow links here, and take a directory for the nodes in it."""
    try:
        kind = stat.S_IFMT(os.stat(path).st_mode)
    except PermissionError:  # the runtime is root
        return True
    except (OSError, ValueError):
        return False
    return kind in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFDIR)


@resource_check(
    "device-plugin.permissions",
    "Device permissions are made of r, w and m",
    severity="fail",
    expected="Each device node has permissions such as 'rw'.",
    why="They become the container's cgroup rule. With none, or with other letters, the runtime "
    "cannot create the container.",
    fix="Set DeviceSpec.permissions to 'rw', or 'rwm' if the container may make nodes.",
    needs=_ALLOCATES,
)
async def permissions(resource: CheckedResource) -> str:
    found = {n.permissions for response in await resource.allocate_each() for n in response.devices}
    if wrong := [repr(text) for text in found if not text or set(text) - set("rwm")]:
        raise Fail(f"it returned {some(wrong)}")
    if not found:
        raise Skip("it returns no device nodes")
    return f"it returned {some(found)}"


@resource_check(
    "device-plugin.cdi-names",
    "CDI names from Allocate resolve",
    severity="fail",
    expected="Each CDI device, also in a cdi.k8s.io/ annotation, is defined by a valid spec when "
    "Allocate answers, and still is after other devices were allocated. Its vendor and class have "
    "more than one letter.",
    why="The container fails with 'unresolvable CDI devices'.",
    fix="Write the spec to /var/run/cdi before answering, in a file for each resource.",
    sources=("k8snetworkplumbingwg/sriov-network-device-plugin#576",),
    needs=_ALLOCATES,
)
async def cdi_names(resource: CheckedResource) -> str:
    names = {name for answer in await resource.allocate_each() for name in edits.cdi_names(answer)}
    if not names:
        raise Skip("it returns no CDI names")
    for name in sorted(names):
        resource.resolve([name], on_host=True)
    return f"{count(len(names), 'name')} resolved"


@resource_check(
    "device-plugin.preference",
    "Preferred allocations are valid",
    severity="fail",
    expected="The requested number of distinct devices, all available, with those that must be "
    "included.",
    why="An error rejects the pod. An invalid answer is partly ignored, so the pod gets devices "
    "that nobody chose.",
    fix="Start from must_include_deviceIDs, and add available devices up to allocation_size.",
    needs=(_ANSWERS,),
)
async def preference(resource: CheckedResource) -> str:
    if not resource.options.get_preferred_allocation_available:
        raise Skip("it states no preferences")
    devices = resource.devices(2)
    # The second leaves out the first device, which a careless plugin always picks.
    wishes = [(devices, devices[-1:], 2), (devices[1:], [], 1)]
    # An init container leaves nothing to choose, and so does a pod that takes all that is free.
    few = devices[:_MOST_PREFERRED]
    wishes += [(devices, devices[-2:], 2), (few, [], len(few))]
    stated = 0
    for available, required, size in wishes:
        try:
            answers = await resource.prefer(available, required, size)
        except Refused as error:
            if error.code is Code.UNIMPLEMENTED:
                raise Skip("GetPreferredAllocation is not implemented") from None
            raise
        if not (chosen := answers[0] if answers else []):
            continue  # no preference
        stated += 1
        valid = set(required) <= set(chosen) <= set(available)
        if len(answers) > 1 or not valid or not len(chosen) == len(set(chosen)) == size:
            including = f" including {some(required)}" if required else ""
            raise Warn(f"asked for {size} of {some(available)}{including}, it chose {some(chosen)}")
    if not stated:
        raise Skip("its preferences are all empty")
    return f"{count(stated, 'answer')}, all valid"


@resource_check(
    "device-plugin.pre-start",
    "PreStartContainer succeeds, also when repeated",
    severity="fail",
    expected="It succeeds after Allocate, and again without another Allocate.",
    why="The kubelet calls it before every start of the container. An error keeps the container "
    "from starting, or from restarting.",
    fix="Make it safe to repeat, or leave pre_start_required off.",
    needs=_ALLOCATES,
)
async def pre_start(resource: CheckedResource) -> str:
    if not resource.options.pre_start_required:
        raise Skip("it does not ask for the call")
    device = resource.devices()[0]
    await resource.allocate([device])
    for _ in range(2):
        await resource.pre_start(device)
    return "it succeeded twice"


@resource_check(
    "device-plugin.odd-requests",
    "Odd but legal requests do no harm",
    severity="fail",
    expected="Allocate answers, perhaps with an error, for no container, for a container without "
    "devices, and for many devices in reverse order. It then goes on working.",
    why="A panic in a handler ends the whole process, and fails every pod that is being admitted.",
    fix="Check the length of a list before taking its first item, and assume no order.",
    needs=_ALLOCATES,
    sources=("Project-HAMi/HAMi#2414",),
)
async def odd_requests(resource: CheckedResource) -> str:
    requests: list[list[list[str]]] = [[], [[]], [resource.sample()[::-1]]]
    for containers in requests:
        with contextlib.suppress(Refused):
            await resource.allocate(*containers)
    await resource.allocate(resource.devices()[:1])
    return f"it outlived {count(len(requests), 'request')}"


@resource_check(
    "device-plugin.concurrent",
    "Pods that start together get their own devices",
    severity="warn",
    expected="Allocate and PreStartContainer succeed for up to four devices at the same moment, "
    "and no answer names another pod's device.",
    why="Each pod calls PreStartContainer from its own worker, while the next is being admitted.",
    fix="Keep a request's data in local variables, and wait for a lock around shared state.",
    needs=(*_ALLOCATES, "device-plugin.cdi-names", "device-plugin.pre-start"),
)
async def concurrent(resource: CheckedResource) -> str:
    resource.devices(2)

    async def start_pod(device: str) -> None:
        (given,) = await resource.trial([device])
        resource.require_own(given, device)
        if resource.options.pre_start_required:
            await resource.pre_start(device)

    devices = resource.sample(_CONCURRENT_PODS)
    for device in devices:  # a fault that shows without company is another check's
        try:
            await start_pod(device)
        except Fail as problem:
            raise Skip(f"even alone, {problem}") from None
    await together(map(start_pod, devices))
    return f"{len(devices)} pods at once"
