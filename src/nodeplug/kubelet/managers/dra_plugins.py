"""DRA drivers as the kubelet tracks them: their endpoints, their health and the wiping of slices.

`DraPlugins` is the only owner of which endpoints exist and are connected. Every change goes through
`_sync`, which queues the wipe of a driver that has become unusable and cancels that of one which is
back. The health that a driver reports lasts only as long as it repeats it.
"""

import asyncio
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nodeplug._lib.host.clock import Clock
from nodeplug._lib.kube import releases
from nodeplug._lib.wire import sockets
from nodeplug._lib.wire.errors import Code, RpcError
from nodeplug._lib.wire.messages import health_pb2 as pb
from nodeplug._lib.wire.methods import PREPARE, WATCH_HEALTH, Request, Response, Unary
from nodeplug._names import is_dns_subdomain
from nodeplug.kubelet.apiserver import ApiError
from nodeplug.kubelet.errors import Failure, quoted_list
from nodeplug.kubelet.managers.context import KubeletContext, PluginConnection

_FRESH_SECONDS = 30
_WORDS: dict[int, str] = {pb.HEALTHY: "Healthy", pb.UNHEALTHY: "Unhealthy"}
_UNKNOWN = "Unknown"
_RETRY_SECONDS = [2**n for n in range(8)]
_CALL_SECONDS = 45
_HANDSHAKE_SECONDS = 20
_FIRST_BACKOFF, _BACKOFF_FACTOR, _LAST_BACKOFF = 1.0, 1.6, 120
_HEALTH_RETRY_SECONDS = 5
_BETA = "v1beta1.DRAPlugin"
_ALPHA = "v1alpha3.Node"  # the same messages as the beta, under this name
_ALPHA_HEALTH = "v1alpha1.DRAResourceHealth"


class HealthCache:
    def __init__(self, clock: Clock, version: releases.Release) -> None:
        self._clock = clock
        self._honours_timeout = version.has(releases.HONOURS_HEALTH_TIMEOUT)
        self._reports: dict[str, dict[tuple[str, str], tuple[str, float]]] = {}

    def update(self, driver: str, report: pb.NodeWatchResourcesResponse) -> None:
        """A device that the report leaves out keeps its state until that expires."""
        known = self._reports.setdefault(driver, {})
        for entry in report.devices:
            own = entry.health_check_timeout_seconds
            seconds = own if self._honours_timeout and own > 0 else _FRESH_SECONDS
            key = (entry.device.pool_name, entry.device.device_name)
            known[key] = (_WORDS.get(entry.health, _UNKNOWN), self._clock.now() + seconds)

    def clear(self, driver: str) -> None:
        self._reports.pop(driver, None)

    def read(self, driver: str) -> dict[tuple[str, str], str]:
        now = self._clock.now()
        return {
            key: health if now <= expiry else _UNKNOWN
            for key, (health, expiry) in self._reports.get(driver, {}).items()
        }


@dataclass
class _Queued:
    due: float
    task: asyncio.Task[None]
    announced: bool = False


class Wiper:
    def __init__(self, context: KubeletContext) -> None:
        self._context = context
        self._queued: dict[str, _Queued] = {}

    async def wipe_all(self) -> None:
        """At start every slice of the node goes, also those of drivers that are running."""
        if not await self._attempt(""):
            self._context.tasks.spawn(self._retry(""))

    def queue(self, driver: str, *, quietly: bool = False) -> None:
        """A wipe that is queued already keeps its time. A quiet one makes no event yet."""
        context = self._context
        if not context.version.has(releases.DELAYS_THE_WIPE):
            context.tasks.spawn(self._wipe(driver))
            return
        if driver not in self._queued:
            due = context.clock.now() + context.wiping_delay
            self._queued[driver] = _Queued(due, context.tasks.spawn(self._wipe_at(due, driver)))
        queued = self._queued[driver]
        if not quietly and not queued.announced:
            queued.announced = True
            seconds = max(queued.due - context.clock.now(), 0)
            context.journal.emit("wipe-queued", driver, message=f"in {seconds:.0f} s")

    def announce(self, driver: str) -> None:
        """Make the event for a wipe that was queued quietly."""
        if driver in self._queued:
            self.queue(driver)

    def cancel(self, driver: str) -> None:
        if queued := self._queued.pop(driver, None):
            queued.task.cancel()
            if queued.announced:
                self._context.journal.emit("wipe-cancelled", driver)

    async def _wipe_at(self, due: float, driver: str) -> None:
        await self._context.clock.sleep(due - self._context.clock.now())
        await self._wipe(driver)
        del self._queued[driver]

    async def _wipe(self, driver: str) -> None:
        if not await self._attempt(driver):
            await self._retry(driver)

    async def _retry(self, driver: str) -> None:
        for seconds in _RETRY_SECONDS:
            await self._context.clock.sleep(seconds)
            if await self._attempt(driver):
                return

    async def _attempt(self, driver: str) -> bool:
        api = self._context.api
        selector = f"spec.nodeName={self._context.node_name}"
        if driver:
            selector += f",spec.driver={driver}"
        try:
            # A driver may call itself anything, but only a valid name can have slices.
            if api and (not driver or is_dns_subdomain(driver.lower())):
                await api.delete_collection("ResourceSlice", fields=selector)
        except ApiError as error:
            if error.status != 404:
                return False
        self._context.journal.emit("wiped", driver, message="" if driver else "all drivers")
        return True


@dataclass(eq=False)
class Endpoint:
    """One instance of a driver. A kubelet that does not monitor takes it to be connected."""

    path: Path
    service: str
    connected: bool
    health_service: str | None = field(repr=False)
    connection: PluginConnection = field(repr=False)
    backing_off: bool = field(default=False, repr=False)
    tasks: list[asyncio.Task[None]] = field(default_factory=list, repr=False)

    async def call(
        self, methods: Mapping[str, Unary[Request, Response]], request: Request
    ) -> Response:
        if self.backing_off:
            raise self.connection.unreachable()
        method = methods.get(self.service) or dataclasses.replace(methods[_BETA], service=_ALPHA)
        return await self.connection.call(method, request, _CALL_SECONDS)


@dataclass
class DriverState:
    name: str
    endpoints: list[Endpoint] = field(default_factory=list)  # oldest first

    @property
    def connected(self) -> bool:
        return any(endpoint.connected for endpoint in self.endpoints)


class DraPlugins:
    def __init__(self, context: KubeletContext) -> None:
        self.drivers: dict[str, DriverState] = {}
        self.health = HealthCache(context.clock, context.version)
        self.wiper = Wiper(context)
        self._context = context
        self._version = context.version

    def endpoint(self, name: str) -> Endpoint | None:
        """The newest that is connected, or else the newest."""
        if driver := self.drivers.get(name):
            return max(reversed(driver.endpoints), key=lambda endpoint: endpoint.connected)
        return None

    def validate(self, name: str, endpoint: Path, supported: Sequence[str]) -> None:
        self._choose_service(name, endpoint, supported)

    async def register(self, name: str, endpoint: Path, supported: Sequence[str]) -> None:
        driver = self.drivers.setdefault(name, DriverState(name))
        replaced = []
        if not self._version.has(releases.KEEPS_SEVERAL_ENDPOINTS):
            replaced, driver.endpoints = driver.endpoints, []
        elif any(old.path == endpoint for old in driver.endpoints):
            noun = "DRA driver plugin" if self._version.has(releases.SPEAKS_DRA_V1) else "plugin"
            raise Failure(f"endpoint {endpoint} already registered for {noun} {name}")
        new = Endpoint(
            endpoint,
            self._choose_service(name, endpoint, supported),
            connected=not self._version.has(releases.MONITORS_CONNECTIONS),
            health_service=self._choose_health_service(supported),
            connection=self._connection(name, endpoint),
        )
        driver.endpoints.append(new)
        self._watch(name, new)
        self._sync(name, quietly=True)  # no news, unless the first dial fails
        for old in replaced:
            await _close(old)

    async def deregister(self, name: str, endpoint: Path) -> None:
        if not (driver := self.drivers.get(name)):
            return
        by_name = not self._version.has(releases.KEEPS_SEVERAL_ENDPOINTS)
        gone = [old for old in driver.endpoints if by_name or old.path == endpoint]
        driver.endpoints = [old for old in driver.endpoints if old not in gone]
        if not driver.endpoints:
            del self.drivers[name]
        self._sync(name)
        for old in gone:
            await _close(old)

    async def drop_connections(self) -> None:
        for name, endpoint in self._all():
            for task in endpoint.tasks:
                task.cancel()
            old, endpoint.connection = endpoint.connection, self._connection(name, endpoint.path)
            if self._version.has(releases.MONITORS_CONNECTIONS):
                self._set_connected(name, endpoint, False)
            self._watch(name, endpoint)
            await old.close()

    async def close(self) -> None:
        for _, endpoint in self._all():
            await _close(endpoint)

    def _all(self) -> list[tuple[str, Endpoint]]:
        return [(name, e) for name, driver in self.drivers.items() for e in driver.endpoints]

    def _connection(self, name: str, path: Path) -> PluginConnection:
        return PluginConnection(self._context, path, self._version.dra_authority(path), name)

    def _choose_service(self, name: str, endpoint: Path, supported: Sequence[str]) -> str:
        problem = "empty list of supported gRPC services (aka supported versions)"
        if not self._version.has(releases.SPEAKS_DRA_V1):
            if not supported:
                raise Failure(f"invalid versions of plugin {name}: {problem}")
            return _BETA if _BETA in supported else _ALPHA
        if chosen := next((service for service in supported if service in PREPARE), None):
            return chosen
        if supported:
            problem = (
                f"none of services supported by the plugin ({quoted_list(supported)}) "
                f"are supported by the kubelet ({quoted_list(PREPARE)})"
            )
        raise Failure(
            f"invalid supported gRPC versions of DRA driver plugin {name} "
            f"at endpoint {endpoint}: {problem}"
        )

    def _choose_health_service(self, supported: Sequence[str]) -> str | None:
        if self._version.has(releases.WATCHES_ONLY_ADVERTISED_HEALTH):
            return next((service for service in WATCH_HEALTH if service in supported), None)
        return _ALPHA_HEALTH if self._version.has(releases.WATCHES_HEALTH) else None

    def _sync(self, name: str, *, quietly: bool = False) -> None:
        if name in self.drivers and self.drivers[name].connected:
            self.wiper.cancel(name)
        else:
            self.wiper.queue(name, quietly=quietly)

    def _set_connected(self, name: str, endpoint: Endpoint, connected: bool) -> None:
        if endpoint.connected != connected:
            endpoint.connected = connected
            kind = "connected" if connected else "disconnected"
            self._context.journal.emit(kind, name, endpoint.path)
            self._sync(name)

    def _watch(self, name: str, endpoint: Endpoint) -> None:
        spawn = self._context.tasks.spawn
        endpoint.tasks = []
        if self._version.has(releases.MONITORS_CONNECTIONS):
            endpoint.tasks.append(spawn(self._monitor(name, endpoint)))
        if service := endpoint.health_service:
            endpoint.tasks.append(spawn(self._watch_health(name, endpoint, service)))

    async def _monitor(self, name: str, endpoint: Endpoint) -> None:
        """Reconnect at once when a connection ends, and then with gRPC's back-off."""
        backoff = _FIRST_BACKOFF
        while True:
            endpoint.backing_off = False
            if await _try_dial(endpoint.connection):
                backoff = _FIRST_BACKOFF
                self._set_connected(name, endpoint, True)
                await endpoint.connection.lost()
                self._set_connected(name, endpoint, False)
            else:
                endpoint.backing_off = True
                self.wiper.announce(name)
                await self._context.clock.sleep(backoff)
                backoff = min(backoff * _BACKOFF_FACTOR, _LAST_BACKOFF)

    async def _watch_health(self, name: str, endpoint: Endpoint, service: str) -> None:
        gives_up = self._version.has(releases.WATCHES_ONLY_ADVERTISED_HEALTH)
        while True:
            if not endpoint.backing_off:
                try:
                    await self._read_health(name, endpoint, service)
                except RpcError as error:
                    if gives_up and error.code is Code.UNIMPLEMENTED:
                        return
            await self._context.clock.sleep(_HEALTH_RETRY_SECONDS)

    async def _read_health(self, name: str, endpoint: Endpoint, service: str) -> None:
        stream = endpoint.connection.stream(WATCH_HEALTH[service])
        try:
            async with contextlib.aclosing(stream) as reports:
                async for report in reports:
                    self.health.update(name, report)
                    self._context.journal.emit("health", name, endpoint.path, response=report)
        finally:  # also what the driver's other endpoints reported
            self.health.clear(name)
            self._context.journal.wake()


async def _try_dial(connection: PluginConnection) -> bool:
    if sockets.probe(connection.path) is not sockets.State.LISTENING:
        return False
    try:
        await connection.dial(_HANDSHAKE_SECONDS)
    except Failure:
        return False
    return True


async def _close(endpoint: Endpoint) -> None:
    for task in endpoint.tasks:
        task.cancel()
    await endpoint.connection.close()
