"""Staying registered with whichever kubelet runs.

A kubelet never dials a plugin again once its ListAndWatch stream has ended, and may accept a
registration without opening one. So "registered" means that a stream is open, however late it came,
for the last attempt that the kubelet took. We register only while none is.

Each attempt has a socket name of its own: from 1.37 a kubelet refuses a name that it holds, and
then goes on refusing it until it restarts. An earlier attempt's stream is served and never ended,
since from 1.25 to 1.36 its end closes the newest connection.
"""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.wire import methods, sockets
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.server import Route
from nodeplug.errors import Reason
from nodeplug.plugin.context import Context
from nodeplug.plugin.deviceplugin.service import ResourceService
from nodeplug.plugin.observe.metrics import RESTARTS
from nodeplug.plugin.observe.status import refusal
from nodeplug.plugin.sockets import ServedSocket, fresh_socket_path

log = logging.getLogger(__name__)

# A restarted kubelet admits pods a second after its socket appears, and rejects them for good if
# their devices are not listed by then. So the first retries are quick.
_FIRST_RETRY = 0.005
_LAST_RETRY = 1.0
_REGISTER_SECONDS = 15  # it includes the kubelet's dial back, which may take 10
# The wait for a stream grows, or a kubelet that is always slow would never catch up.
_FIRST_STREAM_SECONDS = 1.0
_LAST_STREAM_SECONDS = 16.0
_LATE_STREAM_SECONDS = 60  # for which an attempt's server outlives it, in case its stream comes
_RECHECK_SECONDS = 10


@dataclass(eq=False)
class _Attempt:
    number: int
    sent: bool = False
    expects_stream: bool = False
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    kubelet: object = None  # the identity of its socket when the stream opened


class ResourceRegistration:
    def __init__(self, context: Context, service: ResourceService, kubelet_socket: Path) -> None:
        self._context = context
        self._service = service
        self._socket = kubelet_socket
        self._log = logging.LoggerAdapter(log, {"resource": service.name})
        self._news = asyncio.Event()
        self._attempt = _Attempt(0)
        self._streaming: _Attempt | None = None
        self._oldest_valid = 0  # the kubelet has replaced or dropped the attempts before this one
        self._patience = Backoff(_FIRST_STREAM_SECONDS, _LAST_STREAM_SECONDS, jitter=False)
        self._registered_before = False

    def routes(self) -> list[Route]:
        """What the socket of the coming attempt serves."""
        attempt = self._attempt
        return self._service.routes(lambda ended: self._stream_opened(attempt, ended))

    def kubelet_changed(self) -> None:
        self._news.set()

    def waiting(self, cause: str, fix: str = "") -> None:
        self._not_ready(Reason("unregistered", cause, fix), logging.INFO)

    def _not_ready(self, reason: Reason, level: int) -> None:
        if self._context.status.set(self._service.name, reason):
            self._log.log(level, "%s", reason)

    async def serve(self) -> NoReturn:
        """Listen beside the kubelet's socket, and stay registered, until cancelled."""
        path = await asyncio.to_thread(fresh_socket_path, self._socket.parent, self._service.name)
        async with self._context.sockets.listen(path, self.routes(), methods.GET_OPTIONS) as socket:
            try:
                await self.run(socket)
            finally:
                await self._service.end_streams()

    async def run(self, listener: ServedSocket) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._follow(sockets.identity(self._socket), listener, tasks)
                self._service.expect_readmission()

    async def _follow(
        self, kubelet: object, listener: ServedSocket, tasks: asyncio.TaskGroup
    ) -> None:
        """Stay registered with one kubelet, or wait for one, until its socket changes."""

        def replaced() -> bool:
            return sockets.identity(self._socket) != kubelet

        clock, retries = self._context.clock, Backoff(_FIRST_RETRY, _LAST_RETRY, jitter=False)
        self._patience.reset()
        while not replaced():
            if self._attempt.sent and not self._streaming:
                self._attempt = _Attempt(self._attempt.number + 1)
                await listener.move(self.routes())
                continue
            if not self._streaming and self._kubelet_listens():
                await self._try(listener, tasks, replaced)
            if self._streaming:
                began = clock.now()
                await self._stay()
                if clock.now() - began > _LAST_RETRY:
                    retries.reset()
            seconds = retries.pause() if kubelet or self._attempt.sent else _RECHECK_SECONDS
            await self._until(lambda: self._streaming or replaced(), seconds)

    async def _until(self, check: Callable[[], object], seconds: float | None = None) -> bool:
        try:
            async with self._context.clock.timeout(seconds):
                while not check():
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            return False
        return True

    def _kubelet_listens(self) -> bool:
        """Looking first spends no socket name on a kubelet that is away."""
        state = sockets.probe(self._socket)
        if state is sockets.State.MISSING:
            self.waiting(
                f"waiting for the kubelet: there is no socket at {self._socket}",
                "if the kubelet is running, mount its device plugin directory or set "
                "--plugin-directory",
            )
        elif state is sockets.State.DEAD:
            self._unanswered()
        return state not in (sockets.State.MISSING, sockets.State.DEAD)

    def _unanswered(self) -> None:
        self.waiting(f"waiting for the kubelet: {self._socket} does not answer")

    async def _try(
        self, listener: ServedSocket, tasks: asyncio.TaskGroup, replaced: Callable[[], bool]
    ) -> None:
        name, attempt = self._service.name, self._attempt
        await listener.ensure()  # a new kubelet has deleted our socket
        release = listener.pin()
        attempt.sent = attempt.expects_stream = True
        error = await self._register(listener.path)
        if error and error.code is not Code.DEADLINE_EXCEEDED:
            attempt.expects_stream = False
        tasks.create_task(self._keep_serving(attempt, release))
        if error is None:
            self._oldest_valid = attempt.number
            self._streaming = attempt if attempt.opened.is_set() else None
            if not await self._until(
                lambda: self._streaming or replaced(), self._patience.upcoming
            ):
                self._patience.pause()  # the next wait is longer
                self.waiting(f"the kubelet accepted {name} but has not asked for its devices")
        elif error.code is Code.UNKNOWN:
            # A name that is new each time would make each refusal news to the log.
            message = error.message.replace(listener.path.name, "<socket>")
            self._not_ready(refusal(name, message), logging.ERROR)
        else:
            self._unanswered()

    async def _register(self, endpoint: Path) -> RpcError | None:
        request = pb.RegisterRequest(
            version=methods.DEVICE_PLUGIN_VERSION,
            endpoint=endpoint.name,
            resource_name=self._service.name,
            options=self._service.options,  # up to 1.24 the kubelet reads only these
        )
        try:
            async with RpcClient(self._socket) as client:
                await client.call(methods.REGISTER, request, timeout=_REGISTER_SECONDS)
        except RpcError as error:
            return error
        return None

    def _stream_opened(self, attempt: _Attempt, ended: asyncio.Event) -> None:
        # The first after a Register is the kubelet's. Others, such as a debugger's, do not count.
        if not attempt.expects_stream:
            return
        attempt.expects_stream = False
        attempt.ended, attempt.kubelet = ended, sockets.identity(self._socket)
        attempt.opened.set()
        if attempt.number >= self._oldest_valid:
            self._oldest_valid, self._streaming = attempt.number, attempt
            self._news.set()

    async def _keep_serving(self, attempt: _Attempt, release: Callable[[], None]) -> None:
        """Keep an attempt's server for as long as the kubelet may call it."""
        if attempt.expects_stream:
            await self._context.clock.wait(attempt.opened, _LATE_STREAM_SECONDS)
            attempt.expects_stream = False
        if attempt.opened.is_set():
            await attempt.ended.wait()
            self._news.set()
        release()

    async def _stay(self) -> None:
        """Be ready until the stream ends, or another kubelet's socket appears."""
        name = self._service.name
        self._context.status.set(name, None)
        self._context.metrics.add(RESTARTS, name, amount=self._registered_before)
        self._registered_before = True
        self._log.info("registered %s with the kubelet", name)
        await self._until(self._is_lost)
        self._oldest_valid += 1
        self._streaming = None
        self.waiting(f"the kubelet stopped listening to {name}; registering again")

    def _is_lost(self) -> bool:
        attempt = self._streaming
        return (
            not attempt
            or attempt.ended.is_set()
            or sockets.identity(self._socket) not in (attempt.kubelet, None)
        )
