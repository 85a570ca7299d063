"""What one `discover` found, checked and in a fixed order. No I/O."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from nodeplug._names import full_name, resource_name_problem
from nodeplug.errors import DriverError, Reason
from nodeplug.model import Api, CounterSet, Device, Quantity, Resource

MAX_DEVICES = 100_000  # of all resources together


@dataclass(frozen=True)
class ResourceDevices:
    """One resource: its full name, and its devices by ID, in order of ID.

    special: the IDs of those with exclusive names, a whole, counters or taints.
    unusable: by ID, those that cannot be prepared, so that a request for one is refused.
    pre_start: its containers must wait for PreStartContainer.
    withheld: by ID, why a device is not listed. Only `advertised` decides that.
    followed: held IDs that are no longer discovered, though their hardware is there.
    """

    name: str
    api: Api
    devices: Mapping[str, Device]
    special: frozenset[str] = frozenset()
    unusable: Mapping[str, Reason] = dataclasses.field(default_factory=dict)
    pre_start: bool = False
    withheld: Mapping[str, Reason] = dataclasses.field(default_factory=dict)
    followed: frozenset[str] = frozenset()

    def as_shown(self) -> "ResourceDevices":
        """For `scan` and `try`: a device that no pod can get is unhealthy, with its reason."""
        kept_back = {
            id_: dataclasses.replace(self.devices[id_], healthy=False, reason=str(reason))
            for id_, reason in self.withheld.items()
            if self.devices[id_].healthy
        }
        return dataclasses.replace(self, devices={**self.devices, **kept_back})


@dataclass(frozen=True)
class Snapshot:
    """Equal for equal findings, in whatever order they were yielded."""

    resources: Mapping[str, ResourceDevices]
    counter_sets: tuple[CounterSet, ...] = ()
    faults: tuple[Reason, ...] = ()  # of the resources and counter sets that are left out
    retired: frozenset[str] = frozenset()  # served with no devices, for the pods that hold some
    dra_retired: bool = False  # the same, of the DRA driver
    awaited: frozenset[str] = frozenset()  # the holders whose end would change what is listed

    def find(self, api: Api, resource: str, id_: str) -> Device | None:
        """Under DRA all resources share one pool."""
        offers = self.offers(api) if api == "dra" else [self.resources.get(resource)]
        found = (offer.devices.get(id_) for offer in offers if offer and offer.api == api)
        return next(filter(None, found), None)

    def offer_of(self, device: Device, domain: str) -> ResourceDevices:
        name = full_name(device.resource, domain)
        return self.resources.get(name) or ResourceDevices(name, "dra", {})

    @functools.cached_property
    def budgets(self) -> dict[str, Mapping[str, Quantity]]:
        return {each.name: each.counters for each in self.counter_sets}

    def offers(self, api: Api) -> list[ResourceDevices]:
        return [offer for offer in self.resources.values() if offer.api == api]

    def devices(self) -> Iterator[Device]:
        return (device for offer in self.resources.values() for device in offer.devices.values())

    def reasons(self) -> list[Reason]:
        """Why things are kept back, each reason once."""
        unusable = (r for offer in self.resources.values() for r in offer.unusable.values())
        return list(dict.fromkeys([*self.faults, *unusable]))


def invalid(cause: str, fix: str) -> Reason:
    return Reason("invalid", cause, fix, "kept back")


def keep_back(
    snapshot: Snapshot, why: Callable[[ResourceDevices], Mapping[str, Reason]]
) -> Snapshot:
    """With further unusable devices, which `why` gives by ID. A device's first reason stays."""
    changed = {
        name: dataclasses.replace(offer, unusable={**more, **offer.unusable})
        for name, offer in snapshot.resources.items()
        if (more := why(offer))
    }
    resources = {**snapshot.resources, **changed}
    return dataclasses.replace(snapshot, resources=resources) if changed else snapshot


def take_snapshot(found: object, domain: str, default_api: Api) -> Snapshot:
    """Sort what `discover` returned. Raises DriverError only for what no one item is to blame."""
    if not isinstance(found, Iterable) or isinstance(found, str | Mapping):
        raise DriverError(
            f"the discover hook returned a {type(found).__name__}",
            "yield nodeplug.Device objects, or return a list of them",
        )
    devices: dict[str, dict[str, Device]] = defaultdict(dict)
    twice: dict[str, set[str]] = defaultdict(set)
    apis: dict[str, set[Api]] = defaultdict(set)
    counter_sets: dict[str, CounterSet] = {}
    ambiguous: set[str] = set()
    for item in _bounded(found):
        if isinstance(item, Device):
            if item.id in devices[name := full_name(item.resource, domain)]:
                twice[name].add(item.id)
            devices[name].setdefault(item.id, item)
        elif isinstance(item, Resource):
            apis[full_name(item.name, domain)].update([item.api] if item.api else [])
        elif isinstance(item, CounterSet):
            if counter_sets.setdefault(item.name, item) != item:
                ambiguous.add(item.name)
        else:
            raise DriverError(
                f"the discover hook yielded a {type(item).__name__}",
                "yield only nodeplug.Device, CounterSet and Resource objects",
            )
    faults = [invalid(f"two counter sets are named {n!r}", "rename one") for n in sorted(ambiguous)]
    offers = {}
    for name in sorted({*devices, *apis}):
        if problem := resource_name_problem(name):
            cause = f"invalid resource name {name!r}: {problem}"
            faults.append(invalid(cause, "name it like 'example.com/gpu'"))
        elif len(apis[name]) > 1:
            faults.append(invalid(f"{name} is declared for both APIs", "choose one"))
        else:
            unusable = {id_: _duplicate(id_, name) for id_ in sorted(twice[name])}
            api, ordered = min(apis[name], default=default_api), dict(sorted(devices[name].items()))
            special = frozenset(d.id for d in ordered.values() if d.exclusive or d.part_of or d.dra)
            offers[name] = ResourceDevices(name, api, ordered, special, unusable)
    sound = tuple(counter_sets[name] for name in sorted(counter_sets.keys() - ambiguous))
    return Snapshot(offers, sound, tuple(faults))


def _bounded(found: Iterable[object]) -> Iterator[object]:
    counts = {"devices": 0, "resources and counter sets": 0}
    for item in found:
        kind = "devices" if isinstance(item, Device) else "resources and counter sets"
        counts[kind] += 1
        if counts[kind] > MAX_DEVICES:
            raise DriverError(
                f"the discover hook yielded more than {MAX_DEVICES:,} {kind}",
                "offer fewer; under DRA, one device with a capacity can serve many claims",
            )
        yield item


def _duplicate(device_id: str, resource: str) -> Reason:
    return invalid(
        f"duplicate device ID {device_id!r} in {resource}: a pod could get either device",
        "give each device an ID of its own",
    )


def with_devices(snapshot: Snapshot, devices: Iterable[Device], domain: str) -> Snapshot:
    """With those of these DRA devices that it lacks."""
    offers = dict(snapshot.resources)
    for device in devices:
        name = full_name(device.resource, domain)
        offer = offers.get(name, ResourceDevices(name, "dra", {}))
        if all(device.id not in each.devices for each in offers.values()):
            both = {**offer.devices, device.id: device}
            offers[name] = dataclasses.replace(offer, devices=dict(sorted(both.items())))
    return dataclasses.replace(snapshot, resources=dict(sorted(offers.items())))


def all_unhealthy(snapshot: Snapshot, reason: str) -> Snapshot:
    def fail(offer: ResourceDevices) -> ResourceDevices:
        devices = {
            device.id: dataclasses.replace(device, healthy=False, reason=reason)
            for device in offer.devices.values()
        }
        return dataclasses.replace(offer, devices=devices)

    offers = {name: fail(offer) for name, offer in snapshot.resources.items()}
    return dataclasses.replace(snapshot, resources=offers)
