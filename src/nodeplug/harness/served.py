"""A Driver, served by the SDK on the harness's own event loop."""

import asyncio

from nodeplug.kubelet import Kubelet
from nodeplug.model.errors import DriverError
from nodeplug.plugin.hooks.driver import Driver, is_network_driver
from nodeplug.plugin.observe.status import Status
from nodeplug.plugin.runner import Plugin
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.snapshot import Snapshot


class ServedDriver:
    """What `Harness.serve` returns. If serving fails, the kubelet's next wait raises the error."""

    def __init__(self, kubelet: Kubelet, driver: Driver, settings: Settings) -> None:
        self.driver = driver
        self._kubelet = kubelet
        self._settings = settings
        self._plugin = self._instance()
        self._task: asyncio.Task[None] | None = None

    @property
    def status(self) -> Status:
        """`ready` and `reason`, as /ready reports them."""
        return self._plugin.status

    @property
    def snapshot(self) -> Snapshot:
        """What it last discovered. There is one once it has been ready."""
        return self._plugin.context.inventory.current

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def trouble(self) -> str:
        if self.running and not self.status.ready:
            return f"{self.driver.name} is not ready: {' '.join(self.status.reason.splitlines())}"
        return ""

    async def start(self, *, wait: bool = True) -> None:
        """A new instance of the plugin, with the same Driver object and the current boot ID."""
        if not self.running:
            if self._task:
                self._plugin = self._instance()
            self._task = asyncio.create_task(self._plugin.run())
            self._task.add_done_callback(self._ended)
        if wait:
            await self.wait_ready()

    async def stop(self) -> None:
        """As SIGTERM does. To kill a plugin, `spawn` it."""
        if self._task and self.running:
            if not self._task.cancelling():
                self._task.cancel()
            await asyncio.wait([self._task])

    async def restart(self, *, wait: bool = True) -> None:
        await self.stop()
        await self.start(wait=wait)

    async def wait_ready(self, *, timeout: float | None = None) -> None:
        """Until the plugin is ready and the kubelet has heard of all its resources.

        Raises DriverError if all that it discovered is invalid.
        """

        def is_ready() -> bool:
            for reason in self.status.reasons:
                if reason.kind == "invalid":
                    raise DriverError(reason.cause, reason.fix)
            return self.status.ready and self._is_known()

        await self._kubelet.wait_until(is_ready, f"{self.driver.name} to be ready", timeout=timeout)

    def _is_known(self) -> bool:
        resources, drivers = self._kubelet.resources, self._kubelet.drivers
        if is_network_driver(self.driver) and self.driver.name not in self._kubelet.nri.plugins:
            return False
        for name, offer in self.snapshot.resources.items():
            if offer.api == "dra":
                known = self.driver.name in drivers and drivers[self.driver.name].connected
            else:
                known = name in resources and resources[name].connected and resources[name].listed
            if not known:
                return False
        return True

    def _instance(self) -> Plugin:
        kubelet = self._kubelet
        return Plugin(self.driver, self._settings, clock=kubelet.clock, boot_id=kubelet.boot_id)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._kubelet.node.journal.fail(error)
