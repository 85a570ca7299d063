"""Deleting the ResourceSlices of drivers that cannot serve them."""

import asyncio

from nodeplug.kubelet import versions
from nodeplug.kubelet.apiserver import ApiError
from nodeplug.kubelet.context import Context
from nodeplug.model.names import is_dns_subdomain

_RETRY_SECONDS = [2**n for n in range(8)]


class Wiper:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._queued: dict[str, asyncio.Task[None]] = {}

    async def wipe_all(self) -> None:
        """At start every slice of the node goes, also those of drivers that are running."""
        if not await self._attempt(""):
            self._context.tasks.spawn(self._retry(""))

    def queue(self, driver: str) -> None:
        """A wipe that is queued already keeps its time."""
        context = self._context
        if not context.version.has(versions.DELAYS_THE_WIPE):
            context.tasks.spawn(self._wipe(driver))
        elif driver not in self._queued:
            due = context.clock.now() + context.wiping_delay
            self._queued[driver] = context.tasks.spawn(self._wipe_at(due, driver))
            context.journal.emit("wipe-queued", driver, message=f"in {context.wiping_delay:g} s")

    def cancel(self, driver: str) -> None:
        if task := self._queued.pop(driver, None):
            task.cancel()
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
