"""A driver that no longer offers through DRA stays registered while claims hold its devices.

A pod cannot end until its claim is unprepared. That needs no API server, to which the driver may
by now have no access.
"""

import asyncio
import logging
from pathlib import Path

from nodeplug._lib.host import layout
from nodeplug._lib.host.files import ensure_writable
from nodeplug._lib.kube.client import ApiClient
from nodeplug._lib.kube.objects import metadata
from nodeplug._lib.wire import methods, sockets
from nodeplug.errors import NodeplugError
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra.claims.operations import Claims, follow_spec_updates
from nodeplug.plugin.dra.claims.service import RecordService
from nodeplug.plugin.dra.claims.specs import SpecFiles
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.dra.registration import DriverRegistration
from nodeplug.plugin.sockets import fresh_socket_path, sockets_of

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1
_AFTER_THE_LAST_SECONDS = 15  # for a kubelet that has missed the answer, and asks again


async def serve_retired(context: Context) -> None:
    """For as long as claims are left."""
    said = ""
    while context.inventory.current.dra_retired:
        try:
            await _serve(context)
        except* (NodeplugError, OSError) as group:
            if said != (said := str(group.exceptions[0])):
                log.warning("cannot stay registered as a DRA driver for its last pods: %s", said)
        await context.clock.sleep(_LOOK_SECONDS)


async def _serve(context: Context) -> None:
    """Until no claim is left, or another instance is there, whose calls this one must not take."""
    settings, name, clock = context.settings, context.driver.name, context.clock
    registry = settings.kubelet_root / layout.REGISTRY
    if await asyncio.to_thread(_has_others, registry, name, None):
        return
    ensure_writable(registry, "--kubelet-root")
    log.info("staying registered as DRA driver %s, with no devices, until its claims end", name)
    store, specs = context.allocations.claims, SpecFiles(context)
    claims = Claims(context, settings.node_name or "", store, specs)
    path = await asyncio.to_thread(fresh_socket_path, registry, name)
    registrar = DriverRegistration(context, path, lambda _: None, reports_health=False)
    service = RecordService(context, claims)
    routes = [*registrar.routes(), *service.routes()]
    async with context.sockets.listen(path, routes, methods.GET_INFO), asyncio.TaskGroup() as tasks:
        helpers = [
            tasks.create_task(follow_spec_updates(context, claims)),
            tasks.create_task(registrar.warn_if_unnoticed()),
            tasks.create_task(_delete_slices(context)),
        ]
        needed_at = clock.now()
        while clock.now() < needed_at + _AFTER_THE_LAST_SECONDS:
            for trace in (each for each in context.allocations.unrecorded if each.uid):
                await claims.adopt(trace, None, context.dra_deadline())
            await clock.sleep(_LOOK_SECONDS)
            if await asyncio.to_thread(_has_others, registry, name, path):
                break
            if service.refused or context.inventory.current.dra_retired:
                needed_at = clock.now()
        for task in helpers:
            task.cancel()


def _has_others(registry: Path, driver: str, own: Path | None) -> bool:
    others = set(sockets_of(registry, driver)) - {own}
    gone = (sockets.State.DEAD, sockets.State.MISSING)
    return any(sockets.probe(path) not in gone for path in others if path)


async def _delete_slices(context: Context) -> None:
    """The kubelet deletes them only once the driver has gone."""
    settings = context.settings
    fields = f"spec.driver={context.driver.name},spec.nodeName={settings.node_name}"
    try:
        async with ApiClient.load(settings.kubeconfig) as client:
            slices = await Cluster(client).slices()
            for each in (await slices.list(fields=fields)).items if settings.node_name else ():
                await slices.delete(metadata(each)["name"], uid=metadata(each)["uid"])
    except NodeplugError as error:
        log.info("the old ResourceSlices stay until the last claim ends: %s", error.cause)
