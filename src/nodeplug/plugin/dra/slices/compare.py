"""Compare slices by meaning: the API server respells quantities, and adds and drops fields."""

import contextlib
from collections.abc import Iterator
from typing import Any

from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.quantity import parse_quantity

_QUANTITIES_BELOW = {"capacity", "counters"}
_GATES = {
    "taints": "DRADeviceTaints",
    "sharedCounters": "DRAPartitionableDevices",
    "consumesCounters": "DRAPartitionableDevices",
    "bindsToNode": "DRADeviceBindingConditions",
    "bindingConditions": "DRADeviceBindingConditions",
    "bindingFailureConditions": "DRADeviceBindingConditions",
    "allowMultipleAllocations": "DRAConsumableCapacity",
    "requestPolicy": "DRAConsumableCapacity",
    "nodeAllocatableResourceMappings": "DRANodeAllocatableResources",
    "nodeAllocatableResources": "DRANodeAllocatableResources",
    "compatibilityGroups": "DRADeviceCompatibilityGroups",
}


def same(ours: Any, theirs: Any, *, quantities: bool = False) -> bool:
    """Whether two parts of a slice mean the same. Empty equals absent."""
    if ours == theirs or (_empty(ours) and _empty(theirs)):
        return True
    if isinstance(ours, dict) and isinstance(theirs, dict):
        keys = ours.keys() | theirs.keys()
        return all(
            same(ours.get(k), theirs.get(k), quantities=_holds_quantities(k, ours, quantities))
            for k in (keys - {"timeAdded"} if "effect" in ours else keys)
        )
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(
            same(a, b, quantities=quantities) for a, b in zip(ours, theirs, strict=True)
        )
    if quantities:
        with contextlib.suppress(ValueError):
            return parse_quantity(ours) == parse_quantity(theirs)
    return False


def dropped_fields(sent: Any, stored: Any) -> Iterator[tuple[str, str | None]]:
    """Each field that the API server left out, with the feature gate that it needs, if known."""
    if sent == stored:
        return
    if isinstance(sent, dict) and isinstance(stored, dict):
        for key, value in sent.items():
            if key in stored:
                yield from dropped_fields(value, stored[key])
            elif value:
                yield key, _GATES.get(key)
    elif isinstance(sent, list) and isinstance(stored, list):
        for ours, theirs in zip(sent, stored, strict=False):
            yield from dropped_fields(ours, theirs)


def has_lists(device: Object) -> bool:
    return any(isinstance(v, list) for each in device["attributes"].values() for v in each.values())


def keep_taint_times(devices: list[Object], stored: dict[str, Object]) -> list[Object]:
    """Carry over when each taint was added, from which tolerations count their seconds."""

    def dated(taint: Object, name: str) -> Object:
        for old in stored.get(name, {}).get("taints") or ():
            if same(taint, old) and old.get("timeAdded"):
                return {"timeAdded": old["timeAdded"], **taint}
        return taint

    return [
        {**d, "taints": [dated(taint, d["name"]) for taint in d["taints"]]} if "taints" in d else d
        for d in devices
    ]


def _empty(value: object) -> bool:
    return value is None or value in ("", [], {})


def _holds_quantities(key: str, parent: Object, inherited: bool) -> bool:
    # Among the attributes, which always include "id", these keys are only names.
    return inherited or (key in _QUANTITIES_BELOW and "id" not in parent)
