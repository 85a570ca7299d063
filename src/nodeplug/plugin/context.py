"""What the two APIs are given to work with."""

from collections.abc import Callable
from dataclasses import dataclass

from nodeplug._lib.host.clock import Clock
from nodeplug.driver import Driver, PluginHandle
from nodeplug.plugin.allocations import Allocations
from nodeplug.plugin.container_runtime import ContainerRuntime
from nodeplug.plugin.hooks.operations import Hooks
from nodeplug.plugin.inventory import Inventory
from nodeplug.plugin.observe.metrics import Metrics
from nodeplug.plugin.observe.status import Status
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.sockets import ServedSockets
from nodeplug.plugin.status_updates import StatusUpdates


@dataclass(frozen=True, kw_only=True)
class Context:
    driver: Driver
    handle: PluginHandle
    allocations: Allocations
    status_updates: StatusUpdates
    settings: Settings
    inventory: Inventory
    runtime: ContainerRuntime
    hooks: Hooks
    sockets: ServedSockets
    status: Status
    metrics: Metrics
    clock: Clock
    boot_id: str
    require_cdi: Callable[[], None] = lambda: None  # raises PrepareError if CDI will not work

    def dra_deadline(self) -> float:
        return self.clock.now() + self.driver.timeouts.dra
