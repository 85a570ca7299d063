"""Making a driver's `plugin`, with a reader for each API."""

from nodeplug.plugin.device.held import CheckpointReader, is_being_served
from nodeplug.plugin.dra.claims.held import RecordReader
from nodeplug.plugin.holders.ledger import Ledger, LinkDirectory
from nodeplug.plugin.hooks.driver import Driver
from nodeplug.plugin.hooks.handle import PluginHandle, give_handle
from nodeplug.plugin.settings import Settings
from nodeplug.plugin.status_updates import StatusUpdates


def attach_handle(
    driver: Driver, settings: Settings, *, serving: bool, updates: StatusUpdates | None = None
) -> Ledger:
    # The links of all domains lie together, so that they outlast a change of the agent's.
    links, on_host = "nodeplug/links", settings.host_plugin_directory
    ledger = Ledger(
        {
            "device-plugin": CheckpointReader(driver.name, settings),
            "dra": RecordReader(driver, settings.dra_state(driver.name)),
        },
        serving,
        LinkDirectory(settings.plugin_directory / links, on_host and on_host / links),
        settings.driver_state(driver.name)[0].with_name("replugs.json"),
        lambda resource: is_being_served(settings, resource),
    )
    handle = PluginHandle(
        dry_run=settings.dry_run or not serving,
        node_name=settings.node_name,
        cdi_directory=settings.cdi_directory,
        kubeconfig=settings.kubeconfig,
        state_directory=settings.driver_state(driver.name),
        ledger=ledger,
        updates=updates or StatusUpdates(),  # which nobody reads, under `scan`
    )
    give_handle(driver, handle)
    return ledger
