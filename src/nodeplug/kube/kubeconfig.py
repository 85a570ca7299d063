"""Connections from kubeconfig files.

lightkube reads them and sets up TLS. Tokens are handled here, because it knows neither exec
plugins of v1 nor expiry, and keeps a rotated token until the server refuses it.
"""

import asyncio
import base64
import contextlib
import json
import os
import signal
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import yaml
from lightkube import ConfigError as LightkubeError
from lightkube import KubeConfig, SingleConfig
from lightkube.config.client_adapter import verify_cluster
from lightkube.config.models import User, UserExec

from nodeplug.kube.connection import Authorize, Connection, CredentialError, bearer, token_file


def read(paths: list[Path]) -> Connection:
    """Raises OSError, or a ValueError that says what is wrong."""
    try:
        config = _merge(paths).get()
        assert config is not None
        user = config.user or User()
        server = config.cluster.server
        plain = server.startswith("http://")
        tls = None if plain else verify_cluster(config.cluster, user, config.abs_file)
        return Connection(server, tls, _authorizer(config, user))
    except yaml.YAMLError:  # its text would quote the file, tokens included
        fault = "it is not valid YAML"
    except KeyError as error:
        fault = f"it lacks {error}"
    except (TypeError, AttributeError):
        fault = "it is not a kubeconfig"
    except (LightkubeError, msgspec.MsgspecError) as error:
        fault = str(error)
    raise ValueError(fault)


def _merge(paths: list[Path]) -> KubeConfig:
    """As with kubectl, the first file to define a name wins."""
    merged = KubeConfig(clusters={}, contexts={})
    for path in paths:
        path = path.expanduser().absolute()
        document = yaml.safe_load(path.read_bytes())
        sections = {key: document.get(key) or [] for key in ("clusters", "contexts", "users")}
        config = KubeConfig.from_dict({**document, **sections})
        _anchor(config, path.parent)
        merged.clusters = config.clusters | merged.clusters
        merged.contexts = config.contexts | merged.contexts
        merged.users = config.users | merged.users
        merged.current_context = merged.current_context or config.current_context or None
    return merged


def _anchor(config: KubeConfig, directory: Path) -> None:
    """Paths in a kubeconfig are relative to that file."""
    for entry in (*config.clusters.values(), *config.users.values()):
        for field in ("certificate_auth", "client_cert", "client_key", "token_file"):
            if value := getattr(entry, field, None):
                setattr(entry, field, str(directory / value))
    for user in config.users.values():
        if user.exec and "/" in user.exec.command:
            user.exec.command = str(directory / user.exec.command)


def _authorizer(config: SingleConfig, user: User) -> Authorize:
    if user.exec and not (user.token or user.token_file):
        return _ExecPlugin(user.exec).authorize
    if user.auth_provider:
        raise ValueError(f"context {config.context_name} has an auth-provider; use an exec plugin")
    if user.token_file:
        return token_file(Path(user.token_file))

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

    def __init__(self, plugin: UserExec) -> None:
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
            "apiVersion": plugin.apiVersion,
            "kind": "ExecCredential",
            "spec": {"interactive": False},
        }
        env = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
        try:
            process = await asyncio.create_subprocess_exec(
                plugin.command,
                *plugin.args or (),
                env=env | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            hint = plugin.installHint or ""
            raise CredentialError(f"cannot run the exec plugin: {error} {hint}".strip()) from None
        try:
            output, complaint = await process.communicate()
        except asyncio.CancelledError:
            await _abandon(process)
            raise
        if process.returncode:
            text = complaint.decode(errors="replace").strip()[-300:]
            raise CredentialError(f"{plugin.command} exited with {process.returncode}: {text}")
        try:
            return msgspec.json.decode(output, type=_ExecCredential).status
        except (msgspec.MsgspecError, ValueError) as error:
            raise CredentialError(f"{plugin.command} printed no token: {error}") from None


async def _abandon(process: asyncio.subprocess.Process) -> None:
    """End a command with its children, which hold its pipes, and let the loop close those."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.communicate(), 1)
