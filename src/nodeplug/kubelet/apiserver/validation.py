"""What makes an object invalid: first the shared rules, then slices, then claims and classes.

Objects are canonical and in v1 form, so a rule never checks a type. Each rule yields its problems
in the API server's wording, and all of them are reported at once.
"""

import ipaddress
import json
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any

from msgspec import Raw

from nodeplug._lib.kube import releases
from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.quantity import parse_quantity
from nodeplug.kubelet.apiserver import codec

Problems = Iterator[str]

_DNS = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_LABEL = re.compile(_DNS)
_SUBDOMAIN = re.compile(rf"{_DNS}(?:\.{_DNS})*")
_WORD = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NUMBER = r"(?:0|[1-9][0-9]*)"
_PRERELEASE = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_PRERELEASE}(?:\.{_PRERELEASE})*)?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)
_NODE_SELECTION = ("nodeName", "nodeSelector", "allNodes")
_LISTS = ("ints", "bools", "strings", "versions")
_TEN_KIB = 10 * 1024
_REASON = re.compile(r"[A-Za-z](?:[A-Za-z0-9_,:]*[A-Za-z0-9_])?")


def bad(path: str, value: Any, why: str) -> str:
    text = json.dumps(value, default=lambda raw: "<opaque>")
    return f"{path}: Invalid value: {text[:300]}: {why}"


def each(parent: Object, key: str, path: str) -> Iterator[tuple[Any, str]]:
    """The items of an optional list, with their paths."""
    return ((item, f"{path}.{key}[{i}]") for i, item in enumerate(parent.get(key, ())))


def required(value: Any, path: str) -> Problems:
    if not value:
        yield f"{path}: Required value"


def at_most(items: Sized, limit: int, path: str) -> Problems:
    if len(items) > limit:
        yield f"{path}: Too many: {len(items)}: must have at most {limit} items"


def short(text: str, limit: int, path: str) -> Problems:
    if len(text.encode()) > limit:
        yield f"{path}: Too long: may not be more than {limit} bytes"


def unique(keys: Iterable[Hashable], path: str) -> Problems:
    seen = set()
    for index, key in enumerate(keys):
        if key in seen:
            yield f"{path}[{index}]: Duplicate value: {json.dumps(key)}"
        seen.add(key)


def one_of(value: str, choices: Sequence[str], path: str) -> Problems:
    if value not in choices:
        supported = ", ".join(map(json.dumps, choices))
        yield f"{path}: Unsupported value: {json.dumps(value)}: supported values: {supported}"


def exactly_one(parent: Object, keys: Sequence[str], path: str) -> Problems:
    if sum(key in parent for key in keys) != 1:
        yield f"{path}: Invalid value: exactly one of `{'`, `'.join(keys)}` is required"


def immutable(new: Any, old: Any, path: str) -> Problems:
    if new != old:
        yield bad(path, new, "field is immutable")


def _shaped(text: str, pattern: re.Pattern[str], limit: int, shape: str, path: str) -> Problems:
    if not text:
        yield from required(text, path)
    elif len(text) > limit:
        yield bad(path, text, f"must be no more than {limit} characters")
    elif not pattern.fullmatch(text):
        yield bad(path, text, f"must be {shape}")


def dns_label(text: str, path: str) -> Problems:
    return _shaped(text, _LABEL, 63, "a lowercase RFC 1123 label", path)


def subdomain(text: str, path: str, limit: int = 253) -> Problems:
    return _shaped(text, _SUBDOMAIN, limit, "a lowercase RFC 1123 subdomain", path)


def driver_name(text: str, path: str) -> Problems:
    return subdomain(text.lower(), path, 63)


def pool_name(text: str, path: str) -> Problems:
    yield from short(text, 253, path)
    for part in text.split("/"):
        yield from subdomain(part, path)


def attribute_name(text: str, path: str) -> Problems:
    domain, slash, name = text.rpartition("/")
    if slash:
        yield from driver_name(domain, path)
    yield from _shaped(name, _IDENTIFIER, 32, "a valid C identifier", path)


def label_value(text: str, path: str) -> Problems:
    if text:
        shape = "alphanumeric characters, with '-', '_' or '.' only inside"
        yield from _shaped(text, _WORD, 63, shape, path)


def label_key(text: str, path: str) -> Problems:
    prefix, slash, name = text.rpartition("/")
    if slash:
        yield from subdomain(prefix, path)
    yield from required(name, path)
    yield from label_value(name, path)


def node_selector(selector: Object, path: str) -> Problems:
    yield from required(selector.get("nodeSelectorTerms"), f"{path}.nodeSelectorTerms")
    for term, term_path in each(selector, "nodeSelectorTerms", path):
        for requirement, at in each(term, "matchExpressions", term_path):
            yield from label_key(requirement["key"], f"{at}.key")
            operator, count = requirement["operator"], len(requirement.get("values", ()))
            fits = {"In": count > 0, "NotIn": count > 0, "Gt": count == 1, "Lt": count == 1}
            fits |= {"Exists": count == 0, "DoesNotExist": count == 0}
            yield from one_of(operator, list(fits), f"{at}.operator")
            if not fits.get(operator, True):
                yield bad(f"{at}.values", count, f"is the wrong number of values for {operator}")
            for value, value_path in each(requirement, "values", at):
                yield from label_value(value, value_path)
        for requirement, at in each(term, "matchFields", term_path):
            yield from one_of(requirement["key"], ["metadata.name"], f"{at}.key")
            yield from one_of(requirement["operator"], ["In", "NotIn"], f"{at}.operator")
            yield from required(requirement.get("values"), f"{at}.values")
            yield from at_most(requirement.get("values", ()), 1, f"{at}.values")


def skipped_operations(parent: Object, path: str) -> Problems:
    skipped, at = parent.get("skipNodeOperations", []), f"{path}.skipNodeOperations"
    yield from unique(skipped, at)
    for operation in skipped:
        yield from one_of(operation, ["*", "NodePrepareResources", "NodeUnprepareResources"], at)
    if set(skipped) == {"NodePrepareResources"}:
        yield bad(at, skipped, "must also hold NodeUnprepareResources or *")


def metadata(meta: Object) -> Problems:
    if "name" in meta:
        yield from subdomain(meta["name"], "metadata.name")
    else:
        yield "metadata.name: Required value: name or generateName is required"
    if prefix := meta.get("generateName"):
        yield from subdomain(re.sub(".-$", "a", prefix), "metadata.generateName")
    if "namespace" in meta:
        yield from dns_label(meta["namespace"], "metadata.namespace")
    for key, value in meta.get("labels", {}).items():
        yield from label_key(key, "metadata.labels")
        yield from label_value(value, "metadata.labels")
    annotations = meta.get("annotations", {})
    for key in annotations:
        yield from label_key(key.lower(), "metadata.annotations")
    yield from short("".join([*annotations, *annotations.values()]), 2**18, "metadata.annotations")
    for finalizer, path in each(meta, "finalizers", "metadata"):
        yield from label_key(finalizer, path)
    for owner, path in each(meta, "ownerReferences", "metadata"):
        for key in ("apiVersion", "kind", "name", "uid"):
            yield from required(owner[key], f"{path}.{key}")
    controllers = [o["name"] for o in meta.get("ownerReferences", ()) if o.get("controller")]
    if len(controllers) > 1:
        why = "Only one reference can have Controller set to true"
        yield bad("metadata.ownerReferences", controllers, why)


def slice_problems(new: Object, old: Object | None, minor: int) -> Problems:
    spec, pool = new["spec"], new["spec"]["pool"]
    yield from driver_name(spec["driver"], "spec.driver")
    yield from pool_name(pool["name"], "spec.pool.name")
    if pool["generation"] < 0:
        yield bad("spec.pool.generation", pool["generation"], "must not be negative")
    if (count := pool["resourceSliceCount"]) < 1:
        yield bad("spec.pool.resourceSliceCount", count, "must be greater than zero")
    if old:
        yield from immutable(pool["name"], old["spec"]["pool"]["name"], "spec.pool.name")
        for key in ("driver", "nodeName"):
            yield from immutable(spec.get(key), old["spec"].get(key), f"spec.{key}")
    yield from _node_selection(spec, (*_NODE_SELECTION, "perDeviceNodeSelection"), "spec")
    yield from skipped_operations(spec, "spec")

    devices = spec.get("devices", [])
    separated = minor in releases.SEPARATES_COUNTER_SETS
    limit = 64 if separated and any(map(_is_advanced, devices)) else 128
    yield from at_most(devices, limit, "spec.devices")
    if len(devices) > limit:
        return
    yield from unique((device["name"] for device in devices), "spec.devices")
    for device, path in each(spec, "devices", "spec"):
        yield from _device(device, minor, path)
        if spec.get("perDeviceNodeSelection"):
            yield from _node_selection(device, _NODE_SELECTION, path)
        elif any(key in device for key in _NODE_SELECTION):
            yield bad(path, device["name"], "selects nodes without `perDeviceNodeSelection`")
    yield from _counters(spec)
    yield from _separate_counters(spec) if separated else _counters_in_one_slice(spec)
    yield from _partition_types(spec)


def _is_advanced(device: Object) -> bool:
    values = device.get("attributes", {}).values()
    has_lists = any(key in _LISTS for value in values for key in value)
    return has_lists or "taints" in device or "consumesCounters" in device


def _node_selection(parent: Object, keys: tuple[str, ...], path: str) -> Problems:
    yield from exactly_one(parent, keys, path)
    for key in keys:
        if parent.get(key) is False:
            yield bad(f"{path}.{key}", False, "must be either unset or set to true")
    if "nodeName" in parent:
        yield from subdomain(parent["nodeName"], f"{path}.nodeName")
    if (selector := parent.get("nodeSelector")) is not None:
        path = f"{path}.nodeSelector"
        yield from node_selector(selector, path)
        yield from at_most(selector.get("nodeSelectorTerms", ()), 1, f"{path}.nodeSelectorTerms")


def _device(device: Object, minor: int, path: str) -> Problems:
    yield from dns_label(device["name"], f"{path}.name")
    attributes, capacities = device.get("attributes", {}), device.get("capacity", {})
    if (total := len(attributes) + len(capacities)) > 32:
        yield bad(path, total, "the total number of attributes and capacities must not exceed 32")
    values = 0
    for name, attribute in attributes.items():
        yield from attribute_name(name, f"{path}.attributes[{name}]")
        yield from _attribute(attribute, minor, f"{path}.attributes[{name}]")
        values += sum(len(value) if key in _LISTS else 1 for key, value in attribute.items())
    if values > 48:
        yield bad(path, values, "the total number of attribute values must not exceed 48")
    for name, capacity in capacities.items():
        at = f"{path}.capacity[{name}]"
        yield from attribute_name(name, at)
        if "requestPolicy" in capacity:
            if not device.get("allowMultipleAllocations"):
                yield f"{at}.requestPolicy: Forbidden: allowMultipleAllocations must be true"
            yield from _request_policy(capacity, f"{at}.requestPolicy")

    more = minor in releases.MORE_TAINTS
    yield from at_most(device.get("taints", ()), 16 if more else 4, f"{path}.taints")
    effects = ["NoExecute", "NoSchedule", *(["None"] if more else [])]
    for taint, at in each(device, "taints", path):
        yield from label_key(taint["key"], f"{at}.key")
        yield from label_value(taint.get("value", ""), f"{at}.value")
        yield from one_of(taint["effect"], effects, f"{at}.effect")
    yield from _binding_conditions(device, path)
    for name, resource in device.get("nodeAllocatableResources", {}).items():
        at = f"{path}.nodeAllocatableResources[{name}]"
        if not re.fullmatch(r"cpu|memory|ephemeral-storage|hugepages-.+", name):
            yield bad(at, name, "must be a node allocatable resource name")
        yield from _node_resource(resource, capacities, at)


def _node_resource(resource: Object, capacities: Object, path: str) -> Problems:
    yield from required(resource and all(resource.values()), path)
    if mapping := resource.get("mapping"):
        if sorted(mapping) not in (["capacityKey", "capacityMultiplier"], ["deviceMultiplier"]):
            yield bad(path, mapping, "needs a capacityKey and its multiplier, or deviceMultiplier")
        if "capacityKey" in mapping and mapping["capacityKey"] not in capacities:
            yield bad(f"{path}.mapping.capacityKey", mapping["capacityKey"], "is not a capacity")
        if any(parse_quantity(v) <= 0 for key, v in mapping.items() if key != "capacityKey"):
            yield bad(f"{path}.mapping", mapping, "a multiplier must be positive")
    if any(parse_quantity(value) < 0 for value in resource.get("overhead", {}).values()):
        yield bad(f"{path}.overhead", resource["overhead"], "must be non-negative")


def _attribute(attribute: Object, minor: int, path: str) -> Problems:
    bounded = minor in releases.VERSIONS_FIT_64_BITS
    if len(attribute) != 1:
        yield bad(path, attribute, "exactly one value must be specified")
    for key, value in attribute.items():
        for item in value if key in _LISTS else [value]:
            if isinstance(item, str):
                yield from short(item, 64, f"{path}.{key}")
            if key.startswith("version") and not _SEMVER.fullmatch(item):
                why = "must be a string compatible with semver.org spec 2.0.0"
                yield bad(f"{path}.{key}", item, why)
            elif key.startswith("version") and bounded and _overflows(item):
                yield bad(f"{path}.{key}", item, "each number must fit in 64 bits")


def _overflows(version: str) -> bool:
    core, _, prerelease = version.partition("+")[0].partition("-")
    parts = [*core.split("."), *prerelease.split(".")]
    return any(len(part) > 20 or int(part) >= 2**64 for part in parts if part.isdigit())


def _request_policy(capacity: Object, path: str) -> Problems:
    policy, total = capacity["requestPolicy"], parse_quantity(capacity["value"])
    if "validValues" not in policy and "validRange" not in policy:
        return
    yield from exactly_one(policy, ("validValues", "validRange"), path)
    if "default" not in policy:
        yield f"{path}.default: Required value"
        return
    default = parse_quantity(policy["default"])
    if values := [parse_quantity(value) for value in policy.get("validValues", ())]:
        yield from at_most(values, 10, f"{path}.validValues")
        if values != sorted(set(values)) or values[-1] > total or default not in values:
            why = "must ascend, stay within the capacity and hold the default"
            yield bad(f"{path}.validValues", policy["validValues"], why)
    if "validRange" in policy:
        bounds = {key: parse_quantity(value) for key, value in policy["validRange"].items()}
        low, high, step = bounds.get("min"), bounds.get("max", total), bounds.get("step")
        if low is None:
            yield f"{path}.validRange.min: Required value"
        elif not low <= default <= high <= total:
            why = "must stay within the capacity and hold the default"
            yield bad(f"{path}.validRange", policy["validRange"], why)
        elif step and (
            low + step > total or (default - low) % step or (bounds.get("max", low) - low) % step
        ):
            why = "must fit the capacity, and reach the default and the maximum"
            yield bad(f"{path}.validRange.step", policy["validRange"]["step"], why)


def _binding_conditions(device: Object, path: str) -> Problems:
    keys = ("bindingConditions", "bindingFailureConditions")
    if not any(key in device for key in keys):
        return
    conditions = []
    for key in keys:
        yield from required(device.get(key), f"{path}.{key}")
        yield from at_most(device.get(key, ()), 4, f"{path}.{key}")
        for condition, at in each(device, key, path):
            yield from label_key(condition, at)
            conditions.append(condition)
    yield from unique(conditions, f"{path}.bindingConditions")


def _counters(spec: Object) -> Problems:
    owners = [(spec, "sharedCounters", "name", "spec")]
    owners += [(d, "consumesCounters", "counterSet", at) for d, at in each(spec, "devices", "spec")]
    for owner, key, name, path in owners:
        yield from unique((group[name] for group in owner.get(key, ())), f"{path}.{key}")
        for group, at in each(owner, key, path):
            yield from dns_label(group[name], f"{at}.{name}")
            yield from required(group.get("counters"), f"{at}.counters")
            yield from at_most(group.get("counters", ()), 32, f"{at}.counters")
            for counter in group.get("counters", ()):
                yield from dns_label(counter, f"{at}.counters[{counter}]")
            names = group.get("compatibilityGroups", ())
            yield from at_most(names, 2, f"{at}.compatibilityGroups")
            yield from unique(names, f"{at}.compatibilityGroups")
            for label, label_path in each(group, "compatibilityGroups", at):
                yield from dns_label(label, label_path)


def _partition_types(spec: Object) -> Problems:
    if (name := spec.get("partitionTypeAttribute")) is None:
        return
    partitions = [(d, at) for d, at in each(spec, "devices", "spec") if "consumesCounters" in d]
    if "/" not in name or not partitions:
        why = "must be fully qualified, in a slice whose devices consume counters"
        yield bad("spec.partitionTypeAttribute", name, why)
    for device, path in partitions:
        known = device.get("attributes", {})
        value = known.get(name) or known.get(name.removeprefix(f"{spec['driver']}/"), {})
        yield from required("string" in value, f"{path}.attributes[{name}].string")


def _separate_counters(spec: Object) -> Problems:
    if "devices" in spec and "sharedCounters" in spec:
        yield "spec: Invalid value: only one of `sharedCounters` or `devices` is allowed"
    yield from at_most(spec.get("sharedCounters", ()), 8, "spec.sharedCounters")
    for device, path in each(spec, "devices", "spec"):
        yield from at_most(device.get("consumesCounters", ()), 2, f"{path}.consumesCounters")


def _counters_in_one_slice(spec: Object) -> Problems:
    shared = _counter_names(spec.get("sharedCounters", []), "name")
    yield from at_most(shared, 32, "spec.sharedCounters")
    total = 0
    for device, path in each(spec, "devices", "spec"):
        consumed = _counter_names(device.get("consumesCounters", []), "counterSet")
        total += len(consumed)
        yield from at_most(consumed, 32, f"{path}.consumesCounters")
        for counter in sorted(consumed - shared):
            why = "must reference a counter defined in the ResourceSlice sharedCounters"
            yield bad(f"{path}.consumesCounters", "/".join(counter), why)
    if total > 1024:
        yield bad("spec.devices", total, "the total number of counters must not exceed 1024")


def _counter_names(groups: list[Object], key: str) -> set[tuple[str, str]]:
    return {(group[key], counter) for group in groups for counter in group.get("counters", ())}


def class_problems(new: Object) -> Problems:
    yield from _selectors(new["spec"], "spec")
    yield from _configs(new["spec"], 32, set(), "spec")


def claim_problems(new: Object, old: Object | None) -> Problems:
    devices, path = new["spec"]["devices"], "spec.devices"
    requests = devices.get("requests", [])
    names = {request["name"] for request in requests}
    names |= {f"{r['name']}/{sub['name']}" for r in requests for sub in r.get("firstAvailable", ())}
    if old:
        yield from immutable(new["spec"], old["spec"], "spec")
        yield from _status(new["status"], old["status"], names)
        return
    yield from _named_list(devices, "requests", 32, path)
    for request, at in each(devices, "requests", path):
        yield from exactly_one(request, ("exactly", "firstAvailable"), at)
        yield from _named_list(request, "firstAvailable", 8, at)
    for wanted, at in alternatives(new):
        yield from _alternative(wanted, at)
    yield from at_most(devices.get("constraints", ()), 32, f"{path}.constraints")
    for constraint, at in each(devices, "constraints", path):
        yield from _references(constraint, names, at)
        yield from exactly_one(constraint, ("matchAttribute", "distinctAttribute"), at)
        for key in constraint.keys() - {"requests"}:
            yield from attribute_name(constraint[key], f"{at}.{key}")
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
    yield from unique((item["name"] for item in parent.get(key, ())), f"{path}.{key}")
    for item, at in each(parent, key, path):
        yield from dns_label(item["name"], f"{at}.name")


def _alternative(wanted: Object, path: str) -> Problems:
    yield from subdomain(wanted.get("deviceClassName", ""), f"{path}.deviceClassName")
    yield from _selectors(wanted, path)
    mode, count = wanted["allocationMode"], wanted.get("count", 0)
    yield from one_of(mode, ["All", "ExactCount"], f"{path}.allocationMode")
    if count < 0 or (count and mode == "All"):
        yield bad(f"{path}.count", count, "must be positive, and unset with allocationMode All")
    yield from at_most(wanted.get("tolerations", ()), 16, f"{path}.tolerations")


def _selectors(parent: Object, path: str) -> Problems:
    yield from at_most(parent.get("selectors", ()), 32, f"{path}.selectors")
    for selector, at in each(parent, "selectors", path):
        expression = selector.get("cel", {}).get("expression", "")
        yield from required(expression, f"{at}.cel.expression")
        yield from short(expression, _TEN_KIB, f"{at}.cel.expression")


def _references(parent: Object, names: set[str], path: str) -> Problems:
    yield from unique(parent.get("requests", ()), f"{path}.requests")
    for name, at in each(parent, "requests", path):
        yield from _reference(name, names, at)


def _reference(name: str, names: set[str], path: str) -> Problems:
    if name not in names:
        yield bad(path, name, "must be the name of a request in the claim")


def _configs(parent: Object, limit: int, names: set[str], path: str) -> Problems:
    yield from at_most(parent.get("config", ()), limit, f"{path}.config")
    for config, at in each(parent, "config", path):
        yield from _references(config, names, at)
        yield from required(config.get("opaque"), f"{at}.opaque")
        if opaque := config.get("opaque"):
            yield from driver_name(opaque["driver"], f"{at}.opaque.driver")
            yield from _raw_object(opaque.get("parameters"), f"{at}.opaque.parameters")


def _raw_object(value: Raw | None, path: str) -> Problems:
    if value and len(value) > _TEN_KIB:
        yield f"{path}: Too long: may not be more than {_TEN_KIB} bytes"
    elif not (value and codec.is_object(value)):
        yield bad(path, "<value omitted>", "must be a valid JSON object")


def _status(status: Object, old: Object, names: set[str]) -> Problems:
    consumers = status.get("reservedFor", [])
    yield from at_most(consumers, 256, "status.reservedFor")
    yield from unique((consumer["uid"] for consumer in consumers), "status.reservedFor")
    for consumer, at in each(status, "reservedFor", "status"):
        for key in ("resource", "name", "uid"):
            yield from required(consumer[key], f"{at}.{key}")

    allocation = status.get("allocation")
    if allocation and "allocation" in old:
        yield from immutable(allocation, old["allocation"], "status.allocation")
    elif allocation:
        yield from _allocation(allocation, names, "status.allocation")
    elif consumers:
        yield "status.reservedFor: Forbidden: may not be specified when `allocated` is not set"

    allocated = set(map(device_key, allocation["devices"].get("results", ()) if allocation else ()))
    yield from unique(map(device_key, status.get("devices", ())), "status.devices")
    for device, at in each(status, "devices", "status"):
        if device_key(device) not in allocated:
            yield bad(at, device_key(device), "must be an allocated device in the claim")
        yield from _device_status(device, at)


def device_key(entry: Object) -> str:
    """What ties an entry of status.devices to an allocation result."""
    return "/".join(entry[key] for key in ("driver", "pool", "device", "shareID") if key in entry)


def _allocation(allocation: Object, names: set[str], path: str) -> Problems:
    if "nodeSelector" in allocation:
        yield from node_selector(allocation["nodeSelector"], f"{path}.nodeSelector")
    devices, path = allocation["devices"], f"{path}.devices"
    yield from at_most(devices.get("results", ()), 32, f"{path}.results")
    for result, at in each(devices, "results", path):
        yield from _reference(result["request"], names, f"{at}.request")
        yield from driver_name(result["driver"], f"{at}.driver")
        yield from pool_name(result["pool"], f"{at}.pool")
        yield from dns_label(result["device"], f"{at}.device")
        yield from skipped_operations(result, at)
    yield from _configs(devices, 64, names, path)
    for config, at in each(devices, "config", path):
        yield from one_of(config["source"], ["FromClaim", "FromClass"], f"{at}.source")


def _device_status(device: Object, path: str) -> Problems:
    conditions = device.get("conditions", [])
    yield from at_most(conditions, 8, f"{path}.conditions")
    yield from unique((condition["type"] for condition in conditions), f"{path}.conditions")
    for condition, at in each(device, "conditions", path):
        yield from label_key(condition["type"], f"{at}.type")
        yield from one_of(condition["status"], ["False", "True", "Unknown"], f"{at}.status")
        yield from required(condition.get("lastTransitionTime"), f"{at}.lastTransitionTime")
        yield from short(condition["message"], 32 * 1024, f"{at}.message")
        yield from short(condition["reason"], 1024, f"{at}.reason")
        if not _REASON.fullmatch(condition["reason"]):
            yield bad(f"{at}.reason", condition["reason"], "must be one word, such as LinkUp")
    if "data" in device:
        yield from _raw_object(device["data"], f"{path}.data")
    network, path = device.get("networkData", {}), f"{path}.networkData"
    yield from short(network.get("interfaceName", ""), 256, f"{path}.interfaceName")
    yield from short(network.get("hardwareAddress", ""), 128, f"{path}.hardwareAddress")
    yield from at_most(network.get("ips", ()), 16, f"{path}.ips")
    yield from unique(network.get("ips", ()), f"{path}.ips")
    for address, at in each(network, "ips", path):
        if not _is_interface_address(address):
            yield bad(at, address, "must be a valid address in CIDR form, (e.g. 10.9.8.7/24)")


def _is_interface_address(text: str) -> bool:
    try:
        return ipaddress.ip_interface(text).with_prefixlen == text
    except ValueError:
        return False
