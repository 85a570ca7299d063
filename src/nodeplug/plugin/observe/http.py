"""The HTTP listener: /health, /ready and /metrics. GET only, and bounded in every way."""

import asyncio
import contextlib
import logging
import math
import resource
import socket
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus
from typing import NoReturn

from nodeplug._lib.host.backlog import Backlog
from nodeplug._lib.host.files import fix_for
from nodeplug._text import encodable
from nodeplug.errors import ConfigError, with_fix
from nodeplug.model import Device
from nodeplug.plugin.context import Context
from nodeplug.plugin.hooks.runner import Execution, HookLoop, Threads
from nodeplug.plugin.observe.gauges import set_gauges, with_public_ids
from nodeplug.plugin.observe.metrics import READY, STALE, Metric, render_registered

log = logging.getLogger(__name__)

DROPPED_LINES = Metric(
    "nodeplug_log_lines_dropped_total", "counter", "Lines of output that nobody took in time."
)

_MAX_HEAD_BYTES = 8192
_MAX_CONNECTIONS = 64
_CONNECTION_SECONDS = 10
_COLLECT_SECONDS = 5
_REFRESH_SECONDS = 0.5  # a kubelet's probe waits for one
_ACCEPT_PAUSE_SECONDS = 0.1
_COMPLAINT_SECONDS = 600
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@contextlib.asynccontextmanager
async def serve_probes(address: str, context: Context) -> AsyncIterator[None]:
    probes = _Probes(context)
    with _bind(address) as listening:
        accepting = asyncio.create_task(probes.accept_from(listening))
        try:
            yield
        finally:
            accepting.cancel()
            await asyncio.wait([accepting])
            await probes.close()


def _bind(address: str) -> socket.socket:
    host, colon, port = address.rpartition(":")
    if not colon or not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise ConfigError(
            f"cannot listen on {address!r}", "give --listen as [HOST]:PORT, such as ':8080'"
        )
    host = host.strip("[]")
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, int(port)), family=family, dualstack_ipv6=both)
    except OSError as error:
        fix = fix_for(error, "choose another address with --listen")
        raise ConfigError(f"cannot listen on {address}: {error.strerror}", fix) from None


def _most_connections() -> int:
    """Anyone may connect, and must not take the descriptors that serving pods needs."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MAX_CONNECTIONS if limit < 0 else max(1, min(_MAX_CONNECTIONS, limit // 8))


class _Probes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._connections: dict[asyncio.Task[None], None] = {}  # oldest first
        self._liveness: asyncio.Task[str | None] | None = None
        self._collecting = Threads(HookLoop())
        self._collection: Execution | None = None
        self._collect_by = 0.0
        self._collected = True
        self._measured: object = None

    async def accept_from(self, listening: socket.socket) -> NoReturn:
        """Without descriptors, asyncio's own server logs ever more tracebacks a second."""
        loop = asyncio.get_running_loop()
        listening.setblocking(False)
        quiet_until = -math.inf
        while True:
            try:
                connection, _ = await loop.sock_accept(listening)
                self._accept(*await asyncio.open_connection(sock=connection, limit=_MAX_HEAD_BYTES))
            except ConnectionError:  # the caller has left
                await asyncio.sleep(0)
            except OSError as error:
                if loop.time() > quiet_until:
                    quiet_until = loop.time() + _COMPLAINT_SECONDS
                    fix = fix_for(error, "see that the node has memory to spare")
                    log.error(with_fix(f"cannot accept a probe or a scrape: {error.strerror}", fix))
                await asyncio.sleep(_ACCEPT_PAUSE_SECONDS)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # The oldest gives way, so that idle connections cannot lock out the liveness probe.
        if len(self._connections) >= _most_connections():
            oldest = next(iter(self._connections))
            del self._connections[oldest]
            oldest.cancel()
        task = asyncio.create_task(self._converse(reader, writer))
        self._connections[task] = None

        def hang_up(_: object) -> None:
            self._connections.pop(task, None)
            writer.transport.abort()

        task.add_done_callback(hang_up)

    async def close(self) -> None:
        self._collecting.close()
        tasks = [*self._connections, *filter(None, [self._liveness])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_CONNECTION_SECONDS):
                head = await reader.readuntil(b"\r\n\r\n")
                method, _, rest = head.partition(b" ")
                writer.write(await self._answer(method, rest.partition(b" ")[0].partition(b"?")[0]))
                writer.close()
                await writer.wait_closed()

    async def _answer(self, method: bytes, path: bytes) -> bytes:
        status, metrics = self._context.status, self._context.metrics
        if method != b"GET":
            return _response(HTTPStatus.METHOD_NOT_ALLOWED)
        if path == b"/health":
            return _verdict(await self._problem())
        if path == b"/ready":
            await status.refresh(_REFRESH_SECONDS)
            reason = status.reason
            return _verdict(reason and with_public_ids(reason, self._devices()))
        if path == b"/metrics":
            await self._measure_devices()
            metrics.set(READY, value=status.ready)
            metrics.set(DROPPED_LINES, value=Backlog.dropped)
            return _response(HTTPStatus.OK, metrics.render() + await self._collect(), _METRICS_TYPE)
        return _response(HTTPStatus.NOT_FOUND)

    async def _measure_devices(self) -> None:
        """At a scrape, so that nothing polls for a metric."""
        context, allocations = self._context, self._context.allocations
        if not allocations.discovered:
            return
        if any(each.ours and each.api != "dra" for each in allocations.current.devices):
            await context.runtime.ready()
        state = allocations.discovered, allocations.current, context.runtime.last_ready
        if state != self._measured:
            self._measured = state
            set_gauges(context.metrics, *state)
        none = dict.fromkeys(allocations.discovered.resources, 0)
        context.metrics.replace(STALE, {(k,): n for k, n in {**none, **allocations.stale}.items()})

    def _devices(self) -> Iterable[Device]:
        snapshot = self._context.allocations.discovered
        return snapshot.devices() if snapshot else ()

    async def _collect(self) -> bytes:
        """An author's collector may ask the hardware, so it must stay off the serving loop."""
        clock = self._context.clock
        if self._collection is None or self._collection.done.is_set():
            self._collection = self._collecting.start(lambda finish: render_registered())
            self._collect_by = clock.now() + _COLLECT_SECONDS
        collection = self._collection
        done = await clock.wait(collection.done, self._collect_by - clock.now())
        if self._collected and (collection.error or not done):
            fault = "raised an exception" if done else "timed out"
            log.warning("/metrics lacks the driver's own: one %s", fault, exc_info=collection.error)
        self._collected = done and not collection.error
        return bytes(collection.value) if self._collected else b""

    async def _problem(self) -> str | None:
        """Requests that overlap share one round of calls."""
        if self._liveness is None or self._liveness.done():
            self._liveness = asyncio.create_task(self._context.sockets.problem())
        return await asyncio.shield(self._liveness)


def _verdict(problem: str | None) -> bytes:
    if problem:
        return _response(HTTPStatus.SERVICE_UNAVAILABLE, f"{encodable(problem)}\n".encode())
    return _response(HTTPStatus.OK)


def _response(
    status: HTTPStatus, body: bytes = b"", kind: str = "text/plain; charset=utf-8"
) -> bytes:
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\n"
        f"Content-Length: {len(body)}\r\nX-Content-Type-Options: nosniff\r\n"
        "Allow: GET\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body
