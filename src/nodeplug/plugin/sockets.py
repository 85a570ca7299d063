"""The plugin's sockets: named afresh, watched, and replaced when they are lost or dead."""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.events import FileEvents
from nodeplug._lib.host.files import fix_for, remove
from nodeplug._lib.wire import sockets
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import RpcError
from nodeplug._lib.wire.methods import Unary
from nodeplug._lib.wire.server import Route, Server
from nodeplug._names import digest
from nodeplug.errors import ServeError
from nodeplug.plugin.observe.metrics import REPAIRS, Metrics

log = logging.getLogger(__name__)

_PROBE_SECONDS = 10  # grpc never reports a dead listener, so we look
_CALL_SECONDS = 5
_LISTEN_PAUSES = (0.006, 2.0)  # 3 s in all: a starting kubelet may delete a socket in the making
_UNTIL_CALLS_END = 10 * 365 * 86400


def fresh_socket_path(directory: Path, owner: str) -> Path:
    """A name that is new at each start, since a kubelet holds a path's failures against it.

    This also removes the dead sockets that `owner` (a resource or driver) left earlier. That must
    precede listening: on Kubernetes 1.32, removing one later deregisters the live plugin.
    """
    remove_dead_sockets(sockets_of(directory, owner))
    name = f"{digest(owner)[:8]}-{os.urandom(3).hex()}.sock"
    readable = re.sub(r"[^A-Za-z0-9]+", "-", owner.rpartition("/")[2])[:24].strip("-")
    path = directory / f"{readable}-{name}"
    if len(os.fsencode(path)) > sockets.MAX_PATH_BYTES:
        path = directory / name
    sockets.check_path(path)
    return path


def sockets_of(directory: Path, owner: str) -> Iterable[Path]:
    return sockets_by_digest(directory, digest(owner))


def sockets_by_digest(directory: Path, owner_digest: str) -> Iterable[Path]:
    return directory.glob(f"*{owner_digest[:8]}-??????.sock")


def remove_dead_sockets(paths: Iterable[Path]) -> None:
    for path in paths:
        if sockets.probe(path) is sockets.State.DEAD:
            remove(path)


def _next_socket_path(path: Path) -> Path:
    """Counting on from a fresh name, unlike drawing again, cannot repeat an earlier one."""
    stem, _, number = path.stem.rpartition("-")
    return path.with_stem(f"{stem}-{(int(number, 16) + 1) % 16**6:06x}")


class ServedSocket:
    """One socket, served by one server after another."""

    def __init__(
        self,
        path: Path,
        routes: Sequence[Route],
        probe: Unary[Any, Any],
        clock: Clock,
        on_repair: Callable[[], None],
        on_move: Callable[[], None],
    ) -> None:
        self.path = path
        self.probe = probe
        self._routes = routes
        self._clock = clock
        self._on_repair = on_repair
        self._on_move = on_move
        self._server: Server | None = None
        self._pinned: set[Server] = set()
        self._retired: dict[Server, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()
        self._closed = False

    async def ensure(self) -> None:
        """Listen, unless a listener of ours is at the path. Raises ServeError."""
        async with self._changing:
            old = self._server
            if self._closed or (old and old.owns_path() and not self._is_dead()):
                return
            self._server = await self._listen()
            if old:
                self._retire_if_unused(old)
                self._on_repair()

    async def move(self, routes: Sequence[Route]) -> None:
        """Serve `routes` under a new name, and remove the old one. Raises ServeError."""
        async with self._changing:
            old = self._server
            lost = old and not old.owns_path()
            self.path, self._routes = _next_socket_path(self.path), routes
            self._server = await self._listen()
            if old:
                old.unlink()
                self._retire_if_unused(old)
            if lost:
                self._on_repair()
            self._on_move()

    def pin(self) -> Callable[[], None]:
        """Keep the current server, which a kubelet is about to dial, even if its path is lost.

        A server that is stopping cancels the calls that are just arriving, and a pod whose
        Allocate fails is rejected for good. Returns a function that lets the server go.
        """
        server = self._server
        assert server, "pinned before listening"
        self._pinned.add(server)

        def release() -> None:
            self._pinned.discard(server)
            self._retire_if_unused(server)

        return release

    def _retire_if_unused(self, server: Server) -> None:
        if server not in (self._server, *self._pinned):
            # Its calls go on: ending a ListAndWatch would make every device unhealthy.
            task = asyncio.create_task(server.stop(_UNTIL_CALLS_END, unlink=False))
            self._retired[server] = task
            task.add_done_callback(lambda _: self._retired.pop(server))

    async def close(self, grace: float) -> None:
        async with self._changing:
            self._closed = True
        retired = dict(self._retired)
        stops = [server.stop(grace, unlink=False) for server in retired]
        stops += [server.stop(grace) for server in {self._server, *self._pinned} if server]
        await asyncio.gather(*stops, *retired.values())

    def _is_dead(self) -> bool:
        return sockets.probe(self.path) is sockets.State.DEAD

    async def _listen(self) -> Server:
        pauses = Backoff(*_LISTEN_PAUSES, jitter=False)
        while True:
            try:
                self.path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
                return await Server.start(self.path, self._routes)
            except OSError as error:
                if pauses.upcoming == _LISTEN_PAUSES[1]:
                    fix = "make its directory writable, with room to spare, and restart the plugin"
                    raise ServeError(
                        f"cannot listen on {self.path}: {error.strerror or error}",
                        fix_for(error, fix),
                    ) from None
            await self._clock.sleep(pauses.pause())


class ServedSockets:
    """All of a plugin's sockets, under one watch and one timer."""

    def __init__(self, clock: Clock, metrics: Metrics, grace: float) -> None:
        self._clock = clock
        self._metrics = metrics
        self._grace = grace
        self._open: set[ServedSocket] = set()
        self._suspect = asyncio.Event()

    @contextlib.asynccontextmanager
    async def listen(
        self,
        path: Path,
        routes: Sequence[Route],
        probe: Unary[Any, Any],
        on_repair: Callable[[], object] = lambda: None,
    ) -> AsyncIterator[ServedSocket]:
        """Serve at `path` for as long as the block lasts, then remove it and drain calls.

        `probe` is a method that is harmless with an empty request. End streams before leaving.
        """

        def repaired() -> None:
            log.info("listening again on %s, which was removed or dead", listener.path)
            self._metrics.add(REPAIRS)
            on_repair()

        listener = ServedSocket(path, routes, probe, self._clock, repaired, self._suspect.set)
        try:
            await listener.ensure()
            self._open.add(listener)
            self._suspect.set()
            yield listener
        finally:
            self._open.discard(listener)
            await listener.close(self._grace)

    async def supervise(self) -> NoReturn:
        """Repair sockets, and raise ServeError when one cannot be."""
        self._metrics.add(REPAIRS, amount=0)
        with contextlib.closing(FileEvents(self._suspect.set)) as events:
            while True:
                self._suspect.clear()
                await events.follow(listener.path for listener in self._open)
                for listener in list(self._open):
                    await listener.ensure()
                await self._clock.wait(self._suspect, _PROBE_SECONDS)

    async def problem(self) -> str | None:
        """Make a real call on each socket, and describe the first that fails."""
        for listener in list(self._open):
            path = listener.path
            try:
                await listener.ensure()
                async with RpcClient(path := listener.path) as client:
                    await client.call(listener.probe, timeout=_CALL_SECONDS)
            except (RpcError, ServeError) as error:
                if listener in self._open and listener.path == path:
                    return f"{path} does not answer: {error}"
        return None
