"""Serving each resource on a socket of its own, as resources come and go."""

import asyncio
import contextlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from nodeplug._lib.host import layout
from nodeplug._lib.host.events import FileEvents
from nodeplug._lib.host.files import ensure_writable, write_atomically
from nodeplug._lib.host.locks import FileLock
from nodeplug.driver import Driver, defines, is_network_driver
from nodeplug.errors import DriverError, NodeplugError, Reason
from nodeplug.plugin.context import Context
from nodeplug.plugin.deviceplugin.messages import settled_before_start, unfit_devices
from nodeplug.plugin.deviceplugin.registration import ResourceRegistration
from nodeplug.plugin.deviceplugin.service import ResourceService
from nodeplug.plugin.holds import owner_file, was_offered_by
from nodeplug.plugin.observe.status import Status
from nodeplug.plugin.observe.writable import require_writable
from nodeplug.plugin.snapshot import ResourceDevices, Snapshot, keep_back

log = logging.getLogger(__name__)

# A kubelet that gets a registration while it is dropping the last one may drop both.
_HANDOVER_SECONDS = 0.05


class DevicePlugin:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._resources: dict[str, _Resource] = {}
        self._retired: dict[str, _Resource] = {}
        context.status.set("device-plugin", Reason("starting", "starting the device plugin"))

    @staticmethod
    def screen(driver: Driver, snapshot: Snapshot) -> Snapshot:
        if is_network_driver(driver):
            raise DriverError(
                f"{type(driver).__name__} is a NetworkDriver, whose attach would never run: "
                "the device plugin API does not say which pod gets a device",
                "serve it with --api dra",
            )
        if defines(driver, "unprepare") and not driver.unprepare_optional:
            raise DriverError(
                f"{type(driver).__name__} defines unprepare, which would never run: "
                "the device plugin API does not say when a pod ends",
                "serve it with --api dra, or clean up in `reset` and set unprepare_optional = True",
            )
        waiting = settled_before_start(snapshot, resets=defines(driver, "reset"))
        offers = {n: replace(o, pre_start=n in waiting) for n, o in snapshot.resources.items()}
        snapshot = replace(snapshot, resources=offers)
        return keep_back(snapshot, lambda o: unfit_devices(o) if o.api == "device-plugin" else {})

    async def run(self) -> None:
        directory = self._context.settings.plugin_directory
        ensure_writable(directory, "--plugin-directory", mode=0o750)
        with contextlib.closing(FileEvents(self._kubelet_changed)) as events:
            await events.follow([directory / layout.KUBELET_SOCKET])
            async with asyncio.TaskGroup() as tasks:
                what = "reset marks" if defines(self._context.driver, "reset") else "links"
                tasks.create_task(require_writable(self._context, what, self._states, self._writes))
                await self._context.inventory.follow(lambda snapshot: self._follow(snapshot, tasks))

    def _states(self) -> list[Path]:
        return [path for each in self._resources.values() for path in each.service.written]

    def _writes(self, offer: ResourceDevices) -> bool:
        return offer.name in self._resources and bool(self._resources[offer.name].service.written)

    def _kubelet_changed(self) -> None:
        for resource in (*self._resources.values(), *self._retired.values()):
            resource.registration.kubelet_changed()

    def _follow(self, snapshot: Snapshot, tasks: asyncio.TaskGroup) -> None:
        offers = {offer.name: offer for offer in snapshot.offers("device-plugin")}
        for name, resource in list(self._resources.items()):
            # A kubelet reads the options only when a plugin registers.
            if (
                name not in offers
                or offers[name].pre_start > resource.service.options.pre_start_required
            ):
                self._resources.pop(name).withdraw()
        for name in self._retired.keys() - snapshot.retired:
            self._retired.pop(name).withdraw()
        for name, offer in offers.items():
            if name in self._resources:
                self._resources[name].service.update(offer)
            else:
                self._resources[name] = _Resource(self._context, offer, tasks)
        for name in snapshot.retired - self._retired.keys():
            quiet = replace(self._context, status=Status())  # an old holder is no reason for 503
            offer = ResourceDevices(
                name, "device-plugin", {}, pre_start=defines(quiet.driver, "reset")
            )
            self._retired[name] = _Resource(quiet, offer, tasks, retired=True)
        nothing = Reason("empty", "the driver has discovered no device and declared no resource")
        content = (
            snapshot.resources or snapshot.faults or self._context.handle.ready_without_devices
        )
        self._context.status.set("device-plugin", None if content else nothing)


class _Resource:
    def __init__(
        self,
        context: Context,
        offer: ResourceDevices,
        tasks: asyncio.TaskGroup,
        *,
        retired: bool = False,
    ) -> None:
        self._context = context
        self._directory = context.settings.plugin_directory
        self._state = context.settings.device_state(offer.name)
        self.service = ResourceService(context, offer, self._state)
        self.registration = ResourceRegistration(
            context, self.service, self._directory / layout.KUBELET_SOCKET
        )
        context.status.set(
            offer.name, Reason("unregistered", f"{offer.name} is not registered yet")
        )
        self._task = tasks.create_task(self._run_retired() if retired else self._run())

    def withdraw(self) -> None:
        # An empty list zeroes the capacity now; a lost stream alone takes five minutes to.
        self.service.update(ResourceDevices(self.service.name, "device-plugin", {}))
        self._context.status.set(self.service.name, None)
        self._task.cancel()

    def _sign(self) -> None:
        driver, settings = self._context.driver.name, self._context.settings
        if not was_offered_by(driver, settings, self.service.name):
            path = owner_file(settings, self.service.name)
            try:
                write_atomically(path, driver.encode(), durable=False)
            except OSError as error:  # a full disk must not keep devices off the offer
                log.warning("cannot write %s: %s", path, error.strerror)

    async def _run_retired(self) -> None:
        """It takes no lock, which would keep out an instance that has devices to offer."""
        name = self.service.name
        log.info("keeping %s registered, with no devices, until its holders end", name)
        try:
            await self.registration.serve()
        except* (NodeplugError, OSError) as group:  # what is on offer now must not suffer from it
            log.warning(
                "cannot stay registered as %s for its last pods: %s", name, group.exceptions[0]
            )

    async def _run(self) -> NoReturn:
        name = self.service.name
        ensure_writable(self._state, "--plugin-directory", mode=0o700)
        # The kubelet tracks one endpoint per resource, and two instances break each other's.
        lock = FileLock(self._state / "lock")
        try:
            if not lock.try_acquire():
                self.registration.waiting(f"standing by: another instance is serving {name}")
                await lock.acquire()
                await asyncio.sleep(_HANDOVER_SECONDS)
            await asyncio.to_thread(self._sign)
            await self.registration.serve()
        finally:
            self.service.after_its_operations(lock.release)
            self._context.allocations.wake()  # it may be retired now
