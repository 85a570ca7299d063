"""What `prepare` is given and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeVar

from nodeplug.model import fields
from nodeplug.model.devices import Api, Device, DeviceNode, Mount, empty

Placed = TypeVar("Placed", DeviceNode, Mount)


@dataclass(frozen=True, slots=True)
class Allocation:
    """Devices granted to one container (device plugin API) or to one request of a claim (DRA).

    id: the same in every retry, and safe as a file name. Key your own state by it.
    request: the request's name in the claim, without any subrequest.
    config, class_config: the claim's and the DeviceClass's configuration, as `Driver.Config`.
        A tenant wrote the first and an administrator the second.
    claim, results: the resource.k8s.io/v1 ResourceClaim, and this request's results in it.
    """

    id: str
    api: Api
    devices: Sequence[Device]
    _: KW_ONLY
    request: str | None = None
    config: Any = field(default=None, repr=False)
    class_config: Any = field(default=None, repr=False)
    claim: Mapping[str, Any] | None = field(default=None, repr=False)
    results: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Edits:
    """Changes to a container, on top of those of its devices.

    env, nodes, mounts: replace a device's own where the name or container path is the same.
    annotations: for the container runtime. Device plugin API only.
    cdi_devices: names such as `vendor.com/gpu=0`, from CDI specs that are already on the node.
    status: by device ID, the `data`, `conditions` or `networkData` to show in the claim. DRA only.
    """

    env: Mapping[str, str] = field(default_factory=empty, repr=False)
    nodes: Sequence[DeviceNode] = ()
    mounts: Sequence[Mount] = ()
    annotations: Mapping[str, str] = field(default_factory=empty)
    cdi_devices: Sequence[str] = ()
    status: Mapping[str, Mapping[str, Any]] = field(default_factory=empty)

    def __post_init__(self) -> None:
        for name, value in (
            ("env", fields.environment("Edits.env", self.env)),
            ("nodes", fields.tuple_of("Edits.nodes", self.nodes, DeviceNode)),
            ("mounts", fields.tuple_of("Edits.mounts", self.mounts, Mount)),
            ("annotations", fields.mapping_of("Edits.annotations", self.annotations, str)),
            ("cdi_devices", fields.tuple_of("Edits.cdi_devices", self.cdi_devices, str)),
            ("status", fields.mapping_of("Edits.status", self.status, Mapping)),
        ):
            object.__setattr__(self, name, value)


NO_EDITS = Edits()


def merge(devices: Sequence[Device], edits: Edits = NO_EDITS) -> Edits:
    """All that a container gets: the devices' own nodes, mounts and variables, then `edits`."""
    values: dict[str, dict[str, None]] = {}
    for device in devices:
        for name, value in device.env.items():
            values.setdefault(name, {})[value] = None
    env = {name: ",".join(distinct) for name, distinct in values.items()}
    return Edits(
        env={**env, **edits.env},
        nodes=_overlay([node for device in devices for node in device.nodes], edits.nodes),
        mounts=_overlay([mount for device in devices for mount in device.mounts], edits.mounts),
        annotations=edits.annotations,
        cdi_devices=tuple(dict.fromkeys(edits.cdi_devices)),
        status=edits.status,
    )


def _overlay(static: Sequence[Placed], added: Sequence[Placed]) -> tuple[Placed, ...]:
    """One item per container path. Among devices the first wins, as in the kubelet."""
    by_path: dict[str, Placed] = {}
    for item in static:
        by_path.setdefault(item.container_path, item)
    by_path.update((item.container_path, item) for item in added)
    return tuple(by_path.values())
