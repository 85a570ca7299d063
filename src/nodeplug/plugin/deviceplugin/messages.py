"""Our values as device plugin messages. No I/O."""

from collections.abc import Iterable

from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.methods import HEALTHY, MAX_MESSAGE_BYTES, UNHEALTHY
from nodeplug.errors import DriverError, Reason
from nodeplug.model import Device, DeviceNode, Edits, Mount
from nodeplug.plugin.snapshot import ResourceDevices, Snapshot, invalid


def device_list(devices: Iterable[Device], further: Iterable[str] = ()) -> bytes:
    message = pb.ListAndWatchResponse(devices=[{"ID": id_, "health": HEALTHY} for id_ in further])
    for device in devices:
        entry = message.devices.add(ID=device.id, health=HEALTHY if device.healthy else UNHEALTHY)
        if device.numa is not None:
            entry.topology.nodes.add(ID=device.numa)
    return message.SerializeToString()


def unfit_devices(offer: ResourceDevices) -> dict[str, Reason]:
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


def settled_before_start(snapshot: Snapshot, *, resets: bool) -> set[str]:
    """The resources that need PreStartContainer, the first call at which the pod is known.

    The others do without, as their containers would then need the plugin in order to restart.
    """
    offers = snapshot.offers("device-plugin")
    wanted: dict[str, set[tuple[str, str]]] = {}
    for offer in offers if len(offers) > 1 else ():
        for device in offer.devices.values():
            items: list[DeviceNode | Mount] = [*device.nodes, *device.mounts]
            for item in items:
                wanted.setdefault(item.container_path, set()).add((offer.name, item.host_path))
    found = {o.name for o in offers if resets or any(o.devices[i].exclusive for i in o.special)}
    for resources, sources in (map(set, zip(*rivals, strict=True)) for rivals in wanted.values()):
        found |= resources if len(resources) > 1 and len(sources) > 1 else set()
    return found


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
