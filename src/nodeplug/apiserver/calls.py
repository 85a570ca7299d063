"""Reads an HTTP request as a call of the Kubernetes API."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec
import yaml

from nodeplug.apiserver import protobuf, spelling
from nodeplug.apiserver.kinds import CLAIM, PLAIN, Features, Kind
from nodeplug.apiserver.refusals import not_served, refusal
from nodeplug.apiserver.schema import schema
from nodeplug.apiserver.selectors import ObjectSelector
from nodeplug.host import text, yaml_loader
from nodeplug.kube import opaque
from nodeplug.kube.conversion import from_v1
from nodeplug.kube.objects import Object

_PATH = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/(?P<version>[^/]+)(?:/namespaces/(?P<namespace>[^/]+))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+)(?P<status>/status)?)?"
)
_COLLECTION_VERBS = {"GET": "list", "POST": "create", "DELETE": "deletecollection"}
_OBJECT_VERBS = {"GET": "get", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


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
        return preferred == protobuf.MEDIA_TYPE and single and self.kind is CLAIM

    def number(self, parameter: str) -> int:
        value = self.query.get(parameter, "0")
        if not re.fullmatch(r"[0-9]{1,18}", value):
            raise refusal(400, f"{parameter} must be a number, not {value!r}")
        return int(value)

    def present(self, item: Object) -> Object:
        """A stored object for JSON, in the version that the client asked for."""
        return self.in_version(spelling.as_json(item) if self.kind.has_opaque else item)

    def in_version(self, item: Object) -> Object:
        return item if self.version == self.kind.version else from_v1(item, self.version)

    def decode(self, body: bytes, media_type: str, message: str) -> Any:
        if media_type == protobuf.MEDIA_TYPE and message != PLAIN:
            return protobuf.decode(body, message, schema(self.version, self.minor))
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
