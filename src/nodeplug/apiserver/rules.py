"""Validation rules that several kinds share. Each yields problems in the API server's wording."""

import json
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any

from nodeplug.kube.objects import Object

Problems = Iterator[str]

_DNS = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_LABEL = re.compile(_DNS)
_SUBDOMAIN = re.compile(rf"{_DNS}(?:\.{_DNS})*")
_WORD = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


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
