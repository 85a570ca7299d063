"""One scan: from the configuration and the host to what each resource offers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from nodeplug import Device
from nodeplug.agent.config.settings import MAX_DEVICES, MAX_NODE_DEVICES, Group, ResourceEntry
from nodeplug.agent.discovery.conflicts import conflicts, overlaps
from nodeplug.agent.discovery.hardware import absence, match_units
from nodeplug.agent.discovery.hazards import hazard
from nodeplug.agent.discovery.paths import path_units, usb_units
from nodeplug.agent.discovery.units import Host, MatchedDevice

_MAX_UNPLUGGED = 256  # remembered for each resource


@dataclass(frozen=True)
class ResourceScan:
    """What a resource offers, and why anything that it found is left out."""

    resource: ResourceEntry
    units: Sequence[MatchedDevice]
    devices: Sequence[Device]
    notes: Sequence[str]


def scan(
    resources: Sequence[ResourceEntry], host: Host, before: Mapping[str, ResourceScan]
) -> dict[str, ResourceScan]:
    found, unfinished = _find(resources, host)
    exclusive, left_out = overlaps(resources, found, host)
    left_out |= conflicts(resources, found, host)
    # All resources under DRA share one set of IDs, in which what is gone gives way to what is here.
    dra_keys = {unit.key for r in resources if r.api == "dra" for unit in found[r.name]}
    listed = []
    for resource in resources:
        units, notes = [], []
        for unit in found[resource.name]:
            if names := exclusive.get((resource.name, unit.key)):
                unit = replace(unit, exclusive=names)
            if reason := left_out.get((resource.name, unit.key)):
                notes.append(f"{_label(unit)} is left out: {reason}")
            elif not unit.reason and (reason := hazard(unit, resource, host)):
                units.append(replace(unit, reason=reason))
            else:
                units.append(unit)
        if last := before.get(resource.name):
            taken = dra_keys if resource.api == "dra" else {u.key for u in found[resource.name]}
            units += _unplugged(last, resource, taken, host)
        listed.append((sum(len(unit.copies) for unit in units), resource, units, notes))
    offers, room = {}, MAX_NODE_DEVICES
    # The smallest come first, so that a count that has run away costs only its own resource.
    for size, resource, units, notes in sorted(listed, key=lambda each: each[0]):
        if size > (most := min(room, MAX_DEVICES)) or resource.name in unfinished:
            units = list(_first_that_fit(units, most))
            whose, limit = (
                ("it", most) if size > most == MAX_DEVICES else ("the node", MAX_NODE_DEVICES)
            )
            notes.append(
                f"{whose} has more than {limit:,} devices, so some are left out. "
                "Fix: lower count, or narrow the globs"
            )
        if (last := before.get(resource.name)) and (last.resource, last.units) == (resource, units):
            devices = last.devices
        else:
            devices = [device for unit in units for device in unit.devices(resource)]
        room -= len(devices)
        offers[resource.name] = ResourceScan(resource, units, devices, notes)
    return {resource.name: offers[resource.name] for resource in resources}


def _find(
    resources: Sequence[ResourceEntry], host: Host
) -> tuple[dict[str, list[MatchedDevice]], set[str]]:
    """Each resource's units, and the resources whose search the node's limit has cut short."""
    found, unfinished, room = {}, set[str](), MAX_NODE_DEVICES
    for resource in resources:
        search = (unit for group in resource.groups for unit in _units(group, host))
        units = list(islice(search, room))
        if unfinished or next(search, None) is not None:
            unfinished.add(resource.name)
        room -= len(units)
        found[resource.name] = _merged(resource, units)
    return found, unfinished


def _merged(resource: ResourceEntry, found: list[MatchedDevice]) -> list[MatchedDevice]:
    """Where groups overlap the later one wins each ID, as in generic-device-plugin."""
    if companions := _companions(resource):
        found = [_sharing(unit, companions) for unit in found]
    if len({unit.key for unit in found}) == len(found):
        return found
    units: dict[str, list[MatchedDevice]] = {}
    for unit in found:
        outlasting = [
            replace(other, first_copy=max(other.first_copy, unit.group.count))
            for other in units.get(unit.key, ())
            if other.group.count > unit.group.count
        ]
        units[unit.key] = [unit, *outlasting]
    return [unit for overlapping in units.values() for unit in overlapping]


def _companions(resource: ResourceEntry) -> set[str]:
    """Paths such as /dev/kfd, which several groups name beside nodes of their own."""
    named = ({entry.path for entry in group.paths} for group in resource.groups)
    groups = Counter(path for paths in named if len(paths) > 1 for path in paths)
    return {path for path, count in groups.items() if count > 1}


def _sharing(unit: MatchedDevice, companions: set[str]) -> MatchedDevice:
    paths = {node.host_path for node in unit.nodes}
    if not unit.group.paths or paths <= companions:
        return unit
    return replace(unit, shared=unit.shared | (paths & companions))


def _units(group: Group, host: Host) -> Iterator[MatchedDevice]:
    if group.match:
        return match_units(group, host)
    if group.cdi:
        return _cdi_units(group, host)
    return usb_units(group, host) if group.usb else path_units(group, host)


def _cdi_units(group: Group, host: Host) -> Iterator[MatchedDevice]:
    for device in host.specs.choose(group.cdi):
        kind, _, name = device.name.partition("=")
        facts = {"kind": kind, "name": name}
        yield MatchedDevice(
            device.key, group, facts=facts, reason=host.specs.problem(device), cdi=device
        )


def _unplugged(
    last: ResourceScan, resource: ResourceEntry, taken: set[str], host: Host
) -> list[MatchedDevice]:
    """Hardware that has left stays listed as unhealthy, so that its pod is told."""
    selectors = {(group.match, group.identity) for group in resource.groups}
    gone = [
        replace(unit, nodes=(), reason=absence(unit.hardware, host))
        for unit in last.units
        if unit.hardware
        and unit.key not in taken
        and (unit.group.match, unit.group.identity) in selectors
    ][:_MAX_UNPLUGGED]
    taken.update(unit.key for unit in gone)
    return gone


def _first_that_fit(units: Sequence[MatchedDevice], room: int) -> Iterator[MatchedDevice]:
    for unit in units:
        if (room := room - len(unit.copies)) < 0:
            return
        yield unit


def _label(unit: MatchedDevice) -> str:
    return unit.key if unit.hardware or unit.cdi else (unit.nodes or unit.mounts)[0].host_path
