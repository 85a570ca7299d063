"""One instance of a network driver: a DRA driver that is an NRI plugin too."""

import asyncio

from nodeplug.model.errors import DriverError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.jobs import Claims
from nodeplug.plugin.dra.claims.specs import SpecFiles
from nodeplug.plugin.dra.claims.store import ClaimStore
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.dra.plugin import DraPlugin
from nodeplug.plugin.hooks.driver import Driver
from nodeplug.plugin.network.attachments import AttachmentStore
from nodeplug.plugin.network.connection import RuntimeConnection
from nodeplug.plugin.network.driver import NetworkDriver
from nodeplug.plugin.network.jobs import NetworkClaims
from nodeplug.plugin.network.lookup import ClaimLookup
from nodeplug.plugin.network.sandboxes import Sandboxes
from nodeplug.plugin.snapshot import Snapshot


class NetworkPlugin(DraPlugin):
    _sandboxes: Sandboxes

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._runtime = RuntimeConnection(context)

    @staticmethod
    def screen(driver: Driver, snapshot: Snapshot) -> Snapshot:
        kind = type(driver).__name__
        for hook in ("attach", "detach"):
            if not callable(getattr(driver, hook)):
                raise DriverError(f"{kind}.{hook} is not a method", "make it one, or rename it")
        if getattr(getattr(driver, "attach"), "__func__", None) is NetworkDriver.attach:  # noqa: B009
            raise DriverError(
                f"{kind} has no attach hook", "write one, or subclass nodeplug.Driver"
            )
        return DraPlugin.screen(driver, snapshot)

    def _claims(self, cluster: Cluster, node: str, store: ClaimStore, specs: SpecFiles) -> Claims:
        context = self._context
        attachments, lookup = _stores(context)
        claims = NetworkClaims(context, node, store, specs, attachments, self._runtime)
        self._sandboxes = Sandboxes(context, cluster, claims, lookup, attachments)
        return claims

    def _start_further(self, tasks: asyncio.TaskGroup) -> None:
        tasks.create_task(self._runtime.run(self._sandboxes))
        tasks.create_task(self._sandboxes.catch_up())


def keep_attached_devices(context: Context) -> None:
    """From the first scan on, which comes before any API starts."""
    context.inventory.away = _stores(context)[1].attached_devices


def _stores(context: Context) -> tuple[AttachmentStore, ClaimLookup]:
    state = context.settings.dra_state(context.driver.name)
    attachments = AttachmentStore(state)
    return attachments, ClaimLookup(context.allocations.claims, attachments)
