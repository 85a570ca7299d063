"""What a group finds, before it is copied `count` times and given to the SDK."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from nodeplug import Device, DeviceNode, Mount
from nodeplug._lib.host import sysfs
from nodeplug._lib.host.files import resolve
from nodeplug.agent.config.settings import Group, MountOptions, PathEntry, ResourceEntry
from nodeplug.agent.config.value_readers import fill
from nodeplug.model import Attribute

if TYPE_CHECKING:
    from nodeplug.agent.discovery.vendor_specs import VendorDevice, VendorSpecs

_ONLY_IN_ENV = ("containerPath", "busnum", "devnum", "addresses", "otherAddresses")
SHARED_NODES = ("/dev/vfio/vfio", "/dev/iommu")  # every VFIO device comes with these
_MAX_ATTRIBUTE = 64  # bytes, in a ResourceSlice

Found = Sequence[tuple[PathEntry, Sequence[str]]]


class Host:
    """The machine during one scan. Each bus is read at most once.

    paired: what each `paths` group found, and its units. The next scan reuses them if it can.
    """

    def __init__(self, root: Path, last: "Host | None" = None) -> None:
        self.root = root
        self.buses: dict[str, list[sysfs.BusDevice]] = {}
        self.paired: dict[Group, tuple[Found, list[MatchedDevice]]] = {}
        self._directories: dict[str, str] = {}
        self.last_paired = last.paired if last else {}

    def devices(self, bus: str) -> list[sysfs.BusDevice]:
        if bus not in self.buses:
            self.buses[bus] = sysfs.devices(self.root, bus)
        return self.buses[bus]

    def real(self, path: str) -> str | None:
        """Where its links lead. None for a loop of them."""
        directory, name = posixpath.split(path)
        try:
            if directory not in self._directories:
                self._directories[directory] = resolve(self.root, directory)
            path = posixpath.join(self._directories[directory], name)
            is_plain = name not in ("", ".", "..") and not os.path.islink(f"{self.root}{path}")
            return path if is_plain else resolve(self.root, path)
        except OSError:
            return None

    def nodes(self, hardware: sysfs.BusDevice) -> dict[str, list[str]]:
        return sysfs.nodes(self.root, hardware)

    @cached_property
    def specs(self) -> "VendorSpecs":
        from nodeplug.agent.discovery.vendor_specs import VendorSpecs  # few nodes need msgspec

        return VendorSpecs(self.root)


@dataclass(frozen=True, slots=True)
class MatchedDevice:
    """A tuple of paths, one piece of hardware, or a device in a CDI spec.

    key: what its IDs are made from: its paths, its CDI name, or its port, address or serial.
    reason: why it is unhealthy, if it is.
    first_copy: those before it belong to a later group that found the same.
    shared: the host paths among its nodes that other units have too, on purpose.
    exclusive: the real nodes that a unit of another resource has too, and not on purpose.
    standard: the attributes that Kubernetes defines for all drivers.
    """

    key: str
    group: Group
    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hardware: sysfs.BusDevice | None = None
    facts: Mapping[str, str | int] = field(default_factory=dict)
    reason: str = ""
    first_copy: int = 0
    shared: frozenset[str] = frozenset()
    cdi: "VendorDevice | None" = None
    standard: Mapping[str, Attribute] = field(default_factory=dict)
    exclusive: tuple[str, ...] = ()

    @property
    def copies(self) -> range:
        return range(self.first_copy, self.group.count)

    def id(self, copy: int) -> str:
        """The kubelet remembers these, so neither scheme can ever change."""
        if self.hardware or self.cdi:
            looks_like_a_copy = re.search("#[0-9]+$", self.key)  # a serial number may
            return f"{self.key}#{copy}" if copy or looks_like_a_copy else self.key
        # As in generic-device-plugin, so that its pods keep their devices when it is replaced.
        return hashlib.sha1(f"{copy}{self.key}".encode(), usedforsecurity=False).hexdigest()

    def env(self, resource: ResourceEntry, device_id: str) -> dict[str, str]:
        if not resource.env:
            return {}
        facts = {**self._all_facts(), "id": device_id}
        return {name: fill(template, facts) for name, template in resource.env.items()}

    def devices(self, resource: ResourceEntry) -> Iterator[Device]:
        attributes = self._attributes() if resource.api == "dra" or self.hardware else {}
        shared = self.shared.union(SHARED_NODES)
        nodes = tuple(replace(n, shared=True) if n.host_path in shared else n for n in self.nodes)
        is_numbered = resource.api == "dra" and self.group.count > 1
        for copy in self.copies:
            yield Device(
                device_id := self.id(copy),
                resource=resource.name,
                nodes=nodes,
                exclusive=self.exclusive,
                mounts=self.mounts,
                cdi_devices=[self.cdi.name] if self.cdi else (),
                env=self.env(resource, device_id),
                attributes={**attributes, "copy": copy} if is_numbered else attributes,
                numa=self.hardware.numa if self.hardware else None,
                healthy=not self.reason,
                reason=self.reason,
            )

    def _attributes(self) -> dict[str, Attribute]:
        facts = {n: v for n, v in self._all_facts().items() if n not in _ONLY_IN_ENV}
        short = {n: shorten(v) if isinstance(v, str) else v for n, v in facts.items()}
        return {**short, **self.standard}

    def _all_facts(self) -> dict[str, str | int]:
        facts = dict(self.facts)
        own = [n for n in self.nodes if n.host_path not in self.shared] if self.hardware else ()
        for first in (own or self.nodes or self.mounts)[:1]:
            facts.update(path=first.host_path, containerPath=first.container_path)
        return facts


def key_of(device_id: str) -> str:
    """That of the piece of hardware that has the ID."""
    return re.sub("#[0-9]+$", "", device_id)


def place_node(placement: MountOptions, host_path: str) -> DeviceNode:
    return DeviceNode(
        host_path,
        placement.container_path(host_path),
        permissions=placement.permissions,
        uid=placement.uid,
        gid=placement.gid,
        mode=placement.mode,
    )


def shorten(text: str) -> str:
    """As an attribute holds it."""
    return text.encode()[:_MAX_ATTRIBUTE].decode(errors="ignore")
