"""The values that an author sees: what `discover` yields, and what `prepare` gets and gives.

Each checks its fields when it is made, so a mistake is raised at the author's own line. No I/O.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args

from nodeplug import _fields
from nodeplug._names import is_cdi_name
from nodeplug._text import encodable, first_few
from nodeplug.errors import DriverError, PrepareError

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
    return _fields.EMPTY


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
        if _fields.text("DeviceNode.permissions", self.permissions).strip("rwm"):
            raise DriverError(
                f"DeviceNode.permissions is {self.permissions!r}", "use the letters r, w and m"
            )
        for name, value in (("uid", self.uid), ("gid", self.gid), ("mode", self.mode)):
            if value is not None:
                _fields.unsigned(f"DeviceNode.{name}", value)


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
        options = _fields.tuple_of("Mount.options", self.options, str)
        for option in options:
            _fields.text("an item of Mount.options", option)
        _set(self, "read_only", bool(self.read_only) or "ro" in options)
        if self.read_only and "rw" in options:
            raise DriverError(f"{self.container_path} is both read-only and 'rw'", "choose one")
        _set(self, "options", tuple(option for option in options if option not in ("ro", "rw")))


def _set_paths(item: DeviceNode | Mount) -> None:
    host = _fields.absolute_path("host_path", item.host_path)
    container = item.container_path and _fields.absolute_path("container_path", item.container_path)
    _set(item, "host_path", host)
    _set(item, "container_path", container or host)


@dataclass(frozen=True, slots=True)
class Version:
    """An attribute that selectors compare as a semantic version, such as `Version("1.2.0")`."""

    value: str

    def __post_init__(self) -> None:
        if not SEMVER.fullmatch(_fields.text("Version", self.value)):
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
    attributes = _fields.mapping_of("attributes", given, *kinds, list, tuple)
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
        _fields.text("Device.id", self.id)
        try:
            self._normalize()
        except DriverError as error:
            raise DriverError(f"device {self.id!r}: {error.cause}", error.fix) from None

    def _normalize(self) -> None:
        _fields.text("resource", self.resource)
        if self.part_of is not None:
            _fields.text("part_of", self.part_of)
        _set(self, "nodes", _fields.tuple_of("nodes", self.nodes, DeviceNode))
        _set(self, "mounts", _fields.tuple_of("mounts", self.mounts, Mount))
        _set(self, "env", _fields.environment("env", self.env))
        _set(self, "cdi_devices", _fields.tuple_of("cdi_devices", self.cdi_devices, str))
        for name in self.cdi_devices:
            if not is_cdi_name(name):
                raise DriverError(f"cdi_devices has {name!r}", "write it as vendor.com/class=name")
        _set(self, "exclusive", _fields.tuple_of("exclusive", self.exclusive, str))
        for name in self.exclusive:
            _fields.text("an item of exclusive", name)
        _set(self, "attributes", _attributes(self.attributes))
        _set(self, "capacity", _fields.mapping_of("capacity", self.capacity, str, int))
        dra = _fields.mapping_of("dra", self.dra, object)
        _set(self, "dra", copy.deepcopy(dra) if dra else dra)
        _set(self, "healthy", bool(self.healthy))
        if not isinstance(self.reason, str):
            _fields.refuse("reason", self.reason, "a str")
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
        _fields.text("CounterSet.name", self.name)
        _set(self, "counters", _fields.mapping_of("CounterSet.counters", self.counters, str, int))


@dataclass(frozen=True, slots=True)
class Resource:
    """Declares a resource, so that it is offered even while it has no device.

    `api` offers it through that API, whichever the driver is served with.
    """

    name: str
    _: KW_ONLY
    api: Api | None = None

    def __post_init__(self) -> None:
        _fields.text("Resource.name", self.name)
        if self.api is not None and self.api not in APIS:
            raise DriverError(f"Resource.api is {self.api!r}", f"use one of {APIS}")


Stage: TypeAlias = Literal[
    "prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"
]
STAGES: tuple[Stage, ...] = get_args(Stage)


class _DecodedOnUse:
    """A field that may be given as JSON. As Python values, a tenant's claim can take 25 times
    its size, so each reader gets a copy of its own, and none is kept."""

    def __get__(self, allocation: object, kind: object = None) -> Any:
        value = vars(allocation)["_claim"] if allocation else None
        return value if value is None or isinstance(value, Mapping) else json.loads(bytes(value))

    def __set__(self, allocation: object, value: object) -> None:
        vars(allocation)["_claim"] = None if value is self else value


@dataclass(frozen=True)
class Allocation:
    """Devices granted to one container (device plugin API) or to one request of a claim (DRA).

    id: the same in every retry, and safe as a file name. Key your own state by it.
    request: the request's name in the claim, without any subrequest.
    config, class_config: the claim's and the DeviceClass's configuration, as `Driver.Config`.
        A tenant wrote the first and an administrator the second.
    claim, results: the resource.k8s.io/v1 ResourceClaim, and this request's results in it.
        The claim lacks other drivers' configuration, and the `data` of their status.
    holder: "claim <UID>" or "pod <UID>". Empty in a device plugin's `prepare`, which is not told.
    """

    id: str
    api: Api
    devices: Sequence[Device]
    _: KW_ONLY
    request: str | None = None
    config: Any = field(default=None, repr=False)
    class_config: Any = field(default=None, repr=False)
    claim: Mapping[str, Any] | None = field(
        default=cast(None, _DecodedOnUse()), repr=False, compare=False
    )
    results: Sequence[Mapping[str, Any]] = ()
    holder: str = ""


@dataclass(frozen=True, slots=True)
class Hook:
    """A program that the container runtime runs, as root, at a stage of each container's life.

    path: on the host; for "startContainer", in the container.
    args: the whole argument list, which begins with the program's name.
    env: its environment. The container's state arrives on its standard input.
    """

    stage: Stage
    path: str
    _: KW_ONLY
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=empty, repr=False, hash=False)

    def __post_init__(self) -> None:
        if self.stage not in STAGES:
            raise DriverError(f"Hook.stage is {self.stage!r}", f"use one of {', '.join(STAGES)}")
        args = _fields.tuple_of("Hook.args", self.args, str)
        for argument in filter(None, args):
            _fields.text("an item of Hook.args", argument)
        object.__setattr__(self, "path", _fields.absolute_path("Hook.path", self.path))
        object.__setattr__(self, "args", args)
        object.__setattr__(self, "env", _fields.environment("Hook.env", self.env))


@dataclass(frozen=True, slots=True, kw_only=True)
class Edits:
    """Changes to a container, on top of those of its devices.

    env, nodes, mounts: replace a device's own where the name or container path is the same.
    annotations: for the container runtime. Device plugin API only.
    cdi_devices: names such as `vendor.com/gpu=0`, from CDI specs that are already on the node.
    status: by device ID, the `data`, `conditions` or `networkData` to show in the claim. DRA only.
    hooks: programs for the container runtime to run, in this order. DRA only.
    groups: the IDs of further groups for the container's processes. DRA only.
    """

    env: Mapping[str, str] = field(default_factory=empty, repr=False)
    nodes: Sequence[DeviceNode] = ()
    mounts: Sequence[Mount] = ()
    annotations: Mapping[str, str] = field(default_factory=empty)
    cdi_devices: Sequence[str] = ()
    status: Mapping[str, Mapping[str, Any]] = field(default_factory=empty)
    hooks: Sequence[Hook] = ()
    groups: Sequence[int] = ()

    def __post_init__(self) -> None:
        groups = _fields.tuple_of("Edits.groups", self.groups, int)
        # Runtimes skip group 0 without a word.
        if 0 in [_fields.unsigned("an item of Edits.groups", group) for group in groups]:
            raise DriverError("Edits.groups has 0, which no runtime adds", "use another group")
        for name, value in (
            ("env", _fields.environment("Edits.env", self.env)),
            ("nodes", _fields.tuple_of("Edits.nodes", self.nodes, DeviceNode)),
            ("mounts", _fields.tuple_of("Edits.mounts", self.mounts, Mount)),
            ("annotations", _fields.mapping_of("Edits.annotations", self.annotations, str)),
            ("cdi_devices", _fields.tuple_of("Edits.cdi_devices", self.cdi_devices, str)),
            ("status", _fields.mapping_of("Edits.status", self.status, Mapping)),
            ("hooks", _fields.tuple_of("Edits.hooks", self.hooks, Hook)),
            ("groups", tuple(dict.fromkeys(groups))),
        ):
            object.__setattr__(self, name, value)


NO_EDITS = Edits()


def merge(devices: Sequence[Device], edits: Edits = NO_EDITS) -> Edits:
    """All that a container gets: what its devices bring, then `edits`."""
    names = [name for device in devices for name in device.cdi_devices]
    return replace(
        edits,
        env={**joined_env(devices), **edits.env},
        nodes=_overlay([node for device in devices for node in device.nodes], edits.nodes),
        mounts=_overlay([mount for device in devices for mount in device.mounts], edits.mounts),
        cdi_devices=tuple(dict.fromkeys([*names, *edits.cdi_devices])),
    )


def joined_env(devices: Iterable[Device]) -> dict[str, str]:
    values: dict[str, dict[str, None]] = {}
    for device in devices:
        for name, value in device.env.items():
            values.setdefault(name, {})[value] = None
    return {name: ",".join(distinct) for name, distinct in values.items()}


Placed = TypeVar("Placed", DeviceNode, Mount)


def _overlay(static: Sequence[Placed], added: Sequence[Placed]) -> tuple[Placed, ...]:
    """One item per container path. Among devices the first wins, as in the kubelet."""
    by_path: dict[str, Placed] = {}
    for item in static:
        by_path.setdefault(item.container_path, item)
    by_path.update((item.container_path, item) for item in added)
    return tuple(by_path.values())


_NAMED = 4


def collisions(devices: Iterable[Device], given: Iterable[DeviceNode | Mount]) -> Iterator[str]:
    """Each such path, unless the container gets all of them somewhere."""
    wanted: dict[str, dict[str, str]] = {}
    for device in devices:
        items: list[DeviceNode | Mount] = [*device.nodes, *device.mounts]
        for item in items:
            wanted.setdefault(item.container_path, {})[item.host_path] = device.id
    reached = {item.host_path for item in given}
    for path, sources in wanted.items():
        if len(sources) > 1 and not reached.issuperset(sources):
            rivals = [f"{id_} ({source})" for source, id_ in sources.items()]
            yield f"{first_few(rivals, _NAMED)} all want the path {path} in one container"


def refuse_collisions(devices: Iterable[Device], given: Iterable[DeviceNode | Mount]) -> None:
    for collision in collisions(devices, given):
        raise PrepareError(
            f"{collision}, which would get only one of them",
            "ask for one device in each container, under DRA with a claim for each; or have the "
            "driver give each a path of its own (in the agent, end mountPath with '/' or leave "
            "it out)",
        )
