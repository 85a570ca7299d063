"""What the embedded and the real API server have in common.

Clients know a server by its port, token and certificates. That identity can be saved, so that a
driver outlives the process of its API server.
"""

from __future__ import annotations

import asyncio
import base64
import json
import os
import secrets
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import trustme

from nodeplug._lib.host.files import write_atomically
from nodeplug._lib.kube.objects import Object
from nodeplug._lib.kube.releases import DEFAULT_MINOR
from nodeplug.kubelet.apiserver.http import HOST
from nodeplug.kubelet.apiserver.schema import Features, Kind, not_served, refusal

_MAX_AGE_SECONDS = 30 * 86400  # so that a token does not serve for ever
Objects = list[Object]


@dataclass(frozen=True)
class Certificates:
    """All in PEM. The authority's own key is gone, so it vouches for nothing else."""

    authority: bytes
    server: bytes
    server_key: bytes


def make_certificates(address: str) -> Certificates:
    """client-go and kubectl send a token only over TLS, even on loopback."""
    authority = trustme.CA(path_length=0, organization_name="nodeplug")
    server = authority.issue_cert(address, organization_name="nodeplug")
    pems = (authority.cert_pem, server.cert_chain_pems[0], server.private_key_pem)
    return Certificates(*(pem.bytes() for pem in pems))


@dataclass(frozen=True)
class Identity:
    port: int
    token: str
    certificates: Certificates

    def save(self, path: Path) -> None:
        write_atomically(path, msgspec.json.encode(self), durable=False)


def reusable_identity(path: Path) -> Identity | None:
    """The one saved at `path`, if it is ours alone, recent and whole, and its port is free."""
    try:
        info = path.lstat()
        if info.st_uid != os.geteuid() or info.st_mode & 0o077:
            return None
        if time.time() - info.st_mtime > _MAX_AGE_SECONDS:
            return None
        identity = msgspec.json.decode(path.read_bytes(), type=Identity)
        socket.create_server((HOST, identity.port)).close()
    except (OSError, OverflowError, msgspec.DecodeError):
        return None
    return identity


class Change(NamedTuple):
    type: str  # ADDED, MODIFIED or DELETED
    kind: str
    object: Object


class ApiServer(ABC):
    """A private API server on loopback, behind a random token.

    Objects are plain dictionaries in their v1 form, whichever version is served. The port, the
    credentials and the objects outlive `stop`; resource versions do not.
    """

    host = HOST

    def __init__(
        self,
        directory: Path,
        *,
        minor: int = DEFAULT_MINOR,
        dra: bool = True,
        gates: Mapping[str, bool] | None = None,
        identity: Identity | None = None,
    ) -> None:
        self.port = identity.port if identity else 0
        self.token = identity.token if identity else secrets.token_hex(24)
        self._certificates = identity.certificates if identity else make_certificates(self.host)
        self.running = False
        self._directory = directory.absolute()
        self._dra = dra
        self._gates = dict(gates or {})
        self._release = Features.of(minor, dra, self._gates)
        self._subscribers: list[Callable[[Change], None]] = []
        self._set_up()

    @property
    def url(self) -> str:
        return f"https://{self.host}:{self.port}"

    @property
    def identity(self) -> Identity:
        return Identity(self.port, self.token, self._certificates)

    @property
    def ca_pem(self) -> str:
        return self._certificates.authority.decode()

    @property
    def dra_versions(self) -> tuple[str, ...]:
        return self._release.dra_versions

    @property
    def in_cluster_environment(self) -> dict[str, str]:
        return {"KUBERNETES_SERVICE_HOST": self.host, "KUBERNETES_SERVICE_PORT": str(self.port)}

    def write_kubeconfig(self, path: Path) -> None:
        authority = base64.b64encode(self._certificates.authority).decode()
        cluster = {"server": self.url, "certificate-authority-data": authority}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "nodeplug", "cluster": cluster}],
            "users": [{"name": "nodeplug", "user": {"token": self.token}}],
            "contexts": [
                {"name": "nodeplug", "context": {"cluster": "nodeplug", "user": "nodeplug"}}
            ],
            "current-context": "nodeplug",
        }
        write_atomically(path, json.dumps(config, indent=2).encode(), durable=False)

    def write_service_account(self, directory: Path) -> None:
        """Write the files that a pod finds in /var/run/secrets/kubernetes.io/serviceaccount."""
        _write_private(
            directory, {"token": self.token, "ca.crt": self.ca_pem, "namespace": "default"}
        )

    async def start(self) -> None:
        if not self.running:
            await self._start()
            self.running = True

    async def stop(self) -> None:
        self.running = False
        await self._stop()

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    def subscribe(self, callback: Callable[[Change], None]) -> Callable[[], None]:
        """Hear of every change until the result is called. Do not modify the objects."""
        self._subscribers.append(callback)
        return lambda: self._subscribers.remove(callback)

    async def wait_for(
        self, kind: str, condition: Callable[[Objects], object], *, fields: str = ""
    ) -> Objects:
        """The objects of a kind, as soon as they meet the condition."""
        changed = asyncio.Event()
        unsubscribe = self.subscribe(lambda change: changed.set() if change.kind == kind else None)
        try:
            while not condition(objects := await self.list(kind, fields=fields)):
                await changed.wait()
                changed.clear()
            return objects
        finally:
            unsubscribe()

    @abstractmethod
    async def create(self, kind: str, body: Object) -> Object: ...

    @abstractmethod
    async def get(self, kind: str, name: str, namespace: str | None = None) -> Object | None: ...

    @abstractmethod
    async def list(
        self, kind: str, namespace: str | None = None, *, fields: str = "", labels: str = ""
    ) -> Objects: ...

    @abstractmethod
    async def update(self, kind: str, body: Object) -> Object:
        """Replace metadata and spec. Without a resourceVersion the write is unconditional."""

    @abstractmethod
    async def update_status(self, kind: str, body: Object) -> Object: ...

    @abstractmethod
    async def delete(self, kind: str, name: str, namespace: str | None = None) -> bool:
        """Whether there was such an object."""

    @abstractmethod
    async def delete_collection(
        self, kind: str, namespace: str | None = None, *, fields: str = ""
    ) -> None: ...

    @abstractmethod
    def _set_up(self) -> None: ...

    @abstractmethod
    async def _start(self) -> None: ...

    @abstractmethod
    async def _stop(self) -> None: ...

    def _write_key_pair(self) -> tuple[Path, Path]:
        pair = {"tls.crt": self._certificates.server, "tls.key": self._certificates.server_key}
        _write_private(self._directory, {name: pem.decode() for name, pem in pair.items()})
        return self._directory / "tls.crt", self._directory / "tls.key"

    def _served(self, name: str) -> Kind:
        if not self.running:
            raise refusal(0, "it is stopped")
        if not (kind := next((k for k in self._release.kinds if k.name == name), None)):
            raise not_served()
        return kind

    def _announce(self, change: Change) -> None:
        for callback in tuple(self._subscribers):
            callback(change)


def namespace_of(kind: Kind, namespace: str | None) -> str:
    return (namespace or "default") if kind.namespaced else ""


def _write_private(directory: Path, files: Mapping[str, str]) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, text in files.items():
        write_atomically(directory / name, text.encode(), durable=False)
