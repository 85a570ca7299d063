"""The API server that runs inside this process.

Its methods skip HTTP, but pass through the same registry as a client's requests. A user may also
load objects of kinds that it has never heard of, which it then serves as they are.
"""

import base64
import re
import ssl
from collections import deque
from collections.abc import Iterable

from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.manifests import title
from nodeplug._lib.kube.objects import Object, at, list_at
from nodeplug.errors import ConfigError, ServeError
from nodeplug.kubelet.apiserver.base import ApiServer, Change, Objects, namespace_of
from nodeplug.kubelet.apiserver.codec import as_python
from nodeplug.kubelet.apiserver.http import HttpServer
from nodeplug.kubelet.apiserver.registry import (
    ObjectRegistry,
    ObjectSelector,
    Store,
    Write,
    merge_patch,
)
from nodeplug.kubelet.apiserver.router import LoggedRequest, Router, Watches
from nodeplug.kubelet.apiserver.schema import (
    KINDS,
    PLAIN,
    SLICE,
    SUNDRY_KINDS,
    Kind,
    not_served,
    refusal,
)

DEFINITION = "CustomResourceDefinition"
_NAMESPACED = ("Pod", "Secret", "Service", "ServiceAccount", "DaemonSet", "Deployment", "Lease")
_SELECTABLE = ("metadata.name", "metadata.namespace", "spec.nodeName", "status.phase")


class EmbeddedApiServer(ApiServer):
    """Serves what a node's plugins use of the Kubernetes API, and can misbehave on request."""

    def _set_up(self) -> None:
        self._release.added.extend(SUNDRY_KINDS)
        self._store = Store(self._on_write)
        self._registry = ObjectRegistry(self._store, self._release)
        self._watches = Watches(self._store)
        self._router = Router(self._registry, self._watches, self.token)
        self._http = HttpServer(self._router.respond)

    @property
    def requests(self) -> deque[LoggedRequest]:
        """The latest requests that came over HTTP."""
        return self._router.log

    @property
    def watches(self) -> int:
        """How many watches are open."""
        return len(self._watches)

    @property
    def dropped_device_fields(self) -> set[str]:
        """Add a field here to have it dropped from devices, as a feature gate that is off does."""
        return self._registry.dropped_device_fields

    @property
    def gated_fields(self) -> dict[str, str]:
        """The fields that were dropped from slices, each with the feature gate that is off."""
        return dict(self._registry.gated_fields)

    def load(self, objects: Iterable[Object]) -> None:
        """Create objects of any kind, which is then served too. One that exists is patched."""
        for item in sorted(objects, key=lambda item: item["kind"] != DEFINITION):
            try:
                self._load(as_stored(item))
            except ApiError as error:
                raise ConfigError(
                    f"the API server refuses {title(item)}: {error.message}",
                    "correct it, or choose a Kubernetes version that serves it",
                ) from None
        self._router.rediscover()

    def drop_watches(self) -> None:
        """End every watch. It hears of no later change, but can be resumed."""
        self._watches.drop()

    def expire_resource_versions(self) -> None:
        """End every watch, and answer attempts to resume one with 410."""
        self._store.forget_history()
        self._watches.drop()

    async def create(self, kind: str, body: Object) -> Object:
        return as_python(self._registry.create(*self._read(kind, body)))

    async def get(self, kind: str, name: str, namespace: str | None = None) -> Object | None:
        served = self._served(kind)
        return as_python(self._store.get(served, namespace_of(served, namespace), name))

    async def list(
        self, kind: str, namespace: str | None = None, *, fields: str = "", labels: str = ""
    ) -> Objects:
        served, minor = self._served(kind), self._release.minor
        selector = ObjectSelector(served, minor, namespace, fields, labels)
        return as_python(self._store.select(selector))

    async def update(self, kind: str, body: Object) -> Object:
        return as_python(self._registry.update(*self._read(kind, body)))

    async def update_status(self, kind: str, body: Object) -> Object:
        if not self._served(kind).has_status:
            raise not_served()
        return as_python(self._registry.update(*self._read(kind, body), status=True))

    async def delete(self, kind: str, name: str, namespace: str | None = None) -> bool:
        served = self._served(kind)
        if item := self._store.get(served, namespace_of(served, namespace), name):
            self._registry.delete(served, item, {})
        return item is not None

    async def delete_collection(
        self, kind: str, namespace: str | None = None, *, fields: str = ""
    ) -> None:
        served, minor = self._served(kind), self._release.minor
        selector = ObjectSelector(served, minor, namespace_of(served, namespace), fields)
        for item in self._store.select(selector):
            self._registry.delete(served, item, {})

    async def _start(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self._write_key_pair())
        try:
            self.port = await self._http.start(self.port, context)
        except OSError as error:
            raise ServeError(
                f"the embedded API server cannot listen on {self.host}: {error.strerror}",
                "check that the loopback interface is up, and that nothing has taken its port",
            ) from None

    async def _stop(self) -> None:
        await self._http.stop()
        self._store.forget_history()

    def _load(self, body: Object) -> None:
        if body["kind"] == DEFINITION:
            self._release.added.extend(defined_kinds(body))
        group, version = group_and_version(body)
        kind = self._kind_for(body, group, version)
        item, _ = self._registry.read(kind, body, version)
        meta = item["metadata"]
        for key in ("resourceVersion", "uid"):  # as in the output of `kubectl get`
            meta.pop(key, None)
        if kind.namespaced:
            meta.setdefault("namespace", namespace_of(kind, None))
        if old := self._store.get(kind, meta.get("namespace", ""), meta.get("name", "")):
            self._registry.update(
                kind, self._registry.read(kind, merge_patch(old, item), kind.version)[0]
            )
        else:
            self._registry.create(kind, item)

    def _kind_for(self, body: Object, group: str, version: str) -> Kind:
        for kind in self._release.kinds:
            named = (kind.group, kind.name) == (group, body["kind"])
            if named and version in self._release.versions(kind):
                return kind
        if any((kind.group, kind.name) == (group, body["kind"]) for kind in KINDS.values()):
            raise not_served()
        self._release.added.append(kind := guessed_kind(body))
        return kind

    def _read(self, kind: str, body: Object) -> tuple[Kind, Object]:
        served = self._served(kind)
        item, _ = self._registry.read(served, body, served.version)
        if served.namespaced:
            item["metadata"].setdefault("namespace", namespace_of(served, None))
        return served, item

    def _on_write(self, write: Write) -> None:
        self._watches.wake()
        if write.deleted:
            self._router.forget(write.new)
        item = write.new
        shown = item if item["kind"] == SLICE.name else as_python(item)  # a slice has no Raw
        self._announce(Change(write.type, item["kind"], shown))


def group_and_version(item: Object) -> tuple[str, str]:
    text = item.get("apiVersion")
    if not (isinstance(text, str) and (found := re.fullmatch(r"(?:([\w.-]+)/)?(\w+)", text))):
        raise refusal(400, f"the apiVersion is {text!r}, not one such as v1 or example.com/v1")
    return found[1] or "", found[2]


def guessed_kind(item: Object) -> Kind:
    """Without a definition, the plural and the scope follow Kubernetes' conventions."""
    name = item["kind"]
    plural = re.sub(r"(?<![aeiou])y$", "ie", re.sub(r"(ss|us|x|ch|sh)$", r"\1e", name.lower()))
    namespaced = name in _NAMESPACED or bool(at(item, "metadata", "namespace"))
    return _plain(name, f"{plural.removesuffix('s')}s", *group_and_version(item), namespaced)


def defined_kinds(definition: Object) -> list[Kind]:
    """Nothing is converted, so each version holds objects of its own."""
    spec = definition.get("spec")
    names = [at(spec, "names", "kind"), at(spec, "names", "plural"), at(spec, "group")]
    versions = [at(version, "name") for version in list_at(spec, "versions")]
    if not versions or not all(isinstance(text, str) for text in (*names, *versions)):
        raise refusal(422, "spec needs a group, versions, and names with a kind and a plural")
    name, plural, group = names
    namespaced = at(spec, "scope") == "Namespaced"
    return [_plain(name, plural, group, version, namespaced) for version in versions]


def as_stored(item: Object) -> Object:
    """A Secret's `stringData` is only a way to write its `data`."""
    if item["kind"] != "Secret" or not isinstance(texts := item.get("stringData"), dict):
        return item
    data = {key: base64.b64encode(str(text).encode()).decode() for key, text in texts.items()}
    earlier = item["data"] if isinstance(item.get("data"), dict) else {}
    return {key: item[key] for key in item if key != "stringData"} | {"data": earlier | data}


def _plain(name: str, plural: str, group: str, version: str, namespaced: bool) -> Kind:
    return Kind(
        name,
        plural,
        group,
        namespaced,
        has_status=True,
        selectable=_SELECTABLE,
        version=version,
        schema=PLAIN,
    )
