"""What a claim asks for, in the one form that the allocator takes. No I/O.

A test's `Request`s and a manifest's claims both become a `ClaimSpec`. Classes, selectors and names
all become criteria with a text, so that the allocator can say which one left too few devices.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nodeplug._lib.kube.objects import AllocationResult, Object, at, list_at
from nodeplug._lib.kube.selectors import compile_selector
from nodeplug._names import dra_name, full_name
from nodeplug._text import first_few
from nodeplug.errors import NodeplugError
from nodeplug.kubelet.claims import PublishedDevice, Request, opaque_config


class Unallocatable(NodeplugError):
    """A claim cannot be allocated as things are."""


class Criterion(NamedTuple):
    text: str  # completes "the devices that ..."
    holds: Callable[[PublishedDevice], object]


@dataclass(frozen=True, eq=False)
class DeviceRequest:
    """One way to meet a request. Without a `count` it takes every device that matches."""

    name: str  # as in a result: "gpu", or "gpu/small" for a subrequest
    count: int | None
    criteria: Sequence[Criterion]
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    admin_access: bool = False
    tolerations: Sequence[Object] = ()
    class_config: Sequence[Object] = ()
    distinct: bool = False  # never one device twice, whatever the version


@dataclass(frozen=True, eq=False)
class ClaimSpec:
    """One claim. Each request has its alternatives, the best first."""

    requests: Sequence[Sequence[DeviceRequest]]
    constraints: Sequence[Object] = ()
    config: Sequence[Object] = ()
    name: str = ""

    def allocated_config(self, results: Iterable[AllocationResult]) -> list[Object]:
        """Configuration for alternatives that were not chosen is left out."""
        chosen = {result["request"] for result in results}
        of_classes = [
            {**entry, "source": "FromClass", "requests": [request.name]}
            for alternatives in self.requests
            for request in alternatives
            for entry in (request.class_config if request.name in chosen else ())
        ]
        return of_classes + [
            {**entry, "source": "FromClaim"}
            for entry in self.config
            if not entry.get("requests") or any(concerns(entry, name) for name in chosen)
        ]


@dataclass(frozen=True)
class ClassTerms:
    criteria: Sequence[Criterion]
    config: Sequence[Object] = ()
    extended_resource: str = ""


def concerns(entry: Object, request: str) -> bool:
    """Whether a constraint or a configuration is for this request or subrequest."""
    names = entry.get("requests")
    return not names or request in names or request.partition("/")[0] in names


def spec_of_requests(requests: Sequence[Request]) -> ClaimSpec:
    def device_request(request: Request) -> DeviceRequest:
        criteria = [_of_driver(request.driver)]
        if names := set(map(dra_name, request.devices)):
            text = f"are named {first_few(sorted(names), 4)}"
            criteria.append(Criterion(text, lambda device: device.name in names))
        if request.where:
            criteria.append(Criterion("satisfy `where`", request.where))
        return DeviceRequest(
            request.name,
            request.count,
            criteria,
            request.capacity,
            request.admin_access,
            class_config=opaque_config(request, request.class_config),
            distinct=True,
        )

    config = [entry for request in requests for entry in opaque_config(request, request.config)]
    return ClaimSpec([[device_request(request)] for request in requests], config=config)


def spec_of_claim(name: str, spec: Object, classes: Mapping[str, ClassTerms]) -> ClaimSpec:
    """`spec` is valid and in v1 form. Raises Unallocatable for a class that does not exist."""

    def device_request(request: str, wanted: Object) -> DeviceRequest:
        class_name = wanted["deviceClassName"]
        if class_name not in classes:
            known = first_few(sorted(classes), 8)
            raise Unallocatable(
                f"claim {name}: request {request}: there is no DeviceClass {class_name}",
                "add it to the manifest" + (f", or use one of: {known}" if known else ""),
            )
        return DeviceRequest(
            request,
            None if wanted.get("allocationMode") == "All" else wanted.get("count", 1),
            [*classes[class_name].criteria, *_selecting(wanted)],
            at(wanted, "capacity", "requests") or {},
            bool(wanted.get("adminAccess")),
            list_at(wanted, "tolerations"),
            classes[class_name].config,
        )

    requests = [
        [
            device_request(f"{request['name']}/{each['name']}", each)
            for each in request["firstAvailable"]
        ]
        if "firstAvailable" in request
        else [device_request(request["name"], request["exactly"])]
        for request in list_at(spec, "devices", "requests")
    ]
    constraints, config = (list_at(spec, "devices", key) for key in ("constraints", "config"))
    return ClaimSpec(requests, constraints, config, name)


def device_classes(
    objects: Iterable[Object], devices: Iterable[PublishedDevice]
) -> dict[str, ClassTerms]:
    """Those given, and those that an installation would make: one named after each driver, and
    the chart's for each resource of a nodeplug driver."""
    classes = {}
    named = ((d.driver, at(d.body, "attributes", "resource", "string")) for d in devices)
    for driver, resource in dict.fromkeys(named):
        classes[driver] = ClassTerms([_of_driver(driver)])
        if resource:
            domain, _, name = (extended := full_name(resource, driver)).partition("/")
            classes[f"{re.sub('[^a-z0-9]+', '-', name.lower())}.{domain}"] = ClassTerms(
                [_of_driver(driver), _of_resource(resource)], extended_resource=extended
            )
    for each in objects:
        spec = each["spec"]
        classes[each["metadata"]["name"]] = ClassTerms(
            _selecting(spec), list_at(spec, "config"), spec.get("extendedResourceName", "")
        )
    return classes


def _of_driver(driver: str) -> Criterion:
    return Criterion(f"belong to the driver {driver}", lambda device: device.driver == driver)


def _of_resource(resource: str) -> Criterion:
    return Criterion(
        f"are of the resource {resource}", lambda d: d.attributes.get("resource") == resource
    )


def _selecting(parent: Object) -> list[Criterion]:
    def criterion(expression: str) -> Criterion:
        selector = compile_selector(expression)
        return Criterion(f"match `{selector.text}`", lambda d: selector.matches(d.driver, d.body))

    return [criterion(each["cel"]["expression"]) for each in list_at(parent, "selectors")]
