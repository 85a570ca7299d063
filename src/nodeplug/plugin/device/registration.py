"""Staying registered with whichever kubelet runs.

A kubelet never dials a plugin again once its ListAndWatch stream has ended, and may accept a
registration without opening one. So "registered" means that the stream is open. We register only
while it is not: a second registration replaces the first in the kubelet, and the end of either
stream then breaks the other.
"""

import asyncio
import logging
from pathlib import Path
from typing import NoReturn

from nodeplug.diagnosis import explain
from nodeplug.plugin.context import Context
from nodeplug.plugin.device.service import ResourceService
from nodeplug.plugin.listeners import Listener
from nodeplug.plugin.metrics import RESTARTS
from nodeplug.wire import methods, sockets
from nodeplug.wire.client import Client
from nodeplug.wire.errors import Code, RpcError
from nodeplug.wire.messages import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)

# A restarted kubelet admits pods a second after its socket appears, and rejects them for good if
# their devices are not listed by then. So the first retries are quick.
_FIRST_RETRY = 0.005
_LAST_RETRY = 1.0
_REGISTER_SECONDS = 15  # it includes the kubelet's dial back, which may take 10
_STREAM_SECONDS = 1.0
_RECHECK_SECONDS = 10


class Registration:
    def __init__(self, context: Context, service: ResourceService, kubelet_socket: Path) -> None:
        self._context = context
        self._service = service
        self._socket = kubelet_socket
        self._log = logging.LoggerAdapter(log, {"resource": service.name})
        self._news = asyncio.Event()
        self._streams: asyncio.Queue[asyncio.Event] = asyncio.Queue(maxsize=1)
        self._registered_before = False
        service.on_stream = self._stream_opened

    def kubelet_changed(self) -> None:
        self._news.set()

    def not_ready(self, reason: str, level: int = logging.INFO) -> None:
        if self._context.status.set(self._service.name, reason):
            self._log.log(level, "%s", reason)

    async def run(self, listener: Listener) -> NoReturn:
        clock = self._context.clock
        pause = _FIRST_RETRY
        while True:
            self._news.clear()
            if sockets.identity(self._socket) is None:
                self.not_ready(
                    f"waiting for the kubelet: there is no socket at {self._socket}. Fix: if the "
                    "kubelet is running, mount its device plugin directory or set "
                    "--plugin-directory"
                )
                pause = _FIRST_RETRY
                await clock.wait(self._news, _RECHECK_SECONDS)
                continue
            await listener.ensure()  # a new kubelet has deleted our socket
            listener.pin()
            if ended := await self._register(listener.path):
                began = clock.now()
                await self._stay(ended)
                if clock.now() - began > _LAST_RETRY:
                    pause = _FIRST_RETRY
            changed = await clock.wait(self._news, pause)
            pause = _FIRST_RETRY if changed else min(2 * pause, _LAST_RETRY)

    def _stream_opened(self, ended: asyncio.Event) -> None:
        # The first after a Register is the kubelet's. Others, such as a debugger's, do not count.
        if self._streams.empty():
            self._streams.put_nowait(ended)

    async def _register(self, endpoint: Path) -> asyncio.Event | None:
        """If the kubelet opens its stream, return the event of that stream's end."""
        name = self._service.name
        self._streams = asyncio.Queue(maxsize=1)
        request = pb.RegisterRequest(
            version=methods.DEVICE_PLUGIN_VERSION,
            endpoint=endpoint.name,
            resource_name=name,
            options=self._service.options,  # up to 1.24 the kubelet reads only these
        )
        try:
            async with Client(self._socket) as client:
                await client.call(methods.REGISTER, request, timeout=_REGISTER_SECONDS)
            async with asyncio.timeout(_STREAM_SECONDS):
                return await self._streams.get()
        except TimeoutError:
            self.not_ready(f"the kubelet accepted {name} but has not asked for its devices")
        except RpcError as error:
            if error.code is Code.UNKNOWN:
                known = explain(error.message)
                advice = f". {known.cause} Fix: {known.fix}" if known else ""
                self.not_ready(
                    f"the kubelet refused {name}: {error.message}{advice}", logging.ERROR
                )
            else:
                self.not_ready(f"waiting for the kubelet: {self._socket} does not answer")
        return None

    async def _stay(self, ended: asyncio.Event) -> None:
        """Be ready until the stream ends, or another kubelet's socket appears."""
        name = self._service.name
        self._context.status.set(name, None)
        self._context.metrics.add(RESTARTS, name, amount=self._registered_before)
        self._registered_before = True
        self._log.info("registered %s with the kubelet", name)

        async def replaced() -> None:
            kubelet = sockets.identity(self._socket)
            while sockets.identity(self._socket) in (kubelet, None):
                self._news.clear()
                await self._news.wait()
            ended.set()

        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(replaced())
            await ended.wait()
            watching.cancel()
        self.not_ready(f"the kubelet stopped listening to {name}; registering again")
