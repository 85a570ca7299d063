"""What a driver's `discover` yields."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from nodeplug.model import fields
from nodeplug.model.errors import DriverError
from nodeplug.model.names import is_cdi_name
from nodeplug.model.text import encodable

Api: TypeAlias = Literal["device-plugin", "dra"]
APIS: tuple[Api, ...] = get_args(Api)

_NUMBER = r"(?:0|[1-9][0-9]*)"
_PRERELEASE = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_PRERELEASE}(?:\.{_PRERELEASE})*)?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)

_set = object.__setattr__


def empty() -> Mapping[str, Any]:
    return fields.EMPTY


@dataclass(frozen=True, slots=True)
class DeviceNode:
    """A device file, or a directory of them, to create in the container.

    `container_path` defaults to `host_path`. `uid`, `gid` and `mode` need DRA: the device plugin
    API cannot express them. `shared` says that other devices have it too, on purpose, as a control
    node. That goes without saying while several are discovered.
    """

    host_path: str
    container_path: str = ""
    _: KW_ONLY
    permissions: str = "rw"
    uid: int | None = None
    gid: int | None = None
    mode: int | None = None
    shared: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        _set_paths(self)
        if fields.text("DeviceNode.permissions", self.permissions).strip("rwm"):
            raise DriverError(
                f"DeviceNode.permissions is {self.permissions!r}", "use the letters r, w and m"
            )
        for name, value in (("uid", self.uid), ("gid", self.gid), ("mode", self.mode)):
            if value is not None:
                fields.unsigned(f"DeviceNode.{name}", value)


@dataclass(frozen=True, slots=True)
class Mount:
    """A host file or directory to bind into the container, by default at the same path.

    `options` are further mount options, such as "nosuid" or "rslave". They need DRA.
    """

    host_path: str
    container_path: str = ""
    _: KW_ONLY
    read_only: bool = False
    options: Sequence[str] = ()

    def __post_init__(self) -> None:
        _set_paths(self)
        options = fields.tuple_of("Mount.options", self.options, str)
        for option in options:
            fields.text("an item of Mount.options", option)
        _set(self, "read_only", bool(self.read_only) or "ro" in options)
        if self.read_only and "rw" in options:
            raise DriverError(f"{self.container_path} is both read-only and 'rw'", "choose one")
        _set(self, "options", tuple(option for option in options if option not in ("ro", "rw")))


def _set_paths(item: DeviceNode | Mount) -> None:
    host = fields.absolute_path("host_path", item.host_path)
    container = item.container_path and fields.absolute_path("container_path", item.container_path)
    _set(item, "host_path", host)
    _set(item, "container_path", container or host)


@dataclass(frozen=True, slots=True)
class Version:
    """An attribute that selectors compare as a semantic version, such as `Version("1.2.0")`."""

    value: str

    def __post_init__(self) -> None:
        if not SEMVER.fullmatch(fields.text("Version", self.value)):
            raise DriverError(
                f"{self.value!r} is not a semantic version",
                "write three numbers without 'v' or leading zeros, as in '1.2.0'",
            )

    def __str__(self) -> str:
        return self.value


Scalar: TypeAlias = str | int | bool | Version
Attribute: TypeAlias = Scalar | Sequence[Scalar]
Quantity: TypeAlias = int | str


def _attributes(given: object) -> Mapping[str, Attribute]:
    kinds = (str, bool, int, Version)
    attributes = fields.mapping_of("attributes", given, *kinds, list, tuple)
    lists = {key: value for key, value in attributes.items() if isinstance(value, list | tuple)}
    for key, items in lists.items():
        found = {next((kind for kind in kinds if isinstance(item, kind)), None) for item in items}
        if len(found) != 1 or None in found:
            raise DriverError(
                f"attributes[{key!r}] is {'not a list of one type' if items else 'an empty list'}",
                "list one or more of str, int, bool or Version, or leave the attribute out",
            )
        lists[key] = tuple(encodable(item) if str in found else item for item in items)
    return {**attributes, **lists} if lists else attributes


@dataclass(frozen=True, slots=True)
class Device:
    """One unit that a pod can be given.

    id: remembered by the kubelet and the scheduler, so it must be the same after every restart,
        replug and release. Unique in its resource; under DRA, in the whole driver.
    resource: a name under the driver's domain, or a full `domain/name`.
    nodes, mounts, env: given to every container that gets the device. Where several devices set
        one variable, its distinct values are joined by commas.
    cdi_devices: given likewise. Names such as `vendor.com/gpu=0`, from CDI specs on the node.
    attributes, capacity: what DRA selectors see. A capacity is a quantity such as "80Gi". An
        attribute may be a list of one type, which needs the gate DRAListTypeAttributes.
    healthy, reason: an unhealthy device is not handed out.
    dra: further fields of a resource.k8s.io/v1 device, such as `taints` or `consumesCounters`.
    part_of: the ID, or any other name, of the hardware that it is a part of. Hooks never overlap
        on parts of one whole, or on a part and its whole.
    exclusive: names of hardware that only one holder may have at a time. While a pod holds a device
        with one of them, no other pod gets a device with the same.
    """

    id: str
    _: KW_ONLY
    resource: str
    nodes: Sequence[DeviceNode] = ()
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = field(default_factory=empty, repr=False)
    attributes: Mapping[str, Attribute] = field(default_factory=empty)
    capacity: Mapping[str, Quantity] = field(default_factory=empty)
    numa: int | None = None
    healthy: bool = True
    reason: str = ""
    dra: Mapping[str, Any] = field(default_factory=empty)
    part_of: str | None = None
    cdi_devices: Sequence[str] = ()
    exclusive: Sequence[str] = ()

    def __post_init__(self) -> None:
        fields.text("Device.id", self.id)
        try:
            self._normalize()
        except DriverError as error:
            raise DriverError(f"device {self.id!r}: {error.cause}", error.fix) from None

    def _normalize(self) -> None:
        fields.text("resource", self.resource)
        if self.part_of is not None:
            fields.text("part_of", self.part_of)
        _set(self, "nodes", fields.tuple_of("nodes", self.nodes, DeviceNode))
        _set(self, "mounts", fields.tuple_of("mounts", self.mounts, Mount))
        _set(self, "env", fields.environment("env", self.env))
        _set(self, "cdi_devices", fields.tuple_of("cdi_devices", self.cdi_devices, str))
        for name in self.cdi_devices:
            if not is_cdi_name(name):
                raise DriverError(f"cdi_devices has {name!r}", "write it as vendor.com/class=name")
        _set(self, "exclusive", fields.tuple_of("exclusive", self.exclusive, str))
        for name in self.exclusive:
            fields.text("an item of exclusive", name)
        _set(self, "attributes", _attributes(self.attributes))
        _set(self, "capacity", fields.mapping_of("capacity", self.capacity, str, int))
        dra = fields.mapping_of("dra", self.dra, object)
        _set(self, "dra", copy.deepcopy(dra) if dra else dra)
        _set(self, "healthy", bool(self.healthy))
        if not isinstance(self.reason, str):
            fields.refuse("reason", self.reason, "a str")
        _set(self, "reason", encodable(self.reason))
        if self.numa is not None and (type(self.numa) is not int or not 0 <= self.numa < 2**63):
            raise DriverError(f"numa is {self.numa!r}", "give it a NUMA node's number, or None")

    def __hash__(self) -> int:
        return hash((self.resource, self.id))


@dataclass(frozen=True, slots=True)
class CounterSet:
    """A budget that partitions of one device draw on, through `dra={"consumesCounters": ...}`."""

    name: str
    counters: Mapping[str, Quantity]

    def __post_init__(self) -> None:
        fields.text("CounterSet.name", self.name)
        _set(self, "counters", fields.mapping_of("CounterSet.counters", self.counters, str, int))


@dataclass(frozen=True, slots=True)
class Resource:
    """Declares a resource, so that it is offered even while it has no device.

    `api` offers it through that API, whichever the driver is served with.
    """

    name: str
    _: KW_ONLY
    api: Api | None = None

    def __post_init__(self) -> None:
        fields.text("Resource.name", self.name)
        if self.api is not None and self.api not in APIS:
            raise DriverError(f"Resource.api is {self.api!r}", f"use one of {APIS}")
