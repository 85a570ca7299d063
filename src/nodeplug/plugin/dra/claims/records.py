"""The claim record, a stored format that every later release must open.

These types are apart from the SDK's own, so that those can change. docs/stored-formats.md
describes each field. Unknown fields are ignored; a new field needs a default.
"""

import functools
import re
from collections.abc import Hashable
from typing import Any, Literal, TypeAlias, cast

import msgspec

from nodeplug._lib.cdi.spec import CdiError, ContainerEdits, Spec, validate
from nodeplug._lib.kube import opaque
from nodeplug._lib.kube.objects import Object
from nodeplug._names import dra_name
from nodeplug.errors import DriverError, PrepareError
from nodeplug.model import Allocation, Attribute, Device, DeviceNode, Mount, Scalar, Version
from nodeplug.plugin.advertised import consumption

VERSION = 1
NO_CONFIG = msgspec.Raw(b"null")

_UID = re.compile(r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,62}[A-Za-z0-9])?")
# What a tenant wrote. An earlier release stored it however deep it was.
_OPAQUE = re.compile(rb'[{,]"(?:parameters|data|config|classConfig)":(?=\{)')


class _Stored(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class _Node(_Stored, frozen=True):
    host_path: str
    container_path: str
    permissions: str
    uid: int | None = None
    gid: int | None = None
    mode: int | None = None
    shared: bool = False


class _Mount(_Stored, frozen=True):
    host_path: str
    container_path: str
    read_only: bool = False
    options: tuple[str, ...] = ()


class _Version(_Stored, frozen=True):
    version: str


_Value: TypeAlias = str | int | bool | _Version


def _stored(value: Scalar) -> _Value:
    return _Version(value.value) if isinstance(value, Version) else value


def _restored(value: _Value) -> Scalar:
    return Version(value.version) if isinstance(value, _Version) else value


class StoredDevice(_Stored, frozen=True, dict=True):
    id: str
    resource: str
    nodes: list[_Node] = []
    mounts: list[_Mount] = []
    env: dict[str, str] = {}
    attributes: dict[str, _Value] = {}
    capacity: dict[str, str | int] = {}
    numa: int | None = None
    dra: Object = {}
    part_of: str | None = None
    cdi_devices: list[str] = []
    list_attributes: dict[str, list[_Value]] = {}  # apart, as a list would fail an older release
    exclusive: list[str] = []

    @classmethod
    def of(cls, device: Device) -> "StoredDevice":
        return cls(
            device.id,
            device.resource,
            [
                _Node(n.host_path, n.container_path, n.permissions, n.uid, n.gid, n.mode, n.shared)
                for n in device.nodes
            ],
            [
                _Mount(m.host_path, m.container_path, m.read_only, (*m.options,))
                for m in device.mounts
            ],
            dict(device.env),
            {k: _stored(v) for k, v in device.attributes.items() if isinstance(v, Scalar)},
            dict(device.capacity),
            device.numa,
            dict(device.dra),
            device.part_of,
            list(device.cdi_devices),
            {
                k: [*map(_stored, v)]
                for k, v in device.attributes.items()
                if not isinstance(v, Scalar)
            },
            list(device.exclusive),
        )

    def restore(self) -> Device:
        return self._restored

    @functools.cached_property
    def _restored(self) -> Device:
        attributes: dict[str, Attribute] = {k: _restored(v) for k, v in self.attributes.items()}
        attributes |= {k: [*map(_restored, v)] for k, v in self.list_attributes.items()}
        return Device(
            self.id,
            resource=self.resource,
            nodes=[DeviceNode(**msgspec.structs.asdict(node)) for node in self.nodes],
            mounts=[Mount(**msgspec.structs.asdict(mount)) for mount in self.mounts],
            env=self.env,
            attributes=attributes,
            capacity=self.capacity,
            numa=self.numa,
            dra=self.dra,
            part_of=self.part_of,
            cdi_devices=self.cdi_devices,
            exclusive=self.exclusive,
        )


class PreparedDevice(_Stored, frozen=True):
    """One of the claim's allocation results, and the device that it names."""

    result: Object
    device: StoredDevice
    cdi_devices: list[str] = []
    status: Object = {}
    origins: dict[str, dict[str, str]] | None = None  # of its USB nodes, by container path
    replaced: list[str] = []  # the container paths at which `prepare` gave a node of its own

    @property
    def name(self) -> str:
        return dra_name(self.device.id)


class StoredRequest(_Stored, frozen=True):
    name: str
    grants: list[PreparedDevice]
    admin_access: bool = False
    config: msgspec.Raw = NO_CONFIG
    class_config: msgspec.Raw = NO_CONFIG
    edits: dict[str, ContainerEdits] | None = None  # by CDI device, once `prepare` has succeeded
    metadata_generation: int = 0  # of its device metadata file, if it has one


class _Reference(_Stored, frozen=True):
    uid: str = ""
    kind: str = ""


class _ClaimMetadata(_Stored, frozen=True):
    class Annotations(msgspec.Struct, frozen=True):
        name: str = msgspec.field(name="resource.kubernetes.io/pod-claim-name", default="")

    annotations: Annotations = Annotations()
    owner_references: list[_Reference] = []


class _ClaimStatus(_Stored, frozen=True):
    reserved_for: list[_Reference] = []


class ClaimFacts(_Stored, frozen=True):
    """The little that nodeplug itself reads in a stored claim."""

    metadata: _ClaimMetadata = _ClaimMetadata()
    status: _ClaimStatus = _ClaimStatus()


class Record(_Stored, frozen=True, dict=True):
    version: int
    uid: str
    namespace: str
    name: str
    state: Literal["preparing", "prepared"]
    boot_id: str
    claim: msgspec.Raw  # like `config`: decoded, what a tenant wrote can take 25 times its size
    requests: list[StoredRequest]
    clean: list[str] = []  # devices that need no reset for as long as this claim holds them
    spec: Object | None = None  # as in the CDI file
    guessed: bool = False  # it was rebuilt without the claim, so only its devices are sure
    inherited: dict[str, str] = {}  # another implementation's CDI specs, by file name

    @property
    def facts(self) -> ClaimFacts:
        return msgspec.json.decode(self.claim, type=ClaimFacts)

    @functools.cached_property
    def pods(self) -> frozenset[str]:
        """The UIDs of those for which it was reserved when it was prepared."""
        return frozenset(user.uid for user in self.facts.status.reserved_for)

    @functools.cached_property
    def keys(self) -> frozenset[Hashable]:
        """The names of its devices, and what else another claim's can have in common with them."""
        found: set[Hashable] = {*self.held_devices}
        for device in self.devices:
            found.update(("exclusive", name) for name in device.exclusive)
            found.update(("counter set", name) for name, _ in consumption(device))
            found.update([("part of", device.part_of)] if device.part_of else ())
        return frozenset(found)

    @property
    def held(self) -> set[str]:
        return set(self.held_devices)

    @property
    def held_devices(self) -> dict[str, StoredDevice]:
        return {g.name: g.device for r in self.requests if not r.admin_access for g in r.grants}

    @property
    def devices(self) -> list[Device]:
        """Those that it holds."""
        return [device.restore() for device in self.held_devices.values()]

    @property
    def grants(self) -> list[PreparedDevice]:
        return [grant for request in self.requests for grant in request.grants]

    @property
    def results(self) -> list[Object]:
        return [grant.result for grant in self.grants]

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"


class Damaged(Exception):
    """The bytes are not a record that this release can use."""


class _Header(msgspec.Struct):
    version: int


class _Origin(msgspec.Struct):
    hardware: str
    port: str
    place: str


class _Result(msgspec.Struct):
    request: str
    driver: str
    pool: str
    device: str
    share_id: str | None = msgspec.field(name="shareID", default=None)


def is_uid(text: str) -> bool:
    return _UID.fullmatch(text) is not None


def check_uid(uid: str) -> None:
    if not is_uid(uid):
        raise PrepareError(f"{uid[:80]!r} is not a claim's UID", "send the claim's metadata.uid")


def copied(part: Object) -> Object:
    """As plain JSON that shares nothing, so that a hook cannot change the record."""
    return msgspec.json.decode(msgspec.json.encode(part), type=Object)


def allocation_of(record: Record, request: StoredRequest, configs: tuple[Any, Any]) -> Allocation:
    """`configs`: the claim's and the class's."""
    return Allocation(
        f"{record.uid}-{request.name}",
        "dra",
        tuple(grant.device.restore() for grant in request.grants),
        request=request.name,
        config=configs[0],
        class_config=configs[1],
        claim=cast(Object, record.claim),
        results=tuple(copied(grant.result) for grant in request.grants),
        holder=f"claim {record.uid}",
    )


def encode(record: Record) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def decode(data: bytes, uid: str) -> Record:
    """All that later steps rely on is checked here, so that they cannot fail on a record."""
    data = opaque.without_unreadable(data, _OPAQUE)
    try:
        version = msgspec.json.decode(data, type=_Header).version
        if version != VERSION:
            raise Damaged(f"it has version {version}, and this release reads {VERSION}")
        record = msgspec.json.decode(data, type=Record)
        _ = record.pods
        for grant in record.grants:
            grant.device.restore()
            msgspec.convert(grant.result, _Result)
            msgspec.convert(grant.origins or {}, dict[str, _Origin])
        if record.spec is not None:
            validate(msgspec.convert(record.spec, Spec))
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise Damaged(str(error)) from None
    except (DriverError, CdiError) as error:
        raise Damaged(error.cause) from None
    if record.uid != uid:
        raise Damaged("it is the record of another claim")
    return record
