"""What the kubelet remembers across a restart, in the real one's files and formats."""

import contextlib
import zlib
from pathlib import Path

import msgspec

from nodeplug.host.files import write_atomically
from nodeplug.model.errors import ConfigError


class Assignment(msgspec.Struct, rename="pascal"):
    """The devices of one resource that one container holds."""

    pod_uid: str = msgspec.field(name="PodUID")
    container_name: str
    resource_name: str
    by_numa_node: dict[int, list[str]] = msgspec.field(name="DeviceIDs")  # -1: none
    response: bytes = msgspec.field(name="AllocResp")

    @property
    def ids(self) -> list[str]:
        return sorted({id for ids in self.by_numa_node.values() for id in ids})


class DeviceData(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[Assignment] = []
    registered_devices: dict[str, list[str]] = {}


class _DeviceFile(msgspec.Struct, rename="pascal"):
    data: DeviceData
    checksum: int


class PreparedDevice(msgspec.Struct, rename="pascal"):
    pool_name: str
    device_name: str
    request_names: list[str]
    cdi_device_ids: list[str] = msgspec.field(name="CDIDeviceIDs")


class DriverDevices(msgspec.Struct, rename="pascal"):
    devices: list[PreparedDevice] = []


class ClaimRecord(msgspec.Struct, rename="pascal"):
    uid: str = msgspec.field(name="ClaimUID")
    name: str = msgspec.field(name="ClaimName")
    namespace: str
    pods: dict[str, dict[str, str]] = msgspec.field(name="PodUIDs")  # a set, as Go writes one
    drivers: dict[str, DriverDevices] = msgspec.field(name="DriverState")


class _ClaimData(msgspec.Struct):
    claims: list[ClaimRecord] = msgspec.field(name="ClaimInfoStateList")
    kind: str = "DRACheckpoint"
    apiVersion: str = "checkpoint.dra.kubelet.k8s.io/v1"


class _ClaimFile(msgspec.Struct, rename="pascal"):
    data: str
    checksum: int


def save_devices(path: Path, data: DeviceData) -> None:
    # The real checksum is a hash of Go's dump of its structures. Only we read this one.
    _write(path, _DeviceFile(data, zlib.crc32(msgspec.json.encode(data))))


def load_devices(path: Path) -> DeviceData:
    """A missing or damaged file is an empty one."""
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        file = msgspec.json.decode(path.read_bytes(), type=_DeviceFile)
        if file.checksum == zlib.crc32(msgspec.json.encode(file.data)):
            return file.data
    return DeviceData()


def save_claims(path: Path, claims: list[ClaimRecord]) -> None:
    data = msgspec.json.encode(_ClaimData(claims))
    _write(path, _ClaimFile(data.decode(), zlib.crc32(data)))


def load_claims(path: Path) -> list[ClaimRecord]:
    """A damaged file keeps the kubelet from starting, as it does the real one."""
    if not path.exists():
        return []
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        file = msgspec.json.decode(path.read_bytes(), type=_ClaimFile)
        if file.checksum == zlib.crc32(file.data.encode()):
            return msgspec.json.decode(file.data, type=_ClaimData).claims
    raise ConfigError(f"{path}: checkpoint is corrupted", "delete that file")


def _write(path: Path, file: msgspec.Struct) -> None:
    # A plugin may have removed the directory, and the kubelet lives on without its checkpoint.
    with contextlib.suppress(OSError):
        write_atomically(path, msgspec.json.encode(file), durable=False)
