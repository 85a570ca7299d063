"""Answers one HTTP request, without waiting for anything, and logs it."""

import dataclasses
import hmac
import itertools
import json
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

import msgspec

from nodeplug.apiserver import discovery, patches, protobuf, spelling
from nodeplug.apiserver.calls import Call, decode_text
from nodeplug.apiserver.canonical import Canonicalizer
from nodeplug.apiserver.http import MAX_BODY, HttpRequest, Response
from nodeplug.apiserver.refusals import refusal, status_object
from nodeplug.apiserver.registry import ObjectRegistry
from nodeplug.apiserver.schema import schema
from nodeplug.apiserver.watches import Watches
from nodeplug.kube.errors import ApiError
from nodeplug.kube.objects import Object

_LOG_LENGTH = 10_000
_LOGGED_TEXT = 2000
_MAX_WARNINGS = 20
_PATCHES: dict[str, Callable[[Object, object], object]] = {
    "application/merge-patch+json": patches.merge_patch,
    "application/strategic-merge-patch+json": patches.strategic_patch,
    "application/json-patch+json": patches.json_patch,
}
_APPLY = "application/apply-patch+yaml"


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
        self._documents = discovery.documents(registry.release)
        self._numbers = itertools.count(1)
        self._applied: dict[str, dict[tuple[str, bool], Object]] = {}  # by UID, then by manager

    def rediscover(self) -> None:
        """Take note of kinds that were added."""
        self._documents = discovery.documents(self._registry.release)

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
        patched = _PATCHES[media_type](spelling.as_python(current), patch)
        return _save(registry, call, patched, create=False)[0]

    def _apply(self, registry: ObjectRegistry, call: Call, applied: Object) -> Response:
        if "fieldManager" not in call.query:
            raise refusal(422, "fieldManager: Required value: is required for apply patch")
        manager = (call.query["fieldManager"], call.status)
        body = applied
        if current := registry.store.get(call.kind, call.namespace, call.name):
            previous = self._applied.get(current["metadata"]["uid"], {}).get(manager, {})
            body = patches.server_side_apply(
                spelling.as_python(call.present(current)), previous, applied
            )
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
    body = protobuf.encode(call.in_version(item), call.kind.message, fields)
    return Response(status, body, protobuf.MEDIA_TYPE, warnings)


def _refused(call: Call | None, error: ApiError) -> Response:
    if not (call and call.in_protobuf):
        return _json(status_object(error), error.status)
    body = protobuf.encode(status_object(error), "Status", schema(call.version))
    return Response(error.status, body, protobuf.MEDIA_TYPE)


def _json(value: object, status: int = 200, warnings: Sequence[str] = ()) -> Response:
    return Response(status, msgspec.json.encode(value), warnings=warnings)
