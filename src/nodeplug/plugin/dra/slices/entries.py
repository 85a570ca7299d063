"""Describe devices and counter sets as entries of a ResourceSlice, within the API's limits.

The API server refuses a whole slice for one bad device, and names it only by its index.
"""

import re
from collections.abc import Iterator, Mapping

import msgspec

from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.quantity import parse_quantity
from nodeplug._lib.kube.releases import (
    HAS_LIST_ATTRIBUTES,
    MORE_TAINTS,
    SEPARATES_COUNTER_SETS,
    VERSIONS_FIT_64_BITS,
)
from nodeplug._names import dra_name, is_dns_label, is_dns_subdomain
from nodeplug.errors import DriverError
from nodeplug.model import Attribute, CounterSet, Device, Scalar, Version
from nodeplug.plugin.dra.slices.compare import has_lists

MAX_COUNTERS = 32

_MAX_ATTRIBUTES = 32
_MAX_VALUES = 48  # of all attributes, counting each item of a list
_MAX_VALUE_BYTES = 64
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")
_LABEL_RULE = "at most 63 lower-case letters, digits and '-'"


class _Quantity(msgspec.Struct):
    value: str | int


class _Consumption(msgspec.Struct, rename="camel"):
    counter_set: str
    counters: dict[str, _Quantity]


class _Taint(msgspec.Struct):
    key: str
    effect: str
    value: str = ""


class _Attribute(msgspec.Struct):
    number: int | None = msgspec.field(name="int", default=None)
    flag: bool | None = msgspec.field(name="bool", default=None)
    string: str | None = None
    version: str | None = None


class _KnownFields(msgspec.Struct, rename="camel"):
    """The types in `Device.dra`. For a wrong one, the API server would not name the device."""

    attributes: dict[str, _Attribute] = {}
    capacity: dict[str, Object] = {}
    consumes_counters: list[_Consumption] = []
    taints: list[_Taint] = []
    binding_conditions: list[str] = []
    binding_failure_conditions: list[str] = []
    allow_multiple_allocations: bool = False
    binds_to_node: bool = False
    all_nodes: bool = False
    node_name: str = ""
    node_selector: Object | None = None


def device_entry(device: Device, driver: str, minor: int) -> Object:
    """The v1 entry for Kubernetes 1.`minor`, or a DriverError that names the device."""
    try:
        extra = msgspec.json.decode(msgspec.json.encode(dict(device.dra))) if device.dra else {}
        known = msgspec.convert(extra, _KnownFields)
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise DriverError(
            f"device {device.id!r}: dra: {error}",
            "write it as the fields of a resource.k8s.io/v1 device",
        ) from None
    name, attributes = dra_name(device.id), attributes_of(device, driver)
    capacity: Object = {key: {"value": str(value)} for key, value in device.capacity.items()}
    for key, fields in known.capacity.items():  # such as a requestPolicy
        capacity[key] = capacity.get(key, {}) | fields
    capacity = _spelt_once(capacity, device, driver)
    entry = {**extra, "name": name, "attributes": attributes, "capacity": capacity}
    if not capacity:
        del entry["capacity"]
    if faults := [*_value_faults(attributes, capacity, minor), *_field_faults(known, minor)]:
        raise DriverError(f"device {device.id!r}: {faults[0][0]}", faults[0][1])
    return entry


def attributes_of(device: Device, driver: str) -> Object:
    """Typed, and with those that every device of ours has."""
    name = dra_name(device.id)
    builtin: dict[str, Attribute] = {
        "resource": device.resource.removeprefix(f"{driver}/"),
        "id": device.id if len(device.id.encode()) <= _MAX_VALUE_BYTES else name,
    }
    attributes = {key: _typed(value) for key, value in device.attributes.items()}
    attributes |= msgspec.to_builtins(device.dra.get("attributes", {}))
    # A name without a domain has the driver's, so each of ours has two spellings.
    if device.numa is not None and f"{driver}/numa" not in attributes:
        attributes.setdefault("numa", _typed(device.numa))
    for key, value in builtin.items():
        ours = _typed(value)
        if not attributes.setdefault(key, ours) == attributes.pop(f"{driver}/{key}", ours) == ours:
            raise DriverError(
                f"device {device.id!r}: the attribute {key!r} is set by nodeplug", "rename yours"
            )
    return _spelt_once(attributes, device, driver)


def _spelt_once(values: Object, device: Device, driver: str) -> Object:
    """Selectors would see only one of `model` and `example.ai/model`, and either one."""
    for key in [key for key in values if "/" not in key and f"{driver}/{key}" in values]:
        if values.pop(f"{driver}/{key}") != values[key]:
            raise DriverError(
                f"device {device.id!r}: {key!r} and '{driver}/{key}' are one name, with two values",
                "keep one of them",
            )
    return values


def counter_set_entry(counter_set: CounterSet) -> Object:
    faults = list(_counter_faults(counter_set.counters))
    if not is_dns_label(counter_set.name):
        faults.append(("its name is not a DNS label", f"use {_LABEL_RULE}"))
    if faults:
        raise DriverError(f"counter set {counter_set.name!r}: {faults[0][0]}", faults[0][1])
    counters = {name: {"value": str(value)} for name, value in counter_set.counters.items()}
    return {"name": counter_set.name, "counters": counters}


def _typed(value: Attribute) -> Object:
    if not isinstance(value, Scalar):
        items = [_typed(item).popitem() for item in value]
        return {f"{items[0][0]}s": [item for _, item in items]}
    if isinstance(value, Version):
        return {"version": value.value}
    if isinstance(value, bool):
        return {"bool": value}
    return {"int": int(value)} if isinstance(value, int) else {"string": str.__str__(value)}


def _value_faults(attributes: Object, capacity: Object, minor: int) -> Iterator[tuple[str, str]]:
    if (count := len(attributes) + len(capacity)) > _MAX_ATTRIBUTES:
        yield (
            f"it has {count} attributes and capacities, `id` and `resource` included",
            f"keep to {_MAX_ATTRIBUTES}",
        )
    for key in (*attributes, *capacity):
        domain, slash, identifier = key.rpartition("/")
        good_domain = not slash or (len(domain) <= 63 and is_dns_subdomain(domain.lower()))
        if not (good_domain and _IDENTIFIER.fullmatch(identifier)):
            yield (
                f"{key!r} cannot name an attribute or capacity",
                "use at most 32 letters, digits and '_', after an optional 'domain/'",
            )
    values = [
        (key, kind, item)
        for key, typed in attributes.items()
        for kind, value in typed.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    if len(values) > _MAX_VALUES:
        yield f"its attributes have {len(values)} values", f"keep to {_MAX_VALUES}"
    for key, kind, value in values:
        if isinstance(value, str) and (size := len(value.encode())) > _MAX_VALUE_BYTES:
            yield f"attribute {key!r} has {size} bytes", f"keep to {_MAX_VALUE_BYTES}"
        elif (isinstance(value, int) and not -(2**63) <= value < 2**63) or (
            kind.startswith("version") and minor in VERSIONS_FIT_64_BITS and _overflows(str(value))
        ):
            yield f"attribute {key!r} does not fit in 64 bits", "make it a string"
    if minor not in HAS_LIST_ATTRIBUTES and has_lists({"attributes": attributes}):
        yield "an attribute is a list", f"give one value, or run 1.{HAS_LIST_ATTRIBUTES.start}"
    for key, fields in capacity.items():
        yield from _quantity_faults(f"capacity {key!r}", fields.get("value"))


def _overflows(version: str) -> bool:
    parts = version.partition("+")[0].replace("-", ".", 1).split(".")
    return any(part.isdecimal() and int(part) >= 2**64 for part in parts)


def _field_faults(known: _KnownFields, minor: int) -> Iterator[tuple[str, str]]:
    separate, more_taints = minor in SEPARATES_COUNTER_SETS, minor in MORE_TAINTS
    consumed = [len(use.counters) for use in known.consumes_counters]
    for what, count, limit in (
        ("taints", len(known.taints), 16 if more_taints else 4),
        ("bindingConditions", len(known.binding_conditions), 4),
        ("bindingFailureConditions", len(known.binding_failure_conditions), 4),
        ("consumesCounters", len(consumed), 2 if separate else MAX_COUNTERS),
        ("consumed counters", 0 if separate else sum(consumed), MAX_COUNTERS),
    ):
        if count > limit:
            yield f"it has {count} {what}", f"keep to {limit}"
    effects = ("NoSchedule", "NoExecute", "None") if more_taints else ("NoSchedule", "NoExecute")
    for taint in known.taints:
        if taint.effect not in effects:
            yield f"a taint has the effect {taint.effect!r}", f"use one of {effects}"
    if bool(known.binding_conditions) != bool(known.binding_failure_conditions):
        yield "it has only one kind of binding conditions", "set both kinds, or neither"
    has_policy = any("requestPolicy" in fields for fields in known.capacity.values())
    if has_policy and not known.allow_multiple_allocations:
        yield "a capacity has a requestPolicy", "set allowMultipleAllocations too"
    for use in known.consumes_counters:
        yield from _counter_faults({name: amount.value for name, amount in use.counters.items()})


def _counter_faults(counters: Mapping[str, str | int]) -> Iterator[tuple[str, str]]:
    if not 1 <= len(counters) <= MAX_COUNTERS:
        yield f"it lists {len(counters)} counters", f"list 1 to {MAX_COUNTERS}"
    for name, value in counters.items():
        if not is_dns_label(name):
            yield f"{name!r} cannot name a counter", f"use {_LABEL_RULE}"
        yield from _quantity_faults(f"counter {name!r}", value)


def _quantity_faults(what: str, value: object) -> Iterator[tuple[str, str]]:
    try:
        parse_quantity(value)
    except ValueError:
        yield f"{what} is {value!r}", "give it a quantity such as 8, '80Gi' or '500m'"
