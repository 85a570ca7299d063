"""Device plugins as the kubelet tracks them: both ways to register, and the device lists.

A plugin has one connection and one stream, which is never reopened. Releases differ in whether
they track it by name or by socket, and so in whose devices go when a replaced plugin's stream ends.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nodeplug._lib.kube import releases
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import deviceplugin_pb2 as pb
from nodeplug._lib.wire.methods import DEVICE_PLUGIN_VERSION, GET_OPTIONS, HEALTHY, LIST_AND_WATCH
from nodeplug._names import resource_name_problem
from nodeplug.kubelet.errors import Failure, quoted, quoted_list
from nodeplug.kubelet.managers.context import KubeletContext, PluginConnection

_GRACE_SECONDS = 300  # for which a resource outlives its plugin


@dataclass(frozen=True, slots=True)
class DeviceState:
    id: str
    healthy: bool
    numa: tuple[int, ...]


@dataclass
class ResourceState:
    """One extended resource. An ID that is listed as both healthy and not counts as both."""

    name: str
    endpoint: Path | None = None
    connected: bool = False
    listed: bool = False  # since the plugin last registered
    options: pb.DevicePluginOptions = field(default_factory=pb.DevicePluginOptions)
    devices: dict[str, DeviceState] = field(default_factory=dict, repr=False)
    healthy: list[str] = field(default_factory=list)
    unhealthy: list[str] = field(default_factory=list)

    @property
    def capacity(self) -> int:
        return len(self.healthy) + len(self.unhealthy)

    @property
    def allocatable(self) -> int:
        return len(self.healthy)


@dataclass(eq=False)
class _Plugin:
    name: str
    connection: PluginConnection
    options: pb.DevicePluginOptions | None = None
    dialled: bool = False
    accepted: bool = False
    forgotten: bool = False  # by the server, which so never tells the manager of its end
    stale: bool = False  # forgotten, and its stream has ended


class DevicePlugins:
    """`on_change` is called whenever a resource's capacity may have changed."""

    def __init__(self, context: KubeletContext, on_change: Callable[[], object]) -> None:
        self.resources: dict[str, ResourceState] = {}
        self.counted: set[str] = set()  # resources that have had a list, or are in the checkpoint
        self._context = context
        self._version = context.version
        self._on_change = on_change
        self._open: list[_Plugin] = []
        self._newest: dict[str, _Plugin] = {}  # the last to begin registering
        self._serving: dict[str, _Plugin] = {}  # the last to finish: it gets the calls
        self._expiries: dict[str, asyncio.Task[None]] = {}

    def restore(self, name: str) -> None:
        """A resource from the checkpoint has no devices until its plugin is back."""
        self.resources[name] = ResourceState(name)
        self.counted.add(name)
        self._mark_disconnected(name)

    def connection(self, name: str) -> PluginConnection:
        resource = self.resources[name]
        if not resource.connected:
            raise Failure(f"endpoint {resource.endpoint or name} has been stopped")
        return self._serving[name].connection

    async def drop_connections(self) -> None:
        """Each stream then ends, with all that follows from that."""
        for plugin in self._open.copy():
            if plugin.dialled and not plugin.stale:
                await plugin.connection.close()

    async def close(self) -> None:
        for plugin in self._open:
            await plugin.connection.close()

    async def handle_register(self, request: pb.RegisterRequest) -> pb.Empty:
        """The Register call on kubelet.sock."""
        name = request.resource_name
        # Joined as Go joins: an absolute path ends up inside the directory too.
        socket = Path(os.path.normpath(f"{self._context.plugin_directory}/{request.endpoint}"))
        self._context.journal.emit("register", name, socket, request=request)
        if problem := _register_problem(request):
            self._context.journal.emit("refused", name, socket, error=problem)
        elif self._version.has(releases.DIALS_BACK_BEFORE_ANSWERING):
            work = self._context.tasks.spawn(self._dial_back(name, socket, None))
            bound = self._version.has(releases.DIAL_BACK_ENDS_WITH_THE_CALL)
            problem = await (work if bound else asyncio.shield(work))
        else:
            self._context.tasks.spawn(self._dial_back(name, socket, request.options))
        if problem:
            raise RpcError(Code.UNKNOWN, problem)
        return pb.Empty()

    def validate(self, name: str, endpoint: Path, supported: Sequence[str]) -> None:
        if DEVICE_PLUGIN_VERSION not in supported:
            raise Failure(
                f"manager version, {DEVICE_PLUGIN_VERSION}, is not among plugin supported "
                f"versions [{' '.join(supported)}]"
            )
        if resource_name_problem(name):
            raise Failure(f"invalid name of device plugin socket: {_invalid_name(name)}")

    async def register(self, name: str, endpoint: Path, supported: Sequence[str]) -> None:
        await self._connect(name, endpoint, None)

    async def deregister(self, name: str, endpoint: Path) -> None:
        if self._version.has(releases.TRACKS_PLUGINS_BY_SOCKET):
            plugin = next((p for p in self._at(name, endpoint) if not p.forgotten), None)
        else:
            plugin = self._newest.get(name)
        if plugin:
            await self._disconnect(plugin)

    async def _dial_back(
        self, name: str, socket: Path, options: pb.DevicePluginOptions | None
    ) -> str:
        """Returns what went wrong, if anything."""
        try:
            await self._connect(name, socket, options)
        except Failure as failure:
            self._context.journal.emit("refused", name, socket, error=str(failure))
            return str(failure)
        self._context.journal.emit("registered", name, socket)
        return ""

    async def _connect(
        self, name: str, socket: Path, options: pb.DevicePluginOptions | None
    ) -> None:
        by_socket = self._version.has(releases.TRACKS_PLUGINS_BY_SOCKET)
        plugin = _Plugin(name, self._connection_to(name, socket), options)
        self._open.append(plugin)
        self._newest[name] = plugin
        try:
            await _handshake(plugin)
            if by_socket and any(other.accepted for other in self._at(name, socket)):
                raise Failure(f"device plugin already connected: {socket}")
        except BaseException:
            self._newest.pop(name, None)
            if by_socket:  # the clean-up goes by path, and so takes a working client too
                for other in self._at(name, socket):
                    other.forgotten = True
            await self._hang_up(plugin)
            raise
        plugin.accepted = True
        self._serve_from(plugin).listed = False
        self._context.journal.emit("connected", name, socket)
        self._context.tasks.spawn(self._list_and_watch(plugin))

    def _connection_to(self, name: str, socket: Path) -> PluginConnection:
        return PluginConnection(self._context, socket, self._version.device_authority(socket), name)

    def _serve_from(self, plugin: _Plugin) -> ResourceState:
        self._serving[plugin.name] = plugin
        if expiry := self._expiries.pop(plugin.name, None):
            expiry.cancel()
        resource = self.resources.setdefault(plugin.name, ResourceState(plugin.name))
        resource.endpoint, resource.connected = plugin.connection.path, True
        resource.options = plugin.options or pb.DevicePluginOptions()
        return resource

    async def _list_and_watch(self, plugin: _Plugin) -> None:
        """Opened once. However it ends, only a new registration brings the plugin back."""
        reason, code = "EOF", None
        try:
            async with contextlib.aclosing(plugin.connection.stream(LIST_AND_WATCH)) as lists:
                async for response in lists:
                    self._take_list(plugin, response)
        except RpcError as error:
            reason, code = str(error), error.code
        if plugin.forgotten:
            # Its entry and its devices stay, and calls dial the socket again.
            plugin.stale, lost = True, plugin.connection
            plugin.connection = self._connection_to(plugin.name, lost.path)
            await lost.close()
        else:
            if not self._version.has(releases.ANY_STREAM_END_CLOSES_THE_NEWEST):
                await self._disconnect(plugin)
            elif newest := self._newest.get(plugin.name):
                await self._disconnect(newest)
            await self._hang_up(plugin)
        self._context.journal.emit(
            "disconnected", plugin.name, plugin.connection.path, error=reason, code=code
        )

    def _take_list(self, plugin: _Plugin, response: pb.ListAndWatchResponse) -> None:
        devices = [
            DeviceState(d.ID, d.health == HEALTHY, tuple(node.ID for node in d.topology.nodes))
            for d in response.devices
        ]
        resource = self.resources.setdefault(plugin.name, ResourceState(plugin.name))
        resource.devices = {device.id: device for device in devices}
        resource.healthy = sorted({device.id for device in devices if device.healthy})
        resource.unhealthy = sorted({device.id for device in devices if not device.healthy})
        resource.listed = True
        self.counted.add(plugin.name)
        self._on_change()
        self._context.journal.emit(
            "list",
            plugin.name,
            plugin.connection.path,
            response=response,
            message=f"{len(resource.healthy)} healthy, {len(resource.unhealthy)} unhealthy",
        )

    async def _disconnect(self, plugin: _Plugin) -> None:
        name = plugin.name
        if self._newest.get(name) is plugin:
            del self._newest[name]
        by_name = self._version.has(releases.ANY_STREAM_END_CLOSES_THE_NEWEST)
        if by_name or self._serving.get(name) is plugin:
            others = [p for p in self._open if p.name == name and p is not plugin and p.accepted]
            if others and self._version.has(releases.TRACKS_PLUGINS_BY_SOCKET):
                self._serve_from(others[-1])
            else:
                self._mark_disconnected(name)
        if plugin.dialled:
            await self._hang_up(plugin)

    async def _hang_up(self, plugin: _Plugin) -> None:
        if plugin in self._open:
            self._open.remove(plugin)
            await plugin.connection.close()

    def _mark_disconnected(self, name: str) -> None:
        if resource := self.resources.get(name):
            resource.connected = False
            resource.unhealthy = sorted({*resource.healthy, *resource.unhealthy})
            resource.healthy = []
            if name not in self._expiries:
                self._expiries[name] = self._context.tasks.spawn(self._expire(name))
            self._on_change()

    async def _expire(self, name: str) -> None:
        await self._context.clock.sleep(_GRACE_SECONDS)
        del self.resources[name], self._expiries[name]
        self.counted.discard(name)
        self._on_change()
        self._context.journal.emit("dropped", name)

    def _at(self, name: str, socket: Path) -> list[_Plugin]:
        return [p for p in self._open if (p.name, p.connection.path) == (name, socket)]


async def _handshake(plugin: _Plugin) -> None:
    try:
        await plugin.connection.dial()
    except Failure as failure:
        raise Failure(f"failed to dial device plugin: {failure}") from None
    plugin.dialled = True
    if plugin.options is None:
        try:
            plugin.options = await plugin.connection.call(GET_OPTIONS, pb.Empty())
        except RpcError as error:
            raise Failure(f"failed to get device plugin options: {error}") from None


def _register_problem(request: pb.RegisterRequest) -> str:
    if request.version != DEVICE_PLUGIN_VERSION:
        return (
            f"requested API version {quoted(request.version)} is not supported by kubelet. "
            f"Supported version is {quoted_list([DEVICE_PLUGIN_VERSION])}"
        )
    name = request.resource_name
    return _invalid_name(name) if resource_name_problem(name) else ""


def _invalid_name(name: str) -> str:
    return f"the ResourceName {quoted(name)} is invalid"
