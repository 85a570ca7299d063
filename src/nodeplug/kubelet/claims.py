"""ResourceClaims and the devices that they choose from, as values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from nodeplug._lib.kube import objects, releases
from nodeplug._lib.kube.objects import AllocationResult, Object, SliceSpec, metadata
from nodeplug._lib.kube.quantity import parse_quantity
from nodeplug.errors import ConfigError


@dataclass(frozen=True)
class PublishedDevice:
    """A device in a ResourceSlice. `attributes` holds plain values, and `body` the v1 form."""

    driver: str
    pool: str
    name: str
    attributes: Mapping[str, Any]
    body: Object = field(repr=False)


@dataclass(frozen=True)
class Request:
    """One request of a claim: `count` devices that satisfy `where`, or the named `devices`.

    `config` and `class_config` are opaque parameters for the driver, from the claim and from its
    DeviceClass. `capacity` is how much to take of a device that can be shared.
    """

    driver: str
    _: KW_ONLY
    name: str = "device"
    count: int = 1
    devices: Sequence[str] = ()
    where: Callable[[PublishedDevice], object] | None = None
    config: Mapping[str, Any] | None = None
    class_config: Mapping[str, Any] | None = None
    capacity: Mapping[str, str | int] = field(default_factory=dict)
    admin_access: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.devices, str):
            raise ConfigError("devices is a string", f"pass a list: [{self.devices!r}]")
        if self.devices and self.count == 1:
            object.__setattr__(self, "count", len(self.devices))
        if type(self.count) is not int or self.count < 1:
            raise ConfigError(f"the request's count is {self.count!r}", "ask for at least 1")
        for amount in self.capacity.values():
            try:
                parse_quantity(amount)
            except ValueError:
                raise ConfigError(f"{amount!r} is not a quantity", 'write 2 or "2Gi"') from None


@dataclass(frozen=True)
class Claim:
    """An allocated ResourceClaim. `body` is its v1 form at the time of allocation."""

    body: Object

    def __repr__(self) -> str:
        return f"Claim({self.name!r}, devices={self.devices!r})"

    @property
    def name(self) -> str:
        return metadata(self.body)["name"]

    @property
    def namespace(self) -> str:
        return metadata(self.body)["namespace"]

    @property
    def uid(self) -> str:
        return metadata(self.body)["uid"]

    @property
    def results(self) -> list[AllocationResult]:
        return list(objects.allocation_results(self.body))

    @property
    def devices(self) -> list[str]:
        return [result["device"] for result in self.results]


def as_requests(requests: Sequence[str | Request], options: Mapping[str, Any]) -> list[Request]:
    """The arguments of `create_claim`."""
    wanted = [Request(r, **options) if isinstance(r, str) else r for r in requests]
    if not wanted or len({request.name for request in wanted}) < len(wanted):
        raise ConfigError(
            "a claim needs at least one request, and no two of the same name",
            "pass a driver's name, or Request(driver, name=...) for each",
        )
    if options and not isinstance(requests[0], str):
        raise ConfigError(f"{', '.join(options)} came beside a Request", "put it in the Request")
    return wanted


def pools_of(slices: Iterable[Object]) -> list[objects.CurrentPool[Object]]:
    by_name = sorted(slices, key=lambda each: metadata(each)["name"])
    return objects.current_pools(by_name, objects.membership)


def usable_specs(slices: Iterable[Object], minor: int) -> list[SliceSpec]:
    """Those of each pool's newest generation that this version's scheduler allocates from."""
    whole_only = minor in releases.SKIPS_INCOMPLETE_POOLS
    pools = [pool for pool in pools_of(slices) if pool.complete or not whole_only]
    return [objects.slice_spec(each) for pool in pools for each in pool.slices]


def published_devices(
    slices: Iterable[Object], minor: int = releases.SKIPS_INCOMPLETE_POOLS.start
) -> list[PublishedDevice]:
    """By default those of whole pools."""
    return [
        PublishedDevice(spec["driver"], spec["pool"]["name"], body["name"], _attributes(body), body)
        for spec in usable_specs(slices, minor)
        for body in spec.get("devices") or ()
    ]


def _attributes(device: Object) -> dict[str, Any]:
    """Each value stands alone under the name of its type."""
    return {key: next(iter(v.values())) for key, v in (device.get("attributes") or {}).items()}


def claim_spec(requests: Sequence[Request]) -> Object:
    """No DeviceClass is consulted, so each request just names one after its driver."""
    entries = []
    for request in requests:
        exactly: Object = {
            "deviceClassName": request.driver.lower(),
            "allocationMode": "ExactCount",
            "count": request.count,
        }
        if request.admin_access:
            exactly["adminAccess"] = True
        if request.capacity:
            exactly["capacity"] = {"requests": {k: str(v) for k, v in request.capacity.items()}}
        entries.append({"name": request.name, "exactly": exactly})
    config = [entry for request in requests for entry in opaque_config(request, request.config)]
    return {"devices": {"requests": entries, **({"config": config} if config else {})}}


def allocation_status(results: list[AllocationResult], config: list[Object], node: str) -> Object:
    on_node = {"key": "metadata.name", "operator": "In", "values": [node]}
    return {
        "devices": {"results": results, **({"config": config} if config else {})},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
    }


def opaque_config(request: Request, parameters: Mapping[str, Any] | None) -> list[Object]:
    opaque = {"driver": request.driver, "parameters": dict(parameters or {})}
    return [] if parameters is None else [{"requests": [request.name], "opaque": opaque}]
