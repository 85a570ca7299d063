"""A small client for the API server, on plain dictionaries. Every request has a deadline."""

import asyncio
import contextlib
import ipaddress
import re
import socket
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit

import httpcore2 as httpcore
import msgspec

from nodeplug._lib.kube import opaque, releases
from nodeplug._lib.kube.connection import Connection, CredentialError
from nodeplug._lib.kube.conversion import GROUP, VERSIONS, from_v1, to_v1
from nodeplug._lib.kube.credentials import load_connection
from nodeplug._lib.kube.errors import ApiError, DraUnavailable
from nodeplug._lib.kube.objects import Object, at
from nodeplug.errors import ConfigError

Query = dict[str, str | int | None]

# Each further request at once costs a TLS handshake, and slows the pool for all the others.
_REQUESTS_AT_ONCE = 4
_PAGE_SIZE = 500
_PAGE_BYTES = 16 << 20  # one object can have 1.5 MiB, so a page can have far more than this
_WITH_OPAQUE_VALUES = re.compile("/(resourceclaims|resourceclaimtemplates|deviceclasses)(/|$)")
# An API server sends a bookmark each minute. TCP's keep-alive reaches only as far as a proxy.
_SILENT_SECONDS = 100
_PROTOBUF = "application/vnd.kubernetes.protobuf"
_PROTOBUF_PREFIX = b"k8s\0"
_NO_ANSWER = "the API server did not answer in time"
_UNTRUSTED = "check the cluster's CA, that the certificate names this address, and the node's clock"


class _Silent(ApiError):
    """An open reply on which nothing has come for too long."""


class _TooLarge(Exception):
    """A reply has more bytes than its caller takes."""


class Listing(NamedTuple):
    items: list[Object]
    version: str  # where a watch goes on from


class ApiClient:
    """raw_opaque: leave all opaque values as `msgspec.Raw`, and not only the unreadable ones."""

    def __init__(
        self, connection: Connection, *, timeout: float = 10, raw_opaque: bool = False
    ) -> None:
        self._raw_opaque = raw_opaque
        self._authorize = connection.authorize
        self.namespace = connection.namespace
        self._timeout = timeout
        self._turns = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        try:
            self._server = urlsplit(connection.server)
            self._port = self._server.port
            self._host = (self._server.hostname or "").encode("ascii")
            if not (self._host and self._server.scheme in ("http", "https")):
                raise ValueError("it is not like https://host:port")
        except ValueError as error:
            raise ConfigError(
                f"the API server's address is unusable: {error}", "correct it in the kubeconfig"
            ) from None
        # httpx on top of this would double the cost of a request, and we need nothing of it.
        self._pool = httpcore.AsyncConnectionPool(
            ssl_context=connection.tls,
            proxy=_proxy_for(self._server),
            max_connections=None,
            keepalive_expiry=60,
            socket_options=_keepalive_options(),
        )

    @classmethod
    def load(
        cls,
        kubeconfig: Path | None = None,
        *,
        timeout: float = 10,
        home: bool = False,
        context: str = "",
        raw_opaque: bool = False,
    ) -> Self:
        connection = load_connection(kubeconfig, home=home, context=context)
        return cls(connection, timeout=timeout, raw_opaque=raw_opaque)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._pool.aclose()

    def collection(
        self, api_version: str, plural: str, namespace: str | None = None
    ) -> "Collection":
        return Collection(self, api_version, plural, namespace)

    async def text(self, path: str, *, timeout: float | None = None, **query: str | int) -> str:
        return (await self._fetch("GET", path, dict(query), None, timeout)).decode(errors="replace")

    async def json(self, path: str, *, timeout: float | None = None, **query: str | int) -> Object:
        return await self.request("GET", path, dict(query), timeout=timeout)

    async def request(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Object | None = None,
        *,
        timeout: float | None = None,
        max_bytes: int | None = None,
    ) -> Object:
        content = await self._fetch(method, path, query or {}, body, timeout, max_bytes)
        with _translated(f"{method} {path}"):
            return self._decode(content, path)

    async def protobuf(self, method: str, path: str, body: bytes = b"") -> bytes:
        """The body and the answer are each a runtime.Unknown."""
        answer = await self._fetch(method, path, {}, body and _PROTOBUF_PREFIX + body, None)
        if not answer.startswith(_PROTOBUF_PREFIX):
            raise ApiError(406, "the answer is not in protobuf", request=f"{method} {path}")
        return answer.removeprefix(_PROTOBUF_PREFIX)

    def _decode(self, content: bytes, path: str) -> Object:
        if f"/{GROUP}/" in path and _WITH_OPAQUE_VALUES.search(path):
            return opaque.decode(content, raw=self._raw_opaque)
        try:
            return _decode(content)
        except (RecursionError, msgspec.DecodeError, UnicodeError):
            # Cutting costs more than decoding, and a list of pods is long.
            return opaque.decode(content, raw=True, keys=opaque.IN_METADATA)

    async def stream(
        self, path: str, query: Query, seconds: float, on_open: Callable[[], object]
    ) -> AsyncGenerator[Object, None]:
        """Yield a JSON object per line, until the server ends the reply or `seconds` are over."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds + self._timeout
        with _translated(f"GET {path}"):
            async with self._within(self._timeout):
                response = await self._open("GET", path, query, None)
            try:
                on_open()
                chunks, pending = response.aiter_stream(), b""
                while True:
                    try:
                        async with self._within(min(deadline - loop.time(), _SILENT_SECONDS)):
                            chunk = await anext(chunks, None)
                    except TimeoutError:
                        raise _Silent(0, _NO_ANSWER, request=f"GET {path}") from None
                    if chunk is None:
                        return
                    *lines, pending = (pending + chunk).split(b"\n")
                    for line in filter(bytes.strip, lines):
                        yield self._decode(line, path)
            finally:
                await response.aclose()

    async def _fetch(
        self,
        method: str,
        path: str,
        query: Query,
        body: Object | bytes | None,
        timeout: float | None,
        max_bytes: int | None = None,
    ) -> bytes:
        with _translated(f"{method} {path}"):
            async with self._within(timeout or self._timeout), self._turns:
                return await _read(await self._open(method, path, query, body), max_bytes)

    @contextlib.asynccontextmanager
    async def _within(self, seconds: float) -> AsyncIterator[None]:
        """What silenced one connection has probably silenced the idle ones, so they go too."""
        task = asyncio.current_task()
        assert task
        try:
            async with asyncio.timeout(seconds):
                before = task.cancelling()
                yield
                if task.cancelling() > before:  # anyio 4.12 swallows one that comes as it connects
                    raise asyncio.CancelledError
        except TimeoutError:
            for connection in self._pool.connections:
                if connection.is_idle():
                    await connection.aclose()
            raise

    async def _open(
        self, method: str, path: str, query: Query, body: Object | bytes | None
    ) -> httpcore.Response:
        """A body of bytes, even of none, makes it an exchange in protobuf."""
        headers = {
            "Host": self._server.netloc.rpartition("@")[2],
            "Accept": "application/json, */*",
            "User-Agent": "nodeplug",
        }
        content = b""
        if isinstance(body, bytes):
            content, headers["Accept"], headers["Content-Type"] = body, _PROTOBUF, _PROTOBUF
        elif body is not None:
            subtype = "merge-patch+json" if method == "PATCH" else "json"
            content, headers["Content-Type"] = msgspec.json.encode(body), f"application/{subtype}"
        if content:
            headers["Content-Length"] = str(len(content))
        target = quote(self._server.path.rstrip("/") + path, safe="/%:")
        if given := {key: value for key, value in query.items() if value is not None}:
            target += f"?{urlencode(given)}"
        url = httpcore.URL(
            scheme=self._server.scheme, host=self._host, port=self._port, target=target
        )

        async def send(authorization: str) -> httpcore.Response:
            signed = {**headers, "Authorization": authorization} if authorization else headers
            request = httpcore.Request(method, url, headers=list(signed.items()), content=content)
            return await self._pool.handle_async_request(request)

        authorization = await self._authorize("")
        response = await send(authorization)
        answer = b"" if response.status < 300 else await _read(response)
        if response.status == 401:
            renewed = await self._authorize(authorization)
            if renewed != authorization:
                response = await send(renewed)
                answer = b"" if response.status < 300 else await _read(response)
        if response.status < 300:
            return response
        wait = next((v for name, v in response.headers if name.lower() == b"retry-after"), b"")
        raise _refusal(
            f"{method} {path}", {**_status(answer), "code": response.status}, wait.decode("latin-1")
        )


class Collection:
    """The objects of one resource. Those of resource.k8s.io come and go in their v1 shape."""

    def __init__(
        self, client: ApiClient, api_version: str, plural: str, namespace: str | None
    ) -> None:
        self._client = client
        self._api_version = api_version
        self._group, _, self._version = api_version.rpartition("/")
        scope = f"/namespaces/{_segment(namespace)}" if namespace else ""
        self._path = f"/{'apis' if self._group else 'api'}/{api_version}{scope}/{plural}"

    async def get(self, name: str) -> Object:
        return self._incoming(await self._client.request("GET", self._path_of(name)))

    async def list(self, *, fields: str | None = None, labels: str | None = None) -> Listing:
        pages = [page async for page in self.pages(fields=fields, labels=labels)]
        return Listing([item for page in pages for item in page.items], pages[-1].version)

    async def pages(
        self, *, fields: str | None = None, labels: str | None = None
    ) -> AsyncIterator[Listing]:
        """For lists that are too large to keep whole."""
        query: Query = {"fieldSelector": fields, "labelSelector": labels}
        size = _PAGE_SIZE
        while True:
            query["limit"], most = size, _PAGE_BYTES if size > 1 else None
            try:
                page = await self._client.request("GET", self._path, query, max_bytes=most)
            except _TooLarge:
                size = max(1, size // 8)
                continue
            size = min(_PAGE_SIZE, size + 1 + size // 4)
            typed = {"apiVersion": self._api_version, "kind": page.get("kind", "")[: -len("List")]}
            metadata = page.get("metadata", {})
            items = [self._incoming(typed | item) for item in page.get("items") or ()]
            yield Listing(items, metadata.get("resourceVersion", ""))
            if not metadata.get("continue"):
                return
            query["continue"] = metadata["continue"]

    async def watch(
        self,
        version: str,
        *,
        fields: str | None = None,
        seconds: int = 300,
        on_open: Callable[[], object] = lambda: None,
    ) -> AsyncGenerator[tuple[str, Object], None]:
        """Yield the type and object of each event after `version`, for up to `seconds`.

        A request that goes silent is replaced by one that goes on from its last event.
        """
        query: Query = {
            "watch": "true",
            "resourceVersion": version,
            "fieldSelector": fields,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": seconds,
        }
        loop = asyncio.get_running_loop()
        end = loop.time() + seconds
        while True:
            stream = self._client.stream(self._path, query, seconds, on_open)
            try:
                async with contextlib.aclosing(stream) as events:
                    async for event in events:
                        if event.get("type") in (None, "ERROR"):
                            raise _refusal(f"watch {self._path}", event.get("object") or event)
                        if seen := at(event, "object", "metadata", "resourceVersion"):
                            query["resourceVersion"] = seen
                        yield event["type"], self._incoming(event["object"])
                return
            except _Silent:
                query["timeoutSeconds"] = seconds = int(end - loop.time())
                if seconds <= 0:
                    raise

    async def create(self, obj: Object, *, dry_run: bool = False) -> Object:
        return await self._write("POST", self._path, obj, {"dryRun": "All" if dry_run else None})

    async def update(self, obj: Object, *, subresource: str = "") -> Object:
        return await self._write("PUT", self._path_of(obj["metadata"]["name"], subresource), obj)

    async def get_protobuf(self, name: str) -> bytes:
        """In the version that is served, with opaque values as they are stored."""
        return await self._client.protobuf("GET", self._path_of(name))

    async def update_protobuf(self, name: str, data: bytes, *, subresource: str = "") -> bytes:
        return await self._client.protobuf("PUT", self._path_of(name, subresource), data)

    async def patch(self, name: str, patch: Object, *, subresource: str = "") -> Object:
        """Apply a JSON merge patch, which is sent as it is."""
        path = self._path_of(name, subresource)
        return self._incoming(await self._client.request("PATCH", path, body=patch))

    async def delete(
        self, name: str, *, uid: str | None = None, version: str | None = None
    ) -> None:
        """Delete an object, if it still has this UID and resource version."""
        conditions = {k: v for k, v in (("uid", uid), ("resourceVersion", version)) if v}
        options = {"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": conditions}
        await self._client.request("DELETE", self._path_of(name), body=options)

    async def delete_all(self, *, fields: str | None = None) -> None:
        await self._client.request("DELETE", self._path, {"fieldSelector": fields})

    async def _write(
        self, method: str, path: str, obj: Object, query: Query | None = None
    ) -> Object:
        body = from_v1(obj, self._version) if self._group == GROUP else obj
        return self._incoming(await self._client.request(method, path, query, body))

    def _incoming(self, obj: Object) -> Object:
        return to_v1(obj) if self._group == GROUP else obj

    def _path_of(self, name: str, subresource: str = "") -> str:
        return f"{self._path}/{_segment(name)}/{subresource}".removesuffix("/")


def _segment(name: str) -> str:
    if name in ("", ".", ".."):  # these would address something else
        raise ApiError(400, "not the name of an object", request=repr(name))
    return quote(name, safe="", errors="replace")


async def _read(response: httpcore.Response, max_bytes: int | None = None) -> bytes:
    chunks, size = [], 0
    try:
        async with contextlib.aclosing(response.aiter_stream()) as stream:
            async for chunk in stream:
                chunks.append(chunk)
                if max_bytes and (size := size + len(chunk)) > max_bytes:
                    raise _TooLarge
        return b"".join(chunks)
    finally:
        await response.aclose()


def _decode(content: bytes) -> Object:
    return msgspec.json.decode(content, type=dict[str, Any])


def _status(answer: bytes) -> Object:
    """What the answer to a failed request says, in whichever form it came."""
    if answer.startswith(_PROTOBUF_PREFIX):
        from google.protobuf.message import DecodeError

        from nodeplug._lib.wire.messages.claim_pb2 import Refusal

        with contextlib.suppress(DecodeError, UnicodeError):
            status = Refusal.FromString(answer.removeprefix(_PROTOBUF_PREFIX)).status
            return {"message": status.message.decode(), "reason": status.reason.decode()}
    try:
        return _decode(answer)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return {"message": answer.decode(errors="replace").strip()[:200]}


def _refusal(request: str, status: Object, retry_after: str = "") -> ApiError:
    wait = retry_after or str((status.get("details") or {}).get("retryAfterSeconds", ""))
    return ApiError(
        status.get("code", 500),
        str(status.get("message") or "the request failed"),
        request=request,
        reason=str(status.get("reason", "")),
        retry_after=float(wait) if wait.isdecimal() else None,
    )


@contextlib.contextmanager
def _translated(request: str) -> Iterator[None]:
    try:
        yield
    except CredentialError as error:
        raise ApiError(401, str(error), request=request) from None
    except (TimeoutError, httpcore.TimeoutException):
        raise ApiError(0, _NO_ANSWER, request=request) from None
    except (httpcore.NetworkError, httpcore.ProtocolError, httpcore.ProxyError, OSError) as error:
        fault = str(error) or type(error).__name__
        fix = _UNTRUSTED if "CERTIFICATE_VERIFY_FAILED" in fault else ""
        cause = f"cannot reach the API server: {fault}"
        raise ApiError(0, cause, request=request, fix=fix) from None
    except (msgspec.MsgspecError, UnicodeError):
        raise ApiError(0, "the answer is not a JSON object", request=request) from None


def _keepalive_options() -> list[tuple[int, int, int]]:
    """Notice within a minute that the far end of a silent watch has vanished."""
    timings = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
    return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in timings.items()
        if hasattr(socket, name)
    ]


def _proxy_for(server: SplitResult) -> httpcore.Proxy | None:
    """HTTPS_PROXY and NO_PROXY as Go reads them: with networks, and never for loopback."""
    proxies, host = urllib.request.getproxies(), server.hostname or ""
    if server.scheme not in proxies or host == "localhost" or urllib.request.proxy_bypass(host):
        return None
    for network in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(network.strip(), False):
                return None
    address = proxies[server.scheme]
    proxy = urlsplit(address if "://" in address else f"http://{address}")
    login = (unquote(proxy.username), unquote(proxy.password or "")) if proxy.username else None
    return httpcore.Proxy(f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}", auth=login)


async def resource_version(client: ApiClient) -> str:
    """The best version of resource.k8s.io that the API server offers."""
    try:
        group = await client.json(f"/apis/{GROUP}")
    except ApiError as error:
        if error.status != 404:
            raise
        group = {}
    offered = {entry.get("version") for entry in group.get("versions") or ()}
    for version in VERSIONS:
        if version in offered:
            return version
    raise _why_no_dra(str((await client.json("/version")).get("gitVersion", "")))


def _why_no_dra(release: str) -> DraUnavailable:
    minor = releases.minor_of(release) or releases.DEFAULT_MINOR
    if minor not in releases.HAS_DRA:
        return DraUnavailable(
            f"DRA needs Kubernetes 1.32 or newer, and the API server is {release}",
            "upgrade the cluster, or serve with --api device-plugin",
        )
    version = releases.dra_api_version(minor)
    fix = f"start kube-apiserver with --runtime-config={GROUP}/{version}=true"
    if minor not in releases.DRA_LOCKED_ON:
        fix += (
            " and --feature-gates=DynamicResourceAllocation=true, and set the same gate on the "
            "scheduler, the controller manager and the kubelet"
        )
    return DraUnavailable(f"the API server ({release}) does not serve {GROUP}/{version}", fix)
