"""One instance of a DRA driver: its parts, and the order in which they start and stop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias

from nodeplug._lib.host import layout
from nodeplug._lib.host.files import ensure_writable
from nodeplug._lib.kube.client import ApiClient
from nodeplug._lib.wire import methods
from nodeplug._names import is_dns_subdomain
from nodeplug.driver import Driver
from nodeplug.errors import ConfigError, DriverError, Reason
from nodeplug.plugin.context import Context
from nodeplug.plugin.dra import registration
from nodeplug.plugin.dra.claims.config import ConfigSchema
from nodeplug.plugin.dra.claims.janitor import Janitor
from nodeplug.plugin.dra.claims.operations import Claims, follow_spec_updates
from nodeplug.plugin.dra.claims.service import Service
from nodeplug.plugin.dra.claims.specs import SpecFiles
from nodeplug.plugin.dra.claims.status_writer import StatusWriter
from nodeplug.plugin.dra.cluster import Cluster
from nodeplug.plugin.dra.health import HealthStreams
from nodeplug.plugin.dra.slices import publisher
from nodeplug.plugin.dra.slices.pool import screen_pool
from nodeplug.plugin.observe.writable import require_writable
from nodeplug.plugin.snapshot import ResourceDevices, Snapshot
from nodeplug.plugin.sockets import fresh_socket_path

Task: TypeAlias = Callable[[], Coroutine[Any, Any, object]]


class DraPlugin:
    def __init__(self, context: Context) -> None:
        self._context = context
        context.status.set(registration.STATUS_KEY, Reason("starting", "starting the DRA driver"))
        unpublished = Reason("slices", "the ResourceSlices are not published yet")
        context.status.set(publisher.STATUS_KEY, unpublished)

    @staticmethod
    def screen(driver: Driver, snapshot: Snapshot) -> Snapshot:
        if len(driver.name) > 63 or not is_dns_subdomain(driver.name):
            raise DriverError(
                f"{driver.name!r} cannot name a DRA driver",
                "use a lower-case DNS name of at most 63 characters",
            )
        ConfigSchema(driver.Config)
        return screen_pool(driver.name, snapshot)

    async def run(self) -> None:
        context, settings, name = self._context, self._context.settings, self._context.driver.name
        node = _node_name(settings.node_name)
        async with ApiClient.load(settings.kubeconfig, raw_opaque=True) as client:
            registry = settings.kubelet_root / layout.REGISTRY
            state = settings.dra_state(name)
            ensure_writable(registry, "--kubelet-root")
            ensure_writable(state, "--kubelet-root", mode=0o700)
            ensure_writable(settings.cdi_directory, "--cdi-directory")

            cluster = Cluster(client)
            store = context.allocations.claims
            specs = SpecFiles(context, context.require_cdi)
            claims = Claims(context, node, store, specs)
            further = self._extend(cluster, claims)
            janitor = Janitor(context, cluster, claims, store, specs)
            statuses = StatusWriter(context, cluster, claims, store)
            health = HealthStreams(context, node, store)
            slices = publisher.Publisher(context, cluster, node, state)
            path = await asyncio.to_thread(fresh_socket_path, registry, name)
            registrar = registration.DriverRegistration(context, path, slices.registered)
            routes = [
                *registrar.routes(),
                *Service(context, cluster, claims, janitor, statuses).routes(),
                *health.routes(),
            ]
            # The tasks end first: that ends the streams, and lets another instance publish.
            async with (
                context.sockets.listen(path, routes, methods.GET_INFO, registrar.wait_for_kubelet),
                asyncio.TaskGroup() as tasks,
            ):
                for what, each in (("CDI specs", specs.directory), ("records", store.directory)):
                    tasks.create_task(require_writable(context, what, [each].copy, _is_dra))
                tasks.create_task(slices.run())
                tasks.create_task(janitor.run())
                tasks.create_task(follow_spec_updates(context, claims))
                tasks.create_task(statuses.run())
                tasks.create_task(health.run())
                tasks.create_task(registrar.warn_if_unnoticed())
                tasks.create_task(registrar.outlive_others(cluster, node))
                for task in further:
                    tasks.create_task(task())

    def _extend(self, cluster: Cluster, claims: Claims) -> list[Task]:
        """A network driver adds its callbacks to the claims, and returns its tasks."""
        return []


def _is_dra(offer: ResourceDevices) -> bool:
    return offer.api == "dra"


def _node_name(name: str | None) -> str:
    if not name or not is_dns_subdomain(name):
        raise ConfigError(
            f"{name!r} is not a node's name" if name else "DRA needs the name of this node",
            "pass --node-name, or set NODE_NAME from the pod's spec.nodeName",
        )
    return name
