"""The container runtime's end of NRI: it tells its plugins of pods' sandboxes.

A plugin that connects is configured and given all sandboxes, and only then hears of events. One
lock covers that listing and each event, so a plugin misses no sandbox and hears of none twice.
"""

import asyncio
import contextlib
import ctypes
import os
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from nodeplug._lib.host import layout
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.files import remove
from nodeplug._lib.host.procfs import PROC
from nodeplug._lib.wire import nri
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import nri_pb2 as pb
from nodeplug._lib.wire.methods import Request, Response, Unary
from nodeplug._lib.wire.ttrpc import Disconnected, TtrpcPeer
from nodeplug.kubelet.errors import Failure
from nodeplug.kubelet.journal import Journal
from nodeplug.kubelet.pods import Pod

_CLONE_NEWNET = 0x40000000
_PODS_PER_MESSAGE = 100


class PodSandbox:
    """Its namespace is made when a plugin first hears of it, so other tests pay nothing.

    A process that may not make namespaces gets an empty file in its place.
    """

    def __init__(self, pod: Pod, directory: Path) -> None:
        self.id = secrets.token_hex(32)
        self.pod = pod
        self._path = directory / self.id[:16]
        self._descriptor: int | None = None

    def describe(self, *, running: bool) -> pb.PodSandbox:
        """containerd names no namespace once the sandbox's process has ended."""
        pod = self.pod
        message = pb.PodSandbox(id=self.id, name=pod.name, uid=pod.uid, namespace=pod.namespace)
        if running:
            message.linux.namespaces.add(type="mount")
            if not pod.host_network:
                message.linux.namespaces.add(type=nri.NETWORK, path=self._namespace())
        return message

    def close(self) -> None:
        remove(self._path)
        self.pod.network_namespace = None
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _namespace(self) -> str:
        if not os.path.lexists(self._path):
            self._path.parent.mkdir(exist_ok=True)
            with ThreadPoolExecutor(1) as thread:  # which ends, and so leaves the new namespace
                self._descriptor = thread.submit(_open_a_new_namespace).result()
            if self._descriptor is None:
                self._path.touch()
            else:  # not a mount, which would outlive a killed test
                self._path.symlink_to(PROC.directory / f"{os.getpid()}/fd/{self._descriptor}")
        self.pod.network_namespace = str(self._path)
        return str(self._path)


def _open_a_new_namespace() -> int | None:
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        return None
    return os.open(PROC.directory / "thread-self/ns/net", os.O_RDONLY)


@dataclass(eq=False)
class _NriPlugin:
    peer: TtrpcPeer
    name: str = ""
    index: str = ""
    events: int = 0


class NriRuntime:
    """As containerd does, it drops a plugin that is too slow, and starts pods without one.

    request_timeout: seconds for each call, by the kubelet's clock. Plugins learn it on connecting.
    state_change: send every event as a StateChange, as NRI did up to 0.11.
    """

    def __init__(self, root: Path, clock: Clock, journal: Journal) -> None:
        self.socket = root / layout.EMBEDDED_NRI_SOCKET
        self.request_timeout: float = nri.DEFAULT_TIMEOUT_SECONDS
        self.state_change = False
        self._clock = clock
        self._journal = journal
        self._server: asyncio.Server | None = None
        self._connections: dict[_NriPlugin, asyncio.Task[None]] = {}
        self._plugins: list[_NriPlugin] = []
        self._sandboxes: dict[str, PodSandbox] = {}  # by the pod's UID
        self._telling = asyncio.Lock()  # one event or listing at a time

    @property
    def plugins(self) -> list[str]:
        """The names of those that are connected and know of all sandboxes."""
        return [plugin.name for plugin in self._plugins]

    async def start(self) -> None:
        """Listen again after `stop`."""
        if not self._server:
            self._server = await asyncio.start_unix_server(self._accept, self.socket)

    async def stop(self) -> None:
        """Hang up on every plugin, and stop listening. Pods still start and stop, untold."""
        if server := self._server:
            self._server = None
            server.close()
            remove(self.socket)
        for plugin in self._connections:
            plugin.peer.close()
        await asyncio.gather(*self._connections.values())

    async def run_sandbox(self, pod: Pod) -> None:
        """Raises Failure if a plugin refuses it."""
        await self.stop_sandbox(pod)  # the kubelet may have stopped while it made the last one
        async with self._telling:
            sandbox = self._sandboxes[pod.uid] = PodSandbox(pod, self.socket.parent / "netns")
            refusal = await self._tell(pb.RUN_POD_SANDBOX, sandbox)
        if refusal:
            await self.stop_sandbox(pod)
            raise Failure(str(RpcError(Code.UNKNOWN, f"NRI RunPodSandbox failed: {refusal}")))

    async def stop_sandbox(self, pod: Pod) -> None:
        if pod.uid in self._sandboxes:
            async with self._telling:
                if sandbox := self._sandboxes.get(pod.uid):
                    await self._tell(pb.STOP_POD_SANDBOX, sandbox)
                    sandbox.close()
                    self._sandboxes.pop(pod.uid, None)
                    await self._tell(pb.REMOVE_POD_SANDBOX, sandbox)

    def lose_sandboxes(self) -> None:
        """All are gone, and no plugin is told."""
        for plugin in list(self._plugins):
            self._drop(plugin, "the node is going down")
        while self._sandboxes:
            self._sandboxes.popitem()[1].close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._server:
            writer.close()
            return
        registered = asyncio.Event()

        async def register(request: pb.RegisterPluginRequest) -> pb.Empty:
            index = request.plugin_idx
            if not (request.plugin_name and len(index) == 2 and index.isdigit()):
                raise RpcError(Code.UNKNOWN, "a plugin needs a name, and an index of two digits")
            plugin.name, plugin.index = request.plugin_name, index
            registered.set()
            return pb.Empty()

        handlers = {nri.REGISTER_PLUGIN: register}
        plugin = _NriPlugin(
            TtrpcPeer(
                reader, writer, handlers, serves=nri.RUNTIME_CHANNEL, calls=nri.PLUGIN_CHANNEL
            )
        )
        self._connections[plugin] = asyncio.create_task(self._serve(plugin, registered))

    async def _serve(self, plugin: _NriPlugin, registered: asyncio.Event) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(plugin.peer.run())
                await registered.wait()
                await self._introduce(plugin)
        except* (Disconnected, RpcError) as ends:
            self._drop(plugin, str(ends.exceptions[0]))
        except* Exception as errors:
            self._journal.fail(errors.exceptions[0])
        finally:
            del self._connections[plugin]

    async def _introduce(self, plugin: _NriPlugin) -> None:
        configuration = pb.ConfigureRequest(
            runtime_name="nodeplug",
            runtime_version="embedded",
            request_timeout=round(self.request_timeout * 1000),
        )
        plugin.events = (await self._call(plugin, nri.CONFIGURE, configuration)).events or -1
        async with self._telling:
            pods = [sandbox.describe(running=True) for sandbox in self._sandboxes.values()]
            for at in range(0, len(pods) or 1, _PODS_PER_MESSAGE):
                end = at + _PODS_PER_MESSAGE
                request = pb.SynchronizeRequest(pods=pods[at:end], more=end < len(pods))
                await self._call(plugin, nri.SYNCHRONIZE, request)
            self._plugins = sorted([*self._plugins, plugin], key=lambda each: each.index)
        self._journal.emit("nri", plugin.name, message="connected")

    async def _tell(self, event: pb.Event, sandbox: PodSandbox) -> RpcError | None:
        """The first plugin's refusal, if there is one."""
        for plugin in [each for each in self._plugins if each.events & nri.event_bit(event)]:
            call = nri.SANDBOX_CALLS[event]
            pod = sandbox.describe(running=event == pb.RUN_POD_SANDBOX)
            try:
                await self._send_event(plugin, event, pod)
            except Disconnected as end:
                self._drop(plugin, str(end))
            except RpcError as error:
                self._journal.emit(
                    "nri", plugin.name, call=call.name, message=pod.name, error=error.message
                )
                return error
            else:
                self._journal.emit("nri", plugin.name, call=call.name, message=pod.name)
        return None

    async def _send_event(self, plugin: _NriPlugin, event: pb.Event, pod: pb.PodSandbox) -> None:
        if not self.state_change:
            try:
                await self._call(plugin, nri.SANDBOX_CALLS[event], pb.PodSandboxRequest(pod=pod))
                return
            except RpcError as error:
                if error.code is not Code.UNIMPLEMENTED:
                    raise
        await self._call(plugin, nri.STATE_CHANGE, pb.StateChangeEvent(event=event, pod=pod))

    async def _call(
        self, plugin: _NriPlugin, method: Unary[Request, Response], request: Request
    ) -> Response:
        with contextlib.suppress(TimeoutError):
            async with self._clock.timeout(self.request_timeout):
                return await plugin.peer.call(method, request)
        raise Disconnected(f"it did not answer {method.name} in {self.request_timeout:g} s")

    def _drop(self, plugin: _NriPlugin, why: str) -> None:
        plugin.peer.close()
        if plugin in self._plugins:
            self._plugins.remove(plugin)
            self._journal.emit("nri", plugin.name, message="disconnected", error=why)
