"""What `prepare` is given and what it returns."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args

from nodeplug.model import fields
from nodeplug.model.devices import Api, Device, DeviceNode, Mount, empty
from nodeplug.model.errors import DriverError

Placed = TypeVar("Placed", DeviceNode, Mount)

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
        args = fields.tuple_of("Hook.args", self.args, str)
        for argument in filter(None, args):
            fields.text("an item of Hook.args", argument)
        object.__setattr__(self, "path", fields.absolute_path("Hook.path", self.path))
        object.__setattr__(self, "args", args)
        object.__setattr__(self, "env", fields.environment("Hook.env", self.env))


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
        groups = fields.tuple_of("Edits.groups", self.groups, int)
        # Runtimes skip group 0 without a word.
        if 0 in [fields.unsigned("an item of Edits.groups", group) for group in groups]:
            raise DriverError("Edits.groups has 0, which no runtime adds", "use another group")
        for name, value in (
            ("env", fields.environment("Edits.env", self.env)),
            ("nodes", fields.tuple_of("Edits.nodes", self.nodes, DeviceNode)),
            ("mounts", fields.tuple_of("Edits.mounts", self.mounts, Mount)),
            ("annotations", fields.mapping_of("Edits.annotations", self.annotations, str)),
            ("cdi_devices", fields.tuple_of("Edits.cdi_devices", self.cdi_devices, str)),
            ("status", fields.mapping_of("Edits.status", self.status, Mapping)),
            ("hooks", fields.tuple_of("Edits.hooks", self.hooks, Hook)),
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


def _overlay(static: Sequence[Placed], added: Sequence[Placed]) -> tuple[Placed, ...]:
    """One item per container path. Among devices the first wins, as in the kubelet."""
    by_path: dict[str, Placed] = {}
    for item in static:
        by_path.setdefault(item.container_path, item)
    by_path.update((item.container_path, item) for item in added)
    return tuple(by_path.values())
