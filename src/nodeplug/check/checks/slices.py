"""A DRA driver's ResourceSlices."""

import asyncio
import time
from collections import Counter

from nodeplug._lib.kube.objects import current_pools, list_at, membership, metadata, slice_spec
from nodeplug._text import count
from nodeplug.check.context import CheckContext
from nodeplug.check.definition import check, driver_check
from nodeplug.check.errors import Fail, Skip, some
from nodeplug.check.plugins import CheckedDriver
from nodeplug.kubelet.apiserver.schema import schema

_INVALID = (400, 422)


@check(
    "dra.slices-valid",
    "The API server accepts every slice",
    severity="fail",
    expected="No write of a ResourceSlice is rejected as invalid.",
    why="The devices in a rejected slice do not exist for the scheduler.",
    fix="Keep to the API's limits: 128 devices in a slice, names that are DNS labels, and 32 "
    "attributes of at most 64 bytes each.",
    at_start=True,
)
async def slices_valid(context: CheckContext) -> str:
    writes = [r for r in context.record.api.requests if r.is_write and r.kind == "ResourceSlice"]
    if rejected := [request for request in writes if request.code in _INVALID]:
        raise Fail(rejected[0].message)
    return f"{count(len(writes), 'write')} and no rejection{context.record.gate_advice()}"


@check(
    "dra.pools-complete",
    "Every pool is complete",
    severity="fail",
    expected="A pool's newest generation has as many slices as resourceSliceCount says.",
    why="The scheduler takes an incomplete pool for one that is being updated. Claims for all of "
    "its devices fail, and newer schedulers ignore it altogether.",
    fix="Write the same generation and resourceSliceCount into every slice of the pool.",
    at_start=True,
)
async def pools_complete(context: CheckContext) -> str:
    def problems() -> list[str]:
        return [
            f"pool {pool.name} has {count(len(pool.slices), 'slice')}, "
            f"and they say {some(pool.declared)}"
            for pool in current_pools(context.record.slices(), membership)
            if pool.driver in context.drivers and not pool.complete
        ]

    if not await context.until(lambda: not problems(), context.limits.recover):
        raise Fail(problems()[0])
    return count(len(context.record.slices()), "slice")


@check(
    "dra.unique-devices",
    "No device appears twice in a pool",
    severity="fail",
    expected="Device names are unique across all slices of a pool.",
    why="The API server checks only within a slice. The scheduler takes two devices of one name "
    "for one, or refuses the whole pool.",
    fix="Number devices across the pool, not within each slice.",
    at_start=True,
)
async def unique_devices(context: CheckContext) -> str:
    total = 0
    for driver in context.drivers:
        for pool in current_pools(context.record.slices(driver), membership):
            names = Counter(d["name"] for s in pool.slices for d in list_at(s, "spec", "devices"))
            if repeated := [name for name, times in names.items() if times > 1]:
                raise Fail(f"pool {pool.name} has {some(repeated)} more than once")
            total += len(names)
    return count(total, "distinct name")


@check(
    "dra.slices-owned",
    "The node owns its slices",
    severity="warn",
    expected="Each slice with a nodeName has an owner reference to that Node.",
    why="Without one, the slices stay in the cluster for ever when the node is deleted.",
    fix="Get the Node's UID, and add it to metadata.ownerReferences.",
    at_start=True,
)
async def slices_owned(context: CheckContext) -> str:
    node = await context.record.api.get("Node", context.kubelet.node_name)
    assert node
    if not any(slice_spec(item).get("nodeName") for item in context.record.slices()):
        raise Skip("no slice has a nodeName")
    for item in context.record.slices():
        owners = [owner.get("uid") for owner in list_at(item, "metadata", "ownerReferences")]
        if slice_spec(item).get("nodeName") and metadata(node)["uid"] not in owners:
            raise Fail(f"{metadata(item)['name']} is not owned by the Node")
    return "each has an owner reference"


async def _publish_afresh(driver: CheckedDriver) -> None:
    """Restart the driver without its slices. When they are back, it has compared and written."""
    context = driver.context
    await context.stop(context.program)
    for item in context.record.slices(driver.name):
        await context.record.api.delete("ResourceSlice", metadata(item)["name"])
    await context.relaunch("SIGTERM")
    await context.while_running(lambda: context.record.published(driver.name), context.limits.start)
    await asyncio.sleep(context.limits.idle)


async def _require_no_writes(context: CheckContext) -> str:
    began = time.monotonic()

    def writes() -> list[str]:
        recent = [request for request in context.record.api.requests if request.time >= began]
        return [r.verb for r in recent if r.is_write and r.kind == "ResourceSlice"]

    if await context.until(writes, context.limits.outage):
        raise Fail(f"an unprompted {writes()[0]} after {time.monotonic() - began:.1f} s")
    return f"no write in {context.limits.outage:g} s"


@driver_check(
    "dra.idle-writes",
    "An idle driver writes nothing",
    severity="warn",
    expected="No write to a ResourceSlice for three eighths of the timeout, while nothing changes.",
    why="Each write from each node goes to etcd, and makes the scheduler look at pending pods "
    "again.",
    fix="Write only what differs from the server's copy, in a stable order.",
    needs=("dra.slices-valid",),
)
async def idle_writes(driver: CheckedDriver) -> str:
    await asyncio.sleep(driver.context.limits.idle)
    return await _require_no_writes(driver.context)


@driver_check(
    "dra.dropped-fields",
    "Writes settle when the server drops a field",
    severity="warn",
    expected="With a field of its devices dropped on every write, the driver stops writing.",
    why="The API server silently drops the fields of features that are off. A driver that insists "
    "on them updates its slices without end.",
    fix="Compare the server's answer with what was sent, log what is missing once, and accept it.",
    needs=("dra.slices-valid",),
)
async def dropped_fields(driver: CheckedDriver) -> str:
    context = driver.context
    devices = [d for s in context.record.slices(driver.name) for d in list_at(s, "spec", "devices")]
    if not (fields := sorted({field for device in devices for field in device} - {"name"})):
        raise Skip("its devices have only names")
    known = schema("v1", context.kubelet.version.minor)["Device"]
    field = next((name for name in fields if known[name].gate), fields[0])
    context.spoiled = True
    context.record.api.dropped_device_fields.add(field)
    await _publish_afresh(driver)
    return f"without {field}, {await _require_no_writes(context)}"


async def _await_slices(driver: CheckedDriver, devices: int, event: str) -> float:
    context, began = driver.context, time.monotonic()

    def restored() -> bool:
        return len(context.record.published(driver.name)) >= devices

    if await context.while_running(restored, context.limits.slices):
        return time.monotonic() - began
    if not context.program.running:
        raise Fail(f"the program {context.program.fate} after {event}")
    raise Fail(f"{context.limits.slices:g} s after {event}, its slices are not back")


@driver_check(
    "dra.slices-restored",
    "Deleted slices come back",
    severity="fail",
    expected="The slices return within nine times the timeout after a kubelet restart, and when "
    "they are deleted just after being written.",
    why="Every kubelet start deletes all of the node's slices, at times after the driver has "
    "registered again. The node then has no devices until the driver restarts.",
    fix="Watch your slices, and compare with the server on each event and on a timer.",
)
async def slices_restored(driver: CheckedDriver) -> str:
    context = driver.context
    devices = len(context.record.published(driver.name))
    await context.kubelet.restart()
    seconds = await _await_slices(driver, devices, "a kubelet restart")
    # The Go library takes 30 s, by design, and its first round was already just after a write.
    if seconds < context.limits.recover:
        await context.record.api.delete_collection("ResourceSlice")
        seconds = max(seconds, await _await_slices(driver, devices, "a deletion"))
    return f"back in {seconds:.1f} s"


@driver_check(
    "dra.watch-recovers",
    "A deletion is noticed even if the watch was down",
    severity="fail",
    expected="Slices return when they were deleted while the driver's watch was broken and cannot "
    "be resumed.",
    why="API servers restart. A client that just watches again never hears of what it missed.",
    fix="When a watch ends with an error or 410 Gone, list again and compare.",
    needs=("dra.slices-restored",),
)
async def watch_recovers(driver: CheckedDriver) -> str:
    context = driver.context
    api, devices = context.record.api, len(context.record.published(driver.name))
    await context.until(lambda: api.watches, context.limits.idle)
    api.drop_watches()
    await api.delete_collection("ResourceSlice")
    api.expire_resource_versions()
    return f"back in {await _await_slices(driver, devices, 'an unseen deletion'):.1f} s"


@driver_check(
    "dra.foreign-slices",
    "Slices of other nodes and drivers are left alone",
    severity="fail",
    expected="They are unchanged after the driver has stopped and started again.",
    why="Instances on different nodes otherwise delete each other's slices without end.",
    fix="List, watch and delete with the field selector spec.driver=<driver>,spec.nodeName=<node>.",
)
async def foreign_slices(driver: CheckedDriver) -> str:
    context = driver.context
    api = context.record.api
    planted = {
        "another node": await driver.plant_slice(driver.name, "another-node"),
        "another driver": await driver.plant_slice("other.example.com", context.kubelet.node_name),
    }
    await _publish_afresh(driver)
    for owner, item in planted.items():
        if (now := await api.get("ResourceSlice", metadata(item)["name"])) != item:
            raise Fail(f"it {'changed' if now else 'deleted'} the slice of {owner}")
    return "both are unchanged"
