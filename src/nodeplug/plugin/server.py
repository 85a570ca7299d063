"""Running a driver: every task that serves it has its owner here."""

import asyncio
import contextlib
import functools
import logging
import os
from dataclasses import replace
from typing import NoReturn, Protocol, TypeAlias

from nodeplug._lib.host import layout
from nodeplug._lib.host.clock import Clock
from nodeplug._lib.host.files import fix_for
from nodeplug._lib.host.procfs import PROC
from nodeplug.driver import Driver, check_driver, give_handle, is_network_driver
from nodeplug.errors import ConfigError, DriverError, NodeplugError, Reason, ServeError
from nodeplug.model import APIS, Api
from nodeplug.plugin.advertised import Features, advertised
from nodeplug.plugin.allocations import Allocations
from nodeplug.plugin.container_runtime import ContainerRuntime
from nodeplug.plugin.context import Context
from nodeplug.plugin.handle import Handle
from nodeplug.plugin.holds import digests_offered_by
from nodeplug.plugin.hooks.operations import Hooks
from nodeplug.plugin.inventory import Inventory
from nodeplug.plugin.observe.http import serve_probes
from nodeplug.plugin.observe.logs import handlers_on_a_thread
from nodeplug.plugin.observe.metrics import Metrics
from nodeplug.plugin.observe.status import Status
from nodeplug.plugin.settings import Settings, configure
from nodeplug.plugin.snapshot import Snapshot, take_snapshot
from nodeplug.plugin.sockets import (
    ServedSockets,
    remove_dead_sockets,
    sockets_by_digest,
    sockets_of,
)
from nodeplug.plugin.status_updates import StatusUpdates

log = logging.getLogger(__name__)


PathLike: TypeAlias = str | os.PathLike[str]


class ApiPlugin(Protocol):
    """One of the two APIs. Its constructor gives the status its reasons for not being ready."""

    def __init__(self, context: Context) -> None: ...

    @staticmethod
    def screen(driver: Driver, snapshot: Snapshot) -> Snapshot:
        """Keep back what this API cannot carry. Runs on another thread.

        Raises DriverError if it cannot serve the driver at all.
        """

    async def run(self) -> None:
        """Serve until cancelled."""


def _implementation(api: Api, driver: Driver) -> type[ApiPlugin]:
    # Imported on demand: a device plugin should not pay for a Kubernetes client.
    if api == "dra" and is_network_driver(driver):
        from nodeplug.plugin.nri.plugin import NetworkPlugin

        return NetworkPlugin
    if api == "dra":
        from nodeplug.plugin.dra.plugin import DraPlugin

        return DraPlugin
    from nodeplug.plugin.deviceplugin.plugin import DevicePlugin

    return DevicePlugin


def _screen(driver: Driver, snapshot: Snapshot, default: Api) -> Snapshot:
    for api in sorted(_apis(snapshot, default)):
        snapshot = _implementation(api, driver).screen(driver, snapshot)
    return snapshot


def check_snapshot(driver: Driver, snapshot: Snapshot, default: Api) -> Snapshot:
    """Raise DriverError if serving would keep back any of it for being invalid."""
    for reason in _screen(driver, snapshot, default).reasons():
        raise DriverError(reason.cause, reason.fix)
    return snapshot


def _apis(snapshot: Snapshot, default: Api) -> set[Api]:
    return {offer.api for offer in snapshot.resources.values()} or {default}


class Plugin:
    """One running instance of a driver."""

    def __init__(
        self,
        driver: Driver,
        settings: Settings,
        *,
        clock: Clock | None = None,
        boot_id: str | None = None,
    ) -> None:
        check_driver(driver)
        driver.host_root = settings.host_root
        clock = clock or Clock()
        metrics = Metrics(driver.metrics_prefix)
        boot_id = PROC.boot_id() if boot_id is None else boot_id
        hooks = Hooks(driver, clock, metrics, settings.stuck_directories(driver.name), boot_id)
        self._running: set[Api] = set()
        self._retired: asyncio.Task[None] | None = None
        self.status = Status()
        waiting = Reason("starting", "waiting for the driver to start and discover its devices")
        self.status.set("runner", waiting)
        judge = check_snapshot if settings.dry_run else _screen
        screen = functools.partial(judge, driver, default=settings.api)
        runtime = ContainerRuntime(driver, settings, clock)
        updates = StatusUpdates()
        allocations = Allocations(driver, settings, runtime, clock)
        give_handle(driver, handle := Handle(driver.name, settings, allocations, updates, metrics))
        self.context = Context(
            driver=driver,
            handle=handle,
            allocations=allocations,
            status_updates=updates,
            settings=settings,
            inventory=Inventory(
                driver,
                settings.api,
                screen,
                runtime,
                allocations,
                hooks,
                self.status,
                metrics,
                clock,
            ),
            runtime=runtime,
            hooks=hooks,
            sockets=ServedSockets(clock, metrics, driver.timeouts.stop),
            status=self.status,
            metrics=metrics,
            clock=clock,
            boot_id=boot_id,
        )
        if is_network_driver(driver):
            from nodeplug.plugin.nri.plugin import keep_attached_devices

            keep_attached_devices(self.context)

    async def run(self) -> NoReturn:
        """Serve until cancelled. A failure is raised once, as a NodeplugError, after clean-up."""
        context = self.context
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(context.hooks.close)
            if context.settings.listen:
                await stack.enter_async_context(serve_probes(context.settings.listen, context))
            await asyncio.to_thread(remove_leftovers, context.driver.name, context.settings)
            # Before `start`, in which a driver may destroy what no claim has.
            await context.allocations.find_claims(ask=context.settings.api == "dra")
            await context.allocations.keep_looking_during(context.hooks.start())
            stack.push_async_callback(context.hooks.stop)
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(context.hooks.supervise())
                    tasks.create_task(context.sockets.supervise())
                    tasks.create_task(context.runtime.run())
                    tasks.create_task(context.inventory.run())
                    tasks.create_task(context.allocations.run())
                    try:
                        await context.inventory.follow(lambda found: self._start_apis(found, tasks))
                    finally:
                        self.status.set("runner", Reason("stopping", "stopping"))
            except ExceptionGroup as group:
                failure = _first_failure(group)
        raise failure

    def _start_apis(self, snapshot: Snapshot, tasks: asyncio.TaskGroup) -> None:
        """An API starts with its first resource and then stays, as it may have claims to undo."""
        first, wanted = not self._running, _apis(snapshot, self.context.settings.api)
        wanted |= {"device-plugin"} if snapshot.retired else set()
        if snapshot.dra_retired and "dra" not in {*wanted, *self._running} and not self._retired:
            self._retired = tasks.create_task(self._serve_retired_claims())
        elif "dra" in wanted and self._retired:
            self._retired.cancel()
        for api in set(APIS) - self._running:
            status = self.status.part(api)  # which forgets why it last failed to start
            if api in wanted:
                self._running.add(api)
                require_cdi = functools.partial(self.context.runtime.require_cdi, api)
                plugin = _implementation(api, self.context.driver)(
                    replace(self.context, status=status, require_cdi=require_cdi)
                )
                tasks.create_task(plugin.run() if first else self._run_added(api, plugin))
        self.status.set("runner", None)

    async def _serve_retired_claims(self) -> None:
        """What is on offer now must not suffer from what was, so it has no say in /ready."""
        from nodeplug.plugin.dra.retired import serve_retired

        try:
            await serve_retired(replace(self.context, status=Status()))
        finally:
            self._retired = None

    async def _run_added(self, api: Api, plugin: ApiPlugin) -> None:
        """If the settings do not allow it, the other API serves on, and the next change retries."""
        try:
            await plugin.run()
        except ConfigError as error:
            reason = Reason("settings", error.cause, error.fix, f"cannot serve through {api}")
            log.error("%s", reason)
            self.status.part(api).set("runner", reason)
            self._running.discard(api)


def _first_failure(error: Exception) -> NodeplugError:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, NodeplugError):
        return error
    fix = "restart the plugin"
    fix = fix_for(error, fix) if isinstance(error, OSError) else fix
    failure = ServeError(f"serving failed: {type(error).__name__}: {error}", fix)
    failure.__cause__ = error
    return failure


async def scan_once(driver: Driver, settings: Settings) -> Snapshot:
    """Start the driver, discover once and stop it, serving nothing. Raises NodeplugError."""
    check_driver(driver)
    driver.host_root = settings.host_root
    clock, metrics = Clock(), Metrics("")
    runtime = ContainerRuntime(driver, settings, clock)
    allocations = Allocations(driver, settings, runtime, clock, serving=False)
    give_handle(driver, Handle(driver.name, settings, allocations, StatusUpdates(), metrics))
    hooks = Hooks(driver, clock, metrics, {}, "")
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(hooks.close)
        await allocations.find_claims(ask=settings.api == "dra")
        await hooks.start()
        stack.push_async_callback(hooks.stop)
        found = await hooks.discover(lambda found: take_snapshot(found, driver.name, settings.api))
        await allocations.refresh(found)
        everything = Features(taints=True, counters=True)  # it asks no cluster
        return advertised(found, allocations.current, hooks.state(), everything, {})


async def serve(
    driver: Driver,
    *,
    api: Api = "device-plugin",
    domain: str | None = None,
    plugin_directory: PathLike = layout.PLUGIN_DIRECTORY,
    host_plugin_directory: PathLike | None = None,
    kubelet_root: PathLike = layout.KUBELET_ROOT,
    cdi_directory: PathLike = layout.CDI_DIRECTORY,
    nri_socket: PathLike | None = None,
    runtime_socket: PathLike | None = None,
    assume_cdi: bool = False,
    host_root: PathLike = "/",
    node_name: str | None = None,
    kubeconfig: PathLike | None = None,
    listen: str | None = None,
    log_level: str | None = None,
    device_metadata: bool = False,
) -> NoReturn:
    """Offer the driver's devices to the kubelet until cancelled.

    Cancelling withdraws the registration, lets calls finish for a bounded time and removes the
    sockets. It unprepares nothing. No signal handler or log handler is installed. If hooks fork,
    as `multiprocessing` does, set GRPC_ENABLE_FORK_SUPPORT=0 before grpc is imported.

    api: for each resource that does not choose its own.
    domain: replaces the driver's `name`.
    plugin_directory: where the device plugin API lives. It does not move with the kubelet's root.
    host_plugin_directory: the same directory as the host sees it, for the links to USB nodes.
    kubelet_root: the kubelet's `--root-dir` as this process sees it, for DRA and pod-resources.
    nri_socket: else `NODEPLUG_NRI_SOCKET`, else the standard one. For a NetworkDriver.
    runtime_socket: the container runtime's CRI socket, else found in the usual places. Devices
        that need CDI are offered only if it is on there.
    assume_cdi: take CDI to be on, if the runtime cannot be asked.
    host_root: where this process sees the host's `/dev` and `/sys`.
    node_name: else `NODE_NAME`. kubeconfig: else `KUBECONFIG`, else in-cluster. For DRA.
    listen: `[HOST]:PORT` for /health, /ready and /metrics.
    log_level: sets the level of the `nodeplug` logger.
    device_metadata: mount Kubernetes' device metadata file into containers, under DRA.
        `kubelet_root` must then be the same path as on the host.

    Raises ConfigError or DriverError if it cannot start, and ServeError if it cannot go on.
    """
    settings = configure(**locals())  # the arguments, so that none can be forgotten
    async with handlers_on_a_thread():
        await Plugin(driver, settings).run()


def remove_leftovers(driver: str, settings: Settings) -> None:
    # An API that is served reports a directory that it may not use, and says how to mend that.
    with contextlib.suppress(OSError):
        remove_dead_sockets(sockets_of(settings.kubelet_root / layout.REGISTRY, driver))
    with contextlib.suppress(OSError):
        for resource in digests_offered_by(driver, settings):
            remove_dead_sockets(sockets_by_digest(settings.plugin_directory, resource))
