"""One instance of a network driver: a DRA driver that is an NRI plugin too."""

from nodeplug.driver import Driver
from nodeplug.errors import DriverError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.operations import Claims
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.dra.plugin import DraPlugin, Task
from nodeplug.plugin.nri.attacher import Attacher
from nodeplug.plugin.nri.attachments import AttachmentStore, ClaimLookup
from nodeplug.plugin.nri.connection import RuntimeConnection
from nodeplug.plugin.nri.driver import NetworkDriver
from nodeplug.plugin.nri.sandboxes import Sandboxes
from nodeplug.plugin.snapshot import Snapshot


class NetworkPlugin(DraPlugin):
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

    def _extend(self, cluster: Cluster, claims: Claims) -> list[Task]:
        attachments, lookup = _stores(self._context)
        attacher = Attacher(self._context, claims, attachments, self._runtime)
        sandboxes = Sandboxes(self._context, cluster, attacher, lookup, attachments)
        return [lambda: self._runtime.run(sandboxes), sandboxes.catch_up]


def keep_attached_devices(context: Context) -> None:
    """From the first scan on, which comes before any API starts."""
    context.inventory.away = _stores(context)[1].attached_devices


def _stores(context: Context) -> tuple[AttachmentStore, ClaimLookup]:
    state = context.settings.dra_state(context.driver.name)
    attachments = AttachmentStore(state)
    return attachments, ClaimLookup(context.allocations.claims, attachments)
