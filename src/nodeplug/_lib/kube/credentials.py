"""Find the API server and our credentials for it."""

import os
import ssl
from pathlib import Path

from nodeplug._lib.host.layout import SERVICE_ACCOUNT
from nodeplug._lib.kube.connection import Connection, token_file
from nodeplug.errors import ConfigError

_FIX = "pass --kubeconfig, set KUBECONFIG, or run in a pod that has a service account token"


def load_connection(
    kubeconfig: Path | None, *, home: bool = False, context: str = ""
) -> Connection:
    """Use `kubeconfig`, else KUBECONFIG, else the pod's account, else if asked ~/.kube/config."""
    listed = [Path(p) for p in os.environ.get("KUBECONFIG", "").split(os.pathsep) if p]
    paths = [kubeconfig] if kubeconfig else [p for p in listed if p.exists()] or listed
    if not paths and (context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        if not home:
            raise ConfigError("there are no credentials for the API server", _FIX)
        paths = [Path.home() / ".kube" / "config"]
    try:
        if not paths:
            return _in_cluster()
        from nodeplug._lib.kube.kubeconfig import read  # a pod has no use for it, or for YAML

        return read(paths, context)
    except (OSError, ValueError) as error:
        source = os.pathsep.join(map(str, paths)) or "the pod's service account"
        raise ConfigError(f"cannot use {source}: {error}", _FIX) from None


def _in_cluster() -> Connection:
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise ValueError("KUBERNETES_SERVICE_HOST or KUBERNETES_SERVICE_PORT is not set")
    token, authority = SERVICE_ACCOUNT / "token", SERVICE_ACCOUNT / "ca.crt"
    for path in (token, authority):
        path.open().close()  # unlike ssl, this names the file that it cannot read
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    return Connection(server, ssl.create_default_context(cafile=authority), token_file(token))
