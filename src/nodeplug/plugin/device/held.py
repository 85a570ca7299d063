"""What containers hold, from the kubelet's checkpoint.

The pod-resources API would not do: it omits init containers, and is empty for a while after the
kubelet restarts.
"""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from nodeplug.host import layout
from nodeplug.host.files import fix_for
from nodeplug.host.locks import FileLock
from nodeplug.model.allocation import Allocation
from nodeplug.model.devices import Device, DeviceNode, Mount
from nodeplug.model.errors import DriverError, NodeplugError
from nodeplug.model.names import digest, full_name, is_cdi_name
from nodeplug.plugin.holders.ledger import Holdings
from nodeplug.plugin.settings import Settings
from nodeplug.wire.messages import deviceplugin_pb2 as pb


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


def checkpoint_revision(settings: Settings) -> object:
    """It changes when the kubelet writes. Raises OSError."""
    status = (settings.plugin_directory / layout.DEVICE_CHECKPOINT).stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


class CheckpointReader:
    def __init__(self, driver: str, settings: Settings) -> None:
        self._driver = driver
        self._settings = settings
        self._path = settings.plugin_directory / layout.DEVICE_CHECKPOINT
        self._revision: object = None
        self._allocations: Sequence[Allocation] = ()

    def __call__(self) -> Holdings:
        unknown = []
        try:
            self._refresh()
        except FileNotFoundError:  # no kubelet has written one
            self._revision, self._allocations = None, ()
        except OSError as error:
            fix = fix_for(error, "run as root, with the device plugin directory mounted")
            unknown = [NodeplugError(f"cannot read {self._path}: {error.strerror}", fix)]
        except ValueError as error:
            fix = "restart the kubelet, which writes it anew"
            unknown = [NodeplugError(f"{self._path} is damaged: {error}", fix)]
        ours = set(filter(self._is_ours, {a.devices[0].resource for a in self._allocations}))
        return Holdings(
            [a for a in self._allocations if a.devices[0].resource in ours],
            [a for a in self._allocations if a.devices[0].resource not in ours],
            unknown,
        )

    def _is_ours(self, resource: str) -> bool:
        return "/" not in resource or was_offered_by(self._driver, self._settings, resource)

    def _refresh(self) -> None:
        if (revision := checkpoint_revision(self._settings)) != self._revision:
            data = self._path.read_bytes()
            # A node where nothing is held is spared the decoder's memory.
            empty = b'"PodDeviceEntries":null' in data or b'"PodDeviceEntries":[]' in data
            self._allocations, self._revision = () if empty else self._decode(data), revision

    def _decode(self, data: bytes) -> list[Allocation]:
        from google.protobuf.message import DecodeError
        from msgspec import ValidationError

        from nodeplug.kube.checkpoints import decode_devices

        try:
            return [
                self._allocation(entry.pod_uid, entry.resource_name, entry.ids, entry.response)
                for entry in decode_devices(data).data.pod_device_entries
                if entry.ids
            ]
        except (DecodeError, DriverError, RecursionError, ValidationError) as error:
            raise ValueError(error) from None

    def _allocation(self, pod: str, resource: str, ids: list[str], reply: bytes) -> Allocation:
        response, nodes, mounts = pb.ContainerAllocateResponse.FromString(reply), [], []
        for spec in response.devices:
            with contextlib.suppress(DriverError):  # another plugin's, which no runtime takes
                nodes.append(DeviceNode(spec.host_path, spec.container_path))
        for mount in response.mounts:
            with contextlib.suppress(DriverError):
                mounts.append(Mount(mount.host_path, mount.container_path))
        cdi = [each.name for each in response.cdi_devices if is_cdi_name(each.name)]
        name = resource.removeprefix(f"{self._driver}/")
        return Allocation(
            allocation_id(full_name(name, self._driver), ids),
            "device-plugin",
            tuple(
                Device(i, resource=name, nodes=nodes, mounts=mounts, cdi_devices=cdi) for i in ids
            ),
            holder=f"pod {pod}",
        )
