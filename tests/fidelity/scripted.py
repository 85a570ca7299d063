"""Plugins that do what a test says, right or wrong, and note each call. They use no SDK code."""

import asyncio
import contextlib
import inspect

import hpack

from nodeplug._lib.wire import methods
from nodeplug._lib.wire.client import RpcClient
from nodeplug._lib.wire.messages import deviceplugin_pb2 as dp
from nodeplug._lib.wire.messages import dra_pb2 as dra
from nodeplug._lib.wire.messages import registration_pb2 as reg
from nodeplug._lib.wire.server import Server, stream, unary

END = object()  # put on a stream to end it cleanly


def healthy(*ids):
    return [(id, "Healthy") for id in ids]


async def hang(request):
    await asyncio.Event().wait()


class Scripted:
    """An answer is a message, raw bytes, an exception, or a function that gives one of these."""

    def __init__(self):
        self.calls = []  # (method name, request), those of the registration socket aside
        self.statuses = []  # (registered, error)
        self.info = reg.PluginInfo()
        self.streams = []  # a queue for each open one
        self._servers = []

    def called(self, name):
        return [request for method, request in self.calls if method == name]

    def send(self, message):
        for queue in self.streams:
            queue.put_nowait(message)

    def note_status(self, status):
        self.statuses.append((status.plugin_registered, status.error))

    async def announce_at(self, path, more_routes=()):
        async def get_info(request):
            return await _resolve(self.info, request)

        async def notify(status):
            self.note_status(status)
            return reg.RegistrationStatusResponse()

        routes = [
            unary(methods.GET_INFO, get_info),
            unary(methods.NOTIFY_REGISTRATION_STATUS, notify),
        ]
        await self._serve(path, [*routes, *more_routes])

    async def exit(self):
        for server in self._servers:
            server.unlink()
        await self.die()

    async def die(self, grace=None):
        """Its sockets stay behind."""
        await asyncio.gather(*(server.stop(grace, unlink=False) for server in self._servers))

    async def _serve(self, path, routes):
        path.parent.mkdir(exist_ok=True)
        self._servers.append(await Server.start(path, routes))

    def _unary(self, method, answer_name, label=None):
        async def handle(request):
            self.calls.append((label or method.name, request))
            return await _resolve(getattr(self, answer_name), request)

        return unary(method, handle)

    def _stream(self, method, first):
        async def handle(request):
            self.calls.append((method.name, request))
            queue = asyncio.Queue()
            self.streams.append(queue)
            try:
                for message in first():
                    yield message
                while (message := await queue.get()) is not END:
                    yield await _resolve(message, request)
            finally:
                self.streams.remove(queue)

        return stream(method, handle)


async def _resolve(answer, request):
    answer = answer(request) if callable(answer) else answer
    answer = await answer if inspect.isawaitable(answer) else answer
    if isinstance(answer, Exception):
        raise answer
    return answer


def device_list(devices):
    """Each is (ID, health), with its NUMA nodes after that."""
    response = dp.ListAndWatchResponse()
    for id, health, *numa in devices:
        device = response.devices.add(ID=id, health=health)
        for node in numa:
            device.topology.nodes.add(ID=node)
    return response


def allocated(**fields):
    return dp.AllocateResponse(container_responses=[dp.ContainerAllocateResponse(**fields)])


def ids_of(request):
    (container,) = request.container_requests
    return sorted(container.devices_ids)


class DevicePlugin(Scripted):
    def __init__(self, directory, endpoint, resource):
        super().__init__()
        self.socket = directory / endpoint
        self.resource = resource
        self.devices = healthy("a", "b", "c")
        self.options = dp.DevicePluginOptions()
        self.allocate = lambda request: allocated(envs={"NP_IDS": ",".join(ids_of(request))})
        self.prefer = dp.PreferredAllocationResponse()
        self.pre_start = dp.PreStartContainerResponse()
        self.info = reg.PluginInfo(
            type="DevicePlugin", name=resource, supported_versions=["v1beta1"]
        )

    def routes(self):
        return [
            self._unary(methods.GET_OPTIONS, "options"),
            self._stream(methods.LIST_AND_WATCH, lambda: [device_list(self.devices)]),
            self._unary(methods.GET_PREFERRED_ALLOCATION, "prefer"),
            self._unary(methods.ALLOCATE, "allocate"),
            self._unary(methods.PRE_START_CONTAINER, "pre_start"),
        ]

    async def listen(self):
        await self._serve(self.socket, self.routes())

    async def register(self, **changes):
        fields = {
            "version": "v1beta1",
            "endpoint": self.socket.name,
            "resource_name": self.resource,
            "options": self.options if isinstance(self.options, dp.DevicePluginOptions) else None,
        }
        async with RpcClient(self.socket.with_name("kubelet.sock")) as kubelet:
            await kubelet.call(methods.REGISTER, dp.RegisterRequest(**fields | changes), timeout=60)


def prepared(request, *devices):
    results = {c.uid: dra.NodePrepareResourceResponse(devices=devices) for c in request.claims}
    return dra.NodePrepareResourcesResponse(claims=results)


def unprepared(request, error=""):
    results = {c.uid: dra.NodeUnprepareResourceResponse(error=error) for c in request.claims}
    return dra.NodeUnprepareResourcesResponse(claims=results)


class DraDriver(Scripted):
    """Its calls are noted as, for example, "prepare v1" and "unprepare v1beta1"."""

    def __init__(self, registration_socket, service_socket, name):
        super().__init__()
        self.registration_socket = registration_socket
        self.service_socket = service_socket
        self.prepare = prepared
        self.unprepare = unprepared
        self.info = reg.PluginInfo(
            type="DRAPlugin",
            name=name,
            endpoint=str(service_socket),
            supported_versions=["v1.DRAPlugin", "v1beta1.DRAPlugin"],
        )

    def routes(self):
        routes = [self._stream(method, list) for method in methods.WATCH_HEALTH.values()]
        for name, table in (("prepare", methods.PREPARE), ("unprepare", methods.UNPREPARE)):
            routes += [
                self._unary(method, name, f"{name} {service.removesuffix('.DRAPlugin')}")
                for service, method in table.items()
            ]
        return routes

    def claims_in(self, kind):
        """The claims' names in each "prepare" or "unprepare" call."""
        requests = [request for label, request in self.calls if label.split()[0] == kind]
        return [sorted(claim.name for claim in request.claims) for request in requests]

    async def listen(self):
        await self._serve(self.service_socket, self.routes())

    async def announce(self):
        await self.announce_at(self.registration_socket)


@contextlib.asynccontextmanager
async def header_sniffer(path):
    """Listens with just enough HTTP/2 to read the first request's headers, which grpc hides."""
    seen = {}

    async def read(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            writer.write(bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))  # an empty SETTINGS frame
            await reader.readexactly(24)  # the client's preface
            while not seen:
                head = await reader.readexactly(9)
                body = await reader.readexactly(int.from_bytes(head[:3]))
                if head[3] == 1:  # HEADERS
                    seen.update(hpack.Decoder().decode(body))

    hidden = path.with_name(f".{path.name}")
    server = await asyncio.start_unix_server(read, hidden)
    hidden.rename(path)
    try:
        yield seen
    finally:
        server.close()
        path.unlink(missing_ok=True)
