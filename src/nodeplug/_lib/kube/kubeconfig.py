"""Connections from kubeconfig files, read as client-go's `clientcmd` reads them.

A context names a cluster and a user. Of several files, the first to define a name wins, and each
file's paths are relative to that file. Only the fields that are used here are declared.
"""

import asyncio
import base64
import json
import os
import ssl
import tempfile
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from nodeplug._lib.host import yaml_loader
from nodeplug._lib.host.process import Child, Output
from nodeplug._lib.kube.connection import Authorize, Connection, CredentialError, bearer, token_file

_KEPT_BYTES = 2**20  # of what an exec plugin prints

T = TypeVar("T")


class _Context(msgspec.Struct):
    cluster: str
    user: str | None = None
    namespace: str | None = None


class _Cluster(msgspec.Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None


class _Variable(msgspec.Struct):
    name: str
    value: str


class _Exec(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str | None = None


class _User(msgspec.Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = msgspec.field(name="tokenFile", default=None)
    username: str | None = None
    password: str | None = None
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: _Exec | None = None
    auth_provider: Any = None


class _File(msgspec.Struct, rename="kebab"):
    """Entries are decoded only when chosen, so that another context's fault is not ours."""

    current_context: str | None = None
    contexts: list[dict[str, Any]] | None = None
    clusters: list[dict[str, Any]] | None = None
    users: list[dict[str, Any]] | None = None


def read(paths: list[Path], context: str = "") -> Connection:
    """Raises OSError, or a ValueError that says what is wrong."""
    files = [(_load(path), path.parent) for path in (p.expanduser().absolute() for p in paths)]
    if not (name := context or next(filter(None, (f.current_context for f, _ in files)), "")):
        raise ValueError("it has no current-context")
    chosen, _ = _find(files, "context", name, _Context)
    cluster, cluster_home = _find(files, "cluster", chosen.cluster, _Cluster)
    user, home = _find(files, "user", chosen.user, _User) if chosen.user else (_User(), Path())
    tls = None if cluster.server.startswith("http://") else _tls(cluster, cluster_home, user, home)
    return Connection(
        cluster.server, tls, _authorizer(name, user, home), chosen.namespace or "default"
    )


def _load(path: Path) -> _File:
    try:
        return msgspec.convert(yaml_loader.load(path.read_bytes()) or {}, _File)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is not a kubeconfig: {error}") from None


def _find(files: list[tuple[_File, Path]], kind: str, name: str, shape: type[T]) -> tuple[T, Path]:
    """The entry of that name, and the directory of its file."""
    names = []
    for file, directory in files:
        entries = {str(entry.get("name")): entry for entry in getattr(file, f"{kind}s") or ()}
        names += list(entries)
        if name in entries:
            try:
                return msgspec.convert(entries[name].get(kind) or {}, shape), directory
            except msgspec.ValidationError as error:
                raise ValueError(f"its {kind} {name} is not valid: {error}") from None
    raise ValueError(f"it has no {kind} {name}" + (f", only {', '.join(names)}" if names else ""))


def _tls(cluster: _Cluster, cluster_home: Path, user: _User, home: Path) -> ssl.SSLContext:
    with ExitStack() as files:

        def file_of(data: str | None, path: str | None, directory: Path) -> Path | None:
            """ssl takes a key only from a file."""
            if not data:
                return directory / path if path else None
            file = files.enter_context(tempfile.NamedTemporaryFile(buffering=0))
            file.write(base64.b64decode(data))
            return Path(file.name)

        authority = file_of(
            cluster.certificate_authority_data, cluster.certificate_authority, cluster_home
        )
        context = ssl.create_default_context(cafile=authority)
        if cluster.insecure_skip_tls_verify and not authority:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate := file_of(user.client_certificate_data, user.client_certificate, home):
            key = file_of(user.client_key_data, user.client_key, home)
            context.load_cert_chain(certificate, key)
    return context


def _authorizer(context: str, user: _User, home: Path) -> Authorize:
    if user.exec and not (user.token or user.token_file):
        if "/" in user.exec.command:
            user.exec.command = str(home / user.exec.command)
        return _ExecPlugin(user.exec).authorize
    if user.auth_provider:
        raise ValueError(f"context {context} has an auth-provider; use an exec plugin")
    if user.token_file:
        return token_file(home / user.token_file)

    async def authorize(refused: str) -> str:
        if user.token:
            return bearer(user.token)
        if user.username:
            return "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
        return ""

    return authorize


class _ExecStatus(msgspec.Struct, rename="camel"):
    token: str
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _ExecStatus


class _ExecPlugin:
    """A command that prints a token, run again when that expires or is refused."""

    def __init__(self, plugin: _Exec) -> None:
        self._plugin = plugin
        self._lock = asyncio.Lock()
        self._header = ""
        self._expiry: datetime | None = None

    async def authorize(self, refused: str) -> str:
        async with self._lock:
            expired = self._expiry and self._expiry.astimezone(UTC) <= datetime.now(UTC)
            if expired or self._header in ("", refused):
                status = await self._run()
                self._header, self._expiry = bearer(status.token), status.expiration_timestamp
            return self._header

    async def _run(self) -> _ExecStatus:
        plugin = self._plugin
        request = {
            "apiVersion": plugin.api_version,
            "kind": "ExecCredential",
            "spec": {"interactive": False},
        }
        env = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
        env |= {"KUBERNETES_EXEC_INFO": json.dumps(request)}
        command = [plugin.command, *(plugin.args or ())]
        with closing(Output(_KEPT_BYTES)) as out, closing(Output(300)) as err:
            try:
                # Unguarded, and killed only if we give up: it may leave an agent for its next run.
                child = Child(command, env=env, stdout=out.writer, stderr=err.writer, guarded=False)
            except OSError as error:
                fault = f"cannot run the exec plugin: {error} {plugin.install_hint or ''}"
                raise CredentialError(fault.strip()) from None
            try:
                status = await child.exited()
            except asyncio.CancelledError:
                child.kill()
                raise
        if status:
            text = err.read().decode(errors="replace").strip()
            raise CredentialError(f"{plugin.command} exited with {status}: {text}")
        try:
            return msgspec.json.decode(out.read(), type=_ExecCredential).status
        except (msgspec.MsgspecError, ValueError) as error:
            raise CredentialError(f"{plugin.command} printed no token: {error}") from None
