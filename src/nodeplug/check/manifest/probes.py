"""One attempt of a probe. Whatever host it names, only the loopback address is called."""

import asyncio
import contextlib
import http.client
import socket
import ssl
from collections.abc import Callable, Sequence

from nodeplug._lib.wire.probe import health_failure
from nodeplug.check.manifest.schema import ProbeHandler
from nodeplug.check.manifest.workload import LOOPBACK, Probe
from nodeplug.check.program import Program


async def failure(probe: Probe, seconds: float, run: Callable[[Sequence[str]], Program]) -> str:
    """Why it failed, or nothing. `run` starts a command in the container."""
    handler = probe.handler
    if probe.kind == "exec":
        async with contextlib.aclosing(run(handler.command)) as command:
            status = await command.exited(seconds)
        if status is None:
            return f"its command did not end in {seconds:g} s"
        return f"its command {command.fate}: {command.tail()}".removesuffix(": ") if status else ""
    try:
        if probe.kind == "grpc":
            return await health_failure(f"{LOOPBACK}:{handler.port}", handler.service, seconds)
        return await asyncio.to_thread(_get if probe.kind == "httpGet" else _dial, handler, seconds)
    except (OSError, ValueError, http.client.HTTPException) as error:
        return f"port {handler.port}: {error}"


def _dial(handler: ProbeHandler, seconds: float) -> str:
    socket.create_connection((LOOPBACK, int(handler.port)), seconds).close()
    return ""


def _get(handler: ProbeHandler, seconds: float) -> str:
    port, path = int(handler.port), "/" + handler.path.removeprefix("/")
    connection = http.client.HTTPConnection(LOOPBACK, port, seconds)
    if handler.scheme == "HTTPS":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # as in the kubelet
        connection = http.client.HTTPSConnection(LOOPBACK, port, timeout=seconds, context=context)
    with contextlib.closing(connection):
        connection.request("GET", path, headers={h.name: h.value for h in handler.http_headers})
        status = connection.getresponse().status
    return "" if 200 <= status < 400 else f"GET {path} on port {port} gave {status}"
