"""What one `discover` found, checked and in a fixed order. No I/O."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from nodeplug.model.devices import Api, CounterSet, Device, Resource
from nodeplug.model.errors import DriverError, Reason
from nodeplug.model.names import full_name, resource_name_problem


@dataclass(frozen=True)
class Offer:
    """One resource: its full name, and its devices by ID, in order of ID."""

    name: str
    api: Api
    devices: Mapping[str, Device]
    withheld: frozenset[str] = frozenset()  # the IDs of those that no further pod should get
    # By ID, those that cannot be prepared. They are not listed, and a request for one is refused.
    unusable: Mapping[str, Reason] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """Equal for equal findings, in whatever order they were yielded."""

    resources: Mapping[str, Offer]
    counter_sets: tuple[CounterSet, ...] = ()

    def offers(self, api: Api) -> list[Offer]:
        return [offer for offer in self.resources.values() if offer.api == api]

    def devices(self) -> Iterator[Device]:
        return (device for offer in self.resources.values() for device in offer.devices.values())


def take_snapshot(found: object, domain: str, default_api: Api) -> Snapshot:
    """Check what `discover` returned. Raises DriverError."""
    if not isinstance(found, Iterable) or isinstance(found, str | Mapping):
        raise DriverError(
            f"the discover hook returned a {type(found).__name__}",
            "yield nodeplug.Device objects, or return a list of them",
        )
    full_names: dict[str, str] = {}
    devices: dict[str, dict[str, Device]] = {}
    apis: dict[str, Api] = {}
    counter_sets: dict[str, CounterSet] = {}

    def declare(resource: str) -> str:
        if resource not in full_names:
            full_names[resource] = _valid_full_name(resource, domain)
            devices.setdefault(full_names[resource], {})
        return full_names[resource]

    for item in found:
        if isinstance(item, Device):
            name = declare(item.resource)
            if item.id in devices[name]:
                raise DriverError(
                    f"duplicate device ID {item.id!r} in {name}: the kubelet would count it once",
                    "give each device an ID of its own",
                )
            devices[name][item.id] = item
        elif isinstance(item, Resource):
            name = declare(item.name)
            if item.api and apis.setdefault(name, item.api) != item.api:
                raise DriverError(f"{name} is declared for both APIs", "choose one")
        elif isinstance(item, CounterSet):
            if counter_sets.setdefault(item.name, item) != item:
                raise DriverError(f"two counter sets are named {item.name!r}", "rename one")
        else:
            raise DriverError(
                f"the discover hook yielded a {type(item).__name__}",
                "yield only nodeplug.Device, CounterSet and Resource objects",
            )
    offers = {
        name: Offer(name, apis.get(name, default_api), dict(sorted(devices[name].items())))
        for name in sorted(devices)
    }
    return Snapshot(offers, tuple(counter_sets[name] for name in sorted(counter_sets)))


def with_devices(snapshot: Snapshot, devices: Iterable[Device], domain: str) -> Snapshot:
    """With those of these DRA devices that it lacks."""
    offers = dict(snapshot.resources)
    for device in devices:
        name = full_name(device.resource, domain)
        offer = offers.get(name, Offer(name, "dra", {}))
        if all(device.id not in each.devices for each in offers.values()):
            both = {**offer.devices, device.id: device}
            offers[name] = dataclasses.replace(offer, devices=dict(sorted(both.items())))
    return dataclasses.replace(snapshot, resources=dict(sorted(offers.items())))


def all_unhealthy(snapshot: Snapshot, reason: str) -> Snapshot:
    def fail(offer: Offer) -> Offer:
        devices = {
            device.id: dataclasses.replace(device, healthy=False, reason=reason)
            for device in offer.devices.values()
        }
        return Offer(offer.name, offer.api, devices)

    offers = {name: fail(offer) for name, offer in snapshot.resources.items()}
    return Snapshot(offers, snapshot.counter_sets)


def _valid_full_name(resource: str, domain: str) -> str:
    name = full_name(resource, domain)
    if problem := resource_name_problem(name):
        raise DriverError(
            f"invalid resource name {name!r}: {problem}", "name it like 'example.com/gpu'"
        )
    return name
