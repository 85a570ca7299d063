"""What the managers of one running kubelet share: the node, their tasks, and calls to plugins.

Every task belongs to the run, and ends with it. Every call is on record in the journal, has its
deadline on the kubelet's clock, and fails in the words of grpc-go.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from nodeplug._lib.host import layout
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.kube.releases import Release
from nodeplug._lib.wire import sockets
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.methods import Request, Response, Stream, Unary
from nodeplug.kubelet.apiserver import ApiServer
from nodeplug.kubelet.errors import Failure
from nodeplug.kubelet.journal import Journal
from nodeplug.kubelet.pods import Pod
from nodeplug.kubelet.runtime.cri import CriRuntime
from nodeplug.kubelet.runtime.nri import NriRuntime

T = TypeVar("T")
DIAL_SECONDS = 10
_DEADLINE = "context deadline exceeded"
_CLOSING = "grpc: the client connection is closing"
_TOO_LARGE = re.compile(r"Received message larger than max (\(\d+ vs\. \d+\))")
_HUNG_UP = re.compile(r"Socket closed|Connection reset by peer|Broken pipe")


class Tasks:
    """Owns background tasks: reports those that fail, and ends them all."""

    def __init__(self, on_failure: Callable[[BaseException], object]) -> None:
        self._on_failure = on_failure
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        if self._closed:
            task.cancel()
        return task

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        while self._running:
            await asyncio.wait(self._running.copy())

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_failure(error)


@dataclass(frozen=True)
class KubeletContext:
    root: Path
    cdi_directory: Path
    host_root: Path | None
    node_name: str
    version: Release
    dra: bool
    wiping_delay: float
    api: ApiServer | None
    clock: Clock
    journal: Journal
    nri: NriRuntime
    runtime: CriRuntime
    tasks: Tasks
    pods: Mapping[str, Pod]  # by UID
    terminating: Mapping[str, Pod]  # force-deleted, and still running
    advertised: set[str]  # the resource names on the Node object
    release_pod: Callable[[Pod], Awaitable[None]]
    before_first_admission: Callable[[], Awaitable[None]]

    def active_pods(self) -> set[str]:
        return {uid for uid, pod in self.pods.items() if pod.active}

    @property
    def plugin_directory(self) -> Path:
        return self.root / layout.DEVICE_PLUGINS


class PluginConnection:
    """Deadlines follow the kubelet's clock, and transport errors read as Go's do."""

    def __init__(
        self, context: KubeletContext, path: Path, authority: str, plugin: str = ""
    ) -> None:
        self.path = path
        self.plugin = plugin
        self._context = context
        self._client = RpcClient(path, authority=authority)

    async def dial(self, seconds: float = DIAL_SECONDS) -> None:
        """Keep trying until the plugin listens."""
        try:
            async with self._context.clock.timeout(seconds):
                if len(os.fsencode(self.path)) > sockets.MAX_PATH_BYTES:
                    # Nothing can listen there. grpc would wait in a way that outlasts closing the
                    # channel, and hangs the interpreter when it later collects its garbage.
                    await asyncio.Event().wait()
                await self._client.connected()
        except TimeoutError:
            raise Failure(_DEADLINE) from None

    async def lost(self) -> None:
        await self._client.disconnected()

    async def close(self) -> None:
        """Calls in flight fail with CANCELLED."""
        await self._client.close()

    async def call(
        self, method: Unary[Request, Response], request: Request, seconds: float | None = None
    ) -> Response:
        journal, clock = self._context.journal, self._context.clock
        sent = journal.emit("call", self.plugin, self.path, call=method.name, request=request)
        journal.pending_calls[sent.number] = sent

        def record(**outcome: object) -> None:
            journal.emit(
                "reply",
                self.plugin,
                self.path,
                call=method.name,
                request=request,
                duration=clock.now() - sent.time,
                **outcome,
            )

        try:
            try:
                with self._errors_of_go():
                    async with clock.timeout(seconds):
                        real = None if clock.may_stand_still else seconds
                        response = await self._client.call(method, request, timeout=real)
            finally:
                del journal.pending_calls[sent.number]
        except RpcError as error:
            record(error=str(error), code=error.code)
            raise
        record(response=response)
        return response

    async def stream(self, method: Stream[Request, Response]) -> AsyncGenerator[Response, None]:
        journal = self._context.journal
        journal.emit("call", self.plugin, self.path, call=method.name, request=method.request())
        try:
            with self._errors_of_go():
                async with contextlib.aclosing(self._client.stream(method)) as responses:
                    async for response in responses:
                        yield response
        except RpcError as error:
            journal.emit(
                "reply", self.plugin, self.path, call=method.name, error=str(error), code=error.code
            )
            raise
        journal.emit("reply", self.plugin, self.path, call=method.name)

    def unreachable(self) -> RpcError:
        """What a call gives while nothing listens."""
        missing = sockets.identity(self.path) is None
        why = "no such file or directory" if missing else "connection refused"
        dialing = f"transport: Error while dialing: dial unix {self.path}: connect: {why}"
        return RpcError(Code.UNAVAILABLE, f'connection error: desc = "{dialing}"')

    @contextlib.contextmanager
    def _errors_of_go(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise RpcError(Code.DEADLINE_EXCEEDED, _DEADLINE) from None
        except asyncio.CancelledError:
            # grpc reports a closed channel as a cancellation, though nobody cancelled the task.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RpcError(Code.CANCELLED, _CLOSING) from None
        except RpcError as error:
            raise self._reworded(error) from None

    def _reworded(self, error: RpcError) -> RpcError:
        code, text = error.code, error.message
        if code is Code.DEADLINE_EXCEEDED and text == "Deadline Exceeded":
            return RpcError(code, _DEADLINE)
        if code is Code.RESOURCE_EXHAUSTED and (sizes := _TOO_LARGE.search(text)):
            return RpcError(code, f"grpc: received message larger than max {sizes[1]}")
        if code is Code.UNAVAILABLE and text.startswith("failed to connect to all addresses"):
            return self.unreachable()
        if code is Code.UNAVAILABLE and _HUNG_UP.search(text):
            return RpcError(code, "error reading from server: EOF")
        return error
