"""What makes a ResourceClaim or DeviceClass invalid. Objects are canonical and in v1 form."""

import ipaddress
import re
from collections.abc import Iterator

from msgspec import Raw

from nodeplug.apiserver import rules, spelling
from nodeplug.apiserver.rules import Problems, at_most, bad, each
from nodeplug.kube.objects import Object

_TEN_KIB = 10 * 1024
_REASON = re.compile(r"[A-Za-z](?:[A-Za-z0-9_,:]*[A-Za-z0-9_])?")


def class_problems(new: Object) -> Problems:
    yield from _selectors(new["spec"], "spec")
    yield from _configs(new["spec"], 32, set(), "spec")


def claim_problems(new: Object, old: Object | None) -> Problems:
    devices, path = new["spec"]["devices"], "spec.devices"
    requests = devices.get("requests", [])
    names = {request["name"] for request in requests}
    names |= {f"{r['name']}/{sub['name']}" for r in requests for sub in r.get("firstAvailable", ())}
    if old:
        yield from rules.immutable(new["spec"], old["spec"], "spec")
        yield from _status(new["status"], old["status"], names)
        return
    yield from _named_list(devices, "requests", 32, path)
    for request, at in each(devices, "requests", path):
        yield from rules.exactly_one(request, ("exactly", "firstAvailable"), at)
        yield from _named_list(request, "firstAvailable", 8, at)
    for wanted, at in alternatives(new):
        yield from _alternative(wanted, at)
    yield from at_most(devices.get("constraints", ()), 32, f"{path}.constraints")
    for constraint, at in each(devices, "constraints", path):
        yield from _references(constraint, names, at)
        yield from rules.exactly_one(constraint, ("matchAttribute", "distinctAttribute"), at)
        for key in constraint.keys() - {"requests"}:
            yield from rules.attribute_name(constraint[key], f"{at}.{key}")
            if "/" not in constraint[key]:
                yield bad(f"{at}.{key}", constraint[key], "must include a domain")
    yield from _configs(devices, 32, names, path)


def alternatives(claim: Object) -> Iterator[tuple[Object, str]]:
    """Each exact request and subrequest of a claim, with its path."""
    for request, path in each(claim["spec"]["devices"], "requests", "spec.devices"):
        if "exactly" in request:
            yield request["exactly"], f"{path}.exactly"
        yield from each(request, "firstAvailable", path)


def _named_list(parent: Object, key: str, limit: int, path: str) -> Problems:
    yield from at_most(parent.get(key, ()), limit, f"{path}.{key}")
    yield from rules.unique((item["name"] for item in parent.get(key, ())), f"{path}.{key}")
    for item, at in each(parent, key, path):
        yield from rules.dns_label(item["name"], f"{at}.name")


def _alternative(wanted: Object, path: str) -> Problems:
    yield from rules.subdomain(wanted.get("deviceClassName", ""), f"{path}.deviceClassName")
    yield from _selectors(wanted, path)
    mode, count = wanted["allocationMode"], wanted.get("count", 0)
    yield from rules.one_of(mode, ["All", "ExactCount"], f"{path}.allocationMode")
    if count < 0 or (count and mode == "All"):
        yield bad(f"{path}.count", count, "must be positive, and unset with allocationMode All")
    yield from at_most(wanted.get("tolerations", ()), 16, f"{path}.tolerations")


def _selectors(parent: Object, path: str) -> Problems:
    yield from at_most(parent.get("selectors", ()), 32, f"{path}.selectors")
    for selector, at in each(parent, "selectors", path):
        expression = selector.get("cel", {}).get("expression", "")
        yield from rules.required(expression, f"{at}.cel.expression")
        yield from rules.short(expression, _TEN_KIB, f"{at}.cel.expression")


def _references(parent: Object, names: set[str], path: str) -> Problems:
    yield from rules.unique(parent.get("requests", ()), f"{path}.requests")
    for name, at in each(parent, "requests", path):
        yield from _reference(name, names, at)


def _reference(name: str, names: set[str], path: str) -> Problems:
    if name not in names:
        yield bad(path, name, "must be the name of a request in the claim")


def _configs(parent: Object, limit: int, names: set[str], path: str) -> Problems:
    yield from at_most(parent.get("config", ()), limit, f"{path}.config")
    for config, at in each(parent, "config", path):
        yield from _references(config, names, at)
        yield from rules.required(config.get("opaque"), f"{at}.opaque")
        if opaque := config.get("opaque"):
            yield from rules.driver_name(opaque["driver"], f"{at}.opaque.driver")
            yield from _raw_object(opaque.get("parameters"), f"{at}.opaque.parameters")


def _raw_object(value: Raw | None, path: str) -> Problems:
    if value and len(value) > _TEN_KIB:
        yield f"{path}: Too long: may not be more than {_TEN_KIB} bytes"
    elif not (value and spelling.is_object(value)):
        yield bad(path, "<value omitted>", "must be a valid JSON object")


def _status(status: Object, old: Object, names: set[str]) -> Problems:
    consumers = status.get("reservedFor", [])
    yield from at_most(consumers, 256, "status.reservedFor")
    yield from rules.unique((consumer["uid"] for consumer in consumers), "status.reservedFor")
    for consumer, at in each(status, "reservedFor", "status"):
        for key in ("resource", "name", "uid"):
            yield from rules.required(consumer[key], f"{at}.{key}")

    allocation = status.get("allocation")
    if allocation and "allocation" in old:
        yield from rules.immutable(allocation, old["allocation"], "status.allocation")
    elif allocation:
        yield from _allocation(allocation, names, "status.allocation")
    elif consumers:
        yield "status.reservedFor: Forbidden: may not be specified when `allocated` is not set"

    allocated = set(map(device_key, allocation["devices"].get("results", ()) if allocation else ()))
    yield from rules.unique(map(device_key, status.get("devices", ())), "status.devices")
    for device, at in each(status, "devices", "status"):
        if device_key(device) not in allocated:
            yield bad(at, device_key(device), "must be an allocated device in the claim")
        yield from _device_status(device, at)


def device_key(entry: Object) -> str:
    """What ties an entry of status.devices to an allocation result."""
    return "/".join(entry[key] for key in ("driver", "pool", "device", "shareID") if key in entry)


def _allocation(allocation: Object, names: set[str], path: str) -> Problems:
    if "nodeSelector" in allocation:
        yield from rules.node_selector(allocation["nodeSelector"], f"{path}.nodeSelector")
    devices, path = allocation["devices"], f"{path}.devices"
    yield from at_most(devices.get("results", ()), 32, f"{path}.results")
    for result, at in each(devices, "results", path):
        yield from _reference(result["request"], names, f"{at}.request")
        yield from rules.driver_name(result["driver"], f"{at}.driver")
        yield from rules.pool_name(result["pool"], f"{at}.pool")
        yield from rules.dns_label(result["device"], f"{at}.device")
        yield from rules.skipped_operations(result, at)
    yield from _configs(devices, 64, names, path)
    for config, at in each(devices, "config", path):
        yield from rules.one_of(config["source"], ["FromClaim", "FromClass"], f"{at}.source")


def _device_status(device: Object, path: str) -> Problems:
    conditions = device.get("conditions", [])
    yield from at_most(conditions, 8, f"{path}.conditions")
    yield from rules.unique((condition["type"] for condition in conditions), f"{path}.conditions")
    for condition, at in each(device, "conditions", path):
        yield from rules.label_key(condition["type"], f"{at}.type")
        yield from rules.one_of(condition["status"], ["False", "True", "Unknown"], f"{at}.status")
        yield from rules.required(condition.get("lastTransitionTime"), f"{at}.lastTransitionTime")
        yield from rules.short(condition["message"], 32 * 1024, f"{at}.message")
        yield from rules.short(condition["reason"], 1024, f"{at}.reason")
        if not _REASON.fullmatch(condition["reason"]):
            yield bad(f"{at}.reason", condition["reason"], "must be one word, such as LinkUp")
    if "data" in device:
        yield from _raw_object(device["data"], f"{path}.data")
    network, path = device.get("networkData", {}), f"{path}.networkData"
    yield from rules.short(network.get("interfaceName", ""), 256, f"{path}.interfaceName")
    yield from rules.short(network.get("hardwareAddress", ""), 128, f"{path}.hardwareAddress")
    yield from at_most(network.get("ips", ()), 16, f"{path}.ips")
    yield from rules.unique(network.get("ips", ()), f"{path}.ips")
    for address, at in each(network, "ips", path):
        if not _is_interface_address(address):
            yield bad(at, address, "must be a valid address in CIDR form, (e.g. 10.9.8.7/24)")


def _is_interface_address(text: str) -> bool:
    try:
        return ipaddress.ip_interface(text).with_prefixlen == text
    except ValueError:
        return False
