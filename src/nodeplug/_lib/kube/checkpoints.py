"""The formats in which a kubelet records who holds which device. Bytes in, values out.

Bad data raises ValueError or RecursionError, and JSON of another shape msgspec.ValidationError.
"""

import json
import zlib
from typing import TypeVar

import msgspec
from msgspec import Struct, field

T = TypeVar("T")

NO_NUMA_NODE = -1


class ChecksumError(ValueError):
    pass


class Assignment(Struct, rename="pascal", kw_only=True):
    """The devices of one resource that one container holds."""

    pod_uid: str = field(name="PodUID")
    container_name: str = ""
    resource_name: str
    by_numa_node: dict[int, list[str]] = field(name="DeviceIDs", default={})
    response: bytes = field(name="AllocResp", default=b"")  # a ContainerAllocateResponse

    @property
    def ids(self) -> list[str]:
        return sorted({id for ids in self.by_numa_node.values() for id in ids})


class DeviceData(Struct, rename="pascal"):
    pod_device_entries: list[Assignment] = []
    registered_devices: dict[str, list[str]] = {}


class DeviceCheckpoint(Struct, rename="pascal"):
    data: DeviceData
    checksum: int = 0  # a real kubelet hashes Go's dump of its structures, which we cannot repeat


class PreparedDevice(Struct, rename="pascal"):
    pool_name: str = ""
    device_name: str = ""
    request_names: list[str] = []
    cdi_device_ids: list[str] = field(name="CDIDeviceIDs", default=[])
    share_id: str | None = field(name="ShareID", default=None)


class DriverDevices(Struct, rename="pascal"):
    devices: list[PreparedDevice] = []


class HeldClaim(Struct, rename="pascal", kw_only=True):
    """A claim that the kubelet has begun to prepare, and the pods that use it."""

    uid: str = field(name="ClaimUID", default="")
    name: str = field(name="ClaimName")
    namespace: str
    pods: dict[str, dict[str, str]] = field(name="PodUIDs", default={})  # a set, as Go writes one
    drivers: dict[str, DriverDevices] = field(name="DriverState", default={})


class _ClaimData(Struct):
    claims: list[HeldClaim] = field(name="ClaimInfoStateList", default=[])
    kind: str = "DRACheckpoint"
    apiVersion: str = "checkpoint.dra.kubelet.k8s.io/v1"


class _ClaimCheckpoint(Struct, rename="pascal"):
    data: object = None
    checksum: object = None


def decode_devices(file: bytes) -> DeviceCheckpoint:
    """The device manager's checkpoint. Its checksum is not verified."""
    return _decode(file, DeviceCheckpoint)


def decode_claims(file: bytes) -> list[HeldClaim] | None:
    """The DRA manager's checkpoint; None if it has the format of the alpha APIs."""
    outer = _decode(file, _ClaimCheckpoint)
    if not isinstance(outer.data, str):
        return None
    if zlib.crc32(data := outer.data.encode()) != outer.checksum:
        raise ChecksumError("its checksum does not match")
    return _decode(data, _ClaimData).claims


def encode_claims(claims: list[HeldClaim]) -> bytes:
    data = msgspec.json.encode(_ClaimData(claims))
    return msgspec.json.encode(_ClaimCheckpoint(data.decode(), zlib.crc32(data)))


def _decode(data: bytes, kind: type[T]) -> T:
    # Go writes an empty list or map as null.
    plain = json.loads(data, object_hook=lambda o: {k: v for k, v in o.items() if v is not None})
    return msgspec.convert(plain, kind, str_keys=True)
