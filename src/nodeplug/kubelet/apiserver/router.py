"""Reads an HTTP request as a call of the Kubernetes API, answers it and logs it.

Nothing here waits, so each call is atomic. A watch is answered with a stream that follows the
store's history, and so needs no queue. The discovery documents tell clients what is served.
"""

import asyncio
import contextlib
import dataclasses
import hmac
import itertools
import json
import re
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec
import yaml

from nodeplug._lib.host import text, yaml_loader
from nodeplug._lib.kube import opaque
from nodeplug._lib.kube.conversion import from_v1
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object
from nodeplug.kubelet.apiserver import codec
from nodeplug.kubelet.apiserver.codec import Canonicalizer
from nodeplug.kubelet.apiserver.http import MAX_BODY, HttpRequest, Response
from nodeplug.kubelet.apiserver.registry import (
    ObjectRegistry,
    ObjectSelector,
    Store,
    json_patch,
    merge_patch,
    server_side_apply,
    strategic_patch,
)
from nodeplug.kubelet.apiserver.schema import (
    CLAIM,
    PLAIN,
    Features,
    Kind,
    not_served,
    refusal,
    schema,
    status_object,
)

_PATH = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/(?P<version>[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+)(?P<status>/status)?)?"
)
_COLLECTION_VERBS = {"GET": "list", "POST": "create", "DELETE": "deletecollection"}
_OBJECT_VERBS = {"GET": "get", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_DEFAULT_SECONDS = 1800
_VERBS = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"]
# Clients that are generated from the OpenAPI document insist on these, even if they are empty.
_BUILD_FIELDS = ["buildDate", "compiler", "gitCommit", "gitTreeState", "goVersion", "platform"]
_LOG_LENGTH = 10_000
_LOGGED_TEXT = 2000
_MAX_WARNINGS = 20
_PATCHES: dict[str, Callable[[Object, object], object]] = {
    "application/merge-patch+json": merge_patch,
    "application/strategic-merge-patch+json": strategic_patch,
    "application/json-patch+json": json_patch,
}
_APPLY = "application/apply-patch+yaml"


@dataclass(frozen=True)
class Call:
    verb: str
    kind: Kind
    version: str
    minor: int
    namespace: str
    name: str
    status: bool  # the status subresource
    query: dict[str, str]
    accept: str

    @classmethod
    def parse(
        cls, method: str, path: str, query: dict[str, str], accept: str, release: Features
    ) -> "Call":
        if not (match := _PATH.fullmatch(path)):
            raise not_served()
        group, version, namespace, plural, name, status = match.groups("")
        named = (k for k in release.kinds if (k.group, k.plural) == (group, plural))
        kind = next((k for k in named if version in release.versions(k)), None)
        # `kubectl describe node` goes on after this, but not after 404.
        if kind is None and path == "/api/v1/pods":
            raise refusal(403, "pods is forbidden: the embedded API server has no pods")
        if kind is None or (status and not kind.has_status):
            raise not_served()
        verb = (_OBJECT_VERBS if name else _COLLECTION_VERBS).get(method)
        if verb is None or (status and verb == "delete"):
            raise refusal(405, "the server does not allow this method on the requested resource")
        if bool(namespace) != kind.namespaced and (namespace or verb != "list"):
            raise not_served()
        if verb == "list" and is_true(query.get("watch")):
            verb = "watch"
        return cls(verb, kind, version, release.minor, namespace, name, bool(status), query, accept)

    @property
    def selector(self) -> ObjectSelector:
        fields, labels = self.query.get("fieldSelector", ""), self.query.get("labelSelector", "")
        return ObjectSelector(self.kind, self.minor, self.namespace, fields, labels)

    @property
    def in_protobuf(self) -> bool:
        """Whether the answer is. Only a single claim can be, for the sake of its bytes."""
        preferred = self.accept.partition(",")[0].strip()
        single = self.verb in ("get", "create", "update", "patch")
        return preferred == codec.MEDIA_TYPE and single and self.kind is CLAIM

    def number(self, parameter: str) -> int:
        value = self.query.get(parameter, "0")
        if not re.fullmatch(r"[0-9]{1,18}", value):
            raise refusal(400, f"{parameter} must be a number, not {value!r}")
        return int(value)

    def present(self, item: Object) -> Object:
        """A stored object for JSON, in the version that the client asked for."""
        return self.in_version(codec.as_json(item) if self.kind.has_opaque else item)

    def in_version(self, item: Object) -> Object:
        return item if self.version == self.kind.version else from_v1(item, self.version)

    def decode(self, body: bytes, media_type: str, message: str) -> Any:
        if media_type == codec.MEDIA_TYPE and message != PLAIN:
            return codec.decode(body, message, schema(self.version, self.minor))
        if media_type not in ("", "application/json", "application/yaml"):
            raise refusal(415, f"the body of the request was in an unknown format: {media_type}")
        return decode_text(body, media_type, raw=self.kind.has_opaque)


def is_true(parameter: str | None) -> bool:
    return parameter is not None and parameter.lower() not in ("0", "false")


def decode_text(body: bytes, media_type: str, *, raw: bool) -> Any:
    """raw: opaque values keep the bytes that were sent."""
    try:
        if media_type.endswith("yaml") and not body.lstrip().startswith(b"{"):
            # An alias repeats its anchor, so a small document could grow without bound.
            if any(isinstance(e, yaml.AliasEvent) for e in yaml_loader.events(text.decode(body))):
                raise ValueError("YAML aliases are not supported")
            return msgspec.json.decode(msgspec.json.encode(yaml_loader.load(body)))
        if not body.lstrip().startswith(b"{"):
            return msgspec.json.decode(body)
        decoded = opaque.decode(body, raw=raw)
        msgspec.json.encode(decoded)  # refuses half a surrogate pair, which no reply could hold
        return decoded
    except (ValueError, TypeError, RecursionError, yaml.YAMLError, msgspec.MsgspecError) as error:
        raise refusal(400, f"cannot decode the body: {error}") from None


@dataclass(eq=False)
class _Watch:
    call: Call
    selector: ObjectSelector
    revision: int
    drops: int  # how many times watches had been dropped when this one was asked for
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Watches:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: set[_Watch] = set()
        self._drops = 0

    def __len__(self) -> int:
        return len(self._open)

    def wake(self) -> None:
        for watch in self._open:
            watch.changed.set()

    def drop(self) -> None:
        self._drops += 1
        self.wake()

    def open(self, call: Call) -> AsyncGenerator[bytes, None]:
        """The stream of events. A bad request is refused here, before anything is sent."""
        watch = _Watch(call, call.selector, call.number("resourceVersion"), self._drops)
        seconds = call.number("timeoutSeconds") or _DEFAULT_SECONDS
        wants_initial = call.query.get("sendInitialEvents")
        first = []
        if is_true(wants_initial) or (wants_initial is None and not watch.revision):
            first = [_event("ADDED", call.present(o)) for o in self._store.select(watch.selector)]
        if is_true(wants_initial) or not watch.revision:
            watch.revision = self._store.revision
        if is_true(wants_initial):
            first.append(_event("BOOKMARK", _end_of_initial_events(call, watch.revision)))
        return self._stream(watch, b"".join(first), seconds)

    async def _stream(
        self, watch: _Watch, first: bytes, seconds: int
    ) -> AsyncGenerator[bytes, None]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        self._open.add(watch)
        try:
            yield first
            while watch.drops == self._drops and loop.time() < deadline:
                watch.changed.clear()
                writes = self._store.writes_since(watch.revision)
                watch.revision = self._store.revision
                for write in writes:
                    if type_ := write.seen_through(watch.selector):
                        yield _event(type_, watch.call.present(write.new))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await watch.changed.wait()
        except ApiError as error:
            yield _event("ERROR", status_object(error))
        finally:
            self._open.discard(watch)


def _event(type_: str, item: Object) -> bytes:
    return msgspec.json.encode({"type": type_, "object": item}) + b"\n"


def _end_of_initial_events(call: Call, revision: int) -> Object:
    return {
        "apiVersion": call.kind.api_version(call.version),
        "kind": call.kind.name,
        "metadata": {
            "resourceVersion": str(revision),
            "annotations": {"k8s.io/initial-events-end": "true"},
        },
    }


def documents(release: Features) -> dict[str, Object]:
    """Each document by its path."""
    minor = release.minor
    groups = _groups(release)
    index: Object = {}
    result: dict[str, Object] = {
        "/version": {
            "major": "1",
            "minor": str(minor),
            "gitVersion": f"v1.{minor}.0+nodeplug",
            **dict.fromkeys(_BUILD_FIELDS, ""),
        },
        "/api": {"kind": "APIVersions", "versions": ["v1"], "serverAddressByClientCIDRs": []},
        "/apis": {"kind": "APIGroupList", "apiVersion": "v1", "groups": groups},
        "/openapi/v3": {"paths": index},
    }
    for group in groups:
        result[f"/apis/{group['name']}"] = {"kind": "APIGroup", "apiVersion": "v1", **group}
    for kind in release.kinds:
        for version in release.versions(kind):
            api_version = kind.api_version(version)
            root = f"/apis/{api_version}" if kind.group else "/api/v1"
            listing = {"kind": "APIResourceList", "groupVersion": api_version, "resources": []}
            result.setdefault(root, listing)["resources"] += _resources(kind)

            index[root[1:]] = {"serverRelativeURL": f"/openapi/v3{root}"}
            info = {"title": "Kubernetes", "version": version}
            openapi = {"openapi": "3.0.0", "info": info, "paths": {}}
            paths = result.setdefault(f"/openapi/v3{root}", openapi)["paths"]
            paths[f"{root}/{kind.plural}/{{name}}"] = {"patch": _patch_operation(kind, version)}
    return result


def _groups(release: Features) -> list[Object]:
    served: dict[str, dict[str, Object]] = {}
    for kind in release.kinds:
        for version in release.versions(kind) if kind.group else ():
            entry = {"groupVersion": kind.api_version(version), "version": version}
            served.setdefault(kind.group, {})[version] = entry
    listed = {name: list(versions.values()) for name, versions in served.items()}
    return [{"name": n, "versions": v, "preferredVersion": v[0]} for n, v in listed.items()]


def _resources(kind: Kind) -> list[Object]:
    common = {"kind": kind.name, "namespaced": kind.namespaced}
    main = {"name": kind.plural, "singularName": kind.name.lower(), "verbs": _VERBS}
    status = {
        "name": f"{kind.plural}/status",
        "singularName": "",
        "verbs": ["get", "patch", "update"],
    }
    return [common | main, common | status] if kind.has_status else [common | main]


def _patch_operation(kind: Kind, version: str) -> Object:
    """Just enough for `kubectl apply` to leave validation to us, and to need no schemas."""
    return {
        "x-kubernetes-group-version-kind": {
            "group": kind.group,
            "version": version,
            "kind": kind.name,
        },
        "parameters": [{"name": "fieldValidation", "in": "query", "schema": {"type": "string"}}],
        "requestBody": {"content": {"application/merge-patch+json": {}}},
    }


@dataclass(frozen=True)
class LoggedRequest:
    """An HTTP request and its outcome. `verb`, `kind` and `name` are empty where it has none."""

    number: int
    time: float
    method: str
    path: str
    query: str
    verb: str
    kind: str
    name: str
    code: int
    message: str
    user_agent: str

    @property
    def is_write(self) -> bool:
        return self.method in ("POST", "PUT", "PATCH", "DELETE")


class Router:
    def __init__(self, registry: ObjectRegistry, watches: Watches, token: str) -> None:
        self.log: deque[LoggedRequest] = deque(maxlen=_LOG_LENGTH)
        self._registry = registry
        self._watches = watches
        self._token = token.encode()
        self._documents = documents(registry.release)
        self._numbers = itertools.count(1)
        self._applied: dict[str, dict[tuple[str, bool], Object]] = {}  # by UID, then by manager

    def rediscover(self) -> None:
        """Take note of kinds that were added."""
        self._documents = documents(self._registry.release)

    def forget(self, item: Object) -> None:
        """Drop what is remembered about an object that was deleted."""
        self._applied.pop(item["metadata"]["uid"], None)

    def respond(self, request: HttpRequest) -> Response:
        path, _, query = request.target.partition("?")
        path, call, message = unquote(path).rstrip("/"), None, ""
        try:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token.encode(), self._token):
                raise refusal(401, "Unauthorized")
            if request.method != "GET" or not (response := self._fixed_reply(path)):
                parameters = dict(parse_qsl(query))
                accept, release = request.headers.get("accept", "*/*"), self._registry.release
                call = Call.parse(request.method, path, parameters, accept, release)
                response = self._perform(call, request)
        except ApiError as error:
            response, message = _refused(call, error), error.message
        self.log.append(
            LoggedRequest(
                number=next(self._numbers),
                time=time.monotonic(),
                method=request.method[:_LOGGED_TEXT],
                path=path[:_LOGGED_TEXT],
                query=unquote(query[:_LOGGED_TEXT]),
                verb=call.verb if call else "",
                kind=call.kind.name if call else "",
                name=call.name[:_LOGGED_TEXT] if call else "",
                code=response.status,
                message=message[:_LOGGED_TEXT],
                user_agent=request.headers.get("user-agent", "")[:_LOGGED_TEXT],
            )
        )
        return response

    def _fixed_reply(self, path: str) -> Response | None:
        if path in ("/healthz", "/livez", "/readyz"):
            return Response(200, b"ok", "text/plain")
        # Every namespace exists. kubectl asks, to explain why an object was not found.
        if match := re.fullmatch(r"/api/v1/namespaces/([^/]+)", path):
            return _json({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": match[1]}})
        return _json(self._documents[path]) if path in self._documents else None

    def _perform(self, call: Call, request: HttpRequest) -> Response:
        if not (call.in_protobuf or re.search(r"application/json|\*/\*", call.accept)):
            raise refusal(406, "only the following media types are accepted: application/json")
        if request.body is None:
            raise refusal(413, f"Request entity too large: limit is {MAX_BODY}")
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        registry = dataclasses.replace(self._registry, dry_run="dryRun" in call.query)
        try:
            match call.verb:
                case "watch":
                    return Response(200, self._watches.open(call))
                case "list":
                    return self._listing(call, registry.store.select(call.selector))
                case "get":
                    return _object(call, registry.get(call.kind, call.namespace, call.name))
                case "create" | "update":
                    body = call.decode(request.body, media_type, call.kind.message)
                    return _save(registry, call, body, create=call.verb == "create")[0]
                case "patch":
                    return self._patch(registry, call, request.body, media_type)
                case _:
                    return self._delete(registry, call, request.body, media_type)
        except RecursionError:
            raise refusal(400, "the body is nested too deeply") from None

    def _listing(self, call: Call, items: list[Object]) -> Response:
        return _json(
            {
                "apiVersion": call.kind.api_version(call.version),
                "kind": f"{call.kind.name}List",
                "metadata": {"resourceVersion": str(self._registry.store.revision)},
                "items": [call.present(item) for item in items],
            }
        )

    def _patch(
        self, registry: ObjectRegistry, call: Call, body: bytes, media_type: str
    ) -> Response:
        if media_type not in (*_PATCHES, _APPLY):
            raise refusal(415, f"a patch must be one of {', '.join([*_PATCHES, _APPLY])}")
        patch = decode_text(body, media_type, raw=False)
        if media_type == _APPLY:
            return self._apply(registry, call, patch)
        # A patch is applied to the JSON of the object, so it respells what it does not touch.
        current = call.present(registry.get(call.kind, call.namespace, call.name))
        patched = _PATCHES[media_type](codec.as_python(current), patch)
        return _save(registry, call, patched, create=False)[0]

    def _apply(self, registry: ObjectRegistry, call: Call, applied: Object) -> Response:
        if "fieldManager" not in call.query:
            raise refusal(422, "fieldManager: Required value: is required for apply patch")
        manager = (call.query["fieldManager"], call.status)
        body = applied
        if current := registry.store.get(call.kind, call.namespace, call.name):
            previous = self._applied.get(current["metadata"]["uid"], {}).get(manager, {})
            body = server_side_apply(codec.as_python(call.present(current)), previous, applied)
        response, saved = _save(registry, call, body, create=not current and not call.status)
        if not registry.dry_run and registry.store.get(call.kind, call.namespace, call.name):
            self._applied.setdefault(saved["metadata"]["uid"], {})[manager] = applied
        return response

    def _delete(
        self, registry: ObjectRegistry, call: Call, body: bytes, media_type: str
    ) -> Response:
        sent = call.decode(body, media_type, "DeleteOptions") if body else {}
        options = Canonicalizer(schema("v1"), {}).message(sent, "DeleteOptions")
        if "dryRun" in options:
            registry = dataclasses.replace(registry, dry_run=True)
        if call.name:
            item = registry.get(call.kind, call.namespace, call.name)
            return _json(call.present(registry.delete(call.kind, item, options["preconditions"])))
        items = registry.store.select(call.selector)
        return self._listing(call, [registry.delete(call.kind, item, {}) for item in items])


def _save(
    registry: ObjectRegistry, call: Call, body: object, *, create: bool
) -> tuple[Response, Object]:
    item, unknown = registry.read(call.kind, body, call.version)
    complaints = [f'unknown field "{path[:200]}"' for path in unknown[:_MAX_WARNINGS]]
    strictness = call.query.get("fieldValidation", "Warn")
    if complaints and strictness == "Strict":
        raise refusal(400, f"strict decoding error: {', '.join(complaints)}")
    meta = item["metadata"]
    if call.namespace and meta.setdefault("namespace", call.namespace) != call.namespace:
        raise refusal(400, "the namespace of the object does not match the one on the URL")
    if call.name and meta.get("name") != call.name:
        raise refusal(400, "the name of the object does not match the name on the URL")
    if create:
        saved = registry.create(call.kind, item)
    else:
        saved = registry.update(call.kind, item, status=call.status)
    warnings = [f"299 - {json.dumps(text)}" for text in complaints if strictness != "Ignore"]
    return _object(call, saved, 201 if create else 200, warnings), saved


def _object(call: Call, item: Object, status: int = 200, warnings: Sequence[str] = ()) -> Response:
    if not call.in_protobuf:
        return _json(call.present(item), status, warnings)
    fields = schema(call.version, call.minor)
    body = codec.encode(call.in_version(item), call.kind.message, fields)
    return Response(status, body, codec.MEDIA_TYPE, warnings)


def _refused(call: Call | None, error: ApiError) -> Response:
    if not (call and call.in_protobuf):
        return _json(status_object(error), error.status)
    body = codec.encode(status_object(error), "Status", schema(call.version))
    return Response(error.status, body, codec.MEDIA_TYPE)


def _json(value: object, status: int = 200, warnings: Sequence[str] = ()) -> Response:
    return Response(status, msgspec.json.encode(value), warnings=warnings)
