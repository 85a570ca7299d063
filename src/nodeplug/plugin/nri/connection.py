"""The connection to the container runtime: dialling, registering, and its calls."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn, Protocol

from nodeplug._lib.host.backoff import Backoff
from nodeplug._lib.wire import nri, sockets
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import nri_pb2 as pb
from nodeplug._lib.wire.ttrpc import Disconnected, Handlers, TtrpcPeer
from nodeplug.errors import NodeplugError, PrepareError, Reason
from nodeplug.plugin.context import Context

log = logging.getLogger(__name__)

_STATUS_KEY = "nri"
_INDEX = "50"  # a runtime calls its plugins in this order, from 00 to 99
_HANDSHAKE_SECONDS = 15
_SECOND_LIST_SECONDS = 3
_SHARE_OF_THE_TIMEOUT = 0.75  # a runtime that times out starts the pod anyway
_FIX = (
    "see that the container runtime is running with NRI on (containerd 1.7 has it off), "
    "and mount its socket's directory or pass --nri-socket"
)


class SandboxListener(Protocol):
    async def started(self, pod: pb.PodSandbox, deadline: float) -> None:
        """Raise NodeplugError to fail the sandbox."""

    async def stopped(self, pod: pb.PodSandbox, deadline: float) -> None: ...

    async def removed(self, pod: pb.PodSandbox, deadline: float) -> None: ...

    async def before_listing(self) -> Callable[[Sequence[pb.PodSandbox]], None]:
        """Returns what is to be told of all sandboxes, once the runtime has listed them."""

    async def may_have_missed(self) -> bool:
        """Whether a second list is worth a connection. Raises OSError."""

    def listed_again(self, pods: Sequence[pb.PodSandbox]) -> None:
        """Once for each connection, with no pods if there was no second list."""


class RuntimeConnection:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._clock = context.clock
        self._path = context.settings.nri_socket
        self._connected = asyncio.Event()
        self._runtime = ""
        self._patience = 0.0
        self._trouble = self._reason("it has not answered yet")
        context.status.set(_STATUS_KEY, self._trouble._replace(kind="starting", fix=""))

    async def wait(self, deadline: float) -> None:
        """Until it is connected. Raises PrepareError at the deadline."""
        if not await self._clock.wait(self._connected, deadline - self._clock.now()):
            cause = f"the pod would start without its network devices: {self._trouble.cause}"
            raise PrepareError(cause, _FIX)

    async def run(self, listener: SandboxListener) -> NoReturn:
        sockets.check_path(self._path)
        backoff = Backoff(first=0.02, last=0.5, jitter=False)
        while True:
            why = await self._serve_once(listener)
            if self._connected.is_set():
                self._connected.clear()
                backoff.reset()
            self._trouble = self._reason(why)
            if self._context.status.set(_STATUS_KEY, self._trouble):
                log.warning("%s", self._trouble)
            await self._clock.sleep(backoff.pause())

    def _reason(self, why: str) -> Reason:
        cause = f"the container runtime's NRI is not connected at {self._path}: {why}"
        return Reason("runtime", cause, _FIX)

    async def _serve_once(self, listener: SandboxListener) -> str:
        """Returns why the connection could not be made, or has ended."""
        try:
            handlers = self._handlers(listener, await listener.before_listing())
            peer = await self._dial(handlers)
        except OSError as error:
            return ": ".join(map(str, filter(None, (error.filename, error.strerror or error))))
        with contextlib.closing(peer):
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(peer.run())
                    tasks.create_task(self._register(peer, self._connected))
                    tasks.create_task(self._look_again(listener))
            except* Disconnected as ends:
                why = str(ends.exceptions[0])
        return why

    async def _dial(self, handlers: Handlers) -> TtrpcPeer:
        reader, writer = await asyncio.open_unix_connection(self._path)
        return TtrpcPeer(
            reader, writer, handlers, serves=nri.PLUGIN_CHANNEL, calls=nri.RUNTIME_CHANNEL
        )

    async def _look_again(self, listener: SandboxListener) -> None:
        """A sandbox that starts while a plugin connects may be in neither its list nor an event."""
        await self._connected.wait()
        await self._clock.sleep(_SECOND_LIST_SECONDS)
        pods: Sequence[pb.PodSandbox] = ()
        try:
            if await listener.may_have_missed():
                pods = await self._list()
        except* (OSError, Disconnected) as errors:
            log.warning("cannot look for sandboxes that NRI left out: %s", errors.exceptions[0])
        listener.listed_again(pods)

    async def _list(self) -> list[pb.PodSandbox]:
        """Only a new connection gets a list. The first stays, so that no further gap opens."""
        pods: list[pb.PodSandbox] = []
        listed = asyncio.Event()

        async def configure(request: pb.ConfigureRequest) -> pb.ConfigureResponse:
            return pb.ConfigureResponse(events=nri.event_bit(pb.REMOVE_POD_SANDBOX))  # 0 means all

        async def synchronize(request: pb.SynchronizeRequest) -> pb.SynchronizeResponse:
            pods.extend(request.pods)
            if not request.more:
                listed.set()
            return pb.SynchronizeResponse(more=request.more)

        ignored = (nri.SHUTDOWN, nri.STATE_CHANGE, nri.SANDBOX_CALLS[pb.REMOVE_POD_SANDBOX])
        peer = await self._dial(
            {
                nri.CONFIGURE: configure,
                nri.SYNCHRONIZE: synchronize,
                **dict.fromkeys(ignored, _ignore),
            }
        )
        with contextlib.closing(peer):
            async with asyncio.TaskGroup() as tasks:
                reading = tasks.create_task(peer.run())
                await self._register(peer, listed)
                reading.cancel()
        return pods

    async def _register(self, peer: TtrpcPeer, listed: asyncio.Event) -> None:
        request = pb.RegisterPluginRequest(plugin_name=self._context.driver.name, plugin_idx=_INDEX)
        try:
            async with self._clock.timeout(_HANDSHAKE_SECONDS):
                await peer.call(nri.REGISTER_PLUGIN, request)
                await listed.wait()
        except RpcError as error:
            raise Disconnected(f"it refused the plugin: {error.message}") from None
        except TimeoutError:
            raise Disconnected(f"it did not list its pods in {_HANDSHAKE_SECONDS} s") from None

    def _handlers(
        self, listener: SandboxListener, on_listed: Callable[[Sequence[pb.PodSandbox]], None]
    ) -> Handlers:
        pods: list[pb.PodSandbox] = []
        reactions: dict[pb.Event, Callable[[pb.PodSandbox, float], Awaitable[None]]] = {
            pb.RUN_POD_SANDBOX: listener.started,
            pb.STOP_POD_SANDBOX: listener.stopped,
            pb.REMOVE_POD_SANDBOX: listener.removed,
        }
        self._patience = _SHARE_OF_THE_TIMEOUT * nri.DEFAULT_TIMEOUT_SECONDS

        async def configure(request: pb.ConfigureRequest) -> pb.ConfigureResponse:
            self._runtime = f"{request.runtime_name} {request.runtime_version}"
            if request.request_timeout > 0:
                self._patience = _SHARE_OF_THE_TIMEOUT * request.request_timeout / 1000
            return pb.ConfigureResponse(events=sum(map(nri.event_bit, reactions)))

        async def synchronize(request: pb.SynchronizeRequest) -> pb.SynchronizeResponse:
            pods.extend(request.pods)
            if not request.more:
                on_listed(pods.copy())
                pods.clear()
                self._connected.set()
                self._context.status.set(_STATUS_KEY, None)
                log.info("connected to the NRI of %s", self._runtime)
            return pb.SynchronizeResponse(more=request.more)

        async def react(
            event: pb.Event, request: pb.PodSandboxRequest | pb.StateChangeEvent
        ) -> pb.Empty:
            try:
                if reaction := reactions.get(event):
                    await reaction(request.pod, self._clock.now() + self._patience)
            except NodeplugError as error:
                # Every plugin's errors end up in one event of the pod.
                raise RpcError(Code.UNKNOWN, f"{self._context.driver.name}: {error}") from None
            return pb.Empty()

        return {
            nri.CONFIGURE: configure,
            nri.SYNCHRONIZE: synchronize,
            nri.SHUTDOWN: _ignore,
            nri.STATE_CHANGE: lambda request: react(request.event, request),
            **{call: functools.partial(react, event) for event, call in nri.SANDBOX_CALLS.items()},
        }


async def _ignore(request: object) -> pb.Empty:
    return pb.Empty()
