"""Our values as device plugin messages. No I/O."""

from collections.abc import Iterable

from nodeplug.model.allocation import Edits
from nodeplug.model.devices import Device, DeviceNode, Mount
from nodeplug.model.errors import DriverError, Reason, with_fix
from nodeplug.model.text import first_few
from nodeplug.plugin.snapshot import Offer, Snapshot, invalid
from nodeplug.wire.messages import deviceplugin_pb2 as pb
from nodeplug.wire.methods import HEALTHY, MAX_MESSAGE_BYTES, UNHEALTHY


def device_list(devices: Iterable[Device]) -> bytes:
    message = pb.ListAndWatchResponse()
    for device in devices:
        entry = message.devices.add(ID=device.id, health=HEALTHY if device.healthy else UNHEALTHY)
        if device.numa is not None:
            entry.topology.nodes.add(ID=device.numa)
    return message.SerializeToString()


def unfit_devices(offer: Offer) -> dict[str, Reason]:
    """By ID, those that this API cannot carry."""
    devices = offer.devices.values()
    # The list must also fit when every device has turned unhealthy, which is the longer word.
    slack = (len(UNHEALTHY) - len(HEALTHY)) * sum(device.healthy for device in devices)
    if (size := len(device_list(devices)) + slack) > MAX_MESSAGE_BYTES:
        reason = invalid(
            f"the {len(devices):,} devices of {offer.name} need a list of {size:,} bytes, "
            f"and the kubelet takes at most {MAX_MESSAGE_BYTES:,} (4 MiB)",
            "offer fewer devices or shorten their IDs",
        )
        return dict.fromkeys(offer.devices, reason)
    unfit = {}
    for device in devices:
        try:
            for node in device.nodes:
                _check_node(node)
            for mount in device.mounts:
                _check_mount(mount)
        except DriverError as error:
            unfit[device.id] = invalid(f"device {device.id!r}: {error.cause}", error.fix)
    return unfit


def ignored_counters(snapshot: Snapshot) -> str | None:
    """A warning, if the driver counts on the scheduler to keep overlapping devices apart."""
    consumers = [
        f"{device.id} of {offer.name}"
        for offer in snapshot.offers("device-plugin")
        for device in offer.devices.values()
        if device.dra.get("consumesCounters")
    ]
    if consumers:
        ignored = f"the counters consumed by {first_few(consumers, 3)}"
    elif snapshot.counter_sets and not snapshot.offers("dra"):
        ignored = f"counter sets ({first_few([each.name for each in snapshot.counter_sets], 3)})"
    else:
        return None
    return with_fix(
        f"the device plugin API ignores {ignored}, so devices that overlap, such as a card and "
        "its half, can go to different pods at once",
        "serve with --api dra, or offer only devices that do not overlap, without counters",
    )


def add_container(reply: pb.AllocateResponse, edits: Edits) -> None:
    for name in ("status", "hooks", "groups"):
        if getattr(edits, name):
            raise DriverError(
                f"the device plugin API cannot express Edits.{name}",
                "set it only when allocation.api is 'dra'",
            )
    response = reply.container_responses.add()
    for name, value in edits.env.items():
        response.envs[name] = value
    for name, value in edits.annotations.items():
        response.annotations[name] = value
    for node in edits.nodes:
        _check_node(node)
        response.devices.add(
            host_path=node.host_path,
            container_path=node.container_path,
            permissions=node.permissions,
        )
    for mount in edits.mounts:
        _check_mount(mount)
        response.mounts.add(
            host_path=mount.host_path,
            container_path=mount.container_path,
            read_only=mount.read_only,
        )
    for name in edits.cdi_devices:
        response.cdi_devices.add(name=name)


def _check_mount(mount: Mount) -> None:
    if mount.options:
        raise DriverError(
            f"the device plugin API cannot set the mount options of {mount.container_path}",
            "use DRA, or leave out options",
        )


def _check_node(node: DeviceNode) -> None:
    if (node.uid, node.gid, node.mode) != (None, None, None):
        raise DriverError(
            f"the device plugin API cannot set the owner or mode of {node.container_path}",
            "use DRA, or leave out uid, gid and mode",
        )
