"""The objects, and what selecting, creating, updating, deleting and patching them mean.

A stored object is never changed, only replaced. So the store's recent history is a list of writes
that share their objects, and each watch can follow it at its own pace. The registry adds defaults,
preconditions, validation and finalizers. No kind of patch changes its arguments.
"""

import copy
import itertools
import random
import re
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jsonpatch

from nodeplug._lib.kube.conversion import to_v1
from nodeplug._lib.kube.objects import Object, at
from nodeplug._lib.kube.releases import SELECTS_SLICES_BY_POOL
from nodeplug.kubelet.apiserver import validation
from nodeplug.kubelet.apiserver.codec import Canonicalizer, timestamp
from nodeplug.kubelet.apiserver.schema import (
    CLAIM,
    CLASS,
    PLAIN,
    SLICE,
    Features,
    Kind,
    conflict,
    invalid,
    refusal,
    schema,
)
from nodeplug.kubelet.apiserver.validation import slice_problems

_FIELD = re.compile(r"([^!=]*)(!=|==|=)(.*)")
_LABEL = re.compile(
    r"(?:!\s*(?P<absent>[\w./-]+)|(?P<key>[\w./-]+)"
    r"(?:\s*(?P<sign>!=|==|=)\s*(?P<value>[\w.-]*)|\s+(?P<word>in|notin)\s*\((?P<set>[^()]*)\))?)"
    r"\s*(?:,\s*|\Z)"
)
_HISTORY = 1000
_Key = tuple[str, str]  # an API version and a kind, or a namespace and a name
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_SERVER_OWNED = ("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp")
_names = random.SystemRandom()  # a test that seeds `random` must not get the same name twice
_Path = tuple[str, ...]
# The lists that are merged item by item, and the fields that identify an item (none: its value).
_MERGE_KEYS: dict[_Path, tuple[str, ...]] = {
    ("metadata", "finalizers"): (),
    ("metadata", "ownerReferences"): ("uid",),
    ("status", "addresses"): ("type",),
    ("status", "conditions"): ("type",),
    ("status", "reservedFor"): ("uid",),
    ("status", "devices"): ("driver", "pool", "device", "shareID"),
    ("status", "devices", "conditions"): ("type",),
}
_DELETE_FROM_LIST = "$deleteFromPrimitiveList/"
_VERBS = ("add", "remove", "replace", "move", "copy", "test")
_MAX_OPERATIONS = 1000
_MAX_COPIED = 3 * 2**20
_MISFITS = (jsonpatch.JsonPatchException, jsonpatch.JsonPointerException)


@dataclass(frozen=True)
class _Requirement:
    path: tuple[str, ...]
    values: frozenset[str] | None  # None: any value will do
    negated: bool = False
    default: str | None = None

    def matches(self, item: Object) -> bool:
        value = self.default if (stored := at(item, *self.path)) is None else stored
        found = value is not None if self.values is None else value in self.values
        return found != self.negated


class ObjectSelector:
    def __init__(
        self, kind: Kind, minor: int, namespace: str | None, fields: str = "", labels: str = ""
    ) -> None:
        self.kind = kind
        self._requirements = [_field(kind, minor, term) for term in fields.split(",") if term]
        self._requirements += _labels(labels.strip())
        if namespace and kind.namespaced:
            self._requirements.append(_field(kind, minor, f"metadata.namespace={namespace}"))

    def matches(self, item: Object | None) -> bool:
        return (
            item is not None
            and item["kind"] == self.kind.name
            and item["apiVersion"] == self.kind.api_version()
            and all(requirement.matches(item) for requirement in self._requirements)
        )


def _field(kind: Kind, minor: int, term: str) -> _Requirement:
    if not (match := _FIELD.fullmatch(term)):
        raise refusal(400, f"invalid selector: can't understand '{term}'")
    name, sign, value = match.groups()
    too_early = name == "spec.pool.name" and minor not in SELECTS_SLICES_BY_POOL
    if too_early or name not in kind.selectable:
        raise refusal(400, f"field label not supported for {kind.name}: {name}")
    return _Requirement(tuple(name.split(".")), frozenset([value]), sign == "!=", default="")


def _labels(text: str) -> list[_Requirement]:
    requirements, position = [], 0
    while position < len(text):
        if not (match := _LABEL.match(text, position)):
            raise refusal(400, f"unable to parse requirement: '{text[position:]}'")
        position = match.end()
        listed = match["value"] if match["sign"] else match["set"]
        requirements.append(
            _Requirement(
                ("metadata", "labels", match["absent"] or match["key"]),
                None if listed is None else frozenset(map(str.strip, listed.split(","))),
                bool(match["absent"]) or match["sign"] == "!=" or match["word"] == "notin",
            )
        )
    return requirements


@dataclass(frozen=True)
class Write:
    old: Object | None  # None: created
    new: Object  # for a deletion, the last state
    deleted: bool

    @property
    def type(self) -> str:
        return "DELETED" if self.deleted else "MODIFIED" if self.old else "ADDED"

    def seen_through(self, selector: ObjectSelector) -> str | None:
        """The event for a watch, to which leaving its selection looks like deletion."""
        was, now = selector.matches(self.old), not self.deleted and selector.matches(self.new)
        return ("MODIFIED" if was else "ADDED") if now else "DELETED" if was else None


class Store:
    def __init__(self, on_write: Callable[[Write], None]) -> None:
        self.revision = 1
        self._on_write = on_write
        self._objects: dict[_Key, dict[_Key, Object]] = defaultdict(dict)
        self._history: deque[Write] = deque(maxlen=_HISTORY)

    def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        return self._objects[kind.api_version(), kind.name].get((namespace, name))

    def select(self, selector: ObjectSelector) -> list[Object]:
        objects = self._objects[selector.kind.api_version(), selector.kind.name]
        return [objects[key] for key in sorted(objects) if selector.matches(objects[key])]

    def write(self, item: Object, *, delete: bool = False) -> Object:
        self.revision += 1
        meta = item["metadata"] | {"resourceVersion": str(self.revision)}
        item = item | {"metadata": meta}
        objects = self._objects[item["apiVersion"], item["kind"]]
        key = (meta.get("namespace", ""), meta["name"])
        write = Write(objects.pop(key, None), item, delete)
        if not delete:
            objects[key] = item
        self._history.append(write)
        self._on_write(write)
        return item

    def writes_since(self, revision: int) -> list[Write]:
        missed = self.revision - revision
        if not 0 <= missed <= len(self._history):
            raise refusal(410, f"too old resource version: {revision} ({self.revision})")
        return list(itertools.islice(reversed(self._history), missed))[::-1]

    def forget_history(self) -> None:
        self.revision += 1
        self._history.clear()


@dataclass(frozen=True)
class ObjectRegistry:
    """Takes objects that came through `read`, and returns stored ones: do not change them."""

    store: Store
    release: Features
    dry_run: bool = False
    dropped_device_fields: set[str] = field(default_factory=set)
    gated_fields: dict[str, str] = field(default_factory=dict)

    def read(self, kind: Kind, body: object, version: str = "v1") -> tuple[Object, list[str]]:
        """A canonical v1 copy of a body, and the paths of the unknown fields that were dropped."""
        reader = Canonicalizer(schema(version, self.release.minor), self._gates(kind))
        item = reader.plain(body) if kind.schema == PLAIN else reader.message(body, kind.message)
        if kind is SLICE:
            for path, gate in reader.gated.items():
                self.gated_fields[path.rpartition(".")[2]] = gate
        for key, expected in (("apiVersion", kind.api_version(version)), ("kind", kind.name)):
            if item.setdefault(key, expected) != expected:
                raise refusal(400, f"the {key} in the data ({item[key]}) is not {expected}")
        item["metadata"].pop("managedFields", None)
        if not kind.namespaced:
            item["metadata"].pop("namespace", None)
        item = to_v1(item) if kind.is_dra else item
        for device in item["spec"].get("devices", ()) if kind is SLICE else ():
            for name in self.dropped_device_fields:
                device.pop(name, None)
        _set_defaults(kind, item)
        return item, reader.unknown

    def _gates(self, kind: Kind) -> Mapping[str, bool]:
        """A dropped field takes the others of its feature along, or the slice would be invalid."""
        fields = schema("v1", self.release.minor)["Device"]
        dropped = self.dropped_device_fields & fields.keys() if kind is SLICE else ()
        off = {fields[name].gate for name in dropped}
        return {gate: on and gate not in off for gate, on in self.release.gates.items()}

    def get(self, kind: Kind, namespace: str, name: str) -> Object:
        if (item := self.store.get(kind, namespace, name)) is None:
            raise refusal(404, f"{kind.describe(name)} not found")
        return item

    def create(self, kind: Kind, item: Object) -> Object:
        if "resourceVersion" in item["metadata"]:
            raise refusal(500, "resourceVersion should not be set on objects to be created")
        meta = _client_owned(item) | {"uid": str(uuid.uuid4()), "creationTimestamp": timestamp()}
        namespace = meta.get("namespace", "")
        while "name" not in meta and "generateName" in meta:
            name = meta["generateName"][:58] + "".join(_names.choices(_NAME_LETTERS, k=5))
            if not self.store.get(kind, namespace, name):
                meta["name"] = name
        if kind.counts_generations:
            meta["generation"] = 1
        item = item | {"metadata": meta} | ({"status": {}} if kind is CLAIM else {})
        self._validate(kind, item, None)
        if self.store.get(kind, namespace, meta["name"]):
            raise refusal(409, f"{kind.describe(meta['name'])} already exists", "AlreadyExists")
        return self._write(item)

    def update(self, kind: Kind, item: Object, *, status: bool = False) -> Object:
        sent = item["metadata"]
        old = self.get(kind, sent.get("namespace", ""), sent.get("name", ""))
        _check_preconditions(kind, old, sent)
        if status:
            sent_status = _without_deallocated(item.get("status") or {}, old.get("status") or {})
            new = old | {"status": sent_status}
        else:
            kept = {key: value for key, value in old["metadata"].items() if key in _SERVER_OWNED}
            new = item | {"metadata": _client_owned(item) | kept}
            if "status" in old:
                new["status"] = old["status"]
            if kind.counts_generations and new["spec"] != old["spec"]:
                new["metadata"]["generation"] += 1
        self._validate(kind, new, old)
        if new == old:
            return old
        meta = new["metadata"]
        return self._write(new, delete="deletionTimestamp" in meta and "finalizers" not in meta)

    def delete(self, kind: Kind, item: Object, preconditions: Object) -> Object:
        _check_preconditions(kind, item, preconditions)
        meta = item["metadata"]
        if "finalizers" not in meta:
            return self._write(item, delete=True)
        if "deletionTimestamp" in meta:
            return item
        return self._write(item | {"metadata": meta | {"deletionTimestamp": timestamp()}})

    def _write(self, item: Object, *, delete: bool = False) -> Object:
        return item if self.dry_run else self.store.write(item, delete=delete)

    def _validate(self, kind: Kind, new: Object, old: Object | None) -> None:
        if kind.schema == PLAIN and "name" in new["metadata"]:
            return  # each kind has its own rules for names
        problems = list(validation.metadata(new["metadata"]))
        if kind is SLICE:
            problems += slice_problems(new, old, self.release.minor)
        elif kind is CLAIM:
            problems += validation.claim_problems(new, old)
        elif kind is CLASS:
            problems += validation.class_problems(new)
        if problems:
            raise invalid(kind, new["metadata"].get("name", ""), problems)


def _client_owned(item: Object) -> Object:
    return {key: value for key, value in item["metadata"].items() if key not in _SERVER_OWNED}


def _set_defaults(kind: Kind, item: Object) -> None:
    if kind is SLICE:
        for device in item["spec"].get("devices", ()):
            for taint in device.get("taints", ()):
                taint.setdefault("timeAdded", timestamp())
    elif kind is CLAIM:
        for wanted, _ in validation.alternatives(item):
            if wanted.setdefault("allocationMode", "ExactCount") == "ExactCount":
                wanted.setdefault("count", 1)
            for toleration in wanted.get("tolerations", ()):
                toleration.setdefault("operator", "Equal")


def _without_deallocated(status: Object, old: Object) -> Object:
    """Clearing a claim's allocation also clears what drivers reported about its devices."""
    if "allocation" in old and "allocation" not in status:
        return {key: value for key, value in status.items() if key != "devices"}
    return status


def _check_preconditions(kind: Kind, stored: Object, expected: Object) -> None:
    meta = stored["metadata"]
    if expected.get("uid", meta["uid"]) != meta["uid"]:
        why = f"UID in precondition: {expected['uid']}, UID in object meta: {meta['uid']}"
        raise conflict(kind, meta["name"], f"Precondition failed: {why}")
    if expected.get("resourceVersion", meta["resourceVersion"]) != meta["resourceVersion"]:
        why = "the object has been modified; please apply your changes to the latest version"
        raise conflict(kind, meta["name"], f"{why} and try again")


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merge_patch(result.get(key), value)
    return result


def strategic_patch(target: Any, patch: Any, path: _Path = ()) -> Any:
    """A merge patch that also merges the lists whose items have a key."""
    if isinstance(patch, list) and path in _MERGE_KEYS:
        items = _by_key(target, path)
        for key, item in _by_key(patch, path).items():
            if isinstance(item, dict) and item.get("$patch") == "delete":
                items.pop(key, None)
            else:
                items[key] = strategic_patch(items.get(key), item, path)
        return list(items.values())
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) and patch.get("$patch") != "replace" else {}
    for key, value in patch.items():
        if key.startswith(_DELETE_FROM_LIST):
            key = key.removeprefix(_DELETE_FROM_LIST)
            if isinstance(result.get(key), list) and isinstance(value, list):
                result[key] = [item for item in result[key] if item not in value]
        elif value is None:
            result.pop(key, None)
        elif not key.startswith("$"):
            result[key] = strategic_patch(result.get(key), value, (*path, key))
    return result


def server_side_apply(target: Object, previous: Object, applied: Object) -> Any:
    """Take back what this manager applied before, and merge what it applies now.

    Fields have no owners here, so managers never conflict.
    """
    return strategic_patch(_without(target, previous, applied, ()), applied)


def _without(target: Any, previous: Any, applied: Any, path: _Path) -> Any:
    if path in _MERGE_KEYS and isinstance(target, list):
        before, now = _by_key(previous, path), _by_key(applied, path)
        return [
            _without(item, before.get(key), now.get(key), path)
            for key, item in _by_key(target, path).items()
            if key in now or key not in before
        ]
    if not (isinstance(target, dict) and isinstance(previous, dict)):
        return target
    applied = applied if isinstance(applied, dict) else {}
    result = {}
    for key, value in target.items():
        rest = _without(value, previous.get(key), applied.get(key), (*path, key))
        shared = isinstance(value, dict) or (*path, key) in _MERGE_KEYS
        if key in applied or key not in previous or (shared and rest):
            result[key] = rest
    return result


def _by_key(items: Any, path: _Path) -> dict[str, Any]:
    def key(item: Any) -> str:
        return repr([item.get(k) for k in _MERGE_KEYS[path]] if isinstance(item, dict) else item)

    return {key(item): item for item in items} if isinstance(items, list) else {}


def json_patch(target: Object, operations: Any) -> Any:
    """RFC 6902."""
    if not isinstance(operations, list) or len(operations) > _MAX_OPERATIONS:
        raise refusal(400, f"a JSON patch is a list of at most {_MAX_OPERATIONS} operations")
    result, copied = copy.deepcopy(target), 0
    for index, operation in enumerate(copy.deepcopy(operations)):
        try:
            if operation["op"] not in _VERBS:  # the library has more than the RFC
                raise ValueError
            if operation["op"] == "copy":  # as an addition: jsonpatch 1.33 cannot copy the root
                value = jsonpatch.JsonPointer(operation["from"]).resolve(result)
                # Copying an object into itself doubles it each time.
                if (copied := copied + len(repr(value))) > _MAX_COPIED:
                    raise refusal(413, "the JSON patch copies too much")
                operation |= {"op": "add", "value": copy.deepcopy(value)}
            result = jsonpatch.apply_patch(result, [operation], in_place=True)
        except (*_MISFITS, LookupError, TypeError, ValueError, AttributeError):
            raise refusal(422, f"operation {index} of the JSON patch does not apply") from None
    return result
