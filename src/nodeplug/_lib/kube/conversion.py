"""Convert resource.k8s.io objects between v1 and the beta versions.

v1beta2 has v1's shape. v1beta1 keeps a device's fields under `basic`, and a request's fields on
the request instead of under `exactly`. Fields that we do not know move with the others.
"""

from collections.abc import Callable

from nodeplug._lib.kube.objects import Object

GROUP = "resource.k8s.io"
VERSIONS = ("v1", "v1beta2", "v1beta1")  # best first

_DEVICES = {"ResourceSlice": ("spec", "devices")}
_REQUESTS = {
    "ResourceClaim": ("spec", "devices", "requests"),
    "ResourceClaimTemplate": ("spec", "spec", "devices", "requests"),
}


def to_v1(obj: Object) -> Object:
    if obj.get("apiVersion") == f"{GROUP}/v1beta1":
        obj = _convert(obj, lambda d: _unwrap(d, "basic"), lambda r: _wrap(r, "exactly"))
    return {**obj, "apiVersion": f"{GROUP}/v1"}


def from_v1(obj: Object, version: str) -> Object:
    if version == "v1beta1":
        # v1beta1 requires `basic`, even if it is empty.
        obj = _convert(
            obj, lambda d: {"basic": {}, **_wrap(d, "basic")}, lambda r: _unwrap(r, "exactly")
        )
    return {**obj, "apiVersion": f"{GROUP}/{version}"}


def _convert(
    obj: Object, device: Callable[[Object], Object], request: Callable[[Object], Object]
) -> Object:
    kind = obj.get("kind")
    for paths, change in ((_DEVICES, device), (_REQUESTS, request)):
        if isinstance(kind, str) and kind in paths:
            obj = _map_at(obj, paths[kind], change)
    return obj


def _map_at(obj: Object, path: tuple[str, ...], change: Callable[[Object], Object]) -> Object:
    """Copy `obj` with the list at `path` changed. What has another shape is left to validation."""
    value = obj.get(path[0])
    if path[1:] and isinstance(value, dict):
        return {**obj, path[0]: _map_at(value, path[1:], change)}
    if not path[1:] and isinstance(value, list):
        return {**obj, path[0]: [change(i) if isinstance(i, dict) else i for i in value]}
    return obj


def _wrap(item: Object, key: str) -> Object:
    if item.get("firstAvailable"):  # v1beta1 sends an empty deviceClassName beside it
        return {name: value for name, value in item.items() if value != ""}
    inner = {name: value for name, value in item.items() if name != "name"}
    outer = {name: value for name, value in item.items() if name == "name"}
    return {**outer, key: inner} if inner else outer


def _unwrap(item: Object, key: str) -> Object:
    inner = item.get(key)
    outer = {name: value for name, value in item.items() if name != key}
    return {**outer, **inner} if isinstance(inner, dict) else outer
