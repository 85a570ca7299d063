"""`cdi` groups: the devices in the CDI specs that vendors' tools write.

A spec does not say which of its names mean the same hardware, so that is worked out from what
they give. A device that contains no other is a *part*: one GPU, under its index and its UUID.
Every device is made of the parts that it contains, and two that have a part in common are
aliases. A node that several parts have, such as /dev/kfd, is one that they share on purpose.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nodeplug._lib.cdi.registry import Registry, host_directories
from nodeplug._lib.cdi.spec import CdiError, ContainerEdits
from nodeplug.agent import globs

_MAX_KEY = 56  # with the longest copy's suffix, the 63 characters of a device ID


@dataclass(frozen=True, slots=True)
class VendorDevice:
    """name: in full, as `vendor/class=name`.

    parts: names the hardware in it, in the same way for each of its aliases.
    nodes: the host's nodes that belong to that hardware alone.
    """

    name: str
    parts: frozenset[str]
    nodes: tuple[str, ...]

    @property
    def key(self) -> str:
        if len(self.name) <= _MAX_KEY:
            return self.name
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:16]
        return f"{self.name[: _MAX_KEY - len(digest) - 1]}-{digest}"

    def overlaps(self, other: "VendorDevice") -> bool:
        return not self.parts.isdisjoint(other.parts)


class VendorSpecs:
    """The specs of a host at one moment."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._registry = Registry.load(host_directories(root))

    @property
    def errors(self) -> list[str]:
        """Why a runtime ignores some files."""
        return [
            f"/{path.relative_to(self._root)}: {error}"
            for path, error in self._registry.errors.items()
        ]

    @cached_property
    def kinds(self) -> Mapping[str, Mapping[str, ContainerEdits]]:
        """Each device's own edits, by kind and name."""
        usable = set(self._registry.names)
        kinds: dict[str, dict[str, ContainerEdits]] = {}
        for spec in self._registry.specs.values():  # a later directory wins
            for device in spec.devices:
                if f"{spec.kind}={device.name}" in usable:
                    kinds.setdefault(spec.kind, {})[device.name] = device.container_edits
        return kinds

    def matching(self, pattern: str) -> list[VendorDevice]:
        kind, _, wanted = pattern.partition("=")
        devices = _devices(kind, self.kinds.get(kind, {}))
        return [each for each in devices if globs.matches(wanted, each.name.partition("=")[2])]

    def choose(self, patterns: Sequence[str]) -> list[VendorDevice]:
        """The matches, with one name for each piece of hardware.

        The smallest win, so `all` gives way. Among equals the longest name does, because a UUID
        goes on meaning the same hardware when an index does not.
        """
        found = [device for pattern in patterns for device in self.matching(pattern)]
        found.sort(key=lambda d: (len(d.parts), d.name.endswith("=all"), -len(d.name), d.name))
        chosen: list[VendorDevice] = []
        taken: set[str] = set()
        for device in found:
            if taken.isdisjoint(device.parts):
                taken |= device.parts
                chosen.append(device)
        return chosen

    def problem(self, device: VendorDevice) -> str:
        """Why a runtime could not give the device; empty if it could."""
        try:
            self._registry.resolve([device.name], host_root=self._root)
        except CdiError as error:
            return f"{error.cause}. Fix: load the kernel driver, or generate the spec again"
        return ""


def _devices(kind: str, edits: Mapping[str, ContainerEdits]) -> Iterator[VendorDevice]:
    gives = {name: _gives(kind, each) for name, each in edits.items()}
    if "all" in gives:  # by custom it is all the others, even if it says so in a variable
        gives["all"] = frozenset().union(*gives.values())
    distinct = set(gives.values())
    parts = [one for one in distinct if not any(other < one for other in distinct)]
    users = Counter(item for part in parts for item in part)
    for name, items in gives.items():
        contained = frozenset(" ".join(sorted(part)) for part in parts if part <= items)
        nodes = sorted(item for item in items if item.startswith("/") and users[item] < 2)
        yield VendorDevice(f"{kind}={name}", contained, tuple(nodes))


def _gives(kind: str, edits: ContainerEdits) -> frozenset[str]:
    """The nodes; for a device without any, its edits as a whole."""
    nodes = frozenset(node.host_path or node.path for node in edits.device_nodes)
    return nodes or frozenset([f"{kind} {edits!r}"])
