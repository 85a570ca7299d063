"""ResourceClaims and the devices that they choose from, as values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from nodeplug.kube.quantity import parse_quantity
from nodeplug.model.errors import ConfigError

Object = dict[str, Any]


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
        return str(self.body["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.body["metadata"]["namespace"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def results(self) -> list[Object]:
        allocation = (self.body.get("status") or {}).get("allocation") or {}
        return list((allocation.get("devices") or {}).get("results") or ())

    @property
    def devices(self) -> list[str]:
        return [result["device"] for result in self.results]


def current_slices(slices: Iterable[Object]) -> list[Object]:
    """Those that a scheduler uses: each pool's newest generation, if all of it is there."""
    pools: dict[tuple[str, str], list[Object]] = {}
    for each in sorted(slices, key=lambda each: each["metadata"]["name"]):
        pools.setdefault((each["spec"]["driver"], each["spec"]["pool"]["name"]), []).append(each)
    current = []
    for members in pools.values():
        newest = max(each["spec"]["pool"].get("generation", 0) for each in members)
        members = [each for each in members if each["spec"]["pool"].get("generation", 0) == newest]
        if len(members) == members[0]["spec"]["pool"]["resourceSliceCount"]:
            current += members
    return current


def published_devices(slices: Iterable[Object]) -> list[PublishedDevice]:
    return [
        PublishedDevice(
            each["spec"]["driver"],
            each["spec"]["pool"]["name"],
            body["name"],
            {key: next(iter(v.values())) for key, v in (body.get("attributes") or {}).items()},
            body,
        )
        for each in current_slices(slices)
        for body in each["spec"].get("devices") or ()
    ]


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
    config = [_opaque(r, r.config) for r in requests if r.config is not None]
    return {"devices": {"requests": entries, **({"config": config} if config else {})}}


def allocation_status(requests: Sequence[Request], results: list[Object], node: str) -> Object:
    config = [
        {"source": "FromClass", **_opaque(r, r.class_config)}
        for r in requests
        if r.class_config is not None
    ] + [{"source": "FromClaim", **_opaque(r, r.config)} for r in requests if r.config is not None]
    on_node = {"key": "metadata.name", "operator": "In", "values": [node]}
    return {
        "devices": {"results": results, **({"config": config} if config else {})},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [on_node]}]},
    }


def _opaque(request: Request, parameters: Mapping[str, Any]) -> Object:
    opaque = {"driver": request.driver, "parameters": dict(parameters)}
    return {"requests": [request.name], "opaque": opaque}
