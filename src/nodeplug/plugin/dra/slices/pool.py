"""What a node's pool should hold, in the pieces that may go to different slices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.releases import HAS_LIST_ATTRIBUTES, SEPARATES_COUNTER_SETS
from nodeplug._names import dra_name
from nodeplug.errors import DriverError, Reason
from nodeplug.model import Device
from nodeplug.plugin.dra.slices.compare import has_lists
from nodeplug.plugin.dra.slices.entries import MAX_COUNTERS, counter_set_entry, device_entry
from nodeplug.plugin.snapshot import ResourceDevices, Snapshot, invalid, keep_back


class Load(NamedTuple):
    """How much of a slice's limits something uses."""

    devices: int = 0
    special: int = 0  # devices with taints, counters or list attributes
    consumed: int = 0
    counter_sets: int = 0
    counters: int = 0

    def plus(self, other: "Load") -> "Load":
        return Load(*map(int.__add__, self, other))

    def fits(self, minor: int) -> bool:
        if minor not in SEPARATES_COUNTER_SETS:
            return self.devices <= 128 and self.counters <= MAX_COUNTERS and self.consumed <= 1024
        if self.counter_sets:
            return self.counter_sets <= 8 and not self.devices
        return self.devices <= (64 if self.special else 128)


@dataclass(slots=True)
class Bundle:
    """Entries that must share a slice. Before 1.35, a counter set and its consumers must."""

    devices: list[Object]
    counter_sets: list[Object]

    @property
    def load(self) -> Load:
        return Load(
            len(self.devices),
            sum(bool(d.get("taints") or _consumption(d) or has_lists(d)) for d in self.devices),
            sum(len(use["counters"]) for d in self.devices for use in _consumption(d)),
            len(self.counter_sets),
            sum(len(counter_set["counters"]) for counter_set in self.counter_sets),
        )


@dataclass
class Pool:
    minor: int
    units: list[Bundle] = field(default_factory=list)
    withheld: list[DriverError] = field(default_factory=list)


def devices_by_name(snapshot: Snapshot) -> dict[str, Device]:
    """The devices of the DRA resources, by their names in the pool."""
    offers = reversed(snapshot.offers("dra"))  # of two namesakes, neither is usable
    return {dra_name(device.id): device for offer in offers for device in offer.devices.values()}


def screen_pool(driver: str, snapshot: Snapshot) -> Snapshot:
    """Keep back what no release would take. What only some refuse is left to `pool_of`."""
    sets, errors = _counter_sets(snapshot)
    named = devices_by_name(snapshot)
    clashes = {
        name: invalid(
            f"the device ID {device.id!r} is in both {named[name].resource} and "
            f"{device.resource}, and under DRA all resources share one pool",
            "give each device an ID of its own",
        )
        for offer in snapshot.offers("dra")
        for device in offer.devices.values()
        if named[name := dra_name(device.id)] is not device
    }

    def why(device: Device) -> Reason | None:
        if clashes and (clash := clashes.get(dra_name(device.id))):
            return clash
        if not device.healthy:  # it is in no slice
            return None
        errors = []
        for minor in (HAS_LIST_ATTRIBUTES.start, SEPARATES_COUNTER_SETS.start - 1):
            try:
                _entry(device, driver, minor, sets)
                return None
            except DriverError as error:
                errors.append(error)
        return invalid(errors[0].cause, errors[0].fix)

    def unfit(offer: ResourceDevices) -> dict[str, Reason]:
        devices = offer.devices.values() if offer.api == "dra" else ()
        return {device.id: reason for device in devices if (reason := why(device))}

    return replace(
        keep_back(snapshot, unfit),
        counter_sets=tuple(each for each in snapshot.counter_sets if each.name in sets),
        faults=(*snapshot.faults, *(invalid(error.cause, error.fix) for error in errors)),
    )


def pool_of(
    driver: str, snapshot: Snapshot, minor: int, refused: Mapping[str, Object] | None = None
) -> Pool:
    """The healthy devices, in an order that does not depend on that of discovery.

    `refused` are entries that the API server would not take, by name.
    """
    sets, errors = _counter_sets(snapshot)
    pool = Pool(minor, withheld=errors)
    entries = []
    for offer in snapshot.offers("dra"):
        for device in offer.devices.values():
            if (
                device.healthy
                and device.id not in offer.withheld
                and not _is_invalid(device, offer)
            ):
                try:
                    entries.append(_entry(device, driver, minor, sets))
                except DriverError as error:
                    pool.withheld.append(error)
    if refused:
        entries = [entry for entry in entries if refused.get(entry["name"]) != entry]
    entries.sort(key=natural_order)
    listed = sorted(sets.values(), key=natural_order)
    if minor in SEPARATES_COUNTER_SETS:
        pool.units = [Bundle([], [s]) for s in listed] + [Bundle([entry], []) for entry in entries]
        return pool
    for unit in _join_by_counters(entries, listed):
        if not unit.counter_sets or unit.load.fits(minor):
            pool.units.append(unit)
        else:
            pool.withheld.append(_too_large(unit))
    return pool


def _is_invalid(device: Device, offer: ResourceDevices) -> bool:
    """Even while it is held, no slice can have it."""
    return device.id in offer.unusable and offer.unusable[device.id].kind == "invalid"


def natural_order(entry: Object) -> tuple[int, list[str | int], str]:
    """gpu-2 before gpu-10, since the scheduler hands devices out in the order of the slice.

    Every device's first `copy` comes before any second, so that pods spread over the hardware.
    """
    copy = entry.get("attributes", {}).get("copy", {}).get("int", 0)
    parts = re.split(r"(\d+)", entry["name"])
    numbered = [int(part) if i % 2 else part for i, part in enumerate(parts)]
    return copy, numbered, entry["name"]


def _consumption(entry: Object) -> list[Object]:
    return entry.get("consumesCounters") or []


def _counter_sets(snapshot: Snapshot) -> tuple[dict[str, Object], list[DriverError]]:
    sets, errors = {}, []
    for counter_set in snapshot.counter_sets:
        try:
            sets[counter_set.name] = counter_set_entry(counter_set)
        except DriverError as error:
            errors.append(error)
    return sets, errors


def _entry(device: Device, driver: str, minor: int, sets: dict[str, Object]) -> Object:
    entry = device_entry(device, driver, minor)
    for use in _consumption(entry):
        defined = sets.get(use["counterSet"], {}).get("counters", {})
        if undefined := use["counters"].keys() - defined.keys():
            raise DriverError(
                f"device {device.id!r}: it consumes {min(undefined)!r} of the counter set "
                f"{use['counterSet']!r}, and there is no such counter",
                "yield a CounterSet that has it",
            )
    return entry


def _join_by_counters(entries: list[Object], sets: list[Object]) -> list[Bundle]:
    leaders = {counter_set["name"]: counter_set["name"] for counter_set in sets}

    def leader(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = leaders[leaders[name]]
            name = leaders[name]
        return name

    for entry in entries:
        names = [use["counterSet"] for use in _consumption(entry)]
        for name in names[1:]:
            leaders[leader(name)] = leader(names[0])
    joined: dict[str, Bundle] = {}
    for counter_set in sets:
        unit = joined.setdefault(leader(counter_set["name"]), Bundle([], []))
        unit.counter_sets.append(counter_set)
    single = []
    for entry in entries:
        if uses := _consumption(entry):
            joined[leader(uses[0]["counterSet"])].devices.append(entry)
        else:
            single.append(Bundle([entry], []))
    return [*joined.values(), *single]


def _too_large(unit: Bundle) -> DriverError:
    load = unit.load
    return DriverError(
        f"counter set {unit.counter_sets[0]['name']!r} ties together {load.devices} devices, "
        f"{load.counters} counters and {load.consumed} uses of them, which must share one slice",
        f"keep to 128 devices, {MAX_COUNTERS} counters and 1024 uses, or run Kubernetes 1.35",
    )
