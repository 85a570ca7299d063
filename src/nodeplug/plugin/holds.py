"""What the node's files say that pods hold, before it is compared with any scan.

The kubelet's checkpoint has every device plugin's devices, with the reply that each container got.
The pod-resources API would not do: it omits init containers, and is empty for a while after the
kubelet restarts. Our own claims are in their records, and other drivers' in their CDI specs.

All of this blocks on the disk, and none of it runs an author's code.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nodeplug._lib.host import files, layout
from nodeplug._lib.host.locks import FileLock
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._names import digest, full_name, is_cdi_name
from nodeplug.errors import DriverError
from nodeplug.model import Allocation, Api, Device, DeviceNode, Mount
from nodeplug.plugin.replug import GivenNode, Link, Origin, device_mark, fingerprint
from nodeplug.plugin.settings import Settings

if TYPE_CHECKING:
    from nodeplug._lib.kube.checkpoints import Assignment
    from nodeplug.plugin.dra.claims.records import PreparedDevice, Record

CLAIM_SPEC = re.compile(r"k8s\.(.+)-claim_([^_]+)\.json")  # with its driver and its claim's UID


@dataclass(frozen=True, eq=False, kw_only=True)
class Hold:
    """One device of one holder. It lasts for as long as its source is unchanged.

    resource: its full name. For another driver's claim, that driver's.
    device: as it was given, as far as that is known.
    nodes: those that can be led elsewhere. links: how, under the device plugin API.
    plain: the other host paths. The checkpoint has only those of the whole container.
    placed: each container path of its container, and the host path that it was given.
    """

    holder: str
    api: Api
    resource: str
    device: Device
    ours: bool = True
    pods: frozenset[str] = frozenset()
    container: str = ""
    nodes: Sequence[GivenNode] = ()
    links: Sequence[Link] = ()
    plain: Sequence[str] = ()
    placed: Mapping[str, str] = field(default_factory=dict)
    allocation: Allocation | None = None  # under the device plugin API
    title: str = ""  # for the log
    noted: int = 0  # when its Allocate wrote the note, which orders holders across a restart


def allocation_id(resource: str, ids: Iterable[str]) -> str:
    return digest("\0".join([resource, *sorted(ids)]))


def owner_file(settings: Settings, resource: str) -> Path:
    """It names the driver that last offered the resource on this node."""
    return settings.device_state(resource) / "owner"


def was_offered_by(driver: str, settings: Settings, resource: str) -> bool:
    return _names(owner_file(settings, resource), driver)


def digests_offered_by(driver: str, settings: Settings) -> list[str]:
    """Of the names of all resources that it was the last to offer here, which are not stored."""
    owners = settings.device_states.glob("*/owner")
    return [owner.parent.name for owner in owners if _names(owner, driver)]


def _names(owner: Path, driver: str) -> bool:
    try:
        return owner.read_bytes() == driver.encode()
    except OSError:
        return False


def is_being_served(settings: Settings, resource: str) -> bool:
    """Whether an instance of nodeplug serves it on this node, which then has its lock."""
    lock = FileLock(settings.device_state(resource) / "lock")
    try:
        return not lock.try_acquire()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    finally:
        lock.release()


def write_note(state: Path, device: Device, origins: Mapping[str, Origin]) -> None:
    """What the checkpoint cannot say of a device that is being allocated. A stored format."""
    note = {
        "version": 1,
        "exclusive": list(device.exclusive),
        "partOf": device.part_of,
        "consumesCounters": device.dra.get("consumesCounters"),
        "origins": {path: origin._asdict() for path, origin in origins.items()},
    }
    data = json.dumps(note, default=str).encode()
    files.write_atomically(path := state / f"{digest(device.id)}.json", data, durable=False)
    os.utime(path, ns=(time.time_ns(),) * 2)  # a file system's own clock is too coarse for order


def _read_note(state: Path, id_: str, resource: str) -> tuple[Device, dict[str, Origin]]:
    """Without one, as from an earlier release, the scan and the links must say it all."""
    try:
        note = json.loads((state / f"{digest(id_)}.json").read_bytes())
        device = Device(
            id_,
            resource=resource,
            exclusive=note["exclusive"],
            part_of=note["partOf"],
            dra={"consumesCounters": note["consumesCounters"]},
        )
        return device, {
            path: Origin(*(str(origin[name]) for name in Origin._fields))
            for path, origin in note["origins"].items()
        }
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        DriverError,
    ):
        return Device(id_, resource=resource), {}


class Checkpoint:
    """The device manager's. The kubelet writes it after each Allocate and each device list."""

    def __init__(self, driver: str, settings: Settings) -> None:
        self.path = settings.plugin_directory / layout.DEVICE_CHECKPOINT
        self._driver = driver
        self._settings = settings
        self._revision: object = None
        self._entries: dict[tuple[str, ...], list[Hold]] = {}

    def revision(self) -> object:
        with contextlib.suppress(OSError):
            return files.revision(self.path)
        return None

    @property
    def holds(self) -> list[Hold]:
        """As of the last `read` that succeeded."""
        return [hold for holds in self._entries.values() for hold in holds]

    def read(self) -> None:
        """Raises OSError, or ValueError if it is damaged."""
        try:
            if (revision := files.revision(self.path)) == self._revision:
                return
            data = self.path.read_bytes()
        except FileNotFoundError:  # no kubelet has written one
            revision, data = None, b'"PodDeviceEntries":null'
        # A node where nothing is held is spared the decoder's memory.
        empty = b'"PodDeviceEntries":null' in data or b'"PodDeviceEntries":[]' in data
        self._entries, self._revision = {} if empty else self._decode(data), revision

    def _decode(self, data: bytes) -> dict[tuple[str, ...], list[Hold]]:
        from google.protobuf.message import DecodeError
        from msgspec import ValidationError

        from nodeplug._lib.kube.checkpoints import decode_devices

        entries = {}
        try:
            for each in decode_devices(data).data.pod_device_entries:
                key = each.pod_uid, each.container_name, each.resource_name, *each.ids
                entries[key] = self._entries.get(key) or self._holds(each)
        except (DecodeError, DriverError, RecursionError, ValidationError) as error:
            raise ValueError(error) from None
        return entries

    def _holds(self, entry: "Assignment") -> list[Hold]:
        response, nodes, mounts = pb.ContainerAllocateResponse.FromString(entry.response), [], []
        links: dict[str, list[tuple[Link, str]]] = {}
        plain = []
        for spec in response.devices:
            with contextlib.suppress(DriverError):  # another plugin's, which no runtime takes
                link = Link.at(spec.host_path)
                nodes.append(
                    DeviceNode(link.original if link else spec.host_path, spec.container_path)
                )
                if link:
                    links.setdefault(link.device, []).append((link, spec.container_path))
                else:
                    plain.append(spec.host_path)
        for mount in response.mounts:
            with contextlib.suppress(DriverError):
                mounts.append(Mount(mount.host_path, mount.container_path))
        plain += (mount.host_path for mount in mounts)
        plain += (cdi := [each.name for each in response.cdi_devices if is_cdi_name(each.name)])
        resource, holder = entry.resource_name, f"pod {entry.pod_uid}"
        name, state = (
            resource.removeprefix(f"{self._driver}/"),
            self._settings.device_state(resource),
        )
        given: dict[str, Any] = {"nodes": (*nodes,), "mounts": (*mounts,), "cdi_devices": (*cdi,)}
        devices = tuple(Device(id_, resource=name, **given) for id_ in entry.ids)
        allocation = Allocation(
            allocation_id(resource, entry.ids), "device-plugin", devices, holder=holder
        )
        ours = name != resource or was_offered_by(self._driver, self._settings, resource)
        items: list[DeviceNode | Mount] = [*nodes, *mounts]
        placed = {item.container_path: item.host_path for item in items}
        holds = []
        for id_ in entry.ids:
            device, origins = _read_note(state, id_, resource)
            noted = 0
            with contextlib.suppress(OSError):
                noted = (state / f"{digest(id_)}.json").stat().st_mtime_ns
            own = links.get(device_mark(resource, id_), [])
            holds.append(
                Hold(
                    holder=holder,
                    api="device-plugin",
                    resource=resource,
                    device=device,
                    ours=ours,
                    pods=frozenset([entry.pod_uid]),
                    container=entry.container_name,
                    nodes=[GivenNode(k.original, path, _origin(k, origins)) for k, path in own],
                    links=[link for link, _ in own],
                    plain=plain,
                    placed=placed,
                    allocation=allocation,
                    title=holder,
                    noted=noted,
                )
            )
        return holds


def _origin(link: Link, origins: Mapping[str, Origin]) -> Origin | None:
    """The note counts only if it is of the same Allocate as the link."""
    if any(origin.hardware == link.fingerprint for origin in origins.values()):
        return origins.get(link.original)
    return Origin(link.fingerprint)


def holds_of_record(record: "Record", driver: str) -> list[Hold]:
    in_spec = {
        f"{record.spec['kind']}={entry['name']}": entry["containerEdits"].get("deviceNodes", ())
        for entry in (record.spec["devices"] if record.spec else ())
        if record.spec
    }
    holds = []
    for grant in (
        g for request in record.requests if not request.admin_access for g in request.grants
    ):
        device = grant.device.restore()
        given = {
            node["path"]: node.get("hostPath") or node["path"]
            for name in grant.cdi_devices
            for node in in_spec.get(name, ())
        }
        nodes = [n for pair in given.items() if (n := _given_node(grant, device, *pair))]
        followed = {node.container_path for node in nodes}
        items: list[DeviceNode | Mount] = [*device.nodes, *device.mounts]
        plain = {item.container_path: item.host_path for item in items} | given
        holds.append(
            Hold(
                holder=f"claim {record.uid}",
                api="dra",
                resource=full_name(device.resource, driver),
                device=device,
                pods=record.pods,
                nodes=nodes,
                plain=[*(p for at, p in plain.items() if at not in followed), *device.cdi_devices],
                placed=given,
                title=f"claim {record.uid} ({record.title})",
            )
        )
    return holds


def _given_node(grant: "PreparedDevice", device: Device, path: str, real: str) -> GivenNode | None:
    own = next((node for node in device.nodes if node.container_path == path), None)
    if grant.origins is not None:
        origin = (
            Origin(*map(grant.origins[path].__getitem__, Origin._fields))
            if path in grant.origins
            else None
        )
        own = None if path in grant.replaced else own
    elif own and "bus" in device.attributes:  # an earlier release followed only the agent's
        origin = Origin(fingerprint(device.attributes))
    else:
        origin = None
        own = own if own and (own.host_path == real or "path" in device.attributes) else None
    return GivenNode(own.host_path if own else real, path, origin) if own or origin else None


class ClaimSpecs:
    """Claims known by their spec in the CDI directory: other drivers', as after a change of this
    driver's name, and ours that have no record."""

    def __init__(self, driver: str, directory: Path) -> None:
        self._driver = driver
        self._directory = directory
        self._known: dict[str, tuple[object, Hold | None]] = {}

    def read(self, unrecorded: Container[str]) -> list[Hold]:
        known: dict[str, tuple[object, Hold | None]] = {}
        for name in files.entries(self._directory):
            found = CLAIM_SPEC.fullmatch(name)
            if found and (found[1] != self._driver or found[2] in unrecorded):
                with contextlib.suppress(OSError):
                    revision = files.revision(path := self._directory / name)
                    last, hold = self._known.get(name, (None, None))
                    known[name] = (
                        revision,
                        hold if last == revision else _hold(path, *found.groups()),
                    )
        self._known = known
        return [hold for _, hold in known.values() if hold]


def _hold(path: Path, driver: str, uid: str) -> Hold | None:
    """None for a spec that no runtime would take."""
    try:
        entries = [device["containerEdits"] for device in json.loads(path.read_bytes())["devices"]]
        nodes = [node for entry in entries for node in entry.get("deviceNodes") or ()]
        plain = [os.fspath(node.get("hostPath") or node["path"]) for node in nodes]
        device = Device(path.name, resource=driver)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, DriverError):
        return None
    holder = f"claim {uid}"
    return Hold(holder=holder, api="dra", resource=driver, device=device, ours=False, plain=plain)
