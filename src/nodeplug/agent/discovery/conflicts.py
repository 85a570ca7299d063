"""Devices that cannot be offered, because two pods could then be given the same hardware."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from nodeplug.agent.config.settings import ResourceEntry
from nodeplug.agent.discovery.units import SHARED_NODES, Host, MatchedDevice

_ONE_GROUP = (
    "an IOMMU group cannot be split. Fix: expose vfio in one resource only, whose env can name "
    "the group's other functions as {otherAddresses}"
)
_ONE_RESOURCE = "under DRA a device belongs to one resource. Fix: match it once"
_ONCE = "two pods would get it. Fix: match it once, or share it by a count"
_ONE_NAME = "these CDI names mean the same hardware. Fix: select it by one name"

Name = tuple[str, str]
"""A resource's name and a unit's key."""

Offered = Sequence[tuple[ResourceEntry, MatchedDevice]]


def conflicts(
    resources: Sequence[ResourceEntry], units: Mapping[str, Sequence[MatchedDevice]], host: Host
) -> dict[Name, str]:
    """Why units are left out."""
    if not any(r.api == "dra" or any(g.is_vfio or g.cdi for g in r.groups) for r in resources):
        return {}
    found = [(resource, unit) for resource in resources for unit in units[resource.name]]
    left_out = _across_apis(found, host) if len({r.api for r in resources}) > 1 else {}
    owners: dict[tuple[str, str], Name] = {}
    exclusive, shared = Users(), Users()  # of nodes, under DRA
    for resource, unit in found:
        if (name := (resource.name, unit.key)) in left_out:
            continue
        claims = list(_exclusive(resource, unit))
        paths = footprint(unit, host) if resource.api == "dra" else []
        is_shared = unit.group.count > 1
        if taken := next((claim for claim in claims if owners.get(claim, name) != name), None):
            left_out[name] = f"{owners[taken][0]} offers it already, and {taken[1]}"
        elif rival := exclusive.of(paths, name) or (not is_shared and shared.of(paths, name)):
            left_out[name] = (
                f"{rival[0]} offers {rival[1]} already, and under DRA a node is offered once. "
                "Fix: match it once, or share it: by a count in both groups, or by a limit on a "
                "path that goes with other nodes"
            )
        else:
            owners.update(dict.fromkeys(claims, name))
            (shared if is_shared else exclusive).add(paths, name)
    return left_out


def overlaps(
    resources: Sequence[ResourceEntry], units: Mapping[str, Sequence[MatchedDevice]], host: Host
) -> tuple[dict[Name, tuple[str, ...]], dict[Name, str]]:
    """Under the device plugin API: the units' `exclusive` names, and why some are left out.

    Two resources may offer one node, until a pod takes it through either. Within one resource it
    is offered once. A group with a `count` shares its nodes on purpose.
    """
    single = [
        ((resource.name, unit.key), unit)
        for resource in resources
        for unit in (units[resource.name] if resource.api != "dra" else ())
        if unit.group.count == 1 and not unit.cdi
    ]
    givers: dict[str, list[Name]] = {}
    touched: dict[Name, list[str]] = {}
    for name, unit in single if len(single) > 1 else ():
        touched[name] = footprint(unit, host)
        # Two ports of an adapter are apart, but its raw node is all of it.
        for path in dict.fromkeys(
            touched[name][:-1] or touched[name] if unit.hardware else touched[name]
        ):
            givers.setdefault(path, []).append(name)
    order = {name: place for place, name in enumerate(touched)}
    exclusive: dict[Name, set[str]] = {}
    left_out: dict[Name, str] = {}
    for name, paths in touched.items():
        for path in paths:
            for rival in (
                r for above in _upwards(path) for r in givers.get(above, ()) if r != name
            ):
                first, second = sorted((name, rival), key=order.__getitem__)
                if name[0] != rival[0]:
                    exclusive.setdefault(name, set()).add(path)
                    exclusive.setdefault(rival, set()).add(path)
                elif first not in left_out:
                    left_out[second] = f"{name[0]} offers {path} already, and {_ONCE}"
    return {name: tuple(sorted(paths)) for name, paths in exclusive.items()}, left_out


def footprint(unit: MatchedDevice, host: Host) -> list[str]:
    """The real nodes that are a unit's own, and last the hardware that they belong to."""
    shared = unit.shared.union(SHARED_NODES)
    own = [node.host_path for node in unit.nodes if node.host_path not in shared]
    paths = _real([*own, *(unit.cdi.nodes if unit.cdi else ())], host)
    if unit.hardware:
        paths.append(unit.hardware.usb_node or f"/{unit.hardware.name}")
    return paths


class Users:
    """Who offers which paths. A directory stands for the nodes in it, as /dev/snd does."""

    def __init__(self) -> None:
        self._exactly: dict[str, Name] = {}
        self._within: dict[str, Name] = {}

    def add(self, paths: Iterable[str], name: Name) -> None:
        for path in paths:
            self._exactly[path] = name
            self._within.update(dict.fromkeys(_upwards(path), name))

    def of(self, paths: Iterable[str], apart_from: Name) -> tuple[str, str] | None:
        """A resource that offers one of the paths, and that path."""
        for path in paths:
            for user in (self._within.get(path), *map(self._exactly.get, _upwards(path))):
                if user and user != apart_from:
                    return user[0], path
        return None


def _exclusive(resource: ResourceEntry, unit: MatchedDevice) -> Iterator[tuple[str, str]]:
    if unit.group.is_vfio and unit.hardware and unit.hardware.iommu_group:
        yield unit.hardware.iommu_group, _ONE_GROUP
    if unit.cdi:
        yield from ((part, _ONE_NAME) for part in (*unit.cdi.parts, *unit.cdi.nodes))
    if resource.api == "dra":
        yield unit.key, _ONE_RESOURCE


def _across_apis(found: Offered, host: Host) -> dict[Name, str]:
    """The kubelet and the scheduler allocate without knowing of each other."""
    users = {True: Users(), False: Users()}
    uses = []
    for resource, unit in found:
        repeated = unit.shared if unit.group.paths else frozenset()  # within their limit
        paths = footprint(unit, host) + _real(repeated.difference(SHARED_NODES), host)
        uses.append((resource.api == "dra", paths, (resource.name, unit.key)))
    for is_dra, paths, name in uses:
        users[is_dra].add(paths, name)
    return {
        name: f"{rival[0]} offers it too, through the other API. Fix: match it under one API"
        for is_dra, paths, name in uses
        if (rival := users[not is_dra].of(paths, name))
    }


def _real(paths: Iterable[str], host: Host) -> list[str]:
    return list(filter(None, map(host.real, paths)))


def _upwards(path: str) -> Iterator[str]:
    """The path and its directories."""
    while path not in ("", "/"):
        yield path
        path = path.rpartition("/")[0]
