"""A real kube-apiserver and etcd behind the same interface as the embedded API server.

Both are child processes with their files in one private directory. Subscribers hear of changes
through a list and a watch of each kind.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING

from nodeplug._lib.host.files import remove, write_atomically
from nodeplug._lib.host.process import Child
from nodeplug._lib.kube import releases
from nodeplug._lib.kube.conversion import GROUP
from nodeplug._lib.kube.errors import ApiError
from nodeplug._lib.kube.objects import Object, metadata
from nodeplug._lib.kube.releases import minor_of
from nodeplug.errors import ConfigError, ServeError
from nodeplug.kubelet.apiserver.base import ApiServer, Change, Objects, namespace_of
from nodeplug.kubelet.apiserver.schema import Features, Kind

_FIX = (
    "put etcd and kube-apiserver on PATH, or name their directory in KUBEBUILDER_ASSETS, "
    "or use the embedded API server"
)
_START_SECONDS = 90
_RETRY_SECONDS = 0.1
# etcd has no token, so it listens on Unix sockets in our private directory. It wants them spelt
# as host:port, and takes that as a file name.
_ETCD_SOCKETS = ("etcd-client:0", "etcd-peer:0")


class ServerProgram:
    def __init__(self, name: str, directory: Path) -> None:
        places = [os.environ.get("KUBEBUILDER_ASSETS"), os.environ.get("PATH")]
        if not (path := shutil.which(name, path=os.pathsep.join(filter(None, places)))):
            raise ConfigError(f"{name} was not found", _FIX)
        self._path = Path(path).absolute()
        self._directory = directory
        self._log = directory / f"{name}.log"
        self._child: Child | None = None

    async def kubernetes_minor(self) -> int:
        try:
            output = await asyncio.to_thread(
                lambda: subprocess.check_output([self._path, "--version"], text=True, timeout=30)
            )
        except (OSError, subprocess.SubprocessError) as error:
            raise ConfigError(f"cannot run {self._path}: {error}", _FIX) from None
        if (minor := minor_of(output)) is None:
            raise ConfigError(f"{self._path} does not tell its Kubernetes version", _FIX)
        return minor

    def start(self, *arguments: str) -> None:
        # etcd takes settings from the environment, which could move it off our private socket.
        environment = {key: value for key, value in os.environ.items() if "ETCD_" not in key}
        remove(self._log)
        try:
            with self._log.open("xb") as log:
                command = [str(self._path), *arguments]
                self._child = Child(command, cwd=self._directory, env=environment, stdout=log)
        except OSError as error:
            raise ConfigError(f"cannot run {self._path}: {error.strerror}", _FIX) from None

    def check_alive(self) -> None:
        if self._child and (status := self._child.returncode) is not None:
            self.kill()  # the guard, whose process ID may now become another's
            raise self.failure(f"exited with status {status}")

    def failure(self, what: str) -> ServeError:
        last_lines = self._log.read_text(errors="replace").strip().splitlines()[-3:]
        return ServeError(f"{self._path} {what}. Its log ends: {' | '.join(last_lines)}", _FIX)

    def kill(self) -> None:
        """There is nothing to save, and a graceful exit would wait for every watch."""
        if self._child:
            self._child.kill()


if TYPE_CHECKING:
    from nodeplug._lib.kube.client import ApiClient, Collection


class RealApiServer(ApiServer):
    """Runs the programs in KUBEBUILDER_ASSETS or on PATH, whose version overrides `minor`."""

    _client: ApiClient

    def _set_up(self) -> None:
        self._programs: tuple[ServerProgram, ...] = ()
        self._followers: tuple[asyncio.Task[None], ...] = ()
        self._known: dict[str, dict[str, Object]] = {}  # by kind, then by UID

    async def create(self, kind: str, body: Object) -> Object:
        collection, body = self._addressed(kind, body)
        try:
            return await collection.create(body)
        except ApiError as error:
            if error.status != 404 or "namespace" not in body["metadata"]:
                raise
        await self._create_namespace(body["metadata"]["namespace"])
        return await collection.create(body)

    async def get(self, kind: str, name: str, namespace: str | None = None) -> Object | None:
        collection = self._within(kind, namespace)
        try:
            return await collection.get(name)
        except ApiError as error:
            if error.status != 404:
                raise
        return None

    async def list(
        self, kind: str, namespace: str | None = None, *, fields: str = "", labels: str = ""
    ) -> Objects:
        collection = self._collection(self._served(kind), namespace)
        return (await collection.list(fields=fields, labels=labels)).items

    async def update(self, kind: str, body: Object) -> Object:
        collection, body = self._addressed(kind, body)
        return await collection.update(body)

    async def update_status(self, kind: str, body: Object) -> Object:
        collection, body = self._addressed(kind, body)
        return await collection.update(body, subresource="status")

    async def delete(self, kind: str, name: str, namespace: str | None = None) -> bool:
        collection = self._within(kind, namespace)
        try:
            await collection.delete(name)
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    async def delete_collection(
        self, kind: str, namespace: str | None = None, *, fields: str = ""
    ) -> None:
        await self._within(kind, namespace).delete_all(fields=fields)

    def _collection(self, kind: Kind, namespace: str | None) -> Collection:
        api_version = kind.api_version(self._release.versions(kind)[0])
        return self._client.collection(
            api_version, kind.plural, namespace if kind.namespaced else None
        )

    def _within(self, name: str, namespace: str | None) -> Collection:
        kind = self._served(name)
        return self._collection(kind, namespace_of(kind, namespace))

    def _addressed(self, name: str, body: Object) -> tuple[Collection, Object]:
        kind, meta = self._served(name), dict(body.get("metadata", {}))
        if kind.namespaced:
            meta["namespace"] = namespace_of(kind, meta.get("namespace"))
        body = {"apiVersion": kind.api_version(), "kind": name, **body, "metadata": meta}
        return self._collection(kind, meta.get("namespace")), body

    async def _create_namespace(self, name: str) -> None:
        """Any namespace may ask for admin access, as in the embedded API server."""
        labels = {
            "resource.kubernetes.io/admin-access": "true",
            f"{GROUP}/admin-access": "true",
        }
        body = {"metadata": {"name": name, "labels": labels}}
        namespaces = self._client.collection("v1", "namespaces")
        try:
            await namespaces.create(body)
        except ApiError as error:
            if error.status != 409:
                raise
            await namespaces.patch(name, body)

    async def _start(self) -> None:
        from nodeplug._lib.kube.client import ApiClient  # slow to import

        etcd, server = (ServerProgram(name, self._directory) for name in ("etcd", "kube-apiserver"))
        if not self.port:
            self._release = Features.of(await server.kubernetes_minor(), self._dra, self._gates)
            shutil.rmtree(self._directory / "etcd", ignore_errors=True)
            with socket.create_server((self.host, 0)) as free:
                self.port = free.getsockname()[1]
        flags = self._configure()
        self._client = ApiClient.load(self._directory / "kubeconfig", timeout=30)
        self._programs = (server, etcd)
        try:
            client_url, peer_url = (f"unix://{name}" for name in _ETCD_SOCKETS)
            etcd.start(
                "--data-dir=etcd",
                f"--listen-client-urls={client_url}",
                f"--advertise-client-urls={client_url}",
                f"--listen-peer-urls={peer_url}",
                "--heartbeat-interval=10",
                "--election-timeout=100",
                "--unsafe-no-fsync",
            )
            server.start(*flags, f"--etcd-servers={client_url}")
            await self._wait_until_ready(server)
            await self._create_namespace("default")
        except BaseException:
            await self._stop()
            raise
        self._followers = tuple(asyncio.create_task(self._follow(k)) for k in self._release.kinds)

    def _configure(self) -> tuple[str, ...]:
        """Write kube-apiserver's files, and return its flags."""
        certificate, key = self._write_key_pair()
        tokens = f"{self.token},nodeplug,nodeplug,system:masters\n"
        write_atomically(self._directory / "tokens.csv", tokens.encode(), durable=False)
        self.write_kubeconfig(self._directory / "kubeconfig")
        for name in _ETCD_SOCKETS:
            remove(self._directory / name)
        gates, served = dict(self._gates), dict.fromkeys(self.dra_versions, True)
        if served and self._release.minor not in releases.DRA_ON_BY_DEFAULT:
            gates["DynamicResourceAllocation"] = True
        if not served and self._release.minor in releases.SERVES_DRA_V1:
            served["v1"] = False
        return (
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            f"--secure-port={self.port}",
            "--permit-address-sharing",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            "--token-auth-file=tokens.csv",
            "--anonymous-auth=false",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=192.0.2.0/24",
            "--endpoint-reconciler-type=none",
            "--feature-gates=" + ",".join(f"{gate}={on}" for gate, on in gates.items()),
            "--runtime-config=" + ",".join(f"{GROUP}/{v}={on}".lower() for v, on in served.items()),
        )

    async def _wait_until_ready(self, server: ServerProgram) -> None:
        deadline = asyncio.get_running_loop().time() + _START_SECONDS
        while asyncio.get_running_loop().time() < deadline:
            for program in self._programs:
                program.check_alive()
            with contextlib.suppress(ApiError):
                await self._client.text("/readyz", timeout=5)
                return
            await asyncio.sleep(_RETRY_SECONDS)
        raise server.failure(f"was not ready after {_START_SECONDS} s")

    async def _stop(self) -> None:
        followers, self._followers = self._followers, ()
        programs, self._programs = self._programs, ()
        for follower in followers:
            follower.cancel()
        for program in programs:
            program.kill()
        outcomes = await asyncio.gather(*followers, return_exceptions=True)
        if programs:
            await self._client.close()
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome

    async def _follow(self, kind: Kind) -> None:
        """Tell subscribers of every change, also of those that fell between two watches."""
        collection, known = self._collection(kind, None), self._known.setdefault(kind.name, {})

        def note(item: Object, *, deleted: bool) -> None:
            old = known.pop(metadata(item)["uid"], None)
            if not deleted:
                known[metadata(item)["uid"]] = item
            if deleted or item != old:
                type_ = "DELETED" if deleted else "MODIFIED" if old else "ADDED"
                self._announce(Change(type_, kind.name, item))

        while True:
            with contextlib.suppress(ApiError):
                items, version = await collection.list()
                for uid in known.keys() - {metadata(item)["uid"] for item in items}:
                    note(known[uid], deleted=True)
                for item in items:
                    note(item, deleted=False)
                async with contextlib.aclosing(collection.watch(version)) as events:
                    async for type_, item in events:
                        if type_ != "BOOKMARK":
                            note(item, deleted=type_ == "DELETED")
            await asyncio.sleep(_RETRY_SECONDS)
