"""`match` groups: one device for each piece of hardware, with the nodes that `expose` names."""

import contextlib
import posixpath
import re
import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from nodeplug import DeviceNode, DriverError, pci_attributes
from nodeplug._lib.host.files import exists
from nodeplug._lib.host.sysfs import BusDevice
from nodeplug.agent import globs
from nodeplug.agent.config.settings import Expose, Group
from nodeplug.agent.config.value_readers import ranges
from nodeplug.agent.discovery import vfio
from nodeplug.agent.discovery.units import Host, MatchedDevice, place_node
from nodeplug.model import Attribute

_NAMED_BY = {"usb": "port", "pci": "address", "mdev": "uuid"}


def _facts_of(hardware: BusDevice) -> dict[str, str | int]:
    """What selectors and `env` can use. A USB device's class and driver are its first ones."""
    facts: dict[str, str | int | None] = {
        "bus": hardware.bus,
        "vendor": hardware.vendor,
        "product": hardware.product,
        "serial": hardware.serial,
        _NAMED_BY[hardware.bus]: hardware.name,
        "class": next(iter(hardware.classes), None),
        "driver": next(iter(hardware.drivers), None),
        "numa": hardware.numa,
        "iommuGroup": int(hardware.iommu_group) if hardware.iommu_group else None,
        "parent": hardware.parent,
        "parentInterface": next(iter(hardware.parent_interfaces), None),
        "vf": hardware.vf,
        "type": next(iter(hardware.types), None),
    }
    if hardware.usb_node:
        facts["busnum"], facts["devnum"] = map(int, hardware.usb_node.split("/")[-2:])
    return {name: value for name, value in facts.items() if value is not None and value != ""}


def _standard_attributes(hardware: BusDevice, host: Host) -> dict[str, Attribute]:
    """A USB or mediated device has the place of its PCI function, but not that one's address."""
    attributes: dict[str, Attribute] = {"mdevUUID": hardware.name} if hardware.bus == "mdev" else {}
    if function := hardware.pci_function:
        with contextlib.suppress(DriverError):  # it left in mid-scan
            attributes.update(pci_attributes(function, host.root))
    if hardware.bus != "pci":
        attributes.pop("resource.kubernetes.io/pciBusID", None)
    return attributes


def values_of(hardware: BusDevice, fact: str) -> Sequence[str]:
    several = {
        "class": hardware.classes,
        "driver": hardware.drivers,
        "parent": [hardware.parent] if hardware.parent else [],
        "parentInterface": hardware.parent_interfaces,
        "vf": [] if hardware.vf is None else [str(hardware.vf)],
        "type": hardware.types,
    }
    if fact in several:
        return several[fact]
    return [hardware.name if fact in ("port", "address") else getattr(hardware, fact)]


def mismatches(wanted: Mapping[str, str], hardware: BusDevice) -> list[str]:
    """The facts in which the hardware differs."""
    return [
        fact
        for fact, value in wanted.items()
        if not any(_fits(fact, value, actual) for actual in values_of(hardware, fact))
    ]


def _fits(fact: str, wanted: str, actual: str) -> bool:
    if fact == "class":
        return actual.startswith(wanted)
    if fact == "parentInterface":
        return globs.matches(wanted, actual)
    if fact == "vf":
        return any(int(actual) in numbers for numbers in ranges(wanted))
    return actual == wanted


def is_root_hub(hardware: BusDevice) -> bool:
    return re.fullmatch("usb[0-9]+", hardware.name) is not None


def _selects(group: Group, hardware: BusDevice, *, ignoring: str = "") -> bool:
    return not is_root_hub(hardware) and any(
        match.bus == hardware.bus and set(mismatches(match.wanted(), hardware)) <= {ignoring}
        for match in group.match
    )


def match_units(group: Group, host: Host) -> Iterator[MatchedDevice]:
    units: dict[str, MatchedDevice] = {}
    for bus in dict.fromkeys(match.bus for match in group.match):
        for hardware in host.devices(bus):
            if not _selects(group, hardware) or not (unit := _inspect(group, hardware, host)):
                continue
            first = units.setdefault(unit.key, unit)
            if first is not unit and first.hardware and group.identity == "serial":
                reason = (
                    f"the devices at ports {first.hardware.name} and {hardware.name} have the "
                    "same serial number. Fix: use 'identity: port'"
                )
                units[unit.key] = replace(first, reason=reason)
    yield from units.values()


def _inspect(group: Group, hardware: BusDevice, host: Host) -> MatchedDevice | None:
    """The hardware's unit as it is now, or None if it lacks the serial to be known by."""
    key = hardware.serial if group.identity == "serial" else hardware.name
    if not key.strip():
        return None
    available, reason, addresses = host.nodes(hardware), "", {}
    exposed = group.exposed_on(hardware.bus)
    if any(expose.subsystem == "vfio" for expose in exposed):
        members = vfio.group_of(hardware, host.devices(hardware.bus))
        # Drivers are bound one function at a time, so the group's name must not depend on them.
        named = (
            m for m in members if not vfio.is_bridge(m) and _selects(group, m, ignoring="driver")
        )
        hardware = next(named, hardware)
        key, reason = hardware.name, vfio.problem(hardware, members)
        available["vfio"] = vfio.nodes(host, hardware, members)
        addresses = vfio.addresses(hardware, members) if hardware.bus == "pci" else {}
    elif hardware.usb_node:
        available["usb"] = [hardware.usb_node]
    nodes: list[DeviceNode] = []
    for expose in exposed:
        paths = _choose(expose, candidates := _candidates(expose, available))
        reason = reason or _misnamed(expose, candidates)
        present = [path for path in paths if exists(host.root, path)]
        nodes += (place_node(expose, path) for path in present)
        if not expose.optional and not reason:
            if not paths:
                reason = _lack(expose, available, hardware)
            elif missing := [path for path in paths if path not in present]:
                reason = f"{missing[0]} does not exist; is the host's /dev mounted?"
    return MatchedDevice(
        key,
        group,
        tuple(nodes),
        hardware=hardware,
        facts=_facts_of(hardware) | addresses,
        reason=reason,
        shared=frozenset(expose.path for expose in exposed if expose.path),
        standard=_standard_attributes(hardware, host),
    )


def absence(was: BusDevice, host: Host) -> str:
    """Why hardware that used to match no longer does."""
    same = attrgetter("name", "vendor", "product", "serial")
    for now in host.devices(was.bus):
        if same(now) == same(was):
            return f"it no longer matches: its driver is {', '.join(now.drivers) or 'none'}"
    return f"it was unplugged from {'port ' if was.bus == 'usb' else ''}{was.name}"


def _candidates(expose: Expose, available: Mapping[str, Sequence[str]]) -> list[str]:
    """The nodes that `index` counts."""
    if expose.path:
        return [expose.path]
    return [
        path
        for subsystem, paths in available.items()
        if subsystem.lower() == expose.subsystem
        for path in paths
        if globs.matches(expose.name or "*", posixpath.basename(path))
    ]


def _choose(expose: Expose, paths: list[str]) -> list[str]:
    if expose.index is None and not expose.names_one_file:
        return paths
    index = expose.index or 0
    return paths[index : index + 1]


def _misnamed(expose: Expose, paths: Sequence[str]) -> str:
    """One mountPath takes the first of several nodes, which may not be the kind that it names."""
    meant, *kinds = (
        posixpath.basename(path).rstrip(string.digits) for path in (expose.mount_path, *paths)
    )
    takes_the_first = expose.names_one_file and expose.index is None
    if not takes_the_first or meant not in kinds or meant == kinds[0]:
        return ""
    return (
        f"the container gets {paths[0]} under the name {expose.mount_path}. "
        f"Fix: add name: '{meant}*' at {expose.place}"
    )


def _lack(expose: Expose, available: Mapping[str, Sequence[str]], hardware: BusDevice) -> str:
    if expose.subsystem == "usb" and not hardware.usb_node:
        return "sysfs gives no busnum and devnum, which name its raw node"
    lack = f"it has no {expose.subsystem} node"
    lack += f" named {expose.name}" if expose.name else ""
    lack += f" with index {expose.index}" if expose.index else ""
    if of_subsystem := available.get(expose.subsystem):
        lack += f", only {', '.join(map(posixpath.basename, of_subsystem))}"
    elif others := [subsystem for subsystem in available if subsystem != "usb"]:
        lack += f", only those of {', '.join(others)}"
    if hardware.drivers:
        return f"{lack}; its driver is {', '.join(hardware.drivers)}"
    return f"{lack}, because no kernel driver is bound to it"
